"""Rotary position embeddings."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """Channel `c` rotates with channel `c + frequencies`, as in Llama. Any further channels stay."""

    cos: Tensor  # (batch or 1, 1, length, frequencies)
    sin: Tensor

    @staticmethod
    def at(positions: Tensor, head_dim: int, base: float, dtype: torch.dtype) -> Rotation:
        """For `positions` (batch or 1, length), with the usual frequencies."""
        exponents = torch.arange(0, head_dim, 2, dtype=_widest(positions), device=positions.device) / head_dim
        return Rotation.with_frequencies(positions, base**-exponents, dtype)

    @staticmethod
    def with_frequencies(positions: Tensor, frequencies: Tensor, dtype: torch.dtype) -> Rotation:
        angles = positions[:, None, :, None] * frequencies.to(positions.device, _widest(positions))
        dtype = torch.promote_types(dtype, torch.float32)
        return Rotation(angles.cos().to(dtype), angles.sin().to(dtype))

    def apply(self, x: Tensor) -> Tensor:
        half = self.cos.shape[-1]
        a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin, rest], -1).to(x.dtype)


def _widest(like: Tensor) -> torch.dtype:
    # In float32 an angle is off by 0.06 at a million tokens. Apple's GPUs have nothing wider.
    return torch.float32 if like.device.type == "mps" else torch.float64
