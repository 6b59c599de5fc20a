"""`attnspec.block_mask`: reads a caller's text and arrays, and has `backends/block_mask/` make the tiles.

It lies here because a backend may import neither the parser nor the analyses.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping

from numpy.typing import ArrayLike

from attnspec.analysis.sequence import distinct_heads, heads_around, query_count
from attnspec.backends.block_mask.export import BlockMask, check_batch_size
from attnspec.compiler.batch import read_sequence
from attnspec.compiler.layout import Layer, Layout
from attnspec.dsl import as_layer

__all__ = ["BlockMask", "block_mask"]

_LARGEST_BLOCK = 2**16  # unless the sequence is longer: the exports pad it to whole tiles


def block_mask(
    layer: Layer | Layout | str,
    n: int,
    block: int = 128,
    *,
    queries: int | None = None,
    head: int | None = None,
    heads: int | None = None,
    batch_size: int = 1,
    attention_mask: ArrayLike | None = None,
    document_ids: ArrayLike | None = None,
    query_mask: ArrayLike | None = None,
    query_document_ids: ArrayLike | None = None,
    parents: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
) -> BlockMask:
    """Returns one sequence's mask as full and partial square tiles, for FlexAttention, scipy or a kernel.

    Where heads differ, the result holds a mask for each. Otherwise it holds one, which serves them all.

    Args:
        layer: One layer, or its text.
        n: The number of keys.
        block: The side of a tile.
        head: Take this head alone.
        heads: The number of query heads, by default the file's. It is needed only where heads differ.
        batch_size: The size of the arrays' batch axis. `to_flex` has all the rows, and the rest has row 0.
        queries, attention_mask, document_ids, query_mask, query_document_ids, parents, inputs:
            As for `attnspec.mask`.

    Raises:
        ValueError: If an argument does not fit, the pattern has `top`, or heads differ and neither their
            number nor `head` is known.

    >>> tiles = block_mask("global", 8, block=4)
    >>> tiles.full.tolist(), tiles.partial.tolist()  # each is [head, row, column]
    ([[0, 1, 0]], [[0, 0, 0], [0, 1, 1]])
    """
    layer = as_layer(layer)
    n = operator.index(n)
    block = operator.index(block)
    queries = query_count(n, queries)
    largest = max(n, queries, _LARGEST_BLOCK)
    if not 1 <= block <= largest:
        raise ValueError(f"got block={block}; expected 1 to {largest:,}")
    if head is None:
        chosen_heads = list(range(distinct_heads(layer, heads, inputs)))
    else:
        chosen_heads = [operator.index(head)]
    batch = read_sequence(
        layer,
        n,
        queries=queries,
        heads=heads_around(layer, chosen_heads[-1], heads, inputs),
        batch_size=check_batch_size(batch_size),
        attention_mask=attention_mask,
        document_ids=document_ids,
        query_mask=query_mask,
        query_document_ids=query_document_ids,
        parents=parents,
        inputs=inputs,
    )
    return BlockMask(layer, batch, queries, n, block, chosen_heads)
