"""What `build` makes: its sizes, its stored names, its values and its training."""

import copy
import io

import pytest
import torch
from torch import nn

import attnspec
from attnspec.blocks.layers import Rotation


def test_checkpoint_names_and_shapes_are_fixed():
    model = attnspec.build("mamba; local(4) with sink_logits", d_model=32, heads=4, kv_heads=2, d_ff=48)
    shared = {
        "mixer_norm.weight": (32,),
        "mlp_norm.weight": (32,),
        "mlp.gate_proj.weight": (48, 32),
        "mlp.up_proj.weight": (48, 32),
        "mlp.down_proj.weight": (32, 48),
    }
    assert {name: tuple(value.shape) for name, value in model.state_dict().items()} == {
        **{f"blocks.{number}.{name}": shape for number in (0, 1) for name, shape in shared.items()},
        "blocks.0.mixer.A_log": (64, 16),
        "blocks.0.mixer.D": (64,),
        "blocks.0.mixer.conv1d.weight": (64, 1, 4),
        "blocks.0.mixer.conv1d.bias": (64,),
        "blocks.0.mixer.in_proj.weight": (128, 32),
        "blocks.0.mixer.x_proj.weight": (34, 64),
        "blocks.0.mixer.dt_proj.weight": (64, 2),
        "blocks.0.mixer.dt_proj.bias": (64,),
        "blocks.0.mixer.out_proj.weight": (32, 64),
        "blocks.1.mixer.sink_logits": (4,),
        "blocks.1.mixer.q_proj.weight": (32, 32),
        "blocks.1.mixer.k_proj.weight": (16, 32),
        "blocks.1.mixer.v_proj.weight": (16, 32),
        "blocks.1.mixer.o_proj.weight": (32, 32),
        "norm.weight": (32,),
    }


@pytest.mark.parametrize("base", [None, 30.0])
def test_equals_transformers_mistral_with_the_same_weights(base):
    from transformers import MistralConfig, MistralModel

    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes["rope_parameters"] = {"rope_type": "default", "rope_theta": base or 10_000.0}
    theirs = MistralModel(MistralConfig(vocab_size=4, num_hidden_layers=2, sliding_window=5, **sizes))
    ours = attnspec.build(
        "local(5) x2", d_model=32, heads=4, kv_heads=2, **{"rotary_base": base} if base else {}
    )
    renames = [
        ("blocks", "layers"),
        ("mixer_norm", "input_layernorm"),
        ("mlp_norm", "post_attention_layernorm"),
        ("mixer", "self_attn"),
    ]
    for name, value in ours.state_dict().items():
        for old, new in renames:
            name = name.replace(old, new)
        theirs.state_dict()[name].copy_(value)
    hidden = torch.randn(2, 20, 32)
    torch.testing.assert_close(ours(hidden), theirs(inputs_embeds=hidden).last_hidden_state)


FILE = "model heads=8, kv_heads=2, head_dim=16, d_model=64; global"


@pytest.mark.parametrize(
    ("text", "given", "expected"),
    [
        (FILE, {}, (64, 8, 2, 16, 256)),
        (FILE, {"d_model": 64, "heads": 8}, (64, 8, 2, 16, 256)),
        (FILE, {"d_model": 32}, (32, 8, 2, 4, 128)),
        (FILE, {"d_model": 24, "heads": 3}, (24, 3, 1, 8, 96)),
        (FILE, {"heads": 4, "kv_heads": 4, "head_dim": 6, "d_ff": 10}, (64, 4, 4, 6, 10)),
        ("model heads=4, head_dim=8; global", {}, (32, 4, 4, 8, 128)),
        ("global", {"d_model": 32, "heads": 2}, (32, 2, 2, 16, 128)),
    ],
)
def test_sizes_come_from_arguments_and_then_the_file(text, given, expected):
    assert attnspec.build(text, **given).sizes == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "needs d_model and heads"),
        ({"d_model": 30, "heads": 4}, "does not divide d_model=30"),
        ({"d_model": 32, "heads": 4, "kv_heads": 3}, "kv_heads=3"),
        ({"d_model": 32, "heads": 0}, "heads is 0"),
        ({"d_model": 32.0, "heads": 2}, "d_model is 32.0"),
        ({"d_model": 12, "heads": 4}, "need an even one"),
        ({"d_model": 8, "heads": 2, "rotary": [True, False]}, "list of 1"),
        ({"d_model": 8, "heads": 2, "rotary_base": 0}, "rotary_base"),
        ({"d_model": 8, "heads": 2, "dropout_p": 2}, "dropout_p"),
    ],
)
def test_bad_sizes_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        attnspec.build("global", **given)


def test_heads_of_512_match_the_reference():
    hidden, outputs = torch.randn(1, 9, 16), []
    for backend in ("auto", "reference"):
        torch.manual_seed(0)
        outputs.append(attnspec.build("local(4)", 16, 2, head_dim=512, backend=backend)(hidden))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("text", ["global", "mamba"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"hidden": torch.zeros(2, 5, dtype=torch.long)}, "hidden states"),
        ({"attention_mask": torch.ones(2, 4)}, r"shape \(2, 4\)"),
        ({"attention_mask": torch.full((2, 5), 2)}, "holds 2"),
        ({"document_ids": torch.zeros(2, 5)}, "expected integers"),
        ({"inputs": {"x": torch.zeros(2, 5, dtype=torch.long)}}, "declares"),
        ({"cache": attnspec.compile("global").new_cache()}, "not from this model"),
    ],
)
def test_bad_calls_are_refused(text, call, message):
    with pytest.raises(ValueError, match=message):
        attnspec.build(text, 8, 2)(**{"hidden": torch.zeros(2, 5, 8)} | call)


def test_rotary_scores_depend_on_distance_alone_at_any_position():
    x = torch.randn(1, 1, 2, 16)
    near, far = (Rotation.at(torch.tensor([[at, at + 3]]), 16, 1e4, x.dtype).apply(x) for at in (0, 2**24))
    torch.testing.assert_close(near @ near.mT, far @ far.mT)


@pytest.mark.parametrize(("rotary", "blind"), [(False, True), ([False, True], False), (True, False)])
def test_without_rotary_attention_is_blind_to_order(rotary, blind):
    model, hidden = attnspec.build("bidirectional; global x2", 16, 2, rotary=rotary), torch.randn(1, 9, 16)
    assert torch.allclose(model(hidden.flip(1)).flip(1), model(hidden), atol=1e-5) == blind


def test_dropout_is_for_training_only():
    model, hidden = attnspec.build("global", 16, 2, dropout_p=0.5), torch.randn(1, 9, 16)
    assert not torch.equal(model(hidden), model(hidden))
    assert torch.equal(model.eval()(hidden), model(hidden))


def test_copies_and_saved_models_give_the_same_result():
    model, hidden = attnspec.build("mamba; random(2) x2", 16, 2), torch.randn(1, 9, 16)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert torch.equal(other(hidden), model(hidden))


@pytest.mark.parametrize("order", [list, reversed])
def test_built_on_the_meta_device_and_reset(order):
    text = "mamba; local(4) with sink_logits"
    with torch.device("meta"):
        model = attnspec.build(text, 64, 2)
    tensors = dict(model.to_empty(device="cpu").named_parameters()) | dict(model.named_buffers())
    for tensor in tensors.values():
        tensor.detach().fill_(torch.nan)
    for module in order([module for module in model.modules() if hasattr(module, "reset_parameters")]):
        module.reset_parameters()
    for name, usual in attnspec.build(text, 64, 2).state_dict().items():
        torch.testing.assert_close(*map(torch.std_mean, (tensors.pop(name), usual)), atol=0.15, rtol=0.2)
    assert not tensors
    mixer = model.blocks[0].mixer
    torch.testing.assert_close(mixer.A_log.exp(), torch.arange(1.0, 17).expand(128, -1))
    assert torch.equal(mixer.D, torch.ones(128))
    assert -6.91 < mixer.dt_proj.bias.min() < mixer.dt_proj.bias.max() < -2.25  # steps of 0.001 to 0.1


def test_attention_blocks_compile_whole():
    model, hidden = attnspec.build("local(3) with sink_logits", 16, 2), torch.randn(2, 9, 16)
    call = {"attention_mask": torch.rand(2, 9) < 0.8, "document_ids": torch.arange(9)[None] // 4}
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(hidden, **call), model(hidden, **call))


def test_a_first_mamba_layer_compiles_whole_beside_inputs():
    model, hidden = attnspec.build("input t; mamba; same(t)", 8, 2), torch.randn(1, 3, 8)
    batch = attnspec.prepare(inputs={"t": torch.tensor([[0, 1, 0]])})
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(hidden, batch=batch), model(hidden, batch=batch))


@pytest.mark.parametrize("shape", [(0, 4, 16), (2, 0, 16)])
def test_empty_calls(shape):
    model = attnspec.build("mamba; global", 16, 2)
    assert (
        model(torch.zeros(shape)).shape == model(torch.zeros(shape), cache=model.new_cache()).shape == shape
    )


def test_jamba_learns_a_sequence_and_generates_it():
    blocks = attnspec.build(attnspec.load("examples/jamba.attn"), d_model=16, heads=2, rotary=False)
    embed, head = nn.Embedding(8, 16), nn.Linear(16, 8)
    model = nn.Sequential(embed, blocks, head)
    text = torch.tensor([[0, 1, 0, 2, 0, 3]])  # what follows a 0 depends on what came before it
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    for _ in range(15):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(text[:, :-1])[0], text[0, 1:]).backward()
        optimizer.step()
    assert all(parameter.grad.any() for parameter in model.parameters())
    cache, tokens = blocks.new_cache(), [text[:, :1]]
    with torch.no_grad():
        for _ in range(5):
            tokens.append(head(blocks(embed(tokens[-1]), cache=cache)).argmax(2))
    assert torch.equal(torch.cat(tokens, 1), text)
