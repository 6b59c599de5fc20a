"""`attnspec tune`."""

from __future__ import annotations

import math
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from attnspec.analysis.sequence import same_pattern
from attnspec.analysis.synthetic import grid_length
from attnspec.analysis.wording import layers_name
from attnspec.backends.triton import tuning
from attnspec.cli import common, models
from attnspec.cli.run import Dtype
from attnspec.compiler.layout import Layer

if TYPE_CHECKING:
    from attnspec.testing.case import Case
    from attnspec.testing.tune import Race

_LENGTH, _HEADS, _HEAD_DIM = 8192, 32, 128


def command(
    file: common.File = None,
    text: common.Text = None,
    model: models.Model = None,
    part: models.Part = None,
    seq: Annotated[
        int | None, common.number_option("--seq", help="A document's length. Default: the grid's, or 8k.")
    ] = None,
    settings: common.Settings = None,
    heads: common.Heads = None,
    kv_heads: common.KvHeads = None,
    head_dim: common.HeadDim = None,
    dtype: Annotated[Dtype, typer.Option(help="That of q, k and v.")] = Dtype.bfloat16,
    inputs: common.InputsFile = None,
    as_json: common.Json = False,
) -> None:
    """On a GPU: time tile shapes and SDPA on each distinct layer, and store the winners for later runs.

    Each winner is compared with the reference first. Sizes default to the file's `model`, and then to 32
    heads of 128. Every shape has to be compiled, so a layer takes minutes.
    """
    layout, _ = models.read_layout(file, text, settings, model, part)
    length = common.required_length(seq or grid_length(layout) or _LENGTH, layout)

    import torch

    from attnspec.backends import registry
    from attnspec.backends.triton import winners
    from attnspec.testing import Difference, timing

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    machine = tuning.describe(device)
    if not machine.name:
        raise ValueError("tune times the kernels on an NVIDIA GPU, and torch finds none here")

    def case_of(layer: Layer) -> Case:
        sizes = layer.model
        count = heads or sizes.heads or _HEADS
        dim = head_dim or sizes.head_dim or _HEAD_DIM
        case = timing.case_of(
            length, count, kv_heads or math.gcd(count, sizes.kv_heads or count), dim, dtype.value
        )
        return replace(case, value_dim=head_dim or sizes.value_dim or dim)

    groups = same_pattern((layer for layer in layout if layer.attends), lambda x: (x.options, case_of(x)))
    cases = [case_of(group[0]) for group in groups]
    for case in cases:
        dim = max(case.head_dim, case.value_dim)
        if refusal := registry.refusal("triton", device, getattr(torch, case.dtype), dim):
            raise ValueError(f"the triton backend cannot run here: {refusal}")
    arrays_for = common.given_or_synthetic(inputs, layout, length)

    from attnspec.testing.tune import tune_layer

    path = winners.path_for(machine)
    results: list[dict[str, Any]] = []
    for done, (group, case) in enumerate(zip(groups, cases, strict=True)):
        layer = group[0]
        arrays = arrays_for(layer, case.heads, case.kv_heads)
        with common.progress() as update:
            try:
                outcome = tune_layer(
                    layer, case, arrays, device, partial(update, done=done, total=len(groups))
                )
            except Difference as difference:
                races, faults = [], [f"the built-in shapes, so nothing is stored: {difference}"]
            else:
                winners.save(path, outcome.key, outcome.winner)  # at once, so that Ctrl-C loses one layer
                races, faults = outcome.races, outcome.faults
        numbers = [each.number for each in group]
        results.append(
            {"layers": numbers, "pattern": str(layer), "races": [*map(asdict, races)], "faults": faults}
        )
        if not as_json:
            _print_layer(group, case, races, faults)

    ok = not any(result["faults"] for result in results)
    if as_json:
        common.print_json({"ok": ok, "gpu": machine.name, "file": str(path), "tuned": results})
    elif not groups:
        common.say("no layer has attention")
    elif any(result["races"] for result in results):
        common.say(f"The winners for {machine.name} are in {path}")
    if not ok:
        raise typer.Exit(common.DIFFERENCE)


def _print_layer(group: list[Layer], case: Case, races: list[Race], faults: list[str]) -> None:
    common.say(f"{layers_name(group)}: {group[0]}", style="bold")
    common.say(f"{case.length:,} tokens, {case.heads}/{case.kv_heads} heads of {case.head_dim}, {case.dtype}")
    table = common.table("choice", "winner", ">ms before", ">ms after")
    for race in races:
        table.add_row(race.of, race.winner, f"{race.before_ms:,.3f}", f"{race.after_ms:,.3f}")
    if races:
        common.out.print(table)
    for fault in faults:
        common.say(f"FAILED, and not used: {fault}", style="red")
    common.say("")
