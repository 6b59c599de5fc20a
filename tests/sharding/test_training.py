"""Whole models on a mesh, beside DDP and FSDP2."""

import copy
import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import attnspec


def train_on_a_mesh(_, wrapper):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
    alone = attnspec.build("local(4) with sink_logits; global", d_model=16, heads=4, kv_heads=2)
    hidden, target = torch.randn(2, 2, 21, 16)
    call = {"attention_mask": torch.rand(2, 21) < 0.8, "document_ids": (torch.rand(2, 21) < 0.1).cumsum(1)}
    model = blocks = copy.deepcopy(alone)
    with pytest.raises(ValueError, match="mesh of 2 dimensions"):
        attnspec.context_parallel(blocks.stack, 21, mesh)
    sharded = attnspec.context_parallel(blocks.stack, 21, mesh["cp"])
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(blocks)
    else:
        for part in (*blocks.blocks, blocks):
            fully_shard(part, mesh=init_device_mesh("cpu", (4,)))

    def own(x):
        return x[mesh["dp"].get_local_rank(), sharded.positions][None]

    expected = alone(hidden, **call)
    (expected - target).square().sum().backward()
    out = model(own(hidden), sharded=sharded, **{name: own(x) for name, x in call.items()})
    ((out - own(target)).square().sum() * dist.get_world_size()).backward()  # both wrappers take the mean
    torch.testing.assert_close(out, own(expected))
    for ours, theirs in zip(blocks.parameters(), alone.parameters(), strict=True):
        grad = ours.grad if wrapper == "ddp" else ours.grad.full_tensor()
        torch.testing.assert_close(grad, theirs.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_gradients_equal_one_process(on_ranks, wrapper):
    on_ranks(4, train_on_a_mesh, wrapper)


def test_the_example_learns_under_torchrun():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = ["examples/train_context_parallel.py", "--length=256", "--steps=10"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [*launch, *meeting, *script], env=os.environ | loopback, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[-1] < 0.8 * losses[0]
