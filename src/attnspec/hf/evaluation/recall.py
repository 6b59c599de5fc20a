"""Facts planted in a text, and asked for at its end: `amber_otter = 48213`, then `assert amber_otter ==`."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

_COLOURS = "amber black blue brown coral golden green grey ivory olive orange pink purple red silver white"
_ANIMALS = "badger crane eagle falcon fox goat heron lion lynx moose otter raven seal tiger whale wolf"
_NAMES = [f"{colour}_{animal}" for colour in _COLOURS.split() for animal in _ANIMALS.split()]
_NEAREST = 256  # of the default distances

Encode = Callable[[str], list[int]]


@dataclass(frozen=True)
class Question:
    distance: int  # `i - j`, from the token that must predict the answer to that answer in the fact
    answer: range  # where the answer stands in the tokens


@dataclass(frozen=True)
class Quiz:
    tokens: list[int]
    questions: list[Question]


def plant(sample: list[int], distances: Sequence[int], facts: int, encode: Encode, seed: int) -> Quiz:
    """The sample at the same length, with `facts` facts at each distance written over its text."""
    if (count := facts * len(distances)) > len(_NAMES):
        raise ValueError(f"got {count} facts for one sample; the limit is {len(_NAMES)}")
    drawn = list(itertools.islice(_draw(encode, seed), count))
    tokens, questions = list(sample), []
    at = first_question = len(sample) - sum(len(question) + len(value) for _, question, value in drawn)
    taken: set[int] = set()
    # The nearest are asked first, so that their facts lie before all the questions.
    for distance, (fact, question, value) in zip(sorted([*distances] * facts), drawn, strict=True):
        answer = range(at + len(question), at + len(question) + len(value))
        planted = fact + value + encode("\n")
        start = answer.start - 1 - distance - len(fact)
        places = range(start, start + len(planted))
        if start < 1 or places.stop > first_question or taken.intersection(places):
            problem = "too far" if start < 1 else "too near the questions, or the distance before it"
            raise ValueError(
                f"cannot plant {facts} facts at distance {distance} in {len(sample):,} tokens: {problem}"
            )
        taken.update(places)
        tokens[places.start : places.stop] = planted
        tokens[at : answer.stop] = question + value
        questions.append(Question(distance, answer))
        at = answer.stop
    return Quiz(tokens, questions)


def default_distances(samples: Sequence[list[int]], facts: int, encode: Encode) -> list[int]:
    """The powers of two that fit, when each sample's seed is its index."""
    distances: list[int] = []
    for power in range(_NEAREST.bit_length() - 1, len(samples[0]).bit_length()):
        try:
            for seed, sample in enumerate(samples):
                plant(sample, [*distances, 2**power], facts, encode, seed)
        except ValueError:
            continue
        distances.append(2**power)
    return distances


def _draw(encode: Encode, seed: int) -> Iterator[tuple[list[int], list[int], list[int]]]:
    """A fact and its question, both without the value, and the value."""
    generator = random.Random(seed)
    line_end = encode("\n")
    for name in generator.sample(_NAMES, len(_NAMES)):
        value = generator.randrange(10_000, 100_000)
        fact, question = encode(f"\n{name} ="), encode(f"\nassert {name} ==")
        # Facts lie as far apart as their questions do, so a question must be no shorter.
        blank_lines = line_end * (len(fact) + len(line_end) - len(question))
        yield fact, blank_lines + question, encode(f" {value}")
