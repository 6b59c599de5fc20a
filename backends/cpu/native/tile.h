// One of the two ways through a task: a tile of kTile queries at a time, which lie across the vector lanes.
// forward.h and backward.h use it unless tiles would be mostly empty; chunk.h is the other way.
//
//   panel   a few hundred of the task's keys, with their K and V copied once for all its tiles
//   step    some keys of the panel that one tile takes together: a product, a softmax update, and a product
//
// A task goes through its panels, in each panel through its tiles, and in each tile through its steps.
// `Tiling` of schedule.h says which keys each tile needs. With queries across the lanes, the softmax needs no
// sums across lanes.

constexpr Index kMaxPanel = 384;  // keys

// KeyWords is a panel's rows of K, or of V, for both kinds of product. Unless words are pairs, the two are
// one.
struct KeyWords {
    Index dim, stride;
    float* rows;    // to sum over columns
    float* paired;  // to sum over keys

    KeyWords(Index dim, Index capacity, Buffer<float>& memory)
        : dim(dim),
          stride(padded(dim)),
          rows(memory.reserve((capacity + (kPaired ? words_of(capacity) : 0)) * stride)),
          paired(kPaired ? rows + capacity * stride : rows) {}

    // Fills `paired` from the first `count` rows.
    void pair(Index count) const {
        if (kPaired) pair_rows(rows, count, dim, stride, paired);
    }
};

// A Panel is some of a task's keys, with copies of their K and V.
struct Panel {
    Index from = 0, to = 0;  // offsets in the list of the task's keys
    Index capacity;
    KeyWords k, v;
    std::int32_t keys[kMaxPanel], tokens[kMaxPanel], positions[kMaxPanel];
    Index slots[kMaxPanel];
    std::int32_t values[kMaxDimensions][kMaxPanel + kLanes];  // in the pass's bands
    mutable Upcoming upcoming;

    // It holds about so many words.
    Panel(const Problem& problem, Scratch& scratch, Index words)
        : capacity(std::clamp(words / words_of(problem.dim + problem.value_dim) / kStep * kStep, kStep,
                              kMaxPanel)),
          k(problem.dim, capacity, scratch.keys),
          v(problem.value_dim, capacity, scratch.values) {}

    Index size() const { return to - from; }

    // Moves on to the next keys before the offset `end`. Returns false if there are none.
    bool advance(const Problem& problem, const Task& task, const Tiling& tiling, Index end) {
        if (to == end) return false;
        if (next_.from != to) find(problem, task, tiling, end);
        from = to;
        to += next_.count;
        for (Index at = 0; at < size(); ++at) {
            keys[at] = next_.keys[at];
            slots[at] = next_.slots[at];
            tokens[at] = task.pass->keys[keys[at]];
            positions[at] = std::int32_t(problem.plan->key_position[tokens[at]]);
        }
        for (Index d = 0; d < task.pass->dimensions; ++d) {
            const std::int32_t* all = task.pass->values + d * task.pass->key_count;
            for (Index at = 0; at < size(); ++at) values[d][at] = all[keys[at]];
            std::fill_n(values[d] + size(), kLanes, 0);
        }
        constexpr Index kLead = 8;
        upcoming.k.fetch_rows(kLead);
        upcoming.v.fetch_rows(kLead);
        const Index key_columns = problem.key_column_stride();
        const Index value_columns = problem.value_column_stride();
        for (Index at = 0; at < size(); ++at) {
            upcoming.k.fetch_rows(1);
            upcoming.v.fetch_rows(1);
            read_words(problem.key_dtype(), next_.k[at], key_columns, k.dim, k.rows + at * k.stride);
            read_words(problem.value_dtype(), next_.v[at], value_columns, v.dim, v.rows + at * v.stride);
        }
        find(problem, task, tiling, end);
        return true;
    }

  private:
    // Finds the keys that come next, so that they can be on their way.
    void find(const Problem& problem, const Task& task, const Tiling& tiling, Index end) {
        const Index count = std::min(capacity, end - to);
        next_.from = to;
        next_.count = count;
        tiling.list_keys(to, to + count, next_.keys);
        for (Index at = 0; at < count; ++at)
            next_.slots[at] = problem.plan->slot_of_key(task.pass->keys[next_.keys[at]]);
        problem.find_rows(task.batch_row, task.kv_head, next_.slots, count, next_.k, next_.v);
        upcoming.k = {next_.k, count, row_bytes(problem.key_dtype(), problem.dim)};
        upcoming.v = {next_.v, count, row_bytes(problem.value_dtype(), problem.value_dim)};
    }

    struct {
        Index from = -1;
        Index count;
        std::int32_t keys[kMaxPanel];
        Index slots[kMaxPanel];
        const char *k[kMaxPanel], *v[kMaxPanel];
    } next_;
};

// A Step is keys of the panel that a tile takes together.
struct Step {
    const std::int32_t* rows;  // in the panel
    Index count;
    Index full_lo, full_hi;      // which of them all the tile's queries see
    const Run* run;              // the run that holds them, one after another; null with bands or a stencil
    const TileBoxes* boxes;      // with bands
    const std::uint32_t* lanes;  // with a stencil: for each key, a bit for each query that sees it
};

// Ascending is the numbers 0, 1, 2, …, which a step of consecutive rows points into.
struct Ascending {
    std::int32_t rows[kMaxPanel] = {};
    constexpr Ascending() {
        for (int row = 0; row < kMaxPanel; ++row) rows[row] = row;
    }
};
constexpr Ascending kAscending;

// Steps cuts the keys that one tile needs of a panel into steps of up to `most` keys.
class Steps {
  public:
    Steps(const Pass& pass, const Tiling& tiling, Index tile, const Panel& panel, Index most)
        : run_(std::partition_point(
              tiling.begin(tile), tiling.end(tile),
              [&](const Run& run) { return run.offset + run.hi - run.lo <= panel.from; })),
          end_(tiling.end(tile)),
          boxes_(pass.dimensions ? &tiling.boxes(tile) : nullptr),
          has_stencil_(pass.run_count),
          panel_(panel),
          most_(most) {
        if (boxes_) pick_rows(pass.dimensions);
        if (has_stencil_) pick_seen_rows(tiling);
    }

    // Sets `step` to the next one. Returns false if there is none.
    bool next(Step& step) {
        if (at_ == stop_ && !next_run()) return false;
        const Index left = stop_ - at_;
        const Index count = left <= most_ ? left : std::min(most_, round_up(left / 2, kBlockRows));
        const auto within = [&](Index row) { return std::clamp<Index>(row - at_, 0, count); };
        if (boxes_ || has_stencil_) {
            step = {picked_ + at_, count, 0, within(full_hi_), nullptr, boxes_, lanes_ + at_};
        } else {
            step = {
                kAscending.rows + at_, count, within(full_lo_), within(full_hi_), run_ - 1, nullptr, nullptr};
        }
        at_ += count;
        return true;
    }

  private:
    // Moves on to the rows of the tile's next run. Returns false if the panel holds no more.
    bool next_run() {
        if (run_ == end_ || run_->offset >= panel_.to) return false;
        const Index shift = run_->offset - run_->lo - panel_.from;
        at_ = std::max<Index>(run_->lo + shift, 0);
        stop_ = std::min(run_->hi + shift, panel_.size());
        full_lo_ = run_->full_lo + shift;
        full_hi_ = run_->full_hi + shift;
        ++run_;
        return true;
    }

    // Lists the rows inside the tile's outer box, those inside its inner box first.
    void pick_rows(Index dimensions) {
        std::int32_t edge[kMaxPanel];
        Index full_count = 0;
        Index edge_count = 0;
        while (next_run()) {
            for (; at_ < stop_; at_ += kLanes) {
                Ints outer = lane_numbers() < std::int32_t(stop_ - at_);
                Ints inner = outer;
                for (Index d = 0; d < dimensions; ++d) {
                    const Ints value = load<Ints>(panel_.values[d] + at_);
                    outer &= (boxes_->outer.lo[d] <= value) & (value < boxes_->outer.hi[d]);
                    inner &= (boxes_->inner.lo[d] <= value) & (value < boxes_->inner.hi[d]);
                }
                for (unsigned bits = lane_bits(inner); bits; bits &= bits - 1)
                    picked_[full_count++] = std::int32_t(at_ + __builtin_ctz(bits));
                for (unsigned bits = lane_bits(outer & ~inner); bits; bits &= bits - 1)
                    edge[edge_count++] = std::int32_t(at_ + __builtin_ctz(bits));
            }
        }
        std::copy_n(edge, edge_count, picked_ + full_count);
        at_ = 0;
        full_hi_ = full_count;
        stop_ = full_count + edge_count;
    }

    // Lists the rows of all the tile's runs in the panel, each with the queries that see it.
    void pick_seen_rows(const Tiling& tiling) {
        Index count = 0;
        while (next_run()) {
            const Run& run = run_[-1];
            const std::uint32_t* lanes = tiling.lanes(run) + (panel_.from + at_ - run.offset);
            for (; at_ < stop_; ++at_, ++count) {
                picked_[count] = std::int32_t(at_);
                lanes_[count] = *lanes++;
            }
        }
        at_ = 0;
        full_hi_ = 0;
        stop_ = count;
    }

    const Run *run_, *end_;
    const TileBoxes* boxes_;
    const bool has_stencil_;
    const Panel& panel_;
    Index most_;
    Index at_ = 0;
    Index stop_ = 0;
    Index full_lo_ = 0;
    Index full_hi_ = 0;
    std::int32_t picked_[kMaxPanel];
    std::uint32_t lanes_[kMaxPanel];
};

// ---- A step's products ----

// Fills `out`, [keys][kTile], with the dot products of the step's rows and a tile's, which `Tile::read` gave.
// `factor` must be the one that it was given.
template <int kWidth = kVectors>
ATTNSPEC_INLINE void dot_products(const KeyWords& keys, const Step& step, float* columns, float factor,
                                  float* out, Upcoming* upcoming = nullptr) {
    Floats factors[kWidth];
    std::fill_n(factors, kWidth, splat(factor));
    constexpr Result kResult = kPaired ? Result::kRescaleAndSet : Result::kSet;
    multiply<kResult, kWidth>(PickedRows{keys.rows, keys.stride, step.rows}, step.count,
                              WordRows{tile_rows(columns)}, words_of(keys.dim), tile_rows(out), factors,
                              upcoming);
}

// Turns the step's [keys][kTile] into a row of pairs for each row of `KeyWords::paired` that it needs, and
// lists those in `rows`. A key whose neighbour is not in the step pairs with `absent`. Returns the number of
// rows.
template <int kWidth>
ATTNSPEC_INLINE Index pair_keys(const Step& step, const float* values, float absent, std::int32_t* rows,
                                float* pairs) {
    alignas(64) float absent_row[kTile];
    std::fill_n(absent_row, kTile, absent);
    Index count = 0;
    for (Index at = 0; at < step.count; ++count, pairs += kTile) {
        const std::int32_t row = step.rows[at];
        const float* even = row % 2 == 0 ? values + at++ * kTile : absent_row;
        const float* odd = at < step.count && step.rows[at] == (row | 1) ? values + at++ * kTile : absent_row;
        rows[count] = row / 2;
        ATTNSPEC_UNROLL
        for (int v = 0; v < kWidth; ++v)
            store(pairs + v * kLanes, interleave(load(even + v * kLanes), load(odd + v * kLanes)));
    }
    return count;
}

// Adds the step's rows, weighted by [keys][kTile], to `sums`, [dim][kTile]. `mask` is null, or is what
// `Tile::fill_mask` gave.
template <Result kResult, int kWidth = kVectors>
ATTNSPEC_INLINE void add_weighted_rows(const KeyWords& keys, const Step& step, float* weights,
                                       const float* mask, float* sums, const Floats* rescale = nullptr,
                                       Upcoming* upcoming = nullptr) {
    PickedRows rows{keys.paired, keys.stride, step.rows};
    Index depth = step.count;
    alignas(64) float paired_weights[kStep * kTile], paired_mask[kStep * kTile];
    std::int32_t paired_rows[kStep];
    if constexpr (kPaired) {
        depth = pair_keys<kWidth>(step, weights, 0, paired_rows, paired_weights);
        weights = paired_weights;
        rows.picks = paired_rows;
        if (mask) {
            pair_keys<kVectors>(step, mask, -INFINITY, paired_rows, paired_mask);
            mask = paired_mask;
        }
    }
    add_product<Pairs::kInB, kResult, kWidth>(mask, Transposed{rows}, keys.dim, WordRows{tile_rows(weights)},
                                              depth, tile_rows(sums), rescale, upcoming);
}

// ---- Tiles ----

// Queries looks up a task's queries by their place in the pass.
struct Queries {
    const Problem& problem;
    const Task& task;

    Index token(Index query) const { return task.pass->queries[query]; }
    Index slot(Index query) const { return problem.plan->query_slot[token(query)]; }
    std::int32_t ordinal(Index query) const {
        return std::int32_t(problem.plan->query_ordinal[token(query)]);
    }
    // It is the task's, but in a decoding step whose rows share a prefix.
    Index batch_row(Index query) const {
        return problem.plan->is_shared ? task.batch_row : problem.plan->query_row[token(query)];
    }
    Index number(Index query, Index head) const {
        return problem.row_number(batch_row(query), head, slot(query));
    }
    const char* row(const View& view, Index query, Index head) const {
        return problem.row(view, batch_row(query), head, slot(query));
    }
};

// A Tile is up to kTile consecutive queries of a task.
struct Tile {
    Queries queries;
    Index begin, count;

    Tile(const Problem& problem, const Task& task, Index number)
        : queries{problem, task},
          begin(task.begin + number * kTile),
          count(std::clamp<Index>(task.end - begin, 0, kTile)) {}

    // Returns the following tile, which is empty after the last.
    Tile next() const { return {queries.problem, queries.task, (begin - queries.task.begin) / kTile + 1}; }

    // Returns a lane's query. Spare lanes repeat the last.
    Index query(Index lane) const { return begin + std::min(lane, count - 1); }

    Ints ordinals(int vector) const {
        Ints lanes;
        for (int lane = 0; lane < kLanes; ++lane)
            lanes[lane] = queries.ordinal(query(vector * kLanes + lane));
        return lanes;
    }

    // Reads the tile's rows of a tensor as words, into `rows`, [kTile][padded(dim)], and transposed into
    // `columns`. Spare rows are zeros. Floats in `columns` take `factor` now; it would round pairs, so their
    // products take it.
    void read(const View& view, Index head, Index dim, float factor, float* rows, float* columns,
              Prefetcher following = {}) const {
        for (Index lane = 0; lane < count; ++lane) {
            following.fetch_rows(1);
            read_words(queries.problem.dtype, queries.row(view, begin + lane, head), 1, dim,
                       rows + lane * padded(dim));
        }
        std::fill(rows + count * padded(dim), rows + kTile * padded(dim), 0.f);
        transpose(rows, padded(dim), kTile, words_of(dim), columns, kTile);
        if (!kPaired && factor != 1) blend_row(columns, 0, columns, factor, dim * kTile);
    }

    // Returns a Prefetcher for the tile's rows of a tensor. It lists them in `rows`, which must outlast it.
    Prefetcher to_fetch(const View& view, Index head, Index dim, const char** rows) const {
        for (Index lane = 0; lane < count; ++lane) rows[lane] = queries.row(view, begin + lane, head);
        return {rows, count, dim * queries.problem.item_size()};
    }

    // Turns the step's dot products into scores, [keys][kTile], which are -inf where a pair is not seen.
    float* score(Interpreter& interpreter, std::int32_t head, const Panel& panel, const Step& step) const {
        std::int32_t picked[kStep];
        for (Index at = 0; !step.run && at < step.count; ++at) picked[at] = panel.tokens[step.rows[at]];
        const Task& task = queries.task;
        const std::int32_t* keys = step.run ? panel.tokens + step.rows[0] : picked;
        float* scores =
            interpreter.forward({task.batch_row, &head, task.pass->queries + begin, keys, count, step.count});
        if (step.full_lo > 0) mask(panel, step, 0, step.full_lo, scores);
        if (step.full_hi < step.count) mask(panel, step, step.full_hi, step.count, scores);
        return scores;
    }

    // Fills [keys][kTile] with 0 where seen and -inf elsewhere, and returns it.
    // `hiding` is null, or scores whose -inf hides a pair.
    float* fill_mask(const Panel& panel, const Step& step, const float* hiding, float* pairs) const {
        if (hiding) {
            for (Index at = 0; at < step.count * kTile; ++at)
                pairs[at] = hiding[at] == -INFINITY || at % kTile >= count ? -INFINITY : 0;
            return pairs;
        }
        std::fill_n(pairs, step.count * kTile, 0.f);
        mask(panel, step, 0, step.count, pairs);
        return pairs;
    }

  private:
    // Returns one end of an interval for a vector of the tile's queries. `all` is the pass's `lo` or `hi`.
    Ints ends(const std::int32_t* all, Index interval, int vector) const {
        all += interval * queries.task.pass->query_count;
        if (count == kTile) return load<Ints>(all + begin + vector * kLanes);
        Ints lanes;
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = all[query(vector * kLanes + lane)];
        return lanes;
    }

    // Does what `mask` does, for a pass with bands.
    void mask_bands(const Panel& panel, const Step& step, Index from, Index to, float* scores) const {
        const Pass& pass = *queries.task.pass;
        const auto& [outer, inner] = *step.boxes;
        for (Index d = 0; d < pass.dimensions; ++d) {
            if (outer.lo[d] == inner.lo[d] && outer.hi[d] == inner.hi[d]) continue;
            Ints lo[kVectors], hi[kVectors];
            for (int v = 0; v < kVectors; ++v) lo[v] = ends(pass.lo, d, v), hi[v] = ends(pass.hi, d, v);
            for (Index at = from; at < to; ++at) {
                const Ints value = panel.values[d][step.rows[at]] + Ints{};
                ATTNSPEC_UNROLL
                for (int v = 0; v < kVectors; ++v) {
                    float* row = scores + at * kTile + v * kLanes;
                    store(row, (lo[v] <= value) & (value < hi[v]) ? load(row) : splat(-INFINITY));
                }
            }
        }
    }

    // Does what `mask` does, for a pass with a stencil.
    void mask_stencil(const Step& step, Index from, Index to, float* scores) const {
        static_assert(kTile <= 32, "a word has a bit for each query of a tile");
        Words own_bit[kVectors];
        for (int v = 0; v < kVectors; ++v) {
            for (int lane = 0; lane < kLanes; ++lane)
                own_bit[v][lane] = 1u << (query(v * kLanes + lane) - begin);
        }
        for (Index at = from; at < to; ++at) {
            ATTNSPEC_UNROLL
            for (int v = 0; v < kVectors; ++v) {
                float* row = scores + at * kTile + v * kLanes;
                store(row, (own_bit[v] & step.lanes[at]) != 0 ? load(row) : splat(-INFINITY));
            }
        }
    }

    // Sets to -inf the scores of unseen pairs, for the step's keys [from, to).
    void mask(const Panel& panel, const Step& step, Index from, Index to, float* scores) const {
        if (step.boxes) return mask_bands(panel, step, from, to, scores);
        if (!step.run) return mask_stencil(step, from, to, scores);
        const Pass& pass = *queries.task.pass;
        const Index first_key = panel.keys[step.rows[0]];
        for (int v = 0; v < kVectors; ++v) {
            Ints seen[kStep];
            for (Index s = step.run->first_interval; s <= step.run->last_interval; ++s) {
                const Ints lo = ends(pass.lo, s, v);
                const Ints hi = ends(pass.hi, s, v);
                Ints key = std::int32_t(first_key + from) + Ints{};
                for (Index at = from; at < to; ++at, key += 1) {
                    const Ints inside = (lo <= key) & (key < hi);
                    seen[at] = s == step.run->first_interval ? inside : seen[at] | inside;
                }
            }
            Words bits = {};
            for (Index at = from; at < to; ++at, bits >>= 1) {
                if (pass.bits && (at == from || (first_key + at) % 32 == 0)) {
                    for (int lane = 0; lane < kLanes; ++lane)
                        bits[lane] = pass.bits_from(query(v * kLanes + lane), first_key + at);
                }
                if (pass.bits) seen[at] &= (bits & 1) != 0;
                float* row = scores + at * kTile + v * kLanes;
                store(row, seen[at] ? load(row) : splat(-INFINITY));
            }
        }
    }
};
