"""Plants facts in a sample of text, and asks for them at its end, to measure how far back a model recalls.

    amber_otter = 48213        the fact, `distance` tokens before its question
    …
    assert amber_otter == 48213

The model reads all of it, and recalls the fact if it predicts each token of the second 48213.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_COLOURS = "amber black blue brown coral golden green grey ivory olive orange pink purple red silver white"
_ANIMALS = "badger crane eagle falcon fox goat heron lion lynx moose otter raven seal tiger whale wolf"
_NAMES = [(colour, animal) for colour in _COLOURS.split() for animal in _ANIMALS.split()]
_THINGS = (
    "apple basket bridge candle copper desert dragon engine feather forest garden ginger hammer helmet "
    "island jacket kettle lemon mirror needle orchid pillow quartz river saddle temple umbrella valley yacht"
)
# What each character of a wording's `value` is drawn from. Any other stands for itself.
_DRAWS: dict[str, Sequence[str]] = {
    "9": "123456789",
    "0": "0123456789",
    "A": "BCDFGHJKLMNPQRSTVWXZ",
    "a": "bcdfghjklmnpqrstvwxz",
    "W": _THINGS.split(),
}
_NEAREST = 256  # of the default distances

Encode = Callable[[str], list[int]]


class Wording(NamedTuple):
    """One way to state a fact and ask for it. A colour and an animal fill the braces."""

    fact: str
    question: str
    value: str  # its form: see `_DRAWS`


# `fit` chooses by one set and is measured by the other.
MEASURING = (
    Wording("{}_{} =", "assert {}_{} ==", "90000"),
    Wording("The {} {} has code", "So the {} {} has code", "9000"),
    Wording("{} {} key:", "Repeat {} {} key:", "A00A0"),
    Wording("The {} {} is no.", "The {} {}? It is no.", "90000"),
)
FITTING = (
    Wording("set {}.{} to", "{}.{} was set to", "900000"),
    Wording("The {} {} hid under the", "Where did the {} {} hide? Under the", "W"),
    Wording("My {} {} weighs", "As I said, my {} {} weighs", "9000"),
    Wording("{}-{} password:", "The password for {}-{} is", "aa0aa0"),
    Wording('ids["{}_{}"]:', 'print(ids["{}_{}"])  #', "90000"),
    Wording("The word that the {} {} chose is", "The word that the {} {} chose is", "W"),
    Wording("Call the {} {} on", "The {} {}'s phone number is", "900-0000"),
    Wording("user={}/{} token", "login user={}/{} token", "AAAA"),
    Wording("The {} {} was born in", "Question: When was the {} {} born? Answer: In", "1000"),
    Wording("{}_{}.label ->", "the label of {}_{} is", "W W"),
    Wording("A {} {} costs", "For a {} {} you pay", "900"),
    Wording("Our {} {} likes the", "Our {} {} is fond of the", "W"),
)


@dataclass(frozen=True)
class Question:
    """Where a quiz asks for one fact."""

    distance: int  # `i - j`, from the token that must predict the answer to that answer in the fact
    answer: range  # where the answer stands in the tokens


@dataclass(frozen=True)
class Quiz:
    """A sample with facts and questions written over some of its tokens."""

    tokens: list[int]
    questions: list[Question]
    planted: frozenset[int]  # the places that are no longer the sample's


class NoRoom(ValueError):
    """The facts do not fit into the sample."""


def plant(
    sample: list[int],
    distances: Sequence[int],
    facts: int,
    encode: Encode,
    seed: int,
    wordings: Sequence[Wording] = MEASURING,
) -> Quiz:
    """Returns the sample at the same length, with `facts` facts at each distance written over its text."""
    count = facts * len(distances)
    if count > len(_NAMES):
        raise NoRoom(f"got {count} facts for one sample; the limit is {len(_NAMES)}")
    generator = random.Random(seed)
    line_end = encode("\n")
    tokens = list(sample)
    questions = []
    is_taken = np.zeros(len(sample), bool)
    is_taken[0] = True  # it may be the BOS token
    farthest_first = sorted([*distances] * facts, reverse=True)
    for number, name in enumerate(generator.sample(_NAMES, count)):
        distance = farthest_first[number]
        wording = wordings[(seed + number) % len(wordings)]
        value = encode(" " + "".join(generator.choice(_DRAWS.get(x, x)) for x in wording.value))
        fact = encode("\n" + wording.fact.format(*name)) + value + line_end
        question = encode("\n" + wording.question.format(*name)) + value
        gap = 1 + distance - len(line_end)  # between their ends
        # The question ends as late as leaves room for it, and for the fact `gap` tokens before.
        fits_question = _free_before(is_taken, len(question))[gap:]
        fits_fact = _free_before(is_taken, len(fact))[: len(fits_question)]
        ends = gap + np.flatnonzero(fits_question & fits_fact)
        if gap < len(question) or not len(ends):
            problem = (
                "too near its question" if gap < len(question) else "too far, or too many for one sample"
            )
            raise NoRoom(
                f"cannot plant {facts} facts at distance {distance} in {len(sample):,} tokens: {problem}"
            )
        end = int(ends[-1])
        for line, stop in (question, end), (fact, end - gap):
            tokens[stop - len(line) : stop] = line
            is_taken[stop - len(line) : stop] = True
        questions.append(Question(distance, range(end - len(value), end)))
    return Quiz(tokens, questions[::-1], frozenset(np.flatnonzero(is_taken)[1:].tolist()))


def _free_before(is_taken: np.ndarray, count: int) -> np.ndarray:
    """Returns, for each place up to the length, whether the `count` places before it are free."""
    taken = np.concatenate([np.arange(-count, 0), [0], np.cumsum(is_taken)])
    return taken[count:] == taken[:-count]


def powers_of_two(length: int) -> list[int]:
    """Returns the default distances: 1500 gives [256, 512, 1024]."""
    return [2**power for power in range(_NEAREST.bit_length() - 1, length.bit_length())]


def distances_with_room(
    samples: Sequence[list[int]],
    wanted: Sequence[int],
    facts: int,
    encode: Encode,
    seed: int = 0,
    wordings: Sequence[Wording] = MEASURING,
) -> list[int]:
    """Returns those of `wanted` that can be planted together, taken in order. Seeds count up from `seed`."""
    distances: list[int] = []
    for distance in wanted:
        try:
            for sample_seed, sample in enumerate(samples, seed):
                plant(sample, [*distances, distance], facts, encode, sample_seed, wordings)
        except NoRoom:
            continue
        distances.append(distance)
    return sorted(distances)
