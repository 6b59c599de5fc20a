// Follows a call's links, which no plan can hold: those of `links`, `random` and `top`. links.cpp has the
// code. Nothing here depends on the SIMD width.
//
// A link is the number of a block of keys, and each query has a row of them, read from a table or drawn. A
// thread takes a span of queries, turns their links into small ordinary passes (problem.h), and hands each to
// forward.h or backward.h as a task (schedule.h).
//
//   span   consecutive queries of one document, on heads that have the same links. It is kept as a Task.
//   share  one of several parts into which all blocks are dealt, by a hash of their numbers. Work on
//          different shares touches different keys. A Task has its share in `part`, out of `parts`.
//
// Say that blocks have 2 keys, query 8 links to blocks 0 and 2, and query 9 links to block 2. Passes can be
// made in two ways:
//
//   by rows     one pass lists each query's keys in turn, 0 1 4 5 4 5, with intervals [0, 4) and [4, 6)
//   by blocks   one pass has keys 0 1 and query 8, and another has keys 4 5 and queries 8 and 9
//
// The second suits large blocks, since the queries that link to one block then fill tiles.
#pragma once

#include <functional>
#include <vector>

#include "problem.h"
#include "schedule.h"

namespace attnspec {

// A BlockReader reads or draws the links of one query at a time.
class BlockReader {
  public:
    // Returns the blocks that the query links to, distinct and ascending. It leaves out those that are not in
    // [0, limit), or not in share `share` of `shares`. The result is valid until the next call.
    const std::vector<std::int32_t>& read(const Links& links, Index batch_row, Index head, Index query,
                                          Index limit, Index share = 0, Index shares = 1);

  private:
    void draw(const LinkedPass& pass, Index head, Index query, Index row);
    void sort_distinct(Index limit);

    std::vector<std::int32_t> blocks_;
    std::vector<std::uint64_t> present_;  // a bit for each block; all are clear between calls
};

// A LinkFollower turns a span's links into tasks. Each thread has one, which keeps its memory between calls.
class LinkFollower {
  public:
    using RunTask = std::function<void(const Task&)>;

    static LinkFollower& of_this_thread();

    // Calls `run` with tasks that together hold each of the span's pairs once, in share `span.part` of
    // `span.parts`. A task is valid only during that call. `tile_size` and `task_rows` are as for `schedule`.
    void follow(const Problem& problem, const Links& links, const Task& span, Index tile_size,
                Index task_rows, const RunTask& run);

  private:
    // These build a pass, and `flush` runs it. links.cpp describes each.
    void by_rows();
    void by_blocks();
    const std::vector<std::int32_t>& blocks_of(Index query);
    Range keys_of(Index block) const;
    void list_keys(Index block);
    void add_query(Index query, Index first_key);
    void add_bits(Index query, Index lo, Index hi);
    void flush();

    // These hold for one call of `follow`.
    const Problem* problem_;
    const Links* links_;
    const Task* span_;
    const RunTask* run_;
    Range document_;       // the tokens of the keys of the span's document
    Index last_position_;  // of those keys
    Index capacity_;       // the most queries in a pass
    Index share_;
    Index shares_;
    bool has_gaps_;  // whether some positions have no key, as when a cache has dropped it
    bool has_bits_;  // whether other passes may have some of the pairs, so that a bit mask is needed

    // These are the arrays of the Pass in the making.
    std::vector<std::int32_t> queries_;
    std::vector<std::int32_t> keys_;
    std::vector<std::int32_t> lo_;  // (intervals, capacity_)
    std::vector<std::int32_t> hi_;
    std::vector<Index> bit_offsets_;
    std::vector<std::uint8_t> bits_;

    BlockReader reader_;
    BlockReader earlier_reader_;  // for the links of the pattern's earlier terms

    // `by_blocks` sorts the span's links in these.
    std::vector<std::int32_t> link_blocks_;   // each link's block
    std::vector<std::int32_t> link_queries_;  // and its query
    std::vector<std::int32_t> queries_by_block_;
    std::vector<std::int32_t> block_ends_;  // where each block's queries end in `queries_by_block_`
};

// Cuts a linked pass into spans. They write different rows of the output, so forward runs them all side by
// side.
std::vector<Task> link_spans(const Problem& problem, const Links& links, Index tile_size, Index task_rows);

// Sorts the spans, and returns the stages in which backward runs them.
//
// Two spans may link to the same key, and so add to the same dK and dV. But the tasks of a stage have
// different spans and different shares, so they never meet. With spans 0 to 3 of one document and head, and
// two shares:
//
//              share 0      share 1
//   stage 0    spans 0, 2   spans 1, 3
//   stage 1    spans 1, 3   spans 0, 2
//
// In a task of these stages, `begin` and `end` number spans, and not queries. It stands for the spans
// `begin`, `begin + parts`, … below `end`, in share `part` of `parts`.
std::vector<Stage> link_stages(const Problem& problem, const Links& links, std::vector<Task>& spans);

}  // namespace attnspec
