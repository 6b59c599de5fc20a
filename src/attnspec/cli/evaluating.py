"""`attnspec eval`."""

from __future__ import annotations

from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from attnspec import dsl
from attnspec.analysis.wording import counted
from attnspec.cli import common
from attnspec.compiler.layout import Layout
from attnspec.extras import require

if TYPE_CHECKING:
    from attnspec.hf.evaluation.measuring import Figures
    from attnspec.hf.evaluation.recall import Quiz

OWN = "the model as it is"
_DEFAULT_TOKENS = 4096


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def command(
    name: Annotated[str, typer.Option("--model", metavar="MODEL", help="A name on the Hub, or a folder.")],
    source: Annotated[Path, typer.Option("--text", metavar="PATH", help="A text file, or a folder of them.")],
    files: Annotated[list[Path] | None, typer.Argument(metavar="FILE...", help="Pattern files.")] = None,
    texts: Annotated[
        list[str] | None, typer.Option("-e", metavar="TEXT", help="A pattern. May be repeated.")
    ] = None,
    settings: common.Settings = None,
    glob: Annotated[str, typer.Option(metavar="NAMES", help="Which of a folder's files to read.")] = "*",
    length: Annotated[
        int | None,
        common.number_option(
            "--seq", help="Tokens in a sample. Default: 4k, or what the model and the text allow.", minimum=2
        ),
    ] = None,
    sample_count: Annotated[int, common.number_option("--samples", help="Samples, at most.")] = 1,
    distances: Annotated[
        list[int] | None,
        common.number_option("--distance", help="To a planted fact. May be repeated. Default: 256, 512, …"),
    ] = None,
    facts: Annotated[
        int, common.number_option("--facts", help="For each distance and sample; 0 for no recall.", minimum=0)
    ] = 4,
    streaming: Annotated[
        bool, typer.Option("--streaming", help="Count positions as StreamingLLM does.")
    ] = False,
    device: Annotated[str, typer.Option(metavar="NAME", help="Such as cpu or cuda.")] = "cpu",
    dtype: Annotated[Dtype, typer.Option(help="Of the weights and the cache.")] = Dtype.float32,
    picture: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Draw to .png, .svg or .pdf.")
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Measure a language model with its own attention and with each pattern.

    A model that was saved with a pattern has that as its own, and needs no other.
    It reports perplexity, recall of planted facts by distance, prefill and decoding speed, and cache size.
    """
    patterns = [(str(file), common.read_layout(file, None, settings)) for file in files or ()]
    patterns += [(" ".join(text.split()), common.read_layout(None, text, settings)) for text in texts or ()]
    source.stat()  # a typo in the path should not wait for a download

    from attnspec import hf
    from attnspec.hf import checkpoint, loading
    from attnspec.hf.evaluation import corpus

    if picture is not None:
        require("matplotlib")
        from attnspec.hf.evaluation import plot

        plot.check_destination(picture)
    config = loading.load_config(name)
    if not patterns and (streaming or settings or checkpoint.read(config) is None):
        raise ValueError("expected pattern files or -e 'TEXT'; got neither")
    _check_patterns(hf.from_config(config), patterns)
    tokenizer = loading.load_tokenizer(name)
    samples = corpus.read_samples(source, glob, tokenizer, _settle_length(config, length), sample_count)
    if length is not None and len(samples[0]) < length:
        raise ValueError(f"{source} has {len(samples[0]):,} tokens; --seq asks for {length:,}")
    quizzes = _quizzes(samples, distances, facts, partial(corpus.encode, tokenizer))

    model = loading.load_language_model(name, config, device, dtype.value)
    results = _measure_all(model, patterns, streaming, samples, quizzes)
    setup = {
        "model": name,
        "device": device,
        "dtype": dtype.value,
        "seq": len(samples[0]),
        "samples": len(samples),
        "facts_per_distance": facts * len(quizzes),
        "streaming": streaming,
    }
    if as_json:
        common.print_json(setup | {"results": [{"name": label, **asdict(each)} for label, each in results]})
    else:
        _print_tables(setup, results)
    if picture is not None:
        plot.save(picture, results)


def _check_patterns(own: Layout, patterns: list[tuple[str, Layout]]) -> None:
    if not own.causal:
        raise ValueError("this model is an encoder; perplexity and recall need a causal language model")
    for label, layout in patterns:
        if layout.cross:
            raise ValueError(f"{label} is `cross`, but a language model's layers attend within one sequence")
        read = {name for layer in layout for name in (*layer.input_names, *layer.score_inputs)}
        if names := sorted(read - set(own.inputs)):
            raise ValueError(f"{label} reads the inputs {names}, which a plain text does not have")
        dsl.cycled(layout, len(own))


def _settle_length(config: Any, length: int | None) -> int:
    text = config.get_text_config()
    trained = getattr(text, "max_position_embeddings", None) or _DEFAULT_TOKENS
    if length is None:
        return min(trained, _DEFAULT_TOKENS)
    if length > trained and not getattr(text, "rope_parameters", None):
        raise ValueError(f"--seq is {length:,}, but this model has positions for {trained:,} tokens only")
    return length


def _quizzes(samples: list[list[int]], distances: list[int] | None, facts: int, encode: Any) -> list[Quiz]:
    from attnspec.hf.evaluation import recall

    if not facts:
        if distances:
            raise ValueError("got --distance, but --facts 0 plants nothing")
        return []
    chosen = sorted(set(distances)) if distances else recall.default_distances(samples, facts, encode)
    if not chosen:
        typer.echo(
            f"note: no recall is measured: {len(samples[0]):,} tokens have no room for the facts", err=True
        )
        return []
    return [recall.plant(sample, chosen, facts, encode, seed) for seed, sample in enumerate(samples)]


def _measure_all(
    model: Any,
    patterns: list[tuple[str, Layout]],
    streaming: bool,
    samples: list[list[int]],
    quizzes: list[Quiz],
) -> list[tuple[str, Figures]]:
    from attnspec import hf
    from attnspec.hf import checkpoint
    from attnspec.hf.evaluation.measuring import measure

    stored = checkpoint.read(model.config)
    for _, layout in patterns:  # any refusal comes before the minutes of measuring
        hf.apply(model, layout, streaming=streaming)
    hf.remove(model)
    if stored is not None:
        hf.apply(model, stored.layout, streaming=stored.streaming)
    results = []
    done, total = 0, (1 + len(patterns)) * (len(samples) + len(quizzes)) * len(samples[0])
    with common.progress() as update:

        def advance(label: str, tokens: int) -> None:
            nonlocal done
            update(label, done := done + tokens, total)

        results.append((OWN, measure(model, samples, quizzes, partial(advance, OWN))))
        for label, layout in patterns:
            hf.apply(model, layout, streaming=streaming)
            results.append((label, measure(model, samples, quizzes, partial(advance, label))))
    return results


def _print_tables(setup: dict[str, Any], results: list[tuple[str, Figures]]) -> None:
    common.say(
        f"{setup['model']}, {setup['dtype']} on {setup['device']}: "
        f"{counted(setup['samples'], 'sample')} of {setup['seq']:,} tokens"
        + ", patterns as StreamingLLM"
        * setup["streaming"],
        style="bold",
    )
    table = common.table(
        "attention", ">perplexity", ">prefill\ntokens/s", ">decoding\ntokens/s", ">cache\nMiB"
    )
    for label, each in results:
        speeds = f"{each.prefill_tokens_per_second:,.0f}", f"{each.decoding_tokens_per_second:,.1f}"
        table.add_row(label, f"{each.perplexity:,.2f}", *speeds, f"{each.cache_bytes / 2**20:,.1f}")
    common.out.print(table)
    by_position = [(label, each.perplexity_by_position) for label, each in results]
    _print_series("perplexity of the tokens up to each position, from the one before", by_position, ".1f")
    if setup["facts_per_distance"]:
        title = f"recall by distance, of {counted(setup['facts_per_distance'], 'fact')} at each"
        _print_series(title, [(label, each.recall) for label, each in results], ".0%")


def _print_series(title: str, rows: list[tuple[str, dict[int, float]]], form: str) -> None:
    common.say(f"\n{title}", style="bold")
    table = common.table("attention", *(f">{key}" for key in rows[0][1]))
    for label, values in rows:
        table.add_row(label, *(format(value, form) for value in values.values()))
    common.out.print(table)
