"""What the readings of one pattern come to, with error bars, and a picture of that.

A reading is one pass of a model over a text (`measure.py`). "The model as it is" is the first that was
measured, with which each pattern is compared.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from attnspec import stored
from attnspec.hf.evaluate.recall import Quiz

_STRETCHES = 8  # of a sample, for the perplexity by position
_BLOCKS = 16  # of a sample. Near tokens are alike, so the error is that of the blocks' means
_Z = 2  # standard errors on each side: about 95%
_MARKERS = "os^Dv<>p"  # lines often coincide

Interval = tuple[float, float]


@stored.storable
@dataclass(frozen=True)
class ErrorBars:
    """Each metric's interval, of about 95%. For a speed, the slowest round and the fastest."""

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
class Metrics:
    """The quality, speed and cache size of a model under the pattern called `name`."""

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
    intervals: ErrorBars


@dataclass(frozen=True)
class Reading:
    """What one pass over a text gave. Entry t of a tensor is about token t + 1."""

    losses: Tensor
    guesses: Tensor  # the likeliest tokens
    prefill_tokens_per_second: float
    decoding_tokens_per_second: float
    cache_bytes: int


@dataclass
class Readings:
    """All the readings under one pattern."""

    name: str
    samples: list[Reading] = field(default_factory=list)
    divergences: list[Tensor] = field(default_factory=list)  # one for each sample
    quizzes: list[Reading] = field(default_factory=list)
    repeats: list[Reading] = field(default_factory=list)  # for the speeds alone


def summarize(readings: Readings, original: Readings, quizzes: Sequence[Quiz]) -> Metrics:
    """Returns the metrics of a pattern's readings. `original` are those of the model as it is."""
    losses = torch.stack([x.losses for x in readings.samples]).double()
    original_losses = torch.stack([x.losses for x in original.samples]).double()
    guesses = torch.stack([x.guesses for x in readings.samples])
    original_guesses = torch.stack([x.guesses for x in original.samples])
    stretches = losses.tensor_split(min(_STRETCHES, losses.shape[1]), 1)
    ends = 1 + torch.tensor([stretch.shape[1] for stretch in stretches]).cumsum(0)
    perplexity, low, high = _mean(losses).exp().tolist()
    change, least_change, most_change = _mean(losses - original_losses).expm1().tolist()
    kl, least_kl, most_kl = _mean(torch.stack(readings.divergences).double()).clamp(min=0).tolist()
    agreement, least, most = _mean((guesses == original_guesses).double()).clamp(0, 1).tolist()

    answers: dict[int, list[bool]] = {}  # by distance
    for quiz, reading in zip(quizzes, readings.quizzes, strict=True):
        for question in quiz.questions:
            is_right = all(reading.guesses[t - 1] == quiz.tokens[t] for t in question.answer)
            answers.setdefault(question.distance, []).append(is_right)
    every_answer = [x for outcomes in answers.values() for x in outcomes]
    rounds = readings.samples + readings.quizzes + readings.repeats
    prefill = [x.prefill_tokens_per_second for x in rounds]
    decoding = [x.decoding_tokens_per_second for x in rounds]
    return Metrics(
        name=readings.name,
        perplexity=perplexity,
        perplexity_by_position={
            int(end): x.mean().exp().item() for end, x in zip(ends, stretches, strict=True)
        },
        perplexity_change=change,
        kl=kl,
        top1_agreement=agreement,
        recall={distance: sum(outcomes) / len(outcomes) for distance, outcomes in answers.items()},
        recalled=sum(every_answer),
        facts=len(every_answer),
        prefill_tokens_per_second=median(prefill),
        decoding_tokens_per_second=median(decoding),
        cache_bytes=max(x.cache_bytes for x in rounds),
        intervals=ErrorBars(
            perplexity=(low, high),
            perplexity_change=(least_change, most_change),
            kl=(least_kl, most_kl),
            top1_agreement=(least, most),
            recall={distance: wilson(outcomes) for distance, outcomes in answers.items()},
            total_recall=wilson(every_answer) if every_answer else None,
            prefill_tokens_per_second=(min(prefill), max(prefill)),
            decoding_tokens_per_second=(min(decoding), max(decoding)),
        ),
    )


def _mean(values: Tensor) -> Tensor:
    """Returns the mean of values that are (samples, tokens), and the two ends of its interval."""
    blocks = torch.cat([x.mean(1) for x in values.tensor_split(min(_BLOCKS, values.shape[1]), 1)])
    error = blocks.std() / len(blocks) ** 0.5 if len(blocks) > 1 else 0
    return values.mean() + error * torch.tensor([0, -_Z, _Z])


def wilson(outcomes: Sequence[bool]) -> Interval:
    """Returns Wilson's interval for a share. Unlike the standard error, it is not empty at none or all."""
    count = len(outcomes)
    hits = sum(outcomes)
    centre = hits + _Z**2 / 2
    radius = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4)
    return (centre - radius) / (count + _Z**2), (centre + radius) / (count + _Z**2)


def check_picture_path(path: Path) -> None:
    """Raises unless a picture can be saved there. Measuring takes minutes, so this comes first."""
    from matplotlib.backend_bases import FigureCanvasBase  # it is optional

    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix.lower().removeprefix(".") not in formats:
        raise ValueError(f"{path}: expected a name that ends in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"{path}: there is no folder {path.parent}")


def save_picture(path: Path, results: Sequence[Metrics]) -> None:
    """Draws perplexity by position and recall by distance, with a line for each pattern."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter, PercentFormatter

    distances = list(results[0].recall)
    figure = Figure(figsize=(10 if distances else 6, 4.5), layout="constrained")
    panels = figure.subplots(1, 2 if distances else 1, squeeze=False)[0]
    for index, metrics in enumerate(results):
        for panel, points in zip(panels, (metrics.perplexity_by_position, metrics.recall), strict=False):
            panel.plot(
                list(points), list(points.values()), marker=_MARKERS[index % len(_MARKERS)], fillstyle="none"
            )
        if distances:
            ends = zip(*metrics.intervals.recall.values(), strict=True)
            panels[1].fill_between(distances, *ends, color=panels[1].lines[-1].get_color(), alpha=0.1, lw=0)
    panels[0].set(xlabel="position in the text (tokens)", ylabel="perplexity", yscale="log")
    panels[0].yaxis.set_major_formatter("{x:g}")
    panels[0].yaxis.set_minor_formatter(LogFormatter())
    if distances:
        panels[1].set_xscale("log", base=2)
        panels[1].set_xticks(distances, [f"{distance:,}" for distance in distances])
        panels[1].set(xlabel="distance to the fact (tokens)", ylabel="facts recalled", ylim=(-0.05, 1.05))
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    names = [textwrap.fill(metrics.name, 40) for metrics in results]
    legend = figure.legend(panels[0].lines, names, loc="outside lower center", ncols=2, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=150)
