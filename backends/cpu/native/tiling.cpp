// Finds the keys that a task's queries see, for the two ways in which the kernel goes through a task.
//
// `Tiling` is for tile.h, which takes a tile of consecutive queries at a time: it finds each tile's runs of
// consecutive keys. `KeyWalk` is for chunk.h, which takes one query at a time. schedule.h declares both, with
// a worked example. Queries and keys are places in the task's pass, which problem.h describes. Where the pass
// has bands, a key is a point and a query is a box, and keys are found in a tree of bounding boxes.
#include <algorithm>
#include <numeric>
#include <utility>

#include "schedule.h"

namespace attnspec {
namespace {

constexpr Index kFanOutBits = 4;               // a node of the tree has 16 children
constexpr Index kLeafKeys = 1 << kFanOutBits;  // and a leaf has 16 keys

// Returns how many pairs tiles may compute for each that is seen, before a query at a time is faster. That is
// sooner if several heads share the query's loads.
Index most_lanes_per_pair(const Task& task) { return task.head_count > 2 ? 3 : 5; }

// Sorts the runs from index `from` on, and joins those that touch. A joined run keeps the longest of their
// fully seen parts.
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
        if (run.full_hi - run.full_lo > last.full_hi - last.full_lo) {
            last.full_lo = run.full_lo;
            last.full_hi = run.full_hi;
        }
    }
    runs.resize(kept);
}

// Returns the box that encloses those of the queries [begin, end), and the box that they all share.
TileBoxes boxes_of(const Pass& pass, Index begin, Index end) {
    TileBoxes boxes;
    for (Index d = 0; d < pass.dimensions; ++d) {
        const Index row = d * pass.query_count;
        const auto [least_lo, most_lo] = std::minmax_element(pass.lo + row + begin, pass.lo + row + end);
        const auto [least_hi, most_hi] = std::minmax_element(pass.hi + row + begin, pass.hi + row + end);
        boxes.outer.lo[d] = *least_lo;
        boxes.inner.lo[d] = *most_lo;
        boxes.inner.hi[d] = *least_hi;
        boxes.outer.hi[d] = *most_hi;
    }
    return boxes;
}

bool is_in_box(const Pass& pass, const Box& box, Index key) {
    bool inside = true;
    for (Index d = 0; d < pass.dimensions; ++d) {
        const std::int32_t value = pass.values[d * pass.key_count + key];
        inside &= (box.lo[d] <= value) & (value < box.hi[d]);
    }
    return inside;
}

// Returns the first key from `key` on whose leaf meets the box, or the end of the box's keys.
Index next_leaf_in(const Pass& pass, const Box& box, Index key) {
    // Returns whether the box meets that level's node over `key`.
    const auto meets = [&](Index level) {
        const Index node = key >> kFanOutBits * (level + 1);
        const std::int32_t* ends = pass.bounds[level] + node * 2 * pass.dimensions;
        bool overlaps = true;
        for (Index d = 0; d < pass.dimensions; ++d)
            overlaps &= (ends[2 * d] < box.hi[d]) & (box.lo[d] <= ends[2 * d + 1]);
        return overlaps;
    };
    while (key < box.hi[0]) {
        // Go down from the largest node that starts at this key, and skip the first that misses the box.
        const Index trailing_zeros = __builtin_ctzll(key | Index{1} << 40);
        Index level = std::clamp<Index>(trailing_zeros / kFanOutBits, 1, pass.levels) - 1;
        while (level >= 0 && meets(level)) --level;
        if (level < 0) return key;
        const Index node_keys = kLeafKeys << kFanOutBits * level;
        key = (key | (node_keys - 1)) + 1;
    }
    return box.hi[0];
}

}  // namespace

// Gives each tile the leaves that meet its outer box as its runs. Returns false if the task has too few
// queries.
bool Tiling::find_runs_of_bands(const Task& task, Index tile_size) {
    const Pass& pass = *task.pass;
    if (task.size() * most_lanes_per_pair(task) < tile_size) return false;
    boxes_.clear();
    for (Index begin = task.begin; begin < task.end; begin += tile_size) {
        const Index end = std::min(begin + tile_size, task.end);
        const Box& box = boxes_.emplace_back(boxes_of(pass, begin, end)).outer;
        first_run_.push_back(Index(runs_.size()));
        Index key = box.lo[0];
        while (true) {
            key = next_leaf_in(pass, box, key);
            if (key >= box.hi[0]) break;
            const bool is_first = Index(runs_.size()) == first_run_.back();
            if (is_first || runs_.back().hi < key) runs_.push_back({key, key, key, key, 0, 0, 0});
            const Index leaf_end = (key | (kLeafKeys - 1)) + 1;
            key = std::min<Index>(leaf_end, box.hi[0]);
            runs_.back().hi = key;
        }
    }
    first_run_.push_back(Index(runs_.size()));
    return true;
}

// Gives each tile the union of its queries' intervals as its runs. Returns false if tiles would waste too
// much.
bool Tiling::find_runs_of_intervals(const Task& task, Index tile_size) {
    const Pass& pass = *task.pass;
    Index seen_pairs = 0;
    Index tile_keys = 0;  // summed over the tiles
    for (Index begin = task.begin; begin < task.end; begin += tile_size) {
        const Index end = std::min(begin + tile_size, task.end);
        first_run_.push_back(Index(runs_.size()));
        for (Index interval = 0; interval < pass.interval_count; ++interval) {
            const size_t first = runs_.size();
            Index full_lo = 0;
            Index full_hi = std::numeric_limits<Index>::max();
            for (Index query = begin; query < end; ++query) {
                const Index lo = pass.start(interval, query);
                const Index hi = pass.end(interval, query);
                full_lo = std::max(full_lo, lo);
                full_hi = std::min(full_hi, hi);
                seen_pairs += hi - lo;
                if (lo == hi) continue;
                if (runs_.size() == first || lo > runs_.back().hi || hi < runs_.back().lo) {
                    runs_.push_back({lo, hi, lo, lo, interval, interval, 0});
                } else {
                    runs_.back().lo = std::min(runs_.back().lo, lo);
                    runs_.back().hi = std::max(runs_.back().hi, hi);
                }
            }
            // If all the queries share some keys, their intervals have made just one run.
            if (full_lo < full_hi && !pass.bits) {
                runs_.back().full_lo = full_lo;
                runs_.back().full_hi = full_hi;
            }
            for (size_t at = first; at < runs_.size(); ++at) tile_keys += runs_[at].hi - runs_[at].lo;
        }
    }
    first_run_.push_back(Index(runs_.size()));
    if (tile_keys * tile_size > most_lanes_per_pair(task) * seen_pairs) return false;

    // A tile's runs may still overlap, so join them. `task_runs_` is not in use yet, and lends its memory.
    std::vector<Run>& unjoined = task_runs_;
    unjoined.swap(runs_);
    runs_.clear();
    for (Index tile = 0; tile < tile_count(); ++tile) {
        const size_t from = runs_.size();
        runs_.insert(runs_.end(), unjoined.begin() + first_run_[tile],
                     unjoined.begin() + first_run_[tile + 1]);
        join_runs(runs_, from);
        first_run_[tile] = Index(from);
    }
    first_run_.back() = Index(runs_.size());
    return true;
}

// Notes where each of a tile's queries starts and stops seeing keys, counted from `first_key`. Returns the
// number of pairs that they see.
Index Tiling::mark_flips(const Pass& pass, Index begin, Index end, Index first_key) {
    Index seen_pairs = 0;
    for (Index query = begin; query < end; ++query) {
        const Index start = pass.start(0, query);
        const Index stop = pass.end(0, query);
        const Index last_run = std::min(pass.run_at(query, stop - 1), pass.run_count - 1);
        for (Index run = pass.run_at(query, start); run <= last_run; ++run) {
            const Index lo = std::max(pass.key_at(query, 2 * run), start);
            const Index hi = std::min(pass.key_at(query, 2 * run + 1), stop);
            if (lo >= hi) continue;
            seen_pairs += hi - lo;
            for (const Index at : {lo - first_key, hi - first_key}) {
                flips_[at] ^= std::uint32_t{1} << (query - begin);
                flipped_[at >> 6] |= std::uint64_t{1} << (at & 63);
            }
        }
    }
    return seen_pairs;
}

// Gives each tile just the keys that any of its queries sees, and notes which queries those are. Returns
// false if tiles would waste too much.
bool Tiling::find_runs_of_stencil(const Task& task, Index tile_size) {
    const Pass& pass = *task.pass;
    lanes_.clear();
    Index seen_pairs = 0;
    for (Index begin = task.begin; begin < task.end; begin += tile_size) {
        const Index end = std::min(begin + tile_size, task.end);
        const Index first_key = *std::min_element(pass.lo + begin, pass.lo + end);
        const size_t words = (*std::max_element(pass.hi + begin, pass.hi + end) - first_key) / 64 + 1;
        // Room is made first, so that nothing can throw while the flips are not all zero.
        flips_.resize(std::max(flips_.size(), 64 * words));
        flipped_.resize(std::max(flipped_.size(), words));
        if (lanes_.capacity() < lanes_.size() + 64 * words) lanes_.reserve(2 * (lanes_.size() + 64 * words));
        if (runs_.capacity() < runs_.size() + 32 * words) runs_.reserve(2 * (runs_.size() + 32 * words));
        first_run_.push_back(Index(runs_.size()));
        seen_pairs += mark_flips(pass, begin, end, first_key);

        std::uint32_t seeing = 0;
        for (size_t word = 0; word < words; ++word) {
            for (auto bits = std::exchange(flipped_[word], 0); bits; bits &= bits - 1) {
                const Index at = Index(64 * word) + __builtin_ctzll(bits);
                const Index key = first_key + at;
                const std::uint32_t flip = std::exchange(flips_[at], 0);
                if (seeing) {
                    for (Index& hi = runs_.back().hi; hi < key; ++hi) lanes_.push_back(seeing);
                } else if (flip) {
                    runs_.push_back({key, key, key, key, 0, 0, 0, Index(lanes_.size())});
                }
                seeing ^= flip;
            }
        }
        // All tiles have about one shape, so the first two tell.
        const bool tells = begin == task.begin + tile_size || (begin == task.begin && end == task.end);
        if (tells && Index(lanes_.size()) * tile_size > most_lanes_per_pair(task) * seen_pairs) return false;
    }
    first_run_.push_back(Index(runs_.size()));
    return true;
}

bool Tiling::build(const Task& task, Index tile_size) {
    runs_.clear();
    first_run_.clear();
    const bool suits_tiles = task.pass->dimensions  ? find_runs_of_bands(task, tile_size)
                             : task.pass->run_count ? find_runs_of_stencil(task, tile_size)
                                                    : find_runs_of_intervals(task, tile_size);
    if (!suits_tiles) return false;

    // Number all the task's keys, and then find where each tile's runs lie among them.
    task_runs_ = runs_;
    join_runs(task_runs_, 0);
    key_count_ = 0;
    for (Run& run : task_runs_) {
        run.offset = key_count_;
        key_count_ += run.hi - run.lo;
    }
    for (Run& run : runs_) {
        const auto is_before = [&](const Run& other) { return other.hi <= run.lo; };
        const Run& enclosing = *std::partition_point(task_runs_.begin(), task_runs_.end(), is_before);
        run.offset = enclosing.offset + run.lo - enclosing.lo;
    }
    return true;
}

void Tiling::list_keys(Index from, Index to, std::int32_t* keys) const {
    const auto is_before = [&](const Run& run) { return run.offset + run.hi - run.lo <= from; };
    auto run = std::partition_point(task_runs_.begin(), task_runs_.end(), is_before);
    for (Index offset = from; offset < to; ++offset) {
        if (offset == run->offset + run->hi - run->lo) ++run;
        *keys++ = std::int32_t(run->lo + offset - run->offset);
    }
}

KeyWalk::KeyWalk(const Task& task, Index query)
    : pass_(task.pass), query_(query), left_(std::numeric_limits<Index>::max()) {
    if (task.parts == 1) return;
    const Index count = candidate_keys(*pass_, query);
    passed_ = count * task.part / task.parts;
    left_ = count * (task.part + 1) / task.parts - passed_;
}

Index KeyWalk::next_in_stencil(std::int32_t* __restrict keys, Index most) {
    const Pass pass = *pass_;  // a copy stays in registers
    const Index from = pass.start(0, query_) + passed_;
    const Index stop = from + std::min(left_, pass.end(0, query_) - from);
    if (from >= stop) return 0;
    Index count = 0;
    Index reached = stop;
    const Index query = query_;
    Index run = interval_ ? interval_ : pass.run_at(query, from);
    for (; run < pass.run_count; ++run) {
        const Index lo = std::max(pass.key_at(query, 2 * run), from);
        const Index hi = std::clamp(pass.key_at(query, 2 * run + 1), from, stop);
        if (lo >= stop) break;
        const Index taken = std::min(hi - lo, most - count);
        keys[count] = std::int32_t(lo);  // most runs have one key, or none
        for (Index at = 1; at < taken; ++at) keys[count + at] = std::int32_t(lo + at);
        count += taken;
        if (count == most) {
            reached = lo + taken;
            break;
        }
    }
    interval_ = run;
    passed_ += reached - from;
    left_ -= reached - from;
    return count;
}

Index KeyWalk::next(std::int32_t* keys, Index most) {
    if (pass_->run_count) return next_in_stencil(keys, most);
    Index count = 0;
    if (pass_->dimensions) {
        const Box box = boxes_of(*pass_, query_, query_ + 1).outer;
        while (count < most && left_ > 0 && box.lo[0] + passed_ < box.hi[0]) {
            // At the start of a leaf, ask the tree how many keys can be skipped.
            const Index key = box.lo[0] + passed_;
            const Index skipped = key % kLeafKeys ? 0 : next_leaf_in(*pass_, box, key) - key;
            if (!skipped && is_in_box(*pass_, box, key)) keys[count++] = std::int32_t(key);
            passed_ += std::max<Index>(skipped, 1);
            left_ -= std::max<Index>(skipped, 1);
        }
        return count;
    }
    for (; interval_ < pass_->interval_count; ++interval_) {
        const Index lo = pass_->start(interval_, query_);
        const Index hi = pass_->end(interval_, query_);
        if (!pass_->bits) {
            const Index taken = std::max<Index>(std::min({hi - lo - passed_, most - count, left_}), 0);
            std::iota(keys + count, keys + count + taken, std::int32_t(lo + passed_));
            count += taken;
            passed_ += taken;
            left_ -= taken;
        }
        // Without a bit mask, keys remain here only if the list is full or the part has ended.
        for (; lo + passed_ < hi; ++passed_, --left_) {
            if (count == most || left_ == 0) return count;
            if (pass_->bit(query_, lo + passed_)) keys[count++] = std::int32_t(lo + passed_);
        }
        passed_ -= hi - lo;
    }
    return count;
}

}  // namespace attnspec
