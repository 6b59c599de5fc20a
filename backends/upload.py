"""Copying a tensor to a GPU to stay there, safely beside CUDA graphs."""

from __future__ import annotations

import threading
from concurrent.futures import Future

import torch
from torch import Tensor

_captured: set[Table] = set()  # a CUDA graph may be replayed at any time, and holds only addresses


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


def copy_to_gpu(tensor: Tensor, device: torch.device) -> Tensor:
    """The copy is complete on return, so no stream has to wait for it."""
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a plan cannot be copied to the GPU while a CUDA graph is being captured: "
            "run the same call, and its backward, once before capturing"
        )
    # torch.compile's CUDA graphs warm up with this thread's allocations sent to a pool of their own,
    # where nothing but the graph's outputs may stay alive.
    copied: Future[Tensor] = Future()

    def copy() -> None:
        try:
            copied.set_result(tensor.to(device))
        except BaseException as error:
            copied.set_exception(error)

    try:
        threading.Thread(target=copy).start()  # an executor takes no work once the main thread has ended
    except RuntimeError:  # and some versions of Python then start no thread
        copy()
    return copied.result()
