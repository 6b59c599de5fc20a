"""Makes transformers and PEFT save and load a model's pattern, and `generate` take its inputs.

They have no hooks for it, so their methods are wrapped. Without a pattern, each does what it did.
"""

from __future__ import annotations

import functools
import inspect
import json
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from attnspec.hf import checkpoint, generation, patch, structure
from attnspec.hf.checkpoint import NAME, Stored

# PEFT drops a key that it does not know, but fails on a type that it does not know.
_ADAPTER_PREFIX = f"{NAME}:"
_ADAPTER_CONFIG = "adapter_config.json"


def install() -> None:
    _wrap(PreTrainedModel, "__init__", _begin_model)
    _wrap(PreTrainedModel, "post_init", _finish_model)
    _wrap(PreTrainedModel, "save_pretrained", _save_model)
    _wrap(PreTrainedModel, "load_adapter", _load_adapter)
    _wrap(GenerationMixin, "_validate_model_kwargs", generation.take_inputs)
    _wrap(PreTrainedConfig, "to_json_file", _save_config)
    # Each takes seconds to import, and many programs use none.
    later = {
        "peft.peft_model": _wrap_peft,
        "peft.utils.hotswap": lambda module: _wrap(module, "hotswap_adapter_from_state_dict", _swap_adapter),
        "transformers.models.whisper.generation_whisper": lambda module: _wrap(
            module.WhisperGenerationMixin, "_postprocess_outputs", generation.without_cache
        ),
        "transformers.trainer": lambda module: _wrap(module.Trainer, "_load_from_checkpoint", _resume),
    }
    sys.meta_path.insert(0, _AfterImport(later))


def _wrap_peft(module: Any) -> None:
    _wrap(module.PeftModel, "__init__", _wrap_model)
    _wrap(module.PeftModel, "save_pretrained", _save_model)
    _wrap(module.PeftModel, "load_adapter", _load_adapter)
    config = sys.modules["peft.config"].PeftConfigMixin
    _wrap(config, "save_pretrained", _save_adapter_config)
    _wrap(config, "from_json_file", _read_adapter_config)
    _wrap(config, "from_peft_type", _make_adapter_config)


def _begin_model(original: Any, model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """The model is built with an implementation of its own, which `remove` goes back to."""
    if hasattr(config, "sub_configs") and (text := checkpoint.text_config_with_pattern(config)) is not None:
        for guard in checkpoint.GUARDS:
            if getattr(text, f"_{guard}") == NAME:
                setattr(text, f"_{guard}", None)
    original(model, config, *args, **kwargs)


def _finish_model(original: Any, model: Any) -> None:
    """This runs for the body, and then again for each model around it."""
    original(model)
    stored = checkpoint.read(model.config)
    if stored is not None and (structure.main_input(model) or patch.find(model)):
        patch.apply_stored(model, stored)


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
        data |= {NAME: entry, "peft_type": _ADAPTER_PREFIX + data["peft_type"]}
        path.write_text(json.dumps(data, indent=2))


def _read_adapter_config(original: Any, *args: Any, **kwargs: Any) -> Any:
    data = original(*args, **kwargs)
    if str(data.get("peft_type")).startswith(_ADAPTER_PREFIX):
        Stored.from_json(data.get(NAME))
        data["peft_type"] = data["peft_type"].removeprefix(_ADAPTER_PREFIX)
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
    def adopt(part: dict[str, Any]) -> dict[str, Any]:
        _adopt(model, part.get(NAME), folder)
        return part

    for name in names:
        if (folder / name).is_file():
            json.loads((folder / name).read_bytes(), object_hook=adopt)  # it may be in a nested config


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


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is called in place of the method, with that as its first argument."""
    method = inspect.getattr_static(owner, name)
    original = getattr(method, "__func__", method)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if isinstance(method, classmethod) else wrapped)


class _AfterImport:
    """An import finder that calls a function on each of some modules, once it is imported."""

    def __init__(self, functions: dict[str, Callable[[Any], None]]) -> None:
        self.functions = functions
        for name in functions.keys() & sys.modules.keys():
            functions[name](sys.modules[name])

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in self.functions else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                self.functions[name](module)

            spec.loader.exec_module = exec_module
        return spec
