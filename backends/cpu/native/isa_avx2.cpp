// The kernel, compiled for x86-64 processors with AVX2. kernel.h explains what is defined here, and
// module.cpp uses the result only on a processor that has these features.
#if defined(__x86_64__)
#include <immintrin.h>

#define ATTNSPEC_TARGET "avx2,fma,f16c"
#define ATTNSPEC_MAX _mm256_max_ps
#define ATTNSPEC_SIGN_BITS(lanes) _mm256_movemask_ps(__m256(lanes))
#define ATTNSPEC_WIDEN_HALF(from) _mm256_cvtph_ps(load<__m128i>(from))
#define ATTNSPEC_WIDEN_SHORTS(from) _mm256_cvtepu16_epi32(load<__m128i>(from))
#define ATTNSPEC_WIDEN_BYTES(from) \
    _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)))

constexpr int kLanes = 8;
constexpr int kVectors = 2;
constexpr int kBlockRows = 6;

#include "kernel.h"

const attnspec::Kernel attnspec::kAvx2{"avx2", forward, backward, weigh, choose, pack, append, decode};
#endif
