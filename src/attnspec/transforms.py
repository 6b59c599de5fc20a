"""Attention under the transforms of `torch.func`, such as `grad` and `vmap`.

Those cannot use the autograd that op.py registers. So each of its three ops is wrapped here in an
`autograd.Function` with a rule for `vmap`. Their tensors come as one flat list, in the order of
`op.Arguments.tensors`, and all else as one `_Settings`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnspec import op
from attnspec.backends.lse import whole_gradient
from attnspec.runtime.batch import ARRAY_NAMES
from attnspec.runtime.call import Call, Results
from attnspec.runtime.tracing import NO_FORWARD_MODE

_RESULTS = 4  # out, lse and their gradients, which come first among backward's tensors


@dataclass(frozen=True)
class _Settings:
    """All but the tensors, as one value that torch does not look into."""

    arguments: op.Arguments
    rows_are_alike: bool  # nothing but the masks and ids depends on a row's place in the batch
    learned: tuple[int, ...] = ()  # the places of the inputs that need a gradient


def attend(call: Call) -> Results:
    """Returns the results of a call that runs under a transform."""
    if torch.is_grad_enabled():  # torch.func would miss that a table was filled again before backward
        links = {name: table.clone() for name, table in call.scoring.links.items()}
        call = call._replace(scoring=call.scoring._replace(links=links))
    arguments = op.Arguments.of(call)
    pattern = call.pattern
    rows_are_alike = not (
        arguments.inputs or arguments.dropout_p or pattern.reads_row or pattern.score_reads_row
    )
    settings = _Settings(arguments.without_tensors(), rows_are_alike)
    choices = _Choose.apply(settings, *arguments.tensors()) if pattern.tops else ()
    return _Attention.apply(settings, *arguments.tensors(), *choices)


class _Choose(torch.autograd.Function):
    """The op that chooses blocks for `top`. It has no gradient."""

    @staticmethod
    def forward(settings: _Settings, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(op.choose(*settings.arguments.with_tensors(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(NO_FORWARD_MODE)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], settings: _Settings, *tensors: Tensor | None) -> Any:
        return _map(_Choose.apply, settings, info.batch_size, in_dims[1:], tensors, op.TENSORS), 0


class _Attention(torch.autograd.Function):
    """The attention op."""

    @staticmethod
    def forward(settings: _Settings, *tensors: Tensor | None) -> tuple[Tensor, Tensor]:
        return op.attention(*settings.arguments.with_tensors(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.settings = inputs[0]
        ctx.save_for_backward(*output, *inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1 + len(op.TENSORS) :]
        learned = tuple(place for place, is_wanted in enumerate(wanted) if is_wanted)
        settings = replace(ctx.settings, learned=learned)
        results = _Backward.apply(settings, out, lse, grad_out, whole_gradient(grad_lse), *tensors)
        arguments = settings.arguments.with_tensors(tensors)
        return None, *op.as_gradients(arguments, lse, results, settings.learned).tensors()

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(NO_FORWARD_MODE)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], settings: _Settings, *tensors: Tensor | None) -> Any:
        return _map(_Attention.apply, settings, info.batch_size, in_dims[1:], tensors, op.TENSORS), 0


class _Backward(torch.autograd.Function):
    """The backward op. It is a function of its own since `vmap` of `grad` maps over backward too."""

    @staticmethod
    def forward(settings: _Settings, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        arguments = settings.arguments.with_tensors(tensors[_RESULTS:])
        *results, of_inputs = op.attention_backward(*tensors[:_RESULTS], *arguments, learned=settings.learned)
        return *results, *of_inputs

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Saves nothing, as there is no second derivative."""

    backward = jvp = staticmethod(op.refuse_second_derivative)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], settings: _Settings, *tensors: Tensor | None) -> Any:
        names = ("result",) * _RESULTS + op.TENSORS
        return _map(_Backward.apply, settings, info.batch_size, in_dims[1:], tensors, names), 0


def _map(
    apply: Callable[..., Any],
    settings: _Settings,
    count: int,
    dims: Sequence[int | None],
    tensors: Sequence[Any],
    names: Sequence[str],
) -> tuple[Tensor, ...]:
    """Returns the results of `apply` for each of `count` samples, stacked on a new first axis.

    `dims` has each tensor's axis of samples, or None where all share it, and `names` names the tensors before
    the inputs. The samples become more batch rows of one call where that means the same.
    """
    run = partial(apply, settings)
    if not settings.rows_are_alike or dims[names.index("sink_logits")] is not None:
        if not count:
            raise ValueError("vmap got no samples; with this layer, attention needs at least one")
        samples = [
            run(*(x if dim is None else x.select(dim, sample) for x, dim in zip(tensors, dims, strict=True)))
            for sample in range(count)
        ]
        return tuple(map(torch.stack, zip(*samples, strict=True)))
    rows = tensors[0].shape[1 if dims[0] == 0 else 0]  # of one sample

    def fold(name: str, x: Tensor | None, dim: int | None) -> Tensor | None:
        """Returns the tensor with its samples' rows end to end, unless it serves all rows as it is."""
        if x is None or name == "sink_logits" or (name in ARRAY_NAMES and dim is None and len(x) == 1):
            return x
        if name == "handle":  # it stands for the masks and ids before they were folded
            return None
        x = x[None] if dim is None else x.movedim(dim, 0)
        return x.expand(count, rows if name in ARRAY_NAMES else -1, *x.shape[2:]).flatten(0, 1)

    # Where rows are alike, the only inputs are the choices of `top`.
    names = (*names, *["choice"] * (len(tensors) - len(names)))
    return tuple(result.unflatten(0, (count, rows)) for result in run(*map(fold, names, tensors, dims)))
