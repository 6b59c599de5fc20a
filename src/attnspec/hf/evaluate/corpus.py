"""The texts that `eval` and `fit` measure a model on. They are made before any weights are loaded.

A **sample** is a run of tokens of the user's text. A **quiz** is a sample with facts planted in it, which are
asked for at its end, to measure how far back a model recalls:

    amber_otter = 48213        the fact, `distance` tokens before its question
    …
    assert amber_otter == 48213

The model reads all of it, and recalls the fact if it predicts each token of the second 48213.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

DEFAULT_TOKENS = 4096
_MAX_TOKEN_CHARACTERS = 32  # on average; a larger file is not read to its end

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
TextSource = Path | str | Iterable[Path | str]  # a file or a folder, the text itself, or several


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


def settle_length(config: PreTrainedConfig, length: int | None) -> int:
    """Returns the samples' length: the one asked for, or else as much of the default as the model takes."""
    text = config.get_text_config()
    trained = getattr(text, "max_position_embeddings", None)
    if length is None:
        return min(trained or DEFAULT_TOKENS, DEFAULT_TOKENS)
    if trained and length > trained and not getattr(text, "rope_parameters", None):
        raise ValueError(f"--seq is {length:,}, but this model has positions for {trained:,} tokens only")
    return length


def check_tokens(config: PreTrainedConfig, texts: Iterable[list[int]]) -> None:
    """Raises if a token is beyond the model's vocabulary, as with another model's tokenizer."""
    largest = max(map(max, texts))
    size = config.get_text_config().vocab_size
    if largest >= size:
        raise ValueError(f"the tokenizer gives the token {largest:,}, but the model has only {size:,}")


def read_samples(
    source: TextSource, glob: str, tokenizer: PreTrainedTokenizerBase, length: int, count: int
) -> list[list[int]]:
    """Returns up to `count` consecutive runs of `length` tokens. Too short a text gives one shorter run."""
    first = _leading_tokens(tokenizer)
    size = length - len(first)
    if size < 1:
        raise ValueError(f"a sample of {length} tokens has no room for text")
    tokens: list[int] = []
    for text in _texts(source, glob, size * count * _MAX_TOKEN_CHARACTERS):
        tokens += encode(tokenizer, text)
        if len(tokens) >= size * count:
            break
    if len(tokens) < 2:
        among = " in UTF-8 files" if isinstance(source, Path) and source.is_dir() else ""
        raise ValueError(f"{name_of(source, glob)}: found no text{among}")
    whole = min(count, max(len(tokens) // size, 1))
    return [first + tokens[k * size : (k + 1) * size] for k in range(whole)]


def name_of(source: TextSource, glob: str) -> str:
    """Returns what messages call the text."""
    if not isinstance(source, Path):
        return "the given text"
    return f"{source} ({glob})" if source.is_dir() and glob != "*" else str(source)


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Returns the text's tokens, and no special ones: a `<|endoftext|>` in it stays text."""
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]


def _leading_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the BOS token, if the tokenizer starts each text with one."""
    first = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def _texts(path: TextSource, glob: str, limit: int) -> Iterator[str]:
    """Yields up to `limit` characters of each text or file. Hidden files in a folder are skipped."""
    if isinstance(path, str):
        if glob != "*":
            raise ValueError(
                "got a glob and a str, which is the text itself: pass a folder as a pathlib.Path"
            )
        yield path[:limit]
        return
    if not isinstance(path, Path):
        yield from (text for source in path for text in _texts(source, glob, limit))
        return
    if not path.is_dir():
        if path.exists() and not path.match(glob or "*"):
            raise ValueError(f"{path} is a file, and does not match the glob {glob!r}")
        try:
            yield _read(path, limit)
        except UnicodeDecodeError as error:
            raise ValueError(f"{path}: not UTF-8 text ({error.reason})") from None
        return
    if not glob or Path(glob).is_absolute():
        raise ValueError(f"got the glob {glob!r}; expected a pattern for names, such as '*.py'")
    for file in sorted(path.rglob(glob)):
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
            try:
                yield _read(file, limit)
            except UnicodeDecodeError:
                continue  # a repository holds images and compiled files too


def _read(file: Path, limit: int) -> str:
    with file.open(encoding="utf-8-sig") as stream:
        return stream.read(limit)


def quizzes(
    samples: Sequence[list[int]],
    distances: Sequence[int] | None,
    defaults: Sequence[int],
    facts: int,
    encode: Encode,
    seed: int = 0,
) -> list[Quiz]:
    """Returns a quiz for each sample, with `facts` facts at each distance.

    Without `distances`, it takes those of `defaults` that have room. If none has, there are no quizzes.
    """
    if not facts:
        if distances:
            raise ValueError("got --distance, but --facts 0 plants nothing")
        return []
    chosen = sorted(set(distances or distances_with_room(samples, defaults, facts, encode, seed)))
    if not chosen:
        return []
    return [plant(sample, chosen, facts, encode, number) for number, sample in enumerate(samples, seed)]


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
