"""`attnspec.prepare`: a step's padding, documents and inputs, copied to the host once.

A prepared batch is only tensors, so tracers and autograd carry it as they do any other argument.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec.compiler import batch as host
from attnspec.runtime.tracing import needs_dispatcher


class PreparedBatch:
    """Pass it to each layer as `batch=`.

    `handle` is a hash of the arrays, then one byte: whether plans may outlive the batch. `plans` finds them
    by that hash, and keeps them for as long as the handle's memory lives. It is None if there is no array.
    """

    def __init__(
        self,
        attention_mask: Tensor | None,
        document_ids: Tensor | None,
        inputs: dict[str, Tensor],
        handle: Tensor | None,
    ) -> None:
        self.attention_mask = attention_mask
        self.document_ids = document_ids
        self.inputs = inputs
        self.handle = handle

    def positions(self, batch_size: int, length: int) -> Tensor:
        """Each slot's `i`, and -1 at padding: (batch_size or 1, length), on the CPU."""
        arrays = self.attention_mask, self.document_ids
        if arrays[0] is None and arrays[1] is None:
            return torch.arange(length, device="cpu")[None]
        return torch.ops.attnspec.positions(*arrays, batch_size, length)

    def documents(self, batch_size: int, length: int) -> host.Arrays:
        return host.read_documents(
            length, batch_size, *map(to_numpy, (self.attention_mask, self.document_ids))
        )

    def keywords(self, input_names: Sequence[str]) -> dict[str, Any]:
        """The arrays in numpy, for `read_arrays`."""
        return {
            "attention_mask": to_numpy(self.attention_mask),
            "document_ids": to_numpy(self.document_ids),
            "inputs": {name: to_numpy(self.inputs[name]) for name in input_names},
        }

    @property
    def shares_plans(self) -> bool:
        """Whether its plans are kept for a later batch that is equal to it."""
        return self.handle is None or bool(self.handle.numpy()[-1])


NO_ARRAYS = PreparedBatch(None, None, {}, None)


def prepare(
    *, attention_mask: Any = None, document_ids: Any = None, inputs: Mapping[str, Any] | None = None
) -> PreparedBatch:
    """A snapshot of a step's arrays, for all its layers and their backward pass. Its plans die with it."""
    return snapshot(attention_mask, document_ids, inputs, shares_plans=False)


def snapshot(
    attention_mask: Any, document_ids: Any, inputs: Mapping[str, Any] | None, shares_plans: bool = True
) -> PreparedBatch:
    """As `prepare`, by default for arrays that came as keywords, and may come again in the next call."""
    named = host.by_lower_case_name(inputs)
    arrays = {"attention_mask": attention_mask, "document_ids": document_ids}
    arrays = {name: x for name, x in arrays.items() if x is not None}
    arrays.update({f"input {name!r}": named[name] for name in sorted(named)})
    if not arrays:
        return PreparedBatch(None, None, {}, None)
    copies, handle = _copy(arrays, shares_plans)
    inputs = {name: copies[f"input {name!r}"] for name in named}
    return PreparedBatch(copies.get("attention_mask"), copies.get("document_ids"), inputs, handle)


def read_keywords(
    batch: PreparedBatch | None, attention_mask: Any, document_ids: Any, inputs: Mapping[str, Any] | None
) -> PreparedBatch:
    """The batch of a call, which has `batch=` and perhaps more inputs, or else the plain keywords."""
    if batch is None:
        return snapshot(attention_mask, document_ids, inputs)
    if not isinstance(batch, PreparedBatch):
        raise TypeError(f"batch is a {type(batch).__name__}; expected the result of attnspec.prepare")
    if attention_mask is not None or document_ids is not None:
        raise ValueError("got attention_mask or document_ids beside batch=: give them to attnspec.prepare")
    if not inputs:
        return batch
    more = snapshot(None, None, inputs)
    handles = {"batch": batch.handle, "inputs": more.handle}
    handle = more.handle if batch.handle is None else _copy(handles, shares_plans=True)[1]
    return PreparedBatch(batch.attention_mask, batch.document_ids, {**batch.inputs, **more.inputs}, handle)


def as_tensor(value: Any) -> Any:
    """A tensor or None as it is; anything else on the host, whatever the default device."""
    if value is None or isinstance(value, Tensor):
        return value
    # Torch refuses to share a reversed array, and warns of a read-only one.
    return torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value, device="cpu")


def to_numpy(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _copy(arrays: Mapping[str, Any], shares_plans: bool) -> tuple[dict[str, Tensor], Tensor]:
    tensors = [as_tensor(x).detach() for x in arrays.values()]
    run = torch.ops.attnspec.snapshot if needs_dispatcher(*tensors) else _snapshot
    *copies, handle = run(tensors, "\n".join(arrays), shares_plans)
    return dict(zip(arrays, copies, strict=True)), handle


# Exported programs store these names and schemas. `names` has a line for each array.
torch.library.define("attnspec::snapshot", "(Tensor[] arrays, str names, bool shares_plans) -> Tensor[]")
torch.library.define(
    "attnspec::positions",
    "(Tensor? attention_mask, Tensor? document_ids, SymInt batch_size, SymInt length) -> Tensor",
)


def _snapshot(arrays: Sequence[Tensor], names: str, shares_plans: bool) -> list[Tensor]:
    copies = [x.to("cpu", copy=True, memory_format=torch.contiguous_format) for x in arrays]
    contents = dict(zip(names.split("\n"), map(to_numpy, copies), strict=True))
    if not shares_plans:  # a layer would check them too, but far from the line that is at fault
        _check(contents)
    digest = hashlib.sha256(repr([(name, x.shape, x.dtype.char) for name, x in contents.items()]).encode())
    for array in contents.values():
        digest.update(array)
    return [*copies, torch.tensor([*digest.digest(), shares_plans], dtype=torch.uint8, device="cpu")]


torch.library.impl("attnspec::snapshot", "default", _snapshot)


def _check(contents: dict[str, Any]) -> None:
    shapes = {name: x.shape for name, x in contents.items() if name in ("attention_mask", "document_ids")}
    if any(len(shape) != 2 for shape in shapes.values()):
        raise ValueError(f"got the shapes {shapes}; expected (batch, length)")
    for name, array in contents.items():
        if name != "attention_mask" and array.dtype.kind not in "bi":
            is_input = name != "document_ids"
            host.integers(name, array, ". Floating inputs come with each call, through inputs=" * is_input)
    if shapes:
        rows, length = max(shapes.values(), key=lambda shape: shape[0] != 1)
        host.read_documents(length, rows, contents.get("attention_mask"), contents.get("document_ids"))


@torch.library.register_fake("attnspec::snapshot")
def _empty_snapshot(arrays: Sequence[Tensor], names: str, shares_plans: bool) -> list[Tensor]:
    device = "meta" if any(x.is_meta for x in arrays) else "cpu"
    handle = arrays[0].new_empty(hashlib.sha256().digest_size + 1, dtype=torch.uint8, device=device)
    return [*(x.new_empty(x.shape, device=device) for x in arrays), handle]


@torch.library.impl("attnspec::positions", "default")
def _positions(mask: Tensor | None, ids: Tensor | None, batch_size: int, length: int) -> Tensor:
    arrays = host.read_documents(length, batch_size, to_numpy(mask), to_numpy(ids))
    tokens = host.number_tokens(arrays, batch_size)
    positions = np.full((batch_size, length), -1)
    positions[tokens.row, tokens.slot] = tokens.position
    return torch.from_numpy(positions)


@torch.library.register_fake("attnspec::positions")
def _empty_positions(mask: Any, ids: Any, batch_size: int, length: int) -> Tensor:
    return (ids if mask is None else mask).new_empty((batch_size, length), dtype=torch.int64)
