// One call's arguments, as backends/cpu/backend.py packs them. Every field is eight bytes wide.
#pragma once

#include <algorithm>
#include <cstdint>

#include "program.h"

namespace attnspec {

enum Dtype : Index { kFloat32, kFloat16, kBFloat16 };

constexpr Index item_size(Index dtype) { return dtype == kFloat32 ? 4 : 2; }

// A (batch, heads, length, dim) tensor whose rows are contiguous. Strides are in elements.
struct View {
    const char* data;
    Index batch_stride, head_stride, row_stride;

    const char* row(Index b, Index head, Index slot, Index item_size) const {
        return data + (b * batch_stride + head * head_stride + slot * row_stride) * item_size;
    }
};

// Where a cache has each slot's key and value.
struct Pages {
    static constexpr Index kBits = 4;

    char *const *keys, *const *values;
    const Index *head_strides, *head_places;

    char* key(Index head, Index slot, Index row_bytes) const {
        return keys[slot >> kBits] + row(head, slot) * row_bytes;
    }
    char* value(Index head, Index slot, Index row_bytes) const {
        return values[slot >> kBits] + row(head, slot) * row_bytes;
    }
    Index row(Index head, Index slot) const {
        return head_places[head] * head_strides[slot >> kBits] + (slot & ((1 << kBits) - 1));
    }
};

// compiler/plan's Pass.
struct Pass {
    Index head_count, query_count, intervals;
    const std::int32_t *heads, *queries, *keys, *lo, *hi;
    const Index* bit_offset;  // null without a bit mask
    const std::uint8_t* bits;

    // With bands, `lo` and `hi` have a row for each dimension. The first is the key's own place.
    Index dimensions, key_count, levels;  // 0 dimensions without bands
    const std::int32_t* values;           // (dimensions, keys)
    // For each level, the bounding boxes of 16, 256, … consecutive keys: (nodes, dimensions, least and most).
    const std::int32_t* const* bounds;

    Index start(Index interval, Index query) const { return lo[interval * query_count + query]; }
    Index end(Index interval, Index query) const { return hi[interval * query_count + query]; }
    bool bit(Index query, Index key) const {
        const Index at = bit_offset[query] + key;
        return bits[at >> 3] >> (at & 7) & 1;
    }
    // The bits from `key` up to the next multiple of 32. Those outside the query's interval mean nothing.
    std::uint32_t word(Index query, Index key) const {
        const Index first = key / 32 * 4, lowest = start(0, query) >> 3, highest = (end(0, query) - 1) >> 3;
        std::uint32_t all = 0;
        for (Index at = 0; at < 4; ++at)
            all |= std::uint32_t(bits[bit_offset[query] / 8 + std::clamp(first + at, lowest, highest)])
                   << 8 * at;
        return all >> key % 32;
    }
};

// A pass, with each token's place in its orders, or -1.
struct PassByToken {
    Pass pass;
    const std::int32_t *query_place, *key_place;
};

// compiler/plan's LinkedPass.
struct LinkedPass {
    Pass allowed;  // its heads and intervals, on all the batch's tokens in their order
    Index block, query_block, outside_count;
    const PassByToken* outside;
    Index layer;
    const Index *seed, *blocks, *count;  // for each query, where links are drawn
};

// backends/links' BoundLinks.
struct Links {
    const LinkedPass* pass;
    const Index* rows;
    Index first_row, sharing, first_earlier, earlier_count, width;
    const char* table;  // null where links are drawn
    Index item_size, heads_a_row, batch_stride, head_stride, row_stride, link_stride;
};

struct Plan {
    Index shared;  // whether all batch rows use the one row that was planned
    const Index *query_row, *query_slot, *query_ordinal, *query_document;
    const Index *key_slot, *key_position, *key_document;
    Index key_count, pass_count;
    const Pass* passes;

    Index slot_of_key(Index token) const { return key_slot ? key_slot[token] : token; }  // as in a cache
};

// A row's log-sum-exp is the sum of these two. backends/interface.py says why they are kept apart.
struct LogSumExp {
    float top, log_total;
};

struct Problem {
    const Plan* plan;
    Index threads, dtype, batch, heads, kv_heads, queries, keys, dim, value_dim;
    View q, k, v;
    double scale, query_factor, softcap, dropout_gain;
    const float* sinks;  // null without sink logits
    Index dropout_threshold, seed;
    float* out;  // contiguous, as are `lse` and the gradients
    LogSumExp* lse;

    const Program* programs;  // by `Across`
    const Table* tables;
    Index table_count, first_query;
    const Index *query_vectors, *key_vectors;  // the program's: (vectors, tokens)
    Index query_tokens, key_tokens;

    const Links* links;
    Index link_count;

    const Pages* pages;  // null unless k and v lie in a cache

    // Backward. The gradients of q, k and v start at zero, and delta at -grad_lse.
    View grad_out;
    float *grad_q, *grad_k, *grad_v, *delta;

    const char* row(const View& view, Index b, Index head, Index slot) const {
        return view.row(b, head, slot, item_size());
    }
    // Where those slots have their K and V.
    void find_rows(Index b, Index head, const Index* slots, Index count, const char** __restrict keys,
                   const char** __restrict values) const {
        const Index key_step = k.row_stride * item_size(), value_step = v.row_stride * item_size();
        for (Index at = 0; pages && at < count; ++at) {
            keys[at] = pages->key(head, slots[at], key_step);
            values[at] = pages->value(head, slots[at], value_step);
        }
        for (Index at = 0; !pages && at < count; ++at) {
            keys[at] = row(k, b, head, 0) + slots[at] * key_step;
            values[at] = row(v, b, head, 0) + slots[at] * value_step;
        }
    }
    Index row_number(Index b, Index head, Index slot) const { return (b * heads + head) * queries + slot; }
    Index key_number(Index b, Index head, Index slot) const { return (b * kv_heads + head) * keys + slot; }
    Index item_size() const { return attnspec::item_size(dtype); }
};

// The arguments of `top_blocks`.
struct Choice {
    Index threads, dtype, batch, heads, kv_heads, queries, dim, blocks, count;
    View q;
    const float* means;
    const std::int32_t *first, *available;  // (batch, queries)
    Index range_stride;                     // between their rows
    std::int32_t* table;
};

class ThreadGroup;
struct NewTokens;
struct DecodingStep;

// The kernel, compiled for one instruction set.
struct Kernel {
    const char* name;
    void (*forward)(const Problem&, ThreadGroup&);
    void (*backward)(const Problem&, ThreadGroup&);
    void (*choose)(const Choice&, ThreadGroup&);
    void (*append)(const NewTokens&, ThreadGroup&);
    void (*decode)(const DecodingStep&, ThreadGroup&);
};

extern const Kernel kBaseline, kAvx2, kAvx512;

}  // namespace attnspec
