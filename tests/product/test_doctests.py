"""The examples in the source's docstrings run, and print what they say."""

import doctest
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOP = "dsl", "compiler", "backends"


def modules_with_examples():
    """By their imported names: pytest's own collection would load the top folders under a second name."""
    for package, folder in [("attnspec", ROOT / "src/attnspec"), *((f"attnspec.{x}", ROOT / x) for x in TOP)]:
        for path in sorted(folder.rglob("*.py")):
            if ">>> " in path.read_text(encoding="utf-8"):
                parts = path.relative_to(folder).with_suffix("").parts
                yield ".".join([package, *parts]).removesuffix(".__init__")


@pytest.mark.parametrize("name", sorted(set(modules_with_examples())))
def test_examples(name):
    options = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    results = doctest.testmod(importlib.import_module(name), optionflags=options)
    assert results.attempted and not results.failed
