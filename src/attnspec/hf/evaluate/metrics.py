"""What the readings of one pattern come to, with error bars."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

import torch
from torch import Tensor

from attnspec import stored
from attnspec.hf.evaluate.reading import Reading
from attnspec.hf.evaluate.recall import Quiz

_STRETCHES = 8
_BLOCKS = 16  # of a sample. Near tokens are alike, so the error is that of the blocks' means
_Z = 2  # standard errors on each side: about 95%

Interval = tuple[float, float]


@stored.storable
@dataclass(frozen=True)
class Intervals:
    """About 95%. For a speed, the slowest round and the fastest."""

    perplexity: Interval
    perplexity_change: Interval
    kl: Interval
    top1_agreement: Interval
    recall: dict[int, Interval]
    total_recall: Interval | None
    prefill_tokens_per_second: Interval
    decoding_tokens_per_second: Interval


@stored.storable
@dataclass(frozen=True)
class Figures:
    name: str
    perplexity: float
    perplexity_by_position: dict[int, float]  # by the position that each stretch ends at
    perplexity_change: float  # against the model as it is: 0.05 is 5% higher
    kl: float  # of this prediction from that model's, in nats a token
    top1_agreement: float
    recall: dict[int, float]  # by distance, the share of facts that greedy decoding gets whole
    recalled: int
    facts: int
    prefill_tokens_per_second: float
    decoding_tokens_per_second: float
    cache_bytes: int
    intervals: Intervals


@dataclass
class Readings:
    """Of one pattern."""

    name: str
    samples: list[Reading] = field(default_factory=list)
    divergences: list[Tensor] = field(default_factory=list)  # one for each sample
    quizzes: list[Reading] = field(default_factory=list)
    repeats: list[Reading] = field(default_factory=list)  # for the speeds alone


def figures(own: Readings, original: Readings, quizzes: Sequence[Quiz]) -> Figures:
    losses, original_losses = (
        torch.stack([x.losses for x in each.samples]).double() for each in (own, original)
    )
    guesses, original_guesses = (torch.stack([x.guesses for x in each.samples]) for each in (own, original))
    stretches = losses.tensor_split(min(_STRETCHES, losses.shape[1]), 1)
    ends = 1 + torch.tensor([stretch.shape[1] for stretch in stretches]).cumsum(0)
    perplexity, low, high = _mean(losses).exp().tolist()
    change, least_change, most_change = _mean(losses - original_losses).expm1().tolist()
    kl, least_kl, most_kl = _mean(torch.stack(own.divergences).double()).clamp(min=0).tolist()
    agreement, least, most = _mean((guesses == original_guesses).double()).clamp(0, 1).tolist()

    answers: dict[int, list[bool]] = {}
    for quiz, reading in zip(quizzes, own.quizzes, strict=True):
        for question in quiz.questions:
            is_right = all(reading.guesses[t - 1] == quiz.tokens[t] for t in question.answer)
            answers.setdefault(question.distance, []).append(is_right)
    every_answer = [x for each in answers.values() for x in each]
    rounds = own.samples + own.quizzes + own.repeats
    prefill = [x.prefill_tokens_per_second for x in rounds]
    decoding = [x.decoding_tokens_per_second for x in rounds]
    return Figures(
        name=own.name,
        perplexity=perplexity,
        perplexity_by_position={
            int(end): x.mean().exp().item() for end, x in zip(ends, stretches, strict=True)
        },
        perplexity_change=change,
        kl=kl,
        top1_agreement=agreement,
        recall={distance: sum(each) / len(each) for distance, each in answers.items()},
        recalled=sum(every_answer),
        facts=len(every_answer),
        prefill_tokens_per_second=median(prefill),
        decoding_tokens_per_second=median(decoding),
        cache_bytes=max(x.cache_bytes for x in rounds),
        intervals=Intervals(
            perplexity=(low, high),
            perplexity_change=(least_change, most_change),
            kl=(least_kl, most_kl),
            top1_agreement=(least, most),
            recall={distance: wilson(each) for distance, each in answers.items()},
            total_recall=wilson(every_answer) if every_answer else None,
            prefill_tokens_per_second=(min(prefill), max(prefill)),
            decoding_tokens_per_second=(min(decoding), max(decoding)),
        ),
    )


def _mean(values: Tensor) -> Tensor:
    """Of (samples, tokens): the mean, and the ends of its interval."""
    blocks = torch.cat([x.mean(1) for x in values.tensor_split(min(_BLOCKS, values.shape[1]), 1)])
    error = blocks.std() / len(blocks) ** 0.5 if len(blocks) > 1 else 0
    return values.mean() + error * torch.tensor([0, -_Z, _Z])


def wilson(outcomes: Sequence[bool]) -> Interval:
    """Wilson's interval for a share. Unlike the standard error, it is not empty at none or all."""
    count, hits = len(outcomes), sum(outcomes)
    centre, radius = hits + _Z**2 / 2, _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4)
    return (centre - radius) / (count + _Z**2), (centre + radius) / (count + _Z**2)
