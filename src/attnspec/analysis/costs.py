"""`attnspec.pairs` and `attnspec.cost`: the pairs, FLOPs and KV cache of a pattern, by layer and in total.

`counting.py` counts the pairs, and `Sizes` says what one pair and one cached key cost. A pattern file need
not give every size, so here None stands for unknown, and a figure that needs an unknown size is None too.

Layers with the same plan are counted once, through one of them, their **stand-in**. `counting.py` says what
an indexer is.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from attnspec import stored
from attnspec.analysis.counting import choice_products, mean_pairs, most_pairs, planned_pairs, table_widths
from attnspec.analysis.sequence import (
    Inputs,
    TokenSequence,
    first_alike,
    positive,
    same_pattern,
    without_optional_inputs,
)
from attnspec.backends.rounding import stored_width
from attnspec.compiler.batch import NODE, TableNeeded, Tokens, by_lower_case_name
from attnspec.compiler.layout import Layer, Layout, Model
from attnspec.compiler.simplify.liveness import block_sizes, head_classes, may_be_seen
from attnspec.dsl import as_layer, as_layout

DTYPE_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "float8": 1, "int8": 1}

# A Mamba-1 mixer as Jamba has it: each of 2 × d_model channels keeps a state of 16 and its last 4 inputs.
_MAMBA_VALUES_PER_CHANNEL = 2 * (16 + 4)


def product(*factors: Fraction | int | None) -> int | None:
    """Returns the product as a whole number, or None if any factor is unknown."""
    result: Fraction | int = 1
    for factor in factors:
        if factor is None:
            return None
        result *= factor
    return round(result)


@stored.storable
@dataclass(frozen=True)
class Sizes(Model):
    """The sizes that a file gives a layer, completed, and the dtype of its cache."""

    dtype: str = "bfloat16"
    key_bits: int | None = None  # as the layer's options have them
    value_bits: int | None = None

    @staticmethod
    def settle(model: Model, dtype: object, **overrides: int | None) -> Sizes:
        """Returns the file's sizes with the caller's in their place, and those that follow from the rest.

        `dtype` is a name, or a dtype of numpy or torch.

        >>> sizes = Sizes.settle(Model(heads=8), "float32", d_model=512)
        >>> sizes.kv_heads, sizes.head_dim, sizes.kv_bytes
        (8, 64, 4096)
        """
        dtype_name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
        if dtype_name not in DTYPE_BYTES:
            raise ValueError(f"dtype is {dtype_name!r}; expected one of {', '.join(DTYPE_BYTES)}")
        sizes = asdict(model)
        sizes |= {name: positive(name, size) for name, size in overrides.items() if size is not None}
        if heads := sizes["heads"]:
            sizes["kv_heads"] = sizes["kv_heads"] or heads
            if heads % sizes["kv_heads"]:
                raise ValueError(f"kv_heads is {sizes['kv_heads']}; expected a divisor of heads, {heads}")
            if sizes["head_dim"]:
                sizes["d_model"] = sizes["d_model"] or heads * sizes["head_dim"]
            elif sizes["d_model"] and sizes["d_model"] % heads == 0:
                sizes["head_dim"] = sizes["d_model"] // heads
        return Sizes(**sizes, dtype=dtype_name)

    @staticmethod
    def of_layers(layout: Layout, dtype: object, **overrides: int | None) -> list[Sizes]:
        """Returns the settled sizes of each layer."""
        kinds = [(layer.model, layer.options.key_bits, layer.options.value_bits) for layer in layout]
        settled = {
            (model, *bits): Sizes.settle(model, dtype, **overrides).with_bits(*bits)
            for model, *bits in dict.fromkeys(kinds)
        }
        return [settled[kind] for kind in kinds]

    def with_bits(self, key_bits: int | None, value_bits: int | None) -> Sizes:
        return replace(self, key_bits=key_bits, value_bits=value_bits)

    @property
    def itemsize(self) -> int:
        """The bytes of one cached value."""
        return DTYPE_BYTES[self.dtype]

    def _kv_channels(self, heads: int | None) -> int | None:
        """Returns the channels of one key and one value together, on so many heads."""
        if heads and self.head_dim:
            return heads * (self.head_dim + (self.value_dim or self.head_dim))
        if heads == self.heads and not self.value_dim:  # all heads together are as wide as the model
            return product(2, self.d_model)
        return None

    @property
    def flops_per_pair(self) -> int | None:
        """The FLOPs of one pair on all heads: a multiply and an add for each channel of k and of v."""
        return product(2, self._kv_channels(self.heads))

    @property
    def flops_per_product(self) -> int | None:
        """The FLOPs of one query times one key, on all heads."""
        return product(2, self.heads, self.head_dim) or product(2, self.d_model)

    def weight_flops(self, queries: int, keys: int) -> int | None:
        """Returns the FLOPs of the layer's weights.

        The projections to keys and values run on `keys` tokens, and all other weights on `queries`.
        """
        if not self.layer_params or queries == keys or self.kv_from is not None:
            return product(2, self.layer_params, queries)
        channels = self._kv_channels(self.kv_heads)
        if not (self.d_model and channels):
            return None
        kv_params = self.d_model * channels
        if self.latent_dim:  # down to the latent, and up again
            kv_params = self.latent_dim * (self.d_model + channels)
        if kv_params > self.layer_params:
            raise ValueError(
                f"layer_params is {self.layer_params:,}, but the projections to keys and values "
                f"alone have {kv_params:,} weights"
            )
        return 2 * (kv_params * keys + (self.layer_params - kv_params) * queries)

    @property
    def kv_bytes(self) -> int | None:
        """The bytes of one token's keys and values, as attention reads them."""
        return product(self._kv_channels(self.kv_heads), self.itemsize)

    @property
    def cached_bytes(self) -> int | None:
        """The bytes that the layer caches for one token: its keys and values, or its latent, or none."""
        if self.kv_from is not None:
            return 0
        if self.latent_dim:  # values that are rounded otherwise than the keys are no longer a part of them
            return sum(self._row_bytes(self.latent_dim, bits) for bits in {self.key_bits, self.value_bits})
        if not (self.key_bits or self.value_bits):
            return self.kv_bytes
        if not self.head_dim:
            return None
        value_bytes = self._row_bytes(self.value_dim or self.head_dim, self.value_bits)
        return product(self.kv_heads, self._row_bytes(self.head_dim, self.key_bits) + value_bytes)

    def _row_bytes(self, dim: int, bits: int | None) -> int:
        return stored_width(dim, bits) if bits else dim * self.itemsize

    @property
    def block_mean_bytes(self) -> int | None:
        """The bytes of one block's mean key, which `top` chooses by. It is kept in float32 at least."""
        return product(self.kv_heads, self.head_dim, max(self.itemsize, 4))

    @property
    def query_bytes(self) -> int | None:
        """The bytes of one token's queries, outputs and log-sum-exps."""
        if not (self.heads and self.head_dim):
            return None
        channels = self.head_dim + (self.value_dim or self.head_dim)
        return self.heads * (channels * self.itemsize + max(self.itemsize, 4))

    def state_bytes(self, layer: Layer) -> int | None:
        """Returns the bytes that the layer's mixer, if it has one, caches for a sequence of any length."""
        if layer.is_mamba:
            return product(_MAMBA_VALUES_PER_CHANNEL, self.d_model, self.itemsize)
        mixer = layer.mixer
        if mixer is None:
            return 0
        if not mixer.has_known_state:
            return None
        return (mixer.state or 0) * self.itemsize + (mixer.float32_state or 0) * 4


class CachedKeys(NamedTuple):
    """How much of a sequence one layer's cache keeps."""

    tokens: int = 0  # that any head keeps
    block_means: int = 0  # for `top`
    by_head: tuple[int, ...] = (0,)  # the tokens that each KV head keeps; one entry if they are all alike

    def nbytes(self, sizes: Sizes) -> int | None:
        """Returns the bytes of these keys, their values and the block means, in a layer of those sizes."""
        # A latent stands for all heads, so it is kept while any of them needs it.
        tokens = self.tokens if sizes.latent_dim else Fraction(sum(self.by_head), len(self.by_head))
        key_bytes = product(tokens, sizes.cached_bytes)
        mean_bytes = product(self.block_means, sizes.block_mean_bytes) if self.block_means else 0
        return _sum(key_bytes, mean_bytes)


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
        """Returns all the figures as plain data, as `attnspec cost --json` prints them."""
        figures = asdict(self)
        del figures["sizes"]["key_bits"], figures["sizes"]["value_bits"]  # a `model` line has none
        return figures


def pairs(
    layer: Layer | Layout | str,
    n: int,
    head: int = 0,
    *,
    queries: int | None = None,
    inputs: Inputs | None = None,
    document_ids: ArrayLike | None = None,
    query_document_ids: ArrayLike | None = None,
    parents: ArrayLike | None = None,
    heads: int | None = None,
) -> int:
    """Returns exactly how many (query, key) pairs one head of a layer sees in one sequence.

    Args:
        layer: One layer, or its text.
        n: The number of keys.
        head: The query head to count.
        queries, inputs, document_ids, query_document_ids, parents, heads: As for `cost`.

    Raises:
        ValueError: If an argument does not fit, or the count depends on what `top` chooses.

    >>> pairs("local(4)", 12)
    42
    >>> pairs("global", 5, document_ids=[0, 0, 0, 1, 1])
    9
    """
    layer = as_layer(layer)
    sequence = TokenSequence(n, heads, inputs, document_ids, queries, query_document_ids, parents=parents)
    batch = sequence.head_batch(layer, head)
    if not layer.tops:
        return planned_pairs(layer, batch, [head])
    most, is_bound = most_pairs(layer, batch, {}, range(head, head + 1))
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
    parents: ArrayLike | None = None,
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
        parents: (n,), in the place of `document_ids`: each token's parent in a tree, or -1. The cache
            is then that of the last token's path.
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
    sequence = TokenSequence(n, heads, inputs, document_ids, queries, query_document_ids, widths, parents)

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
        choice_flops: int | None = 0
        other_bytes = sizes.state_bytes(layer)  # of a mixer beside the attention
        if stand_in.number in top_products:
            choice_flops = product(top_products[stand_in.number], sizes.flops_per_product)
        if sizes.index_dim:  # an indexer scores every pair and keeps a key for every token
            choice_flops = _sum(choice_flops, product(global_pairs, 2, sizes.index_heads, sizes.index_dim))
            other_bytes = _sum(other_bytes, global_keys.tokens * sizes.index_dim * sizes.itemsize)
        at_most = stand_in.number in counts.bounded
        layers.append(
            _attention_figures(
                sizes, sequence, layout.cross, pair_count, keys, choice_flops, other_bytes, at_most
            )
        )

    global_figures = {
        sizes: _attention_figures(
            sizes.with_bits(None, None), sequence, layout.cross, global_pairs, global_keys
        )
        for sizes in dict.fromkeys(layer_sizes)
    }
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
        all_global=Figures(**_totals([global_figures[sizes] for sizes in layer_sizes])),
        layers=tuple(layers),
    )


def kept_keys(layout: Layout, n: int) -> list[CachedKeys]:
    """Returns what each layer's cache keeps of one document of `n` tokens, with no inputs given."""
    layout, _ = without_optional_inputs(layout, ())
    sequence = TokenSequence(n, widths=table_widths(layout, None, ()))
    return cached_keys(layout, first_alike(layout), Sizes.of_layers(layout, "float32"), sequence)


def cached_keys(
    layout: Layout, stand_ins: list[Layer], layer_sizes: list[Sizes], sequence: TokenSequence
) -> list[CachedKeys]:
    """Returns, for each layer, the keys that it may still see, or that a layer which shares its cache may.

    `stand_ins` is `first_alike(layout)`. The proof that a key is dead is the one that the real cache uses.
    """
    attending = {layer.number: layer for layer in stand_ins if sequence.n and layer.attends}
    # What `random` may draw is the same in every layer, so here one layer stands for all with its pattern.
    first_number = {
        layer.number: group[0].number for group in same_pattern(attending.values()) for layer in group
    }
    readers: dict[int, set[int]] = {layer.number: set() for layer in layout}  # of each layer's keys
    for layer, stand_in in zip(layout, stand_ins, strict=True):
        if stand_in.number in attending:
            readers[layout.kv_owner(layer).number].add(first_number[stand_in.number])
    caches = [
        (frozenset(readers[layer.number]), sizes.kv_heads)
        for layer, sizes in zip(layout, layer_sizes, strict=True)
    ]
    kept = {
        (numbers, kv_heads): _live_keys([attending[number] for number in numbers], kv_heads, sequence)
        for numbers, kv_heads in set(caches)
    }
    return [kept[cache] for cache in caches]


def _live_keys(layers: list[Layer], kv_heads: int | None, sequence: TokenSequence) -> CachedKeys:
    """Returns the keys of one cache that the last query or a later one may see, in any of these layers."""
    if not layers:
        return CachedKeys()
    if layers[0].cross:
        return CachedKeys(sequence.n, 0, (sequence.n,))
    batches = [sequence.batch(layer) for layer in layers]
    readers = [(layer, batch.heads) for layer, batch in zip(layers, batches, strict=True)]
    most_heads = max(batch.heads for batch in batches)  # 1 if heads are alike
    kv_heads = min(kv_heads or most_heads, most_heads)

    inputs = {name: values for batch in batches for name, values in batch.keys.values.items()}
    keys = _last_path(replace(batches[0].keys, values=inputs))
    length = len(keys)

    alive_on_any_head = np.zeros(length, bool)
    by_head = np.zeros(kv_heads, np.int64)
    classes = head_classes([(layer, max(heads, kv_heads)) for layer, heads in readers], kv_heads)
    for predicates, class_heads in classes.items():
        is_alive = may_be_seen(predicates, keys, length - 1)
        alive_on_any_head |= is_alive
        by_head[class_heads] = is_alive.sum()
    block_means = sum(length // block for block in block_sizes(readers))
    return CachedKeys(int(alive_on_any_head.sum()), block_means, tuple(by_head.tolist()))


def _last_path(keys: Tokens) -> Tokens:
    """Returns the only keys that a cache can keep: the last document, or in a tree the last token's path."""
    if keys.forest is None:
        return keys[-int(keys.length[-1]) :]
    nodes = keys.values[NODE]
    return keys[keys.forest.is_on_path(nodes[-1], nodes)]


def _global_layer(layout: Layout, sequence: TokenSequence) -> tuple[Fraction, CachedKeys]:
    """Returns the pairs and the cached keys that a `global` layer would have in this layout."""
    batch = sequence.batch(layout[0])
    keys_per_query = batch.queries.position + 1 if layout.causal else batch.queries.length
    kept = sequence.n
    if kept and not layout.cross:
        kept = len(_last_path(batch.keys))
    return Fraction(int(keys_per_query.sum())), CachedKeys(kept, 0, (kept,))


def _attention_figures(
    sizes: Sizes,
    sequence: TokenSequence,
    cross: bool,
    pair_count: Fraction,
    keys: CachedKeys,
    choice_flops: int | None = 0,
    other_bytes: int | None = 0,
    at_most: bool = False,
) -> Figures:
    """Returns the figures of a layer that sees so many pairs, and caches those keys and `other_bytes`."""
    if sizes.kv_from is not None:  # they count in the layer that owns them
        keys = CachedKeys()
    return Figures(
        pairs=_int_if_whole(pair_count),
        density=float(pair_count / max(sequence.n * sequence.queries, 1)),
        attention_flops=_sum(product(pair_count, sizes.flops_per_pair), choice_flops),
        weight_flops=sizes.weight_flops(sequence.queries, sequence.n if cross else sequence.queries),
        cache_tokens=keys.tokens,
        cache_bytes=_sum(keys.nbytes(sizes), other_bytes),
        choice_flops=choice_flops,
        at_most=at_most,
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


def _totals(layers: Sequence[Figures]) -> dict[str, Any]:
    """Returns the fields of `Figures` for all these layers together."""
    names = (figure.name for figure in fields(Figures))
    totals = {name: _sum(*(getattr(layer, name) for layer in layers)) for name in names}
    return totals | {"density": totals["density"] / len(layers), "at_most": bool(totals["at_most"])}


def _sum(*figures: Any) -> Any:
    """Returns the sum, or None if any figure is unknown."""
    return None if None in figures else sum(figures)


def _int_if_whole(number: Fraction) -> int | float:
    """Returns a mean over heads as an int, so that it stays exact, or else as a float."""
    return int(number) if number.denominator == 1 else float(number)
