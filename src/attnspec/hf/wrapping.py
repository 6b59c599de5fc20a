"""Wraps methods of transformers and PEFT, which have no hooks for saving, loading or generating."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any


def wrap(owner: type | ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on `wrapper` is called in place of the method, with that as its first argument."""
    method = inspect.getattr_static(owner, name)
    original = getattr(method, "__func__", method)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if isinstance(method, classmethod) else wrapped)
