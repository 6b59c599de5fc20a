"""How a score runs: what its operations vary with, and so how often a kernel needs each."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from attnspec.analysis.sequence import Inputs
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.inputs import Use, is_per_token
from attnspec.compiler.layout import Layer
from attnspec.compiler.score import ALL_TOKENS, Score, Table, compile_score
from attnspec.compiler.score.program import Varies

_GIVEN = ("qk", "constant", "cap", "row", "head", "first")


class Work(NamedTuple):
    operations: int
    inputs: tuple[str, ...]  # that those read


def score_work(layer: Layer, inputs: Inputs) -> dict[str, Work]:
    """By "pair", "distance", "query", "key" and "head", with the softcap and ALiBi. Empty without a score.

    An input that is not given is taken for floating point, unless the pattern or an index reads it.
    """
    if (score := layer.options.score) is None:
        return {}
    indices = (index for node in ir.walk(score) if isinstance(node, ir.Element) for index in node.indices)
    integers = {*layer.inputs_for(Use.PATTERN), *(name for index in indices for name in _names(index))}
    integers |= {name for name, array in inputs.items() if np.asarray(array).dtype.kind in "biu"}
    axes = layer.input_axes
    tables = tuple(
        Table(
            name,
            tuple(ALL_TOKENS if names <= {"i", "j"} else 1 for names in axes[name]),
            (0, 0) if name in integers else None,
        )
        for name in layer.inputs_for(Use.SCORE)
        if not (name in integers and is_per_token(axes[name]))
    )
    options, extents = layer.options, (("", 0, MAX_TOKENS),)
    program = compile_score(
        Score(layer), bool(options.softcap), options.alibi, 1, 1, tables, extents, None
    ).program
    vectors = {"query": program.query_vectors, "key": program.key_vectors}
    found = {}
    for varies in Varies.PAIR, Varies.DISTANCE, Varies.QUERY, Varies.KEY, Varies.NEVER:
        own = [each for each in program.instructions if each.varies == varies and each.op not in _GIVEN]
        read = {program.tables[int(each.number)] for each in own if each.op == "load"}
        read.update(*(_names(vectors[x.op][int(x.number)]) for x in own if x.op in vectors))
        if operations := sum(each.op not in vectors for each in own):
            name = "head" if varies == Varies.NEVER else varies.name.lower()
            found[name] = Work(operations, tuple(sorted(read & axes.keys())))
    return found


def _names(node: ir.Node) -> set[str]:
    return {part.name for part in ir.walk(node) if isinstance(part, ir.Lookup | ir.Element)}
