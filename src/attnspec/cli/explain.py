"""`attnspec explain`."""

from __future__ import annotations

from collections import Counter
from itertools import starmap
from typing import Annotated, Any

from attnspec.analysis.counting import linked_keys, mean_pairs
from attnspec.analysis.score_work import score_work
from attnspec.analysis.sequence import TokenSequence, distinct_attention_layers, head_count
from attnspec.analysis.synthetic import synthetic_inputs
from attnspec.analysis.thresholds import representative_heads
from attnspec.analysis.wording import layers_name
from attnspec.backends.triton import tuning
from attnspec.backends.triton.covering import cover
from attnspec.cli import common, measures
from attnspec.compiler.batch import Batch, read_sequence
from attnspec.compiler.ir.printer import pattern_text
from attnspec.compiler.layout import Layer
from attnspec.compiler.plan import Bands, BitMask, Draws, LinkedPass, Pass, Plan, tiling
from attnspec.compiler.planner.build import run_time_plan


def command(
    file: common.File = None,
    text: common.Text = None,
    settings: common.Settings = None,
    seq: measures.Length = None,
    queries: common.Queries = None,
    heads: common.Heads = None,
    tile: Annotated[int, common.number_option("--tile", help="The side of the tiles that are counted.")] = 64,
    inputs: common.InputsFile = None,
    as_json: common.Json = False,
) -> None:
    """Print each distinct layer's plan: its passes, the pairs computed and needed, and its score."""
    layout = common.read_layout(file, text, settings)
    groups = distinct_attention_layers(layout)
    given = common.read_inputs(inputs, layout)
    if inputs:
        common.require_inputs(given.missing(layout))
    seq = common.required_length(seq or measures.own_length(given, layout), layout)
    common.note_made_up(given.missing(layout))
    queries = queries or measures.own_queries(given, layout) or seq
    figures = []
    with common.progress() as update:
        for done, (layer, *alike) in enumerate(groups):
            update(f"layer {layer.number}", done, len(groups))
            count = head_count(layer, heads, given.inputs) or representative_heads(layer)
            count = count if layer.heads_may_differ else 1
            arrays = (
                given.inputs if inputs else synthetic_inputs(layer, 1, seq, count, count, 0, queries=queries)
            )
            batch = read_sequence(layer, seq, queries=queries, heads=count, inputs=arrays, **given.documents)
            numbers = [each.number for each in (layer, *alike)]
            planned = run_time_plan(layer, batch)
            plan = _plan_figures(planned, tile)
            plan |= {"at_most": False, "linked": [_linked_figures(x, layer, batch) for x in planned.linked]}
            if planned.linked:
                sequence = TokenSequence(seq, count, arrays, queries=queries, **given.documents)
                counts = mean_pairs([layer], sequence, estimate=False)
                plan |= {"pairs_needed": round(counts.pairs[layer.number]), "at_most": bool(counts.bounded)}
            score = {name: work._asdict() for name, work in score_work(layer, given.inputs).items()}
            figures.append({"layers": numbers, "pattern": str(layer), **plan, "score": score})

    if as_json:
        common.print_json({"seq": seq, "queries": queries, "tile": tile, "plans": figures})
        return
    if not groups:
        common.say("no layer has attention")
    for group, plan_figures in zip(groups, figures, strict=True):
        common.say(f"{layers_name(group)}: {group[0]}", style="bold")
        _print_plan(plan_figures, queries, seq, tile)


def _plan_figures(plan: Plan, tile: int) -> dict[str, Any]:
    passes: list[dict[str, Any]] = [
        {
            "order": each.order,
            "heads": each.heads,
            "queries": len(each.queries),
            "keys": len(each.keys),
            "intervals": len(each.lo),
            "bands": len(each.mask.value) if isinstance(each.mask, Bands) else 0,
            "bit_mask_bytes": each.mask.bits.nbytes if isinstance(each.mask, BitMask) else 0,
            "pairs_needed": each.pairs,
            "pairs_computed": _computed(each, plan.batch, tile),
            "pairs_computed_by_triton": _computed_by_triton(each, plan.batch),
        }
        for each in plan.passes
    ]
    heads = plan.batch.heads
    means = {
        name: round(sum(each[name] * len(each["heads"]) for each in passes) / heads)
        for name in ("pairs_needed", "pairs_computed", "pairs_computed_by_triton")
    }
    fixed = {"pairs_in_fixed_passes": means["pairs_needed"]}
    return {"heads": heads, **means, **fixed, "bytes": plan.nbytes, "passes": passes}


def _linked_figures(each: LinkedPass, layer: Layer, batch: Batch) -> dict[str, Any]:
    fewest, most = linked_keys(each, layer, batch, {})
    return {
        "links": "random" if isinstance(each.source, Draws) else pattern_text(each.source),
        "heads": each.heads,
        "block": each.block,
        "query_block": each.query_block,
        "queries": int((most > 0).sum()),
        "intervals": len(each.lo),
        "tested_against": len(each.outside) + len(each.earlier),
        "pairs_needed": int(most.sum()),
        "at_most": bool(each.earlier or (fewest < most).any()),
    }


def _computed(each: Pass, batch: Batch, tile: int) -> int:
    """Whole tiles, but for scattered links, which kernels gather one by one."""
    scattered = tiling.scattered(each)
    rest = tiling.without(each, scattered)
    tiles = 0 if rest is None else tiling.tile_pass(rest, batch, tile, tile).visits
    return tiles * tile**2 + int((each.hi - each.lo)[scattered].sum())


def _computed_by_triton(each: Pass, batch: Batch) -> int:
    """In the forward pass on an H100, with 16-bit heads of 128, and enough of them to keep it busy."""
    choice = tuning.choose("forward", tuning.H100, dim=128, itemsize=2, length=0)
    return sum(
        part.computed for part in cover(each, batch, choice, copies=choice.workers + 1, transpose=False)
    )


def _across_heads(passes: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Passes that play one part on different heads belong on one line."""
    lines: dict[tuple[str, bool, int], list[dict[str, Any]]] = {}
    seen: Counter[tuple[str, bool, int]] = Counter()
    for each in passes:
        kind = each["order"], bool(each["bit_mask_bytes"])
        lines.setdefault((*kind, seen[*kind, each["heads"][0]]), []).append(each)
        seen.update((*kind, head) for head in each["heads"])
    return list(lines.values())


def _work_text(varies_with: str, work: dict[str, Any]) -> str:
    reading = f", reading {', '.join(work['inputs'])}" if work["inputs"] else ""
    return f"the {varies_with}: {work['operations']:,}{reading}"


def _print_plan(plan: dict[str, Any], queries: int, seq: int, tile: int) -> None:
    passes, per_head = plan["passes"], plan["heads"] > 1
    headings = ">pass", "order", *[">heads"] * per_head, ">queries", ">keys", ">needed", ">computed"
    table = common.table(*headings)
    for number, alike in enumerate(_across_heads(passes)):
        order = alike[0]["order"] + "; bit mask" * bool(alike[0]["bit_mask_bytes"])
        if alike[0]["bands"]:
            order += f"; {alike[0]['bands']}-D boxes"
        heads = sum(len(each["heads"]) for each in alike)
        means = (
            f"{round(sum(each[name] * len(each['heads']) for each in alike) / heads):,}"
            for name in ("queries", "keys", "pairs_needed", "pairs_computed")
        )
        table.add_row(str(number), order, *[str(heads)] * per_head, *means)
    linked: dict[tuple[str, ...], int] = Counter()
    for each in plan["linked"]:
        order = f"linked by {each['links']}"
        most = "≤" * each["at_most"] + f"{each['pairs_needed']:,}"
        linked[order, f"{each['queries']:,}", "-", most, "-"] += len(each["heads"])
    for (order, *cells), heads in linked.items():
        table.add_row(str(table.row_count), order, *[str(heads)] * per_head, *cells)
    if table.row_count:
        common.out.print(table)
    needed, fixed = plan["pairs_needed"], plan["pairs_in_fixed_passes"]
    mean = f" (mean of {plan['heads']} heads)" if per_head else ""
    whole = "n²" if queries == seq else "queries × keys"
    bound = "at most " * plan["at_most"]
    common.say(f"pairs needed{mean}: {bound}{needed:,}, {needed / (queries * seq):.2%} of {whole}")
    ways = {"pairs_computed": f"on {tile}×{tile} tiles", "pairs_computed_by_triton": "by Triton on an H100"}
    for name, way in ways.items() if fixed else ():
        way += ", linked passes aside" * bool(linked)
        common.say(f"pairs computed {way}: {plan[name]:,}, {plan[name] / fixed:.2f}× those needed")
    if plan["score"]:
        common.say(
            "the score's operations vary with " + "; ".join(starmap(_work_text, plan["score"].items()))
        )
    if bits := sum(each["bit_mask_bytes"] for each in passes):
        common.say(
            f"warning: bit masks take {bits:,} bytes. Their time and memory follow the pairs that a "
            "condition is tested on; narrow it with a range, as in `local(4096) & where(…)`",
            style="yellow",
        )
    common.say("")
