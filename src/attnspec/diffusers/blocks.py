"""Finds a model's blocks, and in them the modules of self-attention over the latents."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import nn

# Lists of blocks that see no latents, or not all of them.
_SIDE_BLOCKS = re.compile(r"refiner|text|txt|audio|temporal")
# Modules within a block that attend to a sequence of their own, beside the latents'.
_SIDE_MODULES = re.compile(r"audio")


def find_blocks(model: nn.Module, names: Sequence[str] | None) -> list[list[str]]:
    """For each block that has any, the names of its modules of self-attention."""
    lists = {name: part for name, part in model.named_children() if isinstance(part, nn.ModuleList)}
    if names is None:
        names = [name for name in lists if not _SIDE_BLOCKS.search(name)]
    elif isinstance(names, str) or len(set(names) & set(lists)) != len(names):
        raise ValueError(f"blocks is {names!r}; expected a list of different names out of {list(lists)}")
    blocks = [
        [
            f"{list_name}.{number}.{name}".removesuffix(".")
            for name, module in block.named_modules()
            if _is_self_attention(module) and not _SIDE_MODULES.search(name)
        ]
        for list_name in names
        for number, block in enumerate(lists[list_name])
    ]
    if not any(blocks):
        raise ValueError(f"{type(model).__name__} has no blocks with a processor of self-attention")
    return [modules for modules in blocks if modules]


def _is_self_attention(module: nn.Module) -> bool:
    return hasattr(module, "processor") and not getattr(module, "is_cross_attention", False)
