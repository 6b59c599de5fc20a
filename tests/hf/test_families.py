"""With its own pattern, each family is what it was."""

import numpy as np
import pytest
import torch
import transformers as tf
from transformers.models.big_bird.modeling_big_bird import BigBirdBlockSparseAttention

import attnspec
import attnspec.hf
from tests.hf import models
from tests.hf.models import DECODERS, ENCODERS, assert_close, eager, generated, padded, patterned, tokens


@pytest.mark.parametrize("family", models.CONFIGS)
def test_outputs_match_eager_with_and_without_padding(family, no_grad):
    own, ours = eager(family), patterned(family)
    ids = tokens(2, 24)
    assert_close(ours(ids)[0], own(ids)[0])
    mask = torch.ones_like(ids)
    mask[0, :7] = mask[1, -3:] = 0
    got, expected = (model(input_ids=ids, attention_mask=mask)[0][mask == 1] for model in (ours, own))
    assert_close(got, expected)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", [*DECODERS, *ENCODERS])
def test_gradients_match_eager(family, checkpointing):
    batches = [padded(tokens(16), tokens(9)), padded(tokens(6), tokens(16))]
    if family == "longformer":
        batches[0]["global_attention_mask"] = (torch.arange(16) == 10).long().expand(2, -1)

    def gradients(model):
        model.train()
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
            elif isinstance(getattr(module, "dropout", None), float):
                module.dropout = 0.0
        if checkpointing:
            model.gradient_checkpointing_enable()
        # Both forwards come first, so a recomputed layer must remember its own call's padding.
        sum(model(**batch)[0][batch["attention_mask"] == 1].sin().mean() for batch in batches).backward()
        return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}

    torch.testing.assert_close(gradients(patterned(family)), gradients(eager(family)), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
@pytest.mark.parametrize("family", DECODERS)
def test_generate_matches_eager(family, options):
    batch = padded(tokens(13), tokens(6))
    results = []
    for model in (patterned(family), eager(family)):
        torch.manual_seed(1)
        results.append(generated(model, **batch, **options))
    assert_close(*results)


@pytest.mark.parametrize("family", ["bert", "gpt2", "gpt_neo", "longformer"])
def test_attention_dropout_is_kept_in_training(family, no_grad):
    model, ids = patterned(family), tokens(1, 16)
    expected = model(ids)[0]
    attention = next(
        module for module in model.modules() if {"attnspec_layer", "attnspec_rows"} & set(vars(module))
    )
    attention.training = True  # not its children, so that no other dropout runs
    if family == "gpt_neo":
        attention.attn_dropout.p = 0.1
    assert (model(ids)[0] - expected).abs().max() > 0.01


def test_longformer_takes_a_grid(no_grad):
    ids = tokens(1, 24)
    texts = "grid y=4, x=6; same(y)", "chunked(6)"
    assert_close(*(patterned("longformer", f"bidirectional; {text}")(ids)[0] for text in texts))


def test_longformer_global_tokens(no_grad):
    ids, mask, hubs = tokens(2, 27), torch.ones(2, 27, dtype=torch.long), torch.zeros(2, 27, dtype=torch.long)
    mask[1, 20:] = 0
    hubs[0, [0, 13, 26]] = hubs[1, 5] = 1
    got, expected = (
        model(ids, mask, global_attention_mask=hubs)[0][mask == 1]
        for model in (patterned("longformer"), eager("longformer"))
    )
    assert_close(got, expected)


def test_longformer_takes_its_hubs_as_an_input_through_a_head(no_grad):
    model = tf.LongformerForMaskedLM(eager("longformer").config).eval()
    model.longformer = eager("longformer")
    model.longformer.config = model.config
    ids, hubs = tokens(2, 19), (torch.arange(19) % 9 == 0).long().expand(2, -1)
    expected = model(ids, global_attention_mask=hubs).logits
    attnspec.hf.apply(model, attnspec.hf.from_config(model.config))
    assert_close(model(ids, attnspec_inputs={"hub": hubs}).logits, expected)
    assert not torch.allclose(model(ids).logits, expected, atol=1e-3)


def test_longformer_hubs_replace_a_heads_default(no_grad):
    model = tf.LongformerForSequenceClassification(models.CONFIGS["longformer"]()).eval()
    model.longformer.load_state_dict(eager("longformer").state_dict(), strict=False)
    ids, hubs = tokens(1, 19), (torch.arange(19)[None] % 9 == 3).long()
    expected = model(ids, global_attention_mask=hubs).logits
    attnspec.hf.apply(model, attnspec.hf.from_config(model.config))
    assert_close(model(ids, attnspec_inputs={"hub": hubs}).logits, expected)
    with pytest.raises(ValueError, match="`hub` has shape"):
        model(ids, attnspec_inputs={"hub": hubs[:, 1:]})


def with_images():
    def row(*texts):
        image = torch.full((models.IMAGE_LENGTH,), models.IMAGE_TOKEN)
        return torch.cat([part for length in texts for part in (image, tokens(length))][1:])

    batch = padded(row(2, 3, 4), row(5, 2))
    is_image = (batch["input_ids"] == models.IMAGE_TOKEN).long()
    return batch | {"token_type_ids": is_image, "pixel_values": torch.randn(3, 3, 12, 12)}


@pytest.mark.parametrize("pattern", [None, "local(6); global"])
def test_gemma3_image_spans(pattern, no_grad):
    own, ours, batch = eager("gemma3"), patterned("gemma3", pattern), with_images()
    real = batch["attention_mask"] == 1
    expected = own(**batch).logits[real]
    assert (own(**batch | {"token_type_ids": 0 * real}).logits[real] - expected).abs().max() > 0.01
    assert_close(ours(**batch).logits[real], expected)
    assert_close(generated(ours, **batch), generated(own, **batch))


def test_gemma3_second_image_after_a_cache(no_grad):
    ours, batch = patterned("gemma3"), with_images()
    ids, types, pixels = batch["input_ids"][:1], batch["token_type_ids"][:1], batch["pixel_values"]
    expected = eager("gemma3")(ids, pixels[:2], token_type_ids=types).logits
    cache = ours(ids[:, :12], pixels[:1], token_type_ids=types[:, :12]).past_key_values
    with pytest.raises(ValueError, match="starts inside an image"):
        ours(ids[:, 14:], pixels[1:2], token_type_ids=types[:, 14:], past_key_values=cache)
    rest = ours(ids[:, 12:], pixels[1:2], token_type_ids=types[:, 12:], past_key_values=cache)
    assert_close(rest.logits, expected[:, 12:])


def test_big_bird_layer_in_training_from_its_links(no_grad, monkeypatch):
    block, length, heads = 4, 64, 6
    config = tf.BigBirdConfig(**models.SIZES, block_size=block, num_random_blocks=2)
    layer = BigBirdBlockSparseAttention(config, seed=1).train()
    drawn, draw = [], layer._bigbird_block_rand_mask_with_head
    monkeypatch.setattr(
        layer, "_bigbird_block_rand_mask_with_head", lambda **sizes: drawn.append(draw(**sizes)) or drawn[0]
    )
    hidden = 3 * torch.randn(1, length, config.hidden_size)
    blocked, *masks = tf.BigBirdModel.create_masks_for_block_sparse_attn(torch.ones(1, length), block)
    expected = layer(hidden, *masks, blocked, blocked)[0]

    # The first and the last block see everything, and have no row of links.
    table = np.pad(np.stack(drawn[0]), ((0, 0), (1, 1), (0, 0)), constant_values=-1)
    own = str(attnspec.hf.from_config(config)[0])
    pattern = "bidirectional; input table; " + own.replace("random(2,", "links(table,")
    q, k, v = (
        f(hidden).unflatten(2, (heads, -1)).transpose(1, 2) for f in (layer.query, layer.key, layer.value)
    )
    out = attnspec.attention(q, k, v, pattern, inputs={"table": torch.from_numpy(table)[None]})
    assert_close(out.transpose(1, 2).flatten(2), expected)
