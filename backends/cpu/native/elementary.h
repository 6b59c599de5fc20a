// The functions that a score may use, over the whole range of floats.

// Near the top of the range, 2^whole would overflow before the result does.
ATTNSPEC_INLINE Floats full_exponential(Floats x) {
    const Ints is_large = x > 88;
    const Floats part = exponential(is_large ? -larger(splat(-50), x * -0.5f) : x);
    return is_large ? part * part : part;
}

ATTNSPEC_INLINE Floats sigmoid(Floats x) { return 1 / (1 + full_exponential(-x)); }

// x = m * 2^e with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
ATTNSPEC_INLINE Floats logarithm(Floats x) {
    constexpr std::int32_t kRootOfHalf = 0x3f3504f3;
    const Ints is_subnormal = x < FLT_MIN;
    const Words bits = Words(is_subnormal ? x * 0x1p23f : x);
    const Ints power = Ints(bits - kRootOfHalf) >> 23;
    const Floats m = Floats(bits - (Words(power) << 23)), s = (m - 1) / (m + 1), square = s * s;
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

ATTNSPEC_INLINE Floats raise(Floats base, Floats exponent) {
    const Floats size = full_exponential(exponent * logarithm(magnitude(base)));
    if (!lane_bits((base <= 0) | (base == 1) | ~(base < INFINITY))) return size;
    const Floats of_negative = round_down(exponent) != exponent                 ? splat(NAN)
                               : round_down(exponent * 0.5f) == exponent * 0.5f ? size
                                                                                : -size;
    return (exponent == 0) | (base == 1) ? splat(1) : base < 0 ? of_negative : size;
}

// Python's `//` and `%`. A divisor of 0 may meet a pair that is not seen, and must not trap.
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

template <class Int>
ATTNSPEC_INLINE Int whole_power(Int base, Int exponent) {
    std::make_unsigned_t<Int> result = 1, square = base;
    for (; exponent > 0; exponent >>= 1, square *= square) result *= exponent & 1 ? square : 1;
    return Int(result);
}
