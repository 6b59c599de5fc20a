"""Checks of a call's shapes and numbers: q, k and v, sink logits, dropout, the scale and the softcap.

The torch layers and the numpy reference both use them, so they need no torch, and give the same errors.
Each raises ValueError with the cause.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from attnspec.compiler.layout import Options

MAX_HEAD_DIM = 576  # of the cpu and triton kernels


def check_shapes(q: Sequence[int], k: Sequence[int], v: Sequence[int]) -> None:
    """Raises unless these are the shapes of a q, a k and a v that can attend together."""
    if len(q) != 4 or len(k) != 4 or len(v) != 4:
        problem = "each must be (batch, heads, length, head_dim)"
    elif q[0] != k[0] or q[0] != v[0]:
        problem = "their batch sizes must be equal"
    elif k[1] != v[1] or k[2] != v[2]:
        problem = "k and v must have the same heads and length"
    elif k[1] == 0 or q[1] % k[1] != 0:
        problem = (
            f"the {k[1]} KV heads must divide the {q[1]} query heads (the order is batch, heads, length)"
        )
    elif q[3] != k[3]:
        problem = "q and k must have the same head size"
    elif q[3] < 1 or v[3] < 1:
        problem = "head sizes must be at least 1"
    else:
        return
    raise ValueError(f"got q {tuple(q)}, k {tuple(k)} and v {tuple(v)}: {problem}")


def check_sink_logits(options: Options, shape: Sequence[int] | None, heads: int) -> None:
    """Raises unless there is a sink logit for each head, or none where the layer declares none."""
    if shape is None and options.sink_logits:
        raise ValueError(f"this layer is declared `with sink_logits`: pass sink_logits of shape ({heads},)")
    if shape is not None and tuple(shape) != (heads,):
        raise ValueError(
            f"sink_logits has shape {tuple(shape)}; expected one for each query head, ({heads},)"
        )


def check_dropout(dropout_p: float) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; expected a probability from 0 to 1")


def settle_scale(options: Options, scale: float | None) -> float | None:
    """Returns the scale that the file or the call gives, or None for the default."""
    return _settle("scale", options.scale, scale)


def settle_softcap(options: Options, softcap: float | None) -> float:
    """Returns the softcap that the file or the call gives, or 0 for none."""
    softcap = _settle("softcap", options.softcap, softcap)
    if softcap is not None and not 1e-20 <= softcap <= 1e20:  # kernels divide by it in float32
        raise ValueError(
            f"softcap is {softcap}; expected a positive number from 1e-20 to 1e20, or None for no cap"
        )
    return softcap or 0.0


def _settle(name: str, declared: float | None, given: float | None) -> float | None:
    """Returns the value that the file has `declared` or the call has `given`. If both have one, they must
    agree.
    """
    if given is None:
        return declared
    if not isinstance(given, (int, float)) and getattr(given, "requires_grad", False):
        raise TypeError(f"{name} must be a number; a tensor would get no gradient")
    given = float(given)
    if not -math.inf < given < math.inf:
        raise ValueError(f"{name} is {given}; expected a finite number")
    # The tolerance lets 1 / sqrt(d) agree with d ** -0.5.
    if declared is not None and abs(declared - given) > 1e-12 * abs(declared):
        raise ValueError(f"the pattern says {name}={declared}, but the call says {name}={given}")
    return given
