// Sums the gradients of a score's tables in an order that no thread's timing changes. See table_sums.h.
#include "table_sums.h"

#include <algorithm>
#include <map>

namespace attnspec {
namespace {

constexpr Index kCopiedBytes = Index{1} << 28;  // of one table

Index entries(const Table& table) { return table.sizes[0] * table.sum_strides[0]; }

template <class T>
void add(const void* from, void* to, Index count) {
    for (Index at = 0; at < count; ++at) static_cast<T*>(to)[at] += static_cast<const T*>(from)[at];
}

}  // namespace

void TableSums::assign(const Stage& stage) {
    const Index tables = problem_.table_count, tasks = Index(stage.tasks.size());
    const Index side_by_side = 2 * problem_.threads - 1;  // a task this far back is most likely done
    sums_.assign(tasks * tables, nullptr);
    after_.assign(tasks * tables, -1);
    for (Index number = 0; number < tables; ++number) {
        const Table& table = problem_.tables[number];
        const Index bytes = entries(table) * table.sum_size;
        std::map<std::pair<Index, Index>, std::vector<Index>> last_users;  // of each copy, by what is read
        for (Index task = 0; table.sums && task < tasks; ++task) {
            const Task& each = stage.tasks[task];
            auto& users = last_users[{table.by_row * each.batch_row, table.by_head * each.kv_head}];
            Index copy = std::min_element(users.begin(), users.end()) - users.begin();
            if (users.empty() ||
                (task - users[copy] < side_by_side && Index(users.size()) * bytes <= kCopiedBytes)) {
                copy = Index(users.size());
                users.push_back(-1);
            }
            if (copy > Index(copies_[number].size())) copies_[number].emplace_back((bytes + 7) / 8);
            sums_[task * tables + number] =
                copy ? reinterpret_cast<char*>(copies_[number][copy - 1].data()) : table.sums;
            after_[task * tables + number] = users[copy];
            users[copy] = task;
        }
    }
}

char* const* TableSums::await(const Stage& stage, Index task, const ThreadGroup& thread_group) const {
    const Index first = task * problem_.table_count;
    for (Index at = first; at < first + problem_.table_count; ++at) {
        if (after_[at] >= 0) thread_group.await(stage.progress[after_[at]], kDone);
    }
    return sums_.data() + first;
}

void TableSums::finish() {
    for (Index number = 0; number < problem_.table_count; ++number) {
        const Table& table = problem_.tables[number];
        for (const auto& copy : copies_[number])
            (table.sum_size == 8 ? add<double> : add<float>)(copy.data(), table.sums, entries(table));
    }
}

}  // namespace attnspec
