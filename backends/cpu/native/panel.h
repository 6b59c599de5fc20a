// A task's keys, packed a few hundred at a time, and the steps in which a tile takes them.

constexpr Index kStep = 96;       // keys for one step of the softmax
constexpr Index kMaxPanel = 384;  // keys packed at a time
constexpr Index kMaxDim = 576;

// Padded to whole tiles, and then off a power of two, which would crowd a few sets of the L1 cache.
constexpr Index padded(Index dim) { return round_up(dim, kTile) + 16; }

// Some of a task's keys, with their K and V side by side in float32.
struct Panel {
    Index from = 0, to = 0;  // places among the task's keys
    Index capacity, key_stride, value_stride;
    float *k, *v;
    std::int32_t keys[kMaxPanel], tokens[kMaxPanel], positions[kMaxPanel];
    Index slots[kMaxPanel];
    std::int32_t values[kMaxDimensions][kMaxPanel + kLanes];  // in the pass's bands
    mutable Upcoming upcoming;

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
        if (next_.from != to) find(problem, task, tiling, end);
        from = to, to += next_.count;
        for (Index at = 0; at < size(); ++at) {
            keys[at] = next_.keys[at], slots[at] = next_.slots[at], tokens[at] = task.pass->keys[keys[at]];
            positions[at] = std::int32_t(problem.plan->key_position[tokens[at]]);
        }
        for (Index d = 0; d < task.pass->dimensions; ++d) {
            const std::int32_t* all = task.pass->values + d * task.pass->key_count;
            for (Index at = 0; at < size(); ++at) values[d][at] = all[keys[at]];
            std::fill_n(values[d] + size(), kLanes, 0);
        }
        constexpr Index kLead = 8;
        upcoming.k.fetch_rows(kLead), upcoming.v.fetch_rows(kLead);
        for (Index at = 0; at < size(); ++at) {
            upcoming.k.fetch_rows(1), upcoming.v.fetch_rows(1);
            read_row(problem.dtype, next_.k[at], problem.dim, k + at * key_stride);
            read_row(problem.dtype, next_.v[at], problem.value_dim, v + at * value_stride);
        }
        find(problem, task, tiling, end);
        return true;
    }

  private:
    // Finds the keys that come next, so that they can be on their way.
    void find(const Problem& problem, const Task& task, const Tiling& tiling, Index end) {
        const Index count = std::min(capacity, end - to);
        next_.from = to, next_.count = count;
        tiling.list_keys(to, to + count, next_.keys);
        for (Index at = 0; at < count; ++at)
            next_.slots[at] = problem.plan->slot_of_key(task.pass->keys[next_.keys[at]]);
        problem.find_rows(task.batch_row, task.kv_head, next_.slots, count, next_.k, next_.v);
        upcoming.k = {next_.k, count, problem.dim * problem.item_size()};
        upcoming.v = {next_.v, count, problem.value_dim * problem.item_size()};
    }

    struct {
        Index from = -1, count;
        std::int32_t keys[kMaxPanel];
        Index slots[kMaxPanel];
        const char *k[kMaxPanel], *v[kMaxPanel];
    } next_;
};

// Keys of the panel that a tile takes together.
struct Step {
    const std::int32_t* rows;  // in the panel
    Index count;
    Index full_lo, full_hi;  // which of them all the tile's queries see
    const Run* run;          // that holds them, one after another; null with bands
    const TileBoxes* boxes;  // with bands
};

struct Ascending {
    std::int32_t rows[kMaxPanel] = {};
    constexpr Ascending() {
        for (int row = 0; row < kMaxPanel; ++row) rows[row] = row;
    }
};
constexpr Ascending kAscending;

class Steps {
  public:
    Steps(const Pass& pass, const Tiling& tiling, Index tile, const Panel& panel, Index most)
        : run_(std::partition_point(
              tiling.begin(tile), tiling.end(tile),
              [&](const Run& run) { return run.place + run.hi - run.lo <= panel.from; })),
          end_(tiling.end(tile)),
          boxes_(pass.dimensions ? &tiling.boxes(tile) : nullptr),
          panel_(panel),
          most_(most) {
        if (boxes_) pick_rows(pass.dimensions);
    }

    bool next(Step& step) {
        if (at_ == stop_ && !next_run()) return false;
        const Index left = stop_ - at_;
        const Index count = left <= most_ ? left : std::min(most_, round_up(left / 2, kBlockRows));
        const auto within = [&](Index row) { return std::clamp<Index>(row - at_, 0, count); };
        step = boxes_ ? Step{picked_ + at_, count, 0, within(full_hi_), nullptr, boxes_}
                      : Step{kAscending.rows + at_, count,    within(full_lo_),
                             within(full_hi_),      run_ - 1, nullptr};
        at_ += count;
        return true;
    }

  private:
    // Moves on to the rows of the tile's next run; false if the panel holds no more.
    bool next_run() {
        if (run_ == end_ || run_->place >= panel_.to) return false;
        const Index shift = run_->place - run_->lo - panel_.from;
        at_ = std::max<Index>(run_->lo + shift, 0), stop_ = std::min(run_->hi + shift, panel_.size());
        full_lo_ = run_->full_lo + shift, full_hi_ = run_->full_hi + shift;
        ++run_;
        return true;
    }

    // Lists the rows inside the tile's outer box, those inside its inner box first.
    void pick_rows(Index dimensions) {
        std::int32_t edge[kMaxPanel];
        Index full_count = 0, edge_count = 0;
        while (next_run()) {
            for (; at_ < stop_; at_ += kLanes) {
                Ints outer = lane_numbers() < std::int32_t(stop_ - at_), inner = outer;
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
        at_ = 0, full_hi_ = full_count, stop_ = full_count + edge_count;
    }

    const Run *run_, *end_;
    const TileBoxes* boxes_;
    const Panel& panel_;
    Index most_, at_ = 0, stop_ = 0, full_lo_ = 0, full_hi_ = 0;
    std::int32_t picked_[kMaxPanel];
};
