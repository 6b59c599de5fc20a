// The kernel, compiled for x86-64 processors with AVX2. kernel.h lists what this file must define.
#if defined(__x86_64__)
#include <immintrin.h>

#include "common.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

#define ATTNSPEC_MAX _mm256_max_ps
#define ATTNSPEC_SIGN_BITS(lanes) _mm256_movemask_ps(__m256(lanes))
#define ATTNSPEC_WIDEN_HALF(from) _mm256_cvtph_ps(load<__m128i>(from))
#define ATTNSPEC_WIDEN_SHORTS(from) _mm256_cvtepu16_epi32(load<__m128i>(from))

namespace attnspec {
namespace {
constexpr int kLanes = 8, kVectors = 2, kBlockRows = 6;
#include "kernel.h"
}  // namespace
}  // namespace attnspec

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const attnspec::Kernel attnspec::kAvx2{"avx2", forward, backward, choose, append, decode};
#endif
