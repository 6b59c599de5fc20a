"""A score and its slopes with every step rounded, or pushed as far as rounding could move it.

It is the reference's walk over the expression as written, so it shares nothing with `compiler/score`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec.backends.reference.attention import Attention
from attnspec.backends.reference.mask import OPERATORS
from attnspec.backends.reference.score import ScoreBlock
from attnspec.backends.scoring import alibi_slopes
from attnspec.compiler import ir
from attnspec.compiler.batch import Bools, Tokens
from attnspec.compiler.ir.rewriting import as_evaluated

_PAIRS_AT_ONCE = 2**15
_ULPS = 2  # of one step
_MOST_DOUBTS = 6  # this many doubtful tests on one pair are tried in every combination

Rounding = Callable[[ir.Expr, Any], Any]  # from a step and its exact result to what it gives


class Spread(NamedTuple):
    """Each is (batch, queries, keys), in float64, and 0 on the pairs that are not seen."""

    value: Tensor
    low: Tensor
    high: Tensor


class Path(NamedTuple):
    """From the score down to one use of `qk`, whose name is "", or of a floating input."""

    name: str
    entry: Tensor  # that each pair reads, in the flattened input
    slope: Spread


class Scores(NamedTuple):
    score: Spread
    paths: list[Path]


@dataclass(frozen=True)
class HeadScore:
    """One head's whole score, from the scaled products on."""

    attention: Attention
    head: int
    seen: Bools  # (batch or 1, queries, keys)
    slopes: bool  # whether to find the paths

    def rounded(self, dots: Tensor, dtype: torch.dtype) -> Scores:
        kind = np.float64 if dtype == torch.float64 else np.float32
        return self._evaluate(dots.double().numpy(), lambda _, x: x.astype(kind).astype(float))

    def spread(self, dots: Tensor, error: Tensor, dtype: torch.dtype) -> Scores:
        """The exact values, and their extremes when the products are off by `error` and steps round.

        Each step is pushed up or down in each of a few trials. Any two steps go the same way in one trial
        and opposite ways in another, so their errors cannot hide each other. The first trial is exact, and
        so is the last, but for a value that the others push across zero: there it is zero.

        A test on real numbers is *doubtful* on a pair if rounding may decide it. The trials are repeated for
        each combination of outcomes of a pair's doubtful tests.
        """
        steps = {node: at for at, node in enumerate(dict.fromkeys(ir.walk(self._expression)))}
        bits = np.arange(len(steps).bit_length() + 1)
        limits = torch.finfo(dtype)

        def signs(node: ir.Expr) -> Any:
            ways = 1 - 2 * (steps[node] >> bits & 1)
            return np.concatenate([[0], ways, -ways, [0]])[:, None, None]

        def push(node: ir.Expr, x: Any) -> Any:
            size = np.abs(x)
            if isinstance(node, ir.Function) or getattr(node, "op", None) == "**":
                kind = getattr(node, "name", "**")
                # Fast versions go through exp2, or else are good to an absolute error.
                error = size * (1 + np.abs(np.log(size)) * (kind in ("exp", "sigmoid", "**")))
                error += kind in ("tanh", "log")
            else:  # a result that fits is exact, so a tie stays a tie
                error = size * (x.astype(np.float32) != x)
            sign = signs(node)
            pushed = x + sign * _ULPS * limits.eps * np.where(np.isfinite(error) & (x != 0), error, 0)
            flushed = (size < limits.tiny) & (sign < 0)
            return np.where((size > limits.max) & (sign != 0), x * np.inf, np.where(flushed, 0, pushed))

        ways = signs(ir.PRODUCT) if ir.PRODUCT in steps else None
        return self._evaluate(dots.numpy(), push, ways, error.numpy())

    @property
    def _expression(self) -> ir.Expr:
        attention = self.attention
        qk: ir.Expr = ir.PRODUCT
        if cap := attention.softcap:
            qk = ir.Arith("*", ir.Function("tanh", ir.Arith("/", qk, ir.Decimal(cap))), ir.Decimal(cap))
        if attention.alibi:
            slope = ir.Decimal(float(alibi_slopes(attention.batch.heads)[self.head]))
            qk = ir.Arith("-", qk, ir.Arith("*", slope, ir.Abs(ir.Arith("-", ir.QUERY, ir.KEY))))
        return ir.substitute(as_evaluated(attention.score), ir.PRODUCT, qk)

    @np.errstate(all="ignore")
    def _evaluate(self, dots: Any, rounding: Rounding, ways: Any = None, error: Any = None) -> Scores:
        attention, expression = self.attention, self._expression
        spreads: list[Any] = [np.zeros((3, *dots.shape))]
        entries: list[tuple[str, Any]] = []
        for row, queries, keys, seen in self._blocks():
            at = row, queries.slot[:, None], keys.slot
            qk = dots[at][None] if ways is None else dots[at] + ways * error[at]
            tokens = attention.layer, attention.batch, queries, keys, self.head, row
            outcomes, combinations = 0, 1
            while outcomes < combinations:
                block = _Block(*tokens, attention.inputs, qk, rounding, outcomes)
                paths = [*block.paths(expression, np.ones((1, 1)))] if self.slopes else []
                for name, _, _ in paths[len(entries) :]:
                    entries.append((name, np.zeros(dots.shape, np.int64)))
                    spreads.append(np.zeros((3, *dots.shape)))
                for (_, whole), (_, entry, _) in zip(entries, paths, strict=True):
                    whole[at] = entry
                found = block.real(expression, np.True_), *(slope for _, _, slope in paths)
                for whole, x in zip(spreads, found, strict=True):
                    trials = x if x.ndim == 3 else x[None]
                    low, high = trials.min(0), trials.max(0)
                    if outcomes:
                        low, high = np.minimum(low, whole[1][at]), np.maximum(high, whole[2][at])
                    whole[:, *at] = [np.where(seen, y, 0) for y in (trials[0], low, high)]
                doubts = int(np.max(sum(block.doubtful) * seen))
                combinations = max(combinations, 2 ** min(doubts, _MOST_DOUBTS))
                outcomes += 1
        score, *slopes = (Spread(*torch.from_numpy(each)) for each in spreads)
        named = zip(entries, slopes, strict=True)
        return Scores(score, [Path(name, torch.from_numpy(entry), slope) for (name, entry), slope in named])

    def _blocks(self) -> Iterator[tuple[int, Tokens, Tokens, Bools]]:
        batch = self.attention.batch
        for document in np.unique(batch.queries.document):
            own, keys = (side[side.document == document] for side in (batch.queries, batch.keys))
            step = max(_PAIRS_AT_ONCE // len(keys), 1)
            for queries in (own[first : first + step] for first in range(0, len(own), step)):
                seen = self.seen[own.row[0], queries.slot[:, None], keys.slot]
                used = seen.any(axis=0)
                for row in range(len(self.attention.q)) if batch.rows == 1 else [int(own.row[0])]:
                    yield from [(row, queries, keys[used], seen[:, used])] if used.any() else []


@dataclass(frozen=True)
class _Block(ScoreBlock):
    """Real values have a leading axis of trials."""

    rounding: Rounding
    outcomes: int  # bit n is the outcome of a pair's nth doubtful test
    known: dict[ir.Node, Any] = field(default_factory=dict)
    doubtful: list[Bools] = field(default_factory=list)  # for each test so far, the pairs where it is so

    def real(self, node: ir.Expr, reached: Any) -> Any:
        if node not in self.known:
            self.known[node] = self._step(node)
        return self.known[node]

    def holds(self, node: ir.Condition, reached: Any) -> Any:
        if not (isinstance(node, ir.Compare) and self._is_real(node)):
            return super().holds(node, reached)
        if node not in self.known:
            self.known[node] = self._test(node)
        return self.known[node]

    def _test(self, node: ir.Compare) -> Any:
        """Returns the test's outcome in each trial. Where it is doubtful, `outcomes` decides it."""
        left, right = self.real(node.left, np.True_), self.real(node.right, np.True_)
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

    def _step(self, node: ir.Expr) -> Any:
        exact = super().real(node, np.True_)
        match node:
            case _ if not self._is_real(node):
                return self.rounding(node, exact)
            case ir.Arith("//" | "%" as op, left, right):
                a, b = self.real(left, np.True_), self.real(right, np.True_)
                quotient = np.floor(self.rounding(node, a / b))
                return quotient if op == "//" else self.rounding(node, a - self.rounding(node, quotient * b))
            case ir.Product() | ir.Arith("+" | "-"):  # these may cancel to just 0, where a pole may be
                found = exact if node == ir.PRODUCT else self.rounding(node, exact)
                return np.where(_may_be_zero(found), 0, found)
            case ir.Decimal() | ir.Function() | ir.Arith("*" | "/" | "**"):
                return self.rounding(node, exact)
        return exact

    def paths(self, node: ir.Expr, slope: Any) -> Iterator[tuple[str, Any, Any]]:
        """For each use of `qk` or of a floating input: its name, its entry and the score's slope by it."""
        if node == ir.PRODUCT:
            yield "", 0, slope
        elif self._is_real(node) and (read := self._entry(node, np.True_)):
            name, at = read
            shape = [max(size, 1) for size in self.inputs[name].shape]
            yield name, np.ravel_multi_index(np.broadcast_arrays(*at), shape), slope
        elif self._is_real(node):
            for operand, own in self._slopes(node, np.True_):
                passed_over = np.asarray(own).dtype == bool and ~own
                yield from self.paths(operand, np.where((slope == 0) | passed_over, 0.0, slope * own))

    def _refuse(self, *arguments: Any) -> None:
        """The reference has raised by now if it was going to."""


def _may_be_zero(trials: Any) -> Any:
    """True in the last trial, where the others lie on both sides of zero and it is still exact."""
    if trials.ndim < 3:
        return np.False_
    is_last = np.arange(len(trials))[:, None, None] == len(trials) - 1
    return is_last & (trials[-1] == trials[0]) & _lies_around_zero(trials)


def _lies_around_zero(trials: Any) -> Any:
    return (trials.min(0) < 0) & (trials.max(0) > 0)
