"""Attention in numpy and float64, straight from the predicate as parsed, a few rows at a time.

Everything else is checked against this, so it shares nothing with the simplifier or the planner. `mask.py`
says which pairs are seen and `score.py` evaluates the file's score; this module adds the softmax, dropout,
the gradients, and the choices of `top`. It takes time in all the pairs of a document.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from attnspec.backends.reference.mask import Block, visible
from attnspec.backends.reference.score import ScoreBlock
from attnspec.backends.rules import alibi_slopes, dropout_gain, dropout_keeps
from attnspec.compiler import ir
from attnspec.compiler.batch import Batch, Bools, Ints, Tokens
from attnspec.compiler.layout import Layer
from attnspec.compiler.rewriting import as_evaluated

Floats = NDArray[np.float64]

_PAIRS_AT_ONCE = 2**20
_MOST_CARRIED = 128  # of a top score's rounding error; more would drown the log of the total


def mask_blocks(layer: Layer, batch: Batch, head: int) -> Iterator[tuple[Tokens, Tokens, Bools]]:
    """Yields a few queries at a time, with all the keys of their document, and who sees whom."""
    documents, starts = np.unique(batch.queries.document, return_index=True)
    for document, start, stop in zip(documents, starts, [*starts[1:], len(batch.queries)], strict=False):
        keys = batch.keys[slice(*np.searchsorted(batch.keys.document, [document, document + 1]))]
        step = max(_PAIRS_AT_ONCE // max(len(keys), 1), 1)
        for first in range(start, stop, step):
            queries = batch.queries[first : min(first + step, stop)]
            yield queries, keys, visible(layer, batch, queries, keys, head)


@dataclass(frozen=True)
class _ScoredPairs:
    """Some queries of one batch row and head, with the keys that any of them sees."""

    query: tuple[Any, ...]  # indexes q
    key: tuple[Any, ...]  # indexes k and v
    columns: Ints  # of the keys
    seen: Bools
    scores: Floats  # -inf where unseen
    slope: Floats | float  # of `qk` against q·k
    file_score: ScoreBlock | None  # evaluates the file's `with score`, if there is one
    dropout: Floats | float  # what dropout multiplies each weight by


@dataclass(frozen=True)
class Attention:
    """One call of one layer: its arguments in float64, with `forward` and `backward` on them."""

    layer: Layer
    batch: Batch
    q: Floats
    k: Floats
    v: Floats
    scale: float
    softcap: float = 0.0
    alibi: bool = False
    sink_logits: Floats | None = None
    dropout_p: float = 0.0
    seed: int = 0
    score: ir.Expr | None = None
    inputs: Mapping[str, Any] = field(default_factory=dict)  # as `ScoreBlock` takes them

    @np.errstate(all="ignore")
    def forward(self) -> tuple[Floats, Floats]:
        """Returns the output, and the log-sum-exp in the pairs of `backends/lse.py`."""
        out = np.zeros((*self.q.shape[:3], self.v.shape[3]))
        lse = np.zeros((*self.q.shape[:3], 2))
        lse[..., 0] = -np.inf if self.sink_logits is None else self.sink_logits[:, None]
        for block in self._blocks():
            weights, lse[block.query] = self._softmax(block)
            out[block.query] = _product(weights * block.dropout, block.seen, self.v[block.key])
        return out, lse

    @np.errstate(all="ignore")
    def backward(
        self, lse: NDArray[np.floating], delta: Floats, grad_out: Floats
    ) -> tuple[Floats, Floats, Floats, dict[str, Floats]]:
        """Returns the gradients of q, k, v and the floating inputs, given each row's `row_delta`."""
        input_gradients = {name: np.zeros(x.shape) for name, x in self.inputs.items() if x.dtype.kind == "f"}
        grad_q, grad_k, grad_v = (np.zeros(x.shape) for x in (self.q, self.k, self.v))
        for block in self._blocks():
            weights, block_lse = self._softmax(block)
            weights *= _share(rounded_lse(block_lse, lse.dtype), lse[block.query])[:, None]
            grad_weights = grad_out[block.query] @ self.v[block.key].T * block.dropout
            grad_qk = np.where(block.seen, weights * (grad_weights - delta[block.query][:, None]), 0)
            if block.file_score:
                shares = block.file_score.propagate(as_evaluated(self.score), grad_qk, input_gradients)
                grad_qk = np.broadcast_to(shares, grad_qk.shape)
            grad_dots = grad_qk * block.slope
            grad_q[block.query] = _product(grad_dots, block.seen, self.k[block.key])
            grad_k[block.key] += _product(grad_dots.T, block.seen.T, self.q[block.query])
            grad_v[block.key] += _product((weights * block.dropout).T, block.seen.T, grad_out[block.query])
        return grad_q, grad_k, grad_v, input_gradients

    @np.errstate(all="ignore")
    def weights(self, lse: NDArray[np.floating], columns: int, is_summed: bool = False) -> Floats:
        """Returns the softmax before dropout, (batch, heads, queries, columns), or its sum over queries."""
        total = np.zeros((*self.q.shape[:2], 1 if is_summed else self.q.shape[2], columns))
        for block in self._blocks():
            row, head, slots = block.query
            weights, block_lse = self._softmax(block)
            weights *= _share(rounded_lse(block_lse, lse.dtype), lse[block.query])[:, None]
            weights[~block.seen] = 0
            if is_summed:
                total[row, head, 0, block.columns] += weights.sum(0)
            else:
                total[row, head, slots[:, None], block.columns] = weights
        return total

    def sink_gradient(self, lse: Floats, delta: Floats) -> Floats | None:
        """Returns the gradient of the sink logits, or None if there are none."""
        if self.sink_logits is None:
            return None
        top, log_total = lse[..., 0], lse[..., 1]
        weights = np.exp((self.sink_logits[:, None] - np.where(np.isneginf(top), 0, top)) - log_total)
        return -(weights * delta).sum(axis=(0, 2))

    @np.errstate(invalid="ignore")
    def row_delta(self, out: Floats, grad_out: Floats, grad_lse: Floats | None) -> Floats:
        """Returns `out · grad_out - grad_lse`, where padding's `grad_out` counts for nothing."""
        real = np.zeros((self.batch.rows, 1, out.shape[2]), bool)
        real[self.batch.queries.row, 0, self.batch.queries.slot] = True
        return np.where(real, (out * grad_out).sum(-1), 0) - (0 if grad_lse is None else grad_lse)

    def _softmax(self, block: _ScoredPairs) -> tuple[Floats, Floats]:
        """Returns the weights and the log-sum-exp."""
        sink = -np.inf if self.sink_logits is None else self.sink_logits[block.query[1]]
        scores = np.column_stack([block.scores, np.full(len(block.scores), sink)])
        top = scores.max(axis=1)
        weights = np.exp(scores - np.where(np.isneginf(top), 0, top)[:, None])
        total = weights.sum(axis=1)
        total[total == 0] = 1
        return weights[:, :-1] / total[:, None], np.column_stack([top, np.log(total)])

    def _blocks(self) -> Iterator[_ScoredPairs]:
        """Yields blocks that hold each query of each row and head once."""
        for head in range(self.q.shape[1]):
            for queries, keys, seen in mask_blocks(self.layer, self.batch, head):
                is_used = seen.any(axis=0)
                for row in _batch_rows(self.batch, queries, self.q):
                    yield self._score(row, head, queries, keys[is_used], seen[:, is_used])

    def _score(self, row: int, head: int, queries: Tokens, keys: Tokens, seen: Bools) -> _ScoredPairs:
        """Returns those pairs with their scores: scaled, capped, less ALiBi, and then as the file says."""
        heads = self.q.shape[1]
        query = row, head, queries.slot
        key = row, head // (heads // self.k.shape[1]), keys.slot
        scores = self.q[query] @ self.k[key].T * self.scale
        slope = self.scale
        if self.softcap:
            squashed = np.tanh(scores / self.softcap)
            scores = self.softcap * squashed
            slope = self.scale * (1 - squashed**2)
        if self.alibi:
            scores -= alibi_slopes(heads)[head] * np.abs(queries.position[:, None] - keys.position)
        file_score = None
        if self.score is not None and seen.size:
            file_score = ScoreBlock(self.layer, self.batch, queries, keys, head, row, self.inputs, scores)
            scores = file_score.real(as_evaluated(self.score), seen)
            seen = seen & (scores != -np.inf)
        dropout = 1.0
        if self.dropout_p:
            keeps = dropout_keeps(
                self.seed, self.dropout_p, row, head, queries.ordinal[:, None], keys.position
            )
            dropout = keeps * dropout_gain(self.dropout_p)
        scores = np.where(seen, scores, -np.inf)
        return _ScoredPairs(query, key, keys.column, seen, scores, slope, file_score, dropout)


def _product(weights: Floats, seen: Bools, rows: Floats) -> Floats:
    """Returns `weights @ rows` over the seen pairs only: a weight of 0 would let in an inf or a NaN."""
    finite = np.isfinite(rows)
    total = np.where(seen, weights, 0) @ np.where(finite, rows, 0)
    for row in np.flatnonzero(~finite.all(axis=1)):
        total[seen[:, row]] += weights[seen[:, row], row, None] * np.where(finite[row], 0, rows[row])
    return total


@np.errstate(all="ignore")
def rounded_lse(lse: Floats, dtype: DTypeLike) -> NDArray[np.floating]:
    """Returns the pairs in `dtype`. What rounding takes from a top score goes to the second float."""
    top = lse[..., 0].astype(dtype)
    lost = lse[..., 0] - top
    log_total = lse[..., 1] + np.where(np.abs(lost) <= _MOST_CARRIED, lost, 0)
    return np.stack([top, log_total.astype(dtype)], axis=-1)


def _share(part: NDArray[np.floating], whole: NDArray[np.floating]) -> Floats:
    """Returns the weight that some keys have together, from their log-sum-exp and that of all keys."""
    gaps = np.where(part == whole, 0, part.astype(np.float64) - whole)
    return np.exp(gaps.sum(axis=-1))


def top_table(node: ir.Top, layer: Layer, batch: Batch, q: Floats, k: Floats) -> Ints:
    """Returns the chosen blocks, (batch, heads, queries, links), padded with -1. It needs all the keys."""
    chosen = {}
    for document in np.unique(batch.queries.document):
        queries, keys = (side[side.document == document] for side in (batch.queries, batch.keys))
        for head in range(q.shape[1]):
            constants = Block(layer, batch, queries, keys, head, 0)
            count = max(constants.value(node.count, np.False_).item(), 0)
            size = max(constants.value(node.block, np.False_).item(), 1)
            for row in _batch_rows(batch, queries, q):
                vectors = k[row, head // (q.shape[1] // k.shape[1]), keys.slot]
                means = np.array([vectors[at : at + size].mean(axis=0) for at in range(0, len(keys), size)])
                for slot, position in zip(queries.slot, queries.position, strict=True):
                    candidates = means[: position // size] if layer.causal else means
                    chosen[row, head, slot] = _ranking(q[row, head, slot], candidates)[:count]
    table = np.full((*q.shape[:3], max(map(len, chosen.values()), default=0)), -1)
    for place, blocks in chosen.items():
        table[place][: len(blocks)] = blocks
    return table


@np.errstate(all="ignore")
def _ranking(query: Floats, means: Floats) -> Ints:
    """Returns the means' indices by their product with the query, largest first. NaN counts as +inf."""
    products = (means * query).sum(axis=1)  # a matrix product may round equal rows differently
    return np.argsort(-np.where(np.isnan(products), np.inf, products), kind="stable")


def _batch_rows(batch: Batch, queries: Tokens, q: Floats) -> Iterable[int]:
    """Returns the rows of q that these queries of one document stand for: all, if the batch has one row."""
    return range(len(q)) if batch.rows == 1 else [int(queries.row[0])]
