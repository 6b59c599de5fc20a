"""Test the kernels on a GPU, then time them beside their peers: `python -m benchmarks.gpu`.

It needs no install. In a bare checkout, set PYTHONPATH=src; wheels in wheels/ supply what the machine lacks.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from multiprocessing import TimeoutError as WorkerTimeout
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import torch

from benchmarks.cases import CASES
from benchmarks.gpu_decoding import STEP_CASES, time_steps
from benchmarks.gpu_timing import (
    HEAD_CASES,
    REHEARSAL,
    SCORE_CASES,
    SETTINGS,
    Setting,
    alone,
    time_links,
    time_new_batches,
    time_training,
)
from benchmarks.grids import GRID_CASES
from benchmarks.links import LINK_CASES

ROOT = Path(__file__).resolve().parent.parent
KERNEL_TESTS = [
    *(
        f"tests/backends/triton/test_{name}.py"
        for name in (
            "kernels",
            "scores",
            "decoding",
            "graphs",
            "pages",
            "large_heads",
            "two_sequences",
            "links",
            "waiting",
        )
    ),
    *(f"tests/backends/{path.name}" for path in sorted(ROOT.glob("tests/backends/test_*.py"))),
    "tests/runtime/cache",
    "tests/runtime/test_paged.py",
]
MODEL_TESTS = ["tests/product/test_device.py"]
LINK_TIMERS = dict.fromkeys(LINK_CASES, time_links) | {"random_packed": time_new_batches}
GROUPS = {
    "scores": [*SCORE_CASES],
    "grids": [*GRID_CASES],
    "heads": [*HEAD_CASES],
    "links": [*LINK_TIMERS],
    "cache": [*STEP_CASES],
}
STEP_WORKERS = 4
PROCESSES = 14  # that compile at once
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


class Stage(NamedTuple):
    kind: str
    end: float  # as a share of the time budget; a stage that ends early leaves its time to the next
    run: Callable[[float], None]  # it takes its deadline


class Report:
    """Rows, printed and saved as they come, so that a run that is cut short loses nothing."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.rows: list[dict[str, Any]] = []

    def add(self, **row: Any) -> None:
        self.rows.append(row)
        (self.folder / "results.json").write_text(json.dumps(self.rows, indent=1))
        cells = (
            f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in row.items()
        )
        print(*cells, sep="  ", flush=True)


def use_wheels() -> None:
    """They take the place of what is installed, here and in every process that starts from here."""
    wheels = []
    for wheel in sorted(ROOT.glob("wheels/*.whl")):
        wheels.append(str(ROOT / "build/wheels" / wheel.stem))
        shutil.unpack_archive(wheel, wheels[-1], "zip")
    sys.path[:0] = wheels
    inherited = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    os.environ["PYTHONPATH"] = os.pathsep.join(wheels + inherited)


def examine() -> list[dict[str, Any]]:
    """Returns the findings of `attnspec doctor`, without the packages that its command needs."""
    from attnspec.testing import doctor

    return [
        {"name": each.name, "found" if each.ok else "error": each.text, "seconds": each.seconds}
        for each in doctor.examine()
    ]


def run_doctor(report: Report, deadline: float) -> None:
    """It runs in a process of its own, since a fault on the GPU ends that process's use of it."""
    with get_context("spawn").Pool(1) as worker:
        try:
            rows = worker.apply_async(examine).get(max(0, deadline - time.monotonic()))
        except WorkerTimeout:
            rows = [{"name": "doctor", "error": "it did not finish"}]
    for row in rows:
        report.add(kind="doctor", **row)


def run_tests(report: Report, name: str, selections: list[list[str]], deadline: float) -> None:
    """Compiling takes most of the time, so the tests are dealt out to many processes."""
    listings = [
        subprocess.Popen([*PYTEST, "--collect-only", *selection], cwd=ROOT, stdout=subprocess.PIPE, text=True)
        for selection in selections
    ]
    lines = [line for listing in listings for line in listing.communicate()[0].splitlines()]
    tests = list(dict.fromkeys(line for line in lines if line.startswith("tests/") and "::" in line))
    for line in lines:
        if line.startswith("ERROR "):
            report.add(kind="collection", error=line)

    shards = min(len(tests), max(1, len(os.sched_getaffinity(0)) - 2), PROCESSES)
    running = []
    for shard in range(shards):
        log, xml = (report.folder.resolve() / f"{name}-{shard}.{kind}" for kind in ("log", "xml"))
        xml.unlink(missing_ok=True)
        with log.open("w") as output:
            command = [*PYTEST, "-v", "--tb=short", f"--junitxml={xml}", *tests[shard::shards]]
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
        running.append((process, xml))

    while time.monotonic() < deadline and any(process.poll() is None for process, _ in running):
        time.sleep(0.2)
    for process, _ in running:
        process.send_signal(signal.SIGINT)  # pytest then reports the tests that it finished
    counts, grace = dict.fromkeys(("passed", "skipped", "failed"), 0), time.monotonic() + 10
    for process, xml in running:
        try:
            process.wait(max(0, grace - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
        for case in ElementTree.parse(xml).iterfind(".//testcase[@name]") if xml.exists() else ():
            if any(case.find(fault) is not None for fault in ("failure", "error")):
                counts["failed"] += 1
                report.add(kind="test", name=case.get("name"), error=f"see {xml.with_suffix('.log')}")
            else:
                counts["passed" if case.find("skipped") is None else "skipped"] += 1
    unfinished = len(tests) - sum(counts.values())
    problem = {"error": "not every test ran"} if unfinished > 0 or not tests else {}
    report.add(kind="tests", of=name, **counts, unfinished=max(0, unfinished), **problem)


def run_timings(report: Report, names: list[str], settings: list[Setting], deadline: float) -> None:
    """Each case has a process, but steps share a few. All compile at once, and then take turns on the GPU."""
    steps, names = ([name for name in names if (name in STEP_CASES) == kind] for kind in (True, False))
    shares = {f"steps {first}": steps[first::STEP_WORKERS] for first in range(min(STEP_WORKERS, len(steps)))}

    def wait(job: Any) -> Any:
        return job.get(max(0, deadline - time.monotonic()))

    if time.monotonic() >= deadline:
        return report.add(kind="timing", unfinished="out of time", cases=[*names, *steps])
    with ExitStack() as stack:
        workers = {name: stack.enter_context(get_context("spawn").Pool(1)) for name in [*names, *shares]}
        for setting in settings:
            jobs: dict[str, tuple[Any, ...]] = {
                name: (LINK_TIMERS.get(name, time_training), name, setting) for name in names
            }
            jobs |= {name: (time_steps, setting, *share) for name, share in shares.items()}
            try:
                for job in [
                    workers[name].apply_async(alone, job, {"seconds": 0}) for name, job in jobs.items()
                ]:
                    wait(job)
                for name, job in [*jobs.items()]:
                    for row in wait(workers[name].apply_async(alone, job)):
                        report.add(**row)
                    del jobs[name]
            except WorkerTimeout:
                return report.add(kind="timing", unfinished=f"out of time at {setting}", cases=[*jobs])


def stages(report: Report, names: list[str], rehearse: bool) -> list[Stage]:
    """The most telling work comes first."""
    first, *others = [REHEARSAL] if rehearse else SETTINGS

    def tests(name: str, end: float, *selections: list[str]) -> list[Stage]:
        return [Stage("tests", end, partial(run_tests, report, name, [*selections]))]

    def timings(end: float, settings: list[Setting], *cases: str) -> list[Stage]:
        chosen = [name for name in names if name in cases]
        return [Stage("timing", end, partial(run_timings, report, chosen, settings))] * bool(
            chosen and settings
        )

    return [
        Stage("tests", 0.2, partial(run_doctor, report)),
        *(
            tests("rehearsal", 0.35, [KERNEL_TESTS[0], "-k", "nothing_is_seen"])
            if rehearse
            else tests(
                "gpu",
                0.35,
                ["tests/backends/triton/test_gpu.py"],
                MODEL_TESTS,
                ["tests/runtime/test_sdpa_on_cuda.py", "tests/hf/test_fit.py", "-m", "gpu"],
                ["tests/cli/test_compiled_kernels.py", "-m", "gpu"],
            )
        ),
        *timings(0.5, [first], *CASES, *STEP_CASES),
        *([] if rehearse else tests("kernels", 0.75, KERNEL_TESTS)),
        *timings(0.9, [first], *GRID_CASES, *SCORE_CASES),
        *timings(1, [first], *HEAD_CASES, *LINK_TIMERS),
        *timings(1, others, *CASES),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu", help="folder for results and logs")
    parser.add_argument("--seconds", type=float, default=450, help="time budget")
    parser.add_argument("--only", choices=["tests", "timing"])
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=[*CASES, *GROUPS, *(name for group in GROUPS.values() for name in group)],
        default=[*CASES, *GROUPS],
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on the CPU; times mean nothing")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("no CUDA device was found; --rehearse runs the same steps on the CPU")
    start = time.monotonic()
    use_wheels()
    report = Report(arguments.out)
    if arguments.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    device = "cpu" if arguments.rehearse else torch.cuda.get_device_name()
    report.add(kind="machine", device=device, torch=str(torch.__version__), triton=version("triton"))
    names = [name for case in arguments.cases for name in GROUPS.get(case, [case])]
    for kind, end, run in stages(report, names, arguments.rehearse):
        if arguments.only in (None, kind):
            run(start + arguments.seconds * (1 if arguments.only else end))
    return int(any("error" in row for row in report.rows))


if __name__ == "__main__":
    sys.exit(main())
