"""What `FlopCounterMode` counts: the matrix products of the pairs that a call sees, as it does for SDPA."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from attnspec.backends.interface import Scoring
from attnspec.backends.links import bind_links
from attnspec.backends.links.tensors import DeviceLinks
from attnspec.backends.links.tiles import link_tiles
from attnspec.compiler.plan import Draws, LinkedPass
from attnspec.compiler.planner.build import Workload
from attnspec.runtime.tracing import has_memory, is_traced

_UNWATCHED = nullcontext()
_PAIRS_AT_ONCE = 2**20


def per_pair(q: Tensor, v: Tensor, backward: bool = False) -> int:
    """Backward forms the scores again, then the gradients of the weights, of V, of Q and of K."""
    return 2 * (3 * q.shape[3] + 2 * v.shape[3] if backward else q.shape[3] + v.shape[3])


def pairs(work: Workload, q: Tensor, v: Tensor, scoring: Scoring) -> int:
    """Over all rows and heads, with the call's links."""
    total = work.plan.pairs * (len(q) if work.batch.rows == 1 else 1)
    if not all(map(has_memory, scoring.links.values())):
        most = sum(_most_pairs(each, scoring) for each in work.plan.linked)
        return total + most * (len(q) if work.batch.rows == 1 else 1)
    with _disable_current_modes():
        device = next((x.device for x in scoring.links.values()), torch.device("cpu"))
        like = torch.empty(1, device=device).expand(q.shape)  # q itself may be fake
        for links in bind_links(work, like, v, scoring):
            for tiles in link_tiles(DeviceLinks(work, links, device), len(q), 0, _PAIRS_AT_ONCE):
                total += int(tiles.seen.sum()) * tiles.head.shape[1]
    return total


def _most_pairs(each: LinkedPass, scoring: Scoring) -> int:
    source = each.source
    links = source.links if isinstance(source, Draws) else int(scoring.links[source.table].shape[-1])
    allowed = (each.hi - each.lo).sum(axis=0, dtype=np.int64)
    return int(np.minimum(allowed, links * each.block).sum()) * len(each.heads)


def is_counting() -> bool:
    return is_traced() and any(
        type(x).__module__ == FlopCounterMode.__module__ for x in _get_current_dispatch_mode_stack()
    )


def counted(
    work: Workload, q: Tensor, v: Tensor, scoring: Scoring, backward: bool = False
) -> AbstractContextManager[Any]:
    """Around a kernel of a cached or sharded call, which no op stands for."""
    if not is_traced():
        return _UNWATCHED
    seen = pairs(work, q, v, scoring)
    torch.ops.attnspec.flops(seen * per_pair(q, v, backward))
    return uncounted()


def uncounted() -> AbstractContextManager[Any]:
    """Or a backend that is made of torch ops would count more than the others."""
    return _disable_current_modes() if is_traced() else _UNWATCHED


torch.library.define("attnspec::flops", "(int count) -> ()")
torch.library.impl("attnspec::flops", "default", lambda count: None)


@register_flop_formula(torch.ops.attnspec.flops, get_raw=True)
def _reported(count: int, **_: Any) -> int:
    return count
