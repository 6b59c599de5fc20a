"""A model's sizes, and the FLOPs and bytes that follow from them. None stands for unknown."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from attnspec import stored
from attnspec.analysis.sequence import TokenSequence, positive, same_pattern
from attnspec.compiler.layout import Layer, Layout, Model
from attnspec.compiler.simplify.liveness import block_sizes, head_classes, may_be_seen

DTYPE_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "float8": 1, "int8": 1}

# A Mamba-1 mixer as Jamba has it: each of 2 × d_model channels keeps a state of 16 and its last 4 inputs.
_MAMBA_VALUES_PER_CHANNEL = 2 * (16 + 4)


@stored.storable
@dataclass(frozen=True)
class Sizes(Model):
    dtype: str = "bfloat16"

    @staticmethod
    def settle(model: Model, dtype: object, **given: int | None) -> Sizes:
        """A layer's sizes with `given` in their place, and those that follow from the rest."""
        name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
        if name not in DTYPE_BYTES:
            raise ValueError(f"dtype is {name!r}; expected one of {', '.join(DTYPE_BYTES)}")
        sizes = asdict(model) | {key: positive(key, size) for key, size in given.items() if size is not None}
        if heads := sizes["heads"]:
            sizes["kv_heads"] = sizes["kv_heads"] or heads
            if heads % sizes["kv_heads"]:
                raise ValueError(f"kv_heads is {sizes['kv_heads']}; expected a divisor of heads, {heads}")
            if sizes["head_dim"]:
                sizes["d_model"] = sizes["d_model"] or heads * sizes["head_dim"]
            elif sizes["d_model"] and sizes["d_model"] % heads == 0:
                sizes["head_dim"] = sizes["d_model"] // heads
        return Sizes(**sizes, dtype=name)

    @staticmethod
    def of_layers(layout: Layout, dtype: object, **given: int | None) -> list[Sizes]:
        settled = {
            model: Sizes.settle(model, dtype, **given) for model in dict.fromkeys(x.model for x in layout)
        }
        return [settled[layer.model] for layer in layout]

    def _width(self, heads: int | None) -> int | None:
        """The channels of a key and a value on so many heads."""
        if heads and self.head_dim:
            return heads * (self.head_dim + (self.value_dim or self.head_dim))
        return self.d_model and 2 * self.d_model if heads == self.heads and not self.value_dim else None

    @property
    def flops_per_pair(self) -> int | None:
        """On all heads: a multiply and an add a channel for the score, and again for the value."""
        width = self._width(self.heads)
        return width and 2 * width

    @property
    def flops_per_product(self) -> int | None:
        """Of a query with a key, on all heads."""
        if self.heads and self.head_dim:
            return 2 * self.heads * self.head_dim
        return self.d_model and 2 * self.d_model

    def weight_flops(self, queries: int, keys: int) -> int | None:
        """The projections to keys and values run on `keys` tokens, and all other weights on the queries."""
        if not self.layer_params or queries == keys or self.kv_from is not None:
            return self.layer_params and 2 * self.layer_params * queries
        if not (self.d_model and (width := self._width(self.kv_heads))):
            return None
        projections = self.latent_dim * (self.d_model + width) if self.latent_dim else self.d_model * width
        if projections > self.layer_params:
            raise ValueError(
                f"layer_params is {self.layer_params:,}, but the projections to keys and values "
                f"alone have {projections:,} weights"
            )
        return 2 * (projections * keys + (self.layer_params - projections) * queries)

    @property
    def kv_bytes(self) -> int | None:
        """A token's keys and values, as attention reads them."""
        width = self._width(self.kv_heads)
        return width and width * DTYPE_BYTES[self.dtype]

    @property
    def cached_bytes(self) -> int | None:
        """What the layer caches for a token."""
        if self.kv_from is not None:
            return 0
        return self.latent_dim * DTYPE_BYTES[self.dtype] if self.latent_dim else self.kv_bytes

    @property
    def block_mean_bytes(self) -> int | None:
        """A block's mean key on all KV heads, in float32 at least."""
        return (
            self.kv_heads
            and self.head_dim
            and self.kv_heads * self.head_dim * max(DTYPE_BYTES[self.dtype], 4)
        )

    @property
    def query_bytes(self) -> int | None:
        """A token's queries, outputs and log-sum-exps."""
        if not (self.heads and self.head_dim):
            return None
        element = DTYPE_BYTES[self.dtype]
        return self.heads * ((self.head_dim + (self.value_dim or self.head_dim)) * element + max(element, 4))

    def state_bytes(self, layer: Layer) -> int | None:
        """What the layer's mixer caches for a sequence of any length."""
        if layer.is_mamba:
            return self.d_model and _MAMBA_VALUES_PER_CHANNEL * self.d_model * DTYPE_BYTES[self.dtype]
        if (mixer := layer.mixer) is None:
            return 0
        known = (mixer.state or 0) * DTYPE_BYTES[self.dtype] + (mixer.float32_state or 0) * 4
        return known if mixer.has_known_state else None


class CachedKeys(NamedTuple):
    tokens: int = 0  # alive on any head
    block_means: int = 0  # for `top`
    by_head: tuple[int, ...] = (0,)  # for each KV head, or one for all if they are alike

    def nbytes(self, sizes: Sizes) -> int | None:
        """A latent stands for all heads, so it lives while any of them needs it."""
        key_bytes, mean_bytes = sizes.cached_bytes, sizes.block_mean_bytes if self.block_means else 0
        if key_bytes is None or mean_bytes is None:
            return None
        keys = self.tokens if sizes.latent_dim else Fraction(sum(self.by_head), len(self.by_head))
        return round(keys * key_bytes) + self.block_means * mean_bytes


def cached_keys(
    layout: Layout, firsts: list[Layer], layer_sizes: list[Sizes], sequence: TokenSequence
) -> list[CachedKeys]:
    """For each layer, the keys that it, or a layer that reads its keys, may still see."""
    # What `random` may draw is the same in every layer, so one layer stands for all with its pattern.
    distinct = {first.number: first for first in firsts if sequence.n and first.attends}
    alike = {layer.number: group[0] for group in same_pattern(distinct.values()) for layer in group}
    readers: dict[int, frozenset[int]] = dict.fromkeys((layer.number for layer in layout), frozenset())
    for layer, first in zip(layout, firsts, strict=True):
        if first.number in alike:
            readers[layout.kv_owner(layer).number] |= {alike[first.number].number}
    uses = [(readers[layer.number], x.kv_heads) for layer, x in zip(layout, layer_sizes, strict=True)]
    found = {
        (numbers, kv_heads): _live_keys([distinct[number] for number in numbers], kv_heads, sequence)
        for numbers, kv_heads in set(uses)
    }
    return [found[use] for use in uses]


def _live_keys(layers: list[Layer], kv_heads: int | None, sequence: TokenSequence) -> CachedKeys:
    """As in the cache itself, only the last document's keys can be alive. `cross` keeps them all."""
    if not layers:
        return CachedKeys()
    if layers[0].cross:
        return CachedKeys(sequence.n, 0, (sequence.n,))
    batches = [sequence.batch(layer) for layer in layers]
    readers = [(layer, batch.heads) for layer, batch in zip(layers, batches, strict=True)]
    length, most_heads = int(batches[0].keys.length[-1]), max(batch.heads for batch in batches)
    kv_heads = min(kv_heads or most_heads, most_heads)  # one stands for all if the heads are alike
    values = {name: x[-length:] for batch in batches for name, x in batch.keys.values.items()}
    keys, on_any_head = replace(batches[0].keys[-length:], values=values), np.zeros(length, bool)
    by_head = np.zeros(kv_heads, np.int64)
    for forms, heads in head_classes([(layer, max(n, kv_heads)) for layer, n in readers], kv_heads).items():
        is_alive = may_be_seen(forms, keys, length - 1)
        on_any_head |= is_alive
        by_head[heads] = is_alive.sum()
    means = sum(length // size for size in block_sizes(readers))
    return CachedKeys(int(on_any_head.sum()), means, tuple(by_head.tolist()))
