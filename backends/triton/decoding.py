"""Launches the kernels of a decoding step, which adds a few tokens to a paged KV cache and attends from them.

`append` writes the new keys and values to the cache (`kernels/paged_cache.py`). `decode` then attends as
Flash-Decoding does: several programs split each query's keys, and a last kernel joins their parts
(`kernels/decode_attention.py`). `backends/interface.py` describes the cache, and what both functions promise.

A `StepPlan` (`compiler/decode.py`) has **groups** of query heads that see the same keys: a few **ranges** of
positions, and for each **term** of `links`, `random` or `top` some blocks. A **condition** is a test that
each key must pass, compiled as a score is. A **check** looks like a group, but describes pairs on which the
call may have to raise; if there is one, a flag is set on the device. A **tile** is some of a group's heads,
on one KV head.

The first half of this file packs that plan into `StepTables`, which no token changes, and which are uploaded
once. The second half launches. It never reads the device, and shapes alone decide the launches, so a CUDA
graph can replay them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import (
    BoundScore,
    BoundStep,
    CacheTables,
    ListedKeys,
    NewTokens,
    Scoring,
    value_size,
)
from attnspec.backends.triton import tuning
from attnspec.backends.triton.arguments import (
    OPTIONS,
    grid,
    launch_options,
    score_weighting,
    strided,
    strides,
    variant,
    with_pages,
)
from attnspec.backends.triton.generate import score_function
from attnspec.backends.triton.kernels import cached_keys
from attnspec.backends.triton.kernels.cached_keys import (
    CachedLinks,
    Search,
    cached_links_kernel,
    check_kernel,
)
from attnspec.backends.triton.kernels.decode_attention import HeadTiles, Parts, decode_kernel, join_kernel
from attnspec.backends.triton.kernels.paged_cache import (
    CacheArguments,
    StepTokens,
    append_kernel,
    means_kernel,
)
from attnspec.backends.triton.kernels.scores import Weighting
from attnspec.backends.triton.kernels.walk import Variant, encode_unspecialized
from attnspec.backends.triton.paging import page_table
from attnspec.backends.triton.tables import Packer, on_device
from attnspec.backends.triton.tuning import Shape, padded
from attnspec.backends.upload import Table
from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.decode import Group, Linked, Searched, StepPlan
from attnspec.compiler.key_ranges import FIRST, MAX_RANGES
from attnspec.compiler.key_searches import Way

_PROGRAMS_PER_PROCESSOR = 4  # enough loads in flight to use all of the memory's bandwidth
_FAR_FEWER = 4  # a tile with so many times fewer keys than the longest gets fewer programs


class Checks(NamedTuple):
    """Consecutive records of checks that have one condition, and so one launch."""

    condition: int | None
    first: int
    number: int


@dataclass(frozen=True, eq=False)
class StepTables:
    """A step's plan on the device, with what the host needs to launch its kernels."""

    table: Table
    arrays: tuple[Tensor, ...]  # the groups and checks, then the three of `decode_attention.HeadTiles`
    tiles: tuple[Group, ...]  # each one's group; those that may have the most keys come first
    ranges: int  # the most that a group or a check has
    conditions: tuple[int | None, ...]  # of the ranges, and of each term
    drawn: tuple[int, ...]  # the most links of each term
    checks: tuple[Checks, ...]

    def use(self) -> tuple[Tensor, ...]:
        """Returns the arrays, and keeps their memory alive for the current stream or CUDA graph."""
        self.table.use()
        return self.arrays


class Splits(NamedTuple):
    """How many programs share a tile's keys: `long` for the first `long_tiles`, else `short`."""

    long_tiles: int
    long: int
    short: int


@lru_cache(maxsize=1024)
def step_tables(plan: StepPlan, sharing: int, rows: int, device: torch.device) -> StepTables:
    """Returns a plan's tables, where `sharing` query heads have one KV head and a tile holds `rows` heads."""
    return _build_tables(plan.groups, plan.checks, len(plan.terms), sharing, rows, device)


@lru_cache(maxsize=1024)  # the plan for longer rows is another object, and seldom has other groups
def _build_tables(
    groups: tuple[Group, ...],
    checks: tuple[Group, ...],
    terms: int,
    sharing: int,
    rows: int,
    device: torch.device,
) -> StepTables:
    """Builds and uploads the tables. The groups with the most keys come first, and the checks last."""
    ordered = sorted(groups, key=lambda group: (bool(group.linked), _keys_in_ranges(group)), reverse=True)
    tiles: list[tuple[int, int, int, int]] = []  # the group, the KV head, the first member, and how many
    members: list[int] = []
    for number, group in enumerate(ordered):
        for kv_head, run in groupby(group.heads, lambda head: head // sharing):
            heads = list(run)
            for start in range(0, len(heads), rows):
                in_tile = heads[start : start + rows]
                tiles.append((number, kv_head, len(members), len(in_tile)))
                members += in_tile
    of_heads = np.zeros(len(members), np.int32)
    of_heads[members] = np.repeat(np.arange(len(tiles)), [tile[-1] for tile in tiles])

    runs = []
    for condition in dict.fromkeys(check.condition for check in checks):
        alike = [check for check in checks if check.condition == condition]
        runs.append(Checks(condition, len(ordered), len(alike)))
        ordered += alike
    packer = Packer()
    starts = [packer.add([_group_record(group, terms) for group in ordered], np.int64)]
    starts += [packer.add(array) for array in (tiles, members, of_heads)]
    table = packer.upload(device)
    records, *others = (table.use()[start:] for start in starts)

    all_links = [links for group in groups for links in group.linked]
    linked = [[links for links in all_links if links.term == term] for term in range(terms)]
    # The ranges have one condition, as has each term. Where a group needs none, it holds on all its keys.
    parts: list[Sequence[Group | Linked]] = [groups, *linked]
    conditions = [{of_group.condition for of_group in part} - {None} for part in parts]
    assert all(len(of_part) < 2 for of_part in conditions)
    return StepTables(
        table=table,
        arrays=(records.view(torch.int64), *others),
        tiles=tuple(ordered[tile[0]] for tile in tiles),
        ranges=max(1, *(len(group.ranges) for group in ordered)),
        conditions=tuple(next(iter(of_part), None) for of_part in conditions),
        drawn=tuple(max((links.links for links in term), default=0) for term in linked),
        checks=tuple(runs),
    )


def _group_record(group: Group, terms: int) -> list[int]:
    """Returns a group's record: its table of the cache, its first head, its ranges' ends, and its terms."""
    words = [group.table, group.heads[0]]
    empty_ranges = [(FIRST, FIRST)] * (MAX_RANGES - len(group.ranges))
    for lo, hi in (*group.ranges, *empty_ranges):
        words += [*lo, *hi]
    by_term = {
        links.term: (links.block, links.query_block, links.links, links.seed, *links.period, *links.through)
        for links in group.linked
    }
    for term in range(terms):
        words += by_term.get(term, [0] * cached_keys.TERM_WORDS.value)
    return words


def _keys_in_ranges(group: Group) -> int:
    """Returns about the most keys that a group's ranges hold, for a query very late in its document."""
    spans = (
        (max(lo.at(MAX_TOKENS) - abs(lo.factor), 0), min(hi.at(MAX_TOKENS), MAX_TOKENS))
        for lo, hi in group.ranges
    )
    return sum(max(hi - lo, 0) for lo, hi in spans)


@lru_cache(maxsize=1024)
def splits_for(
    tables: StepTables, capacity: int, widths: tuple[int, ...], queries: int, tile: int, processors: int
) -> Splits:
    """Returns enough programs to fill the machine, but no more than have a whole `tile` of keys each.

    Each tile of heads gets them in proportion to its keys. `capacity` is the most keys that a row of the
    cache holds, `widths` are the links of each term, and `queries` are those of the whole batch.
    """
    keys = [
        min(
            _keys_in_ranges(group) + sum(widths[links.term] * links.block for links in group.linked), capacity
        )
        for group in tables.tiles
    ]
    programs = _PROGRAMS_PER_PROCESSOR * processors
    longest = max(keys)
    long_tiles = 1 + max(number for number, count in enumerate(keys) if _FAR_FEWER * count >= longest)

    def splits(most: int) -> int:
        fair_share = programs * most // max(sum(keys) * queries, 1)
        return max(min(fair_share, -(-most // tile)), 1)

    return Splits(long_tiles, splits(longest), splits(max(keys[long_tiles:], default=0)))


_TOKENS = 64  # of a row; steps of up to so many share their kernels
# The tile in which a block's keys are averaged, for `top`.
_MEAN_KEYS = 32
_MEAN_COLUMNS = 64
_LINKS_AT_ONCE = 512  # that a program reads from a table


def append(
    cache: CacheTables,
    k: Tensor,
    v: Tensor,
    real: Tensor | None,
    ids: Tensor | None,
    inputs: Sequence[Tensor | None],
) -> NewTokens:
    """Writes a step's tokens to the cache, and returns their numbers.

    `real` is the attention mask, `ids` the documents, and `inputs` the pattern's integer inputs.
    """
    batch, kv_heads, count, dim = k.shape
    new = NewTokens(
        k.new_empty((len(cache.tokens) + 1, batch, count), dtype=torch.int64),
        k.new_empty((len(cache.slots), batch), dtype=torch.int64),
        k.new_empty((len(cache.means), 2, batch, count), dtype=torch.int32),
    )
    of_cache = _writing_arguments(cache), _step_tokens(new)
    cached_k = strided(cache.listed.k)
    cached_v = strided(cache.listed.v)
    programs = batch * count * kv_heads
    with on_device(k.device):
        append_kernel[grid(programs)](
            *(*of_cache, cached_k, cached_v, strided(k), None if cache.values_in_keys else strided(v)),
            *(_integers(real), _integers(ids), tuple(map(_integers, inputs)) or None),
            *(
                max(padded(count), _TOKENS),
                dim,
                cache.value_dim,
                padded(max(dim, cache.value_dim)),
                *cache.bits,
            ),
            **OPTIONS,
        )
        for number, (size, means, first) in enumerate(cache.means):
            means_kernel[grid(programs, -(-dim // _MEAN_COLUMNS))](
                *(*of_cache, size, means.shape[2], means, first, new.candidates[number], cached_k),
                *(dim, _MEAN_KEYS, _MEAN_COLUMNS, cache.bits[0]),
                **OPTIONS,
            )
    return new


def decode(
    cache: ListedKeys, step: BoundStep, q: Tensor, new: NewTokens, scoring: Scoring, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | bool]:
    """Returns the step's output, its log-sum-exp, and a flag that is set if a check has found a pair."""
    batch, heads, count, dim = q.shape
    value_dim = value_size(cache.v, cache.pages)
    plan = step.plan
    sharing = heads // cache.k.shape[1]  # query heads for each KV head
    capacity = cache.slots.shape[2]  # the most keys that a row holds
    queries = batch * count
    machine = tuning.describe(q.device)
    shape = tuning.for_decoding(machine, max(dim, value_dim), q.element_size(), sharing, capacity)
    compiled_for = _variant(cache, variant(q, value_dim, scoring, step.score), shape)
    scanned = tuning.scanned_keys(machine, shape)
    out = q.new_empty((*q.shape[:3], value_dim), dtype=out_dtype)
    lse = q.new_empty((*q.shape[:3], 2), dtype=torch.float32)
    may_find = plan.checks or any(table is not None for table in step.links)
    found = q.new_zeros(1, dtype=torch.int32) if may_find else None

    def weighting(score: BoundScore) -> Weighting:
        without_tokens = score_weighting(scoring._replace(first_query=0), score)
        if score.is_plain:
            return without_tokens
        return without_tokens._replace(query_vectors=new.queries, key_vectors=cache.tokens)

    # Each condition's generated function, and its arguments. None stands for no condition.
    names: dict[int | None, str] = {None: ""}
    conditions: dict[int | None, Weighting | None] = {None: None}
    for number, test in enumerate(step.conditions):
        names[number] = score_function(test.program)
        conditions[number] = weighting(test)
    with on_device(q.device):
        tables = step_tables(plan, sharing, shape.held, q.device)
        groups, records, members, of_heads = tables.use()
        common = _reading_arguments(cache), _step_tokens(new), groups
        ahead = max(padded(count), _TOKENS) if plan.looks_ahead else 0
        search = Search(tables.ranges, len(plan.terms), ahead)

        # Run the checks, and list each term's links.
        for condition, first, number in tables.checks:
            parts = max(min(capacity // scanned, machine.processors // queries), 1)
            check_kernel[grid(number * queries * parts)](
                *(*common, first, parts, conditions[condition], found, (names[condition],)),
                *(search._replace(scanned=scanned), compiled_for),
                **OPTIONS,
            )
        screens = [
            (conditions[term.screen], (names[term.screen],), compiled_for)
            if isinstance(term, Searched) and term.screen is not None
            else (None, None, None)
            for term in plan.terms
        ]
        links = tuple(
            _list_links(common, step, term, drawn, q, scoring, found, search, screens[term])
            for term, drawn in enumerate(tables.drawn)
        )

        # Attend in splits, and join them.
        widths = tuple(of_term.lists.shape[1] for of_term in links)
        splits = splits_for(tables, capacity, widths, queries, shape.streamed, machine.processors)
        tiles = HeadTiles(records, members, of_heads, *map(encode_unspecialized, (heads, *splits)))
        short_tiles = len(tables.tiles) - splits.long_tiles
        (programs,) = grid(queries * (splits.long_tiles * splits.long + short_tiles * splits.short))
        part_rows = queries * heads * splits.long
        results = Parts(lse.new_empty((part_rows, value_dim)), lse.new_empty((part_rows, 2)))
        buffers = None
        if tables.conditions != (None,):  # there are links or a condition, so keys are tested first
            search = search._replace(scanned=scanned)
            buffers = q.new_empty((programs, min(2 * scanned, capacity)), dtype=torch.int32)
        decode_kernel[(programs,)](
            *(
                *common,
                tiles,
                links or None,
                tuple(conditions[part_condition] for part_condition in tables.conditions),
                buffers,
            ),
            *(weighting(step.score), strided(q), strided(cache.k), strided(cache.v), results),
            *(tuple(names[part_condition] for part_condition in tables.conditions), search),
            *(compiled_for, compiled_for._replace(streamed=16, exact=True)),
            **launch_options(shape),
        )
        join_kernel[grid(queries * heads)](
            *(*common[:2], tiles, results, scoring.sink_logits, out, lse, value_dim, padded(value_dim)),
            num_warps=tuning.joining_warps(value_dim),
            **OPTIONS,
        )
    return out, lse, False if found is None else found


def _variant(cache: ListedKeys, general: Variant, shape: Shape) -> Variant:
    """Returns the compile-time options for decoding. Values that are whole pieces of keys are not loaded."""
    general = with_pages(general, cache.k.shape[2], cache.pages.packing)
    are_pieces = general.value_block == general.dim_block and general.value_dim % general.dim_block == 0
    loads_values = not (cache.values_in_keys and are_pieces)
    return general._replace(
        held=shape.held,
        streamed=shape.streamed,
        loads_values=loads_values,
        fuses=False,
    )


def _list_links(
    common: tuple[CacheArguments, StepTokens, Tensor],
    step: BoundStep,
    term: int,
    drawn: int,
    q: Tensor,
    scoring: Scoring,
    found: Tensor | None,
    search: Search,
    screen: tuple[object, ...],
) -> CachedLinks:
    """Returns one term's links for each query and group of heads, as sorted ranges of the cache's keys.

    `common` is the kernels' first three arguments. Without a table, up to `drawn` links are drawn. `found` is
    set if the table lacks a query's row. `screen` is the kernel's last three arguments.
    """
    table = step.links[term]
    batch, heads, count, _ = q.shape
    (programs,) = grid(len(step.plan.groups) * batch * count)
    width = max(drawn if table is None else table.shape[3], 1)
    links = CachedLinks(
        q.new_empty((programs, width), dtype=torch.int64),
        q.new_empty(programs, dtype=torch.int32),
        encode_unspecialized(width),
    )
    source: tuple[object, ...] = None, 0, 0, 0, 1  # the kernel's arguments from `table` to `sharing`
    if table is not None:
        by_slot = getattr(step.plan.terms[term], "by_slot", False)
        rows = table.shape[2]
        if not table.numel():  # a kernel needs memory to point to
            table = table.new_full((1, 1, 1, 1), -1)
        source = _integers(table), rows, scoring.queries, int(by_slot), heads // table.shape[1]
    way = getattr(step.plan.terms[term], "way", Way.LINKS)
    at_once = padded(width) if table is None and way == Way.LINKS else _LINKS_AT_ONCE
    cached_links_kernel[(programs,)](
        *(*common, term, step.layer, *source, links, found, at_once, search, int(way), *screen),
        **OPTIONS,
    )
    return links._replace(lists=links.lists.sort().values)


def _reading_arguments(keys: ListedKeys) -> CacheArguments:
    """Returns the keys as the kernels that only read take them. They are made once for each layout."""
    if CacheArguments not in keys.derived:
        fields, pool_slots = keys.tokens.shape
        _, batch, capacity = keys.slots.shape
        keys.derived[CacheArguments] = CacheArguments(
            tokens=keys.tokens,
            slots=keys.slots,
            pages=page_table(keys.pages, len(keys.k)),
            pool_slots=encode_unspecialized(pool_slots),
            fields=encode_unspecialized(fields),
            batch=encode_unspecialized(batch),
            capacity=encode_unspecialized(capacity),
            list_stride=encode_unspecialized(capacity if keys.slots.is_contiguous() else 0),
        )
    return keys.derived[CacheArguments]


def _writing_arguments(cache: CacheTables) -> CacheArguments:
    """Returns the cache as the kernels that write to it take it. It is made once for each layout."""
    if CacheArguments not in cache.derived:
        cache.derived[CacheArguments] = _reading_arguments(cache.listed)._replace(
            heads=cache.heads,
            spare=cache.spare,
            progress=cache.progress,
            length=cache.length,
            kv_heads=encode_unspecialized(cache.heads.shape[1]),
            tables=encode_unspecialized(len(cache.slots)),
            room=encode_unspecialized(len(cache.progress) - 1),
            spare_slots=encode_unspecialized(cache.spare.shape[2]),
            start=encode_unspecialized(cache.start),
        )
    return cache.derived[CacheArguments]


def _step_tokens(new: NewTokens) -> StepTokens:
    return StepTokens(new.queries, new.entries, encode_unspecialized(new.queries.shape[2]), new.paths)


def _integers(array: Tensor | None) -> tuple[Tensor | int, ...] | None:
    """Returns an array of integers as kernels take it, followed by its strides, or None for None."""
    if array is None:
        return None
    return array, *map(encode_unspecialized, strides(array))
