"""`attnspec cost`."""

from __future__ import annotations

from typing import Annotated, Any

from attnspec.analysis import wording
from attnspec.analysis.costs import Cost, cost, indexer_widths, table_widths, without_optional_inputs
from attnspec.analysis.sequence import distinct_layers
from attnspec.analysis.wording import layers_name
from attnspec.cli import common, measures, models
from attnspec.cli.ranks import NOTES, print_prediction
from attnspec.compiler.layout import Layout
from attnspec.sharding import predict

LENGTHS = (4096, 32768, 131072)

Ranks = Annotated[
    int | None,
    common.number_option(
        "--ranks", help="Also predict each rank's pairs, memory and bytes sent, on this many."
    ),
]


def command(
    file: common.File = None,
    text: common.Text = None,
    model: models.Model = None,
    part: models.Part = None,
    seq: measures.Lengths = None,
    queries: common.Queries = None,
    settings: common.Settings = None,
    inputs: common.InputsFile = None,
    links: measures.Links = None,
    heads: common.Heads = None,
    kv_heads: common.KvHeads = None,
    head_dim: common.HeadDim = None,
    d_model: measures.DModel = None,
    layer_params: measures.LayerParams = None,
    dtype: measures.Dtype = "bfloat16",
    ranks: Ranks = None,
    exact: measures.Exact = False,
    as_json: common.Json = False,
) -> None:
    """Count pairs, FLOPs and the KV cache, per layer and in total, against all-global.

    Lengths default to that of --inputs or the grid, or else to 4k, 32k and 128k. A size given replaces
    the file's. A pattern for a --model is also set against that model's own.
    """
    layout, theirs = models.read_layout(file, text, settings, model, part)
    given = common.read_inputs(inputs, layout)
    widths = common.read_settings(links, "--links")
    counted, _ = without_optional_inputs(layout, [*given.inputs, *widths])
    widths = table_widths(counted, widths, given.inputs)
    common.require_inputs([name for name in given.missing(counted) if name not in widths])
    own_length = measures.own_length(given, layout)
    lengths = seq or (LENGTHS if own_length is None else [own_length])
    queries = queries or measures.own_queries(given, layout)
    own: dict[str, Any] = {"queries": queries, "query_document_ids": given.query_document_ids}
    if ranks and not layout.cross and any(value is not None for value in own.values()):
        raise ValueError("--ranks splits a whole sequence, so it takes no --queries or query_document_ids")
    call: dict[str, Any] = {"inputs": given.inputs, "document_ids": given.document_ids, "dtype": dtype}
    call |= {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "d_model": d_model}
    costs, predictions = [], {}
    with common.progress() as update:
        for done, n in enumerate(lengths):
            update(f"{n:,} tokens", done, len(lengths))
            if ranks:
                predictions[n] = predict(counted, n, ranks, links=widths, estimate=not exact, **call)
            costs.append(
                cost(layout, n, links=widths, layer_params=layer_params, estimate=not exact, **own, **call)
            )

    plain = {key: value for key, value in (own | call).items() if key != "inputs"}
    before = (
        {n: cost(theirs, n, layer_params=layer_params, estimate=not exact, **plain) for n in lengths}
        if theirs and _needs_no_inputs(theirs)
        else {}
    )

    if as_json:
        figures = [
            each.as_dict()
            | ({"context_parallel": predictions[each.n].as_dict()} if ranks else {})
            | ({"model": before[each.n].as_dict()} if before else {})
            for each in costs
        ]
        common.print_json({"layers": [str(layer) for layer in layout], "costs": figures})
        return
    sizes = layout.model
    for group in distinct_layers(layout):
        common.say(f"{layers_name(group)}: {group[0].statement(sizes)}")
    for each in costs:
        common.say(f"\n{wording.lengths_text(each.n, each.queries, layout.cross)}", style="bold")
        _print_cost(layout, each, before.get(each.n))
        if ranks:
            print_prediction(layout, predictions[each.n])
    common.say(
        f"\nPairs are the mean over heads, FLOPs one forward pass, and the cache {costs[0].sizes.dtype}."
    )
    for note in (*wording.cost_notes(layout, costs), *(NOTES if ranks else ())):
        common.say(note)


def _needs_no_inputs(layout: Layout) -> bool:
    counted, _ = without_optional_inputs(layout, ())
    return set(common.Given().missing(counted)) <= indexer_widths(counted, ()).keys()


def _print_cost(layout: Layout, total: Cost, model: Cost | None) -> None:
    table = common.table("", ">pairs", ">density", ">attention", ">weights", ">cached", ">cache")
    for first, *_ in distinct_layers(layout):
        cells = wording.figure_texts(total.layers[first.number], total.sampled and first.uses_random)
        table.add_row(f"layer {first.number}", *cells)
    table.add_row("total", *wording.figure_texts(total, total.sampled), style="bold")
    for name, base in [("all-global", total.all_global), *([("the model", model)] if model else [])]:
        table.add_row(name, *wording.figure_texts(base))
        pairs = wording.share_text(total.pairs, base.pairs)
        pairs = "" if base.at_most else wording.bounded(total, pairs)
        cached = wording.share_text(total.cache_tokens, base.cache_tokens)
        cache = (
            "" if total.cache_bytes is None else wording.share_text(total.cache_bytes, base.cache_bytes or 0)
        )
        table.add_row("of that", pairs, "", "", "", cached, cache)
    measures.print_unbroken(table)
