"""All that the report says of one file."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from attnspec.analysis.costs import Cost, cost
from attnspec.analysis.influence import reach
from attnspec.analysis.sequence import Inputs, TokenSequence, token_axes
from attnspec.analysis.thresholds import representative_length
from attnspec.compiler.batch import Ints
from attnspec.compiler.ir.errors import PatternError
from attnspec.compiler.layout import Layout
from attnspec.drawing.panels import Panel, panels

_HALVINGS = 9  # of the length, for the curves
_CELLS = 256
_FEW_PANELS = 4  # so few are drawn twice: where their shape shows, and at the whole length


@dataclass(frozen=True, eq=False)
class Summary:
    name: str
    layout: Layout
    costs: list[Cost]  # by length, ascending
    query: int  # the token that is traced
    hops: Ints
    panels: list[Panel]

    @property
    def cost(self) -> Cost:
        return self.costs[-1]

    @property
    def reached(self) -> int:
        return int(np.count_nonzero(self.hops >= 0))


def summarize(
    name: str,
    layout: Layout,
    n: int,
    inputs: Inputs,
    document_ids: ArrayLike | None = None,
    heads: int | None = None,
    **cost_keywords: Any,
) -> Summary:
    """Shorter lengths take the first tokens of `inputs` and `document_ids`."""
    per_token = token_axes(layout)

    def first(length: int) -> dict[str, Any]:
        def cut(array: ArrayLike, axes: Iterable[int]) -> ArrayLike:
            for axis in axes if length < n else ():
                array = np.asarray(array).swapaxes(axis, 0)[:length].swapaxes(axis, 0)
            return array

        return {
            "inputs": {name: cut(x, per_token.get(name, ())) for name, x in inputs.items()},
            "document_ids": None if document_ids is None else cut(document_ids, [-1]),
            "heads": heads,
        }

    # The whole length comes first: it checks the arrays' shapes.
    costs = [cost(layout, n, **first(n), **cost_keywords)]
    for power in range((n - 1).bit_length())[::-1][:_HALVINGS]:
        with suppress(PatternError):  # an index may point past the first tokens
            costs.insert(0, cost(layout, 2**power, **first(2**power), **cost_keywords))
    query = n - 1 if layout.causal else n // 2
    drawn = n if per_token or document_ids is not None else min(representative_length(layout, 32, inputs), n)
    masks = panels(layout, TokenSequence(drawn, **first(drawn)), _CELLS)
    if drawn < n and len(masks) <= _FEW_PANELS:
        masks += panels(layout, TokenSequence(n, **first(n)), _CELLS)
    return Summary(name, layout, costs, query, reach(layout, n, query, **first(n)), masks)
