"""Makes diffusers save, load and copy a model's pattern.

It has no hooks for that, so its methods are wrapped. Without a pattern, each does what it did.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from diffusers import ConfigMixin, ModelMixin
from torch import Tensor, nn

from attnspec.compiler.layout import Layout
from attnspec.diffusers import patch
from attnspec.extras import wrap

NAME = "attnspec"
MAX_INPUT_BYTES = 256 * 2**20

_QUANTIZATION = "quantization_config"
_NOTICE = "this model has an attention pattern: `import attnspec.diffusers` before loading it"
_FIELDS = {"pattern": str, "blocks": list, "text": str | None, "check_grid": bool, "inputs": str | None}


def with_pattern(config: Mapping[str, Any], model_patch: patch.Patch) -> dict[str, Any]:
    """Returns the config as it is stored."""
    layers = model_patch.layers
    by_block = {tuple(layer.name.split(".")[:2]): layer.plain.layer for layer in layers}
    entry = {
        "notice": _NOTICE,  # `from_config` reads no quantization, but prints this entry
        "pattern": str(Layout(tuple(by_block.values()))),
        "blocks": list(dict.fromkeys(list_name for list_name, _ in by_block)),
        "text": layers[0].order.given,
        "check_grid": model_patch.check_grid,
        "inputs": _encode({name: torch.as_tensor(x) for layer in layers for name, x in layer.inputs.items()}),
        _QUANTIZATION: config.get(_QUANTIZATION),
    }
    return {**config, NAME: entry, _QUANTIZATION: {"quant_method": _NOTICE}}


def lift_guard(config: dict[str, Any]) -> None:
    """Gives a stored config its true quantization back, in place."""
    if NAME in config and config.get(_QUANTIZATION) == {"quant_method": _NOTICE}:
        del config[_QUANTIZATION]
        if (quantization := _checked(config[NAME]).get(_QUANTIZATION)) is not None:
            config[_QUANTIZATION] = quantization


def apply_stored(model: nn.Module, entry: object) -> None:
    stored = _checked(entry)
    try:
        inputs = stored["inputs"] and safetensors.torch.load(
            base64.b64decode(stored["inputs"], validate=True)
        )
        options = {name: stored[name] for name in ("blocks", "text", "check_grid")}
        patch.apply(model, stored["pattern"], inputs=inputs or None, **options)
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(f'the stored "{NAME}" pattern is damaged, or does not fit: {error}') from None


def _checked(entry: object) -> dict[str, Any]:
    if (
        not isinstance(entry, dict)
        or entry.keys() != {*_FIELDS, "notice", _QUANTIZATION}
        or not all(isinstance(entry[name], kind) for name, kind in _FIELDS.items())
    ):
        raise ValueError(f'the stored "{NAME}" entry is damaged, or from a later release: got {entry!r:.200}')
    return entry


def _encode(inputs: Mapping[str, Tensor]) -> str | None:
    if not inputs:
        return None
    size = sum(x.nbytes for x in inputs.values())
    if size > MAX_INPUT_BYTES:
        raise ValueError(
            f"the pattern's inputs take {size:,} bytes, and a config stores at most {MAX_INPUT_BYTES:,}: "
            "call attnspec.diffusers.remove before saving, and `apply` after loading"
        )
    # safetensors refuses views, and tensors that share memory.
    copies = {name: x.detach().cpu().contiguous().clone() for name, x in inputs.items()}
    return base64.b64encode(safetensors.torch.save(copies)).decode()


def install() -> None:
    wrap(ConfigMixin, "to_json_file", _save_config)
    wrap(ConfigMixin, "load_config", _load_config)
    wrap(ConfigMixin, "from_config", _build_model)
    wrap(ModelMixin, "__setstate__", _unpickle_model)
    wrap(ModelMixin, "_replicate_for_data_parallel", _replicate_model)


def _save_config(original: Callable[..., None], owner: Any, json_file_path: str) -> None:
    model_patch = patch.find(owner)
    if model_patch is None:
        original(owner, json_file_path)
        return
    config = with_pattern(json.loads(owner.to_json_string()), model_patch)
    Path(json_file_path).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _load_config(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    lift_guard(result[0] if isinstance(result, tuple) else result)
    return result


def _build_model(
    original: Callable[..., Any], kind: Any, /, config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(config, dict) or NAME not in config:
        return original(kind, config, *args, **kwargs)
    config = dict(config)
    lift_guard(config)
    entry = config.pop(NAME)
    result = original(kind, config, *args, **kwargs)
    apply_stored(result[0] if isinstance(result, tuple) else result, entry)
    return result


def _unpickle_model(original: Callable[..., None], model: Any, state: dict[str, Any]) -> None:
    original(model, state)
    patch.restore(model)


def _replicate_model(original: Callable[..., Any], model: Any) -> Any:
    replica = original(model)
    patch.restore(replica)
    return replica
