// Turns each query's links, from a table or drawn, into small ordinary passes that the kernel then runs.
//
// A link is the number of a block of keys. A span is the consecutive queries that one thread takes. A share
// is one of several parts into which the blocks are dealt, so that work on different shares touches different
// keys. links.h has worked examples.
//
// No pair may count twice. So a query sees a linked key only if the pair is open, which means that it is in
// the linked pass's `allowed` intervals and in none of its `fixed` passes, and if no earlier term of links
// has it.
#include "links.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

namespace attnspec {
namespace {

constexpr Index kLeastBlock = 16;         // keys in a block, for passes to be made by blocks
constexpr Index kManyHeads = 12;          // so many heads that share their links fill the lanes by themselves
constexpr Index kMostSorted = 1 << 18;    // links in a span whose passes are made by blocks
constexpr Index kMostListed = 1 << 15;    // keys in one pass, unless one row has more
constexpr Index kCachedBytes = 8 << 20;   // of keys and values, that the processor caches for one thread
constexpr Index kLeastKeysInShare = 256;  // of one query
constexpr Index kSpanOfLongRows = 512;    // queries in a span, if each has enough keys for two shares
constexpr int kFewLinks = 16;             // the most that `sort_few` takes
constexpr double kWorkPerTask = 4e9;      // multiplications in backward; Ctrl-C is heard only between tasks

// Returns whether to make passes by blocks, and not by rows. That is for large blocks, where neither the
// heads nor the queries that share a row of links would fill the lanes.
bool sorts_by_block(const LinkedPass& pass, Index heads, Index queries, Index tile_size) {
    const bool rows_fill_tiles = pass.query_block % tile_size == 0 || pass.query_block >= 4 * tile_size;
    return pass.block >= kLeastBlock && heads < kManyHeads && queries >= tile_size && !rows_fill_tiles;
}

// Returns which share a block is in. Small blocks are dealt in runs of 32 keys, which keeps threads off each
// other's pages. Multiplying by the golden ratio deals out any evenly spaced runs evenly.
Index share_of(Index block, Index block_size, Index shares) {
    const auto run = std::uint32_t(block_size < 32 ? block * block_size >> 5 : block);
    return Index(run * 0x9E3779B9u) * shares >> 32;
}

// Returns the most keys that one query's links can reach.
double keys_per_query(const Problem& problem, const Links& links) {
    return std::clamp<double>(double(links.width) * links.pass->block, 1, problem.keys);
}

// Mixes a word into the hash that `random` draws from. It is SplitMix64, and the docs fix it for all
// releases.
std::uint64_t absorb(std::uint64_t state, std::uint64_t word) {
    std::uint64_t x = state + (word + 1) * 0x9E3779B97F4A7C15u;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return x ^ x >> 31;
}

// Sets `blocks` to the links in [0, limit) of the table's row that starts at entry `start`.
template <class Int>
void read_table(const Links& links, Index start, Index limit, std::vector<std::int32_t>& blocks) {
    const Int* row = reinterpret_cast<const Int*>(links.table) + start;
    blocks.resize(links.width);
    Index count = 0;
    for (Index at = 0; at < links.width; ++at) {
        const Index block = row[at * links.link_stride];
        blocks[count] = std::int32_t(block);
        count += (block >= 0) & (block < limit);  // one that does not count is overwritten
    }
    blocks.resize(count);
}

// Sorts up to kFewLinks blocks by counting how many come before each, which has no branch to mispredict.
void sort_few(std::vector<std::int32_t>& blocks) {
    const int count = int(blocks.size());
    std::int32_t unsorted[kFewLinks] = {};
    std::int32_t rank[kFewLinks] = {};
    std::copy(blocks.begin(), blocks.end(), unsorted);
    for (int other = 0; other < count; ++other) {
        // Of two equal blocks, the earlier comes first.
        for (int at = 0; at < kFewLinks; ++at) rank[at] += unsorted[other] < unsorted[at] + (other < at);
    }
    for (int at = 0; at < count; ++at) blocks[rank[at]] = unsorted[at];
}

// Returns whether one of the query's intervals holds the key, by bisection. Both are places in the pass.
bool in_intervals(const Pass& pass, Index query, Index key) {
    Index first = 0;
    Index last = pass.interval_count - 1;
    while (first < last) {
        const Index middle = (first + last) / 2;
        if (pass.end(middle, query) <= key) {
            first = middle + 1;
        } else {
            last = middle;
        }
    }
    return pass.start(first, query) <= key && key < pass.end(first, query);
}

// Returns whether an ordinary pass has the pair: in its intervals, and in its mask if it has one.
bool has_pair(const PassByToken& fixed, Index query_token, Index key_token) {
    const Pass& pass = fixed.pass;
    const Index query = fixed.query_place[query_token];
    const Index key = fixed.key_place[key_token];
    if (query < 0 || !in_intervals(pass, query, key)) return false;
    for (Index d = 1; d < pass.dimensions; ++d) {
        const Index value = pass.values[d * pass.key_count + key];
        if (value < pass.start(d, query) || pass.end(d, query) <= value) return false;
    }
    return !pass.bits || pass.bit(query, key);
}

// Returns whether a link may add this pair of tokens: the term allows it, and no ordinary pass has it.
bool is_open(const LinkedPass& pass, Index query, Index key) {
    const auto has_it = [&](const PassByToken& fixed) { return has_pair(fixed, query, key); };
    return in_intervals(pass.allowed, query, key) &&
           std::none_of(pass.fixed, pass.fixed + pass.fixed_count, has_it);
}

}  // namespace

const std::vector<std::int32_t>& BlockReader::read(const Links& links, Index batch_row, Index head,
                                                   Index query, Index limit, Index share, Index shares) {
    const Index row = links.rows[query] - links.first_row;
    if (links.table) {
        const Index table_head = head / links.heads_per_table_head;
        const Index start =
            batch_row * links.batch_stride + table_head * links.head_stride + row * links.row_stride;
        const auto read_row = links.item_size == 4 ? read_table<std::int32_t> : read_table<Index>;
        read_row(links, start, limit, blocks_);
    } else {
        draw(*links.pass, head, query, row);
    }
    if (shares > 1 || !links.table) {
        Index count = 0;
        for (const std::int32_t block : blocks_) {
            blocks_[count] = block;
            count += (block < limit) & (share_of(block, links.pass->block, shares) == share);
        }
        blocks_.resize(count);
    }
    sort_distinct(limit);
    return blocks_;
}

// Sets `blocks_` to the links of `random`, which Floyd's sampling makes distinct.
void BlockReader::draw(const LinkedPass& pass, Index head, Index query, Index row) {
    const std::uint64_t state = absorb(absorb(absorb(absorb(0, pass.seed[query]), pass.layer), head), row);
    const Index count = pass.draw_count[query];
    blocks_.resize(count);
    for (Index step = 0; step < count; ++step) {
        const Index top = pass.block_count[query] - count + step;
        const auto pick = std::int32_t(absorb(state, step) % std::uint64_t(top + 1));
        bool is_taken = false;
        for (Index at = 0; at < step; ++at) is_taken |= blocks_[at] == pick;
        blocks_[step] = is_taken ? std::int32_t(top) : pick;
    }
}

// Sorts `blocks_`, which are below `limit`, and drops repeats. Where they are dense, it does so by setting a
// bit for each and reading the bits back in order.
void BlockReader::sort_distinct(Index limit) {
    const Index words = ceil_div(limit, 64);
    const Index count = Index(blocks_.size());
    const bool are_sparse = words > count * std::min<Index>(count / 4, 32);
    if (are_sparse) {
        if (count <= kFewLinks) {
            sort_few(blocks_);
        } else {
            std::sort(blocks_.begin(), blocks_.end());
        }
        blocks_.erase(std::unique(blocks_.begin(), blocks_.end()), blocks_.end());
        return;
    }
    if (Index(present_.size()) < words) present_.resize(words);
    for (const std::int32_t block : blocks_) present_[block >> 6] |= std::uint64_t{1} << (block & 63);
    Index distinct = 0;
    for (Index word = 0; word < words; ++word) {
        for (std::uint64_t bits = std::exchange(present_[word], 0); bits; bits &= bits - 1)
            blocks_[distinct++] = std::int32_t(64 * word + __builtin_ctzll(bits));
    }
    blocks_.resize(distinct);
}

LinkFollower& LinkFollower::of_this_thread() {
    static thread_local LinkFollower follower;
    return follower;
}

void LinkFollower::follow(const Problem& problem, const Links& links, const Task& span, Index tile_size,
                          Index task_rows, const RunTask& run) {
    const Plan& plan = *problem.plan;
    const auto [first, end] = std::equal_range(plan.key_document, plan.key_document + plan.key_count,
                                               plan.query_document[span.begin]);
    if (first == end) return;
    problem_ = &problem;
    links_ = &links;
    span_ = &span;
    run_ = &run;
    document_ = {first - plan.key_document, end - plan.key_document};
    last_position_ = plan.key_position[document_.end - 1];
    has_gaps_ = last_position_ - plan.key_position[document_.begin] >= end - first;
    has_bits_ = links.pass->fixed_count || links.earlier_count;
    capacity_ = std::max<Index>(task_rows / span.head_count / tile_size, 1) * tile_size;
    lo_.resize(links.pass->allowed.interval_count * capacity_);
    hi_.resize(lo_.size());
    queries_.clear();
    keys_.clear();
    bit_offsets_.clear();
    bits_.clear();
    share_ = span.part;
    shares_ = span.parts;
    if (sorts_by_block(*links.pass, span.head_count, span.size(), tile_size)) return by_blocks();

    // If the keys in reach would not fit the processor's cache, the span's share is cut finer. All its
    // queries then take one piece before the next, so that the piece stays cached.
    const Pass& allowed = links.pass->allowed;
    const Index keys_in_reach = allowed.end(allowed.interval_count - 1, span.end - 1) - document_.begin;
    const Index bytes_per_key = (problem.dim + problem.value_dim) * (problem.grad_q ? 8 : 4);
    const Index bytes = keys_in_reach * bytes_per_key / span.parts;
    const Index most_pieces = span.size() < kSpanOfLongRows / 4
                                  ? 1
                                  : Index(keys_per_query(problem, links)) / kLeastKeysInShare / span.parts;
    const Index pieces = std::max<Index>(std::min(ceil_div(bytes, kCachedBytes), most_pieces), 1);
    shares_ *= pieces;
    for (share_ = span.part * pieces; share_ < (span.part + 1) * pieces; ++share_) by_rows();
}

// Makes passes that list the keys of one row of links after another. Queries with the same row share its
// keys.
void LinkFollower::by_rows() {
    keys_.clear();
    Index first_key = 0;
    for (Index query = span_->begin; query < span_->end; ++query) {
        if (query == span_->begin || links_->rows[query] != links_->rows[query - 1]) {
            if (Index(keys_.size()) >= kMostListed) {
                flush();
                keys_.clear();
            }
            first_key = Index(keys_.size());
            for (const Index block : blocks_of(query)) list_keys(block);
        }
        add_query(query, first_key);
    }
    flush();
}

// Makes a pass for each block, with the queries that link to it. A counting sort finds those.
void LinkFollower::by_blocks() {
    link_blocks_.clear();
    link_queries_.clear();
    block_ends_.assign(last_position_ / links_->pass->block + 2, 0);
    for (Index query = span_->begin; query < span_->end; ++query) {
        for (const std::int32_t block : blocks_of(query)) {
            link_blocks_.push_back(block);
            link_queries_.push_back(std::int32_t(query));
            ++block_ends_[block + 1];
        }
    }
    // The sums are where each block's queries start. Placing the queries moves each to the block's end.
    std::partial_sum(block_ends_.begin(), block_ends_.end(), block_ends_.begin());
    queries_by_block_.resize(link_blocks_.size());
    for (size_t link = 0; link < queries_by_block_.size(); ++link)
        queries_by_block_[block_ends_[link_blocks_[link]]++] = link_queries_[link];

    Index at = 0;
    for (Index block = 0; at < Index(queries_by_block_.size()); ++block) {
        if (at == block_ends_[block]) continue;
        keys_.clear();
        list_keys(block);
        for (; at < block_ends_[block]; ++at) add_query(queries_by_block_[at], 0);
        flush();
    }
}

// Returns the blocks of the current share that the query links to.
const std::vector<std::int32_t>& LinkFollower::blocks_of(Index query) {
    const Index block_count = last_position_ / links_->pass->block + 1;
    return reader_.read(*links_, span_->batch_row, span_->heads[0], query, block_count, share_, shares_);
}

// Returns the tokens of a block's keys in the span's document.
Range LinkFollower::keys_of(Index block) const {
    const Index* position = problem_->plan->key_position;
    const auto first_from = [&](Index least) -> Index {
        if (has_gaps_)
            return std::lower_bound(position + document_.begin, position + document_.end, least) - position;
        return std::clamp(document_.end - 1 - (last_position_ - least), document_.begin, document_.end);
    };
    return {first_from(block * links_->pass->block), first_from((block + 1) * links_->pass->block)};
}

// Appends a block's keys to the pass in the making.
inline void LinkFollower::list_keys(Index block) {
    const Range keys = keys_of(block);
    if (keys.end - keys.begin == 1) return keys_.push_back(std::int32_t(keys.begin));
    keys_.resize(keys_.size() + keys.end - keys.begin);
    std::iota(keys_.end() - (keys.end - keys.begin), keys_.end(), std::int32_t(keys.begin));
}

// Appends a query that links to the listed keys from place `first_key` on, unless it may see none of them.
// Those keys ascend, so each allowed interval of tokens is an interval of their places.
void LinkFollower::add_query(Index query, Index first_key) {
    const Pass& allowed = links_->pass->allowed;
    const Index query_place = Index(queries_.size());
    Index key_place = first_key;
    // Moves `key_place` on to the first listed key that is `token` or later, and returns it.
    const auto advance_to = [&](Index token) {
        if (key_place < Index(keys_.size()) && keys_[key_place] < token) {
            key_place = keys_.back() < token
                            ? Index(keys_.size())
                            : std::lower_bound(keys_.begin() + key_place, keys_.end(), token) - keys_.begin();
        }
        return std::int32_t(key_place);
    };
    Index seen = 0;
    for (Index interval = 0, at = query_place; interval < allowed.interval_count;
         ++interval, at += capacity_) {
        lo_[at] = advance_to(allowed.start(interval, query));
        hi_[at] = advance_to(allowed.end(interval, query));
        seen += hi_[at] - lo_[at];
    }
    if (!seen) return;
    if (has_bits_) {
        hi_[query_place] =
            std::int32_t(key_place);  // a pass with a bit mask has one interval, around them all
        add_bits(query, lo_[query_place], hi_[query_place]);
    }
    queries_.push_back(std::int32_t(query));
    if (query_place + 1 == capacity_) flush();
}

// Appends the query's bit mask over the places [lo, hi). A bit is set if its pair is open, and no earlier
// term of links has that pair.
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

// Runs the pass in the making as one task, and starts another with the same keys.
void LinkFollower::flush() {
    if (queries_.empty()) return;
    Pass pass = {};
    pass.query_count = capacity_;  // the stride of `lo` and `hi`; the task says how many queries there are
    pass.interval_count = has_bits_ ? 1 : links_->pass->allowed.interval_count;
    pass.queries = queries_.data();
    pass.keys = keys_.data();
    pass.lo = lo_.data();
    pass.hi = hi_.data();
    if (has_bits_) {
        pass.bit_offset = bit_offsets_.data();
        pass.bits = bits_.data();
    }
    Task task = *span_;
    task.pass = &pass;
    task.begin = 0;
    task.end = Index(queries_.size());
    task.part = 0;
    task.parts = 1;
    (*run_)(task);
    queries_.clear();
    bit_offsets_.clear();
    bits_.clear();
}

std::vector<Task> link_spans(const Problem& problem, const Links& links, Index tile_size, Index task_rows) {
    const auto most_queries = [&](Index heads) {
        if (sorts_by_block(*links.pass, heads, tile_size, tile_size))
            return kMostSorted / std::max<Index>(links.width, 1);
        return keys_per_query(problem, links) < 2 * kLeastKeysInShare ? task_rows / heads : kSpanOfLongRows;
    };
    std::vector<Task> spans;
    // A span's queries that link to one block share its tiles. In a chunk on a long cache they are few, so a
    // span wants enough queries to fill a tile for each block.
    Index wanted_queries = 0;
    if (sorts_by_block(*links.pass, links.sharing, tile_size, tile_size))
        wanted_queries = Index(tile_size * problem.plan->key_count / keys_per_query(problem, links));
    add_tasks(problem, links.pass->allowed, links.sharing, tile_size, most_queries, spans, wanted_queries);
    return spans;
}

std::vector<Stage> link_stages(const Problem& problem, const Links& links, std::vector<Task>& spans) {
    // A group is the spans that may link to the same keys. Different groups never meet, so they share stages.
    const auto group_of = [&](const Task& span) {
        return std::tuple(span.batch_row, problem.plan->query_document[span.begin], span.kv_head);
    };
    std::stable_sort(spans.begin(), spans.end(),
                     [&](const Task& a, const Task& b) { return group_of(a) < group_of(b); });

    // Sizes are in rows: queries times heads.
    std::vector<Index> group_starts;
    Index total_rows = 0;
    Index group_rows = 0;
    Index largest_group = 0;
    Index largest_span = 1;
    for (size_t at = 0; at < spans.size(); ++at) {
        if (at == 0 || group_of(spans[at]) != group_of(spans[at - 1])) {
            group_starts.push_back(Index(at));
            group_rows = 0;
        }
        const Index rows = spans[at].size() * spans[at].head_count;
        total_rows += rows;
        group_rows += rows;
        largest_group = std::max(largest_group, group_rows);
        largest_span = std::max(largest_span, rows);
    }
    group_starts.push_back(Index(spans.size()));

    // There are as many shares as the largest group's part of the work deserves threads, if it has the spans.
    const Index shares = std::min(ceil_div(problem.threads * largest_group, std::max<Index>(total_rows, 1)),
                                  ceil_div(largest_group, largest_span));
    // A group's spans are taken in waves, so that no task runs for long. A wave takes a stage for each share.
    const double span_work =
        largest_span * keys_per_query(problem, links) * (problem.dim + problem.value_dim);
    const Index wave_size = shares * (1 + Index(kWorkPerTask / span_work));

    std::vector<Stage> stages;
    for (size_t group = 0; group + 1 < group_starts.size(); ++group) {
        size_t stage = 0;
        for (Index first = group_starts[group]; first < group_starts[group + 1]; first += wave_size) {
            for (Index shift = 0; shift < shares; ++shift) {
                if (stage == stages.size()) stages.emplace_back();
                Task task = spans[first];
                task.end = std::min(first + wave_size, group_starts[group + 1]);
                task.parts = shares;
                for (task.part = 0; task.part < shares; ++task.part) {
                    task.begin = first + (task.part + shift) % shares;
                    if (task.begin < task.end) stages[stage].tasks.push_back(task);
                }
                ++stage;
            }
        }
    }
    for (Stage& stage : stages) stage.reset_progress();
    return stages;
}

}  // namespace attnspec
