"""How a layout draws itself in Jupyter: in pictures, or in characters where matplotlib is missing."""

from __future__ import annotations

from html import escape
from importlib.util import find_spec

from attnspec.analysis.sequence import TokenSequence
from attnspec.analysis.synthetic import synthetic_inputs
from attnspec.analysis.thresholds import representative_length
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layout
from attnspec.drawing import characters, markup
from attnspec.drawing.panels import drawn_kinds, kinds, left_out, panels

_LONGEST = 2**16  # a cell's output should not keep its reader waiting
_MAX_ENTRIES = 2**24  # of a made-up input


def layout_html(layout: Layout) -> str:
    parts = [
        f'<pre class="source">{escape(str(layout))}</pre>',
        markup.strip(kinds(layout)) * (len(layout) > 1),
    ]
    try:
        parts.append(_masks(layout))
    except PatternError as error:
        parts.append(markup.note(f"Not drawn: {error}"))
    return f'<div class="attnspec">{markup.style()}{"".join(parts)}</div>'


def _masks(layout: Layout) -> str:
    n = min(representative_length(layout, 32), _LONGEST)
    readers = [kind.first for kind in drawn_kinds(layout)]
    inputs = synthetic_inputs(readers, 1, n, 1, 1, seed=0, max_entries=_MAX_ENTRIES)
    notes = markup.note(left_out(layout))
    if layout.cross:
        notes += markup.note("Drawn with as many queries as keys: `show --queries N` draws any other number.")
    if inputs:
        notes += markup.note(f"These inputs are made up: {', '.join(inputs)}.")
    sequence = TokenSequence(n, inputs=inputs)
    if find_spec("matplotlib"):
        return markup.masks(panels(layout, sequence, 256)) + notes
    drawings = [characters.draw(panel).plain for panel in panels(layout, sequence, 32)]
    return "".join(f"<pre>{escape(text)}</pre>" for text in (*drawings, characters.LEGEND)) + notes
