"""With a prepared batch, no layer waits for the GPU. Without one, the meta device stands in for it."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import MagicMock, patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnspec
from attnspec import op
from attnspec.backends import upload
from attnspec.runtime import plans
from tests.backends.triton.calls import kernel_class

backend = pytest.importorskip("attnspec.backends.triton.backend")

GPU = "cuda" if torch.cuda.is_available() else "meta"
LENGTH = 40
_STREAM = MagicMock()
_OPS = {"attention": op._forward, "attention_backward": op._backward, "choose": op._choose}


class _Counting(TorchDispatchMode):
    """Runs our ops as they would run on a GPU, and counts what would make the host wait there."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "attnspec" and function.overloadpacket.__name__ in _OPS:
            with self:
                return _OPS[function.overloadpacket.__name__](*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
        is_masked = function is not torch.ops.aten.index.Tensor or any(
            x.dtype == torch.bool for x in tensors[1:]
        )
        is_download = (kwargs or {}).get("device") == torch.device("cpu")
        if any(x.is_meta for x in tensors) and ((reads and is_masked) or is_download):
            self.counts["synchronisations"] += 1
        results = function(*args, **kwargs or {})
        lands_there = any(x.is_meta for x in tree_leaves(results) if isinstance(x, torch.Tensor))
        is_literal = function is torch.ops.aten.lift_fresh.default
        if lands_there and (is_literal or any(x.is_cpu and x.ndim for x in tensors)):
            self.counts["blocking uploads"] += 1
        return results


@contextmanager
def counting():
    """On a real GPU torch raises at the first wait."""
    counts = Counter()

    def count(name, function):
        def counted(*args, **kwargs):
            counts[name] += 1
            return function(*args, **kwargs)

        return counted

    with ExitStack() as stack:
        if GPU == "cuda":
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
            torch.cuda.set_sync_debug_mode("error")
        else:
            for patching in (
                patch.object(upload, "_is_gpu", lambda device: device.type == GPU),
                patch.object(
                    upload,
                    "_send",
                    lambda x, device, dtype=None: torch.empty(x.shape, dtype=dtype or x.dtype, device=GPU),
                ),
                patch.multiple(
                    torch.cuda,
                    current_stream=_STREAM,
                    set_stream=MagicMock(),
                    is_current_stream_capturing=lambda: False,
                ),
                patch.object(torch, "autocast", MagicMock()),  # it knows no meta device
                patch.object(backend, "refusal", lambda *_: None),
                patch.object(kernel_class(), "run", lambda *_, **__: None),
                _Counting(counts),
            ):
                stack.enter_context(patching)
        stack.enter_context(patch.object(upload, "_send", count("uploads", upload._send)))
        yield counts


def new_batch(**inputs):
    mask, ids = torch.arange(LENGTH) >= torch.tensor([[0], [3]]), (torch.rand(2, LENGTH) < 0.1).cumsum(1)
    return attnspec.prepare(attention_mask=mask, document_ids=ids, inputs=inputs)


@pytest.mark.parametrize(
    ("text", "prepared", "keywords"),
    [
        ("global", {}, {}),
        ("local(5) | sinks(2) | strided(7) with alibi", {}, {"dropout_p": 0.1}),
        ("input x; local(9) & same(x)", {"x": (2, LENGTH)}, {}),
        ("input t; local(9) with score = qk + t[h, clamp(i - j, 0, 4)]", {}, {"t": torch.float32}),
        (
            "input t, u; local(9) with score = qk + t[h, clamp(u[i - j], 0, 4)]",
            {"u": (9,)},
            {"t": torch.float32},
        ),
        ("local(3) | random(2) | top(2, block=4)", {}, {}),
        ("input t; local(3) | strided(5) | links(t, block=4, query_block=20)", {}, {"t": torch.int32}),
        ("input a; local(3) | links(a, query_block=1)", {"a": (LENGTH, 2)}, {}),
    ],
)
def test_no_layer_waits_forward_or_backward(text, prepared, keywords):
    plans.clear()
    keywords, layers = {**keywords}, attnspec.compile(text, backend="triton", layers=3)
    if dtype := keywords.pop("t", None):
        table = torch.zeros(2, 5, dtype=dtype, device=GPU, requires_grad=dtype.is_floating_point)
        keywords["inputs"] = {"t": table}
    uploads = []
    for depth in 1, 1, 3:
        batch = new_batch(**{name: torch.randint(4, shape) for name, shape in prepared.items()})
        x = torch.zeros(2, 2, LENGTH, 16, device=GPU, requires_grad=True)
        with counting() as counts:
            hidden = x
            for layer in layers[:depth]:
                hidden = layer(hidden, hidden, hidden, batch=batch, **keywords)
            hidden.sum().backward()
        uploads.append(counts.pop("uploads"))
        assert counts == {}
    if "random" not in text and not {"u", "a"} & {*prepared}:  # those differ by layer, or are sent each time
        assert uploads[2] == uploads[1], "layers share a batch's tables"


def test_nor_does_a_built_model():
    model = attnspec.build("local(5); global", d_model=32, heads=2, backend="triton").to(GPU)
    hidden, batch = torch.zeros(2, LENGTH, 32, device=GPU), new_batch()
    with counting() as counts:
        model(hidden, batch=batch).sum().backward()
    assert {*counts} == {"uploads"}


@pytest.mark.skipif(GPU == "cuda", reason="it is about the stand-in")
def test_the_stand_in_counts():
    x = torch.zeros(3, device=GPU)
    with counting() as counts:
        torch.ones(3).to(GPU), x[torch.tensor([1, 2])]
        for read in x.cpu, x.nonzero, x[0].item:
            with pytest.raises((NotImplementedError, RuntimeError)):
                read()
    assert counts == {"blocking uploads": 2, "synchronisations": 3}
