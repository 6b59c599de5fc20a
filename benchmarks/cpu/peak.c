// Keeps the processor's multipliers as busy as they can be, on OpenMP's threads. peak.py builds and times it.
#include <immintrin.h>

// Independent sums hide the latency. The empty asm keeps each in a register, and the loop alive.
#define SPIN(name, vector, products, step)                                    \
    double name(int threads) {                                                \
        enum { kSums = 12, kSteps = 2000000 };                                \
        _Pragma("omp parallel num_threads(threads)") {                        \
            vector sums[kSums] = {0}, x = {0};                                \
            __asm__ volatile("" : "+v"(x));                                   \
            for (int round = 0; round < kSteps; round++) {                    \
                _Pragma("GCC unroll 12") for (int at = 0; at < kSums; at++) { \
                    vector sum = sums[at];                                    \
                    sum = step;                                               \
                    __asm__ volatile("" : "+v"(sum));                         \
                    sums[at] = sum;                                           \
                }                                                             \
            }                                                                 \
        }                                                                     \
        return 2.0 * products * kSums * kSteps * threads;                     \
    }

// Each returns the FLOPs that it did.
#ifdef __AVX512F__
SPIN(float32, __m512, 16, _mm512_fmadd_ps(x, x, sum))
#else
SPIN(float32, __m256, 8, _mm256_fmadd_ps(x, x, sum))
#endif
#ifdef __AVX512BF16__
SPIN(bfloat16, __m512, 32, _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x))
#endif
