# mypy: allow-untyped-defs, allow-incomplete-defs
"""Device code for the arithmetic of one tile: its matrix products, its scores, and its dropout.

A program keeps a **held** tile, and **visits** tiles of the **streamed** side; `walk.py` defines `program`,
`visit` and the options `V`. Rows of Q, K and V come as tuples of **pieces**, each with some of the head's
columns. Values for pairs have the shape (held, streamed). In a LISTED walk each held token has a list of its
own, and meets one token a visit: there they are (held, 1), and no tensor core is used.

Dropout must keep the very pairs that `backends/rules.py` defines, so its hash is repeated here.
"""

import math
from types import ModuleType
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnspec.backends import rules
from attnspec.backends.triton.kernels.walk import COMPILED, LISTED, load_vector

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
INFINITY = tl.constexpr(float("inf"))
_DROPOUT_SHIFT = tl.constexpr(32 - rules.DROPOUT_BITS)

# `generate.py` fills it. Kernels find a function here by its name, so that a `Variant` stays plain data.
generated = ModuleType("attnspec_generated")


class Weighting(NamedTuple):
    """What turns products into weights: a call's `Scoring`, in the form that kernels take."""

    scale: float
    factor: float  # from a product to a linear score in base 2, or else to the `qk` of the score's function
    threshold: float  # dropout keeps draws from here up. A float, since Triton would specialise on an integer
    gain: float  # on the weights that dropout keeps
    # For dropout's hash. The last two are (plan rows, slots).
    seed: Tensor | None = None
    query_ordinals: Tensor | None = None
    key_positions: Tensor | None = None
    # For a score's function.
    cap: float | None = None  # the softcap
    first: int | None = None  # `Scoring.first_query`, from `encode_unspecialized`
    tables: tuple[Any, ...] | None = None  # an `operations.Input` for each
    query_vectors: Tensor | None = None  # integers for each token, as (plan rows, vectors, slots)
    key_vectors: Tensor | None = None


@triton.jit
def products(held, streamed, V: tl.constexpr):
    """Returns the dot product of each held row with each streamed one, such as Q·Kᵀ, in float32."""
    result = None
    for piece in tl.static_range(len(held)):
        if V.walk == LISTED:
            more = tl.sum(held[piece].to(tl.float32) * streamed[piece].to(tl.float32), 1, keep_dims=True)
            result = more if piece == 0 else result + more
        elif COMPILED:
            result = tl.dot(held[piece], tl.trans(streamed[piece]), result, input_precision=V.precision)
        else:  # BLAS would sum a pair in another order for each place in a tile, as no GPU does
            more = tl.dot(
                held[piece].to(tl.float64), tl.trans(streamed[piece]).to(tl.float64), out_dtype=tl.float64
            ).to(tl.float32)
            result = more if piece == 0 else result + more
    return result


@triton.jit
def add_weighted(total, weights, streamed, seen, V: tl.constexpr):
    """Returns `total + weights @ streamed`, such as the output so far plus P·V, piece by piece."""
    result = ()
    for piece in tl.static_range(len(total)):
        result += (_add_piece(total[piece], weights, streamed[piece], seen, V),)  # type: ignore[assignment]
    return result


@triton.jit
def _add_piece(total, weights, streamed, seen, V: tl.constexpr):
    """Returns `total + weights @ streamed` for one piece.

    With `V.exact`, an inf or NaN in `streamed` reaches only the rows that have `seen` it. A plain product
    would spread it to all, since 0 * inf is NaN.
    """
    if V.walk == LISTED:
        terms = tl.where(seen, weights, 0.0) * streamed.to(tl.float32)
        total += tl.where(seen, terms, 0.0) if V.hides else terms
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
    """Returns `total + weights @ rows`, with the weights rounded to the rows' dtype."""
    return tl.dot(weights.to(rows.dtype), rows, total, input_precision=V.precision)


@triton.jit
def load_streamed(start, visit, V: tl.constexpr):
    """Loads a vector's value for each token of the streamed tile, shaped to broadcast over pairs."""
    pointers = start + visit.rows.first + visit.rows.slots
    values = load_vector(pointers, visit.rows.valid, V)
    return values[:, None] if V.walk == LISTED else values[None, :]


@triton.jit
def rounded_product(a, b):
    """Returns `a * b`, rounded. A plain product could be fused with a later sum, and so not be."""
    return tl.fma(a, b, 0.0)


@triton.jit
def score(dots, weighting, sizes, program, visit, V: tl.constexpr):
    """Returns each pair's score from its product, and the factor that takes it to base 2.

    A linear score is left as the bare product, with the scale in that factor.
    """
    if V.linear:
        scores, to_base_2 = dots, weighting.factor
    else:
        scores, to_base_2 = getattr(generated, V.score)(dots, weighting, sizes, program, visit, V), LOG2_E
    return scores, to_base_2


@triton.jit
def survivors(weighting, sizes, program, visit, V: tl.constexpr):
    """Returns which pairs of the tile dropout keeps."""
    queries, keys = program.row.to(tl.int64) * sizes.queries, program.row.to(tl.int64) * sizes.keys
    position = of_tokens(weighting.key_positions + keys, program, visit, V.transpose, V)
    ordinal = of_tokens(weighting.query_ordinals + queries, program, visit, not V.transpose, V)
    return _keeps(weighting, program.batch, visit.head, ordinal, position)


@triton.jit
def of_tokens(start, program, visit, HELD: tl.constexpr, V: tl.constexpr):
    """Loads a vector's value for each HELD token, or else each streamed one, to broadcast over pairs."""
    return tl.load(start + program.slots)[:, None] if HELD else load_streamed(start, visit, V)


@triton.jit
def _keeps(weighting, batch, head, ordinal, position):
    """Returns whether dropout keeps a pair, from a hash of the seed, batch row, head, query and key."""
    seed = tl.load(weighting.seed)
    stream = _mix(_mix((seed + batch).to(tl.uint32)) + head.to(tl.uint32))
    stream = _mix(_mix(stream + (seed >> 32).to(tl.uint32)) + ordinal.to(tl.uint32))
    draw = _mix(stream + position.to(tl.uint32) * 0x9E3779B9) >> _DROPOUT_SHIFT
    return draw.to(tl.int32) >= tl.cast(weighting.threshold, tl.int32)


@triton.jit
def _mix(x):
    """Scrambles 32 bits, as one round of the hash."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)
