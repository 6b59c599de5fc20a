"""`attnspec explain`: prints how the compiler plans each layer, and how much work kernels then do.

A plan is a few **passes**, each an order of the tokens with intervals of keys for each query (see
`compiler/plan/`). A **linked** pass takes its keys from a table or a draw at run time. Kernels work in whole
tiles, so they *compute* more pairs than the pattern *needs*, and the ratio says how well the plan fits.

The records below are also the format of `--json`.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Annotated

import numpy as np
from rich.table import Table

from attnspec.analysis.counting import linked_keys, mean_pairs
from attnspec.analysis.sequence import Inputs, TokenSequence, distinct_attention_layers, head_count
from attnspec.analysis.synthetic import names_read, synthetic_inputs
from attnspec.analysis.thresholds import representative_heads
from attnspec.analysis.wording import layers_name
from attnspec.backends.triton import tuning
from attnspec.backends.triton.covering import cover
from attnspec.cli import common
from attnspec.cli.inputs import read_inputs
from attnspec.compiler import ir, score
from attnspec.compiler.batch import MAX_TOKENS, Batch
from attnspec.compiler.inputs import Use, is_per_token
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Bands, BitMask, Draws, LinkedPass, Pass, Stencil, tiling
from attnspec.compiler.planner.build import build_plan, run_time_plan
from attnspec.compiler.printer import pattern_text
from attnspec.compiler.program import Program, Varies

_FREE_OPS = ("qk", "constant", "cap", "row", "head", "first")  # values that a kernel has anyway


@dataclass
class _PassFigures:
    """One fixed pass. Its pairs are those on each of its heads."""

    order: str
    heads: tuple[int, ...]
    queries: int
    keys: int
    intervals: int  # for each query
    bands: int  # further dimensions in which a key must lie within a query's bounds
    stencil_runs: int  # of offsets that all queries share
    bit_mask_bytes: int
    pairs_needed: int
    pairs_computed: int  # on square tiles of `--tile`
    pairs_computed_by_triton: int


@dataclass
class _LinkedFigures:
    """One linked pass."""

    links: str
    heads: tuple[int, ...]
    block: int
    query_block: int
    queries: int  # that a link can show a key to
    intervals: int
    tested_against: int  # other passes, so that no pair counts twice
    pairs_needed: int
    at_most: bool


@dataclass
class _ScoreWork:
    """The operations of a score that vary with one thing, such as the query or the pair."""

    operations: int
    inputs: tuple[str, ...]  # that they read


@dataclass
class _PlanFigures:
    """The plan of layers that are alike. Its pairs are means over heads."""

    layers: list[int]
    pattern: str
    heads: int
    pairs_needed: int
    pairs_computed: int  # in the fixed passes
    pairs_computed_by_triton: int
    pairs_in_fixed_passes: int
    bytes: int
    passes: list[_PassFigures]
    at_most: bool  # `pairs_needed` is an upper bound
    linked: list[_LinkedFigures]
    score: dict[str, _ScoreWork]


def explain_command(
    source: common.PatternSource,
    seq: common.Length = None,
    queries: common.Queries = None,
    heads: common.Heads = None,
    tile: Annotated[int, common.number_option("--tile", help="The side of the tiles that are counted.")] = 64,
    inputs: common.InputsFile = None,
    as_json: common.Json = False,
) -> None:
    """Print each distinct layer's plan: its passes, the pairs computed and needed, and its score."""
    layout = source.read()
    groups = distinct_attention_layers(layout)
    arrays = read_inputs(inputs, layout)
    arrays.require_or_note(layout, Use.PATTERN)
    seq = common.required_length(seq or arrays.length(layout), layout)
    queries = queries or arrays.queries(layout) or seq
    plans = []
    for group in common.with_progress(groups):
        layer = group[0]
        layer_heads = head_count(layer, heads, arrays.inputs) or representative_heads(layer)
        if not layer.heads_may_differ:
            layer_heads = 1
        values = arrays.inputs
        if not arrays.has_file:
            values = synthetic_inputs(layer, 1, seq, layer_heads, layer_heads, seed=0, queries=queries)
        sequence = TokenSequence(seq, layer_heads, values, queries=queries, **arrays.documents)
        plans.append(_plan_figures(group, sequence, tile, arrays.inputs))

    if as_json:
        common.print_json({"seq": seq, "queries": queries, "tile": tile, "plans": [*map(asdict, plans)]})
        return
    if not groups:
        common.say("no layer has attention")
    for group, plan in zip(groups, plans, strict=True):
        common.say(f"{layers_name(group)}: {group[0]}", style="bold")
        _print_plan(plan, queries, seq, tile)


def _plan_figures(
    group: list[Layer], sequence: TokenSequence, tile: int, file_inputs: Inputs
) -> _PlanFigures:
    layer = group[0]
    batch = sequence.head_batch(layer, 0)  # of all the heads, even if they are alike
    # Kernels follow links through a tree level by level, which is no one plan. Here they show as intervals.
    plan = (run_time_plan if batch.keys.forest is None else build_plan)(layer, batch)
    passes = [_pass_figures(one_pass, plan.batch, tile) for one_pass in plan.passes]
    fixed_pairs = _mean(passes, "pairs_needed", batch.heads)
    counts = mean_pairs([layer], sequence, estimate=False) if plan.linked else None
    return _PlanFigures(
        layers=[alike.number for alike in group],
        pattern=str(layer),
        heads=batch.heads,
        pairs_needed=round(counts.pairs[layer.number]) if counts else fixed_pairs,
        pairs_computed=_mean(passes, "pairs_computed", batch.heads),
        pairs_computed_by_triton=_mean(passes, "pairs_computed_by_triton", batch.heads),
        pairs_in_fixed_passes=fixed_pairs,
        bytes=plan.nbytes,
        passes=passes,
        at_most=bool(counts and counts.bounded),
        linked=[_linked_figures(linked, layer, batch) for linked in plan.linked],
        score=_score_work(layer, file_inputs),
    )


def _mean(passes: list[_PassFigures], field: str, heads: int) -> int:
    """Returns the sum of one field over a head's passes, as the mean over so many heads."""
    return round(sum(getattr(figures, field) * len(figures.heads) for figures in passes) / heads)


def _pass_figures(one_pass: Pass, batch: Batch, tile: int) -> _PassFigures:
    # Kernels gather scattered keys one by one, and compute the rest in whole tiles.
    scattered = tiling.scattered(one_pass)
    gathered_pairs = int((one_pass.hi - one_pass.lo)[scattered].sum())
    rest = tiling.without(one_pass, scattered)
    if isinstance(one_pass.mask, Stencil):
        rest = one_pass.in_number_order()
    tiles = 0 if rest is None else tiling.tile_pass(rest, batch, tile, tile).visits
    # Triton's figure is for the forward pass on an H100, with enough 16-bit heads of 128 to keep it busy.
    choice = tuning.choose("forward", tuning.H100, dim=128, itemsize=2, length=0)
    triton_parts = cover(one_pass, batch, choice, copies=choice.workers + 1, transpose=False)
    mask = one_pass.mask
    return _PassFigures(
        order=one_pass.order,
        heads=one_pass.heads,
        queries=len(one_pass.queries),
        keys=len(one_pass.keys),
        intervals=len(one_pass.lo),
        bands=len(mask.value) if isinstance(mask, Bands) else 0,
        stencil_runs=mask.runs if isinstance(mask, Stencil) else 0,
        bit_mask_bytes=mask.bits.nbytes if isinstance(mask, BitMask) else 0,
        pairs_needed=one_pass.pairs,
        pairs_computed=tiles * tile**2 + gathered_pairs,
        pairs_computed_by_triton=sum(part.computed for part in triton_parts),
    )


def _linked_figures(linked: LinkedPass, layer: Layer, batch: Batch) -> _LinkedFigures:
    fewest, most = linked_keys(linked, layer, batch, {})
    return _LinkedFigures(
        links="random" if isinstance(linked.source, Draws) else pattern_text(linked.source),
        heads=linked.heads,
        block=linked.block,
        query_block=linked.query_block,
        queries=int((most > 0).sum()),
        intervals=len(linked.lo),
        tested_against=len(linked.outside) + len(linked.earlier),
        pairs_needed=int(most.sum()),
        at_most=bool(linked.earlier or (fewest < most).any()),
    )


def _score_work(layer: Layer, file_inputs: Inputs) -> dict[str, _ScoreWork]:
    """Returns the score's operations by what they vary with, which decides how often a kernel runs them.

    That is the "pair", "distance", "query", "key" or "head". The softcap and ALiBi count with the score.
    """
    if layer.options.score is None:
        return {}
    program = _score_program(layer, layer.options.score, file_inputs)
    vectors = {"query": program.query_vectors, "key": program.key_vectors}  # the host computes these
    work = {}
    for varies in Varies.PAIR, Varies.DISTANCE, Varies.QUERY, Varies.KEY, Varies.NEVER:
        operations = 0
        inputs: set[str] = set()
        for instruction in program.instructions:
            if instruction.varies != varies or instruction.op in _FREE_OPS:
                continue
            if instruction.op in vectors:
                inputs |= names_read(vectors[instruction.op][int(instruction.number)])
                continue
            operations += 1
            if instruction.op == "load":
                inputs.add(program.tables[int(instruction.number)])
        if operations:
            name = "head" if varies == Varies.NEVER else varies.name.lower()
            work[name] = _ScoreWork(operations, tuple(sorted(inputs & layer.input_axes.keys())))
    return work


def _score_program(layer: Layer, expression: ir.Expr, file_inputs: Inputs) -> Program:
    """Returns the layer's score compiled for no call in particular.

    An input that is not given is taken for floating point, unless the pattern or an index reads it.
    """
    indices = (
        index for node in ir.walk(expression) if isinstance(node, ir.Element) for index in node.indices
    )
    integers = {*layer.inputs_for(Use.PATTERN), *names_read(*indices)}
    integers |= {name for name, array in file_inputs.items() if np.asarray(array).dtype.kind in "biu"}
    tables = []
    for name in layer.inputs_for(Use.SCORE):
        axes = layer.input_axes[name]
        if not (name in integers and is_per_token(axes)):  # those travel with the tokens instead
            shape = tuple(score.ALL_TOKENS if axis <= {"i", "j"} else 1 for axis in axes)
            tables.append(score.TableSpec(name, shape, extent=(0, 0) if name in integers else None))
    return score.compile_score(
        score.Score(layer),
        softcap=bool(layer.options.softcap),
        alibi=layer.options.alibi,
        batch_size=1,
        heads=1,
        tables=tuple(tables),
        extents=(("", 0, MAX_TOKENS),),
        learned=None,
    ).program


def _print_plan(plan: _PlanFigures, queries: int, seq: int, tile: int) -> None:
    table = _pass_table(plan)
    if table.row_count:
        common.out.print(table)
    mean = f" (mean of {plan.heads} heads)" if plan.heads > 1 else ""
    bound = "at most " if plan.at_most else ""
    whole = "n²" if queries == seq else "queries × keys"
    share = plan.pairs_needed / (queries * seq)
    common.say(f"pairs needed{mean}: {bound}{plan.pairs_needed:,}, {share:.2%} of {whole}")
    if plan.pairs_in_fixed_passes:
        aside = ", linked passes aside" if plan.linked else ""
        for way, pairs in (
            (f"on {tile}×{tile} tiles", plan.pairs_computed),
            ("by Triton on an H100", plan.pairs_computed_by_triton),
        ):
            ratio = pairs / plan.pairs_in_fixed_passes
            common.say(f"pairs computed {way}{aside}: {pairs:,}, {ratio:.2f}× those needed")
    if plan.score:
        parts = (
            f"the {name}: {work.operations:,}"
            + (f", reading {', '.join(work.inputs)}" if work.inputs else "")
            for name, work in plan.score.items()
        )
        common.say("the score's operations vary with " + "; ".join(parts))
    if mask_bytes := sum(figures.bit_mask_bytes for figures in plan.passes):
        common.say(
            f"warning: bit masks take {mask_bytes:,} bytes. Their time and memory follow the pairs that a "
            "condition is tested on; narrow it with a range, as in `local(4096) & where(…)`",
            style="yellow",
        )
    common.say("")


def _pass_table(plan: _PlanFigures) -> Table:
    """Returns a row for each pass. If heads differ, it says on how many heads the pass runs."""
    heads_heading = [">heads"] if plan.heads > 1 else []
    table = common.table(">pass", "order", *heads_heading, ">queries", ">keys", ">needed", ">computed")

    def add_row(order: str, heads: int, *cells: str) -> None:
        heads_cell = [str(heads)] if plan.heads > 1 else []
        table.add_row(str(table.row_count), order, *heads_cell, *cells)

    for alike in _across_heads(plan.passes):
        order = alike[0].order
        if alike[0].bit_mask_bytes:
            order += "; bit mask"
        if alike[0].stencil_runs:
            order += "; stencil"
        if alike[0].bands:
            order += f"; {alike[0].bands}-D boxes"
        heads = sum(len(figures.heads) for figures in alike)
        fields = "queries", "keys", "pairs_needed", "pairs_computed"
        add_row(order, heads, *(f"{_mean(alike, field, heads):,}" for field in fields))

    heads_by_row: Counter[tuple[str, str, str]] = Counter()
    for linked in plan.linked:
        needed = f"{'≤' if linked.at_most else ''}{linked.pairs_needed:,}"
        heads_by_row[linked.links, f"{linked.queries:,}", needed] += len(linked.heads)
    for (links, queries, needed), heads in heads_by_row.items():
        add_row(f"linked by {links}", heads, queries, "-", needed, "-")
    return table


def _across_heads(passes: list[_PassFigures]) -> list[list[_PassFigures]]:
    """Returns the passes in groups that play one part on different heads, and so share a row.

    A head's second pass with some order goes with the other heads' second passes with that order.
    """
    groups: dict[tuple[str, bool, int], list[_PassFigures]] = {}
    earlier_on_head: Counter[tuple[str, bool, int]] = Counter()
    for figures in passes:
        kind = figures.order, bool(figures.bit_mask_bytes)
        rank = earlier_on_head[*kind, figures.heads[0]]
        groups.setdefault((*kind, rank), []).append(figures)
        earlier_on_head.update((*kind, head) for head in figures.heads)
    return list(groups.values())
