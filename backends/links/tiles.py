"""Cuts the pairs of a linked pass into tiles, a bounded number at a time, for the `blocksparse` backend.

A linked pass shows each query the blocks of keys that its row of links names (`tensors.py`). Where blocks
are large, a tile is one block with several queries that link to it, so that its keys are gathered once.
Else a tile is one query with all its keys. A unit is one query on one group of heads in one batch row.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.links.tensors import DeviceLinks, on_device
from attnspec.compiler.batch import Batch, Ints

_MAX_GROUP = 16  # query heads in a tile
_MAX_WIDTH = 512
_HEIGHT = 32  # queries and heads in a tile of one block
_LEAST_BLOCK = 8  # for such tiles


class LinkTiles(NamedTuple):
    """Some tiles: where each pair is, and whether it is seen.

    Each field broadcasts to (tiles, heads of a KV head, height, width). Even unseen pairs are of real
    tokens.
    """

    row: Tensor
    head: Tensor
    query: Tensor
    key: Tensor
    seen: Tensor


def head_groups(heads: tuple[int, ...], sharing: int, most: int = _MAX_GROUP) -> Ints:
    """Returns the heads in rows of equal length, each row with one `head // sharing`.

    >>> head_groups((0, 1, 4, 5), sharing=4).tolist()
    [[0, 1], [4, 5]]
    """
    array = np.array(heads, np.int64)
    common = int(np.gcd.reduce(np.bincount(array // sharing)))
    return array.reshape(-1, max(size for size in range(1, min(most, common) + 1) if common % size == 0))


def link_tiles(links: DeviceLinks, batch_size: int, dims: int, budget: int) -> Iterator[LinkTiles]:
    """Yields tiles that hold each of the pass's pairs once.

    Each yield has about `budget` scores and gathered numbers, where a token has `dims` of the latter.
    """
    work, linked, device = links.work, links.each, links.device
    sharing, queries = links.links.sharing, len(work.batch.queries)
    groups = on_device(work, (linked, sharing), lambda: head_groups(linked.heads, sharing), device)
    rows = on_device(work, "row", lambda: work.batch.queries.row, device)
    last_keys = on_device(work, "last keys", lambda: _last_keys(work.batch), device)
    total = (batch_size if work.batch.rows == 1 else 1) * len(groups) * queries
    height = min(_HEIGHT // groups.shape[1], queries * links.width // links.no_block)
    by_blocks = links.block_keys >= _LEAST_BLOCK and height > 2
    at_once = max(budget // max(links.given, 1), 1)
    for start in range(0, total if links.width else 0, at_once):
        unit = torch.arange(start, min(start + at_once, total), device=device)
        plane, query = unit // queries, unit % queries
        row, heads = plane // len(groups) + rows[query], groups[plane % len(groups)]
        lo, hi = links.keys_of(query[:, None], links.blocks(row, heads[:, 0], query))
        if by_blocks:
            blocks = (len(unit) // queries + 2) * _count_blocks(links)
            owners, lo, hi, is_real = _by_blocks(plane, lo, hi, height, len(work.batch.keys), blocks)
        else:
            owners, is_real = torch.arange(len(unit), device=device)[:, None], torch.ones_like(lo[:, :1]) > 0
        keys = lo.shape[1] * links.block_keys
        lanes, width = heads.shape[1] * owners.shape[1], min(keys, _MAX_WIDTH)
        count = max(budget // (lanes * width + (lanes + width) * dims), 1)
        for first in range(0, len(owners), count):
            some = slice(first, first + count)
            owner = owners[some]
            where = (
                row[owner[:, :1, None, None]],
                heads[owner[:, 0], :, None, None],
                query[owner[:, None, :, None]],
            )
            for column in range(0, keys, width):
                place = torch.arange(column, min(column + width, keys), device=device)
                key = (lo[some, place // links.block_keys] + place % links.block_keys)[:, None, None]
                seen = (key < hi[some, None, None, place // links.block_keys]) & is_real[some, None, :, None]
                # A spare place repeats a key of the query's own batch row: other rows' padding may hold NaN.
                key = key.clamp_(max=last_keys[where[2][:, :, :1]])
                seen &= links.allows(where[0], where[1][:, :1], where[2], key)
                yield LinkTiles(*where, key, seen)


def _last_keys(batch: Batch) -> Ints:
    """Returns the last key of each query's document."""
    return np.maximum(np.searchsorted(batch.keys.document, batch.queries.document, "right") - 1, 0)


def _count_blocks(links: DeviceLinks) -> int:
    """Returns how many blocks of keys the batch has, over all its documents."""
    keys, size = links.work.batch.keys, links.each.block

    def count() -> np.int64:
        return 1 + ((np.diff(keys.document) != 0) | (np.diff(keys.position // size) != 0)).sum()

    return int(links.work.derive((_count_blocks, size), count))


def _by_blocks(
    plane: Tensor, lo: Tensor, hi: Tensor, height: int, keys: int, blocks: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Tiles of `height` rows of `lo` that have one block: those rows, its ends, and which rows are not spare.

    The rows link to at most `blocks` blocks, which bounds the tiles where counting them would wait.
    """
    unused = torch.iinfo(torch.int64).max
    block, order = (plane[:, None] * keys + lo).masked_fill_(lo == hi, unused).flatten().sort(stable=True)
    entry = torch.arange(len(block), device=block.device)
    opens = ((entry - torch.searchsorted(block, block)) % height == 0) & (block != unused)
    most = int(opens.sum()) if opens.is_cpu else len(block) // height + min(blocks, len(block))
    first = torch.searchsorted(opens.cumsum(0), torch.arange(1, most + 1, device=block.device))[:, None]
    members = first + torch.arange(height, device=block.device)
    first, listed = first.clamp(max=len(block) - 1), members.clamp(max=len(block) - 1)
    is_real = (members == listed) & (block[listed] == block[first])
    owners = order[torch.where(is_real, listed, first)] // lo.shape[1]
    return owners, lo.flatten()[order[first]], hi.flatten()[order[first]], is_real
