"""Facts planted in a text, and asked for at its end: `amber_otter = 48213`, then `assert amber_otter ==`."""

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
    fact: str
    question: str
    value: str  # each of `_DRAWS` in it is drawn anew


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
    distance: int  # `i - j`, from the token that must predict the answer to that answer in the fact
    answer: range  # where the answer stands in the tokens


@dataclass(frozen=True)
class Quiz:
    tokens: list[int]
    questions: list[Question]
    planted: frozenset[int]  # the places that are no longer the sample's


class NoRoom(ValueError):
    pass


def plant(
    sample: list[int],
    distances: Sequence[int],
    facts: int,
    encode: Encode,
    seed: int,
    wordings: Sequence[Wording] = MEASURING,
) -> Quiz:
    """The sample at the same length, with `facts` facts at each distance written over its text."""
    if (count := facts * len(distances)) > len(_NAMES):
        raise NoRoom(f"got {count} facts for one sample; the limit is {len(_NAMES)}")
    generator, line_end = random.Random(seed), encode("\n")
    tokens, questions, is_taken = list(sample), [], np.zeros(len(sample), bool)
    is_taken[0] = True
    farthest_first = sorted([*distances] * facts, reverse=True)
    for number, name in enumerate(generator.sample(_NAMES, count)):
        distance, wording = farthest_first[number], wordings[(seed + number) % len(wordings)]
        value = encode(" " + "".join(generator.choice(_DRAWS.get(x, x)) for x in wording.value))
        fact = encode("\n" + wording.fact.format(*name)) + value + line_end
        question = encode("\n" + wording.question.format(*name)) + value
        gap = 1 + distance - len(line_end)  # between their ends
        is_free = _free_before(is_taken, len(question))
        ends = gap + np.flatnonzero(is_free[gap:] & _free_before(is_taken, len(fact))[: len(is_free[gap:])])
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
    """For each place up to the length, whether the `count` places before it are free."""
    taken = np.concatenate([np.arange(-count, 0), [0], np.cumsum(is_taken)])
    return taken[count:] == taken[:-count]


def powers_of_two(length: int) -> list[int]:
    return [2**power for power in range(_NEAREST.bit_length() - 1, length.bit_length())]


def distances_with_room(
    samples: Sequence[list[int]],
    wanted: Sequence[int],
    facts: int,
    encode: Encode,
    seed: int = 0,
    wordings: Sequence[Wording] = MEASURING,
) -> list[int]:
    """Those of `wanted` that can be planted together, taken in order. Seeds count up from `seed`."""
    distances: list[int] = []
    for distance in wanted:
        try:
            for own_seed, sample in enumerate(samples, seed):
                plant(sample, [*distances, distance], facts, encode, own_seed, wordings)
        except NoRoom:
            continue
        distances.append(distance)
    return sorted(distances)
