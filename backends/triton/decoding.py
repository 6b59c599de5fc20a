"""Launches the kernels of a decoding step, which adds a few tokens to a paged KV cache and attends from them.

`append` writes the new keys and values to the cache (`cache_kernels.py`). `decode` then attends as
Flash-Decoding does: several programs split each query's keys, and a last kernel joins their parts
(`decoding_kernels.py`). `backends/cache.py` describes the cache, and what both functions promise.

The step's plan gives each group of heads a few ranges of keys, and perhaps **terms** of links, which are
blocks of keys from a table or drawn. A **condition** is a test that each key must pass, compiled as a score
is. A **check** looks for pairs on which the step cannot stand, and sets a flag on the device.

The host never reads the device. Shapes alone decide the launches, so a CUDA graph can replay them.
"""

from __future__ import annotations

from collections.abc import Sequence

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
from attnspec.backends.triton.cache_kernels import CacheArguments, StepTokens, append_kernel, means_kernel
from attnspec.backends.triton.cached_keys import CachedLinks, Search, cached_links_kernel, check_kernel
from attnspec.backends.triton.decoding_kernels import HeadTiles, Parts, decode_kernel, join_kernel
from attnspec.backends.triton.generate import score_function
from attnspec.backends.triton.operations import encode_unspecialized
from attnspec.backends.triton.scores import Weighting
from attnspec.backends.triton.step_tables import splits_for, step_tables
from attnspec.backends.triton.tables import on_device
from attnspec.backends.triton.tuning import Shape, padded
from attnspec.backends.triton.walk import Variant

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
    of_cache = _arguments(cache, new)
    programs = batch * count * kv_heads
    with on_device(k.device):
        append_kernel[grid(programs)](
            *(*of_cache, strided(k), None if cache.values_in_keys else strided(v)),
            *(_integers(real), _integers(ids), tuple(map(_integers, inputs)) or None),
            *(max(padded(count), _TOKENS), dim, cache.value_dim, padded(max(dim, cache.value_dim))),
            **OPTIONS,
        )
        for number, (size, means, first) in enumerate(cache.means):
            means_kernel[grid(programs, -(-dim // _MEAN_COLUMNS))](
                *(*of_cache, size, means.shape[2], means, first, new.candidates[number], k),
                *(dim, _MEAN_KEYS, _MEAN_COLUMNS),
                **OPTIONS,
            )
    return new


def decode(
    cache: CacheTables, step: BoundStep, q: Tensor, new: NewTokens, scoring: Scoring, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | bool]:
    """Returns the step's output, its log-sum-exp, and a flag that is set if a check has found a pair."""
    batch, heads, count, dim = q.shape
    value_dim = cache.value_dim
    plan = step.plan
    sharing = heads // cache.heads.shape[1]  # query heads for each KV head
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
        common = *_arguments(cache, new), groups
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
        links = tuple(
            _list_links(common, step, term, drawn, q, scoring, found, search)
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
            *(weighting(step.score), strided(q), results, dim if cache.values_in_keys else value_dim),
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


def _variant(cache: CacheTables, general: Variant, shape: Shape) -> Variant:
    """Returns the compile-time options for decoding. Values that are whole pieces of keys are not loaded."""
    are_pieces = general.value_block == general.dim_block and cache.value_dim % general.dim_block == 0
    loads_values = not (cache.values_in_keys and are_pieces)
    return general._replace(held=shape.held, streamed=shape.streamed, loads_values=loads_values, fuses=False)


def _list_links(
    common: tuple[CacheArguments, StepTokens, Tensor],
    step: BoundStep,
    term: int,
    drawn: int,
    q: Tensor,
    scoring: Scoring,
    found: Tensor | None,
    search: Search,
) -> CachedLinks:
    """Returns one term's links for each query and group of heads, as sorted ranges of the cache's keys.

    `common` is the kernels' first three arguments. Without a table, up to `drawn` links are drawn. `found` is
    set if the table lacks a query's row.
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
    cached_links_kernel[(programs,)](
        *(*common, term, step.layer, *source, links, found),
        *(padded(width) if table is None else _LINKS_AT_ONCE, search),
        **OPTIONS,
    )
    return links._replace(lists=links.lists.sort().values)


def _arguments(cache: CacheTables, new: NewTokens) -> tuple[CacheArguments, StepTokens]:
    """Returns the cache and the new tokens as kernels take them. The first is made once for each layout."""
    if CacheArguments not in cache.derived:
        tensors = (
            cache.pages,
            cache.heads,
            cache.tokens,
            cache.slots,
            cache.spare,
            cache.progress,
            cache.length,
        )
        tables, batch, capacity = cache.slots.shape
        cache.derived[CacheArguments] = CacheArguments(
            *tensors,
            page_count=encode_unspecialized(cache.pages.shape[1]),
            kv_heads=encode_unspecialized(cache.heads.shape[1]),
            fields=encode_unspecialized(len(cache.tokens)),
            tables=encode_unspecialized(tables),
            batch=encode_unspecialized(batch),
            capacity=encode_unspecialized(capacity),
            room=encode_unspecialized(len(cache.progress) - 1),
            spare_slots=encode_unspecialized(cache.spare.shape[2]),
            start=encode_unspecialized(cache.start),
        )
    return cache.derived[CacheArguments], StepTokens(
        new.queries, new.entries, encode_unspecialized(new.queries.shape[2])
    )


def _integers(array: Tensor | None) -> tuple[Tensor | int, ...] | None:
    """Returns an array of integers as kernels take it, followed by its strides, or None for None."""
    if array is None:
        return None
    return array, *map(encode_unspecialized, strides(array))
