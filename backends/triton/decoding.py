"""Decoding from a paged cache: the tables for all of a workload's steps, and one step's launches."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import Pages, Scoring
from attnspec.backends.score import bind
from attnspec.backends.triton import fields, tuning
from attnspec.backends.triton.arguments import grid, strided, variant, weighting
from attnspec.backends.triton.decoding_kernels import decode_kernel, join_kernel
from attnspec.backends.triton.tables import Packer, Table, on_device
from attnspec.backends.triton.walk import Sizes
from attnspec.compiler.batch import Batch
from attnspec.compiler.plan import Bands, BitMask, Indices, Pass, Plan
from attnspec.compiler.plan.intervals import Intervals
from attnspec.compiler.plan.tiling import cut
from attnspec.compiler.planner.workload import Workload

_PROGRAMS_PER_PROCESSOR = 4  # enough loads in flight to use all of the memory's bandwidth


def decode(work: Workload, q: Tensor, pages: Pages, scoring: Scoring, first: int) -> tuple[Tensor, Tensor]:
    batch_size, heads, steps, dim = q.shape
    _, kv_heads, _, value_dim = pages.values[0].shape
    group = heads // kv_heads
    score = bind(work, q, scoring)
    machine = tuning.describe(q.device)
    shape = tuning.for_decoding(
        machine, max(dim, value_dim), q.element_size(), group, pages.size * len(pages.keys)
    )
    out = q.new_empty((batch_size, heads, steps, value_dim))
    lse = q.new_empty((batch_size, heads, steps), dtype=torch.float32)
    with on_device(q.device):
        key = group, shape.held, q.device
        schedule = work.derive((_Schedule, *key), lambda: _build_schedule(work.plan, *key))
        table = schedule.table.use()
        wanted = _PROGRAMS_PER_PROCESSOR * machine.processors // (schedule.busy * batch_size * steps)
        splits = max(1, min(wanted, -(-schedule.longest // shape.streamed)))
        depth = schedule.passes * splits
        parts, part_lse = lse.new_empty((lse.numel() * depth, value_dim)), lse.new_empty(lse.numel() * depth)
        compiled_for = variant(q, value_dim, scoring, score)._replace(
            held=shape.held, streamed=shape.streamed, masked=schedule.masked
        )
        if schedule.number:
            decode_kernel[grid(steps * schedule.number * splits * batch_size)](
                *(
                    table,
                    schedule.at,
                    schedule.number,
                    splits,
                    depth,
                    first,
                    steps,
                    work.batch.rows,
                    heads,
                    group,
                ),
                *(schedule.sizes.queries, schedule.sizes.keys, len(pages.keys), pages.size.bit_length() - 1),
                *(
                    weighting(work, scoring, score, schedule.sizes, q.device),
                    strided(q),
                    pages.addresses,
                    parts,
                    part_lse,
                ),
                schedule.search,
                compiled_for,
                compiled_for._replace(streamed=16, exact=True),
                num_warps=shape.warps,
                num_stages=shape.stages,
                enable_fp_fusion=True,
                sanitize_overflow=False,
            )
        join_kernel[grid(lse.numel())](
            *(
                table,
                schedule.passes_at,
                splits,
                depth,
                steps,
                heads,
                parts,
                part_lse,
                scoring.sink_logits,
                out,
                lse,
            ),
            *(value_dim, tuning.padded(value_dim)),
            num_warps=tuning.joining_warps(value_dim),
        )
    return out, lse


@dataclass(frozen=True, eq=False)
class _Schedule:
    """A record for each pass on a tile of query heads that share a KV head."""

    table: Table
    at: int
    number: int
    busy: int  # how many of the longest records would do the work of them all
    longest: int  # the most keys that a query has in a pass
    passes: int  # the most that a head has
    passes_at: int  # and each head's
    search: int  # steps of a binary search through a query's intervals
    masked: bool
    sizes: Sizes

    @property
    def nbytes(self) -> int:
        return self.table.nbytes


def _build_schedule(plan: Plan, group: int, tile: int, device: torch.device) -> _Schedule:
    batch = plan.batch
    sizes = Sizes(batch.heads, *(int(side.slot.max(initial=0)) + 1 for side in (batch.queries, batch.keys)))
    packer = Packer()
    passes = np.zeros(batch.heads, np.int64)
    records = [np.zeros((0, fields.DECODE_WORDS), np.int32)]
    longest = total = 0
    parts = [_as_intervals(part) if isinstance(part.mask, Bands) else part for part in plan.passes]
    for part in parts:
        heads = np.array(part.heads)
        bounds = cut(tile, heads // group).bounds
        of_pass = np.tile(_pack_pass(part, batch, sizes.queries, packer), (len(bounds) - 1, 1))
        of_pass[:, fields.DECODE_KV_HEAD] = heads[bounds[:-1]] // group
        of_pass[:, fields.DECODE_MEMBERS] = (
            packer.add(np.stack([heads, passes[heads]], axis=1)) + 2 * bounds[:-1]
        )
        of_pass[:, fields.DECODE_MEMBER_COUNT] = np.diff(bounds)
        records.append(of_pass)
        passes[heads] += 1
        keys = int((part.hi - part.lo).sum(axis=0).max())
        longest, total = max(longest, keys), total + keys * len(of_pass)
    all_records = np.concatenate(records)
    at, passes_at = packer.add(all_records), packer.add(passes)
    bits = (max((len(part.lo) for part in parts), default=1) - 1).bit_length()
    return _Schedule(
        table=packer.upload(device),
        at=at,
        number=len(all_records),
        busy=total // longest if longest else 1,
        longest=longest,
        passes=int(passes.max()),
        passes_at=passes_at,
        search=2 if bits <= 2 else -(-bits // 8) * 8,  # each depth is a kernel of its own
        masked=any(part.mask is not None for part in parts),
        sizes=sizes,
    )


def _as_intervals(part: Pass) -> Pass:
    """Just the keys in each query's box, as intervals of an order that lists a key more than once."""
    assert isinstance(part.mask, Bands)
    pieces = list(part.mask.pieces(np.arange(len(part.queries)), part.lo[0], part.hi[0]))
    keys, query, lo, hi = map(np.concatenate, zip(*pieces, strict=True))
    starts = np.cumsum([0, *(len(piece.keys) for piece in pieces[:-1])])
    shift = np.repeat(starts, [len(piece.query) for piece in pieces])
    order = np.argsort(query, kind="stable")
    seen = Intervals.collect(len(part.queries), query[order], (lo + shift)[order], (hi + shift)[order])
    return replace(part, keys=part.keys[keys], lo=seen.lo, hi=seen.hi, mask=None)


def _pack_pass(part: Pass, batch: Batch, length: int, packer: Packer) -> Indices:
    """The words that all of a pass's records share."""
    places = np.full((batch.rows, length), -1, np.int32)
    places[batch.queries.row[part.queries], batch.queries.slot[part.queries]] = np.arange(len(part.queries))
    bounds = np.zeros((len(part.queries), len(part.lo) + 1, 2), np.int32)
    bounds[:, 1:, 0] = (part.hi - part.lo).cumsum(axis=0).T
    bounds[:, :-1, 1] = part.lo.T - bounds[:, :-1, 0]
    record = np.zeros(fields.DECODE_WORDS, np.int32)
    record[fields.DECODE_PLACES] = packer.add(places)
    record[fields.DECODE_INTERVALS] = len(part.lo)
    record[fields.DECODE_BOUNDS] = packer.add(bounds)
    record[fields.DECODE_SLOTS] = packer.add(batch.keys.slot[part.keys])
    if isinstance(part.mask, BitMask):
        record[fields.DECODE_MASK_OFFSETS] = packer.add(part.mask.offset, np.int64)
        record[fields.DECODE_MASK_BITS] = packer.add(part.mask.bits, np.uint8)
    return record
