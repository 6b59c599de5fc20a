"""Tiny random transformers, their arguments, and the stock model under a dense mask."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from unittest import mock

import diffusers as df
import torch

import attnspec

ROWS, FRAMES, HEIGHT, WIDTH, TEXT = 2, 3, 4, 6, 5  # in tokens
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
SIZES = HEADS | {"num_layers": 2, "in_channels": 4}
FLUX = SIZES | {"num_single_layers": 1, "joint_attention_dim": 32}


@dataclass(frozen=True)
class Family:
    build: Callable
    arguments: Callable  # from the length of the text
    text: str | None = None  # the side of the image on which self-attention has the text
    frames: int = 1
    options: dict = field(default_factory=dict)  # for `apply`
    # The modules of self-attention. The group is the name of their block.
    modules: str = r"((?:\w*transformer_)?blocks\.\d+)\.attn1?"


def _image():
    return {"hidden_states": torch.randn(ROWS, 4, 2 * HEIGHT, 2 * WIDTH), "timestep": torch.tensor([3, 700])}


def _video():
    return _image() | {"hidden_states": torch.randn(ROWS, 4, FRAMES, 2 * HEIGHT, 2 * WIDTH)}


def _flat(frames=1):
    return {"hidden_states": torch.randn(ROWS, frames * HEIGHT * WIDTH, 4), "timestep": torch.rand(ROWS)}


def _text(length, mask=None, hidden=2):
    text = {"encoder_hidden_states": torch.randn(ROWS, length, 32)}
    if mask:
        text[mask] = torch.arange(length) < torch.tensor([[length], [length - hidden]])
    return text


def _pooled():
    return {"pooled_projections": torch.randn(ROWS, 8)}


def _coordinates(length, *more_axes):
    axes = [torch.arange(size) for size in (1, HEIGHT, WIDTH, *more_axes)]
    return {"img_ids": torch.cartesian_prod(*axes).float(), "txt_ids": torch.zeros(length, len(axes))}


def _chroma_mask(length):
    mask = torch.ones(ROWS, length + HEIGHT * WIDTH)
    mask[1, length - 2 : length] = 0
    return {"attention_mask": mask}


FAMILIES = {
    "dit": Family(
        lambda: df.DiTTransformer2DModel(**SIZES, sample_size=8, num_embeds_ada_norm=4),
        lambda length: {
            "hidden_states": torch.randn(ROWS, 4, 2 * HEIGHT, 2 * HEIGHT),
            "timestep": torch.tensor([3, 700]),
            "class_labels": torch.tensor([0, 3]),
        },
    ),
    "pixart": Family(
        lambda: df.PixArtTransformer2DModel(**SIZES, sample_size=8, cross_attention_dim=32),
        lambda length: _image() | _text(length, "encoder_attention_mask"),
    ),
    "sd3.5": Family(
        lambda: df.SD3Transformer2DModel(
            **SIZES,
            joint_attention_dim=32,
            caption_projection_dim=32,
            pooled_projection_dim=8,
            pos_embed_max_size=8,
            dual_attention_layers=(0,),
            qk_norm="rms_norm",
        ),
        lambda length: _image() | _text(length) | _pooled(),
        text="last",
        modules=r"(transformer_blocks\.\d+)\.attn2?",
    ),
    "flux": Family(
        lambda: df.FluxTransformer2DModel(**FLUX, pooled_projection_dim=8, axes_dims_rope=(4, 6, 6)),
        lambda length: _flat() | _text(length) | _pooled() | _coordinates(length),
        text="first",
    ),
    "flux2": Family(
        lambda: df.Flux2Transformer2DModel(**FLUX, axes_dims_rope=(4, 4, 4, 4)),
        lambda length: _flat() | _text(length) | _coordinates(length, 1) | {"guidance": torch.ones(ROWS)},
        text="first",
    ),
    "chroma": Family(
        lambda: df.ChromaTransformer2DModel(
            **FLUX, axes_dims_rope=(4, 6, 6), approximator_hidden_dim=16, approximator_layers=1
        ),
        lambda length: _flat() | _text(length) | _coordinates(length) | _chroma_mask(length),
        text="first",
    ),
    "qwen_image": Family(
        lambda: df.QwenImageTransformer2DModel(**SIZES, joint_attention_dim=32, axes_dims_rope=(4, 6, 6)),
        lambda length: (
            _flat()
            | _text(length, "encoder_hidden_states_mask")
            | {"img_shapes": [[(1, HEIGHT, WIDTH)]] * ROWS}
        ),
        text="first",
    ),
    "cogview4": Family(
        lambda: df.CogView4Transformer2DModel(**SIZES, text_embed_dim=32, time_embed_dim=8, condition_dim=8),
        lambda length: (
            _image()
            | _text(length, "attention_mask")
            | dict.fromkeys(("original_size", "target_size", "crop_coords"), torch.ones(ROWS, 2))
        ),
        text="first",
    ),
    "lumina2": Family(
        lambda: df.Lumina2Transformer2DModel(
            in_channels=4,
            hidden_size=32,
            num_layers=2,
            num_refiner_layers=1,
            num_attention_heads=2,
            num_kv_heads=1,
            multiple_of=8,
            axes_dim_rope=(4, 6, 6),
            cap_feat_dim=32,
        ),
        lambda length: _image() | _text(length, "encoder_attention_mask", hidden=0),
        text="first",
        options={"text": "first"},
        modules=r"(layers\.\d+)\.attn",
    ),
    "wan": Family(
        lambda: df.WanTransformer3DModel(**SIZES, text_dim=32, ffn_dim=32, rope_max_seq_len=8),
        lambda length: _video() | _text(length),
        frames=FRAMES,
    ),
    "ltx": Family(
        lambda: df.LTXVideoTransformer3DModel(**SIZES, cross_attention_dim=32, caption_channels=32),
        lambda length: (
            _flat(FRAMES)
            | _text(length, "encoder_attention_mask")
            | {"num_frames": FRAMES, "height": HEIGHT, "width": WIDTH}
        ),
        frames=FRAMES,
    ),
    "cogvideox": Family(
        lambda: df.CogVideoXTransformer3DModel(
            **SIZES, text_embed_dim=32, time_embed_dim=8, use_rotary_positional_embeddings=True
        ),
        lambda length: (
            _video()
            | _text(length)
            | {"hidden_states": torch.randn(ROWS, FRAMES, 4, 2 * HEIGHT, 2 * WIDTH)}
            | {"image_rotary_emb": tuple(torch.randn(2, FRAMES * HEIGHT * WIDTH, 16))}
        ),
        text="first",
        frames=FRAMES,
    ),
    "hunyuan_video": Family(
        lambda: df.HunyuanVideoTransformer3DModel(
            **SIZES,
            num_single_layers=1,
            num_refiner_layers=1,
            text_embed_dim=32,
            pooled_projection_dim=8,
            rope_axes_dim=(4, 6, 6),
        ),
        lambda length: (
            _video() | _text(length, "encoder_attention_mask") | _pooled() | {"guidance": torch.ones(ROWS)}
        ),
        text="last",
        frames=FRAMES,
    ),
    "mochi": Family(
        lambda: df.MochiTransformer3DModel(**SIZES, pooled_projection_dim=16, text_embed_dim=32),
        lambda length: _video() | _text(length, "encoder_attention_mask"),
        text="last",
        frames=FRAMES,
    ),
}


@cache
def _built(family):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = FAMILIES[family].build()
        for weight in model.parameters():  # gates that start at 0 would hide the attention
            weight.normal_(std=weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5)
    return model.eval()


def stock(family):
    return copy.deepcopy(_built(family))


def arguments(family, text=TEXT):
    return FAMILIES[family].arguments(text) | {"return_dict": False}


def shape(family):
    return FAMILIES[family].frames, HEIGHT, HEIGHT if family == "dit" else WIDTH


def grid(family):
    return "bidirectional; grid t={}, y={}, x={}".format(*shape(family))


def masked(family, pattern):
    """The stock model, whose self-attention gets a dense mask. The pattern has its grid from position 0."""
    model, layers = stock(family), attnspec.parse(pattern)
    sdpa, size = torch.nn.functional.scaled_dot_product_attention, layers[0].grid.end

    def attend(layer, query, key, value, attn_mask=None, **others):
        seen = torch.from_numpy(attnspec.mask(layer, query.shape[2], head=0))
        if FAMILIES[family].text == "first":
            order = [*range(size, len(seen)), *range(size)]
            seen = seen[order][:, order]
        if attn_mask is None or attn_mask.dtype == torch.bool:
            mask = seen if attn_mask is None else seen & attn_mask
        else:
            mask = torch.where(seen, attn_mask, -torch.inf)
        return sdpa(query, key, value, attn_mask=mask, **others)

    blocks = []
    for name, module in model.named_modules():
        if match := re.fullmatch(FAMILIES[family].modules, name):
            blocks = list(dict.fromkeys([*blocks, match[1]]))
            patch = mock.patch(
                "torch.nn.functional.scaled_dot_product_attention",
                partial(attend, layers[(len(blocks) - 1) % len(layers)]),
            )
            module.processor = _run_under(module.processor, patch)
    return model


def _run_under(processor, patch):
    kind = type(processor)
    processor = copy.copy(processor)
    processor.__class__ = type("Masked", (kind,), {"__call__": patch(kind.__call__)})
    return processor
