"""Optional packages: requiring one, awaiting its import, wrapping its methods, quoting its errors."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

_EXTRAS = {"diffusers": "diffusers", "matplotlib": "plot", "scipy": "scipy", "transformers": "hf"}


def require(package: str) -> None:
    """Raises ImportError, with the install command, if an optional package is missing."""
    if find_spec(package) is None:
        extra = _EXTRAS.get(package)
        or_extra = f""", or `pip install ".[{extra}]"` in attnspec's folder""" if extra else ""
        raise ImportError(f"this needs {package}: run `pip install {package}`{or_extra}")


def one_line(error: Exception) -> str:
    """Returns the error's message on one line, after its type if that is not a usual one."""
    message = " ".join(str(error).split())
    return message if type(error) in (ValueError, OSError) else f"{type(error).__name__}: {message}"


def wrap(owner: type | ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces `owner.name` for good. Each call becomes `wrapper(original, *args, **kwargs)`."""
    method = inspect.getattr_static(owner, name)
    original = getattr(method, "__func__", method)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_decorated = isinstance(method, classmethod | staticmethod)
    setattr(owner, name, type(method)(wrapped) if is_decorated else wrapped)


def after_import(name: str, function: Callable[[Any], None]) -> None:
    """Calls the function on that module once it is imported. That may take seconds, or never be needed."""
    if name in sys.modules:
        function(sys.modules[name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.functions.setdefault(name, []).append(function)


class Member(NamedTuple):
    """A method or an attribute of another library."""

    owner: str  # "module:Class", or "module:" for a function
    name: str
    # An attribute that only instances have. `owner` is then a function whose code reads or sets it.
    is_on_instances: bool = False

    def exists(self) -> bool:
        """Returns whether the installed version has it. This imports the owner's module."""
        try:
            owner = pkgutil.resolve_name(self.owner)
        except (ImportError, AttributeError):
            return False
        if self.is_on_instances:
            return self.name in inspect.unwrap(owner).__code__.co_names
        return hasattr(owner, self.name)

    def wrap(self, wrapper: Callable[..., Any], unless_there_are: tuple[Member, ...] = ()) -> None:
        """Once the method's module is imported, makes each call `wrapper(original, *args, **kwargs)`.

        A missing method is left alone. With `unless_there_are`, it is wrapped only if one of those members is
        missing, so that the wrapper can refuse the feature that needs them.
        """

        def install(_: object) -> None:
            is_needless = bool(unless_there_are) and all(other.exists() for other in unless_there_are)
            if self.exists() and not is_needless:
                wrap(pkgutil.resolve_name(self.owner), self.name, wrapper)

        after_import(self.owner.partition(":")[0], install)


def require_members(feature: str, *members: Member) -> None:
    """Raises ValueError, which names the feature, if one of the members is missing."""
    for member in members:
        if not member.exists():
            library = member.owner.partition(":")[0].partition(".")[0]
            raise ValueError(
                f"{feature} is not available with this version of {library}, which has no `{member.name}` "
                f"in {member.owner}: upgrade attnspec, or install an earlier {library}"
            )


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
