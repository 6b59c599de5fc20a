"""`with score` on every backend, against the same expression in plain torch."""

import math
from types import SimpleNamespace

import pytest
import torch

import attnspec
from attnspec.backends import score as binding
from attnspec.compiler.planner import build as planner

ROWS, HEADS, KV_HEADS, N = 2, 4, 2, 77
INPUTS = "input t, g, x\n"


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def integers(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high))


# In each meaning, i and j are positions, and s and u the two slots.
SCORES = {
    "qk + t[h, clamp(i - j, 0, 15)]": (
        {"t": draw(HEADS, 16)},
        lambda p: p.qk + p.t[p.h, (p.i - p.j).clamp(0, 15)],
    ),
    "qk + g[b, h, i] - g[b, h, j]": (
        {"g": draw(ROWS, KV_HEADS, N)},
        lambda p: p.qk + p.g[p.b, p.h // 2, p.s] - p.g[p.b, p.h // 2, p.u],
    ),
    "qk * log(i + 2) / 3 + t[b, h, i, j]": (
        {"t": draw(1, HEADS, N, N).mT},
        lambda p: p.qk * (p.i + 2).double().log() / 3 + p.t[0, p.h, p.s, p.u],
    ),
    "qk + t[i, j] * t[j, i]": ({"t": draw(N, N)}, lambda p: p.qk + p.t[p.s, p.u] * p.t[p.u, p.s]),
    "qk - t[h] * (i - j) * 2 ** -(h + 3)": (
        {"t": draw(HEADS)},
        lambda p: p.qk - p.t[p.h] * (p.i - p.j) * 2.0 ** -(p.h + 3),
    ),
    "tanh(qk * g[j]) + sigmoid(t[b, i * j % 7]) - exp(-qk ** 2)": (
        {"g": draw(ROWS, N), "t": draw(ROWS, 7)},
        lambda p: (p.qk * p.g[p.b, p.u]).tanh() + p.t[p.b, p.i * p.j % 7].sigmoid() - (-(p.qk**2)).exp(),
    ),
    "erf(qk * g[j]) + log2(i + 1) * erf(qk / 9) + t[ilog2(abs(i - j) * 2**30 + 1) % 7]": (
        {"g": draw(ROWS, N), "t": draw(7)},
        lambda p: (
            (p.qk * p.g[p.b, p.u]).erf()
            + (p.i + 1).double().log2() * (p.qk / 9).erf()
            + p.t[(torch.frexp((p.i - p.j).abs().double() * 2**30 + 1).exponent.long() - 1) % 7]
        ),
    ),
    "sqrt(abs(qk) + 1) ** t[x[i, j]] / (2 + clamp(g[i], -1, 1))": (
        {"t": draw(9), "x": integers(9, N, N).to(torch.uint8), "g": draw(1, N)},
        lambda p: (p.qk.abs() + 1).sqrt() ** p.t[p.x[p.s, p.u].long()] / (2 + p.g[0, p.s].clamp(-1, 1)),
    ),
    "qk + t[0] * log(1 + abs(x[i] - x[j])) if (j - i) // 3 % 4 != 1 else -inf": (
        {"t": draw(1), "x": integers(10**4, ROWS, N) + 10**15},
        lambda p: (p.qk + p.t[0] * (p.x[p.b, p.s] - p.x[p.b, p.u]).abs().double().log1p()).where(
            (p.j - p.i) // 3 % 4 != 1, -math.inf
        ),
    ),
    "log(g[j]) if g[j] > 0.1 and not h in (1, 2) else qk": (
        {"g": draw(ROWS, N)},
        lambda p: torch.where(
            (p.g[p.b, p.u] > 0.1) & (p.h % 3 == 0), p.g[p.b, p.u].clamp(min=0.1).log(), p.qk
        ),
    ),
    "t[j // 8] + x[b, h, j]": (
        {"t": draw(10), "x": integers(2, ROWS, HEADS, N).bool()},
        lambda p: p.t[p.j // 8] + p.x[p.b, p.h, p.u] + 0 * p.qk,
    ),
}
REAL = torch.rand(ROWS, N, generator=torch.Generator().manual_seed(0)) < 0.9
DOCUMENTS = torch.arange(N)[None] // 50


def in_plain_torch(pattern, meaning, q, k, v, inputs, arrays):
    positions = attnspec.prepare(**arrays).positions(ROWS, N).expand(ROWS, N).clamp(min=0)
    masks = [
        [
            attnspec.mask(pattern, N, h, **{name: x.expand(ROWS, N)[b] for name, x in arrays.items()})
            for h in range(HEADS)
        ]
        for b in range(ROWS)
    ]
    seen = torch.stack([torch.stack([*map(torch.from_numpy, row)]) for row in masks])
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    b, h, s, u = torch.meshgrid(*map(torch.arange, (ROWS, HEADS, N, N)), indexing="ij")
    pairs = SimpleNamespace(
        qk=q @ k.mT / 8**0.5, b=b, h=h, s=s, u=u, i=positions[b, s], j=positions[b, u], **inputs
    )
    scores = meaning(pairs).where(seen, -math.inf)
    unseen = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(unseen, 0).softmax(-1).masked_fill(unseen, 0) @ v


def with_gradients(attend, inputs, device="cpu", dtype=torch.float32):
    q, k, v, grad = draw(ROWS, HEADS, N, 8), *draw(2, ROWS, KV_HEADS, N, 8), draw(1, ROWS, HEADS, N, 8)[0]
    q, k, v = (x.to(device, dtype, copy=True).requires_grad_() for x in (q, k, v))
    inputs = {
        name: x.to(device, dtype, copy=True).requires_grad_() if x.is_floating_point() else x
        for name, x in inputs.items()
    }
    out = attend(q, k, v, inputs)
    learned = [x for x in inputs.values() if x.requires_grad]
    return [x.cpu().double() for x in (out, *torch.autograd.grad(out, [q, k, v, *learned], grad.to(out)))]


@pytest.mark.parametrize(
    ("pattern", "arrays"),
    [
        ("global", {}),
        ("random(2) | local(20, dilation=2)", {"attention_mask": REAL, "document_ids": DOCUMENTS}),
    ],
    ids=["plain", "packed"],
)
@pytest.mark.parametrize("score", SCORES)
def test_values_and_gradients(target, score, pattern, arrays):
    if target.is_interpreted and arrays:
        pattern = "local(20, dilation=2)"  # scattered links take it many seconds
    (inputs, meaning), text = SCORES[score], f"{INPUTS}{pattern} with score = {score}"
    ours = with_gradients(
        lambda *qkv: target.attend(text, *qkv[:3], inputs=qkv[3], **arrays), inputs, target.device
    )
    plain = with_gradients(
        lambda *x: in_plain_torch(pattern, meaning, *x, arrays), inputs, dtype=torch.float64
    )
    for got, expected in zip(ours, plain, strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=2e-5 * max(1, expected.abs().max().item()))


@pytest.mark.parametrize("score", SCORES)
def test_the_cache_gives_one_pass(kernel, score):
    stack = attnspec.compile(f"{INPUTS}local(30) | sinks(2) with score = {score}", kernel.backend)
    inputs = {name: x.to(kernel.device) for name, x in SCORES[score][0].items()}
    q, k, v, real = (
        kernel.randn(ROWS, HEADS, N, 8),
        *kernel.randn(2, ROWS, KV_HEADS, N, 8),
        REAL.to(kernel.device),
    )
    expected = attnspec.reference(stack[0].layer, q, k, v, inputs=inputs, attention_mask=real)
    cache, outs = stack.new_cache(), []
    for new in map(slice, (0, 50, 51, 54, 76), (50, 51, 54, 76, 77)):
        step = {name: x[:, new] if "x[i]" in score and name == "x" else x for name, x in inputs.items()}
        if "t[b, h, i, j]" in score and new.start > 50:  # rows for the new queries alone
            step["t"] = inputs["t"][:, :, new, : new.stop]
        qkv = (x[:, :, new] for x in (q, k, v))
        outs.append(stack[0](*qkv, inputs=step, attention_mask=real[:, new], cache=cache))
    torch.testing.assert_close(
        torch.cat(outs, 2).cpu(), torch.from_numpy(expected).float(), atol=2e-5, rtol=0
    )


def test_a_step_is_checked_for_its_own_tokens_and_leaves_the_cache_usable(kernel):
    stack = attnspec.compile("input t; global with score = qk + t[i - j]", kernel.backend)
    cache, table, qkv = stack.new_cache(), kernel.randn(9), kernel.qkv(1, 1, 9, 8)

    def step(new, size):
        return stack[0](*(x[:, :, new] for x in qkv), inputs={"t": table[:size]}, cache=cache)

    step(slice(6), 6)
    step(slice(6, 7), 8)
    step(slice(7, 8), 8)
    with pytest.raises(attnspec.PatternError, match=r"input 't' has size 8.* at i=8, j=0"):
        step(slice(8, 9), 8)
    torch.testing.assert_close(step(slice(8, 9), 9), stack[0](*qkv, inputs={"t": table})[:, :, 8:])


@pytest.mark.parametrize("pattern", ["global", "random(3)"])
def test_minus_infinity_hides_a_pair_whatever_its_value(target, pattern):
    q, k, v = target.qkv(1, 1, 40, 8, grad=True)
    weight = torch.ones(1, 40, device=target.device).index_fill(
        1, torch.tensor([0, 7], device=target.device), 0
    )
    text, values = (
        f"input t; {pattern} with score = qk + log(t[j])",
        v.where(weight[0, :, None] > 0, math.nan),
    )
    out, lse = target.attend(text, q, k, values, inputs={"t": weight.requires_grad_()}, return_lse=True)
    hidden = target.attend(f"{pattern} & where(j not in (0, 7))", q, k, v)
    torch.testing.assert_close(out, hidden)
    assert lse[0, 0, 0] == -math.inf
    *grads, of_weight = torch.autograd.grad(out.square().sum(), [q, k, v, weight])
    torch.testing.assert_close(
        grads, torch.autograd.grad(hidden.square().sum(), [q, k, v]), atol=1e-4, rtol=0
    )
    assert of_weight.isfinite().all() and of_weight[0, 7] == 0


@pytest.mark.parametrize(
    ("score", "plain"),
    [
        ("(i - j) / 41 // 1 * 9", "(i - j) // 41 * 9"),
        ("log(exp(88.6 - j % 2))", "-(j % 2)"),
    ],
)
def test_at_the_edges_of_float32(target, score, plain):
    qkv = target.qkv(1, 1, 45, 8)
    results = (target.attend(f"global with score = {each}", *qkv) for each in (score, plain))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_the_references_weights_add_up_to_one_beside_huge_scores():
    ones = torch.ones(1, 1, 40, 4)
    assert abs(attnspec.reference("global with score = qk - 1e20", ones, ones, ones) - 1).max() < 1e-12


def test_what_no_seen_pair_reads_reaches_nothing(target):
    q, k, v = target.qkv(1, 1, 40, 8, grad=True)
    real, bias = torch.arange(40)[None] >= 3, target.randn(40, 40, grad=True)
    seen = torch.from_numpy(attnspec.mask("local(5)", 40, attention_mask=real)).to(target.device)

    def results(filler):
        inputs = {"t": bias.where(seen, filler)}
        text = "input t; local(5) with score = qk * exp(t[i, j])"
        out = target.attend(text, q, k, v, inputs=inputs, attention_mask=real)
        return out, *torch.autograd.grad(out.square().sum(), [q, k, v, inputs["t"]])

    torch.testing.assert_close(results(math.nan), results(0.0))


@pytest.mark.parametrize(
    "table_dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_a_table_has_its_own_dtype(kernel, table_dtype):
    if kernel.is_interpreted and table_dtype == torch.bfloat16:
        pytest.skip("the interpreter computes bfloat16 wrongly")
    q, k, v = kernel.qkv(1, 2, 40, 8, dtype=torch.float16)
    table, text = (
        kernel.randn(2, 40, dtype=table_dtype, grad=True),
        "input t; global with score = qk + t[h, i - j]",
    )
    out = kernel.attend(text, q, k, v, inputs={"t": table})
    expected = torch.from_numpy(attnspec.reference(text, q, k, v, inputs={"t": table}))
    torch.testing.assert_close(out.cpu(), expected.half(), atol=4e-3, rtol=0)
    assert torch.autograd.grad(out.sum(), table)[0].dtype == table_dtype


@pytest.mark.parametrize(
    ("score", "inputs", "message"),
    [
        ("t[h, i - j]", {"t": draw(2, 8)}, r"axis 1 of input 't' has size 8\) in `i - j` at i=8, j=0"),
        ("t[h, j - i]", {"t": draw(2, 99)}, r"axis 1 of input 't' has size 99\) in `j - i` at i=1, j=0"),
        (
            "t[x[i, j]]",
            {"t": draw(5), "x": torch.full((20, 20), -1).tril(-9)},
            r"'t' .* in `x\[i, j\]` at i=9, j=0",
        ),
        ("t[x[j]]", {"t": draw(5), "x": torch.arange(20)[None]}, r"'t' has size 5\) in `x\[j\]` at i=5, j=5"),
        ("t[x[j]]", {"t": draw(5), "x": draw(1, 20)}, r"index `x\[j\]`.*floating|floating.*index `x\[j\]`"),
        ("t[h, 0]", {"t": draw(2)}, r"input 't' has shape \(2,\); expected 2 axes"),
        ("t[h, 0]", {"t": draw(3, 1)}, "index `h` reads axis 0 of size 3"),
        ("t[b, h, j]", {"t": draw(1, 2, 19)}, "index `j` reads axis 2 of size 19"),
        ("qk + 8 // (i - j)", {}, "division by zero in `8 // \\(i - j\\)`"),
        ("t[h]", {}, r"missing inputs \['t'\]"),
    ],
)
def test_errors_name_the_input_and_the_index(target, score, inputs, message):
    inputs = {name: x.to(target.device) for name, x in inputs.items()}
    with pytest.raises(ValueError, match=message):
        target.attend(f"{INPUTS}local(10) with score = {score}", *target.qkv(1, 2, 20, 8), inputs=inputs)


@pytest.mark.parametrize(
    "score", ["t[x[b]]", "t[i - j + b]", "t[i - j + 1] if b == 1 else 0", "qk + j // (1 - b)"]
)
def test_rows_that_share_a_plan_are_each_checked(target, score):
    text, inputs = f"{INPUTS}global with score = {score}", {"t": target.randn(8), "x": torch.tensor([0, 8])}
    target.attend(text, *target.qkv(1, 1, 8, 8), inputs=inputs | {"x": inputs["x"][:1]})
    message = "at i=" if target.backend == "reference" else r"h=0, b=1(, where it is 8)?$"
    with pytest.raises(attnspec.PatternError, match=message):
        target.attend(text, *target.qkv(2, 1, 8, 8), inputs=inputs)


def test_a_row_past_any_position_is_checked(kernel):
    with pytest.raises(attnspec.PatternError, match="where it is 1500"):
        kernel.attend(
            "input t; global with score = t[b + 0]",
            *kernel.qkv(1501, 1, 1, 8),
            inputs={"t": kernel.randn(1500)},
        )


def test_an_empty_table_that_no_pair_needs_has_an_empty_gradient(target):
    qkv, table = target.qkv(1, 2, 40, 8), target.randn(2, 0, grad=True)
    out = target.attend(
        "input t; global with score = qk + (t[h, j - 40] if j >= 40 else 0)", *qkv, inputs={"t": table}
    )
    torch.testing.assert_close(out, target.attend("global", *qkv))
    assert torch.autograd.grad(out.sum(), table)[0].shape == (2, 0)


@pytest.mark.parametrize("score", ["qk + x[i] - x[j]", "x[i] + qk - x[j]", "qk - x[j] + x[i]"])
def test_large_biases_cancel_first(target, score):
    qkv, times = target.qkv(1, 1, 9, 8), {"x": 10**18 + torch.arange(9)[None]}
    out = target.attend(f"input x; global with score = {score}", *qkv, inputs=times)
    torch.testing.assert_close(out, target.attend("global with score = qk + (i - j)", *qkv))


def test_an_index_matters_only_where_a_pair_needs_it(target):
    text = f"{INPUTS}local(10) with score = qk + t[x[i, j]] + (g[i - j] if i - j < 4 and qk > -99 else 0)"
    inputs = {"t": target.randn(1), "g": target.randn(4), "x": torch.full((20, 20), 2**40).triu(1)}
    qkv = target.qkv(1, 2, 20, 8)
    expected = torch.from_numpy(attnspec.reference(text, *qkv, inputs=inputs)).float()
    torch.testing.assert_close(target.attend(text, *qkv, inputs=inputs).cpu(), expected)
    inputs["x"][5, 5] = 1
    with pytest.raises(attnspec.PatternError, match="at i=5, j=5"):
        target.attend(text, *qkv, inputs=inputs)


def test_new_values_need_no_new_plan_and_no_new_program(kernel, monkeypatch):
    text, qkv = f"{INPUTS}local(9) with score = qk + t[h, i - j] + t[h, x[i, j]]", kernel.qkv(1, 2, 20, 8)
    programs, compile_score = set(), binding.compile_score

    def recording(*arguments):
        programs.add((compiled := compile_score(*arguments)).program)
        return compiled

    monkeypatch.setattr(binding, "compile_score", recording)
    for most in (3, 9, 5):
        inputs = {"t": kernel.randn(2, 9), "x": integers(most, 20, 20)}
        kernel.attend(text, *qkv, inputs=inputs, document_ids=torch.arange(20)[None] // 12)
        monkeypatch.setattr(planner, "run_time_plan", None)
    assert len(programs) == 1


@pytest.mark.parametrize("score", [*SCORES][:6])
def test_gradients_have_the_same_bits_on_every_run(kernel, score):
    if kernel.is_interpreted:
        pytest.skip("the interpreter runs one program at a time")
    before, text = torch.get_num_threads(), f"{INPUTS}local(9) | strided(5) with score = {score}"
    torch.set_num_threads(5)
    try:
        first, *later = (
            with_gradients(
                lambda *x: kernel.attend(text, *x[:3], inputs=x[3]), SCORES[score][0], kernel.device
            )
            for _ in range(6)
        )
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(a, b) for run in later for a, b in zip(first, run, strict=True))
