// One query's keys, a chunk at a time, with the next chunk on its way from memory.

constexpr Index kChunk = 128;

// The rows of K or of V. Spare ones, up to a whole vector, repeat the first.
struct KeyRows {
    const char* rows[kChunk];
    Index dtype, dim;
};

struct Keys {
    Index count;
    KeyRows k, v;
    Index slots[kChunk];
    std::int32_t tokens[kChunk];
};

// Fetches the rows of K, or of V, `lead` rows before they are used.
struct ReadAhead {
    Index lead, period;
    Prefetcher prefetcher = {};
    const char* rows[kChunk];

    void start(const KeyRows& current, Index count, const KeyRows& next, Index next_count, Index bytes) {
        const char** end = std::copy(current.rows + std::min(lead, count), current.rows + count, rows);
        end = std::copy_n(next.rows, std::min(lead, next_count), end);
        prefetcher = {rows, end - rows, bytes, period};
        if (count < lead) prefetcher.fetch_rows(kLanes);  // a short list leaves no time to wait
    }
};

class KeyStream {
  public:
    ReadAhead of_k, of_v;

    KeyStream(const Problem& problem, const Task& task, Index key_lead, Index value_lead, Index period)
        : problem_(problem), task_(task), query_(task.begin), walk_(task, task.begin) {
        of_k.lead = key_lead, of_v.lead = value_lead, of_k.period = of_v.period = period;
        both_[1].count = 0;
        look_ahead(both_[1]);
    }

    // The next keys of `query`, valid until the next call; null if it has no more. Queries must come in
    // order.
    Keys* next(Index query) {
        if (query_ != query || !next_->count) return nullptr;
        of_k.prefetcher.fetch_rows(kChunk), of_v.prefetcher.fetch_rows(kChunk);
        Keys* const keys = next_;
        next_ = keys == both_ ? both_ + 1 : both_;
        look_ahead(*keys);
        return keys;
    }

  private:
    void look_ahead(const Keys& current) {
        std::int32_t places[kChunk];
        Index count;
        while (!(count = walk_.next(places, kChunk)) && query_ + 1 < task_.end)
            walk_ = KeyWalk(task_, ++query_);
        Keys& keys = *next_;
        keys.count = count;
        const std::int32_t* const tokens = task_.pass->keys;
        const Index* const slots = problem_.plan->key_slot;
        for (Index at = 0; at < count; ++at) {
            const Index token = keys.tokens[at] = tokens[places[at]];
            keys.slots[at] = slots ? slots[token] : token;
        }
        problem_.find_rows(task_.batch_row, task_.kv_head, keys.slots, count, keys.k.rows, keys.v.rows);
        for (Index at = count; at % kLanes; ++at)
            keys.k.rows[at] = keys.k.rows[0], keys.v.rows[at] = keys.v.rows[0],
            keys.tokens[at] = keys.tokens[0];
        keys.k.dtype = keys.v.dtype = problem_.dtype;
        keys.k.dim = problem_.dim, keys.v.dim = problem_.value_dim;
        of_k.start(current.k, current.count, keys.k, count, problem_.dim * problem_.item_size());
        of_v.start(current.v, current.count, keys.v, count, problem_.value_dim * problem_.item_size());
    }

    const Problem& problem_;
    const Task& task_;
    Index query_;
    KeyWalk walk_;
    Keys both_[2], *next_ = both_;
};
