"""A trainable stack of blocks, straight from a pattern file."""

from __future__ import annotations

from collections.abc import Sequence

from attnspec import module
from attnspec.blocks.model import Blocks
from attnspec.blocks.sizes import settle_sizes
from attnspec.compiler.layout import Layer, Layout

__all__ = ["Blocks", "build"]


def build(
    layout: Layout | Layer | str,
    d_model: int | None = None,
    heads: int | None = None,
    *,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    d_ff: int | None = None,
    rotary: bool | Sequence[bool] = True,
    rotary_base: float = 10_000.0,
    dropout_p: float = 0.0,
    backend: str | Sequence[str] = "auto",
    layers: int | None = None,
) -> Blocks:
    """A block for each layer: hidden states (batch, length, d_model) in, and the same out.

    Sizes default to the file's `model` line. `rotary` is one switch, or one for each layer.
    `dropout_p` is attention dropout; `backend` and `layers` are as for `attnspec.compile`.
    """
    stack = module.compile(layout, backend, layers)
    if stack.layout.cross:
        raise ValueError("build's blocks attend within one sequence, and a `cross` file has two: use compile")
    sizes = settle_sizes(stack.layout, d_model, heads, kv_heads, head_dim, d_ff)
    switches = list(rotary) if isinstance(rotary, Sequence) else [rotary] * len(stack)
    if len(switches) != len(stack) or any(switch not in (True, False) for switch in switches):
        raise ValueError(f"rotary is {rotary!r}; expected True, False, or a list of {len(stack)} of them")
    return Blocks(stack, sizes, switches, rotary_base, dropout_p)
