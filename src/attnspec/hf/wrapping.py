"""Wraps methods of transformers and PEFT, which have no hooks for saving, loading or generating."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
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


def after_import(name: str, function: Callable[[Any], None]) -> None:
    """Calls the function on that module once it is imported. That may take seconds, or never be needed."""
    if name in sys.modules:
        function(sys.modules[name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.functions.setdefault(name, []).append(function)


class _AfterImport:
    """An import finder that calls functions on some modules, once they are imported."""

    def __init__(self) -> None:
        self.functions: dict[str, list[Callable[[Any], None]]] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in self.functions else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                for function in self.functions[name]:
                    function(module)

            spec.loader.exec_module = exec_module
        return spec


_finder = _AfterImport()
