// The tables' gradients, summed in a fixed order. Tasks that may add to one entry either take turns or
// have copies of their own, and which it is depends on their numbers alone.
#pragma once

#include <vector>

#include "problem.h"
#include "schedule.h"

namespace attnspec {

class TableSums {
  public:
    explicit TableSums(const Problem& problem) : problem_(problem), copies_(problem.table_count) {}

    // Before the stage runs.
    void assign(const Stage& stage);

    // Where a task adds for each table, once the tasks that add there before it are done.
    char* const* await(const Stage& stage, Index task, const ThreadGroup& thread_group) const;

    // Adds the copies to the gradients.
    void finish();

  private:
    const Problem& problem_;
    std::vector<std::vector<std::vector<double>>> copies_;  // for each table; the gradient itself is not one
    std::vector<char*> sums_;
    std::vector<Index> after_;
};

}  // namespace attnspec
