"""After `reserve`, a step needs nothing of the host, and a CUDA graph can replay it."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnspec
from tests.backends.triton.calls import DEVICE
from tests.backends.triton.graphs import Graph, capture, never_waiting, warm_up
from tests.backends.triton.steps import Steps

pytest.importorskip("triton")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:.*interpreter")

PLAIN = ["append_kernel", "decode_kernel", "join_kernel", "fill_"]


def small(text, **options):
    return Steps(text, heads=(1, 1), **options)


@pytest.mark.parametrize(
    ("text", "launches"),
    [
        ("local(4) | sinks(1) with alibi", PLAIN),
        ("input x; same(x) | strided(3)", PLAIN),
        ("random(2)", [PLAIN[0], "cached_links_kernel", "sort", *PLAIN[1:]]),
        (
            "chunked(2) | top(1, block=2)",
            [
                PLAIN[0],
                "means_kernel",
                "fill_",
                "top_kernel",
                "new_zeros",
                "cached_links_kernel",
                "sort",
                *PLAIN[1:],
            ],
        ),
    ],
)
def test_a_step_neither_waits_nor_uploads_and_has_the_same_few_launches(text, launches):
    def arrays(count):
        given = {"attention_mask": [[True] * count], "document_ids": [[0] * count]}
        return given | ({"x": torch.randint(2, (1, count))} if "x" in text else {})

    steps = small(text).prompt(7, **arrays(7))
    steps.cache.reserve(5000)  # past the positions that the least plan is for
    warm_up(steps, steps.tokens(1, **arrays(1)))
    for count in 1, 2:
        new = steps.tokens(count, **arrays(count))
        with never_waiting() as names:
            got = steps.call(steps.layer, new, cache=steps.cache)
        steps.check(new, got)
        assert names in ([*launches, "sum"], None)  # the sum is for return_lse: it joins the pairs


def test_a_step_that_needs_room_does_wait():
    steps = small("global").prompt(3)
    new = steps.tokens(64)
    with pytest.raises((AssertionError, RuntimeError), match=r"waits|synchroniz"), never_waiting():
        steps.call(steps.layer, new, cache=steps.cache)


def test_replays_among_reorders_rollbacks_and_plain_steps():
    def arrays(mask=(True, True), ids=(0, 0)):
        return {"attention_mask": [[x] for x in mask], "document_ids": [[x] for x in ids]}

    steps = small("local(3) | top(1, block=2)", batch=2, rollback=2)
    steps.prompt(5, attention_mask=[[True] * 5, [False] + [True] * 4], document_ids=[[0] * 5] * 2)
    graph = Graph(steps, 6, **arrays())
    assert steps.cache.length == 5, "a capture runs nothing"
    graph.replay(**arrays())
    steps.reorder([1, 0])
    graph.replay(**arrays(mask=(True, False)))
    steps.rollback(2)
    steps.reorder([1, 1])
    graph.replay(**arrays(ids=(0, 3)))
    steps.step(**arrays(ids=(0, 3)))
    graph.replay(**arrays(ids=(0, 3)))
    assert steps.cache.length == 8
    with pytest.raises(ValueError, match="only 0 to 2"):
        steps.rollback(3)


@pytest.mark.parametrize(
    ("term", "mask"), [("links(t)", None), ("links(t, by_slot=true)", [False, True, True])]
)
def test_a_table_with_only_the_steps_row(term, mask):
    stack, tokens = attnspec.compile(f"input t; {term}", "triton"), torch.randn(3, 1, 1, 5, 8, device=DEVICE)
    table, cache = torch.tensor([[0], [0], [1], [1], [2]], device=DEVICE), stack.new_cache()
    stack[0](*tokens[..., :3, :], inputs={"t": table[:3]}, attention_mask=mask and [mask], cache=cache)
    cache.reserve(2)
    stack[0](*tokens[..., 3:4, :], inputs={"t": table[3:4]}, cache=cache)
    result, replay = capture(lambda: stack[0](*tokens[..., 4:, :], inputs={"t": table[4:]}, cache=cache))
    replay()
    torch.testing.assert_close(result, tokens[2, :, :, 3 if mask else 2, None])


def test_inputs_need_cover_only_what_was_reserved_and_a_replay_past_that_is_loud():
    tables = {"g": torch.randn(1, 6), "a": torch.tensor([[0]] * 6)}
    steps = small("input g, a; local(2) | links(a) with score = qk + g[j]", **tables).prompt(4)
    graph = Graph(steps, 2, count=2)
    graph.replay()
    assert graph.gives_nan()
    with pytest.raises(ValueError, match="replayed past the room"):
        steps.cache.length  # noqa: B018


@pytest.mark.parametrize("change", ["reserve", "rollback", "reorder"])
def test_a_graph_of_tables_that_were_laid_out_anew_gives_nan_and_changes_nothing(change):
    steps = small("local(3) | top(1, block=2)", rollback=1).prompt(5)
    graph = Graph(steps, 2)
    with torch.inference_mode():
        {
            "reserve": lambda: steps.cache.reserve(200),
            "rollback": lambda: steps.rollback(1),
            "reorder": lambda: steps.reorder([0, 0]),
        }[change]()
    assert graph.gives_nan()
    steps.step()


@pytest.mark.parametrize("links", [64, 65])
def test_a_graph_that_has_ended_reads_nothing_that_was_freed(links):
    """A kernel sees that the graph has ended, and stops. One of torch's own ops would read on."""
    steps = small(f"local(2) | top({links})").prompt(80)
    steps.cache.reserve(2)
    new = steps.tokens(1)
    warm_up(steps, new)
    contents = steps.store.contents
    held = tree_leaves([vars(contents.tables), contents.pool.slabs])
    of_cache = {StorageWeakRef(x.untyped_storage()) for x in held if torch.is_tensor(x)}
    lasting = StorageWeakRef(contents.tables.length.untyped_storage())
    readers, made = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            read = {StorageWeakRef(x.untyped_storage()) for x in tree_leaves(args) if torch.is_tensor(x)}
            if read & (of_cache - {lasting}) and not op.is_view and not op.__name__.startswith("new_"):
                readers.append(op)
            result = op(*args, **kwargs or {})
            made.extend(tree_leaves(result))
            return result

    def step():
        with Watch():
            return steps.call(steps.layer, new, cache=steps.cache)

    results, replay = capture(step)
    assert not readers
    replay()
    steps.check(new, results)
    steps.cache.reserve(400)
    contents.tables.means[0].values.fill_(7)  # as whoever gets that memory next might
    replay()
    assert all(x.isnan().all() for x in results)
    assert not any((x == 7).all() for x in made if x.is_floating_point() and x.numel())


def test_reserved_room_outlasts_a_reorder_and_a_long_call():
    steps = small("local(3)").prompt(5)
    steps.cache.reserve(300)
    steps.reorder([0, 0])
    assert steps.store.has_room(300)
    steps.prompt(100)
    assert steps.store.has_room(200)


def test_one_graph_of_layers_that_share_keys():
    text = "local(2); global with kv_from = 0; chunked(4)"
    ours, plain = (attnspec.compile(text, backend=x) for x in ("triton", "blocksparse"))
    tokens, cache = torch.randn(3, 1, 1, 6, 8, device=DEVICE), ours.new_cache()
    for layer in plain:
        layer(*tokens[..., :3, :], cache=cache)
    cache.reserve(3)
    given = tokens[..., 3:4, :].clone()

    def step():
        return [layer(*given, cache=cache) for layer in ours]

    step()
    results, replay = capture(step)
    for column in 4, 5:
        given.copy_(tokens[..., column, None, :])
        replay()
        torch.testing.assert_close(results, [layer(*tokens)[:, :, column, None] for layer in plain])
    assert cache.length == 6


@pytest.mark.parametrize(
    ("text", "count", "per_token", "reason"),
    [
        ("global", 60, {}, "call cache.reserve first"),
        ("global", 65, {}, "needs the planner"),
        ("global", 1, {"attention_mask": [[1]]}, "unless it is boolean"),
        ("input x; where(x[i] * x[j] < 5)", 1, {"x": [[1]]}, "such as int32"),
        ("where(j == 100 // (50 - i))", 1, {}, "the host must check"),
    ],
)
def test_a_capture_that_could_go_wrong_is_refused(text, count, per_token, reason):
    steps = small(text).prompt(1, **per_token)
    new = steps.tokens(count, **per_token)
    with pytest.raises(ValueError, match=f"cannot be captured in a CUDA graph.*{reason}"):
        capture(lambda: steps.call(steps.layer, new, cache=steps.cache))
    assert steps.cache.length == 1


def test_torch_compile_takes_a_step_whole():
    steps = small("local(3) | sinks(1)").prompt(5)
    layer = torch.compile(
        steps.layer, fullgraph=True, backend="inductor" if DEVICE.type == "cuda" else "aot_eager"
    )
    for _ in range(2):
        new = steps.tokens(1)
        steps.check(new, steps.call(layer, new, cache=steps.cache))
