"""`parents=` and `prefix_tree`. Random patterns on random trees are in tests/backends/test_agreement.py."""

import copy
import pickle
import runpy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import attnspec

SEQUENCES = [[*range(12), *range(20, 29)], [*range(12), 40, 41], [*range(5), *range(50, 60)], [7, 8], [0]]
TREE = attnspec.prefix_tree(SEQUENCES)
N = TREE.parents.shape[1]


def leaves():
    return [x.requires_grad_() for x in torch.randn(3, 2, 2, N, 8)]


@pytest.mark.parametrize("backend", ["auto", "blocksparse", "reference"])
@pytest.mark.parametrize(
    "text",
    [
        "global",
        "sinks(1) | local(3 + h) with alibi",
        "local(2) | random(2) with sink_logits",
        "input t; chunked(3) | links(t, block=2)",
        "grid y=4, x=5; along(y, local(2)) & along(x, local(3))",
    ],
)
def test_each_token_gives_what_it_does_on_its_path_and_gradients_add_up(text, backend):
    layer, qkv = attnspec.compile(text, backend)[0], leaves()
    keywords = {"inputs": {"t": torch.randint(-1, 9, (30, 2))}} if "input" in text else {}
    sinks = [torch.randn(2, requires_grad=True)] if "sink_logits" in text else []
    keywords |= {"sink_logits": sinks[0]} if sinks else {}
    out = layer(*qkv, parents=TREE.parents, **keywords)
    got = torch.cat([out[:, :, path] for path in TREE.paths], 2)
    expected = torch.cat([layer(*(x[:, :, path] for x in qkv), **keywords) for path in TREE.paths], 2)
    assert_close(got, expected)
    grad = torch.randn_like(got)
    assert_close(*(torch.autograd.grad(x, qkv + sinks, grad) for x in (got, expected)), atol=2e-5, rtol=1e-5)


def test_where_sdpa_takes_plain_calls_it_gets_no_tree():
    q, k, v = torch.randn(3, 1, 1, N, 8, dtype=torch.float64)
    expected = attnspec.reference("global", q, k, v, parents=TREE.parents)
    assert_close(attnspec.attention(q, k, v, "global", parents=TREE.parents).numpy(), expected)


def test_trees_with_no_fork_are_documents():
    qkv, ids = leaves(), (torch.arange(N)[None] // 9)
    parents = torch.where(torch.arange(N) % 9 == 0, -1, torch.arange(N) - 1)[None]
    results = []
    for keywords in {"document_ids": ids}, {"parents": parents}:
        torch.manual_seed(0)
        results.append(attnspec.attention(*qkv, "sinks(1) | local(3)", dropout_p=0.3, **keywords))
    assert_close(*results)


def test_prepared_compiled_exported_and_mapped():
    torch.compiler.reset()
    layer, qkv = attnspec.compile("local(4) | strided(3)")[0], leaves()
    expected = layer(*qkv, parents=TREE.parents)
    batch = attnspec.prepare(parents=TREE.parents)
    assert batch.positions(1, N).equal(TREE.position_ids)
    assert_close(layer(*qkv, batch=pickle.loads(pickle.dumps(batch))), expected)
    exported = torch.export.export(layer, tuple(qkv), {"parents": TREE.parents}).module()
    chain = torch.arange(N)[None] - 1
    for run in torch.compile(layer, backend="aot_eager", fullgraph=True), exported:
        got = run(*qkv, parents=TREE.parents)
        assert_close(
            *(torch.autograd.grad(x.square().sum(), qkv, retain_graph=True) for x in (got, expected))
        )
        assert_close(run(*qkv, parents=chain), layer(*qkv))
    mapped = torch.vmap(lambda parents: layer(*qkv, parents=parents))(torch.stack([TREE.parents, chain]))
    assert_close(mapped, torch.stack([expected, layer(*qkv)]))


def test_flops_follow_the_pairs():
    text = "local(2) | random(2)"
    with FlopCounterMode(display=False) as counter:
        attnspec.attention(*torch.randn(3, 1, 1, N, 8), text, parents=TREE.parents)
    assert counter.get_total_flops() == 32 * attnspec.mask(text, N, parents=TREE.parents).sum()


def test_a_fault_counts_only_on_a_path():
    """Depths 4 and 3 meet in no pair of the first tree, though it has both."""
    text, qkv = "where(12 // (i + j - 7) != 99)", torch.randn(3, 1, 1, 6, 8)
    for backend in "auto", "reference":
        attnspec.attention(*qkv, text, backend=backend, parents=[[-1, 0, 1, 2, 1, 4]])
        with pytest.raises(attnspec.PatternError, match=r"division by zero.* at i=4, j=3"):
            attnspec.attention(*qkv, text, backend=backend, parents=[[-1, 0, 1, 2, 1, 3]])


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        ("global", {"parents": [[-1, 1, 1]]}, "has 1 at slot 1 of row 0; expected the slot of an earlier"),
        ("global", {"parents": [[-1, 0, 1], [-1, 0, -2]]}, "has -2 at slot 2 of row 1"),
        ("global", {"attention_mask": [[1, 1, 1], [1, 0, 1]]}, "slot 2 of row 1, which is padding"),
        ("global", {"parents": [[-1, 0]]}, "parents has shape"),
        ("global", {"parents": [[-1.0, 0, 1]]}, "expected integers"),
        ("global", {"parents": [[True, False, True]]}, "not a mask"),
        ("global", {"document_ids": [[0, 0, 0]]}, "both document_ids and parents"),
        ("global", {"query_mask": [[1, 1, 1]]}, "beside query_mask"),
        ("bidirectional; global", {}, "is not causal"),
        ("cross; global", {}, "is not causal"),
        ("local(2) | ahead(chunked(2))", {}, "has `ahead`"),
        ("top(1, block=2)", {}, "has `top`"),
    ],
)
def test_refusals(text, keywords, message):
    with pytest.raises(ValueError, match=message):
        attnspec.attention(*torch.randn(3, 2, 1, 3, 8), text, **{"parents": [[-1, 0, 1]]} | keywords)


@pytest.mark.parametrize("second", ["global | ahead(sinks(2))", "top(1, block=2)"])
def test_a_layer_refuses_a_tree_that_another_has_taken(second):
    stack, qkv = attnspec.compile(f"local(2); {second}"), torch.randn(3, 1, 1, 3, 8)
    stack[0](*qkv, parents=[[-1, 0, 0]])
    with pytest.raises(ValueError, match="got parents"):
        stack[1](*qkv, parents=[[-1, 0, 0]])


def test_prepare_names_a_wrong_parent_at_once():
    with pytest.raises(ValueError, match="at slot 0 of row 0"):
        attnspec.prepare(parents=[[0, 0]])


@given(st.lists(st.lists(st.integers(0, 2), max_size=7), max_size=9))
def test_a_prefix_tree_has_each_prefix_once(sequences):
    tree = attnspec.prefix_tree(sequences)
    prefixes = {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)}
    assert tree.input_ids.shape == tree.parents.shape == (1, len(prefixes))
    for ids, path in zip(sequences, copy.deepcopy(tree).paths, strict=True):
        assert tree.input_ids[0, path].tolist() == ids
        assert tree.position_ids[0, path].tolist() == [*range(len(ids))]
        assert tree.parents[0, path].tolist() == [-1, *path.tolist()][:-1]


def test_a_prefix_tree_takes_only_vectors_of_integers():
    assert attnspec.prefix_tree(torch.tensor([[1, 2], [1, 3]])).parents.tolist() == [[-1, 0, 0]]
    for sequences, message in ([1, 2], "sequence 0 has shape"), ([[1], [0.5]], "sequence 1 has dtype"):
        with pytest.raises(ValueError, match=message):
            attnspec.prefix_tree(sequences)


def test_a_built_model_takes_a_tree_and_drafts():
    model, hidden = attnspec.build("local(4); global", d_model=16, heads=2), torch.randn(1, N, 16)
    out = model(hidden, parents=TREE.parents)
    for path in TREE.paths:
        assert_close(out[:, path], model(hidden[:, path]))
    cache, path = model.new_cache(), TREE.paths[2]
    with torch.no_grad():
        assert_close(model(hidden, parents=TREE.parents, cache=cache), out)
        with pytest.raises(ValueError, match="keep"):
            model(hidden, cache=cache)
        cache.keep(path[None, :7])
        drafts = model(hidden[:, path[[7, 7, 8]]], parents=torch.tensor([[-1, -1, 1]]), cache=cache)
        cache.keep([[1, 2, -1]])
        assert_close(torch.cat([drafts[:, 1:], model(hidden[:, path[9:]], cache=cache)], 1), out[:, path[7:]])
    with pytest.raises(ValueError, match="mamba layer, whose scan would mix"):
        attnspec.build("global; mamba", d_model=16, heads=2)(hidden, parents=TREE.parents)


@pytest.mark.parametrize("name", ["block_diffusion", "compressed_keys", "sigmoid", "grpo", "speculative"])
def test_the_examples_hold_themselves_to_the_plain_computation(name):
    runpy.run_path(f"examples/{name}.py")["main"]()
