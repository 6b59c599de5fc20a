"""The layout of keys in a serving engine's blocks. tests/vllm/ holds it against the real engine."""

from dataclasses import replace

import numpy as np
import pytest

import attnspec
from attnspec.analysis.costs import Sizes
from attnspec.analysis.serving import Engine, Need, most_blocks, pack, raise_any_fault, requests, split_heads
from attnspec.compiler.heads import renumbered

N = 48
TIGHT = [
    "sinks(2) | local(5 + h // 2)",
    "chunked(7) if h < 4 else global",
    "local(3) | where(j % 4 == 0 and i - j < 20)",
]
LOOSE = ["strided(5)", "local(2) | random(2)", "sinks(3)", "grid y=6, x=8; along(y, local(3))"]


def masks(layer, heads):
    return np.stack([attnspec.mask(layer, N, head, heads=heads) for head in range(heads)])


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize("text", TIGHT + LOOSE)
def test_a_key_lives_until_its_last_query(text, ranks):
    (layer,) = attnspec.parse(text)
    held = max(4 // ranks, 1)
    seen = masks(layer, 8).reshape(ranks, held, -1, N, N).any(axis=2)
    needed = (seen * np.arange(1, N + 1)[:, None]).max(axis=2)  # (ranks, held, keys)
    parts = split_heads(layer, 8, 4, N, ranks)
    for rank in range(ranks):
        assert sorted(head for part in parts for head in part.kv_heads[rank]) == list(range(held))
        for part in parts:
            of_part = needed[rank, list(part.kv_heads[rank])]
            assert (part.key_lifetimes >= np.maximum(of_part, np.arange(1, N + 1))).all()
            if text in TIGHT and ranks == 1:
                assert (part.key_lifetimes == of_part).all()


def test_heads_with_other_patterns_share_a_part_if_they_keep_the_same_keys():
    layer = attnspec.parse(
        "global if h == 0 else local(9) if h == 1 else strided(3) if h == 2 else local(99)"
    )[0]
    assert [part.kv_heads for part in split_heads(layer, 4, 4, N)] == [((1,),), ((0, 2, 3),)]


def test_top_keeps_the_keys_that_it_chooses_among():
    (part,) = split_heads(attnspec.parse("top(1, block=4) & local(8)")[0], 1, 1, N)
    assert (part.key_lifetimes == N).all()


@pytest.mark.parametrize("heads", [[0, 1], [2, 3, 4], [0, 1, 4, 5], [1, 3, 4, 7]])
def test_a_layer_renumbered_for_some_heads_sees_their_pairs(heads):
    layer = attnspec.parse("global; local(1 + h) | random(1 + h % 2) & ~sinks(2)")[1]
    rewritten = replace(layer, pattern=renumbered(layer.pattern, heads))
    assert (masks(rewritten, len(heads)) == masks(layer, 8)[heads]).all()


def test_the_most_blocks_of_a_window():
    (part,) = split_heads(attnspec.parse("sinks(1) | local(10)")[0], 1, 1, N)
    # The sink's block, and 9 finished tokens with 5 in flight, which may straddle five blocks.
    assert most_blocks(part.lifetimes(4), Engine(N, 4, in_flight=5)) == 1 + 5
    assert most_blocks(part.lifetimes(4), Engine(N, 4, in_flight=N)) == N // 4


def test_groups_are_packed_without_padding():
    window, everything = (2, 3, 4, 4), (4, 4, 4, 4)
    needs = [Need(window, size) for size in (2, 3, 2, 1, 2, 2)] + [Need(everything, 3)] * 2
    groups = [group.members for group in pack(needs, Engine(4, 1, 1)).groups]
    assert sorted(index for group in groups for index in group) == list(range(len(needs)))
    assert [sum(needs[index].page_bytes for index in group) for group in groups] == [6, 6, 6]
    assert all(len({needs[index].lifetimes for index in group}) == 1 for group in groups)


@pytest.mark.parametrize("seed", range(20))
def test_a_packing_keeps_what_each_part_needs_in_no_more_than_the_dense_memory(seed):
    rng = np.random.default_rng(seed)
    ends = np.arange(1, N + 1)
    needs = [
        Need(tuple(np.minimum(ends + rng.integers(N, size=rng.choice([1, N])), N).tolist()), int(size))
        for size in rng.integers(1, 9, size=rng.integers(1, 12))
    ]
    engine = Engine(N, 1, 2)
    packing = pack(needs, engine)
    assert sorted(index for group in packing.groups for index in group.members) == list(range(len(needs)))
    for members, lifetimes in packing.groups:
        assert (np.max([needs[index].lifetimes for index in members], axis=0) == lifetimes).all()
        assert sum(needs[index].page_bytes for index in members) <= packing.block_bytes
    assert packing.blocks == sum(most_blocks(group.lifetimes, engine) for group in packing.groups)
    assert packing.request_bytes <= N * sum(need.page_bytes for need in needs)


def test_many_different_windows_beside_a_whole_layer_keep_their_savings():
    text = "model heads=32, kv_heads=8, head_dim=128; global; local(1024 + 16 * (h // 4) + 128 * layer) x31"
    layout = attnspec.parse(text)
    kept = 8 * 8192 + sum(1024 + 16 * kv + 128 * layer + 256 for layer in range(1, 32) for kv in range(8))
    ideal = 2**34 / (kept * 2 * 128 * 2)
    assert (
        0.97 * ideal
        < requests(layout, Sizes.of_layers(layout, "bfloat16"), 2**34, Engine(8192, 16, 256))
        < ideal
    )


def test_a_quantized_cache_is_not_counted():
    layout = attnspec.parse("model heads=1, head_dim=8; global")
    with pytest.raises(ValueError, match="float8 cannot be served"):
        requests(layout, Sizes.of_layers(layout, "float8"), 2**20, Engine(N, 4, 4))


@pytest.mark.parametrize("pattern", ["global", "top(1, block=4)", "~random(2)", "local(2); local(3)"])
def test_a_scores_fault_is_found_within_the_length(pattern):
    layout = attnspec.parse(f"global with score = qk; {pattern} with score = qk + 1 // (i - 30 - h)")
    raise_any_fault(layout, heads=2, length=30)
    with pytest.raises(attnspec.PatternError, match="division by zero"):
        raise_any_fault(layout, heads=2, length=31)


def test_a_score_may_fail_on_pairs_that_are_not_seen():
    raise_any_fault(attnspec.parse("local(5) with score = qk + 1 // (i - j - 5)"), heads=1, length=N)


def test_ranks_that_keep_other_heads_whole_lose_nothing():
    layout = attnspec.parse("model heads=4, head_dim=8; global if h in (0, 3) else local(4)")
    sizes = Sizes.of_layers(layout, "float32")
    engine = Engine(N, 4, 4)
    assert requests(layout, sizes, 2**20, engine, ranks=2) == 2 * requests(layout, sizes, 2**20, engine)
