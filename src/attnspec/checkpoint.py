"""How a checkpoint holds its pattern.

The pattern is an entry in the config of the text layers. This is a lasting format:

    "attnspec": {"pattern": "local(8) x2", "streaming": false}

With cross-attention, the model's parts ("encoder", "decoder", "cross") take the place of "pattern".
transformers keeps a key that it does not know, and runs the model as if it were absent. So the config also
gets **guards**: it names implementations that only `attnspec.hf` accepts, and a dtype that only our plug-in
for vLLM does. `hf/saving.py` makes transformers and PEFT read and write all this.

That plug-in imports this module for every model, so it loads neither transformers nor the parser.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from attnspec.compiler.layout import Layout

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

NAME = "attnspec"  # of the entry, and of our attention implementation
# An adapter's entry, if its base model's checkpoint has a pattern that it was trained without.
REMOVED = False

# Loading with `attn_implementation=…` overrides the first, and then fails on the second.
_GUARDS = ("attn_implementation", "experts_implementation")
# Their value, which transformers prints in its error. Checkpoints of release 0.2 have `NAME` there.
ADVICE = f"{NAME}: these weights need their attention pattern, so `import attnspec.hf` before you load them"

# vLLM ignores those. It reads this key for every model, and prints a value that is no dtype in its error.
_VLLM_GUARD = "head_dtype"
_VLLM_ADVICE = f"{NAME}: these weights need their attention pattern, so vllm needs the {NAME} plug-in"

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
        from attnspec import dsl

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
            vars(nested).setdefault(_VLLM_GUARD, _VLLM_ADVICE)


def erase(config: PreTrainedConfig) -> None:
    """Takes any entry and its guards out of the config."""
    for nested in _with_nested(config):
        for key in (NAME, *_GUARDS):
            vars(nested).pop(key, None)
        if vars(nested).get(_VLLM_GUARD) == _VLLM_ADVICE:  # a model's own value stays
            del vars(nested)[_VLLM_GUARD]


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
