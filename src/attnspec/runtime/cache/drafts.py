"""A cached call with `parents`, from its first layer until `Cache.keep` picks a path for each row.

Its tokens are **drafts**. Each layer attends with them as usual, and then commits nothing: it only sets their
keys aside. `keep` stores the chosen ones, as if a call had brought just those.

A step lists a row's drafts after its cached keys, in the order of their slots. A kernel then reads that list
through the query's **path**, which says where among the drafts each of its ancestors lies.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.backends.interface import ORDINAL, POSITION, CacheTables, NewTokens
from attnspec.backends.upload import to_device
from attnspec.compiler.batch import NODE, Arrays, Ints, check_takes_trees, number_tokens
from attnspec.compiler.batch.trees import ROOT
from attnspec.runtime.call import Call

KEEP_FIRST = "the cache holds the drafts of a call with parents, and cache.keep(slots) must come next"

_ALONG_PATH = slice(
    POSITION, ORDINAL + 1, ORDINAL - POSITION
)  # the two fields that count a token's ancestors


@stored.storable
class DraftKeys(NamedTuple):
    """What a layer stores of each token."""

    k: Tensor
    v: Tensor
    inputs: Mapping[str, Tensor]  # (batch or 1, tokens)
    backend: str

    def at(self, slots: Ints) -> DraftKeys:
        """Returns those of the slots (batch, count). Any token stands in for a -1."""
        rows, picked = np.broadcast_arrays(np.arange(len(slots))[:, None], slots)
        index = np.stack([rows, picked])
        row, slot = to_device(index, self.k.device)
        inputs = {
            name: x.expand(len(slots), -1)[*to_device(index, x.device)] for name, x in self.inputs.items()
        }
        k, v = (x[row, :, slot].transpose(1, 2) for x in (self.k, self.v))
        return DraftKeys(k, v, inputs, self.backend)


@stored.storable
class Drafts:
    """The trees of one step, and the keys that layers have set aside for them."""

    def __init__(self, call: Call) -> None:
        shape = len(call.q), call.q.shape[2]
        arrays = call.batch.documents(*shape)
        assert arrays.parents is not None
        self.real = np.broadcast_to(True if arrays.real is None else arrays.real, shape).copy()
        self.parents = np.where(self.real, arrays.parents, ROOT)
        self._given = _arrays_of(call)
        self.layers: set[int] = set()  # that have had the step
        self.keys: dict[int, DraftKeys] = {}  # by layer; of layers that share their keys, by the last
        self._on_device: dict[torch.device, tuple[Tensor, ...]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_device": {}}

    def check(self, call: Call) -> None:
        """Raises ValueError unless the call brings the same drafts to another layer, which can take trees."""
        layer = call.pattern.layer
        if layer.number in self.layers or call.batch.parents is None:
            raise ValueError(f"layer {layer.number} cannot take more tokens: {KEEP_FIRST}")
        check_takes_trees(layer)
        if self.layers and _arrays_of(call) != self._given:
            raise ValueError(
                f"layer {layer.number} got other parents or other padding than layer "
                f"{min(self.layers)} in the same step"
            )

    def check_paths(self, slots: Ints) -> None:
        """Raises ValueError unless each row of the slots goes down from a root, with -1 for padding."""
        rows, count = self.parents.shape
        if slots.ndim != 2 or len(slots) != rows:
            raise ValueError(f"slots has shape {slots.shape}; expected (batch, count) = ({rows}, count)")
        row, place = np.nonzero(slots != -1)
        slot = slots[row, place]
        before = np.where(np.diff(row, prepend=-1) == 0, np.roll(slot, 1), ROOT)
        within = slot.clip(0, count - 1)
        is_token = (slot == within) & self.real[row, within]
        for wrong in np.flatnonzero(~is_token | (self.parents[row, within] != before)):
            expected = "a root" if before[wrong] == ROOT else f"a child of slot {before[wrong]}"
            found = (
                f"whose parent is {self.parents[row, within][wrong]}" if is_token[wrong] else "no real token"
            )
            raise ValueError(
                f"slots has {slot[wrong]} in row {row[wrong]}, {found}; expected {expected}, or -1"
            )

    def on_paths(self, new: NewTokens, tables: CacheTables, length: int) -> NewTokens:
        """Renumbers drafts that `Decoder.append` has added to a cache of that length, each along its path."""
        device = tables.length.device
        if device not in self._on_device:
            self._on_device[device] = tuple(to_device(array, device) for array in self._paths())
        paths, off_path, counts = self._on_device[device]
        first = length - tables.start
        tables.tokens[_ALONG_PATH, tables.spare[:, :, first : first + paths.shape[1]]] -= off_path
        new.queries[_ALONG_PATH] -= off_path
        return new._replace(entries=new.entries - counts, paths=paths)

    def _paths(self) -> tuple[np.ndarray, Ints, Ints]:
        """Returns `NewTokens.paths`, how many earlier drafts are off each path, and each row's count."""
        rows, count = self.parents.shape
        tokens = number_tokens(Arrays(count, self.real, parents=self.parents), rows)
        assert tokens.forest is not None
        node, depth, ordinal = by_slot = np.zeros((3, rows, count), np.int64)
        by_slot[:, tokens.row, tokens.slot] = tokens.values[NODE], tokens.position, tokens.ordinal
        paths = np.zeros((rows, count, 1 + count), np.int32)
        paths[:, :, 0] = depth + 1
        if len(tokens):
            is_on_path = tokens.forest.is_on_path(node[:, :, None], node[:, None]) & self.real[:, None]
            row, slot, ancestor = np.nonzero(is_on_path)
            paths[row, slot, 1 + depth[row, ancestor]] = ordinal[row, ancestor]
        return paths, ordinal - depth, self.real.sum(1)


def _arrays_of(call: Call) -> dict[str, object]:
    """Returns the call's parents and any mask, in a form that can be compared."""
    return {name: array.tolist() for name, array in call.batch.arrays.items()}
