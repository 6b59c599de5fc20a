// Decides which thread computes which pairs, and in what order their results are added up. Nothing here
// depends on the SIMD width. schedule.cpp has the code for threads and tasks, and tiling.cpp for a task's
// keys.
//
// A plan's passes (problem.h) are cut into tasks: some consecutive queries, on heads that share their K and
// V. Tasks are grouped into stages. The tasks of a stage run side by side, and the next stage starts when all
// have ended. forward.h and backward.h run them.
//
// Sums of floats depend on their order, so tasks that add to the same memory form a chain, and each waits for
// its turn before it writes. Timing then has no effect: with the same number of threads, every run gives the
// same bits. Take a causal pass of 96 queries on KV heads A and B, in tasks of 32 queries:
//
//   task              0       1       2       3       4      5
//   KV head           A       B       A       B       A      B
//   queries           64-95   64-95   32-63   32-63   0-31   0-31
//   backward: after   -       -       0       1       2      3
//
// In forward these tasks write different rows of the output, so none waits. In backward, tasks 0, 2 and 4 all
// add to dK and dV of A's key 0, and do so in that order. Task 2 need not wait for task 0 to end, only until
// that has got past the keys at hand. Forward has chains only where a few long rows are cut along their keys.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "problem.h"

namespace attnspec {

// A Range is the integers from `begin` up to, but without, `end`.
struct Range {
    Index begin;
    Index end;
};

// A ThreadGroup runs numbered tasks on several threads. It starts them in order, so a task may wait for one
// with a lower number. It starts no more once it is interrupted or out of memory.
class ThreadGroup {
  public:
    enum Outcome { kFinished, kInterrupted, kOutOfMemory };

    // `interrupted` is polled between tasks, on the calling thread only.
    ThreadGroup(Index threads, std::function<bool()> interrupted);

    // Calls `task` with each number below `count`, and returns when all the calls have.
    void for_each(Index count, const std::function<void(Index)>& task);

    // Does the same with each of those numbers.
    void for_each_of(const std::vector<Index>& numbers, const std::function<void(Index)>& task) {
        for_each(Index(numbers.size()), [&](Index at) { task(numbers[at]); });
    }

    // Waits until an earlier task's progress reaches `target`, or until the group has stopped.
    void await(const std::atomic<Index>& progress, Index target) const;

    Outcome outcome() const { return outcome_; }

  private:
    void poll();

    Index threads_;
    std::function<bool()> interrupted_;
    std::chrono::steady_clock::time_point last_poll_ = std::chrono::steady_clock::now();
    std::atomic<Outcome> outcome_{kFinished};
};

// Has the system back a fresh result with huge pages, now. Faulting it in 4 KB at a time can cost a fifth of
// a narrow window's time, and threads that first write to one huge page together would each clear one.
void fault_in(void* memory, Index bytes, ThreadGroup& thread_group);

// ---- Tasks ----

constexpr Index kMaxHeads = 16;  // in a task

// A Task is consecutive queries of a pass within one document, on query heads that share their K and V.
// In a decoding step, batch rows that share a prefix count as one document (decoding.h).
struct Task {
    const Pass* pass;
    const std::int32_t* heads;
    Index head_count;
    Index batch_row;
    Index kv_head;
    Index begin;  // the place of its first query in the pass
    Index end;    // one past its last
    Index part;   // its queries' keys are cut into `parts` parts, of which it takes this one
    Index parts;
    Index after;  // the task of its stage that must write before this one does, or -1
    // A forward task of one query may take the next KV heads too. `heads` goes on with `head_count` for each.
    Index kv_count = 1;

    Index size() const { return end - begin; }
};

// A task's progress is the key before which it has finished writing, and so have all before it in its chain.
// This is the progress of a task that has ended.
constexpr Index kDone = std::numeric_limits<Index>::max();

// A Turn tells a task when it may write, and lets it tell the next task of its chain. An empty one never
// waits.
struct Turn {
    const ThreadGroup* thread_group = nullptr;
    const std::atomic<Index>* previous_progress = nullptr;  // of the task before this one in its chain
    bool has_same_keys = false;  // whether that task has the same pass, so that their keys can be compared
    std::atomic<Index>* progress = nullptr;

    // Waits until the keys before `key` are this task's to write.
    void await(Index key = kDone) const {
        if (previous_progress) thread_group->await(*previous_progress, has_same_keys ? key : kDone);
    }

    // Lets the next task write the keys before `key`.
    void pass_on(Index key = kDone) const {
        if (progress) progress->store(key, std::memory_order_release);
    }
};

// A Stage is tasks that run side by side.
struct Stage {
    std::vector<Task> tasks;
    std::unique_ptr<std::atomic<Index>[]> progress;  // of each task

    // Gives each task a progress of 0. Call it once the tasks are complete.
    void reset_progress() { progress.reset(new std::atomic<Index>[tasks.size()]()); }

    Turn turn(Index number, const ThreadGroup& thread_group) const {
        const Index after = tasks[number].after;
        if (after < 0) return {nullptr, nullptr, false, &progress[number]};
        return {&thread_group, &progress[after], tasks[after].pass == tasks[number].pass, &progress[number]};
    }
};

enum class Direction { kForward, kBackward };

// Returns the stages for the plan's ordinary passes. A task's queries come in whole tiles of `tile_size`
// where they can, and its queries times its heads are about `task_rows` at most.
std::vector<Stage> schedule(const Problem& problem, Direction direction, Index tile_size, Index task_rows);

// Appends the tasks of one pass. A task's heads have the same `head / sharing`. `most_queries` takes the
// number of a task's heads, and returns how many queries it may have. A task is cut below `wanted_queries`
// only if a thread would else have none.
void add_tasks(const Problem& problem, const Pass& pass, Index sharing, Index tile_size,
               const std::function<Index(Index)>& most_queries, std::vector<Task>& tasks,
               Index wanted_queries = 0);

// TableGradients sums the gradients of a score's tables in a fixed order. Any two tasks may add to the same
// entry of a table, and one chain of them all would leave a single thread at work. So a table gets a few
// copies of its gradient. Which copy a task adds to, and after which task, depends on their numbers alone.
//
// With 2 threads there are 3 copies: tasks 0, 3, 6, … add to the first in that order, tasks 1, 4, 7, … to the
// second, and so on. The first is the gradient itself, and the others are added to it at the end.
class TableGradients {
  public:
    explicit TableGradients(const Problem& problem) : problem_(problem), copies_(problem.table_count) {}

    // Gives each of the stage's tasks its copies. Call it before the stage runs.
    void assign(const Stage& stage);

    // Returns the task's copy of each table's gradient, once the tasks that add there before it have ended.
    char* const* await(const Stage& stage, Index task, const ThreadGroup& thread_group) const;

    // Adds the copies to the gradients.
    void finish();

  private:
    using Copy = std::vector<double>;  // zeroed memory, which may hold floats instead

    const Problem& problem_;
    std::vector<std::vector<Copy>> copies_;  // for each table, all but the gradient itself
    std::vector<char*> targets_;             // (tasks, tables): where the task adds
    std::vector<Index> after_;               // (tasks, tables): the task that adds there before it, or -1
};

// ---- A task's keys ----

constexpr Index kMaxDimensions = 8;  // of a pass's bands

// A Box is a range of values in each dimension of a pass's bands.
struct Box {
    std::int32_t lo[kMaxDimensions];
    std::int32_t hi[kMaxDimensions];
};

// A tile's queries see no key outside `outer`, and all of them see the keys inside `inner`.
struct TileBoxes {
    Box outer;
    Box inner;
};

// A Run is consecutive keys of a pass, each of which some query of a tile sees, or with a mask may see.
struct Run {
    Index lo;
    Index hi;
    Index full_lo;  // all the tile's queries see the keys from here up to `full_hi`, so those need no test
    Index full_hi;
    Index first_interval;  // of the queries' intervals, only those from this one to the last reach the run
    Index last_interval;
    Index offset;           // of key `lo` in the list of all the task's keys
    Index first_lanes = 0;  // with a stencil, where key `lo` is in `Tiling::lanes`
};

// A Tiling cuts a task into tiles of consecutive queries, and finds each tile's runs of keys. It also lists
// the keys of all the tiles together, without gaps. An offset is an index in that list.
//
// Take queries 100 to 107 of `sinks(2) | local(6)`, in tiles of 4. The task's keys are 0, 1 and 95 to 107:
//
//   tile   queries   runs [lo, hi)       fully seen          offsets
//   0      100-103   [0, 2) [95, 104)    [0, 2) [98, 101)    0, 2
//   1      104-107   [0, 2) [99, 108)    [0, 2) [102, 105)   0, 6
class Tiling {
  public:
    // Returns false if the tiles would be mostly empty. The task is then better done a query at a time.
    bool build(const Task& task, Index tile_size);

    Index tile_count() const { return Index(first_run_.size()) - 1; }
    Index key_count() const { return key_count_; }

    // These two enclose a tile's runs, which ascend.
    const Run* begin(Index tile) const { return runs_.data() + first_run_[tile]; }
    const Run* end(Index tile) const { return runs_.data() + first_run_[tile + 1]; }

    // Returns the offset past the tile's last key.
    Index end_offset(Index tile) const {
        return begin(tile) == end(tile) ? 0 : end(tile)[-1].offset + end(tile)[-1].hi - end(tile)[-1].lo;
    }

    // Returns a tile's boxes. Only a pass with bands has them.
    const TileBoxes& boxes(Index tile) const { return boxes_[tile]; }

    // Returns a word for each key of a run, with a bit for each of the tile's queries that sees it. Only a
    // pass with a stencil has them.
    const std::uint32_t* lanes(const Run& run) const { return lanes_.data() + run.first_lanes; }

    // Writes the keys at the offsets [from, to), as places in the pass.
    void list_keys(Index from, Index to, std::int32_t* keys) const;

  private:
    bool find_runs_of_intervals(const Task& task, Index tile_size);
    bool find_runs_of_bands(const Task& task, Index tile_size);
    bool find_runs_of_stencil(const Task& task, Index tile_size);
    Index mark_flips(const Pass& pass, Index begin, Index end, Index first_key);

    std::vector<Run> runs_;       // of one tile after another
    std::vector<Run> task_runs_;  // their union
    std::vector<TileBoxes> boxes_;
    std::vector<std::uint32_t> lanes_;
    std::vector<std::uint32_t> flips_;    // for each key, the lanes that start or stop seeing there
    std::vector<std::uint64_t> flipped_;  // a bit for each key that has any. Both are all zero between tiles
    std::vector<Index> first_run_;        // of each tile in `runs_`, and then the end
    Index key_count_ = 0;
};

// A KeyWalk lists the keys that one query sees, a few at a time, for a task that is not cut into tiles.
class KeyWalk {
  public:
    KeyWalk(const Task& task, Index query);

    // Writes up to `most` further keys, as places in the pass. Returns how many, which is 0 at the end.
    Index next(std::int32_t* keys, Index most);

  private:
    Index next_in_stencil(std::int32_t* keys, Index most);

    const Pass* pass_;
    Index query_;
    Index interval_ = 0;  // the one that it has reached, or the run of a stencil
    Index passed_ = 0;    // how far past that interval's start it is
    Index left_;          // how many more keys of the intervals belong to the task's part
};

// Returns how many keys a query's intervals hold, including any that a mask hides.
inline Index candidate_keys(const Pass& pass, Index query) {
    Index count = 0;
    for (Index interval = 0; interval < pass.interval_count; ++interval)
        count += pass.end(interval, query) - pass.start(interval, query);
    return count;
}

}  // namespace attnspec
