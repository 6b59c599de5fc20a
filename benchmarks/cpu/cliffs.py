"""Patterns that no built-in one gives, at 128K tokens: whether their plans and runs follow their pairs."""

from __future__ import annotations

import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import attnspec
from attnspec.backends.cpu.problem import NativePlan
from attnspec.compiler.batch import read_sequence
from attnspec.compiler.planner.build import run_time_plan
from benchmarks.cpu.harness import check, ms, race, row, table

LENGTH = 2**17
HEADS = 2
_RNG = np.random.default_rng(0)


class Case(NamedTuple):
    text: str
    inputs: Callable[[], dict[str, Any]] = dict


def flags(count: int, near: int = 0, decays: bool = False) -> np.ndarray:
    """The first `near` of all distances or columns, and `count` others: anywhere, or mostly small ones."""
    chosen = np.arange(LENGTH) < near
    drawn = LENGTH ** _RNG.random(count) if decays else LENGTH * _RNG.random(count)
    chosen[drawn.astype(int)] = True
    return chosen


def listed(offsets: Iterable[int]) -> str:
    return f"where(i - j in ({', '.join(map(str, offsets))}))"


def points() -> dict[str, np.ndarray]:
    return dict(zip("yx", _RNG.integers(1024, size=(2, 1, LENGTH)), strict=True))


def ball(radius: int) -> str:
    squares = " + ".join(f"({axis}[i] - {axis}[j]) ** 2" for axis in "tyx")
    return f"bidirectional; grid t=32, y=64, x=64; where({squares} <= {radius**2})"


def dilated_boxes(*dilations: int) -> str:
    boxes = (f"along(y, local(7, dilation={d})) & along(x, local(7, dilation={d}))" for d in dilations)
    return "bidirectional; grid y=256, x=512; " + " | ".join(boxes)


DISC = "where((y[i] - y[j]) ** 2 + (x[i] - x[j]) ** 2 <= 1600)"
BY_TABLE = "input ok; where(ok[abs(i - j)])"
RULES = {
    "A table of distances that is a window of 64": Case(BY_TABLE, lambda: {"ok": flags(0, near=64)}),
    "A table with half of the first 4,096 distances": Case(
        BY_TABLE, lambda: {"ok": flags(0, near=4096) & (_RNG.random(LENGTH) < 0.5)}
    ),
    "MInference: 1,000 columns and 1,000 diagonals": Case(
        "input column, slash; where(column[j] or slash[i - j])",
        lambda: {"column": flags(1000)[None], "slash": flags(1000, near=64, decays=True)},
    ),
    "A list of 40 offsets, 37 apart": Case(listed(range(3, 1480, 37))),
    "200 of them": Case(listed(range(3, 7400, 37))),
    "200 offsets drawn from the first 7,400": Case(listed(_RNG.choice(7400, 200, replace=False))),
    "A stride that grows by one every 256 queries": Case("where(j % (1 + i // 256) == 0)"),
    "A disc of radius 40 on scattered points": Case(
        f"bidirectional; input y, x; along(y, local(81)) & along(x, local(81)) & {DISC}", points
    ),
    "A ball of radius 10 on a video": Case(ball(10)),
    "A ball of radius 20": Case(ball(20)),
    "Three dilations of 7 × 7 on an image": Case(dilated_boxes(1, 2, 3)),
    "Five coprime dilations in a line": Case(
        " | ".join(f"local(128, dilation={d})" for d in (2, 3, 5, 7, 11))
    ),
}


def _near(axis: str, reach: int) -> str:
    return f"abs({axis}[i] - {axis}[j]) <= {reach}"


VIDEO = "bidirectional; grid t=32, y=64, x=64;"
EXAMPLES = Path(__file__).parents[2] / "examples"
FIBONACCI = (1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233, 377, 610, 987, 1597, 2584, 4181, 6765, 10946)
# After the shapes that these papers describe, with sizes of our own for 128K tokens.
PAPERS = {
    "LogSparse": Case("local(16) | where(i - j == 2 ** ilog2(max(i - j, 1)))"),
    "Radial Attention": Case((EXAMPLES / "radial.attn").read_text()),
    "PowerAttention": Case(
        "let d = i // 256 - j // 256; sinks(256) | where(d < 5 or d == 2 ** ilog2(max(d, 1)))"
    ),
    "LongNet": Case(
        " | ".join(f"chunked({2048 << k}) & where(i % {2**k} == 0 and j % {2**k} == 0)" for k in range(7))
    ),
    "Sparse VideoGen, a temporal head": Case(
        f"bidirectional; grid t=32, place=4096; where({_near('place', 48)} or t[j] == 0)"
    ),
    "TriangleMix": Case(f"sinks(8) | local(512) | where(i >= {LENGTH - 128})"),
    "Star Attention": Case(f"sinks(2048) | chunked(2048) | where(i >= {LENGTH - 256})"),
    "MMInference's grid": Case("local(64) | where(j % 196 == 7 or i % 196 == 7) | strided(196)"),
    "Fibottention": Case(f"bidirectional; where(abs(i - j) in {FIBONACCI})"),
    "CLEAR": Case(
        "bidirectional; grid y=360, x=362 from 512; "
        "where((y[i] - y[j]) ** 2 + (x[i] - x[j]) ** 2 < 256 or i < 512 or j < 512)"
    ),
    "MoA": Case("input span; sinks(64) | local(span[h])", lambda: {"span": np.array([700, 3000])}),
    "S2-Attention": Case("where(i // 64 - j // 64 < 8 or (j // 64 + h) % 64 == 0)"),
    "SepLLM": Case("input mark; sinks(4) | local(256) | where(mark[j])", lambda: {"mark": flags(4000)[None]}),
    "XAttention's blocks": Case(
        "input keep; where(keep[h, i // 128, j // 128])",
        lambda: {"keep": (_RNG.random((HEADS, 1024, 1024)) < 0.03) | np.eye(1024, dtype=bool)},
    ),
    "Compact Attention's cross": Case(
        f"{VIDEO} where({_near('t', 2)} and ({_near('y', 2)} or {_near('x', 2)}))"
    ),
    "DALL·E's convolution": Case(
        f"grid y=256, x=512 from 256; sinks(256) | where({_near('y', 5)} and {_near('x', 5)})"
    ),
    "Neighbourhoods on a sphere": Case(
        "bidirectional; grid y=256, x=512; let dx = min((x[i] - x[j]) % 512, (x[j] - x[i]) % 512)\n"
        "where((y[i] - y[j]) ** 2 + dx ** 2 <= 144)"
    ),
    "A ball in a point cloud": Case(
        "bidirectional; input z, y, x; where("
        + " + ".join(f"({a}[i] - {a}[j]) ** 2" for a in "zyx")
        + " <= 100)",
        lambda: dict(zip("zyx", _RNG.integers(100, size=(3, 1, LENGTH)), strict=True)),
    ),
    "Self Forcing's frames, with a disc": Case(
        f"{VIDEO} where(0 <= t[i] - t[j] < 7 and (y[i] - y[j]) ** 2 + (x[i] - x[j]) ** 2 <= 100 or t[j] == 0)"
    ),
    "Keys that thin out with distance": Case("where(j % 2 ** ilog2(max((i - j) // 128, 1)) == 0)"),
}


def _plan(text: str, inputs: Mapping[str, Any]) -> tuple[float, float]:
    """The seconds that a new plan takes, and the most megabytes that it holds meanwhile."""
    layer = attnspec.parse(text)[0]

    def plan() -> NativePlan:
        return NativePlan(run_time_plan(layer, read_sequence(layer, LENGTH, heads=HEADS, inputs=inputs)))

    start = time.perf_counter()
    plan()
    seconds = time.perf_counter() - start
    tracemalloc.start()
    plan()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def _runs(title: str, cases: Mapping[str, Case]) -> None:
    table(title, "Pattern", "Keys a query", "Plan, ms", "Plan, MB", "Run, ms", "÷ as many pairs of `global`")
    qkv = list(torch.randn(3, 1, HEADS, LENGTH, 64))
    short = [x[:, :, :8192] for x in qkv]
    dense = attnspec.compile("global", backend="cpu")[0]
    rows = [0, 77, 4097, LENGTH // 2 + 31, LENGTH - 1]
    warnings.simplefilter("error", RuntimeWarning)  # of a large bit mask
    for name, case in cases.items():
        inputs = case.inputs()
        seconds, megabytes = _plan(case.text, inputs)
        layer = attnspec.compile(case.text, backend="cpu")[0]
        run = partial(layer, *qkv, batch=attnspec.prepare(inputs=inputs))
        check(run()[:, :, rows], attnspec.reference(case.text, *qkv, inputs=inputs, rows=rows))
        times = race({"ours": run, "dense": partial(dense, *short)}, rounds=3)
        pairs = attnspec.pairs(case.text, LENGTH, heads=HEADS, inputs=inputs)
        ratio = times["ours"] / pairs / (times["dense"] / attnspec.pairs("global", 8192, heads=HEADS))
        keys = f"{pairs // LENGTH:,}"
        row(name, keys, ms(seconds), f"{megabytes:.0f}", ms(times["ours"]), f"{ratio:.1f}")


def rules() -> None:
    _runs("Patterns with no built-in, at 128K tokens", RULES)


def papers() -> None:
    _runs("Patterns from papers, at 128K tokens", PAPERS)


def _block_mask(cached: int) -> dict[str, Any]:
    """Each block of 64 queries sees itself and about seven earlier ones."""
    blocks = np.arange(cached // 64 + 8)
    drawn = _RNG.random((len(blocks), len(blocks))) * (blocks[:, None] + 1) < 7
    drawn[-12:] = blocks % (len(blocks) // 7) == 1
    return {"keep": torch.from_numpy(drawn | (blocks == blocks[:, None]))}


# Each takes the number of cached tokens, and gives a case that sees as many keys at either.
STEPS: dict[str, Callable[[int], Case]] = {
    "A stride": lambda cached: Case(f"strided({cached // 200})"),
    "A window and a stride": lambda cached: Case(f"local(128) | strided({cached // 200})"),
    "A dilated window": lambda cached: Case(f"local(128, dilation={cached // 130})"),
    "A list of 200 offsets": lambda cached: Case(
        listed(int(cached * (x / 201) ** 2) + x for x in range(200))
    ),
    "A stride that grows": lambda cached: Case("where(j % (1 + i // 256) == 0)"),
    "`local(w[h])`": lambda cached: Case("input w; local(w[h])", lambda: {"w": torch.tensor([512, 256] * 4)}),
    "A mask of blocks of 64": lambda cached: Case(
        "input keep; where(keep[i // 64, j // 64])", partial(_block_mask, cached)
    ),
}


def _filled(case: Case, cached: int) -> Callable[[], object]:
    """A step of 8 heads on 2 KV heads, which is checked, on a cache that it leaves as it was."""
    stack = attnspec.compile(case.text, backend="cpu")
    cache = stack.new_cache(rollback=1)
    inputs = case.inputs()
    q, (k, v) = torch.randn(1, 8, cached + 1, 64), torch.randn(2, 1, 2, cached + 1, 64)
    stack[0](*(x[:, :, :cached] for x in (q, k, v)), cache=cache, inputs=inputs)
    last = [x[:, :, cached:].clone() for x in (q, k, v)]

    def step() -> torch.Tensor:
        out = stack[0](*last, cache=cache, inputs=inputs)
        cache.rollback(1)
        return out

    check(step(), attnspec.reference(case.text, q, k, v, inputs=inputs, rows=[cached]))
    return step


def steps() -> None:
    table("A step and a rollback that see as many keys, in ms", "Pattern", "10K cached", "100K", "Ratio")
    for name, case in STEPS.items():
        times = race({str(cached): _filled(case(cached), cached) for cached in (10_000, 100_000)})
        short, long = times.values()
        row(name, ms(short), ms(long), f"{long / short:.2f}")


def top() -> None:
    qkv = torch.randn(3, 1, 8, 8192, 64)
    layers = {name: attnspec.compile("top(8)", backend=name)[0] for name in ("cpu", "blocksparse")}
    times = race({name: partial(layer, *qkv) for name, layer in layers.items()}, rounds=1)
    on_cpu, in_torch = map(ms, times.values())
    print(f"\n`top(8)` on 8 heads at 8K takes {on_cpu} ms on `cpu`, and {in_torch} ms on `blocksparse`.")
