// Picks the links of `top`: for each query and head, the blocks whose mean keys have the largest products
// with it.
//
// `choose`, at the end, takes a `Choice` (problem.h) and writes a table of links, which links.h later
// follows. Each lane is one query on one head. If a few blocks are wanted, each lane keeps its best in order.
// If many are, it gathers candidates and selects among them now and then.

class TopTile {
  public:
    // Takes up to kTile of one KV head's (query, head) pairs, from pair `first` on.
    TopTile(const Choice& choice, Index batch_row, Index kv_head, Index first, Scratch& scratch)
        : choice_(choice),
          places_(choice.count > kMostInOrder ? 1 : choice.count),
          best_(scratch.registers.reserve(2 * places_ * kTile)),
          blocks_(best_ + places_ * kTile),
          q_(scratch.state.reserve(padded(choice.dim) * kTile)),
          means_(choice.means + (batch_row * choice.kv_heads + kv_head) * choice.blocks * choice.dim) {
        const Index group = choice.heads / choice.kv_heads;
        const Index width = padded(choice.dim);
        float* rows = scratch.staging.reserve(kTile * width);
        std::fill_n(rows, kTile * width, 0.f);
        lanes_ = std::min(kTile, choice.queries * group - first);
        for (Index lane = 0; lane < lanes_; ++lane) {
            const Index query = (first + lane) / group;
            const Index head = kv_head * group + (first + lane) % group;
            const Index at = batch_row * choice.range_stride + query;
            tables_[lane] =
                choice.table + ((batch_row * choice.heads + head) * choice.queries + query) * choice.count;
            lo_[lane] = choice.first[at];
            hi_[lane] = lo_[lane] + choice.available[at];
            if (lo_[lane] == hi_[lane]) continue;
            from_ = std::min<Index>(from_, lo_[lane]);
            to_ = std::max<Index>(to_, hi_[lane]);
            read_row(choice.dtype, choice.q.row(batch_row, head, query, item_size(choice.dtype)), choice.dim,
                     rows + lane * width);
        }
        transpose(rows, width, kTile, choice.dim, q_, kTile);
        for (Index at = 0; at < places_ * kTile; at += kLanes) {
            store(best_ + at, splat(NAN));
            store(blocks_ + at, Floats(Ints{} - 1));
        }
    }

    void run() {
        if (choice_.count > kMostInOrder) return select();
        for_each_product(
            [&](Floats product, Ints block, Ints beats, Index lane) { insert(product, block, beats, lane); });
        for (Index lane = 0; lane < lanes_; ++lane) {
            for (Index rank = 0; rank < choice_.count; ++rank)
                tables_[lane][rank] = load<std::int32_t>(blocks_ + rank * kTile + lane);
        }
    }

  private:
    static constexpr Index kMostInOrder = 32;

    struct Entry {
        float product;
        std::int32_t block;
        bool operator<(const Entry& other) const {  // better first
            return product > other.product || (product == other.product && block < other.block);
        }
    };

    // Calls `take` with each vector of products that beats the last place in some lane. An empty place holds
    // NaN, which any product beats.
    template <class Take>
    ATTNSPEC_INLINE void for_each_product(Take take) {
        alignas(64) float products[kStep * kTile];
        for (Index first = from_; first < to_; first += kStep) {
            const Index count = std::min(kStep, to_ - first);
            const Rows means{const_cast<float*>(means_) + first * choice_.dim, choice_.dim};
            multiply<Result::kSet>(means, count, tile_rows(q_), choice_.dim, tile_rows(products));
            for (Index at = 0; at < count; ++at) {
                const auto number = std::int32_t(first + at);
                for (Index lane = 0; lane < kTile; lane += kLanes) {
                    Floats product = load(products + at * kTile + lane);
                    product = product == product ? product : splat(INFINITY);
                    const Ints lo = load<Ints>(lo_ + lane);
                    const Ints hi = load<Ints>(hi_ + lane);
                    const Floats last = load(best_ + (places_ - 1) * kTile + lane);
                    const Ints beats = (lo <= number) & (number < hi) & ~(product <= last);
                    if (lane_bits(beats)) take(product, number - lo, beats, lane);
                }
            }
        }
    }

    // Picks many blocks. `best_` holds the product in the last place at each lane's latest selection.
    void select() {
        const Index count = choice_.count;
        std::vector<Entry> gathered[kTile];
        const auto keep_best = [&](Index lane) {
            auto& entries = gathered[lane];
            if (Index(entries.size()) <= count) return;
            std::nth_element(entries.begin(), entries.begin() + count - 1, entries.end());
            entries.resize(count);
            best_[lane] = entries.back().product;
        };
        for_each_product([&](Floats product, Ints block, Ints beats, Index first_lane) {
            for (unsigned bits = lane_bits(beats); bits; bits &= bits - 1) {
                const Index at = __builtin_ctz(bits);
                const Index lane = first_lane + at;
                gathered[lane].push_back({product[at], block[at]});
                if (Index(gathered[lane].size()) == 4 * count) keep_best(lane);
            }
        });
        for (Index lane = 0; lane < lanes_; ++lane) {
            keep_best(lane);
            std::fill_n(tables_[lane], count, -1);
            std::int32_t* link = tables_[lane];
            for (const Entry& entry : gathered[lane]) *link++ = entry.block;
        }
    }

    // Moves a product up from the last place, for as long as it beats the holder in some lane.
    ATTNSPEC_INLINE void insert(Floats product, Ints block, Ints beats, Index lane) {
        Index at = (places_ - 1) * kTile + lane;
        for (; lane_bits(beats); at -= kTile) {
            const Index above = std::max(at - kTile, lane);
            const Ints beats_above = at == lane ? Ints{} : beats & ~(product <= load(best_ + above));
            store(best_ + at, beats_above ? load(best_ + above) : beats ? product : load(best_ + at));
            store(blocks_ + at, Floats(beats_above ? load<Ints>(blocks_ + above)
                                       : beats     ? block
                                                   : load<Ints>(blocks_ + at)));
            beats = beats_above;
        }
    }

    const Choice& choice_;
    const Index places_;
    float *best_, *blocks_, *q_;  // each [rows][kTile]; `blocks_` holds integers
    const float* means_;
    Index lanes_;
    Index from_ = choice_.blocks;
    Index to_ = 0;
    std::int32_t lo_[kTile] = {};
    std::int32_t hi_[kTile] = {};
    std::int32_t* tables_[kTile];
};

inline void choose(const Choice& choice, ThreadGroup& thread_group) {
    constexpr Index kRows = 8 * kTile;
    const Index rows = choice.queries * (choice.heads / choice.kv_heads);
    const Index tasks = round_up(rows, kRows) / kRows;
    thread_group.for_each(choice.batch * choice.kv_heads * tasks, [&](Index number) {
        const Index plane = number / tasks;
        const Index from = number % tasks * kRows;
        for (Index first = from; first < std::min(from + kRows, rows); first += kTile)
            TopTile(choice, plane / choice.kv_heads, plane % choice.kv_heads, first,
                    Scratch::of_this_thread())
                .run();
    });
}
