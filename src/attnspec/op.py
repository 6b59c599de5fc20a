"""Attention as a registered PyTorch op. Planning happens inside it, so tracers see one opaque call.

Exported programs store the op's name and schema: both must keep their meaning.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.flop_counter import register_flop_formula

from attnspec.backends.interface import statistics_dtype
from attnspec.backends.links.top import empty_table
from attnspec.backends.lse import fill_unseen, pair_lse, sink_gradient, whole_gradient, whole_lse
from attnspec.runtime import flops, plans, refills, sdpa, tracing
from attnspec.runtime.batch import ARRAY_NAMES, PreparedBatch, by_name, snapshot
from attnspec.runtime.call import Call, check_tensors, empty_results, for_batch, pattern_of, read_scoring
from attnspec.runtime.plans import workload_of

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sink_logits, Tensor? seed, Tensor? attention_mask, "
    "Tensor? document_ids, Tensor[] inputs, str pattern, int layer, str backend, float? scale, "
    "float softcap, float dropout_p, Tensor? handle=None, Tensor? query_mask=None, "
    "Tensor? query_document_ids=None, bool paired_lse=False, bool keeps_layout=False"
)


class Arguments(NamedTuple):
    """A `Call` in the types that a schema allows."""

    q: Tensor
    k: Tensor
    v: Tensor
    sink_logits: Tensor | None
    seed: Tensor | None
    attention_mask: Tensor | None
    document_ids: Tensor | None
    inputs: Sequence[Tensor]
    pattern: str
    layer: int
    backend: str
    scale: float | None
    softcap: float
    dropout_p: float
    handle: Tensor | None = None
    query_mask: Tensor | None = None
    query_document_ids: Tensor | None = None
    # Whether the log-sum-exp is the pairs of `backends.lse`. Programs of 0.1 and 0.2 take one float a row.
    paired_lse: bool = False
    # Whether the output lies in memory as q does, and each gradient as its tensor. Else they are contiguous.
    keeps_layout: bool = False

    @staticmethod
    def of(call: Call) -> Arguments:
        pattern, batch, scoring = call.pattern, call.batch, call.scoring
        named = {**scoring.links, **batch.inputs, **scoring.inputs}
        return Arguments(
            q=call.q,
            k=call.k,
            v=call.v,
            sink_logits=scoring.sink_logits,
            seed=scoring.seed,
            **{name: batch.arrays.get(name) for name in ARRAY_NAMES},
            inputs=[named[name] for name in pattern.op_inputs if name in named],
            pattern=pattern.text,
            layer=pattern.traced_number if torch.compiler.is_compiling() else pattern.layer.number,
            backend=call.backend_name,
            scale=scoring.scale,
            softcap=scoring.softcap,
            dropout_p=scoring.dropout_p,
            handle=batch.handle,
            paired_lse=True,
            keeps_layout=sdpa.keeps_layout(call),
        )

    def named_inputs(self) -> dict[str, Tensor]:
        """The choices of `top` come last, once they are made."""
        pattern = pattern_of(self.pattern, self.layer)
        names = pattern.inputs if len(self.inputs) == len(pattern.inputs) else pattern.op_inputs
        return dict(zip(names, self.inputs, strict=True))

    def batch(self, cached: bool = False) -> PreparedBatch:
        inputs = for_batch(pattern_of(self.pattern, self.layer), self.named_inputs())
        arrays = by_name(self.attention_mask, self.document_ids, self.query_mask, self.query_document_ids)
        if self.handle is None and not cached:
            return snapshot(arrays, inputs)
        return PreparedBatch(arrays, inputs, self.handle)

    def tensors(self) -> tuple[Tensor | None, ...]:
        return *(getattr(self, name) for name in TENSORS), *self.inputs

    def with_tensors(self, tensors: Sequence[Any]) -> Arguments:
        return self._replace(
            **dict(zip(TENSORS, tensors, strict=False)), inputs=list(tensors[len(TENSORS) :])
        )

    def without_tensors(self) -> Arguments:
        return self.with_tensors([None] * len(TENSORS))

    def laid_out(self, result: Tensor, like: Tensor) -> Tensor:
        """Returns a result with the strides that the op promises, whichever kernel made it."""
        return sdpa.laid_out_as(result, like) if self.keeps_layout else result.contiguous()

    def empty_like(self, x: Tensor) -> Tensor:
        return torch.empty_like(x) if self.keeps_layout else x.new_empty(x.shape)

    def call(self, cached: bool = False) -> Call:
        """An exported program calls the op with no module before it, and the kernels trust what they get."""
        check_tensors(self.q, self.k, self.v)
        pattern = pattern_of(self.pattern, self.layer)
        settings = self.scale, self.softcap, self.sink_logits, self.dropout_p, self.seed
        scoring = read_scoring(pattern, self.q, self.k, self.named_inputs(), *settings)
        return Call(pattern, self.q, self.k, self.v, self.batch(cached), scoring, self.backend)


TENSORS = ("q", "k", "v", "sink_logits", "seed", *ARRAY_NAMES, "handle")

_SCHEMAS = {
    # An op of its own, so that backward gets the very choices that forward had.
    "choose": f"({SCHEMA}) -> Tensor[]",
    "attention": f"({SCHEMA}) -> (Tensor, Tensor)",
    "attention_backward": f"(Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, {SCHEMA}, *, "
    "int[] learned=[]) -> (Tensor, Tensor, Tensor, Tensor, Tensor[])",
}
# A CUDA graph would replay what an op once read on the host, so `torch.compile` keeps these out of its
# graphs. Each has an overload for the calls that read nothing there.
for _name, _schema in _SCHEMAS.items():
    torch.library.define(f"attnspec::{_name}", _schema, tags=torch.Tag.cudagraph_unsafe)
    torch.library.define(f"attnspec::{_name}.capturable", _schema)
choose = torch.ops.attnspec.choose.default
attention = torch.ops.attnspec.attention.default
attention_backward = torch.ops.attnspec.attention_backward.default


def attend(call: Call) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp in pairs."""
    if not tracing.needs_dispatcher(*call.differentiable, call.batch.handle, *call.scoring.links.values()):
        return _run(call.with_choices(plans.choose(call)) if call.pattern.tops else call)
    ops, is_capturable = torch.ops.attnspec, plans.can_be_captured(call)
    if call.pattern.tops:
        with torch.no_grad():
            call = call.with_choices(
                (ops.choose.capturable if is_capturable else choose)(*Arguments.of(call))
            )
    return (ops.attention.capturable if is_capturable else attention)(*Arguments.of(call))


def _run(call: Call) -> tuple[Tensor, Tensor]:
    work, backend, q = workload_of(call), call.backend, call.q
    if q.numel() and call.k.numel():
        return sdpa.forward(call, work) or backend.forward(work, q, call.k, call.v, call.scoring, q.dtype)
    out, lse = call.empty_results()
    return out.zero_(), fill_unseen(lse, call.scoring.sink_logits)


def _choose(*arguments: Any) -> list[Tensor]:
    return plans.choose(Arguments(*arguments).call())


def _empty_choices(*arguments: Any) -> list[Tensor]:
    given = Arguments(*arguments)
    return [empty_table(x, given.q, given.k.shape[2]) for x in pattern_of(given.pattern, given.layer).tops]


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    tracing.refuse_onnx()
    given = Arguments(*arguments)
    out, lse = _run(given.call())
    return given.laid_out(out, given.q), lse if given.paired_lse else whole_lse(lse)


def _empty_results(*arguments: Any) -> tuple[Tensor, Tensor]:
    tracing.refuse_onnx()
    given = Arguments(*arguments)
    tensors = given.tensors()
    if not given.q.is_meta and any(x is not None and x.is_meta for x in tensors):  # torch sends that here too
        raise ValueError(
            f"got a tensor on the meta device, which holds no values, beside q on {given.q.device}"
        )
    out, lse = empty_results(given.q, given.v)
    if given.keeps_layout:
        out = torch.empty_like(given.q)
    return out, lse if given.paired_lse else whole_lse(lse)


def _backward(
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    *arguments: Any,
    learned: Sequence[int] = (),
) -> tuple[Any, ...]:
    """The gradients of q, k and v, each row's delta if sink logits need it, and those of the inputs there."""
    given = Arguments(*arguments)
    call = given.call()
    scoring = call.scoring._replace(learned=tuple(call.pattern.op_inputs[place] for place in learned))
    inputs = [scoring.inputs[name] for name in scoring.learned]
    q, k, v = call.q, call.k, call.v
    rows, statistics = q.shape[:3], statistics_dtype(q.dtype)
    for x, shape, dtype in (
        (out, (*rows, v.shape[3]), q.dtype),
        (grad_out, (*rows, v.shape[3]), q.dtype),
        (lse, (*rows, 2) if given.paired_lse else rows, statistics),
        (grad_lse, rows, statistics),
    ):
        if x is not None and (x.shape, x.dtype, x.device) != (shape, dtype, q.device):
            raise ValueError(
                f"got a result or gradient of {tuple(x.shape)}, {x.dtype} on {x.device}; "
                f"expected {tuple(shape)}, {dtype} on {q.device}"
            )
    if not (q.numel() and k.numel()):
        delta = lse.new_zeros(rows) if grad_lse is None else -grad_lse.contiguous()
        return (
            *(given.empty_like(x).zero_() for x in (q, k, v)),
            delta,
            [x.new_zeros(x.shape) for x in inputs],
        )
    lse = lse.contiguous() if given.paired_lse else pair_lse(lse)
    results = out, lse, grad_out, None if grad_lse is None else grad_lse.contiguous()
    work = workload_of(call)
    if grad_lse is None and (of_qkv := sdpa.backward(call, work, *results[:3])):
        return *map(given.laid_out, of_qkv, (q, k, v)), lse.new_zeros(rows), []
    grads = call.backend.backward(work, q, k, v, scoring, *results, q.dtype)
    of_inputs = [grad.to(x.dtype) for grad, x in zip(grads.inputs, inputs, strict=True)]
    return *map(given.laid_out, grads[:3], (q, k, v)), grads.delta, of_inputs


def _empty_gradients(
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    *arguments: Any,
    learned: Sequence[int] = (),
) -> tuple[Any, ...]:
    given = Arguments(*arguments)
    inputs = [given.inputs[place] for place in learned]
    delta = lse.new_empty(lse.shape[:3])
    return *map(given.empty_like, (given.q, given.k, given.v)), delta, [x.new_empty(x.shape) for x in inputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    given = Arguments(*inputs)
    batch = given.batch()  # without a handle the arrays are the caller's own, and may be filled again
    ctx.learned = [place for place, x in enumerate(given.inputs) if x.requires_grad]
    named = given.named_inputs()
    tables = {name: named[name] for name in pattern_of(given.pattern, given.layer).link_inputs}
    named |= {name: table.clone() for name, table in tables.items()} | batch.inputs
    copies: dict[str, Any] = {**batch.arrays, "handle": batch.handle, "inputs": [*named.values()]}
    given = given._replace(**copies)
    versions = table_versions(tables.values())
    ctx.save_for_backward(*output, versions, *given.tensors())
    ctx.settings = given.without_tensors()
    ctx.digests = _digest(batch.handle), _digest(versions)
    ctx.set_materialize_grads(False)


def table_versions(tables: Iterable[Tensor]) -> Tensor | None:
    """How often each has been written to: a table that stays on the device has no hash."""
    real = [] if tracing.is_recorded() else [x for x in tables if tracing.has_memory(x)]
    counts = [x._version for x in real if not x.is_inference()]
    return torch.tensor(counts, device="cpu") if counts else None


def _digest(handle: Tensor | None) -> bytes | None:
    if handle is None or not tracing.has_memory(handle) or tracing.is_recorded():
        return None
    with _disable_current_modes():  # selective checkpointing refuses an op that only one of its runs has
        return handle.numpy().tobytes()


def _differentiate(
    backward: Any, ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None
) -> tuple[Any, ...]:
    tracing.refuse_tangents(grad_out, grad_lse)
    out, lse, versions, *saved = ctx.saved_tensors
    given = ctx.settings.with_tensors(saved)
    digests = zip(ctx.digests, map(_digest, (given.handle, versions)), strict=True)
    if any(then and now and then != now for then, now in digests):
        raise refills.changed_error("attention_mask, document_ids or an input")
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    if not given.paired_lse:  # one float a row may be too coarse, so the pairs are computed again
        given = given._replace(paired_lse=True)
        lse = attention(*given)[1]
    elif grad_lse is not None:
        grad_lse = whole_gradient(grad_lse)
    *of_qkv, delta, of_learned = backward(out, lse, grad_out, grad_lse, *given, learned=ctx.learned)
    return tuple(as_gradients(given, lse, [*of_qkv, delta, *of_learned], ctx.learned))[
        : len(ctx.needs_input_grad)
    ]


def as_gradients(
    given: Arguments, lse: Tensor, results: Sequence[Tensor], learned: Sequence[int]
) -> Arguments:
    """The backward op's results, each in the place of its argument. The other places hold None."""
    grad_q, grad_k, grad_v, delta, *of_learned = results
    of_sinks = None if given.sink_logits is None else sink_gradient(given.sink_logits, lse, delta)
    by_place = dict(zip(learned, of_learned, strict=True))
    inputs = [by_place.get(place) for place in range(len(given.inputs))]
    grads = {"q": grad_q, "k": grad_k, "v": grad_v, "sink_logits": of_sinks, "inputs": inputs}
    return Arguments._make(map(grads.get, Arguments._fields))


def refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError("attnspec attention has no second derivative")


for _suffix, _overload in ("", "default"), (".capturable", "capturable"):
    for _name, _real, _fake in (
        ("choose", _choose, _empty_choices),
        ("attention", _forward, _empty_results),
        ("attention_backward", _backward, _empty_gradients),
    ):
        torch.library.impl(f"attnspec::{_name}{_suffix}", "default", _real)
        torch.library.register_fake(f"attnspec::{_name}{_suffix}", _fake)
    _gradients = partial(_differentiate, getattr(torch.ops.attnspec.attention_backward, _overload))
    torch.library.register_autograd(f"attnspec::attention{_suffix}", _gradients, setup_context=_save)
    torch.library.register_autograd(f"attnspec::attention_backward{_suffix}", refuse_second_derivative)


def _count_flops(given: Arguments, backward: bool) -> int:
    """Fake arrays count as one document with no padding; fake inputs and symbolic sizes, as all pairs.

    A fake table of links counts as the most that one of its size could.
    """
    q, k, pattern, named = given.q, given.k, pattern_of(given.pattern, given.layer), given.named_inputs()
    inputs = for_batch(pattern, named)
    arrays = *(getattr(given, name) for name in ARRAY_NAMES), *inputs.values()
    has_values = all(x is None or tracing.has_memory(x) for x in arrays)
    is_unknown = not has_values and (inputs or q.shape[2] > k.shape[2])
    if is_unknown or not all(type(size) is int for size in (*q.shape, *k.shape)):
        pairs = q.shape[0] * q.shape[1] * q.shape[2] * k.shape[2]
    else:
        unknown: dict[str, Any] = {} if has_values else dict.fromkeys((*ARRAY_NAMES, "handle"))
        call = given._replace(**unknown).call()
        pairs = flops.pairs(workload_of(call), q, given.v, call.scoring)
    return pairs * flops.per_pair(q, given.v, backward)


@register_flop_formula(torch.ops.attnspec.attention, get_raw=True)
def _forward_flops(*arguments: Any, out_val: Any) -> int:
    return _count_flops(Arguments(*arguments), backward=False)


@register_flop_formula(torch.ops.attnspec.attention_backward, get_raw=True)
def _backward_flops(*arguments: Any, **_: Any) -> int:
    return _count_flops(Arguments(*arguments[4:]), backward=True)
