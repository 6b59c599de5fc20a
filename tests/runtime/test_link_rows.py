"""A table of links gives the same result however a text is cut into calls, or the call raises."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import attnspec

TERMS = ["links(t)", "links(t, block=2, query_block=1)", "links(t, block=1 + h)", "~links(t) & local(5)"]


def chunks(stack, qkv, arrays, cuts, rows_for, way):
    """Yields each chunk's slots and output, from a cache or from all the keys so far."""
    cache = stack.new_cache()
    for start, stop in pairwise(cuts):
        first = start if way == "cache" else 0
        keywords = {name: x[:, first:stop] for name, x in arrays.items()}
        keywords["inputs"] = {"t": rows_for(start, stop)}
        tensors = qkv[0, :, :, start:stop], *qkv[1:, :, :, first:stop]
        if way == "reference":
            out = torch.from_numpy(attnspec.reference(stack[0].layer, *tensors, **keywords)).float()
        else:
            out = stack[0](*tensors, **keywords, cache=cache if way == "cache" else None)
        yield slice(start, stop), out


@pytest.mark.parametrize(
    ("backend", "way"), [("cpu", "cache"), ("blocksparse", "cache"), ("cpu", "keys"), ("cpu", "reference")]
)
@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_no_cut_gives_another_result(backend, way, seed):
    rng, length = np.random.default_rng(seed), 12
    term = rng.choice([*TERMS, "links(t, by_slot=true)", "links(t, by_slot=true)"])
    stack = attnspec.compile(f"input t; local(1) | {term}", backend)
    qkv = torch.from_numpy(rng.standard_normal((3, 2, 2, length, 8), np.float32))
    real = (rng.random((2, length)) < rng.choice([0.7, 1])) & (np.arange(length) < rng.choice([7, length]))
    ids = (np.arange(length) + rng.integers(3, size=(2, 1))) // rng.integers(2, 7)
    arrays = {"attention_mask": real, "document_ids": ids}
    arrays = {name: x for name, x in arrays.items() if rng.random() < 0.6}
    whole = torch.from_numpy(rng.integers(-1, 5, (length, 2)))
    expected = stack[0](*qkv, **arrays, inputs={"t": whole})

    def cuts_with(size):
        start = rng.integers(length - size + 1)
        return sorted({0, start, start + size, length, *rng.integers(start + 1, size=2)})

    def holds(cuts, rows_for):
        """Whether every chunk was taken."""
        try:
            for slots, out in chunks(stack, qkv, arrays, cuts, rows_for, way):
                assert_close(out, expected[:, :, slots])
        except ValueError as error:
            assert "input 't' has" in str(error)
            return False
        return True

    assert holds(cuts_with(rng.integers(1, length)), lambda *_: whole)
    for rows in range(2, length):  # the shorter tables that one pass takes, with a chunk of just that size
        try:
            stack[0](*qkv, **arrays, inputs={"t": whole[:rows]})
        except ValueError:
            continue
        holds(cuts_with(rows), lambda *_, rows=rows: whole[:rows])
    # A chunk that is one document from its start has a whole table of its own, so those are left out.
    if "h" not in term and ("by_slot" in term or "document_ids" not in arrays):
        were_taken = holds([0, 5, 6, 7, length], lambda start, stop: whole[start:stop])
        assert were_taken or (arrays and "by_slot" not in term)


def test_a_whole_table_of_a_chunks_size_raises_and_leaves_the_cache_as_it_was():
    stack, qkv = attnspec.compile("input t; local(1) | links(t)"), torch.randn(3, 1, 1, 16, 8)
    table, ids, cache = torch.randint(5, (9, 2)), torch.arange(16)[None] // 5, stack.new_cache()

    def feed(slots, rows):
        return stack[0](
            *qkv[..., slots, :], inputs={"t": table[:rows]}, document_ids=ids[:, slots], cache=cache
        )

    feed(slice(8), rows=8)
    with pytest.raises(ValueError, match=r"by_slot=true.*a spare row"):
        feed(slice(8, 16), rows=8)
    assert_close(feed(slice(8, 16), rows=9), stack[0](*qkv, inputs={"t": table}, document_ids=ids)[:, :, 8:])


def test_padding_in_an_earlier_call_is_remembered():
    stack, x = attnspec.compile("input t; links(t)"), torch.randn(1, 1, 4, 8)
    table, cache = torch.zeros(4, 1, dtype=torch.long), stack.new_cache()
    stack[0](x, x, x, inputs={"t": table}, attention_mask=[[0, 1, 1, 1]], cache=cache)
    with pytest.raises(ValueError, match="by_slot=true"):
        stack[0](*[x[:, :, :1]] * 3, inputs={"t": table[:1]}, cache=cache)
