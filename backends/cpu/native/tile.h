// What forward and backward share when kTile queries lie across the lanes: their rows, scores and masks.

// A task's queries, by their place in the pass.
struct Queries {
    const Problem& problem;
    const Task& task;

    Index token(Index query) const { return task.pass->queries[query]; }
    Index slot(Index query) const { return problem.plan->query_slot[token(query)]; }
    std::int32_t ordinal(Index query) const {
        return std::int32_t(problem.plan->query_ordinal[token(query)]);
    }
    Index number(Index query, Index head) const {
        return problem.row_number(task.batch_row, head, slot(query));
    }
    const char* row(const View& view, Index query, Index head) const {
        return problem.row(view, task.batch_row, head, slot(query));
    }
};

struct Tile {
    Queries queries;
    Index begin, count;

    Tile(const Problem& problem, const Task& task, Index number)
        : queries{problem, task},
          begin(task.begin + number * kTile),
          count(std::clamp<Index>(task.end - begin, 0, kTile)) {}

    // After the last one it is empty.
    Tile next() const { return {queries.problem, queries.task, (begin - queries.task.begin) / kTile + 1}; }

    // Spare lanes repeat the last query.
    Index query(Index lane) const { return begin + std::min(lane, count - 1); }

    Ints ordinals(int vector) const {
        Ints lanes;
        for (int lane = 0; lane < kLanes; ++lane)
            lanes[lane] = queries.ordinal(query(vector * kLanes + lane));
        return lanes;
    }

    // Fills [kTile][padded(dim)], with zeros in the spare rows.
    void read_rows(const View& view, Index head, Index dim, float factor, float* rows,
                   Prefetcher following = {}) const {
        for (Index lane = 0; lane < count; ++lane) {
            following.fetch_rows(1);
            read_row(queries.problem.dtype, queries.row(view, begin + lane, head), dim,
                     rows + lane * padded(dim), factor);
        }
        std::fill(rows + count * padded(dim), rows + kTile * padded(dim), 0.f);
    }

    // It lists the tile's rows in `rows`, which must outlast the result.
    Prefetcher to_fetch(const View& view, Index head, Index dim, const char** rows) const {
        for (Index lane = 0; lane < count; ++lane) rows[lane] = queries.row(view, begin + lane, head);
        return {rows, count, dim * queries.problem.item_size()};
    }

    // The scores [keys][kTile] of the step's dot products, -inf where unseen.
    float* score(Interpreter& interpreter, std::int32_t head, const Panel& panel, const Step& step) const {
        std::int32_t picked[kStep];
        for (Index at = 0; step.boxes && at < step.count; ++at) picked[at] = panel.tokens[step.rows[at]];
        const Task& task = queries.task;
        const std::int32_t* keys = step.boxes ? picked : panel.tokens + step.rows[0];
        float* scores =
            interpreter.forward({task.batch_row, &head, task.pass->queries + begin, keys, count, step.count});
        if (step.full_lo > 0) mask(panel, step, 0, step.full_lo, scores);
        if (step.full_hi < step.count) mask(panel, step, step.full_hi, step.count, scores);
        return scores;
    }

    // Fills [keys][kTile] with 0 where seen and -inf elsewhere; null if every pair is seen.
    // `hiding` is null, or scores whose -inf hides a pair.
    const float* fill_mask(const Panel& panel, const Step& step, const float* hiding, float* pairs) const {
        if (hiding) {
            for (Index at = 0; at < step.count * kTile; ++at)
                pairs[at] = hiding[at] == -INFINITY || at % kTile >= count ? -INFINITY : 0;
            return pairs;
        }
        if (step.full_lo == 0 && step.full_hi == step.count) return nullptr;
        std::fill_n(pairs, step.count * kTile, 0.f);
        mask(panel, step, 0, step.count, pairs);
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

    void mask(const Panel& panel, const Step& step, Index from, Index to, float* scores) const {
        if (step.boxes) return mask_bands(panel, step, from, to, scores);
        const Pass& pass = *queries.task.pass;
        const Index first_key = panel.keys[step.rows[0]];
        for (int v = 0; v < kVectors; ++v) {
            Ints seen[kStep];
            for (Index s = step.run->first_interval; s <= step.run->last_interval; ++s) {
                const Ints lo = ends(pass.lo, s, v), hi = ends(pass.hi, s, v);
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
                        bits[lane] = pass.word(query(v * kLanes + lane), first_key + at);
                }
                if (pass.bits) seen[at] &= (bits & 1) != 0;
                float* row = scores + at * kTile + v * kLanes;
                store(row, seen[at] ? load(row) : splat(-INFINITY));
            }
        }
    }
};
