"""A decoding step's arguments in the memory layout of native/cache.h."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attnspec.backends.cache import BoundStep, CacheTables, NewTokens
from attnspec.backends.cpu.problem import CPU, empty_results, link_table, pack_problem, view
from attnspec.backends.cpu.score import DTYPES, NativeTables, native_program
from attnspec.backends.interface import Scoring
from attnspec.compiler.decode import Group, StepPlan

_NEW_TOKENS, _STEP = struct.Struct("=4q 8q 4q"), struct.Struct("=11q")
_NO_MEANS = torch.empty(0, dtype=torch.int32, device=CPU)

Run = Callable[[bytes], None]


class _Structs:
    """Memory that is valid while this object lives."""

    def __init__(self) -> None:
        self._held: list[Any] = []

    def hold(self, words: Iterable[int], kind: str = "q") -> int:
        self._held.append(held := array(kind, words))
        return held.buffer_info()[0]


class _NativeCache(_Structs):
    def __init__(self, cache: CacheTables) -> None:
        super().__init__()
        pages, heads, (tables, batch, capacity) = cache.pages, cache.heads, cache.slots.shape
        means = (
            x
            for size, values, first in cache.means
            for x in (size, values.shape[2], values.data_ptr(), first.data_ptr())
        )
        self.address = self.hold(
            (
                *(*(row.data_ptr() for row in pages), heads[1].data_ptr()),
                *(batch, heads.shape[1], cache.dim, cache.value_dim, cache.values_in_keys, heads.data_ptr()),
                *(cache.tokens.data_ptr(), *cache.tokens.shape, cache.slots.data_ptr(), tables, capacity),
                *(cache.spare.data_ptr(), cache.spare.shape[2], cache.progress.data_ptr(), cache.start),
                *(cache.length.data_ptr(), self.hold(means), len(cache.means)),
            )
        )
        # Where a row lies is up to its page, so a view gives only the stride of rows.
        self.views = 0, 0, 0, cache.dim, 0, 0, 0, cache.dim if cache.values_in_keys else cache.value_dim


class _NativeGroups(_Structs):
    def __init__(self, plan: StepPlan) -> None:
        super().__init__()
        words = [word for group in (*plan.groups, *plan.checks) for word in self._group(group)]
        self.fields = self.hold(words), len(plan.groups), len(plan.checks), plan.looks_ahead

    def _group(self, group: Group) -> tuple[int, ...]:
        bounds = (word for ends in group.ranges for bound in ends for word in bound)
        linked = (-1 if word is None else word for each in group.linked for word in each)
        condition = -1 if group.condition is None else group.condition
        counts = len(group.heads), group.table, condition, len(group.ranges), len(group.linked)
        return *counts, self.hold(group.heads, "i"), self.hold(bounds), self.hold(linked)


_native_groups = lru_cache(maxsize=1024)(_NativeGroups)


def _native(cache: CacheTables) -> _NativeCache:
    return cache.derived.get(_NativeCache) or cache.derived.setdefault(_NativeCache, _NativeCache(cache))


def append(run: Run, cache: CacheTables, k: Tensor, v: Tensor, arrays: Sequence[Tensor | None]) -> NewTokens:
    (k, k_view), (v, v_view), (batch, _, count, _) = view(k), view(v), k.shape
    new = NewTokens(
        torch.empty(cache.tokens.shape[0] + 1, batch, count, dtype=torch.int64, device=CPU),
        torch.empty(cache.slots.shape[0], batch, dtype=torch.int64, device=CPU),
        _NO_MEANS.new_empty(len(cache.means), 2, batch, count) if cache.means else _NO_MEANS,
    )
    arrays, words = [None if x is None else x.long() for x in arrays], array("q")
    for x in arrays:
        words.extend((0, 0, 0) if x is None else (x.data_ptr(), x.stride(0) * (x.shape[0] > 1), x.stride(1)))
    sizes = 1, DTYPES[k.dtype], count, _native(cache).address
    run(_NEW_TOKENS.pack(*sizes, *k_view, *v_view, words.buffer_info()[0], *map(Tensor.data_ptr, new)))
    return new


def decode(
    run: Run, cache: CacheTables, step: BoundStep, q: Tensor, new: NewTokens, scoring: Scoring
) -> tuple[Tensor, Tensor, bool]:
    (q, q_view), native, (batch, heads, count, _) = view(q), _native(cache), q.shape
    out, lse = empty_results(q, cache.value_dim)
    scores = step.score, *step.conditions
    held = [(native_program(x.program), NativeTables(x, {}, {})) for x in scores]
    programs = array("q", [each.address for pair in held for each in pair])
    terms, found = array("q"), array("q", [0])
    for term, table in zip(step.plan.terms, step.links, strict=True):
        rows = -1 if table is None else table.shape[2]
        terms.extend(
            (*[0] * 6, *link_table(table, heads), table is None, rows, getattr(term, "by_slot", False))
        )
    slots = cache.tokens.shape[1]
    vectors = new.queries.data_ptr(), cache.tokens.data_ptr(), batch * count, slots
    score = *programs[:2], len(step.score.tables), 0, *vectors
    views, groups = (*q_view, *native.views), _native_groups(step.plan)
    problem = pack_problem(
        0, q, cache.heads.shape[1], slots, views, scoring, step.score.factor, out, lse, score
    )
    addresses = programs.buffer_info()[0] + 16, terms.buffer_info()[0]
    own = native.address, new.entries.data_ptr(), *groups.fields, *addresses, step.layer, scoring.queries
    run(problem + _STEP.pack(*own, found.buffer_info()[0]))
    return out, lse, bool(found[0])
