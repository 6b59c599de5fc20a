"""The images, videos and bands that are timed, and their masks for FlexAttention in several token orders."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor

from benchmarks.cases import MaskMod

_LONG = 80 * 1024
_TILES = {2: [(8, 16), (16, 16)], 3: [(2, 8, 8), (6, 8, 8)]}  # whole blocks of 128 tokens


@dataclass(frozen=True)
class GridCase:
    text: str
    length: int
    orders: dict[str, Tensor]  # the token at each place, for a peer whose tiles are consecutive tokens
    mask_mod: Callable[[Tensor], MaskMod]  # for tokens in that order, on the order's device
    heads: int = 4
    inputs: dict[str, Tensor] = field(default_factory=dict)
    natten: tuple[tuple[int, ...], ...] | None = None  # the shape, the window and the stride


def _window(
    shape: tuple[int, ...], window: tuple[int, ...], stride: tuple[int, ...] = (), heads: int = 4
) -> GridCase:
    axes, stride = "tyx"[-len(shape) :], stride or (1,) * len(shape)
    sizes = ", ".join(f"{axis}={size}" for axis, size in zip(axes, shape, strict=True))
    terms = (f"along({a}, nearest({w}, stride={s}))" for a, w, s in zip(axes, window, stride, strict=True))
    tokens = torch.arange(prod(shape))
    orders = {"row by row": tokens}
    for tile in _TILES[len(shape)]:
        cut = tokens.view(
            [part for size, side in zip(shape, tile, strict=True) for part in (size // side, side)]
        )
        name = "tiles of " + "×".join(map(str, tile))
        orders[name] = cut.permute(*range(0, cut.ndim, 2), *range(1, cut.ndim, 2)).flatten()

    def mask_mod(order: Tensor) -> MaskMod:
        sides = []
        for at, size, w, s in zip(torch.unravel_index(order, shape), shape, window, stride, strict=True):
            first = ((at // s * s + s // 2).clamp(max=size - 1) - w // 2).clamp(0, size - w)
            sides.append((at.int(), first.int(), w))

        def sees(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            seen, *others = [(first[i] <= at[j]) & (at[j] < first[i] + w) for at, first, w in sides]
            for other in others:
                seen = seen & other
            return seen

        return sees

    text = f"bidirectional; grid {sizes}; {' & '.join(terms)}"
    return GridCase(text, len(tokens), orders, mask_mod, heads, natten=(shape, window, stride))


def _periodic() -> GridCase:
    tokens = torch.arange(_LONG)
    orders = {"in order": tokens, "by phase": torch.argsort(tokens % 1024 // 32, stable=True)}

    def mask_mod(order: Tensor) -> MaskMod:
        at = order.int()
        return lambda b, h, i, j: (at[j] <= at[i]) & ((at[i] - at[j]) & 1023 < 64)

    return GridCase("where((i - j) % 1024 < 64)", _LONG, orders, mask_mod)


def _timestamps() -> GridCase:
    tokens = torch.arange(_LONG)
    stamps = tokens + torch.randint(256, (_LONG,), generator=torch.Generator().manual_seed(0))
    orders = {"in order": tokens, "by time": torch.argsort(stamps)}

    def mask_mod(order: Tensor) -> MaskMod:
        at, t = order.int(), stamps.to(order.device)[order].int()
        return lambda b, h, i, j: (at[j] <= at[i]) & (t[i] - t[j] < 1024)

    return GridCase("input t; where(t[i] - t[j] < 1024)", _LONG, orders, mask_mod, inputs={"t": stamps[None]})


GRID_CASES = {
    "128², window 7²": _window((128, 128), (7, 7)),
    "128², window 13²": _window((128, 128), (13, 13)),
    "30×48×80, window 5×7×7": _window((30, 48, 80), (5, 7, 7)),
    "30×48×80, window 18×24×24": _window((30, 48, 80), (18, 24, 24), heads=1),
    "the same with stride 6×8×8": _window((30, 48, 80), (18, 24, 24), (6, 8, 8), heads=1),
    "80K, periodic band": _periodic(),
    "80K, timestamps out of order": _timestamps(),
}
REHEARSAL_CASE = _window((16, 16), (3, 5), (1, 2))
