"""The count and the block size of a `top` on each head."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.evaluate import constant


class TopSizes(NamedTuple):
    links: int
    block: int


@lru_cache(maxsize=1024)
def heads_by_sizes(node: ir.Top, heads: int) -> dict[TopSizes, list[int]]:
    """A size out of range is a fault, which the plan reports."""
    found: dict[TopSizes, list[int]] = {}
    for head in range(heads):
        count, block = (constant(ir.substitute(x, ir.HEAD, ir.Const(head))) for x in (node.count, node.block))
        found.setdefault(TopSizes(max(count, 0), min(max(block, 1), MAX_TOKENS)), []).append(head)
    return found


def block_sizes(readers: Iterable[tuple[Layer, int]]) -> list[int]:
    """Those of which a cache keeps the means, for these layers with their heads."""
    return sorted(
        {x.block for layer, heads in readers for top in layer.tops for x in heads_by_sizes(top, heads)}
    )
