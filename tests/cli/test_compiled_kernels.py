"""`doctor` and `tune` on the compiled kernels. The tests share one process, and most of their kernels."""

import warnings
from unittest.mock import patch

import pytest
import torch

import attnspec
from attnspec.backends.triton import tuning, winners
from attnspec.backends.triton.tuning import Shape
from attnspec.testing import doctor, timing
from tests.cli import gpu

triton = pytest.importorskip("triton")
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the simulator needs CPU tensors")

TEXT = "model heads=4, kv_heads=2, head_dim=64; local(100)"
TOO_LARGE, WRONG, RIGHT = Shape(128, 128, 8, 4), Shape(64, 64, 4, 3), Shape(16, 64)


def examine(folder):
    from tests.backends.triton.simulated import simulating

    compiled = []
    with (
        simulating(90),
        gpu.stand_in_gpu(folder),
        gpu.streams_and_graphs(),
        patch.dict(doctor._USUAL_DTYPES, cpu="bfloat16"),
        patch.object(triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: compiled.append(fn.name)),
    ):
        return *gpu.invoke("doctor", "--json"), compiled


@without_a_gpu
def test_doctor(run, tmp_path):
    status, report, compiled = run(examine, tmp_path)
    texts = {each["name"]: each["text"] for each in report["findings"]}
    assert status == 0, report
    assert texts["cpu backend"] == "triton" and "cpu CUDA graph of a step" in texts
    # Each tiled kernel takes seconds to compile, and the whole command must take under a minute.
    assert len([name for name in compiled if name.removesuffix("_kernel") in winners.KERNELS]) <= 7


def tune_and_run(folder):
    """Gives the result of `tune`, and the launches and warnings of later calls."""
    from tests.backends.triton.simulated import simulating
    from tests.simulator.device import SHARED_MEMORY

    def later_call():
        launches.clear()
        q, k = (torch.randn(1, heads, 300, 64, dtype=torch.bfloat16) for heads in (4, 2))
        with warnings.catch_warnings(record=True, action="always") as warned:
            out = attnspec.attention(q, k, k, TEXT)
        exact = attnspec.reference(TEXT, q.float(), k.float(), k.float())
        torch.testing.assert_close(out.double(), torch.from_numpy(exact), atol=0.03, rtol=0)
        return [shape for _, shape in launches], [str(each.message) for each in warned]

    times = {TOO_LARGE: 1, WRONG: 2, RIGHT: 3}
    with (
        patch("triton.compiler.compiler.max_shared_mem", lambda _: SHARED_MEMORY[86]),
        simulating(90),
        gpu.stand_in_gpu(folder) as launches,
        gpu.clock(launches, lambda launched: times.get(launched["forward"], 4), runs_kernels=True),
        gpu.wrong_with("forward", WRONG),
        patch.object(winners, "KERNELS", ("forward",)),
        patch("attnspec.testing.timing._neighbours", lambda _: [TOO_LARGE]),
    ):
        status, report = gpu.invoke("tune", "-e", TEXT, "--seq", 300, "--json")
        tuned = later_call()

        path = winners.path_for(tuning.stand_in)
        ((call, (length,)),) = winners.read(path).items()
        winners.save(path, winners.Key(call, length), winners.Winner({"forward": TOO_LARGE}))
        return status, report, tuned, later_call()


@without_a_gpu
def test_tune(run, tmp_path):
    status, report, tuned, too_large = run(tune_and_run, tmp_path)
    (layer,) = report["tuned"]
    assert status == 1 and [fault[:18] for fault in layer["faults"]] == ["forward with 64×64"]
    assert tuned == ([RIGHT], [])
    shapes, (warning,) = too_large
    assert shapes == [Shape(128, 64, 4, 3)] and "shared memory" in warning


@pytest.mark.gpu
def test_tune_on_a_gpu(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNSPEC_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(timing, "_neighbours", lambda _: [])
    monkeypatch.setattr(winners, "KERNELS", ("forward",))
    (layer,) = cli("tune", "-e", "global", "--seq", "4k", "--head-dim", 64, "--json")["tuned"]
    assert [race["of"] for race in layer["races"]] == ["forward", "SDPA forward", "SDPA backward"]
    assert all(0 < race["after_ms"] <= race["before_ms"] for race in layer["races"])
    winners._stored.cache_clear()
