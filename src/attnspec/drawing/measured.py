"""Reads the JSON that `eval --json` and `fit --json` print, for the report's section on quality.

Those commands run a real model with its own attention and with other patterns. The file comes from a user,
so its size and every figure in it are checked.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

MAX_BYTES = 2**20
MAX_RESULTS = 64
_LARGEST = 1e100  # a chart's axis cannot reach float's limit


class Estimate(NamedTuple):
    """A measured figure, and the ends of its 95% interval."""

    value: float
    low: float
    high: float


class MeasuredPattern(NamedTuple):
    """How the model did with one pattern."""

    name: str
    cache_bytes: float
    recall: Estimate | None  # the share of planted facts that it recalled, if any were planted
    perplexity_change: Estimate
    kl: Estimate  # from the predictions of the model as it is


class Measured(NamedTuple):
    """One run of `eval` or `fit`: `samples` texts of `seq` tokens each."""

    model: str
    seq: int
    samples: int
    results: list[MeasuredPattern]  # the model as it is comes first


def read_measured(path: Path) -> Measured:
    """Returns what the file holds. Raises ValueError, naming it, if that is anything else or too large."""
    with path.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path}: the limit for results is {MAX_BYTES // 2**20} MiB")
    try:
        data = json.loads(content)
        measured = Measured(
            str(data["model"]), int(data["seq"]), int(data["samples"]), [*map(_result, data["results"])]
        )
    except (ValueError, TypeError, KeyError, ArithmeticError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise ValueError(f"{path}: expected what `eval --json` or `fit --json` prints: {cause}") from None
    if not 1 <= len(measured.results) <= MAX_RESULTS:
        raise ValueError(f"{path} has {len(measured.results):,} results; expected 1 to {MAX_RESULTS}")
    return measured


def _result(data: dict[str, Any]) -> MeasuredPattern:
    def estimate(value: float, interval_name: str) -> Estimate:
        return Estimate(*map(_finite, (value, *data["intervals"][interval_name])))

    cache_bytes = _finite(data["cache_bytes"])
    if cache_bytes < 1:
        raise ValueError(f"a cache has {cache_bytes:g} bytes")
    return MeasuredPattern(
        str(data["name"]),
        cache_bytes,
        estimate(data["recalled"] / data["facts"], "total_recall") if data["facts"] else None,
        estimate(data["perplexity_change"], "perplexity_change"),
        estimate(data["kl"], "kl"),
    )


def _finite(value: float) -> float:
    if not abs(value) < _LARGEST:  # written so that NaN fails too
        raise ValueError(f"a figure is {value}")
    return float(value)
