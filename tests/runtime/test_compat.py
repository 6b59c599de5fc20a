"""Torch has each private name that we use. Without them, attention still gives the right results."""

import importlib.util
import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import attnspec
from attnspec.runtime import compat, sdpa


def without_private_names():
    """Returns a second copy of the module, as a torch with none of its names would make it."""
    spec = importlib.util.spec_from_file_location("bare_compat", compat.__file__)
    module = importlib.util.module_from_spec(spec)
    with patch("pkgutil.resolve_name", side_effect=AttributeError):
        spec.loader.exec_module(module)
    return module


def test_each_name_exists():
    assert compat.MISSING == []


def test_no_other_file_of_the_runtime_names_one():
    package = Path(attnspec.__file__).parent
    private = re.compile(r"\b(torch|forward_ad|aten)(\.\w+)*\._(?!_)|\._version\b|\._sequence_nr\b")
    files = [*package.glob("*.py"), *package.glob("runtime/**/*.py")]
    assert [path.name for path in files if private.search(path.read_text(encoding="utf-8"))] == ["compat.py"]


def test_each_missing_name_is_reported(caplog):
    missing = without_private_names().MISSING
    assert len(caplog.messages) == len(missing) > 0
    for name, message in zip(missing, caplog.messages, strict=True):
        assert f"has no {name.replace(':', '.')}, so " in message


@pytest.mark.parametrize("text", ["global", "input table\nlocal(2) | links(table)"])
def test_attention_needs_none_of_them(text, monkeypatch):
    stack = attnspec.compile(text)
    x = torch.randn(1, 2, 9, 8, dtype=torch.float64, requires_grad=True)
    inputs = {"table": torch.randint(9, (9, 1))} if "links" in text else None

    def results():
        out = stack[0](x, x, x, inputs=inputs, document_ids=torch.zeros(1, 9, dtype=torch.int64))
        cache = stack.new_cache()
        steps = [stack[0](*[part] * 3, inputs=inputs, cache=cache) for part in x.detach().split(8, 2)]
        return out, torch.autograd.grad(out.square().sum(), x), steps

    expected = results()
    bare = without_private_names()
    for name, value in vars(bare).items():
        if not name.startswith("__"):
            monkeypatch.setattr(compat, name, value)
    monkeypatch.setattr(sdpa, "kernels", bare.sdpa_kernels)
    assert_close(results(), expected)


def test_without_the_number_of_the_backward_pass_only_training_is_refused():
    bare = without_private_names()
    with torch.no_grad():
        assert bare.running_backward_pass() == -1
    with pytest.raises(RuntimeError, match="_current_graph_task_id"):
        bare.running_backward_pass()
