"""Attention in numpy and float64, straight from the predicate as parsed, a few rows at a time.

Everything else is checked against this, so it shares nothing with the simplifier or the planner. `mask.py`
says which pairs are seen and `score.py` evaluates the file's score; this module adds the softmax, dropout
and the gradients. It takes time in all the pairs of a document.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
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


def top_table(node: ir.Top, layer: Layer, batch: Batch, q: Floats, k: Floats) -> Ints:
    """Returns the chosen blocks, (batch, heads, queries, links), padded with -1. The batch must hold all
    keys.
    """
    chosen = {
        place: best(products, count) for place, count, products in block_products(node, layer, batch, q, k)
    }
    table = np.full((*q.shape[:3], max(map(len, chosen.values()), default=0)), -1)
    for place, blocks in chosen.items():
        table[place][: len(blocks)] = blocks
    return table


def block_products(
    node: ir.Top, layer: Layer, batch: Batch, q: Floats, k: Floats
) -> Iterator[tuple[tuple[int, int, int], int, Floats]]:
    """For each (row, head, slot) of q: how many blocks it takes, and its product with each that it may."""
    for document in np.unique(batch.queries.document):
        queries, keys = (side[side.document == document] for side in (batch.queries, batch.keys))
        for head in range(q.shape[1]):
            constants = Block(layer, batch, queries, keys, head, 0)
            count, size = (constants.value(x, np.False_).item() for x in (node.count, node.block))
            for row in range(len(q)) if batch.rows == 1 else [int(queries.row[0])]:
                rows = k[row, head // (q.shape[1] // k.shape[1]), keys.slot]
                starts = range(0, len(rows), max(size, 1))
                means = np.array([rows[start : start + starts.step].mean(axis=0) for start in starts])
                for slot, position in zip(queries.slot.tolist(), queries.position.tolist(), strict=True):
                    candidates = means[: position // starts.step] if layer.causal else means
                    yield (row, head, slot), count, products_with(q[row, head, slot], candidates)


def products_with(query: Floats, means: Any) -> Floats:
    """Returns the query's product with each mean. NaN counts as the largest.

    It uses no matrix product, which may round equal rows differently.
    """
    with np.errstate(all="ignore"):
        products = (means * query).sum(axis=1)
    return np.where(np.isnan(products), np.inf, products)


def best(products: Floats, count: int) -> Ints:
    """Returns the indices of the `count` largest products."""
    return np.argsort(-products, kind="stable")[: max(count, 0)]


Floats = NDArray[np.float64]

_PAIRS_AT_ONCE = 2**20
_MOST_CARRIED = 128  # of a top score's rounding error; more would drown the log of the total


def mask_blocks(layer: Layer, batch: Batch, head: int) -> Iterator[tuple[Tokens, Tokens, Bools]]:
    """Some queries, all the keys of their document, and who sees whom; in turn for all queries."""
    documents, starts = np.unique(batch.queries.document, return_index=True)
    for document, start, stop in zip(documents, starts, [*starts[1:], len(batch.queries)], strict=False):
        keys = batch.keys[slice(*np.searchsorted(batch.keys.document, [document, document + 1]))]
        step = max(_PAIRS_AT_ONCE // max(len(keys), 1), 1)
        for first in range(start, stop, step):
            queries = batch.queries[first : min(first + step, stop)]
            yield queries, keys, visible(layer, batch, queries, keys, head)


@dataclass(frozen=True)
class _Block:
    """Some queries of one batch row and head, with the keys that any of them sees."""

    query: tuple[Any, ...]  # indexes q
    key: tuple[Any, ...]  # indexes k and v
    seen: Bools
    scores: Floats  # -inf where unseen
    slope: Floats | float  # of `qk` against q·k
    written: ScoreBlock | None  # for the file's own score
    kept: Floats | float  # dropout's factor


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
            out[block.query] = _product(weights * block.kept, block.seen, self.v[block.key])
        return out, lse

    @np.errstate(all="ignore")
    def backward(
        self, lse: NDArray[np.floating], delta: Floats, grad_out: Floats
    ) -> tuple[Floats, Floats, Floats, dict[str, Floats]]:
        """The gradients of q, k, v and the floating inputs, given each row's `row_delta`."""
        input_gradients = {name: np.zeros(x.shape) for name, x in self.inputs.items() if x.dtype.kind == "f"}
        grad_q, grad_k, grad_v = (np.zeros(x.shape) for x in (self.q, self.k, self.v))
        for block in self._blocks():
            weights, block_lse = self._softmax(block)
            weights *= _share(rounded_lse(block_lse, lse.dtype), lse[block.query])[:, None]
            grad_weights = grad_out[block.query] @ self.v[block.key].T * block.kept
            grad_qk = np.where(block.seen, weights * (grad_weights - delta[block.query][:, None]), 0)
            if block.written:
                shares = block.written.propagate(as_evaluated(self.score), grad_qk, input_gradients)
                grad_qk = np.broadcast_to(shares, grad_qk.shape)
            grad_dots = grad_qk * block.slope
            grad_q[block.query] = _product(grad_dots, block.seen, self.k[block.key])
            grad_k[block.key] += _product(grad_dots.T, block.seen.T, self.q[block.query])
            grad_v[block.key] += _product((weights * block.kept).T, block.seen.T, grad_out[block.query])
        return grad_q, grad_k, grad_v, input_gradients

    def sink_gradient(self, lse: Floats, delta: Floats) -> Floats | None:
        """Returns the gradient of the sink logits, or None if there are none."""
        if self.sink_logits is None:
            return None
        top, log_total = lse[..., 0], lse[..., 1]
        weights = np.exp((self.sink_logits[:, None] - np.where(np.isneginf(top), 0, top)) - log_total)
        return -(weights * delta).sum(axis=(0, 2))

    @np.errstate(invalid="ignore")
    def row_delta(self, out: Floats, grad_out: Floats, grad_lse: Floats | None) -> Floats:
        """`out · grad_out - grad_lse`, where padding's `grad_out` counts for nothing."""
        real = np.zeros((self.batch.rows, 1, out.shape[2]), bool)
        real[self.batch.queries.row, 0, self.batch.queries.slot] = True
        return np.where(real, (out * grad_out).sum(-1), 0) - (0 if grad_lse is None else grad_lse)

    def _softmax(self, block: _Block) -> tuple[Floats, Floats]:
        """Returns the weights and the log-sum-exp."""
        sink = -np.inf if self.sink_logits is None else self.sink_logits[block.query[1]]
        scores = np.column_stack([block.scores, np.full(len(block.scores), sink)])
        top = scores.max(axis=1)
        weights = np.exp(scores - np.where(np.isneginf(top), 0, top)[:, None])
        total = weights.sum(axis=1)
        total[total == 0] = 1
        return weights[:, :-1] / total[:, None], np.column_stack([top, np.log(total)])

    def _blocks(self) -> Iterator[_Block]:
        """Yields blocks that hold each query of each row and head once."""
        batch_size, heads = self.q.shape[:2]
        for head in range(heads):
            kv_head = head // (heads // self.k.shape[1])
            for queries, keys, seen in mask_blocks(self.layer, self.batch, head):
                used = seen.any(axis=0)
                keys, seen = keys[used], seen[:, used]
                for row in range(batch_size) if self.batch.rows == 1 else [int(queries.row[0])]:
                    query, key = (row, head, queries.slot), (row, kv_head, keys.slot)
                    scores, slope = self.q[query] @ self.k[key].T * self.scale, self.scale
                    if self.softcap:
                        squashed = np.tanh(scores / self.softcap)
                        scores, slope = self.softcap * squashed, self.scale * (1 - squashed**2)
                    if self.alibi:
                        scores -= alibi_slopes(heads)[head] * np.abs(
                            queries.position[:, None] - keys.position
                        )
                    written, shown = None, seen
                    if self.score is not None and seen.size:
                        written = ScoreBlock(
                            self.layer, self.batch, queries, keys, head, row, self.inputs, scores
                        )
                        scores = written.real(as_evaluated(self.score), seen)
                        shown = seen & (scores != -np.inf)
                    kept = self._dropout(row, head, queries, keys) if self.dropout_p else 1.0
                    yield _Block(query, key, shown, np.where(shown, scores, -np.inf), slope, written, kept)

    def _dropout(self, row: int, head: int, queries: Tokens, keys: Tokens) -> Floats:
        keeps = dropout_keeps(self.seed, self.dropout_p, row, head, queries.ordinal[:, None], keys.position)
        return keeps * dropout_gain(self.dropout_p)


def _product(weights: Floats, seen: Bools, rows: Floats) -> Floats:
    """`weights @ rows` over the pairs that are seen: a weight of 0 would let in another's inf or NaN."""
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
