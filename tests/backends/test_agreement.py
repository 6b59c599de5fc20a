"""Every backend equals the reference, on random patterns and shapes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import attnspec
from attnspec import testing
from attnspec.compiler import ir
from attnspec.testing.checks import CHECKS, can_move, check_case
from attnspec.testing.subject import SampleCall
from tests.analysis.gradients import reference_gradients
from tests.modes import examples

DTYPES = ("float32", "float16", "bfloat16", "float64")


def test_random_patterns(kernel):
    dtypes = [name for name in DTYPES if kernel.takes(getattr(torch, name))]
    # The interpreter is slow to run a case, and a GPU to compile for one.
    count = {"triton": 15, "blocksparse": 40, "cpu": 120}[kernel.backend]
    small = {"max_length": 34, "max_batch": 2, "heads": [(1, 1), (2, 1)]}
    sizes = small if kernel.is_interpreted else {"max_length": 150}

    @settings(max_examples=examples(count))
    @given(testing.patterns(), testing.cases(**sizes, dtypes=dtypes, dropout=True, trees=True))
    def agrees(text, case):
        check_case(kernel.backend, text, case, checks=("mask", "values", "gradients"), device=kernel.device)

    agrees()


def test_random_scores_and_indexed_inputs(kernel):
    """With the laws, so also through a cache, but for the slow interpreter."""
    dtypes = [name for name in DTYPES if kernel.takes(getattr(torch, name))]
    count = {"triton": 8, "blocksparse": 30, "cpu": 70}[kernel.backend]
    small = {"max_length": 20, "max_batch": 2, "heads": [(1, 1), (2, 1)], "head_dims": [(16, 16), (24, 7)]}
    checks = ("values", "gradients") if kernel.is_interpreted else CHECKS
    texts = testing.patterns(indexed=True, scores=True, max_terms=2)

    @settings(max_examples=examples(count))
    @given(
        texts,
        testing.cases(**small if kernel.is_interpreted else {}, dtypes=dtypes, dropout=True, trees=True),
    )
    def agrees(text, case):
        check_case(kernel.backend, text, case, checks=checks, device=kernel.device)

    agrees()


@st.composite
def two_sequences(draw, switches=None, **sizes):
    """A layer, of a cross file or not, and a case whose queries mostly have a mask or ids of their own."""
    cross, scores = draw(st.booleans()), draw(st.booleans())
    switches = {"indexed": scores, "scores": scores, "max_terms": 2} | (switches or {})
    layer = attnspec.parse(draw(testing.patterns(cross=cross, **switches)))[0]
    return layer, draw(testing.cases(cross=True, **sizes)).for_layer(layer)


def test_random_queries_apart_from_their_keys(kernel):
    small = {"max_length": 16, "max_batch": 2, "heads": [(2, 1)], "head_dims": [(16, 16)]}

    @settings(max_examples=examples({"triton": 3, "blocksparse": 20, "cpu": 50}[kernel.backend]))
    @given(two_sequences(**small if kernel.is_interpreted else {}, dropout=True))
    def agrees(drawn):
        checks = ("values", "gradients") if kernel.is_interpreted else CHECKS
        check_case(kernel.backend, *drawn, checks=checks, device=kernel.device)

    agrees()


SMOOTH = {"scores": False}  # so that one tolerance fits any order of summation
EXACT = {"max_length": 40, "head_dims": [(8, 5)], "dtypes": ["float64"]}
CPU = torch.device("cpu")


def attend(call, *tensors, **keywords):
    keywords = call.keywords(CPU) | keywords
    return attnspec.attention(*tensors or (call.q, call.k, call.v), call.layer, return_lse=True, **keywords)


@settings(max_examples=examples(40))
@given(two_sequences(SMOOTH, **EXACT))
def test_varlen_equals_the_keyword_form(drawn):
    """On the first row's documents end to end, with the sequences that have no queries or no keys."""
    layer, case = drawn
    assume(case.is_apart(layer))
    call = SampleCall.of(layer, case)
    _, *sides = zip(*(pair for pair in case.document_slots(layer) if pair.row == 0), strict=True)
    queries, keys = map(np.concatenate, sides)
    packed = call.at(slice(1), keys, queries).with_masks_only() if len(keys) else None
    assume(packed and can_move(call) and can_move(packed))
    # With as many queries as keys, an axis under `i` alone is taken for the queries' own.
    assume(layer.cross or len(queries) != len(keys) or all({"i"} not in x for x in layer.input_axes.values()))
    starts = (np.cumsum([0, *map(len, side)]) for side in sides)
    tensors = (x[0].transpose(0, 1) for x in (packed.q, packed.k, packed.v))
    got = attnspec.varlen(*tensors, layer, *starts, return_lse=True, **packed.keywords(CPU))
    torch.testing.assert_close(got, tuple(x[0][:, queries].transpose(0, 1) for x in attend(call)))


@settings(max_examples=examples(25))
@given(two_sequences(SMOOTH | {"ahead": False}, **EXACT), st.integers(0, 20))
def test_keys_split_in_two_merge_to_the_whole(drawn, cut):
    call = SampleCall.of(*drawn)
    layer, leaves = call.layer, [x.requires_grad_() for x in (call.q, call.k, call.v)]
    early, late = (ir.And((layer.pattern, ir.Compare(op, ir.KEY, ir.Const(cut)))) for op in ("<", ">="))
    no_sink = replace(layer, pattern=late, options=replace(layer.options, sink_logits=False))
    parts = replace(call, layer=replace(layer, pattern=early)), replace(call, layer=no_sink, sink_logits=None)
    results = []
    for out, lse in attnspec.merge(*zip(*map(attend, parts), strict=True)), attend(call):
        loss = out.sin().sum() + lse.where(lse.isfinite(), 0).sin().sum()
        results.append((out, lse, torch.autograd.grad(loss, leaves)))
    torch.testing.assert_close(*results)


@settings(max_examples=examples(25))
@given(two_sequences(SMOOTH | {"indexed": False, "inputs": False}, **EXACT))
def test_per_sample_gradients_are_the_rows_of_the_batchs(drawn):
    call = SampleCall.of(*drawn)
    arrays = {name: x for name, x in call.keywords(CPU).items() if name != "sink_logits"}

    def loss(tensors, arrays):
        return attend(call.with_masks_only(), *tensors, **arrays)[0].sin().sum()

    def of_one(tensors, arrays):
        return loss([x[None] for x in tensors], {name: x[None] for name, x in arrays.items()})

    got = torch.func.vmap(torch.func.grad(of_one))((call.q, call.k, call.v), arrays)
    leaves = [x.requires_grad_() for x in (call.q, call.k, call.v)]
    torch.testing.assert_close(got, torch.autograd.grad(loss(leaves, arrays), leaves))


@pytest.mark.parametrize(
    "text",
    [
        "global",
        "local(200) | sinks(4) with alibi, sink_logits",
        "bidirectional; local(64) | global_tokens(3) with softcap=20",
        "local(32) | strided(32)",
        "fixed(64, 4)",
        "local(40) | random(2, block=32) | random(3)",
        "where((i * j) % 7 == 0)",
    ],
)
def test_inputs_that_span_many_tiles(kernel, text):
    if kernel.is_interpreted:
        pytest.skip("the interpreter's tiles are small, so short inputs span many")
    kernel.check(text, length=1300, heads=2, head_dim=64, value_dim=64, documents=((0, 1100),))


def test_the_reference_is_attention_as_torch_computes_it():
    q, k, v = torch.randn(3, 2, 4, 30, 8, dtype=torch.float64)
    mask = torch.from_numpy(attnspec.mask("local(5) | strided(7)", 30))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k[:, :2], v[:, :2], mask, enable_gqa=True)
    np.testing.assert_allclose(
        attnspec.reference("local(5) | strided(7)", q, k[:, :2], v[:, :2]), expected, atol=1e-13
    )


def test_the_score_is_scaled_then_capped_then_biased_and_the_sink_joins_once():
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 12, 6, 4))
    sinks = np.linspace(-1, 1, 12)
    slopes = 2.0 ** -np.array([1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5])
    scores = 2 * np.tanh(q @ k.mT * 0.7 / 2) - slopes[:, None, None] * np.abs(
        np.arange(6)[:, None] - np.arange(6)
    )
    total = np.exp(scores).sum(-1) + np.exp(sinks)[:, None]
    text = "bidirectional; global with scale=0.7, softcap=2, alibi, sink_logits"
    out, lse = attnspec.reference(text, q, k, v, sink_logits=sinks, return_lse=True)
    np.testing.assert_allclose(out, np.exp(scores) @ v / total[..., None], atol=1e-13)
    np.testing.assert_allclose(lse, np.log(total), atol=1e-13)


def test_the_reference_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    text = """
        input t
        def mixed(x, y) = abs(x) ** y / sqrt(2 + tanh(y)) - min(exp(x), y) + max(log(1 + x * x), y) % 0.7
        local(3) | sinks(1) with softcap=2, alibi, score = (mixed(qk, t[h, j]) if i % 4 else sigmoid(t[0, i]))
    """
    arrays = [rng.normal(size=shape) for shape in ((2, 4, 5, 3), (2, 2, 6, 3), (2, 2, 6, 2), (4,), (2, 6))]
    grad_out, grad_lse = rng.normal(size=(2, 4, 5, 2)), rng.normal(size=(2, 4, 5))
    keywords = {"attention_mask": [[1] * 6, [0, 0, 1, 1, 1, 1]], "dropout_p": 0.3, "dropout_seed": 5}

    def loss(q, k, v, sinks, t):
        more = {"sink_logits": sinks, "inputs": {"t": t}}
        out, lse = attnspec.reference(text, q, k, v, return_lse=True, **more, **keywords)
        return (out * grad_out).sum() + (lse * grad_lse).sum()

    more = {"sink_logits": arrays[3], "inputs": {"t": arrays[4]}}
    grads = reference_gradients(text, *arrays[:3], grad_out, grad_lse, **more, **keywords)
    for which, grad in enumerate([grads.q, grads.k, grads.v, grads.sink_logits, grads.inputs["t"]]):
        for _ in range(5):
            step = 1e-6 * rng.normal(size=grad.shape)
            up, down = (
                [x + sign * step if at == which else x for at, x in enumerate(arrays)] for sign in (1, -1)
            )
            assert (loss(*up) - loss(*down)) / 2 == pytest.approx((grad * step).sum(), rel=1e-5, abs=1e-13)


def test_the_reference_on_sampled_rows():
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 2, 20, 4))
    keywords = {"attention_mask": np.arange(20) >= np.array([[0], [5]])}
    whole = attnspec.reference("local(4) with alibi", q, k, v, **keywords)
    sampled = attnspec.reference("local(4) with alibi", q, k, v, rows=[19, 3, 7, 3], **keywords)
    np.testing.assert_allclose(sampled, whole[:, :, [19, 3, 7, 3]], atol=1e-14)
