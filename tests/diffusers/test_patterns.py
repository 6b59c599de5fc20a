"""A patterned transformer equals the stock one under a dense mask."""

import copy
import pickle

import pytest
import torch

import attnspec.diffusers
from tests.diffusers.families import FAMILIES, HEIGHT, TEXT, WIDTH
from tests.diffusers.models import arguments, grid, masked, stock

WITH_TEXT = "where(t[i] < 0 or t[j] < 0)"
TILES = (
    f"along(t, nearest(2)) & along(y, nearest(2, stride=2)) & along(x, nearest(4, stride=2)) | {WITH_TEXT}"
)
LAYERS = f"{TILES}; same(x) | {WITH_TEXT}"


def patterned(family, layers=LAYERS, **options):
    pattern = f"{grid(family)}; {layers}"
    return attnspec.diffusers.apply(stock(family), pattern, **FAMILIES[family].options | options)


def expected(family, given, layers=LAYERS):
    return masked(family, f"{grid(family)}; {layers}")(**given)[0]


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


def gradients(model, given):
    model(**given)[0].square().mean().backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_outputs(family):
    model, given = patterned(family), arguments(family)
    out, dense = model(**given)[0], stock(family)(**given)[0]
    assert_close(out, expected(family, given))
    assert (out[-1] - dense[-1]).abs().max() > 0.01
    assert_close(pickle.loads(pickle.dumps(model))(**given)[0], out)
    torch.testing.assert_close(attnspec.diffusers.remove(model)(**given)[0], dense, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["pixart", "sd3.5", "flux", "qwen_image", "cogvideox", "ltx"])
@torch.no_grad()
def test_a_text_as_long_as_the_image_and_then_another(family):
    model = patterned(family)
    for length in (FAMILIES[family].frames * HEIGHT * WIDTH, 3):
        given = arguments(family, length)
        assert_close(model(**given)[0], expected(family, given))


@pytest.mark.parametrize("family", ["flux", "hunyuan_video"])
@pytest.mark.parametrize("start", [2, TEXT])
@torch.no_grad()
def test_the_image_is_on_the_grid_wherever_that_starts(family, start):
    model, given = stock(family), arguments(family)
    attnspec.diffusers.apply(model, f"{grid(family)} from {start}; {LAYERS}")
    assert_close(model(**given)[0], expected(family, given))


@pytest.mark.parametrize(
    ("family", "backend"),
    [("sd3.5", "auto"), ("chroma", "blocksparse"), ("wan", "reference"), ("hunyuan_video", "cpu")],
)
def test_gradients_under_checkpointing(family, backend):
    model, given = patterned(family, backend=backend), arguments(family)
    oracle = masked(family, f"{grid(family)}; {LAYERS}")
    for each in (model, oracle):
        each.enable_gradient_checkpointing()
    assert_close(gradients(model, given), gradients(oracle, given))


@pytest.mark.parametrize("family", ["flux", "qwen_image"])
@torch.no_grad()
def test_bfloat16_and_autocast(family):
    model, given = patterned(family), arguments(family)
    with torch.autocast("cpu", torch.bfloat16):
        mixed, wanted = model(**given)[0], expected(family, given)
    halves = {name: given[name].bfloat16() for name in given if name.endswith(("states", "projections"))}
    given["timestep"] = given["timestep"].bfloat16()
    assert (mixed - wanted).norm() < 0.03 * wanted.norm()
    wanted = masked(family, f"{grid(family)}; {LAYERS}").bfloat16()(**given | halves)[0]
    assert (model.bfloat16()(**given | halves)[0] - wanted).norm() < 0.03 * wanted.norm()


@torch.no_grad()
def test_a_score_and_inputs_beside_the_models_mask():
    """Head 0 and head 1 get the same window, one from the pattern and one from the score."""
    layers = f"input width, bias; along(x, local(width[h])) | {WITH_TEXT} with score = qk + bias[h, i, j]"
    window = f"along(x, local(3)) | {WITH_TEXT}"
    seen = torch.from_numpy(attnspec.mask(f"{grid('qwen_image')}; {window}", HEIGHT * WIDTH + TEXT, head=0))
    bias = torch.stack([torch.zeros(seen.shape), torch.where(seen, 0.0, -torch.inf)])
    model = patterned("qwen_image", layers, inputs={"width": torch.tensor([3, 99]), "bias": bias})
    given = arguments("qwen_image")
    assert_close(model(**given)[0], expected("qwen_image", given, window))


@torch.no_grad()
def test_a_file_without_a_grid_reads_the_models_order():
    model, given = stock("flux"), arguments("flux")
    attnspec.diffusers.apply(model, f"bidirectional; global_tokens({TEXT}) | chunked({WIDTH}, shift={TEXT})")
    assert_close(model(**given)[0], expected("flux", given, f"same(y) | {WITH_TEXT}"))


@torch.no_grad()
def test_blocks_picks_the_layers():
    model, given = patterned("flux", TILES, blocks=["transformer_blocks"]), arguments("flux")
    assert_close(model(**given)[0], expected("flux", given, f"({TILES}) x2; global"))


@torch.no_grad()
def test_a_second_pattern_copies_and_fused_projections():
    model, given = patterned("cogvideox", "same(y)"), arguments("cogvideox")
    model.fuse_qkv_projections()
    assert_close(model(**given)[0], expected("cogvideox", given, "same(y)"))
    for layers in ("same(y)", LAYERS):
        attnspec.diffusers.apply(model, f"{grid('cogvideox')}; {layers}")
    assert model.state_dict().keys() >= stock("cogvideox").state_dict().keys()
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert_close(attnspec.diffusers.remove(model)(**given)[0], stock("cogvideox")(**given)[0])
    for each in copies:
        assert_close(each(**given)[0], expected("cogvideox", given))
        assert_close(attnspec.diffusers.remove(each)(**given)[0], stock("cogvideox")(**given)[0])


@torch.no_grad()
def test_compiles_to_one_graph():
    model, given = patterned("qwen_image"), arguments("qwen_image")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(compiled(**given)[0], expected("qwen_image", given))
