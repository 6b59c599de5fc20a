"""The grid is checked against the latents, and references beside it stay off it."""

import copy

import diffusers as df
import pytest
import torch

from attnspec.diffusers import apply
from tests.diffusers import families, models
from tests.diffusers.families import FAMILIES, FRAMES, HEIGHT, ROWS, TEXT, WIDTH
from tests.diffusers.models import arguments, grid, masked, stock
from tests.diffusers.test_patterns import LAYERS, assert_close, expected, patterned

READABLE = sorted(set(FAMILIES) - {"kandinsky5"})


@pytest.mark.parametrize("family", READABLE)
@torch.no_grad()
def test_every_other_grid_is_refused(family):
    t, y, x = models.shape(family)
    others = {(t, x, y), (t, y // 2, x), (t, y // 2, x // 2), (4 * t, y // 2, x // 2), (t, 2 * y, 2 * x)}
    others |= {(t + 2, y, x), (1, y, x), (1, t * y, x)}
    model, given = stock(family), arguments(family)
    for shape in others - {(t, y, x)}:
        apply(
            model, "bidirectional; grid t={}, y={}, x={}; same(y)".format(*shape), **FAMILIES[family].options
        )
        with pytest.raises(ValueError, match="Set the grid"):
            model.forward(**given)


@pytest.mark.parametrize("family", ["lumina2", "kontext", "wan", "latte"])
@torch.no_grad()
def test_a_grid_of_one_axis_is_counted(family):
    t, y, x = models.shape(family)
    model, given, options = stock(family), arguments(family), FAMILIES[family].options
    apply(model, f"bidirectional; grid p={t * y * x}; where(p[i] // {x} == p[j] // {x})", **options)
    assert_close(model(**given)[0], expected(family, given, "where(t[i] == t[j] and y[i] == y[j])"))
    with pytest.raises(ValueError, match="Set the grid"):
        apply(model, f"bidirectional; grid p={x}; global", **options)(**given)


@torch.no_grad()
def test_a_refused_call_changes_nothing():
    model, given = patterned("lumina2"), arguments("lumina2")
    with pytest.raises(ValueError, match=f"the latents have {2 * HEIGHT} rows of {2 * WIDTH}"):
        model(**given | {"hidden_states": torch.randn(ROWS, 4, 4 * HEIGHT, 4 * WIDTH)})
    assert_close(model(**given)[0], expected("lumina2", given))


@torch.no_grad()
def test_arguments_that_do_not_show_the_size():
    class Renamed(df.FluxTransformer2DModel):
        def forward(self, tokens, others):
            return super().forward(tokens, **others)

    model, given = stock("flux"), arguments("flux")
    model.__class__ = Renamed
    others = {name: x for name, x in given.items() if name != "hidden_states"}
    with pytest.raises(ValueError, match="check_grid=False"):
        apply(model, f"{grid('flux')}; {LAYERS}")(given["hidden_states"], others)
    with pytest.raises(ValueError, match="check_grid=False"):
        patterned("kandinsky5", check_grid=True)(**arguments("kandinsky5"))
    apply(model, f"{grid('flux')}; {LAYERS}", check_grid=False)
    assert_close(model(given["hidden_states"], others)[0], expected("flux", given))
    with pytest.raises(ValueError, match="Set the grid"):
        apply(model, "bidirectional; grid y=2, x=6; global", check_grid=False)(given["hidden_states"], others)


@torch.no_grad()
def test_a_reference_that_the_model_joins_itself():
    model = df.Flux3Transformer2DModel(**families.FLUX, cond_in_channels=4, axes_dims_rope=(4, 4, 4, 4))
    apply(model, f"{grid('flux2')}; same(y)", text="first")
    given = {name: x for name, x in arguments("flux2").items() if name != "guidance"}
    model(**given)
    with pytest.raises(ValueError, match="24 tokens that are neither"):
        model(**given, image_cond_hidden_states=given["hidden_states"], image_cond_ids=given["img_ids"])


def test_a_reference_before_the_image():
    given = arguments("flux2_edit")
    with pytest.raises(ValueError, match="reference before the image"):
        patterned("flux2_edit")(**given | {"img_ids": given["img_ids"].roll(HEIGHT * WIDTH, 0)})


def test_coordinates_in_another_order():
    given = arguments("flux")
    with pytest.raises(ValueError, match="Set the grid"):
        patterned("flux")(**given | {"img_ids": given["img_ids"][:, [0, 2, 1]]})


@pytest.mark.parametrize("shapes", [(1, HEIGHT, WIDTH), [(1, HEIGHT, WIDTH)] * ROWS])
@torch.no_grad()
def test_shapes_without_their_lists(shapes):
    given = arguments("qwen_image") | {"img_shapes": shapes}
    assert_close(patterned("qwen_image")(**given)[0], expected("qwen_image", given))


def test_every_row_is_checked():
    given = arguments("z_image")
    given["x"][1] = given["x"][1].mT
    with pytest.raises(ValueError, match="Set the grid"):
        patterned("z_image")(**given)


@torch.no_grad()
def test_a_copy_checks_and_runs_itself():
    model, given = patterned("wan"), arguments("wan")
    doubled = copy.deepcopy(model.proj_out)
    for weight in doubled.parameters():
        weight *= 2
    replica = model._replicate_for_data_parallel()
    replica._parameters = model._parameters
    for each in (copy.copy(model), copy.deepcopy(model), replica):
        with pytest.raises(ValueError, match="Set the grid"):
            each.forward(**given | {"hidden_states": given["hidden_states"].mT})
        each._modules = each._modules | {"proj_out": doubled}
        assert_close(each(**given)[0], 2 * model(**given)[0])


@pytest.mark.parametrize("family", ["flux2_edit", "qwen_edit"])
@torch.no_grad()
def test_the_grid_may_take_in_a_reference_of_its_size(family):
    given = arguments(family) | {"hidden_states": torch.randn(ROWS, 2 * HEIGHT * WIDTH, 4)}
    if "img_shapes" in given:
        given["img_shapes"] = [[(1, HEIGHT, WIDTH)] * 2] * ROWS
    pattern = f"bidirectional; grid t=2, y={HEIGHT}, x={WIDTH}; {LAYERS}"
    assert_close(apply(stock(family), pattern)(**given)[0], masked(family, pattern, references=0)(**given)[0])


@torch.no_grad()
def test_a_key_frame_after_a_video():
    model, given = patterned("ltx2"), arguments("ltx2")
    coordinates = model.rope.prepare_video_coords(ROWS, FRAMES + 1, HEIGHT, WIDTH, "cpu")
    given |= {"video_coords": coordinates, "hidden_states": torch.randn(ROWS, coordinates.shape[2], 4)}
    assert_close(model(**given)[0], expected("ltx2", given))
    with pytest.raises(ValueError, match=f"the latents have {FRAMES + 1}×"):
        model(**given | {"num_frames": None})


def kontext_call(text, height, width):
    return arguments("kontext", text) | families.with_reference(text, height, width)


@pytest.mark.parametrize("compiled", [None, "model", "blocks"])
def test_checkpointing_over_calls_with_different_references(compiled):
    model, pattern = patterned("kontext"), f"{grid('kontext')}; {LAYERS}"
    model.enable_gradient_checkpointing()
    if compiled == "model":
        model.compile(backend="eager")
    elif compiled == "blocks":
        model.single_transformer_blocks[0].compile(backend="eager")
    loss = wanted = 0
    calls = {15: kontext_call(TEXT, 3, 5), 0: arguments("flux")}
    latents = [given["hidden_states"].requires_grad_() for given in calls.values()]
    for references, given in calls.items():
        loss += model(**given)[0].square().mean()
        wanted += masked("kontext", pattern, references)(**given)[0].square().mean()
    assert_close(torch.autograd.grad(loss, latents), torch.autograd.grad(wanted, latents))


def test_checkpointing_refuses_calls_that_it_cannot_tell_apart():
    model = patterned("kontext")
    model.enable_gradient_checkpointing()
    loss = model(**kontext_call(5, 2, 2))[0].sum() + model(**kontext_call(3, 2, 3))[0].sum()
    with pytest.raises(ValueError, match="pad the text"):
        loss.backward()


def test_b_is_refused_where_frames_are_rows():
    with pytest.raises(ValueError, match=f"has made {ROWS * FRAMES} rows"):
        patterned("latte", "same(y) | where(b == 1)")(**arguments("latte"))


@pytest.mark.not_in_sample
@torch.no_grad()
def test_a_compiled_model_reads_the_coordinates():
    compiled = torch.compile(patterned("kontext"), fullgraph=True, backend="aot_eager")
    given = arguments("kontext")
    assert_close(compiled(**given)[0], expected("kontext", given))
    given["img_ids"][: HEIGHT * WIDTH, 1:] = torch.cartesian_prod(torch.arange(WIDTH), torch.arange(HEIGHT))
    with pytest.raises(ValueError, match=f"{WIDTH} rows of {HEIGHT}"):
        compiled(**given)
