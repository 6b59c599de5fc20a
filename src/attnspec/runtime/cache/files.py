"""The file of a saved cache: nested plain data and tensors, in one safetensors file. Reading it runs no code.

Its metadata has the format's name and version, the data as JSON, and a CRC-32 of that JSON and all tensors.
Numbers, text, None and lists are themselves in the JSON. Anything else is an object whose first key tells its
kind, such as `{"tensor": "7", "on": "cuda:0"}` for the file's tensor of that name. saving.py has the data.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

FORMAT = "attnspec cache"
VERSION = 1

FilePath = str | os.PathLike[str]
Device = torch.device | str | int | None
Loaded = TypeVar("Loaded")


class DamagedError(Exception):
    """Something in a file's data is not as `write` could have left it. `read` adds the file's name."""


def require(holds: object, what: str) -> None:
    """Raises `DamagedError` unless the condition holds. `what` says what would be wrong."""
    if not holds:
        raise DamagedError(what)


def write(path: FilePath, kind: str, data: Mapping[str, Any]) -> None:
    """Writes the data of a `kind` of cache. An older file stays until the new one is complete."""
    from safetensors.torch import save_file

    tensors: dict[str, Tensor] = {}
    text = json.dumps(_encode({"kind": kind, **data}, tensors))
    metadata = {"format": FORMAT, "version": str(VERSION), "data": text, "crc32": _checksum(text, tensors)}
    target = Path(path).resolve()
    with TemporaryDirectory(dir=target.parent, prefix=".attnspec-") as folder:
        draft = Path(folder, "cache")
        draft.touch()
        # safetensors leaves a file that only its owner can read, whatever the umask or the old file says.
        mode = (target if target.exists() else draft).stat().st_mode
        save_file(tensors, draft, metadata)
        draft.chmod(mode)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)


@torch.inference_mode(False)
def read(path: FilePath, kind: str, device: Device, restore: Callable[[Any], Loaded]) -> Loaded:
    """Returns what `restore` makes of a file's data. Tensors go to `device`, or with None where they were.

    Raises:
        ValueError: If the file is damaged, is from a later release, or holds no cache of that `kind`.
    """
    from safetensors import SafetensorError, safe_open

    device = None if device is None else torch.device(device)
    Path(path).open("rb").close()  # safetensors' own errors do not name the file
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is not a cache that attnspec has saved")
            if metadata["version"] != str(VERSION):
                raise ValueError(
                    f"{path} has format {metadata['version']!r}, and this release of attnspec reads "
                    f"{VERSION}: upgrade it"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        require(_checksum(metadata["data"], tensors) == metadata["crc32"], "its checksum does not match")
        data = _decode(json.loads(metadata["data"]), tensors, device)
        if data["kind"] != kind:
            raise ValueError(f"{path} holds the cache of {data['kind']}; expected that of {kind}")
        return restore(data)
    except (SafetensorError, DamagedError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Returns the value for JSON, and adds its arrays to `tensors`. An iterator becomes a list."""
    name = str(len(tensors))
    match value:
        case Tensor():
            # A copy, since safetensors refuses tensors that share memory.
            tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {"tensor": name, "on": str(value.device)}
        case np.ndarray():
            tensors[name] = torch.from_numpy(value.copy())
            return {"array": name}
        case dict():
            return {"dict": [[key, _encode(item, tensors)] for key, item in value.items()]}
        case tuple():
            return {"tuple": _encode(list(value), tensors)}
        case list() | Iterator():
            return [_encode(item, tensors) for item in value]
        case torch.dtype():
            return {"dtype": str(value).removeprefix("torch.")}
        case torch.device():
            return {"device": str(value)}
        case None | int() | float() | str():
            return value
    raise TypeError(f"cannot save a cache that holds a {type(value).__name__}")


def _decode(value: Any, tensors: Mapping[str, Tensor], device: torch.device | None) -> Any:
    """Undoes `_encode`. Arrays are copies, since the file may be mapped into memory, and may change."""
    match value:
        case {"tensor": name, "on": saved_on}:
            return tensors[name].to(device or _available(saved_on), copy=True)
        case {"array": name}:
            return tensors[name].numpy().copy()
        case {"dict": items}:
            return {key: _decode(item, tensors, device) for key, item in items}
        case {"tuple": items}:
            return tuple(_decode(items, tensors, device))
        case list():
            return [_decode(item, tensors, device) for item in value]
        case {"dtype": name}:
            require(isinstance(vars(torch)[name], torch.dtype), f"{name!r} is no dtype")
            return vars(torch)[name]
        case {"device": saved_on}:
            return device or _available(saved_on)
    return value


def _available(name: str) -> torch.device:
    """Returns the device on which something was saved. Raises ValueError if this machine lacks it."""
    device = torch.device(name)
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        raise ValueError(f"the cache was saved on {name}, which is not available here: pass device=")
    return device
