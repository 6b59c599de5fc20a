"""A built model with scores and indexed inputs, over several ranks."""

import pytest
import torch.distributed as dist

import attnspec
from tests.blocks.test_inputs import N, case, close, with_gradients


def run_sharded(group, prepared):
    model, hidden, integers, floats = case()
    expected, expected_gradients = with_gradients(model(hidden, inputs=integers | floats), floats)
    sharded = attnspec.context_parallel(model.stack, N, group)
    own = floats | {"gate": floats["gate"][..., sharded.positions]}
    call = (
        {"batch": attnspec.prepare(inputs=integers), "inputs": own}
        if prepared
        else {"inputs": integers | own}
    )
    out, gradients = with_gradients(model(hidden[:, sharded.positions], sharded=sharded, **call), floats)
    for gradient in gradients:
        dist.all_reduce(gradient, group=group)
    close((out, gradients), (expected[:, sharded.positions], expected_gradients))


@pytest.mark.parametrize("prepared", [False, True])
def test_gradients_sum_to_those_of_one_process(on_ranks, prepared):
    on_ranks(2, run_sharded, prepared)
