// What forward and backward share when kTile queries lie across the lanes: packed keys, and masks.

constexpr Index kStep = 96;       // keys for one step of the softmax
constexpr Index kMaxPanel = 384;  // keys packed at a time
constexpr Index kMaxDim = 256;

// Padded to whole tiles, and then off a power of two, which would crowd a few sets of the L1 cache.
constexpr Index padded(Index dim) { return round_up(dim, kTile) + 16; }

// Some of a task's keys, with their K and V side by side in float32.
struct Panel {
    Index from = 0, to = 0;  // places among the task's keys
    Index capacity, key_stride, value_stride;
    float *k, *v;
    std::int32_t keys[kMaxPanel], positions[kMaxPanel];
    Index slots[kMaxPanel];

    Panel(const Problem& problem, Scratch& scratch, Index floats)
        : capacity(std::clamp(floats / (problem.dim + problem.value_dim) / kStep * kStep, kStep, kMaxPanel)),
          key_stride(padded(problem.dim)),
          value_stride(padded(problem.value_dim)),
          k(scratch.keys.reserve(capacity * key_stride)),
          v(scratch.values.reserve(capacity * value_stride)) {}

    Index size() const { return to - from; }

    // Moves on to the next keys before `end`; false if there are none.
    bool advance(const Problem& problem, const Task& task, const Tiling& tiling, Index end) {
        if (to == end) return false;
        from = to, to = std::min(from + capacity, end);
        tiling.list_keys(from, to, keys);
        for (Index at = 0; at < size(); ++at) {
            const Index token = task.pass->keys[keys[at]];
            slots[at] = problem.plan->key_slot[token];
            positions[at] = std::int32_t(problem.plan->key_position[token]);
        }
        constexpr Index kAhead = 8;
        for (Index at = 0; at < size(); ++at) {
            if (at + kAhead < size()) {
                prefetch(problem.key_row(task.batch_row, task.kv_head, slots[at + kAhead]),
                         problem.dim * problem.item_size());
                prefetch(problem.value_row(task.batch_row, task.kv_head, slots[at + kAhead]),
                         problem.value_dim * problem.item_size());
            }
            read_row(problem.dtype, problem.key_row(task.batch_row, task.kv_head, slots[at]), problem.dim,
                     k + at * key_stride);
            read_row(problem.dtype, problem.value_row(task.batch_row, task.kv_head, slots[at]),
                     problem.value_dim, v + at * value_stride);
        }
        return true;
    }
};

// Consecutive keys of one run, all in the panel.
struct Step {
    const Run* run;
    Index first_key, at, count;  // `at` is in the panel
};

class Steps {
  public:
    Steps(const Tiling& tiling, Index tile, const Panel& panel, Index most)
        : run_(tiling.begin(tile)), end_(tiling.end(tile)), panel_(panel), most_(most), place_(panel.from) {}

    bool next(Step& step) {
        for (; run_ != end_ && run_->place < panel_.to; ++run_) {
            place_ = std::max(place_, run_->place);
            const Index left = std::min(run_->place + run_->hi - run_->lo, panel_.to) - place_;
            if (left <= 0) continue;
            const Index count = left <= most_ ? left : std::min(most_, round_up(left / 2, kBlockRows));
            step = {run_, run_->lo + place_ - run_->place, place_ - panel_.from, count};
            place_ += count;
            return true;
        }
        return false;
    }

  private:
    const Run *run_, *end_;
    const Panel& panel_;
    Index most_, place_;
};

struct Tile {
    Queries queries;
    Index begin, count;

    Tile(const Problem& problem, const Task& task, Index number)
        : queries{problem, task},
          begin(task.begin + number * kTile),
          count(std::min(kTile, task.end - begin)) {}

    // Spare lanes repeat the last query.
    Index query(Index lane) const { return begin + std::min(lane, count - 1); }

    Ints positions(int vector) const {
        Ints lanes;
        for (int lane = 0; lane < kLanes; ++lane)
            lanes[lane] = queries.position(query(vector * kLanes + lane));
        return lanes;
    }

    Ints ordinals(int vector) const {
        Ints lanes;
        for (int lane = 0; lane < kLanes; ++lane)
            lanes[lane] = queries.ordinal(query(vector * kLanes + lane));
        return lanes;
    }

    // Fills [kTile][padded(dim)], with zeros in the spare rows.
    void read_rows(const View& view, Index head, Index dim, float factor, float* rows) const {
        for (Index lane = 0; lane < count; ++lane) {
            if (begin + lane + kTile < queries.task.end) {
                prefetch(queries.row(view, begin + lane + kTile, head), dim * queries.problem.item_size());
            }
            read_row(queries.problem.dtype, queries.row(view, begin + lane, head), dim,
                     rows + lane * padded(dim), factor);
        }
        std::fill(rows + count * padded(dim), rows + kTile * padded(dim), 0.f);
    }

    // Turns the step's dot products [keys][kTile] into scores, -inf where unseen.
    void score(const Scoring& scoring, const Panel& panel, const Step& step, float* scores,
               float* derivatives) const {
        for (int v = 0; v < kVectors && !scoring.is_plain(); ++v) {
            const Ints position = positions(v);
            for (Index key = 0; key < step.count; ++key) {
                const Index at = key * kTile + v * kLanes;
                Floats derivative;
                store(scores + at, scoring.score(load(scores + at), position,
                                                 panel.positions[step.at + key] + Ints{}, derivative));
                if (derivatives) store(derivatives + at, derivative);
            }
        }
        const Index full_lo = std::clamp<Index>(step.run->full_lo - step.first_key, 0, step.count);
        const Index full_hi = std::clamp<Index>(step.run->full_hi - step.first_key, 0, step.count);
        if (full_lo > 0) mask(step, 0, full_lo, scores);
        if (full_hi < step.count) mask(step, full_hi, step.count, scores);
    }

    // Fills [keys][kTile] with 0 where seen and -inf elsewhere; null if every pair is seen.
    const float* fill_mask(const Step& step, float* pairs) const {
        if (step.run->full_lo <= step.first_key && step.first_key + step.count <= step.run->full_hi)
            return nullptr;
        std::fill_n(pairs, step.count * kTile, 0.f);
        mask(step, 0, step.count, pairs);
        return pairs;
    }

  private:
    Ints ends(const std::int32_t* all, Index interval, int vector) const {
        all += interval * queries.task.pass->query_count;
        if (count == kTile) return load<Ints>(all + begin + vector * kLanes);
        Ints lanes;
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = all[query(vector * kLanes + lane)];
        return lanes;
    }

    void mask(const Step& step, Index from, Index to, float* scores) const {
        const Pass& pass = *queries.task.pass;
        for (int v = 0; v < kVectors; ++v) {
            Ints seen[kStep];
            for (Index s = step.run->first_interval; s <= step.run->last_interval; ++s) {
                const Ints lo = ends(pass.lo, s, v), hi = ends(pass.hi, s, v);
                Ints key = std::int32_t(step.first_key + from) + Ints{};
                for (Index at = from; at < to; ++at, key += 1) {
                    const Ints inside = (lo <= key) & (key < hi);
                    seen[at] = s == step.run->first_interval ? inside : seen[at] | inside;
                }
            }
            for (Index at = from; at < to; ++at) {
                for (int lane = 0; pass.bits && lane < kLanes; ++lane) {
                    if (seen[at][lane])
                        seen[at][lane] = -pass.bit(query(v * kLanes + lane), step.first_key + at);
                }
                float* row = scores + at * kTile + v * kLanes;
                store(row, seen[at] ? load(row) : splat(-INFINITY));
            }
        }
    }
};
