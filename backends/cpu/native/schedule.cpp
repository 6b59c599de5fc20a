// Cuts a plan's passes into tasks, runs tasks on threads, and fixes the order in which they add up their
// results.
//
// A task is some consecutive queries of a pass, and a stage is tasks that run side by side. Tasks that add to
// the same memory form a chain, and write in turn. schedule.h declares all of this, with a worked example.
#include "schedule.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <new>
#include <numeric>
#include <system_error>
#include <thread>
#include <tuple>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace attnspec {

// ---- Threads ----

namespace {

// While a FlushSubnormals lives, its thread rounds subnormal results to 0. Weights far below the largest are
// subnormal, and x86 can take a hundred times longer on those.
struct FlushSubnormals {
#if defined(__x86_64__)
    unsigned saved = _mm_getcsr();
    FlushSubnormals() { _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON); }
    ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

// Calls `body` once on each of so many threads, this one included, and waits for them all.
//
// torch's OpenMP threads spin for a while after each op, and threads of our own would fight them for cores.
// So we borrow them, through the entry point that the GNU, LLVM and Intel runtimes all export.
void on_threads(Index threads, std::function<void()> body) {
    using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
    static const auto openmp = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    if (openmp) {
        const auto call = [](void* function) { (*static_cast<std::function<void()>*>(function))(); };
        openmp(call, &body, unsigned(threads), 0);
        return;
    }
    std::vector<std::thread> others;
    others.reserve(threads);
    try {
        while (Index(others.size()) + 1 < threads) others.emplace_back(body);
    } catch (const std::system_error&) {  // the threads that did start share the work
    }
    body();
    for (std::thread& other : others) other.join();
}

}  // namespace

ThreadGroup::ThreadGroup(Index threads, std::function<bool()> interrupted)
    : threads_(threads), interrupted_(std::move(interrupted)) {}

void ThreadGroup::for_each(Index count, const std::function<void(Index)>& task) {
    std::atomic<Index> next{0};
    const auto caller = std::this_thread::get_id();
    const auto work = [&] {
        try {
            while (outcome_ == kFinished) {
                const Index number = next++;
                if (number >= count) break;
                {
                    [[maybe_unused]] const FlushSubnormals flush;
                    task(number);
                }
                if (std::this_thread::get_id() == caller) poll();
            }
        } catch (const std::bad_alloc&) {
            outcome_ = kOutOfMemory;
        }
    };
    if (threads_ > 1 && count > 1) {
        on_threads(threads_, work);
    } else {
        work();
    }
}

void ThreadGroup::await(const std::atomic<Index>& progress, Index target) const {
    while (progress.load(std::memory_order_acquire) < target && outcome_ == kFinished)
        std::this_thread::yield();
}

// Asks whether the call was interrupted, at most ten times a second.
void ThreadGroup::poll() {
    const auto now = std::chrono::steady_clock::now();
    if (now - last_poll_ < std::chrono::milliseconds(100)) return;
    last_poll_ = now;
    if (interrupted_()) outcome_ = kInterrupted;
}

void fault_in(void* memory, Index bytes, ThreadGroup& thread_group) {
    constexpr Index kHuge = 2 << 20;
    const Index skipped = -reinterpret_cast<std::uintptr_t>(memory) % kHuge;
    const Index pages = (bytes - skipped) / kHuge;
    if (pages <= 0) return;
    char* const first = static_cast<char*>(memory) + skipped;
#ifdef MADV_HUGEPAGE
    madvise(first, pages * kHuge, MADV_HUGEPAGE);
#endif
    thread_group.for_each(pages, [&](Index page) { first[page * kHuge] = 0; });
}

// ---- Tasks ----

namespace {

constexpr Index kTasksPerThread = 4;    // if there would be fewer, tasks are made smaller
constexpr Index kMinKeysPerPart = 512;  // when a long row is cut along its keys

// Returns the places of each document's queries in the pass.
std::vector<Range> queries_by_document(const Problem& problem, const Pass& pass) {
    const Plan& plan = *problem.plan;
    std::vector<Range> documents;
    Index last_document = -1;
    for (Index query = 0; query < pass.query_count; ++query) {
        const Index token = pass.queries[query];
        if (plan.query_document[token] != last_document) documents.push_back({query, query});
        documents.back().end = query + 1;
        last_document = plan.query_document[token];
    }
    return documents;
}

// Cuts `pass.heads` into groups of up to kMaxHeads heads that have the same `head / sharing`.
std::vector<Range> head_groups(const Pass& pass, Index sharing) {
    std::vector<Range> groups;
    for (Index at = 0; at < pass.head_count; ++at) {
        if (at == 0 || pass.heads[at] / sharing != pass.heads[at - 1] / sharing ||
            at - groups.back().begin == kMaxHeads) {
            groups.push_back({at, at});
        }
        groups.back().end = at + 1;
    }
    return groups;
}

// Joins the tasks of one query on consecutive KV heads. A caller's page has all of its heads together, and
// memory is about twice as fast if the page is read whole than if each head comes back for its share.
std::vector<Task> join_kv_heads(const std::vector<Task>& tasks) {
    std::vector<Task> joined;
    std::map<std::tuple<const Pass*, Index, Index>, size_t> last_of_query;
    for (const Task& task : tasks) {
        if (task.size() == 1) {
            const auto [entry, is_first] = last_of_query.try_emplace({task.pass, task.batch_row, task.begin});
            Task* last = is_first ? nullptr : &joined[entry->second];
            if (last && last->kv_count < kMaxHeads && task.head_count == last->head_count &&
                task.kv_head == last->kv_head + last->kv_count &&
                task.heads == last->heads + last->kv_count * last->head_count) {
                ++last->kv_count;
                continue;
            }
            entry->second = joined.size();
        }
        joined.push_back(task);
    }
    return joined;
}

// Cuts each task that has too much of the work into parts along its keys, as when one query meets a long
// cache. The parts add to the same rows of the output, so they form a chain. This is for forward.
std::vector<Task> split_long_rows(const std::vector<Task>& tasks, Index threads) {
    const auto keys = [](const Task& task) {
        return candidate_keys(*task.pass, task.end - 1) * task.kv_count;
    };
    const auto work = [&](const Task& task) { return double(keys(task)) * task.size() * task.head_count; };
    double total_work = 1;
    for (const Task& task : tasks) total_work += work(task);

    std::vector<Task> split;
    for (Task task : tasks) {
        const auto parts_for = [&](Index tasks_per_thread, Index least_keys) {
            const Index by_work = Index(work(task) * tasks_per_thread * threads / total_work + 0.75);
            return std::min(keys(task) / least_keys, by_work);
        };
        const Index usual = parts_for(kTasksPerThread, kMinKeysPerPart);
        // Single rows that are long enough are cut finer, so that the threads end together.
        const Index finer = task.size() == 1 ? parts_for(3 * kTasksPerThread, 4 * kMinKeysPerPart) : 1;
        task.parts = threads > 1 ? std::max({usual, finer, Index{1}}) : 1;
        for (; task.part < task.parts; ++task.part) {
            task.after = task.part ? Index(split.size()) - 1 : -1;
            split.push_back(task);
        }
    }
    return split;
}

// Makes a chain of the tasks that may add to the same dK and dV. This is for backward. The chains are then
// interleaved, so that threads seldom wait: chains A0 A1 A2 and B0 B1 run in the order A0 B0 A1 B1 A2.
std::vector<Task> chain_by_keys(const Plan& plan, std::vector<Task> tasks) {
    const auto chain = [&](const Task& task) {
        return std::tuple(task.batch_row, plan.query_document[task.pass->queries[task.begin]], task.kv_head);
    };
    std::stable_sort(tasks.begin(), tasks.end(),
                     [&](const Task& a, const Task& b) { return chain(a) < chain(b); });

    std::vector<Index> depth(tasks.size());  // how many tasks come before it in its chain
    for (size_t at = 1; at < tasks.size(); ++at)
        depth[at] = chain(tasks[at]) == chain(tasks[at - 1]) ? depth[at - 1] + 1 : 0;
    std::vector<Index> order(tasks.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](Index a, Index b) { return depth[a] < depth[b]; });

    std::vector<Index> new_number(tasks.size());
    std::vector<Task> interleaved;
    for (const Index at : order) {
        new_number[at] = Index(interleaved.size());
        tasks[at].after = depth[at] ? new_number[at - 1] : -1;
        interleaved.push_back(tasks[at]);
    }
    return interleaved;
}

}  // namespace

void add_tasks(const Problem& problem, const Pass& pass, Index sharing, Index tile_size,
               const std::function<Index(Index)>& most_queries, std::vector<Task>& tasks,
               Index wanted_queries) {
    const Plan& plan = *problem.plan;
    const std::vector<Range> documents = queries_by_document(problem, pass);
    const std::vector<Range> groups = head_groups(pass, sharing);
    const Index copies = plan.is_shared ? problem.batch : 1;  // a shared plan is run for each batch row
    const Index all_queries = pass.query_count * copies * Index(groups.size());
    const Index per_thread = all_queries / problem.threads;
    const Index even_size = std::clamp(wanted_queries, per_thread / kTasksPerThread, per_thread);

    for (Index copy = 0; copy < copies; ++copy) {
        for (const Range& group : groups) {
            const std::int32_t* heads = pass.heads + group.begin;
            const Index head_count = group.end - group.begin;
            const Index kv_head = heads[0] / (problem.heads / problem.kv_heads);
            const Index tiles = std::min(most_queries(head_count), even_size) / tile_size;
            const Index size = std::max<Index>(tiles, 1) * tile_size;
            for (const Range& document : documents) {
                const Index batch_row = plan.is_shared ? copy : plan.query_row[pass.queries[document.begin]];
                // Late queries go first, since in a causal pattern they take longest.
                for (Index step = ceil_div(document.end - document.begin, size) - 1; step >= 0; --step) {
                    const Index begin = document.begin + step * size;
                    const Index end = std::min(begin + size, document.end);
                    tasks.push_back({&pass, heads, head_count, batch_row, kv_head, begin, end, /*part=*/0,
                                     /*parts=*/1, /*after=*/-1});
                }
            }
        }
    }
}

std::vector<Stage> schedule(const Problem& problem, Direction direction, Index tile_size, Index task_rows) {
    // Passes on the same head write the same rows, so they need different stages. Each pass goes to the
    // first stage that is free for all its heads.
    std::vector<Stage> stages;
    std::vector<size_t> free_stage(problem.heads);
    const auto most_queries = [&](Index heads) { return task_rows / heads; };
    for (Index number = 0; number < problem.plan->pass_count; ++number) {
        const Pass& pass = problem.plan->passes[number];
        size_t stage = 0;
        for (Index at = 0; at < pass.head_count; ++at) stage = std::max(stage, free_stage[pass.heads[at]]);
        for (Index at = 0; at < pass.head_count; ++at) free_stage[pass.heads[at]] = stage + 1;
        if (stage == stages.size()) stages.emplace_back();
        add_tasks(problem, pass, problem.heads / problem.kv_heads, tile_size, most_queries,
                  stages[stage].tasks);
    }
    for (Stage& stage : stages) {
        if (stage.tasks.empty()) continue;
        if (direction == Direction::kForward) {
            if (problem.pages && problem.pages->ids) stage.tasks = join_kv_heads(stage.tasks);
            stage.tasks = split_long_rows(stage.tasks, problem.threads);
        } else {
            stage.tasks = chain_by_keys(*problem.plan, std::move(stage.tasks));
        }
        stage.reset_progress();
    }
    return stages;
}

// ---- The gradients of a score's tables ----

namespace {

constexpr Index kMostCopiedBytes = Index{1} << 28;  // of all the copies of one table's gradient

Index entry_count(const Table& table) { return table.sizes[0] * table.grad_strides[0]; }

template <class T>
void add_entries(const void* from, void* to, Index count) {
    for (Index at = 0; at < count; ++at) static_cast<T*>(to)[at] += static_cast<const T*>(from)[at];
}

}  // namespace

void TableGradients::assign(const Stage& stage) {
    const Index table_count = problem_.table_count;
    const Index task_count = Index(stage.tasks.size());
    const Index safe_distance = 2 * problem_.threads - 1;  // a task this far back has most likely ended
    targets_.assign(task_count * table_count, nullptr);
    after_.assign(task_count * table_count, -1);
    for (Index number = 0; number < table_count; ++number) {
        const Table& table = problem_.tables[number];
        if (!table.grad) continue;
        const Index bytes = entry_count(table) * table.grad_item_size;
        std::vector<Copy>& copies = copies_[number];

        // A region is the entries that one batch row or KV head has to itself, or else the whole table. Tasks
        // in different regions never meet, so each region keeps its own record of who used each copy last.
        using Region = std::pair<Index, Index>;
        std::map<Region, std::vector<Index>> last_users_by_region;
        for (Index task = 0; task < task_count; ++task) {
            const Region region{table.separates_rows ? stage.tasks[task].batch_row : 0,
                                table.separates_heads ? stage.tasks[task].kv_head : 0};
            std::vector<Index>& last_users = last_users_by_region[region];

            // Take the copy that was used longest ago, or a new one if that may still be in use.
            Index copy = std::min_element(last_users.begin(), last_users.end()) - last_users.begin();
            const bool has_room = Index(last_users.size()) * bytes <= kMostCopiedBytes;
            if (last_users.empty() || (task - last_users[copy] < safe_distance && has_room)) {
                copy = Index(last_users.size());
                last_users.push_back(-1);
            }
            if (copy > Index(copies.size())) copies.emplace_back(ceil_div(bytes, sizeof(double)));

            const Index at = task * table_count + number;
            targets_[at] = copy == 0 ? table.grad : reinterpret_cast<char*>(copies[copy - 1].data());
            after_[at] = last_users[copy];
            last_users[copy] = task;
        }
    }
}

char* const* TableGradients::await(const Stage& stage, Index task, const ThreadGroup& thread_group) const {
    const Index first = task * problem_.table_count;
    for (Index at = first; at < first + problem_.table_count; ++at) {
        if (after_[at] >= 0) thread_group.await(stage.progress[after_[at]], kDone);
    }
    return targets_.data() + first;
}

void TableGradients::finish() {
    for (Index number = 0; number < problem_.table_count; ++number) {
        const Table& table = problem_.tables[number];
        const auto add = table.grad_item_size == 8 ? add_entries<double> : add_entries<float>;
        for (const Copy& copy : copies_[number]) add(copy.data(), table.grad, entry_count(table));
    }
}

}  // namespace attnspec
