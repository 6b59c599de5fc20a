// Cuts a plan into tasks, and a task into tiles with their runs of keys. Nothing here depends on the SIMD
// width.
#pragma once

#include <atomic>
#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "problem.h"
#include "threads.h"

namespace attnspec {

// Consecutive queries of a pass within one document, on query heads that share their K and V.
struct Task {
    const Pass* pass;
    const std::int32_t* heads;
    Index head_count, batch_row, kv_head;
    Index begin, end;   // queries, in the pass's order
    Index part, parts;  // the share of their keys that it takes
    Index after;        // the task that must write before this one does, or -1

    Index size() const { return end - begin; }
};

constexpr Index kDone = std::numeric_limits<Index>::max();

// When a task may write. By default that is at once.
struct Turn {
    const ThreadGroup* thread_group = nullptr;
    const std::atomic<Index>* before = nullptr;  // the progress of the task that writes first
    bool has_same_keys = false;                  // as that task, in the same order
    std::atomic<Index>* own = nullptr;

    // Waits until the keys before `key` are this task's to write.
    void await(Index key = kDone) const {
        if (before) thread_group->await(*before, has_same_keys ? key : kDone);
    }
    void pass_on(Index key = kDone) const {
        if (own) own->store(key, std::memory_order_release);
    }
};

// Tasks that run side by side. Sums are made in a fixed order, so every run gives the same bits.
struct Stage {
    std::vector<Task> tasks;
    // For each task, the key before which it has finished writing, and so have all that it comes after.
    std::unique_ptr<std::atomic<Index>[]> progress;

    Turn turn(Index number, const ThreadGroup& thread_group) const {
        const Index after = tasks[number].after;
        if (after < 0) return {nullptr, nullptr, false, &progress[number]};
        return {&thread_group, &progress[after], tasks[after].pass == tasks[number].pass, &progress[number]};
    }
};

constexpr Index kMaxHeads = 16;  // in a task

enum class Direction { kForward, kBackward };

// `tile` queries go across the lanes. A task holds about `rows` (query, head) pairs.
std::vector<Stage> schedule(const Problem& problem, Direction direction, Index tile, Index rows);

// The tasks of one pass. Their heads have one `head / sharing`, and `most_queries` takes the number of them.
void add_tasks(const Problem& problem, const Pass& pass, Index sharing, Index tile,
               const std::function<Index(Index)>& most_queries, std::vector<Task>& tasks);

constexpr Index kMaxDimensions = 8;

// A range of values in each dimension of a pass's bands.
struct Box {
    std::int32_t lo[kMaxDimensions], hi[kMaxDimensions];
};

// A tile's queries see no key outside `outer`, and all of them see those inside `inner`.
struct TileBoxes {
    Box outer, inner;
};

// Consecutive keys of a pass that some query of a tile sees, or with bands may see.
struct Run {
    Index lo, hi;
    Index full_lo, full_hi;               // the part that all its queries see
    Index first_interval, last_interval;  // which of their intervals reach it
    Index place;                          // of `lo` among all the keys that the task sees
};

class Tiling {
  public:
    // False if tiles would be mostly empty; the task is then better done a query at a time.
    bool build(const Task& task, Index tile);

    Index tiles() const { return Index(first_run_.size()) - 1; }
    Index key_count() const { return key_count_; }
    const Run* begin(Index tile) const { return runs_.data() + first_run_[tile]; }
    const Run* end(Index tile) const { return runs_.data() + first_run_[tile + 1]; }
    // Past the tile's last key, among all that the task sees.
    Index end_place(Index tile) const {
        return begin(tile) == end(tile) ? 0 : end(tile)[-1].place + end(tile)[-1].hi - end(tile)[-1].lo;
    }
    const TileBoxes& boxes(Index tile) const { return boxes_[tile]; }

    // The keys at places [from, to).
    void list_keys(Index from, Index to, std::int32_t* keys) const;

  private:
    bool find_runs_of_intervals(const Task& task, Index tile);
    bool find_runs_of_bands(const Task& task, Index tile);

    std::vector<Run> runs_, all_;
    std::vector<TileBoxes> boxes_;
    std::vector<Index> first_run_;
    Index key_count_ = 0;
};

// One query's keys, a few at a time.
class KeyWalk {
  public:
    KeyWalk(const Task& task, Index query);
    Index next(std::int32_t* keys, Index most);

  private:
    const Pass* pass_;
    Index query_, interval_ = 0, skip_ = 0, left_;
};

}  // namespace attnspec
