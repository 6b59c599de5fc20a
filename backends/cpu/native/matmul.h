// The kernel's matrix product, the sizes of its operands, and the prefetching that runs between its blocks.
//
// In C = A B, each scalar of A is broadcast against a row of B, which is kTile floats wide. For scores, A is
// some keys and B is a tile's queries, transposed. So C has a row for each key and a lane for each query. A
// matrix is any of the small types below that can find a row, so one product serves forward, backward and
// `top`.

constexpr Index kTile = kLanes * kVectors;  // the queries in a tile
constexpr Index kStep = 96;                 // the keys in one step of the softmax

// Returns the stride for rows of `dim` floats. It is whole tiles and a little more, since a power of two
// would crowd a few sets of the L1 cache.
constexpr Index padded(Index dim) { return round_up(dim, kTile) + 16; }

// ---- Prefetching ----

constexpr Index kLine = 64;  // bytes

ATTNSPEC_INLINE void prefetch(const void* row, Index bytes) {
    for (Index at = 0; at < bytes; at += kLine) __builtin_prefetch(static_cast<const char*>(row) + at);
}

// A Prefetcher asks memory for a list of rows, a little at a time, while earlier rows are multiplied. A burst
// of requests would stall the products, and the processor drops those that it has no room for.
class Prefetcher {
  public:
    Prefetcher() = default;
    // Only one call of `fetch` in each `period` does anything.
    Prefetcher(const char* const* rows, Index count, Index bytes, Index period = 1)
        : row_(rows), end_(rows + count), bytes_(bytes), period_(period) {}

    // Asks for the next bytes of a row, and perhaps a few past its end.
    template <Index kBytes>
    ATTNSPEC_INLINE void fetch() {
        if (row_ == end_ || --wait_ > 0) return;
        wait_ = period_;
        prefetch(*row_ + done_, kBytes);
        if ((done_ += std::max(kBytes, kLine)) >= bytes_) ++row_, done_ = 0;
    }

    // Asks for the next kRows rows of that size, whether they are listed one by one or as one long row.
    template <Index kRows, Index kRowBytes>
    ATTNSPEC_INLINE void fetch_several() {
        if (bytes_ > kRowBytes) return fetch<round_up(kRows * kRowBytes, kLine)>();
        if (--wait_ > 0) return;
        wait_ = period_;
        fetch_rows(kRows);
    }

    ATTNSPEC_INLINE void fetch_rows(Index rows) {
        for (; rows && row_ != end_; --rows, done_ = 0) prefetch(*row_++ + done_, bytes_ - done_);
    }

  private:
    const char *const *row_ = nullptr, *const *end_ = nullptr;
    Index bytes_ = 0;
    Index period_ = 1;
    Index wait_ = 0;
    Index done_ = 0;
};

// Upcoming is the rows that a task reads or writes next, which are fetched while it multiplies tiles.
struct Upcoming {
    Prefetcher q, out, k, v;
    Index keys_at_once = 1;

    ATTNSPEC_INLINE void fetch() {
        q.fetch_rows(1);
        out.fetch_rows(1);
        k.fetch_rows(keys_at_once);
        v.fetch_rows(keys_at_once);
    }
};

// ---- Products ----

// Rows is a matrix whose rows lie at even steps. In each kind of matrix, `from` drops the rows before that
// one.
struct Rows {
    float* data;
    Index stride;

    float* operator[](Index row) const { return data + row * stride; }
    Rows from(Index row) const { return {(*this)[row], stride}; }
};

// WordRows is a matrix B that holds words (words.h). Then so does A, and a product's depth counts words.
struct WordRows : Rows {};

// PickedRows is some rows of a matrix, in any order.
struct PickedRows {
    float* data;
    Index stride;
    const std::int32_t* picks;

    float* operator[](Index row) const { return data + picks[row] * stride; }
    PickedRows from(Index row) const { return {data, stride, picks + row}; }
};

// ScatteredRows is rows that lie anywhere in memory, from one column on.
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

// Views an array as rows of kTile: a value for each pair, [keys][kTile], or a tile's queries, [dim][kTile].
ATTNSPEC_INLINE Rows tile_rows(float* data) { return {data, kTile}; }

// Result says whether a product replaces C, does so once its own lanes are rescaled, is added to C, or is
// added once C's lanes are rescaled.
enum class Result { kSet, kRescaleAndSet, kAdd, kRescaleAndAdd };

// Computes kRows rows of the product, kWidth vectors wide, with all the sums in registers.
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
            const float scalar = element(a, r, d);
            ATTNSPEC_UNROLL
            for (int v = 0; v < kWidth; ++v) {
                if constexpr (std::is_same_v<B, WordRows>) {
                    sums[r][v] = add_words(sums[r][v], spread(scalar), row[v]);
                } else {
                    sums[r][v] += scalar * row[v];
                }
            }
        }
    }
    ATTNSPEC_UNROLL
    for (int r = 0; r < kRows; ++r) {
        ATTNSPEC_UNROLL
        for (int v = 0; v < kWidth; ++v) {
            float* to = c[r] + v * kLanes;
            if constexpr (kResult == Result::kRescaleAndSet) sums[r][v] *= rescale[v];
            if constexpr (kResult == Result::kAdd) sums[r][v] += load(to);
            if constexpr (kResult == Result::kRescaleAndAdd) sums[r][v] += load(to) * rescale[v];
            store(to, sums[r][v]);
        }
    }
}

// Multiplies A[rows][depth] by B[depth][kTile] into C[rows][kTile], or only their first kWidth vectors. It
// fetches a little of `upcoming` with each block.
template <Result kResult, int kWidth = kVectors, int kRows = kBlockRows, class A, class B, class C>
ATTNSPEC_INLINE void multiply(A a, Index rows, B b, Index depth, C c, const Floats* rescale = nullptr,
                              Upcoming* upcoming = nullptr) {
    // Blocks of one or two rows are slow, so avoid leaving one: with kRows = 6, 7 rows go as 4 and 3.
    while (rows == kRows || rows >= kRows + (kRows > 4 ? 3 : 0)) {
        if (upcoming) upcoming->fetch();
        multiply_block<kResult, kRows, kWidth>(a, b, depth, c, rescale);
        a = a.from(kRows);
        c = c.from(kRows);
        rows -= kRows;
    }
    if constexpr (kRows > 1) multiply<kResult, kWidth, kRows - 1>(a, rows, b, depth, c, rescale, upcoming);
}

// Pairs says which factor of a product has a value for each pair.
enum class Pairs { kInA, kInB };

// Adds as `multiply` does, with the same rounding, but skips unseen pairs, since 0 times inf or NaN is NaN.
// `mask` is laid out as the factor that has the pairs, and is 0 at a pair that is seen.
template <Pairs kPairs, class A, class C>
__attribute__((noinline)) void multiply_seen(const float* mask, A a, Index rows, WordRows b, Index depth, C c,
                                             const Floats* rescale) {
    for (Index r = 0; r < rows; ++r) {
        for (int v = 0; v < kVectors; ++v) {
            Floats sum = {};
            for (Index d = 0; d < depth; ++d) {
                const Floats hidden =
                    kPairs == Pairs::kInA ? spread(mask[r * kTile + d]) : load(mask + d * kTile + v * kLanes);
                sum = add_words(sum, without_masked(spread(element(a, r, d)), hidden),
                                without_masked(load(b[d] + v * kLanes), hidden));
            }
            float* to = c[r] + v * kLanes;
            store(to, sum + load(to) * (rescale ? rescale[v] : splat(1)));
        }
    }
}

// Calls `multiply_seen` if there is a mask, and else `multiply`.
template <Pairs kPairs, Result kResult = Result::kAdd, int kWidth = kVectors, class A, class C>
ATTNSPEC_INLINE void add_product(const float* mask, A a, Index rows, WordRows b, Index depth, C c,
                                 const Floats* rescale = nullptr, Upcoming* upcoming = nullptr) {
    if (mask) return multiply_seen<kPairs>(mask, a, rows, b, depth, c, rescale);
    multiply<kResult, kWidth>(a, rows, b, depth, c, rescale, upcoming);
}
