// The output so far. Each row is kept normalised; its `lse` gets its `log_total` at the end.
class Output {
  public:
    explicit Output(const Problem& problem)
        : problem_(problem), totals_(problem.batch * problem.heads * problem.queries) {}

    // Adds the shares of up to kLanes rows: a sum is weighted relative to the score `top`, and its weights
    // come to `total`.
    ATTNSPEC_INLINE void merge(const Index* rows, Index count, Rows sums, Floats top, Floats total) {
        alignas(64) float old_tops[kLanes] = {}, old_totals[kLanes] = {};
        for (Index at = 0; at < count; ++at) {
            old_totals[at] = totals_[rows[at]];
            old_tops[at] = old_totals[at] != 0 ? problem_.lse[rows[at]].top : sink_of(rows[at]);
        }
        const Ints is_first = load(old_totals) == 0, is_alone = problem_.sinks ? Ints{} : is_first;
        const Floats old_top = is_alone ? top : load(old_tops), new_top = larger(old_top, top);
        const Floats old_total =
            is_alone ? Floats{} : (is_first ? splat(1) : load(old_totals)) * exponential(old_top - new_top);
        const Floats shift = is_alone ? splat(1) : exponential(top - new_top),
                     new_total = total * shift + old_total;
        // A factor of 0 would drop an inf or NaN.
        const Floats keep = is_first ? Floats{} : larger(splat(FLT_MIN), old_total / new_total);
        const Floats factor = shift * (float(problem_.dropout_gain) / new_total);
        for (Index at = 0; at < count; ++at) {
            if (total[at] == 0) continue;
            problem_.lse[rows[at]].top = new_top[at], totals_[rows[at]] = new_total[at];
            blend_row(problem_.out + rows[at] * problem_.value_dim, keep[at], sums[at], factor[at],
                      problem_.value_dim);
        }
    }

    // It lists the tile's rows in `rows`, which must outlast the result.
    Prefetcher to_fetch(const Tile& tile, Index head, const char** rows) const {
        for (Index lane = 0; lane < tile.count; ++lane) {
            const Index row = tile.queries.number(tile.begin + lane, head);
            __builtin_prefetch(&totals_[row]), __builtin_prefetch(problem_.lse + row);
            rows[lane] = reinterpret_cast<const char*>(problem_.out + row * problem_.value_dim);
        }
        return {rows, tile.count, problem_.value_dim * Index(sizeof(float))};
    }

    void finish(ThreadGroup& thread_group) {
        constexpr Index kRows = 4096;
        const Index rows = Index(totals_.size());
        thread_group.for_each(round_up(rows, kRows) / kRows, [&](Index block) {
            for (Index row = block * kRows; row < std::min(rows, (block + 1) * kRows); ++row) {
                if (totals_[row] != 0) {
                    problem_.lse[row].log_total = std::log(totals_[row]);
                    continue;
                }
                std::fill_n(problem_.out + row * problem_.value_dim, problem_.value_dim, 0.f);
                problem_.lse[row] = {sink_of(row), 0};
            }
        });
    }

  private:
    float sink_of(Index row) const {
        return problem_.sinks ? problem_.sinks[row / problem_.queries % problem_.heads] : -INFINITY;
    }

    const Problem& problem_;
    std::vector<float> totals_;
};
