"""`top` and tables of links under PyTorch's tracers and transforms."""

import io

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnspec
from attnspec import op
from tests.backends.test_two_sequences import dense

TOP, TABLE = "chunked(4) | top(3, block=4)", "input t; links(t, block=2, by_slot=true) | local(2)"
BOTH = f"{TABLE} | top(3, block=4)"


class Model(nn.Module):
    def __init__(self, text=BOTH, backend="auto"):
        super().__init__()
        self.project = nn.Linear(16, 48)
        self.attend = attnspec.compile(text, backend)[0]

    def forward(self, x, table, ids=None):
        q, k, v = self.project(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return self.attend(
            q, k, v, inputs={"t": table} if self.attend.layer.inputs else None, document_ids=ids
        )


def sample(length=21, links=3):
    ids = (torch.arange(length) >= torch.tensor([[length], [length // 3]])).long()
    return torch.randn(2, length, 16), torch.randint(-1, length // 2 + 1, (2, 1, length, links)), ids


def with_gradients(model, run, *arguments):
    out = run(*arguments)
    return out, torch.autograd.grad(out.square().sum(), list(model.parameters()))


def expected(text, q, k, v, **keywords):
    return torch.from_numpy(attnspec.reference(text, q, k, v, **keywords)).float()


def test_new_tables_and_lengths_do_not_recompile():
    torch.compiler.reset()
    model, counter = Model(f"{BOTH} | top(1, block=5)"), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    compiled(*sample(21))
    first = counter.frame_count  # Dynamo may start over within one call
    for arguments in sample(21), sample(40, 5), sample(9), sample(4):
        assert_close(with_gradients(model, compiled, *arguments), with_gradients(model, model, *arguments))
    assert counter.frame_count == first


@pytest.mark.not_in_sample
def test_inductor_with_a_table_made_in_the_graph():
    model, (x, _, ids) = Model(), sample()

    def run(x):
        return model(x, x.detach().topk(3).indices[:, None], ids)

    compiled = torch.compile(run, fullgraph=True)
    assert_close(with_gradients(model, compiled, x), with_gradients(model, run, x))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, length = Model(), torch.export.Dim("length", min=2, max=4096)
    shapes = {1: length}, {2: length}, {1: length}
    program = torch.export.export(model, sample(), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, stored := io.BytesIO())
    stored.seek(0)
    loaded = torch.export.load(stored).module()
    for arguments in sample(40), sample(3):
        assert_close(with_gradients(loaded, loaded, *arguments), with_gradients(model, model, *arguments))


@pytest.mark.parametrize(("backend", "dtype"), [("cpu", torch.bfloat16), ("blocksparse", torch.float64)])
def test_opcheck(backend, dtype):
    qkv = [torch.randn(2, 9, heads, 8, dtype=dtype).transpose(1, 2) for heads in (4, 2, 2)]
    _, table, ids = sample(9)
    text = f"{BOTH} | top(h, block=1 + h)"
    arguments = op.Arguments(*qkv, None, None, None, ids, [table], text, 0, backend, None, 0.0, 0.0)
    torch.library.opcheck(op.choose, arguments[:14])
    chosen = arguments._replace(inputs=[table, *op.choose(*arguments)])
    for x in qkv:
        x.requires_grad_()
    torch.library.opcheck(op.attention, chosen[:14])


@pytest.mark.parametrize("backend", ["cpu", "blocksparse"])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_autocast_rounds_the_tensors_and_nothing_else(backend, needs_gradient):
    qkv, inputs = torch.randn(3, 2, 2, 200, 8, requires_grad=needs_gradient), {"t": sample(200)[1]}
    with torch.autocast("cpu"):
        out = attnspec.attention(*qkv, BOTH, backend=backend, inputs=inputs)
    assert torch.equal(out, attnspec.attention(*qkv.bfloat16(), BOTH, backend=backend, inputs=inputs))


@pytest.mark.parametrize("text", [TOP, BOTH])
@pytest.mark.parametrize("dims", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)])
def test_vmap_of_grad(text, dims):
    model, samples = Model(text), [sample() for _ in range(3)]
    samples[1][2][0, 9:] = 1
    stacked = [
        x[0] if dim is None else torch.stack(x)
        for dim, x in zip(dims, zip(*samples, strict=True), strict=True)
    ]

    def loss(weights, *arguments):
        return torch.func.functional_call(model, weights, arguments).square().sum()

    got = torch.func.vmap(torch.func.grad(loss), (None, *dims))(dict(model.named_parameters()), *stacked)
    for at in range(3):
        arguments = [x if dim is None else x[at] for dim, x in zip(dims, stacked, strict=True)]
        assert_close(
            [x[at] for x in got.values()], with_gradients(model, model, *arguments)[1], atol=1e-4, rtol=1e-5
        )


def flops(text, q, **inputs):
    with FlopCounterMode(display=False) as counter:
        attnspec.attention(q, q, q, text, inputs=inputs).sum().backward()
    return counter.get_total_flops() / (14 * q.shape[3] * q.shape[0] * q.shape[1])


def test_flops_follow_the_pairs():
    q, table, i = torch.randn(2, 2, 40, 8, requires_grad=True), sample(40)[1][:1], torch.arange(40)
    seen = ((table[0, 0, :, :, None] == i // 2).any(1) | (i[:, None] - i < 2)).tril()
    assert flops(TABLE, q, t=table) == seen.sum()
    assert flops(TOP, q) == (i % 4 + 1 + 4 * (i // 4).clamp(max=3)).sum()


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_flops_without_values_are_a_bound_from_the_sizes(mode):
    i = torch.arange(400)
    of_top, of_table = (i % 4 + 1 + 4 * (i // 4).clamp(max=3)).sum(), (i + 1).clamp(max=2 + 3 * 2).sum()
    with mode():
        q, table = torch.empty(2, 2, 400, 8, requires_grad=True), torch.empty(400, 3, dtype=torch.long)
        counts = flops(TOP, q), flops(TABLE, q, t=table), flops("random(2)", q)
    assert counts == (of_top, of_table, 2 * 400 - 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model, (x, *rest) = Model(), sample()
    grads = []
    for run in model, lambda *arguments: checkpoint(model, *arguments, use_reentrant=reentrant):
        run(leaf := x.clone().requires_grad_(), *rest).square().sum().backward()
        grads.append(leaf.grad)
    assert_close(*grads, atol=0, rtol=0)


@pytest.mark.parametrize("how", ["eager", "compile", "vjp"])
def test_a_table_may_be_filled_again_before_backward(how):
    model, (x, table, ids) = Model(), sample()
    x.requires_grad_()
    (wanted,) = torch.autograd.grad(out := model(x, table, ids), x, weights := torch.randn_like(out))
    if how == "vjp":
        pull_back = torch.func.vjp(lambda x: model(x, table, ids), x)[1]
    else:
        out = (model if how == "eager" else torch.compile(model, backend="aot_eager"))(x, table, ids)
        pull_back = lambda weights: torch.autograd.grad(out, x, weights)  # noqa: E731
    table.zero_()
    assert_close(pull_back(weights)[0], wanted)


def test_checkpointing_refuses_a_table_that_was_filled_again():
    model, (x, table, ids) = Model(), sample()
    out = checkpoint(lambda x: model(x, table, ids), x, use_reentrant=False)
    table.zero_()
    with pytest.raises(RuntimeError, match="changed before activation checkpointing"):
        out.sum().backward()


def test_meta_tensors():
    with torch.device("meta"):
        model, arguments = Model(), (torch.empty(2, 9, 16), torch.empty(9, 3, dtype=torch.long))
    out, grads = with_gradients(model, model, *arguments)
    assert out.is_meta and out.shape == (2, 2, 9, 8) and grads[0].shape == (48, 16)
    with pytest.raises(ValueError, match="meta device"):
        Model()(torch.randn(2, 9, 16), arguments[1])


@pytest.mark.parametrize("backend", ["cpu", "blocksparse"])
def test_training_after_inference_mode(backend):
    model = Model(f"{BOTH} | where(j == 7)", backend)
    with torch.inference_mode():
        x, table, ids = sample(23)
        first = model(x, table, ids)
    grads = with_gradients(model, model, x.clone(), table, ids)[1]
    assert_close((first, grads), with_gradients(model, model, x.clone(), table.clone(), ids.clone()))


@pytest.mark.parametrize("backend", ["cpu", "blocksparse", "reference"])
@pytest.mark.parametrize(
    ("rows", "queries", "keys", "links"),
    [(0, 9, 9, 2), (2, 0, 0, 2), (2, 0, 9, 2), (2, 9, 0, 2), (2, 9, 9, 0)],
)
def test_empty_tensors(backend, rows, queries, keys, links):
    q, k = (torch.randn(rows, 2, length, 8, requires_grad=True) for length in (queries, keys))
    text, table = (
        "cross; input t; links(t, by_slot=true)",
        torch.zeros(rows, 1, queries, links, dtype=torch.long),
    )
    out = attnspec.attention(
        q, k, k, text + " | top(2, block=2)" * bool(links), backend=backend, inputs={"t": table}
    )
    assert out.shape == q.shape and not out.any()
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), (q, k)))


@pytest.mark.parametrize("backend", ["cpu", "blocksparse", "reference"])
@pytest.mark.parametrize("header", ["", "bidirectional;", "cross;"])
def test_varlen_equals_each_sequence_alone(backend, header):
    queries, keys = [5, 0, 19, 7] if header != "cross;" else [25, 2, 0, 4], [9, 3, 19, 22]
    q, (k, v), table = torch.randn(31, 2, 8), torch.randn(2, 53, 1, 8), torch.randint(10, (31, 2))
    starts = (torch.tensor([0, *lengths]).cumsum(0) for lengths in (queries, keys))
    out = attnspec.varlen(q, k, v, header + BOTH, *starts, backend=backend, inputs={"t": table})
    for got, t, *parts in zip(
        *(x.split(queries) for x in (out, table, q)), k.split(keys), v.split(keys), strict=True
    ):
        alone = expected(header + BOTH, *(x.transpose(0, 1)[None] for x in parts), inputs={"t": t})
        assert_close(got, alone[0].transpose(0, 1))


@pytest.mark.parametrize("backend", ["cpu", "blocksparse", "reference"])
@pytest.mark.parametrize(("queries", "keys"), [(7, 30), (30, 7)])
def test_a_cross_file(backend, queries, keys):
    q, k, v = (torch.randn(2, 2, length, 8) for length in (queries, keys, keys))
    table, j = torch.randint(keys, (queries, 2)), torch.arange(keys)
    best = (q @ torch.stack([x.mean(2) for x in k.split(4, 2)], 3)).argmax(3, keepdim=True)
    seen = (best == j // 4) | (table[..., None] == j).any(1)
    text = "cross; input t; links(t) | top(1, block=4)"
    assert_close(
        attnspec.attention(q, k, v, text, backend=backend, inputs={"t": table}), dense(q, k, v, seen)[0]
    )


GOOD = torch.zeros(9, 2, dtype=torch.long)


@pytest.mark.parametrize("backend", ["cpu", "blocksparse", "reference"])
@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("table", "message"),
    [
        (GOOD.float(), "expected integers"),
        (GOOD.float().requires_grad_(), "expected integers"),
        (GOOD.bool(), "not a mask"),
        (GOOD[0], "expected a table of links"),
        (GOOD[None], "expected a table of links"),
        (GOOD.expand(3, 1, -1, -1), "a batch of 1 or 2"),
        (GOOD.expand(1, 3, -1, -1), "heads that divide 2"),
        (GOOD[:8], "has 8 rows; expected at least 9"),
        (GOOD[:0], "has 0 rows"),
        (GOOD.to_sparse(), "expected a dense table"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_table(backend, needs_gradient, table, message):
    x = torch.randn(2, 2, 9, 8, requires_grad=needs_gradient)
    with pytest.raises(ValueError, match=f"input 't' .*{message}"):
        attnspec.attention(x, x, x, BOTH, backend=backend, inputs={"t": table})
