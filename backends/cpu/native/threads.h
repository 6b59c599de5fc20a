// Runs numbered tasks on several threads, starting them in order.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>

#include "problem.h"

namespace attnspec {

class ThreadGroup {
  public:
    enum Outcome { kFinished, kInterrupted, kOutOfMemory };

    // `interrupted` is polled now and then, on the calling thread only.
    ThreadGroup(Index threads, std::function<bool()> interrupted);

    void for_each(Index count, const std::function<void(Index)>& task);

    // Waits for a task that started earlier. If the group has stopped, its results no longer matter.
    void await(const std::atomic<Index>& progress, Index target) const;

    Outcome outcome() const { return outcome_; }

  private:
    void poll();

    Index threads_;
    std::function<bool()> interrupted_;
    std::chrono::steady_clock::time_point last_poll_ = std::chrono::steady_clock::now();
    std::atomic<Outcome> outcome_{kFinished};
};

}  // namespace attnspec
