"""`attnspec doctor`."""

from __future__ import annotations

import platform
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import typer

import attnspec
from attnspec.cli import common

_PACKAGES = "torch", "triton", "numpy", "transformers", "diffusers", "peft"


def command(as_json: common.Json = False) -> None:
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
