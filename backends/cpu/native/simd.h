// Vectors of kLanes floats, and the arithmetic on them.

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

constexpr float kLowest =
    -FLT_MAX;  // a running maximum starts here: unlike -inf, it can be subtracted from itself

constexpr Index round_up(Index value, Index step) { return (value + step - 1) / step * step; }

template <class Vector = Floats>
ATTNSPEC_INLINE Vector load(const void* from) {
    Vector value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

ATTNSPEC_INLINE void store(float* to, Floats value) {
    typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
    *reinterpret_cast<Unaligned*>(to) = value;
}

ATTNSPEC_INLINE Floats splat(float value) { return value - Floats{}; }
ATTNSPEC_INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }

// A NaN in `b` comes through.
ATTNSPEC_INLINE Floats larger(Floats a, Floats b) {
#ifdef ATTNSPEC_MAX
    return ATTNSPEC_MAX(a, b);
#else
    return a > b ? a : b;
#endif
}

// e^x = 2^(whole + fraction), with |fraction| <= 0.5. Returns 2^whole: exactly 0 from x = -88 down.
ATTNSPEC_INLINE Floats split_power(Floats x, Floats& fraction) {
    constexpr float kRounder = 12582912 + 127;  // 1.5 * 2^23 leaves the biased exponent in the low bits
    constexpr float kLog2e = 1.44269504f;
    x = larger(splat(-88), x);
    const Floats rounded = x * kLog2e + kRounder;
    fraction = x * kLog2e - (rounded - kRounder);
    return Floats(Words(rounded) << 23);
}

// e^x for x <= 0. Scores stay in natural units up to here, so that a row's top weight is exactly 1.
ATTNSPEC_INLINE Floats exponential(Floats x) {
    Floats f;
    const Floats power = split_power(x, f);
    return power *
           (1 + f * (0.693147004f +
                     f * (0.240222424f + f * (0.0555073358f + f * (0.00967151299f + f * 0.00132647273f)))));
}

// Through e^x - 1, which stays accurate near 0, where a large softcap spends all its time.
ATTNSPEC_INLINE Floats tanh(Floats x) {
    Floats f;
    const Floats power = split_power(magnitude(x) * -2, f);
    const Floats series =
        0.693147182f +
        f * (0.240226492f +
             f * (0.0555035733f + f * (0.00961823761f + f * (0.00133907353f + f * 0.000154035122f))));
    const Floats less_one = power * (f * series) + (power - 1);
    return Floats(Words(magnitude(less_one / (2 + less_one))) | (Words(x) & 0x80000000));
}

// Treats a and b as rows of 2×2 matrices of kBlock lanes, and transposes each.
template <int kBlock, size_t... kLane>
ATTNSPEC_INLINE void swap_blocks(Floats& a, Floats& b, std::index_sequence<kLane...>) {
#if defined(__clang__)
    const Floats first = __builtin_shufflevector(a, b, (kLane & kBlock ? kLanes + kLane - kBlock : kLane)...);
    b = __builtin_shufflevector(a, b, (kLane & kBlock ? kLanes + kLane : kLane + kBlock)...);
#else
    const Floats first =
        __builtin_shuffle(a, b, Ints{int(kLane & kBlock ? kLanes + kLane - kBlock : kLane)...});
    b = __builtin_shuffle(a, b, Ints{int(kLane & kBlock ? kLanes + kLane : kLane + kBlock)...});
#endif
    a = first;
}

template <int kBlock = kLanes / 2>
ATTNSPEC_INLINE void transpose(Floats (&rows)[kLanes]) {
    ATTNSPEC_UNROLL
    for (int row = 0; row < kLanes; ++row) {
        if (!(row & kBlock))
            swap_blocks<kBlock>(rows[row], rows[row | kBlock], std::make_index_sequence<kLanes>());
    }
    if constexpr (kBlock > 1) transpose<kBlock / 2>(rows);
}

// Lane r of the result is the sum of rows[r]'s lanes.
template <int kBlock = kLanes / 2>
ATTNSPEC_INLINE Floats sum_each(Floats (&rows)[kLanes]) {
    ATTNSPEC_UNROLL
    for (int row = 0; row < kBlock; ++row) {
        swap_blocks<kBlock>(rows[row], rows[row + kBlock], std::make_index_sequence<kLanes>());
        rows[row] += rows[row + kBlock];
    }
    if constexpr (kBlock > 1) return sum_each<kBlock / 2>(rows);
    return rows[0];
}

template <bool kLargest, int kBlock = kLanes / 2>
ATTNSPEC_INLINE float reduce_lanes(Floats x) {
    Floats other = x;
    swap_blocks<kBlock>(x, other, std::make_index_sequence<kLanes>());
    x = kLargest ? larger(x, other) : x + other;
    if constexpr (kBlock > 1) return reduce_lanes<kLargest, kBlock / 2>(x);
    return x[0];
}

ATTNSPEC_INLINE float sum_lanes(Floats x) { return reduce_lanes<false>(x); }
ATTNSPEC_INLINE float largest_lane(Floats x) { return reduce_lanes<true>(x); }

ATTNSPEC_INLINE Ints lane_numbers() {
    Ints numbers;
    for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
    return numbers;
}

// A bit for each lane of a comparison's result.
ATTNSPEC_INLINE unsigned lane_bits(Ints holds) {
#ifdef ATTNSPEC_SIGN_BITS
    return ATTNSPEC_SIGN_BITS(holds);
#else
    return unsigned(sum_lanes(__builtin_convertvector(holds & 1 << lane_numbers(), Floats)));
#endif
}

// Both sides must be padded to whole vectors.
inline void transpose(const float* from, Index from_stride, Index rows, Index columns, float* to,
                      Index to_stride) {
    for (Index row = 0; row < rows; row += kLanes) {
        for (Index column = 0; column < columns; column += kLanes) {
            Floats block[kLanes];
            ATTNSPEC_UNROLL
            for (int at = 0; at < kLanes; ++at) block[at] = load(from + (row + at) * from_stride + column);
            transpose(block);
            ATTNSPEC_UNROLL
            for (int at = 0; at < kLanes; ++at) store(to + (column + at) * to_stride + row, block[at]);
        }
    }
}

template <Dtype kType>
ATTNSPEC_INLINE Floats widen(const char* from) {
    if constexpr (kType == kFloat32) return load(from);
#ifdef ATTNSPEC_WIDEN_HALF
    if constexpr (kType == kFloat16) return ATTNSPEC_WIDEN_HALF(from);
    const Words bits = Words(ATTNSPEC_WIDEN_SHORTS(from));
#else
    const Words bits = __builtin_convertvector(load<Shorts>(from), Words);
#endif
    if constexpr (kType == kBFloat16) return Floats(bits << 16);
    const Words exponent = bits & 0x7c00, rebiased = ((bits & 0x7fff) << 13) + (112 << 23);
    const Words subnormal = Words(Floats(rebiased + (1 << 23)) - 0x1p-14f);
    const Words value = exponent == 0 ? subnormal : exponent == 0x7c00 ? rebiased + (112 << 23) : rebiased;
    return Floats(value | (bits & 0x8000) << 16);
}

template <Dtype kType>
ATTNSPEC_INLINE void read_row(const char* from, Index count, float factor, float* to) {
    constexpr Index kSize = kType == kFloat32 ? 4 : 2;
    Index at = 0;
    for (; at + kLanes <= count; at += kLanes) store(to + at, widen<kType>(from + at * kSize) * factor);
    if (at == count) return;
    char tail[4 * kLanes] = {};
    std::memcpy(tail, from + at * kSize, (count - at) * kSize);
    store(to + at, widen<kType>(tail) * factor);
}

// Converts to float32 and pads with zeros to a whole vector.
ATTNSPEC_INLINE void read_row(Index dtype, const void* from, Index count, float* to, float factor = 1) {
    const char* bytes = static_cast<const char*>(from);
    if (dtype == kFloat32) return read_row<kFloat32>(bytes, count, factor, to);
    if (dtype == kFloat16) return read_row<kFloat16>(bytes, count, factor, to);
    read_row<kBFloat16>(bytes, count, factor, to);
}

// to = to * keep + from * factor, where a `keep` of 0 does not read `to`. Neither needs padding.
ATTNSPEC_INLINE void blend_row(float* to, float keep, const float* from, float factor, Index count) {
    Index at = 0;
    for (; at + kLanes <= count; at += kLanes) {
        store(to + at,
              keep == 0 ? load(from + at) * factor : load(to + at) * keep + load(from + at) * factor);
    }
    for (; at < count; ++at) to[at] = (keep == 0 ? 0 : to[at] * keep) + from[at] * factor;
}

// `count` must be whole vectors.
inline bool all_finite(const float* values, Index count) {
    Words any = {};
    for (Index at = 0; at < count; at += kLanes) any |= Words(load(values + at) - load(values + at));
    return sum_lanes(Floats(any)) == 0;
}
