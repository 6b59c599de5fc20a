"""Fills this folder's Jinja templates, and with one of them draws a layout in a Jupyter notebook.

`report.html` and `notebook.html` share the macros of `parts.html`, and `style.css`. Autoescape is on and no
value is ever marked safe, so a user's pattern or file name always stays text.
"""

from __future__ import annotations

import base64
from importlib.util import find_spec

import jinja2

from attnspec.analysis import wording
from attnspec.analysis.sequence import TokenSequence
from attnspec.analysis.synthetic import synthetic_inputs
from attnspec.analysis.thresholds import representative_length
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layout
from attnspec.drawing.panels import LEGEND, drawn_kinds, kinds, left_out, panels

_LONGEST = 2**16  # tokens; a cell's output should not keep its reader waiting
_MAX_ENTRIES = 2**24  # of a made-up input

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("attnspec.drawing", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"wording": wording, "left_out": left_out}
_TEMPLATES.filters["base64"] = lambda data: base64.b64encode(data).decode()


def render(template: str, **values: object) -> str:
    """Returns the HTML of one of this folder's templates."""
    return _TEMPLATES.get_template(template).render(values)


def layout_html(layout: Layout) -> str:
    """Returns a notebook's picture of the layout: its text, its layers and their masks, on made-up inputs.

    The masks are images, or characters where matplotlib is missing.
    """
    has_matplotlib = find_spec("matplotlib") is not None
    try:
        n = min(representative_length(layout, 32), _LONGEST)
        layers = [kind.first for kind in drawn_kinds(layout)]
        inputs = synthetic_inputs(layers, 1, n, 1, 1, seed=0, max_entries=_MAX_ENTRIES)
        drawn = panels(layout, TokenSequence(n, inputs=inputs), 256 if has_matplotlib else 32)
    except PatternError as error:
        return render("notebook.html", layout=layout, kinds=kinds(layout), error=error)
    return render(
        "notebook.html",
        layout=layout,
        kinds=kinds(layout),
        panels=drawn,
        has_matplotlib=has_matplotlib,
        legend=LEGEND,
        made_up=inputs,
    )
