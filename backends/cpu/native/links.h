// Follows a call's links. A thread takes a span of queries, and makes small ordinary passes of their keys,
// which the kernel then runs. Nothing here depends on the SIMD width.
#pragma once

#include <functional>
#include <vector>

#include "problem.h"
#include "schedule.h"

namespace attnspec {

// One query's links.
class BlockReader {
  public:
    // Distinct and ascending, below `limit`, and in that share of all blocks. Valid until the next call.
    const std::vector<std::int32_t>& read(const Links& links, Index batch_row, Index head, Index query,
                                          Index limit, Index part = 0, Index parts = 1);

  private:
    void draw(const LinkedPass& pass, Index head, Index query, Index row);
    void sort_distinct(Index limit);

    std::vector<std::int32_t> blocks_;
    std::vector<std::uint64_t> present_;  // a bit for each block; all clear between calls
};

class LinkFollower {
  public:
    using Run = std::function<void(const Task&)>;

    static LinkFollower& of_this_thread();

    // Calls `run` with tasks of about `rows` (query, head) pairs, which hold each of the span's pairs once.
    void follow(const Problem& problem, const Links& links, const Task& span, Index tile, Index rows,
                const Run& run);

  private:
    struct Range {
        Index begin, end;
    };

    void by_rows();
    void by_blocks();
    const std::vector<std::int32_t>& blocks_of(Index query);
    Range keys_of(Index block) const;
    void list_keys(Index block);
    void add_query(Index query, Index first_key);
    void add_bits(Index query, Index lo, Index hi);
    void flush();

    const Problem* problem_;
    const Links* links_;
    const Task* span_;
    const Run* run_;
    Range document_;  // its keys
    Index last_position_, capacity_, part_, parts_;
    bool has_gaps_, has_bits_;

    // The pass in the making. `lo_` and `hi_` have rows of `capacity_`.
    std::vector<std::int32_t> queries_, keys_, lo_, hi_;
    std::vector<Index> bit_offsets_;
    std::vector<std::uint8_t> bits_;

    BlockReader reader_, earlier_reader_;
    std::vector<std::int32_t> linked_blocks_, linking_queries_, by_block_, block_ends_;
};

// Spans of consecutive queries within a document, on heads that share their links. They write different rows.
std::vector<Task> link_spans(const Problem& problem, const Links& links, Index tile, Index rows);

// For backward, where spans add to the same keys. A stage's tasks have different queries and different
// shares of the blocks; each takes every `parts`-th span from `begin` to `end`.
std::vector<Stage> link_stages(const Problem& problem, const Links& links, std::vector<Task>& spans);

}  // namespace attnspec
