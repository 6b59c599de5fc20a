"""A layer's arguments, checked once into a `Call`. Plain, cached and sharded calls all start there.

A call's `inputs` go two ways. Those that decide the plan, and integers for each token, belong to its
`PreparedBatch` (batch.py), which is on the host. Tables of scores and of run-time links belong to its
`Scoring`, and stay where they are. `bind_inputs` says which is which.
"""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attnspec import stored
from attnspec.backends import links, registry, rules
from attnspec.backends.interface import Backend, Scoring, statistics_dtype
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS, by_lower_case_name, check_input_names
from attnspec.compiler.inputs import CallSizes, Use, check_shape
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.score import Score
from attnspec.compiler.simplify.bounds import Range, verdict
from attnspec.compiler.simplify.faults import possible_faults
from attnspec.compiler.simplify.forms import identity
from attnspec.dsl import as_layout
from attnspec.runtime.batch import (
    NO_ARRAYS,
    Array,
    PreparedBatch,
    as_input,
    as_tensor,
    by_name,
    check_given_once,
    read_keywords,
)
from attnspec.runtime.refills import watch_versions
from attnspec.runtime.rounding import rounded
from attnspec.runtime.tracing import refuse_tangents

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_INPUT_DTYPES = (*_DTYPES, *INTEGER_DTYPES)

# The output, and the log-sum-exp as the pairs of `backends/lse.py`: (batch, heads, queries, 2). If the call
# asks for weights, they follow, as `zero_weights` makes them.
Results = tuple[Tensor, ...]
WantedWeights = Literal["each", "summed", None]  # those of each query, their sum over the queries, or none


class Pattern:
    """A layer, with what each of its calls would otherwise work out again."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.text = str(Layout((layer,)))  # what the torch op takes, and what a pickle holds
        self.score = None if layer.options.score is None else Score(layer)
        self.input_axes = layer.input_axes
        # Sorted by name: the torch op takes the inputs in this order, which exported programs fix.
        self.inputs = dict(sorted(layer.input_specs.items()))
        self.tops = layer.tops
        self.is_rounded = any(layer.options.bits)
        self.table_readers = layer.table_readers
        self.link_inputs = layer.inputs_for(Use.FOLLOWED_LINKS)
        self.op_inputs = (*self.inputs, *(top.table for top in self.tops))  # the choices of `top` come last
        # Whether the pattern, and whether the score, reads the batch row `b`.
        self.reads_row = layer.pattern is not None and ir.ROW in ir.walk(layer.pattern)
        self.score_reads_row = layer.options.score is not None and ir.ROW in ir.walk(layer.options.score)
        # Layers that differ in nothing but their number can share one compiled graph.
        self.traced_number = layer.number if layer.uses_random else 0

    @cached_property
    def identity(self) -> str:
        """A key that patterns with the same plans share. It is a string, as a tree would hash every time."""
        return repr((identity(self.layer), self.layer.inputs_for(Use.PLAN), self.link_inputs, self.tops))

    @cached_property
    def dense_length(self) -> int:
        """Up to this many tokens, the layer sees all the pairs that causality allows, and no others."""
        pattern = self.layer.pattern

        def masks_something(length: int) -> bool:
            known = position_ranges(length)
            return pattern is None or not verdict(pattern, known)[0] or any(possible_faults(pattern, known))

        if self.layer.looks_ahead or self.layer.inputs_for(Use.INDEX):
            return 0
        return bisect.bisect_left(range(1, MAX_TOKENS + 1), True, key=masks_something)

    def __reduce__(self) -> tuple[object, ...]:
        return stored.call, ("pattern", self.text, self.layer.number)


def position_ranges(length: int) -> dict[ir.Expr, Range]:
    """Returns the ranges of `i`, `j` and `n` in documents of up to that length."""
    return {ir.QUERY: (0.0, length - 1.0), ir.KEY: (0.0, length - 1.0), ir.LENGTH: (1.0, float(length))}


@lru_cache(maxsize=4096)
def pattern_of(text: str, number: int) -> Pattern:
    """Returns the pattern of a file with one layer, as the layer of that number."""
    (layer,) = as_layout(text)
    return Pattern(replace(layer, number=number))


class Call(NamedTuple):
    """One call of one layer, with checked arguments. `read_call` makes it."""

    pattern: Pattern
    q: Tensor
    k: Tensor
    v: Tensor
    batch: PreparedBatch
    scoring: Scoring
    backend_name: str  # a traced program keeps "auto", to choose on the machine that runs it
    weights: WantedWeights = None
    signature: Hashable | None = None  # under which it may be repeated: see repeats.py

    @property
    def backend(self) -> Backend:
        return registry.choose_backend(self.backend_name, self.q, self.v)

    @property
    def differentiable(self) -> tuple[Tensor | None, ...]:
        """The tensors that may get a gradient."""
        return self.q, self.k, self.v, self.scoring.sink_logits, *self.scoring.inputs.values()

    @property
    def batch_inputs(self) -> tuple[str, ...]:
        """The inputs that it reads from its batch: the plan's, and a score's integers for each token."""
        if not self.pattern.inputs:
            return ()
        names = []
        for name, spec in self.pattern.inputs.items():
            if spec.is_planned or not (spec.is_links or name in self.scoring.inputs):
                names.append(name)
        return tuple(names)

    def with_choices(self, tables: Sequence[Tensor]) -> Call:
        """Returns the call with the blocks that were chosen: a table of links for each of its `tops`."""
        chosen = {top.table: table for top, table in zip(self.pattern.tops, tables, strict=True)}
        return self._replace(scoring=self.scoring._replace(links={**self.scoring.links, **chosen}))

    def rounded(self) -> Call:
        """Returns the call with k and v as its layer attends to them. A second rounding may differ."""
        if not self.pattern.is_rounded:
            return self
        options = self.pattern.layer.options
        k = rounded(self.k, options.key_bits, self.backend_name)
        v = rounded(self.v, options.value_bits, self.backend_name)
        return self._replace(k=k, v=v, signature=None)

    def watch_inputs(self) -> None:
        """Raises if a checkpoint runs the call again, and an input outside its batch has changed."""
        if self.scoring.inputs or self.scoring.links:
            tables = {name: self.scoring.links[name] for name in self.pattern.link_inputs}
            watch_versions({**self.scoring.inputs, **tables})

    def table_rows(self) -> dict[str, int]:
        """Checks the caller's tables of links, and returns the number of rows in each."""
        inputs = {**self.batch.inputs, **self.scoring.links}
        tables = {node.table: inputs[node.table] for node in self.pattern.table_readers}
        for name, table in tables.items():
            links.check_table(name, table, self.q)
        return {name: table.shape[-2] for name, table in tables.items()}

    def check_input_shapes(self, queries: int, keys: int, cached: bool = False) -> None:
        """Checks the inputs' shapes against that many tokens. The batch checks those for each token."""
        batch_size, heads = self.q.shape[:2]
        kv_heads = self.k.shape[1]
        sizes = CallSizes(batch_size, heads, queries, keys, kv_heads, cached, self.pattern.layer.cross)
        for name, axes in self.pattern.input_axes.items():
            if name in self.scoring.inputs:
                check_shape(name, axes, self.scoring.inputs[name].shape, sizes)
            elif not self.pattern.inputs[name].is_per_token:
                check_shape(name, axes, self.batch.inputs[name].shape, sizes)

    def empty_results(self) -> tuple[Tensor, Tensor]:
        return empty_results(self.q, self.v)

    def zero_weights(self, keys: int) -> tuple[Tensor, ...]:
        """Returns what follows the log-sum-exp in its `Results`, with all weights 0 as yet."""
        return () if self.weights is None else (zero_weights(self.q, keys, self.weights == "summed"),)


class Keywords(NamedTuple):
    """The keywords of `Attention.forward` that make up a `Call`, in its order, as the caller gave them."""

    attention_mask: Array | None = None
    document_ids: Array | None = None
    query_mask: Array | None = None
    query_document_ids: Array | None = None
    parents: Array | None = None
    inputs: Mapping[str, Array] | None = None
    batch: PreparedBatch | None = None
    scale: float | None = None
    softcap: float | None = None
    sink_logits: Array | None = None
    dropout_p: float = 0.0


def read_call(
    pattern: Pattern,
    backend: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keywords: Keywords,
    training: bool = False,
    cached: bool = False,
    weights: WantedWeights = None,
    signature: Hashable | None = None,
) -> Call:
    """Returns the `Call` for the arguments of `Attention.forward`, or raises with what is wrong in them."""
    layer = pattern.layer
    if layer.pattern is None:
        raise ValueError(f"layer {layer.number} is {layer.kind}: it takes no q, k, v. See attnspec.build")
    device = "cpu" if not isinstance(q, Tensor) or q.is_cpu or q.is_meta else q.device.type
    if torch.is_autocast_enabled(device):
        q, k, v = (_autocast(x, torch.get_autocast_dtype(device)) for x in (q, k, v))
    check_tensors(q, k, v)
    if keywords.dropout_p != 0:
        rules.check_dropout(keywords.dropout_p)
    sinks = as_tensor(keywords.sink_logits)
    refuse_tangents(q, k, v, sinks)
    mask, ids, query_mask, query_ids, parents, inputs, prepared = keywords[:7]
    batch = NO_ARRAYS
    named: dict[str, Any] = {}  # all the inputs, however they came
    # The most common call has none of these, and is spared the work.
    if not (mask is ids is query_mask is query_ids is parents is inputs is prepared is None):
        named = by_lower_case_name(inputs)
        used = {name: as_input(name, x) for name, x in named.items() if name in pattern.inputs}
        arrays = by_name(mask, ids, query_mask, query_ids, parents)
        batch = read_keywords(prepared, arrays, bind_inputs(pattern, used).batch if used else {}, cached)
        check_given_once(used, () if prepared is None else prepared.inputs)
        named = {**named, **used, **batch.inputs}
    if named or pattern.inputs:
        check_input_names(layer, pattern.inputs, named)
    dropout_p = float(keywords.dropout_p) if training else 0.0
    seed = draw_seed(q.device) if dropout_p else None
    scale, softcap = rules.settle_options(layer.options, keywords.scale, keywords.softcap)
    scoring = read_scoring(pattern, q, k, named, scale, softcap, sinks, dropout_p, seed)
    if scoring.inputs:
        refuse_tangents(*scoring.inputs.values())
    call = Call(pattern, q, k, v, batch, scoring, backend, weights, signature)
    return call if cached else call.rounded()  # a cache packs k and v by itself


class BoundInputs(NamedTuple):
    """A call's inputs by where they go. One that is read in several ways is in several places."""

    batch: dict[str, Tensor]  # those that decide the plan, and integers for each token
    score: dict[str, Tensor]  # the other tables that the score reads
    links: dict[str, Tensor]  # the tables of links that kernels follow, the choices of `top` among them


def bind_inputs(pattern: Pattern, inputs: Mapping[str, Tensor]) -> BoundInputs:
    """Sorts the inputs that the layer reads by where they go, and leaves out the others.

    >>> pattern = pattern_of("input part, t, bias; same(part) | links(t) with score = qk + bias[h]", 0)
    >>> inputs = {"part": torch.zeros(1, 8).long(), "t": torch.zeros(1, 8, 2).long(), "bias": torch.ones(4)}
    >>> [list(place) for place in bind_inputs(pattern, inputs)]
    [['part'], ['bias'], ['t']]
    """
    bound = BoundInputs({}, {}, {})
    for name in pattern.op_inputs:
        if name not in inputs:
            continue
        x = inputs[name]
        if name not in pattern.inputs:  # the choices of a `top`
            bound.links[name] = x
            continue
        spec = pattern.inputs[name]
        is_token_vector = spec.is_per_token and not x.is_floating_point()
        if spec.is_planned or is_token_vector:
            bound.batch[name] = x
        if pattern.score is not None and name in pattern.score.axes and not is_token_vector:
            bound.score[name] = x
        if name in pattern.link_inputs:
            bound.links[name] = x
    return bound


def split_inputs(
    patterns: Sequence[Pattern], inputs: Mapping[str, object] | None, prepared: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns those of a whole model's `inputs` that belong in the batch that its layers share, and the rest.

    The rest are the **tables**, of which each layer gets those that it reads. Names are in lower case.
    `prepared` has the inputs that are in the batch already. An input that is missing, unknown or given twice
    raises ValueError.
    """
    tensors = {name: as_tensor(x) for name, x in by_lower_case_name(inputs).items() if x is not None}
    check_given_once(tensors, prepared)
    shared: dict[str, Tensor] = {}
    for pattern in patterns:
        check_input_names(pattern.layer, pattern.inputs, [*tensors, *prepared])
        shared.update(bind_inputs(pattern, tensors).batch)
    for name, tensor in shared.items():
        if tensor.is_floating_point() and tensor.numel():
            raise ValueError(
                f"input '{name}' has dtype {tensor.dtype}; expected integers or booleans, "
                "since a pattern reads it. Only a score takes floating point"
            )
    tables = {name: tensor for name, tensor in tensors.items() if name not in shared}
    return shared, tables


def read_by(pattern: Pattern, inputs: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """Returns those of `inputs` that one layer reads, or None if it reads none of them."""
    return {name: inputs[name] for name in pattern.inputs if name in inputs} or None


def _check_score_input(name: str, x: Tensor, q: Tensor) -> None:
    """Raises unless kernels can read this table of a score."""
    if x.layout != torch.strided or x.is_nested or x.dtype not in _INPUT_DTYPES:
        raise ValueError(
            f"input '{name}' is a {x.layout} tensor of {x.dtype}; expected a dense one of signed integers, "
            "uint8, booleans, float16, bfloat16, float32 or float64"
        )
    if x.is_floating_point() and x.device != q.device:
        raise ValueError(f"input '{name}' is on the {x.device} device; expected q's, {q.device}")


def read_scoring(
    pattern: Pattern,
    q: Tensor,
    k: Tensor,
    inputs: Mapping[str, Tensor],
    scale: float | None,
    softcap: float,
    sink_logits: Tensor | None,
    dropout_p: float,
    seed: Tensor | None,
) -> Scoring:
    """Returns how the call's pairs become weights, with the tables among `inputs`, all checked."""
    options = pattern.layer.options
    rules.check_sink_logits(options, None if sink_logits is None else sink_logits.shape, q.shape[1])
    if sink_logits is not None:
        if sink_logits.device != q.device:
            raise ValueError(f"sink_logits is on the {sink_logits.device} device; expected q's, {q.device}")
        sink_logits = sink_logits.to(statistics_dtype(q.dtype)).contiguous()
    if dropout_p:
        rules.check_dropout(dropout_p)
        if seed is None or (seed.numel(), seed.dtype, seed.device) != (1, torch.int64, q.device):
            raise ValueError("dropout needs a seed: one int64 on q's device")
    scale = int(q.shape[3]) ** -0.5 if scale is None else scale
    if pattern.score is None and not (pattern.link_inputs or pattern.tops):
        return Scoring(scale, softcap, options.alibi, sink_logits, dropout_p, seed)
    bound = bind_inputs(pattern, inputs)
    for name in bound.score:
        _check_score_input(name, bound.score[name], q)
    return Scoring(
        scale,
        softcap,
        options.alibi,
        sink_logits,
        dropout_p,
        seed,
        score=pattern.score,
        inputs=bound.score,
        first_query=k.shape[2] - q.shape[2],
        links=bound.links,
        queries=q.shape[2],
    )


def check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    """Raises unless they are dense tensors of shapes that fit, with one floating dtype and one device."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError(f"got q, k and v of {[type(x).__name__ for x in (q, k, v)]}; expected tensors")
    for x in (q, k, v):
        if x.layout != torch.strided or x.is_nested:
            raise ValueError("got a sparse or nested tensor; expected dense q, k and v (see document_ids)")
    rules.check_shapes(q.shape, k.shape, v.shape)
    dtype, device = q.dtype, q.device
    if dtype != k.dtype or dtype != v.dtype or dtype not in _DTYPES:
        raise ValueError(
            f"got q, k and v of {dtype}, {k.dtype} and {v.dtype}; expected the same dtype, "
            "one of float16, bfloat16, float32 and float64"
        )
    if device != k.device or device != v.device:
        raise ValueError(f"got q, k and v on {device}, {k.device} and {v.device}; expected the same device")


def draw_seed(device: torch.device) -> Tensor:
    """Returns a seed for dropout from torch's generator. It is on the device, so drawing never waits."""
    return torch.randint(2**62, (1,), device=device)


def zero_weights(q: Tensor, keys: int, is_summed: bool) -> Tensor:
    """Returns zeros for `Backend.add_weights` to add to."""
    batch_size, heads, queries, _ = q.shape
    return q.new_zeros(
        (batch_size, heads, 1 if is_summed else queries, keys), dtype=statistics_dtype(q.dtype)
    )


def empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns uninitialised results of the right shapes."""
    rows = q.shape[:3]
    return q.new_empty((*rows, v.shape[3])), q.new_empty((*rows, 2), dtype=statistics_dtype(q.dtype))


def _autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the tensor as autocast would give it to SDPA, which casts every float but float64."""
    return x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64 else x
