"""`attnspec eval`, and the options that `fit` shares with it."""

from __future__ import annotations

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from attnspec.cli import common, results
from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.layout import Layout


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


MAX_PASSES = 10_000  # of each kind over the text

Model = Annotated[
    str,
    typer.Option("--model", metavar="MODEL", help="A name on the Hub, or a folder; a LoRA adapter's too."),
]
Source = Annotated[Path, typer.Option("--text", metavar="PATH", help="A text file, or a folder of them.")]
Files = Annotated[list[Path] | None, typer.Argument(metavar="FILE...", help="Pattern files to measure.")]
Texts = Annotated[
    list[str] | None, typer.Option("-e", metavar="TEXT", help="A pattern to measure. May be repeated.")
]
Glob = Annotated[str, typer.Option("--glob", metavar="NAMES", help="Which of a folder's files to read.")]
Length = Annotated[
    int | None,
    common.number_option(
        "--seq",
        help="Tokens in a sample. Default: 4k, or what the model allows.",
        minimum=2,
        limit=MAX_TOKENS,
    ),
]
Samples = Annotated[
    int, common.number_option("--samples", help="Samples to measure, at most.", limit=MAX_PASSES)
]
Rounds = Annotated[int, common.number_option("--rounds", help="Timed passes, at least.", limit=MAX_PASSES)]
Distances = Annotated[
    list[int] | None, common.number_option("--distance", help="To a planted fact. May be repeated.")
]
Facts = Annotated[
    int | None,
    common.number_option("--facts", help="For each distance and sample; 0 for no recall.", minimum=0),
]
Streaming = Annotated[bool, typer.Option("--streaming", help="Count positions as StreamingLLM does.")]
Device = Annotated[str, typer.Option("--device", metavar="NAME", help="Such as cpu or cuda.")]
Precision = Annotated[Dtype, typer.Option("--dtype", help="Of the weights and the cache.")]
Picture = Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Draw to .png, .svg or .pdf.")]


def command(
    name: Model,
    source: Source,
    files: Files = None,
    texts: Texts = None,
    settings: common.Settings = None,
    glob: Glob = "*",
    length: Length = None,
    sample_count: Samples = 1,
    distances: Distances = None,
    facts: Facts = 4,
    rounds: Rounds = 3,
    streaming: Streaming = False,
    device: Device = "cpu",
    dtype: Precision = Dtype.float32,
    picture: Picture = None,
    as_json: common.Json = False,
) -> None:
    """Measure a language model with its own attention and with each pattern.

    A model that was saved with a pattern has that as its own, and needs no other.
    It reports perplexity, agreement with the model as it is, recall of planted facts, speed and cache size.
    """
    patterns = read_patterns(files, texts, settings)
    source.stat()  # a typo in the path should not wait for a download
    results.check_picture(picture)

    from attnspec.hf import checkpoint, loading
    from attnspec.hf.evaluate import corpus, measure, recall

    config = loading.load_config(name)
    if not patterns and (streaming or settings or checkpoint.read(config) is None):
        raise ValueError("expected pattern files or -e 'TEXT'; got neither")
    corpus.own_pattern(config, patterns)
    tokenizer = loading.load_tokenizer(name)
    samples = corpus.read_samples(source, glob, tokenizer, corpus.settle_length(config, length), sample_count)
    seq = len(samples[0])
    if length is not None and seq < length:
        raise ValueError(f"{source} has {seq:,} tokens; --seq asks for {length:,}")
    encode = partial(corpus.encode, tokenizer)
    quizzes = corpus.quizzes(samples, distances, recall.powers_of_two(seq), facts or 0, encode)
    corpus.check_tokens(config, [*samples, *(quiz.tokens for quiz in quizzes)])
    if facts and not quizzes:
        typer.echo(f"note: no recall is measured: {seq:,} tokens have no room for the facts", err=True)

    model = loading.load_language_model(name, config, device, dtype.value)
    done, total = 0, measure.tokens_to_read(len(patterns), samples, quizzes, rounds)
    with common.progress() as update:

        def advance(label: str, tokens: int) -> None:
            nonlocal done
            update(label, done := done + tokens, total)

        figures = measure.measure(model, patterns, samples, quizzes, advance, rounds, streaming)
    setting = results.setting(name, device, dtype.value, samples, figures[0], streaming)
    results.show(setting, figures, as_json, picture)


def read_patterns(
    files: list[Path] | None, texts: list[str] | None, settings: list[str] | None
) -> list[tuple[str, Layout]]:
    patterns = [(str(file), common.read_layout(file, None, settings)) for file in files or ()]
    return patterns + [(" ".join(x.split()), common.read_layout(None, x, settings)) for x in texts or ()]
