"""`attnspec run` and `attnspec verify`: the commands that run a pattern's kernels against the reference.

`run` makes one call of the user's size for each distinct layer, and times it. `verify` draws many small
cases for every backend. The work is done in `testing/`, which is imported late because it needs torch.
"""

from __future__ import annotations

import math
import tempfile
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from attnspec.analysis.sequence import distinct_attention_layers
from attnspec.analysis.wording import numbers_text
from attnspec.cli import common
from attnspec.cli.inputs import read_inputs
from attnspec.compiler.layout import Layer

if TYPE_CHECKING:
    from attnspec.testing.timing import Measurement


class Dtype(StrEnum):
    """The choices of `--dtype`, for q, k and v."""

    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float64 = "float64"


def run_command(
    file: common.File = None,
    text: common.Text = None,
    seq: common.Length = None,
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
    layers = [group[0] for group in groups]
    arrays = read_inputs(inputs, layout)
    queries = queries or arrays.queries(layout) or seq
    keywords_for = common.given_or_synthetic(inputs, layout, seq, queries)

    from attnspec.testing import timing
    from attnspec.testing.case import axis_length, tested_heads

    heads = (
        heads
        or layout.model.heads
        or max((axis_length(layer, arrays.inputs, "h") or 0 for layer in layers), default=0)
        or max([4, *map(tested_heads, layers)])
    )
    kv_heads = kv_heads or math.gcd(heads, layout.model.kv_heads or heads)
    head_dim = head_dim or layout.model.head_dim or 64
    subject, dtype_name = timing.choose_backend(backend, dtype and dtype.value, head_dim)
    case = timing.case_of(seq, heads, kv_heads, head_dim, dtype_name, queries)
    results = []
    with common.progress() as update:
        for done, layer in enumerate(layers):
            update(f"layer {layer.number}", done, len(layers))
            results.append(timing.measure(subject, layer, case, keywords_for(layer, heads, kv_heads)))

    ok = all(result.ok for result in results)
    if as_json:
        where = {"backend": subject.name, "device": str(subject.device)}
        lengths = {"seq": seq, "queries": queries}
        sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "dtype": dtype_name}
        runs = [
            {"layers": [layer.number for layer in group], "pattern": str(group[0]), **result.as_dict()}
            for group, result in zip(groups, results, strict=True)
        ]
        common.print_json({"ok": ok, **where, **lengths, **sizes, "runs": runs})
    elif not groups:
        common.say("no layer has attention")
    else:
        tokens = f"{seq:,} tokens" if queries == seq else f"{queries:,} queries on {seq:,} keys"
        sizes_text = f"{heads}/{kv_heads} heads of {head_dim}"
        common.say(f"{tokens}, {sizes_text}, {dtype_name}, on the {subject.name} backend ({subject.device})")
        _print_runs(groups, results, layout.causal)
        common.say("ok" if ok else "FAILED: an error is past what rounding allows")
    if not ok:
        raise typer.Exit(common.DIFFERENCE)


def _print_runs(groups: list[list[Layer]], results: list[Measurement], causal: bool) -> None:
    table = common.table("layers", "pattern", ">error", ">allowed", ">ms", ">dense ms", ">speed-up")
    for group, result in zip(groups, results, strict=True):
        cells = [f"{result.error:.1e}", f"{result.allowed:.1e}", f"{1e3 * result.seconds:,.1f}"]
        if result.dense_seconds is None:
            cells += ["-", "-"]
        else:
            cells += [f"{1e3 * result.dense_seconds:,.1f}", f"{result.dense_seconds / result.seconds:.1f}×"]
        table.add_row(numbers_text(group), str(group[0]), *cells, style=None if result.ok else "red")
    common.out.print(table)
    fewest_rows = min(result.rows for result in results)
    common.say(f"error: the largest against the reference, on {fewest_rows} rows or more")
    skipped = "; too slow to run at this length" if results[0].dense_seconds is None else ""
    common.say(f"dense: {'causal' if causal else 'unmasked'} scaled_dot_product_attention{skipped}")


def verify_command(
    file: common.File = None,
    text: common.Text = None,
    settings: common.Settings = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Test this backend. May be repeated. Default: all that can run."),
    ] = None,
    examples: Annotated[
        int | None,
        common.number_option("--examples", help="Cases to draw for each distinct layer. Default: 30."),
    ] = None,
    seed: Annotated[int | None, common.number_option("--seed", help="Repeat a run.", minimum=0)] = None,
    as_json: common.Json = False,
) -> None:
    """Property-test the pattern on every backend: its mask, values, gradients and laws."""
    layout = common.read_layout(file, text, settings)

    from hypothesis.configuration import set_hypothesis_home_dir

    from attnspec.testing.verify import EXAMPLES, verify

    with tempfile.TemporaryDirectory() as scratch, common.progress() as update:
        set_hypothesis_home_dir(scratch)  # or it leaves a folder in the working directory
        try:
            report = verify(layout, backend or None, examples or EXAMPLES, seed, progress=update)
        finally:
            set_hypothesis_home_dir(None)

    if as_json:
        common.print_json(report.as_dict())
    else:
        table = common.table(">layer", "backend", ">cases", ">longest", "checked", "in")
        for covered in report.covered:
            table.add_row(
                str(covered.layer),
                covered.backend,
                str(covered.cases),
                f"{covered.lengths[-1]:,}",
                ", ".join(covered.checks),
                ", ".join(covered.dtypes),
            )
        common.out.print(table)
        for gap in report.not_covered:
            common.say(f"not covered: {gap}")
        for failure in report.failures:
            common.say(f"\n{failure}\n")
        common.say(report.verdict, style="green" if report.ok else "red")
    if not report.ok:
        raise typer.Exit(common.DIFFERENCE)
