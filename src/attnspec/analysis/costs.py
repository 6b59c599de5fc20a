"""`attnspec.pairs` and `attnspec.cost`: the pairs, FLOPs and KV cache of a pattern, by layer and in total.

`counting.py` counts the pairs, and `sizes.py` says what a pair and a cached key cost. This module puts the
two together, and settles what to assume for inputs that the caller left out.

An **indexer** is a small network in a layer, as in DeepSeek-V3.2, that scores all earlier tokens and writes
the best `index_topk` of them into a table of links.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from fractions import Fraction
from typing import Any

from numpy.typing import ArrayLike

from attnspec import stored
from attnspec.analysis.counting import choice_products, mean_pairs, most_pairs, planned_pairs
from attnspec.analysis.sequence import Inputs, TokenSequence, first_alike, same_pattern
from attnspec.analysis.sizes import CachedKeys, Sizes, cached_keys, product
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
    """The cost of one forward pass over one sequence. A figure is None if a size that it needs is unknown."""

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
    """Returns exactly how many (query, key) pairs one head of a layer sees in one sequence.

    Args:
        layer: One layer, or its text.
        n: The number of keys.
        head: The query head to count.
        queries, inputs, document_ids, query_document_ids, heads: As for `cost`.

    Raises:
        ValueError: If an argument does not fit, or the count depends on what `top` chooses.

    >>> pairs("local(4)", 12)
    42
    >>> pairs("global", 5, document_ids=[0, 0, 0, 1, 1])
    9
    """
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
    """Returns the pairs, FLOPs and KV cache of one forward pass over a sequence of `n` tokens.

    Args:
        layout: The layers, or their text.
        n: The number of keys.
        queries: The number of queries, by default `n`. Outside a `cross` file, fewer are the last tokens,
            and the rest count as cached.
        inputs: The arrays that the patterns read, by name. A leading batch axis may be left out.
        document_ids: (n,). Each run of equal ids is a document, and no pair crosses from one to another.
        query_document_ids: (queries,). The same for the queries, if they are not the keys' tokens.
        links: For each table of links that is not in `inputs`, the links in a row of it. Such tables and
            `top` are counted from their sizes, and the result's `at_most` says if that gave a bound.
        heads, kv_heads, head_dim, d_model, layer_params: Each replaces the file's size in every layer.
        dtype: The cache's, as a name or as a dtype of numpy or torch.
        estimate: `random` draws anew for each head of each layer, and an exact count repeats every draw.
            With this, a sample stands for all where that would be slow, and the result's `sampled` is true.

    Raises:
        ValueError: If an input is missing, an argument does not fit, or heads differ and their number is
            unknown. A `PatternError`, which is one, if the pattern is invalid or fails at this length.

    >>> total = cost("local(4); global", 12, heads=2, head_dim=8)
    >>> total.pairs, total.layers[0].pairs, total.all_global.pairs
    (120, 42, 156)
    >>> total.cache_tokens, total.cache_bytes
    (16, 1024)
    """
    layout, assumed_zero = without_optional_inputs(
        as_layout(layout), [*by_lower_case_name(inputs), *by_lower_case_name(links)]
    )
    overrides = {
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "d_model": d_model,
        "layer_params": layer_params,
    }
    layer_sizes = Sizes.of_layers(layout, dtype, **overrides)
    widths = table_widths(layout, links, by_lower_case_name(inputs))
    sequence = TokenSequence(n, heads, inputs, document_ids, queries, query_document_ids, widths)

    # Layers with the same plan are counted once, through their stand-in.
    stand_ins = first_alike(layout)
    planned = {layer.number: layer for layer in stand_ins if layer.attends}
    counts = mean_pairs(planned.values(), sequence, estimate)
    top_products = {
        number: choice_products(layer, sequence.batch(layer))
        for number, layer in planned.items()
        if layer.tops
    }
    layer_pairs = [counts.pairs.get(stand_in.number, Fraction()) for stand_in in stand_ins]
    layer_keys = cached_keys(layout, stand_ins, layer_sizes, sequence)
    global_pairs, global_keys = _global_layer(layout, sequence)

    layers = []
    for layer, stand_in, sizes, pair_count, keys in zip(
        layout, stand_ins, layer_sizes, layer_pairs, layer_keys, strict=True
    ):
        if not layer.attends:
            layers.append(_mixer_figures(layer, sizes, sequence.queries))
            continue
        figures = _attention_figures(sizes, sequence, layout.cross, pair_count, keys)
        if stand_in.number in counts.bounded:
            figures = replace(figures, at_most=True)
        if layer.mixer:  # beside the attention
            figures = _plus(figures, choice_flops=0, cache_bytes=sizes.state_bytes(layer))
        if stand_in.number in top_products:
            top_flops = product(top_products[stand_in.number], sizes.flops_per_product)
            figures = _plus(figures, choice_flops=top_flops, cache_bytes=0)
        if sizes.index_dim:  # an indexer scores every pair and keeps a key for every token
            index_flops = product(global_pairs, 2, sizes.index_heads, sizes.index_dim)
            index_bytes = global_keys.tokens * sizes.index_dim * sizes.itemsize
            figures = _plus(figures, choice_flops=index_flops, cache_bytes=index_bytes)
        layers.append(figures)

    all_global = [
        _attention_figures(sizes, sequence, layout.cross, global_pairs, global_keys) for sizes in layer_sizes
    ]
    totals = _totals(layers)
    totals["pairs"] = _int_if_whole(sum(layer_pairs, Fraction()))  # a sum of floats would be rounded
    return Cost(
        **totals,
        n=sequence.n,
        queries=sequence.queries,
        exact=not (counts.sampled or counts.bounded),
        sampled=counts.sampled,
        assumed_zero=assumed_zero,
        sizes=Sizes.settle(layout.model, dtype, **overrides),
        all_global=Figures(**_totals(all_global)),
        layers=tuple(layers),
    )


def kept_keys(layout: Layout, n: int) -> list[CachedKeys]:
    """Returns what each layer's cache keeps of one document of `n` tokens, with no inputs given."""
    layout, _ = without_optional_inputs(layout, ())
    sequence = TokenSequence(n, widths=table_widths(layout, None, ()))
    return cached_keys(layout, first_alike(layout), Sizes.of_layers(layout, "float32"), sequence)


def table_widths(
    layout: Layout, links: Mapping[str, int] | None, given_inputs: Collection[str]
) -> dict[str, int]:
    """Returns the links in a row of each table that is not given: from `links`, or else from `index_topk`.

    Raises ValueError if a table has neither its entries nor a width, or has both.
    """
    widths = indexer_widths(layout, given_inputs) | by_lower_case_name(links)
    tables = run_time_tables(layout)
    for name, width in widths.items():
        if name in given_inputs:
            raise ValueError(f"got both the table '{name}' and its number of links; expected one of them")
        if name not in tables:
            raise ValueError(
                f"got a number of links for '{name}'; expected one of {sorted(tables)}, the tables that "
                "only a top-level '|' term reads, alone or under '&' with ranges"
            )
        if not 0 <= operator.index(width) <= MAX_TOKENS:
            raise ValueError(f"got {width:,} links for '{name}'; expected 0 to {MAX_TOKENS:,}")
    if missing := sorted(tables - {*widths, *given_inputs}):
        raise ValueError(
            f"missing inputs: {', '.join(missing)}. Give each table (--inputs FILE), or for an upper bound "
            f"the links in a row of it, as in links={{'{missing[0]}': 16}} (--links {missing[0]}=16)"
        )
    return {name: operator.index(width) for name, width in widths.items()}


def indexer_widths(layout: Layout, given_inputs: Collection[str]) -> dict[str, int]:
    """Returns the width of each table that is not given, if all the layers that read it have `index_topk`."""
    distinct = [group[0] for group in same_pattern(layout, lambda layer: layer.model.index_topk)]
    widths = {}
    for name in run_time_tables(layout).difference(given_inputs):
        top_ks = [layer.model.index_topk or 0 for layer in distinct if name in layer.inputs_for(Use.LINKS)]
        if all(top_ks):
            widths[name] = max(top_ks)
    return widths


def run_time_tables(layout: Layout) -> set[str]:
    """Returns the tables of links that kernels follow at run time, and that no layer's plan depends on."""
    distinct = [group[0] for group in same_pattern(layout)]
    tables = {name for layer in distinct for name in layer.inputs_for(Use.LINKS)}
    return tables.difference(*(layer.inputs_for(Use.PLAN) for layer in distinct))


def without_optional_inputs(layout: Layout, given_inputs: Collection[str]) -> tuple[Layout, tuple[str, ...]]:
    """Returns the layout as it is when its missing optional inputs are 0 at every token, and their names.

    An input is optional if `ahead` reads it, and each term that reads it is empty where it is 0.
    Gemma 3's `image` is one: with no image, its layers are plain text layers.

    >>> text = "input image; local(4) | ahead(same(image) & where(image[i] != 0))"
    >>> layout, names = without_optional_inputs(as_layout(text), ())
    >>> print(layout[0], names)
    local(4) ('image',)
    """
    given_inputs = {str(name).lower() for name in given_inputs}
    if set(layout.inputs) <= given_inputs:
        return layout, ()
    by_pattern_id = {id(layer.pattern): layer for layer in layout if layer.attends}
    missing = {name for layer in by_pattern_id.values() for name in layer.ahead_only.inputs_for(Use.TOKEN)}
    missing -= given_inputs
    empty = identity(Layer(0, ir.FALSE, causal=False))

    def at_zero(node: Any) -> Any:
        is_missing = isinstance(node, ir.Lookup) and node.name in missing
        return ir.Const(0) if is_missing else ir.map_children(node, at_zero)

    def vanishes(term: ir.Condition) -> bool:
        inner = term.term if isinstance(term, ir.Ahead) else term
        if missing.isdisjoint(Layer(0, inner).inputs_for(Use.TOKEN)):
            return False
        return identity(Layer(0, at_zero(inner), causal=False)) == empty

    reduced = {
        pattern_id: ir.any_of(*(term for term in layer.terms if not vanishes(term)))
        for pattern_id, layer in by_pattern_id.items()
    }
    still_read = {name for pattern in reduced.values() for name in Layer(0, pattern).inputs_for(Use.PATTERN)}
    if not missing or missing & still_read:
        return layout, ()
    layers = (replace(layer, pattern=reduced.get(id(layer.pattern))) for layer in layout)
    return Layout(tuple(layers)), tuple(sorted(missing))


def _global_layer(layout: Layout, sequence: TokenSequence) -> tuple[Fraction, CachedKeys]:
    """Returns the pairs and the cached keys that a `global` layer would have in this layout."""
    batch = sequence.batch(layout[0])
    keys_per_query = batch.queries.position + 1 if layout.causal else batch.queries.length
    kept = sequence.n
    if kept and not layout.cross:
        kept = int(batch.keys.length[-1])  # the last document
    return Fraction(int(keys_per_query.sum())), CachedKeys(kept, 0, (kept,))


def _attention_figures(
    sizes: Sizes, sequence: TokenSequence, cross: bool, pair_count: Fraction, keys: CachedKeys
) -> Figures:
    """Returns the figures of a layer of plain attention that sees so many pairs and keeps those keys."""
    if sizes.kv_from is not None:  # they count in the layer that owns them
        keys = CachedKeys()
    return Figures(
        pairs=_int_if_whole(pair_count),
        density=float(pair_count / max(sequence.n * sequence.queries, 1)),
        attention_flops=product(pair_count, sizes.flops_per_pair),
        weight_flops=sizes.weight_flops(sequence.queries, sequence.n if cross else sequence.queries),
        cache_tokens=keys.tokens,
        cache_bytes=keys.nbytes(sizes),
        choice_flops=0,
        at_most=False,
    )


def _mixer_figures(layer: Layer, sizes: Sizes, tokens: int) -> Figures:
    """Returns the figures of a layer without attention, which has only weights and a state."""
    return Figures(
        pairs=0,
        density=0.0,
        attention_flops=0,
        weight_flops=sizes.weight_flops(tokens, tokens),
        cache_tokens=0,
        cache_bytes=sizes.state_bytes(layer),
        choice_flops=0,
        at_most=False,
    )


def _plus(figures: Figures, choice_flops: int | None, cache_bytes: int | None) -> Figures:
    """Returns the figures with more FLOPs for choosing links, and more bytes of cache."""
    return replace(
        figures,
        attention_flops=_sum([figures.attention_flops, choice_flops]),
        choice_flops=_sum([figures.choice_flops, choice_flops]),
        cache_bytes=_sum([figures.cache_bytes, cache_bytes]),
    )


def _totals(layers: Sequence[Figures]) -> dict[str, Any]:
    """Returns the fields of `Figures` for all these layers together."""
    names = (figure.name for figure in fields(Figures))
    totals = {name: _sum([getattr(layer, name) for layer in layers]) for name in names}
    return totals | {"density": totals["density"] / len(layers), "at_most": bool(totals["at_most"])}


def _sum(figures: list[Any]) -> Any:
    """Returns the sum, or None if any figure is unknown."""
    return None if None in figures else sum(figures)


def _int_if_whole(number: Fraction) -> int | float:
    return int(number) if number.denominator == 1 else float(number)
