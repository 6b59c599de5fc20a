"""`key_bits` and `value_bits`: one rounding on every backend, and a cache that stores just that."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.testing import assert_close

import attnspec
from attnspec import testing
from attnspec.backends import packing, rounding
from attnspec.backends.cpu import backend as cpu
from tests.backends.targets import TARGETS
from tests.modes import examples
from tests.runtime.cache.decoder import Decoder

every_target = pytest.mark.parametrize("target", TARGETS, ids=str)
BITS = ["key_bits=8, value_bits=4", "key_bits=4", "value_bits=8", "key_bits=4, value_bits=4"]


def awkward_rows(dim, dtype):
    """Rows of every size that the dtype has, some on one side of 0, some with ties, and some not finite."""
    info = torch.finfo(dtype)
    sizes = torch.logspace(np.log10(max(info.tiny, 1e-40)) - 2, np.log10(min(info.max, 1e38)), 40)
    rows = torch.randn(40, dim) * sizes[:, None]
    ties = torch.randint(-120, 120, (8, dim)) / 2
    special = torch.randn(6, dim)
    special[:, -1] = torch.tensor([torch.nan, torch.inf, -torch.inf, 65504, -65504, -0.0])
    everything = [rows, rows[::4].abs(), -rows[::4].abs(), ties, ties / 16, special, torch.zeros(1, dim)]
    return torch.cat(everything).to(dtype)


@every_target
@pytest.mark.parametrize("dim", [1, 7, 64, 65, 100, 128, 191, 192, 320])
@pytest.mark.parametrize("bits", [8, 4])
def test_every_backend_rounds_as_the_reference_bit_for_bit(target, dim, bits):
    for dtype in filter(target.takes, (torch.float32, torch.bfloat16, torch.float16, torch.float64)):
        x = awkward_rows(dim, dtype)
        packed = attnspec.pack(x.to(target.device), bits, target.backend).cpu()
        assert torch.equal(packed, packing.pack(x, bits))
        expected = torch.from_numpy(rounding.rounded(x.double().numpy(), bits, dtype == torch.float16))
        assert_close(
            packing.unpack(packed, bits, dim, dtype).double(), expected, rtol=0, atol=0, equal_nan=True
        )
        assert not expected.isinf().any()


@pytest.mark.parametrize("name", cpu._kernel.instruction_sets() if cpu.instruction_set else [])
def test_every_instruction_set(name, monkeypatch):
    monkeypatch.setattr(cpu, "instruction_set", name)
    x = awkward_rows(200, torch.float16)
    for bits in 8, 4:
        assert torch.equal(attnspec.pack(x, bits, "cpu"), packing.pack(x, bits))
        for dim in 64, 24:
            decoder = Decoder(TARGETS[0], f"global with key_bits={bits}, value_bits={bits}", dims=(dim, dim))
            for count in 150, 1, 70:
                decoder.feed(count)


def test_the_format_is_fixed():
    """What files mean, and what saved caches hold, rests on these numbers."""
    x = torch.tensor([-1.0, 0.0, 0.3, 2.1, 0.5])
    assert attnspec.pack(x, 8).tolist() == [128, 60, 128, 63, 128, 192, 211, 70, 224, 0, 0, 0]
    assert attnspec.pack(x, 4).tolist() == [96, 62, 40, 63, 248, 13, 14, 7]


@pytest.mark.parametrize(("bits", "most", "error"), [(8, 9, 2 / 255 / 2), (4, 5, 1.125 / 15 / 2)])
def test_the_size_and_the_error(bits, most, error):
    assert all(8 * rounding.stored_width(dim, bits) <= most * dim for dim in range(64, 1025))
    x = np.random.default_rng(0).standard_normal((500, 64))
    assert (np.abs(rounding.rounded(x, bits) - x) <= 1.001 * error * np.ptp(x, 1, keepdims=True)).all()


@every_target
def test_random_patterns_pass_every_check(target):
    dtypes = [name for name in ("float32", "bfloat16", "float16") if target.takes(getattr(torch, name))]
    small = {"max_length": 20, "max_batch": 1, "heads": [(2, 1)], "head_dims": [(16, 16), (24, 7)]}

    @settings(max_examples=examples({"cpu": 40, "triton": 2}.get(target.backend, 8)))
    @given(
        testing.patterns(bits=True, run_time=target.backend == "cpu", max_terms=2),
        testing.cases(dtypes=dtypes, **small if target.is_interpreted else {}),
    )
    def passes(text, case):
        testing.check_case(target.backend, text, case, device=target.device)

    passes()


@every_target
@pytest.mark.parametrize("dims", [(64, 64), (8, 24), (128, 96), (200, 256)], ids=str)
@pytest.mark.parametrize("bits", BITS)
def test_cached_equals_one_pass(target, bits, dims):
    text = f"chunked(4) | top(2, block=4) if h < 2 else sinks(2) | local(9) with {bits}"
    decoder = Decoder(target, text, batch=2, dims=dims, rollback=2)
    for count in [15, 1] if target.is_interpreted else [150, 1, 1, 5, 70, 33]:
        decoder.feed(count)
    decoder.rollback(1)
    decoder.reorder([1, 1])
    decoder.feed(2)


@pytest.mark.parametrize("heads", [(1, 1), (3, 1), (8, 1), (16, 1)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_groups_of_heads_in_half_precision(heads, dtype):
    decoder = Decoder(TARGETS[0], f"global with {BITS[0]}", heads=heads, dims=(128, 128), dtype=dtype)
    for count in 300, 1, 2:
        decoder.feed(count)


@every_target
@pytest.mark.parametrize(("bits", "row_bytes"), [("key_bits=4, value_bits=4", 104), (BITS[0], 200 + 68)])
def test_a_latent_is_held_once_if_both_are_rounded_alike(target, bits, row_bytes):
    decoder = Decoder(target, f"global with {bits}", heads=(4, 1), dims=(192, 128), latent=True)
    for count in 15, 1, 65:
        decoder.feed(count)
    assert decoder.cache.nbytes == row_bytes * decoder.cache.states[0].store.contents.pool.size


@every_target
def test_infinities_reach_only_the_queries_that_see_them(target):
    text = "local(4) with key_bits=8, value_bits=4, score = (-inf if i == 11 and j == 10 else qk)"
    q, k, v = target.qkv(1, 2, 24, 32)
    k[:, :, 3, 5] = torch.nan
    v[:, :, 10, 5] = torch.inf
    stack = attnspec.compile(text, target.backend)
    cache = stack.new_cache()
    parts = zip(*(x.split([5, 1, 5, 1, 12], 2) for x in (q, k, v)), strict=True)
    for out in stack[0](q, k, v), torch.cat([stack[0](*part, cache=cache) for part in parts], 2):
        assert out[0, 0].isnan().any(1).nonzero().flatten().tolist() == [3, 4, 5, 6, 10, 12, 13]


def test_the_cache_is_as_small_as_cost_says_and_can_be_read_cut_and_saved(tmp_path):
    text = "(global; local(500) with kv_from=0) with key_bits=8, value_bits=4"
    stack, x = attnspec.compile(text), torch.randn(1, 2, 4000, 64).bfloat16()
    cache = stack.new_cache()
    for layer in stack:
        layer(x, x, x, cache=cache)
    cost = attnspec.cost(text, 4000, heads=2, head_dim=64)
    assert cost.cache_bytes == 4000 * 2 * (68 + 36)
    assert cost.all_global.cache_bytes == 4000 * 2 * 256
    assert cost.cache_bytes < cache.nbytes < 1.03 * cost.cache_bytes

    unwanted = torch.rand(1, 2, 4000) < 0.5
    cache.drop(0, unwanted)
    cache.save(tmp_path / "cache")
    *sides, _ = stack.load_cache(tmp_path / "cache").read(1)
    for got, bits in zip(sides, (8, 4), strict=True):
        expected = torch.from_numpy(rounding.rounded(x.double().numpy(), bits))
        assert torch.equal(got.double(), expected * ~unwanted[..., None])


@every_target
@pytest.mark.parametrize("pattern", ["sinks(2) | local(20)", "chunked(4) | top(2, block=4)"])
def test_packed_pages_equal_a_plain_call(target, pattern):
    text = f"{pattern} with key_bits=8, value_bits=4, value_dim=32"
    q, k, v = target.randn(13, 4, 64), target.randn(6, 8, 2, 64), target.randn(6, 8, 2, 32)
    starts, lengths, table = [0, 12, 13], [20, 24], torch.tensor([[5, 0, 3], [1, 4, 2]])
    rows = [torch.cat([x[table[0]].flatten(0, 1)[:20], x[table[1]].flatten(0, 1)]) for x in (k, v)]
    expected = attnspec.varlen(q, *rows, text, starts, [0, 20, 44], backend=target.backend)
    both = torch.cat([attnspec.pack(k, 8), attnspec.pack(v, 4)], 3)
    for pages in both.split([68, 20], 3), (both[..., :68], v), (k, v):
        assert_close(
            attnspec.paged(q, *pages, text, starts, lengths, table, backend=target.backend), expected
        )


@pytest.mark.parametrize(
    ("pages", "message"),
    [
        (torch.zeros(2, 4, 1, 64, dtype=torch.uint8), "rows of 64 bytes; expected 68"),
        (torch.zeros(2, 4, 1, 70, dtype=torch.uint8)[..., :68], "multiple of 4 bytes"),
    ],
)
def test_pages_that_are_not_packed_rows(pages, message):
    q, v = torch.zeros(1, 1, 64), torch.zeros(2, 4, 1, 64)
    with pytest.raises(ValueError, match=message):
        attnspec.paged(q, pages, v, "global with key_bits=8", [0, 1], [3], [[0]])


def loss(q, k):
    return attnspec.attention(q, k, k, "global with key_bits=4, value_bits=4").square().sum()


@pytest.mark.parametrize("way", ["eager", "compiled", "mapped"])
def test_the_gradient_passes_straight_through(way):
    q, k = torch.randn(2, 2, 2, 9, 8)
    rounded = torch.from_numpy(rounding.rounded(k.numpy(), 4)).float().requires_grad_()
    (expected,) = torch.autograd.grad(
        attnspec.attention(q, rounded, rounded, "global").square().sum(), rounded
    )
    if way == "mapped":
        got = torch.vmap(torch.func.grad(loss, 1))(q[:, None], k[:, None])[:, 0]
    else:
        run = torch.compile(loss, backend="aot_eager", fullgraph=True) if way == "compiled" else loss
        (got,) = torch.autograd.grad(run(q, k.requires_grad_()), k)
    assert_close(got, expected)


def test_the_language():
    layout = attnspec.parse("(local(4) x2; global) with key_bits=8, value_bits=8 if layer < 2 else 4")
    assert [layer.options.bits for layer in layout] == [(8, 8), (8, 8), (8, 4)]
    assert attnspec.parse(str(layout)) == layout
    with pytest.raises(attnspec.PatternError, match="key_bits must be 8 or 4, but is 16"):
        attnspec.parse("global with key_bits=16")
    with pytest.raises(ValueError, match="the same key_bits and value_bits"):
        attnspec.compile("global with key_bits=8; global with kv_from=0").new_cache()
