"""Each path through the forward and backward kernels, against the reference."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from attnspec.backends.interface import Outputs
from attnspec.backends.reference import backend as reference_tensors
from attnspec.backends.triton import tuning
from attnspec.backends.triton.covering import Walk
from attnspec.backends.triton.schedule import Schedule
from attnspec.backends.triton.tuning import Shape, Tuning
from attnspec.compiler.plan import box_search
from tests.backends.triton.calls import call

triton = pytest.importorskip("attnspec.backends.triton.backend")

EVERY_OPTION = {"softcap": 2.0, "alibi": True, "sinks": True, "dropout_p": 0.3}
PADDING = np.array([[0] * 5 + [1] * 21, [1] * 9 + [0] * 2 + [1] * 12 + [0] * 3])
DOCUMENTS = np.array([[0] * 8 + [1] * 18, [0] * 26])
IMAGE = "bidirectional; where(abs(i // 8 - j // 8) <= 5 and abs(i % 8 - j % 8) <= 4)"  # some tiles are full
PLANNED_LINKS = "bidirectional; input t; links(t) & links(t, by_slot=true)"  # under `&`, the host plans them
STRIPES = "local(40) | where(44 <= i - j < 50 or 53 <= i - j < 60)"


def tune(monkeypatch, held=16, streamed=16, workers=1, shortest_split=99):
    choice = Tuning((Shape(held, streamed),), Shape(32, 1), 64, workers, shortest_split)
    monkeypatch.setattr(tuning, "choose", lambda *_: choice)


def check(case, tolerance=2e-5):
    """Compare all that the backend returns, and give the launches that it took."""
    names = "out", "lse", "grad_q", "grad_k", "grad_v", "delta", *case.scoring.learned
    got, wanted = (dict(zip(names, case.on(each), strict=True)) for each in (triton, reference_tensors))
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance)
    schedules = [each for each in case.work._derived.values() if isinstance(each, Schedule)]
    return [launch for schedule in schedules for launch in schedule.launches]


@pytest.mark.parametrize(("held", "streamed"), [(32, 16), (16, 32)])
def test_full_and_edge_tiles_of_several_runs(monkeypatch, held, streamed):
    tune(monkeypatch, held, streamed)
    launches = check(call("local(50) | sinks(3)", 83))
    assert [(each.walk, each.parts) for each in launches] == [(Walk.STRIDED, 0)] * 2


def test_a_dilation_is_read_at_strided_addresses(monkeypatch):
    tune(monkeypatch)
    assert {each.walk for each in check(call("local(20, dilation=2)", 63))} == {Walk.STRIDED}


@pytest.mark.parametrize("options", [{}, EVERY_OPTION])
def test_gathered_keys_and_passes_that_join(monkeypatch, options):
    tune(monkeypatch)
    assert Walk.GATHERED in {each.walk for each in check(call("fixed(8, 4)", 45, options=options))}


@pytest.mark.parametrize("options", [{}, EVERY_OPTION])
def test_scattered_links_go_by_lists(monkeypatch, options):
    tune(monkeypatch)
    table = np.arange(24)[:, None] * [7, 11] % 24
    launches = check(call(PLANNED_LINKS, 24, heads=(2, 1), options=options, inputs={"t": table}))
    assert {each.walk for each in launches} == {Walk.LISTED}


def test_a_long_list_is_split(monkeypatch):
    tune(monkeypatch, workers=8, shortest_split=3)
    table = np.stack([np.arange(12), 4 * (np.arange(12) % 2)], axis=1)
    launches = check(call(PLANNED_LINKS, 12, inputs={"t": table}))
    assert any(each.walk == Walk.LISTED and each.parts for each in launches)


def test_a_bit_mask(monkeypatch):
    tune(monkeypatch)
    launches = check(call("where((i * j + i) % 1009 % 2 == 0)", 60))
    assert any(each.masked for each in launches)


@pytest.mark.parametrize(("held", "streamed", "length"), [(16, 16, 70), (128, 128, 150)])
def test_tiles_that_several_intervals_reach(monkeypatch, held, streamed, length):
    tune(monkeypatch, held, streamed)
    assert all(each.overlaps for each in check(call(STRIPES, length, heads=(2, 1))))


@pytest.mark.parametrize(("chunks_per_token", "workers"), [(24, 1), (1, 16)], ids=["keys", "split chunks"])
def test_a_window_on_an_image(monkeypatch, chunks_per_token, workers):
    tune(monkeypatch, workers=workers, shortest_split=2)
    monkeypatch.setattr(box_search, "_CHUNKS_PER_TOKEN", chunks_per_token)
    launches = check(call(IMAGE, 75))
    assert [(each.band_words, each.parts > 0) for each in launches] == [(1, workers > 1)] * 2


def test_bands_for_each_head_with_padding_documents_and_every_option(monkeypatch):
    tune(monkeypatch)
    arguments = {"attention_mask": PADDING, "document_ids": DOCUMENTS, "queries": 19}
    pattern = "where(abs(i * 7 % 31 - j * 7 % 31) < 9 + h and (i - j) % (h + 1) == 0)"
    launches = check(call(pattern, 26, heads=(2, 1), batch_size=2, options=EVERY_OPTION, **arguments))
    assert all(each.band_words for each in launches)


def test_bands_that_take_two_words(monkeypatch):
    tune(monkeypatch)
    values = np.random.default_rng(0).integers(0, 99, (6, 1, 40))
    pattern = "input a, b, c, d, e, f; " + " & ".join(f"where({x}[i] - {x}[j] < 40)" for x in "abcdef")
    launches = check(call(pattern, 40, inputs=dict(zip("abcdef", values, strict=True))))
    assert {each.band_words for each in launches} == {2}


def test_long_rows_and_columns_are_split(monkeypatch):
    tune(monkeypatch, workers=64, shortest_split=2)
    options = {"sinks": True}
    launches = check(call("bidirectional; global_tokens(2)", 40, batch_size=2, options=options))
    assert sum(each.parts > 0 for each in launches) == 2


def test_heads_with_their_held_patterns_share_a_launch(monkeypatch):
    tune(monkeypatch)
    launches = check(
        call("local(3 + 4 * (h % 2)) & where(h != 2)", 14, heads=(6, 2), options={"sinks": True})
    )
    assert len(launches) == 1 + 2  # two passes add to each KV head's gradient, in turn


def test_padding_and_documents_with_every_option(monkeypatch):
    tune(monkeypatch)
    arguments = {"attention_mask": PADDING, "document_ids": DOCUMENTS, "queries": 19}
    check(call("local(9)", 26, heads=(2, 1), batch_size=2, options=EVERY_OPTION, **arguments))


def test_rows_that_share_a_plan_drop_different_pairs():
    check(call("global", 9, heads=(2, 2), batch_size=2, options={"dropout_p": 0.5}))


@pytest.mark.parametrize("options", [{"scale": 0.0}, {"scale": -0.7}, {"softcap": 1e6}, {"dropout_p": 1.0}])
def test_extreme_options(options):
    check(call("where(j < i - 3)", 20, options=options))


def test_nothing_is_seen():
    assert check(call("where(j > i)", 5, options={"sinks": True})) == []


@pytest.mark.parametrize("dims", [(1, 31), (192, 128)])
def test_head_sizes(dims):
    check(call("global", 17, dims=dims, options={"scale": dims[0] ** -0.5}))


def test_float16_keeps_float32_between_passes(monkeypatch):
    tune(monkeypatch)
    case = call("local(4) | strided(3)", 20, dtype=torch.float16)
    check(case, tolerance=5e-3)
    wide, narrow = (triton.forward(case.problem, dtype)[0] for dtype in (torch.float32, torch.float16))
    assert wide.dtype == torch.float32 and not torch.equal(wide, narrow.float())
    torch.testing.assert_close(wide.half(), narrow)


@pytest.mark.parametrize("axis", range(4))
def test_an_offset_past_32_bits(axis):
    """Each stride fits in 32 bits, and twice it does not. On a CPU, memory that is never touched is free."""
    case = call("global", 3, heads=(3, 3), dims=(3, 3), batch_size=3, dtype=torch.float16)
    strides = [27, 9, 3, 1]
    strides[axis] = 2**30 + 128
    far = torch.empty_strided(case.q.shape, strides, dtype=torch.float16, device=case.q.device).copy_(case.q)
    case.q = case.k = case.v = case.grad_out = far
    check(case, tolerance=5e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:.*interpreter")
@pytest.mark.parametrize(
    ("pattern", "workers", "heads"),
    [("local(40)", 1, 2), ("where(j % 5 < 3)", 8, 1), (STRIPES, 1, 1), (IMAGE.replace("<= 4", "<= 6"), 1, 1)],
)
def test_a_tile_that_is_not_finite_is_redone_in_pieces(monkeypatch, pattern, workers, heads):
    tune(monkeypatch, 32, 32, workers, shortest_split=1)
    case = call(pattern, 67, heads=(heads, 1))
    case.v[:, :, 62, 3] = case.grad_out[:, :, 2, 1] = torch.nan
    torch.testing.assert_close(
        case.on(triton), case.on(reference_tensors), atol=2e-5, rtol=2e-5, equal_nan=True
    )


def test_calls_from_several_threads():
    cases = [call("local(5)", length) for length in (9, 17)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(check, cases))


@pytest.mark.parametrize("workers", [1, 64])  # with many, tiles are split and merged
@pytest.mark.parametrize("spoilt", [None, 0, 2, 3, 4])
def test_another_kernels_results_stand_unless_one_is_not_finite(monkeypatch, workers, spoilt):
    tune(monkeypatch, workers=workers, shortest_split=1)
    case = call("global", 40, heads=(4, 2))
    right = [*triton.forward(case.problem, torch.float32)]
    right += triton.backward(case.problem, Outputs(*right, case.grad_out), torch.float32)[:3]
    given = [x + 1 for x in right]
    for place in 0, 2, 3:  # as transformers lays them out
        given[place] = given[place].transpose(1, 2).contiguous().transpose(1, 2)
    if spoilt is not None:
        given[spoilt][0, 0, 7, 3] = torch.nan
    triton.recompute_nonfinite(case.problem, *given[:2])
    triton.recompute_nonfinite_gradients(case.problem, Outputs(*right[:2], case.grad_out), given[2:])
    mended = {None: (), 0: (0, 1), 2: (2,), 3: (3, 4), 4: (3, 4)}[spoilt]
    torch.testing.assert_close(given, [x + (place not in mended) for place, x in enumerate(right)])


@pytest.mark.parametrize("scale", [0.25, 3.3, 1.1e4, 1.3e6, 2.0**30, 1.7e12])
@pytest.mark.parametrize("options", [{}, {"alibi": True}, {"softcap": 1e7}])
def test_huge_scores_in_16_bits(monkeypatch, scale, options):
    """There the forward pass fuses a weight's exponent, and past some size must not."""
    tune(monkeypatch)
    case = call("global", 24, dtype=torch.float16, options={"scale": scale, **options})
    case.grad_out.fill_(1)
    (out, _, _, _, grad_v, _), wanted = case.on(triton), case.on(reference_tensors)
    assert out.isfinite().all()
    if "softcap" not in options or scale < 1e5:  # else the cap makes ties
        torch.testing.assert_close([out, grad_v], [wanted[0], wanted[4]], atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("dims", [(72, 88), (136, 80)])
def test_a_head_in_two_pieces(dims):
    check(call("local(9)", 20, dims=dims))


def test_tiles_wider_than_a_word_of_bits(monkeypatch):
    tune(monkeypatch, 128, 128)
    check(call("bidirectional; local(150)", 200))
