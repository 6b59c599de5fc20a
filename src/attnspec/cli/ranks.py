"""The table of `attnspec cost --ranks`."""

from __future__ import annotations

from typing import Any

import numpy as np

from attnspec.analysis import wording
from attnspec.analysis.sequence import distinct_layers
from attnspec.analysis.wording import counted
from attnspec.cli import common, measures
from attnspec.compiler.layout import Layout
from attnspec.sharding.prediction import Prediction, RankFigures

_MAX_ROWS = 16

NOTES = (
    "A layer's row gives the largest figure of any rank; --json gives every rank's, in every layer.",
    "Backward sends what forward sent plus what it received.",
    "Memory is q, k, v, the output and the keys in flight.",
    "A score's inputs count in neither memory nor bytes sent.",
    "Every layer sends whole keys and values, also one with latent_dim or kv_from.",
)


def print_prediction(layout: Layout, total: Prediction) -> None:
    assignment = total.assignment
    common.say(f"\nOn {counted(assignment.ranks, 'rank')}, {assignment.name}", style="bold")
    table = common.table("", ">pairs", ">÷ mean", ">keys held", ">keys sent", ">sent", ">received", ">memory")
    for first, *_ in distinct_layers(layout):
        table.add_row(f"layer {first.number}", *_cells(total.layers[first.number], slice(None)))
    table.add_section()
    for rank in _shown(total):
        table.add_row(f"rank {rank}", *_cells(total, rank))
    measures.print_unbroken(table)
    if total.all_gather_keys:
        share = wording.share_text(total.sent_keys.sum(), total.all_gather_keys)
        common.say(f"The ranks send {share} of what an all-gather in every layer would.")
    if total.at_most:
        common.say(
            "≤ marks a bound. For links that come with a call, every key that they could reach is sent."
        )
    if not total.exact:
        common.say("These figures are from a sample of what `random` draws. --exact counts it all.")


def _shown(total: Prediction) -> list[int]:
    """All ranks, or else the ends, the middle and the extremes."""
    ranks = total.assignment.ranks
    if ranks <= _MAX_ROWS:
        return list(range(ranks))
    largest = (int(column.argmax()) for column in (total.pairs, total.sent_keys, total.received_keys))
    return sorted({0, 1, ranks // 2, ranks - 1, *largest})


def _cells(figures: RankFigures, ranks: Any) -> list[str]:
    pairs, mean = np.max(figures.pairs[ranks]), figures.pairs.mean()
    sizes = figures.sent_bytes, figures.received_bytes, figures.memory_bytes
    return [
        "≤" * figures.at_most + f"{pairs:,.0f}",
        f"{pairs / mean:.2f}" if mean else "-",
        *(f"{np.max(keys[ranks]):,.0f}" for keys in (figures.held_keys, figures.sent_keys)),
        *(wording.bytes_text(None if size is None else int(np.max(size[ranks]))) for size in sizes),
    ]
