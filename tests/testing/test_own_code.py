import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnspec
from attnspec.testing import check_attention, check_mask_mod


def windowed(width, change=lambda q, k, v: (q, k, v), **keywords):
    def attend(q, k, v):
        distance = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
        seen = (distance >= 0) & (distance < width)
        return scaled_dot_product_attention(*change(q, k, v), seen, enable_gqa=True, **keywords)

    return attend


def check(function, text, **keywords):
    return check_attention(function, text, **{"examples": 2, "seed": 0, "head_dim": 32} | keywords)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_right_function_passes(dtype):
    covered = check(windowed(20), "local(20)", heads=2, kv_heads=1, dtype=dtype)
    assert covered.checks == ("mask", "values", "gradients", "future") and 21 in covered.lengths


def test_a_window_off_by_one_is_named():
    with pytest.raises(AssertionError, match="query 400 sees key 0, which the pattern hides"):
        check(windowed(401), "local(400)")


def test_a_wrong_scale_is_caught():
    with pytest.raises(AssertionError, match="the output is wrong"):
        check(windowed(8, scale=1.0), "local(8)")


def test_a_lost_gradient_is_caught_unless_waived():
    function = windowed(8, lambda q, k, v: (q, k.detach(), v))
    with pytest.raises(AssertionError, match="dK is wrong"):
        check(function, "local(8)")
    assert "gradients" not in check(function, "local(8)", gradients=False).checks


def test_a_function_of_the_wrong_kind():
    with pytest.raises(AssertionError, match="pass gradients=False"):
        check(torch.no_grad()(windowed(8)), "local(8)")
    with pytest.raises(AssertionError, match="float64; expected"):
        check(lambda q, k, v: windowed(8)(q, k, v).double(), "local(8)")
    with pytest.raises(TypeError, match="returned a tuple"):
        check(lambda q, k, v: (v, None), "local(8)")


def test_queries_anchored_at_the_top_are_caught():
    with pytest.raises(AssertionError, match="misses key"):
        check(windowed(8), "local(8)", fewer_queries=True)


def test_padding_that_is_ignored_is_caught():
    with pytest.raises(AssertionError, match="padding="):
        check(lambda q, k, v, attention_mask=None: windowed(8)(q, k, v), "local(8)", padding=True)


def test_the_function_gets_what_the_pattern_needs():
    text = "input x; same(x) with sink_logits"

    def attend(q, k, v, **keywords):
        return attnspec.attention(q, k, v, text, **keywords)

    assert {"mask", "alone"} <= set(check(attend, text, padding=True, documents=True).checks)


def test_never_stops_short_of_the_window_in_silence():
    with pytest.raises(ValueError, match="raise it to 8194"):
        check(windowed(8192), "local(8k)")


def test_mask_mods():
    check_mask_mod(lambda b, h, i, j: (j <= i) & (i - j < 3000), "local(3000)")
    with pytest.raises(AssertionError, match="query 3000 sees key 0"):
        check_mask_mod(lambda b, h, i, j: (j <= i) & (i - j <= 3000), "local(3000)")
    with pytest.raises(AssertionError, match="head 5"):
        check_mask_mod(lambda b, h, i, j: (j <= i) & (h <= 5), "where(h < 5)")


def test_a_mask_mod_that_holds_one_sequences_tensors():
    ids = torch.arange(30) // 11

    def packed(b, h, i, j):
        return (j <= i) & (ids[i] == ids[j])

    check_mask_mod(packed, "global", lengths=[30], document_ids=ids)
    check_mask_mod(packed, "input x; same(x)", lengths=[30], inputs={"x": ids})
    with pytest.raises(AssertionError, match="query 11 misses key 0"):
        check_mask_mod(packed, "global", lengths=[30])
    with pytest.raises(ValueError, match="give their length"):
        check_mask_mod(packed, "global", document_ids=ids)
