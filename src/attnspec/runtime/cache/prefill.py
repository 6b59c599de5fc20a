"""A cached call that goes through the planner: a chunk of a prompt, or a step that no backend could take.

The new tokens attend to themselves first. Then they attend to each table's cached keys, in their pages, and
those results are merged in by their log-sum-exp. block_table.py defines the terms.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from attnspec.backends import interface as layout
from attnspec.backends.interface import (
    BoundStep,
    Candidates,
    Decoder,
    Means,
    NewTokens,
    Problem,
    Slabs,
    statistics_dtype,
)
from attnspec.backends.links.top import write_means
from attnspec.backends.lse import merge_into
from attnspec.backends.upload import to_device
from attnspec.compiler.batch import Arrays, Batch, Ints, LastTokens, Tokens, number_tokens
from attnspec.compiler.plan.intervals import spread_ranges
from attnspec.compiler.planner import build_plan
from attnspec.compiler.planner.build import Workload
from attnspec.runtime import flops
from attnspec.runtime.batch import to_numpy
from attnspec.runtime.cache.allocator import resized_means, token_fields
from attnspec.runtime.cache.block_table import BlockTable, document_labels
from attnspec.runtime.call import Call, Results
from attnspec.runtime.rounding import packed


class Chunk:
    """The new tokens of one call, numbered on from the cached ones. Making one changes nothing."""

    def __init__(self, store: BlockTable, arrays: Arrays, call: Call) -> None:
        self.store = store
        self.arrays = arrays
        self.layer = call.pattern.layer
        self.backend = call.backend
        # The new keys and values as they are stored. Values that lie in the keys are not.
        tables = store.contents.tables
        self.keys = packed(call.k.detach(), tables.bits[0], call.backend_name)
        self.values = (
            self.keys if tables.values_in_keys else packed(call.v.detach(), tables.bits[1], call.backend_name)
        )
        self.heads = call.q.shape[1]
        self._like_values = call.v  # for their sizes, which those in pages do not show if they are packed
        self.listed = store.listed()  # each table's cached tokens
        self.history = store.history()

        last = LastTokens(*self.history[-1].T)
        zeros = np.zeros((1, arrays.length), np.int64)  # for an input that only another sharer reads
        values = {name: arrays.values.get(name, zeros) for name in store.inputs}
        new = number_tokens(replace(arrays, values=values), store.batch_size, last)
        labels = document_labels(new.row, new.ordinal, new.position)
        self.new = replace(new, document=labels, column=new.slot + store.length)

        # For each block size of `top`: the mean keys with the new blocks', and what each query chooses from.
        self.means: list[Means] = []
        self.candidates: dict[int, Candidates] = {}
        end_ordinals = last.ordinal + 1 + np.bincount(new.row, minlength=store.batch_size)
        for old in tables.means:
            means = resized_means(old, None, end_ordinals)
            self._write_means(means, tables.unpacked(self.keys, None)[0])
            self.means.append(means)
            self.candidates[old.size] = self._candidates_among(means)

    def prepare_to_store(self, depth: int) -> Callable[[], None]:
        """Returns a function that stores the live keys. Until it is called, nothing has changed."""
        store = self.store
        later = LastTokens(*self.history[-1].T).after_each_slot(self.arrays, self.new)
        history = np.concatenate([self.history, np.array(later).T])[-depth - 1 :].copy()
        end = store.length + self.arrays.length
        change = store.extended(self.new, history, self.means, self.keys, self.values, end)
        if change is not None:
            return change
        new = replace(self.new, slot=-1 - self.new.slot)  # how `compact` knows a new token
        listed = [Tokens.concatenate(tokens, new) for tokens in self.listed]
        if store.batch_size > 1:
            listed = [tokens[np.argsort(tokens.row, kind="stable")] for tokens in listed]
        return store.filled(listed, history, self.means, self.keys, self.values, end)

    def attend(self, call: Call, step: BoundStep | None) -> Results:
        """Returns the call's results. With a `step`, rows with few tokens are decoded on the cache."""
        self._refuse_late_keys()
        if call.pattern.is_rounded:
            tables = self.store.contents.tables
            k, v = tables.unpacked(self.keys, None if tables.values_in_keys else self.values)
            call = call._replace(k=k, v=v)
        work = Workload(self.layer, self._batch(self.new, self.new))
        problems = [Problem(work, call.q, call.k, call.v, call.scoring)]
        out, lse = self._forward(problems[0])
        call = call._replace(scoring=call.scoring._replace(sink_logits=None))  # the sinks count only once
        queries = self.new
        if step is not None:
            is_short = np.bincount(queries.row)[queries.row] <= cast(Decoder, call.backend).MOST_DECODED
            if is_short.any() and self._decode(call, step, queries[is_short], out, lse):
                queries = queries[~is_short]
        for table in range(len(self.listed)):
            problem = self._attend_to_table(call, table, queries, out, lse)
            if problem is not None and call.weights is not None:
                problems.append(problem)
        weights = call.zero_weights(self.store.length + self.arrays.length)
        for problem in problems if weights else ():
            self.backend.add_weights(problem, lse, *weights)
        return out.to(call.q.dtype), lse, *weights

    def _forward(self, problem: Problem) -> Results:
        """Returns the backend's results, in a dtype wide enough to merge in."""
        with flops.counted(problem.work, problem.q, self._like_values, problem.scoring):
            return self.backend.forward(problem, statistics_dtype(problem.q.dtype))

    def _attend_to_table(
        self, call: Call, table: int, queries: Tokens, out: Tensor, lse: Tensor
    ) -> Problem | None:
        """Merges into `out` and `lse` those queries' results on one table's keys, read where they lie.

        Returns the problem that it ran, or None if the table has no key for them.
        """
        store = self.store
        sharing = self.heads // call.k.shape[1]
        heads = [head for head in range(self.heads) if head // sharing in store.table_heads[table]]
        batch = self._batch(queries, self.listed[table])
        if not (heads and len(batch.keys)):
            return None
        keys = store.contents.tables.listed
        pages = cast(Slabs, keys.pages)._replace(copy=partial(store.read, table))
        problem = Problem(Workload(self.layer, batch, heads), call.q, keys.k, keys.v, call.scoring, pages)
        part, part_lse = self._forward(problem)
        for run in np.split(heads, np.flatnonzero(np.diff(heads) > 1) + 1):
            merge_into(*(x[:, run[0] : run[-1] + 1] for x in (out, lse, part, part_lse)))
        return problem

    def _batch(self, queries: Tokens, keys: Tokens) -> Batch:
        """Returns the queries and their documents' keys for the planner, with documents numbered from 0."""
        labels, documents = np.unique(queries.document, return_inverse=True)
        lo, hi = (np.searchsorted(keys.document, labels, side) for side in ("left", "right"))
        if (hi - lo).sum() < len(keys):
            keys = keys[spread_ranges(lo, hi)[1]]
        queries = replace(queries, document=documents)
        keys = replace(keys, document=np.repeat(np.arange(len(labels)), hi - lo))
        start = self.store.length
        columns = range(start, start + self.arrays.length)
        return Batch(queries, keys, self.arrays.tables, self.store.batch_size, self.heads, columns, start)

    def _decode(self, call: Call, step: BoundStep, queries: Tokens, out: Tensor, lse: Tensor) -> bool:
        """Merges those queries' results on the cached keys into `out` and `lse`, by the backend's `decode`.

        Returns False, with nothing merged, if it found a fault for the planner to report.
        """
        store = self.store
        q = call.q
        # Each row's queries move to its front, with padding after them.
        rank = _ranks_in_rows(queries)
        fields = np.zeros((layout.FIRST_INPUT + len(store.inputs) + 1, len(q), rank.max() + 1), np.int64)
        fields[layout.ORDINAL] = layout.PADDING
        fields[:, queries.row, rank] = *token_fields(queries, store.inputs), queries.slot
        entries = np.stack([np.bincount(tokens.row, minlength=len(q)) for tokens in self.listed])
        new = NewTokens(to_device(fields, q.device), to_device(entries, q.device), q.new_empty(0))
        short_q = q.gather(2, new.queries[-1, :, None, :, None].expand(-1, q.shape[1], -1, q.shape[3]))
        part, part_lse, found_fault = cast(Decoder, call.backend).decode(
            store.contents.tables.listed, step, short_q, new, call.scoring, out.dtype
        )
        if found_fault:
            return False
        row, slot, place = to_device(np.stack([queries.row, queries.slot, rank]), q.device)
        merged = out[row, :, slot]
        merged_lse = lse[row, :, slot]
        merge_into(merged, merged_lse, part[row, :, place], part_lse[row, :, place])
        out[row, :, slot] = merged
        lse[row, :, slot] = merged_lse
        return True

    def _write_means(self, means: Means, k: Tensor) -> None:
        """Writes the mean key of each block that a new token ends. A block may begin among cached tokens."""
        new = self.new
        size = means.size
        last = np.flatnonzero((new.position + 1) % size == 0)  # of each such block, among the new tokens
        if not len(last):
            return
        row = new.row[last]
        number = new.ordinal[last] // size - to_numpy(means.first)[row]
        cached_keys = np.maximum(np.searchsorted(new.row, row) - (last + 1 - size), 0)
        # (blocks, size): where each key lies in k. A block's first `cached_keys` entries mean nothing.
        slots = new.slot.take(last[:, None] + np.arange(1 - size, 1), mode="clip")
        if cached_keys.any():  # at most one block in a row began earlier; its keys go in front of k
            counts = np.bincount(row, cached_keys, len(k)).astype(np.int64)
            k = torch.cat([self._last_keys(counts, size, k), k], 2)
            slots = np.where(np.arange(size) < cached_keys[:, None], np.arange(size), size + slots)
        rows, numbers, key_slots = (to_device(x, k.device) for x in (row, number, slots))
        write_means(means.values, rows, numbers, k, key_slots)

    def _candidates_among(self, means: Means) -> Candidates:
        """Returns what each new query chooses from: the whole blocks of its document before its own."""
        new = self.new
        first_block = -((new.position - new.ordinal) // means.size)  # its document's start, rounded up
        ranges = np.zeros((2, self.store.batch_size, self.arrays.length), np.int32)
        ranges[0, new.row, new.slot] = first_block - to_numpy(means.first)[new.row]
        ranges[1, new.row, new.slot] = new.position // means.size
        return Candidates(means.values, *to_device(ranges, self.store.device))

    def _last_keys(self, counts: Ints, slots: int, like: Tensor) -> Tensor:
        """Returns (batch, KV heads, slots, dim), with each row's last `counts[row]` cached keys in front."""
        k = like.new_zeros((*like.shape[:2], slots, like.shape[3]))
        for table, tokens in enumerate(self.listed):
            if self.store.table_heads[table]:
                first = np.searchsorted(tokens.row, np.arange(len(k)), "right") - counts
                self.store.read(table, tokens.slot.take(first[:, None] + np.arange(slots), mode="clip"), k)
        return k

    def _refuse_late_keys(self) -> None:
        """Raises if a new key is one that `ahead` would have shown to a query of an earlier call."""
        if not self.layer.looks_ahead:
            return
        queries = self.listed[-1]  # the last table lists the tokens that may still look ahead
        passes = build_plan(self.layer.ahead_only, self._batch(queries, self.new)).passes
        if passes:
            query = passes[0].queries[np.argmax(passes[0].keys_per_query())]
            raise ValueError(
                f"layer {self.layer.number}: this call brings a key that the query at position "
                f"{queries.position[query]} should have seen. `ahead` works within one call only"
            )


def _ranks_in_rows(tokens: Tokens) -> Ints:
    """Returns each token's place among those of its row: rows [0, 0, 2] give [0, 1, 0]."""
    return np.arange(len(tokens)) - np.searchsorted(tokens.row, tokens.row)
