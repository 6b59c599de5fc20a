"""Dealing with optional packages: requiring one, waiting until it is imported, and wrapping its methods."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_EXTRAS = {"diffusers": "diffusers", "matplotlib": "plot", "scipy": "scipy", "transformers": "hf"}


def require(package: str) -> None:
    """Raise ImportError, with the install command, if an optional package is missing."""
    if find_spec(package) is None:
        extra = _EXTRAS.get(package)
        or_extra = f""", or `pip install ".[{extra}]"` in attnspec's folder""" if extra else ""
        raise ImportError(f"this needs {package}: run `pip install {package}`{or_extra}")


def wrap(owner: type | ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces `owner.name` for good. Each call becomes `wrapper(original, *args, **kwargs)`."""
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
