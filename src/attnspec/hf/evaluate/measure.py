"""Runs a language model on the same tokens as it is and under some patterns, and compares them.

They take turns on each text, so that a drift in the machine's speed touches all alike. One pass over a text
gives a **reading**. A pattern's readings are summed up as its **metrics**, with error bars.
`corpus.py` defines a sample and a quiz.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from attnspec import dsl, stored
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layout
from attnspec.hf import patch
from attnspec.hf.discover import argument_named
from attnspec.hf.evaluate.corpus import Quiz
from attnspec.hf.importer.layout import from_config
from attnspec.hf.kv_cache import CACHE_NAMES, PatternCache, bytes_in

CHUNK = 512  # the tokens of one call in the prefill, so that logits never fill the memory
DECODING_STEPS = 32
OWN = "the model as it is"
ROUNDS = 3
_KEPT_NUMBERS = 2**27  # of the original's predictions for one sample
_WARM_UP = 4  # tokens that load the kernels before the clock runs
_STRETCHES = 8  # of a sample, for the perplexity by position
_BLOCKS = 16  # of a sample. Near tokens are alike, so the error is that of the blocks' means
_Z = 2  # standard errors on each side: about 95%

Interval = tuple[float, float]

Advance = Callable[[str, int], None]  # gets the running pattern's name, and how many more tokens were read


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


def own_pattern(config: PreTrainedConfig, patterns: Sequence[tuple[str, Layout]]) -> Layout:
    """Returns the model's pattern. Raises unless it is causal, and can run the others on plain text."""
    own = None if config.is_encoder_decoder else from_config(config)
    if own is None or not own.causal:
        kind = "encoder-decoder" if config.is_encoder_decoder else "encoder"
        raise ValueError(f"this model is an {kind}; perplexity and recall need a causal language model")
    for label, layout in patterns:
        if layout.cross:
            raise ValueError(f"{label} is `cross`, but a language model's layers attend within one sequence")
        read = {name for layer in layout for name in layer.inputs_for(Use.ANY)}
        if names := sorted(read - set(own.inputs)):
            raise ValueError(f"{label} reads the inputs {names}, which a plain text does not have")
        dsl.cycled(layout, len(own))  # it raises if the file has too many layers
    return own


def measure(
    model: PreTrainedModel,
    patterns: Sequence[tuple[str, Layout]],
    samples: Sequence[list[int]],
    quizzes: Sequence[Quiz],
    advance: Advance,
    rounds: int = ROUNDS,
    streaming: bool = False,
) -> list[Metrics]:
    """Returns the metrics of the model as it is, and then those under each labelled pattern.

    Samples and quizzes are of one length. Each is a round of timing, and the first sample is read again until
    there are `rounds`. The model ends as it was.
    """
    all_readings = [Readings(name) for name in (OWN, *(name for name, _ in patterns))]
    texts = [*samples, *(quiz.tokens for quiz in quizzes)]
    with restoring(model) as restore:
        for _, layout in patterns:  # any refusal comes before the minutes of measuring
            patch.apply(model, layout, streaming=streaming)
        switches: list[Callable[[], object]] = [
            restore,
            *(partial(patch.apply, model, layout, streaming=streaming) for _, layout in patterns),
        ]
        for number in range(max(rounds, len(texts))):
            tokens = texts[number] if number < len(texts) else samples[0]
            # The model as it is reads first, and fills this for the KL divergence. Only samples have one.
            original = _Predictions(len(tokens)) if number < len(samples) else None
            for readings, switch in zip(all_readings, switches, strict=True):
                switch()
                divergences: list[Tensor] = []
                read(model, tokens[:_WARM_UP], lambda *_: None)
                reading = read(model, tokens, partial(_hear, advance, readings.name, original, divergences))
                if original is not None:
                    readings.samples.append(reading)
                    readings.divergences.append(torch.cat(divergences))
                elif number < len(texts):
                    readings.quizzes.append(reading)
                else:
                    readings.repeats.append(reading)
    return [summarize(readings, all_readings[0], quizzes) for readings in all_readings]


def tokens_to_read(patterns: int, samples: Sequence[list[int]], quizzes: Sequence[Quiz], rounds: int) -> int:
    """Returns how many tokens `measure` will report, for a progress bar."""
    return (1 + patterns) * max(rounds, len(samples) + len(quizzes)) * len(samples[0])


@contextmanager
def restoring(model: PreTrainedModel) -> Iterator[Callable[[], object]]:
    """Runs the block in eval mode, then restores the model. Yields a function that restores its attention."""
    applied = patch.find(model)
    modes = [(module, module.training) for module in model.modules()]
    restore: Callable[[], object] = partial(patch.remove, model)
    if applied is not None:
        backends = [layer.backend for layer in patch.decoder_stack(model)]
        restore = partial(patch.apply, model, applied.layout, streaming=applied.streaming, backend=backends)
    try:
        model.eval()
        yield restore
    finally:
        restore()
        for module, mode in modes:
            module.training = mode


@torch.inference_mode()
def read(model: PreTrainedModel, tokens: list[int], on_chunk: Callable[[int, Tensor], None]) -> Reading:
    """Returns the reading of one pass through a cache: a prefill in chunks, and then single tokens.

    `on_chunk` gets each call's first position and its log-probabilities, (tokens, vocabulary).
    """
    ids = torch.tensor(tokens, device=model.device)
    steps = min(DECODING_STEPS, len(ids) // 2)
    prefill = len(ids) - steps
    # transformers' own mamba layers forget their state between chunks.
    chunk_size = prefill if any(hasattr(module, "mamba") for module in model.modules()) else CHUNK
    sizes = [min(chunk_size, prefill - start) for start in range(0, prefill, chunk_size)] + [1] * steps
    name = argument_named(model, *CACHE_NAMES) or CACHE_NAMES[-1]
    cache = None
    losses = []
    guesses = []
    seconds = []
    start = 0
    for chunk, targets in zip(ids.split(sizes), ids.roll(-1).split(sizes), strict=True):
        began = time.perf_counter()
        out = model(chunk[None], use_cache=True, return_dict=True, **{name: cache})
        cache = out.get(name)
        if cache is None:
            raise ValueError(f"{type(model).__name__} keeps no KV cache")
        out.logits[0, -1, -1].item()  # waits for the device
        seconds.append(time.perf_counter() - began)
        predicted = out.logits[0].float().log_softmax(1)
        losses.append(-predicted.gather(1, targets[:, None].to(predicted.device))[:, 0].cpu())
        guesses.append(predicted.argmax(1).cpu())
        on_chunk(start, predicted)
        start += len(chunk)
    if not torch.cat(losses)[:-1].isfinite().all():
        raise ValueError(f"the model's logits are not finite in {model.dtype}: try a wider dtype")
    assert cache is not None
    return Reading(
        torch.cat(losses)[:-1],
        torch.cat(guesses)[:-1],
        prefill / sum(seconds[:-steps]),
        steps / sum(seconds[-steps:]),
        cache.nbytes if isinstance(cache, PatternCache) else sum(map(_layer_bytes, cache.layers)),
    )


def _layer_bytes(layer: object) -> int:
    """Returns the size of one layer of transformers' own caches."""
    names = "keys", "values", "conv_states", "recurrent_states", "compressed_states"
    return bytes_in([getattr(layer, name, None) for name in names])


class _Predictions:
    """Keeps the predictions of the first model to read a sample: evenly spaced ones, if all are too large."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.by_start: dict[int, Tensor] = {}

    def divergences(self, start: int, predicted: Tensor) -> Tensor:
        """Returns the KL divergence from the first model at each kept position of a chunk."""
        stride = -(-self.length * predicted.shape[1] // _KEPT_NUMBERS)  # the quotient, rounded up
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
    """Takes in one chunk's predictions, and reports the progress."""
    if original is not None:
        divergences.append(original.divergences(start, predicted))
    advance(name, len(predicted))


def summarize(readings: Readings, original: Readings, quizzes: Sequence[Quiz]) -> Metrics:
    """Returns the metrics of a pattern's readings. `original` are those of the model as it is."""
    losses = torch.stack([reading.losses for reading in readings.samples]).double()
    original_losses = torch.stack([reading.losses for reading in original.samples]).double()
    guesses = torch.stack([reading.guesses for reading in readings.samples])
    original_guesses = torch.stack([reading.guesses for reading in original.samples])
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
    every_answer = [outcome for outcomes in answers.values() for outcome in outcomes]
    rounds = readings.samples + readings.quizzes + readings.repeats
    prefill = [reading.prefill_tokens_per_second for reading in rounds]
    decoding = [reading.decoding_tokens_per_second for reading in rounds]
    return Metrics(
        name=readings.name,
        perplexity=perplexity,
        perplexity_by_position={
            int(end): stretch.mean().exp().item() for end, stretch in zip(ends, stretches, strict=True)
        },
        perplexity_change=change,
        kl=kl,
        top1_agreement=agreement,
        recall={distance: sum(outcomes) / len(outcomes) for distance, outcomes in answers.items()},
        recalled=sum(every_answer),
        facts=len(every_answer),
        prefill_tokens_per_second=median(prefill),
        decoding_tokens_per_second=median(decoding),
        cache_bytes=max(reading.cache_bytes for reading in rounds),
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
    blocks = torch.cat([block.mean(1) for block in values.tensor_split(min(_BLOCKS, values.shape[1]), 1)])
    error = blocks.std() / len(blocks) ** 0.5 if len(blocks) > 1 else 0
    return values.mean() + error * torch.tensor([0, -_Z, _Z])


def wilson(outcomes: Sequence[bool]) -> Interval:
    """Returns Wilson's interval for a share. Unlike the standard error, it is not empty at none or all."""
    count = len(outcomes)
    hits = sum(outcomes)
    centre = hits + _Z**2 / 2
    radius = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4)
    return (centre - radius) / (count + _Z**2), (centre + radius) / (count + _Z**2)
