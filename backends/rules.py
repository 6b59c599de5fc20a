"""What a call's arguments may be, and what ALiBi and dropout mean: the rules that every backend follows.

The torch layers and the numpy reference both use them, so they need no torch, and give the same errors.
Each check raises ValueError with the cause.

Dropout stores no mask. Whether a pair is kept is a hash of a seed and the pair's place, so backward and
every backend can compute it again, and a token's result does not depend on the padding beside it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnspec.compiler.layout import Options

MAX_HEAD_DIM = 576  # of the cpu and triton kernels
DROPOUT_BITS = 24


def alibi_slopes(heads: int) -> NDArray[np.float64]:
    """Returns the ALiBi paper's slope for each head.

    Heads past a power of two take every other slope of the next power.

    >>> alibi_slopes(3).tolist()
    [0.0625, 0.00390625, 0.25]
    """
    power = 1 << max(heads.bit_length() - 1, 0)
    exponents = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    return 2.0 ** (-8 * exponents[:heads] / power)


def dropout_threshold(dropout_p: float) -> int:
    """Returns the number below which a hash of `DROPOUT_BITS` bits drops its pair."""
    return round(dropout_p * 2**DROPOUT_BITS)


def dropout_gain(dropout_p: float) -> float:
    """Returns what a kept weight is multiplied by."""
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def dropout_keeps(seed: Any, dropout_p: float, row: Any, head: Any, ordinal: Any, position: Any) -> Any:
    """Returns whether dropout keeps a pair, by its query's row, head and ordinal and its key's position.

    The arguments are int64 numpy arrays or torch tensors that broadcast; `seed` is in [0, 2**63).
    Kernels compute the same in wrapping 32-bit arithmetic.
    """
    stream = _mix(_mix(_mix(_mix(seed + row) + head) + (seed >> 32)) + ordinal)
    return _mix(stream + position * 0x9E3779B9) >> (32 - DROPOUT_BITS) >= dropout_threshold(dropout_p)


def _mix(x: Any) -> Any:
    """Returns a 32-bit hash of the low 32 bits of `x`."""
    # Both multipliers are below 2**31, so no product leaves int64.
    x = x & 0xFFFFFFFF
    x = (x ^ (x >> 16)) * 0x21F0AAAD & 0xFFFFFFFF
    x = (x ^ (x >> 15)) * 0x735A2D97 & 0xFFFFFFFF
    return x ^ (x >> 15)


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


def settle_options(
    options: Options, scale: float | None, softcap: float | None
) -> tuple[float | None, float]:
    """Returns the scale and the softcap that the file or the call gives. Without one, they are None and 0."""
    scale = options.scale if scale is None else _agreed("scale", options.scale, scale)
    softcap = options.softcap if softcap is None else _agreed("softcap", options.softcap, softcap)
    if softcap is not None and not 1e-20 <= softcap <= 1e20:  # kernels divide by it in float32
        raise ValueError(
            f"softcap is {softcap}; expected a positive number from 1e-20 to 1e20, or None for no cap"
        )
    return scale, softcap or 0.0


def _agreed(name: str, declared: float | None, value: float) -> float:
    """Returns the call's `value` as a float. It must agree with what the file has `declared`, if anything."""
    if not isinstance(value, (int, float)) and getattr(value, "requires_grad", False):
        raise TypeError(f"{name} must be a number; a tensor would get no gradient")
    value = float(value)
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} is {value}; expected a finite number")
    # The tolerance lets 1 / sqrt(d) agree with d ** -0.5.
    if declared is not None and abs(declared - value) > 1e-12 * abs(declared):
        raise ValueError(f"the pattern says {name}={declared}, but the call says {name}={value}")
    return value
