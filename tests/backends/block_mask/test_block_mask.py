import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

import attnspec
from attnspec.backends.block_mask import counting
from attnspec.testing import cases, patterns

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


def masks(text, n, heads, **arrays):
    return np.stack([attnspec.mask(text, n, head, heads=heads, **arrays) for head in range(heads)])


def pairs_by_tile(dense, block):
    padded = np.pad(dense, [(0, 0)] + [(0, -dense.shape[-1] % block)] * 2)
    side = padded.shape[-1] // block
    return padded.reshape(-1, side, block, side, block).sum(axis=(2, 4))


@settings(max_examples=80)
@given(patterns(options=False), cases(max_batch=1), st.sampled_from([4, 1, 3, 16, 128]))
def test_tiles_and_exports_equal_the_mask(text, case, block):
    check_exports(attnspec.parse(text)[0], case, block)


def check_exports(layer, case, block):
    arrays, n = case.sequence(layer), case.length
    expected = masks(layer, n, case.heads, **arrays)
    made = attnspec.block_mask(layer, n, block, heads=case.heads, **arrays)
    pairs = pairs_by_tile(expected[: made.heads], block)
    np.testing.assert_array_equal(made.full, np.argwhere(pairs == block**2))
    np.testing.assert_array_equal(made.partial, np.argwhere((pairs > 0) & (pairs < block**2)))
    np.testing.assert_array_equal(np.broadcast_to(made.to_dense(), expected.shape), expected)
    last = case.heads - 1
    bsr = made.to_bsr(last)
    assert (bsr.blocksize, len(bsr.indices)) == ((block, block), np.count_nonzero(pairs[-1]))
    np.testing.assert_array_equal(bsr.toarray(), np.pad(expected[last], (0, -n % block)))
    np.testing.assert_array_equal(
        create_mask(made.to_flex(batch_size=1).mask_mod, 1, case.heads, n, n, "cpu")[0], expected
    )
    one = attnspec.block_mask(layer, n, block, head=last, heads=case.heads, **arrays)
    np.testing.assert_array_equal(one.to_dense(), expected[last])


def test_a_tile_that_two_passes_fill_is_full():
    made = attnspec.block_mask("bidirectional; strided(2) | where(j % 2 == 0 or i % 2 == 0)", 16, 4)
    assert (len(made.full), len(made.partial)) == (16, 0)


@pytest.mark.parametrize("text", ["strided(7) | local(40)", "where(i * j % 7 < 6)"])
def test_counting_in_chunks(text, monkeypatch):
    monkeypatch.setattr(counting, "_CHUNK", 50)
    pairs = pairs_by_tile(masks(text, 200, 1), 4)
    np.testing.assert_array_equal(attnspec.block_mask(text, 200, 4).full, np.argwhere(pairs == 16))


def test_a_million_tokens():
    made = attnspec.block_mask("local(1024) | sinks(4)", 2**20)
    rows = 2**13
    assert len(made.full) == 7 * rows - 28
    assert len(made.partial) == rows + (rows - 8) + (rows - 9)  # the diagonal, the far edge, the sinks


@pytest.mark.parametrize("n", [512, 600])
def test_flex_lists_the_tiles_that_torch_finds(n):
    ours = attnspec.block_mask("local(300) | sinks(4)", n).to_flex()
    theirs = create_block_mask(lambda b, h, i, j: (j <= i) & ((i - j < 300) | (j < 4)), 1, 1, n, n, "cpu")
    for name in ("kv_num_blocks", "full_kv_num_blocks", "q_num_blocks", "full_q_num_blocks"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name))
    assert torch.equal(ours.to_dense(), theirs.to_dense())


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_flex_attention_runs_it(compiled):
    # Eager FlexAttention reads only the mask_mod; compiled, it also follows the tiles.
    text = "local(260) | where(h == 1) & strided(3) | where(j < 40 and i * j % 7 == 1)"
    text += " | where(h == 0 and (i - j) % 50 < 20)"
    n, real = 450, np.arange(450) < 440
    q, k, v = torch.randn(3, 2, 2, n, 16)
    made = attnspec.block_mask(text, n, heads=2, attention_mask=real)
    assert len(made.full) > 0
    attend = torch.compile(flex_attention, dynamic=False) if compiled else flex_attention
    expected = attnspec.reference(text, q, k, v, attention_mask=real[None])
    np.testing.assert_allclose(attend(q, k, v, block_mask=made.to_flex()), expected, atol=1e-5)


def test_heads_come_from_the_file():
    assert attnspec.block_mask("model heads=3; random(2)", 9).to_dense().shape == (3, 9, 9)
    assert attnspec.block_mask("model heads=3; local(2)", 9).to_dense().shape == (9, 9)


def test_nothing_to_see():
    assert attnspec.block_mask("global", 0).to_dense().shape == (0, 0)
    assert attnspec.block_mask("where(j > i)", 9, 4).to_bsr().nnz == 0


@pytest.mark.parametrize(
    ("text", "keywords", "cause"),
    [
        ("where(h < 2)", {}, "number of heads is unknown"),
        ("random(2)", {}, "number of heads is unknown"),
        ("global", {"block": 0}, "block=0"),
        ("global", {"head": 4, "heads": 4}, "from 0 to 3"),
        ("global", {"block": 2**40}, "expected 1 to 65,536"),
        ("where(h < i)", {"head": 2**70}, "from 0 to 4095"),
        ("global", {"batch_size": 0}, "batch_size=0"),
        ("global", {"document_ids": np.zeros((2, 8), int)}, r"expected \(batch, length\) = \(1, 8\)"),
        ("global", {"heads": 0}, "heads is 0"),
        ("global; global", {}, "one layer"),
        ("input x; same(x)", {}, "missing inputs"),
    ],
)
def test_bad_arguments(text, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        attnspec.block_mask(text, 8, **keywords)


def test_bsr_needs_a_head_where_they_differ():
    with pytest.raises(ValueError, match="BSR holds one"):
        attnspec.block_mask("where(h < 1)", 8, heads=2).to_bsr()


@pytest.mark.parametrize(
    "term",
    [
        "local(2 + 6 * b)",
        "local(w[b % 3]) & where(x[i] != x[j] or i == j)",
        "local(1 + h) | strided(2 + b) | where(m[b, 0, i, j])",
        "local(1) | random(1, seed=b) | links(t) & where(b != 1)",
        "local(1) | where((i * j + b) % 7 == 0)",
    ],
)
def test_flex_gives_each_batch_row_its_own_mask(term):
    text, (q, k, v) = f"input w, x, m, t; {term}", torch.randn(3, 3, 2, 20, 8)
    inputs = {"w": [1, 9, 4], "x": torch.randint(3, (1, 20)), "t": torch.randint(9, (20, 1))}
    inputs["m"] = torch.rand(1, 1, 20, 20) < 0.1
    arrays = {"inputs": inputs, "document_ids": torch.arange(20)[None] // 13}
    made = attnspec.block_mask(text, 20, 4, heads=2, **arrays)
    with pytest.raises(ValueError, match=r"reads `b`.*batch_size"):
        made.to_flex()
    flex = made.to_flex(batch_size=3)
    torch.testing.assert_close(
        flex_attention(q, k, v, block_mask=flex), attnspec.attention(q, k, v, text, **arrays)
    )
    # Eager FlexAttention reads only the `mask_mod`, so the tiles are checked apart.
    theirs = create_block_mask(flex.mask_mod, 3, made.heads, 20, 20, "cpu", BLOCK_SIZE=4)
    assert torch.equal(flex.to_dense(), theirs.to_dense())
    assert torch.equal(flex.full_kv_num_blocks, theirs.full_kv_num_blocks)


def test_flex_needs_no_batch_size_where_b_only_picks_a_shared_entry():
    inputs = {"m": np.eye(8, dtype=bool)[None]}
    made = attnspec.block_mask("input m; where(m[b, i, j])", 8, 4, inputs=inputs)
    assert made.to_flex().shape == made.to_flex(batch_size=5).shape == (1, 1, 8, 8)
    with pytest.raises(ValueError, match="batch_size=0"):
        made.to_flex(batch_size=0)


@pytest.mark.parametrize(
    ("text", "rows", "compiled"),
    [
        ("local(2 + 6 * b)", 1, False),
        ("local(2 + 6 * b)", 2, False),
        ("where(b == 1)", 1, False),  # row 0 has no pass
        ("bidirectional; where(b == 0)", 1, True),  # row 0 has no partial tile
    ],
)
def test_flex_raises_on_more_rows_than_it_was_made_for(text, rows, compiled):
    flex = attnspec.block_mask(text, 128).to_flex(batch_size=rows)
    attend = torch.compile(flex_attention, dynamic=False) if compiled else flex_attention
    q, k, v = torch.randn(3, rows + 1, 1, 128, 16)
    first = q[:rows], k[:rows], v[:rows]
    torch.testing.assert_close(flex_attention(*first, block_mask=flex), attnspec.attention(*first, text))
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        attend(q, k, v, block_mask=flex)


@pytest.mark.parametrize("queries", [20, 7])
@pytest.mark.parametrize("term", ["local(3)", "local(w[b] + h)", "same(x)", "local(1) | links(t)"])
def test_flex_takes_arrays_with_a_batch_axis(term, queries):
    text = f"input w, x, t; {term}"
    q = torch.randn(3, 2, queries, 8)
    k, v = torch.randn(2, 3, 2, 20, 8)
    arrays = {
        "inputs": {"w": [1, 9, 4], "x": torch.randint(3, (3, 20)), "t": torch.randint(9, (3, 1, 20, 1))},
        "attention_mask": torch.arange(20) >= torch.tensor([[2], [0], [5]]),
        "document_ids": torch.arange(20) // torch.tensor([[13], [20], [8]]),
    }
    made = attnspec.block_mask(text, 20, 4, queries=queries, heads=2, batch_size=3, **arrays)
    flex = made.to_flex()
    torch.testing.assert_close(
        flex_attention(q, k, v, block_mask=flex), attnspec.attention(q, k, v, text, **arrays)
    )
    seen = create_mask(flex.mask_mod, 3, made.heads, queries, 20, "cpu")
    np.testing.assert_array_equal(made.to_dense().reshape(seen[0].shape), seen[0])
    theirs = create_block_mask(flex.mask_mod, 3, made.heads, queries, 20, "cpu", BLOCK_SIZE=4)
    assert torch.equal(flex.to_dense(), theirs.to_dense())
    assert torch.equal(flex.full_kv_num_blocks, theirs.full_kv_num_blocks)
    with pytest.raises(ValueError, match="batch_size=2; block_mask got 3"):
        made.to_flex(batch_size=2)
