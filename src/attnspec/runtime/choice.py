"""The choices of `top` in a call without a cache."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from attnspec.backends.links import top
from attnspec.runtime.call import Call
from attnspec.runtime.plans import workload_of


def choose(call: Call) -> list[Tensor]:
    """A table for each of the pattern's `tops`."""
    q, k = call.q.detach().resolve_neg(), call.k.detach().resolve_neg()
    candidates = partial(top.all_blocks, workload_of(call), k, q.shape[2])
    with torch.autocast(q.device.type, enabled=False):
        return [top.choose(x, call.backend, q, k.shape[2], candidates) for x in call.pattern.tops]
