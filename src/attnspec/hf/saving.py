"""Makes transformers, its Trainer and PEFT save and load a model's pattern, as `checkpoint.py` writes it.

They have no hooks for that, so `install` wraps their methods. Each wrapper gets the original method as its
first argument, and without a pattern only calls that.

A stored pattern comes with a **guard**: a value that those libraries alone refuse to load. The wrappers lift
a guard only if all the methods exist through which the pattern gets applied. So weights that need a pattern
never run without it in silence.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from attnspec import checkpoint
from attnspec.checkpoint import ADVICE, NAME, REMOVED, StoredPattern
from attnspec.hf import compat, discover, patch
from attnspec.hf.context import Function
from attnspec.hf.generation import is_patterned
from attnspec.hf.hooks import EASILY_DROPPED

_ADAPTER_CONFIG = "adapter_config.json"
# PEFT drops a key that it does not know, but fails on a task that it does not know, and prints it. So an
# adapter's guard takes the task's place, and the task moves to this key.
_TASK = f"{NAME}_task_type"
_TYPE_PREFIX = f"{NAME}:"  # the guard of release 0.2's adapters, in their `peft_type`
_HUB_OPTIONS = "cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token"

_GUARDED = compat.ATTENTION_IMPLEMENTATION, compat.EXPERTS_IMPLEMENTATION
_ADAPTER_LOADERS = (
    compat.PEFT_MAKE_CONFIG,
    compat.PEFT_LOAD_ADAPTER,
    compat.PEFT_SWAP_ADAPTER,
    compat.LOAD_ADAPTER,
)
_COLUMNS = compat.CHOOSE_COLUMNS, compat.CHOSEN_COLUMNS

Json = dict[str, Any]


def install() -> None:
    """Wraps the methods of transformers, PEFT and Trainer with the functions below."""
    compat.BEGIN_MODEL.wrap(_begin_model)
    compat.FINISH_MODEL.wrap(_finish_model)
    compat.LOAD_MODEL.wrap(_load_model)
    compat.SAVE_MODEL.wrap(_save_model)
    compat.SAVE_CONFIG.wrap(_save_config)
    compat.LOAD_ADAPTER.wrap(_load_adapter)

    compat.PEFT_WRAP_MODEL.wrap(_wrap_model)
    compat.PEFT_SAVE_MODEL.wrap(_save_model)
    compat.PEFT_SAVE_CONFIG.wrap(_save_adapter_config)
    compat.PEFT_READ_CONFIG.wrap(_read_adapter_config)
    compat.PEFT_MAKE_CONFIG.wrap(_make_adapter_config)
    compat.PEFT_LOAD_ADAPTER.wrap(_load_adapter)
    compat.PEFT_SWAP_ADAPTER.wrap(_swap_adapter)

    compat.RESUME.wrap(_resume)
    compat.TRAIN.wrap(_refuse_to_resume, unless_there_are=(compat.RESUME,))
    compat.CHOOSE_COLUMNS.wrap(_keep_our_columns)
    compat.BEGIN_TRAINER.wrap(_refuse_to_drop_columns, unless_there_are=_COLUMNS)


def _begin_model(original: Function, model: PreTrainedModel, config: Any, *args: Any, **kwargs: Any) -> None:
    """Lifts the guards. The model is built with an implementation of its own, which `remove` goes back to."""
    text = checkpoint.text_config_with_pattern(config) if hasattr(config, "sub_configs") else None
    if text is not None:
        compat.require("loading a model with a pattern", compat.FINISH_MODEL, *_GUARDED)
        for guarded in _GUARDED:
            if getattr(text, guarded.name) in (NAME, ADVICE):
                setattr(text, guarded.name, None)
    original(model, config, *args, **kwargs)


def _finish_model(original: Function, model: PreTrainedModel) -> None:
    """Applies the config's pattern. This runs for the stack of layers, and then for each model around it."""
    original(model)
    stored = checkpoint.read(model.config)
    if stored is not None and (discover.main_input(model) or is_patterned(model)):
        patch.apply_stored(model, stored)


def _load_model(original: Function, model_class: type, *args: Any, **kwargs: Any) -> Any:
    """Keeps the checkpoint's pattern where `config=`, which takes its config's place, names none."""
    loaded = original(model_class, *args, **kwargs)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    source = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    if source is None or kwargs.get("config") is None or is_patterned(model):
        return loaded
    if any(vars(config).get(NAME) is REMOVED for config in _adapter_configs(model)):
        return loaded
    options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
    try:
        file = cached_file(source, "config.json", **options)
    except OSError:  # the weights came without a config
        return loaded
    if file is None:
        return loaded
    for config in _configs_with_patterns(Path(file)):
        # A tower that is loaded by itself has a config of another type than the patterned layers.
        if config.get("model_type") == model.config.get_text_config().model_type:
            patch.apply_stored(model, StoredPattern.from_json(config[NAME]))
    return loaded


def _adapter_configs(model: nn.Module) -> Iterable[object]:
    return getattr(model, "peft_config", {}).values()


def _save_model(original: Function, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Notes the pattern in the model's config, and in those of its adapters."""
    stored = patch.record_in_config(model)
    entry: object = None
    if stored is not None:
        compat.require("saving a model with a pattern", *_GUARDED)
        entry = stored.to_json()
    elif patch.was_loaded_with_pattern(model):
        entry = REMOVED  # or loading the adapter's base would bring that pattern back
    for config in _adapter_configs(model):
        if entry is None:
            vars(config).pop(NAME, None)
        else:
            compat.require("saving an adapter with its pattern", compat.PEFT_SAVE_CONFIG)
            vars(config)[NAME] = entry
    return original(model, *args, **kwargs)


def _save_config(original: Function, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> Any:
    stored = checkpoint.read(config)
    if stored is not None:
        checkpoint.write(config, stored)  # loading a config consumes its guards
    return original(config, *args, **kwargs)


def _wrap_model(original: Function, wrapper: nn.Module, *args: Any, **kwargs: Any) -> None:
    original(wrapper, *args, **kwargs)
    if is_patterned(wrapper):
        patch.hook_head(wrapper)  # its caller's arguments are not all passed on


def _save_adapter_config(original: Function, config: object, save_directory: str, **kwargs: Any) -> None:
    original(config, save_directory, **kwargs)
    if NAME not in vars(config):
        return
    path = Path(save_directory, _ADAPTER_CONFIG)
    data = json.loads(path.read_bytes())
    data[NAME] = vars(config)[NAME]
    if data[NAME] is not REMOVED:
        data |= {_TASK: data.get("task_type"), "task_type": ADVICE}
    path.write_text(json.dumps(data, indent=2))


def _read_adapter_config(original: Function, *args: Any, **kwargs: Any) -> Json:
    """Lifts an adapter's guard, once its entry has been found to be sound."""
    data = original(*args, **kwargs)
    has_guarded_type = str(data.get("peft_type")).startswith(_TYPE_PREFIX)
    if _TASK in data or has_guarded_type:
        StoredPattern.from_json(data.get(NAME))
        compat.require("loading an adapter with a pattern", *_ADAPTER_LOADERS)
    if _TASK in data:
        data["task_type"] = data.pop(_TASK)
    if has_guarded_type:
        data["peft_type"] = data["peft_type"].removeprefix(_TYPE_PREFIX)
    return data


def _make_adapter_config(original: Function, config_class: type, **fields: Any) -> Any:
    entry = fields.pop(NAME, None)
    config = original(config_class, **fields)
    if entry is not None:
        setattr(config, NAME, entry)
    return config


def _load_adapter(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(original).bind(model, *args, **kwargs).arguments
    source = arguments.get("model_id") or arguments.get("peft_model_id")
    # PEFT does not read the config when it loads into an adapter that exists.
    entries = _entries_in(Path(source, kwargs.get("subfolder") or ""), _ADAPTER_CONFIG) if source else []
    with _adopting(model, entries, source):
        result = original(model, *args, **kwargs)
        entries.append(vars(model.peft_config[arguments.get("adapter_name") or "default"]).get(NAME))
    return result


def _swap_adapter(original: Function, *args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    with _adopting(arguments["model"], [getattr(arguments["config"], NAME, None)], "the adapter"):
        return original(*args, **kwargs)


def _resume(original: Function, trainer: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> Any:
    folder = Path(resume_from_checkpoint)
    with _adopting(trainer.model, _entries_in(folder, "config.json", _ADAPTER_CONFIG), folder):
        return original(trainer, resume_from_checkpoint, *args, **kwargs)


def _refuse_to_resume(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(original).bind(trainer, *args, **kwargs).arguments
    resume = arguments.get("resume_from_checkpoint")
    if resume:
        folders = Path(trainer.args.output_dir).glob("checkpoint-*") if resume is True else [Path(resume)]
        if any(_entries_in(folder, "config.json", _ADAPTER_CONFIG) for folder in folders):
            compat.require("resuming from a checkpoint with a pattern", compat.RESUME)
    return original(trainer, *args, **kwargs)


def _keep_our_columns(original: Function, trainer: Any) -> None:
    """Trainer drops a data set's columns that `forward` does not name, and documents would see each other."""
    original(trainer)
    if is_patterned(trainer.model):
        columns = getattr(trainer, compat.CHOSEN_COLUMNS.name)
        columns.extend([name for name in EASILY_DROPPED if name not in columns])


def _refuse_to_drop_columns(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    if trainer.args.remove_unused_columns and is_patterned(trainer.model):
        compat.require("remove_unused_columns=True under a pattern", *_COLUMNS)


def _entries_in(folder: Path, *file_names: str) -> list[object]:
    """Returns the "attnspec" entries of those config files, as far as the folder has them."""
    files = [folder / name for name in file_names if (folder / name).is_file()]
    return [config[NAME] for file in files for config in _configs_with_patterns(file)]


def _configs_with_patterns(config_file: Path) -> list[Json]:
    """Returns the file's config, and those nested in it, as far as they have an "attnspec" entry."""
    configs = []

    def note(config: Json) -> Json:
        configs.append(config)
        return config

    json.loads(config_file.read_bytes(), object_hook=note)
    return [config for config in configs if NAME in config]


@contextmanager
def _adopting(model: nn.Module, entries: list[object], source: object) -> Iterator[None]:
    """Around the loading of weights: gives the model the pattern that they were saved under.

    A conflict raises before they load. The pattern comes after, since loading may fail, or add layers.
    The block may append entries that it finds.
    """
    for entry in entries:
        _needs_change(model, entry, source)
    yield
    for entry in entries:
        if not _needs_change(model, entry, source):
            continue
        if entry is REMOVED:
            patch.remove(model)
        else:
            stored = StoredPattern.from_json(entry)
            layouts = stored.layout if stored.has_parts else {"layout": stored.layout}
            patch.apply(model, **layouts, streaming=stored.streaming)
    patch.keep_pattern(model)  # the weights that it has now depend on it


def _needs_change(model: nn.Module, entry: object, source: object) -> bool:
    """Returns whether the model lacks the entry's pattern. Raises if its user has given it another."""
    if entry is None:
        return False
    wanted = None if entry is REMOVED else StoredPattern.from_json(entry).to_json()
    stored = patch.find(model)
    present = stored and stored.to_json()
    if present == wanted:
        return False
    if present is None or patch.has_only_loaded_pattern(model):
        return True
    under = "no attnspec pattern" if entry is REMOVED else f"the attnspec pattern {entry}"
    raise ValueError(
        f"{source} was saved under {under}, but the model has {present}: "
        "call attnspec.hf.remove(model) first, and apply any other pattern after loading"
    )
