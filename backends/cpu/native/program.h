// A score's program and its tables, as backends/cpu/score.py packs them. compiler/program.py has the
// meaning.
#pragma once

#include <cstdint>

namespace attnspec {

using Index = std::int64_t;

constexpr Index kMaxAxes = 8;

// clang-format off
enum class Op : Index {
    kQk, kGradient, kConstant, kCap, kRow, kHead, kFirst, kQuery, kKey, kDistance, kLoad, kAccumulate, kReal, kCopy,
    kAdd, kSub, kMul, kMin, kMax, kPow, kAbs, kFloordiv, kMod, kDiv, kFloor, kExp, kLog, kSqrt, kTanh, kSigmoid,
    kTanhSlope, kChain, kLt, kLe, kEq, kAnd, kOr, kNot, kSelect,
};
// clang-format on
enum Kind : Index { kInt, kReal, kBool };
enum Shape : Index { kOne, kByLane, kByRow, kByDiagonal, kByPair };
enum Across { kQueriesAcross, kKeysAcross };  // the lanes; each has a program of its own

struct Instruction {
    Op op;
    Kind kind;
    Shape shape;
    Index result;  // a register
    union {
        Index number;
        double real;
    };
    Index operands[1 + kMaxAxes];  // earlier instructions
};

struct Program {
    const Instruction* code;
    Index count, forward_count, registers;
    Index score, grad_qk;  // instructions
    Index first_by_key;    // with keys across: the values before it hold for all of a query's keys
    Index score_is_qk, wide, hides;
};

struct Table {
    const char* data;
    Index dtype, axes, sizes[kMaxAxes], strides[kMaxAxes];

    // Its gradient, which starts at zero: null if that is not wanted, or is empty.
    char* sums;
    Index sum_size, sum_strides[kMaxAxes];
    Index by_row, by_head;  // whether no two batch rows, or no two KV heads, read the same entry
};

}  // namespace attnspec
