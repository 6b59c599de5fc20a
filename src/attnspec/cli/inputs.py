"""The file of `--inputs`: named arrays, in JSON or in an .npz archive, and the lengths that they imply.

The arrays are for one sequence: those of a pattern's `input` statements, and any `document_ids`,
`query_document_ids` and `parents`. The file comes from a user, so each error names the entry that is wrong.
"""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from attnspec.analysis.sequence import counts_keys, same_pattern, token_axes
from attnspec.analysis.thresholds import grid_length
from attnspec.cli.common import note
from attnspec.compiler import ir
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer, Layout

_MOST_AXES = 32
_DOCUMENT_ARRAYS = "document_ids", "query_document_ids", "parents"


@dataclass(frozen=True)
class InputArrays:
    """What an `--inputs` file holds. Without the option, it is empty."""

    inputs: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    document_ids: NDArray[Any] | None = None
    query_document_ids: NDArray[Any] | None = None
    parents: NDArray[Any] | None = None
    has_file: bool = False

    @property
    def documents(self) -> dict[str, Any]:
        """The arrays of document ids and of parents, as keywords."""
        return {name: getattr(self, name) for name in _DOCUMENT_ARRAYS}

    def missing(self, layers: Iterable[Layer], use: Use = Use.PATTERN) -> list[str]:
        """Returns the inputs that the file lacks and the layers read: by default, in their patterns."""
        return sorted({name for layer in layers for name in layer.inputs_for(use)} - self.inputs.keys())

    def require_or_note(self, layers: Layout, use: Use) -> None:
        """Raises ValueError if the file lacks an input. With no file, it says that they will be made up."""
        missing = self.missing(layers, use)
        if self.has_file:
            require_inputs(missing)
        elif missing:
            note(f"these inputs are made up: {', '.join(missing)}. Give yours with --inputs FILE")

    def length(self, layers: Layout | list[Layer]) -> int | None:
        """Returns the number of keys that the arrays or the layers' grid imply, if they imply one."""
        exact = self._exact_length(layers, of_keys=True)
        return exact or grid_length(layers) or self._covered_length(layers, of_keys=True)

    def queries(self, layers: Layout | list[Layer]) -> int | None:
        """Returns the number of queries, if they have arrays of their own that imply one."""
        exact = self._exact_length(layers, of_keys=False)
        if exact or grid_length(layers):
            return exact
        return self._covered_length(layers, of_keys=False)

    def _exact_length(self, layers: Iterable[Layer], of_keys: bool) -> int | None:
        """Returns the length of the first array with an entry for each key, or for each query."""
        arrays = (self.document_ids, self.parents) if of_keys else (self.query_document_ids,)
        lengths = [_axis_size(array, -1) for array in arrays]
        for name, axes in sorted(token_axes(layers, of_keys).items()):
            lengths.append(_axis_size(self.inputs.get(name), max(axes)))
        return next(filter(None, lengths), None)

    def _covered_length(self, layers: Iterable[Layer], of_keys: bool) -> int | None:
        """Returns the most tokens that every axis under an index such as `j // 64` has entries for."""
        lengths = (
            _axis_size(self.inputs.get(name), axis) * block
            for name, axis, block in _block_axes(layers, of_keys)
        )
        return min(lengths, default=0) or None


def read_inputs(path: Path | None, layers: Iterable[Layer]) -> InputArrays:
    """Returns the file's arrays for these layers. The caller checks that those it needs are there."""
    if path is None:
        return InputArrays()
    arrays = read_arrays(path)
    layers = list(layers)
    integers = {name for layer in layers for name in layer.inputs_for(Use.PATTERN)}
    # A pattern may have an input of its own with the name `parents`.
    has_own_parents = any("parents" in layer.inputs for layer in layers)
    names = [
        name for name in _DOCUMENT_ARRAYS if name in arrays and not (name == "parents" and has_own_parents)
    ]
    integers.update(names)
    for name in sorted(integers & arrays.keys()):
        _require_whole_numbers(path, name, arrays[name])
    documents = {name: arrays.pop(name) for name in names}
    return InputArrays(arrays, **documents, has_file=True)


def require_inputs(missing: list[str]) -> None:
    """Raises ValueError, saying how to give them, if any names are missing."""
    if missing:
        raise ValueError(
            f"missing inputs: {', '.join(missing)}. Give them with --inputs FILE, as .npz or as JSON "
            f'such as {{"{missing[0]}": [0, 1, …]}}'
        )


def _axis_size(array: NDArray[Any] | None, axis: int) -> int:
    """Returns the size of an axis that is counted from the last, or 0 if there is no such axis."""
    return 0 if array is None or array.ndim < -axis else array.shape[axis]


def _block_axes(layers: Iterable[Layer], of_keys: bool) -> Iterator[tuple[str, int, int]]:
    """Yields, for each read such as `mask[…, j // 64]`, the input, the axis counted from the last, and 64."""
    distinct = (group[0] for group in same_pattern(layers, lambda layer: layer.cross) if group[0].attends)
    for layer in distinct:
        for read in (node for node in ir.walk(layer.predicate) if isinstance(node, ir.Element)):
            for axis, index in enumerate(read.indices, -len(read.indices)):
                match index:
                    case ir.Arith("//", ir.Var("i" | "j" as side), ir.Const(block)) if block > 0:
                        if counts_keys(layer, side) == of_keys:
                            yield read.name, axis, block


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


def _require_whole_numbers(path: Path, name: str, array: NDArray[Any]) -> None:
    """Raises ValueError at the array's first entry that is a fraction, infinite or NaN."""
    if array.dtype.kind != "f":
        return
    for index in np.argwhere(~np.isfinite(array) | (array != np.floor(array))):
        place = name + "".join(f"[{number}]" for number in index)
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
        for index, entry in enumerate(value):
            _check_entries(entry, shape[1:], f"{place}[{index}]")
    else:
        raise ValueError(f"{place} is {_describe(value)}; expected a list of {shape[0]:,}, like the first")


def _describe(value: object) -> str:
    """Returns a few words for a JSON value, for an error message."""
    if isinstance(value, list):
        return f"a list of {len(value):,}"
    if isinstance(value, tuple):  # see `_from_json`
        return "an object"
    text = json.dumps(value)
    if len(text) > 40:
        text = text[:40] + "…"
    return f"the text {text}" if isinstance(value, str) else text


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
