"""A score's program and tables in the memory layout of native/program.h."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.score import BoundScore
from attnspec.compiler.layout import InputAxes
from attnspec.compiler.score.program import Instruction, Program, Varies

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

_OPS = """
    qk gradient constant cap row head first query key distance load accumulate real copy
    add sub mul min max pow abs floordiv mod div floor exp log sqrt tanh sigmoid
    tanh_slope chain lt le eq and or not select
""".split()  # noqa: SIM905
_KINDS = "int", "real", "bool"
_MAX_AXES = 8


class NativeProgram:
    """`address` points at a `Program` struct, which is valid while this object lives."""

    def __init__(self, program: Program) -> None:
        code, score, grad_qk = _with_own_results(program)
        registers = _allocate(code, kept={score, grad_qk})
        self._code = np.zeros((len(code), 6 + _MAX_AXES), np.int64)
        for words, (op, kind, varies, operands, number), register in zip(
            self._code, code, registers, strict=True
        ):
            bits = np.float64(number).view(np.int64) if (op, kind) == ("constant", "real") else number
            words[: 5 + len(operands)] = _OPS.index(op), _KINDS.index(kind), varies, register, bits, *operands
        ops = [each.op for each in code]
        counts = len(code), [*ops, "gradient"].index("gradient"), max(registers) + 1
        flags = set(ops) <= {"qk", "gradient"}, program.wide, program.hides
        self._header = np.array([self._code.ctypes.data, *counts, score, grad_qk, *flags], np.int64)
        self.address = self._header.ctypes.data


native_program = lru_cache(maxsize=4096)(NativeProgram)


class NativeTables:
    """`address` points at a `Table` struct for each, which are valid while this object lives."""

    def __init__(self, score: BoundScore, sums: Mapping[str, Tensor], axes: Mapping[str, InputAxes]) -> None:
        self._tables = [x.float() if x.dtype == torch.float64 else x.resolve_neg() for x in score.tables]
        words: list[int] = []
        for name, table in zip(score.program.tables, self._tables, strict=True):
            unused = (0,) * (_MAX_AXES - table.ndim)
            words += table.data_ptr(), DTYPES.get(table.dtype, 0), table.ndim
            words += *table.shape, *unused, *table.stride(), *unused
            if (total := sums.get(name)) is None or not total.numel():
                words += (0,) * (4 + _MAX_AXES)
                continue
            apart = [names for names, size in zip(axes[name], table.shape, strict=True) if size > 1]
            words += total.data_ptr(), total.element_size(), *total.stride(), *unused
            words += {"b"} in apart, {"h"} in apart
        self._words = array("q", words)
        self.address = self._words.buffer_info()[0]


def _with_own_results(program: Program) -> tuple[list[Instruction], int, int]:
    """The kernel takes both results for each pair, and writes over the scores before backward goes on."""
    code, score, grad_qk = list(program.instructions), program.score, program.grad_qk
    if code[score].varies != Varies.PAIR or any(score in each.operands for each in code):
        end = [*(each.op for each in code), "gradient"].index("gradient")
        code = [each._replace(operands=tuple(x + (x >= end) for x in each.operands)) for each in code]
        code.insert(end, Instruction("copy", "real", Varies.PAIR, (score,)))
        score, grad_qk = end, None if grad_qk is None else grad_qk + (grad_qk >= end)
    if grad_qk is not None and code[grad_qk].varies != Varies.PAIR:
        code.append(Instruction("copy", "real", Varies.PAIR, (grad_qk,)))
        grad_qk = len(code) - 1
    return code, score, score if grad_qk is None else grad_qk


def _allocate(code: list[Instruction], kept: set[int]) -> list[int]:
    """A register for each value; `qk` has the first. A result may overwrite an operand of its layout."""
    last_use = {operand: place for place, each in enumerate(code) for operand in each.operands}
    free: dict[tuple[Varies, bool], list[int]] = defaultdict(list)
    registers: list[int] = []
    count = 1
    for place, each in enumerate(code):
        for operand in {x for x in each.operands if last_use[x] == place} - kept:
            free[code[operand].varies, code[operand].kind == "int"].append(registers[operand])
        pool = free[each.varies, each.kind == "int"]
        if each.op in ("qk", "accumulate"):
            registers.append(0)
        elif pool:
            registers.append(pool.pop())
        else:
            registers.append(count)
            count += 1
    return registers
