"""A built model hands each layer the inputs that it reads."""

from functools import partial

import pytest
import torch

import attnspec

TEXT = """input width, table, gate, part, bucket
local(width[h]) with score = qk + table[h, clamp(i - j, 0, 7)]
same(part) with score = qk + gate[b, h, i] - gate[b, h, j]
where(bucket[b, h, i] == bucket[b, h, j]) | local(2 + b) with score = qk + table[h, part[j]] * width[h] / 9
"""
N = 21
close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def case(text=TEXT):
    integers = {"width": torch.tensor([2, 5, 9, 3]), "part": torch.randint(3, (2, N))}
    integers["bucket"] = torch.randint(3, (2, 2, N))
    floats = {"table": torch.randn(4, 8).requires_grad_(), "gate": torch.randn(2, 4, N).requires_grad_()}
    return attnspec.build(text, 16, 4, kv_heads=2), torch.randn(2, N, 16), integers, floats


def with_gradients(out, floats):
    return out, torch.autograd.grad(out.sin().sum(), list(floats.values()))


@pytest.mark.parametrize("way", ["keywords", "prepared", "compiled"])
def test_the_result_and_the_gradients_are_those_of_its_layers(way):
    model, hidden, integers, floats = case()
    model.rotary, expected = (False,) * 3, hidden
    ids = torch.arange(N)[None] // 15
    for block, layer in zip(model.blocks, attnspec.compile(TEXT, "reference"), strict=True):
        expected = block(expected, partial(layer, document_ids=ids, inputs=integers | floats), None)
    if way == "prepared":
        out = model(hidden, batch=attnspec.prepare(document_ids=ids, inputs=integers), inputs=floats)
    else:
        run = torch.compile(model, backend="aot_eager", fullgraph=True) if way == "compiled" else model
        out = run(hidden, document_ids=ids, inputs=integers | floats)
    close(with_gradients(out, floats), with_gradients(model.norm(expected), floats))


@torch.no_grad()
def test_cached_equals_whole_and_a_refused_call_changes_nothing():
    model, hidden, integers, floats = case(TEXT + "mamba")
    cache, parts, inputs = model.new_cache(), [], integers | floats
    for slots in torch.arange(N).tensor_split([9, 10, 11]):
        step = inputs | {"part": inputs["part"][:, slots]}
        for change, message in [
            ({"gate": inputs["gate"][..., : slots[-1]]}, "'gate' has shape"),
            ({"bucket": inputs["bucket"][..., : slots[-1]]}, "'bucket' has shape"),
            ({"gate": None}, r"missing inputs \['gate'\]"),
            ({"width": torch.ones(4)}, "'width' has dtype torch.float32.*a pattern reads it"),
            ({"other": inputs["gate"]}, "the pattern declares"),
        ]:
            with pytest.raises(ValueError, match=message):
                model(hidden[:, slots], inputs=step | change, cache=cache)
        parts.append(model(hidden[:, slots], inputs=step, cache=cache))
    close(torch.cat(parts, 1), model(hidden, inputs=inputs))


def test_an_input_comes_once():
    model, hidden, integers, floats = case()
    with pytest.raises(ValueError, match="both in batch= and in inputs="):
        model(hidden, batch=attnspec.prepare(inputs=integers), inputs=integers | floats)


@pytest.mark.parametrize("first", ["chunked(3) | top(1, block=3)", "mamba"])
def test_a_table_of_links_is_not_copied_or_hashed(first, monkeypatch):
    model = attnspec.build(f"input t; {first}; links(t, by_slot=true) | local(1)", 8, 2)
    hidden, table = torch.randn(2, 12, 8), torch.randint(12, (2, 1, 12, 3))
    expected = model(hidden, batch=attnspec.prepare(inputs={"t": table}))
    monkeypatch.delattr("attnspec.runtime.batch._copy")
    torch.testing.assert_close(model(hidden, inputs={"t": table}), expected)
    assert not torch.allclose(model(hidden, inputs={"t": table // 2}), expected)


def test_a_bad_table_of_links_leaves_the_cache_usable():
    model = attnspec.build("input t; local(2); links(t, by_slot=true)", 8, 2).requires_grad_(False)
    hidden, table, cache = torch.randn(2, 12, 8), torch.randint(12, (12, 3)), model.new_cache()
    with pytest.raises(ValueError, match="expected integers"):
        model(hidden, inputs={"t": table.float()}, cache=cache)
    torch.testing.assert_close(*(model(hidden, inputs={"t": table}, cache=x) for x in (cache, None)))
