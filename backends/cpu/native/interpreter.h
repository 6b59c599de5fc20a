// Runs a score's program on a block of pairs, one instruction at a time over all of them.
//
// Every value is some rows of kTile. One that varies with the query alone is a single row, one that varies
// with the key alone has an entry a key, and one that varies with the distance has an entry a diagonal. So
// only what varies with the pair is computed for each pair.

// A tile's queries across the lanes, with a row for each key. Or one query, with its keys across the lanes.
struct Block {
    Index batch_row, head;
    const std::int32_t *queries, *keys;  // tokens
    Index query_count, key_count;
    bool keys_across;
};

class Interpreter {
  public:
    // `sums` has the gradient of each table, for backward.
    Interpreter(const Problem& problem, Scratch& scratch, char* const* sums = nullptr)
        : problem_(problem),
          program_(*problem.program),
          sums_(sums),
          size_(kStep * kTile * (program_.wide ? 2 : 1) + kMargin),
          registers_(scratch.registers.reserve((program_.registers + kSpare) * size_ + kMargin) + kMargin) {}

    bool hides() const { return program_.hides; }

    // The caller fills `dots` before `forward`, and `grads` between it and `backward`.
    float* dots() const { return registers_; }
    float* grads() const { return value<float>(program_.forward_count); }

    // The scores, which the caller may overwrite.
    ATTNSPEC_INLINE float* forward(const Block& block) {
        if (program_.score_is_qk) return dots();
        block_ = block;
        const Varies of_key = block.keys_across ? kPair : kKey;
        shapes_[kQuery] = block.keys_across ? kNever : kQuery, shapes_[kKey] = of_key;
        run(0, program_.forward_count);
        return value<float>(program_.score);
    }

    // The gradient of the scaled products. Only with `accumulates` does it add to the tables' gradients.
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
        return reinterpret_cast<T*>(registers_ + (program_.registers + number) * size_);
    }
    Varies shape(Index number) const { return shapes_[program_.code[number].varies]; }

    Index entries(Varies shape) const {
        switch (shape) {
            case kNever:
                return 1;
            case kQuery:
                return block_.query_count;
            case kKey:
                return block_.key_count;
            case kDistance:
                return block_.key_count + kTile - 1;
            default:
                return block_.key_count * (block_.keys_across ? 1 : kTile);
        }
    }
    Index rows(Varies shape) const { return (entries(shape) + kTile - 1) / kTile; }

    // A value as an instruction of shape `as` reads it.
    template <class T>
    ATTNSPEC_INLINE Operand<T> read(Index number, Varies as, Index spare_number) const {
        const T* data = value<T>(number);
        const Varies own = shape(number);
        if (own == as) return {data, kTile};
        if (own == kDistance) return {data + block_.key_count - 1, -1};
        if (own != kKey) return {data, 0};
        T* spread = spare<T>(spare_number);
        for (Index key = 0; key < block_.key_count; ++key) fill(spread + key * kTile, data[key]);
        return {spread, kTile};
    }

    // Applies `f` to single values, in loops that the compiler vectorises, or else to vectors of floats.
    template <class Out, class... In, class F>
    ATTNSPEC_INLINE void map(Index number, F f) const {
        apply<Out, In...>(number, f, std::index_sequence_for<In...>());
    }

    template <class Out, class... In, class F, size_t... kAt>
    ATTNSPEC_INLINE void apply(Index number, F f, std::index_sequence<kAt...>) const {
        constexpr bool kVectorised = std::is_same_v<Out, Floats>;
        using Result = std::conditional_t<kVectorised, float, Out>;
        const Varies as = shape(number);
        const std::tuple in{read<In>(program_.code[number].operands[kAt], as, kAt)...};
        Result* out = value<Result>(number);
        for (Index row = 0, count = rows(as); row < count; ++row, out += kTile) {
            if constexpr (kVectorised) {
                ATTNSPEC_UNROLL
                for (Index at = 0; at < kTile; at += kLanes)
                    store(out + at, f(load(std::get<kAt>(in).data + row * std::get<kAt>(in).stride + at)...));
            } else {
                ATTNSPEC_INDEPENDENT
                for (Index at = 0; at < kTile; ++at)
                    out[at] = Out(f(std::get<kAt>(in).data[row * std::get<kAt>(in).stride + at]...));
            }
        }
    }

    void run(Index from, Index to) {
        program_.wide ? run<std::int64_t>(from, to) : run<std::int32_t>(from, to);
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
        for (Index at = from; at < to; ++at) {
            const Instruction& instruction = program_.code[at];
            const bool is_real = instruction.kind == kReal;
            const auto unary = [&](auto f) { map<Floats, float>(at, f); };
            const auto binary = [&](auto f) { map<Floats, float, float>(at, f); };
            const auto integers = [&](auto f) { map<Int, Int, Int>(at, f); };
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
                case Op::kHead: fill(value<Int>(at), Int(block_.head)); break;
                case Op::kFirst: fill(value<Int>(at), Int(problem_.first_query)); break;
                case Op::kQuery: case Op::kKey: read_tokens<Int>(at); break;
                case Op::kDistance: if (!find_diagonals<Int>(at)) map<Word, Word, Word>(at, [=](Word a, Word b) { return a - b; }); break;
                case Op::kLoad: load_table<Int>(at); break;
                case Op::kAccumulate: if (accumulates_) accumulate<Int>(at); break;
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
                case Op::kFloordiv: integers([=](Int a, Int b) { return floor_quotient(a, b); }); break;
                case Op::kMod: integers([=](Int a, Int b) { return Word(a) - Word(floor_quotient(a, b)) * Word(b); }); break;
                case Op::kDiv: binary([=](Floats a, Floats b) { return a / b; }); break;
                case Op::kFloor: unary([=](Floats a) { return round_down(a); }); break;
                case Op::kExp: unary([=](Floats a) { return full_exponential(a); }); break;
                case Op::kLog: unary([=](Floats a) { return logarithm(a); }); break;
                case Op::kSqrt: unary([=](Floats a) { return square_root(a); }); break;
                case Op::kTanh: unary([=](Floats a) { return tanh(a); }); break;
                case Op::kSigmoid: unary([=](Floats a) { return sigmoid(a); }); break;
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

    // Spare entries repeat the last token.
    template <class Int>
    void read_tokens(Index number) const {
        const Instruction& instruction = program_.code[number];
        const bool of_query = instruction.op == Op::kQuery;
        const Index* vector = (of_query ? problem_.query_vectors : problem_.key_vectors) +
                              instruction.number * (of_query ? problem_.query_tokens : problem_.key_tokens);
        const std::int32_t* tokens = of_query ? block_.queries : block_.keys;
        const Index count = of_query ? block_.query_count : block_.key_count;
        Int* out = value<Int>(number);
        fill(out + (count - 1) / kTile * kTile, Int(vector[tokens[count - 1]]));
        for (Index at = 0; at < count; ++at) out[at] = Int(vector[tokens[at]]);
    }

    // Where both sides' positions go in the same even steps, pairs on a diagonal have one distance.
    template <class Int>
    bool find_diagonals(Index number) {
        using Word = std::make_unsigned_t<Int>;
        shapes_[kDistance] = kPair;
        if (block_.keys_across || block_.key_count < 2) return false;
        const Word *i = value<Word>(program_.code[number].operands[0]),
                   *j = value<Word>(program_.code[number].operands[1]);
        const Word step = j[1] - j[0], first = i[0] - j[block_.key_count - 1];
        Word uneven = 0;
        for (Index at = 1; at < block_.query_count; ++at) uneven |= i[at] - i[at - 1] - step;
        for (Index at = 1; at < block_.key_count; ++at) uneven |= j[at] - j[at - 1] - step;
        if (uneven) return false;
        shapes_[kDistance] = kDistance;
        Word* out = value<Word>(number);
        for (Index at = 0, count = rows(kDistance) * kTile; at < count; ++at)
            out[at] = first + Word(at) * step;
        return true;
    }

    template <class Int>
    Places<Int> places(const Table& table, const Index* strides, const Index* indices, Varies as) const {
        Places<Int> found(table, strides, entries(as));
        for (Index axis = 0; axis < table.axes; ++axis) {
            const Varies own = shape(indices[axis]);
            const Int* index = value<Int>(indices[axis]);
            if (own == kNever) {
                found.add_to_all(axis, index[0]);
            } else if (own == kQuery) {
                found.add_by_lane(axis, index);
            } else if (own == kKey && as == kPair) {
                found.add_by_row(axis, index);
            } else {
                const Operand<Int> each = read<Int>(indices[axis], as, 0);
                found.add_by_entry(axis, each.data, each.stride);
            }
        }
        return found;
    }

    template <class Int>
    void load_table(Index number) const {
        const Instruction& instruction = program_.code[number];
        const Table& table = problem_.tables[instruction.number];
        const Places<Int> at = places<Int>(table, table.strides, instruction.operands, shape(number));
        instruction.kind == kReal ? at.read_reals(value<float>(number), spare<float>(0))
                                  : at.gather(value<Int>(number));
    }

    // Sums the terms that go to one place before it goes to memory.
    const float* reduce(const float* terms, Varies to) const {
        if (to == kPair) return terms;
        float* sums = spare<float>(1);
        const Index count = rows(kPair);
        if (to == kKey) {
            for (Index key = 0; key < count; ++key) {
                Floats sum = {};
                for (Index at = 0; at < kTile; at += kLanes) sum += load(terms + key * kTile + at);
                sums[key] = sum_lanes(sum);
            }
        } else if (to == kDistance) {
            for (Index entry = 0; entry < entries(kDistance); entry += kLanes) {
                // Key `key` has these diagonals from lane `key - shift` on.
                const Index shift = count - 1 - entry;
                Floats sum = {};
                for (Index key = std::max<Index>(shift - kLanes + 1, 0); key < std::min(count, shift + kTile);
                     ++key) {
                    const Words lane = Words(lane_numbers() + std::int32_t(key - shift));
                    sum += lane < std::uint32_t(kTile) ? load(terms + key * kTile + key - shift) : Floats{};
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
            if (to == kNever) sums[0] = sum_lanes(all);
        }
        return sums;
    }

    template <class Int>
    void accumulate(Index number) const {
        const Instruction& instruction = program_.code[number];
        const Table& table = problem_.tables[instruction.number];
        const float* terms = reduce(value<float>(instruction.operands[0]), shape(number));
        places<Int>(table, table.sum_strides, instruction.operands + 1, shape(number))
            .add(terms, sums_[instruction.number], spare<float>(0));
    }

    const Problem& problem_;
    const Program& program_;
    char* const* sums_;
    const Index size_;  // of a register, in floats
    float* const registers_;
    Block block_;
    Varies shapes_[5] = {kNever, kQuery, kKey, kPair, kPair};  // what each kind of value is in this block
    bool accumulates_ = false;
};
