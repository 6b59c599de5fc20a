"""The user's text, as tokens."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_MAX_TOKEN_CHARACTERS = 32  # on average; a larger file is not read to its end

Source = Path | str | Iterable[Path | str]  # a file or a folder, the text itself, or several


def read_samples(source: Source, glob: str, tokenizer: Any, length: int, count: int) -> list[list[int]]:
    """Up to `count` consecutive runs of `length` tokens. A text too short for one gives a shorter one."""
    first = _leading_tokens(tokenizer)
    size = length - len(first)
    if size < 1:
        raise ValueError(f"a sample of {length} tokens has no room for text")
    tokens: list[int] = []
    for text in _texts(source, glob, size * count * _MAX_TOKEN_CHARACTERS):
        tokens += encode(tokenizer, text)
        if len(tokens) >= size * count:
            break
    if len(tokens) < 2:
        among = " in UTF-8 files" * (isinstance(source, Path) and source.is_dir())
        raise ValueError(f"{name_of(source, glob)}: found no text{among}")
    whole = min(count, max(len(tokens) // size, 1))
    return [first + tokens[k * size : (k + 1) * size] for k in range(whole)]


def name_of(source: Source, glob: str) -> str:
    if not isinstance(source, Path):
        return "the given text"
    return f"{source} ({glob})" if source.is_dir() and glob != "*" else str(source)


def encode(tokenizer: Any, text: str) -> list[int]:
    """A `<|endoftext|>` in the text stays text."""
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]


def _leading_tokens(tokenizer: Any) -> list[int]:
    """The BOS token, if the tokenizer starts each text with one."""
    first = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def _texts(path: Source, glob: str, limit: int) -> Iterator[str]:
    if isinstance(path, str):
        if glob != "*":
            raise ValueError(
                "got a glob and a str, which is the text itself: pass a folder as a pathlib.Path"
            )
        yield path[:limit]
        return
    if not isinstance(path, Path):
        yield from (text for each in path for text in _texts(each, glob, limit))
        return
    if not path.is_dir():
        if path.exists() and not path.match(glob or "*"):
            raise ValueError(f"{path} is a file, and does not match the glob {glob!r}")
        try:
            yield _read(path, limit)
        except UnicodeDecodeError as error:
            raise ValueError(f"{path}: not UTF-8 text ({error.reason})") from None
        return
    if not glob or Path(glob).is_absolute():
        raise ValueError(f"got the glob {glob!r}; expected a pattern for names, such as '*.py'")
    for file in sorted(path.rglob(glob)):
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
            try:
                yield _read(file, limit)
            except UnicodeDecodeError:
                continue  # a repository holds images and compiled files too


def _read(file: Path, limit: int) -> str:
    with file.open(encoding="utf-8-sig") as stream:
        return stream.read(limit)
