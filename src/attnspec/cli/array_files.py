"""Named arrays from a JSON file or an .npz archive."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """By their names in lower case. Raises ValueError if the file is damaged, or gives a name twice."""
    with path.open("rb") as stream:
        try:
            named = _from_npz(stream) if path.suffix.lower() == ".npz" else _from_json(stream)
        except Exception as error:  # zipfile, each of its codecs and numpy have exceptions of their own
            cause = " ".join(str(error).split())[:200] or "it ends too soon"
            raise ValueError(f"{path}: expected JSON or .npz that maps names to arrays: {cause}") from None
    arrays = {}
    for name, array in named:
        if name.lower() in arrays:
            raise ValueError(f"{path}: {name.lower()!r} is given twice; letter case does not count")
        arrays[name.lower()] = array
    return arrays


def _from_npz(stream: IO[bytes]) -> list[tuple[str, NDArray[Any]]]:
    # numpy stops where an array's header says, so it may never reach the checksum.
    if damaged := zipfile.ZipFile(stream).testzip():
        raise ValueError(f"{damaged!r} is damaged")
    with np.lib.npyio.NpzFile(stream) as archive:
        return [(name, np.asarray(archive[name])) for name in archive.files]


def _from_json(stream: IO[bytes]) -> list[tuple[str, NDArray[Any]]]:
    loaded = json.load(stream, object_pairs_hook=tuple)  # a dict would keep only the last of a repeated name
    if not isinstance(loaded, tuple):
        raise ValueError(f"it holds a {type(loaded).__name__}")
    return [(name, np.asarray(value)) for name, value in loaded]
