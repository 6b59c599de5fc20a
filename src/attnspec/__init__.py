"""A compiler for attention patterns.

Names load on first use, so that parsing and analysis never import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from attnspec import migrations
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Layout

if TYPE_CHECKING:
    from attnspec.analysis.comparison import compare
    from attnspec.analysis.costs import cost, pairs
    from attnspec.analysis.influence import reach
    from attnspec.analysis.oracle import mask, reference
    from attnspec.block_masks import block_mask
    from attnspec.blocks import build
    from attnspec.dsl import load, parse
    from attnspec.module import Attention, Stack, attention, compile, merge, varlen
    from attnspec.paging import pack, paged
    from attnspec.prefixes import prefix_tree
    from attnspec.runtime.batch import prepare
    from attnspec.runtime.cache import Cache
    from attnspec.sharding.stack import context_parallel
    from attnspec.testing.verify import verify

    __version__: str

_HOMES = {
    "Attention": "module",
    "Cache": "runtime.cache",
    "Stack": "module",
    "attention": "module",
    "block_mask": "block_masks",
    "build": "blocks",
    "compare": "analysis.comparison",
    "compile": "module",
    "context_parallel": "sharding.stack",
    "cost": "analysis.costs",
    "load": "dsl",
    "mask": "analysis.oracle",
    "merge": "module",
    "pack": "paging",
    "paged": "paging",
    "pairs": "analysis.costs",
    "parse": "dsl",
    "prefix_tree": "prefixes",
    "prepare": "runtime.batch",
    "reach": "analysis.influence",
    "reference": "analysis.oracle",
    "varlen": "module",
    "verify": "testing.verify",
}

__all__ = [
    "Attention",
    "Cache",
    "Layer",
    "Layout",
    "PatternError",
    "Stack",
    "attention",
    "block_mask",
    "build",
    "compare",
    "compile",
    "context_parallel",
    "cost",
    "load",
    "mask",
    "merge",
    "pack",
    "paged",
    "pairs",
    "parse",
    "prefix_tree",
    "prepare",
    "reach",
    "reference",
    "varlen",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return _installed_version()
    if name not in _HOMES:
        raise AttributeError(f"module 'attnspec' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"attnspec.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})


def _installed_version() -> str:
    from importlib import metadata  # it is slow to import

    try:
        return metadata.version("attnspec")
    except metadata.PackageNotFoundError:  # a checkout that runs through PYTHONPATH
        return "0+not.installed"


def _draw_in_notebook(pattern: Layout | Layer) -> str:
    from attnspec.drawing.markup import layout_html

    return layout_html(pattern if isinstance(pattern, Layout) else Layout((pattern,)))


# Jupyter's hook is set here, since the compiler may not import what draws.
Layer._repr_html_ = Layout._repr_html_ = _draw_in_notebook  # type: ignore[attr-defined]

migrations.install()
