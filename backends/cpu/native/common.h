// What the kernel needs from outside. An isa_*.cpp includes this before it switches instruction sets,
// so that no library function is compiled for a processor that may not be there.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <new>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "cache.h"
#include "links.h"
#include "problem.h"
#include "schedule.h"
#include "table_sums.h"
#include "threads.h"

#define ATTNSPEC_INLINE inline __attribute__((always_inline))
#define ATTNSPEC_UNROLL _Pragma("GCC unroll 16")
#if defined(__clang__)
#define ATTNSPEC_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define ATTNSPEC_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace attnspec {

// Uninitialised memory on a cache line, which only grows.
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
        data_ = nullptr, capacity_ = 0;
    }

    T* data_ = nullptr;
    Index capacity_ = 0;
};

// A thread's working memory, kept from call to call: under 2 MB, unless a score is long.
struct Scratch {
    Tiling tiling;
    BlockReader blocks;
    Buffer<float> state, staging, keys, values, grad_keys, grad_values, registers;

    static Scratch& of_this_thread() {
        static thread_local Scratch scratch;
        return scratch;
    }
};

}  // namespace attnspec
