"""`verify` on links that come with the call: near ties never fail it, and each planted fault does."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import attnspec
from attnspec import testing
from attnspec.backends import registry
from attnspec.backends.links import binding, top
from attnspec.runtime import plans
from attnspec.testing import Case, Difference, check_case, subject
from attnspec.testing.call_strategies import draw
from attnspec.testing.checks import _expected

MOBA = "chunked(4) | top(2, block=4)"


@pytest.fixture(autouse=True)
def _nothing_outlives_its_test():
    yield
    plans.clear()
    _expected.cache_clear()


def plant(monkeypatch, choose):
    monkeypatch.setattr(registry.load("cpu"), "top_blocks", choose)


def choosing_by(change):
    def choose(q, candidates, count):
        means, first, available = candidates
        products = q.float() @ means.repeat_interleave(q.shape[1] // means.shape[1], 1).mT
        block = torch.arange(means.shape[2]) - first[:, None, :, None]
        is_open = ((block >= 0) & (block < available[:, None, :, None])).expand_as(products)
        best = (
            change(products, q.dtype).masked_fill(~is_open, -torch.inf).argsort(stable=True, descending=True)
        )
        table = block.expand_as(products).masked_fill(~is_open, -1).gather(3, best).int()
        return torch.nn.functional.pad(table, (0, count), value=-1)[..., :count]

    return choose


def rounds_anew(products, dtype):
    """Up or down by its lowest bits and the call's shape, so that equal products stay equal."""
    sign = (products.view(torch.int32) + products.shape[2]) % 2 * 2 - 1
    return products * (1 + sign * torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_other_of_two_near_blocks_passes(monkeypatch, dtype):
    plant(monkeypatch, choosing_by(rounds_anew))
    case = Case(200, batch=2, heads=6, kv_heads=2, dtype=dtype, padding=((1, 0, 5),), seed=1)
    assert check_case("cpu", "top(5, block=2)", case) == set(testing.checks.CHECKS)
    _expected.cache_clear()
    monkeypatch.setattr(subject, "clear_near_ties", lambda *_: None)
    with pytest.raises(Difference):  # so plain draws do have near ties
        check_case("cpu", "top(5, block=2)", case, checks=["values"])


def test_few_queries_are_given_up_where_blocks_lie_densely():
    layer, case = attnspec.parse("top(1000)")[0], Case(2000, queries=60, dtype="bfloat16", seed=1)
    zeros = (
        (subject.SampleCall.of(layer, case, is_backend=is_backend).q == 0).all(-1).sum()
        for is_backend in (True, False)
    )
    assert next(zeros) < 3 < next(zeros)


def with_range(change):
    return lambda q, among, count: top.top_blocks(q, among._replace(**change(among)), count)


FAULTS = {
    "the worst block": choosing_by(lambda x, _: -x),
    "by magnitude": choosing_by(lambda x, _: x.abs()),
    "a twentieth off": choosing_by(lambda x, _: x * (1 + (x.view(torch.int32) % 2) / 20)),
    "the later of zeros": choosing_by(lambda x, _: x.where(x != 0, torch.arange(x.shape[3]) * 1e-30)),
    "the later of equals": choosing_by(lambda x, _: x + x.abs() * torch.arange(x.shape[3]) * 2e-7),
    "one block too few": with_range(lambda x: {"available": (x.available - 1).clamp(min=0)}),
    "its own block too": with_range(lambda x: {"available": (x.available + 1).clamp(max=x.means.shape[2])}),
    "another document's": with_range(lambda x: {"first": x.first * 0}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_choice_fails(monkeypatch, fault):
    plant(monkeypatch, FAULTS[fault])
    dtype = "float32" if fault == "a twentieth off" else "bfloat16"  # to which that is only a few units
    with pytest.raises(Difference, match=r"which the pattern (hides|shows)"):
        check_case("cpu", MOBA, Case(90, heads=6, kv_heads=2, dtype=dtype, documents=((0, 17),)))


def test_verify_goes_far_enough_for_a_choice_to_matter(monkeypatch):
    plant(monkeypatch, FAULTS["the worst block"])
    (failure,) = attnspec.verify("grid y=3, x=4; top(5, block=200)", ["cpu"], examples=1, seed=0).failures
    assert failure.case.length == 1201


TABLE_FAULTS = {
    "64 bits cut to 32": lambda table: table.int(),
    "negative links wrap": lambda table: table.where(table != -2, 0),
}


@pytest.mark.parametrize("fault", TABLE_FAULTS)
def test_a_wild_value_that_links_fails(monkeypatch, fault):
    right = registry.load("cpu").forward

    def forward(problem, dtype):
        scoring = problem.scoring
        tables = {name: TABLE_FAULTS[fault](table) for name, table in scoring.links.items()}
        return right(problem._replace(scoring=scoring._replace(links=tables)), dtype)

    monkeypatch.setattr(registry.load("cpu"), "forward", forward)
    with pytest.raises(Difference, match="which the pattern hides"):
        check_case("cpu", "input t; links(t)", Case(60, seed=2))


def test_the_cache_law_brings_only_new_rows(monkeypatch):
    bind = binding.has_call_rows
    monkeypatch.setattr(binding, "has_call_rows", lambda node, *rest: node.by_slot and bind(node, *rest))
    case = Case(40, batch=2)
    assert "future" in check_case("cpu", "input t; links(t)", case, checks=["values", "future"])
    with pytest.raises(ValueError, match="rows; expected at least"):
        check_case("blocksparse", "input t; links(t)", case, checks=["cache"])  # it plans every step


def test_made_up_tables():
    layer = attnspec.parse("input t; links(t, by_slot=true)")[0]
    tables = [Case(50, queries=7, seed=seed).arrays(layer)["inputs"]["t"] for seed in range(6)]
    kinds = {(table.dtype.name, table.shape[-2]) for table in tables}
    assert kinds == {(dtype, rows) for dtype in ("int32", "int64") for rows in (7, 50)}
    assert any((np.diff(np.sort(table)) == 0).any(-1).all() for table in tables)


def test_patterns_span_the_links():
    texts = draw(testing.patterns(run_time=True, max_terms=1), 100, seed=0)
    assert all(attnspec.parse(text)[0].link_terms for text in texts)
    for word in "top(", "top(h", "by_slot", "query_block=1", "random(", ") & ~":
        assert any(word in text for text in texts), word


@settings(max_examples=40)
@given(
    testing.patterns(run_time=True, max_terms=2, max_size=8),
    testing.cases(own_queries=True, dtypes=["float32", "bfloat16"], head_dims=[(16, 16), (1, 1)]),
)
def test_any_links(text, case):
    assert "values" in check_case("cpu", text, case)


def test_an_own_function_that_chooses_in_half_precision():
    def moba(q, k, v, count=2):
        slots = torch.arange(k.shape[2])
        block = slots // 4
        means = torch.stack([part.mean(2) for part in k.split(4, 2)], 3)
        is_earlier = torch.arange(means.shape[3]) < block[:, None]
        rank = (
            (q @ means).masked_fill(~is_earlier, -torch.inf).argsort(stable=True, descending=True).argsort()
        )
        seen = ((rank < count) & is_earlier)[..., block] | (block[:, None] == block) & (
            slots <= slots[:, None]
        )
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, seen)

    case = Case(150, heads=4, kv_heads=4, head_dim=64, value_dim=64, dtype="bfloat16")
    assert check_case(moba, MOBA, case) == {"mask", "values", "gradients", "future"}
    with pytest.raises(Difference):
        check_case(lambda q, k, v: moba(q.flip(3), k, v), MOBA, replace(case, length=30), checks=["mask"])
