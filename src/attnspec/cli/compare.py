"""`attnspec compare`."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import zip_longest

import typer

from attnspec.analysis.comparison import Comparison, check_kinds, compare
from attnspec.analysis.influence import mixed_pairs
from attnspec.analysis.sequence import first_alike, without_score
from attnspec.analysis.thresholds import representative_length
from attnspec.analysis.wording import counted, layers_name, lengths_text
from attnspec.cli import common, measures
from attnspec.compiler import ir
from attnspec.compiler.layout import Layer

_SHORTEST = 4096
_RELATIONS = {"subset": "subset: b sees more", "superset": "superset: a sees more"}


@dataclass
class _Outcome:
    """Of the layers that pair up alike. `found` is None unless both sides have attention."""

    a: Layer | None
    b: Layer | None
    found: Comparison | None
    layers: list[Layer] = field(default_factory=list)

    @property
    def relation(self) -> str:
        if not (self.a and self.b) or _mixing(self.a) != _mixing(self.b):
            return "different"
        return self.found.relation if self.found else "equal"


def _mixing(layer: Layer) -> tuple[bool, ir.Condition | None]:
    return layer.attends, mixed_pairs(layer)


def command(
    files: measures.Files = None,
    texts: measures.Texts = None,
    seq: measures.Length = None,
    queries: common.Queries = None,
    settings: common.Settings = None,
    inputs: common.InputsFile = None,
    heads: common.Heads = None,
    as_json: common.Json = False,
) -> None:
    """Compare two patterns layer by layer: equal, subset, superset or different, and where first.

    The exit status is 1 unless every layer sees the same pairs. The length defaults to that of --inputs
    or the grid, or else to one past the patterns' windows and strides.
    """
    named = measures.read_layouts(files, texts, settings)
    if len(named) != 2:
        raise ValueError(f"expected two patterns, as files or -e 'TEXT'; got {len(named)}")
    (name_a, a), (name_b, b) = named
    check_kinds(a, b)
    given = common.read_inputs(inputs, [*a, *b])
    common.require_inputs(given.missing([*a, *b]))
    n = (
        seq
        or measures.own_length(given, [*a, *b])
        or representative_length([*a, *b], _SHORTEST, given.inputs)
    )
    queries = queries or measures.own_queries(given, [*a, *b]) or n

    outcomes: dict[object, _Outcome] = {}
    comparisons: dict[object, Comparison] = {}
    each_layer: list[_Outcome] = []
    with common.progress() as update:
        for x, y, *firsts in zip_longest(a, b, first_alike(a), first_alike(b)):
            update(f"layer {(x or y).number}", len(each_layer), max(len(a), len(b)))
            plans = tuple(first and first.number for first in firsts)
            if x and y and x.attends and y.attends and plans not in comparisons:
                comparisons[plans] = compare(
                    x, y, n, queries=queries, inputs=given.inputs, heads=heads, **given.documents
                )
            found = comparisons.get(plans)
            outcome = outcomes.setdefault((str(x), str(y), found), _Outcome(x, y, found))
            outcome.layers.append(x or y)
            each_layer.append(outcome)
    equal = all(outcome.relation == "equal" for outcome in outcomes.values())

    if as_json:
        layers = [{"layer": number, **_figures(outcome)} for number, outcome in enumerate(each_layer)]
        common.print_json({"n": n, "queries": queries, "equal": equal, "layers": layers})
    else:
        common.say(f"a: {name_a}\nb: {name_b}\n")
        for outcome in outcomes.values():
            _print_outcome(outcome)
        differing = sum(outcome.relation != "equal" for outcome in each_layer)
        verdict = (
            "the same pairs in every layer"
            if equal
            else f"other pairs in {differing:,} of {counted(len(each_layer), 'layer')}"
        )
        common.say(f"\n{verdict}, at {lengths_text(n, queries, a.cross)}", style="green" if equal else "red")
    if not equal:
        raise typer.Exit(common.DIFFERENCE)


def _figures(outcome: _Outcome) -> dict[str, object]:
    found = outcome.found or Comparison(None, None)
    return {
        "a": outcome.a and str(outcome.a),
        "b": outcome.b and str(outcome.b),
        "relation": outcome.relation,
        "witness": found.witness,
        "only_a": found.only_a and found.only_a._asdict(),
        "only_b": found.only_b and found.only_b._asdict(),
    }


def _print_outcome(outcome: _Outcome) -> None:
    a, b, found = outcome.a, outcome.b, outcome.found
    common.say(f"{layers_name(outcome.layers)}: {_RELATIONS.get(outcome.relation, outcome.relation)}", "bold")
    common.say(f"  a: {a or 'no such layer'}\n  b: {b or 'no such layer'}")
    if not (a and b and found):
        return
    per_head = any(layer.heads_may_differ for layer in (a, b))
    for side, pair in (("a", found.only_a), ("b", found.only_b)):
        if pair:
            common.say(
                f"  first only in {side}: query {pair.query}, key {pair.key}"
                + f", head {pair.head}" * per_head
            )
    if a.options.score != b.options.score:
        common.say(
            "  their scores differ; a pair counts as seen even where its score hides it", style="yellow"
        )
    if without_score(a).options != without_score(b).options:
        common.say("  their options differ, which changes scores but not pairs", style="yellow")
