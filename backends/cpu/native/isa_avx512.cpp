// The kernel, compiled for x86-64 processors with AVX-512. kernel.h lists what this file must define.
#if defined(__x86_64__)
#include <immintrin.h>

#include "common.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c"))), \
                             apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c")
#endif

#define ATTNSPEC_MAX _mm512_max_ps
#define ATTNSPEC_SIGN_BITS(lanes) _mm512_movepi32_mask(__m512i(lanes))
#define ATTNSPEC_WIDEN_HALF(from) _mm512_cvtph_ps(load<__m256i>(from))
#define ATTNSPEC_WIDEN_SHORTS(from) _mm512_cvtepu16_epi32(load<__m256i>(from))

namespace attnspec {
namespace {
constexpr int kLanes = 16, kVectors = 2, kBlockRows = 8;
#include "kernel.h"
}  // namespace
}  // namespace attnspec

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const attnspec::Kernel attnspec::kAvx512{"avx512", forward, backward, choose, append, decode};
#endif
