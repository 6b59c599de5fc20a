"""`attnspec eval` and `attnspec fit`: the commands that run a real language model on a text.

`eval` measures the model with its own attention and with each pattern (`hf/evaluate/`). `fit` first searches
for a pattern within a budget for the KV cache (`fitting.py`), and then measures it in the same way, so the
two share their options and their tables. **Recall** is measured by planting made-up facts in the text, and
asking for each some distance later. `hf/` is imported late, since it needs torch and transformers.
"""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from attnspec.analysis.wording import counted
from attnspec.cli import common
from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.layout import Layout
from attnspec.extras import require

if TYPE_CHECKING:
    from attnspec.hf.evaluate.measure import Metrics

_MAX_PASSES = 10_000  # of each kind over the text
_MARKERS = "os^Dv<>p"  # lines often coincide


class _Dtype(StrEnum):
    """The choices of `--dtype`, for a model's weights."""

    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


_Samples = Annotated[
    int, common.number_option("--samples", help="Samples to measure, at most.", limit=_MAX_PASSES)
]
_Facts = Annotated[
    int | None,
    common.number_option("--facts", help="For each distance and sample; 0 for no recall.", minimum=0),
]


@dataclass(frozen=True)
class _MeasureOptions:
    """The options that `eval` and `fit` both take, with the same defaults."""

    model: Annotated[
        str,
        typer.Option(
            "--model", metavar="MODEL", help="A name on the Hub, or a folder; a LoRA adapter's too."
        ),
    ]
    source: Annotated[Path, typer.Option("--text", metavar="PATH", help="A text file, or a folder of them.")]
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="FILE...", help="Pattern files to measure.")
    ] = None
    texts: Annotated[
        list[str] | None, typer.Option("-e", metavar="TEXT", help="A pattern to measure. May be repeated.")
    ] = None
    settings: common.Settings = None
    glob: Annotated[str, typer.Option(metavar="NAMES", help="Which of a folder's files to read.")] = "*"
    length: Annotated[
        int | None,
        common.number_option(
            "--seq",
            help="Tokens in a sample. Default: 4k, or what the model allows.",
            minimum=2,
            limit=MAX_TOKENS,
        ),
    ] = None
    distances: Annotated[
        list[int] | None, common.number_option("--distance", help="To a planted fact. May be repeated.")
    ] = None
    rounds: Annotated[
        int, common.number_option("--rounds", help="Timed passes, at least.", limit=_MAX_PASSES)
    ] = 3
    device: Annotated[str, typer.Option(metavar="NAME", help="Such as cpu or cuda.")] = "cpu"
    dtype: Annotated[_Dtype, typer.Option(help="Of the weights and the cache.")] = _Dtype.float32
    picture: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Draw to .png, .svg or .pdf.")
    ] = None
    as_json: common.Json = False

    def patterns(self) -> list[tuple[str, Layout]]:
        """Returns each pattern to measure, with its name. That of an `-e` is its whole text, on one line."""
        return common.read_layouts(self.files, self.texts, self.settings, lambda text: " ".join(text.split()))

    def check_paths(self) -> None:
        """Raises for a bad `--text` or `--plot`, so that a typo does not wait for a download."""
        self.source.stat()
        if self.picture is not None:
            require("matplotlib")
            _check_picture_path(self.picture)


class _Column(NamedTuple):
    """One column of a table of results."""

    heading: str
    field: str  # of `Metrics`, and of its intervals
    number_format: str


_QUALITY = (
    _Column("perplexity", "perplexity", ",.2f"),
    _Column("its change", "perplexity_change", "+.1%"),
    _Column("KL, nats", "kl", ".3f"),
    _Column("same top token", "top1_agreement", ".1%"),
)
_SPEED = (
    _Column("prefill\ntokens/s", "prefill_tokens_per_second", ",.0f"),
    _Column("decoding\ntokens/s", "decoding_tokens_per_second", ",.1f"),
)


def eval_command(
    options: _MeasureOptions,
    sample_count: _Samples = 1,
    facts: _Facts = 4,
    streaming: Annotated[
        bool, typer.Option("--streaming", help="Count positions as StreamingLLM does.")
    ] = False,
) -> None:
    """Measure a language model with its own attention and with each pattern.

    A model that was saved with a pattern has that as its own, and needs no other.
    It reports perplexity, agreement with the model as it is, recall of planted facts, speed and cache size.
    """
    patterns = options.patterns()
    options.check_paths()

    from attnspec import checkpoint
    from attnspec.hf import loading
    from attnspec.hf.evaluate import corpus, measure

    # Everything that can be refused is settled before the weights load.
    config = loading.load_config(options.model)
    if not patterns and (streaming or options.settings or checkpoint.read(config) is None):
        raise ValueError("expected pattern files or -e 'TEXT'; got neither")
    measure.own_pattern(config, patterns)  # raises unless the model is causal and can run the patterns
    tokenizer = loading.load_tokenizer(options.model)
    length = corpus.settle_length(config, options.length)
    samples = corpus.read_samples(options.source, options.glob, tokenizer, length, sample_count)
    seq = len(samples[0])
    if options.length is not None and seq < length:
        raise ValueError(f"{options.source} has {seq:,} tokens; --seq asks for {length:,}")
    encode = partial(corpus.encode, tokenizer)
    quizzes = corpus.quizzes(samples, options.distances, corpus.powers_of_two(seq), facts or 0, encode)
    corpus.check_tokens(config, [*samples, *(quiz.tokens for quiz in quizzes)])
    if facts and not quizzes:
        common.note(f"no recall is measured: {seq:,} tokens have no room for the facts")

    model = loading.load_language_model(options.model, config, options.device, options.dtype.value)
    total = measure.tokens_to_read(len(patterns), samples, quizzes, options.rounds)
    done = 0
    with common.progress() as update:

        def advance(label: str, tokens: int) -> None:
            nonlocal done
            done += tokens
            update(label, done, total)

        results = measure.measure(model, patterns, samples, quizzes, advance, options.rounds, streaming)
    _show(options, samples, results, streaming=streaming)


def fit_command(
    options: _MeasureOptions,
    budgets: Annotated[
        list[str],
        typer.Option(
            "--cache", metavar="SHARE", help="Of the model's own cache, such as 35%. May be repeated."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "-o", "--output", metavar="FILE", help="The file to write. Several budgets add -35 and so on."
        ),
    ] = Path("fitted.attn"),
    passes: Annotated[
        int, common.number_option("--passes", help="Samples to fit on.", limit=_MAX_PASSES)
    ] = 6,
    seed: Annotated[
        int, common.number_option("--seed", help="Draws the samples and the facts.", minimum=0)
    ] = 0,
    sample_count: _Samples = 2,
    facts: _Facts = None,
    no_rounding: Annotated[
        bool, typer.Option("--no-rounding", help="Choose windows only, and no key_bits or value_bits.")
    ] = False,
    streaming: Annotated[bool, typer.Option("--streaming", hidden=True)] = False,  # only to say why not
) -> None:
    """Find the pattern that a trained model loses least by, within a budget for its KV cache.

    Each KV head keeps the model's own pattern, or gets a window with sinks, and each layer may round its keys
    and values. No weight changes. The file is then measured as by `eval`, on other samples, beside the model
    as it is and one window for all heads.
    """
    other_patterns = options.patterns()
    if options.settings and not other_patterns:
        raise ValueError("--set overrides a file's `let`, and no file was given")
    options.check_paths()

    from attnspec.hf import loading
    from attnspec.hf.evaluate import fitting

    if streaming:
        raise ValueError(fitting.NO_STREAMING)
    paths = _destinations(output, fitting.read_budgets(budgets), [options.source, *(options.files or ())])
    if options.picture is not None and options.picture.resolve() in map(Path.resolve, paths):
        raise ValueError(f"-o and --plot both name {options.picture}")
    config = loading.load_config(options.model)
    job = fitting.FitJob(
        config,
        loading.load_tokenizer(options.model),
        options.dtype.value,
        options.source,
        budgets,
        glob=options.glob,
        seq=options.length,
        passes=passes,
        samples=sample_count,
        facts=facts,
        distances=options.distances,
        rounds=options.rounds,
        seed=seed,
        rounding=not no_rounding,
        others=other_patterns,
    )
    model = loading.load_language_model(options.model, config, options.device, options.dtype.value)
    fitted_texts = job.fit(model)
    for path, text in zip(paths, fitted_texts, strict=True):  # at once, in case measuring is interrupted
        path.write_text(text, encoding="utf-8")
        typer.echo(f"wrote {path}", err=True)

    fits, results = job.measure(model, fitted_texts, [str(path) for path in paths])
    verdicts = [
        {"file": str(path), "cache": fit.cache, "recall_lost": fit.recall_lost, "verdict": fit.verdict}
        for path, fit in zip(paths, fits, strict=True)
    ]
    _show(options, job.samples, results, streaming=False, seed=seed, fitted=verdicts)
    if not options.as_json:
        for path, fit in zip(paths, fits, strict=True):
            common.say(f"\n{path}: {fit.verdict}", style="bold red" if fit.recall_lost else "bold")


def _destinations(output: Path, shares: list[float], inputs: list[Path]) -> list[Path]:
    """Returns the file to write for each budget. Fitting takes minutes, so a bad path is refused first."""
    if output.is_dir():
        raise ValueError(f"got -o {output}, a folder; expected a file's name")
    paths = [output]
    if len(shares) > 1:
        paths = [output.with_stem(f"{output.stem}-{100 * share:g}") for share in shares]
    for path in paths:
        if not path.parent.is_dir():
            raise ValueError(f"{path}: there is no folder {path.parent}")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"{path}: cannot be written")
        if path.exists() and any(map(path.samefile, inputs)):
            raise ValueError(f"{path} is an input of this command: give -o another name")
    return paths


def _show(
    options: _MeasureOptions, samples: Sequence[list[int]], results: list[Metrics], **how: object
) -> None:
    """Prints the results, of which the model's own come first, and draws any `--plot`.

    `how` has what else `--json` says about the run, beside the options and the samples.
    """
    original = results[0]
    setting = {
        "model": options.model,
        "device": options.device,
        "dtype": options.dtype.value,
        "seq": len(samples[0]),
        "samples": len(samples),
        "facts_per_distance": original.facts // max(len(original.recall), 1),
        **how,
    }
    if options.as_json:
        common.print_json(setting | {"results": [asdict(result) for result in results]})
    else:
        _print_tables(setting, results)
    if options.picture is not None:
        _save_picture(options.picture, results)


def _print_tables(setting: dict[str, Any], results: list[Metrics]) -> None:
    """Prints quality, perplexity by position, recall, and speed and cache. Each has a row for each result."""
    original = results[0]

    def print_table(title: str, headings: Iterable[object], rows: Iterable[list[str]]) -> None:
        common.say(title, style="bold")
        table = common.table("attention", *(f">{heading}" for heading in headings))
        for result, row in zip(results, rows, strict=True):
            table.add_row(result.name, *row)
        common.out.print(table)

    title = f"{setting['model']}, {setting['dtype']} on {setting['device']}: "
    title += f"{counted(setting['samples'], 'sample')} of {setting['seq']:,} tokens"
    if setting["streaming"]:
        title += ", patterns as StreamingLLM"
    print_table(
        title, (column.heading for column in _QUALITY), (_cells(result, _QUALITY) for result in results)
    )
    print_table(
        "\nperplexity of the tokens up to each position, from the one before",
        original.perplexity_by_position,
        ([f"{value:.1f}" for value in result.perplexity_by_position.values()] for result in results),
    )
    if original.facts:
        title = f"\nrecall by distance, of {counted(setting['facts_per_distance'], 'fact')} at each"
        print_table(title, [*original.recall, "all"], map(_recall_cells, results))
    rows = (
        [
            *_cells(result, _SPEED),
            f"{result.cache_bytes / 2**20:,.1f}",
            f"{result.cache_bytes / original.cache_bytes:.1%}",
        ]
        for result in results
    )
    print_table(
        "\nspeed and cache", [*(column.heading for column in _SPEED), "cache\nMiB", "of its\nown"], rows
    )
    common.say(
        "\nUnder a figure is its 95% interval; under a speed, the slowest round and the fastest.", style="dim"
    )


def _cells(result: Metrics, columns: Iterable[_Column]) -> list[str]:
    return [
        _cell(getattr(result, field), getattr(result.intervals, field), number_format)
        for _, field, number_format in columns
    ]


def _recall_cells(result: Metrics) -> list[str]:
    """Returns the share of facts recalled at each distance, and then over all."""
    intervals = result.intervals
    assert intervals.total_recall is not None  # it is None only where no facts were planted
    cells = [_cell(share, intervals.recall[distance], ".0%") for distance, share in result.recall.items()]
    return [*cells, _cell(result.recalled / result.facts, intervals.total_recall, ".0%")]


def _cell(value: float, interval: Sequence[float], number_format: str) -> str:
    """Returns the value, and on a second line its interval, unless that is a single point."""
    low, high = interval
    text = format(value, number_format)
    if low < high:
        between = " to " if number_format.startswith("+") else "–"  # a dash would read as a sign
        text += f"\n{format(low, number_format).removesuffix('%')}{between}{high:{number_format}}"
    return text


def _check_picture_path(path: Path) -> None:
    """Raises unless a picture can be saved there. Measuring takes minutes, so this comes first."""
    from matplotlib.backend_bases import FigureCanvasBase  # it is optional

    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix.lower().removeprefix(".") not in formats:
        raise ValueError(f"{path}: expected a name that ends in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"{path}: there is no folder {path.parent}")


def _save_picture(path: Path, results: Sequence[Metrics]) -> None:
    """Draws perplexity by position and recall by distance, with a line for each pattern."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter, PercentFormatter

    distances = list(results[0].recall)
    figure = Figure(figsize=(10 if distances else 6, 4.5), layout="constrained")
    panels = figure.subplots(1, 2 if distances else 1, squeeze=False)[0]
    for index, metrics in enumerate(results):
        for panel, points in zip(panels, (metrics.perplexity_by_position, metrics.recall), strict=False):
            panel.plot(
                list(points), list(points.values()), marker=_MARKERS[index % len(_MARKERS)], fillstyle="none"
            )
        if distances:
            ends = zip(*metrics.intervals.recall.values(), strict=True)
            panels[1].fill_between(distances, *ends, color=panels[1].lines[-1].get_color(), alpha=0.1, lw=0)
    panels[0].set(xlabel="position in the text (tokens)", ylabel="perplexity", yscale="log")
    panels[0].yaxis.set_major_formatter("{x:g}")
    panels[0].yaxis.set_minor_formatter(LogFormatter())
    if distances:
        panels[1].set_xscale("log", base=2)
        panels[1].set_xticks(distances, [f"{distance:,}" for distance in distances])
        panels[1].set(xlabel="distance to the fact (tokens)", ylabel="facts recalled", ylim=(-0.05, 1.05))
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    names = [textwrap.fill(metrics.name, 40) for metrics in results]
    legend = figure.legend(panels[0].lines, names, loc="outside lower center", ncols=2, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=150)
