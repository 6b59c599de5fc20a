// The arguments of one call of the cpu kernel: its tensors, its plan, its links and its score's program.
//
// backends/cpu/problem.py and score.py pack these structs as lists of numbers, and module.cpp hands them to
// the kernel. So every field is eight bytes wide, and both sides must agree on the order. Python owns all the
// memory.
//
// A query or a key has several numbers, which compiler/batch/tokens.py draws:
//
//   token     its index in the plan's list of real queries, or of real keys; padding is not listed
//   slot      its index along the length axis of q, or of k and v
//   position  how many tokens of its document come before it: a pattern's `i` or `j`
//   ordinal   how many real tokens of its batch row come before it
//   place     its index in one pass's own order of queries, or of keys
#pragma once

#include <algorithm>
#include <cstdint>

namespace attnspec {

using Index = std::int64_t;

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }

constexpr Index kMaxDim = 576;  // of a query, key or value

// Only keys and values in pages can be packed, to 8 or 4 bits a number (packed.h). Their items are bytes.
enum Dtype : Index { kFloat32, kFloat16, kBFloat16, kPacked8, kPacked4 };

constexpr bool is_packed(Index dtype) { return dtype >= kPacked8; }
constexpr Index bits_of(Index packed_dtype) { return packed_dtype == kPacked8 ? 8 : 4; }
constexpr Index item_size(Index dtype) { return dtype == kFloat32 ? 4 : is_packed(dtype) ? 1 : 2; }

// A View describes a (batch, heads, length, dim) tensor whose rows are contiguous. Strides are in elements.
struct View {
    const char* data;
    Index batch_stride;
    Index head_stride;
    Index row_stride;

    const char* row(Index batch_row, Index head, Index slot, Index item_size) const {
        return data + (batch_row * batch_stride + head * head_stride + slot * row_stride) * item_size;
    }
};

// Pages says where each slot's key and value lie, if k and v are cut into pages of consecutive slots. It is
// either `BlockIds` or `Slabs` of backends/interface.py.
struct Pages {
    Index key_dtype;
    Index value_dtype;

    // Unlike other tensors, pages are never copied to make their rows contiguous.
    Index key_column_stride;
    Index value_column_stride;

    // A caller's pages lie along the batch axis of k and v.
    const std::int32_t* ids;  // (batch, entries): the page of each `size` slots. Null for our own cache
    Index ids_stride;
    Index size;
    Index count;

    // Our own cache's pages have 16 slots, and any address.
    static constexpr Index kSlotBits = 4;
    char* const* keys;          // for each page, its first key
    char* const* values;        // and its first value
    const Index* head_strides;  // for each page, the rows from one head to the next
    const Index* head_places;   // for each KV head, its place among the heads that share its pages

    char* key(Index head, Index slot, Index row_bytes) const {
        return keys[slot >> kSlotBits] + row_in_page(head, slot) * row_bytes;
    }
    char* value(Index head, Index slot, Index row_bytes) const {
        return values[slot >> kSlotBits] + row_in_page(head, slot) * row_bytes;
    }
    Index row_in_page(Index head, Index slot) const {
        return head_places[head] * head_strides[slot >> kSlotBits] + (slot & ((1 << kSlotBits) - 1));
    }
};

// ---- The plan, as compiler/plan/ defines it ----

// A Pass is an order of queries, an order of keys, and for each query a few ascending intervals of places in
// the order of keys. Its methods take places. A pass with one interval may hide some of that interval's keys
// in one of three ways:
//
//   A bit mask has a bit for each pair.
//   A stencil has one row of bits for all queries, which each reads at an offset, by the keys' numbers.
//   With bands, a key is a point with a value in each dimension, and a query sees the points inside its box.
//   `lo` and `hi` then have a row for each dimension. A key's value in dimension 0 is its own place.
struct Pass {
    Index head_count;
    Index query_count;
    Index interval_count;
    const std::int32_t* heads;    // the query heads that it covers, ascending
    const std::int32_t* queries;  // the token at each place
    const std::int32_t* keys;     // the token at each place
    const std::int32_t* lo;       // (intervals, queries): the first key of each interval
    const std::int32_t* hi;       // (intervals, queries): one past its last key

    const Index* bit_offset;   // for each query, the bit that key 0 would have; in a bit mask a multiple of 8
    const std::uint8_t* bits;  // null without a bit mask or a stencil

    Index run_count;  // of set bits in a stencil. It is 0 without one, and then so are the next four fields
    Index number_count;
    const std::int32_t* numbers;  // for each key; they never fall
    const std::int32_t* edges;    // where each run starts and stops, in turn
    const std::int32_t* below;    // for each number, how many keys have a lower one

    Index dimensions;  // 0 without bands, and then so are the fields below
    Index key_count;
    Index levels;
    const std::int32_t* values;  // (dimensions, keys)
    // This is a tree of bounding boxes. Level 0 has a box for each 16 consecutive keys, level 1 for each 256,
    // and so on. A level is (boxes, dimensions, least and greatest value).
    const std::int32_t* const* bounds;

    Index start(Index interval, Index query) const { return lo[interval * query_count + query]; }
    Index end(Index interval, Index query) const { return hi[interval * query_count + query]; }

    bool bit(Index query, Index key) const {
        const Index at = bit_offset[query] + (numbers ? numbers[key] : key);
        return bits[at >> 3] >> (at & 7) & 1;
    }

    // Returns the first run of a stencil that ends past the query's bit for that key.
    Index run_at(Index query, Index key) const {
        return (std::upper_bound(edges, edges + 2 * run_count, bit_offset[query] + numbers[key]) - edges) / 2;
    }

    // Returns the first key whose bit, for that query, is at or past one of a stencil's edges.
    Index key_at(Index query, Index edge) const {
        return below[std::clamp<Index>(edges[edge] - bit_offset[query], 0, number_count - 1)];
    }

    // Returns the bits from `key` up to the next multiple of 32. Those outside the query's interval mean
    // nothing: they are not stored, so a byte of the interval is read in their place.
    std::uint32_t bits_from(Index query, Index key) const {
        const Index first_byte = key / 32 * 4;
        const Index lowest = start(0, query) >> 3;
        const Index highest = (end(0, query) - 1) >> 3;
        std::uint32_t word = 0;
        for (Index at = 0; at < 4; ++at) {
            word |= std::uint32_t(bits[bit_offset[query] / 8 + std::clamp(first_byte + at, lowest, highest)])
                    << 8 * at;
        }
        return word >> key % 32;
    }
};

// A PassByToken is a pass that can be asked about a pair of tokens, since it knows each token's place.
struct PassByToken {
    Pass pass;
    const std::int32_t* query_place;  // for each token; -1 if the pass does not list it
    const std::int32_t* key_place;
};

// A LinkedPass is the part of one `links`, `random` or `top` term that is the same in every call. It holds no
// link, only the keys that a link may still add to each query. links.h says how it is run.
struct LinkedPass {
    Pass allowed;       // the heads, and each query's intervals; a token's place here is the token itself
    Index block;        // link `x` stands for the keys with `position / block == x`
    Index query_block;  // so many consecutive queries share a row of links
    Index fixed_count;
    const PassByToken* fixed;  // ordinary passes that have some pairs of `allowed`: Python's `outside`

    // These are for `random`, which draws its links. The arrays have an entry for each query.
    Index layer;
    const Index* seed;
    const Index* block_count;  // the blocks to draw from
    const Index* draw_count;   // the links to draw
};

// Links is a linked pass with the table that it follows in this call: `BoundLinks` of backends/links/.
struct Links {
    const LinkedPass* pass;
    const Index* rows;  // a query's row of links is `rows[token] - first_row`
    Index first_row;
    Index sharing;        // heads with the same `head / sharing` have one KV head and the same links
    Index first_earlier;  // the pattern's earlier terms start at this entry of `Problem::links`
    Index earlier_count;
    Index width;        // the most links in a row
    const char* table;  // (batch, heads, rows, links); null where links are drawn
    Index item_size;    // 4 or 8 bytes
    Index heads_per_table_head;
    Index batch_stride;
    Index head_stride;
    Index row_stride;
    Index link_stride;
};

// A Plan is the ordinary passes, no two of which have the same pair on a head, and each token's numbers.
struct Plan {
    Index is_shared;         // whether one batch row was planned, which all rows use
    const Index* query_row;  // the batch row
    const Index* query_slot;
    const Index* query_ordinal;
    const Index* query_document;
    const Index* key_slot;  // null in a KV cache, where a key's token is its slot
    const Index* key_position;
    const Index* key_document;  // ascending
    Index key_count;
    Index pass_count;
    const Pass* passes;

    Index slot_of_key(Index token) const { return key_slot ? key_slot[token] : token; }
};

// ---- A score's program, as compiler/program.py defines it. interpreter.h runs it ----

constexpr Index kMaxAxes = 8;  // of a table

// clang-format off
enum class Op : Index {
    kQk, kGradient, kConstant, kCap, kRow, kHead, kFirst, kQuery, kKey, kDistance, kLoad, kAccumulate, kReal, kCopy,
    kAdd, kSub, kMul, kMin, kMax, kPow, kAbs, kFloordiv, kMod, kDiv, kFloor, kExp, kLog, kSqrt, kTanh, kSigmoid, kErf,
    kTanhSlope, kChain, kLt, kLe, kEq, kAnd, kOr, kNot, kSelect,
};
// clang-format on

enum Kind : Index { kInt, kReal, kBool };

// A program runs on a grid of pairs, rows by vector lanes. A value's Shape says what it varies with there.
enum Shape : Index { kOne, kByLane, kByRow, kByDiagonal, kByPair };

// Across says which side lies across the lanes. A score has a program for each way.
enum Across { kQueriesAcross, kKeysAcross };

// An Instruction computes one value, which later instructions name by its index in the program.
struct Instruction {
    Op op;
    Kind kind;
    Shape shape;
    Index result;  // the register that gets the value
    union {
        Index number;  // an integer constant, or which table or vector to read
        double real;   // a real constant
    };
    Index operands[1 + kMaxAxes];
};

// A Program is straight-line code: the instructions of forward, and then any of backward.
struct Program {
    const Instruction* code;
    Index count;
    Index forward_count;
    Index register_count;
    Index score;         // the instruction whose value is the score
    Index grad_qk;       // the instruction whose value is the gradient of the scaled q · k
    Index first_by_key;  // with keys across, the values before this one hold for all of a query's keys
    Index score_is_qk;   // whether there is nothing to run
    Index is_wide;       // whether its integers have 64 bits, and not 32
    Index hides;         // whether a score may be -inf, which hides its pair
};

enum IntegerType : Index { kUint8, kInt8, kInt16, kInt32, kInt64 };

// A Table is a tensor that a score indexes, such as a learned bias.
struct Table {
    const char* data;
    Index dtype;  // a Dtype if it holds reals, and else an IntegerType
    Index axes;
    Index sizes[kMaxAxes];
    Index strides[kMaxAxes];

    char* grad;            // contiguous, and zero at first; null if it is not wanted, or is empty
    Index grad_item_size;  // 4 for float, 8 for double
    Index grad_strides[kMaxAxes];
    Index separates_rows;   // whether no two batch rows read the same entry
    Index separates_heads;  // whether no two KV heads do
};

// ---- Calls ----

// A query's log-sum-exp is the sum of these two. One float would lose the second beside a huge top score.
struct LogSumExp {
    float top;
    float log_total;
};

// Weights is where weights.h adds the attention weights: `Backend.add_weights` of backends/interface.py.
struct Weights {
    float* data;  // (batch, heads, rows, columns), contiguous
    Index rows;   // one for each query, or one for the sum over all
    Index columns;
    const Index* key_column;  // for each key token
};

// A Problem is the arguments of forward; of backward if `grad_q` is not null; or of `weigh` if `weights` is
// not.
struct Problem {
    const Plan* plan;
    Index threads;
    Index dtype;  // of q, k, v and grad_out
    Index batch;
    Index heads;
    Index kv_heads;
    Index queries;  // the slots of q
    Index keys;     // the slots of k and v
    Index dim;
    Index value_dim;
    View q;
    View k;
    View v;
    double scale;
    double query_factor;  // what q · k is multiplied by: the scale, over the softcap if there is one
    double softcap;
    double dropout_gain;      // what a kept weight is multiplied by
    const float* sinks;       // a logit for each head, or null
    Index dropout_threshold;  // 0 without dropout
    Index seed;
    Index out_dtype;
    char* out;       // contiguous, as are `lse` and the gradients
    LogSumExp* lse;  // forward may get null

    const Program* programs;  // one for each `Across`
    const Table* tables;
    Index table_count;
    Index first_query;           // the value of `Op::kFirst`
    const Index* query_vectors;  // (vectors, query_tokens): integers of one token, which the score reads
    const Index* key_vectors;    // (vectors, key_tokens)
    Index query_tokens;
    Index key_tokens;

    const Links* links;
    Index link_count;

    const Pages* pages;      // null unless k and v lie in pages
    const Weights* weights;  // a decoding step fills it after its forward

    View grad_out;
    float* grad_q;
    float* grad_k;
    float* grad_v;
    float* delta;  // for each query and head; it is -grad_lse at first, and backward adds out · grad_out

    const char* row(const View& view, Index batch_row, Index head, Index slot) const {
        return view.row(batch_row, head, slot, item_size());
    }

    // Lists the addresses of those slots' rows of K and of V.
    void find_rows(Index batch_row, Index kv_head, const Index* slots, Index count,
                   const char** __restrict key_rows, const char** __restrict value_rows) const {
        const Index key_item = attnspec::item_size(key_dtype());
        const Index value_item = attnspec::item_size(value_dtype());
        const Index key_step = k.row_stride * key_item;
        const Index value_step = v.row_stride * value_item;
        if (pages && pages->ids) {
            const std::uint64_t size = pages->size;
            for (Index at = 0; at < count;) {
                const Index entry = std::uint32_t(slots[at]) / std::uint32_t(size);
                const Index id = pages->ids[batch_row * pages->ids_stride + entry];
                const Index page = std::clamp<Index>(id, 0, pages->count - 1);
                const char* first_key = k.row(page, kv_head, 0, key_item);
                const char* first_value = v.row(page, kv_head, 0, value_item);
                // The next slots are mostly in the same page.
                const Index first = entry * size;
                for (; at < count && std::uint64_t(slots[at] - first) < size; ++at) {
                    key_rows[at] = first_key + (slots[at] - first) * key_step;
                    value_rows[at] = first_value + (slots[at] - first) * value_step;
                }
            }
            return;
        }
        for (Index at = 0; pages && at < count; ++at) {
            key_rows[at] = pages->key(kv_head, slots[at], key_step);
            value_rows[at] = pages->value(kv_head, slots[at], value_step);
        }
        for (Index at = 0; !pages && at < count; ++at) {
            key_rows[at] = row(k, batch_row, kv_head, 0) + slots[at] * key_step;
            value_rows[at] = row(v, batch_row, kv_head, 0) + slots[at] * value_step;
        }
    }

    Index key_dtype() const { return pages ? pages->key_dtype : dtype; }
    Index value_dtype() const { return pages ? pages->value_dtype : dtype; }
    Index key_column_stride() const { return pages ? pages->key_column_stride : 1; }
    Index value_column_stride() const { return pages ? pages->value_column_stride : 1; }

    // Returns which row of `out`, `lse`, `delta` and `grad_q` a query has.
    Index row_number(Index batch_row, Index head, Index slot) const {
        return (batch_row * heads + head) * queries + slot;
    }

    char* out_row(Index row_number) const {
        return out + row_number * value_dim * attnspec::item_size(out_dtype);
    }

    // Returns which row of `grad_k` and `grad_v` a key has.
    Index key_number(Index batch_row, Index kv_head, Index slot) const {
        return (batch_row * kv_heads + kv_head) * keys + slot;
    }

    Index item_size() const { return attnspec::item_size(dtype); }
};

// A Choice is the arguments of top.h, which picks for each query the blocks whose mean keys score highest.
struct Choice {
    Index threads;
    Index dtype;
    Index batch;
    Index heads;
    Index kv_heads;
    Index queries;
    Index dim;
    Index blocks;
    Index count;  // of blocks to pick
    View q;
    const float* means;             // (batch, kv_heads, blocks, dim)
    const std::int32_t* first;      // (batch, queries): the first block that a query may pick
    const std::int32_t* available;  // (batch, queries): how many blocks from there on it may pick from
    Index range_stride;             // between the rows of those two: 0 if all share one
    std::int32_t* table;            // the result: (batch, heads, queries, count)
};

// RowsToPack is the arguments of `pack` in packed.h.
struct RowsToPack {
    Index threads;
    Index dtype;
    Index packed_dtype;
    Index batch;
    Index heads;
    Index length;
    Index dim;
    View x;
    Index unpacks;  // whether the result is the rounded numbers, in `dtype`
    char* result;   // contiguous
};

class ThreadGroup;    // schedule.h
struct NewTokens;     // cache.h
struct DecodingStep;  // cache.h

// A Kernel is the entry points that one isa_*.cpp has compiled for its instruction set.
struct Kernel {
    const char* name;
    void (*forward)(const Problem&, ThreadGroup&);
    void (*backward)(const Problem&, ThreadGroup&);
    void (*weigh)(const Problem&, ThreadGroup&);
    void (*choose)(const Choice&, ThreadGroup&);
    void (*pack)(const RowsToPack&, ThreadGroup&);
    void (*append)(const NewTokens&, ThreadGroup&);
    void (*decode)(const DecodingStep&, ThreadGroup&);
};

extern const Kernel kBaseline;
extern const Kernel kAvx2;
extern const Kernel kAvx512;
extern const Kernel kAvx512Bf16;

}  // namespace attnspec
