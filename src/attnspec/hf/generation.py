"""What `generate` needs of a patterned model: its cache, and its inputs for each step."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from attnspec.compiler.batch import by_lower_case_name
from attnspec.compiler.inputs import Use, is_per_token, slot_axes
from attnspec.extras import after_import, wrap
from attnspec.hf.cache import PatternCache, self_attention_cache
from attnspec.module import Stack
from attnspec.runtime.batch import as_tensor

_OUR_KEYWORDS = "attnspec_inputs", "document_ids"


class WholeInputs(UserDict[str, Any]):
    """`attnspec_inputs` as `generate` got them: a row for each prompt, and tokens from the first on."""


class WholeDocuments:
    """`document_ids` as `generate` got them. The tokens that it adds belong to each row's last document."""

    def __init__(self, ids: Any) -> None:
        self.ids = as_tensor(ids)
        if self.ids.ndim != 2 or not self.ids.numel():
            raise ValueError(f"document_ids has shape {tuple(self.ids.shape)}; expected (batch, length)")

    def of_step(self, rows: int, start: int, count: int) -> Tensor:
        return _tokens_of_step(_rows_for_beams(self.ids, 0, rows), start, count)


def _rows_for_beams(x: Tensor, axis: int, rows: int) -> Tensor:
    """Repeats each prompt's row for its beams or samples."""
    if 1 < x.shape[axis] < rows and rows % x.shape[axis] == 0:
        return x.repeat_interleave(rows // x.shape[axis], axis)
    return x


def _tokens_of_step(x: Tensor, start: int, count: int) -> Tensor:
    """Returns `count` columns from `start` on. Those past the end repeat the last one."""
    return x[:, torch.arange(start, start + count, device=x.device).clamp(max=x.shape[1] - 1)]


def inputs_of_step(
    inputs: Mapping[str, Any], stack: Stack, rows: int, start: int, count: int, are_keys: bool = True
) -> dict[str, Any]:
    """For tokens `start` to `start + count`. Unless those `are_keys`, only rows are repeated for beams."""
    reads = {name: axes for module in stack for name, axes in module.pattern.input_axes.items()}
    tables = {name for module in stack for name in module.layer.inputs_for(Use.LINKS)}
    named = {name: as_tensor(x) for name, x in by_lower_case_name(inputs).items() if x is not None}
    for name, x in named.items():
        axes = reads.get(name, (frozenset("b"),) if name in tables and x.ndim == 4 else ())
        for axis, names in enumerate(axes[: x.ndim]):
            if names == {"b"}:
                x = _rows_for_beams(x, axis, rows)
        if are_keys and x.ndim == len(axes):
            if is_per_token(axes) and not x.is_floating_point() and x.shape[1]:
                x = _tokens_of_step(x, start, count)
            else:
                for axis in slot_axes(axes):
                    x = x.narrow(axis, 0, min(x.shape[axis], start + count))
        named[name] = x
    return named


def install() -> None:
    """Makes `generate` take a patterned model's keywords and leave its cache alone."""
    wrap(GenerationMixin, "_validate_model_kwargs", _take_inputs)
    after_import(
        "transformers.models.whisper.generation_whisper",
        lambda module: wrap(module.WhisperGenerationMixin, "_postprocess_outputs", _without_cache),
    )


def _take_inputs(validate: Any, model: Any, model_kwargs: dict[str, Any]) -> None:
    """Around the step of `generate` that refuses a keyword which `forward` does not name."""
    if model_kwargs.keys() & _OUR_KEYWORDS and is_patterned(model):
        model_kwargs = {name: x for name, x in model_kwargs.items() if name not in _OUR_KEYWORDS}
    validate(model, model_kwargs)


def is_patterned(model: nn.Module) -> bool:
    return any("attnspec_patch" in vars(module) for module in model.modules())


def _without_cache(split_by_row: Any, model: Any, seek_outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Around the step of Whisper's `generate` that would cut the cache's keys into rows."""
    if isinstance(seek_outputs, dict):
        kept = {
            name: x
            for name, x in seek_outputs.items()
            if not isinstance(self_attention_cache(x), PatternCache)
        }
        seek_outputs = type(seek_outputs)(**kept)
    return split_by_row(model, seek_outputs, *args, **kwargs)


def check_settings(generation_config: Any, mask: Any) -> None:
    if generation_config.cache_implementation not in (None, "dynamic"):
        raise ValueError(
            f"got cache_implementation={generation_config.cache_implementation!r}, but the pattern needs "
            "its own cache: pass cache_implementation=None"
        )
    # It would number the new tokens on from the padding's position, so that positions would fall.
    if isinstance(mask, Tensor) and not generation_config.is_assistant and not mask[:, -1].all():
        raise ValueError("a prompt ends in padding: for `generate`, pad on the left (padding_side='left')")


def leave_a_token_to_run(cache: PatternCache, prompt_length: int | None) -> None:
    """The first new token needs the logits of the prompt's last, which no cache holds."""
    if prompt_length is None or prompt_length > cache.length:
        return
    try:
        if prompt_length == cache.length:
            return cache.crop(-1)
    except ValueError:
        pass
    raise ValueError(
        f"the cache already holds {cache.length} tokens, and the whole prompt has {prompt_length}: "
        "give `generate` the cached tokens and at least one more"
    )
