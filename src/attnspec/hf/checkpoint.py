"""The pattern in a model's config, and so in its checkpoints. This is a lasting format.

    "attnspec": {"pattern": "local(8) x2", "streaming": false}

With cross-attention, the model's parts ("encoder", "decoder", "cross") take the place of "pattern".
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
# Their value, which transformers prints in its error. Release 0.2 wrote `NAME`.
ADVICE = f"{NAME}: these weights need their attention pattern, so `import attnspec.hf` before you load them"


_PARTS = frozenset({"encoder", "decoder", "cross"})


class Stored(NamedTuple):
    layout: Any  # a Layout, or a dict with one for each part
    streaming: bool

    @property
    def has_parts(self) -> bool:
        return isinstance(self.layout, dict)

    def to_json(self) -> dict[str, Any]:
        layouts: dict[str, Layout] = self.layout if self.has_parts else {"pattern": self.layout}
        return {name: str(layout) for name, layout in layouts.items()} | {"streaming": self.streaming}

    @staticmethod
    def from_json(entry: object) -> Stored:
        texts = dict(entry) if isinstance(entry, dict) else {}
        streaming = texts.pop("streaming", None)
        has_names = texts.keys() == {"pattern"} or (texts and texts.keys() <= _PARTS)
        if (
            not has_names
            or type(streaming) is not bool
            or any(type(text) is not str for text in texts.values())
        ):
            raise ValueError(
                f'the stored "{NAME}" entry is damaged, or from a later release: got {entry!r:.200}; '
                'expected {"pattern": TEXT, "streaming": true or false}'
            )
        try:
            layouts = {name: dsl.parse(text) for name, text in texts.items()}
        except ValueError as error:
            raise ValueError(f'the stored "{NAME}" pattern is damaged: {error}') from None
        return Stored(layouts.get("pattern", layouts), streaming)


def text_config_with_pattern(config: Any) -> Any:
    """The config of the text layers if it holds a pattern, or else None."""
    # `get_text_config` raises for some models, and those without a pattern must be left alone.
    if any(NAME in vars(part) for part in _nested(config)) and NAME in vars(text := config.get_text_config()):
        return text
    return None


def read(config: Any, part: str | None = None) -> Stored | None:
    """With `part`, only that one's layout."""
    text = text_config_with_pattern(config)
    stored = None if text is None else Stored.from_json(vars(text)[NAME])
    if stored is None or part is None:
        return stored
    layouts = (
        stored.layout
        if stored.has_parts
        else {"decoder" if stored.layout.causal else "encoder": stored.layout}
    )
    return Stored(layouts[part], stored.streaming) if part in layouts else None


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
        return ADVICE
    return {name: guard for name, part in _parts(config).items() if (guard := _guard(part, text))}


def _parts(config: Any) -> dict[str, Any]:
    return {name: part for name, part in vars(config).items() if hasattr(part, "sub_configs")}


def _nested(config: Any) -> Iterator[Any]:
    yield config
    for part in _parts(config).values():
        yield from _nested(part)
