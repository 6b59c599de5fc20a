"""Finds an array that was filled again before activation checkpointing read it a second time.

A checkpoint runs its calls again during backward, with the caller's arrays as they are by then. A reentrant
or compiled one keeps nothing of the first run to compare with. So each array has a short history here, dated
by autograd's count of its nodes, and the node whose backward is running says which date to look up.
"""

from __future__ import annotations

import threading
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from attnspec.runtime import compat
from attnspec.runtime.tracing import has_memory

_MOST_CHANGES = 256  # remembered for one array; a pipeline has far fewer batches in flight
_MOST_VIEWS = 1024  # remembered of one allocation, such as a data set that batches are cut from


@dataclass
class _Period:
    """A stretch of autograd's node numbers, both ends included, in which an array had these contents."""

    first: int
    last: int
    contents: Hashable


_lock = threading.Lock()
# For each allocation, for as long as it lives: each view's periods, oldest first.
_histories = WeakIdKeyDictionary()


def changed_error(what: str) -> RuntimeError:
    """Returns the error for an array, named by `what`, that a second run found changed."""
    return RuntimeError(
        f"{what} changed before activation checkpointing read it again. Pass a tensor that stays as it is "
        "until backward. For masks and ids, attnspec.prepare outside the checkpoint will do too"
    )


def watch(what: str, array: Tensor | np.ndarray, read_contents: Callable[[], Hashable]) -> None:
    """Notes that a call reads the array. Raises if the call is a rerun, and first found other contents."""
    if not compat.CAN_DATE_CALLS:
        return
    # Torch turns off both kinds of gradient inside the forward of an `autograd.Function`.
    is_in_function = not compat.is_forward_grad_enabled()
    running = compat.running_node()  # None outside a backward pass
    is_training = is_in_function or running is not None or torch.is_grad_enabled()
    if torch.is_inference_mode_enabled() or not is_training:
        return
    contents = read_contents()
    now = compat.next_node_number()
    if is_in_function:  # the call is dated by that function's node, which has just been made
        now -= 1
    with _lock:
        periods = _periods_of(array)
        if running is None:
            while periods and periods[-1].first > now:  # from another thread, which counts for itself
                periods.pop()
        elif periods and contents not in _contents_at(periods, compat.node_number(running)):
            raise changed_error(what)
        elif not is_in_function:  # only a checkpoint within a checkpoint is run a third time
            return
        if periods and periods[-1].contents == contents:
            periods[-1].last = max(periods[-1].last, now)
        else:
            periods.append(_Period(now, now, contents))


def watch_versions(inputs: Mapping[str, Tensor]) -> None:
    """Does what `watch` does, for inputs that stay on their device: a `_Version` stands for their contents.

    Weights are left out, since sharded training rightly gathers them into the same memory again.
    """
    for name, x in inputs.items():
        if has_memory(x) and x.layout == torch.strided and not (x.requires_grad or x.is_inference()):
            watch(f"input '{name}'", x, partial(_Version, x))


class _Version:
    """Stands for a tensor's contents: torch's count of writes, and a checksum if numpy shares it."""

    def __init__(self, x: Tensor) -> None:
        self.writes = compat.write_count(x)
        self.checksum = None
        if x.is_cpu and not x.untyped_storage().resizable():  # torch marks memory that numpy shares
            self.checksum = zlib.crc32(x.contiguous().flatten().view(torch.uint8).numpy().data)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Version) or self.writes != other.writes:
            return False
        return None in (self.checksum, other.checksum) or self.checksum == other.checksum

    def __hash__(self) -> int:
        return self.writes


def _periods_of(array: Tensor | np.ndarray) -> deque[_Period]:
    """Returns the array's history. Tensors that are the same view of the same memory share one."""
    memory: object
    view: Hashable
    if isinstance(array, Tensor):
        memory = array.untyped_storage()
        view = array.storage_offset(), array.shape, array.stride(), array.dtype
    else:
        memory = array.base if isinstance(array.base, np.ndarray) else array
        view = array.ctypes.data, array.shape, array.strides, array.dtype
    views = _histories.setdefault(memory, {})
    if view not in views:
        if len(views) == _MOST_VIEWS:
            del views[next(iter(views))]
        views[view] = deque(maxlen=_MOST_CHANGES)
    return views[view]


def _contents_at(periods: deque[_Period], node: int) -> list[Hashable]:
    """Returns what the calls of that node's checkpoint may have found in the array."""
    during = [period for period in periods if period.first <= node <= period.last]
    # A checkpoint's node may come before its calls or after them, so between periods either will do.
    before = [period for period in periods if period.last < node]
    after = [period for period in periods if period.first > node]
    return [period.contents for period in during or before[-1:] + after[:1]]
