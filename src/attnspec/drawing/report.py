"""One HTML page for one file or several. It holds its own style and pictures, and no script."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from html import escape
from typing import NamedTuple

from attnspec.analysis import wording
from attnspec.analysis.costs import Figures
from attnspec.analysis.wording import bounded, bytes_text, counted, flops_text, length_text, share_text
from attnspec.drawing import head_map, markup, pictures, quality
from attnspec.drawing.colours import GREY, INK, file_colour
from attnspec.drawing.measured import Measured
from attnspec.drawing.panels import MAX_PANELS, LayerKind, kinds, left_out
from attnspec.drawing.summary import Summary

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_OVERVIEW_NOTE = (
    "Reach is the share of tokens that can influence the last one, and hops the most that any of them needs. "
    "A bidirectional model is traced to its middle token, and keeps no cache in practice."
)


class _Measure(NamedTuple):
    title: str
    field: str  # of `Figures`
    text: Callable[[float], str]
    base: int  # whose powers read well


_FLOPS = _Measure("FLOPs of a forward pass", "attention_flops", flops_text, 10)
_PAIRS = _Measure("Pairs, all layers", "pairs", wording.rough_text, 10)
_BYTES = _Measure("KV cache", "cache_bytes", bytes_text, 4)
_TOKENS = _Measure("Cached tokens, all layers", "cache_tokens", lambda count: length_text(round(count)), 4)


class _Curve(NamedTuple):
    name: str
    line: pictures.Line


def page(summaries: list[Summary], notes: Iterable[str] = (), measured: Measured | None = None) -> str:
    """All summaries must be of one length."""
    several = len(summaries) > 1
    title = escape(f"{len(summaries)} attention patterns" if several else summaries[0].name)
    first = summaries[0].cost
    lead = (
        f"Figures are for <b>{_lengths(summaries[0], first.queries, first.n)}</b>. "
        f"Pairs are the mean over heads, FLOPs one forward pass, and the cache {first.sizes.dtype}. "
        "“All-global” is the same model with <code>global</code> in every layer."
    )
    known: dict[Hashable, str] = {}
    all_kinds = [kinds(each.layout, known) for each in summaries]
    sections = [quality.section(measured, [each.name for each in summaries])] if measured else []
    sections += [_overview(summaries, all_kinds)] if several else []
    sections += [_section(each, all_kinds[at], at, bool(sections)) for at, each in enumerate(summaries)]
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{title}</title>
{markup.style()}
</head>
<body class="attnspec page">
<header><small>attnspec report</small><h1>{title}</h1><p>{lead}</p>{"".join(map(markup.note, notes))}</header>
{"".join(sections)}
</body>
</html>
"""


def _lengths(summary: Summary, queries: int, n: int) -> str:
    return wording.lengths_text(n, queries, summary.layout.cross)


def _overview(summaries: list[Summary], all_kinds: list[list[LayerKind]]) -> str:
    colours, cached = [file_colour(at) for at in range(len(summaries))], _measures(summaries)[1].field
    rows = [
        [
            f'{markup.dot(colour)}<a href="#file-{at}">{escape(each.name)}</a>',
            markup.strip(all_kinds[at], numbered=False),
            bounded(each.cost, _meter(each.cost.pairs, each.cost.all_global.pairs)),
            bounded(each.cost, flops_text(each.cost.attention_flops)),
            _meter(getattr(each.cost, cached), getattr(each.cost.all_global, cached)),
            bytes_text(each.cost.cache_bytes),
            *([share_text(each.reached, each.cost.n), str(each.hops.max())] if each.reached else ["-"] * 2),
        ]
        for at, (each, colour) in enumerate(zip(summaries, colours, strict=True))
    ]
    headings = [
        "File",
        "Layers",
        "Pairs, of all-global",
        "Attention",
        "Cached, of all-global",
        "Cache",
        "Reach",
        "Hops",
    ]
    is_traced = any(each.reached for each in summaries)
    if not is_traced:
        headings, *rows = (row[:-2] for row in (headings, *rows))
    charts = []
    for measure in _measures(summaries):
        curves = [
            _curve(each.name, each, measure.field, colour)
            for each, colour in zip(summaries, colours, strict=True)
        ]
        charts.append(_chart(measure, curves, summaries[0], wide=True))
    return f"""<section>
<h2>Side by side</h2>
{markup.table(headings, rows)}
{markup.note(_OVERVIEW_NOTE * is_traced)}
<div class="charts">{"".join(charts)}</div>
</section>
"""


def _section(summary: Summary, own_kinds: list[LayerKind], at: int, titled: bool) -> str:
    layout = summary.layout
    _, text, lets = layout.source or ("", str(layout), ())
    settings = markup.note(f"With {', '.join(f'`{name}={value}`' for name, value in lets)}." if lets else "")
    masks = ""
    if summary.panels:
        rasters = (panel.raster for panel in summary.panels)
        drawn = dict.fromkeys(
            _lengths(summary, int(x.query_edges[-1]), int(x.key_edges[-1])) for x in rasters
        )
        shading = markup.note(f"A darker cell holds more pairs, and a white one none. {left_out(layout)}")
        by_first = {kind.first.number: kind for kind in own_kinds}
        panels = [replace(x, kind=by_first[x.kind.first.number]) for x in summary.panels]
        masks = f"<h3>Masks at {' and '.join(drawn)}</h3>{markup.masks(panels)}{shading}"
    return f"""<section id="file-{at}">
{f"<h2>{markup.dot(file_colour(at))}{escape(summary.name)}</h2>" * titled}
{_headlines(summary)}
<pre class="source">{escape(text.strip())}</pre>{settings}
<h3>{counted(len(layout), wording.direction(layout) + " layer")}</h3>
{markup.strip(own_kinds)}
{_heads(summary)}
{_layer_table(summary, own_kinds)}
{"".join(map(markup.note, wording.cost_notes(layout, summary.costs) + summary.notes))}
{masks}
<h3>{"Cost, cache and reach" if summary.reached else "Cost and cache"}</h3>
<div class="charts">{"".join(_charts(summary, file_colour(at)))}</div>
</section>
"""


def _heads(summary: Summary) -> str:
    if not summary.keys_by_head:
        return ""
    title = f"Keys that the {'last' if summary.layout.causal else 'middle'} query sees, by layer and head"
    if any(seen.has_links for own in summary.keys_by_head for seen in own):
        title += "; + marks links, which are not counted"
    return f"<h4>{title}</h4>{head_map.table(summary.keys_by_head, summary.cost.n)}"


def _headlines(summary: Summary) -> str:
    own, dense = summary.cost, summary.cost.all_global
    cache = _TOKENS if own.cache_bytes is None else _BYTES
    cached, all_cached = getattr(own, cache.field), getattr(dense, cache.field)
    if own.attention_flops is None:
        work = "Density", bounded(own, share_text(own.density)), "of queries × keys, the mean over layers"
    elif own.weight_flops is None:
        work = (
            "Attention",
            bounded(own, flops_text(own.attention_flops)),
            f"all-global: {flops_text(dense.attention_flops)}",
        )
    else:
        work = (
            "Attention",
            bounded(own, flops_text(own.attention_flops)),
            f"beside {flops_text(own.weight_flops)} of weights",
        )
    tiles = [
        (
            "Pairs",
            bounded(own, wording.rough_text(own.pairs)),
            f"{bounded(own, share_text(own.pairs, dense.pairs))} of all-global",
        ),
        work,
        (
            "KV cache",
            bytes_text(cached) if cache is _BYTES else f"{cached:,} tokens",
            f"{share_text(cached, all_cached)} of all-global",
        ),
    ]
    if reached := summary.reached:
        within = f"{share_text(reached, own.n)} of all, within {counted(int(summary.hops.max()), 'hop')}"
        tiles.append(("Reach", counted(reached, "token"), within))
    cells = "".join(
        f"<div><small>{name}</small><b>{value}</b><small>{rest}</small></div>" for name, value, rest in tiles
    )
    return f'<div class="headlines">{cells}</div>'


def _layer_table(summary: Summary, all_kinds: list[LayerKind]) -> str:
    own, model = summary.cost, summary.layout.model
    rows = [
        [
            markup.swatch(kind.colour) + f"<code>{escape(kind.first.statement(model))}</code>",
            f"{len(kind.layers):,}",
            *wording.figure_texts(own.layers[kind.first.number], own.sampled and kind.first.uses_random),
        ]
        for kind in all_kinds[: 4 * MAX_PANELS]
    ]
    if len(all_kinds) > len(rows):
        rows.append([f"and {len(all_kinds) - len(rows):,} more", *[""] * 7])
    count = f"{len(summary.layout):,}"
    totals = [
        ["Total", count, *wording.figure_texts(own, own.sampled)],
        ["All-global", count, *wording.figure_texts(own.all_global)],
    ]
    headings = [
        "One layer of",
        "Layers",
        "Pairs",
        "Density",
        "Attention",
        "Weights",
        "Cached tokens",
        "Cache",
    ]
    return markup.table(headings, rows, totals)


def _charts(summary: Summary, colour: str) -> Iterable[str]:
    for measure in _measures([summary]):
        curves = [
            _curve("attention" if measure is _FLOPS else "this pattern", summary, measure.field, colour),
            _curve("all-global", summary, measure.field, GREY, dense=True),
        ]
        if measure is _FLOPS and summary.cost.weight_flops is not None:
            curves.append(_curve("weights", summary, "weight_flops", INK))
        yield _chart(measure, curves, summary)
    if not summary.reached:
        return
    title = f"Tokens that can influence token {summary.query:,}"
    never = summary.cost.n - summary.reached
    caption = f"{never:,} cannot, in any number of hops." if never else "Every token can."
    yield markup.figure(title, pictures.within_hops(summary.hops, colour), caption)


def _measures(summaries: list[Summary]) -> list[_Measure]:
    """Work and memory, in FLOPs and bytes if every file's sizes are known."""
    return [
        sized if all(getattr(each.cost, sized.field) is not None for each in summaries) else plain
        for sized, plain in ((_FLOPS, _PAIRS), (_BYTES, _TOKENS))
    ]


def _curve(name: str, summary: Summary, field: str, colour: str, dense: bool = False) -> _Curve:
    figures: list[Figures] = [each.all_global if dense else each for each in summary.costs]
    values = [getattr(each, field) for each in figures]
    if field in (_FLOPS.field, _PAIRS.field) and any(each.at_most for each in figures):
        name += ", at most"
    return _Curve(name, pictures.Line([each.n for each in summary.costs], values, colour, dashed=dense))


def _chart(measure: _Measure, curves: list[_Curve], summary: Summary, wide: bool = False) -> str:
    title = f"{measure.title}, by length"
    if summary.cost.queries != summary.cost.n:
        title = f"{measure.title}, by keys, with queries in proportion"
    if not any(any(curve.line.y) for curve in curves):
        return markup.figure(title, None, "None at any length.")
    chart = pictures.against_length([curve.line for curve in curves], measure.text, measure.base, wide)
    legend = " ".join(
        f"<span>{markup.swatch(x.colour, True) if x.dashed else markup.dot(x.colour)}{escape(name)}</span>"
        for name, x in curves
    )
    return markup.figure(title, chart, legend)


def _meter(part: float, whole: float) -> str:
    bar = f'<i style="width:{min(part / (whole or 1), 1):.1%}"></i>'
    return f'{share_text(part, whole)}<span class="meter">{bar}</span>'
