"""Makes transformers and PEFT save and load a model's pattern.

Each function here wraps one of their methods. Without a pattern, that method does what it did.
"""

from __future__ import annotations

import inspect
import json
import sys
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from attnspec.extras import after_import, wrap
from attnspec.hf import checkpoint, discover, patch
from attnspec.hf.checkpoint import ADVICE, NAME, Stored

_ADAPTER_CONFIG = "adapter_config.json"
# PEFT drops a key that it does not know, but fails on a task that it does not know, and prints it. So the
# advice takes the task's place, and the task moves to this key.
_TASK = f"{NAME}_task_type"
_TYPE_PREFIX = f"{NAME}:"  # release 0.2 marked an adapter's `peft_type` instead
_HUB_OPTIONS = "cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token"


def install() -> None:
    wrap(PreTrainedModel, "__init__", _begin_model)
    wrap(PreTrainedModel, "post_init", _finish_model)
    wrap(PreTrainedModel, "save_pretrained", _save_model)
    wrap(PreTrainedModel, "load_adapter", _load_adapter)
    wrap(PreTrainedModel, "from_pretrained", _load_model)
    wrap(PreTrainedConfig, "to_json_file", _save_config)
    after_import("peft.peft_model", _wrap_peft)
    after_import("peft.utils.hotswap", lambda x: wrap(x, "hotswap_adapter_from_state_dict", _swap_adapter))
    after_import("transformers.trainer", lambda x: wrap(x.Trainer, "_load_from_checkpoint", _resume))


def _wrap_peft(module: Any) -> None:
    wrap(module.PeftModel, "__init__", _wrap_model)
    wrap(module.PeftModel, "save_pretrained", _save_model)
    wrap(module.PeftModel, "load_adapter", _load_adapter)
    config = sys.modules["peft.config"].PeftConfigMixin
    wrap(config, "save_pretrained", _save_adapter_config)
    wrap(config, "from_json_file", _read_adapter_config)
    wrap(config, "from_peft_type", _make_adapter_config)


def _begin_model(original: Any, model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """The model is built with an implementation of its own, which `remove` goes back to."""
    if hasattr(config, "sub_configs") and (text := checkpoint.text_config_with_pattern(config)) is not None:
        for guard in checkpoint.GUARDS:
            if getattr(text, f"_{guard}") in (NAME, ADVICE):
                setattr(text, f"_{guard}", None)
    original(model, config, *args, **kwargs)


def _finish_model(original: Any, model: Any) -> None:
    """This runs for the body, and then again for each model around it."""
    original(model)
    stored = checkpoint.read(model.config)
    if stored is not None and (discover.main_input(model) or patch.find(model)):
        patch.apply_stored(model, stored)


def _load_model(original: Any, kind: type, *args: Any, **kwargs: Any) -> Any:
    """`config=` takes the place of the checkpoint's config. If it names no pattern, the stored one stays."""
    loaded = original(kind, *args, **kwargs)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    source = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    if source is None or kwargs.get("config") is None or patch.find(model) is not None:
        return loaded
    options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
    try:
        file = cached_file(source, "config.json", **options)
    except OSError:  # the weights came without a config
        return loaded
    for part in _parts_with_patterns(Path(file)) if file else ():
        # A tower that is loaded by itself has a config of another type than the patterned layers.
        if part.get("model_type") == model.config.get_text_config().model_type:
            patch.apply_stored(model, Stored.from_json(part[NAME]))
    return loaded


def _save_model(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    stored = patch.record_in_config(model)
    for config in getattr(model, "peft_config", {}).values():
        if stored is not None or NAME in vars(config):
            vars(config)[NAME] = stored and stored.to_json()
    return original(model, *args, **kwargs)


def _save_config(original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    if (stored := checkpoint.read(config)) is not None:
        checkpoint.write(config, stored)  # loading a config consumes its guards
    return original(config, *args, **kwargs)


def _wrap_model(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    if patch.find(wrapper) is not None:
        patch.hook_head(wrapper)  # PEFT calls the model's `forward`, which skips its hooks


def _save_adapter_config(original: Any, config: Any, save_directory: str, **kwargs: Any) -> None:
    original(config, save_directory, **kwargs)
    if entry := vars(config).get(NAME):
        path = Path(save_directory, _ADAPTER_CONFIG)
        data = json.loads(path.read_bytes())
        data |= {NAME: entry, _TASK: data.get("task_type"), "task_type": ADVICE}
        path.write_text(json.dumps(data, indent=2))


def _read_adapter_config(original: Any, *args: Any, **kwargs: Any) -> Any:
    data = original(*args, **kwargs)
    if _TASK in data:
        Stored.from_json(data.get(NAME))
        data["task_type"] = data.pop(_TASK)
    if str(data.get("peft_type")).startswith(_TYPE_PREFIX):
        Stored.from_json(data.get(NAME))
        data["peft_type"] = data["peft_type"].removeprefix(_TYPE_PREFIX)
    return data


def _make_adapter_config(original: Any, kind: type, **fields: Any) -> Any:
    entry = fields.pop(NAME, None)
    config = original(kind, **fields)
    if entry is not None:
        vars(config)[NAME] = entry
    return config


def _load_adapter(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(model, *args, **kwargs).arguments
    # PEFT does not read the config when it loads into an adapter that exists.
    if source := given.get("model_id") or given.get("peft_model_id"):
        _adopt_from_folder(model, Path(source, kwargs.get("subfolder") or ""), _ADAPTER_CONFIG)
    result = original(model, *args, **kwargs)
    _adopt(model, vars(model.peft_config[given.get("adapter_name") or "default"]).get(NAME), source)
    return result


def _swap_adapter(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    _adopt(given["model"], getattr(given["config"], NAME, None), "the adapter")
    return original(*args, **kwargs)


def _resume(original: Any, trainer: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> Any:
    _adopt_from_folder(trainer.model, Path(resume_from_checkpoint), "config.json", _ADAPTER_CONFIG)
    return original(trainer, resume_from_checkpoint, *args, **kwargs)


def _adopt_from_folder(model: Any, folder: Path, *names: str) -> None:
    for name in names:
        for part in _parts_with_patterns(folder / name) if (folder / name).is_file() else ():
            _adopt(model, part[NAME], folder)


def _parts_with_patterns(config_file: Path) -> list[dict[str, Any]]:
    """Returns the config, and those nested in it, as far as they hold a pattern."""
    parts = []

    def note(part: dict[str, Any]) -> dict[str, Any]:
        parts.append(part)
        return part

    json.loads(config_file.read_bytes(), object_hook=note)
    return [part for part in parts if NAME in part]


def _adopt(model: Any, entry: object, source: object) -> None:
    """Give the model the pattern that the weights it takes were saved under."""
    if entry is None:
        return
    stored, found = Stored.from_json(entry), patch.find(model)
    if found is None:
        files = stored.layout if stored.has_parts else {"layout": stored.layout}
        patch.apply(model, **files, streaming=stored.streaming)
    elif (own := found.to_json()) != stored.to_json():
        raise ValueError(
            f"{source} was saved under the attnspec pattern {entry}, but the model has {own}: "
            "call attnspec.hf.remove(model) first, and apply any other pattern after loading"
        )
