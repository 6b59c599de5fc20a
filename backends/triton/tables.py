"""Packs host arrays into one block of 32-bit words for a kernel, and selects the device for a launch.

A kernel needs many small arrays that the host works out: which tiles to visit, slots, masks. In one block
they take one upload and one pointer, and the kernel finds each by its offset.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike

from attnspec.backends.upload import Table

MAX_WORDS = 2**31 - 1  # offsets are int32
_ALIGNMENT = 4  # words

_interpreter = threading.Lock()  # Triton's interpreter keeps its state in globals


class Packer:
    """Collects arrays, and uploads them as one table. Each starts at a multiple of 16 bytes."""

    def __init__(self) -> None:
        self._arrays: list[tuple[int, np.ndarray]] = []
        self._words = _ALIGNMENT  # never empty

    def add(self, array: ArrayLike, dtype: DTypeLike = np.int32) -> int:
        """Adds an array, flattened and in that dtype, and returns the word at which it will start."""
        data = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)
        start = self._words
        self._words += -(-len(data) // (4 * _ALIGNMENT)) * _ALIGNMENT
        if self._words > MAX_WORDS:
            raise ValueError("the plan's tables pass 8 GiB: use a smaller batch or a simpler pattern")
        self._arrays.append((start, data))
        return start

    def upload(self, device: torch.device) -> Table:
        """Returns all the arrays as one table of int32 on the device."""
        words = np.zeros(self._words, np.int32)
        for start, data in self._arrays:
            words[start:].view(np.uint8)[: len(data)] = data
        return Table(torch.from_numpy(words), device)


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Returns the context to launch kernels in: Triton compiles for, and launches on, the current device."""
    return torch.cuda.device(device) if device.type == "cuda" else _interpreting()


@contextmanager
def _interpreting() -> Iterator[None]:
    """Lets one thread at a time use Triton's interpreter, and turns numpy's warnings off in it.

    A score also runs on pairs that are not seen, where it may overflow.
    """
    with _interpreter, np.errstate(all="ignore"):
        yield
