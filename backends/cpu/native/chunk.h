// What forward and backward share when one query is taken at a time, with all its heads: decoding, a few long
// rows, and links. Scores and weights are [heads][kChunk], with keys across the lanes.

// With this many, products with K have the heads across the lanes, and so need no horizontal sums.
constexpr Index kHeadsAcross = 9;

// A row for each head of one query.
struct HeadRows {
    Rows rows, columns;  // [kMaxHeads][padded], and [dim][kMaxHeads] if the heads go across the lanes
    Index heads, dim;

    static Index floats(Index dim) { return 2 * kMaxHeads * padded(dim); }

    HeadRows(float* memory, Index heads, Index dim)
        : rows{memory, padded(dim)}, columns{rows[kMaxHeads], kMaxHeads}, heads(heads), dim(dim) {
        std::fill(rows[heads], rows[round_up(heads, heads >= kHeadsAcross ? kLanes : kHeadBlock)], 0.f);
    }

    void transpose_rows() const {
        if (heads >= kHeadsAcross) transpose(rows.data, rows.stride, heads, dim, columns.data, kMaxHeads);
    }
};

// A few of one query's keys. Rows of whole vectors are read where they lie, in their own dtype.
class Chunk {
  public:
    Index count = 0;

    Chunk(const Problem& problem, const Task& task, Scratch& scratch)
        : problem_(problem),
          task_(task),
          key_copies_(scratch.keys.reserve(kChunk * padded(problem.dim))),
          value_copies_(scratch.values.reserve(kChunk * padded(problem.value_dim))),
          stream_(problem, task, lead(problem.dim), lead(problem.value_dim),
                  (task.head_count + kHeadBlock - 1) / kHeadBlock) {}

    // Moves on to the next keys of `query`; false if it has no more. Queries must come in order.
    bool advance(Index query) {
        if (!(keys_ = stream_.next(query))) return false;
        count = keys_->count;
        copy_if_needed(keys_->k, key_copies_), copy_if_needed(keys_->v, value_copies_);
        return true;
    }

    const KeyRows& k() const { return keys_->k; }
    const KeyRows& v() const { return keys_->v; }
    Index vectors() const { return (count + kLanes - 1) / kLanes; }

    Ints positions(Index vector) const {
        Ints lanes;
        for (int lane = 0; lane < kLanes; ++lane)
            lanes[lane] = std::int32_t(problem_.plan->key_position[keys_->tokens[vector * kLanes + lane]]);
        return lanes;
    }

    // The scores [heads][kTile] of the keys from `first` on, -inf in the spare lanes. `q` is scaled.
    ATTNSPEC_INLINE float* score(Interpreter& interpreter, const HeadRows& q, Index query, Index first) {
        const Index lanes = std::min(count - first, kTile), heads = task_.head_count;
        dots(q, k(), first, interpreter.dots());
        float* scores = interpreter.forward(
            {task_.batch_row, task_.heads, task_.pass->queries + query, keys_->tokens + first, lanes, heads});
        for (Index h = 0; lanes < kTile && h < heads; ++h)
            std::fill(scores + h * kTile + lanes, scores + (h + 1) * kTile, -INFINITY);
        return scores;
    }

    // Copies [heads][kTile] into [heads][kChunk].
    ATTNSPEC_INLINE void collect(const float* part, Index first, float* all) const {
        for (Index h = 0; h < task_.head_count; ++h)
            std::memcpy(all + h * kChunk + first, part + h * kTile, 4 * kTile);
    }

    // Fills [heads][kTile] with the products of `x` and the rows from `first` on. Spare lanes are set too.
    ATTNSPEC_INLINE void dots(const HeadRows& x, const KeyRows& keys, Index first, float* out) {
        if (x.heads >= kHeadsAcross) return dots_across_heads(x, keys, first, out);
        const StoredRows some{keys.rows + first, std::min(count - first, kTile), keys.dim};
        if (some.count < kTile) std::fill_n(out, x.heads * kTile, 0.f);
        const auto product = streams(keys.dim)        ? dots_of_heads<kFloat32, true>
                             : keys.dtype == kFloat32 ? dots_of_heads<kFloat32>
                             : keys.dtype == kFloat16 ? dots_of_heads<kFloat16>
                                                      : dots_of_heads<kBFloat16>;
        product(x.rows, x.heads, some, ahead_of(keys).prefetcher, tile_rows(out));
    }

    // Adds each head's weighted sum of the rows to its total. `hiding` is null, or scores whose -inf hides a
    // pair: its weight of 0 would let in an inf or NaN.
    ATTNSPEC_INLINE void add_weighted(const float* weights, const float* hiding, const KeyRows& keys,
                                      Rows totals) {
        if (!hides_any(hiding)) return add_to_heads(weights, keys, task_.head_count, ahead_of(keys), totals);
        for (Index h = 0; h < task_.head_count; ++h) {
            alignas(64) static constexpr char kZeros[4 * kMaxDim] = {};
            KeyRows shown = keys;
            for (Index at = 0; at < count; ++at)
                shown.rows[at] = hiding[h * kChunk + at] == -INFINITY ? kZeros : keys.rows[at];
            add_to_heads(weights + h * kChunk, shown, 1, ahead_of(keys), totals.from(h));
        }
    }

    // Adds the weighted sum of the heads' rows to each key's gradient. Slot 0 has its own at `gradients`.
    __attribute__((noinline)) void add_to_keys(float* weights, const float* hiding, Rows x, Index dim,
                                               float* gradients) const {
        const Index heads = task_.head_count;
        const Index whole = heads < 3 || hides_any(hiding) ? 0 : dim / kTile * kTile;
        float* rows[kChunk];
        for (Index at = 0; at < count; ++at) rows[at] = gradients + keys_->slots[at] * dim;
        for (Index first = 0; whole && first < count; first += kBlockRows) {
            const Index end = std::min(first + kBlockRows, count);
            for (Index d = 0; d < whole; d += kTile) {
                for (Index at = end; at < std::min(end + kBlockRows, count); ++at)
                    prefetch(rows[at] + d, 4 * kTile);
                multiply<Result::kAdd>(Transposed{Rows{weights + first, kChunk}}, end - first,
                                       Rows{x.data + d, x.stride}, heads,
                                       ScatteredRows<float>{rows + first, d});
            }
        }
        for (Index at = 0; whole < dim && at < count; ++at) {
            for (Index h = 0; h < heads; ++h) {
                if (!hiding || hiding[h * kChunk + at] != -INFINITY)
                    blend_row(rows[at] + whole, 1, x[h] + whole, weights[h * kChunk + at], dim - whole);
            }
        }
    }

  private:
    bool hides_any(const float* scores) const {
        for (Index h = 0; scores && h < task_.head_count; ++h) {
            if (std::count(scores + h * kChunk, scores + h * kChunk + count, -INFINITY)) return true;
        }
        return false;
    }

    bool is_read_in_place(Index dim) const {
        return dim % kLanes == 0 && (problem_.dtype == kFloat32 || task_.head_count < kHeadsAcross);
    }

    // As few_heads.h means it.
    bool streams(Index dim) const {
        return problem_.dtype == kFloat32 && task_.head_count <= kHeadBlock && is_read_in_place(dim);
    }

    // In rows. A stream asks for 16 KB ahead: more would leave the L1 cache before it is used.
    Index lead(Index dim) const { return streams(dim) ? std::clamp<Index>(4096 / dim, 8, kChunk) : kChunk; }

    ReadAhead& ahead_of(const KeyRows& keys) { return &keys == &keys_->k ? stream_.of_k : stream_.of_v; }

    ATTNSPEC_INLINE void copy_if_needed(KeyRows& keys, float* copies) const {
        if (is_read_in_place(keys.dim)) return;
        for (Index at = 0; at < count; ++at) {
            read_row(keys.dtype, keys.rows[at], keys.dim, copies + at * padded(keys.dim));
            keys.rows[at] = reinterpret_cast<const char*>(copies + at * padded(keys.dim));
        }
        for (Index at = count; at % kLanes; ++at) keys.rows[at] = keys.rows[0];
        keys.dtype = kFloat32;
    }

    __attribute__((noinline)) void dots_across_heads(const HeadRows& x, const KeyRows& keys, Index first,
                                                     float* out) {
        constexpr int kWidth = std::min<int>(kVectors, kMaxHeads / kLanes), kRows = 8 / kWidth;
        alignas(64) float by_key[kTile * kMaxHeads];
        const Index used = round_up(std::min(count - first, kTile), kLanes);
        for (Index at = 0; at < used; at += kRows) {
            ahead_of(keys).prefetcher.fetch_rows(kRows);
            const float* floats[kRows];
            for (int row = 0; row < kRows; ++row)
                floats[row] = reinterpret_cast<const float*>(keys.rows[first + at + row]);
            for (Index h = 0; h < x.heads; h += kWidth * kLanes) {
                const Rows heads{x.columns.data + h, kMaxHeads},
                    products{by_key + at * kMaxHeads + h, kMaxHeads};
                multiply_block<Result::kSet, kRows, kWidth>(ScatteredRows<const float>{floats, 0}, heads,
                                                            x.dim, products, nullptr);
            }
        }
        std::fill(by_key + used * kMaxHeads, by_key + kTile * kMaxHeads, 0.f);
        transpose(by_key, kMaxHeads, kTile, x.heads, out, kTile);
    }

    // A few rows at a time with all their columns, so that they are read in the order they were asked for.
    ATTNSPEC_INLINE void add_to_heads(const float* weights, const KeyRows& keys, Index heads,
                                      ReadAhead& ahead, Rows totals) {
        const auto add = streams(keys.dim)        ? add_for_heads<kFloat32, true>
                         : keys.dtype == kFloat32 ? add_for_heads<kFloat32>
                         : keys.dtype == kFloat16 ? add_for_heads<kFloat16>
                                                  : add_for_heads<kBFloat16>;
        for (Index first = 0; first < count; first += ahead.lead) {
            const StoredRows some{keys.rows + first, std::min(ahead.lead, count - first), keys.dim};
            add(weights + first, heads, some, ahead.prefetcher, totals);
        }
    }

    const Problem& problem_;
    const Task& task_;
    float *key_copies_, *value_copies_;
    KeyStream stream_;
    Keys* keys_ = nullptr;
};
