"""The families that are tested: how to build each one small, and the arguments that it takes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import diffusers as df
import torch

ROWS, FRAMES, HEIGHT, WIDTH, TEXT = 2, 3, 4, 6, 5  # in tokens
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
SIZES = HEADS | {"num_layers": 2, "in_channels": 4}
FLUX = SIZES | {"num_single_layers": 1, "joint_attention_dim": 32}
WAN = SIZES | {"text_dim": 32, "ffn_dim": 32, "rope_max_seq_len": 16}
VIDEO_SIZE = {"num_frames": FRAMES, "height": HEIGHT, "width": WIDTH}


@dataclass(frozen=True)
class Family:
    build: Callable
    arguments: Callable  # from the length of the text
    text: str | None = None  # the side of the image on which self-attention has the text
    frames: int = 1
    options: dict = field(default_factory=dict)  # for `apply`
    references: int = 0  # the tokens that follow the image's in the latents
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


def with_reference(length, height=3, width=5, more_axes=()):
    """The latents and coordinates of an image that a reference image follows, as in Flux Kontext."""
    given = _coordinates(length, *more_axes)
    axes = [torch.arange(size) for size in (height, width, *more_axes)]
    given["img_ids"] = torch.cat([given["img_ids"], torch.cartesian_prod(torch.tensor([1]), *axes)])
    return given | _flat() | {"hidden_states": torch.randn(ROWS, len(given["img_ids"]), 4)}


def _audio(length):
    return {
        "audio_hidden_states": torch.randn(ROWS, 9, 4),
        "audio_encoder_hidden_states": torch.randn(ROWS, length, 32),
        "audio_num_frames": 9,
    }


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
            out_channels=4,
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
        lambda: df.WanTransformer3DModel(**WAN),
        lambda length: _video() | _text(length),
        frames=FRAMES,
    ),
    "ltx": Family(
        lambda: df.LTXVideoTransformer3DModel(**SIZES, cross_attention_dim=32, caption_channels=32),
        lambda length: _flat(FRAMES) | _text(length, "encoder_attention_mask") | VIDEO_SIZE,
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
    "ltx2": Family(
        lambda: df.LTX2VideoTransformer3DModel(
            **SIZES | {"attention_head_dim": 12},
            out_channels=4,
            cross_attention_dim=24,
            audio_in_channels=4,
            audio_out_channels=4,
            audio_num_attention_heads=2,
            audio_attention_head_dim=8,
            audio_cross_attention_dim=16,
            caption_channels=32,
            perturbed_attn=True,
        ),
        lambda length: _flat(FRAMES) | _text(length) | _audio(length) | VIDEO_SIZE,
        frames=FRAMES,
    ),
    "auraflow": Family(
        lambda: df.AuraFlowTransformer2DModel(
            **HEADS,
            num_mmdit_layers=1,
            num_single_dit_layers=1,
            joint_attention_dim=32,
            caption_projection_dim=32,
            pos_embed_max_size=64,
        ),
        lambda length: _image() | _text(length),
        text="first",
        modules=r"(\w+_blocks\.\d+)\.attn",
    ),
    "cogview3": Family(
        lambda: df.CogView3PlusTransformer2DModel(
            **SIZES, text_embed_dim=32, time_embed_dim=8, condition_dim=8, pos_embed_max_size=8
        ),
        lambda length: (
            _image()
            | _text(length)
            | dict.fromkeys(("original_size", "target_size", "crop_coords"), torch.ones(ROWS, 2))
        ),
        text="first",
    ),
    "longcat": Family(
        lambda: df.LongCatImageTransformer2DModel(**FLUX, pooled_projection_dim=8, axes_dims_rope=(4, 6, 6)),
        lambda length: _flat() | _text(length) | _coordinates(length),
        text="first",
    ),
    "ovis": Family(
        lambda: df.OvisImageTransformer2DModel(**FLUX, axes_dims_rope=(4, 6, 6)),
        lambda length: _flat() | _text(length) | _coordinates(length),
        text="first",
    ),
    "bria": Family(
        lambda: df.BriaTransformer2DModel(**FLUX, axes_dims_rope=(4, 6, 6)),
        lambda length: _flat() | _text(length) | _coordinates(length),
        text="first",
    ),
    "krea2": Family(
        lambda: df.Krea2Transformer2DModel(
            **SIZES,
            num_key_value_heads=1,
            intermediate_size=32,
            text_hidden_dim=32,
            num_text_layers=2,
            text_num_attention_heads=2,
            text_num_key_value_heads=2,
            text_intermediate_size=32,
            axes_dims_rope=(4, 6, 6),
        ),
        lambda length: (
            _flat()
            | _text(length, "encoder_attention_mask")
            | {"encoder_hidden_states": torch.randn(ROWS, length, 2, 32)}
            | {"position_ids": torch.cat([*reversed(_coordinates(length).values())])}
        ),
        text="first",
        options={"text": "first"},
    ),
    "z_image": Family(
        lambda: df.ZImageTransformer2DModel(
            in_channels=4,
            dim=32,
            n_layers=2,
            n_refiner_layers=1,
            n_heads=2,
            n_kv_heads=2,
            cap_feat_dim=32,
            axes_dims=[4, 6, 6],
            axes_lens=[64, 32, 32],
        ),
        lambda length: {
            "x": list(torch.randn(ROWS, 4, 1, 2 * HEIGHT, 2 * WIDTH)),
            "t": torch.rand(ROWS),
            "cap_feats": list(torch.randn(ROWS, length, 32)),
        },
        text="last",
        options={"text": "last"},
        modules=r"(layers\.\d+)\.attention",
    ),
    "ernie": Family(
        lambda: df.ErnieImageTransformer2DModel(
            hidden_size=32,
            num_attention_heads=2,
            num_layers=2,
            ffn_hidden_size=32,
            in_channels=4,
            out_channels=4,
            patch_size=2,
            text_in_dim=32,
            rope_axes_dim=(4, 6, 6),
        ),
        lambda length: (
            _image() | {"text_bth": torch.randn(ROWS, length, 32), "text_lens": torch.tensor([length, 2])}
        ),
        text="last",
        options={"text": "last"},
        modules=r"(layers\.\d+)\.self_attention",
    ),
    "hunyuan_image": Family(
        lambda: df.HunyuanImageTransformer2DModel(
            **SIZES,
            num_single_layers=1,
            num_refiner_layers=1,
            patch_size=(2, 2),
            text_embed_dim=32,
            rope_axes_dim=(8, 8),
        ),
        lambda length: _image() | _text(length, "encoder_attention_mask") | {"timestep": torch.rand(ROWS)},
        text="last",
    ),
    "latte": Family(  # its blocks get one frame at a time
        lambda: df.LatteTransformer3DModel(
            **SIZES,
            out_channels=4,
            cross_attention_dim=32,
            sample_size=8,
            patch_size=2,
            norm_type="ada_norm_single",
            caption_channels=32,
            video_length=FRAMES,
        ),
        lambda length: _video() | _text(length),
        modules=r"(transformer_blocks\.\d+)\.attn1",
    ),
    "cosmos": Family(
        lambda: df.CosmosTransformer3DModel(
            **SIZES, text_embed_dim=32, adaln_lora_dim=8, max_size=(8, 32, 32), concat_padding_mask=False
        ),
        lambda length: _video() | _text(length),
        frames=FRAMES,
    ),
    "easyanimate": Family(
        lambda: df.EasyAnimateTransformer3DModel(
            **SIZES, out_channels=4, patch_size=2, mmdit_layers=2, time_embed_dim=8, text_embed_dim=32
        ),
        lambda length: _video() | _text(length),
        text="first",
        frames=FRAMES,
    ),
    "motif": Family(
        lambda: df.MotifVideoTransformer3DModel(
            **SIZES, num_single_layers=1, text_embed_dim=32, rope_axes_dim=(4, 6, 6)
        ),
        lambda length: _video() | _text(length, "encoder_attention_mask"),
        text="last",
        frames=FRAMES,
    ),
    "skyreels": Family(
        lambda: df.SkyReelsV2Transformer3DModel(**WAN), lambda length: _video() | _text(length), frames=FRAMES
    ),
    "chronoedit": Family(
        lambda: df.ChronoEditTransformer3DModel(**WAN), lambda length: _video() | _text(length), frames=FRAMES
    ),
    "lumina_next": Family(
        lambda: df.LuminaNextDiT2DModel(
            hidden_size=32,
            num_layers=2,
            num_attention_heads=2,
            num_kv_heads=2,
            multiple_of=8,
            cross_attention_dim=32,
        ),
        lambda length: (
            _image()
            | _text(length, "encoder_mask")
            | {"image_rotary_emb": torch.randn(8, 8, 8, dtype=torch.cfloat), "cross_attention_kwargs": {}}
        ),
        modules=r"(layers\.\d+)\.attn1",
    ),
    "hunyuan_video15": Family(
        lambda: df.HunyuanVideo15Transformer3DModel(
            **SIZES,
            num_refiner_layers=1,
            patch_size=2,
            text_embed_dim=32,
            text_embed_2_dim=8,
            image_embed_dim=8,
            rope_axes_dim=(4, 6, 6),
        ),
        lambda length: (
            _video()
            | _text(length, "encoder_attention_mask")
            | {"timestep": torch.rand(ROWS), "image_embeds": torch.randn(ROWS, 2, 8)}
            | {
                "encoder_hidden_states_2": torch.randn(ROWS, 3, 8),
                "encoder_attention_mask_2": torch.ones(ROWS, 3),
            }
        ),
        text="last",
        frames=FRAMES,
    ),
    "kandinsky5": Family(  # its latents have their channels last
        lambda: df.Kandinsky5Transformer3DModel(
            in_text_dim=32,
            in_text_dim2=8,
            time_dim=8,
            model_dim=32,
            ff_dim=32,
            num_text_blocks=1,
            num_visual_blocks=2,
            axes_dims=(4, 6, 6),
        ),
        lambda length: (
            _video()
            | _text(length)
            | _pooled()
            | {"hidden_states": torch.randn(ROWS, FRAMES, 2 * HEIGHT, 2 * WIDTH, 4)}
            | {"visual_rope_pos": [torch.arange(size) for size in (FRAMES, HEIGHT, WIDTH)]}
            | {"text_rope_pos": torch.arange(length)}
        ),
        frames=FRAMES,
        options={"check_grid": False},
        modules=r"(visual_transformer_blocks\.\d+)\.self_attention",
    ),
}
FAMILIES["kontext"] = replace(
    FAMILIES["flux"],
    arguments=lambda length: with_reference(length) | _text(length) | _pooled(),
    references=15,
)
FAMILIES["flux2_edit"] = replace(
    FAMILIES["flux2"],
    arguments=lambda length: (
        with_reference(length, HEIGHT, WIDTH, (1,)) | _text(length) | {"guidance": torch.ones(ROWS)}
    ),
    references=HEIGHT * WIDTH,
)
FAMILIES["qwen_edit"] = replace(
    FAMILIES["qwen_image"],
    arguments=lambda length: (
        _flat()
        | _text(length, "encoder_hidden_states_mask")
        | {"hidden_states": torch.randn(ROWS, HEIGHT * WIDTH + 15, 4)}
        | {"img_shapes": [[(1, HEIGHT, WIDTH), (1, 3, 5)]] * ROWS}
    ),
    references=15,
)
