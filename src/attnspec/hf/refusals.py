"""Features of transformers and PEFT that no pattern can serve, refused before they change the model."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor
from transformers import GenerationMixin

from attnspec.extras import after_import, wrap
from attnspec.hf.generation import is_patterned

_REMEDY = "call attnspec.hf.remove(model) first"


def install() -> None:
    wrap(GenerationMixin, "init_continuous_batching", _continuous_batching)
    after_import("peft.peft_model", lambda module: wrap(module.PeftModel, "get_prompt", _prompt))
    after_import(
        "transformers.models.whisper.generation_whisper",
        lambda module: wrap(module.WhisperGenerationMixin, "generate", _whisper_generate),
    )


def _continuous_batching(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if is_patterned(model):
        raise ValueError(
            "generate_batch and continuous batching are not supported under a pattern: they bring their own "
            f"attention and paged cache. Use generate on a padded batch, or {_REMEDY}"
        )
    return original(model, *args, **kwargs)


def _prompt(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Prompt tuning gives embeddings, which are tokens like any other. Prefix tuning gives keys."""
    prompt = original(model, *args, **kwargs)
    if not isinstance(prompt, Tensor) and is_patterned(model):
        raise ValueError(
            "prefix tuning is not supported under a pattern: it trains keys in the cache, and no gradient "
            f"flows through a pattern's cache. Use prompt tuning or LoRA, or {_REMEDY}"
        )
    return prompt


def _whisper_generate(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """For these timestamps Whisper switches the model to eager attention, and never switches it back."""
    arguments = inspect.signature(original).bind(model, *args, **kwargs).arguments
    if arguments.get("return_token_timestamps") and is_patterned(model):
        raise ValueError(
            "word timestamps (return_token_timestamps=True) are not supported under a pattern: they need "
            f"attention weights, which attnspec never forms. Use return_timestamps=True, or {_REMEDY}"
        )
    return original(model, *args, **kwargs)
