"""Runs a score's program (`compiler/program.py`) for the `blocksparse` backend, with a torch op for
each instruction.

It works on one step of tiles at a time. Values broadcast, so one that depends on the query alone takes no
memory for each pair.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnspec.backends.blocksparse.tiles import Step
from attnspec.backends.interface import BoundScore, Scoring
from attnspec.backends.score import token_vectors
from attnspec.compiler.batch import Ints
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.program import Instruction

_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in "add sub mul div abs floor lt le eq".split()},  # noqa: SIM905
    **{name: getattr(torch, name) for name in ("exp", "log", "sqrt", "tanh", "sigmoid")},
    **{name: getattr(torch, f"logical_{name}") for name in ("and", "or", "not")},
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

    def __init__(self, work: Workload, score: BoundScore, scoring: Scoring, like: Tensor) -> None:
        """`like` has the device and the dtype to compute in."""
        self._score, self._dtype, self._device = score, like.dtype, like.device
        self._integers = torch.int64 if score.program.wide else torch.int32
        self._numbers = {"cap": scoring.softcap, "first": scoring.first_query}
        self._values: list[Any] = []
        vectors = token_vectors(work, score.program)

        def on_device(side: str, values: Ints) -> Tensor:
            key = Scorer, side, score.program, like.device
            return work.derive(key, lambda: torch.from_numpy(values).to(like.device, self._integers))

        self._queries, self._keys = on_device("query", vectors.queries), on_device("key", vectors.keys)

    def forward(self, step: Step, qk: Tensor) -> Tensor:
        """The scores, shaped as `qk`. The caller may overwrite them."""
        program = self._score.program
        self._values = []
        for instruction in program.instructions:
            if instruction.op == "gradient":
                break
            self._values.append(
                qk.view(step.shape) if instruction.op == "qk" else self._run(instruction, step)
            )
        scores = self._values[program.score]
        if scores.shape != step.shape or (program.grad_qk is not None and not self._score.is_plain):
            scores = scores.expand(step.shape).clone()
        return scores.reshape(qk.shape)

    def backward(self, step: Step, gradient: Tensor, add: Callable[[str, Tensor, Tensor], None]) -> Tensor:
        """The gradient of the scaled products. `add` takes a table's name, places in it, and terms."""
        program, values = self._score.program, self._values
        values.append(gradient.view(step.shape))
        for instruction in program.instructions[len(values) :]:
            if instruction.op == "accumulate":
                place = self._place(self._score.tables[int(instruction.number)], instruction.operands[1:])
                terms = values[instruction.operands[0]].sum_to_size(place.shape)
                add(program.tables[int(instruction.number)], place.flatten(), terms.flatten())
            values.append(None if instruction.op == "accumulate" else self._run(instruction, step))
        assert program.grad_qk is not None
        return values[program.grad_qk].expand(step.shape).reshape(gradient.shape)

    def _run(self, instruction: Instruction, step: Step) -> Tensor:
        op, kind, _, operands, number = instruction
        dtype = {"real": self._dtype, "int": self._integers, "bool": torch.bool}[kind]
        match op:
            case "constant" | "cap" | "first":
                exact = torch.tensor(
                    self._numbers.get(op, number), dtype=torch.float64 if kind == "real" else None
                )
                return torch.full((1,) * 5, exact.to(dtype).item(), dtype=dtype, device=self._device)
            case "row" | "head":
                return (step.batch_row if op == "row" else step.head).to(dtype)
            case "query":
                return self._queries[int(number)][step.query_token]
            case "key":
                return self._keys[int(number)][step.key_token]
            case "real":
                return self._values[operands[0]].to(dtype)
            case "load":
                table = self._score.tables[int(number)]
                return table[tuple(self._clamped(table, operands))].to(dtype)
        return _OPERATIONS[op](*(self._values[each] for each in operands))

    def _clamped(self, table: Tensor, indices: Sequence[int]) -> list[Tensor]:
        return [
            self._values[x].clamp(0, size - 1).long() for x, size in zip(indices, table.shape, strict=True)
        ]

    def _place(self, table: Tensor, indices: Sequence[int]) -> Tensor:
        place: Any = 0
        for index, size in zip(self._clamped(table, indices), table.shape, strict=True):
            place = place * size + index
        return place
