// What the two kernels for AVX-512 both define. kernel.h explains it.
#pragma once

#include <immintrin.h>

#define ATTNSPEC_AVX512 "avx512f,avx512dq,avx512bw,avx512vl,fma,f16c"
#define ATTNSPEC_MAX _mm512_max_ps
#define ATTNSPEC_SIGN_BITS(lanes) _mm512_movepi32_mask(__m512i(lanes))
#define ATTNSPEC_WIDEN_HALF(from) _mm512_cvtph_ps(load<__m256i>(from))
#define ATTNSPEC_WIDEN_SHORTS(from) _mm512_cvtepu16_epi32(load<__m256i>(from))
#define ATTNSPEC_WIDEN_BYTES(from) _mm512_cvtepi8_epi32(load<__m128i>(from))
#define ATTNSPEC_LOOK_UP_16(indices, table) _mm512_permutexvar_ps(__m512i(indices), table)

constexpr int kLanes = 16;
constexpr int kVectors = 2;
constexpr int kBlockRows = 8;
