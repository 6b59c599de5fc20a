// The one matrix product: scalars of A are broadcast against rows of B, which are kTile floats wide.

constexpr Index kTile = kLanes * kVectors;

struct Matrix {
    const float* data;
    Index row_stride, depth_stride;
};

enum class Result { kSet, kAdd, kRescaleAndAdd };

template <Result kResult, int kRows>
ATTNSPEC_INLINE void multiply_block(Matrix a, const float* b, Index b_stride, Index depth, float* c,
                                    Index c_stride, const Floats* rescale) {
    Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 2
    for (; depth > 0; --depth) {
        Floats row[kVectors];
        ATTNSPEC_UNROLL
        for (int v = 0; v < kVectors; ++v) row[v] = load(b + v * kLanes);
        ATTNSPEC_UNROLL
        for (int r = 0; r < kRows; ++r) {
            const Floats scalar = splat(a.data[r * a.row_stride]);
            ATTNSPEC_UNROLL
            for (int v = 0; v < kVectors; ++v) sums[r][v] += scalar * row[v];
        }
        a.data += a.depth_stride, b += b_stride;
    }
    ATTNSPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
        ATTNSPEC_UNROLL
        for (int v = 0; v < kVectors; ++v) {
            float* to = c + r * c_stride + v * kLanes;
            if constexpr (kResult == Result::kAdd) sums[r][v] += load(to);
            if constexpr (kResult == Result::kRescaleAndAdd) sums[r][v] += load(to) * rescale[v];
            store(to, sums[r][v]);
        }
    }
}

// C[rows][kTile] from A[rows][depth] and B[depth][kTile].
template <Result kResult, int kRows = kBlockRows>
ATTNSPEC_INLINE void multiply(Matrix a, Index rows, const float* b, Index b_stride, Index depth, float* c,
                              Index c_stride, const Floats* rescale = nullptr) {
    // A block of one or two rows cannot hide the latency of its sums, so take smaller ones before that.
    while (rows == kRows || rows >= kRows + (kRows > 4 ? 3 : 0)) {
        multiply_block<kResult, kRows>(a, b, b_stride, depth, c, c_stride, rescale);
        a.data += kRows * a.row_stride, c += kRows * c_stride, rows -= kRows;
    }
    if constexpr (kRows > 1) multiply<kResult, kRows - 1>(a, rows, b, b_stride, depth, c, c_stride, rescale);
}

// Which factor of a product has a value for each pair.
enum class Pairs { kInA, kInB };

// Adds as `multiply` does, to the same bits, but leaves out the pairs that are not seen: their weight of 0
// would let in an inf or NaN. `mask` is laid out as the pairs are, and is 0 where they are seen.
template <Pairs kPairs>
__attribute__((noinline)) void multiply_seen(const float* mask, Matrix a, Index rows, const float* b,
                                             Index b_stride, Index depth, float* c, Index c_stride,
                                             const Floats* rescale) {
    for (Index r = 0; r < rows; ++r) {
        for (int v = 0; v < kVectors; ++v) {
            Floats sum = {};
            for (Index d = 0; d < depth; ++d) {
                const Index in_a = r * a.row_stride + d * a.depth_stride, in_b = d * b_stride + v * kLanes;
                const Ints seen = (kPairs == Pairs::kInA ? splat(mask[in_a]) : load(mask + in_b)) == 0;
                sum += (seen ? splat(a.data[in_a]) : Floats{}) * (seen ? load(b + in_b) : Floats{});
            }
            float* to = c + r * c_stride + v * kLanes;
            store(to, sum + load(to) * (rescale ? rescale[v] : splat(1)));
        }
    }
}

// `multiply`, or with a mask `multiply_seen`.
template <Pairs kPairs, Result kResult = Result::kAdd>
ATTNSPEC_INLINE void add_product(const float* mask, Matrix a, Index rows, const float* b, Index b_stride,
                                 Index depth, float* c, Index c_stride, const Floats* rescale = nullptr) {
    if (mask) return multiply_seen<kPairs>(mask, a, rows, b, b_stride, depth, c, c_stride, rescale);
    multiply<kResult>(a, rows, b, b_stride, depth, c, c_stride, rescale);
}
