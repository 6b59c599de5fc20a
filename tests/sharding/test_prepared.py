"""With `batch=`, ranks compare their arrays once for a batch, and only a hash in each later call."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnspec

TEXT = "input x; input t; local(5) | same(x); links(t, block=4) | local(1)"


def equals_one_process(group, as_shares, dropout_p):
    stack = attnspec.compile(TEXT, layers=4)
    sharded = attnspec.context_parallel(stack, 24, group)
    own, counted = sharded.positions, []
    for start in (5, 17):
        x, table = torch.randn(2, 2, 24, 8).double().requires_grad_(), torch.randint(6, (6, 2))
        arrays = torch.rand(2, 24) < 0.8, (torch.arange(24)[None] >= start).long(), torch.randint(3, (2, 24))
        results = []
        for layers, tokens, described in ((stack, ..., ...), (sharded, own, own if as_shares else ...)):
            mask, ids, tags = (array[:, described] for array in arrays)
            batch = attnspec.prepare(attention_mask=mask, document_ids=ids, inputs={"x": tags})
            torch.manual_seed(1 + (dist.get_rank(group) if layers is sharded else 0))
            out = x if layers is stack else x[:, :, tokens]
            with FlopCounterMode(display=False) as counter:
                for layer in layers:
                    out = layer(out, out, out, batch=batch, inputs={"t": table}, dropout_p=dropout_p)
                out.square().sum().backward()
            grad, x.grad = x.grad, None
            results.append((out if layers is sharded else out[:, :, own], grad[:, :, own]))
            counted.append(counter.get_total_flops())
        torch.testing.assert_close(*results)
        torch.manual_seed(2)
    return counted[:2]


@pytest.mark.parametrize(("as_shares", "dropout_p"), [(True, 0.0), (False, 0.3)])
def test_it_equals_one_process(on_ranks, as_shares, dropout_p):
    whole, shares = zip(*on_ranks(3, equals_one_process, as_shares, dropout_p), strict=True)
    assert sum(shares) == whole[0] > 0


def gathers(group, layers, built, packed):
    model = attnspec.build("local(5); global", 8, 2, layers=layers)
    sharded = attnspec.context_parallel(model.stack, 24, group)
    x = torch.randn(1, len(sharded.positions), 8, requires_grad=True)
    for step in range(2):
        ids = (sharded.positions[None] > 7 + step) if packed else None
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as spy:
            if built:
                out = model(x, document_ids=ids, sharded=sharded)
            else:
                out, batch = x[None], attnspec.prepare(document_ids=ids)
                for layer in sharded:
                    out = layer(out, out, out, batch=batch)
            forward = spy.call_count
            out.sum().backward()
    return forward, spy.call_count - forward


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_more_layers_take_no_more_full_checks(on_ranks, built, packed):
    (few, _), (many, _) = (on_ranks(2, gathers, layers, built, packed) for layers in (2, 8))
    assert few == many and many[1] == 0
    assert packed or many[0] == (3 if built else 1)


def out_of_order(group, what):
    stack, rank = attnspec.compile("local(5) x2; global"), dist.get_rank(group)
    sharded, x = attnspec.context_parallel(stack, 8, group), torch.randn(1, 1, 8, 8)
    own = x[:, :, sharded.positions].requires_grad_()
    batches = [attnspec.prepare(document_ids=torch.arange(8)[None] // size) for size in (8, 5)]
    outs = [sharded[0](own, own, own, batch=batch) for batch in batches]
    other_call, message = {
        "layer": (lambda: sharded[rank](own, own, own, batch=batches[0]), "rank 1 has 'layer 1'"),
        "pattern": (lambda: sharded[2 * rank](own, own, own, batch=batches[0]), "rank 1 has 'layer 2'"),
        "batch": (lambda: sharded[0](own, own, own, batch=batches[rank]), "which earlier batch"),
        "scale": (lambda: sharded[0](own, own, own, batch=batches[0], scale=[None, 2][rank]), "scale"),
        "shape": (lambda: sharded[0](*[own[:, :, rank:]] * 3, batch=batches[0]), "got 3 queries"),
        "backward": (lambda: outs[rank].sum().backward(), "the backward pass of layer 0, call 2"),
    }[what]
    with pytest.raises(ValueError, match=message):
        other_call()
    expected = stack[1](x, x, x, batch=batches[1])[:, :, sharded.positions]
    torch.testing.assert_close(sharded[1](own, own, own, batch=batches[1]), expected)


@pytest.mark.parametrize("what", ["layer", "pattern", "batch", "scale", "shape", "backward"])
def test_every_rank_raises_at_a_later_call_that_differs(on_ranks, what):
    on_ranks(2, out_of_order, what)


def without_a_cpu_backend(group):
    """Tensors that deny being on the CPU stand for those of NCCL."""
    sharded, rank = attnspec.context_parallel("local(3) x2", 8, group), dist.get_rank(group)
    x, batch = torch.randn(1, 1, 4, 8), attnspec.prepare()
    sharded[0](x, x, x, batch=batch)
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False, create=True),
        mock.patch.object(torch.Tensor, "__bool__", side_effect=AssertionError("the host waits")),
        mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError("the host waits")),
    ):
        sharded[1](x, x, x, batch=batch)
        with pytest.raises(RuntimeError, match="make different calls"):
            sharded[rank](x, x, x, batch=batch)


def test_the_device_itself_finds_a_later_call_that_differs(on_ranks):
    on_ranks(2, without_a_cpu_backend)


def compiled_model(group):
    model, hidden, ids = attnspec.build("local(5)", 8, 2), torch.randn(1, 24, 8), torch.arange(24)[None] // 9
    sharded, graphs = attnspec.context_parallel(model.stack, 24, group), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph)
    out = compiled(hidden[:, sharded.positions], document_ids=ids, sharded=sharded)
    torch.testing.assert_close(out, model(hidden, document_ids=ids)[:, sharded.positions])
    assert graphs and not [code for code in graphs if "gather" in code or "torch.tensor(" in code]


def test_a_compiled_model_agrees_outside_its_graphs(on_ranks):
    on_ranks(2, compiled_model)


def micro_batches(group, checkpoints, prepared, is_swapped):
    """Three micro-batches await backward. `checkpoints` has `use_reentrant` of each one around the layers."""
    stack, rank = attnspec.compile("global; local(3)"), dist.get_rank(group)
    sharded = attnspec.context_parallel(stack, 8, group)
    keywords = {"batch": attnspec.prepare()} if prepared else {}

    def model(x, layers=sharded):
        for layer in layers:
            for _ in range(rank):  # so that autograd numbers its nodes differently on each rank
                x = x * 1
            x = layer(x, x, x, **keywords).sin()
        return x

    checkpointed = model
    for reentrant in checkpoints:
        checkpointed = partial(checkpoint, checkpointed, use_reentrant=reentrant)

    def backward(loss):
        """As on a GPU, it runs in a thread of its own, which numbers its nodes from 0."""
        with ThreadPoolExecutor(1) as thread:
            thread.submit(loss.backward).result()

    def step():
        whole = torch.randn(3, 1, 1, 8, 4, requires_grad=True)
        shares = [x[:, :, sharded.positions].detach().requires_grad_() for x in whole]
        losses = [checkpointed(x).sum() for x in shares]
        backward(losses[1])
        if is_swapped:
            with pytest.raises(ValueError, match="ranks disagree"):
                backward(losses[2 * rank])
            return
        backward(losses[2] + losses[0])
        sum(model(x, stack).sum() for x in whole).backward()
        torch.testing.assert_close(
            torch.stack([x.grad for x in shares]), whole.grad[..., sharded.positions, :]
        )

    for _ in range(2):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(step).result()


@pytest.mark.parametrize("checkpoints", [[True], [False], [True, True], [False, True]], ids=str)
@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_the_order_of_backward_passes_under_checkpointing(on_ranks, checkpoints, prepared, is_swapped):
    on_ranks(2, micro_batches, checkpoints, prepared, is_swapped)
