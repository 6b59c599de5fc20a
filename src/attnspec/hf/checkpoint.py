"""The pattern in a model's config, and so in its checkpoints. This is a lasting format.

    "attnspec": {"pattern": "local(8) x2", "streaming": false}

The entry is in the config of the text layers. transformers keeps a key that it does not know and runs the
model as if it were absent, so the config also names implementations that only `attnspec.hf` accepts.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from attnspec import dsl
from attnspec.compiler.layout import Layout

NAME = "attnspec"

# Loading with `attn_implementation=…` overrides the first, and then fails on the second.
GUARDS = ("attn_implementation", "experts_implementation")


class Stored(NamedTuple):
    layout: Layout
    streaming: bool

    def to_json(self) -> dict[str, Any]:
        return {"pattern": str(self.layout), "streaming": self.streaming}

    @staticmethod
    def from_json(entry: object) -> Stored:
        types = {key: type(value) for key, value in entry.items()} if isinstance(entry, dict) else None
        if not isinstance(entry, dict) or types != {"pattern": str, "streaming": bool}:
            raise ValueError(
                f'the stored "{NAME}" entry is damaged, or from a later release: got {entry!r:.200}; '
                'expected {"pattern": TEXT, "streaming": true or false}'
            )
        try:
            return Stored(dsl.parse(entry["pattern"]), entry["streaming"])
        except ValueError as error:
            raise ValueError(f'the stored "{NAME}" pattern is damaged: {error}') from None


def text_config_with_pattern(config: Any) -> Any:
    """The config of the text layers if it holds a pattern, or else None."""
    # `get_text_config` raises for some models, and those without a pattern must be left alone.
    if any(NAME in vars(part) for part in _nested(config)) and NAME in vars(text := config.get_text_config()):
        return text
    return None


def read(config: Any) -> Stored | None:
    text = text_config_with_pattern(config)
    return None if text is None else Stored.from_json(vars(text)[NAME])


def write(config: Any, stored: Stored) -> None:
    text = config.get_text_config()
    vars(text)[NAME] = stored.to_json()
    for part in _nested(config):
        if guard := _guard(part, text):
            vars(part).update(dict.fromkeys(GUARDS, guard))


def erase(config: Any) -> None:
    for part in _nested(config):
        for key in (NAME, *GUARDS):
            vars(part).pop(key, None)


def _guard(config: Any, text: Any) -> Any:
    """A composite config sets its parts' implementations by their names: the vision tower keeps its own."""
    if config is text:
        return NAME
    return {name: guard for name, part in _parts(config).items() if (guard := _guard(part, text))}


def _parts(config: Any) -> dict[str, Any]:
    return {name: part for name, part in vars(config).items() if hasattr(part, "sub_configs")}


def _nested(config: Any) -> Iterator[Any]:
    yield config
    for part in _parts(config).values():
        yield from _nested(part)
