"""Makes diffusers save, load and copy a model's pattern.

It has no hooks for that, so its methods are wrapped. Without a pattern, each does what it did.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from diffusers import ConfigMixin, ModelMixin

from attnspec.diffusers import checkpoint, patch
from attnspec.extras import wrap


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
    config = checkpoint.with_pattern(json.loads(owner.to_json_string()), model_patch)
    Path(json_file_path).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _load_config(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    checkpoint.lift_guard(result[0] if isinstance(result, tuple) else result)
    return result


def _build_model(
    original: Callable[..., Any], kind: Any, /, config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(config, dict) or checkpoint.NAME not in config:
        return original(kind, config, *args, **kwargs)
    config = dict(config)
    checkpoint.lift_guard(config)
    entry = config.pop(checkpoint.NAME)
    result = original(kind, config, *args, **kwargs)
    checkpoint.apply_stored(result[0] if isinstance(result, tuple) else result, entry)
    return result


def _unpickle_model(original: Callable[..., None], model: Any, state: dict[str, Any]) -> None:
    original(model, state)
    patch.restore(model)


def _replicate_model(original: Callable[..., Any], model: Any) -> Any:
    replica = original(model)
    patch.restore(replica)
    return replica
