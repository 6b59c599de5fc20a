"""`attnspec cost --memory`, which counts the requests that vLLM fits in a cache of that size."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Annotated, NamedTuple

import typer

from attnspec import dsl
from attnspec.analysis.costs import Sizes
from attnspec.analysis.serving import Engine, requests
from attnspec.analysis.wording import bytes_text, counted
from attnspec.cli import common
from attnspec.compiler.layout import Layout

_UNITS = {"": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_BLOCK_SIZE = 16  # vLLM's on a GPU
_IN_FLIGHT = 2048


class Capacity(NamedTuple):
    """How many requests of one length fit, and under which settings."""

    requests: float
    all_global: float
    memory: int
    block_size: int
    in_flight: int
    tensor_parallel: int

    def __str__(self) -> str:
        where = f" on each of {self.tensor_parallel} ranks" if self.tensor_parallel > 1 else ""
        return (
            f"In {bytes_text(self.memory)}{where}, vLLM fits {self.requests:,.2f} such requests, and "
            f"{self.all_global:,.2f} under all-global, with {self.block_size:,}-token blocks, and "
            f"{counted(self.in_flight, 'token')} in flight."
        )


@dataclass(frozen=True)
class CapacityOptions:
    """The size of the cache, and the engine's settings that decide what a request takes of it."""

    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Also count the requests that vLLM fits in a cache of, say, 40GiB."
        ),
    ] = None
    block_size: Annotated[
        int | None,
        common.number_option(
            "--block-size", help=f"Tokens in a block of vLLM's cache. Default: {_BLOCK_SIZE}.", limit=2**16
        ),
    ] = None
    in_flight: Annotated[
        int | None,
        common.number_option(
            "--in-flight",
            help=f"vLLM's --max-num-batched-tokens, doubled under async scheduling. Default: {_IN_FLIGHT}.",
            limit=2**31,
        ),
    ] = None
    tensor_parallel: Annotated[
        int | None, common.number_option("--tensor-parallel", help="vLLM's ranks, each with that memory.")
    ] = None

    def capacity(self, layout: Layout, length: int, options: common.CostOptions) -> Capacity | None:
        """Returns the figures for requests of that length, or None without `--memory`."""
        if self.memory is None:
            if self != CapacityOptions():
                raise ValueError("--block-size, --in-flight and --tensor-parallel need --memory")
            return None
        memory = _read_bytes(self.memory)
        engine = Engine(length, self.block_size or _BLOCK_SIZE, self.in_flight or _IN_FLIGHT)
        ranks = self.tensor_parallel or 1
        overrides = {name: getattr(options, name) for name in ("heads", "kv_heads", "head_dim", "d_model")}
        sizes = Sizes.of_layers(layout, options.dtype, **overrides)
        everything = dsl.as_layer("global").pattern
        all_global = Layout(tuple(replace(layer, pattern=everything) for layer in layout))
        fitting, baseline = (requests(each, sizes, memory, engine, ranks) for each in (layout, all_global))
        return Capacity(fitting, baseline, memory, engine.block_size, engine.in_flight, ranks)


def _read_bytes(text: str) -> int:
    """Returns a size in bytes. "GB" and "G" are refused, since they have two readings.

    >>> _read_bytes("1.5 KiB"), _read_bytes("4096")
    (1536, 4096)
    """
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?) ?([kmgt]ib|)", text.strip().lower())
    if match is None:
        raise ValueError(f"got --memory {text!r}; expected bytes, or a size in KiB, MiB, GiB or TiB")
    return int(Fraction(match[1]) * _UNITS[match[2]])
