"""Whatever the text, the parser and the planner give a plan or a PatternError."""

import random
from collections import Counter

import pytest

from attnspec import PatternError, parse
from attnspec.analysis.sequence import distinct_attention_layers
from attnspec.analysis.synthetic import synthetic_inputs
from attnspec.compiler.batch import read_batch
from attnspec.compiler.planner import build_plan
from tests.dsl import texts

LENGTH, HEADS = 19, 2


def plan_all(text, seed):
    for layer, *_ in distinct_attention_layers(parse(text))[:3]:
        inputs = synthetic_inputs(layer, 1, LENGTH, HEADS, HEADS, seed)
        plan = build_plan(layer, read_batch(layer, LENGTH, heads=HEADS, inputs=inputs))
        assert 0 <= plan.pairs <= HEADS * LENGTH**2


def from_the_grammar(rng):
    return texts.file(rng)


def with_extreme_numbers(rng):
    return texts.with_extreme_numbers(rng, rng.choice([texts.file(rng), rng.choice(texts.EXAMPLES)]))


def damaged_example(rng):
    words = texts.words(rng.choice(texts.EXAMPLES))
    return texts.damaged(rng, words, spare=words)


@pytest.mark.parametrize(
    ("write", "count"), [(from_the_grammar, 60), (with_extreme_numbers, 100), (damaged_example, 400)]
)
def test_text_gives_a_plan_or_a_pattern_error(write, count):
    outcomes = Counter()
    for seed in range(count):
        text = write(random.Random(seed))
        try:
            plan_all(text, seed)
        except PatternError:
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(text)
            raise
        else:
            outcomes["planned"] += 1
    assert outcomes["planned"] >= 20 and outcomes["refused"]
