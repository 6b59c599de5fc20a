"""`attnspec cost` and `attnspec reach`: the commands that print tables of figures about a whole stack.

The figures come from `analysis/costs.py` and `analysis/influence.py`. Those of `cost --ranks`, for one
sequence that is split over several GPUs, come from `sharding.predict`, and `capacity.py` has `--memory`.

`app.py` makes each function's parameters into options, and a dataclass into one option for each field. So
`source` is a file, a pattern's text after `-e`, or a `--model`:

    attnspec reach -e "local(3); local(3)" --seq 10
"""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
from rich.table import Table

from attnspec.analysis import wording
from attnspec.analysis.costs import Cost, Figures, cost
from attnspec.analysis.counting import indexer_widths, table_widths
from attnspec.analysis.influence import NEVER, Hop, check_traceable, trace
from attnspec.analysis.sequence import TokenSequence, distinct_layers, group_indices, without_optional_inputs
from attnspec.analysis.wording import counted, share_text
from attnspec.cli import common, models
from attnspec.cli.capacity import CapacityOptions
from attnspec.cli.inputs import InputArrays, read_inputs, require_inputs
from attnspec.compiler.batch import Ints
from attnspec.compiler.layout import Layout
from attnspec.sharding.prediction import Prediction, RankFigures, predict

_COST_LENGTHS = (4096, 32768, 131072)
_REACH_LENGTH = 32768
_RANK_ROWS = 16  # the most that a table shows
_HOP_ROWS = 12
_POSITIONS_WIDTH = 40  # characters

_RANK_NOTES = (
    "A layer's row gives the largest figure of any rank; --json gives every rank's, in every layer.",
    "Backward sends what forward sent plus what it received.",
    "Memory is q, k, v, the output and the keys in flight.",
    "A score's inputs count in neither memory nor bytes sent.",
    "Every layer sends whole keys and values, also one with latent_dim or kv_from.",
)


def cost_command(
    *,
    source: models.PatternOrModel,
    seq: Annotated[
        list[int] | None, common.number_option("--seq", help="A length, such as 8192 or 8k. May be repeated.")
    ] = None,
    queries: common.Queries = None,
    inputs: common.InputsFile = None,
    options: common.CostOptions,
    ranks: Annotated[
        int | None,
        common.number_option(
            "--ranks", help="Also predict each rank's pairs, memory and bytes sent, on this many."
        ),
    ] = None,
    serving: CapacityOptions,
    as_json: common.Json = False,
) -> None:
    """Count pairs, FLOPs and the KV cache, per layer and in total, against all-global.

    Lengths default to that of --inputs or the grid, or else to 4k, 32k and 128k. A size given replaces
    the file's. A pattern for a --model is also set against that model's own.
    """
    layout, model_layout = source.layouts()
    arrays = read_inputs(inputs, layout)
    # An optional input that is not given, such as `image`, counts as 0, so this layout does not ask for it.
    reduced_layout, _ = without_optional_inputs(layout, [*arrays.inputs, *options.widths()])
    widths = table_widths(reduced_layout, options.widths(), arrays.inputs)
    require_inputs([name for name in arrays.missing(reduced_layout) if name not in widths])
    implied_length = arrays.length(layout)
    lengths = seq or ([implied_length] if implied_length else _COST_LENGTHS)
    queries = queries or arrays.queries(layout)
    if ranks and not layout.cross and (queries is not None or arrays.query_document_ids is not None):
        raise ValueError("--ranks splits a whole sequence, so it takes no --queries or query_document_ids")
    if serving.memory and (queries is not None or inputs):
        raise ValueError("--memory counts whole requests, so it takes no --queries or --inputs")

    keywords: dict[str, Any] = options.keywords() | arrays.documents | {"queries": queries}
    rank_keywords: dict[str, Any] = options.keywords() | arrays.documents
    del rank_keywords["layer_params"]  # weights play no part in what ranks exchange
    del rank_keywords["query_document_ids"]
    costs = []
    predictions = {}
    capacities = {}
    with common.progress() as update:
        for done, n in enumerate(lengths):
            update(f"{n:,} tokens", done, len(lengths))
            if capacity := serving.capacity(layout, n, options):
                capacities[n] = capacity
            if ranks:
                predictions[n] = predict(
                    reduced_layout, n, ranks, inputs=arrays.inputs, links=widths, **rank_keywords
                )
            costs.append(cost(layout, n, inputs=arrays.inputs, links=widths, **keywords))
    model_costs = {}
    if model_layout and _needs_no_inputs(model_layout):
        model_costs = {n: cost(model_layout, n, **keywords) for n in lengths}

    if as_json:
        records = [total.as_dict() for total in costs]
        for record in records:
            if ranks:
                record["context_parallel"] = predictions[record["n"]].as_dict()
            if capacities:
                record["serving"] = capacities[record["n"]]._asdict()
            if model_costs:
                record["model"] = model_costs[record["n"]].as_dict()
        common.print_json({"layers": [str(layer) for layer in layout], "costs": records})
        return
    model_line = layout.model
    for group in distinct_layers(layout):
        common.say(f"{wording.layers_name(group)}: {group[0].statement(model_line)}")
    for total in costs:
        common.say(f"\n{wording.lengths_text(total.n, total.queries, layout.cross)}", style="bold")
        _print_cost(layout, total, model_costs.get(total.n))
        if capacities:
            common.say(str(capacities[total.n]))
        if ranks:
            _print_prediction(layout, predictions[total.n])
    common.say(
        f"\nPairs are the mean over heads, FLOPs one forward pass, and the cache {costs[0].sizes.dtype}."
    )
    for note in (*wording.cost_notes(layout, costs), *(_RANK_NOTES if ranks else ())):
        common.say(note)


def _needs_no_inputs(layout: Layout) -> bool:
    """Returns whether `cost` can do without all of the layout's inputs."""
    layout, _ = without_optional_inputs(layout, ())
    return set(InputArrays().missing(layout)) <= indexer_widths(layout, ()).keys()


def _print_cost(layout: Layout, total: Cost, model_cost: Cost | None) -> None:
    """Prints a row for each distinct layer and the total, and sets that against each baseline."""
    table = common.table("", ">pairs", ">density", ">attention", ">weights", ">cached", ">cache")
    for layer, *_ in distinct_layers(layout):
        cells = wording.figure_texts(total.layers[layer.number], total.sampled and layer.uses_random)
        table.add_row(f"layer {layer.number}", *cells)
    table.add_row("total", *wording.figure_texts(total, total.sampled), style="bold")
    baselines: dict[str, Figures | None] = {"all-global": total.all_global, "the model": model_cost}
    for name, base in baselines.items():
        if base is None:
            continue
        table.add_row(name, *wording.figure_texts(base))
        pairs = "" if base.at_most else wording.bounded(total, share_text(total.pairs, base.pairs))
        tokens = share_text(total.cache_tokens, base.cache_tokens)
        cache = "" if total.cache_bytes is None else share_text(total.cache_bytes, base.cache_bytes or 0)
        table.add_row("of that", pairs, "", "", "", tokens, cache)
    _print_unbroken(table)


def _print_prediction(layout: Layout, total: Prediction) -> None:
    """Prints the table of `--ranks`: the worst rank in each distinct layer, and then each rank in all."""
    common.say(f"\nOn {counted(total.assignment.ranks, 'rank')}, {total.assignment.name}", style="bold")
    table = common.table("", ">pairs", ">÷ mean", ">keys held", ">keys sent", ">sent", ">received", ">memory")
    for layer, *_ in distinct_layers(layout):
        table.add_row(f"layer {layer.number}", *_rank_cells(total.layers[layer.number], slice(None)))
    table.add_section()
    for rank in _shown_ranks(total):
        table.add_row(f"rank {rank}", *_rank_cells(total, rank))
    _print_unbroken(table)
    if total.all_gather_keys:
        share = share_text(total.sent_keys.sum(), total.all_gather_keys)
        common.say(f"The ranks send {share} of what an all-gather in every layer would.")
    if total.at_most:
        common.say(
            "≤ marks a bound. For links that come with a call, every key that they could reach is sent."
        )
    if not total.exact:
        common.say("These figures are from a sample of what `random` draws. --exact counts it all.")


def _shown_ranks(total: Prediction) -> list[int]:
    """Returns all the ranks, or if they are many the ends, the middle and those with the largest figures."""
    ranks = total.assignment.ranks
    if ranks <= _RANK_ROWS:
        return list(range(ranks))
    largest = (int(column.argmax()) for column in (total.pairs, total.sent_keys, total.received_keys))
    return sorted({0, 1, ranks // 2, ranks - 1, *largest})


def _rank_cells(figures: RankFigures, ranks: int | slice) -> list[str]:
    """Returns a row with the largest of each figure among those ranks."""
    pairs = np.max(figures.pairs[ranks])
    mean_pairs = figures.pairs.mean()
    byte_counts = figures.sent_bytes, figures.received_bytes, figures.memory_bytes
    return [
        f"{'≤' if figures.at_most else ''}{pairs:,.0f}",
        f"{pairs / mean_pairs:.2f}" if mean_pairs else "-",
        *(f"{np.max(keys[ranks]):,.0f}" for keys in (figures.held_keys, figures.sent_keys)),
        *(wording.bytes_text(None if size is None else int(np.max(size[ranks]))) for size in byte_counts),
    ]


def _print_unbroken(table: Table) -> None:
    """Prints the table at its full width, however narrow the terminal: a cut figure reads as another."""
    table.width = common.out.measure(table, options=common.out.options.update_width(10_000)).maximum
    common.out.print(table, crop=False)


def reach_command(
    source: models.PatternOrModel,
    seq: common.Length = None,
    query: Annotated[
        int | None,
        common.number_option(
            "--to", "--query", help="The position that is influenced. Default: the last.", minimum=0
        ),
    ] = None,
    origin: Annotated[
        int | None,
        common.number_option("--from", help="Print a shortest path from this position.", minimum=0),
    ] = None,
    inputs: common.InputsFile = None,
    heads: common.Heads = None,
    as_json: common.Json = False,
) -> None:
    """Find which tokens can influence a position through the stack, and in how few hops.

    At each layer information stays, or takes one hop on any head. The length defaults to that of --inputs
    or the grid, or else to 32k, or to as much more as the positions need.
    """
    layout, _ = source.layouts()
    check_traceable(layout)
    arrays = read_inputs(inputs, layout)
    layout, assumed_zero = without_optional_inputs(layout, arrays.inputs)
    require_inputs(arrays.missing(layout))
    for note in wording.assumption_notes(assumed_zero):
        common.note(note)
    if arrays.query_document_ids is not None:
        raise ValueError("reach takes every token for a query, so it takes no query_document_ids")
    n = seq or arrays.length(layout) or max(_REACH_LENGTH, (query or 0) + 1, (origin or 0) + 1)
    if query is None:
        query = n - 1
    sequence = TokenSequence(n, heads, arrays.inputs, **arrays.documents)
    # `trace` checks these too, but would not name the options.
    sequence.position("--to", query)
    sequence.position("--from", origin or 0)
    hops, route = trace(layout, sequence, query, origin)
    reached = int(np.count_nonzero(hops != NEVER))

    if as_json:
        by_hops = [
            {"hops": count, "tokens": len(tokens), "first": tokens[0], "last": tokens[-1]}
            for count, tokens in group_indices(hops)
        ]
        record: dict[str, Any] = {"n": n, "query": query, "reached": reached, "by_hops": by_hops}
        if origin is not None:
            record |= {"source": origin, "path": None if route is None else [*map(Hop._asdict, route)]}
        common.print_json(record)
        return
    common.say(
        f"{reached:,} of {counted(n, 'token')} ({share_text(reached, n)}) can influence "
        f"token {query:,} through {counted(len(layout), 'layer')}, itself included"
    )
    _print_hops(hops)
    if origin is not None:
        _print_path(layout, origin, query, route)


def _print_hops(hops: Ints) -> None:
    """Prints the tokens at each number of hops, and last those that never arrive."""
    rows = {
        count: [f"{count:,}", f"{len(tokens):,}", wording.runs_text(tokens, _POSITIONS_WIDTH)]
        for count, tokens in group_indices(hops)
    }
    never = rows.pop(NEVER, None)
    shown = list(rows.values())
    if len(shown) > _HOP_ROWS:
        shown[_HOP_ROWS - 3 : -2] = [["…", "", ""]]  # keeps the first rows and the last two
    if never:
        shown.append(["never", *never[1:]])
    table = common.table(">hops", ">tokens", "positions")
    for row in shown:
        table.add_row(*row)
    common.out.print(table)


def _print_path(layout: Layout, origin: int, query: int, route: list[Hop] | None) -> None:
    if route is None:
        common.say(f"\ntoken {origin:,} cannot influence token {query:,}")
        return
    common.say(f"\ntoken {origin:,} reaches token {query:,} in {counted(len(route), 'hop')}")
    for hop in route:
        common.say(f"  layer {hop.layer}: {hop.key} -> {hop.query}  ({layout[hop.layer]})")
