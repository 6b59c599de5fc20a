"""All that the report says of one file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from attnspec.analysis.costs import Cost, cost
from attnspec.analysis.counting import unknown_links
from attnspec.analysis.influence import trace
from attnspec.analysis.sequence import (
    Inputs,
    TokenSequence,
    has_row_per_query,
    same_pattern,
    table_uses,
    token_axes,
)
from attnspec.analysis.thresholds import representative_length
from attnspec.analysis.wording import unknown_links_text
from attnspec.compiler.batch import Ints
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layout
from attnspec.drawing.head_map import KeysByHead, keys_by_head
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
    hops: Ints  # empty where queries and keys are not the same tokens, or some links are unknown
    panels: list[Panel]
    notes: list[str]
    keys_by_head: KeysByHead  # of the last query, or outside a causal file the middle one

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
    queries: int | None = None,
    query_document_ids: ArrayLike | None = None,
    links: Mapping[str, int] | None = None,
    **cost_keywords: Any,
) -> Summary:
    """Shorter lengths keep the ratio of queries to keys, and take the first tokens of the arrays."""
    whole = TokenSequence(n, heads, inputs, document_ids, queries, query_document_ids)
    per_token = token_axes(layout)
    cut_axes = per_token | {
        name: {-2}
        for name, uses in table_uses(layout).items()
        if has_row_per_query(uses) and np.shape(inputs.get(name, 0))[-2:-1] == (whole.queries,)
    }
    cost_keywords["links"] = links

    def first(length: int) -> dict[str, Any]:
        asking = -(-whole.queries * length // n)

        def cut(array: ArrayLike, axes: Iterable[int]) -> ArrayLike:
            for axis in axes if length < n else ():
                kept = length if np.shape(array)[axis] == n else asking
                array = np.asarray(array).swapaxes(axis, 0)[:kept].swapaxes(axis, 0)
            return array

        return {
            "inputs": {name: cut(x, cut_axes.get(name, ())) for name, x in inputs.items()},
            "document_ids": None if document_ids is None else cut(document_ids, [-1]),
            "query_document_ids": None if query_document_ids is None else cut(query_document_ids, [-1]),
            "queries": asking,
            "heads": heads,
        }

    # The whole length comes first: it checks the arrays' shapes.
    costs = [cost(layout, n, **first(n), **cost_keywords)]
    for power in range((n - 1).bit_length())[::-1][:_HALVINGS]:
        with suppress(PatternError):  # an index may point past the first tokens
            costs.insert(0, cost(layout, 2**power, **first(2**power), **cost_keywords))
    query = n - 1 if layout.causal else n // 2
    is_fixed = per_token or document_ids is not None or whole.has_own_queries
    drawn = n if is_fixed else min(representative_length(layout, 32, inputs), n)
    masks = panels(layout, TokenSequence(drawn, widths=links, **first(drawn)), _CELLS)
    if drawn < n and len(masks) <= _FEW_PANELS:
        masks += panels(layout, TokenSequence(n, widths=links, **first(n)), _CELLS)
    is_apart = layout.cross or whole.has_own_queries
    unknown = [x for first, *_ in same_pattern(layout) for x in unknown_links(first, links or ())]
    hops = np.zeros(0, np.int64) if is_apart or unknown else trace(layout, whole, query)[0]
    notes = [f"Reach is unknown: {unknown_links_text(node)}." for node in unknown[:1]]
    asking = whole.queries - 1 if layout.causal else whole.queries // 2
    by_head = keys_by_head(layout, TokenSequence(n, widths=links, **first(n)), asking)
    return Summary(name, layout, costs, query, hops, masks, notes, by_head)
