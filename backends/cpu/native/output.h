// Where forward's tasks merge their results. Several may have keys of one row, which is a query on one head.

// Output is the result so far. Each row is kept normalised, and its `lse` gets its `log_total` at the end.
class Output {
  public:
    // It takes up to `most_rows` rows at a time. With `waits`, they stay in float32 until `finish` rounds
    // them.
    Output(const Problem& problem, Index most_rows, bool waits, ThreadGroup& thread_group)
        : problem_(problem), thread_group_(thread_group), waits_(waits), totals_(most_rows) {
        const Index rows = problem.batch * problem.heads * problem.queries;
        fault_in(problem.out, problem.out_row(rows) - problem.out, thread_group);
        lse_ = problem.lse ? problem.lse : unwanted_lse_.reserve(rows);
        if (!waits) return;
        floats_ = waiting_.reserve(most_rows * problem.value_dim + kLanes);
        fault_in(floats_, most_rows * problem.value_dim * sizeof(float), thread_group);
    }

    // Starts on those rows.
    void start(Range rows) {
        rows_ = rows;
        std::fill(totals_.begin(), totals_.end(), 0.f);
        if (problem_.out_dtype == kFloat32) floats_ = reinterpret_cast<float*>(problem_.out_row(rows.begin));
    }

    // Adds a task's results for up to kLanes rows. Each sum is weighted relative to the score `top`, and its
    // weights come to `total`.
    ATTNSPEC_INLINE void merge(const Index* rows, Index count, Rows sums, Floats top, Floats total) {
        alignas(64) float old_tops[kLanes] = {};
        alignas(64) float old_totals[kLanes] = {};
        for (Index at = 0; at < count; ++at) {
            old_totals[at] = total_of(rows[at]);
            old_tops[at] = old_totals[at] != 0 ? lse_[rows[at]].top : sink_of(rows[at]);
        }
        const Index dim = problem_.value_dim;
        const Ints is_first = load(old_totals) == 0;
        const Ints is_alone = problem_.sinks ? Ints{} : is_first;
        const Floats old_top = is_alone ? top : load(old_tops);
        const Floats new_top = larger(old_top, top);
        const Floats old_total =
            is_alone ? Floats{} : (is_first ? splat(1) : load(old_totals)) * exponential(old_top - new_top);
        const Floats shift = is_alone ? splat(1) : exponential(top - new_top);
        const Floats new_total = total * shift + old_total;
        // A factor of 0 would drop an inf or NaN.
        const Floats keep = is_first ? Floats{} : larger(splat(FLT_MIN), old_total / new_total);
        const Floats factor = shift * (float(problem_.dropout_gain) / new_total);
        for (Index at = 0; at < count; ++at) {
            if (total[at] == 0) continue;
            lse_[rows[at]].top = new_top[at];
            total_of(rows[at]) = new_total[at];
            if (floats_) {
                blend_row(floats_of(rows[at]), keep[at], sums[at], factor[at], dim);
            } else {
                write_row(problem_.out_dtype, sums[at], factor[at], dim, problem_.out_row(rows[at]));
            }
        }
    }

    // Returns a Prefetcher for the tile's rows of the output. It lists them in `rows`, which must outlast it.
    Prefetcher to_fetch(const Tile& tile, Index head, const char** rows) {
        for (Index lane = 0; lane < tile.count; ++lane) {
            const Index row = tile.queries.number(tile.begin + lane, head);
            __builtin_prefetch(&total_of(row));
            __builtin_prefetch(lse_ + row);
            rows[lane] = floats_ ? reinterpret_cast<const char*>(floats_of(row)) : problem_.out_row(row);
        }
        return {rows, tile.count, problem_.value_dim * item_size(floats_ ? kFloat32 : problem_.out_dtype)};
    }

    // Completes each row's log-sum-exp, and fills with zeros the rows that saw no key.
    void finish() {
        constexpr Index kRows = 1024;
        const Index dim = problem_.value_dim;
        const Index dtype = problem_.out_dtype;
        thread_group_.for_each(ceil_div(rows_.end - rows_.begin, kRows), [&](Index block) {
            const Index first = rows_.begin + block * kRows;
            for (Index row = first; row < std::min(rows_.end, first + kRows); ++row) {
                if (total_of(row) != 0) {
                    lse_[row].log_total = std::log(total_of(row));
                    if (waits_) write_row(dtype, floats_of(row), 1, dim, problem_.out_row(row));
                    continue;
                }
                std::memset(problem_.out_row(row), 0, dim * item_size(dtype));
                lse_[row] = {sink_of(row), 0};
            }
        });
    }

  private:
    float& total_of(Index row) { return totals_[row - rows_.begin]; }
    float* floats_of(Index row) const { return floats_ + (row - rows_.begin) * problem_.value_dim; }

    float sink_of(Index row) const {
        return problem_.sinks ? problem_.sinks[row / problem_.queries % problem_.heads] : -INFINITY;
    }

    const Problem& problem_;
    ThreadGroup& thread_group_;
    const bool waits_;
    Range rows_;
    std::vector<float> totals_;
    Buffer<LogSumExp> unwanted_lse_;
    LogSumExp* lse_;
    Buffer<float> waiting_;
    float* floats_ = nullptr;  // the rows, unless they go straight to a result in 16 bits
};

// Portions cuts the output into runs of whole KV heads, which are computed one after another.
struct Portions {
    const Problem& problem;
    Index size;  // in KV heads, counted across batch rows

    Index all_heads() const { return problem.batch * problem.kv_heads; }
    Index head_rows() const { return problem.heads / problem.kv_heads * problem.queries; }
    Index count() const { return ceil_div(all_heads(), size); }

    Range rows(Index portion) const {
        return {portion * size * head_rows(), std::min((portion + 1) * size, all_heads()) * head_rows()};
    }

    // Returns the numbers of each portion's tasks.
    std::vector<std::vector<Index>> sort(const std::vector<Task>& tasks) const {
        std::vector<std::vector<Index>> numbers(count());
        for (Index at = 0; at < Index(tasks.size()); ++at)
            numbers[(tasks[at].batch_row * problem.kv_heads + tasks[at].kv_head) / size].push_back(at);
        return numbers;
    }
};
