"""BigBird's own pattern is transformers' block-sparse attention; any other means what it says."""

import copy

import pytest
import torch
import transformers as tf

import attnspec.hf
from tests.hf.models import SIZES, assert_close, generated, padded, tokens

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
PAPER = {"block_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def big_bird(kind=tf.BigBirdModel, **settings):
    defaults = {"block_size": 4, "num_random_blocks": 2, "sep_token_id": 2, "initializer_range": 0.2}
    return kind(tf.BigBirdConfig(**SIZES | NO_DROPOUT | defaults | settings)).eval()


def batch(length):
    """Rows padded on the right, on the left, and not at all."""
    mask = torch.ones(3, length, dtype=torch.int64)
    mask[0, -length // 3 :] = mask[1, :3] = 0
    return {"input_ids": tokens(3, length) * mask, "attention_mask": mask}


def states(model, given):
    return model(**given).last_hidden_state[given["attention_mask"].bool()]


@pytest.mark.parametrize(
    ("settings", "length"),
    [({}, 53), ({}, 36), ({"attention_type": "original_full"}, 53), (PAPER, 1024)],
    ids=["a part of a block", "too short for blocks", "full", "a length of the paper"],
)
@pytest.mark.parametrize("training", [False, True])
def test_its_own_pattern(settings, length, training):
    stock, given = big_bird(**settings).train(training), batch(length)
    model = attnspec.hf.apply(copy.deepcopy(stock))
    assert model.attention_type == stock.attention_type
    outputs = [states(each, given) for each in (model, stock)]
    assert_close(*outputs)
    direction = torch.randn_like(outputs[0]) / length
    weights = [list(each.encoder.parameters()) for each in (model, stock)]
    assert_close(*(torch.autograd.grad(*pair, direction) for pair in zip(outputs, weights, strict=True)))


@pytest.mark.parametrize("length", [53, 20])
def test_another_pattern(length, no_grad):
    stock, ids, pattern = big_bird(), tokens(2, length), "bidirectional; local(7) | global_tokens(1)"
    model = attnspec.hf.apply(copy.deepcopy(stock), pattern)
    stock.set_attention_type("original_full")
    seen = torch.from_numpy(attnspec.mask(pattern, length, head=0))
    expected = stock(ids, attention_mask=torch.where(seen, 0, -torch.inf).expand(2, 1, -1, -1))
    assert_close(model(ids).last_hidden_state, expected.last_hidden_state)
    given = padded(ids[0], ids[1, :-2])
    positions = (given["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_close(
        model(**given, position_ids=positions).last_hidden_state[1, 2:],
        model(ids[1:, :-2]).last_hidden_state[0],
    )


def test_saving_checkpointing_and_removing(tmp_path):
    stock, given = big_bird().train(), batch(53)
    attnspec.hf.apply(copy.deepcopy(stock)).save_pretrained(tmp_path)
    model = tf.AutoModel.from_pretrained(tmp_path).train()
    model.gradient_checkpointing_enable()
    for each in (model, stock):
        states(each, given)[:, 0].mean().backward()
    assert_close(*(each.embeddings.word_embeddings.weight.grad for each in (model, stock)))
    with pytest.raises(ValueError, match="cannot pack"):
        model(tokens(1, 64), position_ids=torch.arange(64)[None] % 32)
    assert torch.equal(states(attnspec.hf.remove(model), given), states(stock, given))


def test_a_decoder(no_grad):
    settings = {"is_decoder": True, "attention_type": "original_full"}
    model, given = big_bird(tf.BigBirdForCausalLM, **settings), padded(tokens(9), tokens(6))
    expected = generated(model, **given)
    assert_close(generated(attnspec.hf.apply(model), **given), expected)
    with pytest.raises(ValueError, match="add_cross_attention"):
        attnspec.hf.apply(big_bird(**settings, add_cross_attention=True), "local(4)")
