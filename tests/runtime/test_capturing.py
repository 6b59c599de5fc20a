"""What `torch.compile` may put in a CUDA graph: nothing that reads the host."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close

import attnspec

IDS, LINKS = torch.arange(8)[None] // 3, torch.zeros(8, 1, dtype=torch.int32)


def safety(graph):
    ours = [x.target for x in graph.nodes if getattr(x.target, "namespace", None) == "attnspec"]
    return {torch.Tag.cudagraph_unsafe not in each.tags for each in ours}


@pytest.mark.parametrize(
    ("text", "keywords", "is_safe"),
    [
        ("local(3) | random(1) with alibi", {}, True),
        ("chunked(2) | top(1, block=2)", {}, True),
        ("input t; local(3) with score = qk + t[h]", {"inputs": {"t": torch.ones(2)}}, True),
        ("input a; links(a, query_block=1)", {"inputs": {"a": LINKS}}, True),
        ("global", {"attention_mask": IDS > 0}, False),
        ("chunked(2) | top(1, block=2)", {"document_ids": IDS}, False),
        ("local(3)", {"batch": attnspec.prepare(document_ids=IDS)}, False),
        ("input x; same(x)", {"inputs": {"x": IDS}}, False),
        ("input t; global with score = qk + t[h]", {"inputs": {"t": torch.arange(2)}}, False),
        ("input a; links(a, query_block=1) & where(9 // (j - 1) < 5)", {"inputs": {"a": LINKS}}, False),
        ("local(3)", {"backend": "reference"}, False),
    ],
)
def test_a_call_that_reads_the_host_is_tagged_forward_and_backward(text, keywords, is_safe):
    keywords, found = {**keywords}, []
    layer, x = (
        attnspec.compile(text, keywords.pop("backend", "auto"))[0],
        torch.randn(1, 2, 8, 4, requires_grad=True),
    )

    def note(module, _):
        found.append(safety(module.graph))
        return module

    torch.compiler.reset()
    compiled = torch.compile(layer, backend=aot_autograd(fw_compiler=note), fullgraph=True)
    results = [
        (out := run(x, x, x, **keywords), *torch.autograd.grad(out.sum(), x)) for run in (compiled, layer)
    ]
    assert found == [{is_safe}] * 2
    assert_close(*results)


def test_varlen_and_exported_programs_are_tagged():
    class Ragged(torch.nn.Module):
        def forward(self, x, starts):
            return attnspec.varlen(x, x, x, "global", starts, starts)

    x = torch.randn(1, 2, 8, 4)
    for module, arguments in (
        (Ragged(), (x[0].transpose(0, 1), torch.tensor([0, 3, 8]))),
        (attnspec.compile("local(3)")[0], (x, x, x)),
    ):
        assert safety(torch.export.export(module, arguments).graph) == {False}
