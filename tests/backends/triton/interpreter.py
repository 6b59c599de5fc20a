"""Triton's interpreter patches its language at each call of a device function: a third of a test's time."""

from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def patching_once_a_launch():
    from triton.runtime import interpreter

    patch_language, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def afresh(*arguments, **keywords):
        scopes.clear()
        return launch(*arguments, **keywords)

    with (
        patch.object(interpreter, "_patch_lang", once),
        patch.object(interpreter.GridExecutor, "__call__", afresh),
    ):
        yield
