import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings

import attnspec
from attnspec import testing
from attnspec.compiler import planner
from attnspec.compiler.batch import read_batch
from attnspec.compiler.planner import branching, residue
from attnspec.compiler.planner.branching import Selection
from tests.compiler.coverage import plan_of, times_covered
from tests.lengths import as_if_long
from tests.modes import examples


@settings(max_examples=examples(300))
@given(testing.patterns(options=False, max_terms=6), testing.cases(max_length=150, heads=[(1, 1), (4, 2)]))
def test_passes_cover_each_allowed_pair_exactly_once(text, case):
    layer = attnspec.parse(text)[0]
    batch = read_batch(
        layer,
        case.length,
        queries=case.queries,
        heads=case.heads,
        batch_size=case.batch,
        **case.arrays(layer),
    )
    counts = times_covered(planner.build_plan(layer, batch), case.query_count, case.length)
    for row in range(case.batch):
        for head in range(case.heads):
            mask = attnspec.mask(layer, case.length, head, heads=case.heads, **case.sequence(layer, row))
            np.testing.assert_array_equal(counts[row % batch.rows, head], mask[case.first_query :])


@pytest.mark.parametrize(
    "one, other",
    [
        ("local(512) | strided(32)", "where(j + 512 > i or i % 32 == j % 32)"),
        ("sinks(4) | local(100)", "where(not (i - 100 >= j > 3))"),
        ("bidirectional; local(64)", "bidirectional; window(32, 32)"),
        ("fixed(128, 8)", "where(j % 128 > 119) | where(j // 128 == i // 128)"),
    ],
)
def test_the_spelling_does_not_change_the_plan(one, other):
    for a, b in zip(plan_of(one, 2000).passes, plan_of(other, 2000).passes, strict=True):
        for field in ("queries", "keys", "lo", "hi"):
            np.testing.assert_array_equal(getattr(a, field), getattr(b, field))


@pytest.mark.parametrize(
    "text, passes, intervals",
    [
        ("global", 1, 1),
        ("local(128) | sinks(4)", 1, 2),
        ("local(128) | global_tokens(4)", 1, 2),
        ("bidirectional; local(256) | global_tokens(4)", 2, 2),
        ("local(64, dilation=8)", 1, 1),
        ("fixed(128, 8)", 2, 1),
        ("local(128) | strided(128)", 2, 1),
        ("local(32) | local(32, dilation=4) | local(32, dilation=16)", 3, 1),
        ("strided(32) | strided(48)", 2, 1),
        (" | ".join(f"local(256, dilation={2**k})" for k in range(6)), 4, 1),
        (
            " | ".join(f"chunked({8 << k}) & where(i % {2**k} == 0 and j % {2**k} == 0)" for k in range(7)),
            7,
            1,
        ),
        ("bidirectional; where(abs(i - j) % 16 == 0)", 1, 1),
        ("~strided(16)", 4, 1),
        ("where((i - j) // 64 == 3)", 1, 1),
        ("where((i - j) ** 2 < 1000)", 1, 1),
        ("where(i * j < 50000)", 1, 1),
        ("where(i - j in (0, 2, 4, 8, 16, 32, 64))", 1, 7),
        ("bidirectional; where((n - j) // 8 <= i // 16)", 1, 1),
    ],
)
def test_structure_is_found(text, passes, intervals):
    plan = plan_of(text, 1500)
    assert len(plan.passes) == passes
    assert max(len(each.lo) for each in plan.passes) == intervals
    assert all(each.mask is None for each in plan.passes)
    np.testing.assert_array_equal(times_covered(plan, 1500, 1500)[0, 0], attnspec.mask(text, 1500))


FORTY_STRIDES = " | ".join(f"strided({s})" for s in range(2, 42))
MANY_RANGES = f"where(i - j in ({', '.join(str(3 * d + d % 2) for d in range(260))}))"


@pytest.mark.parametrize(
    "text",
    [
        "where((i * j) % 7 == 0)",
        "(local(300) | sinks(200)) & where((i * j) % 7 == 0)",
        "random(2) & where((i * j) % 3 == 0) | where((i * j) % 7 == 0) | strided(4)",
        FORTY_STRIDES,
        MANY_RANGES,
    ],
    ids=range(5),
)
def test_what_has_no_few_intervals_gets_a_mask(text):
    plan = plan_of(text, 700)
    assert any(each.mask is not None for each in plan.passes) and len(plan.passes) <= branching.MAX_PARTS
    np.testing.assert_array_equal(times_covered(plan, 700, 700)[0, 0], attnspec.mask(text, 700))


def test_a_bit_mask_covers_only_what_the_ranges_leave():
    (only,) = plan_of("local(256) & where((i * j) % 7 == 0)", 20_000).passes
    assert only.mask.bits.nbytes <= 20_000 * (256 // 8 + 1)


def test_strides_that_overlap_get_a_bit_mask_over_their_own_pairs_only():
    plan = plan_of("strided(101) | strided(103) | strided(107) | strided(109)", 6000)
    assert sum((each.hi - each.lo).sum() for each in plan.passes) < 1.05 * plan.pairs


def test_a_bit_mask_on_intervals_that_a_split_by_value_has_emptied():
    text = "(sinks(4) | local(300)) & where(j % (2 + i // 150) == 1 and i * j % 7 < 3)"
    with as_if_long():
        plan = plan_of(text, 900)
    np.testing.assert_array_equal(times_covered(plan, 900, 900)[0, 0], attnspec.mask(text, 900))


@pytest.mark.parametrize("inside", ["and i - j < 9", "or i - j < 9", "and i - j >= 9"])
@pytest.mark.parametrize("outside", ["or i - j < 9 and j % 2 == 0", "or i - j >= 9 and j < 3"])
def test_a_range_that_stands_both_in_a_window_and_beside_it(inside, outside):
    window = f"((i - j) ** 2 % 11 < 4 {inside})"
    text = f"where(i * j % 7 < 3 and {window} or i * j % 5 < 2 and not {window} {outside})"
    np.testing.assert_array_equal(times_covered(plan_of(text, 60), 60, 60)[0, 0], attnspec.mask(text, 60))


def test_a_large_bit_mask_is_pointed_out():
    with pytest.warns(RuntimeWarning, match="bit mask"):
        plan_of("where((i * j) % 7 == 0)", 6000)


FORTY_CLASSES = " | ".join(f"where(i % {s} == j // 3 % {s})" for s in range(2, 42))


@pytest.mark.parametrize(
    "text, n, heads",
    [
        ("where((i * j) % 7 == 0)", 100_000, 1),
        ("where(i * j % (7 + h) == 0)", 20_000, 8),
    ],
    ids=["opaque", "all heads together"],
)
def test_a_bit_mask_past_the_limit_is_refused_with_advice_that_works(text, n, heads, monkeypatch):
    monkeypatch.setattr(residue.Residue, "as_bits", None)  # before any of it is made
    with pytest.raises(attnspec.PatternError, match=r"bit mask.*limit") as refusal:
        plan_of(text, n, heads)
    window = re.search(r"`(local\(\d+\)) &", str(refusal.value))[1]
    monkeypatch.setattr(residue.Residue, "as_bits", lambda self: ())
    with pytest.warns(RuntimeWarning, match="bit mask"):
        plan_of(f"{window} & ({text})", n, heads)


def test_the_user_of_a_box_is_told_to_shrink_it():
    text = "bidirectional; grid y=400, x=400; along(y, local(151)) & along(x, local(151))"
    with pytest.raises(attnspec.PatternError, match="Make the box around it smaller"):
        plan_of(f"{text} & where(i * j % 7 == 0)", 160_000)


def test_a_refusal_comes_before_most_of_the_work(monkeypatch):
    sizes, equal = [], Selection.equal
    monkeypatch.setattr(
        Selection, "equal", lambda *args: sizes.append(len(args[0].keys.tokens)) or equal(*args)
    )
    with pytest.raises(attnspec.PatternError, match=r"bit mask.*limit"):
        plan_of(FORTY_CLASSES, 2**17)
    assert sizes.count(2**17) < branching.MAX_PARTS // 4


@pytest.mark.parametrize(
    "text",
    [
        f"local(64) & ({FORTY_STRIDES})",
        f"bidirectional; local(90) & ~({FORTY_STRIDES})",
        f"sinks(4) | where(j % 3 > 0) & local(50) & ({FORTY_STRIDES} | where(j == i - 43))",
        f"window(60, 0) & ({FORTY_STRIDES} | where(i % 50 == 1)) | ahead(local(9) & ~strided(4))",
        f"local(40) & ({FORTY_STRIDES}) | where(i * j % 97 == 1)",
    ],
    ids=range(5),
)
def test_many_strides_under_a_window_are_intervals(text, monkeypatch):
    if "i * j" not in text:
        monkeypatch.delattr(residue.Residue, "_bisect")
    ids = np.arange(300) // 190
    plan = plan_of(text, 300, document_ids=ids)
    np.testing.assert_array_equal(
        times_covered(plan, 300, 300)[0, 0], attnspec.mask(text, 300, document_ids=ids)
    )


def test_too_many_links_are_refused():
    with pytest.raises(attnspec.PatternError, match="links a head"):
        plan_of("random(1024)", 2**17)


def test_an_error_that_cannot_be_ruled_out_is_named():
    with pytest.raises(attnspec.PatternError, match="cannot rule out division by zero"):
        plan_of("where(1 // (i * j % 1009 - 1008) == 0) & local(2)", 10**5)


def test_heads_that_see_the_same_pairs_share_a_pass():
    plan = plan_of("where(h < 3) & local(8) | where(h >= 3) & local(16)", 100, heads=8)
    assert [each.heads for each in plan.passes] == [(0, 1, 2), (3, 4, 5, 6, 7)]
    plan = plan_of("local(8) | random(2)", 100, heads=3)
    assert [each.heads for each in plan.passes] == [(0, 1, 2), (0,), (1,), (2,)]


def test_many_links_meet_many_links():
    text = "input a; input b; bidirectional; links(a, block=2) & ~links(b, block=3) & ~random(9)"
    tables = dict(zip("ab", np.random.default_rng(0).integers(-2, 40, (2, 60, 12)), strict=True))
    ids = np.arange(120) // 70
    plan = plan_of(text, 120, inputs=tables, document_ids=ids)
    mask = attnspec.mask(text, 120, inputs=tables, document_ids=ids)
    np.testing.assert_array_equal(times_covered(plan, 120, 120)[0, 0], mask)


@pytest.mark.parametrize("text", ["local(1024) | sinks(4)", "local(128) | strided(128)", "fixed(128, 8)"])
def test_memory_is_linear_in_the_length(text):
    n = 2**19
    tracemalloc.start()
    plan = plan_of(text, n)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * n and plan.nbytes <= 32 * n


def test_a_table_with_too_few_rows_is_an_error():
    for make in (plan_of, attnspec.mask):
        with pytest.raises(ValueError, match="'t' has 2 rows; expected at least 3"):
            make("input t; links(t, block=4)", 9, inputs={"t": [[0], [1]]})
