"""The backends by name. Each is imported on first use, so that a program which needs no Triton never loads
it.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import cast

from attnspec.backends.arguments import MAX_HEAD_DIM
from attnspec.backends.interface import Backend

NAMES = ("triton", "cpu", "blocksparse", "reference")
MAX_HEAD_DIMS = {"triton": MAX_HEAD_DIM, "cpu": MAX_HEAD_DIM}  # the others take any


@cache
def load(name: str) -> Backend:
    """Returns the `backend` module of that folder, which has the functions of `interface.Backend`."""
    return cast(Backend, import_module(f"attnspec.backends.{name}.backend"))
