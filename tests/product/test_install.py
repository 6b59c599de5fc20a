"""The built package, in an environment of its own, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MAIN_JOB = ["run", ROOT / "examples/gemma3.attn", "--seq", "1200", "--heads", "2", "--kv-heads", "1"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    return done.returncode, done.stdout + done.stderr


def install(folder, hidden=(), **variables):
    """Build an sdist, a wheel from that, and install it beside this environment's other packages."""
    junk = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=junk)
    build = (sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder / "source")
    status, output = run(*build, env=os.environ | variables)
    assert status == 0, output
    shutil.rmtree(folder / "source")
    venv.create(folder / "env", symlinks=True)
    python, packages = folder / "env/bin/python", next(folder.glob("env/lib/*/site-packages"))
    status, output = run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *folder.glob("*.whl")
    )
    assert status == 0, output
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if package.suffix != ".pth" and not package.name.startswith(("attnspec", "__", *hidden)):
            (packages / package.name).symlink_to(package)
    return folder / "env/bin"


@pytest.fixture(autouse=True)
def _away(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_the_wheel_runs_the_main_job_on_the_cpu_kernel(tmp_path):
    programs = install(tmp_path)
    status, output = run(programs / "attnspec", *MAIN_JOB, "--backend", "cpu")
    assert status == 0, output
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    for folder in ("dsl", "compiler", "backends", "src/attnspec"):
        for source in (ROOT / folder).rglob("*"):
            if source.suffix in (".py", ".attn", ".html", ".css"):
                assert (
                    packages / "attnspec" / str(source.relative_to(ROOT)).removeprefix("src/attnspec/")
                ).exists()
    assert run(programs / "attnspec", "example", "gemma3") == (0, (ROOT / "examples/gemma3.attn").read_text())
    assert "grpo.py" in run(programs / "attnspec", "example")[1]

    next(packages.glob("attnspec/backends/cpu/_kernel*.so")).write_text("damaged")
    status, output = run(programs / "attnspec", *MAIN_JOB, "--backend", "cpu")
    assert status == 2 and "is there but did not load" in " ".join(output.split()), output


def test_without_a_compiler_triton_or_any_extra(tmp_path):
    hidden = ("triton", "matplotlib", "scipy", "transformers")
    programs = install(tmp_path, hidden, CC="false", CXX="false")
    status, output = run(programs / "attnspec", *MAIN_JOB)
    assert status == 0 and output.count("using the slower 'blocksparse'") == 1, output
    for arguments, remedy in (
        (["run", "-e", "global", "--seq", "8", "--backend", "cpu"], "C++ compiler"),
        (["run", "-e", "global", "--seq", "8", "--backend", "triton"], "pip install triton"),
        (["show", "-e", "global", "--output", "mask.png"], "pip install matplotlib"),
        (["import", "some/model"], "pip install transformers"),
    ):
        status, output = run(programs / "attnspec", *arguments)
        assert status == 2 and remedy in " ".join(output.split()) and "Traceback" not in output, output
    for code, package in (
        ("attnspec.block_mask('global', 8).to_bsr()", "scipy"),
        ("attnspec.build('mamba', d_model=8, heads=1)", "transformers"),
        ("import attnspec.hf", "transformers"),
    ):
        assert f"pip install {package}" in run(programs / "python", "-c", f"import attnspec; {code}")[1]
