"""A layer's arguments once they are checked and settled against its file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnspec import op
from attnspec.backends import arguments
from attnspec.compiler.batch import match_inputs
from attnspec.compiler.layout import Layer
from attnspec.runtime import dispatch


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    attention_mask: Tensor | None
    document_ids: Tensor | None
    inputs: dict[str, Tensor]  # those that the layer reads, sorted by name
    sink_logits: Tensor | None
    scale: float | None
    softcap: float
    dropout_p: float
    backend: str

    @property
    def is_bare(self) -> bool:
        """Whether it brings nothing but q, k, v and a scale."""
        no_tensors = self.attention_mask is None and self.document_ids is None and self.sink_logits is None
        return no_tensors and not (self.inputs or self.softcap or self.dropout_p)


def read_call(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any = None,
    document_ids: Any = None,
    inputs: Mapping[str, Any] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: Any = None,
    dropout_p: float = 0.0,
) -> Call:
    """`module` is the `Attention` that was called."""
    layer: Layer = module.layer
    if layer.pattern is None:
        raise ValueError(f"layer {layer.number} is a mamba layer: it takes no q, k, v. See attnspec.build")
    device = "cpu" if not isinstance(q, Tensor) or q.is_cpu or q.is_meta else q.device.type
    if torch.is_autocast_enabled(device):
        q, k, v = (_autocast(x, torch.get_autocast_dtype(device)) for x in (q, k, v))
    dispatch.check_tensors(q, k, v)
    arguments.check_dropout(dropout_p)
    sinks = as_tensor(sink_logits)
    op.refuse_other_derivatives(q, k, v, sinks)
    given = {}
    if inputs is not None or module.input_names:
        given = {name: as_tensor(x) for name, x in match_inputs(layer, module.input_names, inputs).items()}
    return Call(
        q,
        k,
        v,
        as_tensor(attention_mask),
        as_tensor(document_ids),
        given,
        sinks,
        arguments.settle_scale(layer.options, scale),
        arguments.settle_softcap(layer.options, softcap),
        float(dropout_p) if module.training else 0.0,
        module.backend,
    )


def _autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As SDPA casts: every float but float64."""
    return x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64 else x


def as_tensor(value: Any) -> Any:
    """A tensor or None as it is; anything else on the host, whatever the default device."""
    return value if value is None or isinstance(value, Tensor) else torch.as_tensor(value, device="cpu")
