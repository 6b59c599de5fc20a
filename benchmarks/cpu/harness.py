"""Timing side by side, and the problems that are timed."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

import attnspec
from attnspec.compiler.batch import read_sequence
from attnspec.compiler.planner import build_plan
from benchmarks.cpu.peak import spin

TOLERANCE = 2e-5  # float32 against float64, for inputs of unit size


def race(runs: Mapping[str, Callable[[], Any]], rounds: int = 5, turn: float = 0.1) -> dict[str, float]:
    """Median seconds a call. After a warm-up the runs take turns, so a slow spell slows them all."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for run in runs.values():
        run()
    for _ in range(rounds):
        for name, run in runs.items():
            start, calls = time.perf_counter(), 0
            while not calls or time.perf_counter() - start < turn:
                run()
                calls += 1
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each) for name, each in times.items()}


def share(flops: float, seconds: float, spin_seconds: float, dtype: torch.dtype = torch.float32) -> float:
    """Returns the share of the processor's peak, given the time that `spin` took in the same rounds."""
    return flops / seconds / (spin(dtype) / spin_seconds)


def check(got: Tensor, expected: Any, tolerance: float = TOLERANCE) -> None:
    torch.testing.assert_close(got, torch.as_tensor(expected).float(), atol=tolerance, rtol=tolerance)


def table(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 3}f}"


def packed_documents(length: int, seed: int) -> Tensor:
    """(1, length) ids, for documents of 512 to 4096 tokens."""
    sizes = np.random.default_rng(seed).integers(512, 4097, length // 512 + 1)
    return torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)[None, :length])


@dataclass(frozen=True)
class Problem:
    text: str
    length: int = 8192
    heads: int = 8
    kv_heads: int = 8
    dim: int = 64
    packed: bool = False
    dtype: torch.dtype = torch.float32

    @cached_property
    def tensors(self) -> list[Tensor]:
        counts = (self.heads, self.kv_heads, self.kv_heads)
        return [torch.randn(1, heads, self.length, self.dim).to(self.dtype) for heads in counts]

    @cached_property
    def document_ids(self) -> Tensor | None:
        return packed_documents(self.length, seed=0) if self.packed else None

    @cached_property
    def module(self) -> Any:
        return attnspec.compile(self.text, backend="cpu")[0]

    @cached_property
    def mask(self) -> Tensor:
        return torch.from_numpy(attnspec.mask(self.text, self.length))

    def run(self) -> Tensor:
        return self.module(*self.tensors, document_ids=self.document_ids)

    @cached_property
    def flops(self) -> int:
        """Of the pairs that the pattern needs."""
        batch = read_sequence(
            self.module.layer, self.length, heads=self.heads, document_ids=self.document_ids
        )
        return 4 * self.dim * build_plan(self.module.layer, batch).pairs

    def check(self, out: Tensor) -> None:
        rows = [
            0,
            min(3, self.length - 1),
            self.length - 1,
            *np.random.default_rng(0).integers(self.length, size=13),
        ]
        expected = attnspec.reference(self.text, *self.tensors, document_ids=self.document_ids, rows=rows)
        check(out[:, :, rows].float(), expected, max(TOLERANCE, torch.finfo(self.dtype).eps))
