"""One model's figures. Text goes through the cache a chunk at a time, so logits never fill the memory."""

from __future__ import annotations

import inspect
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from attnspec.hf.cache import CACHE_NAMES, PatternCache
from attnspec.hf.evaluation.recall import Quiz

CHUNK = 512
DECODING_STEPS = 32
_STRETCHES = 8


@dataclass(frozen=True)
class Figures:
    perplexity: float
    perplexity_by_position: dict[int, float]  # by the position that each stretch ends at
    recall: dict[int, float]  # by distance, the share of facts that greedy decoding gets whole
    prefill_tokens_per_second: float
    decoding_tokens_per_second: float
    cache_bytes: int


@dataclass(frozen=True)
class _Reading:
    """One pass over some tokens. Entry t of a tensor is about token t + 1."""

    losses: Tensor
    guessed: Tensor
    prefill_seconds: float
    decoding_seconds: float
    cache_bytes: int


def measure(
    model: Any, samples: Sequence[list[int]], quizzes: Sequence[Quiz], advance: Callable[[int], None]
) -> Figures:
    """Samples are of one length, and their last tokens are read singly. `advance` hears of tokens read."""
    length = len(samples[0])
    steps = min(DECODING_STEPS, length // 2)
    _read(model, samples[0][:DECODING_STEPS], 1, lambda _: None)  # loads kernels before the clock runs
    readings = [_read(model, sample, steps, advance) for sample in samples]
    losses = torch.stack([reading.losses for reading in readings]).double()
    if not losses.isfinite().all():
        raise ValueError(f"the model's logits are not finite in {model.dtype}: try a wider dtype")
    stretches = losses.tensor_split(min(_STRETCHES, length - 1), 1)
    ends = 1 + torch.tensor([stretch.shape[1] for stretch in stretches]).cumsum(0)

    answers = defaultdict(list)
    for quiz in quizzes:
        guessed = _read(model, quiz.tokens, 0, advance).guessed
        for question in quiz.questions:
            answers[question.distance].append(all(guessed[t - 1] for t in question.answer))
    return Figures(
        perplexity=losses.mean().exp().item(),
        perplexity_by_position={
            int(end): x.mean().exp().item() for end, x in zip(ends, stretches, strict=True)
        },
        recall={distance: fmean(right) for distance, right in answers.items()},
        prefill_tokens_per_second=(length - steps) / fmean(reading.prefill_seconds for reading in readings),
        decoding_tokens_per_second=steps / fmean(reading.decoding_seconds for reading in readings),
        cache_bytes=max(reading.cache_bytes for reading in readings),
    )


@torch.inference_mode()
def _read(model: Any, tokens: list[int], steps: int, advance: Callable[[int], None]) -> _Reading:
    ids = torch.tensor(tokens, device=model.device)
    prefill = len(ids) - steps
    # transformers' own mamba layers forget their state between chunks.
    most = prefill if any(hasattr(module, "mamba") for module in model.modules()) else CHUNK
    sizes = [min(most, prefill - start) for start in range(0, prefill, most)] + [1] * steps
    parameters = inspect.signature(model.forward).parameters
    name = next(name for name in CACHE_NAMES if name in parameters)
    cache: Any = None
    losses, guessed, seconds = [], [], []
    for chunk, targets in zip(ids.split(sizes), ids.roll(-1).split(sizes), strict=True):
        began = time.perf_counter()
        out = model(chunk[None], use_cache=True, return_dict=True, **{name: cache})
        cache, logits = out[name], out.logits[0]
        logits[-1, -1].item()  # waits for the device
        seconds.append(time.perf_counter() - began)
        losses.append(torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none").cpu())
        guessed.append((logits.argmax(1) == targets).cpu())
        advance(len(chunk))
    chunks = len(sizes) - steps
    size = cache.nbytes if isinstance(cache, PatternCache) else sum(map(_layer_bytes, cache.layers))
    return _Reading(
        torch.cat(losses)[:-1], torch.cat(guessed)[:-1], sum(seconds[:chunks]), sum(seconds[chunks:]), size
    )


def _layer_bytes(layer: Any) -> int:
    """The size of one layer of transformers' own caches."""
    states = [getattr(layer, name, None) for name in ("keys", "values")]
    states += [
        x
        for name in ("conv_states", "recurrent_states", "compressed_states")
        for x in getattr(layer, name, {}).values()
    ]
    return sum(x.nbytes for x in states if x is not None)
