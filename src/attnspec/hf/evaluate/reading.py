"""One pass of a model over some tokens. They go in chunks, so logits never fill the memory."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnspec.hf.cache import CACHE_NAMES, PatternCache

CHUNK = 512
DECODING_STEPS = 32


@dataclass(frozen=True)
class Reading:
    """Entry t of a tensor is about token t + 1."""

    losses: Tensor
    guesses: Tensor
    prefill_tokens_per_second: float
    decoding_tokens_per_second: float
    cache_bytes: int


@torch.inference_mode()
def read(model: Any, tokens: list[int], on_chunk: Callable[[int, Tensor], None]) -> Reading:
    """The last tokens are read singly. `on_chunk` gets each call's first position and log-probabilities."""
    ids = torch.tensor(tokens, device=model.device)
    steps = min(DECODING_STEPS, len(ids) // 2)
    prefill = len(ids) - steps
    # transformers' own mamba layers forget their state between chunks.
    most = prefill if any(hasattr(module, "mamba") for module in model.modules()) else CHUNK
    sizes = [min(most, prefill - start) for start in range(0, prefill, most)] + [1] * steps
    parameters = inspect.signature(model.forward).parameters
    name = next((name for name in CACHE_NAMES if name in parameters), CACHE_NAMES[-1])
    cache: Any = None
    losses, guesses, seconds, start = [], [], [], 0
    for chunk, targets in zip(ids.split(sizes), ids.roll(-1).split(sizes), strict=True):
        began = time.perf_counter()
        out = model(chunk[None], use_cache=True, return_dict=True, **{name: cache})
        if (cache := out.get(name)) is None:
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
    return Reading(
        torch.cat(losses)[:-1],
        torch.cat(guesses)[:-1],
        prefill / sum(seconds[:-steps]),
        steps / sum(seconds[-steps:]),
        cache.nbytes if isinstance(cache, PatternCache) else sum(map(_layer_bytes, cache.layers)),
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
