// The forward pass: `forward`, at the end, runs the tasks of the plan's passes and then those of its links.
//
// A task keeps an online softmax for each of its rows, which is a query on one head: the top score so far,
// the total of the weights relative to that score, and the weighted sum of values. It goes through its keys
// by tiles (tile.h) or a query at a time (chunk.h). Several passes may have keys of one row, so a task ends
// by merging its sums into the `Output`.

// Output is the result so far. Each row is kept normalised, and its `lse` gets its `log_total` at the end.
class Output {
  public:
    explicit Output(const Problem& problem)
        : problem_(problem), totals_(problem.batch * problem.heads * problem.queries) {}

    // Adds a task's results for up to kLanes rows. Each sum is weighted relative to the score `top`, and its
    // weights come to `total`.
    ATTNSPEC_INLINE void merge(const Index* rows, Index count, Rows sums, Floats top, Floats total) {
        alignas(64) float old_tops[kLanes] = {};
        alignas(64) float old_totals[kLanes] = {};
        for (Index at = 0; at < count; ++at) {
            old_totals[at] = totals_[rows[at]];
            old_tops[at] = old_totals[at] != 0 ? problem_.lse[rows[at]].top : sink_of(rows[at]);
        }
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
            problem_.lse[rows[at]].top = new_top[at];
            totals_[rows[at]] = new_total[at];
            blend_row(problem_.out + rows[at] * problem_.value_dim, keep[at], sums[at], factor[at],
                      problem_.value_dim);
        }
    }

    // Returns a Prefetcher for the tile's rows of the output. It lists them in `rows`, which must outlast it.
    Prefetcher to_fetch(const Tile& tile, Index head, const char** rows) const {
        for (Index lane = 0; lane < tile.count; ++lane) {
            const Index row = tile.queries.number(tile.begin + lane, head);
            __builtin_prefetch(&totals_[row]);
            __builtin_prefetch(problem_.lse + row);
            rows[lane] = reinterpret_cast<const char*>(problem_.out + row * problem_.value_dim);
        }
        return {rows, tile.count, problem_.value_dim * Index(sizeof(float))};
    }

    // Completes each row's log-sum-exp, and fills with zeros the rows that saw no key.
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

// A task's queries and outputs, and its panel, about fit L2 together.
constexpr Index kForwardStateFloats = 96 << 10;
constexpr Index kForwardPanelFloats = 24 << 10;

class ForwardTask {
  public:
    ForwardTask(const Problem& problem, const Task& task, Turn turn, Output& output)
        : problem_(problem), task_(task), turn_(turn), output_(output) {}

    void run() {
        is_tiled_ ? by_tiles() : by_queries();
        turn_.pass_on();
    }

  private:
    // A State is the softmax of one tile on one head. Every array is [rows][kTile].
    struct State {
        float *top, *total, *q, *sum;
    };

    Index state_floats() const {
        return (2 + round_up(problem_.dim, kLanes) + round_up(problem_.value_dim, kLanes)) * kTile;
    }

    State state(float* all, Index tile, Index head) const {
        float* held = all + (tile * task_.head_count + head) * state_floats();
        return {held, held + kTile, held + 2 * kTile, held + (2 + round_up(problem_.dim, kLanes)) * kTile};
    }

    // A tile's queries are read just before its first keys, and its result is merged right after its last.
    // So both can be fetched meanwhile. These two stand in a state's `total` before and after.
    static constexpr float kNotStarted = -1;
    static constexpr float kMerged = -2;

    void by_tiles() {
        const Index count = scratch_.tiling.tile_count() * task_.head_count;
        float* states = scratch_.state.reserve(count * state_floats());
        for (Index at = 0; at < count; ++at) *state(states, 0, at).total = kNotStarted;
        if (!sweep(states, false)) sweep(states, true);
        turn_.await();
    }

    // Takes the tiles over all their keys. Returns false if a tile's sums are not finite: the inf or NaN may
    // come from a pair that is not seen. A second sweep with `exact` does those tiles again, and leaves such
    // pairs out.
    bool sweep(float* states, bool exact) {
        const Tiling& tiling = scratch_.tiling;
        const Index end = tiling.key_count() * (task_.part + 1) / task_.parts;
        const char *q_rows[kTile], *out_rows[kTile];
        bool is_complete = true;
        Panel panel(problem_, scratch_, kForwardPanelFloats);
        panel.to = tiling.key_count() * task_.part / task_.parts;
        // A panel that few tiles use is soon done with, so the next must be fetched within few products.
        const Index uses = tiling.tile_count() * task_.head_count;
        panel.upcoming.keys_at_once = ceil_div(kStep, uses * (kStep + problem_.value_dim) / kBlockRows);
        while (panel.advance(problem_, task_, tiling, end)) {
            for (Index h = 0; h < task_.head_count; ++h) {
                for (Index t = 0; t < tiling.tile_count(); ++t) {
                    const State held = state(states, t, h);
                    if (*held.total == kMerged || tiling.end_offset(t) <= panel.from) continue;
                    const Tile tile(problem_, task_, t);
                    const Index head = task_.heads[h];
                    const bool is_last = std::min(tiling.end_offset(t), end) <= panel.to;
                    if (is_last) panel.upcoming.out = output_.to_fetch(tile, head, out_rows);
                    Step step;
                    for (Steps steps(*task_.pass, tiling, t, panel, kStep); steps.next(step);) {
                        if (*held.total == kNotStarted) {
                            start(tile, head, held);
                            panel.upcoming.q = tile.next().to_fetch(problem_.q, head, problem_.dim, q_rows);
                        }
                        if (tile.count <= kTile / 2 && !exact) {
                            attend<kVectors / 2>(tile, head, panel, step, held, exact);
                        } else {
                            attend<kVectors>(tile, head, panel, step, held, exact);
                        }
                    }
                    if (is_last && *held.total != kNotStarted) is_complete &= finish(tile, head, held, exact);
                }
            }
        }
        return is_complete;
    }

    Index sum_floats() const { return round_up(problem_.value_dim, kLanes) * kTile; }

    void start(const Tile& tile, Index head, const State& held) {
        const Index dim = problem_.dim;
        float* staging = scratch_.staging.reserve(kTile * padded(dim));
        tile.read_rows(problem_.q, head, dim, float(problem_.query_factor), staging);
        transpose(staging, padded(dim), kTile, dim, held.q, kTile);
        std::fill_n(held.top, kTile, kLowest);
        std::fill_n(held.total, kTile, 0.f);
        std::fill_n(held.sum, sum_floats(), 0.f);
    }

    // Merges a tile into the output. Returns false if it must start again.
    bool finish(const Tile& tile, Index head, const State& held, bool exact) {
        if (!exact && !all_finite(held.sum, sum_floats())) return *held.total = kNotStarted, false;
        const Index width = padded(problem_.value_dim);
        const Rows sums{scratch_.staging.reserve(kTile * width), width};
        transpose(held.sum, kTile, problem_.value_dim, kTile, sums.data, width);
        Index rows[kTile];
        for (Index lane = 0; lane < tile.count; ++lane)
            rows[lane] = tile.queries.number(tile.begin + lane, head);
        turn_.await();
        for (Index first = 0; first < tile.count; first += kLanes) {
            output_.merge(rows + first, std::min<Index>(tile.count - first, kLanes), sums.from(first),
                          load(held.top + first), load(held.total + first));
        }
        *held.total = kMerged;
        return true;
    }

    // Takes one step of a tile's softmax, on its first kWidth vectors of queries.
    template <int kWidth>
    __attribute__((noinline)) void attend(const Tile& tile, Index head, const Panel& panel, const Step& step,
                                          const State held, bool exact) {
        alignas(64) float pairs[kStep * kTile];
        const Dropout dropout(problem_, task_.batch_row, head);
        const Index count = step.count;
        const PickedRows k{panel.k, panel.key_stride, step.rows};
        multiply<Result::kSet, kWidth>(k, count, tile_rows(held.q), problem_.dim,
                                       tile_rows(interpreter_.dots()), nullptr, &panel.upcoming);
        float* scores = tile.score(interpreter_, head, panel, step);
        const float* mask =
            exact ? tile.fill_mask(panel, step, interpreter_.hides() ? scores : nullptr, pairs) : nullptr;

        Floats top[kWidth];
        Floats total[kWidth] = {};
        Floats rescale[kWidth];
        for (int v = 0; v < kWidth; ++v) top[v] = load(held.top + v * kLanes);
        for (Index key = 0; key < count; ++key) {
            ATTNSPEC_UNROLL
            for (int v = 0; v < kWidth; ++v) top[v] = larger(top[v], load(scores + key * kTile + v * kLanes));
        }
        for (Index key = 0; key < count; ++key) {
            ATTNSPEC_UNROLL
            for (int v = 0; v < kWidth; ++v) {
                float* at = scores + key * kTile + v * kLanes;
                const Floats weight = exponential(load(at) - top[v]);
                total[v] += weight;
                store(at, weight);
            }
        }
        for (int v = 0; v < kWidth; ++v) {
            rescale[v] = exponential(load(held.top + v * kLanes) - top[v]);
            store(held.top + v * kLanes, top[v]);
            store(held.total + v * kLanes, load(held.total + v * kLanes) * rescale[v] + total[v]);
        }
        for (int v = 0; v < kWidth && dropout.drops; ++v) {
            const Words stream = dropout.stream(tile.ordinals(v));
            for (Index key = 0; key < count; ++key) {
                float* at = scores + key * kTile + v * kLanes;
                store(at,
                      dropout.keeps(stream, panel.positions[step.rows[key]] + Ints{}) ? load(at) : Floats{});
            }
        }

        const Transposed values{PickedRows{panel.v, panel.value_stride, step.rows}};
        add_product<Pairs::kInB, Result::kRescaleAndAdd, kWidth>(
            mask, values, problem_.value_dim, tile_rows(scores), count, tile_rows(held.sum), rescale,
            &panel.upcoming);
    }

    void by_queries() {
        const Index dim = problem_.dim;
        const Index value_dim = problem_.value_dim;
        const Index sharing = task_.head_count;
        const Index heads = sharing * task_.kv_count;
        const Queries queries{problem_, task_};
        // For each query and head: the weighted sum, then its top score and its total.
        const Index width = padded(value_dim);
        const Index kTop = width - 2;
        const Index kTotal = width - 1;
        float* sums = scratch_.state.reserve(task_.size() * heads * width);
        float* staging = scratch_.staging.reserve(task_.kv_count * HeadRows::floats(dim));
        HeadRows q[kMaxHeads];  // for each KV head
        for (Index at = 0; at < task_.kv_count; ++at)
            q[at] = HeadRows(staging + at * HeadRows::floats(dim), sharing, dim);
        std::fill_n(sums, task_.size() * heads * width, 0.f);

        Chunk chunk(problem_, task_, scratch_);
        for (Index query = task_.begin; query < task_.end; ++query) {
            float* held = sums + (query - task_.begin) * heads * width;
            for (Index member = 0, h = 0; member < task_.kv_count; ++member) {
                for (Index row = 0; row < sharing; ++row, ++h) {
                    read_row(problem_.dtype, queries.row(problem_.q, query, task_.heads[h]), dim,
                             q[member].rows[row], float(problem_.query_factor));
                    held[h * width + kTop] = kLowest;
                }
                q[member].transpose_rows();
                if (is_packed(problem_.key_dtype())) q[member].sum_rows();
            }
            while (chunk.advance(query)) {
                alignas(64) float scores[kMaxHeads * kChunk], weights[kMaxHeads * kChunk];
                for (Index first = 0; first < chunk.count; first += kTile)
                    chunk.collect(chunk.score(interpreter_, q[chunk.member], query, first), first, scores);
                const Rows totals{held + chunk.member * sharing * width, width};
                for (Index h = 0; h < sharing; ++h) {
                    float* sum = totals[h];
                    weigh(chunk, chunk.query_heads()[h], query, scores + h * kChunk, weights + h * kChunk,
                          sum, sum[kTop], sum[kTotal]);
                }
                chunk.add_weighted(weights, interpreter_.hides() ? scores : nullptr, chunk.v(), totals);
            }
        }

        turn_.await();
        Index rows[kLanes];
        Index count = 0;
        Floats top = {};
        Floats total = {};
        for (Index query = task_.begin; query < task_.end; ++query) {
            for (Index h = 0; h < heads; ++h) {
                rows[count] = queries.number(query, task_.heads[h]);
                top[count] = sums[count * width + kTop];
                total[count] = sums[count * width + kTotal];
                if (++count < kLanes && (query + 1 < task_.end || h + 1 < heads)) continue;
                output_.merge(rows, count, {sums, width}, top, total);
                sums += count * width;
                count = 0;
            }
        }
    }

    // Takes one head's step of the softmax. It rescales `sum`, and leaves the weighted values to be added.
    ATTNSPEC_INLINE void weigh(const Chunk& chunk, Index head, Index query, const float* scores,
                               float* weights, float* sum, float& top, float& total) {
        const Queries queries{problem_, task_};
        Floats tops = splat(top);
        Floats totals = {};
        for (Index v = 0; v < chunk.vectors(); ++v) tops = larger(tops, load(scores + v * kLanes));
        if (lane_bits(tops != top)) {
            const float new_top = largest_lane(tops);
            const Floats keep = exponential(splat(top - new_top));
            for (Index d = 0; d < problem_.value_dim; d += kLanes) store(sum + d, load(sum + d) * keep);
            top = new_top;
            total *= keep[0];
        }
        const Floats shift = splat(top);
        for (Index v = 0; v < chunk.vectors(); ++v) {
            Floats weight = exponential(load(scores + v * kLanes) - shift);
            totals += weight;
            if (problem_.dropout_threshold) {
                const Dropout dropout(problem_, task_.batch_row, head);
                weight = dropout.keeps(dropout.stream(queries.ordinal(query) + Ints{}), chunk.positions(v))
                             ? weight
                             : Floats{};
            }
            store(weights + v * kLanes, weight);
        }
        total += sum_lanes(totals);
    }

    const Problem& problem_;
    const Task& task_;
    const Turn turn_;
    Output& output_;
    Scratch& scratch_ = Scratch::of_this_thread();
    const bool is_tiled_ = scratch_.tiling.build(task_, kTile);
    Interpreter interpreter_{problem_, scratch_, is_tiled_ ? kQueriesAcross : kKeysAcross};
};

inline void forward(const Problem& problem, ThreadGroup& thread_group) {
    Output output(problem);
    const Index rows = kForwardStateFloats / std::max<Index>(problem.dim + problem.value_dim, 64);
    for (const Stage& stage : schedule(problem, Direction::kForward, kTile, rows)) {
        thread_group.for_each(Index(stage.tasks.size()), [&](Index number) {
            ForwardTask(problem, stage.tasks[number], stage.turn(number, thread_group), output).run();
        });
    }
    for (const Links* links = problem.links; links < problem.links + problem.link_count; ++links) {
        const std::vector<Task> spans = link_spans(problem, *links, kTile, rows);
        thread_group.for_each(Index(spans.size()), [&](Index number) {
            LinkFollower::of_this_thread().follow(
                problem, *links, spans[number], kTile, rows,
                [&](const Task& task) { ForwardTask(problem, task, {}, output).run(); });
        });
    }
    output.finish(thread_group);
}
