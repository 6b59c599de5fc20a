// The kernel, compiled for what every processor of its family has: NEON on 64-bit Arm, and SSE2 on x86-64.
// kernel.h explains what is defined here. module.cpp uses the result where no faster one can run.

constexpr int kLanes = 4;
#if defined(__aarch64__)
constexpr char kName[] = "neon";
constexpr int kVectors = 4;
constexpr int kBlockRows = 4;
#else
constexpr char kName[] = "baseline";
constexpr int kVectors = 2;
constexpr int kBlockRows = 6;
#endif

#include "kernel.h"

const attnspec::Kernel attnspec::kBaseline{kName, forward, backward, weigh, choose, pack, append, decode};
