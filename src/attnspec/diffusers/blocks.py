"""Finds the modules of a diffusers transformer that take a pattern, for `patch.py`.

A model keeps its **blocks** in one or more `ModuleList`s, and each block is one layer of the pattern. Within
a block the pattern goes to the modules of self-attention over the **latents**, which are the image's or the
video's tokens. diffusers does not mark those, so names tell them from attention over text or audio.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import nn

# Lists of blocks that see no latents, or not all of them.
_SIDE_BLOCKS = re.compile(r"refiner|text|txt|audio|temporal")
# Modules within a block that attend to a sequence of their own, beside the latents'.
_SIDE_MODULES = re.compile(r"audio")


def find_blocks(model: nn.Module, list_names: Sequence[str] | None) -> list[list[str]]:
    """Returns the names of the modules of self-attention in each block that has any: [["blocks.0.attn1"], …].

    `list_names` says which lists of blocks to search, in order. None stands for all that see the latents.
    """
    lists = {name: child for name, child in model.named_children() if isinstance(child, nn.ModuleList)}
    if list_names is None:
        list_names = [name for name in lists if not _SIDE_BLOCKS.search(name)]
    elif isinstance(list_names, str) or len(set(list_names) & set(lists)) != len(list_names):
        raise ValueError(f"blocks is {list_names!r}; expected a list of different names out of {list(lists)}")
    blocks = [
        [
            f"{list_name}.{number}.{name}".removesuffix(".")  # a block may itself be the module
            for name, module in block.named_modules()
            if _is_self_attention(module) and not _SIDE_MODULES.search(name)
        ]
        for list_name in list_names
        for number, block in enumerate(lists[list_name])
    ]
    if not any(blocks):
        raise ValueError(f"{type(model).__name__} has no blocks with a processor of self-attention")
    return [modules for modules in blocks if modules]


def _is_self_attention(module: nn.Module) -> bool:
    return hasattr(module, "processor") and not getattr(module, "is_cross_attention", False)
