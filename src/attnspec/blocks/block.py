"""One block: attention or a Mamba mixer, then an MLP, each behind a norm and added to its input.

The names of modules and parameters are those of saved checkpoints.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from attnspec import stored
from attnspec.blocks import mamba
from attnspec.blocks.history import History
from attnspec.blocks.rotary import Rotation
from attnspec.blocks.sizes import Sizes


def new_norm(sizes: Sizes) -> nn.RMSNorm:
    return nn.RMSNorm(sizes.d_model, eps=1e-6)


@stored.storable
class SwiGLU(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(sizes.d_model, sizes.d_ff, bias=False)
        self.up_proj = nn.Linear(sizes.d_model, sizes.d_ff, bias=False)
        self.down_proj = nn.Linear(sizes.d_ff, sizes.d_model, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


@stored.storable
class SelfAttention(nn.Module):
    """The projections around a compiled layer, which comes with each call as `attend`."""

    def __init__(self, sizes: Sizes, has_sinks: bool) -> None:
        super().__init__()
        self.head_dim = sizes.head_dim
        self.q_proj = nn.Linear(sizes.d_model, sizes.heads * sizes.head_dim, bias=False)
        self.k_proj = nn.Linear(sizes.d_model, sizes.kv_heads * sizes.head_dim, bias=False)
        self.v_proj = nn.Linear(sizes.d_model, sizes.kv_heads * sizes.head_dim, bias=False)
        self.o_proj = nn.Linear(sizes.heads * sizes.head_dim, sizes.d_model, bias=False)
        self.sink_logits = nn.Parameter(torch.zeros(sizes.heads)) if has_sinks else None

    def reset_parameters(self) -> None:
        if self.sink_logits is not None:
            nn.init.zeros_(self.sink_logits)

    def forward(self, hidden: Tensor, attend: Callable[..., Tensor], rotation: Rotation | None) -> Tensor:
        q, k, v = (
            projection(hidden).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if rotation is not None:
            q, k = rotation.apply(q), rotation.apply(k)
        return self.o_proj(attend(q, k, v, sink_logits=self.sink_logits).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, sizes: Sizes, mixer: nn.Module) -> None:
        super().__init__()
        self.mixer_norm = new_norm(sizes)
        self.mixer = mixer
        self.mlp_norm = new_norm(sizes)
        self.mlp = SwiGLU(sizes)

    def _finish(self, hidden: Tensor, mixed: Tensor) -> Tensor:
        hidden = hidden + mixed
        return hidden + self.mlp(self.mlp_norm(hidden))


@stored.storable
class AttentionBlock(Block):
    def __init__(self, sizes: Sizes, has_sinks: bool) -> None:
        super().__init__(sizes, SelfAttention(sizes, has_sinks))

    def forward(self, hidden: Tensor, attend: Callable[..., Tensor], rotation: Rotation | None) -> Tensor:
        return self._finish(hidden, self.mixer(self.mixer_norm(hidden), attend, rotation))


@stored.storable
class MambaBlock(Block):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes, mamba.new_mixer(sizes.d_model))

    def forward(self, hidden: Tensor, positions: Tensor | None, history: History | None) -> Tensor:
        normed = self.mixer_norm(hidden)
        if history is None or positions is None:
            return self._finish(hidden, mamba.mix(self.mixer, normed, positions))
        return self._finish(hidden, mamba.mix_cached(self.mixer, normed, positions, history))
