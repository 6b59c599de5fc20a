"""What each KV head may become, what that takes of the cache, and how a choice is written as a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from attnspec import dsl
from attnspec.analysis.costs import cost, kept_keys
from attnspec.analysis.sizes import Sizes
from attnspec.compiler import ir
from attnspec.compiler.batch import Ints
from attnspec.compiler.inputs import Use
from attnspec.compiler.ir.printer import pattern_text
from attnspec.compiler.layout import Layer, Layout
from attnspec.runtime.cache.allocator import most_slots

SINKS = 4
_NARROWEST = 32  # a narrower window would be mostly spare room

# For each layer that caches keys, an index into `Choices.windows` for each of its heads. One past the last
# window stands for the model's own pattern.
Choice = dict[int, Ints]


class Choices:
    """A head here is what the cache keeps apart: a KV head, or a layer's latent.

    Layers that read another's keys make its choice.
    """

    def __init__(self, own: Layout, length: int, dtype: object, own_bytes: int | None = None) -> None:
        """`own_bytes` are those of the model's own cache, if its sizes do not give them."""
        self.own, self.length, self.dtype = own, length, dtype
        first = max(min(_NARROWEST, length // 16), 2).bit_length() - 1
        self.windows = [2**power for power in range(first, (2 * length // 3).bit_length())]
        self._sizes = Sizes.of_layers(own, dtype)
        self.owners = {layer.number: own.kv_owner(layer).number for layer in own if layer.attends}
        self.heads = {
            x: 1 if self._sizes[x].latent_dim else self._sizes[x].kv_heads or 1 for x in self.owners.values()
        }
        self.uniform = [self.layout(self.all_at(index)) for index in range(len(self.windows) + 1)]
        kept = [self._kept(layout) for layout in self.uniform]
        # (heads, windows + 1)
        self.keys = {owner: np.stack([each[owner] for each in kept], 1) for owner in self.heads}
        if (counted := cost(own, length, dtype=dtype).cache_bytes) is None or not self.heads:
            raise ValueError("this model has no attention layers, or a cache of unknown size")
        # transformers keeps one key fewer than a window has.
        windowed = sum(int((x[:, -1] < length).sum()) * self.key_bytes(at) for at, x in self.keys.items())
        self.own_bytes: int = own_bytes or counted - windowed
        # Such as mixers' states.
        self._other_bytes = counted - sum(
            int(x[:, -1].sum()) * self.key_bytes(at) for at, x in self.keys.items()
        )

    def with_kv_heads(self, given: Mapping[int, int]) -> Choices:
        """For layers whose attention gets that many. Some repeat the heads that their own cache holds."""
        layers = tuple(
            replace(x, model=replace(x.model, kv_heads=given[x.number]))
            if x.attends and not sizes.latent_dim and given[x.number] != sizes.kv_heads
            else x
            for x, sizes in zip(self.own, self._sizes, strict=True)
        )
        if layers == self.own.layers:
            return self
        return Choices(Layout(layers), self.length, self.dtype, self.own_bytes)

    def all_at(self, index: int) -> Choice:
        return {owner: np.full(heads, index) for owner, heads in self.heads.items()}

    def key_bytes(self, owner: int) -> int:
        return (self._sizes[owner].cached_bytes or 0) // self.heads[owner]

    def _kept(self, layout: Layout) -> dict[int, Ints]:
        """The keys on each head."""
        kept = kept_keys(layout, self.length)
        return {owner: np.broadcast_to(kept[owner].by_head, heads) for owner, heads in self.heads.items()}

    def _bytes_for(self, owner: int, keys: Ints) -> int:
        return most_slots(keys.tolist(), self.length) * self.key_bytes(owner)

    def layer_bytes(self, owner: int, chosen: Ints) -> int:
        return self._bytes_for(owner, self.keys[owner][np.arange(len(chosen)), chosen])

    def most_bytes(self, choice: Choice) -> int:
        """Of the real cache, with its spare room."""
        return self._other_bytes + sum(self.layer_bytes(*each) for each in choice.items())

    def uniform_window(self, budget: float) -> tuple[int, Layout]:
        """The widest window that all heads can have within so many bytes, or else the narrowest choice."""
        low, high = self.windows[0], self.length - SINKS
        while low < high:
            middle = (low + high + 1) // 2
            kept = self._kept(self._with_window(middle))
            size = self._other_bytes + sum(self._bytes_for(*each) for each in kept.items())
            low, high = (middle, high) if size <= budget else (low, middle - 1)
        return low, self._with_window(low)

    def _with_window(self, window: int) -> Layout:
        return dsl.parse(self._file(self.all_at(0), [window]))

    def layout(self, choice: Choice) -> Layout:
        return dsl.parse(self.text(choice))

    def text(self, choice: Choice) -> str:
        return self._file(choice, self.windows)

    def _file(self, choice: Choice, windows: Sequence[int]) -> str:
        own, model = self.own, self.own.model
        # The lines before the first layer: sizes, inputs and any grid.
        lines = str(Layout((replace(own[0], model=model),))).splitlines()[:-1]
        lines += ["", f"def recent(w) = sinks({SINKS}) | local(w)"]
        groups = {self._group(number) for number, owner in self.owners.items() if len({*choice[owner]}) > 1}
        is_named = len(groups) == 1 and groups != {1}
        lines += [f"let kv = h // {size}  # the KV head" for size in groups if is_named]
        statements = []
        for layer in own:
            if not layer.attends:
                statements.append(layer.statement(model))
                continue
            size, chosen = self._group(layer.number), choice[self.owners[layer.number]]
            head = "h" if size == 1 else "kv" if is_named else f"h // {size}"
            rest = replace(layer, pattern=ir.TRUE).statement(model).removeprefix(pattern_text(ir.TRUE))
            statements.append(_narrowed(layer, _by_head(chosen, windows, head)) + rest)
        width = min(max(map(len, statements)), 100)
        return (
            "\n".join([*lines, "", *(f"{x:{width}}  # layer {at}" for at, x in enumerate(statements))]) + "\n"
        )

    def _group(self, number: int) -> int:
        """The query heads of a layer that make one choice."""
        return (self._sizes[number].heads or 1) // self.heads[self.owners[number]]


def _by_head(chosen: Ints, windows: Sequence[int], head: str) -> str:
    """Such as `global if kv == 1 else recent(256) if kv in (0, 3) else recent(32)`."""
    parts = []
    for index in sorted({*chosen.tolist()}, reverse=True):
        heads = np.flatnonzero(chosen == index).tolist()
        test = f"{head} == {heads[0]}" if len(heads) == 1 else f"{head} in {tuple(heads)}"
        parts.append((f"recent({windows[index]})" if index < len(windows) else "global", test))
    return "".join(f"{pattern} if {test} else " for pattern, test in parts[:-1]) + parts[-1][0]


def _narrowed(layer: Layer, limit: str) -> str:
    """The layer's own pattern cut to `limit`. Its terms for images and prefixes stay whole."""
    whole = [x for x in layer.terms if isinstance(x, ir.Ahead) or Layer(0, x).inputs_for(Use.TOKEN)]
    plain = ir.any_of(*(term for term in layer.terms if term not in whole))
    own = pattern_text(plain)
    if " if " in limit and (own != "global" or whole or layer.mixer):
        limit = f"({limit})"
    if limit == "global":
        limit = own
    elif own != "global":
        limit = f"({own}) & {limit}" if isinstance(plain, ir.Or) else f"{own} & {limit}"
    return " | ".join([limit, *map(pattern_text, whole)])
