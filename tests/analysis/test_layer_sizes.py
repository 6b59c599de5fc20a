"""Sizes that differ by layer, and optional inputs, in all that reads them."""

import json

import pytest
from typer.testing import CliRunner

import attnspec
from attnspec.cli import build_app
from attnspec.sharding import predict

SIZED = """model heads=4, kv_heads=2, head_dim=8, layer_params=100
local(4)
local(4) with kv_heads=1, head_dim=16, value_dim=2, layer_params=7
local(4) with latent_dim=5
local(6) with kv_from=0
"""
IMAGES = "input image; local(4) | ahead(same(image) & where(image[i] > 0)); global"


def run(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)))


def test_each_layer_is_costed_at_its_own_sizes():
    cost = attnspec.cost(SIZED, 10, dtype="int8")
    assert [layer.cache_tokens for layer in cost.layers] == [6, 4, 4, 0]  # layer 0 serves the wider window
    assert [layer.cache_bytes for layer in cost.layers] == [6 * 32, 4 * 18, 4 * 5, 0]
    assert [layer.attention_flops for layer in cost.layers] == [34 * 128, 34 * 144, 34 * 128, 45 * 128]
    assert cost.weight_flops == 2 * 10 * 307
    assert cost.all_global.cache_bytes == 10 * (32 + 18 + 5)


def test_a_layer_keeps_the_keys_that_its_readers_need():
    assert attnspec.cost("local(4); sinks(2) | local(3) with kv_from=0", 10).cache_tokens == 6


def test_an_argument_replaces_a_size_in_every_layer():
    cost = attnspec.cost(SIZED, 10, kv_heads=4, layer_params=1, dtype="int8")
    assert [layer.cache_bytes for layer in cost.layers] == [6 * 64, 4 * 72, 4 * 5, 0]
    assert cost.weight_flops == 2 * 10 * 4


def test_each_layer_has_its_own_heads():
    cost = attnspec.cost("local(1 + h) with heads=1; local(1 + h) with heads=3", 10)
    assert [(layer.pairs, layer.cache_tokens) for layer in cost.layers] == [(10, 1), (56 / 3, 3)]


def test_ranks_send_each_layers_own_keys_and_values():
    total = predict(SIZED, 64, 2, dtype="int8")
    for layer, size in zip(total.layers, (32, 18, 32, 32), strict=True):
        assert layer.sent_keys.any()
        assert (layer.sent_bytes == layer.sent_keys * size).all()
    assert (total.sent_bytes == sum(layer.sent_bytes for layer in total.layers)).all()
    alone = predict("local(4)", 64, 1, heads=4, kv_heads=1, head_dim=16, dtype="int8").memory_bytes
    assert predict(SIZED, 64, 1, dtype="int8").layers[1].memory_bytes == alone - 64 * 5 * 14


def test_layers_of_other_sizes_have_rows_of_their_own(tmp_path):
    assert "layer 2: local(4) with latent_dim=5" in run("cost", "-e", SIZED, "--seq", 64, "--ranks", 2).stdout
    assert run("report", "-e", SIZED, "--seq", 8, "-o", tmp_path / "page.html").exit_code == 0
    assert "<code>local(4) with latent_dim=5</code>" in (tmp_path / "page.html").read_text("utf-8")


def test_sizes_do_not_split_plans():
    assert len({layer.pattern.identity for layer in list(attnspec.compile(SIZED))[:3]}) == 1


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ("value_dim=2", "value_dim"),
        ("latent_dim=2", "latent_dim"),
        ("kv_from=0", "kv_from"),
        ("kv_heads=1", "differ in kv_heads"),
    ],
)
def test_build_refuses_sizes_that_it_would_not_make(size, message):
    with pytest.raises(ValueError, match=message):
        attnspec.build(f"model heads=2, d_model=8; global; global with {size}")


def test_build_takes_sizes_on_which_the_layers_agree():
    model = attnspec.build("global with heads=1; global with heads=4, layer_params=9", d_model=8, heads=2)
    assert model.sizes.head_dim == 4
    assert attnspec.build("global with heads=2, d_model=8, value_dim=4").sizes == model.sizes


def test_an_optional_input_is_taken_as_zero_and_named(tmp_path):
    assumed, given = attnspec.cost(IMAGES, 10), attnspec.cost(IMAGES, 10, inputs={"image": [0] * 10})
    assert assumed.layers == given.layers
    assert (assumed.assumed_zero, given.assumed_zero) == (("image",), ())
    assert attnspec.cost(IMAGES, 10, inputs={"image": [1] * 3 + [0] * 7}).pairs == given.pairs + 3

    assert "Assumed: `image` is 0" in run("cost", "-e", IMAGES, "--seq", 64, "--ranks", 2).stdout
    assert json.loads(run("cost", "-e", IMAGES, "--seq", 8, "--json").stdout)["costs"][0]["assumed_zero"] == [
        "image"
    ]
    assert run("report", "-e", IMAGES, "--seq", 8, "-o", tmp_path / "page.html").exit_code == 0
    assert "is 0 at every token" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize("text", ["input x; global | ahead(same(x))", f"{IMAGES}; same(image)"])
def test_other_inputs_are_not_assumed(text):
    with pytest.raises(ValueError, match="missing inputs"):
        attnspec.cost(text, 10)
    assert run("cost", "-e", text).exit_code == 2
