"""A stack that release 0.1 sharded over four ranks and pickled."""

import pickle
from pathlib import Path

import torch

import attnspec

STORED = Path(__file__).parents[1] / "stored" / "sharded.pt"


def open_and_run(_):
    stored = torch.load(STORED, weights_only=False)
    stack = attnspec.compile("input topic; local(5) | same(topic); global with softcap=3")
    qkv, topic, own = torch.randn(3, 1, 2, 40, 8), torch.randint(3, (1, 40)), stored.positions
    again = pickle.dumps(stored)
    assert b"attnspec.distributed" not in again
    for sharded in stored, pickle.loads(again):
        for ours, whole in zip(sharded, stack, strict=True):
            out = ours(*qkv[..., sharded.positions, :], inputs={"topic": topic[:, sharded.positions]})
            torch.testing.assert_close(out, whole(*qkv, inputs={"topic": topic})[:, :, sharded.positions])
    return own.tolist()


def test_it_opens_with_the_same_meaning(on_ranks):
    assert sorted(token for own in on_ranks(4, open_and_run) for token in own) == list(range(40))
