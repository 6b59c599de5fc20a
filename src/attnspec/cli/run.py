"""`attnspec run`, `verify`, `tune` and `doctor`: the commands that hold kernels to the reference.

`run` makes one call of the user's size for each distinct layer, and times it. `tune` times that call with
other tile shapes. `verify` draws many small cases for every backend, and `doctor` makes a few fixed calls on
each device. The work is done in `testing/`, which is imported late because it needs torch.
"""

from __future__ import annotations

import math
import platform
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, replace
from enum import StrEnum
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from numpy.typing import NDArray

import attnspec
from attnspec.analysis.sequence import distinct_attention_layers, same_pattern
from attnspec.analysis.synthetic import synthetic_inputs
from attnspec.analysis.thresholds import grid_length
from attnspec.analysis.wording import layers_name, numbers_text
from attnspec.backends.triton import tuning
from attnspec.cli import common, models
from attnspec.cli.inputs import InputArrays, read_inputs
from attnspec.compiler.batch import check_input_names
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer

if TYPE_CHECKING:
    from attnspec.testing.case import Case
    from attnspec.testing.timing import Measurement, Tuned

# The sizes that `tune` takes where neither an option nor the file gives them.
_TUNED_LENGTH = 8192
_TUNED_HEADS = 32
_TUNED_HEAD_DIM = 128

_PACKAGES = "torch", "triton", "numpy", "transformers", "diffusers", "peft"  # whose versions `doctor` prints


class _Dtype(StrEnum):
    """The choices of `--dtype`, for q, k and v."""

    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float64 = "float64"


def run_command(
    source: common.PatternSource,
    seq: common.Length = None,
    queries: common.Queries = None,
    heads: common.Heads = None,
    kv_heads: common.KvHeads = None,
    head_dim: common.HeadDim = None,
    backend: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Default: triton with a GPU, or else cpu, or else blocksparse."),
    ] = None,
    dtype: Annotated[_Dtype | None, typer.Option(help="Default: bfloat16 on a GPU, or else float32.")] = None,
    inputs: common.InputsFile = None,
    as_json: common.Json = False,
) -> None:
    """Run each distinct layer, compare it with the reference, and time it beside dense attention.

    The length defaults to the grid's. Sizes default to the file's `model`, then to the heads that the inputs
    have, and then to 4 heads of 64.
    """
    layout = source.read()
    seq = common.required_length(seq, layout)
    groups = distinct_attention_layers(layout)
    layers = [group[0] for group in groups]
    arrays = read_inputs(inputs, layout)
    queries = queries or arrays.queries(layout) or seq
    arrays.require_or_note(layout, Use.ANY)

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
    for layer, *_ in common.with_progress(groups):
        results.append(timing.measure(subject, layer, case, _call_keywords(arrays, layer, case)))

    ok = all(result.ok for result in results)
    if as_json:
        where = {"backend": subject.name, "device": str(subject.device)}
        lengths = {"seq": seq, "queries": queries}
        sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "dtype": dtype_name}
        runs = _records(groups, (result.as_dict() for result in results))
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


def _call_keywords(arrays: InputArrays, layer: Layer, case: Case) -> dict[str, Any]:
    """Returns the inputs and document ids for a call on one row. With no file, the inputs are made up."""
    if arrays.has_file:
        check_input_names(layer, (), arrays.inputs)
        # An input has a batch axis if a bare `b` reads its first, or if it is a table of links.
        ranks = {name: len(axes) if "b" in axes[0] else None for name, axes in layer.input_axes.items()}
        ranks |= dict.fromkeys(layer.inputs_for(Use.LINKS), 4)
        inputs = {name: _with_batch_axis(arrays.inputs[name], rank) for name, rank in ranks.items()}
    else:
        inputs = synthetic_inputs(
            layer, 1, case.length, case.heads, case.kv_heads, seed=0, scores=True, queries=case.queries
        )
    return {"inputs": inputs} | {name: _with_batch_axis(ids, 2) for name, ids in arrays.documents.items()}


def _with_batch_axis(array: NDArray[Any] | None, batched_rank: int | None) -> NDArray[Any] | None:
    return array[None] if array is not None and array.ndim + 1 == batched_rank else array


def _records(groups: list[list[Layer]], results: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns each group's result for `--json`, headed by the group's layers and its pattern."""
    return [
        {"layers": [layer.number for layer in group], "pattern": str(group[0]), **result}
        for group, result in zip(groups, results, strict=True)
    ]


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
    source: common.PatternSource,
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
    layout = source.read()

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


def tune_command(
    source: models.PatternOrModel,
    seq: Annotated[
        int | None, common.number_option("--seq", help="A document's length. Default: the grid's, or 8k.")
    ] = None,
    heads: common.Heads = None,
    kv_heads: common.KvHeads = None,
    head_dim: common.HeadDim = None,
    dtype: Annotated[_Dtype, typer.Option(help="That of q, k and v.")] = _Dtype.bfloat16,
    inputs: common.InputsFile = None,
    as_json: common.Json = False,
) -> None:
    """On a GPU: time tile shapes and SDPA on each distinct layer, and store the winners for later runs.

    Each winner is compared with the reference first. Sizes default to the file's `model`, and then to 32
    heads of 128. Every shape has to be compiled, so a layer takes minutes.
    """
    layout, _ = source.layouts()
    length = common.required_length(seq or grid_length(layout) or _TUNED_LENGTH, layout)

    import torch

    from attnspec.backends.triton import winners
    from attnspec.testing import timing

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    machine = tuning.describe(device)
    if not machine.name:
        raise ValueError("tune times the kernels on an NVIDIA GPU, and torch finds none here")

    def case_of(layer: Layer) -> Case:
        sizes = layer.model
        query_heads = heads or sizes.heads or _TUNED_HEADS
        key_heads = kv_heads or math.gcd(query_heads, sizes.kv_heads or query_heads)
        key_dim = head_dim or sizes.head_dim or _TUNED_HEAD_DIM
        case = timing.case_of(length, query_heads, key_heads, key_dim, dtype.value)
        return replace(case, value_dim=head_dim or sizes.value_dim or key_dim)

    layers = (layer for layer in layout if layer.attends)
    groups = same_pattern(layers, lambda layer: (layer.options, case_of(layer)))
    cases = [case_of(group[0]) for group in groups]
    for case in cases:
        timing.require_backend("triton", device, case.dtype, max(case.head_dim, case.value_dim))
    arrays = read_inputs(inputs, layout)
    arrays.require_or_note(layout, Use.ANY)

    path = winners.path_for(machine)
    results: list[Tuned] = []
    for group, case in zip(groups, cases, strict=True):
        keywords = _call_keywords(arrays, group[0], case)
        with common.progress() as update:
            progress = partial(update, done=len(results), total=len(groups))
            results.append(timing.tune_layer(group[0], case, keywords, device, path, progress))
        if not as_json:
            _print_tuned(group, case, results[-1])

    ok = not any(result.faults for result in results)
    if as_json:
        common.print_json(
            {
                "ok": ok,
                "gpu": machine.name,
                "file": str(path),
                "tuned": _records(groups, map(asdict, results)),
            }
        )
    elif not groups:
        common.say("no layer has attention")
    elif any(result.races for result in results):
        common.say(f"The winners for {machine.name} are in {path}")
    if not ok:
        raise typer.Exit(common.DIFFERENCE)


def _print_tuned(group: list[Layer], case: Case, tuned: Tuned) -> None:
    common.say(f"{layers_name(group)}: {group[0]}", style="bold")
    common.say(f"{case.length:,} tokens, {case.heads}/{case.kv_heads} heads of {case.head_dim}, {case.dtype}")
    table = common.table("choice", "winner", ">ms before", ">ms after")
    for race in tuned.races:
        table.add_row(race.of, race.winner, f"{race.before_ms:,.3f}", f"{race.after_ms:,.3f}")
    if tuned.races:
        common.out.print(table)
    for fault in tuned.faults:
        common.say(f"FAILED, and not used: {fault}", style="red")
    common.say("")


def doctor_command(as_json: common.Json = False) -> None:
    """Say what is installed and which backend runs, and check a few calls on each device.

    Paste its output into a bug report.
    """
    installed = {
        "attnspec": f"{attnspec.__version__} in {Path(attnspec.__file__).parent}",
        "python": f"{platform.python_version()} on {platform.platform()}",
        **{name: _version(name) for name in _PACKAGES},
    }
    # These lines come before torch is imported, which may be the very thing that fails.
    if not as_json:
        for name, text in installed.items():
            common.say(f"{name}: {text}")

    from attnspec.testing.doctor import examine

    findings = []
    for finding in examine():
        findings.append(finding)
        if not as_json:
            mark, style = ("ok", None) if finding.ok else ("FAILED", "red")
            common.say(f"{mark:<7}{finding.name}: {finding.text}", style=style)

    failed = [finding.name for finding in findings if not finding.ok]
    if as_json:
        common.print_json({"ok": not failed, "installed": installed, "findings": [*map(asdict, findings)]})
    else:
        common.say(f"FAILED: {', '.join(failed)}" if failed else "all checks passed")
    if failed:
        raise typer.Exit(common.DIFFERENCE)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
