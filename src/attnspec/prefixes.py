"""`attnspec.prefix_tree`: merges sequences of token ids into one row of trees, for `parents=`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.compiler.batch import MAX_TOKENS, Ints, integers
from attnspec.compiler.batch.trees import ROOT
from attnspec.runtime.batch import Array, as_tensor, to_numpy


@stored.storable
class PrefixTree(NamedTuple):
    """Sequences with their common prefixes merged. Its tensors are of int64."""

    input_ids: Tensor  # (1, length)
    position_ids: Tensor  # (1, length): each token's depth
    parents: Tensor  # (1, length): the slot of the token before it in its sequences, or -1
    paths: tuple[Tensor, ...]  # each sequence's slots


def prefix_tree(sequences: Iterable[Array]) -> PrefixTree:
    """Returns one row in which sequences of token ids share their common prefixes.

    `model(tree.input_ids, parents=tree.parents).logits[0, tree.paths[s]]` is then a patterned model's result
    on sequence `s`. Tokens are in the order of their first sequences, and on the first sequence's device.

    Args:
        sequences: Vectors of integers with no padding, as lists, arrays or tensors; or the rows of a matrix.

    Raises:
        ValueError: If a sequence is no vector of integers, or all have more than 2³¹ - 1 tokens.

    >>> tree = prefix_tree([[7, 8, 1], [7, 8, 2, 3]])
    >>> tree.input_ids.tolist(), tree.parents.tolist(), tree.paths[1].tolist()
    ([[7, 8, 1, 2, 3]], [[-1, 0, 1, 1, 3]], [0, 1, 3, 4])
    """
    tensors = [_as_tensor(number, sequence) for number, sequence in enumerate(sequences)]
    if sum(tensor.numel() for tensor in tensors) > MAX_TOKENS:
        raise ValueError(f"the sequences have more than {MAX_TOKENS:,} tokens, which is the limit")
    trie = _Trie()
    paths = [trie.add(_token_ids(number, tensor)) for number, tensor in enumerate(tensors)]
    input_ids, depths, parents = np.zeros((3, trie.length), np.int64)
    for ids, path in zip(trie.sequences, paths, strict=True):
        input_ids[path] = ids
        depths[path] = np.arange(len(path))
        parents[path] = np.append(ROOT, path)[:-1]

    def placed(array: Ints) -> Tensor:
        return torch.from_numpy(array).to(tensors[0].device if tensors else "cpu")

    return PrefixTree(
        placed(input_ids[None]), placed(depths[None]), placed(parents[None]), (*map(placed, paths),)
    )


def _as_tensor(number: int, sequence: Array) -> Tensor:
    if isinstance(sequence, str):
        raise ValueError(f"sequence {number} is the text {sequence[:20]!r}; expected a vector of token ids")
    return as_tensor(sequence)


def _token_ids(number: int, sequence: Tensor) -> Ints:
    if sequence.ndim != 1:
        raise ValueError(
            f"sequence {number} has shape {tuple(sequence.shape)}; expected a vector of token ids"
        )
    return integers(f"sequence {number}", to_numpy(sequence))


class _Trie:
    """The sequences so far. What one adds to the earlier ones is a **branch**, in consecutive slots."""

    def __init__(self) -> None:
        self.length = 0
        self.sequences: list[Ints] = []
        # By the slot that it hangs from and its first token: a branch's first slot, and its tokens.
        self._branches: dict[tuple[int, int], tuple[int, Ints]] = {}

    def add(self, ids: Ints) -> Ints:
        """Returns the slots of a sequence, with new ones for what follows its longest known prefix."""
        self.sequences.append(ids)
        path = np.empty_like(ids)
        done = 0
        while done < len(ids):
            rest = ids[done:]
            fork = int(path[done - 1]) if done else ROOT, int(rest[0])
            if fork not in self._branches:
                self._branches[fork] = self.length, rest
                self.length += len(rest)
            first_slot, branch = self._branches[fork]
            differs = branch[: len(rest)] != rest[: len(branch)]
            shared = int(np.append(differs, True).argmax())
            path[done : done + shared] = first_slot + np.arange(shared)
            done += shared
        return path
