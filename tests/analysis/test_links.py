"""`top`, and tables of links that are absent, wide, by slot or for the queries only."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnspec
from attnspec import testing
from attnspec.analysis import counting
from attnspec.analysis.lint import lint
from attnspec.compiler.inputs import Use
from attnspec.compiler.planner import atoms as host_links
from attnspec.testing.comparison import Expected
from attnspec.testing.subject import SampleCall

MOBA = "chunked(512) | top(3, block=512)"


@settings(max_examples=60)
@given(st.data(), st.sampled_from([False, False, True]))
def test_a_bound_holds_and_a_count_with_no_mark_is_exact(data, cross):
    layer = attnspec.parse(data.draw(testing.patterns(run_time=True, cross=cross, max_terms=2, max_size=8)))[
        0
    ]
    sizes = {"max_batch": 1, "heads": [(2, 1)], "head_dims": [(4, 4)], "padding": False}
    case = data.draw(testing.cases(**sizes, cross=cross)).for_layer(layer)
    expected = Expected(SampleCall.of(layer, case), gradients=False)
    seen = sum(expected.seen(head).sum() for head in range(2)) / 2
    keywords = {name: x for name, x in case.sequence(layer).items() if name != "attention_mask"}
    keywords |= {"queries": case.queries, "heads": 2}
    with_tables = attnspec.cost(layer, case.length, **keywords)
    assert layer.tops or not with_tables.at_most
    absent = set(layer.inputs_for(Use.LINKS)).difference(layer.inputs_for(Use.PLAN))
    links = {name: keywords["inputs"].pop(name).shape[-1] for name in absent}
    for cost in with_tables, attnspec.cost(layer, case.length, links=links, **keywords):
        assert seen <= cost.pairs <= case.length * case.query_count if cost.at_most else cost.pairs == seen
        assert cost.exact != cost.at_most


@pytest.mark.parametrize(
    ("text", "keys", "at_most"),
    [
        ("chunked(4) | top(2, block=4)", lambda i: i % 4 + 1 + 4 * min(i // 4, 2), False),
        ("top(3)", lambda i: min(i, 3), False),
        ("global | top(3)", lambda i: i + 1, False),
        ("local(3) | top(100, block=2)", lambda i: i + 1, False),
        ("bidirectional; top(2, block=6)", lambda i: 12, False),
        ("bidirectional; top(2, block=7)", lambda i: 14, True),  # the last block is short
        ("local(4) | top(2, block=4)", lambda i: min(i + 1, 12), True),
        ("strided(2) | top(100)", lambda i: i + 1, True),
        ("sinks(2) | links(t, block=2) & local(5)", lambda i: min(i + 1, 7), True),
        ("local(2) | links(t, by_slot=true)", lambda i: min(i + 1, 5), True),
    ],
)
def test_counts_from_sizes(text, keys, at_most):
    has_table = "links" in text
    cost = attnspec.cost("input t; " * has_table + text, 30, links={"t": 3} if has_table else None)
    assert (cost.pairs, cost.at_most) == (sum(map(keys, range(30))), at_most)


def test_a_million_tokens_and_the_flops_of_the_choice():
    cost = attnspec.cost(f"{MOBA}; local(512) | top(3, block=512); local(4)", 2**20, heads=8, head_dim=64)
    moba = cost.layers[0]
    assert moba.pairs == 2048 * 512 * 513 // 2 + 512**2 * (1 + 2 + 3 * 2045)
    assert moba.choice_flops == 2 * 8 * 64 * 512 * sum(range(2048)) == cost.choice_flops // 2
    assert moba.attention_flops == 4 * 8 * 64 * moba.pairs + moba.choice_flops
    assert [each.at_most for each in (*cost.layers, cost, cost.all_global)] == [0, 1, 0, 1, 0]
    assert cost.as_dict()["at_most"] is True and not (cost.exact or cost.sampled)


@pytest.mark.parametrize(
    ("text", "keywords", "words"),
    [
        ("links(t)", {}, r"missing inputs: t.*--links t=16"),
        ("links(t)", {"links": {"t": 2}, "inputs": {"t": [[0]] * 8}}, "both the table 't' and"),
        ("links(t)", {"links": {"t": -1}}, "got -1 links"),
        ("links(t)", {"links": {"t": 1, "u": 1}}, r"for 'u'; expected one of \['t'\]"),
        ("links(t); ~links(t)", {"links": {"t": 1}}, "only a top-level"),
    ],
)
def test_sizes_that_do_not_fit(text, keywords, words):
    with pytest.raises(ValueError, match=words):
        attnspec.cost(f"input t; {text}", 8, **keywords)


@pytest.mark.parametrize("beside", ["local(2)", "random(1)"])
def test_a_table_past_the_planners_limit_is_counted_in_parts(monkeypatch, beside):
    text = f"input t; links(t, by_slot=true) | {beside}"
    keywords = {
        "inputs": {"t": np.random.default_rng(0).integers(-1, 60, (40, 10))},
        "queries": 40,
        "heads": 1,
    }
    seen = attnspec.mask(text, 60, **keywords).sum()
    for module in host_links, counting:
        monkeypatch.setattr(module, "MAX_TOTAL_LINKS", 100)
    monkeypatch.setattr(counting, "_LINKS_AT_ONCE", 70)
    assert attnspec.cost(text, 60, **keywords).pairs == attnspec.pairs(text, 60, **keywords) == seen


@pytest.mark.parametrize(
    ("links", "queries", "keys"),
    [("links(t, by_slot=true)", 4, [0, 0, 3, 2]), ("links(t)", 2, [3, 2]), ("links(t)", 4, [0, 0, 2, 2])],
)
def test_the_row_that_a_query_reads(links, queries, keys):
    text, table = f"bidirectional; input t; {links}", [[0], [0], [1], [0]][-queries:]
    keywords = {"inputs": {"t": table}, "document_ids": [0, 0, 1, 1], "queries": queries}
    seen = np.eye(4, dtype=bool)[keys]
    assert (attnspec.mask(text, 4, **keywords) == seen).all()
    assert (attnspec.block_mask(text, 4, 2, **keywords).to_dense() == seen).all()
    assert attnspec.cost(text, 4, **keywords).pairs == queries


@pytest.mark.parametrize(
    "analysis",
    [
        lambda text: attnspec.mask(text, 20),
        lambda text: attnspec.block_mask(text, 20),
        lambda text: attnspec.pairs(text, 20),
        lambda text: attnspec.reach(text, 20, 19),
        lambda text: attnspec.compare(text, "local(2) | top(3, block=4)", 20),
        lambda text: attnspec.compare("top(2, block=4)", "bidirectional; causal & top(2, block=4)", 20),
        lambda text: testing.check_mask_mod(lambda b, h, i, j: i >= j, text),
        lambda text: testing.check_score_mod(lambda x, *_: x, text, mask_mod=lambda b, h, i, j: i >= j),
    ],
)
def test_what_needs_the_choice_says_so(analysis):
    with pytest.raises(ValueError, match=r"^`top\([23], block=4\)` chooses from a call's q and k[^\n]*$"):
        analysis("local(2) | top(2, block=4)")


def test_what_does_not_need_it_answers():
    assert attnspec.pairs("top(2)", 8) == 13
    assert attnspec.compare(MOBA, "top(3, block=512) | chunked(512)", 4096).relation == "equal"
    assert "chooses from q and k" in attnspec.parse(MOBA)._repr_html_()


@pytest.mark.parametrize(
    ("text", "warnings"),
    [
        ("chunked(8) | top(3, block=8)", []),
        ("sinks(2) | top(2, block=8) & local(40) | top(4)", []),
        ("top(2, block=8)", ["8 of "]),
        ("global | top(2)", ["`top(2)` has no effect"]),
        ("local(4) | top(2) | local(2)", ["`local(2)` has no effect"]),
        ("input x; local(2) | top(2) & where(i // x[i] > 1)", []),
    ],
)
def test_warnings_hold_whatever_is_chosen(text, warnings):
    found = lint(attnspec.parse(text)[0], length=100)
    assert len(found) == len(warnings) and all(map(str.startswith, (x.message for x in found), warnings))
