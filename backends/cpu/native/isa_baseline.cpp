// What every processor of its family has: NEON on 64-bit Arm, SSE2 on x86-64.
#include "common.h"

namespace attnspec {
namespace {

#if defined(__aarch64__)
constexpr char kName[] = "neon";
constexpr int kLanes = 4, kVectors = 4, kBlockRows = 4;
#else
constexpr char kName[] = "baseline";
constexpr int kLanes = 4, kVectors = 2, kBlockRows = 6;
#endif

#include "kernel.h"

}  // namespace

const Kernel kBaseline{kName, forward, backward, choose, append, decode};

}  // namespace attnspec
