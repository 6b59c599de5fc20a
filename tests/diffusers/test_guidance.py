"""diffusers' guidance, hooks and processors act on a patterned model as on a densely masked one."""

import accelerate
import diffusers as df
import peft
import pytest
import torch
from diffusers.hooks import HookRegistry, LayerSkipConfig, ModelHook, apply_layer_skip
from diffusers.models.attention_processor import (
    AttnProcessor2_0,
    IPAdapterAttnProcessor2_0,
    JointAttnProcessor2_0,
)

from attnspec.diffusers import apply, remove
from tests.diffusers.families import HEIGHT, TEXT, WIDTH
from tests.diffusers.models import arguments, grid, masked, stock
from tests.diffusers.test_patterns import LAYERS, TILES, assert_close, expected, gradients, patterned


def skip_first_block(model, scores):
    config = LayerSkipConfig(
        [0], "transformer_blocks", skip_attention=not scores, skip_attention_scores=scores, skip_ff=False
    )
    apply_layer_skip(model, config)


def without_mask_in_first_block(family):
    """diffusers' hook does not recognize the attention function that stands in for PyTorch's."""
    oracle = masked(family, f"{grid(family)}; {LAYERS}")
    for module in oracle.transformer_blocks[0].modules():
        vars(module).pop("forward", None)
    return oracle


@pytest.mark.parametrize(("family", "scores"), [("pixart", True), ("pixart", False), ("cogview4", True)])
@pytest.mark.parametrize("pattern_first", [False, True])
@torch.no_grad()
def test_a_layer_that_a_hook_skips(family, scores, pattern_first):
    model, given = stock(family), arguments(family)
    oracle = without_mask_in_first_block(family)
    skip_first_block(oracle, scores)
    if not pattern_first:
        skip_first_block(model, scores)
    apply(model, f"{grid(family)}; {LAYERS}")
    if pattern_first:
        skip_first_block(model, scores)
    assert_close(model(**given)[0], oracle(**given)[0])
    HookRegistry.check_if_exists_or_initialize(model).remove_hook("layer_skip_hook")
    assert_close(model(**given)[0], expected(family, given))


@torch.no_grad()
def test_a_guider_perturbs_only_its_own_pass():
    model, given = patterned("pixart"), arguments("pixart")
    oracle = without_mask_in_first_block("pixart")
    skip_first_block(oracle, scores=True)
    guider = df.PerturbedAttentionGuidance(
        perturbed_guidance_config=LayerSkipConfig(
            [0], "transformer_blocks", skip_attention=False, skip_attention_scores=True, skip_ff=False
        )
    )
    guider.set_state(step=1, num_inference_steps=10, timestep=torch.tensor(500))
    for wanted in (expected("pixart", given), expected("pixart", given), oracle(**given)[0]):
        guider.prepare_models(model)
        assert_close(model(**given)[0], wanted)
        guider.cleanup_models(model)


@pytest.mark.parametrize("perturbed_rows", [None, [1.0, 0.0]])
@torch.no_grad()
def test_a_processor_that_skips_attention_itself(perturbed_rows):
    given = arguments("ltx2") | {"spatio_temporal_guidance_blocks": [0]}
    if perturbed_rows:
        given["perturbation_mask"] = torch.tensor(perturbed_rows)
    assert_close(patterned("ltx2")(**given)[0], expected("ltx2", given))


def pag_pipeline(family, transformer, block="blocks.1"):
    vae = df.AutoencoderKL(block_out_channels=(32,))
    if family == "pixart":
        scheduler = df.DDIMScheduler(clip_sample=False)
        pipeline = df.PixArtSigmaPAGPipeline(None, None, vae, transformer, scheduler, block)
    else:
        scheduler = df.FlowMatchEulerDiscreteScheduler()
        pipeline = df.StableDiffusion3PAGPipeline(transformer, scheduler, vae, *[None] * 6, block)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate(pipeline, **options):
    torch.manual_seed(1)
    prompt = {"prompt_embeds": torch.randn(1, TEXT, 32)}
    if isinstance(pipeline, df.PixArtSigmaPAGPipeline):
        prompt["prompt_attention_mask"] = torch.ones(1, TEXT)
        options |= {"negative_prompt": None, "use_resolution_binning": False}
    else:
        prompt["pooled_prompt_embeds"] = torch.randn(1, 8)
    prompt |= {f"negative_{name}": x.flip(1) for name, x in prompt.items()}
    size = {"height": 2 * HEIGHT, "width": 16}
    return pipeline(**prompt, **size, num_inference_steps=2, output_type="latent", **options).images


@pytest.mark.parametrize("family", ["pixart", "sd3.5"])
@pytest.mark.parametrize("guidance_scale", [1.0, 2.0])
def test_a_pipeline_with_perturbed_attention_guidance(family, guidance_scale):
    pattern = f"bidirectional; grid t=1, y={HEIGHT}, x=8; {LAYERS}"
    ours, oracle = (
        pag_pipeline(family, apply(stock(family), pattern)),
        pag_pipeline(family, masked(family, pattern)),
    )
    for pag_scale in (1.0, 0.0):  # the second runs with the processors that the pipeline has put back
        options = {"guidance_scale": guidance_scale, "pag_scale": pag_scale}
        wanted = generate(oracle, **options)
        assert (generate(ours, **options) - wanted).norm() < 1e-5 * wanted.norm()


def sd3():
    """Without SD3.5's second attention and norms, which diffusers' other processors cannot run."""
    torch.manual_seed(0)
    config = stock("sd3.5").config
    return df.SD3Transformer2DModel.from_config(config, dual_attention_layers=(), qk_norm=None)


@pytest.mark.parametrize("text", [None, "last"])
def test_guidance_in_the_first_block_shows_the_side_of_the_text(text):
    pattern = f"bidirectional; grid t=1, y={HEIGHT}, x=8; {LAYERS}"
    ours = pag_pipeline("sd3.5", apply(sd3(), pattern, text=text), "blocks.0")
    wanted = generate(pag_pipeline("sd3.5", masked("sd3.5", pattern, model=sd3()), "blocks.0"))
    assert (generate(ours) - wanted).norm() < 1e-5 * wanted.norm()


@torch.no_grad()
def test_a_fused_processor_shows_the_side_of_the_text():
    pattern, given = f"{grid('sd3.5')}; {LAYERS}", arguments("sd3.5")
    model = apply(sd3(), pattern)
    model.fuse_qkv_projections()
    assert_close(model(**given)[0], masked("sd3.5", pattern, model=sd3())(**given)[0])
    apply(model, pattern, text="first")
    with pytest.raises(ValueError, match="the model puts its text last"):
        model(**given)


def test_a_processor_that_cannot_be_skipped_is_named():
    with pytest.raises(ValueError, match=r"attention_processor\.JointAttnProcessor2_0'> not registered"):
        skip_first_block(patterned("sd3.5"), scores=False)


@pytest.mark.parametrize("family", ["mochi", "sd3.5"])
@pytest.mark.parametrize("row_is_dense", ["b == 1", "dense[b] == 1"])
def test_rows_keep_their_numbers_in_a_processor_that_splits_the_batch(family, row_is_dense):
    """Mochi attends to one row at a time, and guidance to the perturbed rows apart."""
    pattern = f"{grid(family)}; input dense; {TILES} | where({row_is_dense})"
    model = apply(stock(family), pattern, inputs={"dense": torch.tensor([0, 1])})
    models = model, masked(family, f"{grid(family)}; {TILES}"), stock(family)
    if family == "sd3.5":
        for each in models:
            each.transformer_blocks[
                1
            ].attn.processor = df.models.attention_processor.PAGJointAttnProcessor2_0()
    given = arguments(family)
    latents = given["hidden_states"].requires_grad_()
    out, sparse, dense = (each(**given)[0] for each in models)
    wanted = torch.stack([sparse[0], dense[1]])
    assert_close(out, wanted)
    assert_close(*(torch.autograd.grad(x.square().mean(), latents) for x in (out, wanted)))


@torch.no_grad()
def test_processors_that_were_put_aside_take_the_pattern_of_the_moment():
    model, given = patterned("sd3.5", "same(y)"), arguments("sd3.5")
    model.fuse_qkv_projections()
    apply(model, f"{grid('sd3.5')}; {LAYERS}")
    model.unfuse_qkv_projections()
    assert_close(model(**given)[0], expected("sd3.5", given))
    model.fuse_qkv_projections()
    remove(model).unfuse_qkv_projections()
    assert torch.equal(model(**given)[0], stock("sd3.5")(**given)[0])
    assert set(map(type, model.attn_processors.values())) == {JointAttnProcessor2_0}


@torch.no_grad()
def test_a_processor_takes_no_pattern_to_another_model():
    model, given = stock("pixart"), arguments("pixart")
    model.set_attn_processor(patterned("pixart").attn_processors)
    assert torch.equal(model(**given)[0], stock("pixart")(**given)[0])


@torch.no_grad()
def test_a_users_processor_keeps_its_state():
    class Counting(AttnProcessor2_0):
        calls = 0

        def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, step=1):
            self.calls += step
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)

    model, given = patterned("pixart"), arguments("pixart")
    attention = model.transformer_blocks[0].attn1
    attention.set_processor(counting := Counting())
    attention.processor.calls = 10
    assert_close(model(**given, cross_attention_kwargs={"step": 5})[0], expected("pixart", given))
    assert attention.processor.calls == counting.calls == 15


@torch.no_grad()
def test_a_processor_with_weights_is_refused_until_it_is_unloaded():
    model, given = patterned("pixart"), arguments("pixart")
    model.set_attn_processor(IPAdapterAttnProcessor2_0(32, 32))
    with pytest.raises(ValueError, match="with weights"):
        model(**given)
    model.set_attn_processor(AttnProcessor2_0())
    assert_close(model(**given)[0], expected("pixart", given))


@torch.no_grad()
def test_self_attention_whose_arguments_a_hook_has_copied():
    """Lumina-Next passes the image as `encoder_hidden_states` too, and a move between devices copies both."""
    model, given = patterned("lumina_next"), arguments("lumina_next")
    for block in model.layers:
        block.attn1.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"hidden_states": kwargs["hidden_states"].clone()}),
            with_kwargs=True,
        )
    assert_close(model(**given)[0], expected("lumina_next", given))


def add_accelerates_hook(model):
    accelerate.hooks.add_hook_to_module(model, accelerate.hooks.ModelHook())
    return lambda: accelerate.hooks.remove_hook_from_module(model)


def add_diffusers_hook(model):
    registry = HookRegistry.check_if_exists_or_initialize(model)
    registry.register_hook(ModelHook(), "hook")
    return lambda: registry.remove_hook("hook")


@pytest.mark.parametrize("add_hook", [add_accelerates_hook, add_diffusers_hook])
@torch.no_grad()
def test_offloading_hooks_neither_drop_the_check_nor_bring_it_back(add_hook):
    model, given = stock("wan"), arguments("wan")
    turned = given | {"hidden_states": given["hidden_states"].mT}
    remove_hook = add_hook(model)
    apply(model, f"{grid('wan')}; {LAYERS}")
    remove_hook()
    with pytest.raises(ValueError, match=f"{WIDTH} rows of {HEIGHT}"):
        model.forward(**turned)
    remove_hook = add_hook(model)
    assert_close(model(**given)[0], expected("wan", given))
    remove(model)
    for _ in range(2):
        assert torch.equal(model(**turned)[0], stock("wan")(**turned)[0])
        remove_hook()
    assert "forward" not in vars(model)


@torch.no_grad()
def test_accelerate_wraps_and_unwraps_the_model():
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    try:
        model = accelerator.unwrap_model(accelerator.prepare(patterned("wan")), keep_fp32_wrapper=False)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    given = arguments("wan")
    assert_close(model(**given)[0], expected("wan", given))
    with pytest.raises(ValueError, match="Set the grid"):
        model(**given | {"hidden_states": given["hidden_states"].mT})


@pytest.mark.parametrize("family", ["kontext", "ltx2"])
def test_training_a_lora(family):
    model, given = patterned(family), arguments(family)
    oracle = masked(family, f"{grid(family)}; {LAYERS}")
    for each in (model, oracle):
        torch.manual_seed(1)
        each.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
        each.enable_gradient_checkpointing()
    wanted = gradients(oracle, given)
    assert any("lora" in name for name in wanted)
    assert_close(gradients(model, given), wanted)
