"""Checkpoints: how one holds its pattern, and how the commands load one by its name or folder.

The pattern is an entry in the config of the text layers. This is a lasting format:

    "attnspec": {"pattern": "local(8) x2", "streaming": false}

With cross-attention, the model's parts ("encoder", "decoder", "cross") take the place of "pattern".
transformers keeps a key that it does not know, and runs the model as if it were absent. So the config also
gets **guards**: it names implementations that only `attnspec.hf` accepts. `saving.py` makes transformers and
PEFT read and write all this.

The `load_…` functions take a PEFT adapter's name too, and give errors of one line. They never run code that
comes with a checkpoint.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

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

from attnspec import dsl
from attnspec.compiler.layout import Layout
from attnspec.extras import require

NAME = "attnspec"  # of the entry, and of our attention implementation
# An adapter's entry, if its base model's checkpoint has a pattern that it was trained without.
REMOVED = False

# Loading with `attn_implementation=…` overrides the first, and then fails on the second.
_GUARDS = ("attn_implementation", "experts_implementation")
# Their value, which transformers prints in its error. Checkpoints of release 0.2 have `NAME` there.
ADVICE = f"{NAME}: these weights need their attention pattern, so `import attnspec.hf` before you load them"

_PARTS = frozenset({"encoder", "decoder", "cross"})


class StoredPattern(NamedTuple):
    """What a config's entry says."""

    layout: Any  # a Layout, or a dict with one for each part
    streaming: bool

    @property
    def has_parts(self) -> bool:
        return isinstance(self.layout, dict)

    @property
    def by_part(self) -> dict[str, Layout]:
        """The layouts by their parts' names. A single one is a decoder's if it is causal."""
        if self.has_parts:
            return self.layout
        return {"decoder" if self.layout.causal else "encoder": self.layout}

    def to_json(self) -> dict[str, Any]:
        layouts: dict[str, Layout] = self.layout if self.has_parts else {"pattern": self.layout}
        return {name: str(layout) for name, layout in layouts.items()} | {"streaming": self.streaming}

    @staticmethod
    def from_json(entry: object) -> StoredPattern:
        """Returns what the entry says, and raises ValueError if it is damaged."""
        texts = dict(entry) if isinstance(entry, dict) else {}
        streaming = texts.pop("streaming", None)
        has_names = texts.keys() == {"pattern"} or (texts and texts.keys() <= _PARTS)
        has_texts = all(type(text) is str for text in texts.values())
        if not (has_names and has_texts and type(streaming) is bool):
            raise ValueError(
                f'the stored "{NAME}" entry is damaged, or from a later release: got {entry!r:.200}; '
                'expected {"pattern": TEXT, "streaming": true or false}'
            )
        try:
            layouts = {name: dsl.parse(text) for name, text in texts.items()}
        except ValueError as error:
            raise ValueError(f'the stored "{NAME}" pattern is damaged: {error}') from None
        return StoredPattern(layouts.get("pattern", layouts), streaming)


def text_config_with_pattern(config: PreTrainedConfig) -> PreTrainedConfig | None:
    """Returns the config of the text layers, if it has an entry."""
    # `get_text_config` raises for some models, and those without a pattern must be left alone.
    if not any(NAME in vars(nested) for nested in _with_nested(config)):
        return None
    text = config.get_text_config()
    return text if NAME in vars(text) else None


def read(config: PreTrainedConfig, part: str | None = None) -> StoredPattern | None:
    """Returns the config's pattern, if it has one. With `part`, it has only that part's layout."""
    text = text_config_with_pattern(config)
    if text is None:
        return None
    stored = StoredPattern.from_json(vars(text)[NAME])
    if part is None:
        return stored
    return StoredPattern(stored.by_part[part], stored.streaming) if part in stored.by_part else None


def write(config: PreTrainedConfig, stored: StoredPattern) -> None:
    """Puts the entry and its guards into the config."""
    text = config.get_text_config()
    vars(text)[NAME] = stored.to_json()
    for nested in _with_nested(config):
        if guard := _guard(nested, text):
            vars(nested).update(dict.fromkeys(_GUARDS, guard))


def erase(config: PreTrainedConfig) -> None:
    """Takes any entry and its guards out of the config."""
    for nested in _with_nested(config):
        for key in (NAME, *_GUARDS):
            vars(nested).pop(key, None)


def _guard(config: PreTrainedConfig, text: PreTrainedConfig) -> str | dict[str, Any]:
    """Returns a guard's value. A composite config names the way to the text's, so a tower keeps its own."""
    if config is text:
        return ADVICE
    guards = {name: _guard(child, text) for name, child in _children(config).items()}
    return {name: guard for name, guard in guards.items() if guard}


def _children(config: PreTrainedConfig) -> dict[str, PreTrainedConfig]:
    return {name: child for name, child in vars(config).items() if hasattr(child, "sub_configs")}


def _with_nested(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for child in _children(config).values():
        yield from _with_nested(child)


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


def one_line(error: Exception) -> str:
    """Returns the error's message on one line, after its type if that is not a usual one."""
    message = " ".join(str(error).split())
    return message if type(error) in (ValueError, OSError) else f"{type(error).__name__}: {message}"
