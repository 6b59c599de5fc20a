"""Joins a plan's linked passes to a call's tables of links, and checks them. Every backend starts here.

A linked pass says which keys a query may still be shown, and holds no link. The links are a table that
comes with the call, with a row of block numbers for each query or block of queries, or are drawn by
`random`. This module finds the row that each query reads, and puts the table where kernels can read it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import Scoring
from attnspec.backends.upload import to_device
from attnspec.compiler import ir
from attnspec.compiler.batch import (
    OWN_SLOT,
    Batch,
    CallQueries,
    Ints,
    check_link_table,
    check_rows,
    has_call_rows,
    link_table,
    with_links,
)
from attnspec.compiler.plan import Draws, LinkedPass
from attnspec.compiler.planner import rule_out_all
from attnspec.compiler.planner.atoms import KeyIndex
from attnspec.compiler.planner.build import Workload


@dataclass(frozen=True, eq=False)
class Rows:
    """The row of a table of links that each query reads.

    There is one object for each workload and way of numbering, so what is derived from it can be kept.
    """

    of_query: Ints
    needed: int  # the rows that a table must have

    @property
    def nbytes(self) -> int:
        return self.of_query.nbytes

    @cached_property
    def address(self) -> int:
        return self.of_query.ctypes.data


class BoundLinks(NamedTuple):
    """A linked pass, `each`, with the table that it follows in this call."""

    each: LinkedPass
    # (batch or 1, heads or fewer, rows, links) on q's device, of int32 or int64, with any strides, any values
    # and no empty axis. None where the links are drawn.
    table: Tensor | None
    rows: Rows
    first_row: int  # a query of the call reads row `rows.of_query - first_row`, which the table has
    sharing: int  # heads `h` with one `h // sharing` have one KV head and the same links, `earlier` included
    earlier: tuple[BoundLinks, ...]


def bind_links(work: Workload, q: Tensor, k: Tensor, scoring: Scoring) -> list[BoundLinks]:
    """Raises if a table does not fit the call, or if the pattern would on the pairs that it leads to."""
    plan = work.plan
    if not (plan.linked or scoring.links):
        return []
    tables = {name: placed(name, table, q) for name, table in scoring.links.items()}
    if plan.may_raise:
        rule_out_all(work.layer, KeyIndex(on_host(work, q, scoring)))
    call = _call_queries(work, scoring)
    bound: dict[LinkedPass, BoundLinks] = {}
    for each in plan.linked:
        source, table, numbering = each.source, None, str(each.query_block)
        if not isinstance(source, Draws):
            table = tables[source.table]
            by_call = has_call_rows(source, each.query_block, table.shape[2], call)
            numbering = "call" if by_call else "column" if source.by_slot else numbering
        rows = work.derive((Rows, numbering), lambda: _rows(work.batch, numbering))  # noqa: B023
        first_row = call.first if numbering == "call" and OWN_SLOT not in work.batch.queries.values else 0
        if table is not None and numbering != "call":
            assert isinstance(source, ir.Links)
            check_rows(source, each.query_block, table.shape[2], rows.needed, call)
        if table is None or table.numel():
            earlier = tuple(bound[x] for x in each.earlier if x in bound)
            own = 1 if table is None else q.shape[1] // table.shape[1]
            sharing = gcd(own, q.shape[1] // k.shape[1], *(x.sharing for x in earlier))
            bound[each] = BoundLinks(each, table, rows, first_row, sharing, earlier)
    return [*bound.values()]


def on_host(work: Workload, q: Tensor, scoring: Scoring) -> Batch:
    """The batch with copies of the call's tables. It is for the reference, and to explain a fault."""
    batch, call = work.batch, _call_queries(work, scoring)
    if call.first != batch.extra_keys or len(batch.query_slots) not in (0, call.slots):
        batch = replace(batch, query_slots=range(call.first, call.first + call.slots), extra_keys=call.first)
    tables = {
        name: link_table(name, placed(name, x, q).numpy(force=True), len(q), batch.heads)
        for name, x in scoring.links.items()
    }
    return with_links(batch, tables, len(q))


def check_table(name: str, table: Tensor, q: Tensor) -> None:
    if table.layout != torch.strided or table.is_nested:
        raise ValueError(f"input '{name}' is a sparse or nested tensor; expected a dense table of links")
    check_link_table(name, table.shape, str(table.dtype).removeprefix("torch."), *q.shape[:2])


def placed(name: str, table: Tensor, q: Tensor) -> Tensor:
    """Returns the table as kernels read it. One that is so already is not copied."""
    check_table(name, table, q)
    if table.dtype not in (torch.int32, torch.int64) or table.device != q.device or table.is_neg():
        table = to_device(
            table.resolve_neg(), q.device, torch.int32 if table.element_size() < 4 else torch.int64
        )
    return table[None, None] if table.ndim == 2 else table


def _call_queries(work: Workload, scoring: Scoring) -> CallQueries:
    return CallQueries(scoring.queries, 0 if work.layer.cross else scoring.first_query)


def _rows(batch: Batch, numbering: str) -> Rows:
    queries = batch.queries
    if numbering == "call":
        of_query = queries.values.get(OWN_SLOT, queries.column)
    else:
        of_query = queries.column if numbering == "column" else queries.position // int(numbering)
    return Rows(np.ascontiguousarray(of_query), int(of_query.max(initial=-1)) + 1)
