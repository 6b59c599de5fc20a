"""A `StepPlan` as kernels read it, and how many programs share a query's keys. No token changes either."""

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
_FAR_FEWER = 4  # times


class Checks(NamedTuple):
    """Consecutive records with one condition."""

    condition: int | None
    first: int
    number: int


@dataclass(frozen=True, eq=False)
class StepTables:
    table: Table
    arrays: tuple[Tensor, ...]  # the groups and checks, then the three of `decoding_kernels.Tiles`
    tiles: tuple[Group, ...]  # each one's group; those that may have the most keys come first
    ranges: int
    conditions: tuple[int | None, ...]  # of the ranges, and of each term
    drawn: tuple[int, ...]  # the most links of each term
    checks: tuple[Checks, ...]

    def use(self) -> tuple[Tensor, ...]:
        self.table.use()
        return self.arrays


class Splits(NamedTuple):
    """As in `decoding_kernels.Tiles`."""

    long_tiles: int
    long: int
    short: int


@lru_cache(maxsize=1024)
def step_tables(plan: StepPlan, sharing: int, rows: int, device: torch.device) -> StepTables:
    """`sharing` query heads have one KV head, and a tile has that many rows."""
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
    ordered = sorted(groups, key=lambda group: (bool(group.linked), _keys_in_ranges(group)), reverse=True)
    tiles: list[tuple[int, int, int, int]] = []
    members: list[int] = []
    for number, group in enumerate(ordered):
        for kv_head, run in groupby(group.heads, lambda head: head // sharing):
            own = [*run]
            tiles += [
                (number, kv_head, len(members) + at, len(own[at : at + rows]))
                for at in range(0, len(own), rows)
            ]
            members += own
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

    linked = [[x for group in groups for x in group.linked if x.term == term] for term in range(terms)]
    # A part has one condition. Where a group needs none, that one holds on all its candidates.
    parts: list[Sequence[Group | Linked]] = [groups, *linked]
    conditions = [{x.condition for x in part} - {None} for part in parts]
    assert all(len(each) < 2 for each in conditions)
    return StepTables(
        table=table,
        arrays=(records.view(torch.int64), *others),
        tiles=tuple(ordered[tile[0]] for tile in tiles),
        ranges=max(1, *(len(group.ranges) for group in ordered)),
        conditions=tuple(next(iter(each), None) for each in conditions),
        drawn=tuple(max((x.links for x in term), default=0) for term in linked),
        checks=tuple(runs),
    )


def _record(group: Group, terms: int) -> list[int]:
    ranges = *group.ranges, *[(FIRST, FIRST)] * (MAX_RANGES - len(group.ranges))
    words = [group.table, group.heads[0], *(word for ends in ranges for bound in ends for word in bound)]
    own = {x.term: (x.block, x.query_block, x.links, x.seed) for x in group.linked}
    return words + [
        word for term in range(terms) for word in own.get(term, [0] * cached_keys.TERM_WORDS.value)
    ]


def _keys_in_ranges(group: Group) -> int:
    """About the most that a late query has."""
    spans = (
        (max(lo.at(MAX_TOKENS) - abs(lo.factor), 0), min(hi.at(MAX_TOKENS), MAX_TOKENS))
        for lo, hi in group.ranges
    )
    return sum(max(hi - lo, 0) for lo, hi in spans)


@lru_cache(maxsize=1024)
def splits_for(
    tables: StepTables, capacity: int, widths: tuple[int, ...], queries: int, tile: int, processors: int
) -> Splits:
    """Enough to fill the machine, with a whole tile of keys for each. `widths` are the terms' links."""
    keys = [
        min(_keys_in_ranges(group) + sum(widths[x.term] * x.block for x in group.linked), capacity)
        for group in tables.tiles
    ]
    programs, longest = _PROGRAMS_PER_PROCESSOR * processors, max(keys)
    long_tiles = 1 + max(number for number, count in enumerate(keys) if _FAR_FEWER * count >= longest)

    def splits(most: int) -> int:
        return max(min(programs * most // max(sum(keys) * queries, 1), -(-most // tile)), 1)

    return Splits(long_tiles, splits(longest), splits(max(keys[long_tiles:], default=0)))
