"""The numbering of trees against a plain walk, and the size of their plans."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import attnspec
from attnspec.compiler.batch import read_batch
from attnspec.compiler.batch.trees import Forest
from attnspec.compiler.planner import build_plan


def path(parents, token):
    return [*path(parents, parents[token]), token] if token >= 0 else []


@given(st.lists(st.integers(0, 40), max_size=60))
def test_a_forest_knows_each_path(steps_back):
    parents = np.array(
        [max(slot - 1 - back % 5 * (back // 9), -1) for slot, back in enumerate(steps_back)], int
    )
    forest, node = Forest.of(parents)
    for token in range(len(parents)):
        on_path = path(parents, token)
        assert np.flatnonzero(forest.is_on_path(node[token], node)).tolist() == on_path
        assert forest.depth[node[token]] == len(on_path) - 1
        assert len(set(forest.chain[node[on_path]])) == forest.level[node[token]] + 1
        assert 2 ** forest.level[node[token]] <= len(parents)


SHAPES = {
    "one path": lambda slots: slots - 1,
    "a star": lambda slots: np.minimum(slots - 1, 0),
    "a comb": lambda slots: np.maximum((slots - 1) // 2 * 2, -1),
    "interleaved": lambda slots: np.where(slots < 99, slots - 1, np.maximum(slots - 8, 98)),
    "binary": lambda slots: (slots - 1) // 2,
    "any": lambda slots: np.random.default_rng(0).integers(slots + 1) - 1,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("text", ["global", "sinks(4) | local(100) | strided(64)", "fixed(64, 4)"])
def test_plans_stay_small_and_need_no_mask(shape, text):
    layer, tokens = attnspec.parse(text)[0], 2**14
    plan = build_plan(layer, read_batch(layer, tokens, parents=SHAPES[shape](np.arange(tokens))[None]))
    assert plan.nbytes < 300 * tokens
    assert not any(part.mask for part in plan.passes)
    assert len(plan.passes) == 1 or text != "global"
