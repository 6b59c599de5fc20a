"""Outputs and gradients on real processes equal those of one process."""

import copy
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import attnspec
from attnspec.compiler.inputs import Use
from attnspec.sharding import predict
from attnspec.testing import cases, patterns
from attnspec.testing.case import Case

EXAMPLES = [
    path for path in sorted((Path(__file__).parents[2] / "examples").glob("*.attn")) if path.stem != "jamba"
]
assert EXAMPLES
MESSY = Case(
    45, batch=2, heads=4, kv_heads=2, value_dim=8, padding=((0, 0, 13), (1, 20, 24)), documents=((1, 31),)
)


def compare(group, layout, case, backend="auto", as_shares=True, numbers=(0,), tolerance=3e-5):
    """Runs on every rank. Returns its positions, and its part of each sink gradient beside the whole."""
    stack = attnspec.compile(layout, backend)
    sharded = attnspec.context_parallel(stack, case.length, group)
    own, everything, sinks = sharded.positions.tolist(), list(range(case.length)), []
    for number in numbers:
        expected = results(stack[number], case, everything, everything)
        got = results(sharded[number], case, own, own if as_shares else everything)
        for ours, theirs in zip(got[:5], expected[:5], strict=True):
            size = max(1, float(theirs.detach().nan_to_num(0, 0, 0).abs().max())) if theirs.numel() else 1
            torch.testing.assert_close(ours, theirs[:, :, own], atol=tolerance * size, rtol=0)
        if len(got) > 5:
            sinks.append((got[5].tolist(), expected[5].tolist()))
    return own, sinks


def results(module, case, slots, described):
    """Output, log-sum-exp and gradients on the tokens in `slots`. Arrays cover the `described` tokens."""
    torch.manual_seed(case.seed)
    layer, dtype = module.layer, getattr(torch, case.dtype)
    heads = case.heads, case.kv_heads, case.kv_heads, case.heads
    dims = case.head_dim, case.head_dim, case.value_dim, case.value_dim
    tensors = [
        torch.randn(case.batch, case.length, *size, dtype=dtype) for size in zip(heads, dims, strict=True)
    ]
    if case.attention_mask is not None:
        for tensor in tensors:
            tensor[torch.from_numpy(~case.attention_mask)] = torch.nan
    *leaves, grad_out = (x[:, slots].transpose(1, 2) for x in tensors)
    grad_lse = torch.randn(case.batch, case.heads, case.length)[:, :, slots]
    call = case.arrays(layer)
    call |= {name: x[:, described] for name, x in call.items() if x is not None and name != "inputs"}
    call["inputs"] |= {name: call["inputs"][name][:, described] for name in layer.inputs_for(Use.TOKEN)}
    if layer.options.sink_logits:
        call["sink_logits"] = torch.randn(case.heads)
        leaves.append(call["sink_logits"])
    leaves = [leaf.requires_grad_() for leaf in leaves]
    out, lse = module(*leaves[:3], dropout_p=case.dropout_p, return_lse=True, **call)
    loss = (out * grad_out).sum() + (lse * grad_lse).sum()
    return [out, lse, *torch.autograd.grad(loss, leaves)]


def check(on_ranks, ranks, layout, case, *options):
    positions, sinks = zip(*on_ranks(ranks, compare, layout, case, *options), strict=True)
    assert sorted(token for own in positions for token in own) == list(range(case.length))
    assert [len(own) for own in positions] == [len(x) for x in torch.arange(case.length).tensor_split(ranks)]
    for layer in zip(*sinks, strict=True):
        parts, wholes = torch.tensor(layer).unbind(1)
        torch.testing.assert_close(parts.sum(0), wholes[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_examples(on_ranks, path, ranks):
    # Windows of thousands of tokens would be global at a length that a test can afford.
    layout = attnspec.load(path)
    if "let w " in path.read_text() and not layout.grid:
        layout = attnspec.load(path, w=50)
    numbers = list({str(layer): layer.number for layer in layout}.values())
    check(on_ranks, ranks, layout, Case(601, heads=4, kv_heads=2), "auto", True, numbers)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_random_patterns(on_ranks, ranks):
    calls = cases(head_dims=[(16, 16), (24, 7)], fewer_queries=False, dropout=True, trees=True)

    @settings(max_examples=25, phases=[Phase.generate])  # shrinking would start new processes each time
    @given(patterns(), calls, st.booleans())
    def holds(text, case, as_shares):
        check(on_ranks, ranks, text, case, "auto", as_shares)

    holds()


@pytest.mark.parametrize("text", ["global", "local(3) | random(2) with sink_logits"])
def test_a_tree(on_ranks, text):
    check(on_ranks, 3, text, replace(MESSY, forks=((0, 25, 17), (0, 35, 17), (1, 10, 3), (1, 40, 33))))


@pytest.mark.parametrize("direction", ["", "bidirectional;"])
def test_a_video_with_text(on_ranks, direction):
    window = "along(t, nearest(3)) & along(y, nearest(3)) & along(x, nearest(4, stride=2))"
    text = f"{direction} grid t=8, y=5, x=6; {window} | where(t[i] < 0 or t[j] < 0)"
    case = Case(247, batch=2, heads=4, kv_heads=2, padding=((1, 0, 4),), documents=((1, 100),))
    check(on_ranks, 4, text, case)


@pytest.mark.parametrize("backend", ["cpu", "blocksparse", "reference"])
@pytest.mark.parametrize(
    "text",
    [
        "global with sink_logits, alibi, softcap=5",
        "where(h < 2) & local(3) | where(h == 3) & strided(4)",
        "where(i - j == 20) with sink_logits",  # no query sees a key of its own rank
        "bidirectional; where(i * j % 7 == 1) | random(2)",
    ],
)
def test_backends(on_ranks, text, backend):
    check(on_ranks, 3, text, MESSY, backend)


@pytest.mark.parametrize(("ranks", "length"), [(4, 0), (4, 1), (4, 3), (4, 5), (1, 9)])
def test_ranks_with_few_tokens_or_none(on_ranks, ranks, length):
    case = Case(length, batch=2, padding=((0, 0, 1),))
    check(on_ranks, ranks, "global with sink_logits", case)
    check(on_ranks, ranks, "bidirectional; global", case, "auto", False)


def test_a_bit_mask_that_leaves_most_keys_unseen(on_ranks):
    check(on_ranks, 4, "where((i * j + j * j) % 101 == 1) & local(150)", Case(300))


def test_triton(on_ranks):
    if torch.cuda.is_available():
        pytest.skip("these ranks hold CPU tensors, which need Triton's interpreter")
    pytest.importorskip("triton")
    check(on_ranks, 2, "local(3) | sinks(2) with sink_logits", Case(21, heads=2, dropout_p=0.5), "triton")


def test_an_empty_batch(on_ranks):
    check(on_ranks, 2, "global", Case(8, batch=0))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("bfloat16", 2**-6), ("float16", 2**-9), ("float64", 1e-13)]
)
def test_dtypes(on_ranks, dtype, tolerance):
    check(on_ranks, 4, "global", Case(70, heads=2, dtype=dtype), "auto", True, (0,), tolerance)


def test_a_fine_zigzag(on_ranks):
    text = "where(i % 2048 < 512) | local(4)"
    assert predict(text, 2048, 2).assignment.name == "zigzag x4"
    check(on_ranks, 2, text, Case(2048, head_dim=4, value_dim=4))


def changing_documents(group):
    stack = attnspec.compile("global")
    sharded = attnspec.context_parallel(stack, 24, group)
    own, x, ids = sharded.positions, torch.randn(1, 1, 24, 8), torch.zeros(1, 24, dtype=torch.long)
    for start in (23, 5, 23, 12, 13, 5):  # some of these leave one rank's share as it was
        ids.copy_(torch.arange(24) >= start)
        got = sharded[0](*[x[:, :, own]] * 3, document_ids=ids[:, own])
        torch.testing.assert_close(got, stack[0](x, x, x, document_ids=ids)[:, :, own])


def test_a_schedule_is_never_stale(on_ranks):
    on_ranks(3, changing_documents)


def wrapped(group, how):
    sharded = attnspec.context_parallel("local(5); global", 24, group)
    x = torch.randn(1, 2, 24, 8)[:, :, sharded.positions].requires_grad_()

    def layers(x):
        for layer in sharded:
            x = layer(x, x, x, dropout_p=0.3)
        return x

    results = []
    for run in (
        layers,
        torch.compile(layers, backend="eager")
        if how == "compile"
        else lambda x: checkpoint(layers, x, use_reentrant=how == "reentrant"),
    ):
        torch.manual_seed(torch.distributed.get_rank())
        x.grad = None
        (out := run(x)).square().sum().backward()
        results.append((out, x.grad))
    torch.testing.assert_close(*results)
    with torch.autocast("cpu"):
        assert layers(x).dtype == torch.bfloat16
    sharded.eval()
    assert torch.equal(layers(x), layers(x))


@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "compile"])
def test_checkpointing_compiling_autocast_and_eval(on_ranks, how):
    on_ranks(2, wrapped, how)


def gradient_errors(group):
    """The squared error of bfloat16 gradients on this rank's tokens: sharded, and in one process."""
    stack = attnspec.compile("bidirectional; global")
    sharded = attnspec.context_parallel(stack, 256, group)
    own, whole = sharded.positions, torch.randn(4, 1, 4, 256, 16).bfloat16()

    def gradients(layer, tensors):
        qkv = [x.clone().requires_grad_() for x in tensors[:3]]
        return torch.stack(torch.autograd.grad(layer(*qkv), qkv, tensors[3])).double()

    exact = gradients(stack[0], whole.double())[..., own, :]
    found = gradients(sharded[0], whole[..., own, :]), gradients(stack[0], whole)[..., own, :]
    return [(x - exact).square().sum((1, 2, 3, 4)).tolist() for x in found]


def test_bfloat16_gradients_are_rounded_once(on_ranks):
    sharded, alone = torch.tensor(on_ranks(4, gradient_errors)).sum(0).sqrt()
    assert (sharded < 1.03 * alone).all()


def copies(group):
    sharded = attnspec.context_parallel("local(5)", 24, group)
    x = torch.randn(1, 2, len(sharded.positions), 8)
    expected = sharded[0](x, x, x)
    for other in [copy.deepcopy(sharded)] + ([] if group else [pickle.loads(pickle.dumps(sharded))]):
        assert torch.equal(other[0](x, x, x), expected) and torch.equal(other.positions, sharded.positions)


@pytest.mark.parametrize("ranks", [2, 4])
def test_copies(on_ranks, ranks):
    on_ranks(ranks, copies)


def floating_masks(group):
    stack = attnspec.compile("global")
    sharded = attnspec.context_parallel(stack, 8, group)
    own, x, mask = sharded.positions, torch.randn(1, 1, 8, 4), (torch.arange(8)[None] == 0).float()
    got = sharded[0](*[x[:, :, own]] * 3, attention_mask=mask[:, own])
    torch.testing.assert_close(got, stack[0](x, x, x, attention_mask=mask)[:, :, own])
    with pytest.raises(ValueError, match="additive"):
        sharded[0](*[x[:, :, own]] * 3, attention_mask=0 * mask[:, own])


def test_a_share_of_zeros_is_padding_and_a_whole_mask_of_them_is_additive(on_ranks):
    on_ranks(2, floating_masks)
