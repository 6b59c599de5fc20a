"""The figures of the report. It draws nothing: `report.py` turns them into a page.

`summarize` computes those of one pattern file: costs by length, reach, masks and keys by head.
`read_measured` reads those of a real model, which `eval` or `fit` ran with its own attention and with other
patterns. That JSON comes from a user, so its size and every figure in it are checked.
"""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from attnspec.analysis.costs import Cost, cost
from attnspec.analysis.counting import unknown_links, without_links
from attnspec.analysis.density import raster
from attnspec.analysis.influence import trace
from attnspec.analysis.sequence import (
    Inputs,
    TokenSequence,
    distinct_heads,
    has_row_per_query,
    same_pattern,
    table_uses,
    token_axes,
)
from attnspec.analysis.thresholds import representative_length
from attnspec.analysis.wording import unknown_links_text
from attnspec.compiler import ir
from attnspec.compiler.batch import Ints
from attnspec.compiler.inputs import Use
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layout
from attnspec.compiler.simplify.forms import head_forms
from attnspec.drawing.panels import Panel, panels

_SHORTER_LENGTHS = 9  # powers of two below the length, for the curves
_PANEL_CELLS = 256
_FEW_PANELS = 4  # so few are drawn twice: where their shape shows, and at the whole length
_MAX_HEAD_CELLS = 2**14  # layers × heads

# Limits of a file of measured results.
MAX_BYTES = 2**20
MAX_RESULTS = 64
_LARGEST = 1e100  # a chart's axis cannot reach float's limit


class KeysSeen(NamedTuple):
    """How many keys one query sees on one head."""

    keys: int
    has_links: bool  # it sees more besides, through links that are random or that only a call settles


# For each layer: an entry for each head, or one if its heads are alike, or none if it has no attention.
KeysByHead = list[list[KeysSeen]]


@dataclass(frozen=True, eq=False)
class Summary:
    """The figures and masks of one pattern file."""

    name: str
    layout: Layout
    costs: list[Cost]  # by length, ascending
    query: int  # the token whose reach is traced: the last, or outside a causal file the middle one
    hops: Ints  # from each token to it; empty if the queries are not the keys, or links are unknown
    panels: list[Panel]
    notes: list[str]
    keys_by_head: KeysByHead  # of the last or the middle query; empty if no layer's heads differ

    @property
    def cost(self) -> Cost:
        """The cost at the whole length."""
        return self.costs[-1]

    @property
    def reached(self) -> int:
        """How many tokens can influence `query`, or 0 if that was not traced."""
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
    parents: ArrayLike | None = None,
    **cost_keywords: Any,
) -> Summary:
    """Returns the summary of a layout at `n` tokens. The arguments after `name` are those of `cost`."""
    whole = TokenSequence(n, heads, inputs, document_ids, queries, query_document_ids, links, parents)

    def cost_of(sequence: TokenSequence) -> Cost:
        return cost(layout, sequence.n, links=links, **sequence.keywords, **cost_keywords)

    costs = [cost_of(whole)]  # first, since it checks the arrays' shapes
    powers_below = range((n - 1).bit_length())
    for power in reversed(powers_below[-_SHORTER_LENGTHS:]):
        with suppress(PatternError):  # an index may point past the first tokens
            costs.insert(0, cost_of(_first_tokens(whole, 2**power, layout)))

    # At a great length a window is a hairline, so masks are drawn shorter unless arrays fix the length.
    is_length_fixed = token_axes(layout) or not (document_ids is parents is None) or whole.has_own_queries
    drawn_length = n if is_length_fixed else min(representative_length(layout, 32, inputs), n)
    masks = panels(layout, _first_tokens(whole, drawn_length, layout), _PANEL_CELLS)
    if drawn_length < n and len(masks) <= _FEW_PANELS:
        masks += panels(layout, whole, _PANEL_CELLS)

    token = n - 1 if layout.causal else n // 2
    hops = np.zeros(0, np.int64)
    notes = []
    unknown = [node for group in same_pattern(layout) for node in unknown_links(group[0], whole.widths)]
    if unknown:
        notes.append(f"Reach is unknown: {unknown_links_text(unknown[0])}.")
    elif not (layout.cross or whole.has_own_queries):
        hops, _ = trace(layout, whole, token)

    query = whole.queries - 1 if layout.causal else whole.queries // 2
    return Summary(name, layout, costs, token, hops, masks, notes, _keys_by_head(layout, whole, query))


def _first_tokens(whole: TokenSequence, length: int, layout: Layout) -> TokenSequence:
    """Returns the sequence cut down to its first `length` keys, with the queries in proportion."""
    if length == whole.n:
        return whole
    queries = -(-whole.queries * length // whole.n)
    inputs = whole.inputs or {}
    axes_by_name = token_axes(layout)
    for name, uses in table_uses(layout).items():
        if has_row_per_query(uses) and np.shape(inputs.get(name, 0))[-2:-1] == (whole.queries,):
            axes_by_name[name] = {-2}

    def cut(array: ArrayLike, axes: Iterable[int]) -> ArrayLike:
        for axis in axes:
            kept = length if np.shape(array)[axis] == whole.n else queries
            array = np.asarray(array).swapaxes(axis, 0)[:kept].swapaxes(axis, 0)
        return array

    def cut_ids(ids: ArrayLike | None) -> ArrayLike | None:
        return None if ids is None else cut(ids, [-1])

    return TokenSequence(
        length,
        whole.heads,
        {name: cut(array, axes_by_name.get(name, ())) for name, array in inputs.items()},
        cut_ids(whole.document_ids),
        queries,
        cut_ids(whole.query_document_ids),
        whole.widths,
        cut_ids(whole.parents),
    )


def _keys_by_head(layout: Layout, sequence: TokenSequence, query: int) -> KeysByHead:
    """Returns the keys that the query sees, or [] if no layer's heads differ or they are too many to show."""
    groups = [group for group in same_pattern(layout) if group[0].attends]
    head_counts = [distinct_heads(group[0], sequence.heads, sequence.inputs) for group in groups]
    if not 1 < max(head_counts, default=1) <= _MAX_HEAD_CELLS // len(layout):
        return []

    def uncounted_links(tree: ir.Node) -> list[ir.Condition]:
        return [
            node
            for node in ir.walk(tree)
            if isinstance(node, ir.Random | ir.Top)
            or (isinstance(node, ir.Links) and node.table in sequence.widths)
        ]

    by_layer: KeysByHead = [[] for _ in layout]
    counted: dict[Hashable, KeysSeen] = {}  # many heads have the same predicate, once `h` is put in
    for group, head_count in zip(groups, head_counts, strict=True):
        fixed = without_links(group[0], uncounted_links(group[0].predicate))
        by_head = []
        for head, predicate in enumerate(head_forms(group[0], head_count)):
            key = predicate, head if fixed.inputs_for(Use.LINKS) else None  # a table may differ by head too
            if key not in counted:
                share = raster(fixed, sequence, 1, head, range(query, query + 1)).share
                has_links = share < 1 and bool(uncounted_links(predicate))
                counted[key] = KeysSeen(round(share * sequence.n), has_links)
            by_head.append(counted[key])
        for layer in group:
            by_layer[layer.number] = by_head
    return by_layer if any(len(set(by_head)) > 1 for by_head in by_layer) else []


class Estimate(NamedTuple):
    """A measured figure, and the ends of its 95% interval."""

    value: float
    low: float
    high: float


class MeasuredPattern(NamedTuple):
    """How the model did with one pattern."""

    name: str
    cache_bytes: float
    recall: Estimate | None  # the share of planted facts that it recalled, if any were planted
    perplexity_change: Estimate
    kl: Estimate  # from the predictions of the model as it is


class Measured(NamedTuple):
    """One run of `eval` or `fit`: `samples` texts of `seq` tokens each."""

    model: str
    seq: int
    samples: int
    results: list[MeasuredPattern]  # the model as it is comes first


def read_measured(path: Path) -> Measured:
    """Returns what the file holds. Raises ValueError, naming it, if that is anything else or too large."""
    with path.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path}: the limit for results is {MAX_BYTES // 2**20} MiB")
    try:
        data = json.loads(content)
        measured = Measured(
            str(data["model"]), int(data["seq"]), int(data["samples"]), [*map(_result, data["results"])]
        )
    except (ValueError, TypeError, KeyError, ArithmeticError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise ValueError(f"{path}: expected what `eval --json` or `fit --json` prints: {cause}") from None
    if not 1 <= len(measured.results) <= MAX_RESULTS:
        raise ValueError(f"{path} has {len(measured.results):,} results; expected 1 to {MAX_RESULTS}")
    return measured


def _result(data: dict[str, Any]) -> MeasuredPattern:
    """Returns one entry of the JSON's "results", checked."""

    def estimate(value: float, interval_name: str) -> Estimate:
        return Estimate(*map(_finite, (value, *data["intervals"][interval_name])))

    cache_bytes = _finite(data["cache_bytes"])
    if cache_bytes < 1:
        raise ValueError(f"a cache has {cache_bytes:g} bytes")
    return MeasuredPattern(
        str(data["name"]),
        cache_bytes,
        estimate(data["recalled"] / data["facts"], "total_recall") if data["facts"] else None,
        estimate(data["perplexity_change"], "perplexity_change"),
        estimate(data["kl"], "kl"),
    )


def _finite(value: float) -> float:
    if not abs(value) < _LARGEST:  # written so that NaN fails too
        raise ValueError(f"a figure is {value}")
    return float(value)
