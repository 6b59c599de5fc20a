import diffusers as df
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor, IPAdapterAttnProcessor2_0

from attnspec.diffusers import apply
from tests.diffusers.families import HEIGHT, WIDTH
from tests.diffusers.models import arguments, grid, stock

FULL = "bidirectional; global"


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        ("local(8)", {}, "start it with `bidirectional`"),
        ("cross; global", {}, "is `cross`, but WanTransformer3DModel's layers attend within one sequence"),
        ("bidirectional; global; mixer", {}, "layer 1 is `mixer` in the pattern, but an attention layer"),
        ("bidirectional; global x3", {}, "3 layers"),
        ("bidirectional; global with sink_logits", {}, "plain attention only"),
        ("bidirectional; input width; local(width[h])", {}, r"reads \['width'\]"),
        (FULL, {"inputs": {"width": torch.ones(2)}}, "does not declare"),
        (FULL, {"blocks": ["layers"]}, r"out of \['blocks'\]"),
        (FULL, {"blocks": "blocks"}, "expected a list"),
        (FULL, {"text": "left"}, "'first', 'last'"),
        (FULL, {"check_grid": "no"}, "True or False"),
        (FULL, {"backend": "fast"}, "backend"),
    ],
)
def test_apply_raises_and_changes_nothing(pattern, options, message):
    model, given = apply(stock("wan"), f"{grid('wan')}; same(t)"), arguments("wan")
    before = model(**given)[0]
    with pytest.raises(ValueError, match=message):
        apply(model, pattern, **options)
    assert torch.equal(model(**given)[0], before)


def test_models_and_processors_that_take_no_pattern():
    with pytest.raises(TypeError, match=r"pipeline\.transformer"):
        apply(torch.nn.Linear(1, 1), FULL)
    with pytest.raises(ValueError, match="no blocks"):
        apply(df.AutoencoderKL(block_out_channels=(32,)), FULL)
    model = stock("pixart")
    model.set_attn_processor(IPAdapterAttnProcessor2_0(32, 32))
    with pytest.raises(ValueError, match="with weights"):
        apply(model, FULL)
    model.set_attn_processor(AttnProcessor())
    with pytest.raises(ValueError, match="does not call scaled_dot_product_attention"):
        apply(model, FULL)(**arguments("pixart"))


@pytest.mark.parametrize("family", ["pixart", "flux", "wan"])
def test_a_grid_of_another_size(family):
    model = apply(stock(family), f"bidirectional; grid t=2, y={HEIGHT}, x={WIDTH}; same(y)")
    with pytest.raises(ValueError, match=f"has {2 * HEIGHT * WIDTH} tokens, but"):
        model(**arguments(family))


@pytest.mark.parametrize(
    ("family", "start", "options", "message"),
    [
        ("flux", " from 6", {}, "Leave `from` out"),
        ("wan", " from 1", {}, "Leave `from` out"),
        ("flux", "", {"text": "last"}, "puts its text first"),
        ("lumina2", "", {}, "pass text="),
    ],
)
def test_text_that_is_not_where_it_is_said_to_be(family, start, options, message):
    model = apply(stock(family), f"{grid(family)}{start}; same(y)", **options)
    with pytest.raises(ValueError, match=message):
        model(**arguments(family))


def test_rows_whose_images_start_at_different_places():
    model, given = apply(stock("lumina2"), f"{grid('lumina2')}; same(y)", text="first"), arguments("lumina2")
    given["encoder_attention_mask"][1, -1] = False
    with pytest.raises(ValueError, match="padding on the grid"):
        model(**given)


def test_another_attention_backend_does_not_switch_the_pattern_off():
    model, given = apply(stock("flux"), f"{grid('flux')}; same(y)"), arguments("flux")
    before = model(**given)[0]
    with df.attention_backend("flex"):
        assert torch.equal(model(**given)[0], before)
