// What forward and backward share when kTile queries lie across the lanes: their rows, scores and masks.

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
                                                 panel.positions[step.rows[key]] + Ints{}, derivative));
                if (derivatives) store(derivatives + at, derivative);
            }
        }
        if (step.full_lo > 0) mask(panel, step, 0, step.full_lo, scores);
        if (step.full_hi < step.count) mask(panel, step, step.full_hi, step.count, scores);
    }

    // Fills [keys][kTile] with 0 where seen and -inf elsewhere; null if every pair is seen.
    const float* fill_mask(const Panel& panel, const Step& step, float* pairs) const {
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
            for (Index at = from; at < to; ++at) {
                for (int lane = 0; pass.bits && lane < kLanes; ++lane) {
                    if (seen[at][lane]) seen[at][lane] = -pass.bit(query(v * kLanes + lane), first_key + at);
                }
                float* row = scores + at * kTile + v * kLanes;
                store(row, seen[at] ? load(row) : splat(-INFINITY));
            }
        }
    }
};
