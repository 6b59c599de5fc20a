"""Links chosen at run time. Each call gets another table than the last, and `top` chooses in every call."""

from __future__ import annotations

from itertools import cycle

import torch

import attnspec
from benchmarks.cpu.harness import MATMUL_FLOPS, both_kernels, check, matmul, ms, race, row, shares, table
from benchmarks.links import LINK_CASES, LinkCase


def links() -> None:
    table("Links chosen at run time", "Case", "ms", "Share of the limit", "Backward ÷ forward")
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
        "matmul": matmul,
        **both_kernels(lambda: layer(*tensors, inputs=next(inputs)), "forward"),
        "backward": lambda: torch.autograd.grad(out, leaves, grad_out, retain_graph=True),
    }
    times = race(runs, rounds=3)
    limit = 4 * case.dim * case.pairs(first) / MATMUL_FLOPS * times["matmul"]
    return (
        ms(times["forward"]),
        shares(limit, times, "forward"),
        f"{times['backward'] / times['forward']:.1f}×",
    )
