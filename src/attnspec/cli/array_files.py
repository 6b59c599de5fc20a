"""Named arrays from a JSON file or an .npz archive."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

_MOST_AXES = 32


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Returns the file's arrays by their names in lower case.

    Raises ValueError if the file is damaged, gives a name twice, or holds anything but arrays of numbers.
    """
    with path.open("rb") as stream:
        try:
            named = _from_npz(stream) if path.suffix.lower() == ".npz" else _from_json(stream)
        except Exception as error:  # zipfile, each of its codecs and numpy have exceptions of their own
            cause = " ".join(str(error).split())[:200] or "it ends too soon"
            raise ValueError(f"{path}: expected JSON or .npz that maps names to arrays: {cause}") from None
    arrays = {}
    for name, value in named:
        if name.lower() in arrays:
            raise ValueError(f"{path}: {name.lower()!r} is given twice; letter case does not count")
        if not isinstance(value, np.ndarray):
            shape = _first_shape(value)
            if len(shape) > _MOST_AXES:
                raise ValueError(f"{path}: {name} has more than {_MOST_AXES} axes, which is the limit")
            _check_entries(value, shape, f"{path}: {name}")
        elif value.dtype.kind not in "biuf":
            raise ValueError(f"{path}: {name} has dtype {value.dtype}; expected real numbers or booleans")
        arrays[name.lower()] = np.asarray(value)
    return arrays


def require_whole_numbers(path: Path, name: str, array: NDArray[Any]) -> None:
    """Raises ValueError at the array's first entry that is a fraction, infinite or NaN."""
    if array.dtype.kind != "f":
        return
    for index in np.argwhere(~np.isfinite(array) | (array != np.floor(array))):
        place = name + "".join(f"[{at}]" for at in index)
        raise ValueError(
            f"{path}: {place} is {array[*index]}; expected integers. Only a score takes floating point"
        )


def _first_shape(value: object) -> tuple[int, ...]:
    """Returns the shape that nested lists would have, if all were like the first at each depth."""
    shape: list[int] = []
    while isinstance(value, list):
        shape.append(len(value))
        value = value[0] if value else None
    return tuple(shape)


def _check_entries(value: object, shape: tuple[int, ...], place: str) -> None:
    """Raises ValueError, naming the place, unless this JSON value is an array of numbers of that shape."""
    if not shape:
        if not isinstance(value, int | float):
            raise ValueError(f"{place} is {_describe(value)}; expected a number, true or false")
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise ValueError(f"{place} is an integer that does not fit in 64 bits")
    elif isinstance(value, list) and len(value) == shape[0]:
        for at, entry in enumerate(value):
            _check_entries(entry, shape[1:], f"{place}[{at}]")
    else:
        raise ValueError(f"{place} is {_describe(value)}; expected a list of {shape[0]:,}, like the first")


def _describe(value: object) -> str:
    if isinstance(value, list):
        return f"a list of {len(value):,}"
    if isinstance(value, tuple):
        return "an object"
    text = json.dumps(value)
    return "the text " * isinstance(value, str) + (text if len(text) <= 40 else text[:40] + "…")


def _from_npz(stream: IO[bytes]) -> list[tuple[str, object]]:
    # numpy stops where an array's header says, so it may never reach the checksum.
    if damaged := zipfile.ZipFile(stream).testzip():
        raise ValueError(f"{damaged!r} is damaged")
    with np.lib.npyio.NpzFile(stream) as archive:
        return [(name, np.asarray(archive[name])) for name in archive.files]


def _from_json(stream: IO[bytes]) -> list[tuple[str, object]]:
    loaded = json.load(stream, object_pairs_hook=tuple)  # a dict would keep only the last of a repeated name
    if not isinstance(loaded, tuple):
        raise ValueError(f"it holds a {type(loaded).__name__}")
    return list(loaded)
