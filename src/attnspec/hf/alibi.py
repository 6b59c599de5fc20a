"""ALiBi as a score, for layers whose `h` or `i` is rewritten: the built-in option would not follow them."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from attnspec.backends.interface import statistics_dtype
from attnspec.backends.scoring import alibi_slopes
from attnspec.backends.upload import to_device
from attnspec.compiler import ir
from attnspec.compiler.layout import Layer

SLOPES = "attnspec_alibi_slopes"


def as_score(layer: Layer) -> Layer:
    """Returns the layer with `qk - slopes[h] * abs(i - j)` in the place of `with alibi`, if it has that."""
    if not layer.options.alibi:
        return layer
    distance = ir.Abs(ir.Arith("-", ir.QUERY, ir.KEY))
    biased = ir.Arith("-", ir.PRODUCT, ir.Arith("*", ir.Element(SLOPES, (ir.HEAD,)), distance))
    score = ir.substitute(layer.options.score or ir.PRODUCT, ir.PRODUCT, biased)
    options = replace(layer.options, alibi=False, score=score)
    return replace(layer, options=options, inputs=(*layer.inputs, SLOPES))


def slopes(heads: int, q: Tensor) -> Tensor:
    """Returns the input `SLOPES` for a model with that many heads."""
    return to_device(torch.from_numpy(alibi_slopes(heads)), q.device, statistics_dtype(q.dtype))
