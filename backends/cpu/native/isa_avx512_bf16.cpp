// The kernel, compiled for AVX-512 with its instructions for bfloat16, so that words are pairs (words.h).
// Calls in another dtype, and those with no such products, go to the kernel of isa_avx512.cpp.
#if defined(__x86_64__)
#include "avx512.h"

#define ATTNSPEC_TARGET ATTNSPEC_AVX512 ",avx512bf16"
#define ATTNSPEC_ADD_PAIRS(sum, a, b) _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b))
#define ATTNSPEC_JOIN(first, second) _mm512_cvtne2ps_pbh(second, first)
#define ATTNSPEC_PERMUTE_SHORTS(places, shorts) _mm512_permutexvar_epi16(__m512i(places), __m512i(shorts))

#include "kernel.h"

namespace attnspec {
namespace {

template <auto kOwn, auto kEntry, class Arguments>
void by_dtype(const Arguments& arguments, ThreadGroup& thread_group) {
    (arguments.dtype == kBFloat16 ? kOwn : kAvx512.*kEntry)(arguments, thread_group);
}

template <auto kEntry, class Arguments>
void unpaired(const Arguments& arguments, ThreadGroup& thread_group) {
    (kAvx512.*kEntry)(arguments, thread_group);
}

}  // namespace

const Kernel kAvx512Bf16{"avx512_bf16",
                         by_dtype<forward, &Kernel::forward>,
                         by_dtype<backward, &Kernel::backward>,
                         by_dtype<weigh, &Kernel::weigh>,
                         unpaired<&Kernel::choose>,
                         unpaired<&Kernel::pack>,
                         unpaired<&Kernel::append>,
                         by_dtype<decode, &Kernel::decode>};

}  // namespace attnspec
#endif
