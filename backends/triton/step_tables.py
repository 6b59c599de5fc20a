"""Packs a decoding step's plan for the kernels, and chooses how many programs share a query's keys.

A `StepPlan` (`compiler/decode.py`) has **groups** of query heads that see the same keys: a few **ranges** of
positions, and for each **term** of `links`, `random` or `top` some blocks. Its **checks** look like groups,
but describe pairs on which the step cannot stand. A **condition** is the number of a test that each key must
pass.

Here the groups and checks become the records that `cached_keys.py` reads, and each group's heads are cut into
**tiles**, each on one KV head. No token changes any of this, so it is cached, and `decoding.py` uploads it
once.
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

from attnspec.backends.triton import cached_keys
from attnspec.backends.triton.tables import Packer
from attnspec.backends.upload import Table
from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.decode import FIRST, MAX_RANGES, Group, Linked, StepPlan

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
    arrays: tuple[Tensor, ...]  # the groups and checks, then the three of `decoding_kernels.HeadTiles`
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
    return _build(plan.groups, plan.checks, len(plan.terms), sharing, rows, device)


@lru_cache(maxsize=1024)  # the plan for longer rows is another object, and seldom has other groups
def _build(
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
    starts = [packer.add([_record(group, terms) for group in ordered], np.int64)]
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


def _record(group: Group, terms: int) -> list[int]:
    """Returns a group's record: its table of the cache, its first head, its ranges' ends, and its terms."""
    words = [group.table, group.heads[0]]
    empty_ranges = [(FIRST, FIRST)] * (MAX_RANGES - len(group.ranges))
    for lo, hi in (*group.ranges, *empty_ranges):
        words += [*lo, *hi]
    by_term = {
        links.term: (links.block, links.query_block, links.links, links.seed) for links in group.linked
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
