# mypy: allow-untyped-defs, allow-incomplete-defs
"""Device code that tells which pairs of an edge tile count, as (held, streamed).

Call it after the tile's products: before them its results would hold registers meanwhile.
"""

import triton
import triton.language as tl

from attnspec.backends.triton import fields
from attnspec.backends.triton.operations import like_pairs
from attnspec.backends.triton.walk import COMPILED, load_vector, repeat

NEG_INF = tl.constexpr(float("-inf"))


@triton.jit
def hide_unseen(values, program, visit, V: tl.constexpr):
    """The values, and -inf for the pairs that do not count."""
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
    """Whether each pair counts."""
    seen = True if visit.seen is None else visit.seen
    if visit.edge is not None:
        seen = hide_unseen(tl.full((V.held, V.streamed), 0.0, tl.float32), program, visit, V) == 0
    return seen


# In plain Triton, LLVM packs these conditions into words and unpacks them, at several instructions a pair.
@triton.jit
def _keep_if(values, word, ZERO: tl.constexpr):
    """Where the word is zero, or else where it is not."""
    if not COMPILED:
        kept = tl.where((word == 0) == ZERO, values, NEG_INF)
    else:
        test: tl.constexpr = "setp.eq.b32 p, $2, 0;" if ZERO else "setp.ne.b32 p, $2, 0;"
        kept = tl.inline_asm_elementwise(_selecting(test), "=f,f,r", [values, word], tl.float32, True, 1)
    return kept


@triton.jit
def _keep_between(values, lo, key, hi, others):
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
    return "{ .reg .pred p; " + test + " selp.f32 $0, $1, 0fFF800000, p; }"  # that number is -inf


@triton.jit
def _keep_for_keys(values, program, visit, V: tl.constexpr):
    """Where a program holds keys, a thread has few of them and many queries, so bits would not pay."""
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
    """Zero for the pairs that count. `bands.py` says how the words are packed."""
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
    """A query's `lo` and `hi` come in one load."""
    return bounds.to(tl.pointer_type(tl.int64))


@triton.jit
def _ends(pair):
    return pair.to(tl.int32), (pair >> 32).to(tl.int32)


@triton.jit
def _in_interval(values, program, edge, V: tl.constexpr):
    """Not zero for the pairs that count. An interval becomes a bit for each key.

    On tensor cores a thread's keys differ only in `bit`, which is a constant to it. So it makes one mask for
    each of its queries, and one instruction tests several bits. Any other layout only takes longer.
    """
    lo, hi = _ends(like_pairs(tl.load(_pairs(edge.bounds) + program.places)[:, None], values))
    key = tl.arange(0, V.streamed)[None, :]
    bit, first = key & 0b111001, edge.start + (key & ~0b111001)
    count = tl.maximum(tl.minimum(edge.stop - first, 63), 0)
    bits = _bits_from(lo - first, count) & ~_bits_from(hi - first, count)
    return _bit(bits, bit)


@triton.jit
def _bit(bits, number):
    """Not zero if that one of the 64 is set. Only the number's last six bits count."""
    return tl.where(number & 32 == 0, bits.to(tl.int32), (bits >> 32).to(tl.int32)) & (1 << (number & 31))


@triton.jit
def _bits_from(first, most):
    return tl.full((1, 1), -1, tl.int64) << tl.minimum(tl.maximum(first, 0), most).to(tl.int64)


@triton.jit
def _in_intervals(program, visit, V: tl.constexpr):
    """Each query's intervals become a bit for each key, so a pair has one test however many they are."""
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
    """An interval's keys among the 64 from `first`, short of `last`."""
    lo, hi = _ends(tl.load(bounds))
    lo = tl.maximum(lo - first, 0)
    count = tl.minimum(tl.minimum(hi, last) - first, 64) - lo
    ones = tl.full(lo.shape, -1, tl.int64).to(tl.uint64) >> ((64 - count) & 63).to(tl.uint64)
    return tl.where(count > 0, ones << (lo & 63).to(tl.uint64), 0).to(tl.int64)


@triton.jit
def _in_bit_mask(program, edge, V: tl.constexpr):
    places = edge.start + tl.arange(0, V.streamed)
    if V.transpose:
        query, key = places[None, :], program.places[:, None]
        lo, hi = _ends(tl.load(_pairs(edge.bounds) + query, query < edge.stop, 0))
    else:
        query, key = program.places[:, None], places[None, :]
        lo, hi = _ends(tl.load(_pairs(edge.bounds) + query))
        hi = tl.minimum(hi, edge.stop)
    offsets = (program.table + tl.load(program.record + fields.MASK_OFFSETS)).to(tl.pointer_type(tl.int64))
    words = program.table + tl.load(program.record + fields.MASK_BITS)
    index = tl.load(offsets + query, lo < hi, 0) + key
    return (tl.load(words + (index >> 5), (lo <= key) & (key < hi), 0) >> (index & 31).to(tl.int32)) & 1 != 0
