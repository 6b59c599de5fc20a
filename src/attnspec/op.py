"""Attention as registered PyTorch ops. Planning happens inside them, so tracers see one opaque call.

`attend` takes a checked `Call`. If autograd or a tracer must see it, it is flattened into `Arguments`, goes
through torch's dispatcher, and becomes a `Call` again inside the op. Each of the three ops (`choose`,
`attention` and `attention_backward`) has a real function, and a fake one that gives only the results' shapes.

Exported programs store the ops' names and schemas: both must keep their meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from attnspec.backends.interface import Outputs, Problem, statistics_dtype
from attnspec.backends.links.top import empty_table
from attnspec.backends.lse import fill_unseen, pair_lse, sink_gradient, whole_gradient, whole_lse
from attnspec.runtime import compat, flops, plans, sdpa, tracing
from attnspec.runtime.batch import ARRAY_NAMES, PreparedBatch, by_name, snapshot
from attnspec.runtime.call import (
    Call,
    Results,
    bind_inputs,
    check_tensors,
    empty_results,
    pattern_of,
    read_scoring,
)
from attnspec.runtime.refills import changed_error

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sink_logits, Tensor? seed, Tensor? attention_mask, "
    "Tensor? document_ids, Tensor[] inputs, str pattern, int layer, str backend, float? scale, "
    "float softcap, float dropout_p, Tensor? handle=None, Tensor? query_mask=None, "
    "Tensor? query_document_ids=None, bool paired_lse=False, bool keeps_layout=False, Tensor? parents=None"
)


class Arguments(NamedTuple):
    """A `Call` in the types that a schema allows, in the order of `SCHEMA`."""

    q: Tensor
    k: Tensor
    v: Tensor
    sink_logits: Tensor | None
    seed: Tensor | None
    attention_mask: Tensor | None
    document_ids: Tensor | None
    inputs: Sequence[Tensor]  # in the order of `Pattern.op_inputs`
    pattern: str  # the text of a file with this one layer
    layer: int  # its number, which seeds `random`
    backend: str
    scale: float | None
    softcap: float
    dropout_p: float
    handle: Tensor | None = None  # the `PreparedBatch`'s hash of its arrays
    query_mask: Tensor | None = None
    query_document_ids: Tensor | None = None
    # Whether the log-sum-exp is in pairs. Programs of 0.1 and 0.2 take one float a row.
    paired_lse: bool = False
    # Whether the output lies in memory as q does, and each gradient as its tensor. Else they are contiguous.
    keeps_layout: bool = False
    parents: Tensor | None = None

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
        """Returns the inputs by name. The choices of `top` are among them once they have been made."""
        pattern = pattern_of(self.pattern, self.layer)
        names = pattern.inputs if len(self.inputs) == len(pattern.inputs) else pattern.op_inputs
        return dict(zip(names, self.inputs, strict=True))

    def batch_inputs(self) -> dict[str, Tensor]:
        """Returns the inputs that belong to the call's batch."""
        if not self.inputs:
            return {}
        return bind_inputs(pattern_of(self.pattern, self.layer), self.named_inputs()).batch

    def batch(self, cached: bool = False) -> PreparedBatch:
        """Returns the call's batch. Arrays that came with no handle are copied, unless the call is cached."""
        inputs = self.batch_inputs()
        arrays = by_name(*(getattr(self, name) for name in ARRAY_NAMES))
        if self.handle is None and not cached:
            return snapshot(arrays, inputs)
        return PreparedBatch(arrays, inputs, self.handle)

    def tensors(self) -> tuple[Tensor | None, ...]:
        """Returns those named in `TENSORS`, and then the inputs. `with_tensors` puts such a list back."""
        return *(getattr(self, name) for name in TENSORS), *self.inputs

    def with_tensors(self, tensors: Sequence[Any]) -> Arguments:
        return self._replace(
            **dict(zip(TENSORS, tensors, strict=False)), inputs=list(tensors[len(TENSORS) :])
        )

    def without_tensors(self) -> Arguments:
        return self.with_tensors([None] * len(TENSORS))

    def with_strides(self, result: Tensor, like: Tensor) -> Tensor:
        """Returns a result with the strides that the op promises, whichever kernel made it."""
        return sdpa.laid_out_as(result, like) if self.keeps_layout else result.contiguous()

    def empty_like(self, x: Tensor) -> Tensor:
        """Returns room for the gradient of `x`, with the strides that the op promises."""
        return torch.empty_like(x) if self.keeps_layout else x.new_empty(x.shape)

    def call(self, cached: bool = False) -> Call:
        """Returns the `Call`, checked again: an exported program calls the op with no module before it."""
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


def attend(call: Call) -> Results:
    """Returns the results of a call without a cache. It goes through the ops only if torch must see it."""
    if call.pattern.tops:
        call = with_choices(call)
    if not needs_dispatcher(call):
        return _run(call)
    attention_op = torch.ops.attnspec.attention.capturable if plans.can_be_captured(call) else attention
    return attention_op(*Arguments.of(call))


def needs_dispatcher(call: Call) -> bool:
    return tracing.needs_dispatcher(*call.differentiable, call.batch.handle, *call.scoring.links.values())


def with_choices(call: Call) -> Call:
    """Returns the call with the blocks that each `top` chooses, unless it has them already."""
    if all(top.table in call.scoring.links for top in call.pattern.tops):
        return call
    if not needs_dispatcher(call):
        return call.with_choices(plans.choose(call))
    choose_op = torch.ops.attnspec.choose.capturable if plans.can_be_captured(call) else choose
    with torch.no_grad():
        return call.with_choices(choose_op(*Arguments.of(call)))


def _run(call: Call) -> Results:
    """Plans the call, and returns what SDPA or else its backend gives."""
    work = plans.workload_of(call)
    backend = call.backend
    q = call.q
    if q.numel() and call.k.numel():
        if fused := sdpa.forward(call, work):
            return fused
        problem = Problem(work, q, call.k, call.v, call.scoring)
        results = backend.forward(problem, q.dtype)
        plans.keep_repeat(call, problem)
        return results
    out, lse = call.empty_results()
    return out.zero_(), fill_unseen(lse, call.scoring.sink_logits)


# The ops' functions. Their `values` are the fields of `Arguments`.


def _choose(*values: Any) -> list[Tensor]:
    return plans.choose(Arguments(*values).call())


def _empty_choices(*values: Any) -> list[Tensor]:
    arguments = Arguments(*values)
    tops = pattern_of(arguments.pattern, arguments.layer).tops
    return [empty_table(top, arguments.q, arguments.k.shape[2]) for top in tops]


def _forward(*values: Any) -> tuple[Tensor, Tensor]:
    tracing.refuse_onnx()
    arguments = Arguments(*values)
    out, lse = _run(arguments.call())
    return arguments.with_strides(out, arguments.q), lse if arguments.paired_lse else whole_lse(lse)


def _empty_results(*values: Any) -> tuple[Tensor, Tensor]:
    tracing.refuse_onnx()
    arguments = Arguments(*values)
    # Torch sends a call here if any one tensor is on the meta device.
    if not arguments.q.is_meta and any(x is not None and x.is_meta for x in arguments.tensors()):
        raise ValueError(
            f"got a tensor on the meta device, which holds no values, beside q on {arguments.q.device}"
        )
    out, lse = empty_results(arguments.q, arguments.v)
    if arguments.keeps_layout:
        out = torch.empty_like(arguments.q)
    return out, lse if arguments.paired_lse else whole_lse(lse)


def _backward(
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    *values: Any,
    learned: Sequence[int] = (),
) -> tuple[Any, ...]:
    """Returns the gradients of q, k and v, each row's delta, and the gradients of some inputs.

    `learned` has those inputs' places among all. A row's delta is `out · grad_out - grad_lse`. It serves only
    for the gradient of the sink logits, and may be zeros in a call without them.
    """
    arguments = Arguments(*values)
    call = arguments.call()
    scoring = call.scoring._replace(learned=tuple(call.pattern.op_inputs[place] for place in learned))
    inputs = [scoring.inputs[name] for name in scoring.learned]
    q, k, v = call.q, call.k, call.v
    rows = q.shape[:3]
    _check_results(arguments, out, lse, grad_out, grad_lse)
    if not (q.numel() and k.numel()):
        delta = lse.new_zeros(rows) if grad_lse is None else -grad_lse.contiguous()
        return (
            *(arguments.empty_like(x).zero_() for x in (q, k, v)),
            delta,
            [x.new_zeros(x.shape) for x in inputs],
        )
    lse = lse.contiguous() if arguments.paired_lse else pair_lse(lse)
    work = plans.workload_of(call)
    if grad_lse is None:
        of_qkv = sdpa.backward(call, work, out, lse, grad_out)
        if of_qkv:
            return *map(arguments.with_strides, of_qkv, (q, k, v)), lse.new_zeros(rows), []
    else:
        grad_lse = grad_lse.contiguous()
    grads = call.backend.backward(
        Problem(work, q, k, v, scoring), Outputs(out, lse, grad_out, grad_lse), q.dtype
    )
    of_inputs = [grad.to(x.dtype) for grad, x in zip(grads.inputs, inputs, strict=True)]
    return *map(arguments.with_strides, grads[:3], (q, k, v)), grads.delta, of_inputs


def _check_results(
    arguments: Arguments, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
) -> None:
    """Raises unless these fit the arguments. Kernels read them by address, and trust their sizes."""
    q, v = arguments.q, arguments.v
    rows = q.shape[:3]
    statistics = statistics_dtype(q.dtype)
    for x, shape, dtype in (
        (out, (*rows, v.shape[3]), q.dtype),
        (grad_out, (*rows, v.shape[3]), q.dtype),
        (lse, (*rows, 2) if arguments.paired_lse else rows, statistics),
        (grad_lse, rows, statistics),
    ):
        if x is not None and (x.shape, x.dtype, x.device) != (shape, dtype, q.device):
            raise ValueError(
                f"got a result or gradient of {tuple(x.shape)}, {x.dtype} on {x.device}; "
                f"expected {tuple(shape)}, {dtype} on {q.device}"
            )


def _empty_gradients(
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    *values: Any,
    learned: Sequence[int] = (),
) -> tuple[Any, ...]:
    arguments = Arguments(*values)
    of_qkv = map(arguments.empty_like, (arguments.q, arguments.k, arguments.v))
    inputs = [arguments.inputs[place] for place in learned]
    return *of_qkv, lse.new_empty(lse.shape[:3]), [x.new_empty(x.shape) for x in inputs]


def save_call(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    """Saves a call for backward, with copies of the arrays that the caller might fill again by then."""
    arguments = Arguments(*inputs)
    batch = arguments.batch()  # without a handle the arrays are the caller's own, and may be filled again
    ctx.learned = [place for place, x in enumerate(arguments.inputs) if x.requires_grad]
    named = arguments.named_inputs()
    tables = {name: named[name] for name in pattern_of(arguments.pattern, arguments.layer).link_inputs}
    named |= {name: table.clone() for name, table in tables.items()} | batch.inputs
    copies: dict[str, Any] = {**batch.arrays, "handle": batch.handle, "inputs": [*named.values()]}
    arguments = arguments._replace(**copies)
    versions = table_versions(tables.values())
    ctx.save_for_backward(*output, versions, *arguments.tensors())
    ctx.settings = arguments.without_tensors()
    ctx.digests = _digest(batch.handle), _digest(versions)
    ctx.set_materialize_grads(False)


def saved_call(ctx: Any, results: int) -> tuple[Sequence[Tensor], Arguments]:
    """Returns what `save_call` has kept: that many results, and the arguments."""
    tensors = ctx.saved_tensors
    versions, *saved = tensors[results:]
    arguments = ctx.settings.with_tensors(saved)
    # Under activation checkpointing, the saved tensors are a second run's, and `ctx` is the first run's.
    digests = zip(ctx.digests, map(_digest, (arguments.handle, versions)), strict=True)
    if any(then and now and then != now for then, now in digests):
        raise changed_error("attention_mask, document_ids, parents or an input")
    return tensors[:results], arguments


def table_versions(tables: Iterable[Tensor]) -> Tensor | None:
    """Returns how often each table has been written to, or None. One that stays on the device has no hash."""
    real = [] if tracing.is_recorded() else [x for x in tables if tracing.has_memory(x)]
    counts = [compat.write_count(x) for x in real if not x.is_inference()]
    return torch.tensor(counts, device="cpu") if counts else None


def _digest(handle: Tensor | None) -> bytes | None:
    """Returns the bytes of a small CPU tensor, or None if it has no values to read."""
    if handle is None or not tracing.has_memory(handle) or tracing.is_recorded():
        return None
    # Selective checkpointing refuses an op that only one of its runs has.
    with compat.without_dispatch_modes():
        return handle.numpy().tobytes()


def _differentiate(
    backward: Callable[..., Any], ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None
) -> tuple[Any, ...]:
    """Returns the gradients of the attention op's arguments. `backward` is the overload to get them from."""
    tracing.refuse_tangents(grad_out, grad_lse)
    (out, lse), arguments = saved_call(ctx, results=2)
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    if not arguments.paired_lse:  # one float a row may be too coarse, so the pairs are computed again
        arguments = arguments._replace(paired_lse=True)
        lse = attention(*arguments)[1]
    elif grad_lse is not None:
        grad_lse = whole_gradient(grad_lse)
    *of_qkv, delta, of_learned = backward(out, lse, grad_out, grad_lse, *arguments, learned=ctx.learned)
    gradients = as_gradients(arguments, lse, [*of_qkv, delta, *of_learned], ctx.learned)
    return tuple(gradients)[: len(ctx.needs_input_grad)]  # torch leaves out last arguments with defaults


def as_gradients(
    arguments: Arguments, lse: Tensor, results: Sequence[Tensor], learned: Sequence[int]
) -> Arguments:
    """Returns the backward op's results, each in the place of its argument. The other places hold None."""
    grad_q, grad_k, grad_v, delta, *of_learned = results
    of_sinks = None if arguments.sink_logits is None else sink_gradient(arguments.sink_logits, lse, delta)
    named = {"q": grad_q, "k": grad_k, "v": grad_v, "sink_logits": of_sinks}
    return in_their_places(arguments, named, of_learned, learned)


def in_their_places(
    arguments: Arguments, named: dict[str, Any], of_learned: Sequence[Tensor], learned: Sequence[int]
) -> Arguments:
    """Returns gradients as `Arguments`: some by name, and those of the inputs in the places `learned`."""
    by_place = dict(zip(learned, of_learned, strict=True))
    grads = named | {"inputs": [by_place.get(place) for place in range(len(arguments.inputs))]}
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
    torch.library.register_autograd(f"attnspec::attention{_suffix}", _gradients, setup_context=save_call)
    torch.library.register_autograd(f"attnspec::attention_backward{_suffix}", refuse_second_derivative)


def _count_flops(arguments: Arguments, backward: bool) -> int:
    """Returns a call's FLOPs, for `FlopCounterMode`.

    Fake arrays count as one document with no padding; fake inputs and symbolic sizes, as all pairs. A fake
    table of links counts as the most that one of its size could give.
    """
    q, k = arguments.q, arguments.k
    inputs = arguments.batch_inputs()
    arrays = *(getattr(arguments, name) for name in ARRAY_NAMES), *inputs.values()
    has_values = all(x is None or tracing.has_memory(x) for x in arrays)
    is_unknown = not has_values and (inputs or q.shape[2] > k.shape[2])
    if is_unknown or not all(type(size) is int for size in (*q.shape, *k.shape)):
        pairs = q.shape[0] * q.shape[1] * q.shape[2] * k.shape[2]
    else:
        unknown: dict[str, Any] = {} if has_values else dict.fromkeys((*ARRAY_NAMES, "handle"))
        call = arguments._replace(**unknown).call()
        pairs = flops.count_pairs(plans.workload_of(call), q, arguments.v, call.scoring)
    return pairs * flops.per_pair(q, arguments.v, backward)


@register_flop_formula(torch.ops.attnspec.attention, get_raw=True)
def _forward_flops(*values: Any, out_val: Any) -> int:
    return _count_flops(Arguments(*values), backward=False)


@register_flop_formula(torch.ops.attnspec.attention_backward, get_raw=True)
def _backward_flops(*values: Any, **_: Any) -> int:
    return _count_flops(Arguments(*values[4:]), backward=True)
