// A decoding step's arguments, as backends/cpu/decoding.py packs them. backends/interface.py and
// compiler/decode.py have the meaning.
#pragma once

#include "problem.h"

namespace attnspec {

enum TokenField : Index { kPosition, kColumn, kOrdinal, kFirstInput };
enum ProgressField : Index { kLastOrdinal, kLastPosition, kLastId, kFirstEntries };

struct Means {
    Index size, blocks;
    float* values;
    const Index* first;
};

struct CacheTables {
    Pages pages;
    Index batch, kv_heads, dim, value_dim, values_in_keys;
    const Index* head_tables;
    Index* tokens;
    Index fields, slot_count;
    std::int32_t* slots;
    Index tables, capacity;
    const std::int32_t* spare;
    Index room;
    Index* progress;
    Index start;
    const Index* length;
    const Means* means;
    Index means_count;

    Index& field(Index number, Index slot) const { return tokens[number * slot_count + slot]; }
    std::int32_t* listed(Index table, Index row) const { return slots + (table * batch + row) * capacity; }
    Index* progress_after(Index column, Index row) const {
        return progress + ((column - start) * batch + row) * (kFirstEntries + tables);
    }
};

// (batch, tokens). It is null if it was not given.
struct Integers {
    const Index* data;
    Index batch_stride, stride;

    Index at(Index row, Index token, Index otherwise) const {
        return data ? data[row * batch_stride + token * stride] : otherwise;
    }
};

struct NewTokens {
    Index threads, dtype, count;
    const CacheTables* cache;
    View k, v;
    const Integers* arrays;  // the mask, the ids, then each input
    Index *queries, *entries;
    std::int32_t* candidates;
};

struct Bound {
    Index shift, divisor, factor, offset;

    Index at(Index position) const {
        const Index dividend = position + shift;
        return (dividend / divisor - (dividend % divisor < 0)) * factor + offset;
    }
};

struct Linked {
    Index term, condition, block, query_block, links, seed;
};

struct Group {
    Index head_count, table, condition, range_count, linked_count;  // a condition of -1 always holds
    const std::int32_t* heads;
    const Bound* bounds;  // two for each range
    const Linked* linked;
};

struct Condition {
    const Program* programs;
    const Table* tables;
};

struct Term {
    Links links;  // its table alone
    Index is_drawn, rows, by_slot;
};

struct DecodingStep : Problem {
    const CacheTables* cache;
    const Index* entries;
    const Group* groups;  // then the checks
    Index group_count, check_count, looks_ahead;
    const Condition* conditions;
    const Term* terms;
    Index layer, call_queries;
    Index* found;
};

}  // namespace attnspec
