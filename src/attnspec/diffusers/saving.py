"""Makes diffusers save, load and copy a model's pattern.

diffusers has no hooks for that, so `install` wraps its methods. Without a pattern, each does what it did.
The pattern goes into the model's config.json, in this lasting format:

    "attnspec": {"pattern": TEXT, "blocks": ["blocks"], "text": null, "check_grid": true, "inputs": null, …}

These are the arguments of `patch.apply`; `text` is the side of the image on which the text tokens lie.
`inputs` is a safetensors file in base64, so that it goes wherever the config does.

Someone who loads the model without attnspec must not silently get dense attention. diffusers only warns of a
key that it does not know, but it refuses an unknown quantization, and prints its name. So the config names a
quantization that says what to import. That is the **guard**; the true quantization waits in our entry.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from attnspec.compiler.layout import Layout
from attnspec.diffusers import compat, patch
from attnspec.extras import require_members

MAX_INPUT_BYTES = 256 * 2**20

_ENTRY = "attnspec"
_QUANTIZATION = "quantization_config"
_NOTICE = "this model has an attention pattern: `import attnspec.diffusers` before loading it"
_GUARD = {"quant_method": _NOTICE}
_FIELDS = {"pattern": str, "blocks": list, "text": str | None, "check_grid": bool, "inputs": str | None}

Json = dict[str, Any]


def install() -> None:
    """Wraps diffusers' methods. Each wrapper below gets the original method first."""
    compat.SAVE_CONFIG.wrap(_save_config)
    compat.LOAD_CONFIG.wrap(_load_config)
    compat.BUILD_MODEL.wrap(_build_model)
    compat.UNPICKLE_MODEL.wrap(_unpickle_model)
    compat.REPLICATE_MODEL.wrap(_replicate_model)


def _save_config(original: Callable[..., None], owner: Any, json_file_path: str) -> None:
    """Writes a config. `owner` is a model, or anything else that has one, such as a scheduler."""
    model_patch = patch.find(owner)
    if model_patch is None:
        original(owner, json_file_path)
        return
    require_members("saving a pattern", compat.LOAD_CONFIG, compat.BUILD_MODEL)
    config = json.loads(owner.to_json_string())
    config[_ENTRY] = _make_entry(model_patch) | {_QUANTIZATION: config.get(_QUANTIZATION)}
    config[_QUANTIZATION] = _GUARD
    Path(json_file_path).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _load_config(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    _lift_guard(_without_extras(result))
    return result


def _build_model(
    original: Callable[..., Any], model_class: type, /, config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Builds a model from a config, and applies the pattern that is stored there, if any."""
    if not isinstance(config, dict) or _ENTRY not in config:
        return original(model_class, config, *args, **kwargs)
    config = dict(config)
    _lift_guard(config)
    entry = config.pop(_ENTRY)
    result = original(model_class, config, *args, **kwargs)
    _apply_entry(_without_extras(result), _checked(entry))
    return result


def _unpickle_model(original: Callable[..., None], model: nn.Module, state: dict[str, Any]) -> None:
    original(model, state)
    patch.restore(model)


def _replicate_model(original: Callable[..., nn.Module], model: nn.Module) -> nn.Module:
    replica = original(model)
    patch.restore(replica)
    return replica


def _without_extras(result: Any) -> Any:
    """Returns a method's main result. Asked for more, such as unused keywords, diffusers gives a tuple."""
    return result[0] if isinstance(result, tuple) else result


def _make_entry(model_patch: patch.ModelPatch) -> Json:
    """Returns the arguments of `apply` that would make this pattern again, as plain data."""
    layers = model_patch.layers
    # A layer's name is like "blocks.3.attn1". A block's modules all have the same layer of the pattern.
    by_block = {tuple(layer.name.split(".")[:2]): layer.plain.layer for layer in layers}
    inputs = {name: torch.as_tensor(value) for layer in layers for name, value in layer.inputs.items()}
    return {
        "notice": _NOTICE,  # `from_config` reads no quantization, but prints this entry
        "pattern": str(Layout(tuple(by_block.values()))),
        "blocks": list(dict.fromkeys(list_name for list_name, _ in by_block)),
        "text": layers[0].order.given,
        "check_grid": model_patch.check_grid,
        "inputs": _encode(inputs),
    }


def _apply_entry(model: nn.Module, entry: Json) -> None:
    compat.require_for_patterns()  # here, so that its error is not blamed on the entry
    try:
        inputs = None
        if entry["inputs"]:
            inputs = safetensors.torch.load(base64.b64decode(entry["inputs"], validate=True))
        options = {name: entry[name] for name in ("blocks", "text", "check_grid")}
        patch.apply(model, entry["pattern"], inputs=inputs, **options)
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(f'the stored "{_ENTRY}" pattern is damaged, or does not fit: {error}') from None


def _lift_guard(config: Json) -> None:
    """Gives a stored config its true quantization back, in place."""
    if _ENTRY in config and config.get(_QUANTIZATION) == _GUARD:
        require_members("loading a pattern", compat.BUILD_MODEL)
        del config[_QUANTIZATION]
        quantization = _checked(config[_ENTRY])[_QUANTIZATION]
        if quantization is not None:
            config[_QUANTIZATION] = quantization


def _checked(entry: object) -> Json:
    """Returns the entry, or raises unless it has just the fields of the format, with their types."""
    if (
        not isinstance(entry, dict)
        or entry.keys() != {*_FIELDS, "notice", _QUANTIZATION}
        or not all(isinstance(entry[name], kind) for name, kind in _FIELDS.items())
    ):
        raise ValueError(
            f'the stored "{_ENTRY}" entry is damaged, or from a later release: got {entry!r:.200}'
        )
    return entry


def _encode(inputs: Mapping[str, Tensor]) -> str | None:
    """Returns the inputs as a safetensors file in base64, or None if there are none."""
    if not inputs:
        return None
    size = sum(tensor.nbytes for tensor in inputs.values())
    if size > MAX_INPUT_BYTES:
        raise ValueError(
            f"the pattern's inputs take {size:,} bytes, and a config stores at most {MAX_INPUT_BYTES:,}: "
            "call attnspec.diffusers.remove before saving, and `apply` after loading"
        )
    # safetensors refuses views, and tensors that share memory.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in inputs.items()}
    return base64.b64encode(safetensors.torch.save(copies)).decode()
