"""What a call costs besides its kernel."""

from __future__ import annotations

import itertools
import subprocess
import sys
from functools import partial
from unittest import mock

import torch
from torch.nn.attention.flex_attention import create_block_mask

import attnspec
from attnspec.backends.cpu import backend as cpu
from attnspec.backends.cpu.problem import NativePlan
from attnspec.compiler.batch import read_batch
from attnspec.compiler.layout import Layer
from attnspec.compiler.planner.build import run_time_plan
from benchmarks.cases import CASES, MASK_MODS
from benchmarks.cpu.harness import Problem, ms, packed_documents, race, row, table

# getrusage would count the memory of the process that starts this one.
_MILLION = """
import re, torch, attnspec
q, k, v = torch.randn(3, 1, 1, 2**20, 64)
attnspec.attention(q, k, v, "local(1024) | sinks(4)", backend="cpu")
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024)
"""


def _plan(layer: Layer, length: int, document_ids: torch.Tensor | None = None) -> NativePlan:
    """All that a first call does before its kernel."""
    return NativePlan(run_time_plan(layer, read_batch(layer, length, heads=8, document_ids=document_ids)))


def planning() -> None:
    table(
        "Planning, in ms",
        "Case",
        "32K packed, a new batch",
        "128K",
        "1M",
        "`create_block_mask` ÷ ours at 128K",
    )
    for name, text in CASES.items():
        layer = attnspec.parse(text)[0]
        batches = itertools.cycle([packed_documents(2**15, seed) for seed in range(8)])
        runs = {
            "packed": lambda layer=layer, batches=batches: _plan(layer, 2**15, next(batches)),
            "long": partial(_plan, layer, 2**17),
            "million": partial(_plan, layer, 2**20),
        }
        if name in ("local", "longformer", "strided"):
            torch.compiler.reset()
            runs["flex"] = partial(
                torch.compile(create_block_mask), MASK_MODS[name], None, None, 2**17, 2**17, "cpu"
            )
        times = race(runs, rounds=1 if "flex" in runs else 3, turn=0.3)
        ratio = f"{times['flex'] / times['long']:.0f}×" if "flex" in times else ""
        row(name, ms(times["packed"]), ms(times["long"]), ms(times["million"]), ratio)
    peak = int(subprocess.run([sys.executable, "-c", _MILLION], capture_output=True, check=True).stdout)
    print(f"\nStreaming at 1M tokens, one head: the process peaks at {peak / 1e9:.2f} GB.")


def overhead() -> None:
    problem = Problem(CASES["streaming"], 128)
    stack = attnspec.compile(problem.text, backend="cpu")
    layer, cache = stack[0], stack.new_cache()
    layer(*problem.tensors, cache=cache)
    cache.reserve(100_000)
    token = [x[:, :, :1].contiguous() for x in problem.tensors]
    runs = {"call": problem.run, "step": partial(layer, *token, cache=cache)}
    runs |= {"call with lse": partial(layer, *problem.tensors, return_lse=True)}
    runs |= {"step with lse": partial(runs["step"], return_lse=True)}
    nothing = dict.fromkeys(("run", "append", "decode"), lambda *arguments: None)
    with mock.patch.multiple(cpu._kernel, **nothing):  # all of a call but the kernel
        times = race(runs, rounds=7, turn=0.05)
    table("Microseconds outside the kernel", *times)
    row(*(f"{seconds * 1e6:.1f}" for seconds in times.values()))
