"""A cache holds little more than its live keys."""

import copy
import itertools
import random
import runpy
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnspec
from attnspec.runtime.cache import block_table
from attnspec.runtime.cache.allocator import most_slots
from tests.backends.targets import TARGETS
from tests.runtime.cache.decoder import Decoder, kept, poison, slabs

DIM = 8
KEY_BYTES = 2 * DIM * 4  # with its value, on one head


def tokens(count, batch=1, heads=2):
    return torch.randn(3, batch, heads, count, DIM)


def started(text, **options):
    stack = attnspec.compile(text, **options)
    return stack[0], stack.new_cache()


@pytest.mark.parametrize(
    "text",
    [
        "global if h < 2 else sinks(4) | local(256)",
        "local(128 * (h // 2 + 1))",
        "local(512) if h % 4 == 0 else chunked(1000)",
        "chunked(64) | top(1, block=64) & local(1024)",
    ],
)
def test_each_kv_head_keeps_its_own_keys_and_cost_agrees(text):
    layer, cache = started(text)
    for count in [2500] + [1] * 150 + [70, 16]:
        q, k, v = tokens(count, heads=12)
        layer(q, k[:, :6], v[:, :6], cache=cache)
        if count > 1 or cache.length % 50 == 0:
            cost = attnspec.cost(text, cache.length, heads=12, kv_heads=6, head_dim=DIM, dtype="float32")
            assert 1 <= cache.nbytes / cost.cache_bytes <= 1.25
        if count > 64 and "top" not in text:
            assert sum(map(len, kept(cache))) * KEY_BYTES == cost.cache_bytes


def test_cost_counts_bytes_by_head_but_a_latent_whole():
    text, sizes = "global if h == 0 else local(10)", "model heads=4, kv_heads=2, head_dim=8"
    cost = attnspec.cost(f"{sizes}; {text}", 100)
    assert (cost.cache_tokens, cost.cache_bytes) == (100, (100 + 10) * 16 * 2)
    assert attnspec.cost(f"{sizes}, latent_dim=12; {text}", 100).cache_bytes == 100 * 12 * 2
    assert attnspec.cost(f"{sizes}; top(1, block=30)", 100).cache_bytes == 100 * 32 * 2 + 3 * 16 * 4


def test_rows_of_very_different_lengths():
    (layer, cache), lengths = started("global"), torch.tensor([2000, 90, 7, 300])
    layer(*tokens(2000, 4), attention_mask=torch.arange(2000) < lengths[:, None], cache=cache)
    for steps in range(100):
        assert cache.nbytes <= 1.25 * (lengths + steps).sum() * 2 * KEY_BYTES
        layer(*tokens(1, 4), cache=cache)


def test_beams_share_their_prompt_and_reorder_copies_no_keys():
    layer, cache = started("global")
    layer(*tokens(2000), cache=cache)
    prompt = slabs(cache)[0].keys
    cache.reorder([0] * 5)
    for _ in range(100):
        layer(*tokens(1, 5), cache=cache)
        before = slabs(cache)
        cache.reorder(torch.randint(5, (5,)))
        assert slabs(cache) is before and before[0].keys is prompt
        assert cache.nbytes <= 1.25 * cache.length * 2 * KEY_BYTES


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_values_that_are_a_view_of_the_keys_are_held_once(target):
    layer, cache = started("local(500)", backend=target.backend)
    q, k = target.randn(1, 4, 575, 24), target.randn(1, 1, 575, 24)
    v = torch.cat([k[:, :, :573, :16], target.randn(1, 1, 2, 16)], 2)
    expected = torch.from_numpy(attnspec.reference("local(500)", q, k, v)).to(q)
    for start, end in itertools.pairwise([0, 500, 501, 571, 573, 574, 575]):
        new = k[:, :, start:end]
        out = layer(q[:, :, start:end], new, new[..., :16] if end < 574 else v[:, :, start:end], cache=cache)
        assert_close(out, expected[:, :, start:end])
        assert (cache.nbytes <= 1.25 * 500 * 24 * 4) == (end < 574)
        poison(cache)


def test_layers_that_reuse_keys_store_nothing():
    text = "model heads=2, head_dim=8; local(50); local(400) with kv_from=0; local(9) with kv_from=0"
    stack, (q, k, v) = attnspec.compile(text), tokens(700)
    cache = stack.new_cache(rollback=1)
    for start, end in itertools.pairwise([0, 600, 601, 603, 699, 700]):
        for layer in stack:
            out = layer(*(x[:, :, start:end] for x in (q, k, v)), cache=cache)
            assert_close(out, layer(q[:, :, start:end], k[:, :, :end], v[:, :, :end]))
        poison(cache)
    assert 1 <= cache.nbytes / attnspec.cost(text, 700, dtype="float32").cache_bytes <= 1.25


@pytest.mark.parametrize("name", ["k", "v", "attention_mask", "document_ids"])
def test_layers_that_share_keys_must_bring_the_same_tokens(name):
    stack, (q, k, v), flags = (
        attnspec.compile("local(8); global with kv_from=0"),
        tokens(9),
        torch.arange(9)[None] // 5,
    )
    given, cache = {"k": k, "v": v, "attention_mask": flags, "document_ids": flags}, stack.new_cache()
    stack[0](q, **given, cache=cache)
    for other in [1 - given[name]] + [None] * (name not in "kv"):
        with pytest.raises(ValueError, match=f"got another {name}"):
            stack[1](q, **given | {name: other}, cache=cache)
    assert_close(stack[1](q, **given, cache=cache), stack[1](q, **given))


@pytest.mark.parametrize("target", TARGETS[:1], ids=str)
def test_memory_comes_back_when_few_keys_are_left_in_an_allocation(target):
    decoder = Decoder(target, "global", batch=8)
    for _ in range(5):
        decoder.feed(100, document_ids=torch.zeros(8, 100, dtype=torch.long))
    decoder.reorder([3])
    decoder.feed(65, document_ids=torch.zeros(1, 65, dtype=torch.long))
    assert decoder.cache.nbytes <= 1.25 * 565 * 2 * KEY_BYTES
    for _ in range(1 if target.device == "cpu" else 130):
        decoder.feed(1, document_ids=torch.ones(1, 1, dtype=torch.long))
    assert decoder.cache.nbytes <= 200 * 2 * KEY_BYTES


def test_a_row_takes_a_new_request_and_the_others_stay_in_place():
    layer, cache = started("global")
    layer(*tokens(1000, 2), cache=cache)
    staying = slabs(cache)[1].keys
    real = torch.arange(200) >= torch.tensor([[0], [199]])
    layer(
        *tokens(200, 2),
        attention_mask=real,
        document_ids=torch.tensor([[1], [0]]).expand(2, 200),
        cache=cache,
    )
    assert any(slab.keys is staying for slab in slabs(cache))
    assert cache.nbytes <= 1.25 * (200 + 1001) * 2 * KEY_BYTES


@torch.no_grad()
def test_the_serving_example_answers_each_request_as_if_it_were_alone():
    example = runpy.run_path("examples/serve.py")
    model = example["LanguageModel"]("local(8); global if h == 0 else sinks(2) | local(8)", width=16)
    sizes = [(90, 3), (5, 9), (1, 1), (70, 4), (130, 2), (3, 6)]
    requests = [example["Request"](x, torch.randint(256, (n,)).tolist(), m) for x, (n, m) in enumerate(sizes)]
    done = list(example["serve"](model, model.blocks.new_cache(), requests, rows=3))
    assert sorted(request.number for request in done) == list(range(6))
    for request in done:
        so_far = (torch.tensor([request.prompt + request.answer[:x]]) for x in range(request.wanted))
        assert request.answer == [int(model(x)) for x in so_far]


class Allocations(TorchDispatchMode):
    """The peak bytes of new tensors. It can refuse one of them, as a full device does."""

    def __init__(self, refused=None):
        super().__init__()
        self.live, self.peak, self.count, self.refused = weakref.WeakSet(), 0, 0, refused

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not any(x.alias_info for x in function._schema.returns):
            self.count += 1
            if self.count - 1 == self.refused:
                raise torch.OutOfMemoryError
        given = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        result = function(*args, **kwargs or {})
        made = (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x))
        self.live.update(x for x in made if not any(x is old for old in given))
        self.peak = max(self.peak, sum(x.nbytes() for x in self.live))
        return result


@pytest.mark.parametrize("text", ["local(64)", "global"])
def test_a_prefill_holds_what_is_kept_and_the_call_s_own_tensors(text):
    layer, cache = started(text, backend="cpu")
    for count in (4096, 512):
        q, k, v = torch.randn(3, 1, 4, count, 64)
        before = cache.nbytes
        with Allocations() as allocations:
            layer(q, k, v, cache=cache)
        assert 0 < allocations.peak - (cache.nbytes - before) <= q.nbytes * (4.5 if before else 1.5)


@pytest.mark.parametrize(
    "text", ["local(8) | strided(64)", "global if h == 0 else chunked(64) | top(2, block=64)"]
)
def test_a_chunk_copies_no_cached_key(text):
    layer, cache = started(text, backend="cpu")
    q, k, v = torch.randn(3, 1, 2, 8192 + 256, 64)
    layer(q[:, :, :8192], k[:, :, :8192], v[:, :, :8192], cache=cache)
    before = cache.nbytes
    with Allocations() as allocations:
        out = layer(q[:, :, 8192:], k[:, :, 8192:], v[:, :, 8192:], cache=cache)
    assert_close(out, layer(q[:, :, 8192:], k, v))
    assert allocations.peak - (cache.nbytes - before) < before / 12


@pytest.mark.parametrize("text", ["local(4) | strided(16)", "chunked(16) | top(2, block=16)"])
def test_the_next_chunk_of_a_prompt_only_extends_the_tables(text, monkeypatch):
    decoder = Decoder(TARGETS[0], text, rollback=70)
    decoder.feed(100)
    with monkeypatch.context() as patch:
        patch.setattr(block_table, "compact", lambda *_: pytest.fail("it was compacted"))
        for count in 65, 200:
            decoder.feed(count)
            assert decoder.cache.nbytes <= 1.3 * decoder.cache.length * 2 * KEY_BYTES
        decoder.feed(3)
        decoder.rollback(3)
        decoder.feed(80)
    decoder.rollback(70)
    for count in 70, 70, 1, 70:
        decoder.feed(count)


@pytest.mark.parametrize("action", [1, 40, 100, "reorder", "reserve"])
@pytest.mark.parametrize("text", ["global if h == 0 else local(20)", "chunked(8) | top(1, block=8)"])
def test_running_out_of_memory_leaves_it_usable(text, action):
    def act(cache):
        if action == "reorder":
            return cache.reorder([1, 0, 0])
        return cache.reserve(99) if action == "reserve" else layer(*new, cache=cache)

    layer, cache = started(text)
    layer(*tokens(70, 2), cache=cache)
    new, last = (
        tokens(action if isinstance(action, int) else 0, 2),
        tokens(1, 3 if action == "reorder" else 2),
    )
    once = copy.deepcopy(cache)
    with Allocations() as allocations:
        result = act(once)
    expected = result, layer(*last, cache=once)
    assert allocations.count
    for refused in range(allocations.count):
        mine = copy.deepcopy(cache)
        with pytest.raises(torch.OutOfMemoryError), Allocations(refused):
            act(mine)
        assert_close((act(mine), layer(*last, cache=mine)), expected)


@pytest.mark.parametrize("seed", range(12))
def test_the_bound_on_slots_holds_however_a_prompt_is_cut(seed):
    rng = random.Random(seed)
    windows = [rng.choice([8, 32, 128, 256, 512, 10**6]) for _ in range(3)]
    stack = attnspec.compile(
        f"sinks(4) | local({windows[0]} if h == 0 else {windows[1]} if h == 1 else {windows[2]})"
    )
    cache, prompt = stack.new_cache(rollback=1), [rng.randrange(65, 700) for _ in range(rng.randrange(1, 5))]
    with torch.no_grad():
        for count in [600, *prompt] + [1] * 150 + [200]:
            stack[0](*tokens(count, heads=3), cache=cache)
            keys = [min(window + 4, cache.length) for window in windows]
            assert cache.nbytes <= most_slots(keys, cache.length) * KEY_BYTES
