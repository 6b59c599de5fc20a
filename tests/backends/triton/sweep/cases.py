"""The sweep's calls. Each says in plain torch which pairs its pattern sees, and their scores."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import attnspec

OfPairs = Callable[[Any], Any]  # gets i, j, n, h, b, q, k and the inputs as attributes, and for a score qk


@dataclass(frozen=True)
class Case:
    pattern: str
    sees: OfPairs = lambda t: True  # before the causal cut
    score: OfPairs = lambda t: t.qk
    length: int = 333
    queries: int | None = None
    batch: int = 1
    heads: tuple[int, int] = 2, 1  # of queries, and of keys
    dims: tuple[int, int] = 64, 64  # of q and k, and of v
    layout: str = "plain"  # of q, k and v in memory
    padded: bool = False
    packed: bool = False
    sinks: bool = False
    latent: bool = False  # V is a view of K
    infinite: int = 0  # a key whose value holds inf
    steps: tuple[int, ...] = ()  # the tokens of cached calls after a prompt
    drafts: bool = False  # each step's tokens come in a tree, mixed with a wrong branch
    sequences: tuple[tuple[int, int], ...] = ()  # the queries and keys of each, in a call of `paged`
    page_size: int = 16
    inputs: dict[str, Callable[[], Tensor]] = field(default_factory=dict)
    options: dict[str, float] = field(default_factory=dict)
    processors: int | None = None  # with few, even a short call picks its tiles by their cost
    bits: tuple[int, int] = 0, 0  # to which the pattern rounds K and V
    as_if_long: bool = False  # it is planned as a long sequence would be
    slack: float = 1  # times the tolerance


def _nearest(i: Tensor, j: Tensor, size: int, width: int) -> Tensor:
    """The window keeps its width at the ends of the axis."""
    first = (i - width // 2).clamp(0, size - width)
    return (first <= j) & (j < first + width)


def _apart(x: Tensor) -> Tensor:
    """Returns x[i] - x[j] for each pair."""
    return x[:, None, :, None] - x[:, None, None]


def _linked(t: Any, block: int) -> Tensor:
    rows = t.picks.repeat_interleave(t.q.shape[1] // t.picks.shape[1], 1)
    return (rows[..., None] == t.j[..., None, :] // block).any(3)


def _top(t: Any, count: int, block: int) -> Tensor:
    means = t.k[:, :, : t.k.shape[2] // block * block].unflatten(2, (-1, block)).mean(3)
    products = (t.q @ means.mT).where(torch.arange(means.shape[2]) < t.i // block, -torch.inf)
    is_chosen = (products.topk(count).indices[..., None] == t.j[..., None, :] // block).any(3)
    return is_chosen | (t.i // block == t.j // block)


def _drawn(pattern: str, **fields: Any) -> Case:
    """The links of `random` come from attnspec's reference."""

    def sees(t: Any) -> Tensor:
        return torch.stack([torch.tensor(attnspec.mask(pattern, t.j.shape[3], h)) for h in range(len(t.h))])

    return Case(pattern, sees, **fields)


def _randn(*shape: int, dtype: torch.dtype = torch.float32) -> Callable[[], Tensor]:
    return lambda: torch.randn(shape).to(dtype)


def _picks(blocks: int, *shape: int) -> dict[str, Callable[[], Tensor]]:
    return {"picks": lambda: torch.randint(-1, blocks + 1, shape)}


_BIG: dict[str, Any] = {"dims": (128, 128)}
_STEPS: dict[str, Any] = {"steps": (1, 1, 5, 1, 17, 1), "heads": (4, 2)}
_ALL: dict[str, Any] = {
    "batch": 2,
    "padded": True,
    "packed": True,
    "sinks": True,
    "options": {"dropout_p": 0.1},
}
causal = Case("global")
window = Case("local(150) | sinks(4)", lambda t: (t.i - t.j < 150) | (t.j < 4), length=520)
narrow = Case("local(5)", lambda t: t.i - t.j < 5)
small = replace(narrow, queries=7, heads=(4, 4), processors=1)
medium = Case("chunked(64)", lambda t: t.i // 64 == t.j // 64, length=380, processors=1)
strided = Case("local(40) | strided(3)", lambda t: (t.i - t.j < 40) | ((t.i - t.j) % 3 == 0), length=600)
fixed = Case("fixed(64, 24)", lambda t: (t.i // 64 == t.j // 64) | (t.j % 64 >= 40), length=600)
bit_mask = Case("where((i * j) % 7 < 3)", lambda t: t.i * t.j % 7 < 3)
image = Case(
    "bidirectional; grid y=20, x=27; along(y, nearest(7)) & along(x, nearest(9))",
    lambda t: _nearest(t.i // 27, t.j // 27, 20, 7) & _nearest(t.i % 27, t.j % 27, 27, 9),
    length=540,
)
softcap = Case("global with softcap=5", score=lambda t: 5 * (t.qk / 5).tanh())
table = Case(
    "input table; global with score = qk + table[h, clamp(i - j, 0, 127)]",
    score=lambda t: t.qk + t.table[t.h, (t.i - t.j).clamp(0, 127)],
    inputs={"table": _randn(2, 128)},
)
nsa = Case(
    "input picks; local(32) | links(picks, block=32, by_slot=true)",
    lambda t: (t.i - t.j < 32) | _linked(t, 32),
    heads=(8, 1),
    inputs=_picks(11, 1, 1, 333, 3),
)
tokens = Case(
    "input picks; links(picks, by_slot=true)",
    lambda t: _linked(t, 1),
    heads=(16, 1),
    inputs=_picks(333, 1, 1, 333, 70),
)
moba = Case("chunked(64) | top(2, block=64)", lambda t: _top(t, 2, 64), length=400)


def _with_dims(dim: int, value_dim: int) -> Case:
    return replace(causal, dims=(dim, value_dim), length=270)


def _paged(case: Case, *sequences: tuple[int, int], **fields: Any) -> Case:
    return replace(case, sequences=sequences, length=sum(keys for _, keys in sequences), **fields)


def _rounded(case: Case, key_bits: int, value_bits: int, **fields: Any) -> Case:
    pattern = f"{case.pattern} with key_bits={key_bits}, value_bits={value_bits}"
    return replace(case, pattern=pattern, bits=(key_bits, value_bits), **fields)


_SERVED = (150, 400), (1, 333), (3, 70), (40, 40), (1, 1)  # prefills and decoding

# Compiling takes nearly all of the time. The cases of a group run mostly the same compiled kernels.
_GROUPS = [
    {
        "causal": causal,
        "full": Case("bidirectional; global", batch=2, length=256),
        "one-token": replace(causal, length=1),
        "narrow": narrow,
        "strided": strided,
        "fixed": fixed,
        "by-head": Case(
            "global if h == 0 else local(20, dilation=3)",
            lambda t: (t.h == 0) | ((t.i - t.j) % 3 == 0) & (t.i - t.j < 60),
        ),
        "scattered": Case(
            "bidirectional; where(j == i * 7 % n or j == i * 31 % n)",
            lambda t: (t.j == t.i * 7 % t.n) | (t.j == t.i * 31 % t.n),
            length=3001,
            heads=(1, 1),
        ),
        "sinks": replace(strided, sinks=True, batch=2, padded=True),
        "window": window,
        "padded-packed": replace(window, batch=2, padded=True, packed=True),
        "long-rows": Case(
            "bidirectional; local(64) | global_tokens(3)",
            lambda t: ((t.i - t.j).abs() <= 32) | (t.i < 3) | (t.j < 3),
            length=4500,
            heads=(1, 1),
        ),
        "infinite": replace(window, infinite=100),
        "layout-projection": replace(window, layout="projection", heads=(2, 2)),
        "decode-causal": replace(causal, **_STEPS),
        "decode-strided": replace(strided, **_STEPS),
        "decode-long": replace(strided, length=2600, heads=(2, 1), steps=(1, 3)),
    },
    {
        "causal-128": replace(causal, **_BIG),
        "few-queries": replace(causal, queries=7, length=4500, **_BIG),
        "infinite-chunks": Case("chunked(200)", lambda t: t.i // 200 == t.j // 200, infinite=100, **_BIG),
        "layout-far": replace(causal, layout="far", **_BIG),
        "strided-128": replace(strided, **_BIG),
        "fixed-128": replace(fixed, **_BIG),
        "decode-strided-128": replace(strided, length=700, steps=(1, 3), **_BIG),
        "decode-128": replace(causal, heads=(8, 1), steps=_STEPS["steps"], **_BIG),
    },
    {"window-128": replace(window, **_BIG), "infinite-128": replace(window, infinite=100, **_BIG)},
    {
        "image": image,
        "video": Case(
            "bidirectional; grid t=6, y=10, x=12; "
            "along(t, nearest(3)) & along(y, nearest(5)) & along(x, nearest(5))",
            lambda t: (
                _nearest(t.i // 120, t.j // 120, 6, 3)
                & _nearest(t.i // 12 % 10, t.j // 12 % 10, 10, 5)
                & _nearest(t.i % 12, t.j % 12, 12, 5)
            ),
            length=720,
        ),
        "infinite-image": replace(image, infinite=100),
    },
    {"softcap": softcap, "decode-softcap": replace(softcap, **_STEPS)},
    {"score-table": table, "decode-table": replace(table, steps=(1, 3, 1))},
    {
        "links-nsa": nsa,
        "links-infinite": replace(nsa, infinite=100),
        "links-moba": moba,
        "links-random": _drawn("local(16) | random(8)"),
        "links-bigbird": _drawn("bidirectional; local(64) | random(2, block=64)", length=600),
        "decode-moba": replace(moba, **_STEPS),
        "decode-many-blocks": Case(
            "chunked(2) | top(65, block=2)", lambda t: _top(t, 65, 2), length=160, **_STEPS
        ),
        "decode-random": _drawn("local(16) | random(8)", **_STEPS),
        "decode-nsa": replace(nsa, steps=(1, 3, 1)),
    },
    {"links-nsa-128": replace(nsa, **_BIG), "links-moba-128": replace(moba, **_BIG)},
    {"dim-40": _with_dims(40, 40), "decode-dim-40": replace(causal, dims=(40, 40), length=200, **_STEPS)},
    {"dim-72": _with_dims(72, 72), "decode-dim-72": replace(causal, dims=(72, 72), length=200, **_STEPS)},
    {
        "dim-256": _with_dims(256, 256),
        "decode-dim-256": replace(causal, dims=(256, 256), length=200, **_STEPS),
    },
    {
        "dim-576-512": _with_dims(576, 512),
        "decode-latent": replace(
            causal, dims=(576, 512), heads=(16, 1), latent=True, length=100, steps=(1, 2)
        ),
    },
]
_ALONE = {
    "small-tiles": small,
    "small-tiles-128": replace(small, **_BIG),
    "small-tiles-256": replace(narrow, processors=1, dims=(256, 256)),
    "small-tiles-576": replace(narrow, processors=1, dims=(576, 512), length=150),
    "medium-tiles": medium,
    "medium-tiles-128": replace(medium, **_BIG),
    "bit-mask": bit_mask,
    "bit-mask-128": replace(bit_mask, **_BIG),
    "image-128": replace(image, **_BIG),
    "layout-unaligned": replace(window, layout="unaligned", heads=(2, 2)),
    "layout-offset": replace(window, layout="offset", heads=(2, 2)),
    "layout-columns": replace(window, layout="columns", heads=(2, 2)),
    "dim-1": replace(_with_dims(1, 1), slack=6),  # a row of one number averages no noise away
    "dim-20-sliced": replace(causal, dims=(20, 36), layout="sliced"),
    "dim-8": _with_dims(8, 8),
    "dim-17": _with_dims(17, 17),
    "dim-32": _with_dims(32, 32),
    "dim-80": _with_dims(80, 80),
    "dim-96": _with_dims(96, 96),
    "dim-160": _with_dims(160, 160),
    "dim-320": _with_dims(320, 320),
    "dim-512": _with_dims(512, 512),
    "dim-192-128": _with_dims(192, 128),
    "dim-64-128": _with_dims(64, 128),
    "dim-128-24": _with_dims(128, 24),
    "dropout": replace(causal, options={"dropout_p": 0.3}, batch=2, padded=True),
    "softcap-128": replace(softcap, **_BIG),
    "alibi": Case("global with alibi", score=lambda t: t.qk - 2.0 ** (-4.0 * (t.h + 1)) * (t.i - t.j)),
    "large-scores": replace(causal, options={"scale": 3.0}, slack=8),
    "score-table-128": replace(table, **_BIG),
    "score-gate": Case(
        "input gate; global with score = qk + gate[b, h, i] - gate[b, h, j]",
        score=lambda t: t.qk + t.gate[..., None] - t.gate[:, :, None],
        inputs={"gate": _randn(1, 2, 333)},
    ),
    "score-pair": Case(
        "input pair; global with score = qk * log(i + 2) / 4 + pair[b, h, i, j]",
        score=lambda t: t.qk * (t.i + 2).double().log() / 4 + t.pair,
        inputs={"pair": _randn(1, 2, 333, 333)},
    ),
    "score-integers": Case(
        "bidirectional; input table; "
        "global with score = (qk + table[(i - j) // 7 % 5] if (j - i) % 9 != 1 else -inf)",
        score=lambda t: (t.qk + t.table[(t.i - t.j) // 7 % 5]).where((t.j - t.i) % 9 != 1, -torch.inf),
        inputs={"table": _randn(5)},
    ),
    "score-functions": Case(
        "input slope; global with score = tanh(qk) * sqrt(1 + j / 99) "
        "+ sigmoid(qk * slope[h]) + erf(qk) - exp(-abs(qk)) + (i + 1) ** 0.25",
        score=lambda t: (
            t.qk.tanh() * (1 + t.j.double() / 99).sqrt()
            + (t.qk * t.slope[t.h]).sigmoid()
            + t.qk.erf()
            - (-t.qk.abs()).exp()
            + (t.i + 1).double() ** 0.25
        ),
        inputs={"slope": _randn(2)},
    ),
    "score-swin": Case(
        "bidirectional; input bias; grid y=14, x=21; along(y, chunked(7)) & along(x, chunked(7)) "
        "with score = qk + bias[(y[i] - y[j] + 6) * 13 + x[i] - x[j] + 6, h]",
        lambda t: (t.i // 147 == t.j // 147) & (t.i % 21 // 7 == t.j % 21 // 7),
        lambda t: (
            t.qk + t.bias[((t.i // 21 - t.j // 21 + 6) * 13 + t.i % 21 - t.j % 21 + 6).clamp(0, 168), t.h]
        ),
        length=294,
        dims=(32, 32),
        inputs={"bias": _randn(169, 2)},
    ),
    "score-vectors": Case(
        "input x, y, z, table; local(200) | strided(5) "
        "with score = qk + table[h, (x[i] - x[j]) % 3, abs(y[i] - y[j]), z[j]] + (z[i] - z[j]) / 4",
        lambda t: (t.i - t.j < 200) | ((t.i - t.j) % 5 == 0),
        lambda t: (
            t.qk + t.table[t.h, _apart(t.x) % 3, _apart(t.y).abs(), t.z[:, None, None]] + _apart(t.z) / 4
        ),
        batch=2,
        padded=True,
        inputs={**dict.fromkeys("xyz", lambda: torch.randint(6, (2, 333))), "table": _randn(2, 3, 6, 6)},
    ),
    "mixed-tiles": replace(strided, **_ALL, dims=(72, 40), layout="projection", infinite=222),
    "mixed-links": replace(
        nsa,
        pattern=nsa.pattern + " with score = qk + slope[h] * (i - j) / 64; input slope",
        score=lambda t: t.qk + t.slope[t.h] * (t.i - t.j) / 64,
        heads=(6, 2),
        dims=(80, 80),
        inputs=_picks(11, 2, 2, 333, 3) | {"slope": _randn(6)},
        **_ALL,
    ),
    "paged": _paged(window, *_SERVED, heads=(4, 2), dims=(32, 32)),
    "paged-128": _paged(strided, *_SERVED, layout="far", sinks=True, **_BIG),
    "paged-odd": _paged(fixed, *_SERVED, page_size=7, layout="unaligned", heads=(4, 2), dims=(72, 40)),
    "paged-image": _paged(image, (540, 540), page_size=48, layout="projection"),
    "paged-freed": _paged(  # no range leaves these pages out, so tiles load them
        Case("where(j < 4 or (i - j) * (i - j) < 256)", lambda t: (t.j < 4) | (t.i - t.j < 16)),
        *((30, 100), (1, 200)),
        page_size=8,
        infinite=90,
    ),
    "paged-scattered": _paged(
        Case("bidirectional; where(j == i * 7 % n)", lambda t: t.j == t.i * 7 % t.n, heads=(1, 1)),
        (3001, 3001),
        page_size=1,
    ),
    "paged-bit-mask": _paged(bit_mask, (200, 333), (1, 90)),
    "paged-moba": _paged(moba, (300, 400), heads=(4, 2)),
    "paged-random": _paged(_drawn("local(16) | random(8)"), (333, 333), page_size=5),
    "paged-decode-moba": _paged(moba, (2, 400), page_size=24, layout="columns"),
    "cached-chunks": Case(
        "global with alibi",
        score=lambda t: t.qk - 2.0 ** (-2.0 * (t.h + 1)) * (t.i - t.j),
        length=500,
        batch=2,
        padded=True,
        heads=(4, 2),
        steps=(170, 1, 150),
    ),
    "cached-chunks-by-head": Case(
        "chunked(64) | top(2, block=64) if h < 2 else local(20)",
        lambda t: _top(t, 2, 64).where(t.h < 2, t.i - t.j < 20),
        length=400,
        heads=(4, 2),
        steps=(100, 100),
    ),
    "links-tokens": tokens,
    "links-latent": replace(tokens, dims=(576, 512)),
    "decode-window": replace(window, batch=2, padded=True, packed=True, sinks=True, **_STEPS),
    "decode-checked": Case(
        "input table, bucket; global with score = qk + table[bucket[min(i - j, 99)]]",
        score=lambda t: t.qk + t.table[t.bucket[(t.i - t.j).clamp(0, 99)]],
        inputs={"table": _randn(9), "bucket": lambda: torch.randint(9, (100,))},
        steps=(1, 3),
    ),
    "decode-unaligned": replace(causal, layout="unaligned", **_STEPS),
    "decode-many-heads": replace(causal, heads=(64, 1), length=140, steps=(1, 2), **_BIG),
    "decode-packed": _rounded(causal, 8, 4, length=200, **_STEPS),
    "decode-packed-top": _rounded(moba, 4, 8, dims=(72, 40), heads=(4, 2), steps=(70, 1, 17)),
    "decode-packed-latent": _rounded(causal, 4, 4, dims=(192, 128), latent=True, length=100, steps=(1, 2)),
    "decode-dim-17": replace(causal, dims=(17, 17), length=200, **_STEPS),
    "decode-offsets": Case(
        "local(8) | strided(23)",
        lambda t: (t.i - t.j < 8) | ((t.i - t.j) % 23 == 0),
        length=200,
        steps=(1, 3),
        as_if_long=True,
    ),
    "decode-searches": Case(
        "input keep; where(j % (9 + i // 16) == 0 or keep[i // 8, j // 8] or i - j in (0, 5000, 70))",
        lambda t: (
            (t.j % (9 + t.i // 16) == 0) | t.keep[t.i // 8, t.j // 8] | (t.i == t.j) | (t.i - t.j == 70)
        ),
        inputs={"keep": lambda: torch.rand(25, 25) < 0.2},
        length=200,
        steps=(1, 3),
        as_if_long=True,
    ),
    "stencil": Case(
        "bidirectional; grid y=18, x=19; where((y[i] - y[j]) ** 2 + (x[i] - x[j]) ** 2 <= 20)",
        lambda t: (t.i // 19 - t.j // 19) ** 2 + (t.i % 19 - t.j % 19) ** 2 <= 20,
        length=342,
        as_if_long=True,
    ),
    "drafts-window": replace(window, batch=2, sinks=True, steps=(3, 17), drafts=True),
    "drafts-strided": replace(strided, steps=(3, 17), drafts=True),
    "drafts-random": _drawn("local(16) | random(8)", steps=(3, 17), drafts=True),
}
GROUPS = _GROUPS + [{name: case} for name, case in _ALONE.items()]
CASES = {name: case for group in GROUPS for name, case in group.items()}
