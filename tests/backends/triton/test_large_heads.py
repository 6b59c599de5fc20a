"""Heads that are held in pieces, on each path through the kernels."""

import pytest
import torch

from attnspec.backends.reference import backend as reference_tensors
from attnspec.backends.triton.covering import Walk
from tests.backends.triton.calls import call, fenced_table
from tests.backends.triton.steps import Steps
from tests.backends.triton.test_kernels import EVERY_OPTION, check, tune

triton = pytest.importorskip("attnspec.backends.triton.backend")

LATENT = 576, 512


def large(pattern, length, dims, options=None, **keywords):
    return call(pattern, length, dims=dims, options={"scale": dims[0] ** -0.5, **(options or {})}, **keywords)


@pytest.mark.parametrize("dims", [(512, 512), (320, 384), (257, 1), (3, 575)])
def test_head_sizes(dims):
    check(large("global", 9, dims))


def test_values_that_are_the_leading_columns_of_the_keys():
    case = large("global", 9, LATENT, heads=(2, 1), dtype=torch.float16)
    case.v = case.k[..., :512]
    check(case, 1e-2)


def test_passes_that_join_with_every_option(monkeypatch):
    tune(monkeypatch)
    assert len(check(large("local(3) | strided(4)", 16, (300, 270), EVERY_OPTION))) > 2


def test_tiles_that_are_split(monkeypatch):
    tune(monkeypatch, workers=64, shortest_split=1)
    launches = check(large("bidirectional; global_tokens(1)", 18, (270, 300), {"sinks": True}))
    assert sum(each.parts > 0 for each in launches) == 2


def test_lists_and_the_gradient_of_a_table(monkeypatch):
    tune(monkeypatch)
    pattern = "bidirectional; input t; where(j == i * 7 % 24 or j == i * 11 % 24) with score = qk * t[j % 5]"
    launches = check(large(pattern, 24, LATENT, tables={"t": fenced_table(5)}))
    assert {each.walk for each in launches} == {Walk.LISTED}


@pytest.mark.filterwarnings("ignore::RuntimeWarning:.*interpreter")
@pytest.mark.parametrize(("held", "length", "column"), [(32, 20, 130), (4, 6, 269)])
def test_nan_in_a_later_piece_reaches_only_those_who_see_it(monkeypatch, held, length, column):
    tune(monkeypatch, held)
    case = large("local(2)", length, (260, 270))
    case.v[:, :, 1, column] = torch.nan
    got, wanted = case.on(triton), case.on(reference_tensors)
    assert got[0].isnan().nonzero()[:, 2:].tolist() == [[1, column], [2, column]]
    torch.testing.assert_close(got, wanted, atol=2e-5, rtol=2e-5, equal_nan=True)


@pytest.mark.parametrize("dims", [LATENT, (257, 321)])
def test_decoding(dims):
    steps = Steps("local(20) | sinks(2)", 1, (3, 1), dims, latent=dims == LATENT, sink_logits=torch.randn(3))
    steps.prompt(39).step()
    assert steps.store.contents.tables.values_in_keys == (dims == LATENT)
