"""What the report takes from the JSON that `eval` and `fit` print."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

MAX_BYTES = 2**20
MAX_RESULTS = 64
_LARGEST = 1e100  # an axis cannot reach float's limit


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class Result(NamedTuple):
    name: str
    cache_bytes: float
    recall: Estimate | None
    perplexity_change: Estimate
    kl: Estimate


class Measured(NamedTuple):
    model: str
    seq: int
    samples: int
    results: list[Result]  # the model as it is comes first


def read_measured(path: Path) -> Measured:
    with path.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path}: the limit for results is {MAX_BYTES // 2**20} MiB")
    try:
        data = json.loads(content)
        found = Measured(
            str(data["model"]), int(data["seq"]), int(data["samples"]), [*map(_result, data["results"])]
        )
    except (ValueError, TypeError, KeyError, ArithmeticError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise ValueError(f"{path}: expected what `eval --json` or `fit --json` prints: {cause}") from None
    if not 1 <= len(found.results) <= MAX_RESULTS:
        raise ValueError(f"{path} has {len(found.results):,} results; expected 1 to {MAX_RESULTS}")
    return found


def _result(data: Any) -> Result:
    def estimate(value: Any, name: str) -> Estimate:
        return Estimate(*map(_finite, (value, *data["intervals"][name])))

    if (size := _finite(data["cache_bytes"])) < 1:
        raise ValueError(f"a cache has {size:g} bytes")
    return Result(
        str(data["name"]),
        size,
        estimate(data["recalled"] / data["facts"], "total_recall") if data["facts"] else None,
        estimate(data["perplexity_change"], "perplexity_change"),
        estimate(data["kl"], "kl"),
    )


def _finite(value: Any) -> float:
    if not abs(value) < _LARGEST:
        raise ValueError(f"a figure is {value}")
    return float(value)
