"""The report's section on quality against cache."""

from __future__ import annotations

from collections.abc import Callable
from html import escape

from attnspec.analysis.wording import bytes_text, counted, share_text
from attnspec.drawing import markup, pictures
from attnspec.drawing.colours import INK, file_colour
from attnspec.drawing.measured import Estimate, Measured

# The field of a result, its title, how a figure reads, and how far up the axis goes at least.
_FIGURES: list[tuple[str, str, Callable[[float], str], float]] = [
    ("recall", "Facts recalled", "{:.0%}".format, 1),
    ("perplexity_change", "Change in perplexity", "{:+.1%}".format, 0.01),
    ("kl", "KL from the model as it is", "{:.3f}".format, 0.01),
]


def section(measured: Measured, files: list[str]) -> str:
    """A result with the name of one of the page's `files` has that file's colour."""
    original, *others = results = measured.results
    names = list(dict.fromkeys(each.name for each in others if each.name not in files))
    first = file_colour(files.index(measured.model)) if measured.model in files else INK
    colours = [first, *(file_colour([*files, *names].index(each.name)) for each in others)]
    shares = [each.cache_bytes / original.cache_bytes for each in results]
    headings, charts = ["Attention", "Cache", "Of the model's own"], []
    rows = [
        [markup.dot(colour) + escape(each.name), bytes_text(each.cache_bytes), share_text(share)]
        for each, colour, share in zip(results, colours, shares, strict=True)
    ]
    for field, title, text, top in _FIGURES:
        estimates: list[Estimate] = [getattr(each, field) for each in results]
        if all(estimates):
            headings.append(title)
            for row, (value, low, high) in zip(rows, estimates, strict=True):
                row.append(text(value) + f" <small>({text(low)} to {text(high)})</small>" * (low < high))
            chart = pictures.against_cache(list(zip(shares, estimates, colours, strict=True)), text, top)
            charts.append(markup.figure(title, chart, ""))
    note = (
        f"Measured on {measured.model}: {counted(measured.samples, 'sample')} of {measured.seq:,} tokens. "
        "Intervals are about 95%, and a cache's bytes include its spare room."
    )
    return f"""<section>
<h2>Quality against cache</h2>
{markup.table(headings, rows)}
{markup.note(note)}
<div class="charts">{"".join(charts)}</div>
</section>
"""
