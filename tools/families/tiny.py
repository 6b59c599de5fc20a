"""A tiny random model of any family: its default config, with each size cut down by the name of its key."""

import dataclasses
import inspect
import re
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import transformers as tf
from transformers.models.auto import modeling_auto

from tools.families.sizes import (
    DEPTH,
    HEAD_COUNT,
    HEAD_DIM,
    LIMITS,
    PATCHES,
    PLAIN_TOKENS,
    SETTINGS,
    UNSET,
    VOCAB,
)

# A family's class is its entry in the first of these lists that has one.
HEADS = {
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT": "Vision-language models",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ": "Speech",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM": "Sequence to sequence",
    "MODEL_FOR_MASKED_LM": "Text encoders",
    "MODEL_FOR_CAUSAL_LM": "Causal language models",
    "MODEL_FOR_CTC": "Speech",
    "MODEL_FOR_TEXT_ENCODING": "Text encoders",
    "MODEL_FOR_IMAGE": "Vision encoders",
    "MODEL": "Other models, and parts of models",
}
MOST_PARAMETERS = 55_000_000
DEPTHS = r"(num|n)_(\w+_)?layers?|(\w+coder_)(num_(hidden_)?)?layers|layers|depth|num_blocks"
LAYER_NUMBERS = r".*(_layers?|_layer_ids|_idxs|_indexes|_indices)"
TOKEN_IDS = r".*_(id|ids|token_index)"


@cache
def families():
    """By model type: its kind of model and its class. A second class for causal text goes by its own name."""
    found = {}
    for head, kind in HEADS.items():
        for family, names in getattr(modeling_auto, f"{head}_MAPPING_NAMES").items():
            name = names if isinstance(names, str) else names[0]
            found.setdefault(family, (kind, name))
            if head == "MODEL_FOR_CAUSAL_LM" and found[family][1] != name:
                found[name] = kind, name
    return {name: entry for name, entry in found.items() if name != entry[1] or _is_alone(name, found)}


def _is_alone(name, found):
    return sum(entry[1] == name for entry in found.values()) == 1


@mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # a few default configs name a checkpoint
def build(family):
    kind = getattr(tf, families()[family][1])
    default = kind.config_class() if family == kind.__name__ else tf.AutoConfig.for_model(family)
    config = _shrunk(default, {}, DEPTH)
    if families()[family][0] == HEADS["MODEL_FOR_CAUSAL_LM"] and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if config.model_type == "big_bird" and config.is_decoder:
        config.attention_type = "original_full"
    with torch.device("meta"):
        count = sum(weight.numel() for weight in kind._from_config(config).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = kind._from_config(config, attn_implementation="eager", dtype=torch.float32)
    _randomize(model)
    return model.eval()


@torch.no_grad()
def _randomize(model):
    """At transformers' initial scale attention is nearly uniform, and gates that start at 0 hide it."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(module, torch.nn.Embedding):
                weight.normal_(std=0.5)
            elif weight.ndim > 1 and name != "A_log":
                inputs = weight[0].numel() if isinstance(module, torch.nn.modules.conv._ConvNd) else None
                weight.normal_(std=(inputs or weight.shape[-1]) ** -0.5)
            else:
                weight.add_(torch.randn_like(weight), alpha=1.0 if "sink" in name else 0.2)


def _shrunk(config, token_ids, depth):
    """`token_ids` holds the new number of each special token, which the parts of a config must agree on."""
    fields = {field.name for field in dataclasses.fields(config)} - {"id2label", "label2id"}
    stored = {name: config.attribute_map.get(name, name) for name in sorted(fields) if name[0] != "_"}
    old = {name: vars(config)[key] for name, key in stored.items() if key in vars(config)}
    old |= {name: value for name, value in UNSET.items() if old.get(name, 0) is None}
    depths = [value for name, value in old.items() if re.fullmatch(DEPTHS, name) and type(value) is int]
    old_depth = old.get("num_hidden_layers") or max(depths, default=0)
    per_layer = {
        name: value
        for name, value in old.items()
        if isinstance(value, list | tuple) and len(value) == old_depth and old_depth > depth
    }
    kept = _layers_of_each_kind(per_layer, old_depth, depth)
    new = {}
    for name, value in old.items():
        if isinstance(value, tf.PreTrainedConfig):
            new[name] = _shrunk(value, token_ids, 2 if re.search("vision|audio", name) else depth)
        elif re.fullmatch(TOKEN_IDS, name) and not re.search("layer|position", name):
            new[name] = _token_id(name, value, token_ids)
        elif re.fullmatch(DEPTHS, name) and type(value) is int and "shared" not in name and value:
            new[name] = len(kept) if value == old_depth else min(value, _limit(name, depth))
        elif name in per_layer and list(value) == list(range(old_depth)):
            new[name] = type(value)(range(len(kept)))
        elif name in per_layer:
            new[name] = type(value)(_limited(name, value[number]) for number in kept)
        elif re.fullmatch(LAYER_NUMBERS, name) and _are_integers(value):
            new[name] = type(value)(sorted({min(number, 1) for number in value}))
        else:
            new[name] = _limited(name, value)
    _keep_related_sizes(config, old, new)
    return type(config)(**new | SETTINGS.get(config.model_type, {}))


def _keep_related_sizes(config, old, new):
    for name in ("num_key_value_heads", "swa_num_key_value_heads"):
        if type(old.get(name)) is int and old[name] < old.get("num_attention_heads", 0):
            new[name] = min(old[name], HEAD_COUNT // 2)
    if type(old.get("image_size")) is int and type(old.get("patch_size")) is int and "depths" not in old:
        new["image_size"] = PATCHES * old["patch_size"]
    if "qk_rope_head_dim" in old and old.get("head_dim") == old["qk_rope_head_dim"]:
        new["head_dim"] = new["qk_rope_head_dim"]
    rope = new.get("rope_parameters") or {}
    if "rope_theta" in rope and "vocab_size" in new and _has_rotary_axes(config):
        pairs = int(new.get("qk_rope_head_dim", HEAD_DIM) * rope.get("partial_rotary_factor", 1)) // 2
        new["rope_parameters"] = rope | {"mrope_section": [pairs // 4, pairs // 4, pairs - pairs // 4 * 2]}


def _has_rotary_axes(config):
    code = Path(inspect.getfile(type(config))).parent.glob("modeling_*.py")
    return any("mrope_section" in path.read_text() for path in code)


def _layers_of_each_kind(per_layer, old_depth, depth):
    """The numbers of the layers to keep: the first of each kind, the last layer, and more up to the depth."""
    names = [values for values in per_layer.values() if len(set(map(str, values))) <= DEPTH]
    kinds = [str([values[number] for values in names]) for number in range(old_depth)]
    kept = {kinds.index(kind) for kind in kinds}
    for number in reversed(range(old_depth)):
        if len(kept) < depth and (number == old_depth - 1 or kinds[number] != kinds[-1]):
            kept.add(number)
    spare = [number for number in range(old_depth) if number not in kept]
    return sorted([*kept, *spare[: max(depth - len(kept), 0)]])


def _limit(name, otherwise):
    return next((limit for names, limit in LIMITS.items() if re.fullmatch(names, name)), otherwise)


def _limited(name, value):
    if _are_integers(value):
        return type(value)(_limited(name, each) for each in value)
    return min(value, _limit(name, value)) if type(value) is int else value


def _token_id(name, value, token_ids):
    if _are_integers(value):
        return type(value)(_token_id(name, each, token_ids) for each in value)
    if value is None and re.match("image_token|decoder_start", name):
        return token_ids.setdefault(name, VOCAB - 1 - len(token_ids))
    if type(value) is not int or value < PLAIN_TOKENS.start:
        return value
    return token_ids.setdefault(value, VOCAB - 1 - len(token_ids))


def _are_integers(value):
    return isinstance(value, list | tuple) and all(type(each) is int for each in value)
