// The forward pass: `forward`, at the end, runs the tasks of the plan's passes and then those of its links.
//
// A task keeps an online softmax for each of its rows, which is a query on one head: the top score so far,
// the total of the weights relative to that score, and the weighted sum of values. It goes through its keys
// by tiles (tile.h) or a query at a time (chunk.h). Several passes may have keys of one row, so a task ends
// by merging its sums into the `Output`.

// A task's queries and outputs, and its panel, about fit L2 together.
constexpr Index kForwardStateFloats = 192 << 10;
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

    Index query_floats() const { return round_up(words_of(problem_.dim), kLanes) * kTile; }
    Index sum_floats() const { return round_up(problem_.value_dim, kLanes) * kTile; }
    Index state_floats() const { return 2 * kTile + query_floats() + sum_floats(); }

    State state(float* all, Index tile, Index head) const {
        float* held = all + (tile * task_.head_count + head) * state_floats();
        return {held, held + kTile, held + 2 * kTile, held + 2 * kTile + query_floats()};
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
            panel.v.pair(panel.size());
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

    __attribute__((noinline)) void start(const Tile& tile, Index head, const State& held) {
        const Index dim = problem_.dim;
        float* staging = scratch_.staging.reserve(kTile * padded(dim));
        tile.read(problem_.q, head, dim, float(problem_.query_factor), staging, held.q);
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
        dot_products<kWidth>(panel.k, step, held.q, float(problem_.query_factor), interpreter_.dots(),
                             &panel.upcoming);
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

        add_weighted_rows<Result::kRescaleAndAdd, kWidth>(panel.v, step, scores, mask, held.sum, rescale,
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
    const Index rows = kForwardStateFloats / std::max<Index>(problem.dim + problem.value_dim, 64);
    const std::vector<Stage> stages = schedule(problem, Direction::kForward, kTile, rows);
    std::vector<std::vector<Task>> spans;  // of each term of links
    for (Index term = 0; term < problem.link_count; ++term)
        spans.push_back(link_spans(problem, problem.links[term], kTile, rows));

    // A row that several tasks add to may be rounded only at the end. A portion at a time then waits in
    // float32, so that its memory is small and stays in the processor's cache. In pages, a task may span KV
    // heads or rows.
    const auto is_part = [](const Task& task) { return task.parts > 1; };
    const bool is_merged = stages.size() != 1 || !spans.empty() ||
                           std::any_of(stages[0].tasks.begin(), stages[0].tasks.end(), is_part);
    const bool waits = is_merged && problem.out_dtype != kFloat32;
    Portions portions{problem, std::max<Index>(problem.batch * problem.kv_heads, 1)};
    if (waits && !problem.pages && portions.head_rows()) {
        constexpr Index kTasksPerThread = 5;
        portions.size =
            std::min(portions.size, ceil_div(kTasksPerThread * problem.threads * rows, portions.head_rows()));
    }
    std::vector<std::vector<std::vector<Index>>>
        numbers;  // of the tasks of each stage, and then each term, by portion
    for (const Stage& stage : stages) numbers.push_back(portions.sort(stage.tasks));
    for (const std::vector<Task>& tasks : spans) numbers.push_back(portions.sort(tasks));

    Output output(problem, portions.rows(0).end, waits, thread_group);
    for (Index portion = 0; portion < portions.count(); ++portion) {
        output.start(portions.rows(portion));
        for (size_t at = 0; at < stages.size(); ++at) {
            thread_group.for_each_of(numbers[at][portion], [&](Index number) {
                ForwardTask(problem, stages[at].tasks[number], stages[at].turn(number, thread_group), output)
                    .run();
            });
        }
        for (size_t term = 0; term < spans.size(); ++term) {
            thread_group.for_each_of(numbers[stages.size() + term][portion], [&](Index number) {
                LinkFollower::of_this_thread().follow(
                    problem, problem.links[term], spans[term][number], kTile, rows,
                    [&](const Task& task) { ForwardTask(problem, task, {}, output).run(); });
            });
        }
        output.finish();
    }
}
