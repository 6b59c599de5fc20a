"""Joins a plan's linked passes to a call's tables of links, and checks them. Every backend starts here.

A linked pass says which keys a query may still be shown, and holds no link. The links are a table that
comes with the call, with a row of block numbers for each query or block of queries, or are drawn by
`random`. This module finds the row that each query reads, and puts the table where kernels can read it.
"""

from __future__ import annotations

from dataclasses import replace
from math import gcd
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import Scoring
from attnspec.backends.upload import to_device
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


class Rows:
    """The row of a table of links that each query reads.

    There is one object for each workload and way of numbering, so what is derived from it can be kept.
    """

    def __init__(self, of_query: Ints) -> None:
        self.of_query = np.ascontiguousarray(of_query)
        self.needed = int(of_query.max(initial=-1)) + 1  # the rows that a table must have
        self.address = self.of_query.ctypes.data
        self.nbytes = of_query.nbytes


class BoundLinks(NamedTuple):
    """A linked pass, with the table that it follows in this call."""

    pass_: LinkedPass
    # (batch or 1, heads or fewer, rows, links) on q's device, of int32 or int64, with any strides, any values
    # and no empty axis. None where the links are drawn.
    table: Tensor | None
    rows: Rows
    first_row: int  # a query of the call reads row `rows.of_query - first_row`, which the table has
    sharing: int  # heads `h` with one `h // sharing` have one KV head and the same links, `earlier` included
    earlier: tuple[BoundLinks, ...]  # those of `pass_.earlier`


def bind_links(work: Workload, q: Tensor, k: Tensor, scoring: Scoring) -> list[BoundLinks]:
    """Returns each linked pass with its table. A pass whose table is empty shows nothing, and is left out.

    Raises if a table does not fit the call, or if the pattern would on the pairs that it leads to.
    """
    plan = work.plan
    if not (plan.linked or scoring.links):
        return []
    tables = {name: placed(name, table, q) for name, table in scoring.links.items()}
    if plan.may_raise:
        rule_out_all(work.layer, KeyIndex(on_host(work, q, scoring)))
    heads = q.shape[1]
    bound: dict[LinkedPass, BoundLinks] = {}
    for pass_ in plan.linked:
        table = None if isinstance(pass_.source, Draws) else tables[pass_.source.table]
        rows, first_row = _rows_read(work, pass_, table, _call_queries(work, scoring))
        if table is not None and not table.numel():
            continue
        earlier = tuple(bound[other] for other in pass_.earlier if other in bound)
        sharing_table = 1 if table is None else heads // table.shape[1]
        sharing = gcd(sharing_table, heads // k.shape[1], *(other.sharing for other in earlier))
        bound[pass_] = BoundLinks(pass_, table, rows, first_row, sharing, earlier)
    return [*bound.values()]


def _rows_read(
    work: Workload, pass_: LinkedPass, table: Tensor | None, call: CallQueries
) -> tuple[Rows, int]:
    """Returns the `rows` and `first_row` of `BoundLinks`. Raises if the table has too few rows.

    A table has a row for each query of the call, for each column, or for each block of positions.
    """
    queries = work.batch.queries
    source = pass_.source

    def by_position() -> Rows:
        return work.derive((Rows, pass_.query_block), lambda: Rows(queries.position // pass_.query_block))

    if table is None or isinstance(source, Draws):
        return by_position(), 0
    has_own_slots = OWN_SLOT in queries.values  # as in a sharded call, whose queries are scattered
    is_for_call = has_call_rows(source, pass_.query_block, table.shape[2], call)
    if is_for_call and has_own_slots:
        return work.derive((Rows, OWN_SLOT), lambda: Rows(queries.values[OWN_SLOT])), 0
    if is_for_call or source.by_slot:
        rows = work.derive((Rows, "column"), lambda: Rows(queries.column))
    else:
        rows = by_position()
    if is_for_call:
        return rows, call.first
    check_rows(source, pass_.query_block, table.shape[2], rows.needed, call)
    return rows, 0


def on_host(work: Workload, q: Tensor, scoring: Scoring) -> Batch:
    """Returns the batch with copies of the call's tables, for the reference and for explaining a fault."""
    batch = work.batch
    call = _call_queries(work, scoring)
    if call.first != batch.extra_keys or len(batch.query_slots) not in (0, call.slots):
        batch = replace(batch, query_slots=range(call.first, call.first + call.slots), extra_keys=call.first)
    tables = {
        name: link_table(name, placed(name, x, q).numpy(force=True), len(q), batch.heads)
        for name, x in scoring.links.items()
    }
    return with_links(batch, tables, len(q))


def check_table(name: str, table: Tensor, q: Tensor) -> None:
    """Raises ValueError unless it is a dense table of integers, with a shape that suits q."""
    if table.layout != torch.strided or table.is_nested:
        raise ValueError(f"input '{name}' is a sparse or nested tensor; expected a dense table of links")
    check_link_table(name, table.shape, str(table.dtype).removeprefix("torch."), *q.shape[:2])


def placed(name: str, table: Tensor, q: Tensor) -> Tensor:
    """Returns the table as kernels read it. One that is so already is not copied."""
    check_table(name, table, q)
    if table.dtype not in (torch.int32, torch.int64) or table.device != q.device or table.is_neg():
        dtype = torch.int32 if table.element_size() < 4 else torch.int64
        table = to_device(table.resolve_neg(), q.device, dtype)
    return table[None, None] if table.ndim == 2 else table


def _call_queries(work: Workload, scoring: Scoring) -> CallQueries:
    return CallQueries(scoring.queries, 0 if work.layer.cross else scoring.first_query)
