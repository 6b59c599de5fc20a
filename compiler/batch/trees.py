"""The shape of a batch's trees, from each token's parent.

With `parents=`, a token gives what it would on its own **path** from the root, alone. So its position is its
depth, and it may see only its ancestors. Each tree is cut into **chains**: a chain goes on through the child
that has the most descendants, and each other child starts a new one, a **level** further down. That at least
halves the descendants, so a path crosses no more than log2(tokens) chains, whatever the tree.

Tokens are numbered as **nodes**: depth first, and along the chain first. Here a prompt `p` has two answers:

    token      p  p  a  b  b          p - p - b - b      level 0
    parents   -1  0  1  1  3               \\
    node       0  1  4  2  3                a            level 1

>>> forest, node = Forest.of(np.array([-1, 0, 1, 1, 3]))
>>> node.tolist(), forest.depth[node].tolist(), forest.level[node].tolist()
([0, 1, 4, 2, 3], [0, 1, 2, 2, 3], [0, 0, 1, 0, 0])
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from attnspec import stored

Ints = NDArray[np.int64]

ROOT = -1  # in the place of a parent


@stored.storable
@dataclass(frozen=True, eq=False)
class Forest:
    """All the trees of a batch. Each array has an entry for each node."""

    parent: Ints
    depth: Ints
    stop: Ints  # its descendants are the nodes after it, up to this one
    chain: Ints  # the first node of its chain
    level: Ints

    @staticmethod
    def of(parent: Ints) -> tuple[Forest, Ints]:
        """Returns the forest in which each token has that earlier one for a parent, and each token's node."""
        is_child = parent != ROOT
        jumps = _jumps(parent)
        size = _descendants(jumps, len(parent))
        # Siblings come together, the largest first. Roots keep their order.
        order = np.argsort(((parent + 1) << 32) - size * is_child, kind="stable")
        before = np.cumsum(size[order]) - size[order]
        is_first = np.diff(parent[order], prepend=ROOT - 1) != 0
        in_earlier_siblings = np.empty_like(parent)
        in_earlier_siblings[order] = before - np.maximum.accumulate(before * is_first)

        forks = is_child & (in_earlier_siblings > 0)
        node, depth, level = (
            _down_paths(jumps, x) for x in (in_earlier_siblings + is_child, is_child, forks)
        )
        token = np.empty_like(node)  # of each node
        token[node] = np.arange(len(node))
        chain = np.maximum.accumulate((node * (forks | ~is_child))[token])
        parent_node = np.where(is_child, node[parent], ROOT)
        return Forest(parent_node[token], depth[token], (node + size)[token], chain, level[token]), node

    def is_on_path(self, node: Ints, other: Ints) -> NDArray[np.bool_]:
        """Returns whether `other` is the node or one of its ancestors. The two broadcast."""
        return (other <= node) & (node < self.stop[other])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in vars(self).values())


def check_parents(parents: Ints, real: NDArray[np.bool_] | None) -> None:
    """Raises ValueError unless each real token's parent is an earlier real token of its row, or -1.

    Both are (batch or 1, length). What stands at padding is not read.
    """
    parents, is_real = np.broadcast_arrays(parents, True if real is None else real)
    is_earlier = (parents >= 0) & (parents < np.arange(parents.shape[1]))
    has_real_parent = is_earlier & np.take_along_axis(is_real, parents * is_earlier, 1)
    wrong = np.argwhere(is_real & ~has_real_parent & (parents != ROOT))
    if len(wrong):
        row, slot = wrong[0]
        raise ValueError(
            f"parents has {parents[row, slot]} at slot {slot} of row {row}"
            + (", which is padding" if is_earlier[row, slot] else "")
            + "; expected the slot of an earlier real token of this call, or -1 for a root"
        )


def _jumps(parent: Ints) -> list[Ints]:
    """Returns each token's ancestor 1, 2, 4, … steps up. A last entry stands for all that is above a root."""
    above = len(parent)
    ancestor = np.append(np.where(parent == ROOT, above, parent), above)
    jumps = []
    while ancestor.min() < above:
        jumps.append(ancestor)
        ancestor = ancestor[ancestor]
    return jumps


def _descendants(jumps: list[Ints], tokens: int) -> Ints:
    """Returns how many tokens have each one on their path. Each jump doubles the distance that is counted."""
    counts = np.ones(tokens + 1)
    for ancestor in jumps:
        counts += np.bincount(ancestor, counts)
    return counts[:-1].astype(np.int64)


def _down_paths(jumps: list[Ints], values: NDArray[np.integer | np.bool_]) -> Ints:
    """Returns the sum of the values on each token's path, its own included."""
    sums = np.append(values, 0).astype(np.int64)
    for ancestor in jumps:
        sums += sums[ancestor]
    return sums[:-1]
