"""What a cache keeps, what a step costs, and what it refuses."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import attnspec
from attnspec.compiler.inputs import Use
from attnspec.compiler.planner import build as planner
from attnspec.runtime.cache import block_table
from tests.backends.targets import TARGETS
from tests.runtime.cache.decoder import Decoder, kept, slabs


def tokens(count, batch=1):
    return torch.randn(3, batch, 2, count, 4)


def filled(text, count, **options):
    stack = attnspec.compile(text)
    cache = stack.new_cache(**options)
    stack[0](*tokens(count), cache=cache)
    return stack[0], cache


@pytest.mark.parametrize(
    "text, positions",
    [
        ("local(10)", range(190, 200)),
        ("local(10) | sinks(3)", [0, 1, 2, *range(190, 200)]),
        ("local(3, dilation=4)", range(191, 200)),
        ("chunked(64)", range(192, 200)),
        ("fixed(64, 2)", [62, 63, 126, 127, *range(190, 200)]),
        ("local(4 + 6 * h)", range(190, 200)),
        ("grid t=9, y=5, x=6; along(t, window(2, 0)) & along(x, nearest(3))", range(120, 200)),
        ("grid t=9, y=5, x=6 from 2; along(t, nearest(5)) & same(y) | sinks(2)", [0, 1, *range(122, 200)]),
        ("grid t=9, y=5, x=6 from 2; where(t[i] >= 0 and t[i] - t[j] < 2)", range(152, 200)),
        ("grid t=9, y=5, x=6; same(t)", range(180, 200)),
        ("grid t=9, y=5, x=6; same(t) | where(t[i] < 0)", range(200)),  # text may follow the video
        ("grid t=3, y=5, x=6; along(t, local(3))", []),
        ("global", range(200)),
        ("strided(7)", range(200)),
        ("random(2)", range(200)),
        ("local(4) | where(i == 10 ** 12 and j == 5)", [5, *range(196, 200)]),
    ],
)
def test_it_keeps_what_can_still_be_seen(text, positions):
    _, cache = filled(text, 200)
    assert kept(cache)[1] == list(positions)
    assert attnspec.cost(text, 200, heads=2).cache_tokens == len(positions)


def test_an_earlier_document_is_dropped():
    stack = attnspec.compile("global")
    cache = stack.new_cache()
    stack[0](*tokens(50), document_ids=torch.arange(50)[None] // 45, cache=cache)
    assert kept(cache) == [[0, 1, 2, 3, 4]] * 2


def test_steps_do_not_grow_a_window():
    layer, cache = filled("sinks(4) | local(100)", 3000)
    for _ in range(400):
        layer(*tokens(1), cache=cache)
    assert cache.nbytes <= 144 * 2 * 2 * 4 * 4


@pytest.mark.parametrize("count", [1, 17, 64])
@pytest.mark.parametrize(
    "text",
    [
        "global if h < 1 else sinks(4) | local(100)",
        "input x; local(40) | same(x)",
        "input x; where((i * j + x[j]) % 7 == 0)",
        "chunked(16) | top(2, block=16) | random(2)",
    ],
)
def test_a_step_has_no_plan_whatever_its_inputs(text, count, monkeypatch):
    def step(count):
        inputs = {name: torch.randint(9, (1, count)) for name in layer.layer.inputs_for(Use.TOKEN)}
        layer(*tokens(count), attention_mask=torch.rand(1, count) < 0.9, inputs=inputs, cache=cache)

    stack = attnspec.compile(text, backend="cpu")
    layer, cache = stack[0], stack.new_cache()
    step(300)
    monkeypatch.setattr(planner, "run_time_plan", None)
    for _ in range(20):
        step(count)
    with pytest.raises(TypeError):
        step(65)


def test_reserved_room_needs_no_more_layout(monkeypatch):
    layer, cache = filled("local(4)", 20)
    cache.reserve(100)
    monkeypatch.setattr(block_table, "compact", None)
    for _ in range(100):
        layer(*tokens(1), cache=cache)
    with pytest.raises(ValueError, match="run the prompt first"):
        attnspec.compile("local(4)").new_cache().reserve(4)


def test_a_global_cache_grows_and_no_key_moves():
    layer, cache = filled("global", 100)
    first = slabs(cache)[0].keys
    for _ in range(300):
        layer(*tokens(1), cache=cache)
    assert slabs(cache)[0].keys is first
    assert 400 <= cache.nbytes / (2 * 2 * 4 * 4) <= 400 + 64


def test_five_local_layers_to_one_global_hold_a_fifth():
    size = {text: filled(text, 2**15)[1].nbytes for text in ("local(1024)", "local(1) | where(i > 2 ** 40)")}
    local, everything = size.values()
    assert 0.192 < (5 * local + everything) / (6 * everything) < 0.2


def test_rollback_stops_at_the_depth_reserved():
    layer, cache = filled("local(4)", 20, rollback=3)
    cache.rollback(2)
    layer(*tokens(1), cache=cache)
    for count in (3, -1):
        with pytest.raises(ValueError, match=r"only 0 to 2.*rollback=3"):
            cache.rollback(count)
    assert cache.length == 19


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_is_independent(clone):
    layer, cache = filled("local(4)", 20)
    layer(*tokens(1), cache=cache)
    other, step = clone(cache), tokens(1)
    expected = layer(*step, cache=cache)
    for _ in range(100):
        layer(*tokens(1), cache=cache)
    assert_close(layer(*step, cache=other), expected)


def test_sending_it_to_another_process_does_not_move_its_pages():
    layer, cache = filled("local(4)", 20)
    layer(*tokens(1), cache=cache)
    before = [slab.keys.data_ptr() for slab in slabs(cache)]
    pickle.loads(ForkingPickler.dumps(cache))
    assert [slab.keys.data_ptr() for slab in slabs(cache)] == before


def test_tensors_that_are_not_what_their_memory_holds():
    layer, cache = filled("local(4)", 20)
    q, k, v = tokens(1)
    assert_close(layer(torch._neg_view(-q), k, v, cache=copy.copy(cache)), layer(q, k, v, cache=cache))
    with FakeTensorMode(), pytest.raises(ValueError, match="real tensors"):
        layer(*tokens(1), cache=cache)


def test_it_outlives_inference_mode():
    with torch.inference_mode():
        layer, cache = filled("local(4)", 20)
        cache.reorder([0, 0])
        clones = copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))
    for step in tokens(1, batch=2), tokens(70, batch=2):
        expected = layer(*step, cache=cache)
        for clone in clones:
            assert_close(layer(*step, cache=clone), expected)


def test_gradients_reach_the_first_call_only():
    stack = attnspec.compile("local(4)")
    cache, first, second = stack.new_cache(), tokens(6).requires_grad_(), tokens(1).requires_grad_()
    stack[0](*first, cache=cache).sum().backward()
    assert first.grad.any()
    with pytest.raises(NotImplementedError, match="train without a cache"):
        stack[0](*second, cache=cache).sum().backward()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_step_is_no_graph_break(backend):
    stack = attnspec.compile("local(4); global")
    cache, other, graphs = stack.new_cache(), stack.new_cache(), CompileCounterWithBackend(backend)

    def step(x, mask, cache):
        return [layer(*(x * 2), attention_mask=mask, cache=cache) + 1 for layer in stack]

    compiled = torch.compile(step, backend=graphs, fullgraph=True, dynamic=False)
    for count in [9] + [1] * 40:
        x, mask = tokens(count, batch=2), torch.rand(2, count) < 0.8
        assert_close(compiled(x, mask, cache), step(x, mask, other))
    assert graphs.frame_count == 2 and cache.length == 49


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda layer, cache: attnspec.compile("bidirectional; global").new_cache(), "bidirectional"),
        (lambda layer, cache: attnspec.attention(*tokens(1), "local(5)", cache=cache), "another stack"),
        (lambda layer, cache: layer(*tokens(1, batch=2), cache=cache), "the cache holds"),
        (lambda layer, cache: layer(*tokens(1).half(), cache=cache), "the cache holds"),
        (lambda layer, cache: layer(tokens(1)[0], *tokens(9)[1:], cache=cache), "new tokens only"),
        (lambda layer, cache: layer(*tokens(1), attention_mask=torch.ones(1, 9), cache=cache), r"\(1, 1\)"),
        (lambda layer, cache: layer(*tokens(1), dropout_p=0.1, cache=cache), "dropout"),
        (lambda layer, cache: cache.reorder([1]), "rows 0 to 0"),
        (lambda layer, cache: cache.reorder([0.0]), "list of rows"),
    ],
)
def test_misuse(misuse, message):
    layer, cache = filled("local(4)", 8)
    with pytest.raises(ValueError, match=message):
        misuse(layer, cache)
    assert cache.length == 8


def test_a_pickle_of_layers_that_share_keys_names_no_module_that_may_move():
    stack, x = attnspec.compile("global; global with kv_from=0"), torch.randn(1, 1, 3, 4)
    cache = stack.new_cache()
    for layer in stack:
        layer(x, x, x, cache=cache)
    assert b"attnspec.runtime" not in pickle.dumps(cache)


@pytest.mark.parametrize(
    "text",
    [
        "global",
        "sinks(40) | local(200) with alibi, key_bits=8",
        "global if h < 2 else strided(3)",
        "global with score = qk + (b + 1) * j / 100",
    ],
)
@pytest.mark.parametrize("rows", [[0] * 16 + [1] * 13 + [2], [0] * 40, [0, 1, 0, 0, 2, 2]], ids=len)
def test_steps_of_rows_that_share_a_prefix(text, rows):
    """The cpu kernel takes such rows' queries together."""
    decoder = Decoder(TARGETS[0], text, batch=3, rollback=3)
    decoder.feed(300, attention_mask=torch.arange(300) >= torch.tensor([[0], [7], [250]]))
    decoder.reorder(rows)
    for count in 1, 3, 1:
        decoder.feed(count, attention_mask=torch.rand(len(rows), count) < 0.9)
    decoder.rollback(2)
    decoder.reorder([row // 2 for row in range(len(rows))])
    decoder.feed(2, attention_mask=torch.ones(len(rows), 2, dtype=torch.bool))
