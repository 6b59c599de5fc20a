"""Rounds k and v as `key_bits` and `value_bits` say, in an op whose gradient passes straight through.

`backends/rounding.py` defines the rounding. Exported programs store the op's name and schema.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attnspec.backends import registry
from attnspec.backends.packing import unpack
from attnspec.runtime import tracing

torch.library.define("attnspec::rounded", "(Tensor x, int bits, str backend) -> Tensor")


def rounded(x: Tensor, bits: int | None, backend: str) -> Tensor:
    """Returns k or v as a layer with those bits attends to it. With None, that is the tensor itself."""
    if not bits:
        return x
    if tracing.is_transformed():
        return _Rounded.apply(x, bits, backend)
    if tracing.needs_dispatcher(x):
        return torch.ops.attnspec.rounded(x, bits, backend)
    return _rounded(x, bits, backend)


def packed(x: Tensor, bits: int | None, backend: str) -> Tensor:
    """Returns k or v as a cache keeps it: packed rows of bytes, or with None the tensor itself."""
    return registry.choose_backend(backend, x, x).pack(x.detach().resolve_neg(), bits) if bits else x


def _rounded(x: Tensor, bits: int, backend: str) -> Tensor:
    if in_one_pass := getattr(registry.choose_backend(backend, x, x), "rounded", None):
        return in_one_pass(x.detach().resolve_neg(), bits)
    return unpack(packed(x, bits, backend), bits, x.shape[3], x.dtype)


def _straight_through(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return grad, None, None


torch.library.impl("attnspec::rounded", "default", _rounded)
torch.library.register_fake("attnspec::rounded", lambda x, bits, backend: x.new_empty(x.shape))
torch.library.register_autograd("attnspec::rounded", _straight_through)


class _Rounded(torch.autograd.Function):
    """The op under `torch.func`, which cannot use an autograd that is registered."""

    @staticmethod
    def forward(x: Tensor, bits: int, backend: str) -> Tensor:
        return torch.ops.attnspec.rounded(x, bits, backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Saves nothing, since the gradient needs nothing."""

    backward = staticmethod(_straight_through)

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, bits: int, backend: str) -> tuple[Tensor, int]:
        samples = x.movedim(in_dims[0], 0)
        return _Rounded.apply(samples.flatten(0, 1), bits, backend).view(samples.shape), 0
