"""`top`, and tables of links that are new in every call, against one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

import attnspec
from attnspec.cli import build_app
from attnspec.compiler.planner import atoms as host_links
from attnspec.sharding import predict, sequence
from attnspec.sharding import stack as sharded_stack
from tests.sharding.test_traffic import SIZES

N = 61
TABLES = [
    "links(t, block=2, by_slot=true) | local(3)",
    "links(t, block=2, by_slot=true) & local(20) & where(h > 1)",  # rounds that run on few queries
    "links(t, block=2, query_block=5) | strided(7) with sink_logits",
    "bidirectional; links(t, by_slot=true) | random(2) | top(1, block=6)",
]
TOPS = [
    "chunked(8) | top(2, block=8); global",  # a zigzag, whose chunks cut blocks
    "bidirectional; top(h, block=3 + 20 * (h // 2)) | top(1, block=1) & local(9)",
]


def arrays(n, packed):
    real, ids = torch.rand(2, n) < 0.85, (torch.arange(n) >= torch.tensor([[n], [n // 3]])).long()
    return {"attention_mask": real, "document_ids": ids} if packed else {}


def results(layer, tensors, at, **keywords):
    leaves = [x[:, :, at].requires_grad_() for x in tensors[:3]]
    if layer.layer.options.sink_logits:
        keywords["sink_logits"] = torch.ones(4)
    out, lse = layer(*leaves, return_lse=True, **keywords)
    for table in keywords.get("inputs", {}).values():
        table.fill_(0)  # backward must follow the links that forward did
    return out, lse, *torch.autograd.grad(out, leaves, tensors[3][:, :, at])


def steps(group, text, backend, n=N):
    stack = attnspec.compile(f"input t; {text}", backend)
    sharded = attnspec.context_parallel(stack, n, group)
    own = sharded.positions
    for packed, as_share, prepared in [(0, 1, 0), (0, 1, 0), (1, 0, 0), (1, 1, 0), (1, 1, 1), (0, 0, 1)]:
        tensors = [torch.randn(2, heads, n, 8) for heads in (4, 2, 2, 4)]
        table, given = torch.randint(-1, n // 2 + 1, (2, 2, n, 3)), arrays(n, packed)
        if packed:
            tensors = [x.masked_fill(~given["attention_mask"][:, None, :, None], torch.nan) for x in tensors]
        expected = results(stack[0], tensors, torch.arange(n), inputs={"t": table.clone()}, **given)
        given["inputs"] = {"t": table[:, :, own] if as_share and "by_slot" in text else table}
        got = results(
            sharded[0], tensors, own, **({"batch": attnspec.prepare(**given)} if prepared else given)
        )
        torch.testing.assert_close(got, [x[:, :, own] for x in expected])


@pytest.mark.parametrize("text", TABLES + TOPS)
@pytest.mark.parametrize(("backend", "ranks"), [("cpu", 4), ("blocksparse", 2), ("reference", 3)])
def test_it_equals_one_process(on_ranks, text, backend, ranks):
    on_ranks(ranks, steps, text, backend)


@pytest.mark.parametrize(("ranks", "n"), [(4, 0), (4, 1), (4, 3), (1, 9)])
def test_ranks_with_few_tokens_or_none(on_ranks, ranks, n):
    on_ranks(ranks, steps, "bidirectional; links(t, by_slot=true) | top(1, block=2)", "auto", n)


def scored(group):
    text = "input t, gate; links(t, block=2, by_slot=true) & local(12) | top(1, block=4) & local(9)"
    stack = attnspec.compile(text + " with score = qk + gate[b, h, i] * gate[b, h, j]")
    sharded = attnspec.context_parallel(stack, N, group)
    leaves = [torch.randn(2, 2, N, *size, requires_grad=True) for size in ([8], [])]
    table, found, counts = torch.randint(N // 2, (N, 9)), [], []
    for layer, at in (stack[0], torch.arange(N)), (sharded[0], sharded.positions):
        x, gate = (each[:, :, at] for each in leaves)
        torch.manual_seed(1)
        with FlopCounterMode(display=False) as counter:
            out = layer(x, x, x, inputs={"t": table[at], "gate": gate}, dropout_p=0.2)
        found.append((out, *torch.autograd.grad(out.sin().sum(), (x, gate))))
        counts.append(counter.get_total_flops())
    torch.testing.assert_close(found[1], [x[:, :, at] for x in found[0]], atol=3e-5, rtol=1e-5)
    return counts


def test_scores_dropout_and_flops(on_ranks):
    whole, shares = zip(*on_ranks(3, scored), strict=True)
    assert sum(shares) == whole[0] > 0


def later_steps(group, has_batch):
    text = "input t; links(t, by_slot=true) | local(2)"
    sharded = attnspec.context_parallel(text, 24, group)
    x, keywords = (
        torch.randn(1, 2, 12, 8, requires_grad=True),
        {"batch": attnspec.prepare()} if has_batch else {},
    )

    def step(width):
        table = torch.randint(24, (12, width))
        sharded[0](x, x, x, inputs={"t": table}, **keywords).sum().backward()

    with mock.patch.object(host_links, "link_intervals", None):
        step(3)
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
        mock.patch.object(sharded_stack, "make_schedule", None),
        mock.patch.object(sharded_stack, "to_numpy", None),
        mock.patch.object(sequence, "snapshot", None),
    ):
        step(3)
        step(4 + dist.get_rank(group))
    return gathers.call_count


@pytest.mark.parametrize(("has_batch", "gathers"), [(True, 0), (False, 4)])
def test_a_new_table_takes_no_new_schedule_or_agreement(on_ranks, has_batch, gathers):
    assert on_ranks(2, later_steps, has_batch) == [gathers] * 2


def sent_bytes(group, text, table, prepared):
    sharded = attnspec.context_parallel(text, 203, group)
    q, k, v = (torch.randn(1, heads, len(sharded.positions), 4) for heads in (4, 2, 2))
    given = {"inputs": {"t": torch.tensor(table)}}
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as spy:
        sharded[0](q, k, v, **({"batch": attnspec.prepare(**given)} if prepared else given))
    sends = [each.tensor for call in spy.call_args_list for each in call.args[0] if each.op is dist.isend]
    return sum(x.nbytes for x in sends if x.is_floating_point())


@pytest.mark.parametrize(
    "text", ["links(t, block=8) & local(90)", "top(1, block=8) & local(30) | links(t, block=8)"]
)
def test_bytes_sent_equal_the_prediction(on_ranks, text):
    text, table, sent = f"input t; {text}", torch.randint(26, (1, 2, 26, 1)).tolist(), []
    for inputs in {"t": table}, None:
        expected = predict(text, 203, 3, inputs=inputs, dtype="float32", **SIZES)
        sent.append(on_ranks(3, sent_bytes, text, table, inputs is not None))
        assert sent[-1] == expected.sent_bytes.tolist()
        assert expected.at_most == (inputs is None or "top" in text)
    assert sum(sent[0]) < sum(sent[1])


def test_the_pairs_of_top_come_from_its_sizes():
    text = "chunked(512) | top(2, block=512)"
    predicted, i = predict(text, 32768, 4), torch.arange(32768)
    assert predicted.assignment.name == "contiguous"
    assert predicted.pairs.tolist() == (i % 512 + 1 + 1024).minimum(i + 1).view(4, -1).sum(1).tolist()
    assert predicted.received_keys.tolist() == [0, 8192, 16384, 24576]
    assert predicted.as_dict()["layers"][0]["at_most"] is True


def test_the_pairs_of_a_missing_table_come_from_its_width():
    text, i = "input t; links(t, block=4 + h) | local(2)", torch.arange(64)
    assert predict(text, 64, 1, heads=3).pairs == 64 * 65 // 2
    predicted = predict(text, 64, 1, heads=3, links={"T": 3})
    assert predicted.at_most and predicted.pairs == (i + 1).clamp(max=2 + 3 * 5).sum().item()
    with pytest.raises(ValueError, match="a number of links for 'u'"):
        predict(text, 64, 1, links={"u": 3})


def test_the_command_marks_a_bound():
    arguments = ["cost", "-e", "local(4); top(1, block=8)", "--seq=64", "--ranks=2"]
    rows = CliRunner().invoke(build_app(), arguments).stdout.split("On 2 ranks")[1].splitlines()
    assert ["≤" in row for row in rows if row.startswith(("layer", "rank"))] == [False, True, True, True]


def faults(group):
    x, near = torch.randn(1, 1, 12, 8), torch.arange(24)[:, None] - torch.arange(3)
    is_last, batch = dist.get_rank(group) == 1, attnspec.prepare()

    def run(text, table, **inputs):
        if text not in stacks:
            stacks[text] = attnspec.context_parallel(f"input t, x; {text}", 24, group)
        return stacks[text][0](x, x, x, inputs={"t": table, **inputs}, batch=batch)

    stacks = {}
    with pytest.raises(ValueError, match="has 12 rows; expected at least"):
        run("links(t)", near[:12])  # enough for rank 0
    with pytest.raises(ValueError, match="expected 24 entries on axis 0"):
        run("links(t, by_slot=true)", near[: 12 - is_last])
    with pytest.raises(ValueError, match="expected integers"):
        run("links(t, by_slot=true)", near.float() if is_last else near)
    with pytest.raises(ValueError, match="disagree about input 't'"):
        run("links(t)", near.expand(1, 1, -1, -1) if is_last else near)
    far = near.clone()
    far[23, 0] = 18
    text, bias = "links(t) with score = qk + x[i - j]", torch.ones(4)
    assert run(text, near, x=bias).isfinite().all()
    with pytest.raises(ValueError, match="out of range"):
        run(text, far, x=bias)
    text, far[23, 0] = "links(t) & where(8 // (j - 23) < 9)", 23
    assert run(text, near - 1).isfinite().all()
    with pytest.raises(ValueError, match="division by zero"):
        run(text, far)


def test_ranks_raise_together(on_ranks):
    on_ranks(2, faults)


def built(group):
    model = attnspec.build("input t; chunked(4) | top(1, block=4); links(t, by_slot=true)", 8, 2).double()
    sharded = attnspec.context_parallel(model.stack, 24, group)
    own, ids = sharded.positions, torch.arange(24)[None] // 15
    hidden, table = torch.randn(1, 24, 8).double().requires_grad_(), torch.randint(15, (24, 3))
    expected, share = model(hidden, document_ids=ids, inputs={"t": table}), table[own]

    def run():
        keywords = {"document_ids": ids[:, own], "inputs": {"t": share}, "sharded": sharded}
        return checkpoint(model, hidden[:, own], use_reentrant=False, **keywords)

    weights = torch.randn_like(hidden)
    got, wanted = (
        torch.autograd.grad(*x)[0] for x in ((run(), hidden, weights[:, own]), (expected, hidden, weights))
    )
    torch.testing.assert_close(got[:, own], wanted[:, own])
    out = run()
    share.zero_()
    with pytest.raises(RuntimeError, match="changed before activation checkpointing"):
        out.sum().backward()


def test_a_built_model_under_checkpointing(on_ranks):
    on_ranks(2, built)
