"""A call that is like an earlier one skips the checks and the planning, and must give what they would."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import attnspec
from attnspec import module
from attnspec.runtime import plans
from attnspec.runtime.cache import block_table

PATTERNS = [
    "global",
    "sinks(2) | local(5) with softcap=3, alibi",
    "local(2) | random(2)",
    "local(3 + h // 2)",
]


def qkv(length, rows=2, dtype=torch.float32):
    return [torch.randn(rows, length, heads, 8, dtype=dtype).transpose(1, 2) for heads in (4, 2, 2)]


def counting(owner, name):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


def assert_right(out, layer, *tensors, **keywords):
    expected = torch.from_numpy(attnspec.reference(layer.layer, *tensors, **keywords))
    torch.testing.assert_close(out.double(), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("text", PATTERNS)
def test_equal_layers_read_one_call(text):
    plans.clear()
    stack = attnspec.compile(text, backend="cpu", layers=2)
    with counting(module, "read_call") as read:
        for layer in (*stack, *stack):
            tensors = qkv(30)
            assert_right(layer(*tensors), layer, *tensors)
    assert read.call_count == 1 + ("random" in text)


def test_whatever_differs_makes_another_call():
    layer, tensors = attnspec.compile("local(5)", backend="cpu")[0], qkv(30)
    q, k, v = tensors
    others = [
        (q.contiguous(), k, v),
        (q, k, v.contiguous()),
        (q, k.mT.contiguous().mT, v),
        (q[:, :, 9:], k, v),
    ]
    for each in (tensors, *others) * 2:
        for keywords in {}, {"scale": 2.0}, {"softcap": 1}, {"attention_mask": torch.arange(30)[None] > 3}:
            assert_right(layer(*each, **keywords), layer, *each, **keywords)
    assert_right(layer(q, k, torch._neg_view(v)), layer, q, k, -v)
    assert layer(q.clone().requires_grad_(), k, v).requires_grad
    assert not torch.equal(layer(*tensors, dropout_p=0.5), layer(*tensors))
    with torch.autocast("cpu"):
        assert layer(*tensors).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="same dtype"):
        layer(q, k, v.int())


def test_a_repeat_keeps_no_tensor_alive():
    stack, tensors = attnspec.compile("local(5)", backend="cpu"), qkv(1)
    cache = stack.new_cache()
    outs = [stack[0](*tensors, cache=each) for each in (None, None, cache, cache, cache)]
    alive = [weakref.ref(x) for x in (*tensors, *outs)]
    del tensors, outs
    gc.collect()
    assert not any(ref() is not None for ref in alive)


@pytest.mark.parametrize("text", PATTERNS)
def test_steps(text):
    stack, tensors = attnspec.compile(text, backend="cpu", layers=2), qkv(90)
    cache = stack.new_cache(rollback=1)
    outs = [[], []]
    with counting(module, "read_call") as read:
        for start, end in (0, 10), *zip(range(10, 90), range(11, 91), strict=True):
            if start % 25 == 0 and start:
                for layer in stack:
                    layer(*(-x[:, :, start:end].clone() for x in tensors), cache=cache)
                cache.rollback(1)
            for layer, of_layer in zip(stack, outs, strict=True):
                of_layer.append(layer(*(x[:, :, start:end] for x in tensors), cache=cache))
    assert read.call_count < 30
    for layer, of_layer in zip(stack, outs, strict=True):
        assert_right(torch.cat(of_layer, 2), layer, *tensors)


def test_steps_with_sink_logits_and_a_table_that_change():
    stack = attnspec.compile("input t; global with score = qk + t[h, min(i - j, 3)]", backend="cpu")
    layer, cache, tensors = stack[0], stack.new_cache(), qkv(12)
    with counting(module, "read_call") as read:
        for end in range(1, 13):
            keywords = {"inputs": {"t": torch.randn(4, 4).T}, "sink_logits": torch.randn(4).bfloat16()}
            out = layer(*(x[:, :, end - 1 : end] for x in tensors), cache=cache, **keywords)
            q, k, v = (x[:, :, :end] for x in tensors)
            assert_right(out, layer, q[:, :, -1:], k, v, **keywords)
    assert read.call_count == 2


def test_a_repeated_step_is_kept_in_step():
    stack, token = attnspec.compile("global x2", backend="cpu"), qkv(1)
    cache = stack.new_cache()
    for layer in (*stack, *stack, *stack, stack[0]):
        layer(*token, cache=cache)
    with pytest.raises(ValueError, match="layer 1 has not taken the last step"):
        stack[0](*token, cache=cache)


@pytest.mark.parametrize("text", ["global", "sinks(2) | local(5)", "local(3 + 140 * (h // 2))"])
@pytest.mark.parametrize("is_padded", [False, True])
def test_equal_layers_lay_out_a_prompt_once(text, is_padded):
    stack = attnspec.compile(text, backend="cpu", layers=3)
    cache = stack.new_cache()
    real = torch.arange(170) >= torch.tensor([[0], [60 * is_padded]])
    batch = attnspec.prepare(attention_mask=real[:, :150] if is_padded else None)
    tensors = [qkv(170) for _ in stack]
    with counting(block_table, "compact") as compact:
        prompts = [
            layer(*(x[:, :, :150] for x in each), batch=batch, cache=cache)
            for layer, each in zip(stack, tensors, strict=True)
        ]
    assert compact.call_count == 1
    for layer, each, prompt in zip(stack, tensors, prompts, strict=True):
        rest = layer(*(x[:, :, 150:] for x in each), cache=cache)
        assert_right(torch.cat([prompt, rest], 2), layer, *each, attention_mask=real)
