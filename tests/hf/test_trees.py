"""`parents=` on patterned models. `make families` tries every causal family."""

import pytest
import torch
import transformers as tf

import attnspec
import attnspec.hf
from tests.hf.models import SIZES, assert_close, eager, patterned, tokens

pytestmark = pytest.mark.usefixtures("no_grad")


def sequences():
    ids = tokens(3, 16)
    ids[:, :7] = ids[0, :7]
    return ids


def on_paths(model, ids, **keywords):
    tree = attnspec.prefix_tree(ids)
    return model(tree.input_ids, parents=tree.parents, **keywords).logits[0, torch.stack(tree.paths)]


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "gpt_oss", "gpt2", "gpt_neo", "opt"])
def test_a_tree_equals_the_stock_model_on_its_paths(family):
    ids = sequences()
    assert_close(on_paths(patterned(family), ids), eager(family)(ids).logits)


def test_ids_that_count_from_the_padding_token():
    model, ids = tf.RobertaForCausalLM(tf.RobertaConfig(**SIZES, is_decoder=True)).eval(), sequences()
    expected = model(ids).logits
    assert_close(on_paths(attnspec.hf.apply(model), ids), expected)
    cache = model(ids[:1, :4]).past_key_values
    assert_close(on_paths(model, ids[:, 4:], cache=cache), expected[:, 4:])
    cache.keep([[0]])
    model(ids[:1, 5:6], cache=cache)
    assert_close(on_paths(model, ids[:, 6:], cache=cache), expected[:, 6:])


def test_a_model_around_the_layers_that_numbers_the_slots_itself():
    text = tf.PersimmonConfig(**SIZES).to_dict()
    model, ids = tf.FuyuForCausalLM(tf.FuyuConfig(text_config=text, **SIZES)).eval(), sequences()
    expected = model(ids).logits
    assert_close(on_paths(attnspec.hf.apply(model), ids), expected)


@pytest.mark.parametrize("streaming", [False, True])
def test_drafts_in_rows_that_keep_different_numbers(streaming):
    model, ids = patterned("llama", "sinks(1) | local(4)", streaming=streaming), tokens(2, 14)
    expected = model(ids).logits
    cache = model(ids[:, :8]).past_key_values
    drafts, parents = ids[:, [0, 8, 1, 9, 10]], torch.tensor([[-1, -1, 1, 1, 3]])
    assert_close(model(drafts, parents=parents, cache=cache).logits[:, [1, 3, 4]], expected[:, 8:11])
    with pytest.raises(ValueError, match="keep"):
        model(drafts, cache=cache)
    cache.keep([[1, 3, 4], [1, -1, -1]])
    following = torch.tensor([[11, 12], [9, 10]])
    with pytest.raises(ValueError, match="each -1 that `keep` got is padding"):
        model(ids.gather(1, following), torch.ones(2, 13), cache=cache)
    wanted = expected[torch.arange(2)[:, None], following]
    assert_close(model(ids.gather(1, following), parents=[[-1, 0]], cache=cache).logits, wanted)
    with pytest.raises(ValueError, match="fill up the shorter ones with -1"):
        cache.keep([[0, 1], [0]])
    cache.keep([[], []])
    assert_close(model(ids.gather(1, following), cache=cache).logits, wanted)
    cache.crop(-1)
    assert_close(model(ids.gather(1, following[:, 1:]), parents=[[-1]], cache=cache).logits, wanted[:, 1:])
    cache.keep([[0], [0]])
    assert cache.length == 13


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_drafts_after_a_padded_prompt(family):
    model, ids, mask = patterned(family), tokens(1, 6), torch.tensor([[0, 0, 1, 1, 1, 1]])
    draft = {"input_ids": ids[:, 5:], "attention_mask": mask, "parents": [[-1]]}
    with pytest.raises(ValueError, match="came without position_ids"):
        model(**draft, cache=model(ids[:, :5], mask[:, :5]).past_key_values)
    cache = model(ids[:, :5], mask[:, :5], position_ids=torch.tensor([[0, 0, 0, 1, 2]])).past_key_values
    with pytest.raises(ValueError, match="give a root 0"):
        model(**draft, position_ids=torch.tensor([[0]]), cache=cache)
    assert_close(model(**draft, cache=cache).logits, eager(family)(ids[:, 2:]).logits[:, -1:])


def test_one_graph_and_the_cache_that_it_returns():
    torch.compiler.reset()
    model, ids = patterned("llama", "local(5)"), sequences()
    tree, expected = attnspec.prefix_tree(ids[:, :-1]), model(ids).logits
    output = torch.compile(model, backend="eager", fullgraph=True)(tree.input_ids, parents=tree.parents)
    assert_close(output.logits[0, torch.stack(tree.paths)], expected[:, :-1])
    output.past_key_values.keep(tree.paths[2][None])
    assert_close(model(ids[2:, -1:], cache=output.past_key_values).logits, expected[2:, -1:])


def test_refusals():
    ids, parents = tokens(1, 4), torch.tensor([[-1, 0, 0, 1]])
    for family, keywords, message in (
        ("jamba", {}, "would mix a tree's branches"),
        ("llama4", {}, "places tokens by their slots"),
        ("bert", {}, "is not causal"),
        ("llama", {"labels": ids}, "got labels beside parents"),
        ("llama", {"document_ids": ids}, "both document_ids and parents"),
        ("llama", {"attention_mask": torch.tensor([[1, 0, 1, 1]])}, "slot 3 of row 0, which is padding"),
    ):
        with pytest.raises(ValueError, match=message):
            patterned(family)(ids, parents=parents, **keywords)
    with pytest.raises(ValueError, match="does not take parents"):
        patterned("llama").generate(ids, parents=parents, max_new_tokens=1)
