// The entries of a table that one value of a score reads, or adds to. The value is some rows of kTile.

template <class T>
ATTNSPEC_INLINE void fill(T* row, T number) {
    for (Index lane = 0; lane < kTile; ++lane) row[lane] = number;
}

template <class Int>
class Places {
  public:
    Places(const Table& table, const Index* strides, Index entries)
        : table_(table), strides_(strides), entries_(entries), rows_((entries + kTile - 1) / kTile) {
        std::fill_n(of_row_, rows_, 0);
    }

    // Each axis has its index given in one of these ways.
    void add_to_all(Index axis, Int index) { start_ += term(axis, index); }
    void add_by_lane(Index axis, const Int* index) {
        for (Index lane = 0; lane < kTile; ++lane) of_lane_[lane] += term(axis, index[lane]);
    }
    void add_by_row(Index axis, const Int* index) {
        for (Index row = 0; row < rows_; ++row) of_row_[row] += term(axis, index[row]);
    }
    void add_by_entry(Index axis, const Int* index, Index row_stride) {
        by_entry_[by_entry_count_++] = {axis, index, row_stride};
    }

    // Spare entries repeat one that is read.
    template <class T>
    void gather(T* out) const {
        const T* data = reinterpret_cast<const T*>(table_.data);
        if (entries_ == 1 && !by_entry_count_) return fill(out, data[start_ + of_lane_[0] + of_row_[0]]);
        each_row([&](Index first, Index count, const Index* offsets) {
            if (count < kTile) fill(out + first, data[offsets[0]]);
            for (Index lane = 0; lane < count; ++lane) out[first + lane] = data[offsets[lane]];
        });
    }

    // `staging` takes kStep rows.
    void read_reals(float* out, float* staging) const {
        const Index size = table_.dtype == kFloat32 ? 4 : 2;
        if (lanes_read_runs()) {
            for (Index lane = 0; lane < kTile; ++lane)
                read_row(table_.dtype, table_.data + run(lane) * size, rows_, staging + lane * kStep);
            return transpose(staging, kStep, kTile, rows_, out, kTile);
        }
        if (table_.dtype == kFloat32) return gather(out);
        gather(reinterpret_cast<std::uint16_t*>(staging));
        read_row(table_.dtype, staging, rows_ * kTile, out);
    }

    void add(const float* terms, char* sums, float* staging) const {
        table_.sum_size == 8 ? add_to(terms, reinterpret_cast<double*>(sums), staging)
                             : add_to(terms, reinterpret_cast<float*>(sums), staging);
    }

  private:
    struct ByEntry {
        Index axis;
        const Int* index;
        Index row_stride;
    };

    Index term(Index axis, Index index) const {
        return std::min(std::max<Index>(index, 0), table_.sizes[axis] - 1) * strides_[axis];
    }

    // As with a dense bias: each lane's entries lie side by side, so they are moved whole and transposed.
    bool lanes_read_runs() const {
        bool consecutive = !by_entry_count_ && rows_ >= kLanes;
        for (Index row = 1; consecutive && row < rows_; ++row) consecutive = of_row_[row] == of_row_[0] + row;
        return consecutive;
    }
    Index run(Index lane) const { return start_ + of_lane_[lane] + of_row_[0]; }

    // Calls `visit(first entry, entries, their offsets)`.
    template <class Visit>
    ATTNSPEC_INLINE void each_row(Visit visit) const {
        for (Index row = 0; row < rows_; ++row) {
            Index offsets[kTile];
            for (Index lane = 0; lane < kTile; ++lane) offsets[lane] = start_ + of_row_[row] + of_lane_[lane];
            for (Index at = 0; at < by_entry_count_; ++at) {
                const auto [axis, index, row_stride] = by_entry_[at];
                for (Index lane = 0; lane < kTile; ++lane)
                    offsets[lane] += term(axis, index[row * row_stride + lane]);
            }
            const Index left = entries_ - row * kTile;
            left >= kTile ? visit(row * kTile, kTile, offsets) : visit(row * kTile, left, offsets);
        }
    }

    template <class T>
    void add_to(const float* terms, T* sums, float* staging) const {
        if (!lanes_read_runs()) {
            return each_row([&](Index first, Index count, const Index* offsets) {
                for (Index lane = 0; lane < count; ++lane) sums[offsets[lane]] += terms[first + lane];
            });
        }
        transpose(terms, kTile, rows_, kTile, staging, kStep);
        for (Index lane = 0; lane < kTile; ++lane) {
            T* to = sums + run(lane);
            for (Index row = 0; row < rows_; ++row) to[row] += staging[lane * kStep + row];
        }
    }

    const Table& table_;
    const Index* strides_;
    const Index entries_, rows_;
    Index start_ = 0, of_lane_[kTile] = {}, of_row_[kStep], by_entry_count_ = 0;
    ByEntry by_entry_[kMaxAxes];
};
