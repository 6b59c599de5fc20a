"""The windows that `fit` may give each KV head, the bits of each layer, their bytes, and how it picks them.

A **head** here is what the cache keeps apart: a KV head, or a layer's latent. Each may keep the model's own
pattern, or be narrowed to a few sinks and a window. An **owner** is a layer that caches keys; layers that
read its keys make its choice. `Choices` counts the bytes, `pricing.py` estimates the losses, and
`choose_bits` and then `allocate` spend a budget.
"""

from __future__ import annotations

import copy
import heapq
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from attnspec import dsl
from attnspec.analysis.costs import Sizes, cost, kept_keys
from attnspec.compiler import ir
from attnspec.compiler.batch import Ints
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.printer import pattern_text
from attnspec.runtime.cache.allocator import most_slots

SINKS = 4
_NARROWEST = 32  # a narrower window would be mostly spare room

Bits = tuple[int | None, int | None]  # of keys and of values
BITS: tuple[Bits, ...] = (None, None), (8, 8), (8, 4), (4, 4)

# For each owner, an index into `Choices.windows` for each of its heads. One past the last window stands for
# the model's own pattern.
Choice = dict[int, Ints]
# For each owner, what the model loses by each index on each head: (heads, windows + 1). Or by each of `BITS`.
Losses = Mapping[int, NDArray[np.float64]]


class Choices:
    """The choices for a model whose own layout is `own`, on texts of `length` tokens, and their sizes."""

    def __init__(
        self, own: Layout, length: int, dtype: object, rounding: bool = False, own_bytes: int | None = None
    ) -> None:
        """`own_bytes` are those of the model's own cache, if its sizes do not give them."""
        self.rounding = rounding
        self.own = own
        self.length = length
        self.dtype = dtype
        # The windows are the powers of two up to two thirds of the length.
        first_power = max(min(_NARROWEST, length // 16), 2).bit_length() - 1
        self.windows = [2**power for power in range(first_power, (2 * length // 3).bit_length())]
        self._sizes = Sizes.of_layers(own, dtype)
        self.owners = {layer.number: own.kv_owner(layer).number for layer in own if layer.attends}
        self.heads = {
            owner: 1 if self._sizes[owner].latent_dim else self._sizes[owner].kv_heads or 1
            for owner in self.owners.values()
        }
        # A model's own bits stay. A latent is rounded only in a cache, and pricing has none.
        self.may_round = [
            owner
            for owner in self.heads
            if rounding and not (self._sizes[owner].latent_dim or any(own[owner].options.bits))
        ]
        self._bits: Mapping[int, Bits] = {}  # of the owners that are rounded
        # For each index, the layout in which all heads have it.
        self.uniform = [self.layout(self.all_at(index)) for index in range(len(self.windows) + 1)]
        kept = [self._kept(layout) for layout in self.uniform]
        # For each owner, the keys that each head keeps under each index: (heads, windows + 1).
        self.keys = {owner: np.stack([by_owner[owner] for by_owner in kept], 1) for owner in self.heads}

        counted = cost(own, length, dtype=dtype).cache_bytes
        if counted is None or not self.heads:
            raise ValueError("this model has no attention layers, or a cache of unknown size")
        own_keys = [(keys[:, -1], self.key_bytes(owner)) for owner, keys in self.keys.items()]
        # transformers keeps one key fewer than a window has.
        not_kept = sum(int((keys < length).sum()) * size for keys, size in own_keys)
        self.own_bytes: int = own_bytes or counted - not_kept
        # What no choice changes, such as mixers' states.
        self._other_bytes = counted - sum(int(keys.sum()) * size for keys, size in own_keys)

    def with_kv_heads(self, kv_heads: Mapping[int, int]) -> Choices:
        """Returns the choices if each layer attends with that many. Some repeat those that they cache."""
        layers = []
        for layer, sizes in zip(self.own, self._sizes, strict=True):
            if layer.attends and not sizes.latent_dim and kv_heads[layer.number] != sizes.kv_heads:
                layer = replace(layer, model=replace(layer.model, kv_heads=kv_heads[layer.number]))
            layers.append(layer)
        if tuple(layers) == self.own.layers:
            return self
        return Choices(Layout(tuple(layers)), self.length, self.dtype, self.rounding, self.own_bytes)

    def with_bits(self, bits: Mapping[int, Bits]) -> Choices:
        """Returns the choices of windows if those owners have those bits."""
        choices = copy.copy(self)
        choices._bits = bits
        return choices

    def least_bytes(self) -> int:
        """Returns the bytes of the smallest cache that can be chosen."""
        return self.with_bits(dict.fromkeys(self.may_round, BITS[-1])).most_bytes(self.all_at(0))

    def all_at(self, index: int) -> Choice:
        """Returns the choice in which every head has that index."""
        return {owner: np.full(heads, index) for owner, heads in self.heads.items()}

    def key_bytes(self, owner: int) -> int:
        """Returns the bytes that one token takes on one of the owner's heads."""
        sizes = self._sizes[owner]
        if owner in self._bits:
            sizes = sizes.with_bits(*self._bits[owner])
        return (sizes.cached_bytes or 0) // self.heads[owner]

    def _kept(self, layout: Layout) -> dict[int, Ints]:
        """Returns how many keys each head of each owner keeps under the layout."""
        kept = kept_keys(layout, self.length)
        return {owner: np.broadcast_to(kept[owner].by_head, heads) for owner, heads in self.heads.items()}

    def _bytes_for(self, owner: int, keys: Ints) -> int:
        return most_slots(keys.tolist(), self.length) * self.key_bytes(owner)

    def layer_bytes(self, owner: int, chosen: Ints) -> int:
        """Returns the bytes of the owner's cache if its heads have those indices."""
        return self._bytes_for(owner, self.keys[owner][np.arange(len(chosen)), chosen])

    def most_bytes(self, choice: Choice) -> int:
        """Returns the most bytes that the real cache takes, with its spare room."""
        return self._other_bytes + sum(self.layer_bytes(owner, chosen) for owner, chosen in choice.items())

    def uniform_window(self, budget: float) -> tuple[int, Layout]:
        """Returns the widest window for all heads that fits, or else the narrowest, and its layout."""

        def is_too_large(window: int) -> bool:
            kept = self._kept(self._with_window(window))
            size = sum(self._bytes_for(owner, keys) for owner, keys in kept.items())
            return self._other_bytes + size > budget

        wider = range(self.windows[0] + 1, self.length - SINKS + 1)
        window = self.windows[0] + bisect_left(wider, True, key=is_too_large)
        return window, self._with_window(window)

    def _with_window(self, window: int) -> Layout:
        return dsl.parse(self._file(self.all_at(0), [window]))

    def layout(self, choice: Choice) -> Layout:
        """Returns the layout of a choice."""
        return dsl.parse(self.text(choice))

    def text(self, choice: Choice) -> str:
        """Returns the pattern file of a choice."""
        return self._file(choice, self.windows)

    def _file(self, choice: Choice, windows: Sequence[int]) -> str:
        own = self.own
        model = own.model
        # The lines before the first layer: sizes, inputs and any grid.
        lines = str(Layout((replace(own[0], model=model),))).splitlines()[:-1]
        lines += ["", f"def recent(w) = sinks({SINKS}) | local(w)"]
        groups = {self._group(number) for number, owner in self.owners.items() if len({*choice[owner]}) > 1}
        names_kv_head = len(groups) == 1 and groups != {1}
        if names_kv_head:
            lines.append(f"let kv = h // {min(groups)}  # the KV head")
        statements = []
        for layer in own:
            if not layer.attends:
                statements.append(layer.statement(model))
                continue
            size = self._group(layer.number)
            chosen = choice[self.owners[layer.number]]
            head = "h"
            if size != 1:
                head = "kv" if names_kv_head else f"h // {size}"
            # What follows the pattern: a mixer, and the options.
            key_bits, value_bits = self._bits.get(self.owners[layer.number], BITS[0])
            if key_bits:
                layer = replace(
                    layer, options=replace(layer.options, key_bits=key_bits, value_bits=value_bits)
                )
            rest = replace(layer, pattern=ir.TRUE).statement(model).removeprefix(pattern_text(ir.TRUE))
            statements.append(_narrowed(layer, _by_head(chosen, windows, head)) + rest)
        width = min(max(map(len, statements)), 100)
        numbered = [f"{statement:{width}}  # layer {number}" for number, statement in enumerate(statements)]
        return "\n".join([*lines, "", *numbered]) + "\n"

    def _group(self, number: int) -> int:
        """Returns how many of a layer's query heads share each choice."""
        return (self._sizes[number].heads or 1) // self.heads[self.owners[number]]


def choose_bits(choices: Choices, losses: Losses, by_bits: Losses, budget: float) -> Choices:
    """Returns the choices with bits for each owner in `by_bits`, such that good windows fit the budget.

    At a given price in loss for a byte, each owner takes the bits and the windows that cost it least in all.
    The price is the lowest at which the cache fits.
    """
    rounded = [choices.with_bits(dict.fromkeys(by_bits, bits)) for bits in BITS]
    key_bytes = {owner: np.array([each.key_bytes(owner) for each in rounded]) for owner in choices.heads}

    def at_price(price: float) -> tuple[Choices, Choice]:
        bits, chosen = {}, {}
        for owner, sizes in key_bytes.items():
            costs = losses[owner] + price * sizes[:, None, None] * choices.keys[owner]  # bits, heads, windows
            best = int((costs.min(2).sum(1) + by_bits.get(owner, 0)).argmin())
            chosen[owner] = costs[best].argmin(1)
            if best:
                bits[owner] = BITS[best]
        return choices.with_bits(bits), chosen

    def fits(price: float) -> bool:
        with_bits, chosen = at_price(price)
        return with_bits.most_bytes(chosen) <= budget

    if not by_bits or choices.most_bytes(choices.all_at(len(choices.windows))) <= budget:
        return choices
    prices = np.logspace(-20, 10, 2**12)
    lowest = bisect_left(prices, True, key=fits)
    return at_price(prices[lowest])[0] if lowest < len(prices) else rounded[-1]


def allocate(choices: Choices, losses: Losses, budget: float) -> Choice:
    """Returns a choice within a budget of bytes.

    From the narrowest windows, it takes the widening with the most gain for a byte, until none fits.
    """
    chosen = choices.all_at(0)
    spare = budget - choices.most_bytes(chosen)
    queue: list[tuple[float, int, int, int]] = []  # (change of the loss for a byte, owner, head, index)

    def offer(owner: int, head: int, below: int) -> None:
        """Queues the head's best widening to an index under `below`. Of equal ones, that is the widest."""
        now = chosen[owner][head]
        keys = choices.keys[owner][head]
        loss = losses[owner][head]
        added = (keys - keys[now]) * choices.key_bytes(owner)
        # A wider choice that keeps no more keys is free.
        rates = [
            ((loss[index] - loss[now]) / added[index] if added[index] else -np.inf, -index)
            for index in range(now + 1, below)
        ]
        if rates:
            rate, index = min(rates)
            heapq.heappush(queue, (rate, owner, head, -index))

    count = len(choices.windows) + 1
    for owner, heads in choices.heads.items():
        for head in range(heads):
            offer(owner, head, count)
    while queue:
        _, owner, head, index = heapq.heappop(queue)
        wider = chosen[owner].copy()
        wider[head] = index
        added = choices.layer_bytes(owner, wider) - choices.layer_bytes(owner, chosen[owner])
        if added <= spare:
            chosen[owner] = wider
            spare -= added
            offer(owner, head, count)
        else:
            offer(owner, head, index)  # a smaller step may still fit
    return chosen


def _by_head(chosen: Ints, windows: Sequence[int], head: str) -> str:
    """Returns a text such as `global if kv == 1 else recent(256) if kv in (0, 3) else recent(32)`."""
    parts = []
    for index in sorted({*chosen.tolist()}, reverse=True):
        heads = np.flatnonzero(chosen == index).tolist()
        test = f"{head} == {heads[0]}" if len(heads) == 1 else f"{head} in {tuple(heads)}"
        parts.append((f"recent({windows[index]})" if index < len(windows) else "global", test))
    return "".join(f"{pattern} if {test} else " for pattern, test in parts[:-1]) + parts[-1][0]


def _narrowed(layer: Layer, limit: str) -> str:
    """Returns the layer's own pattern cut to `limit`, as text. Terms for images and prefixes stay whole."""
    whole = [
        term for term in layer.terms if isinstance(term, ir.Ahead) or Layer(0, term).inputs_for(Use.TOKEN)
    ]
    plain = ir.any_of(*(term for term in layer.terms if term not in whole))
    own = pattern_text(plain)
    if " if " in limit and (own != "global" or whole or layer.mixer):
        limit = f"({limit})"
    if limit == "global":
        limit = own
    elif own != "global":
        limit = f"({own}) & {limit}" if isinstance(plain, ir.Or) else f"{own} & {limit}"
    return " | ".join([limit, *map(pattern_text, whole)])
