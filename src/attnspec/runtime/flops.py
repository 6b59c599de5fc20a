"""What `FlopCounterMode` counts: the matrix products of the pairs that a call sees, as it does for SDPA."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.flop_counter import register_flop_formula

from attnspec.compiler.plan import Plan
from attnspec.compiler.planner.workload import Workload
from attnspec.runtime.tracing import is_traced

_UNWATCHED = nullcontext()


def per_pair(q: Tensor, v: Tensor, backward: bool = False) -> int:
    """Backward forms the scores again, then the gradients of the weights, of V, of Q and of K."""
    return 2 * (3 * q.shape[3] + 2 * v.shape[3] if backward else q.shape[3] + v.shape[3])


def pairs(plan: Plan, batch_size: int, slots: range | None = None) -> int:
    """Over all rows and heads, for the queries in those slots, by default all."""
    total = 0
    for each in plan.passes:
        keys, slot = each.keys_per_query(), plan.batch.queries.slot[each.queries]
        keys = keys if slots is None else keys[(slots.start <= slot) & (slot < slots.stop)]
        total += int(keys.sum()) * len(each.heads)
    return total * (batch_size if plan.batch.rows == 1 else 1)


def counted(
    work: Workload, q: Tensor, v: Tensor, first: int = 0, backward: bool = False
) -> AbstractContextManager[Any]:
    """Around a kernel of a cached or sharded call, which no op stands for. `first` is q's first slot."""
    if not is_traced():
        return _UNWATCHED
    seen = pairs(work.plan, len(q), range(first, first + q.shape[2]))
    torch.ops.attnspec.flops(seen * per_pair(q, v, backward))
    return _disable_current_modes()  # or a backend made of torch ops would count twice


torch.library.define("attnspec::flops", "(int count) -> ()")
torch.library.impl("attnspec::flops", "default", lambda count: None)


@register_flop_formula(torch.ops.attnspec.flops, get_raw=True)
def _reported(count: int, **_: Any) -> int:
    return count
