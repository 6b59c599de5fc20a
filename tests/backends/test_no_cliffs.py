"""Patterns with no built-in: stencils, splits by the query's value, and the searches of a decoding step."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import attnspec
from attnspec.compiler.decode import Searched
from attnspec.compiler.plan import Stencil
from attnspec.compiler.planner import residue
from attnspec.runtime.cache import decode
from tests.compiler.coverage import plan_of
from tests.lengths import as_if_long

N = 210
_RNG = np.random.default_rng(0)
INPUTS = {
    "ok": _RNG.random(N) < 0.4,
    "few": _RNG.random((2, 2, N)) < 0.12,
    "mark": _RNG.random((2, N)) < 0.1,
    "y": _RNG.integers(-9, 9, (2, N)),
    "x": _RNG.integers(0, 14, (2, N)),
    "picks": _RNG.integers(-1, N, (N, 3)),
    "keep": _RNG.random((2, 27, 27)) < 0.3,
    "w": np.array([5, 70], np.int16),
}
DISC = "where((y[i] - y[j]) ** 2 + (x[i] - x[j]) ** 2 <= 20)"
STENCILS = [
    "input ok; where(ok[abs(i - j)]) with alibi",
    "input few, mark; where(mark[j] or few[b, h, i - j])",
    "input ok, picks; bidirectional; ~where(ok[abs(i - j)]) | links(picks)",
    f"input y, x; bidirectional; {DISC}",
    f"bidirectional; grid y=10, x=13 from 2; {DISC} | sinks(2)",
    f"where(i - j in {tuple(3 * d + d * d // 9 * 3 for d in range(20))})",
]
BY_VALUE = ["where(j % (1 + i // 32) == 0) | sinks(2)", "local(90) & where((i - j) % (2 + i // 50) == 0)"]


def inputs_of(text):
    return {name: INPUTS[name] for name in attnspec.parse(text).inputs}


@pytest.mark.parametrize("text", STENCILS + BY_VALUE)
def test_results_and_gradients(kernel, text, monkeypatch):
    if kernel.is_interpreted and text != STENCILS[3]:
        pytest.skip("the interpreter is slow")
    monkeypatch.delattr(residue.Residue, "as_bits")
    given = {
        "inputs": inputs_of(text),
        "attention_mask": np.arange(2 * N).reshape(2, N) % 17 > 0,
        "document_ids": np.arange(N)[None] // [[150], [N]],
    }
    qkv = [torch.randn(2, heads, N, 16, device=kernel.device, requires_grad=True) for heads in (2, 1, 1)]
    with as_if_long():
        out = attnspec.attention(*qkv, text, backend=kernel.backend, **given)
        weights = torch.randn_like(out)
        gradients = torch.autograd.grad(out, qkv, weights)
    exact = [x.detach().cpu().double().requires_grad_() for x in qkv]
    expected = attnspec.attention(*exact, text, backend="reference", **given)
    assert_close(out.cpu().double(), expected, atol=2e-5, rtol=0)
    for got, wanted in zip(
        gradients, torch.autograd.grad(expected, exact, weights.cpu().double()), strict=True
    ):
        assert_close(got.cpu().double(), wanted, atol=5e-5, rtol=0)


@pytest.mark.parametrize("text", [STENCILS[0], *STENCILS[3:5]])
def test_a_stencil_in_other_formats(text):
    inputs = {name: x[:1] if x.ndim == 2 else x for name, x in inputs_of(text).items()}
    assert any(isinstance(each.mask, Stencil) for each in plan_of(text, N, inputs=inputs).passes)
    expected = attnspec.mask(text, N, inputs=inputs)
    blocks = attnspec.block_mask(text, N, block=16, inputs=inputs)
    np.testing.assert_array_equal(blocks.to_dense(), expected)
    at = torch.arange(N)
    np.testing.assert_array_equal(blocks.to_flex().mask_mod(at[0], at[0], at[:, None], at), expected)
    assert attnspec.pairs(text, N, inputs=inputs) == expected.sum()


@pytest.mark.parametrize(
    "text",
    [
        "input ok; where(ok[i - j])",
        "input few; where(few[b, h, i - j])",
        "where(j % (1 + i // 256) == 0)",
        "where(j % 2 ** ilog2(max((i - j) // 128, 1)) == 0)",
        "bidirectional; grid t=16, y=64, x=64;"
        "where((t[i] - t[j]) ** 2 + (x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2 < 400)",
        "bidirectional; grid y=256, x=256; "
        + " | ".join(
            f"along(y, local(7, dilation={d})) & along(x, local(7, dilation={d}))" for d in (1, 2, 3)
        ),
    ],
    ids=range(6),
)
def test_a_long_plan_is_linear_in_the_length(text, monkeypatch):
    monkeypatch.delattr(residue.Residue, "_holds" if "256)" not in text else "as_bits")
    n = 2**16
    tables = {"ok": _RNG.random(n) < 0.5, "few": _RNG.random((1, 1, n)) < 0.01}
    assert (
        plan_of(text, n, inputs={name: tables[name] for name in attnspec.parse(text).inputs}).nbytes < 200 * n
    )


@pytest.mark.parametrize(
    "text",
    [
        "sinks(2) | local(3) | strided(11)",
        "local(9, dilation=8 + 9 * h) | random(2)",
        "where(i - j in (0, 1, 30, 77, 150) and j % 3 > 0)",
        "where((i - j) % (8 + i // 16) == 0)",
        "where((j + 1) % (9 + i // 32) == 3)",
        "input w; local(w[h]) | strided(13)",
        "input keep; where(keep[h, i // 8, j // 8]) & ~strided(5)",
        "input mark; local(2) | where(mark[i])",
    ],
)
def test_steps_search_for_their_keys(kernel, text, monkeypatch):
    if kernel.backend == "blocksparse" or kernel.is_interpreted:
        pytest.skip("it has no steps, or is too slow: the sweep has the compiled kernels")
    plans, plan_step = [], decode.plan_step
    monkeypatch.setattr(
        decode, "plan_step", lambda *arguments: plans.append(plan_step(*arguments)) or plans[-1]
    )
    q, k, v = (torch.randn(2, heads, N, 16, device=kernel.device) for heads in (2, 1, 1))
    real = torch.arange(2 * N).view(2, N) % 17 > 0
    ids = torch.arange(N)[None] // torch.tensor([[190], [N]])
    inputs = {name: torch.as_tensor(x) for name, x in inputs_of(text).items()}
    expected = attnspec.attention(
        q, k, v, text, backend="reference", attention_mask=real, document_ids=ids, inputs=inputs
    )
    with as_if_long():
        stack = attnspec.compile(text, kernel.backend)
        cache = stack.new_cache()
        for part in map(slice, (0, 180, 181, 196), (180, 181, 196, 198)):
            given = {name: x[:, part] if name == "mark" else x for name, x in inputs.items()}
            arrays = {"attention_mask": real[:, part], "document_ids": ids[:, part], "inputs": given}
            assert_close(
                stack[0](*(x[:, :, part] for x in (q, k, v)), cache=cache, **arrays), expected[:, :, part]
            )
    assert plans and all(isinstance(plan.terms[-1], Searched) for plan in plans)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int16, torch.int32, torch.int64])
def test_a_step_reads_a_large_table_where_it_lies_and_checks_its_indices(dtype, monkeypatch):
    text = "input keep; where(keep[i // 2, j // 2])"
    keep, (q, k, v) = (torch.rand(70, 70) < 0.5).to(dtype), torch.randn(3, 1, 1, 141, 8)
    expected = attnspec.attention(*(x[:, :, :140] for x in (q, k, v)), text, inputs={"keep": keep})
    stack = attnspec.compile(text, "cpu")
    cache = stack.new_cache()
    stack[0](q[:, :, :139], k[:, :, :139], v[:, :, :139], cache=cache, inputs={"keep": keep})
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "aminmax", None)
        step = stack[0](*(x[:, :, 139:140] for x in (q, k, v)), cache=cache, inputs={"keep": keep})
    assert_close(step, expected[:, :, 139:])
    with pytest.raises(attnspec.PatternError, match="out of range"):
        stack[0](*(x[:, :, 140:] for x in (q, k, v)), cache=cache, inputs={"keep": keep})


def test_ilog2_is_exact_and_refuses_what_has_no_logarithm():
    values = np.array([[1, 2, 3, 4, 2**53 - 1, 2**53, 2**62 - 1, 2**62, 2**63 - 1]])
    wanted = np.array([[int(x).bit_length() - 1 for x in values[0]]])
    text, inputs = "input x, y; local(1) & where(ilog2(x[i]) == y[j])", {"x": values, "y": wanted}
    assert attnspec.mask(text, 9, inputs=inputs).sum() == plan_of(text, 9, inputs=inputs).pairs == 9
    for make in attnspec.mask, plan_of:
        with pytest.raises(attnspec.PatternError, match="logarithm of a number below 1"):
            make("where(ilog2(i - j) < 2)", 9)
    for backend in "cpu", "reference":
        with pytest.raises(ValueError, match="ilog2 takes an integer"):
            score = "input t; global with score = qk + ilog2(t[h])"
            attnspec.attention(
                *torch.randn(3, 1, 1, 4, 8), score, backend=backend, inputs={"t": torch.ones(1)}
            )
