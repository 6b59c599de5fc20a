// The kernel, compiled for x86-64 processors with AVX-512. module.cpp uses it only on a processor that has
// these features.
#if defined(__x86_64__)
#include "avx512.h"

#define ATTNSPEC_TARGET ATTNSPEC_AVX512

#include "kernel.h"

const attnspec::Kernel attnspec::kAvx512{"avx512", forward, backward, weigh, choose, pack, append, decode};
#endif
