"""The page of `attnspec report`, for one pattern file or several. It holds its style and pictures, no script.

`summary.py` computes a file's figures, and `report.html` lays them out. This module lies between the two: it
gives out the colours, has `pictures.py` draw the charts, and shades the map of layers by heads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from attnspec.analysis import wording
from attnspec.drawing import markup, pictures
from attnspec.drawing.panels import GREY, INK, LayerKind, Panel, file_colour, kinds
from attnspec.drawing.summary import KeysByHead, KeysSeen, Measured, Summary


class _Measure(NamedTuple):
    """A figure of `Cost` that is charted against the length."""

    title: str
    field: str
    text: Callable[[float], str]
    base: int  # of the logarithmic axis: one whose powers read well


_FLOPS = _Measure("FLOPs of a forward pass", "attention_flops", wording.flops_text, 10)
_PAIRS = _Measure("Pairs, all layers", "pairs", wording.rough_text, 10)
_BYTES = _Measure("KV cache", "cache_bytes", wording.bytes_text, 4)
_TOKENS = _Measure("Cached tokens, all layers", "cache_tokens", lambda n: wording.length_text(round(n)), 4)


class _Metric(NamedTuple):
    """A figure of `MeasuredPattern` that is charted against the cache."""

    title: str
    field: str
    text: Callable[[float], str]
    least_top: float  # the axis goes at least this far up


_METRICS = (
    _Metric("Facts recalled", "recall", "{:.0%}".format, 1),
    _Metric("Change in perplexity", "perplexity_change", "{:+.1%}".format, 0.01),
    _Metric("KL from the model as it is", "kl", "{:.3f}".format, 0.01),
)


class _Chart(NamedTuple):
    """One chart of the page, with the words around it."""

    title: str
    svg: bytes | None  # None if there is nothing to draw
    caption: str = ""
    legend: Sequence[pictures.Curve] = ()


class _HeadCell(NamedTuple):
    """One layer and head in the map of how many keys a query sees."""

    keys: int
    has_links: bool
    shade: float  # up to 1
    label: str


class _FileSection(NamedTuple):
    """The part of the page about one pattern file."""

    summary: Summary
    colour: str
    kinds: list[LayerKind]
    panels: list[Panel]
    panel_lengths: list[str]
    head_rows: dict[str, list[_HeadCell | None]]
    charts: list[_Chart]


class _QualitySection(NamedTuple):
    """The part of the page about what `eval` or `fit` measured."""

    measured: Measured
    colours: list[str]  # of each result
    metrics: list[_Metric]  # those that all results have
    charts: list[_Chart]


def page(summaries: list[Summary], notes: Iterable[str] = (), measured: Measured | None = None) -> str:
    """Returns the page's HTML. All the summaries must be of one length."""
    kind_colours: dict[Hashable, str] = {}  # shared, so that a kind of layer looks the same in every file
    files = [
        _file_section(summary, file_colour(number), kinds(summary.layout, kind_colours))
        for number, summary in enumerate(summaries)
    ]
    work, memory = _measures(summaries)
    overview_charts = []
    if len(files) > 1:
        for measure in (work, memory):
            curves = [_curve(file.summary.name, file.summary, measure.field, file.colour) for file in files]
            overview_charts.append(_against_length(measure, curves, summaries[0], wide=True))
    return markup.render(
        "report.html",
        files=files,
        notes=notes,
        quality=measured and _quality_section(measured, [summary.name for summary in summaries]),
        overview_charts=overview_charts,
        cache_field=memory.field,
    )


def _file_section(summary: Summary, colour: str, layer_kinds: list[LayerKind]) -> _FileSection:
    """Returns a file's part of the page, in the file's colour and those of its kinds of layer."""
    # The summary coloured its panels without regard to the other files.
    kind_by_layer = {kind.first.number: kind for kind in layer_kinds}
    panels = [replace(panel, kind=kind_by_layer[panel.kind.first.number]) for panel in summary.panels]
    lengths = dict.fromkeys(
        wording.lengths_text(panel.raster.key_edges[-1], panel.raster.query_edges[-1], summary.layout.cross)
        for panel in panels
    )

    charts = []
    for measure in _measures([summary]):
        curves = [
            _curve("attention" if measure is _FLOPS else "this pattern", summary, measure.field, colour),
            _curve("all-global", summary, measure.field, GREY, all_global=True),
        ]
        if measure is _FLOPS and summary.cost.weight_flops is not None:
            curves.append(_curve("weights", summary, "weight_flops", INK))
        charts.append(_against_length(measure, curves, summary))
    if summary.reached:
        title = f"Tokens that can influence token {summary.query:,}"
        never = summary.cost.n - summary.reached
        caption = f"{never:,} cannot, in any number of hops." if never else "Every token can."
        charts.append(_Chart(title, pictures.within_hops(summary.hops, colour), caption))

    head_rows = _head_rows(summary.keys_by_head, summary.cost.n) if summary.keys_by_head else {}
    return _FileSection(summary, colour, layer_kinds, panels, list(lengths), head_rows, charts)


def _measures(summaries: list[Summary]) -> tuple[_Measure, _Measure]:
    """Returns how to measure work and memory: in FLOPs and bytes, if every file's sizes are known."""
    has_flops = all(summary.cost.attention_flops is not None for summary in summaries)
    has_bytes = all(summary.cost.cache_bytes is not None for summary in summaries)
    return _FLOPS if has_flops else _PAIRS, _BYTES if has_bytes else _TOKENS


def _curve(name: str, summary: Summary, field: str, colour: str, all_global: bool = False) -> pictures.Curve:
    """Returns one field of the summary's costs against the length, or that of their `all_global`."""
    by_length = [cost.all_global if all_global else cost for cost in summary.costs]
    if field in (_FLOPS.field, _PAIRS.field) and any(figures.at_most for figures in by_length):
        name += ", at most"
    values = [getattr(figures, field) for figures in by_length]
    return pictures.Curve(name, [cost.n for cost in summary.costs], values, colour, dashed=all_global)


def _against_length(
    measure: _Measure, curves: list[pictures.Curve], summary: Summary, wide: bool = False
) -> _Chart:
    """Returns the chart of these curves. The summary says only whether the queries are the keys."""
    title = f"{measure.title}, by length"
    if summary.cost.queries != summary.cost.n:
        title = f"{measure.title}, by keys, with queries in proportion"
    if not any(any(curve.values) for curve in curves):
        return _Chart(title, None, "None at any length.")
    return _Chart(title, pictures.against_length(curves, measure.text, measure.base, wide), legend=curves)


def _head_rows(keys_by_head: KeysByHead, n: int) -> dict[str, list[_HeadCell | None]]:
    """Returns the map's rows by name, each with a cell for each layer, or None where it lacks that head.

    Neighbouring heads that are alike in every layer share a row.
    """
    fewest = min(max(seen.keys, 1) for layer in keys_by_head for seen in layer)

    def cell(layer: list[KeysSeen], head: int) -> _HeadCell | None:
        if len(layer) == 1:  # its heads are alike
            head = 0
        if head >= len(layer):
            return None
        keys, has_links = layer[head]
        shade = 0.08 + 0.92 * math.log(max(keys, 1) / fewest) / (math.log(n / fewest) or 1)
        label = "all" if keys == n else _short_count(keys)
        return _HeadCell(keys, has_links, shade, label + "+" if has_links else label)

    rows = {}
    all_heads = range(max(map(len, keys_by_head)))
    for cells, group in groupby(all_heads, lambda head: [cell(layer, head) for layer in keys_by_head]):
        heads = list(group)
        rows[f"{'heads' if len(heads) > 1 else 'head'} {wording.runs_text(heads)}"] = cells
    return rows


def _short_count(count: int) -> str:
    """Returns a count in about four characters: 512, 1.5k, 32k."""
    if count < 1000:
        return str(count)
    return f"{count / 1024:.1f}k" if count < 10240 else f"{count / 1024:.0f}k"


def _quality_section(measured: Measured, file_names: list[str]) -> _QualitySection:
    """Returns the section. A result with the name of one of the page's files has that file's colour."""
    original, *others = measured.results
    names = [*file_names, *dict.fromkeys(result.name for result in others if result.name not in file_names)]
    colours = [file_colour(names.index(measured.model)) if measured.model in file_names else INK]
    colours += [file_colour(names.index(result.name)) for result in others]
    metrics = [
        metric for metric in _METRICS if all(getattr(result, metric.field) for result in measured.results)
    ]
    charts = []
    for metric in metrics:
        points = [
            (result.cache_bytes / original.cache_bytes, getattr(result, metric.field), colour)
            for result, colour in zip(measured.results, colours, strict=True)
        ]
        charts.append(_Chart(metric.title, pictures.against_cache(points, metric.text, metric.least_top)))
    return _QualitySection(measured, colours, metrics, charts)
