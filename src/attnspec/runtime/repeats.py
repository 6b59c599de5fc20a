"""Calls that differ from an earlier one only in the values of q, k and v, as most of a model's calls do.

All that the runtime checks and decides about a call is fixed by its **signature**, if it has one. So once
such a call has run, its backend's `Repeat` is kept under that signature, and an equal call goes straight to
it. plans.py keeps those of plain calls, and a cache's tables those of its steps. A step may also bring sink
logits, and small tables for its score.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, cast

import torch
from torch import Tensor

from attnspec.backends.interface import Repeater
from attnspec.compiler.inputs import slot_axes
from attnspec.runtime import compat, tracing
from attnspec.runtime.batch import PreparedBatch
from attnspec.runtime.call import Call, Keywords, Pattern

_NUMBERS = {float, int, type(None)}
_TABLE_DTYPES = torch.float32, torch.float16, torch.bfloat16
_MOST_COPIED = 2**14  # entries of a table


def signature(
    pattern: Pattern, backend: str, q: Tensor, k: Tensor, v: Tensor, keywords: Keywords
) -> Hashable | None:
    """Returns the signature of a call's unchecked arguments, or None if it has to go the whole way."""
    if tracing.needs_dispatcher(q, k, v) or compat.is_transformed() or compat.may_have_tangents():
        return None
    mask, ids, query_mask, query_ids, parents, inputs, batch, scale, softcap, sinks, dropout_p = keywords
    if not (mask is ids is query_mask is query_ids is parents is None):
        return None
    if batch is not None and (type(batch) is not PreparedBatch or batch.arrays or batch.inputs):
        return None
    if type(dropout_p) is not float or dropout_p or not {type(scale), type(softcap)} <= _NUMBERS:
        return None
    try:
        if not (q.is_cpu and k.is_cpu and v.is_cpu) or torch.is_autocast_enabled("cpu"):
            return None
        layouts = q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride()
    except (AttributeError, RuntimeError):  # no dense tensors, as the checks will say
        return None
    key = pattern.text, pattern.traced_number, backend, layouts, q.dtype, k.dtype, v.dtype, scale, softcap
    if inputs is sinks is None:
        return key
    if inputs is not None and (type(inputs) is not dict or tuple(inputs) != tuple(pattern.inputs)):
        return None
    tables = tables_of(keywords)
    if not all(map(_is_small_table, tables)):
        return None
    return key, sinks is None, inputs is None, *[(x.shape, x.dtype) for x in tables]


def tables_of(keywords: Keywords) -> list[Any]:
    """Returns the sink logits, if there are any, and then the inputs."""
    inputs = [*(keywords.inputs or {}).values()]
    return inputs if keywords.sink_logits is None else [keywords.sink_logits, *inputs]


def _is_small_table(x: object) -> bool:
    if not isinstance(x, Tensor) or tracing.needs_dispatcher(x) or x.layout != torch.strided:
        return False
    return x.is_cpu and x.dtype in _TABLE_DTYPES and x.numel() <= _MOST_COPIED


def with_own_tables(call: Call) -> tuple[Call, list[Tensor]]:
    """Returns a step with copies of its `tables_of`, and those copies, into which a repeat copies its own."""
    scoring = call.scoring
    with torch.inference_mode(False):
        sinks = None if scoring.sink_logits is None else scoring.sink_logits.detach().clone()
        inputs = {name: x.detach().clone() for name, x in scoring.inputs.items()}
    copies = tables_of(Keywords(inputs=inputs, sink_logits=sinks))
    return call._replace(scoring=scoring._replace(sink_logits=sinks, inputs=inputs)), copies


def repeater_of(call: Call) -> Repeater | None:
    """Returns the call's backend if it can repeat the call, which then reads q, k and v in place."""
    pattern = call.pattern
    if call.signature is None or call.batch_inputs or pattern.link_inputs or pattern.tops:
        return None
    if any(map(slot_axes, pattern.input_axes.values())):  # such a table must be checked against each length
        return None
    if any(x.stride(3) != 1 for x in (call.q, call.k, call.v)) or not hasattr(call.backend, "repeat"):
        return None
    return cast(Repeater, call.backend)
