// The products of one query's few heads with rows of K or V, which are read where they lie, in their own
// dtype.
//
// `kStreams` is for up to kHeadBlock heads in float32, which would outrun memory: a loop then takes one cache
// line at a time, so that its prefetches come evenly.

constexpr int kHeadBlock = 4;  // heads that share each load

// Some rows of K or V. Spare ones, up to a whole vector, can be read too.
struct StoredRows {
    const char* const* rows;
    Index count, dim;
};

// As many sums at a time as a vector has lanes, so that one `sum_each` finishes them all.
template <Dtype kType, bool kStreams, int kHeads>
ATTNSPEC_INLINE void dots_of_block(Rows x, StoredRows keys, Prefetcher& following, Rows out) {
    constexpr int kKeys = kLanes / kHeads;
    constexpr int kRows = std::min<int>(kKeys, kStreams ? kLine / sizeof(Floats) : kHeads > 1 ? 4 : 8);
    Prefetcher ahead = following;  // a copy stays in registers
    for (Index first = 0; first < keys.count; first += kKeys) {
        Floats sums[kLanes] = {};
        ATTNSPEC_UNROLL
        for (int key = 0; key < kKeys; key += kRows) {
            if (first + key >= keys.count) break;
            for (Index d = 0; d < keys.dim; d += kLanes) {
                ahead.fetch<kRows * kLanes * item_size(kType)>();
                Floats parts[kRows];
                ATTNSPEC_UNROLL
                for (int r = 0; r < kRows; ++r)
                    parts[r] = widen<kType>(keys.rows[first + key + r] + d * item_size(kType));
                ATTNSPEC_UNROLL
                for (int h = 0; h < kHeads; ++h) {
                    const Floats head = load(x[h] + d);
                    ATTNSPEC_UNROLL
                    for (int r = 0; r < kRows; ++r) sums[h * kKeys + key + r] += head * parts[r];
                }
            }
        }
        alignas(64) float products[kLanes];
        store(products, sum_each(sums));
        for (int h = 0; h < kHeads; ++h) std::memcpy(out[h] + first, products + h * kKeys, 4 * kKeys);
    }
    following = ahead;
}

// Fills [heads][keys]. Both `x` and `out` have spare rows, up to a whole block of heads.
template <Dtype kType, bool kStreams = false>
__attribute__((noinline)) void dots_of_heads(Rows x, Index heads, StoredRows keys, Prefetcher& following,
                                             Rows out) {
    for (; heads > 2; heads -= kHeadBlock, x = x.from(kHeadBlock), out = out.from(kHeadBlock))
        dots_of_block<kType, kStreams, kHeadBlock>(x, keys, following, out);
    if (heads == 2) dots_of_block<kType, kStreams, 2>(x, keys, following, out);
    if (heads == 1) dots_of_block<kType, kStreams, 1>(x, keys, following, out);
}

template <Dtype kType, int kHeads, int kWidth>
ATTNSPEC_INLINE void add_columns(const float* weights, StoredRows keys, Prefetcher& following, Rows totals,
                                 Index d = 0) {
    Prefetcher ahead = following;
    for (; d + kWidth * kLanes <= round_up(keys.dim, kLanes); d += kWidth * kLanes) {
        Floats sums[kHeads][kWidth] = {};
        for (Index at = 0; at < keys.count; ++at) {
            ahead.fetch<kWidth * kLanes * item_size(kType)>();
            Floats parts[kWidth];
            ATTNSPEC_UNROLL
            for (int w = 0; w < kWidth; ++w)
                parts[w] = widen<kType>(keys.rows[at] + (d + w * kLanes) * item_size(kType));
            ATTNSPEC_UNROLL
            for (int h = 0; h < kHeads; ++h) {
                const Floats weight = splat(weights[h * kChunk + at]);
                ATTNSPEC_UNROLL
                for (int w = 0; w < kWidth; ++w) sums[h][w] += weight * parts[w];
            }
        }
        ATTNSPEC_UNROLL
        for (int h = 0; h < kHeads; ++h) {
            ATTNSPEC_UNROLL
            for (int w = 0; w < kWidth; ++w)
                store(totals[h] + d + w * kLanes, load(totals[h] + d + w * kLanes) + sums[h][w]);
        }
    }
    following = ahead;
    if constexpr (kWidth > 1) add_columns<kType, kHeads, kWidth / 2>(weights, keys, following, totals, d);
}

// Adds to each head's total the rows, weighted by [heads][kChunk].
template <Dtype kType, bool kStreams = false, int kHeads = kHeadBlock>
__attribute__((noinline)) void add_for_heads(const float* weights, Index heads, StoredRows keys,
                                             Prefetcher& following, Rows totals) {
    constexpr int kSums = std::max(kLanes, 8);  // half the registers
    constexpr int kWidth = kStreams ? kLine / sizeof(Floats) : std::min(kSums / (kHeads > 2 ? 4 : kHeads), 8);
    for (; heads >= kHeads; heads -= kHeads, weights += kHeads * kChunk, totals = totals.from(kHeads))
        add_columns<kType, kHeads, kWidth>(weights, keys, following, totals);
    if constexpr (kHeads > 1) {
        if (heads) add_for_heads<kType, kStreams, kHeads - 1>(weights, heads, keys, following, totals);
    }
}
