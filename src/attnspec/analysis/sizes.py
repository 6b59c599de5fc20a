"""A layer's sizes, the FLOPs and bytes that follow from them, and the keys that its KV cache keeps.

`costs.py` multiplies these by counts of pairs and tokens. A pattern file need not give every size, so
throughout this module None stands for unknown, and a figure that needs an unknown size is None too.
"""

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
        models = dict.fromkeys(layer.model for layer in layout)
        settled = {model: Sizes.settle(model, dtype, **overrides) for model in models}
        return [settled[layer.model] for layer in layout]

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
        return self.latent_dim * self.itemsize if self.latent_dim else self.kv_bytes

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
        # A latent stands for all heads, so it is kept while any of them needs it.
        tokens = self.tokens if sizes.latent_dim else Fraction(sum(self.by_head), len(self.by_head))
        key_bytes = product(tokens, sizes.cached_bytes)
        mean_bytes = product(self.block_means, sizes.block_mean_bytes) if self.block_means else 0
        return None if key_bytes is None or mean_bytes is None else key_bytes + mean_bytes


def cached_keys(
    layout: Layout, stand_ins: list[Layer], layer_sizes: list[Sizes], sequence: TokenSequence
) -> list[CachedKeys]:
    """Returns, for each layer, the keys that it or a layer with `kv_from` it may still see.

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

    # As in the real cache, only the last document's keys can be alive.
    length = int(batches[0].keys.length[-1])
    inputs = {name: values[-length:] for batch in batches for name, values in batch.keys.values.items()}
    keys = replace(batches[0].keys[-length:], values=inputs)

    alive_on_any_head = np.zeros(length, bool)
    by_head = np.zeros(kv_heads, np.int64)
    classes = head_classes([(layer, max(heads, kv_heads)) for layer, heads in readers], kv_heads)
    for predicates, class_heads in classes.items():
        is_alive = may_be_seen(predicates, keys, length - 1)
        alive_on_any_head |= is_alive
        by_head[class_heads] = is_alive.sum()
    block_means = sum(length // block for block in block_sizes(readers))
    return CachedKeys(int(alive_on_any_head.sum()), block_means, tuple(by_head.tolist()))
