// The attention weights themselves, or each key's sum of them: `weigh`, at the end, adds them to the
// problem's `Weights`.
//
// It computes the scores again, as backward does, and takes forward's log-sum-exp from them. That is one
// product, and V is not read. A pair that is not seen adds nothing.

// Returns the weights of some scores. A score of -inf gives 0 even in a row whose log-sum-exp is NaN.
ATTNSPEC_INLINE Floats weights_of(Floats scores, Floats top, Floats log_total) {
    return scores == -INFINITY ? Floats{} : exponential(-log_total - larger(Floats{}, top - scores));
}

class WeightsTask {
  public:
    WeightsTask(const Problem& problem, const Task& task, Turn turn)
        : problem_(problem), target_(*problem.weights), task_(task), turn_(turn) {}

    void run() {
        is_tiled_ ? by_tiles() : by_queries();
        turn_.await();
        turn_.pass_on();
    }

  private:
    // Returns where a query's weights on one head go. All queries share one row if their weights are summed.
    float* row_of(Index query, Index head) const {
        const Index slot = target_.rows > 1 ? Queries{problem_, task_}.slot(query) : 0;
        const Index plane = task_.batch_row * problem_.heads + head;
        return target_.data + (plane * target_.rows + slot) * target_.columns;
    }

    // A tile's state is its rows' top scores, the logs of their totals, and its queries as [dim][kTile].
    Index state_floats() const { return (2 + round_up(problem_.dim, kLanes)) * kTile; }

    void prepare(const Tile& tile, Index head, float* state) const {
        const Index dim = problem_.dim;
        float* staging = scratch_.staging.reserve(kTile * padded(dim));
        tile.read(problem_.q, head, dim, float(problem_.query_factor), staging, state + 2 * kTile);
        for (Index lane = 0; lane < kTile; ++lane) {
            const LogSumExp lse = problem_.lse[tile.queries.number(tile.query(lane), head)];
            state[lane] = lse.top;
            state[kTile + lane] = lse.log_total;
        }
    }

    void by_tiles() {
        const Tiling& tiling = scratch_.tiling;
        const Index tiles = tiling.tile_count();
        float* states = scratch_.state.reserve(tiles * task_.head_count * state_floats());
        const auto state = [&](Index h, Index t) { return states + (h * tiles + t) * state_floats(); };
        for (Index h = 0; h < task_.head_count; ++h) {
            for (Index t = 0; t < tiles; ++t) prepare(Tile(problem_, task_, t), task_.heads[h], state(h, t));
        }

        Panel panel(problem_, scratch_, kForwardPanelFloats);
        // For each of the panel's keys, a vector of sums over the tiles. Its lanes are added up last.
        float* sums = scratch_.grad_keys.reserve(panel.capacity * kLanes);
        panel.to = tiling.key_count() * task_.part / task_.parts;
        while (panel.advance(problem_, task_, tiling, tiling.key_count() * (task_.part + 1) / task_.parts)) {
            const Index written = panel.keys[panel.size() - 1] + Index{1};
            for (Index h = 0; h < task_.head_count; ++h) {
                std::fill_n(sums, panel.size() * kLanes, 0.f);
                for (Index t = 0; t < tiles; ++t) {
                    const Tile tile(problem_, task_, t);
                    Step step;
                    for (Steps steps(*task_.pass, tiling, t, panel, kStep); steps.next(step);)
                        weigh_step(tile, task_.heads[h], panel, step, state(h, t), sums);
                }
                if (target_.rows > 1) continue;
                turn_.await(written);
                float* row = row_of(task_.begin, task_.heads[h]);
                for (Index at = 0; at < panel.size(); ++at)
                    add(row, panel.tokens[at], sum_lanes(load(sums + at * kLanes)));
            }
            if (target_.rows == 1) turn_.pass_on(written);
        }
    }

    // Adds one step's weights to their queries' rows, or to `sums` if the queries share a row.
    __attribute__((noinline)) void weigh_step(const Tile& tile, Index head, const Panel& panel,
                                              const Step& step, float* state, float* sums) {
        dot_products(panel.k, step, state + 2 * kTile, float(problem_.query_factor), interpreter_.dots(),
                     &panel.upcoming);
        float* scores = tile.score(interpreter_, head, panel, step);
        const bool is_summed = target_.rows == 1;
        for (Index lane = 0; lane < tile.count; lane += kLanes) {
            const Floats top = load(state + lane);
            const Floats log_total = load(state + kTile + lane);
            const Ints is_query = lane_numbers() < std::int32_t(tile.count - lane);
            for (Index key = 0; key < step.count; ++key) {
                float* at = scores + key * kTile + lane;
                const Floats weights = weights_of(load(at), top, log_total);
                float* sum = sums + step.rows[key] * kLanes;
                is_summed ? store(sum, load(sum) + (is_query ? weights : Floats{})) : store(at, weights);
            }
        }
        for (Index lane = 0; !is_summed && lane < tile.count; ++lane) {
            float* row = row_of(tile.begin + lane, head);
            for (Index key = 0; key < step.count; ++key)
                add(row, panel.tokens[step.rows[key]], scores[key * kTile + lane]);
        }
    }

    void by_queries() {
        const Queries queries{problem_, task_};
        const Index dim = problem_.dim;
        HeadRows q(scratch_.staging.reserve(HeadRows::floats(dim)), task_.head_count, dim);
        if (target_.rows < problem_.queries) turn_.await();
        Chunk chunk(problem_, task_, scratch_);
        for (Index query = task_.begin; query < task_.end; ++query) {
            for (Index h = 0; h < task_.head_count; ++h) {
                read_row(problem_.dtype, queries.row(problem_.q, query, task_.heads[h]), dim, q.rows[h],
                         float(problem_.query_factor));
            }
            q.transpose_rows();
            if (is_packed(problem_.key_dtype())) q.sum_rows();
            while (chunk.advance(query)) {
                for (Index first = 0; first < chunk.count; first += kTile)
                    weigh_chunk(chunk, query, first, chunk.score(interpreter_, q, query, first));
            }
        }
    }

    // Adds the weights of a chunk's keys from `first` on, whose scores are [heads][kTile].
    ATTNSPEC_INLINE void weigh_chunk(const Chunk& chunk, Index query, Index first, float* scores) const {
        const Index count = std::min(chunk.count - first, kTile);
        Index columns[kTile];
        bool are_adjacent = count == kTile;
        for (Index at = 0; at < count; ++at) {
            columns[at] = target_.key_column[chunk.token(first + at)];
            are_adjacent &= columns[at] == columns[0] + at;
        }
        for (Index h = 0; h < task_.head_count; ++h, scores += kTile) {
            const LogSumExp lse = problem_.lse[Queries{problem_, task_}.number(query, task_.heads[h])];
            for (Index at = 0; at < kTile; at += kLanes)
                store(scores + at, weights_of(load(scores + at), splat(lse.top), splat(lse.log_total)));
            float* row = row_of(query, task_.heads[h]);
            if (are_adjacent) blend_row(row + columns[0], 1, scores, 1, kTile);
            for (Index at = 0; !are_adjacent && at < count; ++at) row[columns[at]] += scores[at];
        }
    }

    // Adds one weight. A 0 is not written, since a pair that this task does not see may be another task's.
    ATTNSPEC_INLINE void add(float* row, Index token, float weight) const {
        if (weight != 0) row[target_.key_column[token]] += weight;
    }

    const Problem& problem_;
    const Weights& target_;
    const Task& task_;
    const Turn turn_;
    Scratch& scratch_ = Scratch::of_this_thread();
    const bool is_tiled_ = scratch_.tiling.build(task_, kTile);
    Interpreter interpreter_{problem_, scratch_, is_tiled_ ? kQueriesAcross : kKeysAcross};
};

inline void weigh(const Problem& with_values, ThreadGroup& thread_group) {
    Problem problem = with_values;
    problem.value_dim = 0;
    // Sums over queries take turns, as dK does. Otherwise a long row may be cut along its keys, as in
    // forward.
    const Direction direction =
        problem.weights->rows < problem.queries ? Direction::kBackward : Direction::kForward;
    const Index rows = kForwardStateFloats / std::max<Index>(2 * problem.dim, 64);
    run_in_turns(problem, thread_group, direction, rows,
                 [&](const Task& task, Turn turn, char* const*) { WeightsTask(problem, task, turn).run(); });
}
