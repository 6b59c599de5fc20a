"""Pairs, FLOPs and cache, per layer and in total."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from fractions import Fraction
from typing import Any

from numpy.typing import ArrayLike

from attnspec import stored
from attnspec.analysis.counting import choice_products, mean_pairs, most_pairs, planned_pairs
from attnspec.analysis.sequence import Inputs, TokenSequence, first_alike, same_pattern
from attnspec.analysis.sizes import DTYPE_BYTES, CachedKeys, Sizes, cached_keys
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, TableNeeded, by_lower_case_name
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.planner.build import run_time_plan
from attnspec.compiler.simplify.forms import identity
from attnspec.dsl import as_layer, as_layout


@stored.storable
@dataclass(frozen=True)
class Figures:
    """One forward pass over one sequence. A figure is None if a size that it needs is unknown."""

    pairs: int | float  # the mean over heads
    density: float  # pairs ÷ (queries × n), the mean over layers
    attention_flops: int | None  # `choice_flops` included
    weight_flops: int | None
    cache_tokens: int  # keys that the last query, or any later one, may see on any head; 0 with `kv_from`
    cache_bytes: int | None  # the keys and values that each KV head keeps, and mixers' states
    choice_flops: int | None  # the products of `top` with the mean keys of blocks, and those of an indexer
    at_most: bool  # pairs, density and attention_flops are upper bounds: a call's links may give fewer


@stored.storable
@dataclass(frozen=True)
class Cost(Figures):
    """The totals of a layout, with each layer's figures and those of `global` in every layer's place."""

    n: int
    queries: int
    exact: bool  # neither `at_most` nor `sampled`
    sampled: bool  # only with `estimate=True`
    assumed_zero: tuple[str, ...]  # inputs that were not given; see `without_optional_inputs`
    sizes: Sizes = field(repr=False)  # of the `model` line
    all_global: Figures = field(repr=False)
    layers: tuple[Figures, ...] = field(repr=False)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def pairs(
    layer: Layer | Layout | str,
    n: int,
    head: int = 0,
    *,
    queries: int | None = None,
    inputs: Inputs | None = None,
    document_ids: ArrayLike | None = None,
    query_document_ids: ArrayLike | None = None,
    heads: int | None = None,
) -> int:
    """Exactly how many (query, key) pairs one head of a layer sees. `queries` defaults to `n`, the keys."""
    layer = as_layer(layer)
    batch = TokenSequence(n, heads, inputs, document_ids, queries, query_document_ids).head_batch(layer, head)
    if not layer.tops:
        return planned_pairs(layer, batch, [head])
    most, is_bound = most_pairs(layer, run_time_plan(layer, batch), {}, range(head, head + 1))
    if is_bound:
        raise TableNeeded(layer.tops[0])
    return int(most)


def cost(
    layout: Layout | Layer | str,
    n: int,
    *,
    queries: int | None = None,
    inputs: Inputs | None = None,
    document_ids: ArrayLike | None = None,
    query_document_ids: ArrayLike | None = None,
    links: Mapping[str, int] | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    d_model: int | None = None,
    layer_params: int | None = None,
    dtype: object = "bfloat16",
    estimate: bool = False,
) -> Cost:
    """What `n` tokens cost. A size given here replaces the file's in every layer; `dtype` is the cache's.

    `queries` defaults to `n`, the keys. Outside a `cross` file, fewer are the last, and the rest are cached.
    `random` draws anew for each head of each layer, and an exact count repeats every draw. With `estimate`,
    a sample of the heads stands for all where that would be slow, and the result's `exact` is False.
    `links` gives the links in a row of each table that is not in `inputs`. Those and `top` are counted from
    their sizes, and `at_most` says if that gave a bound.
    """
    layout, assumed_zero = without_optional_inputs(
        as_layout(layout), [*by_lower_case_name(inputs), *by_lower_case_name(links)]
    )
    given = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "d_model": d_model}
    given["layer_params"] = layer_params
    layer_sizes = Sizes.of_layers(layout, dtype, **given)
    widths = table_widths(layout, links, by_lower_case_name(inputs))
    sequence = TokenSequence(n, heads, inputs, document_ids, queries, query_document_ids, widths)
    n, asking, firsts = sequence.n, sequence.queries, first_alike(layout)
    planned = {first.number: first for first in firsts if first.attends}
    counts, bounded, sampled = mean_pairs(planned.values(), sequence, estimate)
    products = {number: choice_products(x, sequence.batch(x)) for number, x in planned.items() if x.tops}

    def figures(
        sizes: Sizes, count: Fraction, keys: CachedKeys, state: int | None = 0, first: Layer | None = None
    ) -> Figures:
        attends, number = (first.attends, first.number) if first else (True, -1)
        keys = keys if sizes.kv_from is None else CachedKeys()
        attention = _times(count, sizes.flops_per_pair) if attends else 0
        kept = keys.nbytes(sizes) if attends else 0
        choice = _times(products[number], sizes.flops_per_product) if number in products else 0
        return Figures(
            pairs=_plain(count),
            density=float(count / max(n * asking, 1)),
            attention_flops=_sum(attention, choice),
            weight_flops=sizes.weight_flops(asking, n if layout.cross and attends else asking),
            cache_tokens=keys.tokens,
            cache_bytes=_sum(kept, state),
            choice_flops=choice,
            at_most=number in bounded,
        )

    layer_pairs = [counts.get(first.number, Fraction()) for first in firsts]
    cached = cached_keys(layout, firsts, layer_sizes, sequence)
    states = map(Sizes.state_bytes, layer_sizes, layout)
    batch = sequence.batch(layout[0])
    tokens, kept = batch.queries, n if layout.cross or not n else int(batch.keys.length[-1])
    dense_pairs = Fraction(int((tokens.position + 1 if layout.causal else tokens.length).sum()))
    plain = map(figures, layer_sizes, layer_pairs, cached, states, firsts)
    layers = tuple(
        _with_indexer(*each, dense_pairs, kept) for each in zip(plain, layer_sizes, layout, strict=True)
    )
    dense = tuple(figures(sizes, dense_pairs, CachedKeys(kept, 0, (kept,))) for sizes in layer_sizes)
    totals = _total(layers)
    totals["pairs"] = _plain(sum(layer_pairs, Fraction()))
    return Cost(
        **totals,
        n=n,
        queries=asking,
        exact=not (sampled or bounded),
        sampled=sampled,
        assumed_zero=assumed_zero,
        sizes=Sizes.settle(layout.model, dtype, **given),
        all_global=Figures(**_total(dense)),
        layers=layers,
    )


def kept_keys(layout: Layout, n: int) -> list[CachedKeys]:
    """What each layer's cache holds of `n` tokens of plain text."""
    layout = without_optional_inputs(layout, ())[0]
    sequence = TokenSequence(n, widths=table_widths(layout, None, ()))
    return cached_keys(layout, first_alike(layout), Sizes.of_layers(layout, "float32"), sequence)


def table_widths(layout: Layout, links: Mapping[str, int] | None, given: Collection[str]) -> dict[str, int]:
    """`links`, checked. Raises ValueError if a table that it could stand for is in neither it nor `given`."""
    widths, sizable = indexer_widths(layout, given) | by_lower_case_name(links), run_time_tables(layout)
    for name, width in widths.items():
        if name in given:
            raise ValueError(f"got both the table '{name}' and its number of links; expected one of them")
        if name not in sizable:
            raise ValueError(
                f"got a number of links for '{name}'; expected one of {sorted(sizable)}, the tables that "
                "only a top-level '|' term reads, alone or under '&' with ranges"
            )
        if not 0 <= operator.index(width) <= MAX_TOKENS:
            raise ValueError(f"got {width:,} links for '{name}'; expected 0 to {MAX_TOKENS:,}")
    if missing := sorted(sizable - {*widths, *given}):
        raise ValueError(
            f"missing inputs: {', '.join(missing)}. Give each table (--inputs FILE), or for an upper bound "
            f"the links in a row of it, as in links={{'{missing[0]}': 16}} (--links {missing[0]}=16)"
        )
    return {name: operator.index(width) for name, width in widths.items()}


def indexer_widths(layout: Layout, given: Collection[str]) -> dict[str, int]:
    """The links in a row of each table that is not given, where all layers that read it have `index_topk`."""
    tables = run_time_tables(layout).difference(given)
    distinct = [first for first, *_ in same_pattern(layout, lambda layer: layer.model.index_topk)]
    widths = {
        name: [x.model.index_topk or 0 for x in distinct if name in x.inputs_for(Use.LINKS)]
        for name in tables
    }
    return {name: max(each) for name, each in widths.items() if all(each)}


def run_time_tables(layout: Layout) -> set[str]:
    """Those that no layer needs in order to be planned."""
    distinct = [first for first, *_ in same_pattern(layout)]
    return {x for layer in distinct for x in layer.inputs_for(Use.LINKS)}.difference(
        *(layer.inputs_for(Use.PLAN) for layer in distinct)
    )


def without_optional_inputs(layout: Layout, given: Collection[str]) -> tuple[Layout, tuple[str, ...]]:
    """The layout when its missing optional inputs are 0 at every token, and their names.

    An input is optional if `ahead` reads it, and each term that reads it is empty where it is 0: `image`.
    """
    given = {str(name).lower() for name in given}
    if set(layout.inputs) <= given:
        return layout, ()
    distinct = {id(layer.pattern): layer for layer in layout if layer.attends}
    missing = {name for layer in distinct.values() for name in layer.ahead_only.inputs_for(Use.TOKEN)} - given
    never = identity(Layer(0, ir.FALSE, False))

    def at_zero(node: Any) -> Any:
        is_missing = isinstance(node, ir.Lookup) and node.name in missing
        return ir.Const(0) if is_missing else ir.map_children(node, at_zero)

    def vanishes(term: ir.Condition) -> bool:
        inner = term.term if isinstance(term, ir.Ahead) else term
        return (
            bool(missing.intersection(Layer(0, inner).inputs_for(Use.TOKEN)))
            and identity(Layer(0, at_zero(inner), False)) == never
        )

    patterns = {
        key: ir.any_of(*(t for t in layer.terms if not vanishes(t))) for key, layer in distinct.items()
    }
    if not missing or any(
        missing.intersection(Layer(0, x).inputs_for(Use.PATTERN)) for x in patterns.values()
    ):
        return layout, ()
    layers = (replace(layer, pattern=patterns.get(id(layer.pattern))) for layer in layout)
    return Layout(tuple(layers)), tuple(sorted(missing))


def _with_indexer(figures: Figures, sizes: Sizes, layer: Layer, pairs: Fraction, tokens: int) -> Figures:
    """An indexer keeps a key for each token and scores all `pairs`, whatever the pattern."""
    if not (layer.attends and sizes.index_dim):
        return figures
    flops = _times(pairs, sizes.index_heads and 2 * sizes.index_heads * sizes.index_dim)
    return replace(
        figures,
        attention_flops=_sum(figures.attention_flops, flops),
        choice_flops=_sum(figures.choice_flops, flops),
        cache_bytes=_sum(figures.cache_bytes, tokens * sizes.index_dim * DTYPE_BYTES[sizes.dtype]),
    )


def _sum(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a + b


def _total(layers: tuple[Figures, ...]) -> dict[str, Any]:
    columns = {each.name: [getattr(layer, each.name) for layer in layers] for each in fields(Figures)}
    totals: dict[str, Any] = {
        name: None if None in column else sum(column) for name, column in columns.items()
    }
    return totals | {"density": totals["density"] / len(layers), "at_most": bool(totals["at_most"])}


def _times(count: Fraction | int, each: int | None) -> int | None:
    return None if each is None else round(count * each)


def _plain(number: Fraction) -> int | float:
    return int(number) if number.denominator == 1 else float(number)
