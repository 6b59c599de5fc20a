import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import attnspec
from attnspec.analysis.density import raster
from attnspec.analysis.sequence import TokenSequence
from tests.analysis.brute import HEADS, givens, layers


def by_cell(mask, found):
    rows, columns = found.query_edges, found.key_edges
    counts = np.add.reduceat(mask[: rows[-1], : columns[-1]].astype(int), rows[:-1], axis=0)
    return np.add.reduceat(counts, columns[:-1], axis=1) / np.outer(np.diff(rows), np.diff(columns))


@settings(max_examples=60)
@given(layers(), givens(), st.integers(1, 24), st.integers(0, HEADS - 1), st.data())
def test_every_cell_agrees_with_the_mask(layer, case, cells, head, data):
    views = st.none() | st.lists(st.integers(0, case.n), min_size=2, max_size=2, unique=True).map(
        lambda ends: range(*sorted(ends))
    )
    sequence = TokenSequence(case.n, **case.keywords(layer))
    found = raster(layer, sequence, cells, head, data.draw(views), data.draw(views))
    assert found.exact
    assert (found.density == by_cell(case.masks(layer)[head], found)).all()


def test_a_bit_mask_is_counted_exactly():
    layer = attnspec.parse("where(i * j % 7 < 3)")[0]
    found = raster(layer, TokenSequence(500), 7)
    assert found.exact
    assert (found.density == by_cell(attnspec.mask(layer, 500), found)).all()


def test_one_global_token_shows_among_many():
    found = raster(attnspec.parse("where(j == 70_000) | strided(64)")[0], TokenSequence(2**18), 8)
    assert found.density[7].tolist() == [1 / 64, 1 / 64, 1 / 64 + 63 / 64 / 2**15, *[1 / 64] * 4, 513 / 2**16]
    assert found.share * 2**36 == attnspec.pairs("where(j == 70_000) | strided(64)", 2**18)


def test_a_long_bit_mask_is_sampled_and_says_so():
    layer = attnspec.parse("where(i * j % 7 == 0)")[0]
    found = raster(layer, TokenSequence(2**18), 4)
    assert not found.exact
    assert found.density[np.tril_indices(4, -1)] == pytest.approx(13 / 49, abs=0.04)
    assert not np.triu(found.density, 1).any()
    assert raster(layer, TokenSequence(2**18), 4, queries=range(2**18 - 50, 2**18), keys=range(50)).exact


def test_each_cell_names_its_main_pass():
    found = raster(attnspec.parse("local(16) | strided(16)")[0], TokenSequence(128), 8)
    assert "% 16" in found.passes[found.main_pass[7, 0]]
    assert found.passes[found.main_pass[7, 7]] == "position"


@pytest.mark.parametrize("view", [range(5, 5), range(9), range(-1, 4)])
def test_a_view_outside_the_sequence_is_refused(view):
    with pytest.raises(ValueError, match="expected some of the tokens 0:8"):
        raster(attnspec.parse("global")[0], TokenSequence(8), 4, keys=view)
