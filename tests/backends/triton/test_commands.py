"""The GPU commands, rehearsed on a CPU."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import gpu, gpu_decoding, gpu_timing
from benchmarks.grids import REHEARSAL_CASE
from tests.backends.triton.calls import DEVICE

pytest.importorskip("triton")


def rehearse(command, folder, *cases):
    arguments = "-m", command, "--rehearse", "--cases", "causal", *cases, "--out", folder
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, *arguments], cwd=gpu.ROOT, env=environment, check=True)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.not_in_sample
def test_the_gpu_command(tmp_path):
    rows = rehearse("benchmarks.gpu", tmp_path, "step_window")
    assert "cpu training" in [row["name"] for row in rows if row["kind"] == "doctor"]
    assert [row["passed"] for row in rows if row["kind"] == "tests"] == [1]
    assert {"triton", "auto", "sdpa_flash"} <= {row["by"] for row in rows if "both_ms" in row}
    assert [row["case"] for row in rows if {"step_ms", "sdpa_live_ms"} <= row.keys()] == ["step_window"]


def test_a_peer_on_a_grid_is_checked_in_its_own_token_order(monkeypatch):
    def masked_sdpa(mask_mod, setting):  # FlexAttention has no backward on a CPU
        at = torch.arange(setting.length, device=setting.device)
        return partial(scaled_dot_product_attention, attn_mask=mask_mod(0, 0, at[:, None], at))

    monkeypatch.setattr(gpu_timing, "_flex", masked_sdpa)
    setting = gpu_timing.REHEARSAL._replace(device=DEVICE.type)
    case = REHEARSAL_CASE
    shuffled = replace(case, orders=case.orders | {"shuffled": torch.randperm(case.length)}, natten=None)
    monkeypatch.setattr(gpu_timing, "_grid", lambda *_: shuffled)
    ours, *peers = gpu_timing.time_training("a grid", setting, seconds=0)
    assert "both_ms" in ours and len(peers) == 4 and sum(row["best_order"] for row in peers) == 1


@pytest.mark.parametrize("name", gpu_timing.SCORE_CASES)
def test_a_score_mod_agrees_with_its_score(monkeypatch, name):
    def unfused(mask_mod, setting):
        def attend(q, k, v, score_mod):
            h, i, j = torch.meshgrid(*map(torch.arange, (*q.shape[1:3], k.shape[2])), indexing="ij")
            h, i, j = (each.to(q.device) for each in (h, i, j))
            scores = score_mod(q.float() @ k.float().mT / setting.dim**0.5, 0, h, i, j)
            return scores.where(mask_mod(0, h, i, j), -torch.inf).softmax(-1).to(v.dtype) @ v

        return attend

    monkeypatch.setattr(gpu_timing, "_flex", unfused)
    monkeypatch.setattr(gpu_timing, "milliseconds", lambda *_: 1.0)
    ours, peer = gpu_timing.time_training(name, gpu_timing.REHEARSAL._replace(device=DEVICE.type))
    assert "both_ms" in ours and "both_ms" in peer, (ours, peer)
    assert ("grad_t_gap" in peer) == gpu_timing.SCORE_CASES[name].learned


def test_latent_attention_is_timed_beside_sdpa():
    setting = gpu_timing.REHEARSAL._replace(device=DEVICE.type)
    rows = gpu_timing.time_training("latent", setting, seconds=0)
    assert [(row["by"], row["dim"]) for row in rows if "both_ms" in row] == [("triton", 576), ("sdpa", 576)]


@pytest.mark.parametrize("name", gpu.LINK_CASES)
def test_links_are_timed_beside_dense_attention(name):
    (row,) = gpu_timing.time_links(name, gpu_timing.REHEARSAL._replace(device=DEVICE.type), seconds=0)
    assert {"both_ms", "dense_both_ms", "forward_tflops"} <= row.keys(), row


def test_random_links_are_timed_on_new_batches():
    setting = gpu_timing.REHEARSAL._replace(device=DEVICE.type, length=4, heads=1)
    (row,) = gpu_timing.time_new_batches("random_packed", setting, seconds=0)
    assert "new_batch_ms" in row, row


@pytest.mark.parametrize("name", ["step_beams", "step_ragged", "step_nsa", "step_paged"])
def test_steps_are_checked_and_timed(name):
    (row,) = gpu_decoding.time_steps(gpu_timing.REHEARSAL._replace(device=DEVICE.type), name, seconds=0)
    assert "step_ms" in row and "error" not in row, row


@pytest.mark.parametrize("wrong", [0.9, torch.nan])
def test_a_wrong_output_is_an_error(wrong):
    rows = []
    with gpu_timing.recorded(rows, ours=True) as row:
        gpu_timing.check(row, "output_error", torch.full((4,), wrong), torch.ones(4))
    assert "error" in rows[0]


def test_timing_stops_at_the_deadline(tmp_path):
    report = gpu.Report(tmp_path)
    gpu.run_timings(report, ["step_1k"], [gpu_timing.REHEARSAL], deadline=time.monotonic())
    assert "out of time" in report.rows[0]["unfinished"]
