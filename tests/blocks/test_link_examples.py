"""Modules that pick their keys, against dense twins in plain torch that take one document at a time."""

import copy
import runpy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.testing import assert_close

import attnspec

N, WIDTH = 50, 16
DOCUMENTS = {"whole": [[N], [N]], "packed": [[29, 2, 19], [7, 43]], "short": [[3], [3]]}


def example(name, module, *sizes, **keywords):
    made = runpy.run_path(f"examples/{name}.py")[module]
    made.forward.__globals__["CHUNK"] = 16
    return made(*sizes, **keywords)


def softmax(scores, seen):
    return scores.where(seen, -1e30).softmax(-1) * seen


def best(scores, among, count):
    return among & (scores.where(among, -torch.inf).argsort(descending=True, stable=True).argsort() < count)


def moba_mask(q, k, block, picks):
    i = torch.arange(q.shape[-2])
    means = torch.stack([part.mean(-2) for part in k.split(block, -2)], -1)
    picked = best(q @ means, torch.arange(means.shape[-1]) < i[:, None] // block, picks)
    return (picked[..., i // block] | (i[:, None] // block == i // block)) & (i <= i[:, None])


def dense_moba(module, x):
    q, k, v = module.qkv(x).view(len(x), 3, 2, 8).permute(1, 2, 0, 3)
    out = scaled_dot_product_attention(q, k, v, moba_mask(q, k, 4, 2))
    return module.out(out.transpose(0, 1).flatten(1)), 0


def dense_nsa(module, x):
    """4 heads of 4 on 2 KV heads, 2 blocks of 4, and a window of 5."""
    n, j = len(x), torch.arange(len(x))
    i, blocks = j[:, None], torch.arange(n // 4)
    q = module.q(x).view(n, 4, 4).transpose(0, 1) / 2
    k, v = module.kv(x).view(n, 2, 3, 2, 4).permute(1, 2, 3, 0, 4).repeat_interleave(2, 2)
    keys, values = (each[0, :, : n // 4 * 4].reshape(4, n // 4, 16) for each in (k, v))
    weights = softmax(q @ module.summarize_k(keys).mT, 4 * blocks + 3 <= i)
    picked = best(weights.view(2, 2, n, n // 4).sum(1), (blocks > 0) & (blocks < i // 4), 2)
    picked = nn.functional.pad(picked, (0, 1))[..., j // 4].repeat_interleave(2, 0)
    branches = [
        weights @ module.summarize_v(values),
        softmax(q @ k[1].mT, (picked | (j < 4) | (j // 4 == i // 4)) & (j <= i)) @ v[1],
        softmax(q @ k[2].mT, (i - j < 5) & (j <= i)) @ v[2],
    ]
    gates = module.gates(x).sigmoid().view(n, 3, 4)
    return module.out(torch.einsum("igh,ghid->ihd", gates, torch.stack(branches)).flatten(1)), 0


def dense_deepseek(module, x):
    """2 heads of 8 see 6 tokens, which 16 heads of 4 pick."""
    n, fixed = len(x), x.detach()
    products = module.index_q(fixed).view(n, 16, 4) @ module.index_k(fixed).T / 2
    index = torch.einsum("ih,ihj->ij", module.index_weights(fixed), products.relu())
    seen = best(index, torch.ones(n, n, dtype=torch.bool).tril(), 6)
    k, v = module.kv(x).chunk(2, 1)
    weights = softmax(module.q(x).view(n, 2, 8).transpose(0, 1) @ k.T / 8**0.5, seen)
    target = weights.detach().mean(0)[seen]
    divergence = (target * (target.log() - softmax(index, seen)[seen].log())).sum()
    return module.out((weights @ v).transpose(0, 1).flatten(1)), divergence


CASES = {
    "moba": (dense_moba, "MoBA", {"heads": 2, "block": 4, "picks": 2}),
    "nsa": (dense_nsa, "NSA", {"heads": 4, "kv_heads": 2, "block": 4, "picks": 2, "window": 5}),
    "deepseek_sparse": (
        dense_deepseek,
        "SparseAttention",
        {"heads": 2, "picks": 6, "index_heads": 16, "index_dim": 4},
    ),
}


@pytest.mark.parametrize("documents", DOCUMENTS)
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients(name, documents):
    (dense, class_name, sizes), lengths = CASES[name], DOCUMENTS[documents]
    module = example(name, class_name, WIDTH, **sizes)
    x = torch.randn(2, sum(lengths[0]), WIDTH, requires_grad=True)
    ids = torch.stack([(torch.arange(len(row)) % 2).repeat_interleave(torch.tensor(row)) for row in lengths])
    got = module(x, ids if documents == "packed" else None)
    parts = [dense(module, part) for row, each in zip(x, lengths, strict=True) for part in row.split(each)]
    outs, losses = zip(*parts, strict=True)
    expected = torch.cat(outs).view_as(x), sum(losses) / ids.numel()
    results = [
        (out, loss, torch.autograd.grad(out.sin().mean() * 10 + loss, [x, *module.parameters()]))
        for out, loss in (got if isinstance(got, tuple) else (got, 0.0), expected)
    ]
    assert_close(*results)
    assert documents == "short" or all(grad.any() for grad in results[0][2])


class DenseLayer(nn.Module):
    """Stands in a built model for a compiled layer."""

    def __init__(self, compiled, picks):
        super().__init__()
        self.layer, self.pattern, self.picks = compiled.layer, compiled.pattern, picks

    def forward(self, q, k, v, **unused):
        return scaled_dot_product_attention(q, k, v, moba_mask(q, k, 4, self.picks))


def losses_of(model):
    """Each sequence is its first half twice, so the second can be learned only from far back."""
    generator, losses = torch.Generator().manual_seed(0), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(48):
        tokens = torch.randint(8, (16, 16), generator=generator).repeat(1, 2)
        loss = cross_entropy(model(tokens)[:, 15:-1].mT, tokens[:, 16:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_a_model_trained_with_top_follows_the_loss_of_its_dense_twin():
    blocks = attnspec.build("chunked(4) | top(2, block=4)", 32, 2, d_ff=32, backend="blocksparse")
    # In float32 a near tie may fall the other way, and the two runs then part.
    model = nn.Sequential(nn.Embedding(8, 32), blocks, nn.Linear(32, 8)).double()
    twin, blind = copy.deepcopy(model), copy.deepcopy(model)
    for other, picks in (twin, 2), (blind, 0):
        other[1].stack[0] = DenseLayer(blocks.stack[0], picks)
    losses = losses_of(model)
    assert_close(losses, losses_of(twin), rtol=1e-6, atol=0)
    assert losses[-8:].mean() < losses_of(blind)[-8:].mean() / 2
