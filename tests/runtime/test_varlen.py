"""`varlen` with padding and a layer's other keywords gives what each sequence's real tokens give alone."""

import io
from itertools import pairwise, product

import pytest
import torch
from torch.testing import assert_close

import attnspec

TEXT = "input x, g, t; local(3) | same(x) | links(t) | top(1, block=2) with alibi, score = qk + g[i] * g[j]"


def alone(text, q, k, v, starts, real_queries, real_keys, inputs, **keywords):
    """The slots of the real queries, and their output and log-sum-exp from a call for each sequence."""
    slots, results = [], []
    for (first, first_key), (end, key_end) in pairwise(zip(*starts, strict=True)):
        own = first + real_queries[first:end].nonzero()[:, 0]
        keys = first_key + real_keys[first_key:key_end].nonzero()[:, 0]
        tensors = (x.transpose(0, 1)[None] for x in (q[own], k[keys], v[keys]))
        cut = {"x": inputs["x"][:, keys], "g": inputs["g"][:, keys], "t": inputs["t"]}
        out, lse = attnspec.attention(*tensors, text, inputs=cut, return_lse=True, **keywords)
        slots.append(own)
        results.append((out[0].transpose(0, 1), lse[0].T))
    return torch.cat(slots), *map(torch.cat, zip(*results, strict=True))


@pytest.mark.parametrize("backend", ["cpu", "blocksparse", "reference"])
@pytest.mark.parametrize("header", ["", "bidirectional; "])
@pytest.mark.parametrize("queries", [[7, 0, 9, 6], [3, 0, 9, 5]], ids=["all", "fewer"])
def test_padding_beside_the_other_keywords(backend, header, queries):
    keys = [7, 0, 9, 6]
    real = torch.tensor([*[0, 1, 1, 0, 1, 1, 1], *[1, 0, 1, 1, 1, 1, 1, 0, 0], *[0, 0, 0, 1, 1, 1]]).bool()
    real_queries = torch.cat(
        [x[len(x) - count :] for x, count in zip(real.split(keys), queries, strict=True)]
    )
    starts = [torch.tensor([0, *lengths]).cumsum(0) for lengths in (queries, keys)]
    q = torch.randn(sum(queries), 4, 8, requires_grad=True)
    k, v = (torch.randn(22, 2, 8, requires_grad=True) for _ in range(2))
    inputs = {"x": torch.randint(3, (1, 22)), "g": torch.randn(1, 22), "t": torch.randint(9, (9, 1))}
    masks = [{}, {"query_mask": real_queries[None]}]
    options = [{}, {"scale": 0.2, "softcap": 3.0}, {"sink_logits": torch.randn(4)}]
    for mask, option in product(masks, options):
        keywords = {"backend": backend, **option}
        given = {"attention_mask": real[None], "inputs": inputs, "return_lse": True, **mask, **keywords}
        out, lse = attnspec.varlen(q, k, v, header + TEXT, *starts, **given)
        slots, *expected = alone(header + TEXT, q, k, v, starts, real_queries, real, inputs, **keywords)
        assert_close([out[slots], lse[slots]], expected)
        assert not out[~real_queries].any()
        assert_close(*(torch.autograd.grad(x.square().sum(), (q, k, v)) for x in (out, expected[0])))


@pytest.mark.parametrize("convert", [torch.Tensor.float, torch.Tensor.tolist, torch.Tensor.numpy])
def test_dropout_drops_what_a_layer_does(convert):
    x, real = torch.randn(7, 2, 8), torch.tensor([[1, 1, 1, 0, 1, 1, 0]])
    keywords = {"attention_mask": convert(real), "dropout_p": 0.4}
    torch.manual_seed(1)
    out = attnspec.varlen(x, x, x, "global", [0, 4, 7], [0, 4, 7], **keywords)
    torch.manual_seed(1)
    row = x.transpose(0, 1)[None]
    expected = attnspec.attention(row, row, row, "global", document_ids=[[0] * 4 + [1] * 3], **keywords)
    assert_close(out, expected[0].transpose(0, 1))


def test_the_queries_of_a_cross_file_share_no_padding():
    q, k = torch.randn(2, 4, 2, 8)
    out = attnspec.varlen(q, k, k, "cross; global", [0, 4], [0, 4], attention_mask=[[1, 1, 0, 0]])
    assert_close(out, attnspec.varlen(q, k[:2], k[:2], "cross; global", [0, 4], [0, 2]))


@pytest.mark.parametrize("queries", [1, 5])
def test_padding_under_another_number_of_queries_needs_their_mask(queries):
    q, k, real = torch.randn(queries, 2, 8), torch.randn(4, 2, 8), [[1, 1, 1, 0]]
    with pytest.raises(ValueError, match=r"sequence 0.*Pass query_mask"):
        attnspec.varlen(q, k, k, "global", [0, queries], [0, 4], attention_mask=real)
    masks = {"attention_mask": real, "query_mask": [[1] * queries]}
    out = attnspec.varlen(q, k, k, "global", [0, queries], [0, 4], **masks)
    assert_close(out, attnspec.varlen(q, k[:3], k[:3], "global", [0, queries], [0, 3]))


def test_a_bad_mask_and_a_cache_are_refused_by_their_own_names():
    x, starts = torch.randn(4, 2, 8), [0, 4]
    with pytest.raises(ValueError, match=r"attention_mask has shape \(1, 3\)"):
        attnspec.varlen(x, x, x, "global", starts, starts, attention_mask=[[1, 1, 0]])
    with pytest.raises(ValueError, match="varlen takes no cache"):
        attnspec.varlen(x, x, x, "global", starts, starts, cache=attnspec.compile("global").new_cache())


class Padded(torch.nn.Module):
    def forward(self, x, starts, real):
        return attnspec.varlen(x, x, x, "local(2)", starts, starts, attention_mask=real)


def test_padding_under_tracers_and_transforms():
    x, starts, real = torch.randn(7, 2, 8), torch.tensor([0, 4, 7]), torch.tensor([[1, 1, 1, 0, 1, 1, 0]])
    torch.export.save(torch.export.export(Padded(), (x, starts, real)), stored := io.BytesIO())
    other = torch.tensor([[1, 0, 1, 1, 1, 0, 0]])
    kept = other[0].bool()
    expected = attnspec.varlen(*[x[kept]] * 3, "local(2)", [0, 3, 4], [0, 3, 4])
    for traced in (
        torch.compile(Padded(), fullgraph=True, backend="aot_eager"),
        torch.export.load(stored).module(),
        lambda x, *rest: torch.func.vjp(lambda x: Padded()(x, *rest), x)[0],
        lambda x, starts, real: torch.func.vmap(Padded(), (0, None, 0))(x[None], starts, real[None])[0],
    ):
        assert_close(traced(x, starts, other)[kept], expected)
