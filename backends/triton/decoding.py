"""A decoding step's launches. Shapes alone decide them, so a CUDA graph can replay them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnspec.backends.cache import BoundStep, CacheTables, NewTokens
from attnspec.backends.interface import Scoring
from attnspec.backends.score import BoundScore
from attnspec.backends.triton import tuning
from attnspec.backends.triton.arguments import (
    OPTIONS,
    grid,
    launch_options,
    score_weighting,
    strided,
    strides,
    variant,
)
from attnspec.backends.triton.cache_kernels import Cache, New, append_kernel, means_kernel
from attnspec.backends.triton.cached_keys import Links, Search, cached_links_kernel, check_kernel
from attnspec.backends.triton.decoding_kernels import Parts, Tiles, decode_kernel, join_kernel
from attnspec.backends.triton.generate import score_function
from attnspec.backends.triton.operations import encode_unspecialized
from attnspec.backends.triton.scores import Weighting
from attnspec.backends.triton.step_tables import splits_for, step_tables
from attnspec.backends.triton.tables import on_device
from attnspec.backends.triton.tuning import Shape, padded
from attnspec.backends.triton.walk import Variant

_TOKENS = 64  # of a row; steps of up to so many share their kernels
_MEAN_KEYS, _MEAN_COLUMNS = 32, 64
_LINKS_AT_ONCE = 512


def append(
    cache: CacheTables,
    k: Tensor,
    v: Tensor,
    real: Tensor | None,
    ids: Tensor | None,
    inputs: Sequence[Tensor | None],
) -> NewTokens:
    batch, kv_heads, count, dim = k.shape
    new = NewTokens(
        k.new_empty((len(cache.tokens) + 1, batch, count), dtype=torch.int64),
        k.new_empty((len(cache.slots), batch), dtype=torch.int64),
        k.new_empty((len(cache.means), 2, batch, count), dtype=torch.int32),
    )
    given, programs = _arguments(cache, new), batch * count * kv_heads
    with on_device(k.device):
        append_kernel[grid(programs)](
            *(*given, strided(k), None if cache.values_in_keys else strided(v)),
            *(_integers(real), _integers(ids), tuple(map(_integers, inputs)) or None),
            *(max(padded(count), _TOKENS), dim, cache.value_dim, padded(max(dim, cache.value_dim))),
            **OPTIONS,
        )
        for number, (size, means, first) in enumerate(cache.means):
            means_kernel[grid(programs, -(-dim // _MEAN_COLUMNS))](
                *(*given, size, means.shape[2], means, first, new.candidates[number], k),
                *(dim, _MEAN_KEYS, _MEAN_COLUMNS),
                **OPTIONS,
            )
    return new


def decode(
    cache: CacheTables, step: BoundStep, q: Tensor, new: NewTokens, scoring: Scoring, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | bool]:
    (batch, heads, count, dim), value_dim, plan = q.shape, cache.value_dim, step.plan
    sharing, capacity, queries = heads // cache.heads.shape[1], cache.slots.shape[2], batch * count
    machine = tuning.describe(q.device)
    shape = tuning.for_decoding(machine, max(dim, value_dim), q.element_size(), sharing, capacity)
    compiled_for = _variant(cache, variant(q, value_dim, scoring, step.score), shape)
    scanned = tuning.scanned_keys(machine, shape)
    out = q.new_empty((*q.shape[:3], value_dim), dtype=out_dtype)
    lse = q.new_empty((*q.shape[:3], 2), dtype=torch.float32)
    may_find = plan.checks or any(table is not None for table in step.links)
    found = q.new_zeros(1, dtype=torch.int32) if may_find else None

    def weighting(score: BoundScore) -> Weighting:
        given = score_weighting(scoring._replace(first_query=0), score)
        if score.is_plain:
            return given
        return given._replace(query_vectors=new.queries, key_vectors=cache.tokens)

    names: dict[int | None, str] = {None: ""}
    conditions: dict[int | None, Weighting | None] = {None: None}
    for number, each in enumerate(step.conditions):
        names[number], conditions[number] = score_function(each.program), weighting(each)
    with on_device(q.device):
        tables = step_tables(plan, sharing, shape.held, q.device)
        groups, *of_tiles = tables.use()
        given = *_arguments(cache, new), groups
        search = Search(tables.ranges, len(plan.terms), max(padded(count), _TOKENS) * plan.looks_ahead)
        for condition, first, number in tables.checks:
            parts = max(min(capacity // scanned, machine.processors // queries), 1)
            check_kernel[grid(number * queries * parts)](
                *(*given, first, parts, conditions[condition], found, (names[condition],)),
                *(search._replace(scanned=scanned), compiled_for),
                **OPTIONS,
            )
        links = tuple(
            _list_links(given, step, term, drawn, q, scoring, found, search)
            for term, drawn in enumerate(tables.drawn)
        )

        widths = tuple(each.lists.shape[1] for each in links)
        splits = splits_for(tables, capacity, widths, queries, shape.streamed, machine.processors)
        tiles = Tiles(*of_tiles, *map(encode_unspecialized, (heads, *splits)))
        short_tiles, depth = len(tables.tiles) - splits.long_tiles, queries * heads * splits.long
        (programs,) = grid(queries * (splits.long_tiles * splits.long + short_tiles * splits.short))
        results, buffers = Parts(lse.new_empty((depth, value_dim)), lse.new_empty((depth, 2))), None
        if tables.conditions != (None,):
            search = search._replace(scanned=scanned)
            buffers = q.new_empty((programs, min(2 * scanned, capacity)), dtype=torch.int32)
        decode_kernel[(programs,)](
            *(*given, tiles, links or None, tuple(conditions[x] for x in tables.conditions), buffers),
            *(weighting(step.score), strided(q), results, dim if cache.values_in_keys else value_dim),
            *(tuple(names[x] for x in tables.conditions), search),
            *(compiled_for, compiled_for._replace(streamed=16, exact=True)),
            **launch_options(shape),
        )
        join_kernel[grid(queries * heads)](
            *(*given[:2], tiles, results, scoring.sink_logits, out, lse, value_dim, padded(value_dim)),
            num_warps=tuning.joining_warps(value_dim),
            **OPTIONS,
        )
    return out, lse, False if found is None else found


def _variant(cache: CacheTables, general: Variant, shape: Shape) -> Variant:
    are_pieces = general.value_block == general.dim_block and cache.value_dim % general.dim_block == 0
    loads_values = not (cache.values_in_keys and are_pieces)
    return general._replace(held=shape.held, streamed=shape.streamed, loads_values=loads_values, fuses=False)


def _list_links(
    given: tuple[Any, ...],
    step: BoundStep,
    term: int,
    drawn: int,
    q: Tensor,
    scoring: Scoring,
    found: Tensor | None,
    search: Search,
) -> Links:
    table, (batch, heads, count, _) = step.links[term], q.shape
    (programs,) = grid(len(step.plan.groups) * batch * count)
    width = max(drawn if table is None else table.shape[3], 1)
    links = Links(
        q.new_empty((programs, width), dtype=torch.int64),
        q.new_empty(programs, dtype=torch.int32),
        encode_unspecialized(width),
    )
    source: tuple[Any, ...] = None, 0, 0, 0, 1
    if table is not None:
        by_slot, rows = getattr(step.plan.terms[term], "by_slot", False), table.shape[2]
        table = table if table.numel() else table.new_full((1, 1, 1, 1), -1)
        source = _integers(table), rows, scoring.queries, int(by_slot), heads // table.shape[1]
    cached_links_kernel[(programs,)](
        *(*given, term, step.layer, *source, links, found),
        *(padded(width) if table is None else _LINKS_AT_ONCE, search),
        **OPTIONS,
    )
    return links._replace(lists=links.lists.sort().values)


def _arguments(cache: CacheTables, new: NewTokens) -> tuple[Cache, New]:
    if Cache not in cache.derived:
        tensors = (
            cache.pages,
            cache.heads,
            cache.tokens,
            cache.slots,
            cache.spare,
            cache.progress,
            cache.length,
        )
        sizes = cache.pages.shape[1], cache.heads.shape[1], len(cache.tokens), *cache.slots.shape
        cache.derived[Cache] = Cache(
            *tensors,
            *map(encode_unspecialized, (*sizes, len(cache.progress) - 1, cache.spare.shape[2], cache.start)),
        )
    return cache.derived[Cache], New(new.queries, new.entries, encode_unspecialized(new.queries.shape[2]))


def _integers(x: Tensor | None) -> tuple[Any, ...] | None:
    return x if x is None else (x, *map(encode_unspecialized, strides(x)))
