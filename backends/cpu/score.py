"""Packs a score's program and its tables into the C structs of native/problem.h, for the `cpu` kernel.

The kernel interprets a program (`compiler/program.py`) on a block of pairs, whose vector lanes hold
either queries or, in decoding, keys. So each program is packed in both forms, and each of its values is
given a register.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.interface import BoundScore
from attnspec.backends.score import INTEGERS
from attnspec.compiler.batch import Ints
from attnspec.compiler.inputs import InputAxes
from attnspec.compiler.program import Builder, Instruction, Program, Varies

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

_OPS = """
    qk gradient constant cap row head first query key distance load accumulate real copy
    add sub mul min max pow abs floordiv mod div floor exp log sqrt tanh sigmoid erf
    tanh_slope chain lt le eq and or not select
""".split()  # noqa: SIM905
_KINDS = "int", "real", "bool"
_MAX_AXES = 8
_BY_LANE, _BY_ROW = Varies.QUERY, Varies.KEY  # as they are with queries across the lanes


class NativeProgram:
    """`address` points at a `Program` struct for each `Across`, which are valid while this object lives."""

    def __init__(self, program: Program) -> None:
        self._code: list[Ints] = []
        headers = [
            self._header(program, keys_across=False),
            self._header(_keys_across(program), keys_across=True),
        ]
        self._headers = np.array(headers, np.int64)
        self.address = self._headers.ctypes.data

    def _header(self, program: Program, keys_across: bool) -> list[int]:
        code, score, grad_qk = _with_own_results(program)
        lasting = [*takewhile(lambda instruction: keys_across and not _is_by_lane(instruction), code)]
        registers = _allocate(code, kept={score, grad_qk, *range(len(lasting))})
        words = np.zeros((len(code), 6 + _MAX_AXES), np.int64)
        for row, (op, kind, varies, operands, number), register in zip(words, code, registers, strict=True):
            bits = np.float64(number).view(np.int64) if (op, kind) == ("constant", "real") else number
            row[: 5 + len(operands)] = _OPS.index(op), _KINDS.index(kind), varies, register, bits, *operands
        self._code.append(words)
        counts = len(code), _forward_count(code), max(registers) + 1
        flags = {instruction.op for instruction in code} <= {"qk", "gradient"}, program.wide, program.hides
        return [words.ctypes.data, *counts, score, grad_qk, len(lasting), *flags]


native_program = lru_cache(maxsize=4096)(NativeProgram)


class NativeTables:
    """`address` points at a `Table` struct for each, which are valid while this object lives."""

    def __init__(self, score: BoundScore, sums: Mapping[str, Tensor], axes: Mapping[str, InputAxes]) -> None:
        self._tables = [x.float() if x.dtype == torch.float64 else x.resolve_neg() for x in score.tables]
        words: list[int] = []
        for name, table in zip(score.program.tables, self._tables, strict=True):
            unused = (0,) * (_MAX_AXES - table.ndim)
            words += (
                table.data_ptr(),
                DTYPES[table.dtype] if table.dtype in DTYPES else INTEGERS.index(table.dtype),
                table.ndim,
            )
            words += *table.shape, *unused, *table.stride(), *unused
            if (total := sums.get(name)) is None or not total.numel():
                words += (0,) * (4 + _MAX_AXES)
                continue
            apart = [names for names, size in zip(axes[name], table.shape, strict=True) if size > 1]
            words += total.data_ptr(), total.element_size(), *total.stride(), *unused
            words += {"b"} in apart, {"h"} in apart
        self._words = array("q", words)
        self.address = self._words.buffer_info()[0]


def _forward_count(code: Sequence[Instruction]) -> int:
    """Returns how many instructions come before those of backward."""
    return [*(instruction.op for instruction in code), "gradient"].index("gradient")


def _is_by_lane(instruction: Instruction) -> bool:
    return instruction.varies in (_BY_LANE, Varies.PAIR)


def _keys_across(program: Program) -> Program:
    """Returns the program for keys across the lanes and a row for each head. What no key changes comes
    first.
    """
    code = Builder()
    shapes = {
        "key": _BY_LANE,
        "head": _BY_ROW,
        "query": Varies.NEVER,
        "qk": Varies.PAIR,
        "gradient": Varies.PAIR,
    }
    old, forward = program.instructions, _forward_count(program.instructions)
    places: dict[int, int] = {}
    by_key = [place >= forward or instruction.varies > Varies.QUERY for place, instruction in enumerate(old)]
    for place in sorted(range(len(old)), key=by_key.__getitem__):
        op, kind, _, operands, number = old[place]
        new = [places[operand] for operand in operands]
        varies = code.joined(new[1:]) if op == "accumulate" else shapes.get(op)
        places[place] = code.emit(
            "sub" if op == "distance" else op, *new, kind=kind, varies=varies, number=number
        )
    grad_qk = None if program.grad_qk is None else places[program.grad_qk]
    return replace(
        program, instructions=tuple(code.instructions), score=places[program.score], grad_qk=grad_qk
    )


def _with_own_results(program: Program) -> tuple[list[Instruction], int, int]:
    """Returns the instructions and the places of the score and of `qk`'s gradient, copied where needed.

    The kernel takes both results for each pair, and writes over the scores before backward goes on.
    """
    code, score, grad_qk = list(program.instructions), program.score, program.grad_qk
    if code[score].varies != Varies.PAIR or any(score in instruction.operands for instruction in code):
        end = _forward_count(code)
        code = [
            instruction._replace(operands=tuple(x + (x >= end) for x in instruction.operands))
            for instruction in code
        ]
        code.insert(end, Instruction("copy", "real", Varies.PAIR, (score,)))
        score, grad_qk = end, None if grad_qk is None else grad_qk + (grad_qk >= end)
    if grad_qk is not None and code[grad_qk].varies != Varies.PAIR:
        code.append(Instruction("copy", "real", Varies.PAIR, (grad_qk,)))
        grad_qk = len(code) - 1
    return code, score, score if grad_qk is None else grad_qk


def _allocate(code: list[Instruction], kept: set[int]) -> list[int]:
    """A register for each value; `qk` has the first. A result may overwrite an operand of its layout."""
    last_use = {operand: place for place, instruction in enumerate(code) for operand in instruction.operands}
    free: dict[tuple[Varies, bool], list[int]] = defaultdict(list)
    registers: list[int] = []
    count = 1
    for place, instruction in enumerate(code):
        for operand in {x for x in instruction.operands if last_use[x] == place} - kept:
            free[code[operand].varies, code[operand].kind == "int"].append(registers[operand])
        pool = free[instruction.varies, instruction.kind == "int"]
        if instruction.op in ("qk", "accumulate"):
            registers.append(0)
        elif pool:
            registers.append(pool.pop())
        else:
            registers.append(count)
            count += 1
    return registers
