// Runs a score's program (problem.h) on a block of pairs, one instruction at a time over all of them.
//
// tile.h and chunk.h call it between the product q · k and the softmax, and decoding.h to test a condition.
// It also runs the program's backward instructions, which add to the gradients of the score's tables.
//
// Every value is some rows of kTile. One that varies by lane alone is a single row, one that varies by row
// alone has an entry a row, and one that varies with the distance has an entry a diagonal. So only what
// varies with the pair is computed for each pair.

template <class T>
ATTNSPEC_INLINE void fill(T* row, T number) {
    for (Index lane = 0; lane < kTile; ++lane) row[lane] = number;
}

// Places finds the entries of a table that one value of a score reads, or adds to. An index out of range is
// clamped, since a block also holds pairs that are not seen.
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

    // Reads the entries into `out`. Its spare lanes repeat one that is read.
    template <class T, class Stored = T>
    void gather(T* out) const {
        const Stored* data = reinterpret_cast<const Stored*>(table_.data);
        if (entries_ == 1 && !by_entry_count_) return fill<T>(out, data[start_ + of_lane_[0] + of_row_[0]]);
        each_row([&](Index first, Index count, const Index* offsets) {
            if (count < kTile) fill<T>(out + first, data[offsets[0]]);
            for (Index lane = 0; lane < count; ++lane) out[first + lane] = data[offsets[lane]];
        });
    }

    void read_integers(Int* out) const {
        if (table_.dtype == kUint8) return gather<Int, std::uint8_t>(out);
        if (table_.dtype == kInt8) return gather<Int, std::int8_t>(out);
        if (table_.dtype == kInt16) return gather<Int, std::int16_t>(out);
        table_.dtype == kInt32 ? gather<Int, std::int32_t>(out) : gather<Int, std::int64_t>(out);
    }

    // Reads the entries into `out` as float32. `staging` must have room for kStep rows.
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

    // Adds each term to its entry of `sums`, which is the table's gradient.
    void add(const float* terms, char* sums, float* staging) const {
        table_.grad_item_size == 8 ? add_to(terms, reinterpret_cast<double*>(sums), staging)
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

    // Returns whether each lane's entries lie side by side, as with a dense bias. They are then moved whole,
    // and transposed.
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
    Index start_ = 0;
    Index of_lane_[kTile] = {};
    Index of_row_[kStep];
    Index by_entry_count_ = 0;
    ByEntry by_entry_[kMaxAxes];
};

// A Block is a grid of pairs. Either queries lie across the lanes, with a row for each key, on one head. Or
// keys lie across the lanes, with a row for each head, for one query.
struct Block {
    Index batch_row;
    const std::int32_t *heads, *queries, *keys;  // the last two are tokens
    Index lanes, rows;
};

class Interpreter {
  public:
    // `sums` has the gradient of each table, for backward.
    Interpreter(const Problem& problem, Scratch& scratch, Across across, char* const* sums = nullptr)
        : problem_(problem),
          program_(problem.programs[across]),
          sums_(sums),
          size_(kStep * kTile * (program_.is_wide ? 2 : 1) + kMargin),
          registers_(scratch.registers.reserve((program_.register_count + kSpare) * size_ + kMargin) +
                     kMargin),
          across_(across) {}

    bool hides() const { return program_.hides; }

    // The caller fills `dots` before `forward`, and `grads` between it and `backward`.
    float* dots() const { return registers_; }
    float* grads() const { return value<float>(program_.forward_count); }

    // Returns the block's scores, which the caller may overwrite.
    ATTNSPEC_INLINE float* forward(const Block& block) {
        if (program_.score_is_qk) return dots();
        const bool is_same_query =
            across_ == kKeysAcross && block.queries == block_.queries && block.heads == block_.heads;
        block_ = block;
        run(is_same_query ? program_.first_by_key : 0, program_.forward_count);
        return value<float>(program_.score);
    }

    // Returns the gradient of the scaled products. Only with `accumulates` does it add to the tables'
    // gradients.
    ATTNSPEC_INLINE float* backward(bool accumulates) {
        accumulates_ = accumulates;
        if (!program_.score_is_qk) run(program_.forward_count, program_.count);
        return value<float>(program_.grad_qk);
    }

  private:
    static constexpr Index kMargin = 80;  // diagonals are read past a register's ends; and off 4 KB
    static constexpr Index kSpare = 3;    // registers, for operands that must be spread out

    template <class T>
    struct Operand {
        const T* data;
        Index stride;
    };

    template <class T>
    T* value(Index number) const {
        return reinterpret_cast<T*>(registers_ + program_.code[number].result * size_);
    }
    template <class T>
    T* spare(Index number) const {
        return reinterpret_cast<T*>(registers_ + (program_.register_count + number) * size_);
    }
    Shape shape(Index number) const {
        const Shape actual = program_.code[number].shape;
        return actual == kByDiagonal && !has_diagonals_ ? kByPair : actual;
    }

    Index entries(Shape shape) const {
        const Index counts[] = {1, block_.lanes, block_.rows, block_.rows + kTile - 1, block_.rows * kTile};
        return counts[shape];
    }
    Index rows(Shape shape) const { return (entries(shape) + kTile - 1) / kTile; }

    // Returns a value as an instruction of shape `as` reads it.
    template <class T>
    ATTNSPEC_INLINE Operand<T> read(Index number, Shape as, Index spare_number) const {
        const T* data = value<T>(number);
        const Shape actual = shape(number);
        if (actual == as) return {data, kTile};
        if (actual == kByDiagonal) return {data + block_.rows - 1, -1};
        if (actual != kByRow) return {data, 0};
        T* spread = spare<T>(spare_number);
        for (Index row = 0; row < block_.rows; ++row) fill(spread + row * kTile, data[row]);
        return {spread, kTile};
    }

    // Applies `f` to single values, in loops that the compiler vectorises, or else to vectors.
    template <class Out, class... In, class F>
    ATTNSPEC_INLINE void map(Index number, F f) const {
        apply<Out, In...>(number, f, std::index_sequence_for<In...>());
    }

    template <class Out, class... In, class F, size_t... kAt>
    ATTNSPEC_INLINE void apply(Index number, F f, std::index_sequence<kAt...>) const {
        constexpr bool kVectorised = sizeof(Out) == sizeof(Floats);
        using Result = std::conditional_t<kVectorised, float, Out>;
        const Shape as = shape(number);
        const std::tuple in{read<In>(program_.code[number].operands[kAt], as, kAt)...};
        Result* out = value<Result>(number);
        for (Index row = 0, count = rows(as); row < count; ++row, out += kTile) {
            if constexpr (kVectorised) {
                ATTNSPEC_UNROLL
                for (Index at = 0; at < kTile; at += kLanes)
                    store(out + at, Floats(f(load<Out>(std::get<kAt>(in).data +
                                                       row * std::get<kAt>(in).stride + at)...)));
            } else {
                ATTNSPEC_INDEPENDENT
                for (Index at = 0; at < kTile; ++at)
                    out[at] = Out(f(std::get<kAt>(in).data[row * std::get<kAt>(in).stride + at]...));
            }
        }
    }

    void run(Index from, Index to) {
        program_.is_wide ? run<std::int64_t>(from, to) : run<std::int32_t>(from, to);
    }

    // Each lambda captures: GCC gives one that does not a twin that is compiled for the baseline processor.
    template <class Int>
    __attribute__((noinline)) void run(Index from, Index to) {
        using Bool = std::int32_t;
        using Word = std::make_unsigned_t<Int>;
        const auto compare = [&](Index at, auto test) {
            const bool of_reals = program_.code[program_.code[at].operands[0]].kind == kReal;
            of_reals ? map<Bool, float, float>(at, test) : map<Bool, Int, Int>(at, test);
        };
        const auto entry_of = [&](const Index* vector) { return [=](Index token) { return vector[token]; }; };
        for (Index at = from; at < to; ++at) {
            const Instruction& instruction = program_.code[at];
            const bool is_real = instruction.kind == kReal;
            const auto unary = [&](auto f) { map<Floats, float>(at, f); };
            const auto binary = [&](auto f) { map<Floats, float, float>(at, f); };
            const auto integers = [&](auto f) { map<Int, Int, Int>(at, f); };
            const auto dividing = [&](auto f) {
                map<std::conditional_t<sizeof(Int) == 4, Ints, Int>, Int, Int>(at, f);
            };
            const auto ring = [&](auto f) { is_real ? binary(f) : map<Word, Word, Word>(at, f); };
            const auto choose = [=](Bool test, auto a, auto b) { return test ? a : b; };
            // clang-format off
            switch (instruction.op) {
                case Op::kQk: case Op::kGradient: break;
                case Op::kConstant:
                    if (is_real) fill(value<float>(at), float(instruction.real));
                    else if (instruction.kind == kBool) fill(value<Bool>(at), Bool(instruction.number));
                    else fill(value<Int>(at), Int(instruction.number));
                    break;
                case Op::kCap: fill(value<float>(at), float(problem_.softcap)); break;
                case Op::kRow: fill(value<Int>(at), Int(block_.batch_row)); break;
                case Op::kHead: list<Int>(at, block_.heads, [=](Index head) { return head; }); break;
                case Op::kFirst: fill(value<Int>(at), Int(problem_.first_query)); break;
                case Op::kQuery: list<Int>(at, block_.queries, entry_of(problem_.query_vectors + instruction.number * problem_.query_tokens)); break;
                case Op::kKey: list<Int>(at, block_.keys, entry_of(problem_.key_vectors + instruction.number * problem_.key_tokens)); break;
                case Op::kDistance: if (!find_diagonals<Int>(at)) map<Word, Word, Word>(at, [=](Word a, Word b) { return a - b; }); break;
                case Op::kLoad: load_table<Int>(at); break;
                case Op::kAccumulate: if (accumulates_ && sums_[instruction.number]) accumulate<Int>(at); break;
                case Op::kReal: map<float, Int>(at, [=](Int a) { return a; }); break;
                case Op::kCopy: unary([=](Floats a) { return a; }); break;
                case Op::kAdd: ring([=](auto a, auto b) { return a + b; }); break;
                case Op::kSub: ring([=](auto a, auto b) { return a - b; }); break;
                case Op::kMul: ring([=](auto a, auto b) { return a * b; }); break;
                case Op::kMin:
                    is_real ? binary([=](Floats a, Floats b) { return (a < b) | (a != a) ? a : b; })
                            : integers([=](Int a, Int b) { return a < b ? a : b; });
                    break;
                case Op::kMax:
                    is_real ? binary([=](Floats a, Floats b) { return (a > b) | (a != a) ? a : b; })
                            : integers([=](Int a, Int b) { return a > b ? a : b; });
                    break;
                case Op::kPow:
                    is_real ? binary([=](Floats a, Floats b) { return raise(a, b); })
                            : integers([=](Int a, Int b) { return whole_power(a, b); });
                    break;
                case Op::kAbs:
                    is_real ? unary([=](Floats a) { return magnitude(a); })
                            : map<Int, Int>(at, [=](Int a) { return a < 0 ? -Word(a) : Word(a); });
                    break;
                case Op::kFloordiv: dividing([=](auto a, auto b) { return floor_quotient(a, b); }); break;
                case Op::kMod: dividing([=](auto a, auto b) { return floor_remainder(a, b); }); break;
                case Op::kDiv: binary([=](Floats a, Floats b) { return a / b; }); break;
                case Op::kFloor: unary([=](Floats a) { return round_down(a); }); break;
                case Op::kExp: unary([=](Floats a) { return full_exponential(a); }); break;
                case Op::kLog: unary([=](Floats a) { return logarithm(a); }); break;
                case Op::kSqrt: unary([=](Floats a) { return square_root(a); }); break;
                case Op::kTanh: unary([=](Floats a) { return tanh(a); }); break;
                case Op::kSigmoid: unary([=](Floats a) { return sigmoid(a); }); break;
                case Op::kErf: unary([=](Floats a) { return error_function(a); }); break;
                case Op::kTanhSlope: unary([=](Floats a) { return (1 - a) * (1 + a); }); break;
                case Op::kChain: binary([=](Floats a, Floats b) { return a == 0 ? a : a * b; }); break;
                case Op::kLt: compare(at, [=](auto a, auto b) { return a < b; }); break;
                case Op::kLe: compare(at, [=](auto a, auto b) { return a <= b; }); break;
                case Op::kEq: compare(at, [=](auto a, auto b) { return a == b; }); break;
                case Op::kAnd: map<Bool, Bool, Bool>(at, [=](Bool a, Bool b) { return a & b; }); break;
                case Op::kOr: map<Bool, Bool, Bool>(at, [=](Bool a, Bool b) { return a | b; }); break;
                case Op::kNot: map<Bool, Bool>(at, [=](Bool a) { return a ^ 1; }); break;
                case Op::kSelect: is_real ? map<float, Bool, float, float>(at, choose) : map<Int, Bool, Int, Int>(at, choose); break;
            }
            // clang-format on
        }
    }

    // Sets a value from each of the block's heads, queries or keys. Spare entries repeat the last.
    template <class Int, class Value>
    ATTNSPEC_INLINE void list(Index number, const std::int32_t* items, Value of) const {
        const Index count = entries(shape(number));
        Int* out = value<Int>(number);
        fill(out + (count - 1) / kTile * kTile, Int(of(items[count - 1])));
        for (Index at = 0; at < count; ++at) out[at] = Int(of(items[at]));
    }

    // Computes the distance once for each diagonal, if both sides' positions go in the same even steps.
    // Returns whether they do.
    template <class Int>
    bool find_diagonals(Index number) {
        using Word = std::make_unsigned_t<Int>;
        has_diagonals_ = false;
        if (block_.rows < 2) return false;
        const Word* i = value<Word>(program_.code[number].operands[0]);
        const Word* j = value<Word>(program_.code[number].operands[1]);
        const Word step = j[1] - j[0];
        const Word first = i[0] - j[block_.rows - 1];
        Word uneven = 0;
        for (Index at = 1; at < block_.lanes; ++at) uneven |= i[at] - i[at - 1] - step;
        for (Index at = 1; at < block_.rows; ++at) uneven |= j[at] - j[at - 1] - step;
        if (uneven) return false;
        has_diagonals_ = true;
        Word* out = value<Word>(number);
        for (Index at = 0, count = rows(kByDiagonal) * kTile; at < count; ++at)
            out[at] = first + Word(at) * step;
        return true;
    }

    template <class Int>
    Places<Int> places(const Table& table, const Index* strides, const Index* indices, Shape as) const {
        Places<Int> result(table, strides, entries(as));
        for (Index axis = 0; axis < table.axes; ++axis) {
            const Shape actual = shape(indices[axis]);
            const Int* index = value<Int>(indices[axis]);
            if (actual == kOne) {
                result.add_to_all(axis, index[0]);
            } else if (actual == kByLane) {
                result.add_by_lane(axis, index);
            } else if (actual == kByRow && as == kByPair) {
                result.add_by_row(axis, index);
            } else {
                const Operand<Int> operand = read<Int>(indices[axis], as, 0);
                result.add_by_entry(axis, operand.data, operand.stride);
            }
        }
        return result;
    }

    template <class Int>
    void load_table(Index number) const {
        const Instruction& instruction = program_.code[number];
        const Table& table = problem_.tables[instruction.number];
        const Places<Int> at = places<Int>(table, table.strides, instruction.operands, shape(number));
        instruction.kind == kReal ? at.read_reals(value<float>(number), spare<float>(0))
                                  : at.read_integers(value<Int>(number));
    }

    // Sums the terms that go to one place before it goes to memory.
    const float* reduce(const float* terms, Shape to) const {
        if (to == kByPair) return terms;
        float* sums = spare<float>(1);
        const Index count = rows(kByPair);
        if (to == kByRow) {
            for (Index row = 0; row < count; ++row) {
                Floats sum = {};
                for (Index at = 0; at < kTile; at += kLanes) sum += load(terms + row * kTile + at);
                sums[row] = sum_lanes(sum);
            }
        } else if (to == kByDiagonal) {
            for (Index entry = 0; entry < entries(kByDiagonal); entry += kLanes) {
                // Row `row` has these diagonals from lane `row - shift` on.
                const Index shift = count - 1 - entry;
                Floats sum = {};
                for (Index row = std::max<Index>(shift - kLanes + 1, 0); row < std::min(count, shift + kTile);
                     ++row) {
                    const Words lane = Words(lane_numbers() + std::int32_t(row - shift));
                    sum += lane < std::uint32_t(kTile) ? load(terms + row * kTile + row - shift) : Floats{};
                }
                store(sums + entry, sum);
            }
        } else {
            Floats all = {};
            for (Index at = 0; at < kTile; at += kLanes) {
                Floats sum = {};
                for (Index row = 0; row < count; ++row) sum += load(terms + row * kTile + at);
                store(sums + at, sum);
                all += sum;
            }
            if (to == kOne) sums[0] = sum_lanes(all);
        }
        return sums;
    }

    template <class Int>
    void accumulate(Index number) const {
        const Instruction& instruction = program_.code[number];
        const Table& table = problem_.tables[instruction.number];
        const float* terms = reduce(value<float>(instruction.operands[0]), shape(number));
        places<Int>(table, table.grad_strides, instruction.operands + 1, shape(number))
            .add(terms, sums_[instruction.number], spare<float>(0));
    }

    const Problem& problem_;
    const Program& program_;
    char* const* sums_;
    const Index size_;  // of a register, in floats
    float* const registers_;
    const Across across_;
    Block block_ = {};
    bool has_diagonals_ = false;
    bool accumulates_ = false;
};
