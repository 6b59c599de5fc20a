// The arguments of a decoding step, which decoding.h runs: the KV cache, the new tokens, and the rules by
// which a query finds its keys.
//
// backends/cpu/decoding.py packs these structs, eight bytes to a field, from the classes of like names in
// backends/interface.py and compiler/decode.py.
//
// The cache keeps keys and values in one pool, and a slot is a place in that pool. KV heads that keep the
// same keys share a table, which lists the slots of each batch row, oldest first. A token's column is its
// index in its whole row, padding included. problem.h defines its position and its ordinal.
#pragma once

#include "problem.h"

namespace attnspec {

// A token has these fields. The pattern's per-token inputs start at `kFirstInput`.
enum TokenField : Index { kPosition, kColumn, kOrdinal, kFirstInput };

// A batch row's progress has these fields: the ordinal, position and document id of its last real token, and
// from `kFirstEntries` on, how many slots it lists in each table.
enum ProgressField : Index { kLastOrdinal, kLastPosition, kLastId, kFirstEntries };

// Means holds the mean key of each whole block, for `top`. If a block's last token has the ordinal `x`, its
// mean is at `values[row, kv_head, x / size - first[row]]`.
struct Means {
    Index size;  // the keys in a block
    Index blocks;
    float* values;  // (batch, kv_heads, blocks, dim)
    const Index* first;
};

// ListedKeys is what `decode` needs to find a row's keys.
struct ListedKeys {
    Index* tokens;  // (fields, slots): each `TokenField` of the token in each slot
    Index field_count;
    Index slot_count;
    std::int32_t* slots;  // (tables, batch, capacity): the tables
    Index table_stride;
    Index row_stride;  // 0 if all rows share one list

    Index& field(Index number, Index slot) const { return tokens[number * slot_count + slot]; }

    // Returns the slots that a table lists for a batch row.
    std::int32_t* listed(Index table, Index row) const {
        return slots + table * table_stride + row * row_stride;
    }
};

// CacheTables is all of one layer's cache, which `append` adds keys to.
struct CacheTables : ListedKeys {
    Pages pages;
    Index batch;
    Index kv_heads;
    Index dim;
    Index value_dim;
    Index values_in_keys;      // whether a value is just its key's leading columns
    const Index* head_tables;  // each KV head's table
    Index table_count;
    const std::int32_t* spare;  // (tables, batch, room): the free slot for a token in column `start + x`
    Index room;
    Index* progress;  // (columns, batch, fields): a row's progress after `start + x` columns
    Index start;
    const Index* length;  // the columns so far
    const Means* means;
    Index means_count;

    Index* progress_after(Index columns, Index row) const {
        return progress + ((columns - start) * batch + row) * (kFirstEntries + table_count);
    }
};

// Integers is a (batch, tokens) array that the caller may leave out.
struct Integers {
    const Index* data;  // null if it was left out
    Index batch_stride;
    Index stride;

    Index at(Index row, Index token, Index otherwise) const {
        return data ? data[row * batch_stride + token * stride] : otherwise;
    }
};

// NewTokens is the arguments of `append`, which writes a step's keys and values to the cache.
struct NewTokens {
    Index threads;
    Index dtype;
    Index count;  // of new tokens in each batch row
    const CacheTables* cache;
    View k;
    View v;
    const Integers* arrays;  // the attention mask, the document ids, and then each input

    // These are its results.
    Index* queries;  // (fields + 1, batch, count): each `TokenField`, and last the token's index in the call
    Index* entries;  // (tables, batch): how many slots each row now lists
    std::int32_t* candidates;  // (means, 2, batch, count): `first` and `available` of a `Choice`
};

// A Bound is one end of a range of key positions, as a formula of the query's position. Its division floors.
struct Bound {
    Index shift;
    Index divisor;
    Index factor;
    Index offset;

    Index at(Index position) const {
        const Index dividend = position + shift;
        return (dividend / divisor - (dividend % divisor < 0)) * factor + offset;
    }
};

// Linked is a term of links, as one group of heads follows it.
struct Linked {
    Index term;       // an entry of `DecodingStep::terms`
    Index condition;  // what a linked key must also meet, or -1
    Index block;
    Index query_block;
    Index most_links;  // that `random` draws, or that a search has
    Index seed;
    Bound period;  // of a stride, whose keys lie a multiple of it away from `through`
    Bound through;
};

// A Group is query heads that see the same keys: those in its ranges that meet its condition, and those that
// it links to.
struct Group {
    Index head_count;
    Index table;      // of the cache
    Index condition;  // an entry of `DecodingStep::conditions`, or -1 if all the keys in a range are seen
    Index range_count;
    Index linked_count;
    const std::int32_t* heads;
    const Bound* bounds;  // two for each range
    const Linked* linked;
};

// A Condition is a predicate in the form of a score's program, whose result is 0 where it does not hold.
struct Condition {
    const Program* programs;
    const Table* tables;
};

// A Way is how a term comes by its links. All but the first are the searches of compiler/key_searches.py.
enum class Way : Index { kLinks, kOffsets, kStride, kScreen };

// A Term is one `links`, `random`, `top` or search, with the table that this call brings for it.
struct Term {
    Links links;  // only the fields from `width` on are filled in
    Index is_drawn;
    Index row_count;
    Index by_slot;  // whether its rows are numbered by column, and not by position
    Way way;
    Index screen;  // the entry of `DecodingStep::conditions` that the first key of a block must meet
};

// A DecodingStep is the arguments of `decode`: a Problem that has no plan, and the rules to make one from.
struct DecodingStep : Problem {
    const ListedKeys* cache;
    const Index* entries;  // as `append` left them
    // Null, or for a tree (batch, tokens, 1 + tokens): how many tokens a query's path has, and then each
    // one's place past the row's entries.
    const std::int32_t* paths;
    // The checks follow the groups. A check is a group whose pairs may be faults, such as a division by 0.
    const Group* groups;
    Index group_count;
    Index check_count;
    Index looks_ahead;  // whether a query may see later keys of the same call
    const Condition* conditions;
    const Term* terms;
    Index layer;         // for `random`
    Index call_queries;  // in each row of the whole call
    Index* found_fault;  // a result: whether a check has a pair, or a table of links lacks a query's row
};

}  // namespace attnspec
