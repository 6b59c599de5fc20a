"""Steps with a KV cache: 32/8 heads of 128."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnspec
from benchmarks.cpu.harness import TOLERANCE, check, ms, race, row, table
from benchmarks.cpu.onnx_peer import group_query_attention

HEADS, KV_HEADS, DIM = 32, 8, 128
QUARTER = "global if h < 8 else sinks(4) | local(1024)"
ONE_OF_SIX = "global if h == 0 else sinks(64) | local(256)"
MOBA = "chunked(512) | top(3, block=512)"


def _tokens(count: int, heads: int = HEADS) -> list[Tensor]:
    return [torch.randn(1, each, count, DIM) for each in (heads, KV_HEADS, KV_HEADS)]


def _folded_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """With a group's heads on the query axis, so that SDPA reads their keys once."""
    return scaled_dot_product_attention(q.view(1, KV_HEADS, -1, DIM), k, v, mask).view(q.shape)


def steps() -> None:
    peers = "SDPA on the live keys", "Masked SDPA on all keys", "ONNX Runtime on the live keys"
    columns = "Pattern", "Tokens so far", "Dtype", "ms a step", "Share of `sum`'s rate"
    table("Decoding", *columns, *(f"{peer} ÷ ours" for peer in peers))
    for text, length, live, dtype in (
        ("local(1024)", 2**15, 1024, torch.float32),
        ("global", 1024, 1024, torch.float32),
        ("global", 2**15, 2**15, torch.float32),
        ("global", 2**15, 2**15, torch.bfloat16),
    ):
        stack = attnspec.compile(text, backend="cpu")
        layer, cache = stack[0], stack.new_cache(rollback=64)
        q, k, v = (x.to(dtype) for x in _tokens(length))
        layer(q[:, :, :-1], k[:, :, :-1], v[:, :, :-1], cache=cache)
        last = [x[:, :, -1:].contiguous() for x in (q, k, v)]
        live_keys = [x[:, :, -live:].contiguous() for x in (k, v)]
        out, tolerance = layer(*last, cache=cache).float(), max(TOLERANCE, torch.finfo(dtype).eps / 16)

        def ours(layer=layer, cache=cache, last=last, grows=text == "global", length=length) -> None:  # type: ignore[no-untyped-def]
            layer(*last, cache=cache)
            if grows and cache.length == length + 64:  # so that the live keys stay as many as SDPA's
                cache.rollback(64)

        runs = {peers[0]: partial(_folded_sdpa, last[0], *live_keys)}
        if live < length:
            runs[peers[1]] = partial(_folded_sdpa, last[0], k, v, torch.arange(length)[None] >= length - live)
        if dtype == torch.float32:
            runs[peers[2]] = group_query_attention(last[0], *live_keys)
        for run in runs.values():
            check(out, run(), tolerance)
        # As float32, since a sum of 16-bit numbers is slower than memory.
        read = {"sum": lambda live_keys=live_keys: [x.view(torch.float32).sum() for x in live_keys]}
        times = race({"ours": ours} | read | runs, rounds=9, turn=0.2)
        ratios = (f"{times[peer] / times['ours']:.1f}×" if peer in times else "" for peer in peers)
        labels = f"`{text}`", f"{length // 1024}K", str(dtype).removeprefix("torch.")
        row(*labels, ms(times["ours"]), f"{times['sum'] / times['ours']:.0%}", *ratios)


def _stepper(text: str, length: int, count: int = 1, tags: Tensor | None = None) -> Callable[[], None]:
    """Each call takes a step after a prompt of that length. `tags` are the values of `x`, in turn."""
    stack, depth = attnspec.compile(text, backend="cpu"), 256
    layer, cache, step = stack[0], stack.new_cache(rollback=depth), _tokens(count)
    inputs = cycle([{}] if tags is None else [{"x": x} for x in tags.view(-1, 1, 1)])
    first = {} if tags is None else {"x": torch.zeros(1, length, dtype=torch.long)}
    layer(*_tokens(length), inputs=first, cache=cache)

    def run() -> None:
        if cache.length + count > length + depth:
            cache.rollback(cache.length - length)
        layer(*step, inputs=next(inputs), cache=cache)

    return run


def step_kinds() -> None:
    table("One step against another", "Step", "ms", "Against", "ms", "Ratio")

    def compare(name: str, run: Callable[[], None], other: str, other_run: Callable[[], None]) -> None:
        times = race({name: run, other: other_run}, turn=0.3)
        row(name, ms(times[name]), other, ms(times[other]), f"{times[name] / times[other]:.2f}")

    dense = _stepper("global", 2**15)
    compare("a quarter of the heads global, at 32K", _stepper(QUARTER, 2**15), "all global", dense)
    compare("`top(3, block=512)` and its own block, at 32K", _stepper(MOBA, 2**15), "all global", dense)
    text = "input x; local(1024) & where(x[j] <= x[i])"  # the prompt has 0, so both see about all the window
    changing, constant = (_stepper(text, 4096, tags=x) for x in (torch.arange(1000), torch.zeros(1).long()))
    compare("an input that changes at every token", changing, "a constant one", constant)
    for count in (16, 64):
        more, fewer = (_stepper("local(1024)", 4096, each) for each in (count + 1, count))
        compare(f"{count + 1} tokens", more, f"{count} tokens", fewer)


def sizes() -> None:
    """The heads are small, since the ratio does not depend on their size."""
    table("The cache's bytes ÷ those of the live keys", "Case", "After the prompt", "The most in 512 steps")

    def measure(name: str, text: str, lengths: list[int], beams: int = 1, is_latent: bool = False) -> None:
        stack, heads, longest = attnspec.compile(text, backend="cpu"), 1 if is_latent else 6, max(lengths)
        cache, ratios = stack.new_cache(), []

        def call(rows: int, count: int, mask: Tensor | None = None) -> None:
            q, k, v = torch.randn(3, rows, heads, count, 18)
            stack[0](q, k, k[..., :16] if is_latent else v, attention_mask=mask, cache=cache)

        call(len(lengths), longest, torch.arange(longest) < torch.tensor(lengths)[:, None])
        if beams > 1:
            cache.reorder([0] * beams)
        model = f"model heads={heads}, head_dim=18" + ", latent_dim=18" * is_latent
        for steps in range(513):
            # Beams go their own ways from the prompt on, so each has its own new keys.
            costs = (attnspec.cost(f"{model}; {text}", n + steps * beams, dtype="float32") for n in lengths)
            ratios.append(cache.nbytes / sum(each.cache_bytes or 0 for each in costs))
            call(len(lengths) * beams, 1)
        row(name, f"{ratios[0]:.2f}", f"{max(ratios):.2f}")

    measure("one KV head of six global, the rest `sinks(64) \\| local(256)`, at 8K", ONE_OF_SIX, [8192])
    measure("rows of 8K, 1K, 128 and 16 tokens", "global", [8192, 1024, 128, 16])
    measure("five beams on a prompt of 2K", "global", [2048], beams=5)
    measure("V is a view of K's leading columns, at 2K", "global", [2048], is_latent=True)
    measure("`local(256)`", "local(256)", [2048])


def flat() -> None:
    table("`sinks(4) | local(1024)` as it goes on", "Tokens so far", "Cache, MB", "ms a step")
    stack = attnspec.compile("sinks(4) | local(1024)", backend="cpu")
    cache, chunk, step = stack.new_cache(), _tokens(1024), _tokens(1)
    for length in (2 * 1024, 20 * 1024, 200 * 1024):
        while cache.length < length:
            stack[0](*chunk, cache=cache)
        times = []
        for _ in range(8):
            start = time.perf_counter()
            for _ in range(128):
                stack[0](*step, cache=cache)
            times.append((time.perf_counter() - start) / 128)
        row(f"{length // 1024}K", f"{cache.nbytes / 1e6:.1f}", ms(statistics.median(times)))


def held() -> None:
    sizes, tokens = [], torch.randn(3, 1, 1, 2**15, 4)  # the share does not depend on the heads or their size
    for text in ("(local(1024) x5; global) x8", "global x48"):
        stack = attnspec.compile(text, backend="cpu")
        cache = stack.new_cache()
        for layer in stack:
            layer(*tokens, cache=cache)
        sizes.append(cache.nbytes)
    print(f"\n`(local(1024) x5; global) x8` at 32K holds {sizes[0] / sizes[1]:.1%} of an all-global cache.")
