"""Gives a backend a call's score: the program that turns `q · k` into a logit, and the tables it reads.

The score covers the softcap, ALiBi and the file's `with score`. `compiler/score.py` compiles it to a
straight-line `Program`; this module describes the call's input tensors to that compiler, checks that no
pair which is seen indexes them out of range, and puts them on q's device. It is the one way in which a
backend comes by a score.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from attnspec.backends import upload
from attnspec.backends.interface import BoundScore, Scoring, statistics_dtype
from attnspec.backends.links import on_host
from attnspec.backends.rules import alibi_slopes
from attnspec.compiler import ir
from attnspec.compiler.batch import OWN_SLOT, Ints, TableNeeded, Tokens
from attnspec.compiler.inputs import InputAxes, covers_queries
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.program import Program
from attnspec.compiler.score import ALL_TOKENS, SLOPES, Compiled, TableSpec, compile_score, rule_out_faults
from attnspec.compiler.simplify.evaluate import on_tokens
from attnspec.compiler.simplify.forms import QUERIES_ONLY

INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64  # that a table may have

# The programs whose score is `qk` itself: for forward, and for backward.
_PLAIN = [
    compile_score(None, False, False, 1, 1, (), (("", 0, 1),), learned).program for learned in (None, ())
]


@dataclass(frozen=True, eq=False)
class TokenVectors:
    """The integers that a program reads of one token alone, computed once for a batch.

    Each is (vectors, tokens), with the batch's tokens in their order.
    """

    queries: Ints
    keys: Ints

    @property
    def nbytes(self) -> int:
        return self.queries.nbytes + self.keys.nbytes

    @cached_property
    def addresses(self) -> tuple[int, int]:
        return self.queries.ctypes.data, self.keys.ctypes.data


def bind(work: Workload, q: Tensor, scoring: Scoring, backward: bool = False) -> BoundScore:
    """Returns the call's score, with the instructions for its gradients too if `backward`.

    Raises if the score would on a pair that is seen, as at an index out of range.
    """
    score = scoring.score
    inputs = scoring.inputs
    if not (score or scoring.softcap or scoring.alibi):
        return BoundScore(_PLAIN[backward], (), scoring.scale, True)
    # Where the queries are not all the tokens, a table may have entries for them alone. No axis has size -1.
    queries = q.shape[2] if scoring.first_query or OWN_SLOT in work.batch.queries.values else -1
    described = tuple([_describe(name, x, score.axes[name], queries) for name, x in inputs.items() if score])
    learned = scoring.learned if backward else None
    compiled = compile_score(
        score,
        bool(scoring.softcap),
        scoring.alibi,
        len(q),
        work.batch.heads,
        described,
        work.extents,
        learned,
    )
    if compiled.faults:
        _check(compiled, work, q, scoring)
    return with_tables(compiled.program, inputs, q, scoring)


def with_tables(program: Program, inputs: Mapping[str, Tensor], q: Tensor, scoring: Scoring) -> BoundScore:
    """Returns a compiled program with the inputs that it reads, on q's device."""
    tables = [
        _slopes(q.shape[1], q.dtype, q.device).use() if name == SLOPES else _placed(inputs[name], q)
        for name in program.tables
    ]
    return BoundScore(program, tuple(tables), scoring.scale / (scoring.softcap or 1), program in _PLAIN)


def token_vectors(work: Workload, program: Program) -> TokenVectors:
    """Returns the program's vectors on the workload's tokens. They are computed once."""

    def evaluate(nodes: Sequence[ir.Expr], tokens: Tokens) -> Ints:
        vectors = [on_tokens(node, tokens, {}) for node in nodes]
        return np.array(vectors, np.int64).reshape(len(nodes), len(tokens))

    def make() -> TokenVectors:
        queries = evaluate(program.query_vectors, work.batch.queries)
        return TokenVectors(queries, evaluate(program.key_vectors, work.batch.keys))

    return work.derive((TokenVectors, program), make)


def zero_gradients(scoring: Scoring, q: Tensor) -> dict[str, Tensor]:
    """Returns a tensor of zeros for each learned input, to sum its gradient into.

    Few pairs read one entry of a dense bias. Any number may read one of another table, so that gets float64.
    """
    gradients = {}
    for name in scoring.learned:
        assert scoring.score
        is_dense = {"i"} in scoring.score.axes[name] and {"j"} in scoring.score.axes[name]
        dtype = statistics_dtype(q.dtype) if is_dense or q.device.type == "mps" else torch.float64
        gradients[name] = q.new_zeros(scoring.inputs[name].shape, dtype=dtype)
    return gradients


def table_shape(x: Tensor, axes: InputAxes, queries: int) -> tuple[int, ...]:
    """Returns an input's shape without the lengths that no program needs.

    An input that grows with each decoding step then finds the last step's program.
    """
    return tuple(
        [
            (QUERIES_ONLY if covers_queries(names, size, queries) else ALL_TOKENS)
            if names <= {"i", "j"}
            else size
            for names, size in zip(axes, x.shape, strict=True)
        ]
    )


def _describe(name: str, x: Tensor, axes: InputAxes, queries: int) -> TableSpec:
    """Returns what the compiler needs of an input: its shape, and for integers their range."""
    if x.is_floating_point():
        return TableSpec(name, table_shape(x, axes, queries), None)
    ends = torch.stack(x.aminmax()).tolist() if x.numel() else (0, 0)
    return TableSpec(name, table_shape(x, axes, queries), (int(ends[0]), int(ends[1])))


def _check(compiled: Compiled, work: Workload, q: Tensor, scoring: Scoring) -> None:
    """Raises if the score has a fault on a pair that the workload lists."""
    assert scoring.score
    if compiled not in work.checked:
        tables = {name: scoring.inputs[name].numpy(force=True) for name in compiled.fault_tables}
        where = tables, scoring.first_query, scoring.score.layer_number
        try:
            rule_out_faults(compiled, work, *where)
        except TableNeeded:  # some pair would raise, if the call's links lead to it
            return rule_out_faults(compiled, Workload(work.layer, on_host(work, q, scoring)), *where)
        if not tables:
            work.checked.add(compiled)


def _placed(x: Tensor, q: Tensor) -> Tensor:
    """Returns an input as kernels read it: on q's device, with no empty axis."""
    x = x.detach() if x.numel() else x.new_zeros([max(size, 1) for size in x.shape])
    if x.is_floating_point():
        return x
    # Kernels read these as they are, so that no step has to go through a whole table.
    x = x.view(torch.uint8) if x.dtype == torch.bool else x
    return upload.to_device(x, q.device, x.dtype if x.dtype in INTEGERS else torch.int64)


@cache
def _slopes(heads: int, dtype: torch.dtype, device: torch.device) -> upload.Table:
    return upload.Table(torch.from_numpy(alibi_slopes(heads)).to(statistics_dtype(dtype)), device)
