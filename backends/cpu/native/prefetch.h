// Asking memory for rows while earlier ones are multiplied. A burst of requests would stall the products,
// and the processor drops those that it has no room for.

constexpr Index kLine = 64;  // bytes

ATTNSPEC_INLINE void prefetch(const void* row, Index bytes) {
    for (Index at = 0; at < bytes; at += kLine) __builtin_prefetch(static_cast<const char*>(row) + at);
}

class Prefetcher {
  public:
    Prefetcher() = default;
    // Only one call of `fetch` in each `period` does anything.
    Prefetcher(const char* const* rows, Index count, Index bytes, Index period = 1)
        : row_(rows), end_(rows + count), bytes_(bytes), period_(period) {}

    // The next bytes of a row, and perhaps a few past its end.
    template <Index kBytes>
    ATTNSPEC_INLINE void fetch() {
        if (row_ == end_ || --wait_ > 0) return;
        wait_ = period_;
        prefetch(*row_ + done_, kBytes);
        if ((done_ += std::max(kBytes, kLine)) >= bytes_) ++row_, done_ = 0;
    }

    ATTNSPEC_INLINE void fetch_rows(Index rows) {
        for (; rows && row_ != end_; --rows, done_ = 0) prefetch(*row_++, bytes_);
    }

  private:
    const char *const *row_ = nullptr, *const *end_ = nullptr;
    Index bytes_ = 0, period_ = 1, wait_ = 0, done_ = 0;
};

// What a task reads or writes next, while it multiplies tiles.
struct Upcoming {
    Prefetcher q, out, k, v;

    ATTNSPEC_INLINE void fetch() { q.fetch_rows(1), out.fetch_rows(1), k.fetch_rows(1), v.fetch_rows(1); }
};
