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
    assert_close(on_paths(model, ids[:, 4:], cache=model(ids[:1, :4]).past_key_values), expected[:, 4:])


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
    mask = torch.ones(2, 13)
    mask[1, 9:11] = 0
    following = torch.tensor([[11, 12], [9, 10]])
    got = model(ids.gather(1, following), mask, parents=torch.tensor([[-1, 0]]), cache=cache).logits
    assert_close(got, expected[torch.arange(2)[:, None], following])


def test_one_graph_and_the_cache_that_it_returns():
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
    with pytest.raises(ValueError, match="parents"):
        patterned("llama").generate(ids, parents=parents, max_new_tokens=1)
