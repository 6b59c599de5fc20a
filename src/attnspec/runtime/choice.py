"""The choices of `top` in a call without a cache."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from attnspec.backends.links import top
from attnspec.compiler import ir
from attnspec.runtime.call import Call
from attnspec.runtime.plans import workload_of


def choose(call: Call) -> list[Tensor]:
    """A table for each of the pattern's `tops`."""
    q, k = call.q.detach().resolve_neg(), call.k.detach().resolve_neg()
    candidates = partial(top.all_blocks, workload_of(call), k, q.shape[2])
    with torch.autocast(q.device.type, enabled=False):
        return [top.choose(x, call.backend, q, _room(x, q, k), candidates) for x in call.pattern.tops]


def empty_table(node: ir.Top, q: Tensor, k: Tensor) -> Tensor:
    return top.empty_table(node, q, _room(node, q, k))


def _room(node: ir.Top, q: Tensor, k: Tensor) -> int:
    """The keys and a block to spare, or a tracer would guard on whether the table is one link wide."""
    return k.shape[2] + max((sizes.block for sizes in top.heads_by_sizes(node, int(q.shape[1]))), default=0)
