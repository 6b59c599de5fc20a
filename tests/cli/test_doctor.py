"""`attnspec doctor`, on the CPU and on a simulated GPU."""

from contextlib import nullcontext
from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from attnspec.backends import registry
from attnspec.backends.cpu import backend as cpu
from attnspec.backends.triton import tuning, winners
from attnspec.runtime import sdpa
from attnspec.testing import doctor
from tests.cli import gpu
from tests.modes import INTERPRETS

CHECKS = ["training", "score", "decoding", "SDPA"]
GPU_CHECKS = ["two streams", "CUDA graph of a call", "CUDA graph of a step", "tuning"]


@pytest.fixture
def only_the_cpu(monkeypatch):
    monkeypatch.setattr(doctor, "devices", lambda: [torch.device("cpu")])
    registry.fastest.cache_clear()
    yield
    registry.fastest.cache_clear()


def by_name(report):
    return {each["name"].removeprefix("cpu "): each for each in report["findings"]}


def failed(report):
    return [name for name, finding in by_name(report).items() if not finding["ok"]]


def test_it_prints_what_a_bug_report_needs_and_no_secret(cli, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    printed = cli("doctor").stdout
    versions = [f"{name}: {metadata.version(name)}" for name in ("attnspec", "torch", "numpy")]
    checks = [f"ok     cpu {name}:" for name in CHECKS]
    for words in (*versions, *checks, "cpu backend: cpu", cpu.instruction_set, "OMP_NUM_THREADS=1"):
        assert words in printed
    assert "flash_attention_for_cpu_backward" in printed and "hf_secret" not in printed
    assert printed.endswith("all checks passed\n")


@pytest.mark.filterwarnings("ignore:attnspec is using the slower")
def test_it_says_why_a_slower_backend_runs(cli, monkeypatch, only_the_cpu):
    monkeypatch.setattr(cpu, "instruction_set", None)
    backend = by_name(cli("doctor", "--json"))["backend"]["text"]
    assert backend.startswith("blocksparse, which is slower") and "install a C++ compiler" in backend


def test_it_goes_on_after_a_crash_and_a_wrong_result(cli, monkeypatch, only_the_cpu):
    decode = cpu.decode

    def slightly_off(*arguments):
        out, *rest = decode(*arguments)
        return out * 1.001, *rest

    monkeypatch.setattr(cpu, "backward", lambda *_: 1 / 0)
    monkeypatch.setattr(cpu, "decode", slightly_off)
    report = cli("doctor", "--json", status=1)
    assert failed(report) == ["training", "decoding"] and by_name(report)["SDPA"]["ok"]
    assert "Traceback" in by_name(report)["training"]["text"]
    assert "the output is wrong at query 29" in by_name(report)["decoding"]["text"]
    assert cli("doctor", status=1).stdout.endswith("FAILED: cpu training, cpu decoding\n")


def test_it_finds_an_infinity_that_sdpa_spreads(cli, monkeypatch, only_the_cpu):
    monkeypatch.setattr(sdpa, "_are_finite", lambda _: True)
    monkeypatch.setattr(sdpa, "is_coarse", lambda _: False)
    assert failed(cli("doctor", "--json", status=1)) == ["SDPA"]


def test_each_gpu_is_checked_and_each_model_in_full(monkeypatch):
    names, current = ["H100", "H100", "A100", None], []

    def properties(device):
        if names[device.index] is None:
            raise RuntimeError("CUDA error: device unavailable")
        return SimpleNamespace(name=names[device.index], major=9, minor=0, total_memory=2**36)

    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda")
    )
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext(current.append(device.index)))
    monkeypatch.setattr(registry, "fastest", lambda device, *_: registry.FASTEST[device.type])
    monkeypatch.setattr(doctor._Target, "checks", lambda _: [(name, str) for name in CHECKS])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.version, "hip", None)
    findings = list(doctor.examine())
    assert current == [0, 0, 0, 0, 1, 2, 2, 2, 2]
    assert [each.name for each in findings if not each.ok] == ["cuda:3"]
    texts = [each.text for each in findings]
    assert "CUDA 13.0" in texts[1] and "A100, compute capability 9.0, 64 GiB" in texts


@pytest.mark.skipif(not INTERPRETS, reason="needs Triton's interpreter")
def test_it_finds_faults_on_the_hosts_side(tmp_path):
    with (
        gpu.stand_in_gpu(tmp_path),
        gpu.streams_and_graphs(),
        patch.dict(doctor._USUAL_DTYPES, cpu="float16"),
        patch.object(doctor, "_CASE", replace(doctor._CASE, length=40, heads=1, kv_heads=1)),
        patch.object(torch.cuda, "graph", lambda *_, **__: nullcontext()),  # so a replay does nothing
        patch.object(torch, "equal", lambda *_: False),
    ):
        path = winners.path_for(tuning.stand_in)
        path.write_text("[")
        with pytest.warns(RuntimeWarning, match="is damaged"):
            status, report = gpu.invoke("doctor", "--json")
    assert (status, failed(report)) == (1, GPU_CHECKS)
    assert all("the output is wrong" in by_name(report)[name]["text"] for name in GPU_CHECKS[1:3])
    assert f"{path} is damaged" in by_name(report)["tuning"]["text"]
