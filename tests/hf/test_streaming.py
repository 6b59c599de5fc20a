"""StreamingLLM, against the paper's procedure: evict, then rotate every kept key by its slot."""

import pytest
import torch
import transformers as tf
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import attnspec.hf
from attnspec.hf.adapters import streaming
from tests.hf import models
from tests.hf.models import assert_close, eager, generated, padded, patterned, tokens

KEEP, WINDOW = 3, 6
PATTERN = f"sinks({KEEP}) | local({WINDOW})"


def evicting_logits(ids):
    """One token at a time through the small Llama, with a cache of keys that are not rotated."""
    model = eager("llama")
    body, caches, logits = model.model, [[] for _ in model.model.layers], []
    for token in ids:
        hidden = body.embed_tokens(token.view(1, 1))
        for layer, cache in zip(body.layers, caches, strict=True):
            own, normed = layer.self_attn, layer.input_layernorm(hidden)
            q, k, v = (f(normed).view(1, -1, 1, 8) for f in (own.q_proj, own.k_proj, own.v_proj))
            cache.append((k, v))
            if len(cache) > KEEP + WINDOW:
                del cache[KEEP]
            k, v = (torch.cat(side, 2) for side in zip(*cache, strict=True))
            cos, sin = body.rotary_emb(hidden, torch.arange(len(cache))[None])
            q, k = (
                apply_rotary_pos_emb(q, q, cos[:, -1:], sin[:, -1:])[0],
                apply_rotary_pos_emb(k, k, cos, sin)[0],
            )
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
            hidden = hidden + own.o_proj(out.view(1, 1, -1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        logits.append(model.lm_head(body.norm(hidden))[0, 0])
    return torch.stack(logits)


@pytest.fixture
def model():
    return patterned("llama", PATTERN, streaming=True)


@pytest.mark.parametrize("chunks", [[50], [1] * 50, [2, 25, 1, 22]])
def test_equals_evicting_and_rotating_again(model, chunks, no_grad):
    ids, cache = tokens(1, 50), attnspec.hf.new_cache(model)
    got = torch.cat([model(chunk, past_key_values=cache).logits[0] for chunk in ids.split(chunks, 1)])
    assert_close(got, evicting_logits(ids[0]))
    assert not torch.allclose(got, patterned("llama", PATTERN)(ids).logits[0], atol=0.01)


def test_generate_with_padding_and_beams(model, no_grad):
    prompts = tokens(15), tokens(4)
    sequences, logits = generated(model, **padded(*prompts))
    for row, prompt in enumerate(prompts):
        assert_close(logits[:, row], evicting_logits(sequences[row, 15 - len(prompt) : -1])[-12:])
    assert_close(*(generated(model, **padded(*prompts), num_beams=2, use_cache=use) for use in (True, False)))


def test_packed_and_padded_gradients(model):
    documents = tokens(14), tokens(17)
    ids = torch.nn.functional.pad(torch.cat(documents), (2, 1))[None]
    positions = torch.nn.functional.pad(torch.cat([torch.arange(len(x)) for x in documents]), (2, 1))[None]
    out = model(ids, (ids != 0).long(), positions)
    assert_close(out.logits[ids != 0], torch.cat([evicting_logits(x) for x in documents]))
    weight = model.model.layers[0].self_attn.q_proj.weight
    got = torch.autograd.grad(out.logits[ids != 0].sin().sum(), weight)
    assert_close(got, torch.autograd.grad(sum(model(x[None]).logits.sin().sum() for x in documents), weight))


@pytest.mark.parametrize(
    "pattern",
    [
        "where(j < 3) | local(6)",
        "where(j <= 2 or j > i - 6)",
        "~where(j // 3 > 0 and i - j >= 6)",
        "local(2) | sinks(3) | where((i - j) ** 2 < 36) | sinks(1)",
        "where(j >= max(i - 5, 0) or j < 3 or i < 9)",
        "local(6) | (sinks(3) & ~local(6))",
        "local(6) | where(j == 0 or j == 1 or j == 2)",
        "sinks(3) | local(4) | where(i - j == 4 or i == j + 5)",
    ],
)
def test_any_spelling_of_the_same_pairs(model, pattern, no_grad):
    ids = tokens(1, 20)
    assert torch.equal(patterned("llama", pattern, streaming=True)(ids).logits, model(ids).logits)


def test_no_drift_and_no_growth_far_into_a_text(model, no_grad):
    first, last, cache = tokens(KEEP), tokens(2 * WINDOW), attnspec.hf.new_cache(model)
    sizes = []
    for chunk in (first, *tokens(4, 25_000)):
        model(chunk[None], past_key_values=cache, logits_to_keep=1)
        sizes.append(cache.nbytes)
    assert len(set(sizes)) == 1
    got = model(last[None], past_key_values=cache).logits[0, -1]
    assert_close(got, evicting_logits(torch.cat([first, last]))[-1])


@pytest.mark.parametrize("family", streaming.FAMILIES)
def test_nothing_changes_until_the_cache_is_full(family, no_grad):
    ids = tokens(2, 20)
    got, plain = (patterned(family, PATTERN, streaming=on)(ids).logits for on in (True, False))
    assert_close(got[:, : KEEP + WINDOW], plain[:, : KEEP + WINDOW])
    assert not torch.allclose(got, plain, atol=0.01)


def test_layers_without_sinks_keep_their_distances(no_grad):
    ids = tokens(1, 30)
    assert_close(*(patterned("llama", "local(4); global", streaming=on)(ids).logits for on in (True, False)))


@pytest.mark.parametrize(
    ("family", "pattern", "cause"),
    [
        ("gpt2", PATTERN, "needs rotary positions"),
        ("llama", "sinks(2) | strided(3)", "layer 0 is"),
        ("llama", f"{PATTERN} | where(i == 5000000 and j == 70)", "layer 0 is"),
        ("llama", "local(6) | where(j < 3 and i != 1000000)", "layer 0 is"),
        ("llama", "local(6) | where(j < 3 + h)", "layer 0 is"),
        ("llama", "sinks(3)", "layer 0 is"),
        ("llama", f"{PATTERN} with alibi", "without alibi"),
    ],
)
def test_refusals(family, pattern, cause):
    with pytest.raises(ValueError, match=cause):
        patterned(family, pattern, streaming=True)


def test_frequencies_that_vary_are_refused():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tf.LlamaModel(tf.LlamaConfig(**models.GROUPED, rope_parameters=rope))
    with pytest.raises(ValueError, match="dynamic"):
        attnspec.hf.apply(model, PATTERN, streaming=True)
