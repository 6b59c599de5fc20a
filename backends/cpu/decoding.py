"""Packs a decoding step's arguments into the C structs of native/cache.h, for the `cpu` kernel.

A step is `append`, which writes the new keys to the cache's tables, and then `decode`, which attends to
them with no plan. `backends/interface.py` defines both. Every field is eight bytes wide, in the header's
order. This runs for every token, so what does not change between steps is packed once and kept.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnspec.backends.cpu.problem import (
    CPU,
    NativePages,
    Packed,
    link_table,
    pack_problem,
    pack_weights,
    view,
)
from attnspec.backends.cpu.score import DTYPES, NativeTables, native_program
from attnspec.backends.interface import (
    COLUMN,
    BoundStep,
    CacheTables,
    ListedKeys,
    NewTokens,
    Scoring,
)
from attnspec.compiler.decode import Group, Searched, StepPlan
from attnspec.compiler.key_searches import Way

_NEW_TOKENS, _STEP = struct.Struct("=4q 8q 4q"), struct.Struct("=12q")
_NO_MEANS = torch.empty(0, dtype=torch.int32, device=CPU)

_Kept = TypeVar("_Kept")


class _Structs:
    """Holds the memory of some structs, which is valid while this object lives."""

    def __init__(self) -> None:
        self._held: list[Any] = []

    def hold(self, words: Iterable[int], kind: str = "q") -> int:
        """Returns the address of the words, as an array of that type code."""
        self._held.append(held := array(kind, words))
        return held.buffer_info()[0]


class _NativeKeys(_Structs):
    """The `fields` of a `ListedKeys` struct, its `address`, and the keys' `pages`."""

    def __init__(self, keys: ListedKeys) -> None:
        super().__init__()
        tokens, slots = keys.tokens, keys.slots
        self.fields = tokens.data_ptr(), *tokens.shape, slots.data_ptr(), *slots.stride()[:2]
        self.address = self.hold(self.fields)
        self.pages = NativePages(keys.k, keys.v, keys.pages)


class _NativeCache(_Structs):
    """The `address` of a struct that describes the cache's tables."""

    def __init__(self, cache: CacheTables) -> None:
        super().__init__()
        listed = _NativeKeys(cache.listed)
        heads = cache.heads
        tables, batch, _ = cache.slots.shape
        means = (
            x
            for size, values, first in cache.means
            for x in (size, values.shape[2], values.data_ptr(), first.data_ptr())
        )
        self.address = self.hold(
            (
                *(*listed.fields, *listed.pages.fields, batch, heads.shape[1]),
                *(cache.dim, cache.value_dim, cache.values_in_keys, heads.data_ptr(), tables),
                *(cache.spare.data_ptr(), cache.spare.shape[2], cache.progress.data_ptr(), cache.start),
                *(cache.length.data_ptr(), self.hold(means), len(cache.means)),
            )
        )


class _NativeGroups(_Structs):
    """The groups of heads of a step's plan, with their ranges of keys, as structs."""

    def __init__(self, plan: StepPlan) -> None:
        super().__init__()
        words = [word for group in (*plan.groups, *plan.checks) for word in self._group(group)]
        self.fields = self.hold(words), len(plan.groups), len(plan.checks), plan.looks_ahead

    def _group(self, group: Group) -> tuple[int, ...]:
        bounds = (word for ends in group.ranges for bound in ends for word in bound)
        fields = (field for each in group.linked for field in (*each[:-2], *each.period, *each.through))
        linked = (-1 if field is None else field for field in fields)
        condition = -1 if group.condition is None else group.condition
        counts = len(group.heads), group.table, condition, len(group.ranges), len(group.linked)
        return *counts, self.hold(group.heads, "i"), self.hold(bounds), self.hold(linked)


_native_groups = lru_cache(maxsize=1024)(_NativeGroups)


def _kept(kind: Callable[[Any], _Kept], tables: CacheTables | ListedKeys) -> _Kept:
    """Returns `kind(tables)`, which is made once and kept with them."""
    return tables.derived.get(kind) or tables.derived.setdefault(kind, kind(tables))


def empty_tokens(cache: CacheTables, k: Tensor) -> NewTokens:
    """Returns what `append` fills for those new keys."""
    batch, _, count, _ = k.shape
    return NewTokens(
        torch.empty(cache.tokens.shape[0] + 1, batch, count, dtype=torch.int64, device=CPU),
        torch.empty(cache.slots.shape[0], batch, dtype=torch.int64, device=CPU),
        _NO_MEANS.new_empty(len(cache.means), 2, batch, count) if cache.means else _NO_MEANS,
    )


def pack_append(
    cache: CacheTables, k: Tensor, v: Tensor, arrays: Sequence[Tensor | None], new: NewTokens
) -> Packed:
    """Returns the struct for `Decoder.append`. `arrays` are the mask, the ids and then the inputs."""
    arrays = [None if x is None else x.long() for x in arrays]
    words = array("q")  # each array's address and strides
    for x in arrays:
        words.extend((0, 0, 0) if x is None else (x.data_ptr(), x.stride(0) * (x.shape[0] > 1), x.stride(1)))
    threads = 1
    sizes = threads, DTYPES[k.dtype], k.shape[2], _kept(_NativeCache, cache).address
    fields = _NEW_TOKENS.pack(
        *sizes, *view(k), *view(v), words.buffer_info()[0], *map(Tensor.data_ptr, new[:3])
    )
    return Packed(fields, (arrays, words, new))


def pack_step(
    keys: ListedKeys,
    step: BoundStep,
    q: Tensor,
    new: NewTokens,
    scoring: Scoring,
    results: tuple[Tensor, Tensor],
    weights: Tensor | None,
    found: array[int],
) -> Packed:
    """Returns the struct for `Decoder.decode`, which fills `results`: the output and the log-sum-exp.

    The kernel sets `found[0]` if a table of links lacks a query's row, or if one of the plan's **checks**
    finds a fault: a pair on which the pattern fails, as by a division by 0.
    """
    native = _kept(_NativeKeys, keys)
    batch, heads, count, _ = q.shape
    scores = step.score, *step.conditions
    held = [(native_program(x.program), NativeTables(x, {}, {})) for x in scores]
    programs = array("q", [each.address for pair in held for each in pair])
    terms = array("q")  # a `Term` for each term of links; a step leaves its first six fields unused
    for term, table in zip(step.plan.terms, step.links, strict=True):
        rows = -1 if table is None else table.shape[2]
        search = (term.way, term.screen or 0) if isinstance(term, Searched) else (Way.LINKS, 0)
        by_slot = getattr(term, "by_slot", False)
        terms.extend((*[0] * 6, *link_table(table, heads), table is None, rows, by_slot, *search))
    slots = keys.tokens.shape[1]
    vectors = new.queries.data_ptr(), keys.tokens.data_ptr(), batch * count, slots
    # The fields of `Problem` from `programs` on. The 0 is `first_query`.
    score = *programs[:2], len(step.score.tables), 0, *vectors
    views = (*view(q), *native.pages.views)
    groups = _native_groups(step.plan)
    packed_weights = None if weights is None else pack_weights(weights, keys.tokens[COLUMN].data_ptr())
    problem = pack_problem(
        0,  # a step has no plan
        q,
        keys.k.shape[1],
        keys.slots.shape[2],
        views,
        scoring,
        step.score.factor,
        *results,
        score,
        native.pages.address,
        weights=packed_weights,
    )
    conditions = programs.buffer_info()[0] + 2 * programs.itemsize  # they follow the score's two addresses
    addresses = conditions, terms.buffer_info()[0]
    step_fields = (
        native.address,
        new.entries.data_ptr(),
        0 if new.paths is None else new.paths.data_ptr(),
        *groups.fields,
        *addresses,
        step.layer,
        scoring.queries,
    )
    fields = problem + _STEP.pack(*step_fields, found.buffer_info()[0])
    return Packed(fields, (step, held, programs, terms, groups, packed_weights, found))
