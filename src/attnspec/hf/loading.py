"""Loads a model's config, tokenizer or weights for the commands, by its folder or its name on the Hub.

Each function takes a PEFT adapter's name too, and raises a ValueError of one line if it cannot load. None
runs code that comes with a checkpoint.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    logging,
)
from transformers.utils import find_adapter_config_file, has_file

from attnspec.checkpoint import NAME, REMOVED, StoredPattern, erase, write
from attnspec.extras import one_line, require


def load_config(name: str) -> PreTrainedConfig:
    """Returns the model's config. That of an adapter is its base model's, with the adapter's pattern."""
    # transformers would look such a path up on the Hub, and complain of its form as a name.
    if name.startswith((".", "/")) and not Path(name).exists():
        raise ValueError(f"{name}: no such folder; expected a model's folder, or its name on the Hub")
    with _loading(f"the config of {name}"):
        adapter = _adapter(name)
        base = _base(name, adapter)
    with _loading(f"the config of {name}" if base == name else f"{base}, the base model of {name}"):
        config = AutoConfig.from_pretrained(base, trust_remote_code=False)
    entry = (adapter or {}).get(NAME)
    if entry is REMOVED:
        erase(config)
    elif entry:
        write(config, StoredPattern.from_json(entry))
    config.name_or_path = name
    return config


@contextmanager
def _loading(what: str) -> Iterator[None]:
    """Turns any error into a ValueError that says `what` could not be loaded."""
    try:
        yield
    except Exception as error:  # a family's classes, and each file format, may raise anything
        cause = one_line(error)
        if "trust_remote_code" in cause:
            cause = "it needs code of its own, which transformers lacks and attnspec never runs"
        raise ValueError(f"cannot load {what}: {cause}") from error


def _adapter(name: str) -> dict[str, Any] | None:
    """Returns the config of a PEFT adapter, if that is what the name stands for."""
    file = None if Path(name).is_file() else find_adapter_config_file(name)
    return json.loads(Path(file).read_bytes()) if file else None


def _base(name: str, adapter: dict[str, Any] | None, own_file: str = "config.json") -> str:
    """Returns the name that has `own_file`: an adapter may leave it to the model that it was trained on."""
    if adapter is None or has_file(name, own_file):
        return name
    base = adapter.get("base_model_name_or_path")
    if not base:
        raise ValueError("it is an adapter, and its base_model_name_or_path names no model")
    return base


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """Returns the model's tokenizer. An adapter that has none takes its base model's."""
    with _loading(f"the tokenizer of {name}"):
        source = _base(name, _adapter(name), "tokenizer_config.json")
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def load_language_model(name: str, config: PreTrainedConfig, device: str, dtype: str) -> PreTrainedModel:
    """Returns the causal language model, on that device and in eval mode."""
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use device {device!r}: {error}") from None
    if _adapter(name) is not None:
        require("peft")
    # SDPA has no softcap, and some versions of transformers drop it there without a word.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with _loading(f"the weights of {name}"):
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, attn_implementation="eager" if capped else None, trust_remote_code=False
        )
        return model.to(device).eval()


@contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers' warnings, which are about running a model."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
