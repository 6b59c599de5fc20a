"""Time each kernel with each tile shape, to fill the tables in backends/triton/tuning.py."""

import argparse
import os
import sys
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import attnspec
from attnspec.backends.triton import tuning
from attnspec.backends.triton.tuning import Shape
from benchmarks.cases import CASES
from benchmarks.gpu import ROOT, Report, use_wheels
from benchmarks.gpu_timing import REHEARSAL, Row, Setting, alone, check, milliseconds

KERNELS = ("forward", "grad_q", "grad_kv")
SHAPES = [
    Shape(held, streamed, warps, stages)
    for (held, warps), streamed, stages in product([(64, 4), (128, 4), (128, 8)], (32, 64, 128), (2, 3))
]


def time_shape(
    kernel: str, shape: Shape | None, case: str, setting: Setting, seconds: float = 0.06
) -> list[Row]:
    """None stands for the present choice. A backward time includes the other gradient's kernel."""
    from triton import OutOfResources

    choose = tuning.choose

    def chosen(name: tuning.Kernel, *arguments: Any) -> tuning.Tuning:
        usual = choose(name, *arguments)
        return usual._replace(shapes=(shape,), widest=None) if shape and name == kernel else usual

    layer = attnspec.compile(CASES[case], backend="triton")[0]
    leaves, grad_out = [x.requires_grad_() for x in setting.tensors()], setting.tensors()[0]
    out = layer(*leaves)

    def run() -> tuple[torch.Tensor, ...]:
        if kernel == "forward":
            return (layer(*leaves),)
        return torch.autograd.grad(out, leaves, grad_out, retain_graph=True)

    row: Row = {"kernel": kernel, "dim": setting.dim, "case": case, "shape": str(shape or "as tuned")}
    expected = run()
    with patch.object(tuning, "choose", chosen):
        try:
            for got, wanted in zip(run(), expected, strict=True):
                check({}, "the gap to the tuned shape", got, wanted.detach())
            row["ms"] = milliseconds(run, setting, seconds)
        except OutOfResources:
            row["unusable"] = "it needs too much shared memory"
        except Exception as error:
            row["error"] = f"{type(error).__name__}: {error}"[:300]
    return [row]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/sweep", help="folder for results")
    parser.add_argument("--dims", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["causal", "local", "narrow"])
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on the CPU; times mean nothing")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("no CUDA device was found; --rehearse runs the same steps on the CPU")
    use_wheels()
    settings, shapes = [Setting(2**14, dim) for dim in arguments.dims], [None, *SHAPES]
    if arguments.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
        settings, shapes = [REHEARSAL], shapes[:2]

    # Many processes fill Triton's cache on disk; then the shapes have the GPU in turn.
    jobs = [
        (kernel, shape, arguments.cases[0], each, 0)
        for each, kernel, shape in product(settings, KERNELS, shapes)
    ]
    report, best = Report(arguments.out), []
    with get_context("spawn").Pool(max(1, min(len(os.sched_getaffinity(0)) - 2, 12))) as pool:
        pool.starmap(partial(alone, time_shape), jobs, chunksize=1)
        for setting, kernel, case in product(settings, KERNELS, arguments.cases):
            for shape in shapes:
                report.add(**pool.apply(alone, (time_shape, kernel, shape, case, setting))[0])
            best.append(min(report.rows[-len(shapes) :], key=lambda row: row.get("ms", float("inf"))))
    for row in best:
        report.add(kind="best", **row)
    return int(any("error" in row for row in report.rows))


if __name__ == "__main__":
    sys.exit(main())
