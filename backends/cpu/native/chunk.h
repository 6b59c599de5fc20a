// What forward and backward share when one query is taken at a time, with all its heads: decoding, a few long
// rows, and links. Scores and weights are [heads][kChunk], with keys across the lanes.

constexpr Index kChunk = 64;

// With this many heads, each row of K or V is loaded once for all of them.
constexpr Index kHeadsForProducts = 3;
// With this many, products with K have the heads across the lanes, and so need no horizontal sums.
constexpr Index kHeadsAcross = std::max(kLanes / 2 + 1, 4);

// A row for each head of one query.
struct HeadRows {
    Rows rows, columns;  // [kMaxHeads][padded], and [dim][kMaxHeads] if the heads go across the lanes
    Index heads, dim;

    static Index floats(Index dim) { return 2 * kMaxHeads * padded(dim); }

    HeadRows(float* memory, Index heads, Index dim)
        : rows{memory, padded(dim)}, columns{rows[kMaxHeads], kMaxHeads}, heads(heads), dim(dim) {
        if (heads >= kHeadsForProducts) std::fill(rows[0], rows[round_up(heads, kLanes)], 0.f);
    }

    void transpose_rows() const {
        if (heads >= kHeadsAcross) transpose(rows.data, rows.stride, heads, dim, columns.data, kMaxHeads);
    }
};

// A few of one query's keys. Rows of float32 in whole tiles are read where they lie.
class Chunk {
  public:
    Index count = 0;
    const float *k[kChunk], *v[kChunk];

    Chunk(const Problem& problem, const Task& task, Scratch& scratch)
        : problem_(problem),
          task_(task),
          key_copies_(scratch.keys.reserve(kChunk * padded(problem.dim))),
          value_copies_(scratch.values.reserve(kChunk * padded(problem.value_dim))),
          query_(task.begin),
          walk_(task, task.begin) {
        look_ahead();
    }

    // Moves on to the next keys of `query`; false if it has no more. Queries must come in order.
    bool advance(Index query) {
        if (query_ != query || !next_count_) return false;
        fetch(kChunk);
        count = next_count_;
        for (Index at = 0; at < count; ++at) {
            slots_[at] = next_[at].slot, tokens_[at] = next_[at].token, positions_[at] = next_[at].position;
            k[at] = as_floats(next_[at].k, problem_.dim, key_copies_ + at * padded(problem_.dim));
            v[at] =
                as_floats(next_[at].v, problem_.value_dim, value_copies_ + at * padded(problem_.value_dim));
        }
        for (Index at = count; at % kLanes; ++at) k[at] = k[0], v[at] = v[0], positions_[at] = 0;
        look_ahead();
        return true;
    }

    Index vectors() const { return (count + kLanes - 1) / kLanes; }
    Ints positions(Index vector) const { return load<Ints>(positions_ + vector * kLanes); }

    // The scores [heads][kTile] of the keys from `first` on, -inf in the spare lanes. `q` is scaled.
    ATTNSPEC_INLINE float* score(Interpreter& interpreter, const HeadRows& q, Index query, Index first) {
        const Index lanes = std::min(count - first, kTile), heads = task_.head_count;
        dots(q, k, first, interpreter.dots());
        float* scores = interpreter.forward(
            {task_.batch_row, task_.heads, task_.pass->queries + query, tokens_ + first, lanes, heads});
        for (Index h = 0; lanes < kTile && h < heads; ++h)
            std::fill(scores + h * kTile + lanes, scores + (h + 1) * kTile, -INFINITY);
        return scores;
    }

    // Copies [heads][kTile] into [heads][kChunk].
    ATTNSPEC_INLINE void collect(const float* part, Index first, float* all) const {
        for (Index h = 0; h < task_.head_count; ++h)
            std::memcpy(all + h * kChunk + first, part + h * kTile, 4 * kTile);
    }

    // Fills [heads][kTile] with the products of `x` and the rows from `first` on. Spare vectors are zero.
    ATTNSPEC_INLINE void dots(const HeadRows& x, const float* const* rows, Index first, float* out) {
        const Index lanes = std::min(count - first, kTile);
        if (x.heads >= kHeadsAcross) return dots_across_heads(x, rows + first, lanes, out);
        for (Index at = 0; at < kTile; at += kLanes) {
            for (Index h = 0; h < x.heads; ++h)
                store(out + h * kTile + at,
                      at < lanes ? dots_of_head(x.rows[h], rows + first + at, x.dim) : Floats{});
        }
    }

    // Adds each head's weighted sum of `rows` to its total. `hiding` is null, or scores whose -inf hides a
    // pair: its weight of 0 would let in an inf or NaN.
    ATTNSPEC_INLINE void add_weighted(float* weights, const float* hiding, const float* const* rows,
                                      Index dim, Rows totals) {
        const Index heads = task_.head_count;
        if (heads >= kHeadsForProducts && !hides_any(hiding))
            return add_product_of_rows(weights, rows, dim, totals);
        for (Index h = 0; h < heads; ++h) {
            alignas(64) static constexpr float kZeros[kMaxDim] = {};
            const float* shown[kChunk];
            for (Index at = 0; hiding && at < count; ++at)
                shown[at] = hiding[h * kChunk + at] == -INFINITY ? kZeros : rows[at];
            add_for_head(weights + h * kChunk, hiding ? shown : rows, dim, totals[h]);
        }
    }

    // Adds the weighted sum of the heads' rows to each key's gradient. Slot 0 has its own at `gradients`.
    __attribute__((noinline)) void add_to_keys(float* weights, const float* hiding, Rows x, Index dim,
                                               float* gradients) const {
        const Index heads = task_.head_count;
        const Index whole = heads < kHeadsForProducts || hides_any(hiding) ? 0 : dim / kTile * kTile;
        float* rows[kChunk];
        for (Index at = 0; at < count; ++at) rows[at] = gradients + slots_[at] * dim;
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
    struct Key {
        const char *k, *v;
        Index slot;
        std::int32_t token, position;
    };

    bool hides_any(const float* scores) const {
        for (Index h = 0; scores && h < task_.head_count; ++h) {
            if (std::count(scores + h * kChunk, scores + h * kChunk + count, -INFINITY)) return true;
        }
        return false;
    }

    static ATTNSPEC_INLINE Floats dots_of_head(const float* x, const float* const* rows, Index dim) {
        Floats sums[kLanes] = {};
        for (Index d = 0; d < dim; d += kLanes) {
            const Floats part = load(x + d);
            ATTNSPEC_UNROLL
            for (int row = 0; row < kLanes; ++row) sums[row] += part * load(rows[row] + d);
        }
        return sum_each(sums);
    }

    __attribute__((noinline)) void dots_across_heads(const HeadRows& x, const float* const* rows, Index lanes,
                                                     float* out) {
        constexpr int kWidth = std::min<int>(kVectors, kMaxHeads / kLanes), kRows = 8 / kWidth;
        alignas(64) float by_key[kTile * kMaxHeads];
        const Index used = round_up(lanes, kLanes);
        for (Index at = 0; at < used; at += kRows) {
            fetch(kRows / 2);
            const ScatteredRows<const float> keys{rows + at, 0};
            for (Index h = 0; h < x.heads; h += kWidth * kLanes) {
                const Rows heads{x.columns.data + h, kMaxHeads},
                    products{by_key + at * kMaxHeads + h, kMaxHeads};
                multiply_block<Result::kSet, kRows, kWidth>(keys, heads, x.dim, products, nullptr);
            }
        }
        std::fill(by_key + used * kMaxHeads, by_key + kTile * kMaxHeads, 0.f);
        transpose(by_key, kMaxHeads, kTile, x.heads, out, kTile);
    }

    __attribute__((noinline)) void add_product_of_rows(float* weights, const float* const* rows, Index dim,
                                                       Rows totals) {
        const Index heads = task_.head_count, steps = round_up(dim, kTile) / kTile;
        for (Index d = 0; d < dim; d += kTile) {
            fetch(kChunk / 2 / steps);
            multiply<Result::kAdd>(Rows{weights, kChunk}, heads, ScatteredRows<const float>{rows, d}, count,
                                   Rows{totals.data + d, totals.stride});
        }
    }

    template <int kWidth = 8>
    ATTNSPEC_INLINE void add_for_head(const float* weights, const float* const* rows, Index dim, float* total,
                                      Index d = 0) const {
        for (; d + kWidth * kLanes <= round_up(dim, kLanes); d += kWidth * kLanes) {
            Floats sums[kWidth] = {};
            for (Index at = 0; at < count; ++at) {
                ATTNSPEC_UNROLL
                for (int w = 0; w < kWidth; ++w) sums[w] += weights[at] * load(rows[at] + d + w * kLanes);
            }
            ATTNSPEC_UNROLL
            for (int w = 0; w < kWidth; ++w)
                store(total + d + w * kLanes, load(total + d + w * kLanes) + sums[w]);
        }
        if constexpr (kWidth > 1) add_for_head<kWidth / 2>(weights, rows, dim, total, d);
    }

    // Finds the chunk after this one, so that its rows can be on their way.
    void look_ahead() {
        std::int32_t keys[kChunk];
        while (!(next_count_ = walk_.next(keys, kChunk)) && query_ + 1 < task_.end)
            walk_ = KeyWalk(task_, ++query_);
        for (Index at = 0; at < next_count_; ++at) {
            const Index token = task_.pass->keys[keys[at]], slot = problem_.plan->slot_of_key(token);
            next_[at] = {problem_.key_row(task_.batch_row, task_.kv_head, slot),
                         problem_.value_row(task_.batch_row, task_.kv_head, slot), slot, std::int32_t(token),
                         std::int32_t(problem_.plan->key_position[token])};
        }
        fetched_ = 0;
        if (task_.head_count < kHeadsAcross) fetch(kChunk);
    }

    // Asks for that many more of the next chunk's rows. Long products do so as they go, and so hide the wait.
    ATTNSPEC_INLINE void fetch(Index keys) {
        for (const Index end = std::min(fetched_ + keys, next_count_); fetched_ < end; ++fetched_) {
            prefetch(next_[fetched_].k, problem_.dim * problem_.item_size());
            prefetch(next_[fetched_].v, problem_.value_dim * problem_.item_size());
        }
    }

    ATTNSPEC_INLINE const float* as_floats(const char* row, Index dim, float* copy) const {
        const Index read_at_once = task_.head_count >= kHeadsForProducts ? kTile : kLanes;
        if (problem_.dtype == kFloat32 && (dim & (read_at_once - 1)) == 0)
            return reinterpret_cast<const float*>(row);
        read_row(problem_.dtype, row, dim, copy);
        return copy;
    }

    const Problem& problem_;
    const Task& task_;
    float *key_copies_, *value_copies_;
    Index slots_[kChunk];
    std::int32_t tokens_[kChunk], positions_[kChunk];
    Index query_, next_count_ = 0, fetched_ = 0;
    KeyWalk walk_;
    Key next_[kChunk];
};
