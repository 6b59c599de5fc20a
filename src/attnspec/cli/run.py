"""`attnspec run`."""

from __future__ import annotations

import math
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from attnspec.analysis.sequence import distinct_attention_layers
from attnspec.analysis.wording import numbers_text
from attnspec.cli import common, measures

if TYPE_CHECKING:
    from attnspec.testing.timing import Measurement


class Dtype(StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float64 = "float64"


def command(
    file: common.File = None,
    text: common.Text = None,
    seq: measures.Length = None,
    queries: common.Queries = None,
    settings: common.Settings = None,
    heads: common.Heads = None,
    kv_heads: common.KvHeads = None,
    head_dim: common.HeadDim = None,
    backend: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Default: triton with a GPU, or else cpu, or else blocksparse."),
    ] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: bfloat16 on a GPU, or else float32.")] = None,
    inputs: common.InputsFile = None,
    as_json: common.Json = False,
) -> None:
    """Run each distinct layer, compare it with the reference, and time it beside dense attention.

    The length defaults to the grid's. Sizes default to the file's `model`, then to the heads that the inputs
    have, and then to 4 heads of 64.
    """
    layout = common.read_layout(file, text, settings)
    seq = common.required_length(seq, layout)
    groups = distinct_attention_layers(layout)
    in_file = common.read_inputs(inputs, layout)
    queries, given = queries or measures.own_queries(in_file, layout) or seq, in_file.inputs
    arrays_for = common.given_or_synthetic(inputs, layout, seq, queries)

    from attnspec.testing import boundaries, timing
    from attnspec.testing.case import axis_length

    firsts = [layer for layer, *_ in groups]
    heads = heads or layout.model.heads or max([0, *(axis_length(x, given, "h") or 0 for x in firsts)])
    heads = heads or max([4, *map(boundaries.tested_heads, firsts)])
    kv_heads = kv_heads or math.gcd(heads, layout.model.kv_heads or heads)
    head_dim = head_dim or layout.model.head_dim or 64
    subject, dtype_name = timing.choose(backend, dtype and dtype.value, head_dim)
    case = timing.case_of(seq, heads, kv_heads, head_dim, dtype_name, queries)
    results = []
    with common.progress() as update:
        for done, (layer, *_) in enumerate(groups):
            update(f"layer {layer.number}", done, len(groups))
            results.append(timing.measure(subject, layer, case, arrays_for(layer, heads, kv_heads)))

    ok = all(result.ok for result in results)
    if as_json:
        lengths = {"seq": seq, "queries": queries}
        sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "dtype": dtype_name}
        layers = [
            {"layers": [layer.number for layer in group], "pattern": str(group[0]), **result.as_dict()}
            for group, result in zip(groups, results, strict=True)
        ]
        where = {"backend": subject.name, "device": str(subject.device)}
        common.print_json({"ok": ok, **where, **lengths, **sizes, "runs": layers})
    elif not groups:
        common.say("no layer has attention")
    else:
        sizes_text = f"{heads}/{kv_heads} heads of {head_dim}"
        tokens = f"{seq:,} tokens" if queries == seq else f"{queries:,} queries on {seq:,} keys"
        common.say(f"{tokens}, {sizes_text}, {dtype_name}, on the {subject.name} backend ({subject.device})")
        table = common.table("layers", "pattern", ">error", ">allowed", ">ms", ">dense ms", ">speed-up")
        for group, result in zip(groups, results, strict=True):
            table.add_row(
                numbers_text(group), str(group[0]), *_cells(result), style=None if result.ok else "red"
            )
        common.out.print(table)
        dense = "causal" if layout.causal else "unmasked"
        common.say(
            f"error: the largest against the reference, on {min(each.rows for each in results)} rows or more"
        )
        common.say(f"dense: {dense} scaled_dot_product_attention" + _skipped(results))
        common.say("ok" if ok else "FAILED: an error is past what rounding allows")
    if not ok:
        raise typer.Exit(common.DIFFERENCE)


def _cells(result: Measurement) -> list[str]:
    dense = result.dense_seconds
    beside = ["-", "-"] if dense is None else [f"{1e3 * dense:,.1f}", f"{dense / result.seconds:.1f}×"]
    return [f"{result.error:.1e}", f"{result.allowed:.1e}", f"{1e3 * result.seconds:,.1f}", *beside]


def _skipped(results: list[Measurement]) -> str:
    return "; too slow to run at this length" if results[0].dense_seconds is None else ""
