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
from attnspec.backends.cpu import backend as cpu
from attnspec.compiler.batch import read_sequence
from attnspec.compiler.planner import build_plan

TOLERANCE = 2e-5  # float32 against float64, for inputs of unit size
_MATRIX = torch.randn(2048, 2048)
_PRODUCT = torch.empty_like(_MATRIX)
MATMUL_FLOPS = 2 * 2048**3


def matmul() -> None:
    torch.matmul(_MATRIX, _MATRIX, out=_PRODUCT)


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


def both_kernels(run: Callable[[], Any], name: str = "ours") -> dict[str, Callable[[], Any]]:
    """As it is, and held to AVX2: on AMD's processors `torch.matmul` uses no more than that."""
    usual = cpu.instruction_set

    def with_avx2() -> Any:
        cpu.instruction_set = "avx2"
        try:
            return run()
        finally:
            cpu.instruction_set = usual

    return {name: run} | ({f"{name}, avx2": with_avx2} if usual == "avx512" else {})


def shares(limit: float, times: Mapping[str, float], name: str = "ours") -> str:
    """Of a limit in seconds, for the runs of `both_kernels`."""
    with_avx2 = times.get(f"{name}, avx2")
    return f"{limit / times[name]:.0%}" + (f" ({limit / with_avx2:.0%})" if with_avx2 else "")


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

    @cached_property
    def tensors(self) -> list[Tensor]:
        counts = (self.heads, self.kv_heads, self.kv_heads)
        return [torch.randn(1, heads, self.length, self.dim) for heads in counts]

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

    def limit(self, matmul_seconds: float) -> float:
        """Seconds for the pairs that the pattern needs, at `torch.matmul`'s rate."""
        batch = read_sequence(
            self.module.layer, self.length, heads=self.heads, document_ids=self.document_ids
        )
        return 4 * self.dim * build_plan(self.module.layer, batch).pairs / MATMUL_FLOPS * matmul_seconds

    def check(self, out: Tensor) -> None:
        rows = [
            0,
            min(3, self.length - 1),
            self.length - 1,
            *np.random.default_rng(0).integers(self.length, size=13),
        ]
        expected = attnspec.reference(self.text, *self.tensors, document_ids=self.document_ids, rows=rows)
        check(out[:, :, rows], expected)
