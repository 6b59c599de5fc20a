"""A model and some patterns on the same tokens. They take turns, so a drift in speed touches all alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnspec.compiler.layout import Layout
from attnspec.hf import patch
from attnspec.hf.evaluate.metrics import Figures, Readings, figures
from attnspec.hf.evaluate.reading import read
from attnspec.hf.evaluate.recall import Quiz

OWN = "the model as it is"
ROUNDS = 3
_KEPT_NUMBERS = 2**27  # of the original's predictions for one sample
_WARM_UP = 4  # tokens that load the kernels before the clock runs

Advance = Callable[[str, int], None]  # hears what is running, and of how many more tokens it has read


def measure(
    model: Any,
    patterns: Sequence[tuple[str, Layout]],
    samples: Sequence[list[int]],
    quizzes: Sequence[Quiz],
    advance: Advance,
    rounds: int = ROUNDS,
    streaming: bool = False,
) -> list[Figures]:
    """The model as it is, and then under each pattern. Samples and quizzes are of one length.

    Each is a round, and the first sample is read again if that gives too few. The model ends as it was.
    """
    found = [Readings(name) for name in (OWN, *(name for name, _ in patterns))]
    texts = [*samples, *(quiz.tokens for quiz in quizzes)]
    with restoring(model) as restore:
        for _, layout in patterns:  # any refusal comes before the minutes of measuring
            patch.apply(model, layout, streaming=streaming)
        switches: list[Callable[[], object]] = [
            restore,
            *(partial(patch.apply, model, x, streaming=streaming) for _, x in patterns),
        ]
        for number in range(max(rounds, len(texts))):
            tokens = texts[number] if number < len(texts) else samples[0]
            original = _Predictions(len(tokens)) if number < len(samples) else None
            for own, switch in zip(found, switches, strict=True):
                switch()
                divergences: list[Tensor] = []
                read(model, tokens[:_WARM_UP], lambda *_: None)
                reading = read(model, tokens, partial(_hear, advance, own.name, original, divergences))
                if original is not None:
                    own.samples.append(reading)
                    own.divergences.append(torch.cat(divergences))
                else:
                    (own.quizzes if number < len(texts) else own.repeats).append(reading)
    return [figures(each, found[0], quizzes) for each in found]


def tokens_to_read(patterns: int, samples: Sequence[list[int]], quizzes: Sequence[Quiz], rounds: int) -> int:
    return (1 + patterns) * max(rounds, len(samples) + len(quizzes)) * len(samples[0])


@contextmanager
def restoring(model: Any) -> Iterator[Callable[[], object]]:
    """In eval mode. Yields a function that gives the model the attention it has now, as the end does."""
    stored, modes = patch.find(model), [(module, module.training) for module in model.modules()]
    restore: Callable[[], object] = partial(patch.remove, model)
    if stored is not None:
        backends = [layer.backend for layer in patch.decoder_stack(model)]
        restore = partial(patch.apply, model, stored.layout, streaming=stored.streaming, backend=backends)
    try:
        model.eval()
        yield restore
    finally:
        restore()
        for module, mode in modes:
            module.training = mode


class _Predictions:
    """Those of the first model to read a sample. Where all would be too large, they are evenly spaced."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.by_start: dict[int, Tensor] = {}

    def divergences(self, start: int, predicted: Tensor) -> Tensor:
        stride = -(-self.length * predicted.shape[1] // _KEPT_NUMBERS)
        predicted = predicted[-start % stride : self.length - 1 - start : stride]
        if start not in self.by_start:
            self.by_start[start] = predicted.to("cpu", copy=True)
        original = self.by_start[start].to(predicted.device)
        weights = original.exp()
        return torch.where(weights > 0, weights * (original - predicted), 0).sum(1).cpu()


def _hear(
    advance: Advance,
    name: str,
    original: _Predictions | None,
    divergences: list[Tensor],
    start: int,
    predicted: Tensor,
) -> None:
    if original is not None:
        divergences.append(original.divergences(start, predicted))
    advance(name, len(predicted))
