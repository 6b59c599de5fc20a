// Forward: an online softmax within each task, merged into the output as tasks finish.

// A task's queries and outputs, and its panel, fit L2 together.
constexpr Index kForwardStateFloats = 48 << 10;
constexpr Index kForwardPanelFloats = 24 << 10;

// The output so far. Each row is kept normalised; `lse` holds its largest score until the end.
class Output {
  public:
    explicit Output(const Problem& problem)
        : problem_(problem), totals_(problem.batch * problem.heads * problem.queries) {}

    // Adds a row's share: `sum` is weighted relative to the score `top`, and its weights come to `total`.
    ATTNSPEC_INLINE void merge(Index row, Index head, const float* sum, float top, float total) {
        if (total == 0) return;
        float keep = 0, factor = 1;
        const bool is_first = totals_[row] == 0;
        if (!is_first || problem_.sinks) {
            const float old_top = is_first ? problem_.sinks[head] : problem_.lse[row];
            const float new_top = std::max(top, old_top);
            const Floats shifts = exponential(Floats{old_top, top} - new_top);
            const float old_total = (is_first ? 1 : totals_[row]) * shifts[0];
            factor = shifts[1], top = new_top, total = total * factor + old_total;
            keep = is_first ? 0 : std::max(old_total / total, FLT_MIN);  // 0 would drop an inf or NaN
        }
        problem_.lse[row] = top, totals_[row] = total;
        factor *= float(problem_.dropout_gain) / total;
        blend_row(problem_.out + row * problem_.value_dim, keep, sum, factor, problem_.value_dim);
    }

    void finish(ThreadGroup& thread_group) {
        constexpr Index kRows = 4096;
        const Index rows = Index(totals_.size());
        thread_group.for_each(round_up(rows, kRows) / kRows, [&](Index block) {
            for (Index row = block * kRows; row < std::min(rows, (block + 1) * kRows); ++row) {
                if (totals_[row] != 0) {
                    problem_.lse[row] += std::log(totals_[row]);
                    continue;
                }
                std::fill_n(problem_.out + row * problem_.value_dim, problem_.value_dim, 0.f);
                problem_.lse[row] =
                    problem_.sinks ? problem_.sinks[row / problem_.queries % problem_.heads] : -INFINITY;
            }
        });
    }

  private:
    const Problem& problem_;
    std::vector<float> totals_;
};

class ForwardTask {
  public:
    ForwardTask(const Problem& problem, const Task& task, Turn turn, Output& output)
        : problem_(problem), task_(task), turn_(turn), output_(output) {}

    void run() {
        is_tiled_ ? by_tiles() : by_queries();
        turn_.pass_on();
    }

  private:
    // One head of one tile. Every array is [rows][kTile].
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

    void by_tiles() {
        const Tiling& tiling = scratch_.tiling;
        const Index dim = problem_.dim, value_dim = problem_.value_dim;
        float* states = scratch_.state.reserve(tiling.tiles() * task_.head_count * state_floats());
        float* staging = scratch_.staging.reserve(kTile * padded(std::max(dim, value_dim)));
        for (Index h = 0; h < task_.head_count; ++h) {
            for (Index t = 0; t < tiling.tiles(); ++t) {
                const State held = state(states, t, h);
                Tile(problem_, task_, t)
                    .read_rows(problem_.q, task_.heads[h], dim, float(problem_.query_factor), staging);
                transpose(staging, padded(dim), kTile, dim, held.q, kTile);
            }
        }
        if (!sweep(states, false)) sweep(states, true);

        turn_.await();
        for (Index h = 0; h < task_.head_count; ++h) {
            for (Index t = 0; t < tiling.tiles(); ++t) {
                const Tile tile(problem_, task_, t);
                const State held = state(states, t, h);
                transpose(held.sum, kTile, value_dim, kTile, staging, padded(value_dim));
                for (Index lane = 0; lane < tile.count; ++lane) {
                    output_.merge(tile.queries.number(tile.begin + lane, task_.heads[h]), task_.heads[h],
                                  staging + lane * padded(value_dim), held.top[lane], held.total[lane]);
                }
            }
        }
    }

    // Takes the tiles over all their keys; true if the sums are finite, so that no unseen pair has reached
    // them.
    bool sweep(float* states, bool exact) {
        const Tiling& tiling = scratch_.tiling;
        const Index count = tiling.tiles() * task_.head_count;
        const Index sum_floats = round_up(problem_.value_dim, kLanes) * kTile;
        for (Index at = 0; at < count; ++at) {
            const State held = state(states, 0, at);
            std::fill_n(held.top, kTile, kLowest);
            std::fill_n(held.total, kTile, 0.f);
            std::fill_n(held.sum, sum_floats, 0.f);
        }

        Panel panel(problem_, scratch_, kForwardPanelFloats);
        panel.to = tiling.key_count() * task_.part / task_.parts;
        while (panel.advance(problem_, task_, tiling, tiling.key_count() * (task_.part + 1) / task_.parts)) {
            for (Index h = 0; h < task_.head_count; ++h) {
                for (Index t = 0; t < tiling.tiles(); ++t) {
                    const Tile tile(problem_, task_, t);
                    Step step;
                    for (Steps steps(*task_.pass, tiling, t, panel, kStep); steps.next(step);) {
                        attend(tile, task_.heads[h], panel, step, state(states, t, h), exact);
                    }
                }
            }
        }

        for (Index at = 0; at < count; ++at) {
            if (!all_finite(state(states, 0, at).sum, sum_floats)) return false;
        }
        return true;
    }

    __attribute__((noinline)) void attend(const Tile& tile, Index head, const Panel& panel, const Step& step,
                                          const State held, bool exact) {
        alignas(64) float pairs[kStep * kTile];
        const Dropout dropout(problem_, task_.batch_row, head);
        const Index count = step.count;
        const PickedRows k{panel.k, panel.key_stride, step.rows};
        multiply<Result::kSet>(k, count, tile_rows(held.q), problem_.dim, tile_rows(interpreter_.dots()));
        float* scores = tile.score(interpreter_, head, panel, step);
        const float* mask =
            exact ? tile.fill_mask(panel, step, interpreter_.hides() ? scores : nullptr, pairs) : nullptr;

        Floats top[kVectors], total[kVectors] = {}, rescale[kVectors];
        for (int v = 0; v < kVectors; ++v) top[v] = load(held.top + v * kLanes);
        for (Index key = 0; key < count; ++key) {
            ATTNSPEC_UNROLL
            for (int v = 0; v < kVectors; ++v)
                top[v] = larger(top[v], load(scores + key * kTile + v * kLanes));
        }
        for (Index key = 0; key < count; ++key) {
            ATTNSPEC_UNROLL
            for (int v = 0; v < kVectors; ++v) {
                float* at = scores + key * kTile + v * kLanes;
                const Floats weight = exponential(load(at) - top[v]);
                total[v] += weight;
                store(at, weight);
            }
        }
        for (int v = 0; v < kVectors; ++v) {
            rescale[v] = exponential(load(held.top + v * kLanes) - top[v]);
            store(held.top + v * kLanes, top[v]);
            store(held.total + v * kLanes, load(held.total + v * kLanes) * rescale[v] + total[v]);
        }
        for (int v = 0; v < kVectors && dropout.drops; ++v) {
            const Words stream = dropout.stream(tile.ordinals(v));
            for (Index key = 0; key < count; ++key) {
                float* at = scores + key * kTile + v * kLanes;
                store(at,
                      dropout.keeps(stream, panel.positions[step.rows[key]] + Ints{}) ? load(at) : Floats{});
            }
        }

        const Transposed values{PickedRows{panel.v, panel.value_stride, step.rows}};
        add_product<Pairs::kInB, Result::kRescaleAndAdd>(mask, values, problem_.value_dim, tile_rows(scores),
                                                         count, tile_rows(held.sum), rescale);
    }

    void by_queries() {
        const Index dim = problem_.dim, value_dim = problem_.value_dim, heads = task_.head_count;
        const Queries queries{problem_, task_};
        // For each query and head: the weighted sum, then its top score and its total.
        const Index width = padded(value_dim), kTop = width - 2, kTotal = width - 1;
        float* sums = scratch_.state.reserve(task_.size() * heads * width);
        const HeadRows q(scratch_.staging.reserve(HeadRows::floats(dim)), heads, dim);
        std::fill_n(sums, task_.size() * heads * width, 0.f);

        Chunk chunk(problem_, task_, scratch_);
        for (Index query = task_.begin; query < task_.end; ++query) {
            float* held = sums + (query - task_.begin) * heads * width;
            for (Index h = 0; h < heads; ++h) {
                read_row(problem_.dtype, queries.row(problem_.q, query, task_.heads[h]), dim, q.rows[h],
                         float(problem_.query_factor));
                held[h * width + kTop] = kLowest;
            }
            q.transpose_rows();
            while (chunk.advance(query)) {
                alignas(64) float scores[kMaxHeads * kChunk], weights[kMaxHeads * kChunk];
                for (Index first = 0; first < chunk.count; first += kTile)
                    chunk.collect(chunk.score(interpreter_, q, query, first), first, scores);
                for (Index h = 0; h < heads; ++h) {
                    float* sum = held + h * width;
                    weigh(chunk, task_.heads[h], query, scores + h * kChunk, weights + h * kChunk, sum,
                          sum[kTop], sum[kTotal]);
                }
                chunk.add_weighted(weights, interpreter_.hides() ? scores : nullptr, chunk.v, value_dim,
                                   {held, width});
            }
        }

        turn_.await();
        for (Index query = task_.begin; query < task_.end; ++query) {
            for (Index h = 0; h < heads; ++h, sums += width) {
                output_.merge(queries.number(query, task_.heads[h]), task_.heads[h], sums, sums[kTop],
                              sums[kTotal]);
            }
        }
    }

    // One head's step of the softmax. It rescales `sum`, and leaves the weighted values to be added.
    ATTNSPEC_INLINE void weigh(const Chunk& chunk, Index head, Index query, const float* scores,
                               float* weights, float* sum, float& top, float& total) {
        const Queries queries{problem_, task_};
        Floats tops = splat(top), totals = {};
        for (Index v = 0; v < chunk.vectors(); ++v) tops = larger(tops, load(scores + v * kLanes));
        if (lane_bits(tops != top)) {
            const float new_top = largest_lane(tops);
            const Floats keep = exponential(splat(top - new_top));
            for (Index d = 0; d < problem_.value_dim; d += kLanes) store(sum + d, load(sum + d) * keep);
            top = new_top, total *= keep[0];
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
