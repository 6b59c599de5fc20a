// Turns each query's links, from a table or drawn, into ordinary passes for the kernel. See links.h.
#include "links.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

namespace attnspec {
namespace {

constexpr Index kLeastBlock = 16;         // for queries to be sorted by the blocks that they link to
constexpr Index kManyHeads = 12;          // so many that share their links fill the lanes by themselves
constexpr Index kMostSorted = 1 << 18;    // links
constexpr Index kMostListed = 1 << 15;    // keys in one pass, unless one row has more
constexpr Index kCachedBytes = 8 << 20;   // of keys and values, for one thread
constexpr Index kLeastKeysInShare = 256;  // of one query
constexpr Index kSpanOfLongRows = 512;    // queries
constexpr int kFewLinks = 16;
constexpr double kWorkBetweenStages = 4e9;  // multiplications; Ctrl-C is heard only between tasks

Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Where one query's keys would not fill the lanes, tiles are made of queries that link to the same block.
bool sorts_by_block(const LinkedPass& pass, Index heads, Index queries, Index tile) {
    const bool rows_fill_tiles = pass.query_block % tile == 0 || pass.query_block >= 4 * tile;
    return pass.block >= kLeastBlock && heads < kManyHeads && queries >= tile && !rows_fill_tiles;
}

// Small blocks go in runs, which keeps threads off each other's pages. The golden ratio deals out any evenly
// spaced runs evenly.
Index share_of(Index block, Index size, Index parts) {
    return Index(std::uint32_t(size < 32 ? block * size >> 5 : block) * 0x9E3779B9u) * parts >> 32;
}

double keys_a_row(const Problem& problem, const Links& links) {
    return std::clamp<double>(double(links.width) * links.pass->block, 1, problem.keys);
}

// As docs/random.md states it.
std::uint64_t absorb(std::uint64_t state, std::uint64_t word) {
    std::uint64_t x = state + (word + 1) * 0x9E3779B97F4A7C15u;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return x ^ x >> 31;
}

template <class Int>
void read_table(const Links& links, Index start, Index limit, std::vector<std::int32_t>& blocks) {
    const Int* row = reinterpret_cast<const Int*>(links.table) + start;
    blocks.resize(links.width);
    Index count = 0;
    for (Index at = 0; at < links.width; ++at) {
        const Index block = row[at * links.link_stride];
        blocks[count] = std::int32_t(block);
        count += (block >= 0) & (block < limit);
    }
    blocks.resize(count);
}

// By counting what comes before each, which has no branch to mispredict.
void sort_few(std::vector<std::int32_t>& blocks) {
    const int count = int(blocks.size());
    std::int32_t given[kFewLinks] = {}, rank[kFewLinks] = {};
    std::copy(blocks.begin(), blocks.end(), given);
    for (int other = 0; other < count; ++other) {
        for (int at = 0; at < kFewLinks; ++at) rank[at] += given[other] < given[at] + (other < at);
    }
    for (int at = 0; at < count; ++at) blocks[rank[at]] = given[at];
}

bool in_intervals(const Pass& pass, Index query, Index key) {
    Index first = 0;
    for (Index last = pass.intervals - 1; first < last;) {
        const Index middle = (first + last) / 2;
        if (pass.end(middle, query) <= key) {
            first = middle + 1;
        } else {
            last = middle;
        }
    }
    return pass.start(first, query) <= key && key < pass.end(first, query);
}

bool holds(const PassByToken& outside, Index query_token, Index key_token) {
    const Pass& pass = outside.pass;
    const Index query = outside.query_place[query_token], key = outside.key_place[key_token];
    if (query < 0 || !in_intervals(pass, query, key)) return false;
    for (Index d = 1; d < pass.dimensions; ++d) {
        const Index value = pass.values[d * pass.key_count + key];
        if (value < pass.start(d, query) || pass.end(d, query) <= value) return false;
    }
    return !pass.bits || pass.bit(query, key);
}

bool is_open(const LinkedPass& pass, Index query, Index key) {
    const auto has_pair = [&](const PassByToken& outside) { return holds(outside, query, key); };
    return in_intervals(pass.allowed, query, key) &&
           std::none_of(pass.outside, pass.outside + pass.outside_count, has_pair);
}

}  // namespace

const std::vector<std::int32_t>& BlockReader::read(const Links& links, Index batch_row, Index head,
                                                   Index query, Index limit, Index part, Index parts) {
    const Index row = links.rows[query] - links.first_row;
    if (links.table) {
        const Index start = batch_row * links.batch_stride + head / links.heads_a_row * links.head_stride +
                            row * links.row_stride;
        (links.item_size == 4 ? read_table<std::int32_t> : read_table<Index>)(links, start, limit, blocks_);
    } else {
        draw(*links.pass, head, query, row);
    }
    if (parts > 1 || !links.table) {
        Index count = 0;
        for (const std::int32_t block : blocks_)
            blocks_[count] = block,
            count += (block < limit) & (share_of(block, links.pass->block, parts) == part);
        blocks_.resize(count);
    }
    sort_distinct(limit);
    return blocks_;
}

void BlockReader::draw(const LinkedPass& pass, Index head, Index query, Index row) {
    const std::uint64_t state = absorb(absorb(absorb(absorb(0, pass.seed[query]), pass.layer), head), row);
    const Index count = pass.count[query];
    blocks_.resize(count);
    for (Index step = 0; step < count; ++step) {  // Floyd's sampling
        const Index top = pass.blocks[query] - count + step;
        const auto pick = std::int32_t(absorb(state, step) % std::uint64_t(top + 1));
        bool is_taken = false;
        for (Index at = 0; at < step; ++at) is_taken |= blocks_[at] == pick;
        blocks_[step] = is_taken ? std::int32_t(top) : pick;
    }
}

void BlockReader::sort_distinct(Index limit) {
    const Index words = ceil_div(limit, 64), count = Index(blocks_.size());
    if (words > count * std::min<Index>(count / 4, 32)) {
        count <= kFewLinks ? sort_few(blocks_) : std::sort(blocks_.begin(), blocks_.end());
        blocks_.erase(std::unique(blocks_.begin(), blocks_.end()), blocks_.end());
        return;
    }
    if (Index(present_.size()) < words) present_.resize(words);
    for (const std::int32_t block : blocks_) present_[block >> 6] |= std::uint64_t{1} << (block & 63);
    Index found = 0;
    for (Index word = 0; word < words; ++word) {
        for (std::uint64_t bits = std::exchange(present_[word], 0); bits; bits &= bits - 1)
            blocks_[found++] = std::int32_t(64 * word + __builtin_ctzll(bits));
    }
    blocks_.resize(found);
}

LinkFollower& LinkFollower::of_this_thread() {
    static thread_local LinkFollower follower;
    return follower;
}

void LinkFollower::follow(const Problem& problem, const Links& links, const Task& span, Index tile,
                          Index rows, const Run& run) {
    const Plan& plan = *problem.plan;
    const auto [first, end] = std::equal_range(plan.key_document, plan.key_document + plan.key_count,
                                               plan.query_document[span.begin]);
    if (first == end) return;
    problem_ = &problem, links_ = &links, span_ = &span, run_ = &run;
    document_ = {first - plan.key_document, end - plan.key_document};
    last_position_ = plan.key_position[document_.end - 1];
    has_gaps_ = last_position_ - plan.key_position[document_.begin] >= end - first;
    has_bits_ = links.pass->outside_count || links.earlier_count;
    capacity_ = std::max<Index>(rows / span.head_count / tile, 1) * tile;
    lo_.resize(links.pass->allowed.intervals * capacity_), hi_.resize(lo_.size());
    queries_.clear(), keys_.clear(), bit_offsets_.clear(), bits_.clear();
    part_ = span.part, parts_ = span.parts;
    if (sorts_by_block(*links.pass, span.head_count, span.size(), tile)) return by_blocks();

    // All the span's queries take one share of the keys before the next, so that it stays in the cache.
    const Pass& allowed = links.pass->allowed;
    const Index reach = allowed.end(allowed.intervals - 1, span.end - 1) - document_.begin;
    const Index bytes = reach * (problem.dim + problem.value_dim) * (problem.grad_q ? 8 : 4) / span.parts;
    const Index most = span.size() < kSpanOfLongRows / 4
                           ? 1
                           : Index(keys_a_row(problem, links)) / kLeastKeysInShare / span.parts;
    const Index shares = std::max<Index>(std::min(ceil_div(bytes, kCachedBytes), most), 1);
    parts_ *= shares;
    for (part_ = span.part * shares; part_ < (span.part + 1) * shares; ++part_) by_rows();
}

void LinkFollower::by_rows() {
    keys_.clear();
    Index first_key = 0;
    for (Index query = span_->begin; query < span_->end; ++query) {
        if (query == span_->begin || links_->rows[query] != links_->rows[query - 1]) {
            if (Index(keys_.size()) >= kMostListed) flush(), keys_.clear();
            first_key = Index(keys_.size());
            for (const Index block : blocks_of(query)) list_keys(block);
        }
        add_query(query, first_key);
    }
    flush();
}

void LinkFollower::by_blocks() {
    linked_blocks_.clear(), linking_queries_.clear();
    block_ends_.assign(last_position_ / links_->pass->block + 2, 0);
    for (Index query = span_->begin; query < span_->end; ++query) {
        for (const std::int32_t block : blocks_of(query)) {
            linked_blocks_.push_back(block), linking_queries_.push_back(std::int32_t(query));
            ++block_ends_[block + 1];
        }
    }
    std::partial_sum(block_ends_.begin(), block_ends_.end(), block_ends_.begin());
    by_block_.resize(linked_blocks_.size());
    for (size_t at = 0; at < by_block_.size(); ++at)
        by_block_[block_ends_[linked_blocks_[at]]++] = linking_queries_[at];
    for (Index block = 0, at = 0; at < Index(by_block_.size()); ++block) {
        if (at == block_ends_[block]) continue;
        keys_.clear();
        list_keys(block);
        for (; at < block_ends_[block]; ++at) add_query(by_block_[at], 0);
        flush();
    }
}

const std::vector<std::int32_t>& LinkFollower::blocks_of(Index query) {
    return reader_.read(*links_, span_->batch_row, span_->heads[0], query,
                        last_position_ / links_->pass->block + 1, part_, parts_);
}

LinkFollower::Range LinkFollower::keys_of(Index block) const {
    const Index* position = problem_->plan->key_position;
    const auto first_from = [&](Index least) -> Index {
        if (has_gaps_)
            return std::lower_bound(position + document_.begin, position + document_.end, least) - position;
        return std::clamp(document_.end - 1 - (last_position_ - least), document_.begin, document_.end);
    };
    return {first_from(block * links_->pass->block), first_from((block + 1) * links_->pass->block)};
}

inline void LinkFollower::list_keys(Index block) {
    const Range keys = keys_of(block);
    if (keys.end - keys.begin == 1) return keys_.push_back(std::int32_t(keys.begin));
    keys_.resize(keys_.size() + keys.end - keys.begin);
    std::iota(keys_.end() - (keys.end - keys.begin), keys_.end(), std::int32_t(keys.begin));
}

// The query links to the listed keys from `first_key` on. They ascend, so its intervals carry over.
void LinkFollower::add_query(Index query, Index first_key) {
    const Pass& allowed = links_->pass->allowed;
    const Index lane = Index(queries_.size());
    Index place = first_key, seen = 0;
    const auto advance = [&](Index key) {
        if (place < Index(keys_.size()) && keys_[place] < key) {
            place = keys_.back() < key
                        ? Index(keys_.size())
                        : std::lower_bound(keys_.begin() + place, keys_.end(), key) - keys_.begin();
        }
        return std::int32_t(place);
    };
    for (Index s = 0, at = lane; s < allowed.intervals; ++s, at += capacity_) {
        lo_[at] = advance(allowed.start(s, query)), hi_[at] = advance(allowed.end(s, query));
        seen += hi_[at] - lo_[at];
    }
    if (!seen) return;
    if (has_bits_) add_bits(query, lo_[lane], hi_[lane] = std::int32_t(place));
    queries_.push_back(std::int32_t(query));
    if (lane + 1 == capacity_) flush();
}

void LinkFollower::add_bits(Index query, Index lo, Index hi) {
    const Index offset = 8 * (Index(bits_.size()) - lo / 8);
    bit_offsets_.push_back(offset);
    bits_.resize(ceil_div(offset + hi, 8));
    for (Index at = lo; at < hi; ++at)
        bits_[(offset + at) >> 3] |= is_open(*links_->pass, query, keys_[at]) << (at & 7);
    for (Index number = 0; number < links_->earlier_count; ++number) {
        const Links& earlier = problem_->links[links_->first_earlier + number];
        const Index size = earlier.pass->block;
        const auto& blocks = earlier_reader_.read(earlier, span_->batch_row, span_->heads[0], query,
                                                  last_position_ / size + 1);
        auto block = blocks.begin();
        for (Index at = lo; at < hi; ++at) {
            const Index position = problem_->plan->key_position[keys_[at]];
            while (block != blocks.end() && (*block + Index{1}) * size <= position) ++block;
            if (block != blocks.end() && *block * size <= position &&
                is_open(*earlier.pass, query, keys_[at]))
                bits_[(offset + at) >> 3] &= ~(1 << (at & 7));
        }
    }
}

void LinkFollower::flush() {
    if (queries_.empty()) return;
    Pass pass = {};
    pass.query_count = capacity_, pass.intervals = has_bits_ ? 1 : links_->pass->allowed.intervals;
    pass.queries = queries_.data(), pass.keys = keys_.data(), pass.lo = lo_.data(), pass.hi = hi_.data();
    if (has_bits_) pass.bit_offset = bit_offsets_.data(), pass.bits = bits_.data();
    Task task = *span_;
    task.pass = &pass, task.begin = 0, task.end = Index(queries_.size()), task.part = 0, task.parts = 1;
    (*run_)(task);
    queries_.clear(), bit_offsets_.clear(), bits_.clear();
}

std::vector<Task> link_spans(const Problem& problem, const Links& links, Index tile, Index rows) {
    const auto most_queries = [&](Index heads) {
        const bool sorts = sorts_by_block(*links.pass, heads, tile, tile);
        if (sorts) return kMostSorted / std::max<Index>(links.width, 1);
        return keys_a_row(problem, links) < 2 * kLeastKeysInShare ? rows / heads : kSpanOfLongRows;
    };
    std::vector<Task> spans;
    add_tasks(problem, links.pass->allowed, links.sharing, tile, most_queries, spans);
    return spans;
}

std::vector<Stage> link_stages(const Problem& problem, const Links& links, std::vector<Task>& spans) {
    const auto keys_of = [&](const Task& span) {
        return std::tuple(span.batch_row, problem.plan->query_document[span.begin], span.kv_head);
    };
    std::stable_sort(spans.begin(), spans.end(),
                     [&](const Task& a, const Task& b) { return keys_of(a) < keys_of(b); });
    std::vector<Index> starts;  // of each run of spans with the same keys
    Index total = 0, run = 0, longest_run = 0, largest_span = 1;
    for (size_t at = 0; at < spans.size(); ++at) {
        if (at == 0 || keys_of(spans[at]) != keys_of(spans[at - 1])) starts.push_back(Index(at)), run = 0;
        const Index rows = spans[at].size() * spans[at].head_count;
        total += rows, run += rows;
        longest_run = std::max(longest_run, run), largest_span = std::max(largest_span, rows);
    }
    starts.push_back(Index(spans.size()));
    const Index parts = std::min(ceil_div(problem.threads * longest_run, std::max<Index>(total, 1)),
                                 ceil_div(longest_run, largest_span));
    const double span_work = largest_span * keys_a_row(problem, links) * (problem.dim + problem.value_dim);
    const Index wave = parts * (1 + Index(kWorkBetweenStages / span_work));

    std::vector<Stage> stages;
    for (size_t number = 0; number + 1 < starts.size(); ++number) {
        size_t stage = 0;
        for (Index first = starts[number]; first < starts[number + 1]; first += wave) {
            for (Index shift = 0; shift < parts; ++shift, ++stage) {
                if (stage == stages.size()) stages.emplace_back();
                Task task = spans[first];
                task.end = std::min(first + wave, starts[number + 1]), task.parts = parts;
                for (task.part = 0; task.part < parts; ++task.part) {
                    task.begin = first + (task.part + shift) % parts;
                    if (task.begin < task.end) stages[stage].tasks.push_back(task);
                }
            }
        }
    }
    for (Stage& stage : stages) stage.progress.reset(new std::atomic<Index>[stage.tasks.size()]());
    return stages;
}

}  // namespace attnspec
