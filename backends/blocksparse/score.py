"""Runs a score's program (`compiler/program.py`) for `blocksparse`, with a torch op for each instruction.

It works on one step of tiles at a time. Values broadcast, so one that depends on the query alone takes no
memory for each pair.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnspec.backends.blocksparse.tiles import TileStep
from attnspec.backends.interface import BoundScore, Problem, statistics_dtype
from attnspec.backends.score import token_vectors
from attnspec.compiler.batch import Ints
from attnspec.compiler.program import Instruction

_NAMED_AS_IN_TORCH = "add sub mul div abs floor lt le eq exp log sqrt tanh sigmoid erf"
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _NAMED_AS_IN_TORCH.split()},
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "distance": torch.sub,
    "min": torch.minimum,
    "max": torch.maximum,
    "select": torch.where,
    "pow": lambda a, b: a.pow(b if b.is_floating_point() else b.clamp(min=0)),
    # A processor traps on a division by 0, and on one of the least integer by -1.
    "floordiv": lambda a, b: torch.where(b == -1, -a, a // b.masked_fill((b == 0) | (b == -1), 1)),
    "mod": lambda a, b: a % b.masked_fill((b == 0) | (b == -1), 1),
    "tanh_slope": lambda x: (1 - x) * (1 + x),
    "chain": lambda gradient, slope: (gradient * slope).masked_fill_(gradient == 0, 0),
}


class Scorer:
    """Turns a step's products into scores in `forward`, and then their gradients back in `backward`."""

    def __init__(self, problem: Problem, score: BoundScore) -> None:
        work, q, _, _, scoring, _ = problem
        self._score = score
        self._program = score.program
        self._device = q.device
        integers = torch.int64 if score.program.wide else torch.int32
        self._dtypes = {"real": statistics_dtype(q.dtype), "int": integers, "bool": torch.bool}
        self._numbers = {"cap": scoring.softcap, "first": scoring.first_query}
        self._values: list[Any] = []  # the result of each instruction, for the present step
        vectors = token_vectors(work, score.program)

        def on_device(side: str, values: Ints) -> Tensor:
            key = Scorer, side, score.program, q.device
            return work.derive(key, lambda: torch.from_numpy(values).to(q.device, integers))

        self._query_vectors = on_device("query", vectors.queries)
        self._key_vectors = on_device("key", vectors.keys)

    def forward(self, step: TileStep, qk: Tensor) -> Tensor:
        """Returns the scores, shaped as `qk`. The caller may overwrite them."""
        self._values = []
        for instruction in self._program.instructions:
            if instruction.op == "gradient":
                break
            self._values.append(
                qk.view(step.shape) if instruction.op == "qk" else self._run(instruction, step)
            )
        scores = self._values[self._program.score]
        backward_reads_them = self._program.grad_qk is not None and not self._score.is_plain
        if scores.shape != step.shape or backward_reads_them:
            scores = scores.expand(step.shape).clone()
        return scores.reshape(qk.shape)

    def backward(self, step: TileStep, gradient: Tensor, totals: Mapping[str, Tensor]) -> Tensor:
        """Returns the gradient of `qk` from that of the scores, and adds the learned inputs' to `totals`."""
        values = self._values
        values.append(gradient.view(step.shape))
        for instruction in self._program.instructions[len(values) :]:
            if instruction.op == "accumulate":
                self._accumulate(instruction, totals[self._program.tables[int(instruction.number)]])
                values.append(None)
            else:
                values.append(self._run(instruction, step))
        assert self._program.grad_qk is not None
        return values[self._program.grad_qk].expand(step.shape).reshape(gradient.shape)

    def _run(self, instruction: Instruction, step: TileStep) -> Tensor:
        """Returns the instruction's result, which broadcasts to the step's shape."""
        op, kind, _, operands, number = instruction
        dtype = self._dtypes[kind]
        match op:
            case "constant" | "cap" | "first":
                # `torch.full` refuses a number that is too large for the dtype, so it is converted first.
                exact = torch.tensor(
                    self._numbers.get(op, number), dtype=torch.float64 if kind == "real" else None
                )
                return torch.full((1,) * 5, exact.to(dtype).item(), dtype=dtype, device=self._device)
            case "row":
                return step.batch_row.to(dtype)
            case "head":
                return step.head.to(dtype)
            case "query":
                return self._query_vectors[int(number)][step.query]
            case "key":
                return self._key_vectors[int(number)][step.key]
            case "real":
                return self._values[operands[0]].to(dtype)
            case "load":
                table = self._score.tables[int(number)]
                return table[self._indices(table, operands)].to(dtype)
        return _OPERATIONS[op](*(self._values[operand] for operand in operands))

    def _accumulate(self, instruction: Instruction, total: Tensor) -> None:
        """Adds each pair's term to the entry that it read. The operands are the term, then the indices."""
        if not total.numel():
            return
        term, *indices = instruction.operands
        entry: Any = sum(map(operator.mul, self._indices(total, indices), total.stride()))
        terms = self._values[term].sum_to_size(entry.shape)
        add_rows(total.view(-1), entry.flatten(), terms.flatten().to(total.dtype))

    def _indices(self, table: Tensor, operands: Sequence[int]) -> tuple[Tensor, ...]:
        """Returns the operands' values, clamped to the table: on a hidden pair they may be anything."""
        axes = zip(operands, table.shape, strict=True)
        return tuple(self._values[operand].clamp(0, size - 1).long() for operand, size in axes)


def add_rows(target: Tensor, rows: Tensor, terms: Tensor) -> None:
    """Adds to rows that may repeat, in a fixed order: each op is deterministic on its own device only."""
    terms = terms.view(*rows.shape, *target.shape[1:])
    if target.is_cpu:
        target.index_add_(0, rows, terms)
    else:
        target.index_put_((rows,), terms, accumulate=True)
