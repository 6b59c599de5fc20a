// Vectors of kLanes floats, and the arithmetic on them. All the kernel's vector code is written with these.
//
// They are the compiler's own vector types, so one source serves every instruction set (kernel.h). An
// operator works on each lane, and a scalar operand stands for all lanes. A comparison gives `Ints` that are
// -1 where it holds, and `test ? a : b` picks by lane. A cast between two vector types keeps the bits.

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

// A running maximum starts here. Unlike -inf, it can be subtracted from itself.
constexpr float kLowest = -FLT_MAX;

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

// Returns each lane's maximum. A NaN in `b` comes through.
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

// Returns e^x for x <= 0. Scores stay in natural units up to here, so that a row's top weight is exactly 1.
ATTNSPEC_INLINE Floats exponential(Floats x) {
    Floats f;
    const Floats power = split_power(x, f);
    return power *
           (1 + f * (0.693147004f +
                     f * (0.240222424f + f * (0.0555073358f + f * (0.00967151299f + f * 0.00132647273f)))));
}

// Computes tanh through e^x - 1, which stays accurate near 0, where a large softcap spends all its time.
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

// Returns a bit for each lane of a comparison's result.
ATTNSPEC_INLINE unsigned lane_bits(Ints holds) {
#ifdef ATTNSPEC_SIGN_BITS
    return ATTNSPEC_SIGN_BITS(holds);
#else
    return unsigned(sum_lanes(__builtin_convertvector(holds & 1 << lane_numbers(), Floats)));
#endif
}

// Transposes a matrix in memory. Both sides must be padded to whole vectors.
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

// Loads kLanes numbers of that dtype as floats.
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
    const Words exponent = bits & 0x7c00;
    const Words rebiased = ((bits & 0x7fff) << 13) + (112 << 23);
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

// Converts `count` numbers to float32, multiplies them by `factor`, and pads them with zeros to a whole
// vector.
ATTNSPEC_INLINE void read_row(Index dtype, const void* from, Index count, float* to, float factor = 1) {
    const char* bytes = static_cast<const char*>(from);
    if (dtype == kFloat32) return read_row<kFloat32>(bytes, count, factor, to);
    if (dtype == kFloat16) return read_row<kFloat16>(bytes, count, factor, to);
    read_row<kBFloat16>(bytes, count, factor, to);
}

// Does what `read_row` does, for numbers that lie `stride` apart.
ATTNSPEC_INLINE void read_columns(Index dtype, const char* from, Index stride, Index count, float* to) {
    if (stride == 1) return read_row(dtype, from, count, to);
    const Index size = item_size(dtype);
    for (Index first = 0; first < count; first += kLanes) {
        const Index lanes = std::min<Index>(count - first, kLanes);
        char packed[4 * kLanes];
        for (Index lane = 0; lane < lanes; ++lane) {
            const char* number = from + (first + lane) * stride * size;
            size == 4 ? std::memcpy(packed + 4 * lane, number, 4) : std::memcpy(packed + 2 * lane, number, 2);
        }
        read_row(dtype, packed, lanes, to + first);
    }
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

// Rounds floats to a dtype of 16 bits, and ties to the even neighbour.
template <Dtype kType>
ATTNSPEC_INLINE Shorts narrow(Floats x) {
    const Words bits = Words(x);
    if constexpr (kType == kBFloat16)
        return __builtin_convertvector(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16, Shorts);
    const Floats size = magnitude(x);
    const Words normal = (Words(size) - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    const Words subnormal = Words(size + 0.5f) - Words(splat(0.5f));  // the sum's last place is 2^-24
    const Words value = x != x ? 0x7e00 : size >= 65536 ? 0x7c00 : size < 0x1p-14f ? subnormal : normal;
    return __builtin_convertvector(value | (bits >> 16 & 0x8000), Shorts);
}

// Stores `count` floats, times `factor`, in that dtype. `from` must be readable to a whole vector.
ATTNSPEC_INLINE void write_row(Index dtype, const float* from, float factor, Index count, char* to) {
    if (dtype == kFloat32) return blend_row(reinterpret_cast<float*>(to), 0, from, factor, count);
    for (Index at = 0; at < count; at += kLanes) {
        const Floats x = load(from + at) * factor;
        const Shorts rounded = dtype == kBFloat16 ? narrow<kBFloat16>(x) : narrow<kFloat16>(x);
        if (at + kLanes > count) return void(std::memcpy(to + 2 * at, &rounded, 2 * (count - at)));
        std::memcpy(to + 2 * at, &rounded, sizeof rounded);
    }
}

// Returns whether no value is inf or NaN. `count` must be whole vectors.
inline bool all_finite(const float* values, Index count) {
    Words any = {};
    for (Index at = 0; at < count; at += kLanes) any |= Words(load(values + at) - load(values + at));
    return sum_lanes(Floats(any)) == 0;
}

// ---- The functions that a score may use, over the whole range of floats ----

// Returns e^x for any x. Near the top of the range it squares e^(x/2), as 2^whole would overflow too early.
ATTNSPEC_INLINE Floats full_exponential(Floats x) {
    const Ints is_large = x > 88;
    const Floats part = exponential(is_large ? -larger(splat(-50), x * -0.5f) : x);
    return is_large ? part * part : part;
}

ATTNSPEC_INLINE Floats sigmoid(Floats x) { return 1 / (1 + full_exponential(-x)); }

// Returns erf(x): near 0 by its Taylor series, and elsewhere by Abramowitz and Stegun's formula 7.1.26.
ATTNSPEC_INLINE Floats error_function(Floats x) {
    const Floats s = x * x;
    const Floats series = 1 + s * (-1.f / 3 + s * (1.f / 10 + s * (-1.f / 42 + s * (1.f / 216 - s / 1320))));
    const Floats t = 1 / (1 + 0.3275911f * magnitude(x));
    const Floats tail =
        t *
        (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    const Floats far = 1 - tail * exponential(-s);
    return s < 0.25f ? 1.128379167f * x * series : x < 0 ? -far : far;
}

// Returns log(x). It writes x as m * 2^e with m near 1, and log(m) is 2 atanh((m - 1) / (m + 1)).
ATTNSPEC_INLINE Floats logarithm(Floats x) {
    constexpr std::int32_t kRootOfHalf = 0x3f3504f3;
    const Ints is_subnormal = x < FLT_MIN;
    const Words bits = Words(is_subnormal ? x * 0x1p23f : x);
    const Ints power = Ints(bits - kRootOfHalf) >> 23;
    const Floats m = Floats(bits - (Words(power) << 23));
    const Floats s = (m - 1) / (m + 1);
    const Floats square = s * s;
    const Floats series = 2 + square * (0.666666687f + square * (0.399974734f + square * 0.295877904f));
    const Floats result =
        s * series + __builtin_convertvector(power - (is_subnormal & 23), Floats) * 0.693147182f;
    return x > 0 ? (x < INFINITY ? result : x) : x == 0 ? splat(-INFINITY) : splat(NAN);
}

ATTNSPEC_INLINE Floats square_root(Floats x) {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

ATTNSPEC_INLINE Floats round_down(Floats x) {
    const Ints is_small = magnitude(x) < 0x1p23f;
    const Floats whole =
        __builtin_convertvector(__builtin_convertvector(is_small ? x : Floats{}, Ints), Floats);
    return is_small ? (whole > x ? whole - 1 : whole) : x;
}

// Returns `base ** exponent`, which is NaN for a negative base unless the exponent is whole.
ATTNSPEC_INLINE Floats raise(Floats base, Floats exponent) {
    const Floats size = full_exponential(exponent * logarithm(magnitude(base)));
    if (!lane_bits((base <= 0) | (base == 1) | ~(base < INFINITY))) return size;
    const Floats of_negative = round_down(exponent) != exponent                 ? splat(NAN)
                               : round_down(exponent * 0.5f) == exponent * 0.5f ? size
                                                                                : -size;
    return (exponent == 0) | (base == 1) ? splat(1) : base < 0 ? of_negative : size;
}

// These are Python's `//` and `%`. A divisor of 0 may meet a pair that is not seen, and must not trap.
ATTNSPEC_INLINE Index floor_quotient(Index a, Index b) {
    if (b == 0 || b == -1) return Index(-std::uint64_t(a));
    return a / b - (a % b != 0 && (a ^ b) < 0);
}

ATTNSPEC_INLINE Ints floor_quotient(Ints a, Ints b) {
    typedef double Doubles __attribute__((vector_size(8 * kLanes)));
    const Ints divisor = (b == 0) | (b == -1) ? 1 : b;
    const Ints towards_zero = __builtin_convertvector(
        __builtin_convertvector(a, Doubles) / __builtin_convertvector(divisor, Doubles), Ints);
    return b == -1 ? Ints(-Words(a)) : towards_zero + ((towards_zero * divisor != a) & ((a ^ divisor) < 0));
}

ATTNSPEC_INLINE Index floor_remainder(Index a, Index b) {
    return Index(a - std::uint64_t(floor_quotient(a, b)) * b);
}
ATTNSPEC_INLINE Ints floor_remainder(Ints a, Ints b) {
    return Ints(Words(a) - Words(floor_quotient(a, b)) * Words(b));
}

// Returns `base ** exponent` by repeated squaring. It wraps around on overflow.
template <class Int>
ATTNSPEC_INLINE Int whole_power(Int base, Int exponent) {
    std::make_unsigned_t<Int> result = 1;
    std::make_unsigned_t<Int> square = base;
    for (; exponent > 0; exponent >>= 1, square *= square) result *= exponent & 1 ? square : 1;
    return Int(result);
}
