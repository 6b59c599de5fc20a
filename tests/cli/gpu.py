"""Stand-ins for a GPU, on which `tune` and `doctor` run whole.

The kernels run on CPU tensors with an H100's tile shapes: in Triton's interpreter, or compiled under
`simulating`.
"""

import json
import os
from contextlib import contextmanager, nullcontext
from unittest.mock import MagicMock, patch

import torch
from typer.testing import CliRunner

from attnspec.backends import registry
from attnspec.backends.triton import tuning, winners
from attnspec.backends.triton.tuning import Shape
from attnspec.cli import build_app
from attnspec.runtime import plans, sdpa
from tests.backends.triton.calls import kernel_class
from tests.backends.triton.graphs import _recording


class Launches(list):
    """The launches so far of the three tiled kernels, each as its name and its shape."""

    run = True  # or they are only noted


@contextmanager
def stand_in_gpu(folder):
    """Yields `Launches`. Winners are stored in the folder."""
    kernels = kernel_class()
    launches, launch = Launches(), kernels.run

    def noting(kernel, *arguments, **options):
        result = launch(kernel, *arguments, **options) if launches.run else None
        if (name := kernel.fn.__name__.removesuffix("_kernel")) in winners.KERNELS:
            variant = next(each for each in arguments if type(each).__name__ == "Variant")
            shape = Shape(variant.held, variant.streamed, options["num_warps"], options["num_stages"])
            launches.append((name, shape))
        return result

    def start_afresh():
        winners._stored.cache_clear()
        registry.fastest.cache_clear()
        plans.clear()

    with (
        patch.object(tuning, "stand_in", tuning.H100._replace(name="Stand-in H100")),
        patch.object(kernels, "run", noting),
        patch.dict(os.environ, ATTNSPEC_TUNING_DIR=str(folder)),
        # `auto` treats these tensors as it treats a GPU's.
        patch.dict(registry.FASTEST, cpu="triton"),
        patch.object(sdpa, "_CPU_DTYPES", {torch.float16, torch.bfloat16}),
    ):
        start_afresh()
        yield launches
    start_afresh()


@contextmanager
def streams_and_graphs():
    """A stream does nothing, and a graph records its launches and torch ops."""

    @contextmanager
    def capturing(graph, stream):
        with _recording(captures=True) as recorder:
            yield
        graph.replay = lambda: [step() for step in recorder.work]

    with patch.multiple(
        torch.cuda,
        Stream=lambda: MagicMock(["wait_stream", "synchronize"]),
        current_stream=object,
        stream=nullcontext,
        CUDAGraph=MagicMock,
        graph=capturing,
    ):
        yield


@contextmanager
def clock(launches, milliseconds, runs_kernels=False):
    """`tune` takes a run to last `milliseconds(launched)`, which gets each kernel's shape by its name."""

    def bench(run, return_mode):
        launches.clear()
        with patch.object(launches, "run", runs_kernels):
            run()
        return milliseconds(dict(launches))

    with patch("triton.testing.do_bench", bench):
        yield


@contextmanager
def wrong_with(kernel, shape, ragged_only=False):
    """Plants a fault: with this shape, the kernel's last token is off by a tenth."""
    from attnspec.backends.triton.launch import _Launcher

    right = _Launcher._run

    def spoilt(launcher, name, problem, inputs, outputs, *rest):
        right(launcher, name, problem, inputs, outputs, *rest)
        if (name, problem.tuning.shapes[0]) == (kernel, shape) and (problem.length % 16 or not ragged_only):
            outputs[0][:, :, -1] += 0.1

    with patch.object(_Launcher, "_run", spoilt):
        yield


def invoke(*arguments):
    """Returns a command's exit status and its output, which is parsed if it is JSON."""
    result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout) if "--json" in arguments else result.output
