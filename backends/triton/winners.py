"""What `attnspec tune` found fastest on this GPU, and the file that keeps it for later runs.

A **winner** is the best tile shapes for one kind of call, and whether our kernels then beat PyTorch's SDPA.
`launch.py` and `runtime/sdpa.py` look one up for each call; without one, `tuning.py`'s built-in shapes hold.
The tuner (`testing/timing.py`) times a candidate by making ordinary calls inside `trying`.

There is one JSON file for each GPU model and Triton version. A process reads it once.
"""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, cast, get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from attnspec.backends.interface import Scoring
from attnspec.backends.triton import tuning
from attnspec.backends.triton.tuning import Kernel, Machine, Shape, padded
from attnspec.compiler import ir
from attnspec.compiler.layout import Layer
from attnspec.compiler.printer import expression_text, pattern_text
from attnspec.compiler.score import Score
from attnspec.compiler.simplify.forms import identity

Direction = Literal["forward", "backward"]

KERNELS: tuple[Kernel, ...] = ("forward", "grad_q", "grad_kv")  # whose tile shapes are tuned
MAX_BYTES = 2**24  # of a file; an entry takes about 300

# The values that each field of a stored `Shape` may have.
_SHAPE_VALUES = (16, 32, 64, 128), (16, 32, 64, 128), (4, 8), (1, 2, 3, 4)
_FIELDS = {"call": str, "length": int, "shapes": dict, "beats_sdpa": list}  # of an entry in the file


class Winner(NamedTuple):
    """The fastest way to run one kind of call. What it leaves out stays as it is built in."""

    shapes: Mapping[Kernel, Shape] = {}
    beats_sdpa: tuple[Direction, ...] = ()  # where our kernels are faster than PyTorch's


class Key(NamedTuple):
    """What a winner is stored under. It serves such calls whose length rounds up to `length`, or to more."""

    call: str  # the pattern, dtype, head sizes and options, as text
    length: int  # the queries of a mean document, rounded up to a power of two


@dataclass
class Trial:
    """A candidate that the tuner is timing. Every call takes its `winner`, and notes its own key here."""

    winner: Winner
    key: Key | None = None
    offered_to_sdpa: set[Direction] = field(default_factory=set)


class HasLayer(Protocol):
    """Anything that lasts from call to call and knows its pattern's layer, such as a `Workload`."""

    @property
    def layer(self) -> Layer: ...


Winners = dict[str, dict[int, Winner]]  # by the two fields of `Key`

trial: Trial | None = None  # not a thread's own, since autograd runs backward on another thread

_pattern_texts: WeakKeyDictionary[HasLayer, str] = WeakKeyDictionary()


@contextmanager
def trying(winner: Winner) -> Iterator[Trial]:
    """Makes every call in the process use that winner, whatever is stored, until the block ends."""
    global trial
    trial = Trial(winner)
    try:
        yield trial
    finally:
        trial = None


def find(source: HasLayer, length: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Winner:
    """Returns the winner for a call whose documents have `length` queries on average."""
    if trial is not None:
        trial.key = Key(_call_text(source, q, k, v, scoring), padded(length))
        return trial.winner
    winners = _stored(tuning.describe(q.device))
    if not winners:
        return Winner()
    by_length = winners.get(_call_text(source, q, k, v, scoring), {})
    nearest = max((tuned for tuned in by_length if tuned <= padded(length)), default=None)
    return Winner() if nearest is None else by_length[nearest]


def beats_sdpa(
    direction: Direction, source: HasLayer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
) -> bool:
    """Returns whether our kernels were timed as faster, for a call that SDPA could take."""
    if trial is not None:
        trial.offered_to_sdpa.add(direction)
    return direction in find(source, q.shape[2], q, k, v, scoring).beats_sdpa


def is_possible(shape: Shape) -> bool:
    """Returns whether a shape is one that may be tried and stored."""
    return all(value in allowed for value, allowed in zip(shape, _SHAPE_VALUES, strict=True))


def path_for(machine: Machine) -> Path:
    """Returns the file of winners for that GPU's model and the installed Triton."""
    import triton

    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("ATTNSPEC_TUNING_DIR") or os.path.join(caches, "attnspec")
    stem = re.sub(r"[^\w.+]+", "-", f"{machine.name} triton {triton.__version__}")
    return Path(folder, stem + ".json")


def read(path: Path) -> Winners:
    """Returns the file's winners, or none if there is no file. Raises ValueError if it is damaged."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        return {}
    winners: Winners = {}
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        entries = json.loads(content)
        if not isinstance(entries, list):
            raise ValueError("it holds no list")
        for number, entry in enumerate(entries):
            key, winner = _from_entry(entry, f"entry {number}")
            winners.setdefault(key.call, {})[key.length] = winner
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, and is not used: {error}") from None
    return winners


def save(path: Path, key: Key, winner: Winner) -> None:
    """Adds a winner to the file. If that fails, the file stays as it was. A damaged file is set aside."""
    import fcntl  # Windows has none, and no Triton either

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other processes may be tuning on the machine's other GPUs
        damaged = None
        try:
            winners = read(path)
        except ValueError as error:
            winners = {}
            damaged = error
        winners.setdefault(key.call, {})[key.length] = winner
        lines = [
            json.dumps({"call": call, "length": length, **stored._asdict()})
            for call, by_length in winners.items()
            for length, stored in by_length.items()
        ]
        content = ("[\n" + ",\n".join(lines) + "\n]\n").encode()
        if len(content) > MAX_BYTES:
            raise ValueError(f"{path} would pass the limit of {MAX_BYTES:,} bytes: delete it, and tune again")
        draft = path.with_suffix(".new")
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if damaged:
            kept = path.replace(path.with_suffix(".damaged"))
            warnings.warn(f"{damaged}. It is now {kept.name}", RuntimeWarning, stacklevel=1)
        draft.replace(path)
    _stored.cache_clear()


@cache
def _stored(machine: Machine) -> Winners:
    """Returns a machine's winners. If its file cannot be read, it warns once and returns none."""
    if not machine.name:
        return {}
    try:
        return read(path_for(machine))
    except (OSError, ValueError) as error:
        warnings.warn(f"attnspec is using its built-in tile shapes: {error}", RuntimeWarning, stacklevel=1)
        return {}


def _from_entry(entry: object, place: str) -> tuple[Key, Winner]:
    """Returns one entry of the file's JSON. Raises ValueError, naming its `place`, if it is malformed."""
    if not isinstance(entry, dict) or {name: type(value) for name, value in entry.items()} != _FIELDS:
        expected = ", ".join(f"{name} ({kind.__name__})" for name, kind in _FIELDS.items())
        raise ValueError(f"{place} must have just the fields {expected}")
    if entry["length"] != padded(entry["length"]):
        raise ValueError(f"{place} has a length that is no power of two from 16 up")
    if any(direction not in get_args(Direction) for direction in entry["beats_sdpa"]):
        raise ValueError(f"{place} beats SDPA in something other than forward and backward")
    for kernel, sizes in entry["shapes"].items():
        if kernel not in KERNELS:
            raise ValueError(f"{place} has a shape for another kernel than {', '.join(KERNELS)}")
        has_four_integers = isinstance(sizes, list) and [*map(type, sizes)] == [int] * 4
        if not (has_four_integers and is_possible(Shape(*sizes))):
            raise ValueError(f"{place} has an impossible tile shape for {kernel}")
    shapes = {kernel: Shape(*sizes) for kernel, sizes in entry["shapes"].items()}
    return Key(entry["call"], entry["length"]), Winner(shapes, tuple(entry["beats_sdpa"]))


def _call_text(source: HasLayer, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> str:
    """Describes what a call's best tiles depend on. Spellings of one pattern give one text."""
    if source not in _pattern_texts:
        predicate, _ = cast(tuple[ir.Condition, object], identity(source.layer))
        _pattern_texts[source] = pattern_text(predicate)
    parts = [
        _pattern_texts[source],
        str(q.dtype),
        f"heads of {q.shape[3]} and {v.shape[3]}, {q.shape[1] // k.shape[1]} to a KV head",
    ]
    options = {
        "softcap": scoring.softcap,
        "alibi": scoring.alibi,
        "dropout": scoring.dropout_p,
        "tf32": q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
    }
    parts += [name for name, is_on in options.items() if is_on]
    if scoring.score is not None:
        parts.append(_score_text(scoring.score))
    return "; ".join(parts)


@lru_cache(maxsize=256)
def _score_text(score: Score) -> str:
    return expression_text(score.expression)
