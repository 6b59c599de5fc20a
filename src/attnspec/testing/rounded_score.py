"""Evaluates a `with score` as rounding may change it, so that `tolerance.py` can allow for that.

A **step** is a node of the score's expression. `HeadScore.rounded` rounds every step, as a plain kernel
would. `HeadScore.spread` finds the range of each pair's score by evaluating it in several **trials** at once.
In each, every step is pushed up or down as far as rounding could move it. The same goes for the score's
slopes by `qk` and by each floating input, which the gradients need.

The trials follow the bits of a step's number, so that any two steps go the same way in one trial and opposite
ways in another. Their errors then cannot hide each other. Leaving out one bit that is always 0:

    trial    first   bit 0   bit 1   not bit 0   not bit 1   last
    step 0   exact     +       +         -           -       exact
    step 1   exact     -       +         +           -       exact
    step 2   exact     +       -         -           +       exact

In the last trial, a sum that the others push to both sides of zero is just zero, where a pole may lie.
A test on real numbers is **doubtful** on a pair if rounding may decide it. The trials are repeated for each
combination of outcomes of a pair's doubtful tests.

This extends the reference's walk over the expression as written, and shares nothing with `compiler/score.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.reference.attention import Attention
from attnspec.backends.reference.mask import OPERATORS
from attnspec.backends.reference.score import ScoreBlock
from attnspec.backends.rules import alibi_slopes
from attnspec.compiler import ir
from attnspec.compiler.batch import Bools, Ints, Tokens
from attnspec.compiler.rewriting import as_evaluated
from attnspec.testing.subject import Floats

_PAIRS_AT_ONCE = 2**15
_ULPS = 2  # how far one step is pushed, in units in the last place
_MOST_DOUBTS = 6  # this many doubtful tests on one pair are tried in every combination
_ALL_PAIRS = np.ones((), bool)  # as the reference's `reached`: every branch is evaluated on every pair

Rounding = Callable[[ir.Expr, Floats], Floats]  # from a step and its exact result to what it gives


class Spread(NamedTuple):
    """A number for each pair, and its range. Each is (batch, queries, keys), and 0 on hidden pairs."""

    value: Tensor
    low: Tensor
    high: Tensor


class ScorePath(NamedTuple):
    """The way from a score down to one use of `qk` or of a floating input, with the score's slope by it."""

    input: str | None  # None for `qk`
    entry: Tensor  # the one that each pair reads, in the flattened input
    slope: Spread


class ScoreSpreads(NamedTuple):
    """A score on each pair of one head, and all its paths."""

    score: Spread
    paths: list[ScorePath]


@dataclass(frozen=True)
class HeadScore:
    """One head's whole score: its softcap, ALiBi and `with score`. Its `dots` are the scaled q·k."""

    attention: Attention
    head: int
    seen: Bools  # (batch or 1, queries, keys)
    with_paths: bool  # only gradients need them

    def rounded(self, dots: Tensor, dtype: torch.dtype) -> ScoreSpreads:
        """Returns the score with every step rounded to `dtype`. There is one trial, and so no range."""
        numpy_dtype = np.float64 if dtype == torch.float64 else np.float32
        return self._evaluate(dots.double().numpy(), lambda _, exact: exact.astype(numpy_dtype).astype(float))

    def spread(self, dots: Tensor, error: Tensor, dtype: torch.dtype) -> ScoreSpreads:
        """Returns the exact score, and its range if `dots` are off by `error` and steps round to `dtype`."""
        steps = {node: number for number, node in enumerate(dict.fromkeys(ir.walk(self._expression)))}
        bits = np.arange(len(steps).bit_length() + 1)
        limits = torch.finfo(dtype)

        def directions(node: ir.Expr) -> Ints:
            """Returns the step's row of the table in the module's docstring, as (trials, 1, 1)."""
            by_bit = 1 - 2 * (steps[node] >> bits & 1)
            return np.concatenate([[0], by_bit, -by_bit, [0]])[:, None, None]

        def push(node: ir.Expr, exact: Floats) -> Floats:
            direction = directions(node)
            pushed = exact + direction * _ULPS * limits.eps * _error_scale(node, exact)
            underflows = (np.abs(exact) < limits.tiny) & (direction < 0)
            overflows = (np.abs(exact) > limits.max) & (direction != 0)
            return np.where(overflows, exact * np.inf, np.where(underflows, 0, pushed))

        dots_directions = directions(ir.PRODUCT) if ir.PRODUCT in steps else None
        return self._evaluate(dots.numpy(), push, dots_directions, error.numpy())

    @property
    def _expression(self) -> ir.Expr:
        """The `with score`, with the softcap and ALiBi written into its `qk`."""
        attention = self.attention
        qk: ir.Expr = ir.PRODUCT
        if cap := attention.softcap:
            qk = ir.Arith("*", ir.Function("tanh", ir.Arith("/", qk, ir.Decimal(cap))), ir.Decimal(cap))
        if attention.alibi:
            slope = ir.Decimal(float(alibi_slopes(attention.batch.heads)[self.head]))
            qk = ir.Arith("-", qk, ir.Arith("*", slope, ir.Abs(ir.Arith("-", ir.QUERY, ir.KEY))))
        return ir.substitute(as_evaluated(attention.score), ir.PRODUCT, qk)

    @np.errstate(all="ignore")
    def _evaluate(
        self, dots: Floats, rounding: Rounding, directions: Ints | None = None, error: Floats | None = None
    ) -> ScoreSpreads:
        """Runs the trials, a block of pairs at a time. In each, `dots` move by `directions * error`."""
        attention = self.attention
        expression = self._expression
        # Each holds the value, low and high of every pair: first for the score, then for each path's slope.
        spreads = [np.zeros((3, *dots.shape))]
        reads: list[tuple[str | None, Ints]] = []  # each path's input, and its entry for every pair
        for row, queries, keys, seen in self._blocks():
            pairs = row, queries.slot[:, None], keys.slot
            qk = dots[pairs][None]
            if directions is not None and error is not None:
                qk = qk + directions * error[pairs]
            tokens = attention.layer, attention.batch, queries, keys, self.head, row
            outcomes = 0
            combinations = 1  # it grows as doubtful tests turn up
            while outcomes < combinations:
                block = _TrialBlock(*tokens, attention.inputs, qk, rounding, outcomes)
                paths = [*block.paths(expression, np.ones((1, 1)))] if self.with_paths else []
                for name, _, _ in paths[len(reads) :]:  # every block has the same paths
                    reads.append((name, np.zeros(dots.shape, np.int64)))
                    spreads.append(np.zeros((3, *dots.shape)))
                for (_, entries), (_, entry, _) in zip(reads, paths, strict=True):
                    entries[pairs] = entry
                values = block.real(expression, _ALL_PAIRS), *(slope for _, _, slope in paths)
                for spread, value in zip(spreads, values, strict=True):
                    trials = value if value.ndim == 3 else value[None]
                    low = trials.min(0)
                    high = trials.max(0)
                    if outcomes:  # widen the range that earlier combinations gave
                        low = np.minimum(low, spread[1][pairs])
                        high = np.maximum(high, spread[2][pairs])
                    spread[:, *pairs] = [np.where(seen, part, 0) for part in (trials[0], low, high)]
                doubts = int(np.max(sum(block.doubtful) * seen))
                combinations = max(combinations, 2 ** min(doubts, _MOST_DOUBTS))
                outcomes += 1
        score, *slopes = (Spread(*torch.from_numpy(spread)) for spread in spreads)
        score_paths = [
            ScorePath(name, torch.from_numpy(entries), slope)
            for (name, entries), slope in zip(reads, slopes, strict=True)
        ]
        return ScoreSpreads(score, score_paths)

    def _blocks(self) -> Iterator[tuple[int, Tokens, Tokens, Bools]]:
        """Yields a batch row, some queries of one document, the keys that they see, and their mask."""
        batch = self.attention.batch
        for document in np.unique(batch.queries.document):
            all_queries, keys = (side[side.document == document] for side in (batch.queries, batch.keys))
            batch_row = int(all_queries.row[0])
            # A batch of one row stands for every row of the tensors.
            rows = range(len(self.attention.q)) if batch.rows == 1 else [batch_row]
            count = max(_PAIRS_AT_ONCE // len(keys), 1)
            for first in range(0, len(all_queries), count):
                queries = all_queries[first : first + count]
                seen = self.seen[batch_row, queries.slot[:, None], keys.slot]
                is_used = seen.any(axis=0)
                if is_used.any():
                    yield from ((row, queries, keys[is_used], seen[:, is_used]) for row in rows)


def _error_scale(node: ir.Expr, exact: Floats) -> Floats:
    """Returns what an epsilon is multiplied by, to give the error of one step whose result is `exact`."""
    size = np.abs(exact)
    operation = node.name if isinstance(node, ir.Function) else getattr(node, "op", None)
    if operation in ("exp", "sigmoid", "**"):  # fast versions go through exp2, whose argument rounds too
        scale = size * (1 + np.abs(np.log(size)))
    elif operation in ("tanh", "log", "erf"):  # fast versions are good to an absolute error
        scale = size + 1
    elif operation == "sqrt":
        scale = size
    else:  # a result that fits is exact, so a tie stays a tie
        scale = size * (exact.astype(np.float32) != exact)
    return np.where(np.isfinite(scale) & (exact != 0), scale, 0)


@dataclass(frozen=True)
class _TrialBlock(ScoreBlock):
    """The reference's evaluator on a block of pairs, with `rounding` after each step.

    Real values are (trials, queries, keys), or lack the first axis if they are the same in all trials.
    """

    rounding: Rounding
    outcomes: int  # bit n is the outcome of a pair's nth doubtful test
    known_values: dict[ir.Expr, Floats] = field(default_factory=dict)
    known_tests: dict[ir.Compare, Bools] = field(default_factory=dict)
    doubtful: list[Bools] = field(default_factory=list)  # for each test so far, the pairs where it is so

    def real(self, node: ir.Expr, reached: Bools) -> Floats:
        if node not in self.known_values:
            self.known_values[node] = self._step(node)
        return self.known_values[node]

    def holds(self, node: ir.Condition, reached: Bools) -> Bools:
        if not (isinstance(node, ir.Compare) and self._is_real(node)):
            return super().holds(node, reached)
        if node not in self.known_tests:
            self.known_tests[node] = self._test(node)
        return self.known_tests[node]

    def _test(self, node: ir.Compare) -> Bools:
        """Returns the test's outcome in each trial. Where it is doubtful, `outcomes` decides it."""
        left = self.real(node.left, _ALL_PAIRS)
        right = self.real(node.right, _ALL_PAIRS)
        holds = OPERATORS[node.op](left, right)
        if holds.ndim < 3:
            return holds
        # Two sides that pass each other between the trials may also be equal.
        is_doubtful = (holds != holds[0]).any(0) | _lies_around_zero(left - right)
        earlier_doubts = sum(self.doubtful) % _MOST_DOUBTS
        self.doubtful.append(is_doubtful)
        outcome = (self.outcomes >> earlier_doubts) % 2 == 1
        is_exact = np.arange(len(holds))[:, None, None] == 0
        return np.where(is_doubtful & ~is_exact, outcome, holds)

    def _step(self, node: ir.Expr) -> Floats:
        """Returns the node's value in each trial, from those of its operands."""
        exact = super().real(node, _ALL_PAIRS)
        match node:
            case _ if not self._is_real(node):  # an integer, which rounds as it becomes real
                return self.rounding(node, exact)
            case ir.Arith("//" | "%" as op, left, right):
                a = self.real(left, _ALL_PAIRS)
                b = self.real(right, _ALL_PAIRS)
                quotient = np.floor(self.rounding(node, a / b))
                return quotient if op == "//" else self.rounding(node, a - self.rounding(node, quotient * b))
            case ir.Product():  # `qk` comes with its error
                return _zero_if_it_may_cancel(exact)
            case ir.Arith("+" | "-"):
                return _zero_if_it_may_cancel(self.rounding(node, exact))
            case ir.Decimal() | ir.Function() | ir.Arith("*" | "/" | "**"):
                return self.rounding(node, exact)
        return exact

    def paths(self, node: ir.Expr, slope: Floats) -> Iterator[tuple[str | None, Ints | int, Floats]]:
        """Yields the fields of each `ScorePath` through the node. `slope` is the score's, by that node."""
        if node == ir.PRODUCT:
            yield None, 0, slope
        elif self._is_real(node) and (read := self._entry(node, _ALL_PAIRS)):
            name, indices = read
            shape = [max(size, 1) for size in self.inputs[name].shape]
            yield name, np.ravel_multi_index(np.broadcast_arrays(*indices), shape), slope
        elif self._is_real(node):
            for operand, derivative in self._slopes(node, _ALL_PAIRS):
                # What does not reach the score has no slope, even if a factor is infinite.
                is_passed_over = np.asarray(derivative).dtype == bool and ~derivative
                yield from self.paths(
                    operand, np.where((slope == 0) | is_passed_over, 0.0, slope * derivative)
                )

    def _refuse(self, *arguments: object) -> None:
        """Raises nothing: the reference has run by now, and has raised if a pair that matters has a fault."""


def _zero_if_it_may_cancel(trials: Floats) -> Floats:
    """Returns a sum's trials, the last one made 0 where it is still exact and the others lie around zero."""
    if trials.ndim < 3:
        return trials
    is_last = np.arange(len(trials))[:, None, None] == len(trials) - 1
    return np.where(is_last & (trials[-1] == trials[0]) & _lies_around_zero(trials), 0, trials)


def _lies_around_zero(trials: Floats) -> Bools:
    return (trials.min(0) < 0) & (trials.max(0) > 0)
