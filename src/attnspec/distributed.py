"""Opens the sharded stacks that release 0.1 pickled, under the names that it gave their classes."""

from __future__ import annotations

import sys
from typing import Any

from attnspec.compiler.layout import Layout
from attnspec.sharding import layer
from attnspec.sharding.sequence import restore
from attnspec.sharding.stack import ShardedStack

__all__ = ["ShardedAttention", "ShardedStack", "SharedSequence", "Team"]

sys.modules |= {
    f"{__name__}.{name}": sys.modules[__name__] for name in ("layer", "sequence", "stack", "team")
}


class Team:
    """It only receives the stored fields, as does `SharedSequence`."""


class SharedSequence:
    pass


class ShardedAttention(layer.ShardedAttention):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """A sequence now knows its layers, so each layer makes it anew for all that have been read."""
        super().__setstate__(state)
        self.__class__ = layer.ShardedAttention  # type: ignore[assignment]
        stored = state["sequence"]
        (layers := vars(stored).setdefault("layers", [])).append(self)
        layout = Layout(tuple(each.layer for each in layers))
        sequence = restore(stored.team.group, layout, stored.assignment)
        for each in layers:
            each.sequence = sequence
