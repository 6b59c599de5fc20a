"""Links that no schedule knows: those of `top`, and of tables that come with each call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from attnspec.analysis.counting import with_stand_ins
from attnspec.compiler import ir
from attnspec.compiler.batch import Tokens
from attnspec.compiler.layout import Layer
from attnspec.compiler.simplify.evaluate import on_tokens


def assuming(layer: Layer, links: Sequence[ir.Links], value: ir.Condition) -> Layer:
    """With `ir.TRUE` it sees all that the layer may, and with `ir.FALSE` all that it must."""
    return replace(layer, pattern=with_stand_ins(layer.pattern, dict.fromkeys(links, value)))


def most_linked_keys(
    links: Sequence[ir.Links], queries: Tokens, heads: int, widths: Mapping[str, int]
) -> NDArray[np.float64]:
    """For each query, as a mean over the heads. `widths` has the links in a row of each table."""
    sizes: Counter[tuple[ir.Expr, ...]] = Counter()
    for node in links:
        count = node.count if isinstance(node, ir.Top) else ir.Const(widths[node.table])
        for head in map(ir.Const, range(heads)):
            sizes[tuple(ir.substitute(x, ir.HEAD, head) for x in (count, node.block))] += 1
    most = np.zeros(len(queries))
    for factors, alike in sizes.items():
        taken, block = (on_tokens(x, queries, {}).clip(0).astype(float) for x in factors)
        most += taken * block * alike
    return most / heads
