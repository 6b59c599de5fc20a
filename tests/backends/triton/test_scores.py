"""Generated score functions, and the gradients of their tables, against the reference."""

import numpy as np
import pytest
import torch

from attnspec.backends.reference import backend as reference_tensors
from attnspec.backends.score import bind
from attnspec.backends.triton.covering import Walk
from attnspec.testing.case import Case
from attnspec.testing.checks import check_case
from tests.backends.triton.calls import DEVICE, call, fenced_table
from tests.backends.triton.test_kernels import DOCUMENTS, EVERY_OPTION, PADDING, check, tune
from tests.modes import INTERPRETS

pytest.importorskip("triton")

from attnspec.backends.triton import arguments, generate
from attnspec.backends.triton import backend as triton
from attnspec.backends.triton.kernels import scores

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN:RuntimeWarning")

RELATIVE = "qk + t[h, clamp(i - j, 0, 5)]"
# Between them they have every instruction, with its edge cases.
EXPRESSIONS = [
    "tanh(qk * t[0, j]) + sigmoid(t[1, i]) / sqrt(abs(qk) + 1) + exp(min(qk, t[0, i])) * log(i + 2)",
    "max(qk, 0.2) % 0.7 + (t[0, j] - 1) ** (i % 4) * 0.1 + abs(t[1, i]) ** qk * 0.1"
    " + (j - j) ** (i % 2 * 1.0)",
    "qk + 0.1 * ((i - 2 * j) // (j % 3 * 2 - 3) + (j - i) % (i % 3 * 2 - 3) + (j % 3 - 1) ** (i * 9))",
    "(log(t[0, j]) if t[0, j] > 0 and not (i == 3 or j <= 2) else qk) + (1 if b < h + 1 else qk)"
    " + (i + j) / 1.0 // (j + 1)",
    "qk + (i // j if j != 0 else 0) * 0.1 + t[1, min(abs(i - 2 * j), 8)] + t[0, max(i - j, 2) % 7]",
    "erf(t[h, j // 4]) + t[1, 0] * i",
]


def scored(pattern, score, length, tables, **keywords):
    declared = ", ".join([*tables, *keywords.get("inputs", ())])
    tables = {name: x for name, x in tables.items() if f"{name}[" in score}
    return call(f"input {declared}; {pattern} with score = {score}", length, tables=tables, **keywords)


@pytest.mark.parametrize("score", EXPRESSIONS)
def test_every_instruction(score):
    check(scored("global", score, 12, {"t": fenced_table(2, 12)}, heads=(2, 1)))


def test_the_expressions_leave_out_no_instruction():
    cases = [scored("global", score, 12, {"t": fenced_table(2, 12)}, heads=(2, 1)) for score in EXPRESSIONS]
    programs = [bind(case.work, case.q, case.scoring, backward=True).program for case in cases]
    used = {each.op for program in programs for each in program.instructions}
    assert set(generate._FORMS) - used == {"cap", "first"}  # the test with every option has these


def test_integers_past_32_bits():
    stamps = 2**40 * np.arange(12)[None] + np.arange(12) % 5
    score = "qk + t[(x[i] - x[j]) // 2**39 % 7] + (x[i] * 3 + x[j]) % 5 * 0.3 + u[(x[j] + i) % 4, j % 3]"
    tables = {"t": fenced_table(7), "u": torch.randint(3, (4, 3), device=DEVICE)}
    case = scored("global", score, 12, tables, inputs={"x": stamps})
    assert bind(case.work, case.q, case.scoring).program.wide
    check(case)


def test_padding_documents_grouped_heads_fewer_queries_and_every_option(monkeypatch):
    tune(monkeypatch, 32, 32)
    tables = {"t": fenced_table(1, 6), "g": fenced_table(2, 2, 26), "p": fenced_table(2, 1, 19, 26)}
    tables["g"].masked_fill_(torch.from_numpy(PADDING == 0)[:, None].to(DEVICE), torch.nan)
    keywords = {"attention_mask": PADDING, "document_ids": DOCUMENTS, "queries": 19, "options": EVERY_OPTION}
    score = f"({RELATIVE}) * g[b, h, i] - g[b, h, j] + p[b, h, i, j]"
    check(scored("local(9)", score, 26, tables, heads=(2, 1), batch_size=2, **keywords))


@pytest.mark.parametrize(
    ("pattern", "length", "walk", "shape"),
    [
        ("global", 36, Walk.STRIDED, (32, 16)),  # the far tiles read one entry
        ("where(j % 5 < 3)", 36, Walk.GATHERED, (16, 32)),  # a diagonal has several distances
        ("where(j == i * 7 % 24 or j == i * 11 % 24)", 24, Walk.LISTED, (16, 16)),
    ],
)
def test_each_walk_with_rows_that_share_a_plan(monkeypatch, pattern, length, walk, shape):
    tune(monkeypatch, *shape, workers=1 if walk == Walk.LISTED else 4, shortest_split=2)
    tables = {"t": fenced_table(1, 6), "g": fenced_table(2, length)}
    score = f"{RELATIVE} + g[b, j] * (i % 3) + 0.1 * (j % 2) * qk - g[b, (j * 5) % 7] * (i % 4)"
    start = "bidirectional; " * (walk == Walk.LISTED)
    launches = check(scored(start + pattern, score, length, tables, batch_size=2))
    assert walk in {each.walk for each in launches}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_tables_of_every_dtype(dtype):
    kinds = torch.float16, torch.bfloat16, torch.float32, torch.float64
    tables = {name: fenced_table(9, dtype=kind) for name, kind in zip("tuvw", kinds, strict=True)}
    case = scored("global", "qk + t[i - j] + u[j % 9] + v[i % 9] * w[j % 9]", 9, tables, dtype=dtype)
    check(case, 2e-5 if dtype == torch.float32 else 5e-3)


@pytest.mark.parametrize(("axis", "stride"), [(0, 2**30 + 128), (1, 2**29 + 128)])
def test_an_offset_past_32_bits(axis, stride):
    strides = [3, 1]
    strides[axis] = stride
    far = torch.empty_strided((3, 3), strides, dtype=torch.float16, device=DEVICE).copy_(torch.randn(3, 3))
    check(scored("global", "qk + p[i, j]", 3, {"p": far}))


@pytest.mark.parametrize(
    "pattern", ["bidirectional; global", "bidirectional; where(j == i * 7 % 24 or j == 5)"]
)
def test_a_score_of_minus_infinity_hides_its_pair(monkeypatch, pattern):
    tune(monkeypatch, 32, 32)
    bias = fenced_table(24, 24)
    bias[:, 5] = bias[3] = -torch.inf
    bias[8, 5] = 0
    case = scored(pattern, "qk * t[0] + p[i, j]", 24, {"p": bias, "t": fenced_table(1)})
    case.v[:, :, 5, 2] = case.grad_out[:, :, 3] = torch.nan
    got, wanted = ([*each[:5], *each[6:]] for each in map(case.on, (triton, reference_tensors)))  # no delta
    assert got[0].isnan().any(-1).nonzero()[:, 2].tolist() == [8]
    torch.testing.assert_close(got, wanted, atol=2e-5, rtol=2e-5, equal_nan=True)


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_a_huge_bias_overflows_nothing(monkeypatch, low):
    tune(monkeypatch)
    bias = torch.zeros(20, 20, device=DEVICE)
    bias[:, :17] = low  # the last rows meet it first, and the others meet nothing else
    case = scored("global", "qk + p[i, j]", 20, {"p": bias}, dtype=torch.float16)
    got, wanted = case.on(triton), case.on(reference_tensors)
    assert all(each.isfinite().all() for each in got)
    torch.testing.assert_close(got[0][0, 0, 9], case.v[0, 0, :10].mean(0), atol=5e-3, rtol=0)
    for place in 0, 2:
        torch.testing.assert_close(got[place][:, :, 17:], wanted[place][:, :, 17:], atol=5e-3, rtol=5e-3)


def test_each_entry_of_a_gradient_has_its_own_scale():
    case = scored("global", "qk + t[h, i - j]", 8, {"t": fenced_table(3, 8)}, heads=(3, 3))
    scales = torch.tensor([1e-33, 1, 1e33], device=DEVICE)[:, None]
    case.grad_out *= scales[..., None]
    case.grad_lse *= scales
    got, wanted = (case.on(each)[-1] / scales for each in (triton, reference_tensors))
    torch.testing.assert_close(got, wanted, atol=2e-5, rtol=2e-5)


def test_a_tables_gradient_does_not_depend_on_the_order_of_programs():
    case = scored("global", RELATIVE, 12, {"t": fenced_table(1, 6)}, batch_size=4)
    first = case.on(triton)[-1]
    for name in "q", "k", "v", "grad_out", "grad_lse":
        setattr(case, name, getattr(case, name)[[2, 0, 3, 1]])
    assert torch.equal(case.on(triton)[-1], first)


def test_terms_that_all_have_one_sign_do_not_overflow():
    case = scored("bidirectional; global", "t[(i + j) % 2]", 16, {"t": torch.zeros(2, device=DEVICE)})
    case.grad_out.zero_()
    case.grad_lse.fill_(1.999)
    torch.testing.assert_close(case.on(triton)[-1].cpu(), torch.full((2,), 8 * 1.999))


def test_a_learned_table_that_the_score_only_compares_has_a_gradient_of_zeros():
    case = scored("global", "qk if t[j % 5] > 0 else 0", 5, {"t": fenced_table(5)})
    assert case.on(triton)[-1].tolist() == [0] * 5


def test_values_lengths_and_names_share_generated_functions():
    def functions(name, size, length):
        case = scored("global", f"qk * {name}[clamp(i - j, 0, 2)]", length, {name: fenced_table(size)})
        score = bind(case.work, case.q, case.scoring, backward=True)
        variant = arguments.variant(case.q, 8, case.scoring, score)
        return [getattr(scores.generated, each) for each in (variant.score, variant.gradient)]

    first = functions("t", 3, 9)
    assert first == functions("t", 3, 9) == functions("__import__", 16, 30)
    assert first[0].__name__ != first[1].__name__


@pytest.mark.skipif(not INTERPRETS, reason="compiled code has the instruction itself")
@pytest.mark.parametrize("error", [2**-11, -(2**-11)])
@pytest.mark.parametrize("cap", [0.5, 5, 50])
def test_the_tolerance_holds_at_the_worst_that_the_hardwares_tanh_may_give(monkeypatch, cap, error):
    from triton.runtime.interpreter import InterpretedFunction

    from attnspec.backends.triton.kernels import operations

    run, calls = InterpretedFunction.__call__, []

    def off_by_the_most(self, *arguments, **keywords):
        result = run(self, *arguments, **keywords)
        if self is operations.fast_tanh:
            values = result.handle.data
            signs = np.where(np.abs(values) * 2**8 % 1 < 0.5, 1, -1)  # a function of its argument
            calls.append(np.clip(values * (1 + error * signs), -1, 1, out=values))
        return result

    monkeypatch.setattr(InterpretedFunction, "__call__", off_by_the_most)
    for seed in range(3):
        case = Case(length=40, head_dim=32, dtype="float16", seed=seed)
        check_case("triton", f"global with softcap={cap}", case, checks=("values", "gradients"))
    assert calls
