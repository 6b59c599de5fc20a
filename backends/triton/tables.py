"""Host arrays packed into one block of 32-bit words, and that block's life on a device."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from attnspec.backends.upload import copy_to_gpu

MAX_WORDS = 2**31 - 1
_ALIGNMENT = 4  # words

_captured: set[Table] = set()  # a CUDA graph may be replayed at any time, and holds only addresses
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


class Table:
    """Words on a device, safe to read on any stream and from a CUDA graph."""

    def __init__(self, words: Tensor, device: torch.device) -> None:
        self.nbytes = words.nbytes
        self._on_gpu = device.type == "cuda"
        self._streams: set[torch.cuda.Stream] = set()
        self._words = copy_to_gpu(words, device) if self._on_gpu else words

    def use(self) -> Tensor:
        """The words, for a launch on the current stream."""
        if self._on_gpu:
            if torch.cuda.is_current_stream_capturing():
                _captured.add(self)
            elif (stream := torch.cuda.current_stream()) not in self._streams:
                self._words.record_stream(stream)  # once freed, the memory waits for this stream's work
                self._streams.add(stream)
        return self._words


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton compiles for, and launches on, the current device."""
    return torch.cuda.device(device) if device.type == "cuda" else _interpreting()


@contextmanager
def _interpreting() -> Iterator[None]:
    """One kernel at a time. A score also runs on pairs that are not seen, where it may overflow."""
    with _interpreter, np.errstate(all="ignore"):
        yield
