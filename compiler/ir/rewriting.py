"""Changes to a predicate or a score that must still print as what it means.

Some nodes remember how they were written, such as `local(2 + h)`. A layer travels as text into the torch
op and into pickles, so such a node has to forget that text when anything inside it changes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from attnspec.compiler import ir
from attnspec.compiler.ir.printer import top_text


def rewrite(node: Any, replacement: Callable[[ir.Node], ir.Node | None]) -> Any:
    """Returns the tree with `replacement(part)` for each outermost part for which that is not None."""
    if (new := replacement(node)) is not None:
        return new
    changed = ir.map_children(node, lambda child: rewrite(child, replacement))
    if changed == node:
        return node
    match changed:
        case ir.Named(body=body):
            return body
        case ir.Select():
            return replace(changed, text="")
        case ir.Top(count=count, block=block):
            return replace(changed, table=top_text(count, block))
    return changed
