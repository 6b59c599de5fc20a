"""What `eval` and `fit` print."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnspec.analysis.wording import counted
from attnspec.cli import common
from attnspec.extras import require

if TYPE_CHECKING:
    from attnspec.hf.evaluate.metrics import Metrics

_Columns = list[tuple[str, str, str]]  # the heading, the field of `Metrics` and of its intervals, the format

_QUALITY = [
    ("perplexity", "perplexity", ",.2f"),
    ("its change", "perplexity_change", "+.1%"),
    ("KL, nats", "kl", ".3f"),
    ("same top token", "top1_agreement", ".1%"),
]
_SPEED = [
    ("prefill\ntokens/s", "prefill_tokens_per_second", ",.0f"),
    ("decoding\ntokens/s", "decoding_tokens_per_second", ",.1f"),
]


def check_picture(path: Path | None) -> None:
    if path is not None:
        require("matplotlib")
        from attnspec.hf.evaluate import metrics

        metrics.check_picture_path(path)


def setting(
    model: str, device: str, dtype: str, samples: Sequence[list[int]], own: Metrics, streaming: bool = False
) -> dict[str, Any]:
    return {
        "model": model,
        "device": device,
        "dtype": dtype,
        "seq": len(samples[0]),
        "samples": len(samples),
        "facts_per_distance": own.facts // max(len(own.recall), 1),
        "streaming": streaming,
    }


def show(setting: dict[str, Any], results: list[Metrics], as_json: bool, picture: Path | None) -> None:
    if as_json:
        common.print_json(setting | {"results": [asdict(each) for each in results]})
    else:
        _print_tables(setting, results)
    if picture is not None:
        from attnspec.hf.evaluate import metrics

        metrics.save_picture(picture, results)


def _print_tables(setting: dict[str, Any], results: list[Metrics]) -> None:
    title = (
        f"{setting['model']}, {setting['dtype']} on {setting['device']}: "
        f"{counted(setting['samples'], 'sample')} of {setting['seq']:,} tokens"
        + ", patterns as StreamingLLM"
        * setting["streaming"]
    )
    own = results[0]
    _print_table(title, [x for x, *_ in _QUALITY], results, [_cells(each, _QUALITY) for each in results])
    rows = [[f"{x:.1f}" for x in each.perplexity_by_position.values()] for each in results]
    title = "\nperplexity of the tokens up to each position, from the one before"
    _print_table(title, [*own.perplexity_by_position], results, rows)
    if own.facts:
        title = f"\nrecall by distance, of {counted(setting['facts_per_distance'], 'fact')} at each"
        _print_table(title, [*own.recall, "all"], results, [_recall_cells(each) for each in results])
    rows = [
        [
            *_cells(each, _SPEED),
            f"{each.cache_bytes / 2**20:,.1f}",
            f"{each.cache_bytes / own.cache_bytes:.1%}",
        ]
        for each in results
    ]
    _print_table("\nspeed and cache", [*(x for x, *_ in _SPEED), "cache\nMiB", "of its\nown"], results, rows)
    common.say(
        "\nUnder a figure is its 95% interval; under a speed, the slowest round and the fastest.", style="dim"
    )


def _cells(figures: Metrics, columns: _Columns) -> list[str]:
    return [
        _cell(getattr(figures, name), getattr(figures.intervals, name), form) for _, name, form in columns
    ]


def _recall_cells(figures: Metrics) -> list[str]:
    cells = [_cell(share, figures.intervals.recall[at], ".0%") for at, share in figures.recall.items()]
    return [*cells, _cell(figures.recalled / figures.facts, figures.intervals.total_recall, ".0%")]


def _cell(value: float, interval: Any, form: str) -> str:
    low, high = (format(end, form) for end in interval)
    between = " to " if form.startswith("+") else "–"
    return format(value, form) + f"\n{low.removesuffix('%')}{between}{high}" * (interval[0] < interval[1])


def _print_table(title: str, headings: list[Any], results: list[Metrics], rows: list[list[str]]) -> None:
    common.say(title, style="bold")
    table = common.table("attention", *(f">{heading}" for heading in headings))
    for each, row in zip(results, rows, strict=True):
        table.add_row(each.name, *row)
    common.out.print(table)
