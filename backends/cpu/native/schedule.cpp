// Cuts a plan's passes into tasks for threads, and a task into tiles with their runs of keys. See schedule.h.
#include "schedule.h"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace attnspec {
namespace {

constexpr Index kTasksPerThread = 4;    // below this, tasks are made smaller
constexpr Index kMinKeysPerPart = 512;  // when a long row is split
constexpr Index kFanOutBits = 4;        // of the tree of bounding boxes
constexpr Index kLeaf = 1 << kFanOutBits;

Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Past this much waste, a query at a time is faster than tiles: sooner if several heads share its loads.
Index most_lanes_per_pair(const Task& task) { return task.head_count > 2 ? 3 : 5; }

Index candidate_keys(const Pass& pass, Index query) {
    Index count = 0;
    for (Index s = 0; s < pass.intervals; ++s) count += pass.end(s, query) - pass.start(s, query);
    return count;
}

struct Range {
    Index begin, end;
};

// The pass's queries, by document.
std::vector<Range> documents(const Problem& problem, const Pass& pass) {
    const Plan& plan = *problem.plan;
    std::vector<Range> found;
    Index last_document = -1;
    for (Index query = 0; query < pass.query_count; ++query) {
        const Index token = pass.queries[query];
        if (plan.query_document[token] != last_document) found.push_back({query, query});
        found.back().end = query + 1;
        last_document = plan.query_document[token];
    }
    return found;
}

std::vector<Range> head_groups(const Pass& pass, Index group) {
    std::vector<Range> found;
    for (Index at = 0; at < pass.head_count; ++at) {
        if (at == 0 || pass.heads[at] / group != pass.heads[at - 1] / group ||
            at - found.back().begin == kMaxHeads) {
            found.push_back({at, at});
        }
        found.back().end = at + 1;
    }
    return found;
}

// A task with more than its share of the work is shared out along its keys.
std::vector<Task> split_long_rows(const std::vector<Task>& tasks, Index threads) {
    const auto keys = [](const Task& task) { return candidate_keys(*task.pass, task.end - 1); };
    const auto work = [&](const Task& task) { return double(keys(task)) * task.size() * task.head_count; };
    double total = 1;
    for (const Task& task : tasks) total += work(task);
    std::vector<Task> split;
    for (Task task : tasks) {
        const auto parts = [&](Index tasks_per_thread, Index least_keys) {
            return std::min(keys(task) / least_keys,
                            Index(work(task) * tasks_per_thread * threads / total + 0.75));
        };
        // Rows that are long enough are cut finer, so that the threads end together.
        const Index finer = task.size() == 1 ? parts(3 * kTasksPerThread, 4 * kMinKeysPerPart) : 1;
        task.parts = threads > 1 ? std::max({parts(kTasksPerThread, kMinKeysPerPart), finer, Index{1}}) : 1;
        for (; task.part < task.parts; ++task.part) {
            task.after = task.part ? Index(split.size()) - 1 : -1;
            split.push_back(task);
        }
    }
    return split;
}

// Tasks that add to the same dK and dV form a chain. Chains are interleaved, so that threads seldom wait.
std::vector<Task> chain_by_keys(const Plan& plan, std::vector<Task> tasks) {
    const auto chain = [&](const Task& task) {
        return std::tuple(task.batch_row, plan.query_document[task.pass->queries[task.begin]], task.kv_head);
    };
    std::stable_sort(tasks.begin(), tasks.end(),
                     [&](const Task& a, const Task& b) { return chain(a) < chain(b); });
    std::vector<Index> depth(tasks.size()), order(tasks.size()), place(tasks.size());
    for (size_t at = 1; at < tasks.size(); ++at)
        depth[at] = chain(tasks[at]) == chain(tasks[at - 1]) ? depth[at - 1] + 1 : 0;
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](Index a, Index b) { return depth[a] < depth[b]; });
    std::vector<Task> interleaved;
    for (const Index at : order) {
        place[at] = Index(interleaved.size());
        tasks[at].after = depth[at] ? place[at - 1] : -1;
        interleaved.push_back(tasks[at]);
    }
    return interleaved;
}

// Sorts runs[from:] and joins those that touch.
void join_runs(std::vector<Run>& runs, size_t from) {
    std::sort(runs.begin() + from, runs.end(), [](const Run& a, const Run& b) { return a.lo < b.lo; });
    size_t kept = from;
    for (size_t at = from; at < runs.size(); ++at) {
        const Run run = runs[at];
        if (kept == from || runs[kept - 1].hi < run.lo) {
            runs[kept++] = run;
            continue;
        }
        Run& last = runs[kept - 1];
        last.hi = std::max(last.hi, run.hi);
        last.first_interval = std::min(last.first_interval, run.first_interval);
        last.last_interval = std::max(last.last_interval, run.last_interval);
        if (run.full_hi - run.full_lo > last.full_hi - last.full_lo)
            last.full_lo = run.full_lo, last.full_hi = run.full_hi;
    }
    runs.resize(kept);
}

TileBoxes boxes_of(const Pass& pass, Index begin, Index end) {
    TileBoxes boxes;
    for (Index d = 0; d < pass.dimensions; ++d) {
        const Index row = d * pass.query_count;
        const auto lo = std::minmax_element(pass.lo + row + begin, pass.lo + row + end);
        const auto hi = std::minmax_element(pass.hi + row + begin, pass.hi + row + end);
        boxes.outer.lo[d] = *lo.first, boxes.inner.lo[d] = *lo.second;
        boxes.inner.hi[d] = *hi.first, boxes.outer.hi[d] = *hi.second;
    }
    return boxes;
}

bool holds(const Pass& pass, const Box& box, Index key) {
    bool inside = true;
    for (Index d = 0; d < pass.dimensions; ++d) {
        const std::int32_t value = pass.values[d * pass.key_count + key];
        inside &= (box.lo[d] <= value) & (value < box.hi[d]);
    }
    return inside;
}

// The first key from `key` on whose leaf meets the box, or the end of the box's keys.
Index next_leaf_in(const Pass& pass, const Box& box, Index key) {
    const auto meets = [&](Index level) {
        const std::int32_t* ends =
            pass.bounds[level] + (key >> kFanOutBits * (level + 1)) * 2 * pass.dimensions;
        bool all = true;
        for (Index d = 0; d < pass.dimensions; ++d)
            all &= (ends[2 * d] < box.hi[d]) & (box.lo[d] <= ends[2 * d + 1]);
        return all;
    };
    while (key < box.hi[0]) {
        // Down from the largest node that starts here.
        Index level =
            std::clamp<Index>(__builtin_ctzll(key | Index{1} << 40) / kFanOutBits, 1, pass.levels) - 1;
        while (level >= 0 && meets(level)) --level;
        if (level < 0) return key;
        key = (key | ((kLeaf << kFanOutBits * level) - 1)) + 1;
    }
    return box.hi[0];
}

}  // namespace

void add_tasks(const Problem& problem, const Pass& pass, Index sharing, Index tile,
               const std::function<Index(Index)>& most_queries, std::vector<Task>& tasks) {
    const Plan& plan = *problem.plan;
    const std::vector<Range> ranges = documents(problem, pass), groups = head_groups(pass, sharing);
    const Index copies = plan.shared ? problem.batch : 1;
    Index queries = 0;
    for (const Range& range : ranges) queries += range.end - range.begin;
    const Index even_share = queries * copies * Index(groups.size()) / (kTasksPerThread * problem.threads);
    for (Index copy = 0; copy < copies; ++copy) {
        for (const Range& group : groups) {
            const Index heads = group.end - group.begin;
            const Index kv_head = pass.heads[group.begin] / (problem.heads / problem.kv_heads);
            const Index size = std::max<Index>(std::min(most_queries(heads), even_share) / tile, 1) * tile;
            for (const Range& range : ranges) {
                const Index row = plan.shared ? copy : plan.query_row[pass.queries[range.begin]];
                // Late queries first: in a causal pattern they take longest.
                for (Index step = ceil_div(range.end - range.begin, size); step-- > 0;) {
                    const Index begin = range.begin + step * size, end = std::min(begin + size, range.end);
                    tasks.push_back(
                        {&pass, pass.heads + group.begin, heads, row, kv_head, begin, end, 0, 1, -1});
                }
            }
        }
    }
}

std::vector<Stage> schedule(const Problem& problem, Direction direction, Index tile, Index rows) {
    // Passes on different heads write different rows, so they share a stage.
    std::vector<Stage> stages;
    std::vector<size_t> next_stage(problem.heads);
    for (Index number = 0; number < problem.plan->pass_count; ++number) {
        const Pass& pass = problem.plan->passes[number];
        size_t stage = 0;
        for (Index at = 0; at < pass.head_count; ++at) stage = std::max(stage, next_stage[pass.heads[at]]);
        for (Index at = 0; at < pass.head_count; ++at) next_stage[pass.heads[at]] = stage + 1;
        if (stage == stages.size()) stages.emplace_back();
        add_tasks(
            problem, pass, problem.heads / problem.kv_heads, tile, [&](Index heads) { return rows / heads; },
            stages[stage].tasks);
    }
    for (Stage& stage : stages) {
        if (stage.tasks.empty()) continue;
        stage.tasks = direction == Direction::kForward ? split_long_rows(stage.tasks, problem.threads)
                                                       : chain_by_keys(*problem.plan, std::move(stage.tasks));
        stage.progress.reset(new std::atomic<Index>[stage.tasks.size()]());
    }
    return stages;
}

bool Tiling::find_runs_of_bands(const Task& task, Index tile) {
    const Pass& pass = *task.pass;
    if (task.size() * most_lanes_per_pair(task) < tile) return false;
    boxes_.clear();
    for (Index begin = task.begin; begin < task.end; begin += tile) {
        const Box& box = boxes_.emplace_back(boxes_of(pass, begin, std::min(begin + tile, task.end))).outer;
        first_run_.push_back(Index(runs_.size()));
        for (Index key = box.lo[0]; (key = next_leaf_in(pass, box, key)) < box.hi[0];) {
            if (Index(runs_.size()) == first_run_.back() || runs_.back().hi < key)
                runs_.push_back({key, key, key, key, 0, 0, 0});
            runs_.back().hi = key = std::min<Index>((key | (kLeaf - 1)) + 1, box.hi[0]);
        }
    }
    first_run_.push_back(Index(runs_.size()));
    return true;
}

bool Tiling::find_runs_of_intervals(const Task& task, Index tile) {
    const Pass& pass = *task.pass;
    Index pairs = 0, keys = 0;
    for (Index begin = task.begin; begin < task.end; begin += tile) {
        const Index end = std::min(begin + tile, task.end);
        first_run_.push_back(Index(runs_.size()));
        for (Index s = 0; s < pass.intervals; ++s) {
            const size_t first = runs_.size();
            Index full_lo = 0, full_hi = kDone;
            for (Index query = begin; query < end; ++query) {
                const Index lo = pass.start(s, query), hi = pass.end(s, query);
                full_lo = std::max(full_lo, lo), full_hi = std::min(full_hi, hi);
                pairs += hi - lo;
                if (lo == hi) continue;
                if (runs_.size() == first || lo > runs_.back().hi || hi < runs_.back().lo) {
                    runs_.push_back({lo, hi, lo, lo, s, s, 0});
                } else {
                    runs_.back().lo = std::min(runs_.back().lo, lo),
                    runs_.back().hi = std::max(runs_.back().hi, hi);
                }
            }
            if (full_lo < full_hi && !pass.bits)
                runs_.back().full_lo = full_lo, runs_.back().full_hi = full_hi;
            for (size_t at = first; at < runs_.size(); ++at) keys += runs_[at].hi - runs_[at].lo;
        }
    }
    first_run_.push_back(Index(runs_.size()));
    if (keys * tile > most_lanes_per_pair(task) * pairs) return false;

    all_.swap(runs_);
    runs_.clear();
    for (Index at = 0; at < tiles(); ++at) {
        const size_t from = runs_.size();
        runs_.insert(runs_.end(), all_.begin() + first_run_[at], all_.begin() + first_run_[at + 1]);
        join_runs(runs_, from);
        first_run_[at] = Index(from);
    }
    first_run_.back() = Index(runs_.size());
    return true;
}

bool Tiling::build(const Task& task, Index tile) {
    runs_.clear();
    first_run_.clear();
    if (!(task.pass->dimensions ? find_runs_of_bands(task, tile) : find_runs_of_intervals(task, tile)))
        return false;

    all_ = runs_;
    join_runs(all_, 0);
    key_count_ = 0;
    for (Run& run : all_) run.place = key_count_, key_count_ += run.hi - run.lo;
    for (Run& run : runs_) {
        const Run& enclosing =
            *std::partition_point(all_.begin(), all_.end(), [&](const Run& r) { return r.hi <= run.lo; });
        run.place = enclosing.place + run.lo - enclosing.lo;
    }
    return true;
}

void Tiling::list_keys(Index from, Index to, std::int32_t* keys) const {
    auto run = std::partition_point(all_.begin(), all_.end(),
                                    [&](const Run& r) { return r.place + r.hi - r.lo <= from; });
    for (Index place = from; place < to; ++place) {
        if (place == run->place + run->hi - run->lo) ++run;
        *keys++ = std::int32_t(run->lo + place - run->place);
    }
}

KeyWalk::KeyWalk(const Task& task, Index query) : pass_(task.pass), query_(query), left_(kDone) {
    if (task.parts == 1) return;
    const Index count = candidate_keys(*pass_, query);
    skip_ = count * task.part / task.parts;
    left_ = count * (task.part + 1) / task.parts - skip_;
}

Index KeyWalk::next(std::int32_t* keys, Index most) {
    Index count = 0;
    if (pass_->dimensions) {
        const Box box = boxes_of(*pass_, query_, query_ + 1).outer;
        while (count < most && left_ > 0 && box.lo[0] + skip_ < box.hi[0]) {
            const Index key = box.lo[0] + skip_,
                        passed = key % kLeaf ? 0 : next_leaf_in(*pass_, box, key) - key;
            if (!passed && holds(*pass_, box, key)) keys[count++] = std::int32_t(key);
            skip_ += std::max<Index>(passed, 1), left_ -= std::max<Index>(passed, 1);
        }
        return count;
    }
    for (; interval_ < pass_->intervals; ++interval_) {
        const Index lo = pass_->start(interval_, query_), hi = pass_->end(interval_, query_);
        if (!pass_->bits) {
            const Index taken = std::max<Index>(std::min({hi - lo - skip_, most - count, left_}), 0);
            std::iota(keys + count, keys + count + taken, std::int32_t(lo + skip_));
            count += taken, skip_ += taken, left_ -= taken;
        }
        for (; lo + skip_ < hi; ++skip_, --left_) {
            if (count == most || left_ == 0) return count;
            if (pass_->bit(query_, lo + skip_)) keys[count++] = std::int32_t(lo + skip_);
        }
        skip_ -= hi - lo;
    }
    return count;
}

}  // namespace attnspec
