"""Arguments for any model's `forward`. Families differ in shapes, so these are guesses, the fullest first."""

import inspect

import torch

from tools.families.sizes import AUDIO_FRAMES, FRAMES_PER_MASK_ENTRY, PATCHES, PLAIN_TOKENS, VOCAB

ROWS, LENGTH, PADDING, DECODER_LENGTH = 2, 32, 5, 13


def guesses(model):
    """Yields what the arguments hold, in words, and the arguments."""
    takes = inspect.signature(model.forward).parameters
    extra = {}
    if "decoder_input_ids" in takes:
        extra["decoder_input_ids"] = _tokens(DECODER_LENGTH)
    if "qformer_input_ids" in takes:
        extra["qformer_input_ids"] = _tokens(PADDING)
    if "input_ids" in takes:
        for image in _images(model, takes) if "pixel_values" in takes else ():
            for text in _texts_around(image, model, takes):
                yield "text and images", text | image | extra
        text = _padded(_tokens(LENGTH), model) | extra
        if "mm_token_type_ids" in takes:  # with no image, they still shape the mask
            span = torch.arange(LENGTH).expand(ROWS, -1) // 8 == 1
            yield "text", text | {"mm_token_type_ids": span.long()}
        yield "text", text
    if model.main_input_name in ("input_values", "input_features"):
        for audio in _sounds(model, takes):
            yield "audio", audio | extra
    if "pixel_values" in takes and model.main_input_name == "pixel_values":
        for image in _images(model, takes):
            yield "images", image | extra


def _tokens(length):
    return torch.randint(PLAIN_TOKENS.start, PLAIN_TOKENS.stop, (ROWS, length))


def _padded(ids, model):
    """The second row is padded: on the left if the model goes on from its end."""
    mask = torch.ones_like(ids)
    on_the_left = model.can_generate() and not model.config.is_encoder_decoder
    mask[1, slice(PADDING) if on_the_left else slice(-PADDING, None)] = 0
    pad = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    return {"input_ids": ids.masked_fill(mask == 0, pad % VOCAB), "attention_mask": mask}


def _setting(config, *names, default=None):
    value = next((value for name in names if (value := getattr(config, name, None)) is not None), default)
    return value[-1] if isinstance(value, list | tuple) else value


def _images(model, takes):
    vision = getattr(model.config, "vision_config", None) or model.config
    patch = _setting(vision, "patch_size", default=16)
    side = _setting(vision, "image_size", default=PATCHES * patch)
    channels = _setting(vision, "num_channels", "in_channels", default=3)
    frames, count = _setting(vision, "temporal_patch_size", "patch_temporal", default=1), PATCHES**2
    if grid := next((name for name in ("image_grid_thw", "grid_thw") if name in takes), None):
        grids = {grid: torch.tensor([[1, PATCHES, PATCHES]] * ROWS)}
        if "image_merge_sizes" in takes:
            grids["image_merge_sizes"] = torch.full((ROWS,), 2)
        for shape in ([channels * frames * patch**2], [channels * patch**2], [channels, patch, patch]):
            yield {"pixel_values": torch.randn(ROWS * count, *shape)} | grids
    if places := next((name for name in ("image_position_ids", "pixel_position_ids") if name in takes), None):
        axis = torch.arange(2 * _setting(vision, "pooling_kernel_size", default=2))
        positions = torch.cartesian_prod(axis, axis).expand(ROWS, -1, -1)
        for size in (patch, _setting(vision, "model_patch_size", default=patch)):
            yield {"pixel_values": torch.randn(*positions.shape[:2], channels * size**2), places: positions}
    if "spatial_shapes" in takes:
        yield {
            "pixel_values": torch.randn(ROWS, count, channels * patch**2),
            "spatial_shapes": torch.full((ROWS, 2), PATCHES),
            "pixel_attention_mask": torch.ones(ROWS, count, dtype=torch.int64),
        }
    for views in ([], [1], [2], [_setting(vision, "num_frames", default=3)]):
        image = {"pixel_values": torch.randn(ROWS, *views, channels, side, side)}
        yield image
        if "image_sizes" in takes:
            yield image | {"image_sizes": torch.full((ROWS, 2), side)}
    yield {"pixel_values": torch.randn(ROWS, count, channels * patch**2)}


def _texts_around(image, model, takes):
    """Texts with a placeholder for each of an image's features."""
    token = _setting(model.config, "image_token_id", "image_token_index")
    if token is None:
        yield _padded(_tokens(LENGTH), model)
        return
    for count in _feature_counts(image, model):
        ids = _tokens(LENGTH + count)
        first = PADDING + 3
        ids[:, first : first + count] = token
        if (opening := _setting(model.config, "vision_start_token_id", "image_start_token_id")) is not None:
            ids[:, first - 1] = opening
        text = _padded(ids, model)
        for name in ("token_type_ids", "mm_token_type_ids"):
            if name in takes:
                text[name] = (ids == token).long()
        yield text


def _feature_counts(image, model):
    owner = next((part for part in model.modules() if hasattr(part, "get_image_features")), None)
    try:
        features = owner.get_image_features(**image)
        features = getattr(features, "pooler_output", features)
        count = sum(each.numel() // each.shape[-1] for each in features) // ROWS
    except Exception:
        return [PATCHES**2 // 4, PATCHES**2]
    return [count] if count <= 256 else []


def _sounds(model, takes):
    config = getattr(model.config, "encoder_config", None) or model.config
    bins = _setting(
        config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80
    )
    frames = _setting(config, "max_length", default=8 * AUDIO_FRAMES)
    waves, spectra = ([8000, 0], [1, 8000, 1]), ([bins, AUDIO_FRAMES, 1], [frames, bins, 0])
    for *shape, time in (*waves, *spectra) if model.main_input_name == "input_values" else spectra:
        sound = {model.main_input_name: torch.randn(ROWS, *shape)}
        if "attention_mask" in takes:
            length = shape[time] // FRAMES_PER_MASK_ENTRY.get(model.config.model_type, 1)
            mask = torch.ones(ROWS, length, dtype=torch.int64)
            mask[1, length * 3 // 4 :] = 0
            yield sound | {"attention_mask": mask}
        yield sound
