"""Every rank gets an error where one would otherwise hang, and the group still works afterwards."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import attnspec


def attempt(group, odd_one):
    """Rank 1 departs from the others as `odd_one` says. Returns the rank's error."""
    change = dict(odd_one) if dist.get_rank(group) == 1 else {}
    whole = torch.ones(1, 12, dtype=torch.long)
    try:
        text = change.pop("text", "input x; local(4); where(i // x[i] > j)")
        sharded = attnspec.context_parallel(text, change.pop("n", 12), group)
        shape, dtype = change.pop("shape", (1, 2, 4, 8)), change.pop("dtype", torch.float32)
        q = torch.zeros(shape, dtype=dtype, requires_grad=change.pop("requires_grad", True))
        layer = sharded[change.pop("layer", odd_one.get("all_layers", 0))]
        change.pop("all_layers", None)
        skips_backward = change.pop("skips_backward", False)
        out = layer(q, q, q, **{"document_ids": whole, "inputs": {"x": whole[:, :4]}} | change)
        layer(q, q, q) if skips_backward else out.sum().backward()
    except (ValueError, TypeError) as error:
        x = torch.ones(1, 1, 4, 8)
        assert torch.allclose(attnspec.context_parallel("global", 12, group)[0](x, x, x), x)
        return str(error)


@pytest.mark.parametrize(
    ("odd_one", "message"),
    [
        ({"text": "local(5)"}, "disagree about the pattern"),
        ({"text": "local("}, "local("),
        ({"text": "mamba; global"}, "layer 0 is a mamba layer"),
        ({"text": "cross; global"}, "a `cross` file has two"),
        ({"n": 13}, "disagree about n: rank 0 has 12, and rank 1 has 13"),
        ({"n": -1}, "n is -1"),
        ({"layer": 1}, "rank 0 has 'layer 0', and rank 1 has 'layer 1'"),
        ({"shape": (2, 2, 4, 8)}, "disagree about (batch, heads"),
        ({"shape": (1, 2, 12, 8)}, "expected this rank's 4 of the 12 tokens"),
        ({"dtype": torch.float16}, "disagree about the tensors' type"),
        ({"requires_grad": False}, "disagree about whether gradients are needed"),
        ({"scale": 2.0}, "disagree about (scale"),
        ({"attention_mask": [[1, 1, 1, 1]]}, "disagree about attention_mask"),
        ({"attention_mask": [[1, 1, 1, 2]]}, "attention_mask holds 2"),
        ({"document_ids": [[0] * 6 + [1] * 6]}, "disagree about document_ids"),
        ({"document_ids": [[0] * 5]}, "expected 12 entries on axis 1 for all tokens, or on one such axis 4"),
        ({"all_layers": 1, "inputs": None}, "missing inputs"),
        ({"all_layers": 1, "inputs": {"x": [[1, 0, 1, 1]]}}, "division by zero"),
        ({"cache": "any"}, "takes no cache"),
        ({"is_causal": True}, "unexpected keyword argument 'is_causal'"),
        ({"skips_backward": True}, "rank 0 has 'the backward pass of layer 0"),
    ],
)
def test_every_rank_raises(on_ranks, odd_one, message):
    for error in on_ranks(3, attempt, odd_one):
        assert message in error


def test_ranks_that_agree_get_no_error(on_ranks):
    assert on_ranks(3, attempt, {"all_layers": 1}) == [None] * 3


def second_derivative(group):
    x = torch.randn(1, 1, 4, 8, requires_grad=True)
    out = attnspec.context_parallel("global", 8, group)[0](x, x, x)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(out.sum(), x, create_graph=True)


def test_a_second_derivative_is_refused(on_ranks):
    on_ranks(2, second_derivative)


def test_a_process_group_is_needed():
    with pytest.raises(RuntimeError, match="init_process_group"):
        attnspec.context_parallel("global", 8)


def refilled(group, reentrant):
    sharded, x = attnspec.context_parallel("local(4)", 8, group), torch.randn(1, 1, 4, 8, requires_grad=True)
    ids = sharded.positions[None] // 3
    out = checkpoint(lambda x: sharded[0](x, x, x, document_ids=ids), x, use_reentrant=reentrant)
    if dist.get_rank(group) == 1:
        ids.fill_(1)
    with pytest.raises((RuntimeError, ValueError), match="document_ids changed before activation"):
        out.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_ids_that_one_rank_fills_again_under_checkpointing(on_ranks, reentrant):
    on_ranks(2, refilled, reentrant)
