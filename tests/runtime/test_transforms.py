"""`torch.func`: each transform gives what a loop of plain calls does."""

import pytest
import torch
from torch import func

import attnspec

SAMPLES, N = 3, 12
SCORED = "input t, w; local(w[h] + b) with score = qk + t[h, i - j]"


def loss(text, backend="auto"):
    def of(q, k, sinks, table, mask):
        inputs = {"t": table, "w": torch.tensor([2, 5])} if text == SCORED else None
        arguments = {"attention_mask": mask, "sink_logits": sinks, "inputs": inputs, "return_lse": True}
        out, lse = attnspec.attention(q, k, k.cos(), text, backend=backend, **arguments)
        return out.square().sum() + lse.sum() + table.sum()

    return of


@pytest.mark.parametrize("backend", ["auto", "blocksparse"])
@pytest.mark.parametrize("text", ["local(4)", "cross; global", SCORED])
@pytest.mark.parametrize(
    "dims",
    [
        (0, 0, None, None, 0),
        (2, None, None, None, None),
        (None, None, 0, 0, None),
        (None, None, None, None, 1),
    ],
)
def test_per_sample_gradients(text, dims, backend):
    shapes = (2, 2, N, 8), (2, 1, N, 8), (2,), (2, 6), (1, N)
    stacked = [torch.randn(SAMPLES, *shape) for shape in shapes]
    stacked[4] = stacked[4] > -1
    given = [x[0] if dim is None else x.movedim(0, dim) for x, dim in zip(stacked, dims, strict=True)]
    grads, values = func.vmap(func.grad_and_value(loss(text, backend), (0, 1, 2, 3)), dims)(*given)
    for sample in range(SAMPLES):
        *leaves, mask = (
            x[0 if dim is None else sample].clone() for x, dim in zip(stacked, dims, strict=True)
        )
        value = loss(text, backend)(*(x.requires_grad_() for x in leaves), mask)
        expected = value, *torch.autograd.grad(value, leaves)
        torch.testing.assert_close([x[sample] for x in (values, *grads)], expected, atol=1e-4, rtol=1e-5)


def test_vjp_jacrev_and_a_gradient_through_vmap():
    batch = attnspec.prepare(document_ids=torch.arange(N)[None] // 5)

    def attend(x):
        return attnspec.attention(x, x, x, "local(3)", batch=batch)

    x = torch.randn(1, 1, N, 4, dtype=torch.float64, requires_grad=True)
    out, pull = func.vjp(attend, x)
    torch.testing.assert_close(pull(out), torch.autograd.grad(attend(x), x, out))
    torch.testing.assert_close(func.jacrev(attend)(x), torch.autograd.functional.jacobian(attend, x))
    both = func.vmap(attend)(torch.stack([x, 2 * x])).sum(), attend(x).sum() + attend(2 * x).sum()
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in both))


def test_a_built_model_and_varlen():
    model = attnspec.build("local(3) with sink_logits; global", d_model=16, heads=2)
    hidden, mask = torch.randn(SAMPLES, N, 16), torch.rand(SAMPLES, N) < 0.8

    def of_sample(weights, x, real):
        return (
            func.functional_call(model, weights, x[None], {"attention_mask": real[None]})[..., 0]
            .square()
            .sum()
        )

    weights = dict(model.named_parameters())
    grads = func.vmap(func.grad(of_sample), (None, 0, 0))(weights, hidden, mask)
    expected = torch.autograd.grad(of_sample(weights, hidden[1], mask[1]), [*weights.values()])
    torch.testing.assert_close([grad[1] for grad in grads.values()], expected, atol=1e-4, rtol=1e-4)

    def ragged(x):
        return attnspec.varlen(x, x, x, "global", torch.tensor([0, 5, N]), [0, 5, N]).square().sum()

    x = torch.randn(N, 2, 8, requires_grad=True)
    torch.testing.assert_close(func.grad(ragged)(x), torch.autograd.grad(ragged(x), x)[0])


@pytest.mark.parametrize(("randomness", "alike"), [("same", True), ("different", False)])
def test_dropout_follows_vmaps_randomness(randomness, alike):
    x = torch.randn(1, 1, N, 4).expand(2, -1, -1, -1, -1)
    outs = func.vmap(lambda x: attnspec.attention(x, x, x, "global", dropout_p=0.5), randomness=randomness)(x)
    assert torch.equal(*outs) == alike


def test_a_batch_that_is_prepared_inside_is_a_snapshot():
    def attend(x):
        batch = attnspec.prepare(attention_mask=(mask := torch.ones(1, N, dtype=torch.bool)))
        mask[0, 1] = False
        return attnspec.attention(x, x, x, "global", batch=batch)

    x = torch.randn(1, 1, N, 4)
    torch.testing.assert_close(func.vmap(attend)(x[None])[0], attend(x))


def test_under_compile():
    def total(x):
        return attnspec.attention(x, x, x, "local(3)").square().sum()

    x, per_sample = torch.randn(SAMPLES, 1, 1, N, 4), func.vmap(func.grad(total))
    torch.testing.assert_close(torch.compile(per_sample, backend="aot_eager")(x), per_sample(x))

    # Dynamo has now given up on some of our frames, and must still keep out of a cached call.
    stack, q = attnspec.compile("local(3)"), x[:2, 0]
    real = torch.arange(N) >= torch.tensor([[0], [2]])
    cached = torch.compile(
        lambda: stack[0](q, q, q, attention_mask=real, cache=stack.new_cache()), backend="eager"
    )
    torch.testing.assert_close(cached(), stack[0](q, q, q, attention_mask=real))


def test_what_has_no_meaning_raises():
    stack, x = attnspec.compile("local(3)"), torch.randn(1, 1, N, 4)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        func.grad(lambda x: func.grad(lambda y: stack[0](y, y, y).sum())(x).square().sum())(x)
    with pytest.raises(NotImplementedError, match=r"a cached call takes no torch\.func"):
        func.vmap(lambda x: stack[0](x, x, x, cache=stack.new_cache()))(x[None])
