// What forward and backward share when one query is taken at a time, with its keys across the lanes:
// decoding, a few long rows, and scattered links.

constexpr Index kChunk = 32;

// A few of one query's keys. Rows of float32 in whole vectors are read where they lie.
class Chunk {
  public:
    Index count = 0;
    const float *k[kChunk], *v[kChunk];
    Index slots[kChunk];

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
        count = next_count_;
        for (Index at = 0; at < count; ++at) {
            slots[at] = next_[at].slot, tokens_[at] = next_[at].token, positions_[at] = next_[at].position;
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

    // The scores [heads][kTile] of the keys from `first` on, -inf in the spare lanes. `q` has each head's,
    // scaled.
    ATTNSPEC_INLINE float* score(Interpreter& interpreter, Rows q, Index query, Index first) const {
        const Index lanes = std::min(count - first, kTile), heads = task_.head_count;
        for (Index h = 0; h < heads; ++h) {
            for (Index at = 0; at < kTile; at += kLanes)
                store(interpreter.dots() + h * kTile + at,
                      at < lanes ? dots(q[h], k + first + at, problem_.dim) : Floats{});
        }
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

    // `rows`, with zeros for the keys that their scores hide: a weight of 0 would let in an inf or NaN.
    const float* const* shown(const float* scores, const float* const* rows, const float** kept) const {
        alignas(64) static constexpr float kZeros[kMaxDim] = {};
        for (Index at = 0; at < count; ++at) kept[at] = scores[at] == -INFINITY ? kZeros : rows[at];
        return kept;
    }

    static ATTNSPEC_INLINE Floats dots(const float* x, const float* const* rows, Index dim) {
        Floats sums[kLanes] = {};
        for (Index d = 0; d < dim; d += kLanes) {
            const Floats part = load(x + d);
            ATTNSPEC_UNROLL
            for (int row = 0; row < kLanes; ++row) sums[row] += part * load(rows[row] + d);
        }
        return sum_each(sums);
    }

    // total = total * keep + the weighted sum of `rows`.
    template <int kWidth = 8>
    ATTNSPEC_INLINE void accumulate(const float* weights, const float* const* rows, Index dim, float keep,
                                    float* total, Index d = 0) const {
        for (; d + kWidth * kLanes <= round_up(dim, kLanes); d += kWidth * kLanes) {
            Floats sums[kWidth] = {};
            for (Index at = 0; at < count; ++at) {
                ATTNSPEC_UNROLL
                for (int w = 0; w < kWidth; ++w) sums[w] += weights[at] * load(rows[at] + d + w * kLanes);
            }
            ATTNSPEC_UNROLL
            for (int w = 0; w < kWidth; ++w)
                store(total + d + w * kLanes, load(total + d + w * kLanes) * keep + sums[w]);
        }
        if constexpr (kWidth > 1) accumulate<kWidth / 2>(weights, rows, dim, keep, total, d);
    }

  private:
    struct Key {
        const char *k, *v;
        Index slot;
        std::int32_t token, position;
    };

    // Finds the chunk after this one, so that its rows can be on their way.
    void look_ahead() {
        std::int32_t keys[kChunk];
        while (!(next_count_ = walk_.next(keys, kChunk)) && query_ + 1 < task_.end)
            walk_ = KeyWalk(task_, ++query_);
        for (Index at = 0; at < next_count_; ++at) {
            const Index token = task_.pass->keys[keys[at]], slot = problem_.plan->key_slot[token];
            next_[at] = {problem_.key_row(task_.batch_row, task_.kv_head, slot),
                         problem_.value_row(task_.batch_row, task_.kv_head, slot), slot, std::int32_t(token),
                         std::int32_t(problem_.plan->key_position[token])};
            prefetch(next_[at].k, problem_.dim * problem_.item_size());
            prefetch(next_[at].v, problem_.value_dim * problem_.item_size());
        }
    }

    ATTNSPEC_INLINE const float* as_floats(const char* row, Index dim, float* copy) const {
        if (problem_.dtype == kFloat32 && dim % kLanes == 0) return reinterpret_cast<const float*>(row);
        read_row(problem_.dtype, row, dim, copy);
        return copy;
    }

    const Problem& problem_;
    const Task& task_;
    float *key_copies_, *value_copies_;
    std::int32_t tokens_[kChunk], positions_[kChunk];
    Index query_, next_count_ = 0;
    KeyWalk walk_;
    Key next_[kChunk];
};
