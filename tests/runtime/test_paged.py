"""`attnspec.paged` gives what `varlen` does on the same keys in a row, and reads only its pages."""

from dataclasses import dataclass, replace
from itertools import accumulate

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import attnspec
from attnspec.backends.cpu import backend as cpu
from attnspec.compiler.planner import build
from attnspec.runtime import paged as runtime
from attnspec.runtime import tracing
from tests.backends.targets import TARGETS
from tests.runtime.cache.test_memory import Allocations

on_each = pytest.mark.parametrize("target", TARGETS, ids=str)
DECODERS = [target for target in TARGETS if target.backend == "cpu"]
on_decoders = pytest.mark.parametrize("target", DECODERS, ids=str)

MIXED = [(40, 70), (1, 33), (0, 20), (3, 3), (1, 0), (17, 17), (0, 0), (1, 1)]  # (queries, keys)
SINGLE = [(1, 70), (1, 1), (1, 0), (1, 48)]


@dataclass
class Pool:
    """Sequences with their keys in a row, and in shuffled pages. What holds no key is NaN or -1."""

    backend: str
    q: Tensor
    k: Tensor
    v: Tensor
    k_pages: Tensor
    v_pages: Tensor
    starts: Tensor
    lengths: Tensor
    table: Tensor

    @staticmethod
    def of(target, sizes, page_size=16, dims=(16, 8), dtype=torch.float32, heads=(4, 2)):
        counts, lengths = zip(*sizes, strict=True)
        q = torch.randn(sum(counts), heads[0], dims[0], dtype=dtype)
        k, v = (torch.randn(sum(lengths), heads[1], dim, dtype=dtype) for dim in dims)
        lengths = torch.tensor(lengths, dtype=torch.int32)
        is_key = torch.arange((max(lengths) // page_size + 2) * page_size) < lengths[:, None]
        is_used = is_key[:, ::page_size]
        table = torch.full(is_used.shape, -1, dtype=torch.int32)
        table[is_used] = 1 + torch.randperm(is_used.sum(), dtype=torch.int32)
        sequence, position = is_key.nonzero().T
        pages = [x.new_full((is_used.sum() + 2, page_size, *x.shape[1:]), torch.nan) for x in (k, v)]
        for pool, rows in zip(pages, (k, v), strict=True):
            pool[table[sequence, position // page_size], position % page_size] = rows
        starts = torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
        tensors = q, k, v, *pages, starts, lengths, table
        return Pool(target.backend, *(x.to(target.device) for x in tensors))

    def paged(self, text, function=attnspec.paged, **keywords):
        arguments = self.q, self.k_pages, self.v_pages, text, self.starts, self.lengths, self.table
        return function(*arguments, backend=self.backend, return_lse=True, **keywords)

    def expected(self, text, **keywords):
        arguments = self.q, self.k, self.v, text, self.starts, [0, *accumulate(self.lengths.tolist())]
        return attnspec.varlen(*arguments, backend="reference", return_lse=True, **keywords)

    def check(self, text, **keywords):
        results = self.paged(text, **keywords)
        tolerance = max(2e-5, 4 * torch.finfo(self.q.dtype).eps)
        assert_close(results, self.expected(text, **keywords), atol=tolerance, rtol=tolerance)
        assert all(x.is_contiguous() for x in results)


@pytest.fixture
def no_planner(monkeypatch):
    monkeypatch.setattr(build, "run_time_plan", lambda *_: pytest.fail("the planner took the call"))


@pytest.fixture
def without_the_op(monkeypatch):
    """Lets a dispatch mode see the ops inside a call."""
    monkeypatch.setattr(tracing, "needs_dispatcher", lambda *_: False)


@pytest.fixture
def as_on_a_device(monkeypatch, no_planner):
    monkeypatch.setattr(runtime.PagedKeys, "is_on_host", False)
    monkeypatch.setattr(runtime, "_sequences", lambda *_: pytest.fail("the host read the lengths"))


STEPPED = [
    "global",
    "sinks(2) | local(9) with softcap=3, alibi",
    "global if h == 0 else chunked(8) if h == 1 else local(4) | strided(5)",
    "local(2) | random(2, block=4) with score = qk - abs(i - j) / 8",
    "chunked(8) | top(2, block=8)",
]


@on_each
@pytest.mark.parametrize(
    "text", [*STEPPED, "bidirectional; local(5) | where(j == n - 1)", "cross; where(j >= i)"]
)
def test_prefills_and_single_tokens_in_one_call(target, text):
    Pool.of(target, MIXED).check(text)


@on_each
@pytest.mark.parametrize(
    ("page_size", "dtype"), [(7, torch.float16), (1, torch.float32), (128, torch.bfloat16)]
)
def test_any_page_size(target, page_size, dtype):
    if not target.takes(dtype):
        pytest.skip(f"{target} does not take {dtype}")
    Pool.of(target, MIXED, page_size, dtype=dtype).check("sinks(2) | local(30)")


@on_each
@pytest.mark.parametrize("order", [(2, 0, 1, 3), (1, 0, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)])
def test_any_strides(target, order):
    pool = Pool.of(target, MIXED, dims=(32, 16))
    back = torch.tensor(order).argsort().tolist()
    pool.k_pages = pool.k_pages.permute(order).contiguous().permute(back)
    pool.table = pool.table.long().T.contiguous().T
    pool.check("local(30)")
    pool.v, pool.v_pages = pool.k[..., :16], pool.k_pages[..., :16]
    pool.check("local(30)")


@pytest.mark.parametrize("instruction_set", cpu._kernel.instruction_sets() if cpu.instruction_set else [])
@pytest.mark.parametrize(("heads", "dims"), [((20, 20), (64, 64)), ((30, 3), (32, 20)), ((12, 4), (130, 16))])
def test_the_cpu_kernel_takes_a_token_s_kv_heads_together(monkeypatch, instruction_set, heads, dims):
    monkeypatch.setattr(cpu, "instruction_set", instruction_set)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)  # so that long rows are cut along their keys
    text = "input t; local(40) if h == 4 else global with score = qk + t[h] * (i - j)"
    for dtype in torch.float32, torch.bfloat16:
        pool = Pool.of(TARGETS[0], [(1, 1100), (1, 33)], dims=dims, dtype=dtype, heads=heads)
        pool.check(text, inputs={"t": torch.randn(heads[0]) / 500})


def keywords_for(pool):
    tokens, keys = len(pool.q), len(pool.k)
    return {
        "global with sink_logits": {"sink_logits": torch.randn(4), "scale": 0.3, "softcap": 2.0},
        "input w; local(w[h])": {"inputs": {"w": torch.tensor([1, 5, 9, 100])}},
        "input t; local(20) with score = qk + t[h, i - j]": {"inputs": {"t": torch.randn(4, 20)}},
        "input t; local(2) | links(t, by_slot=true)": {"inputs": {"t": torch.randint(70, (1, 2, tokens, 3))}},
        "input t; links(t, block=4)": {"inputs": {"t": torch.randint(9, (18, 2))}},
        "input x; same(x)": {"inputs": {"x": torch.randint(3, (1, keys))}},
        "input x; global with score = qk + x[j] * x[i]": {"inputs": {"x": torch.randn(1, keys)}},
        "local(3) | top(1, block=4)": {
            "attention_mask": torch.rand(1, keys) < 0.8,
            "query_mask": torch.ones(1, tokens, dtype=torch.bool),
        },
    }


@on_each
@pytest.mark.parametrize("sizes", [MIXED, SINGLE], ids=["mixed", "single"])
def test_the_keywords_of_varlen(target, sizes):
    pool = Pool.of(target, sizes)
    with torch.device(target.device):
        for text, keywords in keywords_for(pool).items():
            pool.check(text, **keywords)


@on_each
def test_dropout_drops_what_varlen_does(target):
    pool = Pool.of(target, MIXED)
    torch.manual_seed(1)
    results = pool.paged("local(9)", dropout_p=0.5)
    torch.manual_seed(1)
    assert_close(results, pool.expected("local(9)", dropout_p=0.5))


@on_each
@pytest.mark.parametrize("sizes", [[(0, 5)], [(2, 0), (20, 0)], [(1, 0)]])
def test_with_no_query_or_no_key(target, sizes):
    Pool.of(target, sizes).check("global", sink_logits=target.randn(4))


@on_decoders
@pytest.mark.parametrize("text", STEPPED)
def test_a_few_queries_need_no_plan(target, text, no_planner):
    Pool.of(target, SINGLE).check(text)
    Pool.of(target, [(3, 70), (0, 9), (8, 8), (1, 20)]).check(text)


@on_decoders
@pytest.mark.parametrize("text", STEPPED)
def test_on_a_device_the_host_reads_no_length(target, text, as_on_a_device):
    Pool.of(target, SINGLE).check(text)
    Pool.of(target, [(0, 5), (3, 40), (0, 0), (1, 17), (0, 3)]).check(text)


@on_decoders
def test_on_a_device_no_op_gives_the_host_a_value(target, as_on_a_device, without_the_op):
    class NoValues(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert torch.Tag.data_dependent_output not in function.tags
            assert function is not torch.ops.aten.nonzero.default
            return function(*args, **kwargs or {})

    pool = Pool.of(target, SINGLE)
    with NoValues():
        results = pool.paged(STEPPED[-1])
    assert_close(results, pool.expected(STEPPED[-1]))


@on_decoders
def test_on_a_device_bad_values_read_nothing_outside_and_spoil_no_other_sequence(target, as_on_a_device):
    pool = Pool.of(target, [(1, 40)] * 6)
    expected, _ = pool.expected("global")
    pool.lengths[1:3] = torch.tensor([2**31 - 1, -5])
    pool.table[3] = 2**31 - 1
    pool.table[4] = -(2**31)
    pool.starts[-1] = 5  # the last token is a graph's padding
    out, _ = pool.paged("global")
    assert_close(out[0], expected[0])
    assert out[3:5].isnan().all()  # the first page and the last hold NaN
    assert not out[5].any()


@on_each
@pytest.mark.parametrize("count", [1, 12])
@pytest.mark.parametrize("text", ["sinks(4) | local(16)", "where(j < 4 or (i - j) * (i - j) < 256)"])
@pytest.mark.parametrize("entry", [-1, 2**40])
def test_only_an_entry_that_is_needed_must_be_in_range(target, text, count, entry):
    pool = Pool.of(target, [(2, 9), (count, 100)], page_size=8)
    pool.k_pages[pool.table[1, 1:9]] = torch.nan
    pool.table = pool.table.long()
    pool.table[1, 1:9] = entry
    pool.check(text)
    pool.table[1, 11] = entry
    with pytest.raises(ValueError, match=rf"block_table\[1, 11\] is {entry}, and a query needs that page"):
        pool.paged(text)


def test_links_and_top_decide_which_entries_are_needed():
    pool = Pool.of(TARGETS[0], [(1, 64)])
    links = "input t; links(t, by_slot=true)"
    pool.table[0, 1] = -1
    pool.check(links, inputs={"t": torch.tensor([[3, 40]])})
    for text, inputs in (links, {"t": torch.tensor([[3, 20]])}), ("top(1, block=4) & local(9)", None):
        with pytest.raises(ValueError, match=r"block_table\[0, 1\] is -1"):
            pool.paged(text, inputs=inputs)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lengths": [30, -1]}, "lengths holds -1"),
        ({"lengths": [49, 9]}, "lengths holds 49, but block_table has room for 3 pages of 16"),
        ({"lengths": [30, 8]}, "sequence 1 has 9 queries and a length of 8"),
        ({"lengths": [30.0, 9]}, "lengths has dtype torch.float64"),
        ({"lengths": [30]}, r"lengths of \(1,\)"),
        ({"starts": [0, 1, 9]}, "cu_seqlens_q ends at 9"),
        ({"starts": [0, 11, 10]}, "cu_seqlens_q falls from 11 to 10"),
        ({"table": [1, 2]}, r"block_table of \(2,\)"),
        ({"table": torch.zeros(1, 1).int().expand(2, 2**26)}, "the limit is"),
        ({"k_pages": torch.zeros(1, 16, 2, 16)}, "got 1 pages of keys and 5 of values"),
        ({"k_pages": torch.zeros(5, 8, 2, 16)}, "the same heads and length"),
        ({"k_pages": torch.zeros(5, 16, 32)}, "got q, k_pages and v_pages of"),
    ],
)
def test_bad_arguments_are_named(change, words):
    pool = Pool.of(TARGETS[-1], [(1, 30), (9, 9)])
    with pytest.raises(ValueError, match=words):
        replace(pool, **change).paged("global")


@on_decoders
def test_a_fault_in_a_step_is_reported(target):
    pool = Pool.of(target, SINGLE)
    with pytest.raises(attnspec.PatternError, match="out of range"):
        pool.paged("input t; global with score = qk + t[i - j]", inputs={"t": target.randn(60)})


def test_there_is_no_gradient_and_no_autocast_of_pages():
    pool = Pool.of(TARGETS[-1], SINGLE)
    pool.q.requires_grad_()
    out, _ = pool.paged("global")
    assert_close(out, pool.expected("global")[0])
    with pytest.raises(NotImplementedError, match="paged has no gradient"):
        out.sum().backward()
    with torch.autocast("cpu"), pytest.raises(ValueError, match="never converted"):
        pool.paged("global")


def test_it_is_one_op_under_compile():
    graphs = []
    compiled = torch.compile(
        attnspec.paged, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for sizes in MIXED, [(2, 9), (11, 50), (1, 7)]:
        pool = Pool.of(TARGETS[0], sizes, 13, (32, 24))  # Dynamo ties sizes that are equal at first
        assert_close(pool.paged("local(9)", compiled), pool.expected("local(9)"))
    ops = [str(node.target) for graph in graphs for node in graph.graph.nodes]
    assert [name for name in ops if "attnspec" in name] == ["attnspec.paged"]


@on_decoders
def test_a_window_costs_what_it_sees_and_layers_share_the_plan(target, monkeypatch, without_the_op):
    planned = []
    plan = build.run_time_plan
    monkeypatch.setattr(build, "run_time_plan", lambda *x: planned.append(len(x[1].keys)) or plan(*x))
    pool = Pool.of(target, [(100, 50_000), (1, 50_000)], page_size=256)
    for _ in range(2):
        with Allocations() as allocations:
            pool.paged("sinks(4) | local(64)")
    assert 0 < allocations.peak < pool.k.nbytes / 100
    assert planned == [4 + 163]
