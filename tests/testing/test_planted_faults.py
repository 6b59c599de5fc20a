"""`verify` can fail: each fault that is planted here must be caught, shrunk and named."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import attnspec
from attnspec.backends import registry
from attnspec.backends.interface import BlockIds
from attnspec.compiler.batch import reading
from attnspec.compiler.plan import Plan
from attnspec.compiler.planner import build as planner
from attnspec.compiler.score import Score
from attnspec.runtime import plans
from attnspec.runtime.cache import Cache
from attnspec.testing import Case, Difference, check_case

KERNELS = ["blocksparse", "cpu", "triton"]


@pytest.fixture(autouse=True)
def _no_plan_outlives_its_test():
    plans.clear()
    yield
    plans.clear()


def window_off_by_one(plan):
    if plan.batch.keys.forest:  # there the key before is on another branch, and shows at any width
        return plan.passes
    first_key = np.searchsorted(plan.batch.keys.document, plan.batch.queries.document).astype(np.int32)
    return [replace(each, lo=np.maximum(each.lo - 1, first_key[each.queries])) for each in plan.passes]


def pair_counted_twice(plan):
    return [*plan.passes, *(replace(each, lo=each.hi - 1) for each in plan.passes)]


def tail_dropped(plan):
    def whole_tiles(each):
        kept = slice(len(each.queries) // 8 * 8 or None)
        return replace(each, queries=each.queries[kept], lo=each.lo[:, kept], hi=each.hi[:, kept])

    # The `paged` law joins documents, which would reach the tail at a shorter length.
    return plan.passes if plan.batch.queries.document.any() else map(whole_tiles, plan.passes)


FAULTS = [
    (window_off_by_one, 5, "query 4 sees key 0, which the pattern hides"),
    (pair_counted_twice, 2, "query 1 counts key 1 2 times"),
    (tail_dropped, 9, "query 8 misses key 5, which the pattern shows"),
]


def plant_in_planner(monkeypatch, fault):
    right = planner.run_time_plan
    monkeypatch.setattr(planner, "run_time_plan", lambda *a: Plan(a[1], tuple(fault(right(*a)))))


def plant(monkeypatch, backend, step, wrapper):
    module = registry.load(backend)
    right = getattr(module, step)
    monkeypatch.setattr(module, step, lambda *arguments: wrapper(right, *arguments))


def the_failure(text, backend):
    report = attnspec.verify(text, [backend], examples=1, seed=0)
    assert not report.ok and not report
    assert report.as_dict()["failures"][0]["message"] in str(report)
    (failure,) = report.failures
    return failure


def assert_names_the_fault(failure, length, words):
    if failure.difference.check == "values":  # one key counted twice leaves the output as it was
        assert words.endswith("times") and "log-sum-exp" in failure.difference.message
    else:
        assert failure.case == Case(length) and words in failure.difference.message


@pytest.mark.parametrize(("fault", "length", "words"), FAULTS)
def test_in_the_planner(monkeypatch, fault, length, words):
    plant_in_planner(monkeypatch, fault)
    assert_names_the_fault(the_failure("local(4)", "blocksparse"), length, words)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(("fault", "length", "words"), FAULTS)
def test_in_a_kernel_wrapper(monkeypatch, backend, fault, length, words):
    def forward(right, problem, dtype):
        work = problem.work
        doctored = planner.Workload(work.layer, work.batch)
        doctored.plan = Plan(work.batch, tuple(fault(work.plan)))
        return right(problem._replace(work=doctored), dtype)

    plant(monkeypatch, backend, "forward", forward)
    assert_names_the_fault(the_failure("local(4)", backend), length, words)


def top_left(monkeypatch):
    right = reading.place_queries

    def place(layer, arrays, keys):
        return right(layer if arrays.queries.ids is None else replace(layer, cross=True), arrays, keys)

    monkeypatch.setattr(reading, "place_queries", place)


def matched_by_order(monkeypatch):
    right = reading._runs

    def runs(*arguments):
        starts, found = right(*arguments)
        rows = [row for row, _ in found]
        return starts, [(row, at - rows.index(row)) for at, row in enumerate(rows)]

    monkeypatch.setattr(reading, "_runs", runs)


@pytest.mark.parametrize(
    ("fault", "text"),
    [(top_left, "local(4)"), (matched_by_order, "local(4)"), (matched_by_order, "cross; local(5)")],
)
def test_in_placing_the_queries_which_the_reference_shares(monkeypatch, fault, text):
    fault(monkeypatch)
    failure = the_failure(text, "cpu")
    assert failure.difference.check == "alone" and failure.case.query_documents
    with pytest.raises(Difference, match="a document alone differs"):
        exec(failure.snippet, {})


def test_a_cross_file_is_tried_past_its_constants_in_the_queries(monkeypatch):
    def last_rows_dropped(right, *arguments):
        out, *rest = right(*arguments)
        out[:, :, 12_000:] = 0
        return out, *rest

    plant(monkeypatch, "cpu", "forward", last_rows_dropped)
    failure = the_failure("cross; where(i < 12000 or j == 0)", "cpu")
    assert (failure.case.length, failure.case.queries, failure.difference.query) == (1, 12_001, 12_000)


def test_a_wide_window_is_tried_past_its_width(monkeypatch):
    plant_in_planner(monkeypatch, window_off_by_one)
    failure = the_failure("local(4096)", "cpu")
    assert (failure.case.length, failure.difference.query, failure.difference.key) == (4097, 4096, 0)


def test_the_difference_is_drawn_and_the_snippet_repeats_it(monkeypatch):
    with monkeypatch.context() as patch:
        plant_in_planner(patch, window_off_by_one)
        failure = the_failure("global; local(3)", "blocksparse")
        with pytest.raises(Difference, match="query 3 sees key 0"):
            exec(failure.snippet, {})
    drawn = [line.split() for line in failure.difference.picture.splitlines()[1:-1]]
    assert drawn == [["0", "#..."], ["1", "##.."], ["2", "###."], ["3", "+###"]]
    assert failure.layer.number == 1
    subprocess.run([sys.executable, "-c", failure.snippet], check=True)  # with the fault gone


@pytest.mark.parametrize("name", ["q", "k", "v", "delta"])
def test_a_gradient_that_is_slightly_off(monkeypatch, name):
    def backward(right, *arguments):
        grads = right(*arguments)
        return grads._replace(**{name: getattr(grads, name) * 1.0002})

    plant(monkeypatch, "blocksparse", "backward", backward)
    assert the_failure("local(4) with sink_logits", "blocksparse").difference.check == "gradients"


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("global with softcap=50", {"softcap": 0.0}),
        ("global with alibi", {"alibi": False}),
        ("global with sink_logits", {"sink_logits": None}),
        ("global", {"dropout_p": 0.0}),
    ],
)
def test_an_option_that_is_ignored(monkeypatch, text, change):
    def forward(right, problem, dtype):
        scoring = problem.scoring
        return right(problem._replace(scoring=scoring._replace(**change)), dtype)

    plant(monkeypatch, "blocksparse", "forward", forward)
    assert not attnspec.verify(text, ["blocksparse"], examples=1, seed=0).ok


T5 = "input t; local(40) with score = qk + t[h, clamp(i - j, 0, 15)]"
GATES = "input g; global with score = qk + g[b, h, i] - g[b, h, j]"


def plant_score(monkeypatch, backend, right_text, wrong_text):
    """The backend computes the second layer's score in place of the first's."""
    replaced, wrong = (Score(attnspec.parse(text)[0]) for text in (right_text, wrong_text))

    def forward(right, problem, dtype):
        scoring = problem.scoring
        if scoring.score and scoring.score.expression == replaced.expression:
            problem = problem._replace(scoring=scoring._replace(score=wrong))
        return right(problem, dtype)

    plant(monkeypatch, backend, "forward", forward)


@pytest.mark.parametrize(
    ("text", "change"),
    [
        (T5, lambda grad: grad * 1.0002),
        (T5, lambda grad: grad.roll(1, 0)),
        (T5, lambda grad: grad.index_fill(1, torch.tensor([grad.shape[1] - 1]), 0)),
        (GATES, lambda grad: grad * 1.0002),
    ],
)
def test_a_wrong_gradient_of_an_input(monkeypatch, text, change):
    def backward(right, *arguments):
        grads = right(*arguments)
        return grads._replace(inputs=tuple(map(change, grads.inputs)))

    plant(monkeypatch, "blocksparse", "backward", backward)
    assert "the gradient of input" in the_failure(text, "blocksparse").difference.message


@pytest.mark.parametrize(
    ("right", "wrong", "length"),
    [
        ("qk + t[h, min(i - j, 15)]", "qk + t[h, clamp(i - j - 1, 0, 15)]", 2),
        ("qk + t[h, min(i - j, 700)]", "qk + t[h, min(i - j, 699)]", 701),
        ("qk + (i - j) / 4 // 1", "qk + (i - j) / 4.00001 // 1", 5),  # a tie is no excuse
        ("qk // 0.5", "qk // 0.5 + 0.0002 * qk", None),  # nor are steps,
        ("1 / qk", "1.0002 / qk", None),  # a pole,
        ("qk - 1e9 * ((i - j) % 2)", "1.0002 * qk - 1e9 * ((i - j) % 2)", None),  # or a large score
        ("qk if j != 1 else -inf", "qk if j != 1 else -9", None),
        # A test that rounding decides excuses only its own pairs, and only its own two outcomes.
        ("qk + (1 if (i - j) / 4 == 0.5 else 0)", "qk", 3),
        ("qk + (0.1 if (i - j) * 0.1 == 0.3 else 0)", "1.0002 * qk", None),
        ("qk + (0.1 if (i - j) * 0.1 == 0.3 else 0)", "qk + (0.2 if i - j == 3 else 0)", 4),
    ],
)
def test_a_wrong_score(monkeypatch, right, wrong, length):
    right_text, wrong_text = (f"input t; global with score = {score}" for score in (right, wrong))
    plant_score(monkeypatch, "cpu", right_text, wrong_text)
    failure = the_failure(right_text, "cpu")
    assert failure.difference.check == "values" and length in (None, failure.case.length)


@pytest.mark.parametrize("backend", ["blocksparse", "cpu"])
def test_a_dropped_score(monkeypatch, backend):
    def forward(right, problem, dtype):
        scoring = problem.scoring
        return right(problem._replace(scoring=scoring._replace(score=None, inputs={})), dtype)

    plant(monkeypatch, backend, "forward", forward)
    assert the_failure(T5, backend).difference.check == "values"


def test_a_cache_that_reads_an_input_at_the_wrong_slot(monkeypatch):
    def forward(right, problem, dtype):
        scoring = problem.scoring
        if problem.q.shape[2] == 1:
            scoring = scoring._replace(inputs={name: x.roll(1, -1) for name, x in scoring.inputs.items()})
        return right(problem._replace(scoring=scoring), dtype)

    plant(monkeypatch, "blocksparse", "forward", forward)
    with pytest.raises(Difference, match="decoding with a cache"):
        check_case("blocksparse", GATES, Case(12))


def test_sums_in_half_precision(monkeypatch):
    def forward(right, problem, dtype):
        return right(problem._replace(q=problem.q.half().to(problem.q)), dtype)

    plant(monkeypatch, "blocksparse", "forward", forward)
    assert the_failure("global", "blocksparse").difference.check == "values"


@pytest.mark.parametrize("backend", ["blocksparse", "cpu"])
def test_a_log_sum_exp_in_one_float(monkeypatch, backend):
    def forward(right, problem, dtype):
        out, lse = right(problem, dtype)
        top, log_total = lse.unbind(-1)
        return out, torch.stack([top + log_total, torch.zeros_like(top)], -1)

    plant(monkeypatch, backend, "forward", forward)
    failure = the_failure("local(4)", backend)
    assert (failure.difference.check, failure.case) == ("gradients", Case(2, low_scores=True))


def test_low_scores_are_refused_where_they_cannot_be_tried():
    for subject, dropout_p in ((lambda q, k, v: v, 0.0), ("cpu", 0.5)):
        with pytest.raises(ValueError, match="low_scores is for a backend"):
            check_case(subject, "global", Case(4, dropout_p=dropout_p, low_scores=True))


def test_padding_that_leaks(monkeypatch):
    def forward(right, problem, dtype):
        out, lse = right(problem, dtype)
        return out if problem.pages else out + 0 * problem.v.sum(), lse

    plant(monkeypatch, "blocksparse", "forward", forward)
    case = the_failure("global", "blocksparse").case
    assert case.padding or case.forks  # in a cache, the branches that were not kept come as padding


def test_pages_taken_in_their_own_order(monkeypatch):
    def forward(right, problem, dtype):
        if isinstance(problem.pages, BlockIds):
            problem = problem._replace(pages=BlockIds(problem.pages.ids.sort().values))
        return right(problem, dtype)

    plant(monkeypatch, "blocksparse", "forward", forward)
    assert the_failure("local(4)", "blocksparse").difference.check == "paged"


def test_a_crash_is_a_failure(monkeypatch):
    plant(
        monkeypatch,
        "blocksparse",
        "forward",
        lambda right, problem, dtype: right(problem, dtype) if problem.q.shape[2] < 17 else 1 / 0,
    )
    failure = the_failure("global", "blocksparse")
    assert failure.case == Case(17) and "ZeroDivisionError" in failure.difference.message


@pytest.mark.parametrize("step", ["reorder", "rollback"])
def test_a_cache_that_skips_a_step(monkeypatch, step):
    monkeypatch.setattr(Cache, step, lambda *arguments: None)
    assert the_failure("local(8)", "blocksparse").difference.check == "cache"


@pytest.mark.parametrize(
    "text", ["global", GATES, "input x; global with score = qk * x[b, i] * x[b, j // 2] + b"]
)
@pytest.mark.parametrize(("law", "case"), [("alone", Case(12, padding=((0, 0, 5),))), ("future", Case(12))])
def test_a_law_fails_by_itself(law, case, text):
    calls = []

    def right_only_at_first(q, k, v, **keywords):
        calls.append(None)
        return attnspec.attention(q, k, v, text, backend="blocksparse", **keywords) + (len(calls) > 1)

    with pytest.raises(Difference) as caught, torch.no_grad():
        check_case(right_only_at_first, text, case, checks=[law])
    assert caught.value.check == law
