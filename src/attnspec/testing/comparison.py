"""What a call should give, and the comparison of a subject's results with that.

`Expected` has the results of the float64 reference, and from `tolerance.py` how far rounding may move them.
`check_numbers` calls a subject (a backend or a user's function: see `subject.py`) and compares. Every check
that fails raises a `Difference`, which says where.

Results are named "out" and "lse" (the log-sum-exp). Gradients are named "dq", "dk", "dv", "dsink_logits",
and "d:NAME" for an input. **Rows** are the queries that are compared: all of a short call, or a sample.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from attnspec.analysis.oracle import choices, sample_rows, with_queries
from attnspec.backends.interface import statistics_dtype
from attnspec.backends.reference import attention as reference
from attnspec.compiler.batch import Bools, Ints, with_links
from attnspec.compiler.inputs import Use
from attnspec.testing import tolerance
from attnspec.testing.case import sampled_rows
from attnspec.testing.rounded_score import HeadScore
from attnspec.testing.subject import Floats, SampleCall, Subject, noise

_ROWS_DRAWN = 12
_KEYS_DRAWN = 64
# A pair's mark, by whether the pattern shows it and then by whether it was taken 0, 1 or more times.
_MARKS = np.array([[".", "+", "+"], ["-", "#", "2"]])
_TITLES = {
    "out": "the output",
    "lse": "the log-sum-exp",
    "dq": "dQ",
    "dk": "dK",
    "dv": "dV",
    "dsink_logits": "the sink logits' gradient",
}


class Difference(AssertionError):
    """The code under test does not do what the pattern says.

    Attributes:
        check: The check that failed, such as "mask" or "gradients"; or "error" if a backend raised.
        message: What differs, and where.
        query: The query's index on the keys' length axis, or in q if it is placed apart from the keys.
        key: The key's index. Like `query`, it is None if the difference has none.
        picture: For a wrong mask, a drawing of the pairs around the first wrong one.
    """

    def __init__(
        self, check: str, message: str, query: int | None = None, key: int | None = None, picture: str = ""
    ) -> None:
        super().__init__(check, message, query, key, picture)  # all of them, so that it can be pickled
        self.check = check
        self.message = message
        self.query = query
        self.key = key
        self.picture = picture

    def __str__(self) -> str:
        return f"{self.message}\n\n{self.picture}" if self.picture else self.message


class Expected:
    """The reference's results for a call, on the queries in `rows`. Each is worked out when first asked for.

    The gradients come from random `grad_out` and `grad_lse` on `rows`, with zero on the other queries.
    With `lse=False`, `grad_lse` is zero, for a subject that returns no log-sum-exp.
    """

    def __init__(
        self, call: SampleCall, *, gradients: bool = True, lse: bool = True, dropout_seed: int = 0
    ) -> None:
        case = call.case
        self.call = call
        self.gradients = gradients
        self.dropout_seed = dropout_seed
        self.rows = sampled_rows(call.layer, case)
        self.queries = self.rows + call.first_query  # as messages name them
        compared = with_queries(call.batch(), self.rows)
        top_links = choices(call.layer, compared, call.q, call.rounded.k)
        # In this batch and in `q`, the sampled queries lie side by side.
        self.batch = with_links(sample_rows(compared, self.rows, case.query_count)[0], top_links, case.batch)
        self.q = call.q[:, :, self.rows]
        rng = np.random.default_rng([case.seed, 1])
        shape = tuple(self.q.shape[:3])
        self.grad_out = noise(rng, (*shape, case.value_dim), call.q.dtype)
        self.grad_lse = noise(rng, shape, statistics_dtype(call.q.dtype), float(lse))
        self._seen: dict[int, Bools] = {}

    def seen(self, head: int) -> Bools:
        """Returns the pattern's mask on that head, as (batch or 1, rows, keys)."""
        layer = self.call.layer
        head = head if layer.heads_may_differ else 0
        if head not in self._seen:
            mask = np.zeros((self.batch.rows, len(self.rows), self.call.case.length), bool)
            for queries, keys, visible in reference.mask_blocks(layer, self.batch, head):
                mask[queries.row[0], queries.slot[:, None], keys.slot] = visible
            self._seen[head] = mask
        return self._seen[head]

    def score(self, head: int) -> HeadScore:
        """Returns what evaluates the layer's `with score` on that head, with rounding."""
        return HeadScore(self._attention, head, self.seen(head), self.gradients)

    @cached_property
    def _attention(self) -> reference.Attention:
        call = self.call
        options = call.layer.options
        q, k, v = map(_floats, (self.q, call.rounded.k, call.rounded.v))
        sinks = None if call.sink_logits is None else _floats(call.sink_logits)
        scoring = call.scale, options.softcap or 0.0, options.alibi, sinks, call.case.dropout_p
        # The batch has the per-token ones.
        inputs = {
            name: call.inputs[name]
            for name in call.layer.inputs_for(Use.SCORE)
            if not call.is_per_token(name)
        }
        return reference.Attention(
            call.layer, self.batch, q, k, v, *scoring, self.dropout_seed, options.score, inputs
        )

    @cached_property
    def results(self) -> dict[str, Tensor]:
        """Each result by its name, in float64."""
        attention = self._attention
        out, lse = attention.forward()
        results = {"out": out, "lse": lse.sum(-1)}  # the reference keeps the log-sum-exp in parts
        if self.gradients:
            grad_out = _floats(self.grad_out)
            delta = attention.row_delta(out, grad_out, _floats(self.grad_lse))
            results["dq"], results["dk"], results["dv"], of_inputs = attention.backward(lse, delta, grad_out)
            results |= {f"d:{name}": grad for name, grad in of_inputs.items()}
            if (grad_sinks := attention.sink_gradient(lse, delta)) is not None:
                results["dsink_logits"] = grad_sinks
        return {name: torch.from_numpy(array) for name, array in results.items()}

    def raise_faults(self) -> None:
        """Runs the reference now, to raise PatternError if the layer does, as at an index out of range."""
        _ = self.results

    @cached_property
    def tolerances(self) -> dict[str, Tensor]:
        """The largest absolute error allowed in each result. Where it is infinite, any value will do."""
        grads = (self.grad_out, self.grad_lse) if self.gradients else None
        call = replace(self.call, q=self.q)
        return tolerance.allowed_errors(call, self._attention, self.seen, grads, self.results)

    @property
    def is_well_conditioned(self) -> bool:
        """Whether a comparison means much. Only a `with score` can make it meaningless."""
        has_score = self.call.layer.options.score is not None
        return not has_score or tolerance.is_well_conditioned(self.results["lse"], self.tolerances["out"])


def _floats(tensor: Tensor) -> Floats:
    return tensor.double().numpy()


def check_numbers(subject: Subject, expected: Expected) -> Tensor:
    """Raises `Difference` unless the subject's results are the expected ones. Returns its output."""
    call = expected.call
    tensors = subject.tensors(call)
    keywords = subject.keywords(call)
    if call.case.dropout_p:
        keywords["dropout_p"] = call.case.dropout_p
    leaves = dict(zip(("dq", "dk", "dv"), tensors, strict=True))  # by the name of their gradient
    if "sink_logits" in keywords:
        leaves["dsink_logits"] = keywords["sink_logits"] = keywords["sink_logits"].clone()
    leaves |= {f"d:{name}": keywords["inputs"][name] for name in call.floating_inputs}
    for leaf in leaves.values():
        leaf.requires_grad_(expected.gradients)

    out, lse = subject.attend(call.layer, tensors, **keywords)
    require_like("the output", out, (*call.q.shape[:3], call.case.value_dim), call.q.dtype)
    _require_result(expected, "out", out)
    if lse is not None:
        require_like("the log-sum-exp", lse, call.q.shape[:3], statistics_dtype(call.q.dtype))
        _require_result(expected, "lse", lse)
    if expected.gradients:
        if not out.requires_grad:
            raise Difference(
                "gradients", "the output has no gradient; if that is meant, pass gradients=False"
            )
        outputs = [out]
        grads = [subject.place(call, _on_all_queries(expected, expected.grad_out), call.real_queries, 1)]
        if lse is not None:
            outputs.append(lse)
            grads.append(_on_all_queries(expected, expected.grad_lse).to(subject.device))
        leaf_grads = torch.autograd.grad(outputs, list(leaves.values()), grads, materialize_grads=True)
        for name, grad in zip(leaves, leaf_grads, strict=True):
            _require_result(expected, name, grad)
    return out.detach().cpu()


def _on_all_queries(expected: Expected, sampled: Tensor) -> Tensor:
    """Returns a tensor for the sampled rows, spread over all the queries, with zeros on the others."""
    whole = sampled.new_zeros((*expected.call.q.shape[:3], *sampled.shape[3:]))
    whole[:, :, expected.rows] = sampled
    return whole


def _require_result(expected: Expected, name: str, got: Tensor) -> None:
    queries = None
    if name in ("out", "lse", "dq"):
        got = got.cpu()[:, :, expected.rows]
        queries = expected.queries
    check = "gradients" if name.startswith("d") else "values"
    is_input = name.startswith("d:")
    title = f"the gradient of input '{name[2:]}'" if is_input else _TITLES[name]
    allowed = expected.tolerances[name]
    require_close(check, f"{title} is wrong", got, expected.results[name], allowed, queries, is_input)


def require_like(what: str, got: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """Raises `Difference` unless the tensor has that shape and dtype."""
    if (got.shape, got.dtype) != (shape, dtype):
        raise Difference(
            "values", f"{what} is {tuple(got.shape)} {got.dtype}; expected {tuple(shape)} {dtype}"
        )


def require_close(
    check: str,
    what: str,
    got: Tensor,
    expected: Tensor,
    allowed: Tensor,
    queries: Ints | None,
    is_input: bool = False,
) -> None:
    """Raises `Difference`, naming the worst entry, unless every error is within `allowed`.

    The tensors are (batch, heads, queries, …), or if `queries` is None (batch, KV heads, keys, …) or
    (heads,). With `is_input` they have any shape.
    """
    got = got.detach().cpu().double()
    entry, error, limit = worst_entry(got, expected, allowed)
    if error <= limit:
        return
    query = key = None
    if is_input:
        place = f"entry {list(entry)}"
    elif len(entry) == 1:
        place = f"head {entry[0]}"
    elif queries is None:
        key = entry[2]
        place = f"key {key} (batch row {entry[0]}, KV head {entry[1]})"
    else:
        query = int(queries[entry[2]])
        place = f"query {query} (batch row {entry[0]}, head {entry[1]})"
    figures = f"got {float(got[entry]):.8g}, expected {float(expected[entry]):.8g} ± {limit:.2g}"
    raise Difference(check, f"{what} at {place}: {figures}", query, key)


def worst_entry(got: Tensor, expected: Tensor, allowed: Tensor) -> tuple[tuple[int, ...], float, float]:
    """Returns the entry that takes the most of what it is allowed: its index, its error, and that limit."""
    error = absolute_errors(got, expected)
    allowed = allowed.expand(error.shape)
    share = (error / allowed).masked_fill(allowed.isinf(), -1).nan_to_num(0, np.inf)
    entry = tuple(map(int, np.unravel_index(int(share.argmax()), error.shape)))
    return entry, float(error[entry]), float(allowed[entry])


def absolute_errors(got: Tensor, expected: Tensor) -> Tensor:
    """Returns each entry's error: 0 where both are the same infinity or NaN, and infinite for another NaN."""
    is_same = (got == expected) | (got.isnan() & expected.isnan())
    return (got - expected).abs().masked_fill(is_same, 0).nan_to_num(np.inf, np.inf)


def mask_difference(times: Ints, seen: Bools, queries: Ints, where: str) -> Difference:
    """Returns a `Difference` that names and draws the first wrong pair of a mask.

    `times` counts how often each of `queries` took each key, and must differ somewhere from the pattern's
    mask, `seen`. `where` ends the message.

    >>> print(mask_difference(np.array([[1, 0], [1, 1]]), np.eye(2, dtype=bool), np.arange(2), ""))
    query 1 sees key 0, which the pattern hides
    <BLANKLINE>
             keys 0 to 1
           0 #.
           1 +#
             # seen  . hidden  + extra  - missing  2 counted more than once
    """
    row, key = map(int, np.argwhere(times != seen)[0])
    if not seen[row, key]:
        fault = f"sees key {key}, which the pattern hides"
    elif times[row, key]:
        fault = f"counts key {key} {times[row, key]} times"
    else:
        fault = f"misses key {key}, which the pattern shows"
    rows = _around(row, _ROWS_DRAWN, len(seen))
    keys = _around(key, _KEYS_DRAWN, seen.shape[1])
    marks = _MARKS[seen[rows, keys].astype(int), times[rows, keys].clip(0, 2)]
    lines = [f"{'':>8} keys {keys.start} to {keys.stop - 1}"]
    lines += [f"{query:>8} {''.join(line)}" for query, line in zip(queries[rows], marks, strict=True)]
    lines.append(f"{'':>8} # seen  . hidden  + extra  - missing  2 counted more than once")
    query = int(queries[row])
    return Difference("mask", f"query {query} {fault}{where}", query, key, "\n".join(lines))


def _around(center: int, size: int, length: int) -> slice:
    """Returns `size` indices around `center`, as far as `range(length)` allows."""
    start = max(min(center - size // 2, length - size), 0)
    return slice(start, min(start + size, length))
