"""What `generate` needs of a patterned model, and the features of generating that no pattern can serve.

`generate` gets a pattern's inputs and `document_ids` once, for the whole prompt. It then calls the model on
a few tokens at a time, perhaps with several beams for each prompt. So `hooks.py` marks those arguments as
whole, and each call cuts out its part with the functions here.
"""

from __future__ import annotations

from collections import UserDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from attnspec import checkpoint
from attnspec.compiler.batch import by_lower_case_name
from attnspec.compiler.inputs import Use, is_per_token, slot_axes
from attnspec.hf import compat
from attnspec.hf.context import Arguments, Function
from attnspec.hf.kv_cache import CACHE_NAMES, PatternCache, self_attention_cache
from attnspec.module import Stack
from attnspec.runtime.batch import as_tensor

DOCUMENT_LABELS = "document_ids", "seq_idx"
_OUR_KEYWORDS = "attnspec_inputs", "document_ids", "parents"
_NEEDED = compat.PREPARE_CACHE, compat.VALIDATE_KEYWORDS, compat.MASK_LENGTH
_REMEDY = "call attnspec.hf.remove(model) first"


class WholeInputs(UserDict[str, Any]):
    """`attnspec_inputs` as `generate` got them: a row for each prompt, and tokens from the first on."""


class WholeDocuments:
    """`document_ids` or `seq_idx` as `generate` got them. New tokens belong to each row's last document."""

    def __init__(self, name: str, ids: Any) -> None:
        self.ids = as_tensor(ids)
        if self.ids.ndim != 2 or not self.ids.numel():
            raise ValueError(f"{name} has shape {tuple(self.ids.shape)}; expected (batch, length)")

    def of_step(self, rows: int, start: int, count: int) -> Tensor:
        """Returns the ids of `count` tokens from `start` on, for that many rows."""
        return _tokens_of_step(_rows_for_beams(self.ids, 0, rows), start, count)


def mark_as_whole(arguments: Arguments) -> None:
    """Marks our keywords among the arguments of `generate`. An assistant gets them marked already."""
    if arguments.get("cu_seq_lens_q") is not None:
        raise ValueError(
            "generate does not take cu_seq_lens_q, which covers the tokens of one call: pass document_ids="
        )
    if arguments.get("parents") is not None:
        raise ValueError("generate does not take parents: it continues each row as one sequence")
    if arguments.get("attnspec_inputs") is not None:
        arguments["attnspec_inputs"] = WholeInputs(arguments["attnspec_inputs"])
    for name in DOCUMENT_LABELS:
        if not isinstance(arguments.get(name), WholeDocuments | None):
            arguments[name] = WholeDocuments(name, arguments[name])


def inputs_of_step(
    inputs: Mapping[str, Any], stack: Stack, rows: int, start: int, count: int, cuts_tokens: bool = True
) -> dict[str, Tensor]:
    """Returns the part of whole inputs that a call on `count` tokens from `start` on takes.

    Without `cuts_tokens`, as for cross-attention, only rows are repeated for beams.
    """
    axes_of = {name: axes for module in stack for name, axes in module.pattern.input_axes.items()}
    link_tables = {name for module in stack for name in module.layer.inputs_for(Use.LINKS)}
    parts = {name: as_tensor(x) for name, x in by_lower_case_name(inputs).items() if x is not None}
    for name, x in parts.items():
        has_rows_of_links = name in link_tables and x.ndim == 4
        # Each axis is the set of indices that read it. Of a table of links, only the batch axis matters here.
        axes = axes_of.get(name, (frozenset("b"),) if has_rows_of_links else ())
        for axis, indices in enumerate(axes[: x.ndim]):
            if indices == {"b"}:
                x = _rows_for_beams(x, axis, rows)
        if cuts_tokens and x.ndim == len(axes):
            if is_per_token(axes) and not x.is_floating_point() and x.shape[1]:
                x = _tokens_of_step(x, start, count)  # the cache holds those of earlier tokens
            else:
                for axis in slot_axes(axes):
                    x = x.narrow(axis, 0, min(x.shape[axis], start + count))
        parts[name] = x
    return parts


def _rows_for_beams(x: Tensor, axis: int, rows: int) -> Tensor:
    """Repeats each prompt's row for its beams or samples."""
    if 1 < x.shape[axis] < rows and rows % x.shape[axis] == 0:
        return x.repeat_interleave(rows // x.shape[axis], axis)
    return x


def _tokens_of_step(x: Tensor, start: int, count: int) -> Tensor:
    """Returns `count` columns from `start` on. Those past the end repeat the last one."""
    return x[:, torch.arange(start, start + count, device=x.device).clamp(max=x.shape[1] - 1)]


def check_settings(settings: GenerationConfig, mask: Tensor | None) -> None:
    """Raises if `generate` is to use another kind of cache, or a prompt is padded on the right."""
    if settings.cache_implementation not in (None, "dynamic"):
        raise ValueError(
            f"got cache_implementation={settings.cache_implementation!r}, but the pattern needs "
            "its own cache: pass cache_implementation=None"
        )
    # After padding on the right, `generate` would number new tokens on from the padding's position id.
    if isinstance(mask, Tensor) and not settings.is_assistant and not mask[:, -1].all():
        raise ValueError("a prompt ends in padding: for `generate`, pad on the left (padding_side='left')")


def leave_a_token_to_run(cache: PatternCache, prompt_length: int | None) -> None:
    """Takes the prompt's last token out of a cache that holds it: the first new token needs its logits."""
    if prompt_length is None or prompt_length > cache.length:
        return
    if prompt_length == cache.length:
        with suppress(ValueError):  # the cache has no token reserved
            cache.crop(-1)
            return
    raise ValueError(
        f"the cache already holds {cache.length} tokens, and the whole prompt has {prompt_length}: "
        "give `generate` the cached tokens and at least one more"
    )


def is_patterned(model: nn.Module) -> bool:
    """Returns whether `attnspec.hf.apply` has put a pattern on any part of the model."""
    return any("attnspec_patch" in vars(module) for module in model.modules())


def install() -> None:
    """Wraps methods of transformers and PEFT with the functions below. Without a pattern, nothing changes."""
    compat.VALIDATE_KEYWORDS.wrap(_allow_our_keywords)
    compat.PREFILL.wrap(_prefill_each_prompt_once)
    compat.BEGIN_ASSISTING.wrap(_spare_the_assistant)
    compat.WHISPER_SPLIT_OUTPUTS.wrap(_hide_the_cache)
    compat.GENERATE.wrap(_refuse_to_generate, unless_there_are=_NEEDED)
    compat.CONTINUOUS_BATCHING.wrap(_refuse_continuous_batching)
    compat.PEFT_PROMPT.wrap(_refuse_prefix_tuning)
    compat.WHISPER_GENERATE.wrap(_generate_with_whisper)
    compat.WHISPER_DECODE.wrap(_decode_with_whisper)


def _allow_our_keywords(validate: Function, model: nn.Module, model_kwargs: Arguments) -> None:
    """Wraps the step of `generate` that refuses a keyword which `forward` does not name."""
    if model_kwargs.keys() & _OUR_KEYWORDS and is_patterned(model):
        model_kwargs = {name: x for name, x in model_kwargs.items() if name not in _OUR_KEYWORDS}
    validate(model, model_kwargs)


def _prefill_each_prompt_once(
    prefill: Function,
    model: nn.Module,
    ids: Tensor,
    settings: GenerationConfig,
    arguments: Arguments,
    **others: Any,
) -> Any:
    """Runs each prompt through the model once, though `generate` has copied it for every sample or beam.

    It then repeats the cache's rows, so that all the copies share the prompt's keys.
    """
    copies = max(settings.num_beams or 1, settings.num_return_sequences or 1)
    cache = next((arguments[name] for name in CACHE_NAMES if name in arguments), None)
    if not (
        isinstance(cache, PatternCache) and _are_copies(model, cache, [ids, *arguments.values()], copies)
    ):
        return prefill(model, ids, settings, arguments, **others)
    firsts = {name: x[::copies] if isinstance(x, Tensor) else x for name, x in arguments.items()}
    outputs = prefill(model, ids[::copies], settings, firsts, **others)
    cache.batch_repeat_interleave(copies)
    outputs["logits"] = outputs.logits.repeat_interleave(copies, 0)
    for name in outputs.keys() & {"hidden_states", "attentions"}:
        outputs[name] = tuple(x if x is None else x.repeat_interleave(copies, 0) for x in outputs[name])
    return outputs


def _are_copies(model: nn.Module, cache: PatternCache, arguments: list[Any], copies: int) -> bool:
    """Returns whether each run of that many rows must give the same. The first argument is the ids."""
    rows = len(arguments[0])
    patterns = [module.pattern for stack in cache.stacks for module in stack]
    if (
        copies < 2
        or rows % copies
        or model.training
        or any(x.reads_row or x.score_reads_row for x in patterns)
    ):
        return False
    if cache.length and cache.history.batch_size != rows // copies:
        return False

    def is_repeated(argument: object) -> bool:
        if isinstance(argument, WholeDocuments):
            return len(argument.ids) in (1, rows // copies)
        if not isinstance(argument, Tensor):
            return argument is cache or isinstance(argument, int | None)
        is_by_row = argument.shape[:1] == (rows,) and (argument.ndim == 2 or argument.is_floating_point())
        return is_by_row and torch.equal(argument[::copies].repeat_interleave(copies, 0), argument)

    return all(map(is_repeated, arguments))


def _spare_the_assistant(original: Function, drafter: Any, *args: Any, **kwargs: Any) -> None:
    """Keeps from an assistant those of our keywords that it has no use for. It only drafts tokens."""
    original(drafter, *args, **kwargs)
    arguments = drafter.assistant_kwargs
    patches = [x.attnspec_patch for x in drafter.assistant_model.modules() if "attnspec_patch" in vars(x)]
    for name, value in list(arguments.items()):
        if isinstance(value, WholeInputs | WholeDocuments) and not patches:
            del arguments[name]
        elif isinstance(value, WholeInputs):
            layouts = [layout for patch in patches for layout in patch.calls.layouts.values()]
            declared = {key for layout in layouts for key in layout.inputs}
            arguments[name] = {key: x for key, x in by_lower_case_name(value).items() if key in declared}


def _hide_the_cache(
    split_by_row: Function, model: nn.Module, seek_outputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps the step of Whisper's `generate` that would cut the cache's keys into rows."""
    if isinstance(seek_outputs, dict):
        kept = {
            name: x
            for name, x in seek_outputs.items()
            if not isinstance(self_attention_cache(x), PatternCache)
        }
        seek_outputs = type(seek_outputs)(**kept)
    return split_by_row(model, seek_outputs, *args, **kwargs)


def _refuse_to_generate(original: Function, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Wraps `generate` in a version of transformers that lacks a method which a pattern needs."""
    if is_patterned(model):
        compat.require("generating under a pattern", *_NEEDED)
    return original(model, *args, **kwargs)


def _refuse_continuous_batching(original: Function, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if is_patterned(model):
        raise ValueError(
            "generate_batch and continuous batching are not supported under a pattern: they bring their own "
            f"attention and paged cache. Use generate on a padded batch, or {_REMEDY}"
        )
    return original(model, *args, **kwargs)


def _refuse_prefix_tuning(original: Function, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Wraps PEFT's making of a prompt, to refuse one of keys. One of embeddings is tokens like any other."""
    prompt = original(model, *args, **kwargs)
    if not isinstance(prompt, Tensor) and is_patterned(model):
        raise ValueError(
            "prefix tuning is not supported under a pattern: it trains keys in the cache, and no gradient "
            f"flows through a pattern's cache. Use prompt tuning or LoRA, or {_REMEDY}"
        )
    return prompt


def _generate_with_whisper(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps Whisper's `generate`, which for word timestamps switches to eager attention for good."""
    if not is_patterned(model):
        return original(model, *args, **kwargs)
    compat.require("Whisper's generate under a pattern", compat.WHISPER_DECODE, compat.WHISPER_SPLIT_OUTPUTS)
    implementation = getattr(model.config, compat.ATTENTION_IMPLEMENTATION.name)
    try:
        return original(model, *args, **kwargs)
    finally:
        setattr(model.config, compat.ATTENTION_IMPLEMENTATION.name, implementation)


def _decode_with_whisper(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the step of Whisper's `generate` that follows that switch, and switches back."""
    if kwargs.get("return_token_timestamps") and is_patterned(model):
        setattr(model.config, compat.ATTENTION_IMPLEMENTATION.name, checkpoint.NAME)
    return original(model, *args, **kwargs)
