"""A table that is a parameter just trains: in whole models, and under torch's tracers."""

import copy
import io
import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnspec

EXAMPLES = Path(__file__).parents[2] / "examples"
HEADS, WIDTH = 2, 16


def t5_bias(table, layer, n=150):
    """The paper's buckets: 16 a side, of which 8 are exact, up to a distance of 128."""
    offset = torch.arange(n) - torch.arange(n)[:, None]
    far = (8 + (offset.abs().double().clamp(min=1) / 8).log2() * 2).long().clamp(max=15)
    return table[16 * (offset > 0) + offset.abs().where(offset.abs() < 8, far)].permute(2, 0, 1)


def swin_bias(table, layer, side=12, w=4):
    y, x = torch.arange(side**2) // side, torch.arange(side**2) % side
    window = (y - layer * w // 2) // w * side + (x - layer * w // 2) // w
    index = (y[:, None] - y + w - 1) * (2 * w - 1) + x[:, None] - x + w - 1
    same = window[:, None] == window
    return table[index * same].permute(2, 0, 1).where(same, -math.inf)


class Encoder(nn.Module):
    def __init__(self, tables, buckets):
        super().__init__()
        self.tables = nn.Parameter(torch.randn(tables, buckets, HEADS))
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, attend):
        for layer, project in enumerate(self.qkv):
            qkv = project(nn.functional.layer_norm(hidden, [WIDTH])).unflatten(2, (3, HEADS, -1))
            out = attend(layer, *qkv.permute(2, 0, 3, 1, 4), self.tables[layer % len(self.tables)])
            hidden = hidden + out.transpose(1, 2).flatten(2)
        return self.head(hidden)


@pytest.mark.parametrize("backend", ["auto", "blocksparse"])
@pytest.mark.parametrize(
    ("name", "lets", "n", "tables", "bias", "scale"),
    [
        ("t5", {}, 150, (1, 32), t5_bias, 1),
        ("swin_bias", {"side": 12, "w": 4}, 144, (2, 49), swin_bias, 8**-0.5),
    ],
    ids=["t5", "swin"],
)
def test_a_model_trains_as_its_twin_in_plain_torch(backend, name, lets, n, tables, bias, scale):
    stack = attnspec.compile(attnspec.load(EXAMPLES / f"{name}.attn", **lets), backend)
    attends = (
        lambda layer, q, k, v, table: stack[layer](q, k, v, inputs={"bias": table}),
        lambda layer, q, k, v, table: (q @ k.mT * scale + bias(table, layer)).softmax(-1) @ v,
    )
    model, data = Encoder(*tables), torch.randn(2, n, WIDTH)
    runs = []
    for attend, own in zip(attends, (model, copy.deepcopy(model)), strict=True):
        optimizer, history = torch.optim.SGD(own.parameters(), 0.3, momentum=0.9), []
        for _ in range(25):
            optimizer.zero_grad()
            (loss := (own(data, attend) - data.roll(1, 1)).square().mean()).backward()
            history.append((loss.detach(), own.tables.grad / own.tables.grad.abs().max()))
            optimizer.step()
        runs.append(history)
    torch.testing.assert_close(*runs, atol=1e-4, rtol=1e-4)
    assert runs[0][-1][0] < 0.8 * runs[0][0][0]


def test_the_forgetting_example_multiplies_weights_by_the_gates():
    (q, k, v), gates = torch.randn(3, 1, 2, 30, 8), torch.rand(1, 2, 30).requires_grad_()
    out = attnspec.compile(attnspec.load(EXAMPLES / "forgetting.attn"))[0](
        q, k, v, inputs={"decay": gates.log().cumsum(2)}
    )
    decay = gates[..., None].where(torch.ones(30, 30).tril(-1) > 0, 1).cumprod(2).tril()
    weights = (q @ k.mT / 8**0.5).exp() * decay
    expected = weights / weights.sum(-1, keepdim=True) @ v
    torch.testing.assert_close(out, expected)
    grads = (torch.autograd.grad(x.square().sum(), gates) for x in (out, expected))
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-4)


class Biased(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(HEADS, 8))
        self.register_buffer("bucket", torch.arange(32) // 4)
        self.stack = attnspec.compile(
            "input table, bucket, gate, width, kind\n"
            "local(width[h]) with score = qk + table[h, bucket[i - j]] + gate[b, h, j] * kind[j]"
        )

    def forward(self, q, gate, kind):
        inputs = {"table": self.table, "bucket": self.bucket, "gate": gate, "width": self.bucket[-5:-3] + 9}
        return self.stack[0](q, q, q, inputs=inputs, batch=attnspec.prepare(inputs={"kind": kind}))


def results(module, table, n):
    generator = torch.Generator().manual_seed(n)
    q, gate = (torch.randn(2, HEADS, n, *more, generator=generator, requires_grad=True) for more in ([8], []))
    out = module(q, gate, torch.arange(2 * n).view(2, n) % 3)
    return out, *torch.autograd.grad(out.square().sum(), [q, gate, table])


def test_under_compile_with_changing_lengths():
    model = Biased()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (20, 33):
        torch.testing.assert_close(results(compiled, model.table, n), results(model, model.table, n))


def test_exported_saved_and_loaded():
    model, stored, n = Biased(), io.BytesIO(), torch.export.Dim("n", min=2)
    example = torch.randn(2, HEADS, 20, 8), torch.randn(2, HEADS, 20), torch.ones(2, 20, dtype=torch.int64)
    torch.export.save(torch.export.export(model, example, dynamic_shapes=({2: n}, {2: n}, {1: n})), stored)
    loaded = torch.export.load(stored).module()
    torch.testing.assert_close(results(loaded, loaded.table, 33), results(model, model.table, 33))


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_activation_checkpointing(reentrant):
    model, q = Biased(), torch.randn(2, HEADS, 20, 8, requires_grad=True)
    arguments = q, torch.randn(2, HEADS, 20), torch.ones(2, 20, dtype=torch.int64)
    checkpoint(model, *arguments, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(model.table.grad, torch.autograd.grad(model(*arguments).sum(), model.table)[0])


def test_autocast_leaves_a_table_in_float32():
    model = Biased()
    with torch.autocast("cpu", torch.bfloat16):
        out, *_, of_table = results(model, model.table, 20)
    assert (out.dtype, of_table.dtype) == (torch.bfloat16, torch.float32)
    expected = results(model, model.table, 20)[-1]
    torch.testing.assert_close(of_table, expected, atol=0.05 * expected.abs().max().item(), rtol=0)


def test_flops_count_the_pairs_whatever_the_score():
    q, table, counts = torch.randn(1, 1, 9, 8, requires_grad=True), torch.zeros(9, requires_grad=True), []
    for text in ("input t; local(4)", "input t; local(4) with score = qk + t[i - j]"):
        with FlopCounterMode(display=False) as counter:
            attnspec.attention(q, q, q, text, inputs={"t": table}).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts == [30 * 8 * 14] * 2


def test_a_table_that_changes_before_backward_is_an_error():
    table, q = torch.zeros(9, requires_grad=True), torch.randn(1, 1, 9, 8)
    out = attnspec.attention(q, q, q, "input t; global with score = qk + t[i - j]", inputs={"t": table})
    with torch.no_grad():
        table += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_inputs_as_users_hold_them():
    q, text = torch.randn(1, 1, 9, 8, dtype=torch.float64), "input t; global with score = qk + t[i - j]"
    values = torch.randn(9, dtype=torch.float64)
    given = {"t": values}, {"t": values.tolist()}, nn.ParameterDict({"t": values})
    first, *others = (attnspec.attention(q, q, q, text, inputs=each) for each in given)
    assert all(torch.equal(first, other) for other in others)
    for wrong in None, nn.Embedding(9, 1), [[1.0], [1.0, 2.0]]:
        with pytest.raises(TypeError, match="input 't' is a"):
            attnspec.attention(q, q, q, text, inputs={"t": wrong})


def test_a_floating_input_is_for_scores_and_for_calls():
    q, gate = torch.randn(1, 1, 9, 8), torch.rand(1, 9)
    with pytest.raises(ValueError, match=r"input 'g' has dtype float32.*`g\[j\]`"):
        attnspec.attention(q, q, q, "input g; where(g[j] > 0) with score = qk + g[j]", inputs={"g": gate})
    with pytest.raises(ValueError, match="through inputs="):
        attnspec.prepare(inputs={"g": gate})
