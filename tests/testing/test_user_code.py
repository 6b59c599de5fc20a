from itertools import product

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnspec
from attnspec.testing import Case, check_attention, check_case, check_mask_mod, check_score_mod, tasks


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


@pytest.mark.parametrize("text", ["local(5)", "bidirectional; local(5)", "cross; local(5)"])
def test_cases_have_all_and_only_what_the_function_takes(monkeypatch, text):
    layer = attnspec.parse(text)[0]
    drawn = tasks.draw(tasks.cases(cross=layer.cross, own_queries=True, dropout=True), 10, seed=0)
    monkeypatch.setattr(tasks, "draw", lambda *_: drawn)  # drawing again for each switch would be slow
    largest = Case(40, heads=4, kv_heads=2, head_dim=8, value_dim=8, dtype="float16")
    for padding, documents, fewer, own, trees in product([False, True], repeat=5):
        switches = {"padding": padding, "documents": documents, "fewer_queries": fewer, "own_queries": own}
        cases = [
            task.case
            for task in tasks.function_tasks(layer, 2, 0, largest, gradients=True, trees=trees, **switches)
        ]
        assert {(x.heads, x.kv_heads, x.head_dim, x.dtype, x.dropout_p, x.strided) for x in cases} == {
            (4, 2, 8, "float16", 0, False)
        }
        assert max(x.longest for x in cases) == 40
        assert any(x.padding for x in cases) == padding and any(x.documents for x in cases) == documents
        assert any(x.query_padding is not None for x in cases) == (own or (layer.cross and padding))
        assert any(x.query_documents for x in cases) == (documents and (own or layer.cross))
        assert any(x.first_query > 0 and not x.has_own_queries for x in cases) == (fewer or layer.cross)
        assert any(x.forks for x in cases) == (trees and layer.causal)
        assert not any(x.needs_query_mask(layer) for x in cases)


def test_a_function_that_takes_its_input_for_sorted_is_caught():
    text = "input t; along(t, local(9))"

    def attend(q, k, v, inputs):
        times = inputs["t"] if q.shape[2] < 140 else inputs["t"].sort().values
        return attnspec.attention(q, k, v, text, inputs={"t": times})

    with pytest.raises(AssertionError, match="which the pattern"):
        check(attend, text, gradients=False)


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


def test_a_function_with_a_learned_bias():
    def biased(change):
        def attend(q, k, v, inputs):
            slots, table = torch.arange(q.shape[2]), change(inputs["t"])
            distance = slots[:, None] - slots
            bias = table[:, distance.clamp(0, table.shape[1] - 1)].masked_fill(distance < 0, -torch.inf)
            return scaled_dot_product_attention(q, k, v, bias)

        return attend

    text = "input t; global with score = qk + t[h, min(i - j, 9)]"
    assert "gradients" in check(biased(lambda t: t), text).checks
    with pytest.raises(AssertionError, match="the gradient of input 't' is wrong at entry"):
        check(biased(torch.Tensor.detach), text)


def test_score_mods():
    table = torch.randn(3, 20, requires_grad=True)
    text, given = "input t; local(20) with softcap=30, score = qk + t[h, i - j]", {"inputs": {"t": table}}

    def mod(cap=30, last=19):  # reading past the table on hidden pairs
        return lambda s, b, h, i, j: (
            cap * torch.tanh(s / cap) + table[h, torch.where(i - j == 19, last, i - j)]
        )

    check_score_mod(mod(), text, **given, mask_mod=lambda b, h, i, j: (j <= i) & (i - j < 20))
    with pytest.raises(AssertionError, match=r"query 19 and key 0 \(batch row 0, head 0, length 22\)"):
        check_score_mod(mod(last=18), text, **given)
    with pytest.raises(AssertionError, match="the score_mod gives"):
        check_score_mod(mod(cap=31), text, **given)
    with pytest.raises(AssertionError, match=r"query 20 sees key 0, which the pattern hides \(batch row 1"):
        check_score_mod(mod(), text, **given, mask_mod=lambda b, h, i, j: (j <= i) & (i - j < 20 + b))


def test_a_score_mod_for_an_option_or_one_that_hides_pairs():
    check_score_mod(
        lambda s, b, h, i, j: s + (j - i) * torch.exp2(-h - 1.0), "global with alibi", heads=8, lengths=[70]
    )
    text = "global with score = qk if j != 3 else -inf"
    check_score_mod(lambda s, b, h, i, j: torch.where(j == 3, -torch.inf, s), text, lengths=[9])
    with pytest.raises(AssertionError, match=r"query 3 and key 3 .* expected -inf"):
        check_score_mod(lambda s, b, h, i, j: torch.where(j == 3, -1e9, s), text, lengths=[9])


def test_a_score_mod_takes_its_sizes_from_the_inputs():
    gate, text = torch.randn(3, 5, 33), "input g; global with score = qk + g[b, h, i] - g[b, h, j]"

    def mod(last_row):
        return lambda s, b, h, i, j: s + gate[b, h, i] - gate[b.clamp(max=last_row), h, j]

    check_score_mod(mod(2), text, inputs={"G": gate}, document_ids=torch.arange(33) // 10)
    with pytest.raises(AssertionError, match="batch row 2, head 0, length 33"):
        check_score_mod(mod(1), text, inputs={"g": gate})
    with pytest.raises(ValueError, match="missing inputs"):
        check_score_mod(mod(2), text)
    with pytest.raises(ValueError, match="index `i` reads axis 2 of size 33"):
        check_score_mod(mod(2), text, inputs={"g": gate}, lengths=[8])
    with pytest.raises(attnspec.PatternError, match="index out of range"):
        check_score_mod(mod(2), "input t; global with score = t[i - j]", inputs={"t": torch.ones(4)})


def test_a_function_that_takes_no_query_mask_is_given_none():
    text = "bidirectional; local(5)"

    def wrapper(q, k, v, attention_mask=None):
        return attnspec.attention(q, k, v, text, attention_mask=attention_mask)

    def dense(q, k, v, attention_mask=None):
        count = q.shape[2]
        own = None if attention_mask is None else attention_mask[:, -count:]
        return attnspec.attention(q, k, v, text, attention_mask=attention_mask, query_mask=own)

    check_attention(wrapper, text, padding=True, fewer_queries=True, head_dim=8, max_length=40, seed=0)
    assert "alone" in check_case(dense, text, Case(20, 6, padding=((0, 16, 20),)))


def test_cross_attention():
    def band(q, k, v):
        seen = torch.arange(k.shape[2]) <= torch.arange(q.shape[2])[:, None]
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, seen)

    def from_the_end(q, k, v):
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(max(k.shape[2] - q.shape[2], 0))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, seen)

    sizes = {"head_dim": 16, "max_length": 40, "examples": 3, "seed": 0}
    check_attention(band, "cross; where(j <= i)", **sizes)
    with pytest.raises(AssertionError, match="sees key 1, which the pattern hides"):
        check_attention(from_the_end, "cross; where(j <= i)", **sizes)


@pytest.mark.parametrize(("text", "own"), [("cross; local(5)", False), ("local(5)", True)])
def test_queries_with_a_mask_and_ids_of_their_own(text, own):
    def check(ignored):
        def function(q, k, v, **arrays):
            if ignored in arrays:
                arrays[ignored] = torch.ones_like(arrays[ignored])
            return attnspec.attention(q, k, v, text, **arrays)

        sizes = {"head_dim": 16, "max_length": 40, "examples": 3, "seed": 0}
        check_attention(function, text, padding=True, documents=True, own_queries=own, **sizes)

    check(None)
    for name in ("query_mask", "query_document_ids"):
        with pytest.raises(AssertionError):
            check(name)
