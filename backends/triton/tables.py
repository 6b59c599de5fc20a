"""Host arrays packed into one block of 32-bit words, and the device that kernels launch on."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike

from attnspec.backends.upload import Table

MAX_WORDS = 2**31 - 1
_ALIGNMENT = 4  # words

_interpreter = threading.Lock()


class Packer:
    """Collects arrays. Kernels find each by its offset, so one pointer and one copy serve them all."""

    def __init__(self) -> None:
        self._arrays: list[tuple[int, np.ndarray]] = []
        self._words = _ALIGNMENT  # never empty

    def add(self, array: ArrayLike, dtype: DTypeLike = np.int32) -> int:
        """The word at which the array will start."""
        data = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)
        start = self._words
        self._words += -(-len(data) // (4 * _ALIGNMENT)) * _ALIGNMENT
        if self._words > MAX_WORDS:
            raise ValueError("the plan's tables pass 8 GiB: use a smaller batch or a simpler pattern")
        self._arrays.append((start, data))
        return start

    def upload(self, device: torch.device) -> Table:
        words = np.zeros(self._words, np.int32)
        for start, data in self._arrays:
            words[start:].view(np.uint8)[: len(data)] = data
        return Table(torch.from_numpy(words), device)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton compiles for, and launches on, the current device."""
    return torch.cuda.device(device) if device.type == "cuda" else _interpreting()


@contextmanager
def _interpreting() -> Iterator[None]:
    """One kernel at a time. A score also runs on pairs that are not seen, where it may overflow."""
    with _interpreter, np.errstate(all="ignore"):
        yield
