"""Pairs, FLOPs and cache, per layer and in total."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from fractions import Fraction
from typing import Any

from numpy.typing import ArrayLike

from attnspec.analysis.counting import mean_pairs
from attnspec.analysis.layer_groups import first_alike
from attnspec.analysis.sequence import Inputs, TokenSequence
from attnspec.analysis.sizes import Sizes
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.planner import build_plan
from attnspec.compiler.simplify.liveness import may_be_seen
from attnspec.dsl import as_layer, as_layout


@dataclass(frozen=True)
class Figures:
    """One forward pass over one sequence. A figure is None if a size that it needs is unknown."""

    pairs: int | float  # the mean over heads
    density: float  # pairs ÷ n², the mean over layers
    attention_flops: int | None
    weight_flops: int | None
    cache_tokens: int  # keys that the last query, or any later one, may see on any head
    cache_bytes: int | None  # those keys and their values, and the state of mamba layers


@dataclass(frozen=True)
class Cost(Figures):
    """The totals of a layout, with each layer's figures and those of `global` in every layer's place."""

    n: int
    exact: bool  # False only with `estimate=True`
    sizes: Sizes = field(repr=False)
    all_global: Figures = field(repr=False)
    layers: tuple[Figures, ...] = field(repr=False)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def pairs(
    layer: Layer | Layout | str,
    n: int,
    head: int = 0,
    *,
    inputs: Inputs | None = None,
    document_ids: ArrayLike | None = None,
    heads: int | None = None,
) -> int:
    """Exactly how many (query, key) pairs one head of a layer sees in `n` tokens."""
    layer = as_layer(layer)
    batch = TokenSequence(n, heads, inputs, document_ids).head_batch(layer, head)
    return build_plan(layer, batch, [head]).pairs


def cost(
    layout: Layout | Layer | str,
    n: int,
    *,
    inputs: Inputs | None = None,
    document_ids: ArrayLike | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    d_model: int | None = None,
    layer_params: int | None = None,
    dtype: object = "bfloat16",
    estimate: bool = False,
) -> Cost:
    """What `n` tokens cost. Sizes default to the file's `model`; `dtype` is the cache's.

    `random` draws anew for each head of each layer, and an exact count repeats every draw. With `estimate`,
    a sample of the heads stands for all where that would be slow, and the result's `exact` is False.
    """
    layout = as_layout(layout)
    given = {"kv_heads": kv_heads, "head_dim": head_dim, "d_model": d_model, "layer_params": layer_params}
    sizes = Sizes.settle(layout.model, dtype, heads=heads, **given)
    sequence = TokenSequence(n, heads, inputs, document_ids)
    n, firsts = sequence.n, first_alike(layout)
    planned = {first.number: first for first in firsts if not first.is_mamba}
    counts, exact = mean_pairs(planned.values(), sequence, estimate)
    cached = _cache_tokens(planned.values(), sequence)

    def figures(count: Fraction, tokens: int, mamba: bool = False) -> Figures:
        return Figures(
            pairs=_plain(count),
            density=float(count / max(n, 1) ** 2),
            attention_flops=0 if mamba else _times(count, sizes.flops_per_pair),
            weight_flops=_times(n, sizes.flops_per_token),
            cache_tokens=tokens,
            cache_bytes=sizes.mamba_bytes if mamba else _times(tokens, sizes.bytes_per_token),
        )

    each = [(counts.get(first.number, Fraction()), cached.get(first.number, 0)) for first in firsts]
    layers = tuple(figures(*own, layer.is_mamba) for own, layer in zip(each, layout, strict=True))
    tokens = sequence.tokens(layout[0])
    dense_pairs = int((tokens.position + 1 if layout.causal else tokens.length).sum())
    dense = figures(Fraction(dense_pairs), int(tokens.length[-1]) if n else 0)
    totals = _total(layers)
    totals["pairs"] = _plain(sum((count for count, _ in each), Fraction()))
    return Cost(
        **totals,
        n=n,
        exact=exact,
        sizes=sizes,
        all_global=Figures(**_total((dense,) * len(layout))),
        layers=layers,
    )


def _cache_tokens(layers: Iterable[Layer], sequence: TokenSequence) -> dict[int, int]:
    """By layer number. As in the cache itself, only the last document's keys can be alive."""
    by_pattern: dict[object, int] = {}  # what `random` may draw is the same in every layer
    counts = {}
    for layer in layers if sequence.n else ():
        if layer.pattern not in by_pattern:
            batch = sequence.batch(layer)
            last = batch.keys[-batch.keys.length[-1] :]
            by_pattern[layer.pattern] = int(may_be_seen(layer, last, len(last) - 1, batch.heads).sum())
        counts[layer.number] = by_pattern[layer.pattern]
    return counts


def _total(layers: tuple[Figures, ...]) -> dict[str, Any]:
    columns = {each.name: [getattr(layer, each.name) for layer in layers] for each in fields(Figures)}
    totals: dict[str, Any] = {
        name: None if None in column else sum(column) for name, column in columns.items()
    }
    return totals | {"density": totals["density"] / len(layers)}


def _times(count: Fraction | int, each: int | None) -> int | None:
    return None if each is None else round(count * each)


def _plain(number: Fraction) -> int | float:
    return int(number) if number.denominator == 1 else float(number)
