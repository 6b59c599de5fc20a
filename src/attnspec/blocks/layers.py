"""The parts of a built model, which `model.py` stacks and calls.

A **block** is a mixer and then an MLP, each behind an RMSNorm and added to its input, as in Llama. The
**mixer** is what moves information between tokens: attention with rotary positions, or Mamba.
Hidden states are (batch, length, d_model) throughout.

The names of modules and parameters here are those of users' checkpoints, and must not change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from attnspec import stored
from attnspec.extras import require
from attnspec.runtime.cache import History

Attend = Callable[..., Tensor]  # a compiled layer with the call's batch and cache bound: it takes q, k and v


@stored.storable
class BlockSizes(NamedTuple):
    """The sizes that all blocks of a model share."""

    d_model: int
    heads: int
    kv_heads: int
    head_dim: int
    d_ff: int  # the MLP's inner width


class Rotation(NamedTuple):
    """Rotary position embeddings: the angle of each position at each frequency.

    With `f` frequencies, channel `c` rotates with channel `c + f`, as in Llama. Any further channels stay.
    """

    cos: Tensor  # (batch or 1, 1, length, frequencies)
    sin: Tensor

    @staticmethod
    def at(positions: Tensor, head_dim: int, base: float, dtype: torch.dtype) -> Rotation:
        """Returns the rotation of `positions`, (batch or 1, length), with the usual frequencies."""
        channels = torch.arange(0, head_dim, 2, dtype=_angle_dtype(positions), device=positions.device)
        return Rotation.with_frequencies(positions, base ** -(channels / head_dim), dtype)

    @staticmethod
    def with_frequencies(positions: Tensor, frequencies: Tensor, dtype: torch.dtype) -> Rotation:
        """Returns the rotation of `positions` for tensors of `dtype`. It is in float32 at least."""
        angles = positions[:, None, :, None] * frequencies.to(positions.device, _angle_dtype(positions))
        dtype = torch.promote_types(dtype, torch.float32)
        return Rotation(angles.cos().to(dtype), angles.sin().to(dtype))

    def apply(self, heads: Tensor) -> Tensor:
        """Returns q or k, (batch, heads, length, head_dim), rotated."""
        half = self.cos.shape[-1]
        x, y, rest = heads.split([half, half, heads.shape[-1] - 2 * half], -1)
        rotated = torch.cat([x * self.cos - y * self.sin, y * self.cos + x * self.sin, rest], -1)
        return rotated.to(heads.dtype)


def _angle_dtype(positions: Tensor) -> torch.dtype:
    # In float32 an angle is off by 0.06 at a million tokens. Apple's GPUs have nothing wider.
    return torch.float32 if positions.device.type == "mps" else torch.float64


def new_norm(sizes: BlockSizes) -> nn.RMSNorm:
    return nn.RMSNorm(sizes.d_model, eps=1e-6)


@stored.storable
class SwiGLU(nn.Module):
    """The gated MLP of Llama."""

    def __init__(self, sizes: BlockSizes) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(sizes.d_model, sizes.d_ff, bias=False)
        self.up_proj = nn.Linear(sizes.d_model, sizes.d_ff, bias=False)
        self.down_proj = nn.Linear(sizes.d_ff, sizes.d_model, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


@stored.storable
class SelfAttention(nn.Module):
    """The projections around a compiled layer. The layer comes with each call, as `attend`."""

    def __init__(self, sizes: BlockSizes, has_sinks: bool) -> None:
        super().__init__()
        self.head_dim = sizes.head_dim
        self.q_proj = nn.Linear(sizes.d_model, sizes.heads * sizes.head_dim, bias=False)
        self.k_proj = nn.Linear(sizes.d_model, sizes.kv_heads * sizes.head_dim, bias=False)
        self.v_proj = nn.Linear(sizes.d_model, sizes.kv_heads * sizes.head_dim, bias=False)
        self.o_proj = nn.Linear(sizes.heads * sizes.head_dim, sizes.d_model, bias=False)
        self.sink_logits = nn.Parameter(torch.zeros(sizes.heads)) if has_sinks else None

    def reset_parameters(self) -> None:
        """Initialises the sink logits, as a model that was built on the meta device needs."""
        if self.sink_logits is not None:
            nn.init.zeros_(self.sink_logits)

    def forward(self, hidden: Tensor, attend: Attend, rotation: Rotation | None) -> Tensor:
        q, k, v = (
            projection(hidden).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if rotation is not None:
            q = rotation.apply(q)
            k = rotation.apply(k)
        out = attend(q, k, v, sink_logits=self.sink_logits)
        return self.o_proj(out.transpose(1, 2).flatten(2))


class ResidualBlock(nn.Module):
    """What both kinds of block hold. A subclass runs its mixer, and `_finish` does the rest."""

    def __init__(self, sizes: BlockSizes, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer_norm = new_norm(sizes)
        self.mixer = mixer
        self.mlp_norm = new_norm(sizes)
        self.mlp = SwiGLU(sizes)

    def _finish(self, hidden: Tensor, mixed: Tensor) -> Tensor:
        """Returns the block's output, from its input and its mixer's output."""
        hidden = hidden + mixed
        return hidden + self.mlp(self.mlp_norm(hidden))


@stored.storable
class AttentionBlock(ResidualBlock):
    """A block whose mixer is attention."""

    def __init__(self, sizes: BlockSizes, has_sinks: bool) -> None:
        super().__init__(sizes, SelfAttention(sizes, has_sinks))

    def forward(self, hidden: Tensor, attend: Attend, rotation: Rotation | None) -> Tensor:
        return self._finish(hidden, self.mixer(self.mixer_norm(hidden), attend, rotation))


@stored.storable
class MambaBlock(ResidualBlock):
    """A block whose mixer is Mamba. It imports `mamba.py` late, since that needs transformers."""

    def __init__(self, sizes: BlockSizes) -> None:
        require("transformers")
        from attnspec.blocks import mamba

        super().__init__(sizes, mamba.ResettableMambaMixer(sizes.d_model))

    def forward(self, hidden: Tensor, positions: Tensor | None, history: History | None) -> Tensor:
        """`positions` is as for `mamba.mix`. A cached call brings `history`, which it advances."""
        from attnspec.blocks import mamba

        normed = self.mixer_norm(hidden)
        if history is None or positions is None:
            return self._finish(hidden, mamba.mix(self.mixer, normed, positions))
        return self._finish(hidden, mamba.mix_cached(self.mixer, normed, positions, history))
