"""`apply` tries a model first. Whether or not that goes well, it leaves no trace."""

from unittest import mock

import pytest
import torch
from transformers.models.llama import modeling_llama

import attnspec.hf
from tests.hf.dense import ids, seeing, stock, window
from tests.hf.models import assert_close, eager, patterned, tokens


def state(model):
    modules = [
        (type(x), set(vars(x)), x.training, len(x._forward_hooks), len(x._forward_pre_hooks))
        for x in model.modules()
    ]
    return modules, id(model.config), model.config.to_dict(), torch.get_rng_state().tolist()


def a_bias_of_its_own(model):
    attention = model.model.layers[1].self_attn
    return attention.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_bias": torch.ones(1)}), with_kwargs=True
    )


def another_eager_attention(model):
    eager = modeling_llama.eager_attention_forward
    return mock.patch.object(
        modeling_llama,
        "eager_attention_forward",
        lambda self, q, *args, **kwargs: eager(self, q.tanh(), *args, **kwargs),
    )


@pytest.mark.parametrize("pattern", [None, "local(2)"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [(a_bias_of_its_own, "attends with `position_bias`"), (another_eager_attention, "more than a softmax")],
)
def test_a_refused_model_is_as_it_was(change, cause, pattern):
    model, text = eager("llama") if pattern is None else patterned("llama", pattern), tokens(1, 8)
    expected = model(text).logits
    model.model.layers[0].train()
    with change(model):
        before = state(model)
        with pytest.raises(ValueError, match=cause):
            attnspec.hf.apply(model, "local(3)")
        assert state(model) == before
    assert torch.equal(model(text).logits, expected)


def test_a_model_that_is_taken_keeps_its_mode_and_the_seed():
    model, seed = eager("gpt2").train(), torch.get_rng_state()
    attnspec.hf.apply(model, "local(3)")
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), seed)


def test_siglip_pools_its_last_token_even_if_that_is_padding(no_grad):
    own, text, mask = (
        stock("siglip").text_model,
        ids(2, 9),
        (torch.arange(9) < torch.tensor([[9], [7]])).long(),
    )
    with seeing(own, lambda path, i, j: (i - j).abs() <= 2):
        expected = own(text, mask).pooler_output
    assert_close(attnspec.hf.apply(own, "bidirectional; local(4)")(text, mask).pooler_output, expected)


def test_layers_that_share_their_module_have_their_own_patterns(no_grad):
    own, text, widths = stock("albert"), ids(2, 9), iter([1, 3] * 2)
    with seeing(own, lambda path, i, j: (i - j).abs() <= next(widths)):
        expected = own(text)[0]
    assert_close(attnspec.hf.apply(own, "bidirectional; local(2); local(6)")(text)[0], expected)


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("recurrent_gemma", "states outside the cache"),
        ("layoutlm", "masks of its own"),
        ("minimax", "cache of its own"),
    ],
)
def test_models_that_would_fail_or_differ_later(family, cause):
    with pytest.raises(ValueError, match=cause):
        attnspec.hf.apply(stock(family), "bidirectional; global" if family == "layoutlm" else "global")


def test_clips_text_layers_are_causal(no_grad):
    own, text = stock("clip").text_model, ids(2, 9)
    with seeing(own, window(3)):
        expected = own(text)[0]
    with pytest.raises(ValueError, match="is a causal decoder"):
        attnspec.hf.apply(own, "bidirectional; global")
    assert_close(attnspec.hf.apply(own, "local(3)")(text)[0], expected)
