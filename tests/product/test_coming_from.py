"""The recipes of docs/reference/coming-from.md equal the plain computations that they stand for."""

import re
from functools import cache

import pytest
import torch
from torch.testing import assert_close

import attnspec
from tests.product.test_docs import BLOCK, ROOT

PAGE = (ROOT / "docs/reference/coming-from.md").read_text(encoding="utf-8")
HEADS, LENGTH, DIM = 8, 24, 16
DISTANCE = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)  # from the query back to the key


def blocks(language):
    return [code for _, each, code in BLOCK.findall(PAGE) if each == language]


def recipes(start):
    """Returns the code in the last cell of the table row that starts so."""
    (row,) = (line for line in PAGE.splitlines() if line.startswith(f"| {start}"))
    return re.findall(r"`(.+?)`", row.split(" | ")[-1])


def random_qkv():
    return torch.randn(3, 2, HEADS, LENGTH, DIM, dtype=torch.float64)


def softmax_attention(scores, v):
    return scores.softmax(-1) @ v


@cache
def score_mods():
    (text,) = blocks("attn")
    return attnspec.compile(text)


def graph_inputs():
    floats = {"by_distance": (8191,), "by_head": (HEADS,), "spatial": (HEADS, 5), "edge": (HEADS, 3, 4)}
    pairs = 2, LENGTH, LENGTH
    return {name: torch.randn(shape, dtype=torch.float64) for name, shape in floats.items()} | {
        "hops": torch.randint(5, pairs),
        "kind": torch.randint(4, (*pairs, 3)),
        "steps": torch.randint(4, pairs),
    }


def edge_encoding(x):
    weights = x["edge"][:, torch.arange(3), x["kind"]].transpose(0, 1)  # (batch, heads, queries, keys, steps)
    steps = x["steps"][:, None]
    return (weights * (torch.arange(3) < steps[..., None])).sum(-1) / steps.clamp(min=1)


PLAIN_SCORES = {
    "ALiBi": lambda qk, x: qk - DISTANCE * 0.5 ** torch.arange(1.0, HEADS + 1)[:, None, None],
    "soft-capping": lambda qk, x: 30 * torch.tanh(qk / 30),
    "Sandwich": lambda qk, x: qk + x["by_distance"][DISTANCE + 4095] * x["by_head"][:, None, None],
    "ReLU": lambda qk, x: qk.relu().log1p(),
    "GELU": lambda qk, x: torch.nn.functional.gelu(qk).log1p(),
    "spatial encoding": lambda qk, x: qk + x["spatial"][:, x["hops"]].transpose(0, 1),
    "edge encoding": lambda qk, x: qk + edge_encoding(x),
}


@pytest.mark.parametrize(("number", "name"), [*enumerate(PLAIN_SCORES)])
def test_score_mods(number, name):
    assert len(score_mods()) == len(PLAIN_SCORES)
    (q, k, v), inputs = random_qkv(), graph_inputs()
    expected = softmax_attention(PLAIN_SCORES[name](q @ k.mT * DIM**-0.5, inputs), v)
    assert_close(score_mods()[number](q, k, v, inputs=inputs), expected)


@pytest.mark.parametrize("causal", [False, True])
def test_relu_attention(causal):
    (code,) = (code for code in blocks("python") if "def relu_attention" in code)
    if causal:  # as its comment says
        code = code.replace("bidirectional; ", "").replace("v.sum(2, keepdim=True)", code.split()[-1])
    names = {"attnspec": attnspec}
    exec(code, names)
    qkv = random_qkv().requires_grad_()
    q, k, v = qkv
    weights = (q @ k.mT * DIM**-0.5).relu()
    results = names["relu_attention"](q, k, v), (weights.tril() if causal else weights) @ v
    assert_close(*((out, torch.autograd.grad(out.sin().sum(), qkv)) for out in results))


@pytest.mark.parametrize(
    ("row", "seen"),
    [
        ("FlashAttention, `causal=True", (DISTANCE >= 0) & (DISTANCE <= 6)),
        ("FlashAttention, `window_size=(l, r)", (DISTANCE <= 3) & (DISTANCE >= -2)),
        ("FlashAttention, `window_size=(-1, -1)", torch.ones(LENGTH, LENGTH, dtype=torch.bool)),
        ("FlexAttention, `(q >= kv) & (q - kv <= w)", (DISTANCE >= 0) & (DISTANCE <= 6)),
        ("FlexAttention, `(q >= kv) & (q - kv < w)", (DISTANCE >= 0) & (DISTANCE < 6)),
        ("transformers, `sliding_window", (DISTANCE >= 0) & (DISTANCE < 6)),
        ("transformers, `window_size", (DISTANCE >= 0) & (DISTANCE < 6)),
        ("transformers, `attention_chunk_size", torch.block_diag(*torch.ones(6, 4, 4)).tril().bool()),
        ("transformers, `local_attention", DISTANCE.abs() <= 3),
    ],
)
def test_windows(row, seen):
    numbers = {"w": "6", "l": "3", "r": "2", "c": "4"}
    assert recipes(row)
    for recipe in recipes(row):
        text = re.sub(r"\b[wlrc]\b", lambda letter: numbers[letter[0]], recipe)
        assert_close(torch.from_numpy(attnspec.mask(text, LENGTH)), seen)


def test_slopes_of_alibi():
    (q, k, v), slopes = random_qkv(), torch.rand(HEADS, dtype=torch.float64)
    text = f"bidirectional; input slopes; global {recipes('`alibi_slopes`')[1]}"
    expected = softmax_attention(q @ k.mT * DIM**-0.5 - slopes[:, None, None] * DISTANCE.abs(), v)
    assert_close(attnspec.attention(q, k, v, text, inputs={"slopes": slopes}), expected)


@pytest.mark.parametrize("kind", ["floats", "booleans"])
def test_masks_of_sdpa(kind):
    q, k, v = random_qkv()
    mask = torch.randn(2, 1, LENGTH, LENGTH, dtype=torch.float64)
    if kind == "floats":
        (recipe,) = recipes("`attn_mask` of floats")
        recipe = f"global {recipe}"
    else:
        (recipe,) = recipes("`attn_mask`, any other")
        mask = mask > 0
    out = attnspec.attention(q, k, v, f"bidirectional; input mask; {recipe}", inputs={"mask": mask})
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v, mask))


def test_is_causal_with_fewer_queries():
    q, k, v = random_qkv()
    expected = torch.nn.functional.scaled_dot_product_attention(q[:, :, :9], k, v, is_causal=True)
    assert_close(attnspec.attention(q[:, :, :9], k, v, recipes("`is_causal`")[-1]), expected)
