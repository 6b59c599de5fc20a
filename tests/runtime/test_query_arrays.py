"""What calls on two sequences refuse, and how they go through torch's tracers."""

import io
import pickle

import pytest
import torch

import attnspec

Q, K = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8)
PADDED = [[1, 1, 1, 1, 0]]


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        (
            "bidirectional; global",
            {"attention_mask": PADDED},
            r"`cross`.*query_mask=attention_mask\[:, -3:\]",
        ),
        ("cross; global", {"document_ids": [[0, 0, 1, 1, 1]]}, "pass query_document_ids"),
        ("cross; global", {"query_document_ids": [[0, 0, 1]]}, "without document_ids"),
        ("cross; global", {"query_mask": PADDED}, r"query_mask has shape \(1, 5\)"),
        ("cross; global", {"query_mask": [[1, 2, 0]]}, "query_mask holds 2"),
        (
            "global",
            {"query_document_ids": [[4, 1, 4]], "document_ids": [[4] * 5]},
            "query_document_ids has id 4",
        ),
        (
            "global",
            {"query_document_ids": [[4] * 3], "document_ids": [[4, 4, 1, 4, 4]]},
            "^document_ids has id 4",
        ),
        ("cross; input x; same(x)", {"inputs": {"x": PADDED}}, "index `i`.* each of 3 queries"),
        (
            "bidirectional; random(1)",
            {"query_mask": [[1] * 3], "attention_mask": [[1, 1, 0, 0, 0]]},
            "more queries than keys",
        ),
    ],
)
def test_refusals(text, keywords, message):
    with pytest.raises(ValueError, match=message):
        attnspec.attention(Q, K, K, text, **keywords)
    with pytest.raises(ValueError, match=message):
        attnspec.reference(text, Q, K, K, **keywords)


def test_files_that_differ_in_their_first_line_share_no_plan():
    outs = [attnspec.attention(Q, K, K, f"{line}; local(1)") for line in ("bidirectional", "cross")]
    torch.testing.assert_close(outs, [K[:, :, 2:], K[:, :, :3]])
    attnspec.attention(Q, K, K, "global", attention_mask=PADDED)
    with pytest.raises(ValueError, match="`cross`"):
        attnspec.attention(Q, K, K, "bidirectional; causal", attention_mask=PADDED)
    with pytest.raises(ValueError, match=r"more queries than keys.*`cross`"):
        attnspec.attention(K.double(), Q.double(), Q.double(), "bidirectional; global")


def test_a_score_is_refused_at_negative_positions_though_its_pattern_was_planned():
    arrays = {"query_mask": [[1] * 3], "attention_mask": [[1, 1, 0, 0, 0]]}
    attnspec.attention(Q, K, K, "bidirectional; global", **arrays)
    with pytest.raises(ValueError, match="more queries than keys"):
        text = "bidirectional; input g; global with score = qk * g[i]"
        attnspec.attention(Q, K, K, text, inputs={"g": torch.rand(1, 5)}, **arrays)


def test_the_upgrade_step_gives_what_a_bidirectional_call_gave():
    mask = torch.tensor(PADDED)
    out = attnspec.attention(
        K[:, :, 2:], K, K, "bidirectional; local(3)", attention_mask=mask, query_mask=mask[:, -3:]
    )
    torch.testing.assert_close(
        out, attnspec.attention(K, K, K, "bidirectional; local(3)", attention_mask=mask)[:, :, 2:]
    )


def test_a_query_mask_alone_leaves_queries_in_their_documents():
    zeros, values = torch.zeros(1, 1, 4, 4), torch.eye(4)[None, None]
    out = attnspec.attention(
        zeros, zeros, values, "global", document_ids=[[0, 0, 1, 1]], query_mask=[[1, 1, 1, 0]]
    )
    assert (out[0, 0] > 0).int().tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0]]


def test_varlen_says_what_stands_for_flash_attentions_keywords():
    with pytest.raises(TypeError, match="takes no causal: the pattern"):
        attnspec.varlen(Q[0], Q[0], Q[0], "global", [0, 2], [0, 2], causal=True)


def test_a_cache_takes_neither():
    with pytest.raises(ValueError, match="needs no cache"):
        attnspec.compile("cross; global").new_cache()
    stack = attnspec.compile("global")
    with pytest.raises(ValueError, match="takes no query_mask"):
        stack[0](Q, Q, Q, query_mask=[[1, 1, 0]], cache=stack.new_cache())


def test_a_cross_file_prints_pickles_and_yields_to_a_name_of_the_files_own():
    stack = attnspec.compile("CROSS\nwhere(j < n - 1) x2")
    assert (
        str(stack.layout) == "cross\nwhere(j < n - 1) x2"
        and attnspec.parse(str(stack.layout)) == stack.layout
    )
    assert pickle.loads(pickle.dumps(stack)).layout.cross
    assert attnspec.parse("cross; global; let cross = local(2)") == attnspec.parse("local(2); global")
    for text in ("bidirectional; cross; global", "global; cross"):
        with pytest.raises(attnspec.PatternError, match="before the first layer"):
            attnspec.parse(text)


@pytest.mark.parametrize(
    ("of_queries", "message"),
    [
        ([1, 2, 3], "cu_seqlens_q starts at 1"),
        ([0, 4, 3], "cu_seqlens_q falls from 4 to 3"),
        ([0, 1, 2], "ends at 2; expected the number of tokens, 3"),
        ([0, 3], "has 2 entries and cu_seqlens_k 3"),
        ([0.0, 1.0, 3.0], "expected a vector of integers"),
        ([[0, 1, 3]], "expected a vector of integers"),
        ([], "expected a vector of integers"),
    ],
)
def test_bad_cu_seqlens(of_queries, message):
    q, k = Q[0].transpose(0, 1), K[0].transpose(0, 1)
    with pytest.raises(ValueError, match=message):
        attnspec.varlen(q, k, k, "global", of_queries, [0, 2, 5])


class Ragged(torch.nn.Module):
    def forward(self, q, k, of_queries, of_keys):
        return attnspec.varlen(q, k, k, "local(3)", of_queries, of_keys)


def test_varlen_compiles_and_exports():
    def arguments(*starts):
        q, k = (torch.randn(each[-1], 2, 8, requires_grad=True) for each in starts)
        return q, k, *map(torch.tensor, starts)

    first, second = arguments([0, 2, 3], [0, 4, 9]), arguments([0, 1, 1, 6], [0, 5, 5, 11])
    sequences, stored = torch.export.Dim("sequences"), io.BytesIO()
    shapes = [{0: size} for size in (*torch.export.dims("queries", "keys"), sequences, sequences)]
    torch.export.save(torch.export.export(Ragged(), first, dynamic_shapes=shapes), stored)
    for traced in (
        torch.compile(Ragged(), fullgraph=True, backend="aot_eager"),
        torch.export.load(stored).module(),
    ):
        for each in first, second:
            outs = traced(*each), Ragged()(*each)
            torch.testing.assert_close(
                *[(out, *torch.autograd.grad(out.square().sum(), each[:2])) for out in outs]
            )
