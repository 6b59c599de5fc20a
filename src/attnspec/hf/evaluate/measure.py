"""Runs a language model on the same tokens as it is and under some patterns, and compares them.

They take turns on each text, so that a drift in the machine's speed touches all alike. One pass over a text
gives a **reading**, and `metrics.py` sums the readings up. `corpus.py` defines a sample and a quiz.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from attnspec.compiler.layout import Layout
from attnspec.hf import patch
from attnspec.hf.discover import argument_named
from attnspec.hf.evaluate.metrics import Metrics, Reading, Readings, summarize
from attnspec.hf.evaluate.recall import Quiz
from attnspec.hf.kv_cache import CACHE_NAMES, PatternCache, bytes_in

CHUNK = 512  # the tokens of one call in the prefill, so that logits never fill the memory
DECODING_STEPS = 32
OWN = "the model as it is"
ROUNDS = 3
_KEPT_NUMBERS = 2**27  # of the original's predictions for one sample
_WARM_UP = 4  # tokens that load the kernels before the clock runs

Advance = Callable[[str, int], None]  # hears what is running, and of how many more tokens it has read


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
            *(partial(patch.apply, model, x, streaming=streaming) for _, x in patterns),
        ]
        for number in range(max(rounds, len(texts))):
            tokens = texts[number] if number < len(texts) else samples[0]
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
    stored = patch.find(model)
    modes = [(module, module.training) for module in model.modules()]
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


@torch.inference_mode()
def read(model: PreTrainedModel, tokens: list[int], on_chunk: Callable[[int, Tensor], None]) -> Reading:
    """Returns the reading of one pass through a cache: a prefill in chunks, and then single tokens.

    `on_chunk` gets each call's first position and its log-probabilities, (tokens, vocabulary).
    """
    ids = torch.tensor(tokens, device=model.device)
    steps = min(DECODING_STEPS, len(ids) // 2)
    prefill = len(ids) - steps
    # transformers' own mamba layers forget their state between chunks.
    most = prefill if any(hasattr(module, "mamba") for module in model.modules()) else CHUNK
    sizes = [min(most, prefill - start) for start in range(0, prefill, most)] + [1] * steps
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
    """Takes in one chunk's predictions, and reports the progress."""
    if original is not None:
        divergences.append(original.divergences(start, predicted))
    advance(name, len(predicted))
