"""Encoder-decoders, and encoders of images."""

import copy
import json
import pickle

import pytest
import torch
import transformers as tf
from torch.utils._python_dispatch import TorchDispatchMode

import attnspec.hf
from tests.hf.dense import ids, seeing, stock
from tests.hf.models import assert_close, generated
from tools.families import arguments

FILES = {
    "encoder": "bidirectional; local(4)",
    "decoder": "local(3)",
    "cross": "cross; where(abs(j - 2 * i) <= 3 or j == 0)",
}


def pairs(path, i, j):
    if "encoder_attn" in path or "EncDec" in path:
        return ((j - 2 * i).abs() <= 3) | (j == 0)
    return i - j < 3 if "decoder" in path else (i - j).abs() <= 2


def source_for(model):
    given = next(given for _, given in arguments.guesses(model) if runs(model, given))
    return given, {name: x for name, x in given.items() if name != "decoder_input_ids"}


def runs(model, given):
    try:
        return model(**given)
    except (ValueError, RuntimeError):
        return False


@pytest.mark.parametrize("family", ["t5", "umt5", "bart", "whisper"])
def test_three_patterns_with_gradients_under_checkpointing(family):
    own = stock(family)
    ours, given = attnspec.hf.apply(copy.deepcopy(own), **FILES), source_for(own)[0]
    ours.gradient_checkpointing_enable()
    for module in ours.modules():
        module.training = isinstance(
            module, tf.modeling_layers.GradientCheckpointingLayer | tf.PreTrainedModel
        )
        module.dropout = (
            0.0 if isinstance(vars(module).get("dropout"), float) else getattr(module, "dropout", 0)
        )

    def results(model):
        logits = model(**given).logits
        logits.sin().mean().backward()
        return logits, {name: x.grad for name, x in model.named_parameters() if x.grad is not None}

    with seeing(own, pairs):
        expected = results(own)
    assert_close(results(ours), expected)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_generation_equals_that_without_a_cache(family, no_grad):
    model = attnspec.hf.apply(stock(family), **FILES)
    given = source_for(model)[1] | {"num_beams": 2, "decoder_start_token_id": 1, "min_new_tokens": 12}
    expected = generated(model, **given, use_cache=False)
    assert_close(generated(model, **given), expected)
    empty = tf.EncoderDecoderCache(tf.DynamicCache(), tf.DynamicCache())
    assert_close(generated(model, **given, past_key_values=empty), expected)


def test_t5_keeps_its_bias_under_a_score_and_forms_no_square(no_grad):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    own, text = stock("t5"), ids(1, 600)
    ours = attnspec.hf.apply(copy.deepcopy(own), encoder="bidirectional; global with score = qk + 1")
    with Largest() as largest:
        got = ours(text, decoder_input_ids=text).logits
    assert largest.size < 600**2
    assert_close(got, own(text, decoder_input_ids=text).logits)
    with pytest.raises(ValueError, match="padding between tokens"):
        ours(text[:, :3], torch.tensor([[1, 0, 1]]), decoder_input_ids=text[:, :2])


def test_each_part_takes_its_inputs(no_grad):
    own, text, target = stock("bart"), ids(2, 12), ids(2, 6)
    files = {
        "encoder": "bidirectional; input part; same(part)",
        "cross": "cross; input keep; where(keep[j] > 0)",
    }
    ours = attnspec.hf.apply(copy.deepcopy(own), **files)
    inputs = {"part": torch.arange(12)[None] // 4, "keep": torch.arange(12).expand(2, -1) % 3}

    def seen(path, i, j):
        return j % 3 > 0 * i if "encoder_attn" in path else j <= i if "decoder" in path else i // 4 == j // 4

    with seeing(own, seen):
        expected = (
            own(text, decoder_input_ids=target).logits,
            generated(own, text, num_beams=2, use_cache=False),
        )
    got = ours(text, decoder_input_ids=target, attnspec_inputs=inputs).logits
    assert_close((got, generated(ours, text, num_beams=2, attnspec_inputs=inputs)), expected)
    with pytest.raises(ValueError, match=r"got inputs \['typo'\]"):
        ours(text, decoder_input_ids=target, attnspec_inputs=inputs | {"typo": text})


@pytest.mark.parametrize("cross", ["local(4)", "global with alibi", "top(2) | chunked(3)"])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_cross_attention_counts_on_from_cached_tokens(cross, has_gradients):
    """With gradients a layer runs from its text, where a built-in's name would hide the query's position."""
    model = attnspec.hf.apply(stock("bart"), cross=f"cross; {cross}")
    source, target = ids(1, 12), ids(1, 9)
    with torch.no_grad():
        expected = model(source, decoder_input_ids=target).logits
        cache = model(source, decoder_input_ids=target[:, :6]).past_key_values
    with torch.set_grad_enabled(has_gradients):
        got = model(source, decoder_input_ids=target[:, 6:], cache=cache).logits
    assert_close(got, expected[:, 6:])


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_saved_copied_and_removed(family, tmp_path, no_grad):
    model = attnspec.hf.apply(stock(family), encoder=FILES["encoder"], cross=FILES["cross"])
    given = source_for(model)[0]
    expected = model(**given).logits
    model.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    assert list(stored["attnspec"]) == ["cross", "decoder", "encoder", "streaming"]
    assert "`import attnspec.hf`" in stored["attn_implementation"]
    loaded = type(model).from_pretrained(tmp_path)
    assert str(attnspec.hf.from_config(loaded.config, "encoder")[0]) == "local(4)"
    for other in (loaded, pickle.loads(pickle.dumps(model))):
        assert_close(other(**given).logits, expected)
        assert_close(attnspec.hf.remove(other)(**given).logits, stock(family)(**given).logits)
    loaded.save_pretrained(tmp_path / "plain")
    assert "attnspec" not in (tmp_path / "plain" / "config.json").read_text()
    if family == "t5":
        text = given["input_ids"]
        assert_close(tf.T5EncoderModel.from_pretrained(tmp_path)(text)[0], model.encoder(text)[0])


@pytest.mark.parametrize(
    ("family", "files", "cause"),
    [
        ("bart", {"layout": "global"}, "give its patterns as encoder="),
        ("bart", {"cross": "global"}, "start the pattern with `cross`"),
        ("bart", {"encoder": "global"}, "start it with `bidirectional`"),
        ("llama", {"cross": "cross; global"}, r"parts of LlamaForCausalLM are \['decoder'\]"),
        ("llama", {"layout": "global", "decoder": "global"}, "twice"),
    ],
)
def test_files_that_do_not_fit(family, files, cause):
    with pytest.raises(ValueError, match=cause):
        attnspec.hf.apply(stock(family), **files)


def test_random_links_of_cached_queries_are_refused(no_grad):
    model = attnspec.hf.apply(stock("bart"), cross="cross; random(2)")
    with pytest.raises(ValueError, match="cannot go on from cached tokens"):
        model.generate(ids(1, 8), min_new_tokens=3, max_new_tokens=3)


@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_a_grid_over_patches(family, tmp_path, no_grad):
    own = stock(family)
    side, given = own.config.image_size // own.config.patch_size, source_for(own)[0]
    text = f"bidirectional; grid y={side}, x={side} from 1; same(x) | global_tokens(1)"
    with seeing(own, lambda path, i, j: ((i - j) % side == 0) | (i == 0) | (j == 0)):
        expected = own(**given)[0]
    attnspec.hf.apply(own, text).save_pretrained(tmp_path)
    assert_close([own(**given)[0], type(own).from_pretrained(tmp_path)(**given)[0]], [expected] * 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_that_get_no_mask_keep_their_inputs(reentrant):
    model = attnspec.hf.apply(
        stock("siglip_vision_model"), "bidirectional; input t; global with score = qk * t[h]"
    )
    image, tables = source_for(stock("siglip_vision_model"))[0], torch.rand(2, 4).unbind()

    def gradients():
        leaves = [table.clone().requires_grad_() for table in tables]
        sum(model(**image, attnspec_inputs={"t": t})[0].sin().mean() for t in leaves).backward()
        return [t.grad for t in leaves]

    expected = gradients()
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(), expected)


def test_a_grid_must_fit_the_image(no_grad):
    own = stock("dinov2")
    side = own.config.image_size // own.config.patch_size
    ours = attnspec.hf.apply(copy.deepcopy(own), f"bidirectional; grid y={side}, x={side} from 1; same(x)")
    for patches in (side - 1, side + 1):
        image = torch.randn(1, 3, *[patches * own.config.patch_size] * 2)
        with pytest.raises(ValueError, match="the grid must be that of this image"):
            ours(image)
    with pytest.raises(ValueError, match=f"got 1 rows of {side * side} patches"):
        ours(torch.randn(1, 3, own.config.patch_size, side * side * own.config.patch_size))
    with pytest.raises(ValueError, match="write `from 1`"):
        attnspec.hf.apply(ours, f"bidirectional; grid y={side}, x={side}; same(x)")
    assert_close(attnspec.hf.apply(ours)(image)[0], own(image)[0])


def test_a_mixer_beside_attention_must_be_the_model_s():
    with pytest.raises(ValueError, match="has no mixer there"):
        attnspec.hf.apply(stock("t5"), decoder="global | mixer")


def test_whispers_own_generate(no_grad):
    own = stock("whisper")
    given = source_for(own)[1] | {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    assert_close(attnspec.hf.apply(copy.deepcopy(own)).generate(**given).logits, own.generate(**given).logits)


def test_a_decoder_whose_cross_attention_may_rest(no_grad):
    own, text = tf.BartForCausalLM(stock("bart").config).eval(), ids(2, 6)
    ours = attnspec.hf.apply(copy.deepcopy(own), FILES["decoder"], cross=FILES["cross"])
    for given in ({}, {"encoder_hidden_states": torch.randn(2, 9, own.config.d_model)}):
        with seeing(own, pairs):
            expected = own(text, **given).logits
        assert_close(ours(text, **given).logits, expected)


def test_a_tower_takes_a_pattern_that_its_model_cannot_store(tmp_path, no_grad):
    model = attnspec.hf.apply(stock("gemma3"))
    given = source_for(model)[0]
    expected = model(**given).logits
    attnspec.hf.apply(model.model.vision_tower, "bidirectional; global")
    assert_close(model(**given).logits, expected)
    with pytest.raises(ValueError, match="cannot store the pattern of a tower"):
        model.save_pretrained(tmp_path)
