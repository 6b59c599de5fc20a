"""How a serving engine lays out a pattern's keys, and so how many requests fit in its memory.

The engine has one pool of equal **blocks**, each for a fixed number of tokens, and tables that list a
request's blocks. `split_heads` cuts a layer into **parts**: its KV heads that keep the same keys. `pack` puts
parts that free their blocks at about the same time into **groups**, which share a table and lie side by
side in each block. The plug-in in `attnspec/vllm/` gives vLLM this layout, and `requests` counts with it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from math import gcd
from typing import NamedTuple

import numpy as np

from attnspec.analysis.costs import Sizes, cost
from attnspec.analysis.sequence import same_pattern
from attnspec.compiler import ir
from attnspec.compiler.batch import Arrays, Ints, number_tokens, read_batch
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.rewriting import with_any_links
from attnspec.compiler.score import Score, compile_score, rule_out_faults
from attnspec.compiler.simplify.liveness import Forms, head_classes, may_be_seen

# Each group costs the engine's scheduler time in every step, so `pack` gives this share of memory for fewer.
_SPARE = 0.02
_MOST_WIDTHS = 1024  # that `pack` tries, about

# For each block of a sequence, the number of tokens after which no query sees it.
Lifetimes = tuple[int, ...]


class Engine(NamedTuple):
    """The settings of an engine that decide how many blocks a request needs."""

    length: int  # of the longest request
    block_size: int  # in tokens
    in_flight: int  # the most tokens that are scheduled and not finished: their keys cannot be freed yet


class Part(NamedTuple):
    """The KV heads of a layer that keep the same keys, and so share their pages and one call."""

    kv_heads: tuple[tuple[int, ...], ...]  # on each rank, counted from that rank's first
    key_lifetimes: Ints  # for each key, the number of tokens after which no query sees it

    def lifetimes(self, block_size: int) -> Lifetimes:
        """Returns those of its blocks: each lives as long as any of its keys."""
        starts = np.arange(0, len(self.key_lifetimes), block_size)
        return tuple(np.maximum.reduceat(self.key_lifetimes, starts).tolist())


class Need(NamedTuple):
    """What a part needs of the pool."""

    lifetimes: Lifetimes
    page_bytes: int  # its share of each block


class Group(NamedTuple):
    """Parts that lie side by side in each block, and so share a table."""

    members: list[int]  # indices of the needs
    lifetimes: Lifetimes  # a block lives as long as any member needs it


class Packing(NamedTuple):
    """All the groups of a model."""

    groups: list[Group]
    block_bytes: int  # those of the widest group
    blocks: int  # the most that one request holds

    @property
    def request_bytes(self) -> int:
        return self.block_bytes * self.blocks


def check_can_be_served(layout: Layout) -> None:
    """Raises ValueError, with the cause, unless requests that are only tokens can run the layout."""
    if not layout.causal:
        kind = "cross" if layout.cross else "bidirectional"
        raise ValueError(f"a `{kind}` file cannot be served: only causal decoders can")
    for layer in layout:
        if layer.mixer or not layer.attends:
            cause = "a mixer's state is not kept in blocks"
        elif layer.looks_ahead:
            cause = "a prompt comes in chunks, so `ahead` would miss later keys"
        elif layer.input_specs:
            cause = f"a request cannot bring the input '{min(layer.input_specs)}'"
        elif any(ir.ROW in ir.walk(tree) for tree in (layer.pattern, layer.options.score) if tree):
            cause = "a request has no batch row `b` of its own"
        else:
            continue
        raise ValueError(f"layer {layer.number}, `{layer}`, cannot be served: {cause}")


def raise_any_fault(layout: Layout, heads: int, length: int) -> None:
    """Raises PatternError if a pattern or a score could fail within that length, as by dividing by zero."""
    cost(layout, length, heads=heads, kv_heads=heads, estimate=True)
    scored = [layer for layer in layout if layer.options.score]
    for layer, *_ in same_pattern(scored, also=lambda layer: layer.options.score):
        # Which keys `top` and `random` show is not known here, so all that they may show count.
        assert layer.pattern is not None
        fullest = replace(layer, pattern=with_any_links(layer.pattern, True))
        work = Workload(fullest, read_batch(fullest, length, heads=heads))
        compiled = compile_score(Score(layer), False, False, 1, heads, (), work.extents, None)
        rule_out_faults(compiled, work, {}, 0, layer.number)


def split_heads(layer: Layer, heads: int, kv_heads: int, length: int, ranks: int = 1) -> list[Part]:
    """Returns the layer's parts, for requests of up to `length` tokens on so many tensor-parallel ranks.

    Ranks share their tables. So each ranks its KV heads by what they keep, and heads in the same place keep
    whatever any of them needs.

    >>> from attnspec import parse
    >>> layer = parse("global if h in (0, 3) else local(2)")[0]
    >>> [(part.kv_heads, part.lifetimes(2)) for part in split_heads(layer, 4, 4, length=6, ranks=2)]
    [(((1,), (0,)), (3, 5, 6)), (((0,), (1,)), (6, 6, 6))]
    """
    if heads % ranks or max(kv_heads, ranks) % min(kv_heads, ranks):
        raise ValueError(f"{heads} heads and {kv_heads} KV heads cannot be dealt out to {ranks} ranks")
    held = max(kv_heads // ranks, 1)  # with fewer KV heads than ranks, each rank has a copy of one
    forms: dict[int, Forms] = {}
    for class_forms, members in head_classes([(layer, heads)], held * ranks).items():
        # `top` chooses by the means of all earlier blocks, whether or not it may show them.
        forms |= dict.fromkeys(members, frozenset({ir.TRUE}) if layer.tops else class_forms)
    kept = [_key_lifetimes(forms[kv_head], length).sum() for kv_head in range(held * ranks)]
    orders = np.argsort(np.reshape(kept, (ranks, held)), axis=1, kind="stable")

    places: dict[bytes, list[int]] = {}
    lifetimes = []
    for place in range(held):
        together = frozenset().union(*(forms[rank * held + orders[rank, place]] for rank in range(ranks)))
        lifetimes.append(_key_lifetimes(together, length))
        places.setdefault(lifetimes[place].tobytes(), []).append(place)
    return [
        Part(tuple(tuple(sorted(order)) for order in orders[:, alike].tolist()), lifetimes[alike[0]])
        for alike in places.values()
    ]


@lru_cache(maxsize=64)
def _key_lifetimes(forms: Forms, length: int) -> Ints:
    """Returns, for each key, the first position after it from which it is proved dead, or else `length`."""
    keys = number_tokens(Arrays(length), rows=1)
    earliest = np.arange(1, length + 1)
    dead_from = np.full(length, length)
    while (earliest < dead_from).any():  # a bisection for all keys at once
        middle = (earliest + dead_from) // 2
        is_alive = may_be_seen(forms, keys, middle)
        earliest = np.where(is_alive, np.minimum(middle + 1, dead_from), earliest)
        dead_from = np.where(is_alive, dead_from, middle)
    return dead_from


@lru_cache(maxsize=256)
def most_blocks(lifetimes: Lifetimes, engine: Engine) -> int:
    """Returns the most blocks that one request holds at once in a group with these lifetimes."""
    finished = np.arange(engine.length)
    scheduled = np.minimum(finished + engine.in_flight, engine.length)
    begun = -(-scheduled // engine.block_size)
    freed = np.searchsorted(np.sort(lifetimes), finished, side="right")
    return int((begun - freed).max())


def pack(needs: Sequence[Need], engine: Engine) -> Packing:
    """Returns the groups. They never need more memory than if every part kept all its keys.

    A block is as large as the widest group, so a narrower one wastes the rest of its blocks. For each of many
    widths this fills groups with the parts, those that keep most first. Among the packings that need almost
    the least memory, it takes the one with the fewest groups.

    >>> needs = [Need((3, 3, 3), 2), Need((1, 2, 3), 1), Need((2, 3, 3), 1)]
    >>> pack(needs, Engine(length=3, block_size=1, in_flight=1)).groups
    [Group(members=[0], lifetimes=(3, 3, 3)), Group(members=[2, 1], lifetimes=(2, 3, 3))]
    """
    # A **kind** is a number for each distinct `Lifetimes`, counted from the one that keeps most.
    distinct = sorted({need.lifetimes for need in needs})  # so that the order of the needs does not matter
    by_kind = sorted(distinct, key=lambda lifetimes: (-most_blocks(lifetimes, engine), -sum(lifetimes)))
    kind_of = {lifetimes: kind for kind, lifetimes in enumerate(by_kind)}
    kinds = [kind_of[need.lifetimes] for need in needs]
    sizes = [need.page_bytes for need in needs]
    order = sorted(range(len(needs)), key=lambda index: (kinds[index], -sizes[index]))
    table = np.array(by_kind)

    @cache
    def together(some_kinds: frozenset[int]) -> tuple[Lifetimes, int]:
        """Returns the lifetimes of a group with parts of those kinds, and the most blocks that it holds."""
        lifetimes = tuple(table[list(some_kinds)].max(axis=0).tolist())
        return lifetimes, most_blocks(lifetimes, engine)

    packings = []
    for width in _widths(kinds, sizes):
        groups = []
        blocks = 0
        for members in _first_fit(order, sizes, width):
            lifetimes, most = together(frozenset(kinds[index] for index in members))
            groups.append(Group(members, lifetimes))
            blocks += most
        block_bytes = max(sum(sizes[index] for index in group.members) for group in groups)
        packings.append(Packing(groups, block_bytes, blocks))
    least = min(packing.request_bytes for packing in packings)
    all_kept = sum(sizes) * table.shape[1]
    allowed = min(least * (1 + _SPARE), all_kept)
    good = (packing for packing in packings if packing.request_bytes <= allowed)
    return min(good, key=lambda packing: (len(packing.groups), packing.request_bytes))


def _widths(kinds: list[int], sizes: list[int]) -> list[int]:
    """Returns the widths to try: all up to that of the largest kind, then doubling until all parts fit."""
    widest_kind = int(np.bincount(kinds, sizes).max())
    # Layers with different bits leave the sizes only a small common divisor.
    step = gcd(*sizes) * max(widest_kind // gcd(*sizes) // _MOST_WIDTHS, 1)
    widths = list(range(max(sizes), widest_kind + 1, step))
    while widths[-1] < sum(sizes):
        widths.append(2 * widths[-1])
    return widths


def _first_fit(members: list[int], sizes: list[int], width: int) -> list[list[int]]:
    """Puts each member into the first group that has room for it."""
    groups: list[list[int]] = []
    room: dict[int, int] = {}  # for each group that is not full
    for index in members:
        place = next((place for place, left in room.items() if left >= sizes[index]), len(groups))
        if place == len(groups):
            groups.append([])
            room[place] = width
        groups[place].append(index)
        room[place] -= sizes[index]
        if not room[place]:
            del room[place]
    return groups


def requests(layout: Layout, sizes: Sequence[Sizes], memory: int, engine: Engine, ranks: int = 1) -> float:
    """Returns how many of the longest requests fit in `memory` bytes on each rank, as vLLM counts them.

    Each request counts as if it had all the tokens in flight. `sizes` has those of each layer.

    Raises:
        ValueError: If the layout cannot be served, or a size is unknown.
    """
    check_can_be_served(layout)
    needs = []
    for layer, size in zip(layout, sizes, strict=True):
        if size.latent_dim or size.kv_from is not None:
            raise ValueError(f"layer {layer.number} cannot be served: it has latent_dim or kv_from")
        if size.dtype not in ("float32", "bfloat16", "float16"):
            raise ValueError(f"a cache of {size.dtype} cannot be served: use float32, bfloat16 or float16")
        if not (size.heads and size.kv_heads and size.cached_bytes):
            raise ValueError("counting requests needs the sizes `heads` and `head_dim`")
        for part in split_heads(layer, size.heads, size.kv_heads, engine.length, ranks):
            page_bytes = len(part.kv_heads[0]) * engine.block_size * size.cached_bytes // size.kv_heads
            needs.append(Need(part.lifetimes(engine.block_size), page_bytes))
    packing = pack(needs, engine)
    return memory // packing.block_bytes / packing.blocks
