"""A cache in fewer bits, rows that share a prefix, and each key's mass."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import attnspec
from benchmarks.cpu.harness import TOLERANCE, Problem, check, ms, race, row, table

SHAPES = (32, 8, 128), (8, 8, 128), (9, 3, 64), (16, 2, 128)  # heads, KV heads and head size
LAYERS = 4  # so that a step's keys come from memory, and not from the processor's cache


def _name(shape: tuple[int, int, int]) -> str:
    return "{}/{} of {}".format(*shape)


def _stepper(
    options: str, shape: tuple[int, int, int], length: int, dtype: torch.dtype, rows: int = 1
) -> Callable[..., Any]:
    """Returns a function that takes a step in all layers, on rows that have one prompt of that length."""
    heads, kv_heads, dim = shape
    stack = attnspec.compile(f"(global x{LAYERS}){options}", backend="cpu")
    cache = stack.new_cache(rollback=1)
    k, v = torch.randn(2, 1, kv_heads, length, dim).to(dtype)
    for layer in stack:
        layer(k[:, :1].expand(-1, heads, -1, -1), k, v, cache=cache)
    cache.reorder([0] * rows)
    new = [torch.randn(rows, count, 1, dim).to(dtype) for count in (heads, kv_heads, kv_heads)]

    def step(**keywords: bool) -> Any:
        results = [layer(*new, cache=cache, **keywords) for layer in stack]
        cache.rollback(1)
        return results[0]

    last_row = [torch.cat([old, x[-1:]], 2) for old, x in zip((k, v), new[1:], strict=True)]
    expected = attnspec.reference(stack[0].layer, new[0][-1:], *last_row)
    check(step()[-1:].float(), expected, max(TOLERANCE, torch.finfo(dtype).eps / 16))
    return step


def bits(length: int = 2**15) -> None:
    widths = {"8 and 8": (8, 8), "8 and 4": (8, 4), "4 and 4": (4, 4)}
    table(f"A step on {length // 1024}K keys, by their bits", "Heads", "bfloat16, ms", *widths)
    for shape in SHAPES:
        runs = {"plain": _stepper("", shape, length, torch.bfloat16)}
        for name, (key_bits, value_bits) in widths.items():
            options = f" with key_bits={key_bits}, value_bits={value_bits}"
            runs[name] = _stepper(options, shape, length, torch.bfloat16)
        times = race(runs, rounds=15)
        row(_name(shape), ms(times["plain"] / LAYERS), *(f"{times['plain'] / times[x]:.2f}×" for x in widths))


def prefixes(length: int = 2**14) -> None:
    counts = 4, 16, 64
    columns = "Heads", "Dtype", "One row, ms", *(f"{rows} rows ÷ one" for rows in counts)
    table(f"A step of rows that share a prefix of {length // 1024}K", *columns)
    for shape in SHAPES[:3]:
        for dtype in torch.float32, torch.bfloat16:
            times = race({str(rows): _stepper("", shape, length, dtype, rows) for rows in (1, *counts)})
            ratios = (f"{times[str(rows)] / times['1']:.1f}" for rows in counts)
            row(_name(shape), str(dtype).removeprefix("torch."), ms(times["1"] / LAYERS), *ratios)


def mass() -> None:
    table("`return_mass` ÷ the plain call", "Call", "Plain, ms", "Ratio")
    runs = {}
    for text in "global", "local(256)", "local(128) | strided(128)", "chunked(512) | top(3, block=512)":
        problem = Problem(text)
        runs["`" + text.replace("|", r"\|") + "`"] = partial(problem.module, *problem.tensors)
    for length in 1024, 2**14:
        runs[f"{LAYERS} layers' step on {length // 1024}K keys"] = _stepper(
            "", SHAPES[0], length, torch.bfloat16
        )
    for name, run in runs.items():
        times = race({"plain": run, "mass": partial(run, return_mass=True)})
        row(name, ms(times["plain"]), f"{times['mass'] / times['plain']:.2f}")
