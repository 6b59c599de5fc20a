# mypy: allow-untyped-defs, allow-incomplete-defs
"""Device code that masks an edge tile: one in which only some pairs of a query and a key are seen.

Values for pairs have the shape (held, streamed): the tokens that the program keeps, by those of the tile that
it visits. `walk.py` defines `program`, `visit` and the options `V`. A **place** is a token's index in the
order in which the plan lists its side. The plan says which pairs are seen in one of three ways:

- **Intervals:** each query has one or more `(lo, hi)`, and sees the keys at places `lo <= key < hi`.
- **Bands:** each key is a point and each query a box, in a few dimensions, as for a window on an image.
- **Bits:** each query has one interval, and a bit for each key in it. In a stencil, all share their bits.

Call these functions after the tile's products: before them, their results would hold registers meanwhile.
"""

import triton
import triton.language as tl

from attnspec.backends.triton import fields
from attnspec.backends.triton.kernels.operations import like_pairs
from attnspec.backends.triton.kernels.walk import COMPILED, load_vector, repeat

NEG_INF = tl.constexpr(float("-inf"))


@triton.jit
def hide_unseen(values, program, visit, V: tl.constexpr):
    """Returns the values, with -inf for the pairs that are not seen. A full tile's are unchanged."""
    if visit.edge is None:
        if visit.seen is not None:
            values = tl.where(visit.seen, values, NEG_INF)
    elif V.band_words:
        values = _keep_if(values, _outside_bands(program, visit.rows, V), True)
    elif V.masked:
        values = tl.where(_in_bit_mask(program, visit.edge, V), values, NEG_INF)
    elif V.transpose:
        values = _keep_for_keys(values, program, visit, V)
    elif visit.intervals is not None:
        values = _keep_if(values, _in_intervals(program, visit, V), False)
    else:
        values = _keep_if(values, _in_interval(values, program, visit.edge, V), False)
    return values


@triton.jit
def seen_pairs(program, visit, V: tl.constexpr):
    """Returns whether each pair of the tile is seen, or just True if the tile is full."""
    seen = True if visit.seen is None else visit.seen
    if visit.edge is not None:
        seen = hide_unseen(tl.full((V.held, V.streamed), 0.0, tl.float32), program, visit, V) == 0
    return seen


# In plain Triton, LLVM packs these conditions into words and unpacks them, at several instructions a pair.
@triton.jit
def _keep_if(values, word, ZERO: tl.constexpr):
    """Keeps the values where the word is zero, if ZERO, or else where it is not. The others become -inf."""
    if not COMPILED:
        kept = tl.where((word == 0) == ZERO, values, NEG_INF)
    else:
        test: tl.constexpr = "setp.eq.b32 p, $2, 0;" if ZERO else "setp.ne.b32 p, $2, 0;"
        kept = tl.inline_asm_elementwise(_selecting(test), "=f,f,r", [values, word], tl.float32, True, 1)
    return kept


@triton.jit
def _keep_between(values, lo, key, hi, others):
    """Returns `values` where `lo <= key < hi`, and `others` elsewhere."""
    if not COMPILED:
        kept = tl.where((lo <= key) & (key < hi), values, others)
    else:
        kept = tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.le.s32 p, $3, $4; setp.lt.and.s32 p, $4, $5, p; selp.f32 $0, $1, $2, p; }",
            "=f,f,f,r,r,r",
            [values, others, lo, key, hi],
            tl.float32,
            True,
            1,
        )
    return kept


@triton.constexpr_function
def _selecting(test):
    """Returns PTX that gives its first operand if `test` sets the predicate `p`, and else -inf."""
    return "{ .reg .pred p; " + test + " selp.f32 $0, $1, 0fFF800000, p; }"  # that number is -inf


@triton.jit
def _keep_for_keys(values, program, visit, V: tl.constexpr):
    """Masks by intervals where the program holds keys, by comparing each key with each query's ends.

    A thread then has few keys and many queries, so turning intervals into bits would not pay.
    """
    places, keys = visit.edge.start + tl.arange(0, V.streamed), program.places[:, None]
    bounds, real = _pairs(visit.edge.bounds) + places, places < visit.edge.stop
    lo, hi = _ends(load_vector(bounds, real, V)[None, :])
    kept = _keep_between(values, lo, keys, hi, tl.full(values.shape, NEG_INF, tl.float32))
    if visit.intervals is not None:
        stride = tl.load(program.record + fields.INTERVAL_WORDS) // 2
        if visit.intervals > 1:  # a loop right inside the loop over tiles would stop its pipeline
            for more in repeat(visit.intervals - 1, num_stages=1, disable_licm=True):
                lo, hi = _ends(load_vector(bounds + (more + 1) * stride, real, V)[None, :])
                kept = _keep_between(values, lo, keys, hi, kept)
    return kept


@triton.jit
def _outside_bands(program, rows, V: tl.constexpr):
    """Returns a word for each pair, which is zero just if the key's point lies in the query's box.

    `schedule.pack_bands` puts several dimensions into a word, each with a guard bit on top. `point + lo` sets
    the guard if the point has reached the box's start, and `point + hi` if it has reached its end.
    """
    table, record = program.table, program.record
    held = table + tl.load(record + fields.HELD_BANDS)
    streamed = table + tl.load(record + fields.STREAMED_BANDS)
    outside = tl.full((V.held, V.streamed), 0, tl.int32)
    words: tl.constexpr = V.band_words  # Triton 3.6 takes no field as the bound
    for word in tl.static_range(words):
        guards = tl.load(table + tl.load(record + fields.GUARDS) + word)
        if V.transpose:
            point = tl.load(held + words * program.places + word)[:, None]
            box = streamed + 2 * (words * rows.slots + word)
            lo, hi = _ends(load_vector(_pairs(box), rows.valid, V)[None, :])
        else:
            point = load_vector(streamed + words * rows.slots + word, rows.valid, V, ~guards)[None, :]
            box = held + 2 * (words * program.places + word)
            lo, hi = tl.load(box)[:, None], tl.load(box + 1)[:, None]
        outside |= (~(point + lo) | (point + hi)) & guards
    return outside


@triton.jit
def _pairs(bounds):
    """Casts a pointer to int32 `(lo, hi)` pairs to one to int64, so that both ends come in one load."""
    return bounds.to(tl.pointer_type(tl.int64))


@triton.jit
def _ends(pair):
    """Splits an int64 that was loaded through `_pairs` into `lo` and `hi`."""
    return pair.to(tl.int32), (pair >> 32).to(tl.int32)


@triton.jit
def _in_interval(values, program, edge, V: tl.constexpr):
    """Returns a word for each pair, which is not zero just if the key is in the query's one interval.

    The interval becomes a bit for each key. On tensor cores a thread's keys differ only in `bit`, which is a
    constant to it. So it makes one mask for each of its queries, and one instruction tests several bits. Any
    other layout gives the same result, and only takes longer.
    """
    lo, hi = _ends(like_pairs(tl.load(_pairs(edge.bounds) + program.places)[:, None], values))
    key = tl.arange(0, V.streamed)[None, :]
    # Bits 1 and 2 of a key's column pick its thread. The other four of the low six vary within a thread.
    bit, first = key & 0b111001, edge.start + (key & ~0b111001)
    count = tl.maximum(tl.minimum(edge.stop - first, 63), 0)
    bits = _bits_from(lo - first, count) & ~_bits_from(hi - first, count)
    return _bit(bits, bit)


@triton.jit
def _bit(bits, number):
    """Returns a word that is not zero if that bit of the 64 is set. Only the number's last six bits count."""
    return tl.where(number & 32 == 0, bits.to(tl.int32), (bits >> 32).to(tl.int32)) & (1 << (number & 31))


@triton.jit
def _bits_from(first, most):
    """Returns 64 bits of which those from `first` up are set, after `first` is clamped to [0, most]."""
    return tl.full((1, 1), -1, tl.int64) << tl.minimum(tl.maximum(first, 0), most).to(tl.int64)


@triton.jit
def _in_intervals(program, visit, V: tl.constexpr):
    """Returns a word for each pair, which is not zero just if the key is in one of the query's intervals.

    They become one bit for each key, so a pair has one test however many they are.
    """
    edge, key = visit.edge, tl.arange(0, V.streamed)[None, :]
    bounds, stride = (
        _pairs(edge.bounds) + program.places,
        tl.load(program.record + fields.INTERVAL_WORDS) // 2,
    )
    picked = None
    for word in tl.static_range((V.streamed + 63) // 64):
        bits = _as_bits(bounds, edge.start + 64 * word, edge.stop)
        if visit.intervals > 1:  # as in `_keep_for_keys`
            for more in repeat(visit.intervals - 1, num_stages=1, disable_licm=True):
                bits |= _as_bits(bounds + (more + 1) * stride, edge.start + 64 * word, edge.stop)
        picked = bits[:, None] if word == 0 else tl.where(key >= 64 * word, bits[:, None], picked)
    return _bit(picked, key)


@triton.jit
def _as_bits(bounds, first, last):
    """Returns a bit for each of the 64 keys from `first`: set if it is in the interval and before `last`."""
    lo, hi = _ends(tl.load(bounds))
    lo = tl.maximum(lo - first, 0)
    count = tl.minimum(tl.minimum(hi, last) - first, 64) - lo
    ones = tl.full(lo.shape, -1, tl.int64).to(tl.uint64) >> ((64 - count) & 63).to(tl.uint64)
    return tl.where(count > 0, ones << (lo & 63).to(tl.uint64), 0).to(tl.int64)


@triton.jit
def _in_bit_mask(program, edge, V: tl.constexpr):
    """Returns whether each pair is seen: the key is in the query's interval, and its bit is set.

    A query's bit for a key is bit `offsets[query] + numbers[key]` of the mask.
    """
    places = edge.start + tl.arange(0, V.streamed)
    numbers = program.table + tl.load(program.record + fields.KEY_NUMBERS)
    if V.transpose:
        query, key = places[None, :], program.places[:, None]
        number = tl.load(numbers + key)
        lo, hi = _ends(tl.load(_pairs(edge.bounds) + query, query < edge.stop, 0))
    else:
        query, key = program.places[:, None], places[None, :]
        number = tl.load(numbers + key, key < edge.stop, 0)
        lo, hi = _ends(tl.load(_pairs(edge.bounds) + query))
        hi = tl.minimum(hi, edge.stop)
    offsets = (program.table + tl.load(program.record + fields.MASK_OFFSETS)).to(tl.pointer_type(tl.int64))
    words = program.table + tl.load(program.record + fields.MASK_BITS)
    index = tl.load(offsets + query, lo < hi, 0) + number
    return (tl.load(words + (index >> 5), (lo <= key) & (key < hi), 0) >> (index & 31).to(tl.int32)) & 1 != 0
