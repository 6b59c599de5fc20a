"""Keys in pages: `attnspec.paged` beside contiguous keys, and our own cache's chunks beside one pass."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

import attnspec
from benchmarks.cpu.harness import Problem, check, ms, race, row, table

HEADS, KV_HEADS, DIM = 32, 8, 128
MOBA = "chunked(512) | top(3, block=512)"
PAGE_SIZE = 16
CHUNK = 1024
# The pattern, the sequences, and each one's queries and keys.
_CALLS = {
    "a prompt of 2K": ("global", 1, 2048, 2048),
    "chunks of 512 on 8K keys": ("global", 2, 512, 8192),
    "the same under `local(1024)`": ("local(1024)", 2, 512, 8192),
    "16 single tokens on 4K keys": ("global", 16, 1, 4096),
    "one on 32K keys": ("global", 1, 1, 2**15),
    "16 on 4K keys under `local(1024)`": ("local(1024)", 16, 1, 4096),
}


def _shuffled(x: Tensor, places: Tensor) -> Tensor:
    """Returns (sequences, heads, length, dim) as pages of (page_size, heads, dim), at those places."""
    pages = x.transpose(1, 2).reshape(-1, PAGE_SIZE, x.shape[1], x.shape[3])
    return pages[places.argsort()]


def paged() -> None:
    columns = "Call", "Dtype", "ms", "÷ `varlen`", "÷ a layer's call", "The same, with a page's heads apart"
    table(f"`paged`, with pages of {PAGE_SIZE}", *columns)
    for name, (text, count, queries, keys) in _CALLS.items():
        for dtype in (torch.float32, torch.bfloat16):
            q = torch.randn(count, HEADS, queries, DIM, dtype=dtype)
            k, v = torch.randn(2, count, KV_HEADS, keys, DIM, dtype=dtype)
            places = torch.randperm(count * keys // PAGE_SIZE, dtype=torch.int32)
            pages = [_shuffled(x, places) for x in (k, v)]
            by_head = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in pages]
            flat_q, *flat = (x.transpose(1, 2).flatten(0, 1).contiguous() for x in (q, k, v))
            steps = torch.arange(count + 1, dtype=torch.int32)
            arrays = steps * queries, torch.full((count,), keys, dtype=torch.int32), places.view(count, -1)
            runs = {
                "paged": partial(attnspec.paged, flat_q, *pages, text, *arrays, backend="cpu"),
                "by head": partial(attnspec.paged, flat_q, *by_head, text, *arrays, backend="cpu"),
                "varlen": partial(
                    attnspec.varlen, flat_q, *flat, text, arrays[0], steps * keys, backend="cpu"
                ),
                "layer": partial(attnspec.compile(text, backend="cpu")[0], q, k, v),
            }
            expected = runs["layer"]().transpose(1, 2).flatten(0, 1)
            for run in runs["paged"], runs["by head"]:
                check(run().float(), expected, max(2e-5, torch.finfo(dtype).eps))
            times = race(runs, rounds=3)
            pairs = ("paged", "varlen"), ("paged", "layer"), ("by head", "layer")
            ratios = (f"{times[ours] / times[other]:.2f}" for ours, other in pairs)
            row(name, str(dtype).removeprefix("torch."), ms(times["paged"]), *ratios)


def _in_chunks(problem: Problem) -> Tensor:
    """Returns the last chunk's output, after all the others have gone through a new cache."""
    stack = attnspec.compile(problem.text, backend="cpu")
    cache = stack.new_cache()
    for chunk in zip(*(x.split(CHUNK, 2) for x in problem.tensors), strict=True):
        out = stack[0](*chunk, cache=cache)
    return out


def _read_for_each_chunk(problem: Problem) -> None:
    """Reads the keys and values before each chunk, as any kernel must under these patterns."""
    for end in range(CHUNK, problem.length, CHUNK):
        for x in problem.tensors[1:]:
            x[:, :, :end].sum()


def chunks(length: int = 2**17) -> None:
    columns = "Pattern", "Heads", "One pass, ms", "In chunks, ms", "Ratio", "Reading alone ÷ one pass"
    table(f"A prompt of {length // 1024}K in chunks of {CHUNK:,}", *columns)
    for text in ("local(128) | strided(1024)", MOBA):
        for heads, kv_heads, dim in ((8, 8, 64), (8, 2, 128)):
            problem = Problem(text, length, heads, kv_heads, dim)
            runs = {
                "whole": problem.run,
                "chunks": partial(_in_chunks, problem),
                "reading": partial(_read_for_each_chunk, problem),
            }
            check(runs["chunks"](), problem.run()[:, :, -CHUNK:])
            times = race(runs, rounds=1)
            ratios = (f"{times[name] / times['whole']:.2f}" for name in ("chunks", "reading"))
            name = "`" + text.replace("|", r"\|") + "`"
            row(name, f"{heads}/{kv_heads} of {dim}", ms(times["whole"]), ms(times["chunks"]), *ratios)
