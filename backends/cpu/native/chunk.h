// One of the two ways through a task: one query at a time, with all its heads, and keys across the vector
// lanes. forward.h and backward.h use it where the tiles of tile.h would be mostly empty: in decoding, for a
// few long rows, and for scattered links.
//
// A chunk is up to kChunk keys of one query, and its scores and weights are [heads][kChunk]. Each row of K
// and V is used only a few times, so memory sets the speed. Rows are therefore read where they lie, in their
// own dtype, and the next chunk's are prefetched meanwhile. `Chunk`, at the end, is what forward and backward
// call.

// ---- Listing a query's keys ----

constexpr Index kChunk = 128;

// Returns the most keys in a chunk of that task. On several KV heads they are few, so that their rows are
// still in the processor's cache when the last head comes to them.
inline Index chunk_size(const Problem& problem, const Task& task) {
    if (task.kv_count == 1) return kChunk;
    const Index key_bytes = task.kv_count * (row_bytes(problem.key_dtype(), problem.dim) +
                                             row_bytes(problem.value_dtype(), problem.value_dim));
    return std::clamp<Index>((24 << 10) / key_bytes / 16 * 16, 16, kChunk);
}

// KeyRows is a chunk's rows of K, or of V. Spare ones, up to a whole vector, repeat the first.
struct KeyRows {
    const char* rows[kChunk];
    Index dtype, dim;
};

// Keys is the keys of one chunk.
struct Keys {
    Index count;
    KeyRows k, v;
    Index slots[kChunk];
    std::int32_t tokens[kChunk];
};

// A ReadAhead fetches the rows of K, or of V, `lead` rows before they are used.
struct ReadAhead {
    Index lead, period;
    Prefetcher prefetcher = {};
    const char* rows[kChunk];

    void start(const KeyRows& current, Index count, const KeyRows& next, Index next_count, Index bytes) {
        // In our own cache a whole chunk mostly lies in one piece, whose rows may straddle cache lines.
        if (lead == kChunk && next_count == kChunk &&
            next.rows[kChunk - 1] - next.rows[0] == (kChunk - 1) * bytes) {
            rows[0] = next.rows[0];
            prefetcher = {rows, 1, kChunk * bytes, period};
            return;
        }
        const char** end = std::copy(current.rows + std::min(lead, count), current.rows + count, rows);
        end = std::copy_n(next.rows, std::min(lead, next_count), end);
        prefetcher = {rows, end - rows, bytes, period};
        if (count < lead) prefetcher.fetch_rows(kLanes);  // a short list leaves no time to wait
    }

    // In a task of `shares` KV heads, each fetches a share of the next chunk's rows on all of them, in the
    // order in which those lie in memory. `next` has the first head's.
    void start_share(const KeyRows& next, Index count, const View& view, Index share, Index shares) {
        const Index size = item_size(next.dtype);
        const bool is_by_token = view.head_stride < view.row_stride;
        Index key = is_by_token ? share * count / shares : 0;
        Index head = is_by_token ? share * count % shares : share;
        for (Index at = 0; at < count; ++at) {
            rows[at] = next.rows[key] + head * view.head_stride * size;
            if (is_by_token && ++head == shares) head = 0;
            key += !is_by_token || head == 0;
        }
        prefetcher = {rows, count, row_bytes(next.dtype, next.dim), period};
    }
};

// A KeyStream lists a task's chunks, query by query. It stays one chunk ahead, so that its rows can be
// fetched.
class KeyStream {
  public:
    ReadAhead of_k, of_v;

    KeyStream(const Problem& problem, const Task& task, Index key_lead, Index value_lead, Index period)
        : problem_(problem), task_(task), query_(task.begin), walk_(task, task.begin) {
        of_k.lead = key_lead;
        of_v.lead = value_lead;
        of_k.period = of_v.period = period;
        both_[1].count = 0;
        look_ahead(both_[1]);
    }

    // Returns the next keys of `query`, valid until the next call, or null if it has no more. Queries must
    // come in order.
    Keys* next(Index query) {
        if (query_ != query || !next_->count) return nullptr;
        of_k.prefetcher.fetch_rows(kChunk);
        of_v.prefetcher.fetch_rows(kChunk);
        Keys* const keys = next_;
        next_ = keys == both_ ? both_ + 1 : both_;
        look_ahead(*keys);
        return keys;
    }

    // In a task of several KV heads, sets `keys` to that one's rows of the chunk that `next` gave last.
    void turn_to(Index member, Keys& keys) {
        const Keys& first = both_[next_ == both_];
        keys.count = first.count;
        const auto move = [&](const KeyRows& from, const View& view, KeyRows& to) {
            const Index offset = member * view.head_stride * item_size(from.dtype);
            for (Index at = 0; at < round_up(first.count, kLanes); ++at) to.rows[at] = from.rows[at] + offset;
            to.dtype = from.dtype;
            to.dim = from.dim;
        };
        move(first.k, problem_.k, keys.k);
        move(first.v, problem_.v, keys.v);
        if (member == 0) std::copy_n(first.tokens, round_up(first.count, kLanes), keys.tokens);
        of_k.start_share(next_->k, next_->count, problem_.k, member, task_.kv_count);
        of_v.start_share(next_->v, next_->count, problem_.v, member, task_.kv_count);
    }

  private:
    void look_ahead(const Keys& current) {
        std::int32_t places[kChunk];
        Index count;
        while (!(count = walk_.next(places, chunk_size(problem_, task_))) && query_ + 1 < task_.end)
            walk_ = KeyWalk(task_, ++query_);
        Keys& keys = *next_;
        keys.count = count;
        const std::int32_t* const tokens = task_.pass->keys;
        const Index* const slots = problem_.plan->key_slot;
        if (count && places[count - 1] - places[0] == count - 1) {  // they ascend
            std::copy_n(tokens + places[0], count, keys.tokens);
        } else {
            for (Index at = 0; at < count; ++at) keys.tokens[at] = tokens[places[at]];
        }
        for (Index at = 0; at < count; ++at)
            keys.slots[at] = slots ? slots[keys.tokens[at]] : keys.tokens[at];
        // Where the keys fill whole pages of our own cache, which is usual, only each page's first is looked
        // up.
        constexpr Index kPage = Index{1} << Pages::kSlotBits;
        const bool is_in_slabs = problem_.pages && !problem_.pages->ids;
        const Index key_bytes = problem_.k.row_stride * item_size(problem_.key_dtype());
        const Index value_bytes = problem_.v.row_stride * item_size(problem_.value_dtype());
        for (Index at = 0, run; at < count; at += run) {
            run = is_in_slabs ? std::min(kPage - keys.slots[at] % kPage, count - at) : count;
            Index gaps = 0;
            for (Index later = 0; is_in_slabs && later < run; ++later)
                gaps |= keys.slots[at + later] - keys.slots[at] - later;
            const Index found = is_in_slabs && !gaps ? 1 : run;
            problem_.find_rows(task_.batch_row, task_.kv_head, keys.slots + at, found, keys.k.rows + at,
                               keys.v.rows + at);
            for (Index later = found; later < run; ++later) {
                keys.k.rows[at + later] = keys.k.rows[at] + later * key_bytes;
                keys.v.rows[at + later] = keys.v.rows[at] + later * value_bytes;
            }
        }
        for (Index at = count; at % kLanes; ++at) {
            keys.k.rows[at] = keys.k.rows[0];
            keys.v.rows[at] = keys.v.rows[0];
            keys.tokens[at] = keys.tokens[0];
        }
        keys.k.dtype = problem_.key_dtype();
        keys.v.dtype = problem_.value_dtype();
        keys.k.dim = problem_.dim;
        keys.v.dim = problem_.value_dim;
        of_k.start(current.k, current.count, keys.k, count, row_bytes(keys.k.dtype, keys.k.dim));
        of_v.start(current.v, current.count, keys.v, count, row_bytes(keys.v.dtype, keys.v.dim));
    }

    const Problem& problem_;
    const Task& task_;
    Index query_;
    KeyWalk walk_;
    Keys both_[2];
    Keys* next_ = both_;
};

// ---- Products of a few heads with rows of K or V ----

// `kStreams` is for up to kHeadBlock heads in float32, which would outrun memory. A loop then takes one cache
// line at a time, so that its prefetches come evenly. Packed rows are the opposite: instructions set their
// speed. So the usual sizes are compiled in as `kDim`, which is 0 for any other.

constexpr int kHeadBlock = 4;  // heads that share each load

// StoredRows is some rows of K or V. Spare ones, up to a whole vector, can be read too.
struct StoredRows {
    const char* const* rows;
    Index count, dim;
};

// Loads kLanes numbers of a stored row, from column `d` on. Of a packed row, which must be one group, they
// are its codes: the caller applies its step and its middle to whole sums. `half` is half of the row's size.
template <Dtype kType>
ATTNSPEC_INLINE Floats load_columns(const char* row, Index d, Index half) {
    if constexpr (kType == kPacked8)
        return __builtin_convertvector(widen_bytes(row + kHeaderBytes + d), Floats);
    if constexpr (kType == kPacked4)
        return half_bytes(widen_bytes(row + kHeaderBytes + (d < half ? d : d - half)), d >= half);
    if constexpr (!is_packed(kType)) return widen<kType>(row + d * item_size(kType));
}

// Computes the dot products of kHeads heads with the keys. It keeps as many sums as a vector has lanes, so
// that one `sum_each` finishes them all.
template <Dtype kType, bool kStreams, Index kDim, int kHeads>
ATTNSPEC_INLINE void dots_of_block(Rows x, StoredRows keys, Prefetcher& following, Rows out) {
    if constexpr (kDim) keys.dim = kDim, x.stride = padded(kDim);
    constexpr int kKeys = kLanes / kHeads;
    constexpr int kRows = std::min<int>(kKeys, kStreams ? kLine / sizeof(Floats) : kHeads > 1 ? 4 : 8);
    Prefetcher ahead = following;  // a copy stays in registers
    for (Index first = 0; first < keys.count; first += kKeys) {
        Floats sums[kLanes] = {};
        ATTNSPEC_UNROLL
        for (int key = 0; key < kKeys; key += kRows) {
            if (first + key >= keys.count) break;
            if constexpr (kDim) ahead.fetch_several<kRows, row_bytes(kType, kDim)>();
            const auto add_products = [&](Index d) __attribute__((always_inline)) {
                Floats parts[kRows];
                ATTNSPEC_UNROLL
                for (int r = 0; r < kRows; ++r)
                    parts[r] = load_columns<kType>(keys.rows[first + key + r], d, keys.dim / 2);
                ATTNSPEC_UNROLL
                for (int h = 0; h < kHeads; ++h) {
                    const Floats head = load(x[h] + d);
                    ATTNSPEC_UNROLL
                    for (int r = 0; r < kRows; ++r) sums[h * kKeys + key + r] += head * parts[r];
                }
            };
            ATTNSPEC_UNROLL
            for (Index d = 0; d < kDim; d += kLanes) add_products(d);
            for (Index d = 0; !kDim && d < keys.dim; d += kLanes) {
                ahead.fetch<kRows * kLanes * item_size(kType)>();
                add_products(d);
            }
        }
        alignas(64) float products[kLanes];
        store(products, sum_each(sums));
        for (int h = 0; h < kHeads; ++h) std::memcpy(out[h] + first, products + h * kKeys, 4 * kKeys);
    }
    following = ahead;
}

// Fills `out`, [heads][keys], with dot products. Both `x` and `out` have spare rows, up to a whole block of
// heads.
template <Dtype kType, bool kStreams = false, Index kDim = 0>
__attribute__((noinline)) void dots_of_heads(Rows x, Index heads, StoredRows keys, Prefetcher& following,
                                             Rows out) {
    for (; heads > 2; heads -= kHeadBlock, x = x.from(kHeadBlock), out = out.from(kHeadBlock))
        dots_of_block<kType, kStreams, kDim, kHeadBlock>(x, keys, following, out);
    if (heads == 2) dots_of_block<kType, kStreams, kDim, 2>(x, keys, following, out);
    if (heads == 1) dots_of_block<kType, kStreams, kDim, 1>(x, keys, following, out);
}

// Adds the weighted rows to kHeads totals, from column `d` on: kWidth vectors at a time, and then fewer.
template <Dtype kType, Index kDim, int kHeads, int kWidth>
ATTNSPEC_INLINE void add_columns(const float* weights, StoredRows keys, Prefetcher& following, Rows totals,
                                 Index d = 0) {
    if constexpr (kDim) keys.dim = kDim;
    Prefetcher ahead = following;
    const auto add_from = [&](Index d) __attribute__((always_inline)) {
        Floats sums[kHeads][kWidth] = {};
        for (Index at = 0; at < keys.count; ++at) {
            if constexpr (!kDim) {
                ahead.fetch<kWidth * kLanes * item_size(kType)>();
            } else if (at % 8 == 0) {  // these columns' share of eight rows
                ahead.fetch_several<ceil_div(8 * kWidth * kLanes, kDim), row_bytes(kType, kDim)>();
            }
            Floats parts[kWidth];
            ATTNSPEC_UNROLL
            for (int w = 0; w < kWidth; ++w)
                parts[w] = load_columns<kType>(keys.rows[at], d + w * kLanes, keys.dim / 2);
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
    };
    ATTNSPEC_UNROLL
    for (Index first = 0; first < kDim; first += kWidth * kLanes) add_from(first);
    for (; !kDim && d + kWidth * kLanes <= round_up(keys.dim, kLanes); d += kWidth * kLanes) add_from(d);
    following = ahead;
    if constexpr (kWidth > 1 && !kDim)
        add_columns<kType, kDim, kHeads, kWidth / 2>(weights, keys, following, totals, d);
}

// Adds to each head's total the rows, weighted by [heads][kChunk].
template <Dtype kType, bool kStreams = false, Index kDim = 0, int kHeads = kHeadBlock>
__attribute__((noinline)) void add_for_heads(const float* weights, Index heads, StoredRows keys,
                                             Prefetcher& following, Rows totals) {
    constexpr int kSums = std::max(kLanes, 8);  // half the registers
    constexpr int kWidth = kStreams ? kLine / sizeof(Floats) : std::min(kSums / (kHeads > 2 ? 4 : kHeads), 8);
    for (; heads >= kHeads; heads -= kHeads, weights += kHeads * kChunk, totals = totals.from(kHeads))
        add_columns<kType, kDim, kHeads, kDim ? std::min<int>(kWidth, kDim / kLanes) : kWidth>(
            weights, keys, following, totals);
    if constexpr (kHeads > 1) {
        if (heads) add_for_heads<kType, kStreams, kDim, kHeads - 1>(weights, heads, keys, following, totals);
    }
}

// Products are the two functions above for one kind of row.
struct Products {
    decltype(&dots_of_heads<kFloat32>) dots;
    decltype(&add_for_heads<kFloat32>) add;
};

template <Dtype kType, bool kStreams = false, Index kDim = 0>
constexpr Products kProducts{dots_of_heads<kType, kStreams, kDim>, add_for_heads<kType, kStreams, kDim>};

template <Dtype kType>
Products packed_products(Index dim) {
    return dim == 64    ? kProducts<kType, false, 64>
           : dim == 128 ? kProducts<kType, false, 128>
                        : kProducts<kType>;
}

// ---- Chunks ----

// From this many heads on, products with K have the heads across the lanes, and so need no sums across lanes.
constexpr Index kHeadsAcross = 9;

// HeadRows holds a row for each head of one query.
struct HeadRows {
    Rows rows, columns;  // [kMaxHeads][padded], and [dim][kMaxHeads] if the heads go across the lanes
    Index heads, dim;
    float sums[kMaxHeads];  // of each row, for products with packed keys

    static Index floats(Index dim) { return 2 * kMaxHeads * padded(dim); }

    HeadRows() = default;
    HeadRows(float* memory, Index heads, Index dim)
        : rows{memory, padded(dim)}, columns{rows[kMaxHeads], kMaxHeads}, heads(heads), dim(dim) {
        std::fill(rows[heads], rows[round_up(heads, heads >= kHeadsAcross ? kLanes : kHeadBlock)], 0.f);
    }

    void transpose_rows() const {
        if (heads >= kHeadsAcross) transpose(rows.data, rows.stride, heads, dim, columns.data, kMaxHeads);
    }

    void sum_rows() {
        for (Index h = 0; h < heads; ++h) {
            Floats sum = {};
            for (Index d = 0; d < dim; d += kLanes) sum += load(rows[h] + d);
            sums[h] = sum_lanes(sum);
        }
    }
};

// A Chunk goes through a task's keys, and computes the products of the current ones with their query.
class Chunk {
  public:
    Index count = 0;
    Index member = 0;  // which of the task's KV heads it is on

    Chunk(const Problem& problem, const Task& task, Scratch& scratch)
        : problem_(problem),
          task_(task),
          key_copies_(scratch.keys.reserve(kChunk * padded(problem.dim))),
          value_copies_(scratch.values.reserve(kChunk * padded(problem.value_dim))),
          stream_(problem, task, lead(problem.key_dtype(), problem.dim),
                  lead(problem.value_dtype(), problem.value_dim),
                  (task.head_count + kHeadBlock - 1) / kHeadBlock) {}

    // Moves on to the next keys of `query`. Returns false if it has no more. Queries must come in order. Each
    // chunk comes once for each of the task's KV heads.
    bool advance(Index query) {
        if (!keys_ || ++member == task_.kv_count) {
            member = 0;
            if (!(keys_ = stream_.next(query))) return false;
        }
        if (task_.kv_count > 1) stream_.turn_to(member, *(keys_ = &of_member_));
        count = keys_->count;
        copy_if_needed(keys_->k, problem_.key_column_stride(), key_copies_);
        copy_if_needed(keys_->v, problem_.value_column_stride(), value_copies_);
        return true;
    }

    const KeyRows& k() const { return keys_->k; }
    const KeyRows& v() const { return keys_->v; }
    const std::int32_t* query_heads() const { return task_.heads + member * task_.head_count; }
    Index token(Index at) const { return keys_->tokens[at]; }
    Index vectors() const { return (count + kLanes - 1) / kLanes; }

    Ints positions(Index vector) const {
        Ints lanes;
        for (int lane = 0; lane < kLanes; ++lane)
            lanes[lane] = std::int32_t(problem_.plan->key_position[keys_->tokens[vector * kLanes + lane]]);
        return lanes;
    }

    // Returns the scores, [heads][kTile], of the keys from `first` on, with -inf in the spare lanes. `q` is
    // scaled.
    ATTNSPEC_INLINE float* score(Interpreter& interpreter, const HeadRows& q, Index query, Index first) {
        const Index lanes = std::min(count - first, kTile);
        const Index heads = task_.head_count;
        dots(q, k(), first, interpreter.dots());
        float* scores = interpreter.forward({task_.batch_row, query_heads(), task_.pass->queries + query,
                                             keys_->tokens + first, lanes, heads});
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
        products(keys).dots(x.rows, x.heads, some, ahead_of(keys).prefetcher, tile_rows(out));
        for (Index at = 0; is_packed(keys.dtype) && at < some.count; at += kLanes) {
            const Words headers = headers_of(some.rows + at);
            for (Index h = 0; h < x.heads; ++h) {
                float* dots = out + h * kTile + at;
                store(dots, load(dots) * steps_of(headers) + x.sums[h] * middles_of(headers));
            }
        }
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

    // Adds the weighted sum of the heads' rows to each key's gradient. That of slot 0 is at `gradients`.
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

    bool is_read_in_place(Index dtype, Index dim) const {
        if (is_packed(dtype) && (group_count(dim) > 1 || dim * bits_of(dtype) % (8 * kLanes))) return false;
        return dim % kLanes == 0 && (dtype == kFloat32 || task_.head_count < kHeadsAcross);
    }

    // Returns the dtype in which the rows are stored, even if they have been copied since.
    Index stored_dtype(const KeyRows& keys) const {
        return &keys == &keys_->k ? problem_.key_dtype() : problem_.value_dtype();
    }

    // Loads the headers of kLanes packed rows.
    static ATTNSPEC_INLINE Words headers_of(const char* const* rows) {
        Words headers;
        ATTNSPEC_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) headers[lane] = load<std::uint32_t>(rows[lane]);
        return headers;
    }

    // Returns whether the products are to use `kStreams`.
    bool streams(Index dtype, Index dim) const {
        return dtype == kFloat32 && task_.head_count <= kHeadBlock && is_read_in_place(dtype, dim);
    }

    Products products(const KeyRows& keys) const {
        if (streams(stored_dtype(keys), keys.dim)) return kProducts<kFloat32, true>;
        switch (keys.dtype) {
            case kFloat32:
                return kProducts<kFloat32>;
            case kFloat16:
                return kProducts<kFloat16>;
            case kBFloat16:
                return kProducts<kBFloat16>;
            case kPacked8:
                return packed_products<kPacked8>(keys.dim);
            default:
                return packed_products<kPacked4>(keys.dim);
        }
    }

    // Returns how many rows ahead to fetch. A stream asks for 16 KB: more would leave the L1 cache before it
    // is used.
    Index lead(Index dtype, Index dim) const {
        return dim && streams(dtype, dim) ? std::clamp<Index>(4096 / dim, 8, kChunk) : kChunk;
    }

    ReadAhead& ahead_of(const KeyRows& keys) { return &keys == &keys_->k ? stream_.of_k : stream_.of_v; }

    // Points `keys` at padded float32 copies of its rows, unless they can be read in place.
    ATTNSPEC_INLINE void copy_if_needed(KeyRows& keys, Index column_stride, float* copies) const {
        if (is_read_in_place(keys.dtype, keys.dim) && column_stride == 1) return;
        for (Index at = 0; at < count; ++at) {
            read_stored(keys.dtype, keys.rows[at], column_stride, keys.dim, copies + at * padded(keys.dim));
            keys.rows[at] = reinterpret_cast<const char*>(copies + at * padded(keys.dim));
        }
        for (Index at = count; at % kLanes; ++at) keys.rows[at] = keys.rows[0];
        keys.dtype = kFloat32;
    }

    // Does what `dots` does, with the heads across the lanes.
    __attribute__((noinline)) void dots_across_heads(const HeadRows& x, const KeyRows& keys, Index first,
                                                     float* out) {
        constexpr int kWidth = std::min<int>(kVectors, kMaxHeads / kLanes);
        constexpr int kRows = 8 / kWidth;
        alignas(64) float by_key[kTile * kMaxHeads];
        const Index used = round_up(std::min(count - first, kTile), kLanes);
        for (Index at = 0; at < used; at += kRows) {
            ahead_of(keys).prefetcher.fetch_rows(kRows);
            const float* floats[kRows];
            for (int row = 0; row < kRows; ++row)
                floats[row] = reinterpret_cast<const float*>(keys.rows[first + at + row]);
            for (Index h = 0; h < x.heads; h += kWidth * kLanes) {
                const Rows heads{x.columns.data + h, kMaxHeads};
                const Rows products{by_key + at * kMaxHeads + h, kMaxHeads};
                multiply_block<Result::kSet, kRows, kWidth>(ScatteredRows<const float>{floats, 0}, heads,
                                                            x.dim, products, nullptr);
            }
        }
        std::fill(by_key + used * kMaxHeads, by_key + kTile * kMaxHeads, 0.f);
        transpose(by_key, kMaxHeads, kTile, x.heads, out, kTile);
    }

    // Adds the weighted middles of packed rows to each column of the totals. Returns `of_codes`, which it
    // fills with the weights times the rows' steps.
    ATTNSPEC_INLINE const float* add_middles(const float* weights, const KeyRows& keys, Index heads,
                                             Rows totals, float* of_codes) const {
        Words headers[kChunk / kLanes];
        for (Index at = 0; at < count; at += kLanes)
            headers[at / kLanes] =
                lane_numbers() < std::int32_t(count - at) ? headers_of(keys.rows + at) : Words{};
        for (Index h = 0; h < heads; ++h) {
            Floats middles = {};
            for (Index v = 0; v < vectors(); ++v) {
                const Floats weight = load(weights + h * kChunk + v * kLanes);
                store(of_codes + h * kChunk + v * kLanes, weight * steps_of(headers[v]));
                middles += weight * middles_of(headers[v]);
            }
            const float sum = sum_lanes(middles);
            for (Index d = 0; d < keys.dim; d += kLanes) store(totals[h] + d, load(totals[h] + d) + sum);
        }
        return of_codes;
    }

    // Adds a few weighted rows at a time with all their columns, so that they are read in the order they were
    // fetched.
    ATTNSPEC_INLINE void add_to_heads(const float* weights, const KeyRows& keys, Index heads,
                                      ReadAhead& ahead, Rows totals) {
        alignas(64) float of_codes[kHeadsAcross * kChunk];
        if (is_packed(keys.dtype)) weights = add_middles(weights, keys, heads, totals, of_codes);
        const auto add = products(keys).add;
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
    Keys of_member_;
};
