"""Masks that other libraries' own code produced, each beside the pattern that must equal it."""

import json
from pathlib import Path

import numpy as np
import pytest

import attnspec
from tests.compiler.coverage import plan_of, times_covered

FILES = sorted(Path(__file__).parent.parent.glob("*-masks/*.json"))


def test_the_files_are_there():
    assert len(FILES) == 31


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_peer_mask(path):
    peer = json.loads(path.read_text())
    expected = [[cell == "#" for cell in row] for row in peer["mask"]]
    text, n, arguments = peer["pattern"], peer["n"], peer["arguments"]
    np.testing.assert_array_equal(attnspec.mask(attnspec.parse(text)[0], n, **arguments), expected)
    head = arguments.pop("head", 0)
    np.testing.assert_array_equal(
        times_covered(plan_of(text, n, head + 1, **arguments), n, n)[0, head], expected
    )
