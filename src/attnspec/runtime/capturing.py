"""Which calls `torch.compile` may put in its CUDA graphs: those whose launches follow from shapes alone."""

from __future__ import annotations

import torch

from attnspec.backends.arguments import MAX_HEAD_DIM
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.simplify.faults import possible_faults
from attnspec.runtime import dispatch, tracing
from attnspec.runtime.call import Call
from attnspec.runtime.pattern import pattern_of


def can_be_captured(call: Call) -> bool:
    """An exported program does not know yet where its tensors will lie."""
    if not torch.compiler.is_compiling() or tracing.is_exporting():
        return False
    q, scoring = call.q, call.scoring
    if call.batch.arrays or call.batch_inputs:
        return False
    # The host checks the range of a score's integers, and copies a table that is elsewhere.
    if not all(x.is_floating_point() for x in scoring.inputs.values()):
        return False
    if any(x.device != q.device for x in scoring.links.values()):
        return False
    if q.shape[3] > MAX_HEAD_DIM or call.v.shape[3] > MAX_HEAD_DIM:
        return False
    return tracing.constant(_keeps_off_the_host, call.pattern.text, call.backend_name, q.device, q.dtype)


def _keeps_off_the_host(text: str, backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    if (dispatch.fastest(device, dtype) if backend == "auto" else backend) not in ("triton", "cpu"):
        return False
    pattern = pattern_of(text, 0)
    if not (pattern.link_inputs or pattern.tops):
        return True
    # If some pair could raise, the host looks whether the call's links lead to it.
    known: dict = dict.fromkeys((ir.QUERY, ir.KEY), (0.0, MAX_TOKENS - 1.0))
    known[ir.LENGTH] = 1.0, float(MAX_TOKENS)
    return pattern.score is None and not any(possible_faults(pattern.layer.predicate, known))
