"""`attnspec fit`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

from attnspec.cli import common, evaluating, results


def command(
    name: evaluating.Model,
    source: evaluating.Source,
    budgets: Annotated[
        list[str],
        typer.Option(
            "--cache", metavar="SHARE", help="Of the model's own cache, such as 35%. May be repeated."
        ),
    ],
    files: evaluating.Files = None,
    output: Annotated[
        Path,
        typer.Option(
            "-o", "--output", metavar="FILE", help="The file to write. Several budgets add -35 and so on."
        ),
    ] = Path("fitted.attn"),
    length: evaluating.Length = None,
    glob: evaluating.Glob = "*",
    passes: Annotated[
        int, common.number_option("--passes", help="Samples to fit on.", limit=evaluating.MAX_PASSES)
    ] = 6,
    seed: Annotated[
        int, common.number_option("--seed", help="Draws the samples and the facts.", minimum=0)
    ] = 0,
    texts: evaluating.Texts = None,
    settings: common.Settings = None,
    sample_count: evaluating.Samples = 2,
    distances: evaluating.Distances = None,
    facts: evaluating.Facts = None,
    rounds: evaluating.Rounds = 3,
    streaming: Annotated[bool, typer.Option("--streaming", hidden=True)] = False,
    device: evaluating.Device = "cpu",
    dtype: evaluating.Precision = evaluating.Dtype.float32,
    picture: evaluating.Picture = None,
    as_json: common.Json = False,
) -> None:
    """Find the pattern that a trained model loses least by, within a budget for its KV cache.

    Each KV head keeps the model's own pattern, or gets a window with sinks. No weight changes. The file is
    then measured as by `eval`, on other samples, beside the model as it is and one window for all heads.
    """
    others = evaluating.read_patterns(files, texts, settings)
    if settings and not others:
        raise ValueError("--set overrides a file's `let`, and no file was given")
    source.stat()  # a typo in the path should not wait for a download
    results.check_picture(picture)

    from attnspec.hf import loading
    from attnspec.hf.fitter import job as fitter

    if streaming:
        raise ValueError(fitter.NO_STREAMING)
    paths = _destinations(output, fitter.read_budgets(budgets), [source, *(files or ())])
    if picture is not None and picture.resolve() in map(Path.resolve, paths):
        raise ValueError(f"-o and --plot both name {picture}")
    config = loading.load_config(name)
    job = fitter.FitJob(
        config,
        loading.load_tokenizer(name),
        dtype.value,
        source,
        budgets,
        glob=glob,
        seq=length,
        passes=passes,
        samples=sample_count,
        facts=facts,
        distances=distances,
        rounds=rounds,
        seed=seed,
        others=others,
    )
    model = loading.load_language_model(name, config, device, dtype.value)
    written = job.fit(model)
    for path, text in zip(paths, written, strict=True):
        path.write_text(text, encoding="utf-8")
        typer.echo(f"wrote {path}", err=True)
    fitted, figures = job.measure(model, written, [str(path) for path in paths])
    verdicts = [
        {"file": str(path), "cache": each.cache, "recall_lost": each.recall_lost, "verdict": each.verdict}
        for path, each in zip(paths, fitted, strict=True)
    ]
    setting = results.setting(name, device, dtype.value, job.samples, figures[0])
    results.show(setting | {"seed": seed, "fitted": verdicts}, figures, as_json, picture)
    for path, each in () if as_json else zip(paths, fitted, strict=True):
        common.say(f"\n{path}: {each.verdict}", style="bold red" if each.recall_lost else "bold")


def _destinations(output: Path, shares: list[float], inputs: list[Path]) -> list[Path]:
    """Fitting takes minutes, so a path that cannot be written is refused first."""
    if output.is_dir():
        raise ValueError(f"got -o {output}, a folder; expected a file's name")
    paths = [output.with_stem(f"{output.stem}-{100 * x:g}") for x in shares] if len(shares) > 1 else [output]
    for path in paths:
        if not path.parent.is_dir():
            raise ValueError(f"{path}: there is no folder {path.parent}")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"{path}: cannot be written")
        if path.exists() and any(map(path.samefile, inputs)):
            raise ValueError(f"{path} is an input of this command: give -o another name")
    return paths
