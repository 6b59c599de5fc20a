"""Runs the kernel again on a struct that is packed already, with other tensors' addresses put in.

These are the `Repeat`s of `interface.Repeater`. A struct is a list of words, and `problem.py` has their
order.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from attnspec.backends.cpu.problem import CPU, Packed
from attnspec.backends.interface import Repeat

# The places of some fields of `Problem`, and of `NewTokens`.
_THREADS, _Q, _K, _V, _OUT, _LSE = 1, 10, 14, 18, 30, 31
_NEW_K, _NEW_V = 4, 8

Run = Callable[[bytes], None]  # one of the kernel's functions, which takes its struct


def of_problem(run: Run, problem: Packed, out: Tensor, has_keys: bool = True) -> Repeat:
    """Returns what runs the problem with a new output like `out`. Unless it `has_keys`, a cache does."""
    shape, dtype = tuple(out.shape), out.dtype

    def repeat(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = torch.empty(*shape, dtype=dtype, device=CPU)
        fields = array("q", problem.fields)  # a copy, since threads may share this function
        fields[_THREADS] = torch.get_num_threads()
        fields[_Q] = q.data_ptr()
        if has_keys:
            fields[_K] = k.data_ptr()
            fields[_V] = v.data_ptr()
        fields[_OUT] = out.data_ptr()
        fields[_LSE] = 0
        run(fields.tobytes())
        return out

    return repeat


def of_step(append: Run, new_tokens: Packed, attend: Repeat) -> Repeat:
    """Returns what appends k and v to a cache, and then attends."""

    def repeat(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        fields = array("q", new_tokens.fields)
        fields[_NEW_K] = k.data_ptr()
        fields[_NEW_V] = v.data_ptr()
        append(fields.tobytes())
        return attend(q, k, v)

    return repeat
