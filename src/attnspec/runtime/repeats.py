"""Calls that differ from an earlier one only in the values of q, k and v, as most of a model's calls do.

All that the runtime checks and decides about a call is fixed by its **signature**, if it has one. So once
such a call has run, its backend's `Repeat` is kept under that signature, and an equal call goes straight to
it. plans.py keeps those of plain calls, and a cache's tables those of its steps.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import cast

import torch
from torch import Tensor

from attnspec.backends.interface import Repeater
from attnspec.runtime import compat, tracing
from attnspec.runtime.batch import PreparedBatch
from attnspec.runtime.call import Call, Keywords, Pattern

_NUMBERS = {float, int, type(None)}


def signature(
    pattern: Pattern, backend: str, q: Tensor, k: Tensor, v: Tensor, keywords: Keywords
) -> Hashable | None:
    """Returns the signature of a call's unchecked arguments, or None if it has to go the whole way."""
    if tracing.needs_dispatcher(q, k, v) or compat.is_transformed() or compat.may_have_tangents():
        return None
    mask, ids, query_mask, query_ids, parents, inputs, batch, scale, softcap, sinks, dropout_p = keywords
    if not (mask is ids is query_mask is query_ids is parents is inputs is sinks is None):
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
    return pattern.text, pattern.traced_number, backend, layouts, q.dtype, k.dtype, v.dtype, scale, softcap


def repeater_of(call: Call) -> Repeater | None:
    """Returns the call's backend if it can repeat the call, which then reads just q, k and v, in place."""
    pattern = call.pattern
    if call.signature is None or pattern.inputs or pattern.tops:
        return None
    if any(x.stride(3) != 1 for x in (call.q, call.k, call.v)) or not hasattr(call.backend, "repeat"):
        return None
    return cast(Repeater, call.backend)
