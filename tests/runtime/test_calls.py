"""Arguments, the choice of backend and the cache of plans."""

import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import attnspec
from attnspec import op
from attnspec.backends import registry
from attnspec.backends.cpu import backend as cpu
from attnspec.runtime import plans

X = torch.randn(2, 4, 6, 8)


@pytest.mark.parametrize(
    "text, changed, message",
    [
        ("global", {"q": X[0]}, r"got q \(4, 6, 8\).*\(batch, heads, length, head_dim\)"),
        ("global", {"q": X[:1]}, "batch sizes"),
        ("global", {"v": X[:, :, :5]}, "same heads and length"),
        ("global", {"k": X[:, :, :5], "v": X[:, :, :5]}, "more queries than keys"),
        ("global", {"k": X[..., :4]}, "same head size"),
        ("global", {"v": X[..., :0]}, "at least 1"),
        ("global", dict.fromkeys("qkv", X.long()), "torch.int64.*expected"),
        ("global", {"k": X.to("meta")}, "on cpu, meta and cpu"),
        ("global", {"k": X.to_sparse()}, "dense"),
        ("global", {"k": X.numpy()}, "ndarray.*expected tensors"),
        ("global", {"attention_mask": torch.ones(2, 1, 6, 6)}, r"\(2, 1, 6, 6\); expected .* \(2, 6\)"),
        ("global", {"attention_mask": torch.full((2, 6), -torch.inf)}, "holds -inf; expected 1"),
        ("global", {"attention_mask": torch.zeros(2, 6)}, "only floating-point zeros.*additive"),
        ("global", {"attention_mask": torch.zeros(2, 6).bfloat16()}, "additive"),
        ("global", {"attention_mask": torch.tensor([[0, 0, 0, 0, 0, -1e9]])}, "holds -1.*additive"),
        ("global", {"batch": {}}, "attnspec.prepare"),
        ("global", {"batch": attnspec.prepare(), "document_ids": [[0] * 6]}, "beside batch="),
        ("global", {"batch": attnspec.prepare(document_ids=[[0] * 5])}, r"shape \(1, 5\)"),
        ("global", {"batch": attnspec.prepare(inputs={"x": [[0] * 6]})}, "the pattern declares"),
        ("input x; same(x)", {"batch": attnspec.prepare()}, "missing inputs"),
        (
            "input x; same(x)",
            {"batch": attnspec.prepare(inputs={"x": X.int()}), "inputs": {"X": X}},
            "both in",
        ),
        ("global", {"document_ids": torch.ones(2, 6)}, "float32; expected integers"),
        ("global", {"inputs": {"x": X}}, r"got inputs \['x'\], but the pattern declares \[\]"),
        ("input x; same(x)", {}, r"missing inputs \['x'\]"),
        ("input x; same(x)", {"inputs": {"x": [1] * 6}}, r"'x' has shape \(6,\)"),
        ("input t; links(t)", {"inputs": {"t": torch.ones(1, 3, 6, 1).long()}}, "heads that divide 4"),
        ("global with sink_logits", {}, r"pass sink_logits of shape \(4,\)"),
        ("global", {"sink_logits": torch.ones(2)}, r"shape \(2,\); expected .* \(4,\)"),
        ("global with scale=0.5", {"scale": 1}, "says scale=0.5, but the call says scale=1"),
        ("global with softcap=5", {"softcap": 6}, "says softcap=5"),
        ("global", {"sink_logits": torch.ones(4, device="meta")}, "meta device"),
        ("input t; links(t)", {"inputs": {"t": torch.ones(6, 6, device="meta").long()}}, "meta device"),
        ("input t; links(t)", {"inputs": {"t": torch.ones(6, 6).bool()}}, "not a mask"),
        ("global", {"softcap": 3e38}, "to 1e20"),
        ("global", {"softcap": 0}, "positive"),
        ("global", {"scale": float("nan")}, "finite"),
        ("global", {"scale": torch.ones((), requires_grad=True)}, "no gradient"),
        ("global", {"dropout_p": 1.5}, "from 0 to 1"),
        ("global", {"is_causal": True}, "is_causal"),
        ("global", {"cache": {}}, "new_cache"),
        ("global", {"backend": "flash"}, "unknown backend 'flash'"),
        ("global", {"backend": "cpu"} | dict.fromkeys("qkv", X.double()), "'cpu' cannot run.*float64"),
        ("global", {"backend": "triton"} | dict.fromkeys("qkv", X.bfloat16()), "'triton' cannot run"),
        ("mamba", {}, "mamba"),
        ("global x2", {}, "one layer"),
    ],
)
def test_a_wrong_argument_is_named(text, changed, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attnspec.attention(**{"q": X, "k": X, "v": X, "pattern": text} | changed)


def test_the_op_checks_its_own_arguments():
    call = (None, None, None, None, [], "global", 0, "cpu", None, 0.0, 0.0)
    out, lse = op.attention(X, X, X, *call)
    with pytest.raises(ValueError, match="same heads and length"):
        op.attention(X, X, X[:, :, :2], *call)
    with pytest.raises(ValueError, match=r"expected \(2, 4, 6\)"):
        op.attention_backward(out, lse[:1], out, None, X, X, X, *call)


def test_tensors_that_are_not_what_their_memory_holds():
    expected = attnspec.attention(X, X, X, "local(3)")
    assert_close(attnspec.attention(torch._neg_view(-X), X, X, "local(3)"), expected)
    traced = make_fx(lambda x: attnspec.attention(x, x, x, "local(3)"))(X * 2)
    assert_close(traced(X), expected)
    freed = X.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory behind it"):
        attnspec.attention(X, freed, X, "local(3)")


@pytest.mark.parametrize("text", ["global", "local(3)"])
def test_fake_cuda_tensors_need_no_driver(text):
    with FakeTensorMode():
        x = torch.empty(2, 4, 6, 8, device="cuda", dtype=torch.bfloat16)
        out = attnspec.attention(x, x, x, text)
    assert (out.shape, out.dtype, out.device) == (x.shape, x.dtype, x.device)


def test_the_default_device_does_not_matter():
    mask = [[0, 1, 1, 1, 1, 1]] * 2
    with torch.device("meta"):
        out = attnspec.attention(X, X, X, "local(3) with alibi", attention_mask=mask)
    assert_close(out, attnspec.attention(X, X, X, "local(3) with alibi", attention_mask=mask))


@pytest.mark.parametrize("rows", [[True, False], [1.5], [[1]], [6]])
def test_sampled_rows_are_query_numbers(rows):
    with pytest.raises(ValueError, match="rows"):
        attnspec.mask("global", 6, rows=rows)


def test_compile():
    stack = attnspec.compile("local(2 ** layer); mamba", ["cpu", "auto", "reference", "auto"], layers=4)
    assert [str(each.layer) for each in stack] == ["local(1)", "mamba", "local(4)", "mamba"]
    assert stack[2].backend == "reference" and stack[2:].layout.layers == stack.layout[2:]
    with pytest.raises(ValueError, match="mamba layer"):
        stack[1](X, X, X)
    with pytest.raises(ValueError, match="1 backends for 2 layers"):
        attnspec.compile("global x2", ["cpu"])


def test_without_the_kernel_auto_says_so_once(monkeypatch):
    expected = attnspec.attention(X, X, X, "local(3)")
    monkeypatch.setattr(cpu, "instruction_set", None)
    monkeypatch.setattr(registry, "fastest", registry.fastest.__wrapped__)
    registry._say_once.cache_clear()
    plans.clear()  # or the first call would be repeated, with the kernel
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for x in (X, X.half(), X):
            out = attnspec.attention(x, x, x, "local(3)")
    assert len(said) == 1 and "'blocksparse'" in str(said[0].message)
    assert_close(out, expected)
    with pytest.raises(ValueError, match=r"C\+\+ compiler"):
        attnspec.attention(X, X, X, "local(3)", backend="cpu")
