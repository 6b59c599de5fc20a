"""Rows that an additive mask covers whole, under each of torch's ways to differentiate a call."""

import pytest
import torch
from hypothesis import given, settings

import attnspec
from attnspec import op, testing
from attnspec.runtime.call import Keywords, read_call
from tests.analysis.gradients import reference_gradients
from tests.backends.test_huge_scores import (
    BIASED,
    LENGTH,
    LOWEST,
    additive_mask,
    assert_same,
    exact_qkv,
    plain,
    with_gradients,
)

CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = attnspec.compile(BIASED.format("global") + ", sink_logits")[0]

    def forward(self, q, k, v, bias, sinks):
        return self.layer(q, k, v, inputs={"m": bias}, sink_logits=sinks, return_lse=True)


def as_programs_of_0_2_call_it(q, k, v, bias, sinks):
    call = read_call(Masked().layer.pattern, "auto", q, k, v, Keywords(inputs={"m": bias}, sink_logits=sinks))
    return op.attention(*op.Arguments.of(call)[: op.Arguments._fields.index("query_document_ids") + 1])


def mapped(q, k, v, bias, sinks):
    results = torch.func.vmap(Masked(), (0, None, None, None, None))(q[None], k, v, bias, sinks)
    return [x[0] for x in results]


@pytest.mark.parametrize("way", ["compiled", "exported", "exported by 0.2", "vmap"])
def test_gradients(way):
    tensors = *exact_qkv(), additive_mask(LOWEST), torch.tensor([LOWEST, 0.5])
    torch.compiler.reset()
    make = {
        "compiled": lambda: torch.compile(Masked(), backend="aot_eager", fullgraph=True),
        "exported": lambda: torch.export.export(Masked(), tensors).module(),
        "exported by 0.2": lambda: as_programs_of_0_2_call_it,
        "vmap": lambda: mapped,
    }[way]
    assert_same(with_gradients(make(), tensors), with_gradients(lambda *x: plain(CAUSAL, *x), tensors))


def test_the_gradient_of_a_merged_log_sum_exp_is_shared_among_the_parts():
    lses = torch.full((4, 3), -1e9, requires_grad=True)
    _, lse = attnspec.merge(torch.randn(4, 3, 8), lses)
    assert_same(torch.autograd.grad(lse.sum(), lses)[0], torch.full((4, 3), 0.25))


def test_the_references_own_gradients():
    tensors = *exact_qkv(torch.float64), additive_mask(LOWEST), torch.tensor([LOWEST, 0.5])
    leaves = [x.double().requires_grad_() for x in tensors]
    out, lse = plain(CAUSAL, *leaves, score_dtype=torch.float64)
    grads = torch.randn_like(out), torch.randn_like(lse)
    keywords = {"inputs": {"m": tensors[3]}, "sink_logits": tensors[4]}
    got = reference_gradients(Masked().layer.layer, *tensors[:3], *grads, **keywords)
    got = [torch.from_numpy(x) for x in (got.q, got.k, got.v, got.inputs["m"], got.sink_logits)]
    assert_same(got, [*torch.autograd.grad((out, lse), leaves, grads)], torch.float64)


@settings(max_examples=15)
@given(testing.patterns(inputs=False, options=False, grids=False))
def test_a_constant_score_may_be_any_size(text):
    """Every pass of any plan then weighs its keys alike, as it does for a score of 0."""
    tensors = exact_qkv()
    for backend in "auto", "blocksparse", "reference":
        layers = [attnspec.compile(f"{text} with score = {x}", backend)[0] for x in ("0", "-1e9", "-1e30")]
        small, *huge = (with_gradients(lambda *x, layer=layer: [layer(*x)], tensors) for layer in layers)
        assert_same(huge, [small, small])
