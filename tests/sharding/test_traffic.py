"""What ranks really hand to torch.distributed, against the prediction."""

import weakref
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import attnspec
from attnspec.sharding import predict

SIZES = {"heads": 4, "kv_heads": 2, "head_dim": 4}


def record(group, text, n, document_ids=None, backward=True):
    """For each layer: bytes in forward and backward, the most foreign keys alive, and the batches' peers."""
    sharded = attnspec.context_parallel(text, n, group)
    q, k, v = (torch.randn(1, heads, len(sharded.positions), 4, requires_grad=True) for heads in (4, 2, 2))
    really_send, reports = dist.batch_isend_irecv, []

    def spy(operations):
        for each in operations:
            if each.tensor.is_floating_point():
                report[stage, each.op.__name__] += each.tensor.nbytes
                if each.op is dist.irecv and stage == "forward":
                    buffers.add(each.tensor.untyped_storage())
        report["held"] = max(report["held"], sum(buffer.nbytes() for buffer in buffers) // (2 * 2 * 4 * 4))
        batches.append([(each.op.__name__, each.group_peer, each.tensor.nbytes) for each in operations])
        return really_send(operations)

    with mock.patch.object(dist, "batch_isend_irecv", spy):
        for layer in sharded:
            report, buffers, batches, stage = Counter(), weakref.WeakSet(), [], "forward"
            out = layer(q, k, v, document_ids=document_ids)
            stage = "backward"
            if backward:
                out.sum().backward()
            reports.append((report, batches))
    return reports


def finishes_without_buffering(queues):
    """Whether all end if a rank's batches run in turn and a send waits for its receive, as on NCCL."""
    queues = [[list(batch) for batch in queue] for queue in queues]
    while any(queues):
        matches = [
            (rank, peer, size)
            for rank, queue in enumerate(queues)
            for kind, peer, size in (queue[0] if queue else ())
            if kind == "isend" and queues[peer] and ("irecv", rank, size) in queues[peer][0]
        ]
        if not matches:
            return False
        rank, peer, size = matches[0]
        queues[rank][0].remove(("isend", peer, size))
        queues[peer][0].remove(("irecv", rank, size))
        queues = [[batch for batch in queue if batch] for queue in queues]
    return True


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "local(20) | sinks(3); chunked(50)",
        "local(16); global; local(8) | strided(90); fixed(32, 2)",
        "where(h == 0) | local(5); random(1, block=8) x2; where(i * j % 101 == 1) & local(60)",
        "bidirectional; local(16) | global_tokens(2)",
        "grid t=8, y=4, x=6 from 3; along(t, local(3)) & along(x, nearest(3)); where((i - j) % 90 < 20)",
    ],
)
def test_bytes_sent_equal_the_prediction(on_ranks, text, packed, ranks):
    ids = np.arange(203) // 80 if packed else None
    expected = predict(text, 203, ranks, document_ids=ids, dtype="float32", **SIZES)
    recorded = on_ranks(ranks, record, text, 203, ids[None] if packed else None)
    for layer, by_rank in zip(expected.layers, zip(*recorded, strict=True), strict=True):
        reports, batches = zip(*by_rank, strict=True)
        assert [each["forward", "isend"] for each in reports] == layer.sent_bytes.tolist()
        assert [each["forward", "irecv"] for each in reports] == layer.received_bytes.tolist()
        assert [each["backward", "isend"] for each in reports] == list(
            layer.sent_bytes + layer.received_bytes
        )
        assert finishes_without_buffering(batches)


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("text", ["global", "bidirectional; global"])
def test_no_rank_holds_the_whole_sequence(on_ranks, text, ranks):
    expected = predict(text, 240, ranks)
    held = [240 // ranks + reports[0][0]["held"] for reports in on_ranks(ranks, record, text, 240)]
    assert held == expected.held_keys.tolist()
    assert max(held) <= 180


@pytest.mark.parametrize(
    ("direction", "in_time", "frames"),
    [
        ("bidirectional;", "nearest(5)", [2, 4, 4, 2]),
        ("bidirectional;", "local(7)", [3, 6, 6, 3]),
        ("bidirectional;", "nearest(6, stride=2)", [2, 4, 4, 2]),
        ("", "window(3, 0)", [0, 3, 3, 3]),
    ],
)
def test_a_video_exchanges_only_its_halo(on_ranks, direction, in_time, frames):
    text = (
        f"{direction} grid t=24, y=8, x=10; along(t, {in_time}) & along(y, nearest(3)) & along(x, nearest(5))"
    )
    reports = [each[0][0] for each in on_ranks(4, record, text, 24 * 80)]
    halo = [count * 80 * (2 * 2 * 4 * 4) for count in frames]
    assert [each["forward", "irecv"] for each in reports] == halo
    assert sum(each["backward", "irecv"] for each in reports) == 2 * sum(halo)


def test_a_local_stack_sends_a_twentieth_of_an_all_gather(on_ranks):
    recorded = on_ranks(4, record, "local(1024)", 32768, None, False)
    sent = [reports[0][0]["forward", "isend"] // (2 * 2 * 4 * 4) for reports in recorded]
    assert sent == [1023, 1023, 1023, 0]
    assert 20 * max(sent) <= 3 * 8192
