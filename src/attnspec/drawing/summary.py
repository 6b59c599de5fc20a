"""All that the report says of one file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from attnspec.analysis.costs import Cost, cost
from attnspec.analysis.influence import reach
from attnspec.analysis.sequence import Inputs, TokenSequence
from attnspec.analysis.thresholds import representative_length
from attnspec.compiler.batch import Ints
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
    per_token = {name for layer in layout for name in layer.token_inputs}

    def first(length: int) -> dict[str, Any]:
        def cut(array: ArrayLike) -> ArrayLike:
            return array if length == n else np.asarray(array)[..., :length]

        return {
            "inputs": {name: cut(x) if name in per_token else x for name, x in inputs.items()},
            "document_ids": None if document_ids is None else cut(document_ids),
            "heads": heads,
        }

    # The whole length comes first: it checks the arrays' shapes.
    lengths = [n, *(2**power for power in reversed(range((n - 1).bit_length())))][: _HALVINGS + 1]
    costs = [cost(layout, length, **first(length), **cost_keywords) for length in lengths][::-1]
    query = n - 1 if layout.causal else n // 2
    drawn = n if per_token or document_ids is not None else min(representative_length(layout, 32), n)
    masks = panels(layout, TokenSequence(drawn, **first(drawn)), _CELLS)
    if drawn < n and len(masks) <= _FEW_PANELS:
        masks += panels(layout, TokenSequence(n, **first(n)), _CELLS)
    return Summary(name, layout, costs, query, reach(layout, n, query, **first(n)), masks)
