// The one matrix product: scalars of A are broadcast against rows of B, which are kTile floats wide.

constexpr Index kTile = kLanes * kVectors;

// Rows at even steps.
struct Rows {
    float* data;
    Index stride;

    float* operator[](Index row) const { return data + row * stride; }
    Rows from(Index row) const { return {(*this)[row], stride}; }
};

// Some of a panel's rows, in any order.
struct PickedRows {
    float* data;
    Index stride;
    const std::int32_t* picks;

    float* operator[](Index row) const { return data + picks[row] * stride; }
    PickedRows from(Index row) const { return {data, stride, picks + row}; }
};

// Rows that lie anywhere, from one column on.
template <class Float>
struct ScatteredRows {
    Float* const* rows;
    Index column;

    Float* operator[](Index row) const { return rows[row] + column; }
    ScatteredRows from(Index row) const { return {rows + row, column}; }
};

template <class Matrix>
struct Transposed {
    Matrix columns;

    Transposed from(Index row) const {
        Matrix later = columns;
        later.data += row;
        return {later};
    }
};
template <class Matrix>
Transposed(Matrix) -> Transposed<Matrix>;

template <class Matrix>
ATTNSPEC_INLINE float element(const Matrix& a, Index row, Index column) {
    return a[row][column];
}
template <class Matrix>
ATTNSPEC_INLINE float element(const Transposed<Matrix>& a, Index row, Index column) {
    return a.columns[column][row];
}

// An array with a value for each pair of a step: [keys][kTile]. Or one of a tile's queries: [dim][kTile].
ATTNSPEC_INLINE Rows tile_rows(float* data) { return {data, kTile}; }

enum class Result { kSet, kAdd, kRescaleAndAdd };

template <Result kResult, int kRows, int kWidth, class A, class B, class C>
ATTNSPEC_INLINE void multiply_block(A a, B b, Index depth, C c, const Floats* rescale) {
    Floats sums[kRows][kWidth] = {};
#pragma GCC unroll 2
    for (Index d = 0; d < depth; ++d) {
        Floats row[kWidth];
        ATTNSPEC_UNROLL
        for (int v = 0; v < kWidth; ++v) row[v] = load(b[d] + v * kLanes);
        ATTNSPEC_UNROLL
        for (int r = 0; r < kRows; ++r) {
            const Floats scalar = splat(element(a, r, d));
            ATTNSPEC_UNROLL
            for (int v = 0; v < kWidth; ++v) sums[r][v] += scalar * row[v];
        }
    }
    ATTNSPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
        ATTNSPEC_UNROLL
        for (int v = 0; v < kWidth; ++v) {
            float* to = c[r] + v * kLanes;
            if constexpr (kResult == Result::kAdd) sums[r][v] += load(to);
            if constexpr (kResult == Result::kRescaleAndAdd) sums[r][v] += load(to) * rescale[v];
            store(to, sums[r][v]);
        }
    }
}

// C[rows][kTile] from A[rows][depth] and B[depth][kTile]. It fetches a little of `upcoming` with each block.
template <Result kResult, int kRows = kBlockRows, class A, class B, class C>
ATTNSPEC_INLINE void multiply(A a, Index rows, B b, Index depth, C c, const Floats* rescale = nullptr,
                              Upcoming* upcoming = nullptr) {
    // A block of one or two rows cannot hide the latency of its sums, so take smaller ones before that.
    while (rows == kRows || rows >= kRows + (kRows > 4 ? 3 : 0)) {
        if (upcoming) upcoming->fetch();
        multiply_block<kResult, kRows, kVectors>(a, b, depth, c, rescale);
        a = a.from(kRows), c = c.from(kRows), rows -= kRows;
    }
    if constexpr (kRows > 1) multiply<kResult, kRows - 1>(a, rows, b, depth, c, rescale, upcoming);
}

// Which factor of a product has a value for each pair.
enum class Pairs { kInA, kInB };

// Adds as `multiply` does, to the same bits, but leaves out the pairs that are not seen: their weight of 0
// would let in an inf or NaN. `mask` is [keys][kTile], and is 0 where they are seen.
template <Pairs kPairs, class A, class C>
__attribute__((noinline)) void multiply_seen(const float* mask, A a, Index rows, Rows b, Index depth, C c,
                                             const Floats* rescale) {
    for (Index r = 0; r < rows; ++r) {
        for (int v = 0; v < kVectors; ++v) {
            Floats sum = {};
            for (Index d = 0; d < depth; ++d) {
                const Ints seen = (kPairs == Pairs::kInA ? splat(mask[r * kTile + d])
                                                         : load(mask + d * kTile + v * kLanes)) == 0;
                sum +=
                    (seen ? splat(element(a, r, d)) : Floats{}) * (seen ? load(b[d] + v * kLanes) : Floats{});
            }
            float* to = c[r] + v * kLanes;
            store(to, sum + load(to) * (rescale ? rescale[v] : splat(1)));
        }
    }
}

// `multiply`, or with a mask `multiply_seen`.
template <Pairs kPairs, Result kResult = Result::kAdd, class A, class C>
ATTNSPEC_INLINE void add_product(const float* mask, A a, Index rows, Rows b, Index depth, C c,
                                 const Floats* rescale = nullptr, Upcoming* upcoming = nullptr) {
    if (mask) return multiply_seen<kPairs>(mask, a, rows, b, depth, c, rescale);
    multiply<kResult>(a, rows, b, depth, c, rescale, upcoming);
}
