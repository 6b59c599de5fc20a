"""`attnspec check` and `attnspec compare`: they look for mistakes in a pattern, without running it.

`check` prints what `analysis/lint.py` finds in one file. `compare` prints what `analysis/comparison.py`
finds between two, layer by layer.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Annotated

import typer

from attnspec.analysis.comparison import Comparison, check_kinds, compare
from attnspec.analysis.influence import mixed_pairs
from attnspec.analysis.lint import lint
from attnspec.analysis.sequence import distinct_layers, first_alike, without_score
from attnspec.analysis.thresholds import constants, representative_length
from attnspec.analysis.wording import counted, direction, layers_name, lengths_text, numbers_text
from attnspec.cli import common, models
from attnspec.cli.inputs import read_inputs, require_inputs
from attnspec.compiler.layout import Layer

_SHORTEST_COMPARED = 4096
_RELATION_TEXTS = {"subset": "subset: b sees more", "superset": "superset: a sees more"}


def check_command(
    source: models.PatternOrModel,
    seq: Annotated[
        int | None,
        common.number_option("--seq", help="The length. Default: the grid's, or past the pattern's sizes."),
    ] = None,
    queries: common.Queries = None,
    heads: common.Heads = None,
    as_json: common.Json = False,
) -> None:
    """Parse a pattern, list its layers, and warn of likely mistakes.

    It warns of queries that see nothing, of terms that have no effect or that causality cuts, and of
    conditions that need a bit mask. Warnings leave the exit status at 0.
    """
    layout, _ = source.layouts()
    groups = distinct_layers(layout)
    warnings = []
    for group in common.with_progress(groups):
        warnings += [(group, finding) for finding in lint(group[0], heads, seq, queries)]

    if as_json:
        common.print_json(
            {
                "causal": layout.causal,
                "cross": layout.cross,
                "inputs": layout.inputs,
                "layers": [str(layer) for layer in layout],
                "warnings": [
                    {"layers": [layer.number for layer in group], **finding._asdict()}
                    for group, finding in warnings
                ],
            }
        )
        return
    inputs = f"; inputs: {', '.join(layout.inputs)}" if layout.inputs else ""
    common.say(counted(len(layout), f"{direction(layout)} layer") + inputs)
    table = common.table("layers", ">count", "pattern")
    for group in groups:
        table.add_row(numbers_text(group), str(len(group)), str(group[0]))
    common.out.print(table)
    for group, finding in warnings:
        common.say(f"warning: {layers_name(group)}: {finding.message}", style="yellow")


@dataclass
class _Outcome:
    """How a layer of one file relates to that of the other, and all the layers of which the same holds."""

    a: Layer | None  # None past the end of the shorter file
    b: Layer | None
    comparison: Comparison | None  # None unless both have attention
    layers: list[Layer] = field(default_factory=list)

    @property
    def relation(self) -> str:
        """That of `Comparison`, but "different" too if a layer, its attention or its mixer has no match."""
        a, b = self.a, self.b
        if not (a and b) or a.attends != b.attends or mixed_pairs(a) != mixed_pairs(b):
            return "different"
        return self.comparison.relation if self.comparison else "equal"

    def as_dict(self) -> dict[str, object]:
        comparison = self.comparison or Comparison(None, None)
        return {
            "a": self.a and str(self.a),
            "b": self.b and str(self.b),
            "relation": self.relation,
            "witness": comparison.witness,
            "only_a": comparison.only_a and comparison.only_a._asdict(),
            "only_b": comparison.only_b and comparison.only_b._asdict(),
        }


def compare_command(
    files: common.Files = None,
    texts: common.Texts = None,
    seq: common.Length = None,
    queries: common.Queries = None,
    settings: common.Settings = None,
    inputs: common.InputsFile = None,
    heads: common.Heads = None,
    as_json: common.Json = False,
) -> None:
    """Compare two patterns layer by layer: equal, subset, superset or different, and where first.

    The exit status is 1 unless every layer sees the same pairs. The length defaults to that of --inputs
    or the grid, or else to four times the largest window, chunk or stride, from 4k to 1M tokens.
    """
    named = common.read_layouts(files, texts, settings)
    if len(named) != 2:
        raise ValueError(f"expected two patterns, as files or -e 'TEXT'; got {len(named)}")
    (name_a, layout_a), (name_b, layout_b) = named
    check_kinds(layout_a, layout_b)
    all_layers = [*layout_a, *layout_b]
    arrays = read_inputs(inputs, all_layers)
    require_inputs(arrays.missing(all_layers))
    n = (
        seq
        or arrays.length(all_layers)
        or representative_length(all_layers, _SHORTEST_COMPARED, arrays.inputs)
    )
    queries = queries or arrays.queries(all_layers) or n

    comparisons: dict[object, Comparison] = {}  # layers with the same two plans are compared once
    outcomes: dict[object, _Outcome] = {}  # those that are also written alike are printed once
    by_layer: list[_Outcome] = []
    with common.progress() as update:
        for a, b, *stand_ins in zip_longest(layout_a, layout_b, first_alike(layout_a), first_alike(layout_b)):
            update(f"layer {(a or b).number}", len(by_layer), max(len(layout_a), len(layout_b)))
            plans = tuple(layer and layer.number for layer in stand_ins)
            if a and b and a.attends and b.attends and plans not in comparisons:
                comparisons[plans] = compare(
                    a, b, n, queries=queries, inputs=arrays.inputs, heads=heads, **arrays.documents
                )
            comparison = comparisons.get(plans)
            outcome = outcomes.setdefault((str(a), str(b), comparison), _Outcome(a, b, comparison))
            outcome.layers.append(a or b)
            by_layer.append(outcome)
    differing = sum(len(outcome.layers) for outcome in outcomes.values() if outcome.relation != "equal")

    if as_json:
        layers = [{"layer": number, **outcome.as_dict()} for number, outcome in enumerate(by_layer)]
        common.print_json({"n": n, "queries": queries, "equal": not differing, "layers": layers})
    else:
        common.say(f"a: {name_a}\nb: {name_b}\n")
        for outcome in outcomes.values():
            _print_outcome(outcome)
        lengths = lengths_text(n, queries, layout_a.cross)
        if differing:
            common.say(
                f"\nother pairs in {differing:,} of {counted(len(by_layer), 'layer')}, at {lengths}", "red"
            )
        else:
            common.say(f"\nthe same pairs in every layer, at {lengths}", "green")
            sizes = (size for layer in all_layers if layer.attends for size in constants(layer))
            largest = max(sizes, default=0)
            if not seq and largest > n:
                common.say(f"that is short of the patterns' {largest:,}; try a longer --seq", "yellow")
    if differing:
        raise typer.Exit(common.DIFFERENCE)


def _print_outcome(outcome: _Outcome) -> None:
    a, b = outcome.a, outcome.b
    relation = _RELATION_TEXTS.get(outcome.relation, outcome.relation)
    common.say(f"{layers_name(outcome.layers)}: {relation}", "bold")
    common.say(f"  a: {a or 'no such layer'}\n  b: {b or 'no such layer'}")
    if not (a and b and outcome.comparison):
        return
    for side, pair in (("a", outcome.comparison.only_a), ("b", outcome.comparison.only_b)):
        if pair:
            head = f", head {pair.head}" if a.heads_may_differ or b.heads_may_differ else ""
            common.say(f"  first only in {side}: query {pair.query}, key {pair.key}{head}")
    if a.options.score != b.options.score:
        common.say("  their scores differ; a pair counts as seen even where its score hides it", "yellow")
    if without_score(a).options != without_score(b).options:
        common.say("  their options differ, which changes scores but not pairs", "yellow")
