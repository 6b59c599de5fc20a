"""Models that cache more than keys and values, or less: hybrids, indexers, latents and shared keys."""

import copy

import peft
import pytest
import torch

import attnspec.hf
from tests.hf.dense import ids, seeing, stock, window
from tests.hf.models import assert_close, generated, padded

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "lfm2", "falcon_h1", "deepseek_v3"])
def test_a_window_in_one_pass_in_chunks_and_after_a_crop(family):
    own, text = stock(family), ids(2, 24)
    ours = attnspec.hf.apply(copy.deepcopy(own), "local(4)")
    with seeing(own, window(4)):
        expected = own(text).logits
    assert_close(ours(text, use_cache=False).logits, expected)
    cache = attnspec.hf.new_cache(ours, rollback=3)
    logits = [ours(part, past_key_values=cache).logits for part in text[:, :15].split([9, 1, 5], 1)]
    for count in (2, 1):
        ours(ids(2, count), past_key_values=cache)
    with pytest.raises(ValueError, match="cannot roll back 4"):
        cache.crop(-4)
    cache.crop(-3)
    assert_close(torch.cat([*logits, ours(text[:, 15:], past_key_values=cache).logits], 1), expected)


@pytest.mark.parametrize("family", ["falcon_h1", "deepseek_v32"])
def test_beams_and_drafts(family):
    own = stock(family)
    ours, batch = attnspec.hf.apply(copy.deepcopy(own)), padded(ids(13), ids(7))
    assert_close(*(generated(model, **batch, num_beams=2, max_new_tokens=5) for model in (ours, own)))
    text = ids(1, 4).repeat(1, 4)
    # Both draft: drafts change the results of transformers' own DeepSeek-V3.2 for some texts.
    assert_close(*(generated(model, text, prompt_lookup_num_tokens=3) for model in (ours, own)))


def test_a_hybrids_cache_stops_growing_under_a_window():
    model = attnspec.hf.apply(stock("lfm2"), "local(4)")
    short, long = (model(ids(1, length)).past_key_values for length in (100, 400))
    assert short.own.nbytes > 0
    assert short.nbytes == long.nbytes


def test_an_indexers_picks_under_a_condition():
    own, batch = stock("deepseek_v32"), padded(ids(30), ids(25))
    pattern = "input indices; links(indices, by_slot=true) & where(i - j != 1)"
    ours, real = attnspec.hf.apply(copy.deepcopy(own), pattern), batch["attention_mask"] == 1
    with seeing(own, lambda path, i, j: i - j != 1):
        expected = own(**batch).logits[real]
    assert_close(ours(**batch).logits[real], expected)
    assert (attnspec.hf.apply(own, "where(i - j != 1)")(**batch).logits[real] - expected).abs().max() > 0.01
    with pytest.raises(ValueError, match="bring themselves"):
        ours(**batch, attnspec_inputs={"indices": real})


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "gemma4_text"])
def test_the_cache_is_no_larger_than_the_models_own_but_for_spare_slots(family):
    def held(cache):
        parts = [x for layer in cache.layers for x in (layer.keys, layer.values) if x is not None]
        parts += [x for layer in cache.layers for x in getattr(layer, "compressed_states", {}).values()]
        return sum(x.nbytes for x in parts)

    own = stock(family)
    ours, text = attnspec.hf.apply(copy.deepcopy(own)), ids(1, 512)
    assert ours(text).past_key_values.nbytes <= held(own(text).past_key_values) * (512 + 128) / 512


def adapted(**options):
    """A latent model with a LoRA on the projection that expands its latent, and a patterned copy."""
    config = peft.LoraConfig(
        target_modules=["kv_b_proj"], init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    own = peft.get_peft_model(stock("deepseek_v3"), config).eval()
    return own, attnspec.hf.apply(copy.deepcopy(own))


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    ("options", "call", "keeps_latent"),
    [
        ({}, {}, True),
        ({"use_dora": True}, {}, True),
        ({"lora_bias": True}, {}, False),
        ({}, {"adapter_names": ["default", "__base__"]}, False),
    ],
)
def test_a_latent_through_an_adapter(options, call, keeps_latent):
    (own, ours), text = adapted(**options), ids(2, 9)
    assert_close(generated(ours, text, **call), generated(own, text, **call))
    latent_bytes = attnspec.hf.apply(stock("deepseek_v3"))(text).past_key_values.nbytes
    assert (ours(text, **call).past_key_values.nbytes == latent_bytes) == keeps_latent


def with_hook(projection):
    return projection.register_forward_hook(lambda module, args, out: out.tanh() + 1)


def with_forward(projection):
    projection.forward = lambda x: torch.nn.functional.linear(x, projection.weight).relu()


def with_bias(projection):
    projection.bias = torch.nn.Parameter(torch.linspace(-1, 1, projection.out_features))


@pytest.mark.parametrize("change", [with_hook, with_forward, with_bias])
def test_a_latent_whose_projection_is_no_matrix(change):
    own, text = stock("deepseek_v3"), ids(2, 9)
    ours = attnspec.hf.apply(copy.deepcopy(own))
    cache = ours(text).past_key_values
    for model in own, ours:
        change(model.model.layers[1].self_attn.kv_b_proj)
    assert_close(generated(ours, text, num_beams=2), generated(own, text, num_beams=2))
    torch.compiler.reset()
    filled = torch.compile(ours, backend="eager", fullgraph=True)(text[:, :8]).past_key_values
    assert_close(ours(text[:, 8:], cache=filled).logits, own(text).logits[:, 8:])
    with pytest.raises(ValueError, match="kv_b_proj is not one matrix"):
        ours(text[:, :1], cache=cache)


@pytest.mark.parametrize("change", ["global hook", "values", "rotary keys"])
def test_a_latent_that_is_expanded_in_another_way(change, request):
    model, text = attnspec.hf.apply(stock("deepseek_v3"), "local(5)"), ids(2, 9)
    layer, before = model.model.layers[1].self_attn, model(text).logits
    expand = layer.expand_kv
    if change == "global hook":
        hook = torch.nn.modules.module.register_module_forward_hook(
            lambda module, _, out: out + 0.3 if module is layer.kv_b_proj else None
        )
        request.addfinalizer(hook.remove)
    elif change == "values":
        layer.expand_kv = lambda latent, rotary: (expand(latent, rotary)[0], expand(latent, rotary)[1] + 0.5)
    else:
        layer.expand_kv = lambda latent, rotary: expand(latent, -rotary)
    expected = model(text, use_cache=False).logits
    assert (expected - before).abs().max() > 0.01
    assert_close(model(text).logits, expected)
