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
template <class Int>
ATTNSPEC_INLINE Int floor_quotient(Int a, Int b) {
    using Word = std::make_unsigned_t<Int>;
    const Int divisor = (b == 0) | (b == -1) ? 1 : b;
    const Int towards_zero =
        sizeof(Int) == 4 ? Int(double(a) / double(divisor)) : a / divisor;  // it vectorises
    const Int quotient = towards_zero - Int((towards_zero * divisor != a) & ((a ^ divisor) < 0));
    return b == -1 ? Int(-Word(a)) : quotient;
}

template <class Int>
ATTNSPEC_INLINE Int whole_power(Int base, Int exponent) {
    std::make_unsigned_t<Int> result = 1, square = base;
    for (; exponent > 0; exponent >>= 1, square *= square) result *= exponent & 1 ? square : 1;
    return Int(result);
}
