"""The pattern language: from text to a `Layout`. `reading.py` has the entry points.

`parser` makes a tree of `syntax`, `names` checks what that refers to, `evaluator` turns expressions into the
compiler's IR, and `layers` puts the layout together. `grammar.lark` is the language's specification.
"""

from attnspec.dsl.reading import as_layer, as_layout, cycled, load, parse, parse_number, restore_layer

__all__ = ["as_layer", "as_layout", "cycled", "load", "parse", "parse_number", "restore_layer"]
