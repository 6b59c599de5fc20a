"""Images, videos and bands, beside compiled FlexAttention in the token order that suits it best."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnspec
from attnspec.compiler.batch import read_sequence
from attnspec.compiler.planner import build_plan
from benchmarks.cpu.harness import (
    check,
    ms,
    race,
    row,
    share,
    table,
)
from benchmarks.cpu.peak import spin
from benchmarks.grids import GRID_CASES, GridCase

_DIM = 64


def grids() -> None:
    columns = (
        "Plan, ms",
        "ms",
        "Share of the peak",
        "Backward ÷ forward",
        "FlexAttention ÷ ours",
        "Its order",
    )
    table("Images, video and bands", "Case", *columns)
    for name, case in GRID_CASES.items():
        row(name, *_measure(case))


def _measure(case: GridCase) -> list[str]:
    module = attnspec.compile(case.text, backend="cpu")[0]
    batch = read_sequence(module.layer, case.length, heads=case.heads, inputs=case.inputs)
    plan = partial(build_plan, module.layer, batch)
    tensors = list(torch.randn(3, 1, case.heads, case.length, _DIM))
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = module(*leaves, inputs=case.inputs)
    rows = [0, case.length // 3, case.length - 1]
    check(out[:, :, rows], attnspec.reference(case.text, *tensors, inputs=case.inputs, rows=rows))

    order, flex = _fastest_flex(case, tensors)
    check(flex(), out[:, :, case.orders[order]])
    runs = {
        "peak": spin,
        "plan": plan,
        "forward": partial(module, *tensors, inputs=case.inputs),
        "backward": partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True),
        "flex": flex,
    }
    times = race(runs, rounds=3)
    of_peak = share(4 * _DIM * plan().pairs, times["forward"], times["peak"])
    ratios = (f"{times[other] / times['forward']:.1f}×" for other in ("backward", "flex"))
    return [ms(times["plan"]), ms(times["forward"]), f"{of_peak:.0%}", *ratios, order]


def _fastest_flex(case: GridCase, tensors: list[Tensor]) -> tuple[str, Callable[[], Tensor]]:
    """Its time follows its blocks, so the order with the fewest is taken. Reordering is not timed."""
    masks = {}
    for name, order in case.orders.items():
        torch.compiler.reset()
        make = torch.compile(create_block_mask)
        masks[name] = make(case.mask_mod(order), None, None, case.length, case.length, device="cpu")
    best = max(masks, key=lambda name: (masks[name].sparsity(), masks[name].full_kv_num_blocks.sum()))
    ordered = (x[:, :, case.orders[best]] for x in tensors)
    return best, partial(torch.compile(flex_attention, dynamic=False), *ordered, block_mask=masks[best])
