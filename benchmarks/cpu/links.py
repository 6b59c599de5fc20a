"""Links chosen at run time. Each call gets another table than the last, and `top` chooses in every call."""

from __future__ import annotations

from itertools import cycle

import torch

import attnspec
from benchmarks.cpu.harness import check, ms, race, row, share, table
from benchmarks.cpu.peak import spin
from benchmarks.links import LINK_CASES, LinkCase


def links() -> None:
    table("Links chosen at run time", "Case", "ms", "Share of the peak", "Backward ÷ forward")
    for name, case in LINK_CASES.items():
        row(name, *_measure(case))


def _measure(case: LinkCase) -> tuple[str, ...]:
    layer, tensors = attnspec.compile(case.text, backend="cpu")[0], case.tensors()
    first = case.inputs()
    inputs = cycle([case.inputs(), first])
    leaves = [x.detach().requires_grad_() for x in tensors]
    out, rows = layer(*leaves, inputs=first), [0, 700, case.length // 2, case.length - 1]
    check(out[:, :, rows].detach(), attnspec.reference(case.text, *tensors, inputs=first, rows=rows))
    grad_out = torch.randn_like(out)
    runs = {
        "peak": spin,
        "forward": lambda: layer(*tensors, inputs=next(inputs)),
        "backward": lambda: torch.autograd.grad(out, leaves, grad_out, retain_graph=True),
    }
    times = race(runs, rounds=3)
    of_peak = share(4 * case.dim * case.pairs(first), times["forward"], times["peak"])
    return (
        ms(times["forward"]),
        f"{of_peak:.0%}",
        f"{times['backward'] / times['forward']:.1f}×",
    )
