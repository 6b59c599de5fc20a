"""Runs one launch of a decoded kernel, and says what went wrong in it."""

import ctypes
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tests.simulator import library
from tests.simulator.decode import Program, Statement

_SCALAR_TYPES = {"fp16": "f2", "fp32": "f4", "fp64": "f8", "i1": "?", "u1": "?"}
_SCALAR_TYPES |= {f"{sign}{8 * size}": f"{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)}
_HAZARD_NAMES = [*library.enum("Hazard")]
_HAZARDS = {
    "read_after_write": "it reads what another {} wrote, with nothing to order them",
    "write_after_read": "it overwrites what another {} read, with nothing to order them",
    "write_after_write": "it overwrites what another {} wrote, with nothing to order them",
    "in_flight": "it touches the target of an asynchronous copy that has not been waited for",
    "overwritten": "what it reads has changed under it",
    "undefined": "it branches on, addresses with or stores a value that is undefined",
}
# `Record` in memory.h
_RECORD = np.dtype(
    [(name, "i8") for name in ("runs", "hazard", "other", "between_blocks", "block", "thread")]
)


class KernelError(RuntimeError):
    """The kernel did something that a GPU refuses, or whose result it does not define."""


class Argument(NamedTuple):
    value: Any
    kind: str  # Triton's name for its type, such as "i32" or "*bf16"

    @property
    def is_tensor(self) -> bool:
        return self.kind.startswith("*")

    def __bytes__(self) -> bytes:
        if self.is_tensor:
            return np.uint64(self.value.data_ptr()).tobytes()
        with np.errstate(over="ignore"):  # a large double becomes an infinite float
            return np.array(self.value, _SCALAR_TYPES[self.kind]).tobytes()


def run_time_arguments(values: Iterable[Any], kinds: Iterable[Any]) -> Iterator[Argument]:
    """Yields the arguments that the kernel was not compiled for, with tuples flattened."""
    for value, kind in zip(values, kinds, strict=True):
        if isinstance(kind, tuple):
            yield from run_time_arguments(value, kind)
        elif kind != "constexpr":
            yield Argument(value, kind)


class Hazard(NamedTuple):
    """A race, or the use of an undefined value. `earlier` is the other access of a race."""

    message: str
    statement: Statement
    earlier: Statement


class _NativeLaunch(ctypes.Structure):
    """`Launch` in machine.cpp."""

    _fields_ = (
        ("arrays", ctypes.c_void_p * 6),
        ("numbers", ctypes.c_int64 * 11),
        ("fault_at_block_thread", ctypes.c_int64 * 3),
        ("fault", ctypes.c_char * 256),
    )


@dataclass
class Launch:
    name: str
    program: Program
    grid: tuple[int, int, int]
    warps: int
    shared_bytes: int
    arguments: list[Argument]
    storages: set[torch.UntypedStorage]  # all the global memory that it may touch

    def run(self, order: np.random.Generator, most_steps: int) -> tuple[list[Statement], list[Hazard]]:
        """Runs the blocks in a random order. Returns the statements that ran, and their hazards."""
        if min(self.grid) < 0 or self.grid[0] >= 2**31 or max(self.grid[1:]) >= 2**16:
            raise KernelError(f"{self.name} has the grid {self.grid}, which is past CUDA's limits")
        program = self.program
        constants = self._constants()
        ranges = np.array([(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in self.storages], np.uint64)
        blocks = order.permutation(math.prod(self.grid))
        reverses_warps = order.random() < 0.5
        records = np.zeros(len(program.code), _RECORD)

        arrays = program.code, program.operands, constants, ranges, blocks, records
        counts = len(constants), program.registers, len(ranges), len(blocks)
        numbers = *counts, *self.grid, self.warps, self.shared_bytes, reverses_warps, most_steps
        native = _NativeLaunch(tuple(array.ctypes.data for array in arrays), numbers)
        if library.load().run(ctypes.byref(native)):
            problem = native.fault.decode()
            if address := re.search(r"bounds.* at (\w+)", problem):
                problem += _place_in_nearest(int(address[1], 0), ranges)
            raise KernelError(self._message(problem, *native.fault_at_block_thread))

        ran = [program.statements[at] for at in np.flatnonzero(records["runs"])]
        return ran, [self._hazard(at, records[at]) for at in np.flatnonzero(records["hazard"])]

    def _constants(self) -> np.ndarray:
        packed = [*map(bytes, self.arguments)]
        packed += [bytes(8)] * 2  # Triton adds two pointers to scratch memory
        if [*map(len, packed)] != [*self.program.parameters.values()]:
            raise KernelError(f"{self.name} was given other arguments than its PTX takes")
        constants = self.program.constants.copy()
        for register, value in zip(self.program.parameters, packed, strict=True):
            constants[register] = int.from_bytes(value, "little")
        return constants

    def _hazard(self, at: int, record: np.void) -> Hazard:
        problem = _HAZARDS[_HAZARD_NAMES[record["hazard"]]]
        problem = problem.format("block" if record["between_blocks"] else "warp")
        message = self._message(problem, at, record["block"], record["thread"])
        earlier = self.program.statements[record["other"]]
        if record["other"] != at:
            message += f"\n  after {earlier}"
        return Hazard(message, self.program.statements[at], earlier)

    def _message(self, problem: str, at: int, block: int, thread: int) -> str:
        return f"{self.name}, block {block}, thread {thread}: {problem}\n  at {self.program.statements[at]}"


def _place_in_nearest(address: int, ranges: np.ndarray) -> str:
    start, stop = min(ranges.tolist(), key=lambda ends: max(ends[0] - address, address - ends[1]))
    return f", which is byte {address - start:,} of a storage of {stop - start:,}"
