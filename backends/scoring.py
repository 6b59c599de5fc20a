"""The definitions of ALiBi's slopes and of dropout, which every backend follows. They need no torch.

Dropout stores no mask. Whether a pair is kept is a hash of a seed and the pair's place, so backward and
every backend can compute it again, and a token's result does not depend on the padding beside it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    """Whether dropout keeps a pair, from the query's batch row, head and ordinal and the key's position.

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
