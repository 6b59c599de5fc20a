"""Makes the table through which kernels read keys that lie in pages. `backends/interface.py` has its kinds.

A decoding step takes the table as it is. Forward takes only the entries that its workload needs, and numbers
the keys' slots to match. Its arrays by slot, such as the keys' positions for a score, are then about as long
as its list of keys, however large the pool. And pages that are scattered over the pool get consecutive slots,
which a kernel computes and need not look up. No key is copied.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import AnyPages, BlockIds, Problem
from attnspec.backends.triton.kernels.walk import Pages, encode_unspecialized
from attnspec.backends.upload import Table
from attnspec.compiler.planner.build import Workload


def page_table(pages: AnyPages, page_count: int, picked: Tensor | None = None) -> Pages:
    """Returns the pages as kernels take them. `page_count` is the size of K's first axis.

    `picked` is (batch, entries): the entries that each row gets, out of one list that all rows share.
    """
    if isinstance(pages, BlockIds):
        table = pages.ids if picked is None else pages.ids[0][picked]
        row_stride = table.stride(0)
        places = None
    else:
        table = pages.addresses if picked is None else pages.addresses[:, picked].contiguous()
        row_stride = 0 if picked is None else picked.shape[1]
        places = pages.heads[1]
    return Pages(
        table=table,
        row_stride=encode_unspecialized(row_stride),
        field_stride=encode_unspecialized(table.stride(0)),
        last=encode_unspecialized(max(page_count - 1, 0)),
        places=places,
    )


@dataclass(frozen=True, eq=False)
class _UsedPages:
    """The pages in which a workload's keys lie, and that workload with slots that count only those."""

    work: Workload
    entries: Table  # (batch, most pages of a row): their places in the problem's table

    @property
    def nbytes(self) -> int:
        return self.entries.nbytes + self.work.nbytes


def in_used_pages(problem: Problem) -> tuple[Workload, Pages, int]:
    """Returns a paged problem's workload with its new slots, their table, and the slots of a batch row."""
    work, q, k, _, _, pages = problem
    assert pages is not None
    page_size = k.shape[2]
    used = work.derive((_UsedPages, page_size, q.device), lambda: _find_used(work, page_size, q.device))
    entries = used.entries.use()
    return used.work, page_table(pages, len(k), entries), entries.shape[1] * page_size


def _find_used(work: Workload, page_size: int, device: torch.device) -> _UsedPages:
    """Gives an entry to each run of keys that lie in one page, and counts slots along each row's entries.

    With pages of 4, the slots 22, 23, 8 and 9 become 2, 3, 4 and 5, and the entries are 5 and 2.
    """
    keys = work.batch.keys
    page, in_page = np.divmod(keys.slot, page_size)
    starts_run = np.append(True, (np.diff(page) != 0) | (np.diff(keys.row) != 0))
    row = keys.row[starts_run]
    number = np.arange(len(row)) - np.searchsorted(row, row)  # of each run, in its row
    entries = np.zeros((work.batch.rows, number.max() + 1), np.int64)
    entries[row, number] = page[starts_run]
    slots = number[np.cumsum(starts_run) - 1] * page_size + in_page
    batch = replace(work.batch, keys=replace(keys, slot=slots))
    return _UsedPages(Workload(work.layer, batch, work.heads), Table(torch.from_numpy(entries), device))
