"""`attnspec.paged` on a device: no wait, no copy of the keys, and no read outside the pages.

tests/runtime/test_paged.py holds its results to `varlen`'s on every backend.
"""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from attnspec.runtime import paged as runtime
from attnspec.runtime import tracing
from tests.backends.targets import Target
from tests.backends.triton.calls import DEVICE, kernel_class
from tests.backends.triton.graphs import capture, never_waiting
from tests.backends.triton.simulated import simulating
from tests.runtime.cache.test_memory import Allocations
from tests.runtime.test_paged import Pool

pytest.importorskip("triton")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:.*interpreter")

TARGET = Target("triton", DEVICE.type)


@pytest.fixture(autouse=True)
def without_the_op(monkeypatch):
    """Lets the stand-ins see the torch ops inside a call."""
    monkeypatch.setattr(tracing, "needs_dispatcher", lambda *_: False)


@pytest.mark.parametrize("text", ["sinks(2) | local(9) with alibi", "chunked(8) | top(1, block=8)"])
def test_single_tokens_never_wait_and_a_replay_follows_new_lengths_and_tables(text):
    pool = Pool.of(TARGET, [(1, 40), (1, 0), (1, 7)])
    with patch.object(torch.Tensor, "is_cpu", False, create=True):
        pool.paged(text)
    with never_waiting():
        results = pool.paged(text)
    assert_close(results, pool.expected(text))

    results, replay = capture(lambda: pool.paged(text))
    other = Pool.of(TARGET, [(0, 0), (2, 33), (1, 16)])  # it has as many tokens and pages
    for name in "q", "k_pages", "v_pages", "starts", "lengths", "table":
        getattr(pool, name).copy_(getattr(other, name))
    replay()
    assert_close(results, other.expected(text))


def test_the_capture_of_a_prefill_is_refused():
    pool = Pool.of(TARGET, [(9, 40)])
    with pytest.raises(ValueError, match="cannot be captured in a CUDA graph"):
        capture(lambda: pool.paged("global"))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="it counts the host's allocations")
def test_no_key_is_copied_and_a_scores_arrays_have_only_the_pages_in_use():
    pool = Pool.of(TARGET, [(1, 20_000), (20, 20_000)], page_size=64, dims=(64, 64))
    with patch.object(kernel_class(), "run") as launch:
        with Allocations() as allocations:
            pool.paged("global")
        assert 0 < allocations.peak < pool.k.nbytes / 10
        pool.paged("sinks(4) | local(64) with score = qk - abs(i - j) / 8")
    weighting = launch.call_args.args[5]
    assert 0 < weighting.key_vectors.numel() < 1000


def _with_bad_values(text):
    """The simulator raises at a read outside the pages. Returns a sequence's result, and the right one."""
    pool = Pool.of(Target("triton", "cpu"), [(1, 200)] * 6, dims=(32, 32), dtype=torch.bfloat16)
    expected, _ = pool.expected(text)
    pool.table[1:5] = torch.tensor([-1, len(pool.k_pages), 2**31 - 1, -(2**31)])[:, None]
    lengths = torch.tensor([200, 200, 200, 2**31 - 1, -5, pool.table.shape[1] * 16 + 1], dtype=torch.int32)
    with simulating() as device:
        with patch.object(runtime.PagedKeys, "is_on_host", False):
            pool.paged(text)
            out, _ = replace(pool, lengths=lengths).paged(text)
        with patch.object(runtime, "_check_table"):  # as with lengths on the host and the table on the GPU
            replace(pool, q=pool.q.repeat(40, 1, 1), starts=40 * pool.starts).paged(text)
    assert {"decode_kernel", "forward_kernel"} <= {*device.launches}
    assert out[3:].isnan().all(), "a length that cannot be is loud"
    return out[0], expected[0]


@pytest.mark.in_sample
def test_bad_lengths_and_entries_read_nothing_outside_the_pages(run):
    assert_close(*run(_with_bad_values, "local(150) | sinks(4)"), atol=2**-7, rtol=2**-7)
