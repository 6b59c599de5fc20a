# mypy: allow-untyped-defs, allow-incomplete-defs
"""Device code that turns pairs into scores, in base 2, and drops some. `backends.scoring` defines both.

Values for pairs are (held, streamed). Where each held token has a list of its own they are (held, 1).
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnspec.backends import scoring
from attnspec.backends.triton.walk import LISTED

LOG2_E, LN_2 = tl.constexpr(math.log2(math.e)), tl.constexpr(math.log(2))
INFINITY = tl.constexpr(float("inf"))
_DROPOUT_SHIFT = tl.constexpr(32 - scoring.DROPOUT_BITS)


class Weighting(NamedTuple):
    """`Scoring` as kernels take it."""

    scale: Any
    factor: Any  # from a product to a score; with a softcap, to the argument of tanh
    cap: Any
    threshold: Any  # a float, since Triton would specialise on an integer
    gain: Any
    seed: Any
    slopes: Any
    query_positions: Any  # these three are (plan rows, slots)
    query_ordinals: Any
    key_positions: Any


@triton.jit
def products(held, streamed, V: tl.constexpr):
    """The dot product of each pair's rows."""
    if V.walk == LISTED:
        result = tl.sum(held.to(tl.float32) * streamed.to(tl.float32), 1, keep_dims=True)
    else:
        result = tl.dot(held, tl.trans(streamed), input_precision=V.precision)
    return result


@triton.jit
def add_weighted(total, weights, streamed, seen, V: tl.constexpr):
    """Add to each held token its pairs' rows of the streamed side, weighted."""
    if V.walk == LISTED:
        total += weights * streamed.to(tl.float32)
    elif not V.exact:
        total = _dot(weights, streamed, total, V)
    else:
        # The finite terms; then inf and -inf for those who see one. NaN counts as both.
        finite = tl.where(tl.abs(streamed) < INFINITY, streamed, 0.0).to(streamed.dtype)
        total = _dot(tl.where(seen, weights, 0.0), finite, total, V)
        rises, falls = (
            (~(streamed < INFINITY)).to(streamed.dtype),
            (~(streamed > -INFINITY)).to(streamed.dtype),
        )
        total += tl.where(_dot(seen, rises, None, V) > 0, INFINITY, 0.0)
        total -= tl.where(_dot(seen, falls, None, V) > 0, INFINITY, 0.0)
    return total


@triton.jit
def _dot(weights, rows, total, V: tl.constexpr):
    return tl.dot(weights.to(rows.dtype), rows, total, input_precision=V.precision)


@triton.jit
def load_streamed(start, visit, V: tl.constexpr):
    """A value for each token of the streamed side, shaped to broadcast over pairs."""
    pointers = start + visit.rows.first + visit.rows.slots
    values = tl.load(pointers) if visit.rows.valid is None else tl.load(pointers, visit.rows.valid, 0)
    return values[:, None] if V.walk == LISTED else values[None, :]


@triton.jit
def score(dots, weighting, sizes, program, visit, V: tl.constexpr):
    """Each pair's score, the softcap's derivative there, and whether dropout keeps it."""
    scores = dots * weighting.factor
    derivative, kept = 1.0, True
    if V.softcap:
        squashed = tanh(scores)
        scores, derivative = squashed * weighting.cap, 1.0 - squashed * squashed
    if V.alibi or V.dropout:
        queries, keys = program.row.to(tl.int64) * sizes.queries, program.row.to(tl.int64) * sizes.keys
        j = _of_tokens(weighting.key_positions + keys, program, visit, V.transpose, V)
        if V.alibi:
            i = _of_tokens(weighting.query_positions + queries, program, visit, not V.transpose, V)
            slope = tl.load(weighting.slopes + visit.head).to(tl.float32, bitcast=True)
            scores -= slope * tl.abs(i - j).to(tl.float32)
        if V.dropout:
            ordinal = _of_tokens(weighting.query_ordinals + queries, program, visit, not V.transpose, V)
            kept = _keeps(weighting, program.batch, visit.head, ordinal, j)
    return scores, derivative, kept


@triton.jit
def tanh(x):
    """Exact to float32's last digits near zero too, where a large cap puts every score."""
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    far = (1.0 - decay) / (1.0 + decay)
    square = x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, near, tl.where(x < 0, -far, far))


@triton.jit
def _of_tokens(start, program, visit, HELD: tl.constexpr, V: tl.constexpr):
    return tl.load(start + program.slots)[:, None] if HELD else load_streamed(start, visit, V)


@triton.jit
def _keeps(weighting, batch, head, ordinal, position):
    seed = tl.load(weighting.seed)
    stream = _mix(_mix((seed + batch).to(tl.uint32)) + head.to(tl.uint32))
    stream = _mix(_mix(stream + (seed >> 32).to(tl.uint32)) + ordinal.to(tl.uint32))
    draw = _mix(stream + position.to(tl.uint32) * 0x9E3779B9) >> _DROPOUT_SHIFT
    return draw.to(tl.int32) >= tl.cast(weighting.threshold, tl.int32)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)
