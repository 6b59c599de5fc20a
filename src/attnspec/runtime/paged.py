"""A call of `attnspec.paged`: attention on keys in pages that the caller keeps. paging.py has its front.

The call means what `varlen` means on the same sequences laid end to end. A key's slot counts along its row of
the block table, as in `interface.BlockIds`, so no plan depends on the table's entries. Each sequence takes
one of two routes:

- Those with a few queries become the rows of a **step**, in which a `Decoder` finds the keys by itself.
- The others go to the planner, with only the keys that their queries' ranges reach.

`Sequences` has what the host makes of the lengths, and the layers of a model share it. A step on a device
needs none: each token is then a row of its own.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from attnspec.backends import interface as layout
from attnspec.backends.interface import (
    Backend,
    BlockIds,
    Candidates,
    Decoder,
    ListedKeys,
    NewTokens,
    Packing,
    Problem,
    statistics_dtype,
)
from attnspec.backends.links import placed, top
from attnspec.backends.lse import fill_unseen
from attnspec.backends.pages import read_keys, without_pages
from attnspec.backends.rounding import lie_in_packed_keys, stored_width
from attnspec.backends.upload import Table, to_device
from attnspec.compiler.batch import MAX_TOKENS, OWN_SLOT, Batch, Bools, Ints, Tokens
from attnspec.compiler.inputs import slot_axes
from attnspec.compiler.key_ranges import reach
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan.intervals import spread, spread_ranges
from attnspec.compiler.planner.build import Workload
from attnspec.runtime import flops, plans
from attnspec.runtime.batch import sequence_lengths, shared_padding, snapshot, to_numpy
from attnspec.runtime.cache.allocator import lie_in_keys
from attnspec.runtime.cache.decode import StepBinder
from attnspec.runtime.call import INTEGER_DTYPES, Call, Pattern, Results
from attnspec.runtime.rounding import rounded
from attnspec.runtime.tracing import is_capturing

_MOST_STEPPED = 8  # queries of a sequence. A step pads all its rows to the longest


class PagedKeys(NamedTuple):
    """The arguments of `attnspec.paged` that say where the keys are."""

    k: Tensor  # (pages, kv_heads, page_size, dim)
    v: Tensor
    cu_seqlens_q: Tensor
    lengths: Tensor
    block_table: Tensor

    @property
    def page_size(self) -> int:
        return self.k.shape[2]

    @property
    def is_on_host(self) -> bool:
        """Whether the lengths can be read with no wait for a device."""
        return self.cu_seqlens_q.is_cpu and self.lengths.is_cpu

    def check(self) -> None:
        """Raises ValueError for all that the shapes and dtypes show to be wrong."""
        if self.k.shape[0] != self.v.shape[0] or not (self.k.shape[0] and self.page_size):
            raise ValueError(
                f"got {self.k.shape[0]} pages of keys and {self.v.shape[0]} of values, of {self.page_size} "
                "slots; expected the same number, at least one, of at least one slot"
            )
        arrays = self.cu_seqlens_q, self.lengths, self.block_table
        starts, lengths, table = (x.shape for x in arrays)
        if len(table) != 2 or lengths != table[:1] or starts != (table[0] + 1,):
            raise ValueError(
                f"got cu_seqlens_q of {tuple(starts)}, lengths of {tuple(lengths)} and block_table of "
                f"{tuple(table)}; expected (sequences + 1,), (sequences,) and (sequences, most pages)"
            )
        for name, x in zip(self._fields[2:], arrays, strict=True):
            if (x.dtype not in INTEGER_DTYPES or x.dtype == torch.bool) and x.numel():
                raise ValueError(f"{name} has dtype {x.dtype}; expected integers, such as int32")
        if table[0] * table[1] * self.page_size > MAX_TOKENS:
            raise ValueError(
                f"block_table has {table[0]:,} × {table[1]:,} pages of {self.page_size:,} slots; "
                f"the limit is {MAX_TOKENS:,} slots in all"
            )

    def samples(self, layer: Layer, q: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a page of keys and one of values, for their sizes: those of the numbers, if packed."""
        dims = q.shape[3], layer.model.value_dim or q.shape[3]
        samples = []
        for name, x, bits, dim in zip("kv", (self.k, self.v), layer.options.bits, dims, strict=True):
            if bits and x.dtype == torch.uint8:
                _check_packed(f"{name}_pages", x, bits, dim)
                x = q.new_empty(()).expand(*x.shape[:3], dim)
            samples.append(x[:1])
        return samples[0], samples[1]

    def packing(self, call: Call) -> Packing:
        """Returns the bits in which the pages hold keys and values, with 0 for pages of floats."""
        key_bits, value_bits = call.pattern.layer.options.bits
        is_packed = self.k.dtype == torch.uint8, self.v.dtype == torch.uint8
        return Packing(key_bits * is_packed[0], value_bits * is_packed[1], call.v.shape[3])

    def bits_to_round(self, call: Call) -> tuple[int, int]:
        """Returns the bits to which copies of k and of v must be rounded, since their pages are not, or 0."""
        key_bits, value_bits = call.pattern.layer.options.bits
        return key_bits * self.k.is_floating_point(), value_bits * self.v.is_floating_point()

    def read_keys(self, call: Call, pages: BlockIds, slots: Tensor) -> Tensor:
        """Returns a copy of some slots' keys as the layer attends to them, for `top`."""
        return rounded(
            read_keys(call.q, self.k, pages, slots), self.bits_to_round(call)[0], call.backend_name
        )

    def block_ids(self, table: Tensor, call: Call) -> BlockIds:
        """Returns some rows and columns of the block table as kernels take them."""
        if table.dtype == torch.int64:  # an entry that is out of range must stay so
            table = table.clamp(-1, len(self.k))
        ids = to_device(table, self.k.device, torch.int32)
        return BlockIds(ids if ids.stride(1) == 1 else ids.contiguous(), self.packing(call))


def _check_packed(name: str, pages: Tensor, bits: int, dim: int) -> None:
    """Raises unless kernels can read the pages as packed rows of that many numbers."""
    width = stored_width(dim, bits)
    if pages.shape[3] != width:
        raise ValueError(
            f"{name} has rows of {pages.shape[3]} bytes; expected {width}, as attnspec.pack gives for {dim} "
            f"numbers of {bits} bits. Values of another size than the keys need `with value_dim=N`"
        )
    *strides, column_stride = pages.stride()
    offset = 0 if torch.compiler.is_compiling() else pages.storage_offset()
    if column_stride != 1 or any(size % 4 for size in (offset, *strides)):
        raise ValueError(
            f"{name} is packed, so each row must be contiguous and start at a multiple of 4 bytes"
        )


class Rows(NamedTuple):
    """The rows of a step, each of which has some queries of one sequence."""

    sequence: Tensor | None  # of each row. None: row `r` is token `r`, the only query of sequence `r`
    token: Tensor  # (rows, count): each query's index in q; any valid one at padding
    queries: Tensor  # as in `NewTokens`
    entries: Tensor

    @staticmethod
    def of(starts: Tensor, lengths: Tensor, sequence: Tensor, token: Tensor, capacity: int) -> Rows:
        """Returns rows with those tokens of those sequences. One that its sequence lacks is padding.

        It reads no value on the host, and whatever the values are, no row lists more than `capacity` keys.
        """
        length = lengths[sequence, None].long()
        position = token + (length - starts[1:][sequence, None])
        ordinal = position.masked_fill((position < 0) | (position >= length), layout.PADDING)
        ordinal.masked_fill_((length < 0) | (length > capacity), layout.NO_ROOM)
        position = ordinal.clamp(min=0)
        place = torch.arange(token.shape[1], device=token.device).expand_as(token)
        queries = torch.stack([position, position, ordinal, place])
        return Rows(sequence, token, queries, length.clamp(0, capacity).view(1, -1))


class Sequences:
    """The lengths of a call's sequences, checked and on the host, with the plans that were made for them."""

    def __init__(
        self, starts: tuple[int, ...], lengths: tuple[int, ...], tokens: int, page_size: int
    ) -> None:
        self.starts = np.array(starts, np.int64)
        self.counts = to_numpy(sequence_lengths("cu_seqlens_q", torch.from_numpy(self.starts), tokens))
        self.lengths = np.array(lengths, np.int64)
        self.page_size = page_size
        self.longest = max(lengths, default=0)
        self.width = -(-self.longest // page_size)  # the columns of the block table that are in use
        self._workloads: set[Workload] = set()  # it keeps them alive
        self._name = object()  # in their keys, where `self` would keep itself alive
        if min(lengths, default=0) < 0:
            raise ValueError(f"lengths holds {min(lengths)}; expected each sequence's number of keys")
        # A sequence with no key at all stands for padding.
        self._overfull = np.flatnonzero((self.counts > self.lengths) & (self.lengths > 0))

    def check(self, keys: PagedKeys, is_cross: bool) -> None:
        """Raises ValueError if a sequence has more keys than the table has room for, or too few."""
        if self.width > keys.block_table.shape[1]:
            raise ValueError(
                f"lengths holds {self.longest}, but block_table has room for {keys.block_table.shape[1]} "
                f"pages of {self.page_size} keys"
            )
        if len(self._overfull) and not is_cross:
            at = self._overfull[0]
            raise ValueError(
                f"sequence {at} has {self.counts[at]} queries and a length of {self.lengths[at]}; "
                "lengths count all the keys, those of the queries too"
            )

    @cached_property
    def used_pages(self) -> Bools:
        """(sequences, width): whether an entry of the block table holds keys."""
        return np.arange(self.width) * self.page_size < self.lengths[:, None]

    @cached_property
    def rows(self) -> Rows | None:
        """The step of the sequences that have a few queries, on the host. None if there is none."""
        sequence = np.flatnonzero((self.counts > 0) & (self.counts <= _MOST_STEPPED))
        if not len(sequence):
            return None
        token = self.starts[sequence, None] + np.arange(self.counts[sequence].max())
        starts, lengths = torch.from_numpy(self.starts), torch.from_numpy(self.lengths)
        rows = Rows.of(starts, lengths, torch.from_numpy(sequence), torch.from_numpy(token), self.longest)
        if (self.counts == 1).all():
            return rows._replace(sequence=None)
        return rows._replace(token=rows.token.clamp(max=self.starts[-1] - 1))

    def workload(self, call: Call, least: int) -> Workload:
        """Returns the workload of the sequences with at least that many queries, as one row of a batch.

        That row's pages are the first `width` of each sequence, end to end.
        """
        pattern = call.pattern
        heads = call.q.shape[1]
        if call.batch_inputs or not _needs_no_arrays(call):
            whole = self._as_varlen(call)
            key = Sequences, self.page_size, least
            return whole.derive(key, lambda: Workload(pattern.layer, self._in_pages(whole.batch, least)))
        call.check_input_shapes(call.q.shape[2], self.longest)
        spelling = pattern if call.backend_name == "reference" else pattern.identity  # as in `workload_of`

        def make() -> Workload:
            return Workload(pattern.layer, self._in_pages(self._within_reach(pattern, heads, least), least))

        work = plans.find_workload((self._name, spelling, heads, least), make)
        self._workloads.add(work)
        return work

    def _as_varlen(self, call: Call) -> Workload:
        """Returns the workload that `varlen` would have. It lists all the keys, as the call's arrays do."""
        query_ids, key_ids = (torch.from_numpy(spread(x)[0])[None] for x in (self.counts, self.lengths))
        arrays = {**call.batch.arrays, "document_ids": key_ids, "query_document_ids": query_ids}
        if "attention_mask" in arrays and "query_mask" not in arrays and not call.pattern.layer.cross:
            arrays["query_mask"] = shared_padding(arrays["attention_mask"], query_ids, key_ids)
        all_keys = call.k[:, :, :1].expand(-1, -1, key_ids.shape[1], -1)  # only its sizes are read
        return plans.workload_of(call._replace(k=all_keys, batch=snapshot(arrays, call.batch.inputs)))

    def _within_reach(self, pattern: Pattern, heads: int, least: int) -> Batch:
        """Returns the batch that `varlen` would have, less the keys that the queries' ranges do not reach."""
        chosen = np.flatnonzero((self.counts >= least) & (self.lengths > 0))
        end = self.lengths[chosen]
        first = end - self.counts[chosen]
        first_column = np.cumsum(self.lengths) - self.lengths

        def tokens(sequence: Ints, position: Ints) -> Tokens:
            column = first_column[sequence] + position
            row = np.zeros_like(column)
            length = self.lengths[sequence]
            return Tokens(row, column, column, sequence, position, length, column, {OWN_SLOT: column})

        lo, hi = reach(pattern.layer, heads, first, end)
        index, position = spread_ranges(lo.ravel(), hi.ravel())
        keys = tokens(chosen[index // lo.shape[1]], position)
        index, position = spread_ranges(first, end)
        slot = self.starts[chosen][index] + position - first[index]
        queries = replace(tokens(chosen[index], position), slot=slot, values={OWN_SLOT: slot})
        count = int(self.starts[-1])
        return Batch(queries, keys, {}, 1, heads, range(count), int(self.lengths.sum()) - count)

    def _in_pages(self, batch: Batch, least: int) -> Batch:
        """Returns a batch of `varlen` with its keys' slots in pages, less the short sequences' queries."""
        ends = np.cumsum(self.lengths)
        shift = np.arange(len(ends)) * self.width * self.page_size - (ends - self.lengths)
        sequence = np.searchsorted(ends, batch.keys.slot, "right")
        keys = replace(batch.keys, slot=batch.keys.slot + shift[sequence])
        is_planned = np.repeat(self.counts >= least, self.counts)
        return replace(batch, queries=batch.queries[is_planned[batch.queries.slot]], keys=keys)


_sequences = lru_cache(maxsize=2)(Sequences)


def attend(call: Call, keys: PagedKeys) -> Results:
    """Returns the output, (tokens, heads, value_dim), and the log-sum-exp, (tokens, heads, 2).

    The call's q is (1, heads, tokens, dim), and its k and v are one page, which only gives sizes.
    """
    backend = call.backend
    tokens = call.q.shape[2]
    sequence_count, most_pages = keys.block_table.shape
    can_step = _can_step(call, backend) and not any(keys.bits_to_round(call))
    if can_step and not keys.is_on_host and tokens <= sequence_count and most_pages:
        results = _step(call, backend, keys, _row_for_each_token(keys, tokens), most_pages)
        if results is not None:
            return results[0][:, :, 0], results[1][:, :, 0]
    if is_capturing(call.q):
        raise ValueError(
            "this call of paged cannot be captured in a CUDA graph, since the host must read it. It need not "
            "if all its arrays are on the GPU, it has no more tokens than sequences, and its pattern is "
            "causal and has nothing to check or to look up for each token"
        )

    starts, lengths = (tuple(x.tolist()) for x in (keys.cu_seqlens_q, keys.lengths))
    sequences = _sequences(starts, lengths, tokens, keys.page_size)
    sequences.check(keys, call.pattern.layer.cross)
    if call.scoring.queries:
        call = call._replace(scoring=call.scoring._replace(first_query=sum(lengths) - tokens))
    if keys.block_table.is_cpu or not keys.is_on_host:  # or the host would wait just for this check
        _check_table(call, keys, sequences)

    rows = sequences.rows if can_step and sequences.width else None
    stepped = None if rows is None else _step(call, backend, keys, rows, sequences.width)
    if rows is None or stepped is None:
        return _plan(call, backend, keys, sequences, least=1)
    if rows.sequence is None:
        return stepped[0][:, :, 0], stepped[1][:, :, 0]
    results = _plan(call, backend, keys, sequences, least=_MOST_STEPPED + 1)
    row, place = (rows.queries[layout.ORDINAL] >= 0).nonzero().T
    row, place, token = to_device(torch.stack([row, place, rows.token[row, place]]), call.q.device)
    for whole, part in zip(results, stepped, strict=True):
        whole[token] = part[row, :, place]
    return results


def _needs_no_arrays(call: Call) -> bool:
    """Returns whether positions alone say what each token reads, or else its own row of a table of links."""
    pattern = call.pattern
    if call.batch.arrays or pattern.layer.cross or any(map(slot_axes, pattern.input_axes.values())):
        return False
    if not pattern.table_readers:
        return True
    tokens = call.q.shape[2]
    row_counts = call.table_rows()
    for node in pattern.table_readers:
        rows = row_counts[node.table]
        # A table by position must not look like one with a row for each query, of the call or of a step.
        is_clear = rows == tokens if node.by_slot else rows != tokens and rows > _MOST_STEPPED
        if not is_clear or node.table in call.batch.inputs:
            return False
    return True


def _can_step(call: Call, backend: Backend) -> bool:
    """Returns whether a `Decoder` can take the call's short sequences, each as a row of a batch."""
    if not (hasattr(backend, "decode") and _rows_stand_alone(call.pattern) and call.q.numel()):
        return False
    if call.scoring.dropout_p:
        return False
    return _needs_no_arrays(call) and all(x.dtype in INTEGER_DTYPES for x in call.batch.inputs.values())


@lru_cache(maxsize=4096)
def _rows_stand_alone(pattern: Pattern) -> bool:
    """Returns whether a query gives the same in any batch row, and with or without the queries after it."""
    layer = pattern.layer
    return layer.causal and not (layer.looks_ahead or pattern.reads_row or pattern.score_reads_row)


def _row_for_each_token(keys: PagedKeys, tokens: int) -> Rows:
    """Returns a step with no look at the values. It is right however the tokens fall to the sequences."""
    device = keys.k.device
    starts = to_device(keys.cu_seqlens_q, device)
    token = torch.arange(tokens, device=device)
    sequence = torch.searchsorted(starts[1:-1].contiguous(), token, right=True)
    capacity = keys.block_table.shape[1] * keys.page_size
    return Rows.of(starts, to_device(keys.lengths, device), sequence, token[:, None], capacity)


@dataclass
class _OneTable:
    """Stands for a cache in `StepBinder`: all its KV heads keep all the keys, and it keeps no input."""

    table_heads: list[list[int]]
    inputs: tuple[str, ...] = ()
    input_bits: dict[str, int] = field(default_factory=dict)


@lru_cache(maxsize=4096)
def _binder(pattern: Pattern, heads: int, kv_heads: int) -> StepBinder:
    """Returns the keeper of a layer's plans for steps, which hold for one number of heads."""
    return StepBinder(pattern, _OneTable([list(range(kv_heads))]))


@cache
def _counting(bits: int, device: torch.device) -> tuple[Table, Table]:
    """Returns `ListedKeys.tokens` and one row of its `slots`, for keys whose slots are their positions."""
    numbers = torch.arange(2**bits, device="cpu")
    return Table(numbers.repeat(layout.FIRST_INPUT, 1), device), Table(numbers.int(), device)


def _step(call: Call, backend: Backend, keys: PagedKeys, rows: Rows, width: int) -> Results | None:
    """Returns the rows' results, which are (rows, heads, count, ...), or None if the planner must take them.

    No row has more than `width` pages.
    """
    q = call.q
    device = q.device
    capacity = width * keys.page_size
    is_captured = is_capturing(q)
    if call.pattern.input_axes:
        call.check_input_shapes(q.shape[2], capacity)
    binder = _binder(call.pattern, q.shape[1], keys.k.shape[1])
    compiled = binder.compile(call, {}, capacity, may_wait=not is_captured)
    if compiled is None:
        return None

    table = keys.block_table
    token = to_device(rows.token, device)
    if rows.sequence is None:
        q = q.transpose(0, 2)
    else:
        q = q[0].transpose(0, 1)[token].transpose(1, 2)
        table = table[to_device(rows.sequence, table.device), :width]
    pages = keys.block_ids(table, call)
    new = NewTokens(to_device(rows.queries, device), to_device(rows.entries, device), token)
    call = _with_links_by_row(call, q, token)
    needs_check = binder.needs_check(compiled, call, capacity)
    if needs_check and is_captured:
        return None
    if call.pattern.tops:
        call = _with_choices(
            call,
            backend,
            capacity,
            partial(_all_blocks, call.k, partial(keys.read_keys, call, pages), new, capacity),
        )

    fields, slots = (table.use() for table in _counting(max(capacity - 1, 2**12).bit_length(), device))
    slots = slots[:capacity].expand(1, len(q), capacity)
    values_in_keys = lie_in_keys(keys.v, keys.k) and lie_in_packed_keys(
        q.shape[3], call.v.shape[3], *pages.packing[:2]
    )
    listed = ListedKeys(keys.k, keys.v, values_in_keys, pages, fields, slots)
    step = binder.bind(compiled, call)
    out, lse, found_fault = cast(Decoder, backend).decode(listed, step, q, new, call.scoring, q.dtype)
    return None if needs_check and found_fault else (out, lse)


def _with_links_by_row(call: Call, q: Tensor, token: Tensor) -> Call:
    """Returns the call on a step's q. A table of links with a row for each token is laid out likewise."""
    scoring = call.scoring
    if scoring.queries:
        tables = dict(scoring.links)
        for node in call.pattern.table_readers:
            if node.by_slot:
                whole = placed(node.table, scoring.links[node.table], call.q)
                tables[node.table] = whole[0][:, token].transpose(0, 1)
        scoring = scoring._replace(links=tables, queries=q.shape[2])
    return call._replace(q=q, scoring=scoring)


def _all_blocks(k: Tensor, read: top.ReadKeys, new: NewTokens, capacity: int, size: int) -> Candidates:
    """Returns what a step's queries choose from: the whole blocks of that size before their own."""
    blocks = capacity // size
    slots = torch.arange(blocks * size, device=k.device).view(blocks, size)
    means = k.new_empty(
        (new.queries.shape[1], k.shape[1], blocks, k.shape[3]), dtype=statistics_dtype(k.dtype)
    )
    top.write_means(means, None, slots[:, 0] // size, k, slots, read)
    available = (new.queries[layout.POSITION] // size).int()
    return Candidates(means, torch.zeros_like(available), available)


def _with_choices(call: Call, backend: Backend, keys: int, candidates: Callable[[int], Candidates]) -> Call:
    """Returns the call with the blocks that each `top` chooses, among at most that many keys."""
    return call.with_choices([top.choose(x, backend, call.q, keys, candidates) for x in call.pattern.tops])


def _plan(call: Call, backend: Backend, keys: PagedKeys, sequences: Sequences, least: int) -> Results:
    """Returns the results of the sequences with at least that many queries. Other tokens see nothing."""
    q = call.q
    work = sequences.workload(call, least)
    if q.numel() and len(work.batch.queries) and len(work.batch.keys):
        pages = keys.block_ids(keys.block_table[:, : sequences.width].reshape(1, -1), call)
        if call.pattern.tops:
            candidates = partial(
                top.all_blocks, work, call.k, q.shape[2], read=partial(keys.read_keys, call, pages)
            )
            call = _with_choices(call, backend, sequences.longest, candidates)
        problem = Problem(work, q, keys.k, keys.v, call.scoring, pages)
        key_bits, value_bits = keys.bits_to_round(call)
        if key_bits or value_bits:
            problem = without_pages(problem)
            k = rounded(problem.k, key_bits, call.backend_name)
            problem = problem._replace(k=k, v=rounded(problem.v, value_bits, call.backend_name))
        out, lse = backend.forward(problem, q.dtype)
    else:
        out, lse = call.empty_results()
        out.zero_()
        fill_unseen(lse, call.scoring.sink_logits)
    return out[0].transpose(0, 1).contiguous(), lse[0].transpose(0, 1).contiguous()


def _check_table(call: Call, keys: PagedKeys, sequences: Sequences) -> None:
    """Raises ValueError if some query needs a key whose entry of the block table is out of range."""
    table = to_numpy(keys.block_table)[:, : sequences.width]
    is_lost = ((table < 0) | (table >= len(keys.k))) & sequences.used_pages
    if not is_lost.any():
        return
    work = sequences.workload(call, least=1)
    batch = work.batch
    lost = batch.keys[np.flatnonzero(is_lost.ravel()[batch.keys.slot // keys.page_size])]

    def is_needed(count: int) -> bool:
        """Returns whether one of the first so many lost keys is."""
        if call.pattern.tops:  # every key counts towards a mean
            return bool(np.isin(lost.document[:count], batch.queries.document).any())
        of_lost = Workload(work.layer, replace(batch, keys=lost[:count]))
        return flops.count_pairs(of_lost, call.q, call.v, call.scoring) > 0

    if len(lost) and is_needed(len(lost)):
        first = bisect.bisect_left(range(1, len(lost)), True, key=is_needed)
        sequence, page = divmod(int(lost.slot[first]) // keys.page_size, sequences.width)
        raise ValueError(
            f"block_table[{sequence}, {page}] is {table[sequence, page]}, and a query needs that page; "
            f"expected 0 to {len(keys.k) - 1}"
        )
