// The factors of a tile's products are **words** of 32 bits: one float32, or a pair of bfloat16.
//
// A processor with instructions for bfloat16 multiplies two pairs and adds both products to a float32, in the
// time of one product of floats. So a pair must hold neighbours along the axis that a product sums over:
//
//   over a head's columns, as in Q Kᵀ   a row's own neighbours, just as it is stored: `read_words`
//   over keys or queries, as in P V     one column of two rows: `pair_rows`
//
// Only isa_avx512_bf16.cpp has pairs. Words lie in arrays of float either way, which moves keep bit for bit.

#ifdef ATTNSPEC_ADD_PAIRS
constexpr bool kPaired = true;
#else
constexpr bool kPaired = false;
#endif

// Returns how many words hold so many numbers.
constexpr Index words_of(Index count) { return kPaired ? (count + 1) / 2 : count; }

// Returns one word in every lane.
ATTNSPEC_INLINE Floats spread(float word) {
    return kPaired ? Floats(load<std::uint32_t>(&word) + Words{}) : splat(word);
}

// Returns `sum` plus the products of each lane's words.
ATTNSPEC_INLINE Floats add_words(Floats sum, Floats a, Floats b) {
#ifdef ATTNSPEC_ADD_PAIRS
    return ATTNSPEC_ADD_PAIRS(sum, a, b);
#else
    return sum + a * b;
#endif
}

// Rounds two vectors to bfloat16, and returns them one after the other.
ATTNSPEC_INLINE Floats join(Floats first, Floats second) {
#ifdef ATTNSPEC_ADD_PAIRS
    return Floats(ATTNSPEC_JOIN(first, second));
#else
    __builtin_trap();
#endif
}

// Rounds two vectors to bfloat16, and returns a pair for each lane.
ATTNSPEC_INLINE Floats interleave(Floats even, Floats odd) {
#ifdef ATTNSPEC_ADD_PAIRS
    const Ints places = lane_numbers() + ((lane_numbers() + kLanes) << 16);
    return Floats(ATTNSPEC_PERMUTE_SHORTS(places, join(even, odd)));
#else
    __builtin_trap();
#endif
}

// Returns the words with 0 in the place of each number whose like in `mask` is not 0.
ATTNSPEC_INLINE Floats without_masked(Floats words, Floats mask) {
    if constexpr (!kPaired) return mask == 0 ? words : Floats{};
    const Words bits = Words(mask);
    return Floats(Words(words) & ((Words(bits << 16 == 0) & 0xffff) | Words(bits >> 16 == 0) << 16));
}

// Reads a row of q, k, v or the output's gradient as words, padded with zeros to a whole vector. `to` has
// room for the row as floats, and a vector more.
ATTNSPEC_INLINE void read_words(Index dtype, const char* row, Index column_stride, Index dim, float* to) {
    if (kPaired && dtype == kBFloat16 && column_stride == 1) {
        constexpr Index kNumbers = 2 * kLanes;
        Index at = 0;
        for (; at + kNumbers <= dim; at += kNumbers) store(to + at / 2, load(row + 2 * at));
        if (at == dim) return;
        store(to + at / 2, Floats{});
        std::memcpy(to + at / 2, row + 2 * at, 2 * (dim - at));
        return;
    }
    read_stored(dtype, row, column_stride, dim, to);
    for (Index at = 0; kPaired && at < dim; at += 2 * kLanes)
        store(to + at / 2, join(load(to + at), at + kLanes < dim ? load(to + at + kLanes) : Floats{}));
}

// Makes one row of `dim` pairs from each two rows that `read_words` gave. An odd last row pairs with zeros.
// Both matrices have the same stride.
inline void pair_rows(const float* rows, Index count, Index dim, Index stride, float* to) {
    for (Index row = 0; row < count; row += 2, to += stride) {
        const char* even = reinterpret_cast<const char*>(rows + row * stride);
        const char* odd = even + stride * sizeof(float);
        for (Index at = 0; at < dim; at += kLanes) {
            const Words high = row + 1 < count ? Words(widen<kBFloat16>(odd + 2 * at)) : Words{};
            store(to + at, Floats(Words(widen<kBFloat16>(even + 2 * at)) >> 16 | high));
        }
    }
}
