"""A call that the planner takes: the new tokens on themselves, then on the cached keys a piece at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from attnspec.backends import cache as layout
from attnspec.backends.cache import BoundStep, Decoder, Means, NewTokens
from attnspec.backends.interface import Candidates, statistics_dtype
from attnspec.backends.links.top import write_means
from attnspec.backends.lse import merge_into
from attnspec.backends.upload import to_device
from attnspec.compiler.batch import Arrays, Batch, Ints, Tokens, number_tokens
from attnspec.compiler.planner import build_plan
from attnspec.compiler.planner.build import Workload
from attnspec.runtime import flops
from attnspec.runtime.batch import to_numpy
from attnspec.runtime.cache.allocator import resized, token_fields
from attnspec.runtime.cache.block_table import BlockTable, document_labels
from attnspec.runtime.call import Call

Results = tuple[Tensor, Tensor]

_PIECES, _LEAST_PIECE = 8, 256  # a piece is copied, so it is a small share of the longest row's keys


class Chunk:
    def __init__(self, store: BlockTable, arrays: Arrays, call: Call) -> None:
        self.store, self.arrays, self.layer, self.heads = store, arrays, call.pattern.layer, call.q.shape[1]
        self.listed, last = store.listed(), store.last_tokens()
        zeros = np.zeros((1, arrays.length), np.int64)
        values = {name: arrays.values.get(name, zeros) for name in store.inputs}
        new = number_tokens(replace(arrays, values=values), store.batch_size, last)
        labels = document_labels(new.row, new.ordinal, new.position)
        self.new = replace(new, document=labels, column=new.slot + store.length)
        end = last.ordinal + 1 + np.bincount(new.row, minlength=store.batch_size)
        self.means: list[Means] = []
        self.candidates: dict[int, Candidates] = {}
        for old in store.contents.tables.means:
            means, self.candidates[old.size] = extended(old, self.new, call.k.detach(), end, self._last_keys)
            self.means.append(means)

    def keep(self, k: Tensor, v: Tensor, depth: int) -> None:
        self.store.add(self.listed, self.new, self.arrays, self.means, k.detach(), v.detach(), depth)

    def attend(self, call: Call, step: BoundStep | None) -> Results:
        """With a `step`, rows that bring few tokens read their cached keys where they lie."""
        self._refuse_late_keys()
        out, lse = self._forward(call, self.new, self.new, call.k, call.v)
        call = call._replace(scoring=call.scoring._replace(sink_logits=None))
        queries = self.new
        if step is not None:
            is_short = np.bincount(queries.row)[queries.row] <= cast(Decoder, call.backend).MOST_DECODED
            if is_short.any() and self._decode(call, step, queries[is_short], out, lse):
                queries = queries[~is_short]
        for keys, k, v in self._pieces(queries, call):
            merge_into(out, lse, *self._forward(call, queries, keys, k, v))
        return out.to(call.q.dtype), lse

    def _forward(self, call: Call, queries: Tokens, keys: Tokens, k: Tensor, v: Tensor) -> Results:
        work = Workload(self.layer, self._batch(queries, keys))
        with flops.counted(work, call.q, v, call.scoring):
            return call.backend.forward(work, call.q, k, v, call.scoring, statistics_dtype(call.q.dtype))

    def _batch(self, queries: Tokens, keys: Tokens) -> Batch:
        labels = np.union1d(*(x.document[np.diff(x.document, prepend=-1) != 0] for x in (queries, keys)))
        queries, keys = (replace(x, document=np.searchsorted(labels, x.document)) for x in (queries, keys))
        start = self.store.length
        slots = range(start, start + self.arrays.length)
        return Batch(queries, keys, self.arrays.tables, self.store.batch_size, self.heads, slots, start)

    def _decode(self, call: Call, step: BoundStep, queries: Tokens, out: Tensor, lse: Tensor) -> bool:
        """False if the host must look at these queries after all."""
        store, q = self.store, call.q
        rank = np.arange(len(queries)) - np.searchsorted(queries.row, queries.row)
        fields = np.zeros((layout.FIRST_INPUT + len(store.inputs) + 1, len(q), rank.max() + 1), np.int64)
        fields[layout.ORDINAL] = layout.PADDING
        fields[:, queries.row, rank] = *token_fields(queries, store.inputs), queries.slot
        entries = np.stack([np.bincount(tokens.row, minlength=len(q)) for tokens in self.listed])
        new = NewTokens(to_device(fields, q.device), to_device(entries, q.device), q.new_empty(0))
        few = q.gather(2, new.queries[-1, :, None, :, None].expand(-1, q.shape[1], -1, q.shape[3]))
        tables, backend = store.contents.tables, cast(Decoder, call.backend)
        part, part_lse, found = backend.decode(tables, step, few, new, call.scoring, out.dtype)
        if found:
            return False
        row, slot, at = to_device(np.stack([queries.row, queries.slot, rank]), q.device)
        own = out[row, :, slot], lse[row, :, slot]
        merge_into(*own, part[row, :, at], part_lse[row, :, at])
        out[row, :, slot], lse[row, :, slot] = own
        return True

    def _pieces(self, queries: Tokens, call: Call) -> Iterator[tuple[Tokens, Tensor, Tensor]]:
        """The cached keys of the queries' documents. A head that has dropped one gets zeros, unseen."""
        documents = np.unique(queries.document)
        listed = {
            table: x[np.isin(x.document, documents)]
            for table, x in enumerate(self.listed)
            if self.store.table_heads[table]
        }
        every = Tokens.concatenate(*listed.values())
        order, first = np.unique((every.row << 32) + every.ordinal, return_index=True)
        every = every[first]
        rank = np.arange(len(every)) - np.searchsorted(every.row, every.row)
        ranks = {
            table: rank[np.searchsorted(order, (x.row << 32) + x.ordinal)] for table, x in listed.items()
        }
        longest = int(rank.max(initial=-1)) + 1
        size = max(-(-longest // _PIECES), self.arrays.length, _LEAST_PIECE)
        for start in range(0, longest, size):
            make = call.k.new_zeros if any(len(x) < len(every) for x in listed.values()) else call.k.new_empty
            k, v = (make((*x.shape[:2], min(size, longest - start), x.shape[3])) for x in (call.k, call.v))
            for table, tokens in listed.items():
                some = ranks[table] // size == start // size
                self.store.read(table, tokens[some], ranks[table][some] - start, k, v)
            yield replace(every, slot=rank - start)[rank // size == start // size], k, v

    def _last_keys(self, counts: Ints, slots: int) -> Tensor:
        tables = self.store.contents.tables
        shape = len(counts), tables.heads.shape[1], slots, tables.dim
        k = torch.zeros(shape, dtype=tables.dtype, device=self.store.device)
        for table, tokens in enumerate(self.listed):
            place = (
                np.arange(len(tokens)) - np.searchsorted(tokens.row, tokens.row, "right") + counts[tokens.row]
            )
            self.store.read(table, tokens[place >= 0], place[place >= 0], k, None)
        return k

    def _refuse_late_keys(self) -> None:
        """Raise if a new key is one that `ahead` would have shown to a query of an earlier call."""
        if not self.layer.looks_ahead:
            return
        queries = self.listed[-1]
        if passes := build_plan(self.layer.ahead_only, self._batch(queries, self.new)).passes:
            query = passes[0].queries[np.argmax(passes[0].keys_per_query())]
            raise ValueError(
                f"layer {self.layer.number}: this call brings a key that the query at position "
                f"{queries.position[query]} should have seen. `ahead` works within one call only"
            )


def extended(
    means: Means, new: Tokens, k: Tensor, end: Ints, read_last: Callable[[Ints, int], Tensor]
) -> tuple[Means, Candidates]:
    """With the blocks that these tokens end, and what those choose from.

    `read_last` takes a count for each row, and gives that many of its last cached keys in so many slots.
    """
    means = resized(means, None, end)
    size, first, device = means.size, to_numpy(means.first), k.device
    last = np.flatnonzero((new.position + 1) % size == 0)
    row, number = new.row[last], new.ordinal[last] // size - first[new.row[last]]
    cached = np.maximum(np.searchsorted(new.row, row) - (last + 1 - size), 0)  # of the block's keys
    slots = new.slot.take(last[:, None] + np.arange(1 - size, 1), mode="clip") if len(last) else last[:, None]

    def write(blocks: np.ndarray, keys: Tensor, places: Ints) -> None:
        rows, numbers, slots = (to_device(x, device) for x in (row[blocks], number[blocks], places))
        write_means(means.values, rows, numbers, keys, slots)

    write(cached == 0, k, slots[cached == 0])
    if (begun := cached > 0).any():
        keys = read_last(np.bincount(row[begun], cached[begun], len(k)).astype(np.int64), size)
        block, place = np.nonzero(begun[:, None] & (np.arange(size) >= cached[:, None]))
        rows, places, sources = (to_device(x, device) for x in (row[block], place, slots[block, place]))
        keys[rows, :, places] = k[rows, :, sources]
        write(begun, keys, np.tile(np.arange(size), (begun.sum(), 1)))
    ranges = np.zeros((2, len(k), k.shape[2]), np.int32)
    ranges[:, new.row, new.slot] = (
        -((new.position - new.ordinal) // size) - first[new.row],
        new.position // size,
    )
    return means, Candidates(means.values, *to_device(ranges, device))
