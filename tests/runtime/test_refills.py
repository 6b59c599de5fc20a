"""An array that is filled again under activation checkpointing gives right gradients, or an error."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import attnspec

TEXT = "input x, t, bias; local(2) | same(x) | links(t) with score = qk + bias[j]"
REFUSAL = "changed before activation checkpointing"


def selective(is_saved):
    def policy(context, op, *arguments, **keywords):
        return CheckpointPolicy.MUST_SAVE if is_saved(op) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return partial(checkpoint, use_reentrant=False, context_fn=contexts)


class Identity(torch.autograd.Function):
    """As a fused kernel or a collective before the layer would be."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


reentrant, plain = (partial(checkpoint, use_reentrant=x) for x in (True, False))
EAGER = {
    "plain": plain,
    "reentrant": reentrant,
    "reentrant, after a function": lambda run, x: reentrant(lambda x: run(Identity.apply(x)), x),
    "nested": lambda run, x: reentrant(partial(reentrant, run), x),
    "selective": selective(lambda op: False),
    "selective, saving attention": selective(lambda op: "attnspec.attention" in str(op)),
}
WAYS = EAGER | {
    "around a compiled layer": lambda run, x: plain(compiled(run), x),
    "reentrant, around a compiled layer": lambda run, x: reentrant(compiled(run), x),
}


def new_arrays():
    return {
        "attention_mask": torch.rand(1, 20) < 0.8,
        "document_ids": (torch.rand(1, 20) < 0.2).cumsum(1),
        "x": torch.randint(3, (1, 20)),
        "t": torch.randint(9, (20, 2)),
        "bias": torch.randn(1, 20),
    }


def model_on(arrays):
    layer, keywords = attnspec.compile(TEXT)[0], dict(arrays)
    keywords["inputs"] = {name: keywords.pop(name) for name in ("x", "t", "bias")}
    return lambda x: layer(x, x, x, **keywords).sin()


def gradient(out, x):
    x.grad = None
    out.sum().backward()
    return x.grad


def states():
    return torch.randn(1, 2, 20, 8, requires_grad=True)


@pytest.mark.parametrize("way", WAYS)
def test_a_refill_before_backward_raises_and_one_between_steps_does_not(way):
    torch.compiler.reset()
    arrays, x = new_arrays(), states()
    run = model_on(arrays)
    for name, array in arrays.items():
        for has_second_batch in False, True:
            for _ in range(2):
                array.copy_(new_arrays()[name])
                assert_close(gradient(WAYS[way](run, x), x), gradient(run(x), x))
            # Two checkpoints, as a model has one for each layer.
            out = WAYS[way](run, WAYS[way](run, x))
            array.copy_(new_arrays()[name])
            if has_second_batch:
                assert_close(gradient(WAYS[way](run, x), x), gradient(run(x), x))
            with pytest.raises(RuntimeError, match=REFUSAL):
                gradient(out, x)


@pytest.mark.parametrize("way", EAGER)
@pytest.mark.parametrize("name", ["document_ids", "t"])
def test_a_numpy_array(way, name):
    arrays, x = {name: array.numpy() for name, array in new_arrays().items()}, states()
    run = model_on(arrays)
    assert_close(gradient(WAYS[way](run, x), x), gradient(run(x), x))
    out = WAYS[way](run, x)
    np.copyto(arrays[name], new_arrays()[name].numpy())
    with pytest.raises(RuntimeError, match=REFUSAL):
        gradient(out, x)


@pytest.mark.parametrize("way", ["plain", "selective", "selective, saving attention"])
def test_an_array_that_the_checkpoint_itself_derives(way):
    ids, x = torch.arange(20)[None], states()
    out = WAYS[way](lambda x: attnspec.attention(x, x, x, "local(4)", document_ids=ids // 7).sin(), x)
    ids += 3
    with pytest.raises(RuntimeError, match=REFUSAL):
        gradient(out, x)


@pytest.mark.parametrize("way", EAGER)
def test_batches_in_flight_with_arrays_of_their_own_or_prepared(way):
    layer, x, data = attnspec.compile("local(4)")[0], states(), torch.zeros(4, 20, dtype=torch.long)
    pending = []
    for step in range(3):
        data[step] = data[3] = torch.arange(20) // (5 + step)
        for keywords in (
            {"document_ids": data[step, None]},
            {"batch": attnspec.prepare(document_ids=data[3:])},
        ):
            run = partial(lambda x, keywords: layer(x, x, x, **keywords).sin(), keywords=keywords)
            pending.append((WAYS[way](run, x), gradient(run(x), x)))
    for out, expected in pending:
        assert_close(gradient(out, x), expected)


def test_a_checkpoint_inside_a_compiled_graph():
    ids, x, layer = torch.arange(20)[None] // 7, states(), attnspec.compile("local(4)")[0]

    def run(x):
        return layer(x, x, x, document_ids=ids).sin()

    expected, model = gradient(run(x), x), compiled(lambda x: plain(run, x))
    assert_close(gradient(model(x), x), expected)
    out = model(x)
    ids.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(out, x)


@pytest.mark.parametrize("way", EAGER)
def test_the_running_sums_of_varlen(way):
    starts, x = torch.tensor([0, 7, 20]), torch.randn(20, 2, 8, requires_grad=True)
    out = WAYS[way](lambda x: attnspec.varlen(x, x, x, "global", starts, starts).sin(), x)
    starts[1] = 12
    with pytest.raises(RuntimeError, match=REFUSAL):
        gradient(out, x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_table_of_links_that_numpy_fills_again(reentrant):
    layer, buffer = attnspec.compile("input t; local(1) | links(t)")[0], torch.randint(20, (20, 4)).numpy()
    table, qkv = torch.from_numpy(buffer), torch.randn(3, 1, 2, 20, 8, requires_grad=True)

    def run():
        return checkpoint(lambda x: layer(*x, inputs={"t": table}), qkv, use_reentrant=reentrant).sum()

    run().backward()
    loss = run()
    buffer[:] = buffer[::-1]
    with pytest.raises(RuntimeError, match="input 't' changed before"):
        loss.backward()
