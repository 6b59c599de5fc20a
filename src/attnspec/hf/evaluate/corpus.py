"""What `eval` and `fit` settle before they load any weights: the text to measure on, and its length.

A **sample** is a run of tokens of the user's text. A **quiz** is a sample with facts planted in it, which
`recall.py` makes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from attnspec import dsl
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layout
from attnspec.hf.evaluate import recall
from attnspec.hf.evaluate.recall import Encode, Quiz
from attnspec.hf.importer.layout import from_config

DEFAULT_TOKENS = 4096
_MAX_TOKEN_CHARACTERS = 32  # on average; a larger file is not read to its end

TextSource = Path | str | Iterable[Path | str]  # a file or a folder, the text itself, or several


def own_pattern(config: PreTrainedConfig, patterns: Sequence[tuple[str, Layout]]) -> Layout:
    """Returns the model's pattern. Raises unless it is causal, and can run the others on plain text."""
    own = None if config.is_encoder_decoder else from_config(config)
    if own is None or not own.causal:
        kind = "encoder-decoder" if config.is_encoder_decoder else "encoder"
        raise ValueError(f"this model is an {kind}; perplexity and recall need a causal language model")
    for label, layout in patterns:
        if layout.cross:
            raise ValueError(f"{label} is `cross`, but a language model's layers attend within one sequence")
        read = {name for layer in layout for name in layer.inputs_for(Use.ANY)}
        if names := sorted(read - set(own.inputs)):
            raise ValueError(f"{label} reads the inputs {names}, which a plain text does not have")
        dsl.cycled(layout, len(own))  # it raises if the file has too many layers
    return own


def settle_length(config: PreTrainedConfig, length: int | None) -> int:
    """Returns the samples' length: the one asked for, or else as much of the default as the model takes."""
    text = config.get_text_config()
    trained = getattr(text, "max_position_embeddings", None)
    if length is None:
        return min(trained or DEFAULT_TOKENS, DEFAULT_TOKENS)
    if trained and length > trained and not getattr(text, "rope_parameters", None):
        raise ValueError(f"--seq is {length:,}, but this model has positions for {trained:,} tokens only")
    return length


def check_tokens(config: PreTrainedConfig, texts: Iterable[list[int]]) -> None:
    """Raises if a token is beyond the model's vocabulary, as with another model's tokenizer."""
    largest = max(map(max, texts))
    size = config.get_text_config().vocab_size
    if largest >= size:
        raise ValueError(f"the tokenizer gives the token {largest:,}, but the model has only {size:,}")


def quizzes(
    samples: Sequence[list[int]],
    distances: Sequence[int] | None,
    defaults: Sequence[int],
    facts: int,
    encode: Encode,
    seed: int = 0,
) -> list[Quiz]:
    """Returns a quiz for each sample, with `facts` facts at each distance.

    Without `distances`, it takes those of `defaults` that have room. If none has, there are no quizzes.
    """
    if not facts:
        if distances:
            raise ValueError("got --distance, but --facts 0 plants nothing")
        return []
    chosen = sorted(set(distances or recall.distances_with_room(samples, defaults, facts, encode, seed)))
    if not chosen:
        return []
    return [
        recall.plant(sample, chosen, facts, encode, number) for number, sample in enumerate(samples, seed)
    ]


def read_samples(
    source: TextSource, glob: str, tokenizer: PreTrainedTokenizerBase, length: int, count: int
) -> list[list[int]]:
    """Returns up to `count` consecutive runs of `length` tokens. Too short a text gives one shorter run."""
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
        among = " in UTF-8 files" if isinstance(source, Path) and source.is_dir() else ""
        raise ValueError(f"{name_of(source, glob)}: found no text{among}")
    whole = min(count, max(len(tokens) // size, 1))
    return [first + tokens[k * size : (k + 1) * size] for k in range(whole)]


def name_of(source: TextSource, glob: str) -> str:
    """Returns what messages call the text."""
    if not isinstance(source, Path):
        return "the given text"
    return f"{source} ({glob})" if source.is_dir() and glob != "*" else str(source)


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Returns the text's tokens, and no special ones: a `<|endoftext|>` in it stays text."""
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]


def _leading_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the BOS token, if the tokenizer starts each text with one."""
    first = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def _texts(path: TextSource, glob: str, limit: int) -> Iterator[str]:
    """Yields up to `limit` characters of each text or file. Hidden files in a folder are skipped."""
    if isinstance(path, str):
        if glob != "*":
            raise ValueError(
                "got a glob and a str, which is the text itself: pass a folder as a pathlib.Path"
            )
        yield path[:limit]
        return
    if not isinstance(path, Path):
        yield from (text for source in path for text in _texts(source, glob, limit))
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
