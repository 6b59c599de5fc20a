"""What `FlopCounterMode` counts: the matrix products of the pairs that a call sees, as it does for SDPA.

The counter sees ops. op.py gives it a formula for the attention op, from `count_pairs`. Cached and
sharded calls reach their kernels with no such op, so `counted` reports them through one that does nothing.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
import torch.onnx
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from attnspec.backends.interface import Scoring
from attnspec.backends.links import bind_links
from attnspec.backends.links.tensors import DeviceLinks, link_tiles
from attnspec.compiler.plan import Draws, LinkedPass
from attnspec.compiler.planner.build import Workload
from attnspec.runtime import compat
from attnspec.runtime.tracing import has_memory, is_traced

_UNWATCHED = nullcontext()
_PAIRS_AT_ONCE = 2**20


def per_pair(q: Tensor, v: Tensor, backward: bool = False) -> int:
    """Returns the FLOPs of one pair of a query and a key.

    Backward forms the scores again, and then the gradients of the weights, of V, of Q and of K.
    """
    return 2 * (3 * q.shape[3] + 2 * v.shape[3] if backward else q.shape[3] + v.shape[3])


def count_pairs(work: Workload, q: Tensor, v: Tensor, scoring: Scoring) -> int:
    """Returns the pairs that a call sees over all rows and heads. A fake table of links counts as full."""
    if work.has_parts:
        return sum(count_pairs(part, q, v, scoring) for part in work.parts)
    copies = len(q) if work.batch.rows == 1 else 1  # one planned row may stand for all
    total = work.plan.pairs * copies
    if not all(map(has_memory, scoring.links.values())):
        return total + copies * sum(_most_pairs(linked, scoring) for linked in work.plan.linked)
    with compat.without_dispatch_modes():
        device = next((x.device for x in scoring.links.values()), torch.device("cpu"))
        like = torch.empty(1, device=device).expand(q.shape)  # q itself may be fake
        for links in bind_links(work, like, v, scoring):
            for tiles in link_tiles(DeviceLinks(work, links, device), len(q), 0, _PAIRS_AT_ONCE):
                total += int(tiles.seen.sum()) * tiles.head.shape[1]
    return total


def _most_pairs(linked: LinkedPass, scoring: Scoring) -> int:
    """Returns the most pairs that the pass could have, whatever its links are."""
    source = linked.source
    links = source.links if isinstance(source, Draws) else int(scoring.links[source.table].shape[-1])
    allowed = (linked.hi - linked.lo).sum(axis=0, dtype=np.int64)
    return int(np.minimum(allowed, links * linked.block).sum()) * len(linked.heads)


def is_counting() -> bool:
    """Returns whether a `FlopCounterMode` is on. The mode that it pushes is of a private class beside it."""
    return is_traced() and any(
        type(mode).__module__ == FlopCounterMode.__module__ for mode in compat.dispatch_modes()
    )


def counted(
    work: Workload, q: Tensor, v: Tensor, scoring: Scoring, backward: bool = False
) -> AbstractContextManager[object]:
    """Reports the FLOPs of a cached or sharded call's kernel, and returns a context to run the kernel in."""
    if not is_traced():
        return _UNWATCHED
    seen = count_pairs(work, q, v, scoring)
    torch.ops.attnspec.flops(seen * per_pair(q, v, backward))
    return uncounted()


def uncounted() -> AbstractContextManager[object]:
    """Returns a context that hides a backend's torch ops from the counter, so that all count alike."""
    return compat.without_dispatch_modes() if is_traced() else _UNWATCHED


torch.library.define("attnspec::flops", "(int count) -> ()")
torch.library.impl("attnspec::flops", "default", lambda count: None)


@register_flop_formula(torch.ops.attnspec.flops, get_raw=True)
def _reported(count: int, **_: object) -> int:
    return count
