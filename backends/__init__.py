"""The ways to run a plan. Each is a module that follows `interface.Backend`, loaded on first use."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from attnspec.backends.interface import Backend

MODULES = {
    "triton": "attnspec.backends.triton",
    "cpu": "attnspec.backends.cpu",
    "blocksparse": "attnspec.backends.blocksparse.attention",
    "reference": "attnspec.backends.reference.backend",
}


@cache
def load(name: str) -> Backend:
    return cast("Backend", import_module(MODULES[name]))
