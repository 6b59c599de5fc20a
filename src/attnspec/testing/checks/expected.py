"""What a call should give, from the reference, and how far rounding may move it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec.analysis.oracle import choices, sample_rows, with_queries
from attnspec.backends.interface import statistics_dtype
from attnspec.backends.reference import attention as reference
from attnspec.backends.scoring import dropout_gain, dropout_keeps
from attnspec.compiler.batch import Bools, with_links
from attnspec.compiler.inputs import Use
from attnspec.testing.boundaries import sampled_rows
from attnspec.testing.checks import tolerance
from attnspec.testing.checks.rounded_score import HeadScore
from attnspec.testing.checks.subject import CallArguments, noise

UNTELLING = "on most rows the score is NaN, or rounding decides the output"

_TELLING = 0.5  # values are of size 1


class Expected:
    """Results on `rows`, which are all the queries of a short call and a sample of a long one.

    Results are named "out", "lse", and for gradients "dq", "dk", "dv", "dsink_logits" and "d:NAME" for an
    input. Those come from `grad_out` and `grad_lse` on `rows`, with zero on the other rows.
    """

    def __init__(
        self, call: CallArguments, *, gradients: bool = True, lse: bool = True, dropout_seed: int = 0
    ) -> None:
        self.call, self.gradients, self.dropout_seed = call, gradients, dropout_seed
        case = call.case
        self.rows = sampled_rows(call.layer, case)
        self.queries = self.rows + call.first_query  # as messages name them
        compared = with_queries(call.batch(), self.rows)
        chosen = choices(call.layer, compared, call.q, call.k)
        self.batch = with_links(sample_rows(compared, self.rows, case.query_count)[0], chosen, case.batch)
        self.q = call.q[:, :, self.rows]
        rng, shape = np.random.default_rng([case.seed, 1]), tuple(self.q.shape[:3])
        self.grad_out = noise(rng, (*shape, case.value_dim), call.q.dtype)
        self.grad_lse = noise(rng, shape, statistics_dtype(call.q.dtype), float(lse))
        self._seen: dict[int, Bools] = {}

    def seen(self, head: int) -> Bools:
        """(batch or 1, rows, keys)."""
        layer = self.call.layer
        head = head if layer.heads_may_differ else 0
        if head not in self._seen:
            mask = np.zeros((self.batch.rows, len(self.rows), self.call.case.length), bool)
            for queries, keys, visible in reference.mask_blocks(layer, self.batch, head):
                mask[queries.row[0], queries.slot[:, None], keys.slot] = visible
            self._seen[head] = mask
        return self._seen[head]

    def score(self, head: int) -> HeadScore:
        return HeadScore(self._attention, head, self.seen(head), self.gradients)

    @cached_property
    def _attention(self) -> reference.Attention:
        call, options = self.call, self.call.layer.options
        q, k, v, sinks = map(_floats, (self.q, call.k, call.v, call.sink_logits))
        scoring = call.scale, options.softcap or 0.0, options.alibi, sinks, call.case.dropout_p
        inputs = {
            x: call.arrays["inputs"][x] for x in call.layer.inputs_for(Use.SCORE) if not call.is_per_token(x)
        }
        return reference.Attention(
            call.layer, self.batch, q, k, v, *scoring, self.dropout_seed, options.score, inputs
        )

    @cached_property
    def results(self) -> dict[str, Tensor]:
        attention, grad_out, grad_lse = self._attention, _floats(self.grad_out), _floats(self.grad_lse)
        out, lse = attention.forward()
        results = {"out": out, "lse": lse.sum(-1)}
        if self.gradients:
            delta = attention.row_delta(out, grad_out, grad_lse)
            results["dq"], results["dk"], results["dv"], of_inputs = attention.backward(lse, delta, grad_out)
            results |= {f"d:{name}": grad for name, grad in of_inputs.items()}
            if (grad_sinks := attention.sink_gradient(lse, delta)) is not None:
                results["dsink_logits"] = grad_sinks
        return {name: torch.from_numpy(array) for name, array in results.items()}

    @cached_property
    def tolerances(self) -> dict[str, Tensor]:
        """The largest absolute error allowed in each result. Where it is infinite, any value will do."""
        grads, results = (self.grad_out, self.grad_lse) if self.gradients else None, self.results
        allowed = tolerance.allowed_errors(replace(self.call, q=self.q), self._pairs, grads, results)
        if self.call.layer.options.score is None:
            return allowed
        for name, error in allowed.items():
            dtype = self.call.input_dtype if name.startswith("d:") else self.call.q.dtype
            overflows = results[name].abs() + error > torch.finfo(dtype).max
            allowed[name] = error.masked_fill(overflows, np.inf) if name.startswith("d") else error
        return allowed

    @property
    def is_telling(self) -> bool:
        """False if the score is NaN, or rounding decides the output, on most of the rows that see a key."""
        if self.call.layer.options.score is None:
            return True
        used = self.results["lse"] != -np.inf
        loose = ~(self.tolerances["out"].amax(-1) < _TELLING) | self.results["lse"].isnan()
        return bool((loose & used).sum() <= used.sum() / 2)

    def _pairs(self, head: int) -> tolerance.HeadMask:
        case, queries, keys = self.call.case, self.batch.queries, self.batch.keys
        ordinal, position = np.zeros((2, self.batch.rows, len(self.rows), 1), np.int64)
        key_position = np.zeros((self.batch.rows, 1, case.length), np.int64)
        ordinal[queries.row, queries.slot, 0] = queries.ordinal
        position[queries.row, queries.slot, 0] = queries.position
        key_position[keys.row, 0, keys.slot] = keys.position
        distance = gain = None
        if self.call.layer.options.alibi:
            distance = torch.from_numpy(np.abs(position - key_position))
        if case.dropout_p:
            row = np.arange(case.batch)[:, None, None]
            keeps = dropout_keeps(self.dropout_seed, case.dropout_p, row, head, ordinal, key_position)
            gain = torch.from_numpy(keeps * dropout_gain(case.dropout_p))
        score = None if self.call.layer.options.score is None else self.score(head)
        return tolerance.HeadMask(torch.from_numpy(self.seen(head)), distance, gain, score)


def _floats(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.double().numpy()
