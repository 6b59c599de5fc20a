import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import attnspec
from attnspec.backends.cpu import backend as cpu
from attnspec.cli import COMMANDS, check


@pytest.mark.parametrize("name", [name for name, _ in COMMANDS])
def test_help(cli, name):
    assert f"{name} [OPTIONS]" in cli(name, "--help").stdout


def test_the_version_is_the_packages(cli, monkeypatch):
    assert attnspec.__version__ == metadata.version("attnspec")
    monkeypatch.setattr(metadata, "version", {"attnspec": "7.8.9"}.get)
    assert cli("--version").stdout == "attnspec 7.8.9\n"


def test_the_demo_runs_on_the_cpu_kernel_or_fails(cli, monkeypatch):
    root = Path(__file__).parents[2]
    monkeypatch.chdir(root)
    first_line = (root / "Makefile").read_text().partition("\ndemo:")[2].splitlines()[1]
    arguments = [*first_line.split()[1:], "--seq", 64]
    assert "on the cpu backend" in cli(*arguments).stdout
    monkeypatch.setattr(cpu, "instruction_set", None)
    assert "the cpu kernel was not built" in cli(*arguments, status=2).stderr


def test_set_overrides_a_let(cli):
    assert cli("check", "-e", "let w = 4; local(w)", "--set", "W = 2k", "--json")["layers"] == ["local(2048)"]


def test_text_is_never_markup(cli):
    assert "x[i] == x[j]" in cli("check", "-e", "input x; where(x[i] == x[j])").stdout
    assert "[/bold]:smile:.attn" in cli("check", "[/bold]:smile:.attn", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("check", "got neither"),
        ("check a.attn -e global", "got both"),
        ("check absent.attn", "absent.attn: No such file"),
        ("check local(4)", "put -e before it"),
        ("check -e a.attn", "leave out -e"),
        ("check .", "Is a directory"),
        ("check -e locl(4)", "did you mean 'local'"),
        ("check -e where(i%j==0)", "division by zero"),
        ("check -e global --set w", "expected NAME=N"),
        ("check -e global --set w=1", "'w'"),
        ("explain -e global", "--seq"),
        ("explain -e global --seq 0", "1 or more"),
        ("explain -e global --seq 8q", "--seq"),
        ("explain -e global --seq 1.5k", "got '1.5k'; expected a whole number"),
        ("check -e global --set w=0.5", "got '0.5'; expected a whole number"),
        ("show -e global --zoom a:b", "got 'a'; expected a whole number"),
        ("check -e where(h<i) --heads 1000M", "the limit is 4,096"),
        ("show -e where(h<i) --head 1000M", "from 0 to 4095"),
        ("explain -e global --seq 4096M", "limit"),
        ("run -e global --seq 8 --heads 3 --kv-heads 2", "must divide"),
        ("run -e global --seq 8 --head-dim 640 --backend cpu", "up to 576"),
        ("run -e global --seq 8 --backend gpu", "unknown backend"),
        ("run -e global --seq 8 --backend cpu --dtype float64", "cannot run here"),
        ("run -e global --seq 8 --dtype int8", "--dtype"),
        ("verify -e global --backend gpu", "expected some of"),
    ],
)
def test_bad_input(cli, arguments, cause):
    result = cli(*arguments.split(), status=2)
    assert cause in result.stderr and not result.stdout


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", "{}", "missing inputs: x"),
        ("a.json", "[1]", "maps names to arrays"),
        ("a.json", "{", "maps names to arrays"),
        ("a.npz", "{}", "maps names to arrays"),
        ("a.json", '{"x": [1, 2, 3]}', "expected (batch, length)"),
        ("a.json", '{"x": [0.5, 1]}', "expected integers"),
        ("a.json", '{"x": [0, 1], "y": [0, 1]}', "'y'"),
    ],
)
def test_a_bad_inputs_file(cli, tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    arguments = "explain", "-e", "input x; same(x)", "--seq", 2, "--inputs", tmp_path / name
    assert cause in cli(*arguments, status=2).stderr


def test_ctrl_c(cli, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(check, "lint", interrupted)
    assert cli("check", "-e", "global", status=130).stderr == "interrupted\n"


@pytest.mark.parametrize("arguments", [["check"], ["explain", "--seq", "1k"]], ids=lambda given: given[0])
def test_starts_without_the_heavy_packages(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "attnspec", *arguments, "-e", "local(4)"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "hypothesis", "matplotlib"}
