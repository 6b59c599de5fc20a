"""The decoding steps that `benchmarks.gpu` times: called from Python, and replayed from a CUDA graph.

Most are in our own cache. Those of `attnspec.paged` are timed with a prefill in the same pages.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnspec
from benchmarks.gpu_timing import HEAD_CASES, Row, Setting, check, milliseconds, recorded, with_heads
from benchmarks.links import LINK_CASES

_BURST = 64  # tokens, which are then rolled back, so that the cache keeps its length


class StepCase(NamedTuple):
    """Lengths are in units of 1K, but for a rehearsal. `{unit}` in the text is one."""

    text: str
    lengths: tuple[int, ...]  # of each row's prompt
    live: int = 0  # the keys that SDPA is given beside it; 0 for no SDPA
    tokens: int = 1
    beams: int = 1
    sizes: str = ""  # a case of `HEAD_CASES` or `LINK_CASES`
    page_size: int = 0  # of `attnspec.paged`; 0 for our own cache


_WINDOW, _STREAM = "local({unit})", "sinks(4) | local({unit})"
STEP_CASES = {
    "step_1k": StepCase("global", (1,), live=1),
    "step_32k": StepCase("global", (32,), live=32),
    "step_quarter_global": StepCase(f"global if h < 8 else {_STREAM}", (32,)),
    "step_window": StepCase(_WINDOW, (32,), live=1),
    "step_stream_2k": StepCase(_STREAM, (2,), live=1),
    "step_stream_200k": StepCase(_STREAM, (200,), live=1),
    "step_input": StepCase(f"input x; {_WINDOW} & where(x[j] <= x[i])", (32,)),
    "step_16_tokens": StepCase(_WINDOW, (4,), tokens=16),
    "step_17_tokens": StepCase(_WINDOW, (4,), tokens=17),
    "step_ragged": StepCase("global", (32, 4, 1, 1)),
    "step_beams": StepCase("global", (8,), beams=5),
    "step_strided": StepCase("local(128) | strided(128)", (32,)),
    "step_paged": StepCase("global", (8,) * 4, page_size=16),
    "step_paged_stream": StepCase(_STREAM, (8,) * 4, page_size=16),
    **{f"step_{name}": StepCase(x.text, (x.length // 1024,), sizes=name) for name, x in LINK_CASES.items()},
    **{f"step_{name}": StepCase("global", (8,), live=8, sizes=name) for name in HEAD_CASES},
}


def time_steps(setting: Setting, *names: str, seconds: float = 0.15) -> list[Row]:
    rows: list[Row] = []
    for name in names:
        with torch.no_grad(), recorded(rows, True, kind="decoding", case=name) as row:
            measure = _measure_paged if STEP_CASES[name].page_size else _measure
            measure(row, STEP_CASES[name], setting, seconds)
    return rows


def _measure_paged(row: Row, case: StepCase, setting: Setting, seconds: float) -> None:
    """Times a token of each sequence, then the first one's prefill beside a call on contiguous keys."""
    unit = max(1, setting.length // 16)
    text = case.text.format(unit=unit)
    sequences = len(case.lengths)
    pages = -(-max(case.lengths) * unit // case.page_size)  # of a sequence
    length = pages * case.page_size
    row |= {"pattern": text, "length": length, "dim": setting.dim, "page_size": case.page_size}

    # Each sequence has a copy of the same keys, in pages that are scattered over the pool.
    q, k, v = setting.tensors(length)
    table = torch.randperm(sequences * pages, dtype=torch.int32, device=setting.device).view(sequences, pages)
    pools = [x.new_empty((table.numel(), case.page_size, setting.kv_heads, setting.dim)) for x in (k, v)]
    for pool, x in zip(pools, (k, v), strict=True):
        pool[table] = x[0].transpose(0, 1).unflatten(0, (pages, -1))
    queries = q[0].transpose(0, 1).contiguous()
    paged = partial(attnspec.paged, backend="triton")

    starts = torch.arange(sequences + 1, dtype=torch.int32, device=setting.device)
    lengths = torch.full_like(starts[1:], length)
    step = partial(paged, queries[-1:].repeat(sequences, 1, 1), *pools, text, starts, lengths, table)
    group = setting.heads // setting.kv_heads  # the reference is slow, so it gets one KV head
    expected = attnspec.reference(text, q[:, :group, -1:], k[:, :1], v[:, :1])
    check(row, "output_error", step()[-1:, :group, None], expected)
    row["step_ms"] = milliseconds(step, setting, seconds)
    if setting.device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step()
        graph.replay()
        check(row, "replay_error", out[-1:, :group, None], expected)
        row["replay_ms"] = milliseconds(graph.replay, setting, seconds)

    prefill = partial(paged, queries, *pools, text, [0, length], [length], table[:1])
    contiguous = partial(attnspec.attention, q, k, v, text, backend="triton")
    check(row, "prefill_error", prefill().transpose(0, 1), contiguous()[0])
    row["prefill_ms"] = milliseconds(prefill, setting, seconds)
    row["contiguous_prefill_ms"] = milliseconds(contiguous, setting, seconds)


def _measure(row: Row, case: StepCase, setting: Setting, seconds: float) -> None:
    unit, on_gpu = max(1, setting.length // 16), setting.device == "cuda"
    text, start, burst = case.text.format(unit=unit), max(case.lengths) * unit, _BURST if on_gpu else 0
    setting, steps = _sized(case, setting), max(burst // case.tokens, 1)
    stack = attnspec.compile(text, backend="triton")
    layer, cache = stack[0], stack.new_cache(rollback=steps * case.tokens)
    whole, arrays, inputs = _sequence(case, setting, unit)

    def arguments(columns: slice, copies: int = 1) -> tuple[list[Tensor], dict[str, Any]]:
        def own(x: Tensor, axis: int) -> Tensor:
            part = x[(slice(None),) * axis + (columns,)]
            return part.expand(copies, *part.shape[1:]) if copies > 1 else part

        named = {name: own(x, 1 if name == "x" else 2) for name, x in inputs.items()}
        return [own(x, 2) for x in whole], {name: own(x, 1) for name, x in arrays.items()} | {"inputs": named}

    tensors, keywords = arguments(slice(start))
    layer(*tensors, **keywords, cache=cache)
    if case.beams > 1:
        cache.reorder([0] * case.beams)
    plain = case.beams * sum(x[:, :, :start].numel() * x.itemsize for x in whole[1:])
    row |= {"pattern": text, "length": start, "dim": setting.dim, "cache_mb": cache.nbytes / 1e6}
    row["share_of_plain_cache"] = cache.nbytes / plain

    cache.reserve(steps * case.tokens)
    tensors, keywords = arguments(slice(start, None), case.beams)
    step = partial(layer, *tensors, **keywords, cache=cache)
    kv_heads = min(setting.kv_heads, 3)  # enough for a quarter of eight, and one more
    heads = kv_heads * setting.heads // setting.kv_heads
    some = tensors[0][: len(case.lengths), :heads], whole[1][:, :kv_heads], whole[2][:, :kv_heads]
    expected = attnspec.reference(text, *some, **arrays, inputs=inputs)
    check(row, "output_error", step()[-len(case.lengths) :, :heads], expected)
    cache.rollback(case.tokens)

    def time(run: Callable[[], Any]) -> float:
        def repeated() -> None:
            for _ in range(steps):
                run()
            cache.rollback(steps * case.tokens)

        return milliseconds(repeated, setting, seconds) / steps

    row["step_ms"] = time(step)
    if on_gpu:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step()
        graph.replay()
        check(row, "replay_error", out[-len(case.lengths) :, :heads], expected)
        cache.rollback(case.tokens)
        row["replay_ms"] = time(graph.replay)
    if case.live:
        sdpa = partial(scaled_dot_product_attention, tensors[0], enable_gqa=True)
        folded = partial(
            scaled_dot_product_attention, tensors[0].reshape(1, setting.kv_heads, -1, setting.dim)
        )
        is_live = torch.arange(start + 1, device=setting.device) > start - case.live * unit
        live = [x[:, :, is_live] for x in whole[1:]]
        row["sdpa_live_ms"] = min(milliseconds(partial(x, *live), setting, seconds) for x in (sdpa, folded))
        row["sdpa_masked_ms"] = milliseconds(partial(folded, *whole[1:], is_live[None]), setting, seconds)


def _sized(case: StepCase, setting: Setting) -> Setting:
    if case.sizes in HEAD_CASES:
        return with_heads(case.sizes, setting)
    if (links := LINK_CASES.get(case.sizes)) and setting.device == "cuda":
        return setting._replace(heads=links.heads, kv_heads=links.kv_heads, dim=links.dim)
    return setting


def _sequence(
    case: StepCase, setting: Setting, unit: int
) -> tuple[list[Tensor], dict[str, Tensor], dict[str, Tensor]]:
    """The prompts and one step: q, k and v, the mask, and the inputs."""
    rows, start = len(case.lengths), max(case.lengths) * unit
    column = torch.arange(start + case.tokens, device=setting.device, dtype=torch.int32)[None]
    tensors = [x.expand(rows, -1, -1, -1) for x in setting.tensors(column.numel())]
    padding = start - unit * torch.tensor(case.lengths, device=setting.device)[:, None]
    inputs = {"x": column} if "input x" in case.text else {}
    if links := LINK_CASES.get(case.sizes):
        sized = replace(links, length=column.numel(), links=min(links.links, start))
        inputs = {name: x[None, None] for name, x in sized.inputs(setting.device).items()}
    return tensors, {"attention_mask": column >= padding} if rows > 1 else {}, inputs
