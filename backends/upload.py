"""Copying tensors to a GPU without waiting for it, and keeping them there safely beside CUDA graphs."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import torch
from torch import Tensor

_captured: set[Table] = set()  # a CUDA graph may be replayed at any time, and holds only addresses


def to_device(x: Tensor | np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Returns `x` on the device, for one use on the current stream. `x.to` would wait for a GPU."""
    if isinstance(x, np.ndarray):
        x = torch.from_numpy(np.ascontiguousarray(x))
    if not (x.is_cpu and _is_gpu(device)) or torch.compiler.is_compiling():
        return x.to(device, dtype)
    _refuse_capture("an input cannot be copied from the host", "pass it on the GPU")
    return _send(x, device, dtype)


class Table:
    """A tensor that is copied to a device once, and is then safe to read on any stream or in a CUDA graph."""

    def __init__(self, words: Tensor, device: torch.device) -> None:
        self.nbytes = words.nbytes
        self._on_gpu = _is_gpu(device)
        if not self._on_gpu:
            self._words = words.to(device)
            return
        _refuse_capture(
            "a plan cannot be copied to the GPU", "run the same call, and its backward, once before capturing"
        )
        stream = torch.cuda.current_stream(device)

        def send() -> Tensor:
            # Not `torch.cuda.stream`: on leaving it would go back to GPU 0, and make a context there.
            torch.cuda.set_stream(stream)
            return _send(words, device)

        self._words = _on_another_thread(send)
        self._arrived = stream.record_event()
        self._streams = {stream}  # those that have waited for it

    def use(self) -> Tensor:
        """Returns the tensor, made safe for a launch on the current stream."""
        if self._on_gpu:
            if torch.cuda.is_current_stream_capturing():
                _captured.add(self)
            elif (stream := torch.cuda.current_stream(self._words.device)) not in self._streams:
                stream.wait_event(self._arrived)
                self._words.record_stream(stream)  # once freed, the memory waits for this stream's work
                self._streams.add(stream)
        return self._words


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _send(x: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copies `x` through pinned memory of its own, which torch keeps until the copy is done."""
    pinned = torch.empty(x.shape, dtype=dtype or x.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(x).to(device, non_blocking=True)


def _refuse_capture(problem: str, remedy: str) -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{problem} while a CUDA graph is being captured: {remedy}")


def _on_another_thread(make: Callable[[], Tensor]) -> Tensor:
    """Returns `make()`, called on a new thread.

    torch.compile's CUDA graphs warm up with this thread's allocations sent to a pool of their own, where
    nothing but the graph's outputs may stay alive.
    """
    made: Future[Tensor] = Future()

    def run() -> None:
        try:
            made.set_result(make())
        except BaseException as error:
            made.set_exception(error)

    try:
        threading.Thread(target=run).start()  # an executor takes no work once the main thread has ended
    except RuntimeError:  # and some versions of Python then start no thread
        run()
    return made.result()
