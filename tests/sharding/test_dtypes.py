"""Masks, ids and inputs of any dtype that a layer takes give what one process does."""

import pytest
import torch

import attnspec

INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]

# For each array: the pattern that reads it, its shape, and its axis of tokens.
USES = {
    "attention_mask": ("local(9)", (2, 11), 1),
    "document_ids": ("local(9)", (2, 11), 1),
    "tags": ("same(tags)", (2, 11), 1),
    "condition": ("local(1) | where(condition[b, h, j] > 0)", (2, 2, 11), 2),
    "gate": ("global with score = qk + gate[j]", (2, 11), 1),
    "bias": ("global with score = qk + bias[b, h, j]", (2, 2, 11), 2),
    "picks": ("local(1) | links(picks, by_slot=true)", (11, 2), 0),
}


def every_dtype(group, name, as_share):
    """Returns the dtypes that a plain layer takes."""
    text, shape, axis = USES[name]
    is_input = name in text
    stack = attnspec.compile(f"input {name}; {text}" if is_input else text)
    sharded, x = attnspec.context_parallel(stack, 11, group), torch.randn(2, 2, 11, 8)
    own, taken = sharded.positions, []

    def run(layer, x, array):
        array = array.detach().requires_grad_(is_input and array.is_floating_point())
        out = layer(x, x, x, **{"inputs": {name: array}} if is_input else {name: array})
        if out.requires_grad:
            out.sum().backward()
        return out, array.grad

    for dtype in INTEGERS + UNSIGNED + FLOATS:
        values = torch.randint(2 if name == "attention_mask" else 4, shape)
        given = (values.index_select(axis, own) if as_share else values).to(dtype)
        try:
            expected, gradient = run(stack[0], x, values.to(dtype))
        except ValueError:
            with pytest.raises(ValueError, match=name):
                run(sharded[0], x[:, :, own], given)
            continue
        out, own_gradient = run(sharded[0], x[:, :, own], given)
        torch.testing.assert_close(out, expected[:, :, own])
        if as_share and gradient is not None:
            tolerance = {"atol": 1e-5, "rtol": 1e-5} if dtype == torch.float64 else {}  # q is float32
            torch.testing.assert_close(own_gradient, gradient.index_select(axis, own), **tolerance)
        taken.append(dtype)
    return taken


@pytest.mark.parametrize("as_share", [True, False])
@pytest.mark.parametrize("name", USES)
def test_every_dtype(on_ranks, name, as_share):
    for taken in on_ranks(2, every_dtype, name, as_share):
        assert torch.int16 in taken
