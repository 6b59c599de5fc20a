"""The pattern in a model's config.json. This is a lasting format.

    "attnspec": {"pattern": TEXT, "blocks": ["blocks"], "text": null, "check_grid": true, "inputs": null, …}

`inputs` is a safetensors file in base64, so that it goes wherever the config does. diffusers only warns of a
key that it does not know, but refuses a quantization that it does not know, and prints its name. So the
config names one that says what to import, and the model's true quantization waits in the entry.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from attnspec.compiler.layout import Layout
from attnspec.diffusers import patch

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
