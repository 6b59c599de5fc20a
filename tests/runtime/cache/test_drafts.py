"""Trees of drafts in a cache, and `keep`. `verify`'s cache law tries them on random patterns too."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import attnspec
from attnspec.compiler.planner import build

PARENTS = torch.tensor([[-1, 0, 0, 1, -1, 2, 4], [-1, 0, 1, 2, 0, 4, 5]])


def path_to(row, slot):
    return [*path_to(row, int(PARENTS[row, slot])), slot] if slot >= 0 else []


def prompted(text, backend="auto", tokens=20, **keywords):
    stack = attnspec.compile(text, backend)
    cache, prompt = stack.new_cache(**keywords), torch.randn(3, 2, 2, tokens, 8)
    for layer in stack:
        layer(*prompt, cache=cache)
    return stack, cache, prompt


@pytest.mark.parametrize("backend", ["auto", "blocksparse"])
@pytest.mark.parametrize(
    "text",
    [
        "local(2); global",
        "sinks(1) | strided(3) with alibi, key_bits=8",
        "local(3); random(2) with kv_from=0",
    ],
)
def test_round_after_round(text, backend):
    stack, cache, prompt = prompted(text, backend)
    kept = [prompt[:, [row]] for row in range(2)]
    for ends in (3, 6), (6, -1), (0, 2), (5, 3), (-1, -1), (1, 6), (4, 0):
        drafts = torch.randn(3, 2, 2, 7, 8)
        for layer in stack:
            out = layer(*drafts, cache=cache, parents=PARENTS)
            for row, leaf in (0, 3), (0, 5), (0, 6), (1, 3), (1, 6):
                path = path_to(row, leaf)
                alone = layer(*torch.cat([kept[row], drafts[:, [row]][..., path, :]], 3))
                assert_close(out[[row]][:, :, path], alone[:, :, -len(path) :])
        paths = [path_to(row, end) for row, end in enumerate(ends)]
        kept = [torch.cat([kept[row], drafts[:, [row]][..., paths[row], :]], 3) for row in range(2)]
        drafts.fill_(torch.nan)  # the cache has its own copy
        length = cache.length
        cache = pickle.loads(pickle.dumps(copy.deepcopy(cache)))
        cache.keep([path + [-1] * (4 - len(path)) for path in paths])
        assert cache.length == length + 4


def test_drafts_and_keep_need_no_plan_and_compile(monkeypatch):
    torch.compiler.reset()
    stack, cache, _ = prompted("sinks(2) | local(4)")
    drafts = torch.randn(3, 2, 2, 7, 8)
    monkeypatch.setattr(build, "run_time_plan", None)
    expected = stack[0](*drafts, cache=cache, parents=PARENTS)
    cache.keep(torch.zeros(2, 0, dtype=torch.int64))
    compiled = torch.compile(stack[0], backend="aot_eager", fullgraph=True)
    assert_close(compiled(*drafts, cache=cache, parents=PARENTS), expected)
    cache.keep([[4, 6], [0, 1]])
    assert cache.read(0)[0][0, :, -2:].equal(drafts[1, 0, :, [4, 6]])


def test_a_long_tree_goes_through_the_planner_and_can_be_rolled_back():
    stack, cache, prompt = prompted("local(30) | strided(7)", rollback=100)
    tree = attnspec.prefix_tree([[*range(10), *range(n, n + 90)] for n in (100, 200, 300)])
    drafts, path = torch.randn(3, 2, 2, 280, 8), tree.paths[1]
    expected = stack[0](*torch.cat([prompt, drafts[..., path, :]], 3))[:, :, 20:]
    assert_close(stack[0](*drafts, cache=cache, parents=tree.parents)[:, :, path], expected)
    cache.keep(path.expand(2, -1))
    cache.rollback(5)
    assert_close(stack[0](*drafts[..., path[-5:], :], cache=cache), expected[:, :, -5:])


def test_until_keep_all_else_raises_and_nothing_is_lost(tmp_path):
    stack, cache, prompt = prompted("local(3); global", rollback=1)
    drafts = torch.randn(3, 2, 2, 7, 8)
    with pytest.raises(ValueError, match="no drafts to keep"):
        cache.keep([[0], [0]])
    with pytest.raises(ValueError, match="has 7 at slot 6"):
        stack[0](*drafts, cache=cache, parents=PARENTS.where(PARENTS < 5, 7))
    stack[0](*drafts, cache=cache, parents=PARENTS)
    with pytest.raises(ValueError, match="layer 1 has not had"):
        cache.keep([[0], [0]])
    with pytest.raises(ValueError, match="other parents"):
        stack[1](*drafts, cache=cache, parents=PARENTS.flip(0))
    stack[1](*drafts, cache=cache, parents=PARENTS)
    for action in (
        lambda: stack[0](*drafts, cache=cache),
        lambda: stack[0](*drafts, cache=cache, parents=PARENTS),
        lambda: cache.rollback(1),
        lambda: cache.reorder([1, 0]),
        lambda: cache.reserve(5),
        lambda: cache.read(0),
        lambda: cache.save(tmp_path / "cache"),
    ):
        with pytest.raises(ValueError, match=r"cache.keep\(slots\) must come next"):
            action()
    for slots, message in (
        ([[0, 3], [0, 1]], "has 3 in row 0, whose parent is 1; expected a child of slot 0"),
        ([[0], [1]], "has 1 in row 1, whose parent is 0; expected a root"),
        ([[0], [7]], "has 7 in row 1, no real token"),
        ([[0], [-2]], "no real token"),
        ([0, 0], "slots has shape"),
        ([[0.0], [0.0]], "expected integers"),
        ([[False], [False]], "not a mask"),
    ):
        with pytest.raises(ValueError, match=message):
            cache.keep(slots)
    cache.keep([[0], [0]])
    whole = torch.cat([prompt, drafts[..., :2, :]], 3)
    for layer in stack:
        assert_close(layer(*drafts[..., 1:2, :], cache=cache), layer(*whole)[:, :, -1:])
