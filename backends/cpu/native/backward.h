// The backward pass: `backward`, at the end, runs the tasks of the plan's passes and then those of its links.
//
// It is one sweep of five products, with the weights P computed again from forward's log-sum-exp:
//
//   S = Q Kᵀ     dP = dO Vᵀ     dQ = dS K     dK = dSᵀ Q     dV = Pᵀ dO
//
// Here dS = P (dP - delta), which the score's program then takes back to q · k. A task owns its rows of dQ,
// and adds to dK and dV in its turn (schedule.h). It goes through its keys by tiles (tile.h) or a query at a
// time (chunk.h).
//
// By tiles, a task packs a panel of its keys with their values, and each tile of queries takes the panel a
// step of a few keys at a time.

constexpr Index kBackwardStateFloats = 24 << 10;  // sets a task's rows: about this / (dim + value_dim)
constexpr Index kBackwardPanelFloats = 12 << 10;  // the budget for a panel's K and V
constexpr Index kBackwardStep = 48;               // the most keys in a step

// Returns what to subtract from a row's scores. A row that saw nothing gets weights of 0.
inline float shift_of(LogSumExp lse) { return lse.top == -INFINITY ? INFINITY : lse.top; }

// RowStatistics is what backward knows of the row in each lane.
struct RowStatistics {
    Floats shift, minus_log_total, delta;
};

class BackwardTask {
  public:
    // `sums` has the gradient of each table.
    BackwardTask(const Problem& problem, const Task& task, Turn turn, char* const* sums)
        : problem_(problem),
          task_(task),
          turn_(turn),
          interpreter_(problem, scratch_, is_tiled_ ? kQueriesAcross : kKeysAcross, sums) {}

    void run() {
        is_tiled_ ? by_tiles() : by_queries();
        turn_.await();
        turn_.pass_on();
    }

  private:
    // A State is one tile on one head. The `_rows` are [kTile][padded], and the rest are [rows][kTile].
    struct State {
        float *shift, *log_total, *delta, *q, *grad_q, *grad_out, *q_rows, *grad_out_rows;
    };

    State state(float* all, Index number) const {
        const Index dim = round_up(problem_.dim, kLanes);
        const Index value_dim = round_up(problem_.value_dim, kLanes);
        State held;
        held.shift = all + number * state_floats();
        held.log_total = held.shift + kTile;
        held.delta = held.log_total + kTile;
        held.q = held.delta + kTile;
        held.grad_q = held.q + dim * kTile;
        held.grad_out = held.grad_q + dim * kTile;
        held.q_rows = held.grad_out + value_dim * kTile;
        held.grad_out_rows = held.q_rows + padded(dim) * kTile;
        return held;
    }

    Index state_floats() const {
        return (3 + 3 * padded(problem_.dim) + 2 * padded(problem_.value_dim)) * kTile;
    }

    float* grad_k(Index slot) const {
        return problem_.grad_k + problem_.key_number(task_.batch_row, task_.kv_head, slot) * problem_.dim;
    }
    float* grad_v(Index slot) const {
        return problem_.grad_v +
               problem_.key_number(task_.batch_row, task_.kv_head, slot) * problem_.value_dim;
    }

    // Turns scores into kept weights, and the weights' gradients into those of the scores.
    ATTNSPEC_INLINE void differentiate(const Dropout& dropout, Floats& weight, Floats& grad,
                                       const RowStatistics& row, Words stream, Ints key_position) const {
        const Floats softmax = exponential(row.minus_log_total - larger(Floats{}, row.shift - weight));
        const Ints is_hidden = (weight == -INFINITY) | (row.shift == INFINITY);
        weight = softmax;
        if (dropout.drops) {
            const Floats gain =
                dropout.keeps(stream, key_position) ? splat(float(problem_.dropout_gain)) : Floats{};
            weight *= gain;
            grad *= gain;
        }
        grad = softmax * (grad - row.delta);
        if (interpreter_.hides())
            grad = is_hidden ? Floats{} : grad;  // a table's gradient is summed only once
    }

    void by_tiles() {
        const Tiling& tiling = scratch_.tiling;
        const Index dim = problem_.dim;
        const Index value_dim = problem_.value_dim;
        const Index tiles = tiling.tile_count();
        float* states = scratch_.state.reserve(tiles * task_.head_count * state_floats());
        for (Index h = 0; h < task_.head_count; ++h) {
            for (Index t = 0; t < tiles; ++t)
                prepare(Tile(problem_, task_, t), task_.heads[h], state(states, h * tiles + t));
        }

        Panel panel(problem_, scratch_, kBackwardPanelFloats);
        float* grad_keys = scratch_.grad_keys.reserve(panel.capacity * panel.k.stride);
        float* grad_values = scratch_.grad_values.reserve(panel.capacity * panel.v.stride);
        const auto differentiate_panel = [&](bool exact) {
            panel.k.pair(panel.size());
            std::fill_n(grad_keys, panel.size() * panel.k.stride, 0.f);
            std::fill_n(grad_values, panel.size() * panel.v.stride, 0.f);
            for (Index h = 0; h < task_.head_count; ++h) {
                for (Index t = 0; t < tiles; ++t) {
                    const Tile tile(problem_, task_, t);
                    Step step;
                    for (Steps steps(*task_.pass, tiling, t, panel, kBackwardStep); steps.next(step);) {
                        attend(tile, task_.heads[h], panel, step, state(states, h * tiles + t), grad_keys,
                               grad_values, exact);
                    }
                }
            }
        };
        // A sum that is not finite may have been reached by a pair that is not seen, and is made again.
        bool redo_grad_q = false;
        while (panel.advance(problem_, task_, tiling, tiling.key_count())) {
            differentiate_panel(false);
            if (!all_finite(grad_keys, panel.size() * panel.k.stride) ||
                !all_finite(grad_values, panel.size() * panel.v.stride)) {
                differentiate_panel(true);
                redo_grad_q = true;  // it now has this panel twice
            }
            const Index written = panel.keys[panel.size() - 1] + Index{1};
            turn_.await(written);
            for (Index at = 0; at < panel.size(); ++at) {
                blend_row(grad_k(panel.slots[at]), 1, grad_keys + at * panel.k.stride, float(problem_.scale),
                          dim);
                blend_row(grad_v(panel.slots[at]), 1, grad_values + at * panel.v.stride, 1, value_dim);
            }
            turn_.pass_on(written);
        }
        const Index count = tiles * task_.head_count;
        for (Index at = 0; at < count; ++at)
            redo_grad_q |= !all_finite(state(states, at).grad_q, dim * kTile);
        if (redo_grad_q) {
            for (Index at = 0; at < count; ++at) std::fill_n(state(states, at).grad_q, dim * kTile, 0.f);
            for (panel.to = 0; panel.advance(problem_, task_, tiling, tiling.key_count());)
                differentiate_panel(true);
        }

        for (Index h = 0; h < task_.head_count; ++h) {
            for (Index t = 0; t < tiles; ++t) {
                const Tile tile(problem_, task_, t);
                const State held = state(states, h * tiles + t);
                transpose(held.grad_q, kTile, dim, kTile, held.q_rows, padded(dim));
                for (Index lane = 0; lane < tile.count; ++lane) {
                    float* to =
                        problem_.grad_q + tile.queries.number(tile.begin + lane, task_.heads[h]) * dim;
                    blend_row(to, 1, held.q_rows + lane * padded(dim), float(problem_.scale), dim);
                }
            }
        }
    }

    // Reads a tile's queries, output gradients and statistics, and clears its dQ.
    void prepare(const Tile& tile, Index head, const State& held) const {
        const Index dim = problem_.dim;
        const Index value_dim = problem_.value_dim;
        std::fill(held.shift, held.shift + state_floats(), 0.f);
        const auto read = [&](const View& view, Index size, float factor, float* rows, float* columns) {
            const char* following[kTile];
            float* unpaired = kPaired ? scratch_.staging.reserve(kTile * padded(size)) : rows;
            tile.read(view, head, size, factor, unpaired, columns,
                      tile.next().to_fetch(view, head, size, following));
            if (kPaired) pair_rows(unpaired, kTile, size, padded(size), rows);
        };
        read(problem_.q, dim, float(problem_.query_factor), held.q_rows, held.q);
        read(problem_.grad_out, value_dim, 1, held.grad_out_rows, held.grad_out);
        std::fill_n(held.shift, kTile, INFINITY);
        for (Index lane = 0; lane < tile.count; ++lane) {
            const Index row = tile.queries.number(tile.begin + lane, head);
            held.shift[lane] = shift_of(problem_.lse[row]);
            held.log_total[lane] = problem_.lse[row].log_total;
            held.delta[lane] = problem_.delta[row];
        }
    }

    // Adds one step's part to the tile's dQ and to the panel's dK and dV. With `exact`, it leaves out unseen
    // pairs, and adds nothing to the tables' gradients, which have this step already.
    __attribute__((noinline)) void attend(const Tile& tile, Index head, const Panel& panel, const Step& step,
                                          const State held, float* grad_keys, float* grad_values,
                                          bool exact) {
        alignas(64) float pairs[kBackwardStep * kTile];
        const Dropout dropout(problem_, task_.batch_row, head);
        const Index count = step.count;
        dot_products(panel.k, step, held.q, float(problem_.query_factor), interpreter_.dots(),
                     &panel.upcoming);
        float* weights = tile.score(interpreter_, head, panel, step);
        float* grads = interpreter_.grads();
        float* mask =
            exact ? tile.fill_mask(panel, step, interpreter_.hides() ? weights : nullptr, pairs) : nullptr;
        dot_products(panel.v, step, held.grad_out, 1, grads);

        for (int vector = 0; vector < kVectors; ++vector) {
            const Index lane = vector * kLanes;
            const RowStatistics statistics{load(held.shift + lane), -load(held.log_total + lane),
                                           load(held.delta + lane)};
            const Words stream = dropout.drops ? dropout.stream(tile.ordinals(vector)) : Words{};
            for (Index key = 0; key < count; ++key) {
                const Index at = key * kTile + vector * kLanes;
                Floats weight = load(weights + at);
                Floats grad = load(grads + at);
                differentiate(dropout, weight, grad, statistics, stream,
                              panel.positions[step.rows[key]] + Ints{});
                store(weights + at, weight);
                store(grads + at, grad);
            }
        }
        grads = interpreter_.backward(!exact);

        add_weighted_rows<Result::kAdd>(panel.k, step, grads, mask, held.grad_q);
        if (mask) pair_lanes(mask, count);
        add_weighted_queries(grads, mask, held.q_rows, panel.k, step, grad_keys);
        add_weighted_queries(weights, mask, held.grad_out_rows, panel.v, step, grad_values);
    }

    // Turns each row of [keys][kTile] into words, in place.
    static ATTNSPEC_INLINE void pair_lanes(float* values, Index count) {
        static_assert(!kPaired || kVectors == 2, "a row's pairs fill one vector");
        for (float* row = values; kPaired && row < values + count * kTile; row += kTile)
            store(row, join(load(row), load(row + kLanes)));
    }

    // Adds a tile's rows, weighted by [keys][kTile], to the step's rows of `sums`, which lie as those of
    // `like`.
    static ATTNSPEC_INLINE void add_weighted_queries(float* weights, const float* mask, float* rows,
                                                     const KeyWords& like, const Step& step, float* sums) {
        pair_lanes(weights, step.count);
        for (Index d = 0; d < like.dim; d += kTile) {
            add_product<Pairs::kInA>(mask, tile_rows(weights), step.count, WordRows{{rows + d, like.stride}},
                                     words_of(kTile), PickedRows{sums + d, like.stride, step.rows});
        }
    }

    // A QueryState has a row for each head of one query.
    struct QueryState {
        HeadRows q, scaled_q, grad_q, grad_out;
    };

    void by_queries() {
        const Index dim = problem_.dim;
        const Index value_dim = problem_.value_dim;
        const Index heads = task_.head_count;
        const Queries queries{problem_, task_};
        const Index size = HeadRows::floats(dim);
        float* all = scratch_.state.reserve(3 * size + HeadRows::floats(value_dim));
        const QueryState held{{all, heads, dim},
                              {all + size, heads, dim},
                              {all + 2 * size, heads, dim},
                              {all + 3 * size, heads, value_dim}};
        turn_.await();

        Chunk chunk(problem_, task_, scratch_);
        for (Index query = task_.begin; query < task_.end; ++query) {
            for (Index h = 0; h < heads; ++h) {
                const Index head = task_.heads[h];
                read_row(problem_.dtype, queries.row(problem_.q, query, head), dim, held.q.rows[h]);
                read_row(kFloat32, held.q.rows[h], dim, held.scaled_q.rows[h], float(problem_.query_factor));
                std::fill_n(held.grad_q.rows[h], padded(dim), 0.f);
                read_row(problem_.dtype, queries.row(problem_.grad_out, query, head), value_dim,
                         held.grad_out.rows[h]);
            }
            held.scaled_q.transpose_rows();
            held.grad_out.transpose_rows();
            while (chunk.advance(query)) attend(chunk, query, held);
            for (Index h = 0; h < heads; ++h) {
                float* to = problem_.grad_q + queries.number(query, task_.heads[h]) * dim;
                blend_row(to, 1, held.grad_q.rows[h], 1, dim);
            }
        }
    }

    // Adds one chunk's part to the query's dQ, and to dK and dV.
    void attend(Chunk& chunk, Index query, const QueryState& held) {
        const Index dim = problem_.dim;
        const Index value_dim = problem_.value_dim;
        const Queries queries{problem_, task_};
        alignas(64) float scores[kMaxHeads * kChunk], weights[kMaxHeads * kChunk], grads[kMaxHeads * kChunk];
        for (Index first = 0; first < chunk.count; first += kTile) {
            chunk.collect(chunk.score(interpreter_, held.scaled_q, query, first), first, scores);
            chunk.dots(held.grad_out, chunk.v(), first, interpreter_.grads());
            for (Index h = 0; h < task_.head_count; ++h) {
                const Dropout dropout(problem_, task_.batch_row, task_.heads[h]);
                const Index row = queries.number(query, task_.heads[h]);
                const LogSumExp lse = problem_.lse[row];
                const RowStatistics statistics{splat(shift_of(lse)), splat(-lse.log_total),
                                               splat(problem_.delta[row])};
                const Words stream = dropout.stream(queries.ordinal(query) + Ints{});
                for (Index at = first; at < std::min(first + kTile, chunk.count); at += kLanes) {
                    float* lane_grads = interpreter_.grads() + h * kTile + at - first;
                    Floats weight = load(scores + h * kChunk + at);
                    Floats grad = load(lane_grads);
                    differentiate(dropout, weight, grad, statistics, stream,
                                  dropout.drops ? chunk.positions(at / kLanes) : Ints{});
                    store(weights + h * kChunk + at, weight);
                    store(lane_grads, grad);
                }
            }
            chunk.collect(interpreter_.backward(true), first, grads);
        }
        for (Index h = 0; h < task_.head_count; ++h)
            blend_row(grads + h * kChunk, 0, grads + h * kChunk, float(problem_.scale),
                      chunk.vectors() * kLanes);
        const float* hiding = interpreter_.hides() ? scores : nullptr;
        chunk.add_weighted(grads, hiding, chunk.k(), held.grad_q.rows);
        chunk.add_to_keys(grads, hiding, held.q.rows, dim, grad_k(0));
        chunk.add_to_keys(weights, hiding, held.grad_out.rows, value_dim, grad_v(0));
    }

    const Problem& problem_;
    const Task& task_;
    const Turn turn_;
    Scratch& scratch_ = Scratch::of_this_thread();
    const bool is_tiled_ = scratch_.tiling.build(task_, kTile);
    Interpreter interpreter_;
};

// Adds `out · grad_out` to delta, which starts as minus the log-sum-exp's gradient. It skips the entries
// where `out` is 0, as on a row that saw nothing: padding's gradient may be anything, even NaN.
inline void add_delta(const Problem& problem, Index batch_row, Index head, Index from, Index to) {
    for (Index slot = from; slot < to; ++slot) {
        const Index row = problem.row_number(batch_row, head, slot);
        alignas(64) float out[kMaxDim], grad[kMaxDim];
        read_row(problem.out_dtype, problem.out_row(row), problem.value_dim, out);
        read_row(problem.dtype, problem.row(problem.grad_out, batch_row, head, slot), problem.value_dim,
                 grad);
        Floats sum = {};
        for (Index d = 0; d < problem.value_dim; d += kLanes)
            sum += load(out + d) == 0 ? Floats{} : load(out + d) * load(grad + d);
        problem.delta[row] += sum_lanes(sum);
    }
}

// Calls `run(task, turn, sums)` for the tasks of the plan's passes and then those of its links, in an order
// in which they can add to what belongs to their keys. `sums` has the task's copy of each table's gradient.
template <class Run>
void run_in_turns(const Problem& problem, ThreadGroup& thread_group, Direction direction, Index rows,
                  Run run) {
    TableGradients sums(problem);
    for (const Stage& stage : schedule(problem, direction, kTile, rows)) {
        sums.assign(stage);
        thread_group.for_each(Index(stage.tasks.size()), [&](Index number) {
            char* const* task_sums = sums.await(stage, number, thread_group);
            run(stage.tasks[number], stage.turn(number, thread_group), task_sums);
        });
    }
    for (const Links* links = problem.links; links < problem.links + problem.link_count; ++links) {
        std::vector<Task> spans = link_spans(problem, *links, kTile, rows);
        for (const Stage& stage : link_stages(problem, *links, spans)) {
            sums.assign(stage);
            thread_group.for_each(Index(stage.tasks.size()), [&](Index number) {
                const Task& share = stage.tasks[number];
                char* const* task_sums = sums.await(stage, number, thread_group);
                for (Index at = share.begin; at < share.end; at += share.parts) {
                    Task span = spans[at];
                    span.part = share.part;
                    span.parts = share.parts;
                    LinkFollower::of_this_thread().follow(
                        problem, *links, span, kTile, rows,
                        [&](const Task& task) { run(task, Turn{}, task_sums); });
                }
                stage.turn(number, thread_group).pass_on();
            });
        }
    }
    sums.finish();
}

// Fills a fresh gradient with zeros.
inline void clear(float* gradient, Index count, ThreadGroup& thread_group) {
    constexpr Index kPiece = 1 << 16;
    fault_in(gradient, count * sizeof(float), thread_group);
    thread_group.for_each(ceil_div(count, kPiece), [&](Index piece) {
        std::fill(gradient + piece * kPiece, gradient + std::min((piece + 1) * kPiece, count), 0.f);
    });
}

inline void backward(const Problem& problem, ThreadGroup& thread_group) {
    const Index key_rows = problem.batch * problem.kv_heads * problem.keys;
    clear(problem.grad_q, problem.batch * problem.heads * problem.queries * problem.dim, thread_group);
    clear(problem.grad_k, key_rows * problem.dim, thread_group);
    clear(problem.grad_v, key_rows * problem.value_dim, thread_group);
    constexpr Index kRows = 1024;
    const Index blocks = round_up(problem.queries, kRows) / kRows;
    thread_group.for_each(problem.batch * problem.heads * blocks, [&](Index number) {
        const Index from = number % blocks * kRows;
        const Index plane = number / blocks;
        add_delta(problem, plane / problem.heads, plane % problem.heads, from,
                  std::min(from + kRows, problem.queries));
    });
    const Index rows = kBackwardStateFloats / std::max<Index>(problem.dim + problem.value_dim, 64);
    run_in_turns(problem, thread_group, Direction::kBackward, rows,
                 [&](const Task& task, Turn turn, char* const* sums) {
                     BackwardTask(problem, task, turn, sums).run();
                 });
}
