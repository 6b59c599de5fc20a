// The whole cpu kernel, which each isa_*.cpp includes to compile it for one instruction set. Start here.
//
// A call goes through these files:
//
//   module.cpp           takes it from Python, and picks the instruction set
//   problem.h, cache.h   describe its arguments
//   schedule.h           cuts its plan into tasks for the threads
//   links.h              does the same for links, which no plan can hold
//   the headers below    compute the tasks, in vector code
//
// The headers below have no includes and no namespace of their own. This file puts them in an unnamed
// namespace, so that each instruction set has its own copy. Before it includes this file, an isa_*.cpp
// defines:
//
//   kLanes           the floats in a vector
//   kVectors         the vectors of queries in a tile
//   kBlockRows       the rows of a matrix product that are summed in registers at a time
//   ATTNSPEC_TARGET  the processor's features, unless the compiler's default is meant
//
// It may also name intrinsics for simd.h and packed.h, which have portable code in their place, and for
// words.h.
#pragma once

// All of these come before the switch of instruction sets. The linker keeps any one copy of a library
// function, and it must not be one that needs a newer processor.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <limits>
#include <new>
#include <numeric>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "cache.h"
#include "links.h"
#include "problem.h"
#include "schedule.h"

#define ATTNSPEC_PRAGMA(text) _Pragma(#text)
#define ATTNSPEC_INLINE inline __attribute__((always_inline))
#define ATTNSPEC_UNROLL _Pragma("GCC unroll 16")

// ATTNSPEC_INDEPENDENT promises that no round of the next loop depends on another.
#if defined(__clang__)
#define ATTNSPEC_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define ATTNSPEC_BEGIN_TARGET(features) \
    ATTNSPEC_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define ATTNSPEC_END_TARGET _Pragma("clang attribute pop")
#else
#define ATTNSPEC_INDEPENDENT _Pragma("GCC ivdep")
#define ATTNSPEC_BEGIN_TARGET(features) _Pragma("GCC push_options") ATTNSPEC_PRAGMA(GCC target(features))
#define ATTNSPEC_END_TARGET _Pragma("GCC pop_options")
#endif

namespace attnspec {

// A Buffer is uninitialised memory that starts on a cache line. It only grows, and growing loses its
// contents.
template <class T>
class Buffer {
  public:
    Buffer() = default;
    Buffer(const Buffer&) = delete;
    ~Buffer() { release(); }

    T* reserve(Index count) {
        if (count > capacity_) {
            release();
            data_ = static_cast<T*>(::operator new(count * sizeof(T), kAlignment));
            capacity_ = count;
        }
        return data_;
    }

  private:
    static constexpr std::align_val_t kAlignment{64};

    void release() {
        ::operator delete(data_, kAlignment);
        data_ = nullptr;
        capacity_ = 0;
    }

    T* data_ = nullptr;
    Index capacity_ = 0;
};

// Scratch is a thread's working memory, kept from call to call. It is under 2 MB, unless a score is long.
struct Scratch {
    Tiling tiling;
    BlockReader block_reader;
    Buffer<float> state;    // a task's queries and running sums
    Buffer<float> staging;  // rows on their way to being transposed
    Buffer<float> keys;     // copies of rows of K
    Buffer<float> values;   // and of V
    Buffer<float> grad_keys;
    Buffer<float> grad_values;
    Buffer<float> registers;  // of a score's program

    static Scratch& of_this_thread() {
        static thread_local Scratch scratch;
        return scratch;
    }
};

}  // namespace attnspec

// clang-format off
#ifdef ATTNSPEC_TARGET
ATTNSPEC_BEGIN_TARGET(ATTNSPEC_TARGET)
#endif

namespace attnspec {
namespace {
// Each uses only those above it.
#include "simd.h"         // vectors, and arithmetic on them
#include "packed.h"       // rows of K and V in fewer bits
#include "words.h"        // the factors of a tile's products: floats, or pairs of bfloat16
#include "matmul.h"       // matrix products, and prefetching between them
#include "dropout.h"      // which weights dropout keeps
#include "interpreter.h"  // runs a score's program
#include "tile.h"         // one way through a task: many queries at a time
#include "chunk.h"        // the other way: one query at a time
#include "output.h"       // where forward's tasks merge their results
#include "forward.h"
#include "backward.h"
#include "weights.h"      // the attention weights, for callers who ask for them
#include "top.h"          // picks the blocks for `top`
#include "decoding.h"     // a step with a KV cache
}  // namespace
}  // namespace attnspec

#ifdef ATTNSPEC_TARGET
ATTNSPEC_END_TARGET
#endif
// clang-format on
