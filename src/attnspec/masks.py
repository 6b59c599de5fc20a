"""`attnspec.block_mask`."""

from __future__ import annotations

import operator
from collections.abc import Mapping

from numpy.typing import ArrayLike

from attnspec.analysis.sequence import distinct_heads, heads_around, query_count
from attnspec.backends.block_mask.export import BlockMask
from attnspec.compiler.batch import read_sequence
from attnspec.compiler.layout import Layer, Layout
from attnspec.dsl import as_layer

__all__ = ["BlockMask", "block_mask"]
__path__: list[str] = []  # pickles of release 0.2 name a module below this one, which `migrations` provides

_LARGEST_BLOCK = 2**16  # unless the sequence is longer: the exports pad it to whole tiles


def block_mask(
    layer: Layer | Layout | str,
    n: int,
    block: int = 128,
    *,
    queries: int | None = None,
    head: int | None = None,
    heads: int | None = None,
    attention_mask: ArrayLike | None = None,
    document_ids: ArrayLike | None = None,
    query_mask: ArrayLike | None = None,
    query_document_ids: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
) -> BlockMask:
    """The full and partial tiles of one sequence's mask. `queries` and the arrays are as for `attnspec.mask`.

    Where heads differ, it holds a mask for each of `heads` (default: the file's `model heads`), or for
    `head` alone. Otherwise it holds one mask, which serves any number of heads.
    """
    layer, n, block = as_layer(layer), operator.index(n), operator.index(block)
    queries = query_count(n, queries)
    largest = max(n, queries, _LARGEST_BLOCK)
    if not 1 <= block <= largest:
        raise ValueError(f"got block={block}; expected 1 to {largest:,}")
    chosen = list(range(distinct_heads(layer, heads, inputs))) if head is None else [operator.index(head)]
    batch = read_sequence(
        layer,
        n,
        queries=queries,
        heads=heads_around(layer, chosen[-1], heads, inputs),
        attention_mask=attention_mask,
        document_ids=document_ids,
        query_mask=query_mask,
        query_document_ids=query_document_ids,
        inputs=inputs,
    )
    return BlockMask(layer, batch, queries, n, block, chosen)
