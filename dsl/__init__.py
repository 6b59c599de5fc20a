"""The pattern language: text to `Layout`.

`parser` makes syntax, `names` checks what it refers to, `evaluator` turns expressions into IR,
and `layers` puts the layout together.
"""

from attnspec.dsl.reading import as_layer, as_layout, cycled, load, parse, parse_number, restore_layer

__all__ = ["as_layer", "as_layout", "cycled", "load", "parse", "parse_number", "restore_layer"]
