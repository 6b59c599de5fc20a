import json
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings

import attnspec
from attnspec.analysis.thresholds import constants, representative_heads
from attnspec.backends import registry
from attnspec.testing import Case, check_case, patterns, tasks
from attnspec.testing.checks import CHECKS
from attnspec.testing.runner import run_tasks
from attnspec.testing.subject import Subject


def quick(text, **keywords):
    return attnspec.verify(text, **{"backends": ["cpu"], "examples": 2, "seed": 0} | keywords)


def test_says_what_it_covered():
    report = quick("local(700) x2; mamba")
    (covered,) = report.covered
    assert report.ok and {699, 700, 701, 127, 128, 129} <= set(covered.lengths)
    assert covered.checks == (
        "mask",
        "values",
        "gradients",
        "alone",
        "future",
        "cache",
        "paged",
        "weights",
        "dropout",
    )
    assert covered.dtypes == ("bfloat16", "float16", "float32")
    assert "not covered: mamba" in str(report)
    assert json.loads(json.dumps(report.as_dict()))["ok"] is True


def test_says_what_it_could_not():
    report = quick("input x; local(1M) & same(x) | ahead(sinks(2))")
    gaps = "\n".join(report.not_covered)
    assert report.ok and "1,048,575" in gaps and "made up" in gaps and "looks ahead" in gaps
    assert not {"future", "cache"} & set(report.covered[0].checks)


@pytest.mark.parametrize(
    ("text", "gap"),
    [
        ("input latest, image, t; where(latest[i] == image[j]) with score = qk + t[h, i, j]", "made up"),
        ("input x; same(x)", "unequal lengths"),
    ],
)
def test_cross_files(text, gap):
    report = quick(f"cross; {text}")
    laws = ("alone", "paged") if "latest" in text else ("alone",)
    assert report.ok and report.covered[0].checks == (
        "mask",
        "values",
        "gradients",
        *laws,
        "weights",
        "dropout",
    )
    assert gap in str(report) and "refused" not in str(report)


def test_large_heads_are_tried_as_far_as_the_backend_takes_them():
    large = [x for x in tasks.native_tasks(attnspec.parse("global")[0], 1, 0) if x.case.head_dim > 576]
    subjects = [Subject.of(name, None) for name in ("cpu", "blocksparse")]
    assert [x.case.head_dim for x in run_tasks(subjects, large) if x.checks] == [576, 640]


def test_a_grid_is_filled_cut_short_passed_and_packed():
    report = quick(
        "grid t=4, y=9, x=10 from 2; along(t, local(3)) & along(y, nearest(3)) & along(x, nearest(4))"
    )
    assert report.ok and {242, 362, 382, 727} <= set(report.covered[0].lengths)


@pytest.mark.parametrize(("width", "queries"), [(7, None), (64, 2**25 // 64**2)])
def test_a_large_grid_gets_as_many_queries_as_are_quick(width, queries):
    text = f"bidirectional; grid y=200, x=200; along(y, nearest({width})) & along(x, nearest({width}))"
    cases = [task.case for task in tasks.native_tasks(attnspec.parse(text)[0], 1, 0)]
    assert queries in [case.queries for case in cases if case.length == 200 * 200]


def test_inputs_come_out_of_order_whatever_is_drawn():
    layer = attnspec.parse("input t; along(t, local(9))")[0]
    for made in (tasks.native_tasks, tasks.interpreted_tasks):
        times = [task.case.arrays(layer)["inputs"]["t"][0] for task in made(layer, 1, 0)]
        assert sum((np.diff(each) < 0).any() and len(set(each)) > 16 for each in times) >= 2


def test_the_seed_decides_the_cases():
    layer = attnspec.parse("local(4)")[0]
    first, again, other = (tasks.native_tasks(layer, 5, seed) for seed in (1, 1, 2))
    assert first == again != other


@settings(max_examples=3, suppress_health_check=[HealthCheck.too_slow])
@given(patterns(max_terms=2))
def test_runs_inside_a_property_test(text):
    assert quick(text).ok


def test_leaves_the_callers_state_alone():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert quick("local(4)").ok
    assert torch.equal(torch.get_rng_state(), state)


def test_triton_needs_no_set_up_and_changes_nothing(tmp_path):
    script = (
        "import os, sys, attnspec\n"
        "report = attnspec.verify('local(4)', ['triton'], examples=1, seed=0)\n"
        "assert report.ok and 'gradients' in report.covered[0].checks, report\n"
        "assert 'bfloat16' not in report.covered[0].dtypes and 'bfloat16' in report.not_covered[0]\n"
        "assert 'TRITON_INTERPRET' not in os.environ\n"
        # A module that holds kernels fixes at its import whether they are interpreted.
        "ours = [module for name, module in sys.modules.items() if name.startswith('attnspec.')]\n"
        "assert not [module for module in ours if 'tl' in vars(module)]\n"
    )
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run(
        [sys.executable, "-c", script], env=env | {"CUDA_VISIBLE_DEVICES": ""}, cwd=tmp_path, check=True
    )


def test_a_backend_that_cannot_run(monkeypatch):
    monkeypatch.setattr(registry.load("cpu"), "refusal", lambda *arguments: "it was not built")
    if find_spec("triton"):
        monkeypatch.setattr(registry.load("triton"), "refusal", lambda *arguments: "it was not built")
    with pytest.raises(ValueError, match="cpu backend cannot run here: it was not built"):
        quick("global")
    assert "the cpu backend: it was not built" in quick("global", backends=None).not_covered


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"backends": ["gpu"]}, "expected some of"),
        ({"backends": []}, "expected some of"),
        ({"examples": 0}, "1 or more"),
    ],
)
def test_bad_arguments(keywords, cause):
    with pytest.raises(ValueError, match=cause):
        quick("global", **keywords)


def test_a_pattern_that_raises_is_bad_input():
    with pytest.raises(attnspec.PatternError, match="division by zero"):
        quick("where(i % j == 0)")


def test_synthetic_inputs_that_raise_are_a_gap():
    report = quick("input x; where(j % (x[i] * (i - 400)) == 0)")
    assert report.ok and "division by zero" in report.not_covered[0]


def test_a_score_that_raises_is_bad_input():
    with pytest.raises(attnspec.PatternError, match="index out of range"):
        quick("input t; global with score = qk + t[300 - (i - j)]")


@pytest.mark.parametrize(
    "text",
    [
        "input width, p; local(width[h]) with softcap=9, sink_logits, score = qk + p[b, h, i, j]",
        "input x; where(j < 9 * b + 3) with score = (1 / qk if qk > 0.1 else -inf) + x[b, i] * x[b, j // 2]",
    ],
)
def test_every_check_applies_to_scores_and_indexed_inputs(text):
    report = quick(text)
    assert report.ok, str(report)
    checks = report.covered[0].checks
    assert {*checks} | {"paged"} == {*CHECKS, "dropout"}
    assert ("paged" in checks) == ("9 * b" not in text)  # `paged` has no batch rows to number


def test_a_score_that_lets_any_output_pass_is_not_called_tested():
    assert check_case("cpu", "global with score = tanh(1e12 * (qk + 0.1 - qk - 0.1)) * 9", Case(30)) == {
        "mask"
    }
    assert "the score is NaN" in "".join(
        quick("local(3) with score = log(j % 600 - 1) + qk", seed=1).not_covered
    )
    with pytest.raises(attnspec.PatternError, match="cannot be tested"):
        quick("global with score = log(-1 - abs(qk))")


@pytest.mark.parametrize("test", ["qk * 1e-9 + 1 == 1", "1 / abs(qk * 1e-9 + 1 - 1) > 1e30"])
def test_an_equality_that_rounding_decides_is_no_failure(test):
    text = f"global with score = qk + (5 if i == 9 and j == 2 and {test} else 0)"
    assert "gradients" in check_case("cpu", text, Case(20))


@pytest.mark.parametrize(
    ("score", "case"),
    [
        # The test goes the other way, and the product rounds as well.
        ("qk + 2 if qk + 1e8 == 1e8 else qk", Case(58, batch=3, heads=2, head_dim=576, seed=1553)),
        # Two tests go the other way, each by itself.
        (
            "qk + (1 if (i - j) * 0.1 == 0.3 else 0) - (1 if qk * 1e-9 + 1 == 1 else 0)",
            Case(40, batch=2, heads=2, head_dim=576, seed=216),
        ),
        (
            "qk * (2 if i % 4 == 3 and qk + 1 - 1 == qk and not exp(log(i + 1)) == i + 1 else 1)",
            Case(40, batch=2, heads=2, head_dim=576, seed=270),
        ),
        # The reference hides a pair that float32 sees, and that pair's terms round.
        (
            "qk if (i - j) * 0.1 == 0.3 else -inf",
            Case(40, batch=2, heads=2, head_dim=576, dtype="bfloat16", seed=121),
        ),
        # The reference's own rounding decides the test.
        (
            "qk + (2 if i % 4 == 3 and qk * 3 / 3 == qk else 0)",
            Case(40, batch=2, heads=2, head_dim=8, dtype="bfloat16", seed=978),
        ),
    ],
)
def test_doubtful_tests_are_no_failure_whichever_way_each_goes(score, case):
    check_case("cpu", f"local(8) with score = {score}", case, checks=["values", "gradients"])


def test_a_pole_that_rounding_may_hit_is_no_failure():
    text = "global with score = qk + (1 / (qk * 1e-9 + 1 - 1) if i == 9 and j == 2 else 0)"
    assert "gradients" in check_case("cpu", text, Case(20))


def test_a_dense_input_gets_as_many_queries_as_fit():
    layer = attnspec.parse("input p; local(3000) with score = qk + p[b, h, i, j]")[0]
    shapes = [task.case.arrays(layer)["inputs"]["p"].shape for task in tasks.native_tasks(layer, 1, 0)]
    assert (70, 3002) in [shape[2:] for shape in shapes]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("local(4k) | sinks(4)", (4, 4095)),
        ("where(j // 64 < 3)", (3, 64, 192)),
        ("model heads=3; local(10 * 2 ** h)", (9, 19, 39)),
        ("where(h < 40) & strided(7)", (7,)),
    ],
)
def test_finds_the_patterns_constants(text, expected):
    assert constants(attnspec.parse(text)[0]) == expected


def test_passes_every_head_that_is_named():
    assert representative_heads(attnspec.parse("where(h in (0, 17))")[0]) > 18
