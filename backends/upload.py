"""Copying a tensor to a GPU to stay there, safely beside CUDA graphs."""

from __future__ import annotations

import threading
from concurrent.futures import Future

import torch
from torch import Tensor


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
