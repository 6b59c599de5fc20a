"""`attnspec.block_mask`."""

from __future__ import annotations

import operator
from collections.abc import Mapping

from numpy.typing import ArrayLike

from attnspec.analysis.sequence import heads_in_tables
from attnspec.compiler.batch import read_sequence
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.planner import build_plan
from attnspec.dsl import as_layer, limits
from attnspec.masks.export import BlockMask

__all__ = ["BlockMask", "block_mask"]

_LARGEST_BLOCK = 2**16  # unless the sequence is longer: the exports pad it to whole tiles


def block_mask(
    layer: Layer | Layout | str,
    n: int,
    block: int = 128,
    *,
    head: int | None = None,
    heads: int | None = None,
    attention_mask: ArrayLike | None = None,
    document_ids: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
) -> BlockMask:
    """The full and partial tiles of one sequence's mask. The arrays are as for `attnspec.mask`.

    Where heads differ, it holds a mask for each of `heads` (default: the file's `model heads`), or for
    `head` alone. Otherwise it holds one mask, which serves any number of heads.
    """
    layer, n, block = as_layer(layer), operator.index(n), operator.index(block)
    if not 1 <= block <= max(n, _LARGEST_BLOCK):
        raise ValueError(f"got block={block}; expected 1 to {max(n, _LARGEST_BLOCK):,}")
    table_heads = heads_in_tables(layer, inputs)
    heads_differ = layer.depends_on_head or table_heads > 1
    if heads is None and (table_heads > 1 or head is None):
        heads = layer.model.heads or (table_heads if table_heads > 1 else None)
    if heads is not None and not 1 <= operator.index(heads) <= limits.HEADS:
        raise ValueError(f"got heads={heads}; expected 1 or more, up to the limit of {limits.HEADS:,}")
    if head is not None and not 0 <= operator.index(head) < (heads or limits.HEADS):
        raise ValueError(f"got head={head}; expected a number from 0 to {(heads or limits.HEADS) - 1}")
    if head is None and heads_differ:
        if heads is None:
            raise ValueError(
                f"the heads of `{layer}` differ, and their number is unknown: pass heads= for all of them, "
                "or head= for one, or add `model heads=…` to the file"
            )
        chosen = list(range(heads))
    else:
        chosen = [operator.index(head or 0)]
    batch = read_sequence(
        layer,
        n,
        heads=heads or chosen[-1] + 1,
        attention_mask=attention_mask,
        document_ids=document_ids,
        inputs=inputs,
    )
    return BlockMask(build_plan(layer, batch, chosen), n, block, chosen)
