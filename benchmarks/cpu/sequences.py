"""Cross-attention, ragged batches and large heads."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnspec
from benchmarks.cpu.harness import (
    Problem,
    check,
    ms,
    race,
    row,
    share,
    table,
)
from benchmarks.cpu.peak import spin

_CROSS = {
    "4,096 on 77": (4096, 77),
    "1,024 on 77": (1024, 77),
    "448 on 1,500": (448, 1500),
    "1 on 1,500": (1, 1500),
}
# Each sequence's queries and keys.
_RAGGED = {
    "prefills of 512 to 2,048": [(n, n) for n in (2048, 512, 1300, 777, 1900, 1655)],
    "chunks of 512 on up to 8K keys": [(512, n) for n in (512, 2048, 3000, 8192, 5000, 7000)],
    "three such chunks and 24 single tokens": [(512, 8192), (512, 3000), (512, 5000), *[(1, 1000)] * 24],
}
_HEADS = {"512": (512, 512, 8, 2), "576, values of 512, on one KV head": (576, 512, 16, 1)}


def cross() -> None:
    table(
        "Cross-attention",
        "Queries on keys",
        "ms",
        "SDPA ÷ ours",
        "The same with padded keys",
        "With backward",
    )
    module = attnspec.compile("cross; global", backend="cpu")[0]
    for name, (queries, keys) in _CROSS.items():
        qkv = torch.randn(2, 8, queries, 64), *torch.randn(2, 2, 8, keys, 64)
        real = torch.arange(keys) < torch.tensor([[keys], [keys - keys // 8]])
        runs = {
            "ours": partial(module, *qkv),
            "sdpa": partial(scaled_dot_product_attention, *qkv),
            "ours padded": partial(module, *qkv, attention_mask=real),
            "sdpa padded": partial(scaled_dot_product_attention, *qkv, real[:, None, None]),
            "ours training": _training(module, qkv),
            "sdpa training": _training(scaled_dot_product_attention, qkv),
        }
        check(runs["ours"](), runs["sdpa"]())
        check(runs["ours padded"](), runs["sdpa padded"]())
        times = race(runs)
        ratios = (times[f"sdpa{kind}"] / times[f"ours{kind}"] for kind in ("", " padded", " training"))
        row(name, ms(times["ours"]), *(f"{ratio:.2f}×" for ratio in ratios))


def ragged_and_large() -> None:
    table("Ragged batches and large heads, causal", "Case", "ms", "Share of the peak", "÷ that of `global`")
    plain = Problem("global")

    def report(name: str, run: Callable[[], Any], flops: int) -> None:
        times = race({"peak": spin, "plain": plain.run, "ours": run})
        of_peak = share(flops, times["ours"], times["peak"])
        of_plain = share(plain.flops, times["plain"], times["peak"])
        row(name, ms(times["ours"]), f"{of_peak:.0%}", f"{of_peak / of_plain:.2f}")

    for name, lengths in _RAGGED.items():
        starts = torch.tensor([(0, 0), *lengths]).cumsum(0).T
        q, (k, v) = torch.randn(int(starts[0, -1]), 8, 64), torch.randn(2, int(starts[1, -1]), 8, 64)
        run = partial(attnspec.varlen, q, k, v, "global", *starts, backend="cpu")
        (queries, keys), heads_first = lengths[-1], partial(torch.transpose, dim0=0, dim1=1)
        last = (heads_first(x)[None] for x in (q[-queries:], k[-keys:], v[-keys:]))
        check(heads_first(run()[-1:])[None], attnspec.reference("global", *last, rows=[queries - 1]))
        ids = dict(
            zip(
                ("query_document_ids", "document_ids"),
                (torch.repeat_interleave(x.diff())[None] for x in starts),
                strict=True,
            )
        )
        by_keywords = partial(plain.module, *(heads_first(x)[None].contiguous() for x in (q, k, v)), **ids)
        check(heads_first(by_keywords()[0]), run())
        flops = 4 * 64 * 8 * sum(m * n - m * (m - 1) // 2 for m, n in lengths)
        report(name, by_keywords, flops)
        report("the same by `varlen`", run, flops)
    for name, (dim, value_dim, heads, kv_heads) in _HEADS.items():
        qkv = [
            torch.randn(1, *size)
            for size in ((heads, 4096, dim), (kv_heads, 4096, dim), (kv_heads, 4096, value_dim))
        ]
        run = partial(plain.module, *qkv)
        check(run()[:, :, [4095]], attnspec.reference("global", *qkv, rows=[4095]))
        report(f"heads of {name}, at 4K", run, (dim + value_dim) * heads * 4096 * 4097)


def _training(attend: Callable[..., Tensor], qkv: tuple[Tensor, ...]) -> Callable[[], Any]:
    leaves, grad = [x.detach().requires_grad_() for x in qkv], torch.randn_like(qkv[0])
    return lambda: torch.autograd.grad(attend(*leaves), leaves, grad)
