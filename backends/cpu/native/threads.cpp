// Runs numbered tasks on several threads. See threads.h.
#include "threads.h"

#include <dlfcn.h>

#include <new>
#include <system_error>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace attnspec {
namespace {

// Weights far below the largest are subnormal, and x86 can take a hundred times longer on those.
struct FlushSubnormals {
#if defined(__x86_64__)
    unsigned saved = _mm_getcsr();
    FlushSubnormals() { _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON); }
    ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

// torch's OpenMP threads spin for a while after each op, and threads of our own would fight them for cores.
// So we borrow them, through the entry point that the GNU, LLVM and Intel runtimes all export.
void on_threads(Index threads, std::function<void()> body) {
    using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
    static const auto openmp = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    if (openmp) {
        openmp([](void* call) { (*static_cast<std::function<void()>*>(call))(); }, &body, unsigned(threads),
               0);
        return;
    }
    std::vector<std::thread> others;
    others.reserve(threads);
    try {
        while (Index(others.size()) + 1 < threads) others.emplace_back(body);
    } catch (const std::system_error&) {  // the threads that did start share the work
    }
    body();
    for (std::thread& other : others) other.join();
}

}  // namespace

ThreadGroup::ThreadGroup(Index threads, std::function<bool()> interrupted)
    : threads_(threads), interrupted_(std::move(interrupted)) {}

void ThreadGroup::for_each(Index count, const std::function<void(Index)>& task) {
    std::atomic<Index> next{0};
    const auto caller = std::this_thread::get_id();
    const auto work = [&] {
        try {
            for (Index index; outcome_ == kFinished && (index = next++) < count;) {
                {
                    [[maybe_unused]] const FlushSubnormals flush;
                    task(index);
                }
                if (std::this_thread::get_id() == caller) poll();
            }
        } catch (const std::bad_alloc&) {
            outcome_ = kOutOfMemory;
        }
    };
    if (threads_ > 1 && count > 1) {
        on_threads(threads_, work);
    } else {
        work();
    }
}

void ThreadGroup::await(const std::atomic<Index>& progress, Index target) const {
    while (progress.load(std::memory_order_acquire) < target && outcome_ == kFinished)
        std::this_thread::yield();
}

void ThreadGroup::poll() {
    const auto now = std::chrono::steady_clock::now();
    if (now - last_poll_ < std::chrono::milliseconds(100)) return;
    last_poll_ = now;
    if (interrupted_()) outcome_ = kInterrupted;
}

}  // namespace attnspec
