"""Context parallelism on torch.distributed: ranks share a sequence, and send only the keys that are seen."""

from __future__ import annotations

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from attnspec import module
from attnspec.compiler.layout import Layer, Layout
from attnspec.sharding.assignment import assign
from attnspec.sharding.group import Group
from attnspec.sharding.layer import ShardedAttention
from attnspec.sharding.sequence import SharedSequence
from attnspec.sharding.stack import ShardedStack


def context_parallel(
    stack: module.Stack | Layout | Layer | str, n: int, group: ProcessGroup | DeviceMesh | None = None
) -> ShardedStack:
    """The stack for a sequence of `n` tokens that the ranks of `group`, by default all, share.

    Every rank of the group must call this, and then the same layers in the same order.
    """
    ranks = Group(group)
    with ranks.agreement("context_parallel") as check:
        if isinstance(stack, Layout | Layer | str):
            stack = module.compile(stack)
        if not isinstance(stack, module.Stack):
            raise TypeError(
                f"got a {type(stack).__name__}; expected a stack from attnspec.compile, "
                "or the .stack of a model from attnspec.build"
            )
        if stack.layout.cross:
            raise ValueError(
                "context_parallel shares out one sequence, and a cross file has two. Give each rank its own "
                "queries and all the keys, or its own keys, and join the results with attnspec.merge"
            )
        assignment = assign(stack.layout, n, ranks.size)
        check.facts |= {
            "the pattern": str(stack.layout),
            "n": assignment.n,
            "the assignment": assignment.name,
        }
    sequence = SharedSequence(ranks, assignment, stack.layout)
    return ShardedStack(ShardedAttention(layer, sequence) for layer in stack)
