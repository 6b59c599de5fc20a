"""Whole sequences: forward, backward, other shapes and other lengths."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.cases import CASES, MASK_MODS
from benchmarks.cpu.harness import (
    Problem,
    check,
    ms,
    race,
    row,
    share,
    table,
)
from benchmarks.cpu.onnx_peer import group_query_attention
from benchmarks.cpu.peak import spin

_WINDOWS = {"causal": -1, "local": 1024, "narrow": 128}


def compiled_flex(name: str, problem: Problem) -> Callable[[], Any]:
    torch.compiler.reset()  # past its limit of recompilations, FlexAttention would run eagerly
    make = torch.compile(create_block_mask) if problem.length > 8192 else create_block_mask
    mask = make(MASK_MODS[name], None, None, problem.length, problem.length, device="cpu")
    return partial(torch.compile(flex_attention, dynamic=False), *problem.tensors, block_mask=mask)


def sdpa(problem: Problem) -> Callable[..., Tensor]:
    """With a mask, made beforehand in the form that SDPA computes with; without one where it needs none."""
    if problem.text == "global":
        return partial(scaled_dot_product_attention, is_causal=True)
    return partial(scaled_dot_product_attention, attn_mask=torch.where(problem.mask, 0.0, -torch.inf))


def forward() -> None:
    peers = "FlexAttention", "SDPA", "ONNX Runtime"
    table("Forward", "Case", "Pattern", "ms", "Share of the peak", *(f"{peer} ÷ ours" for peer in peers))
    rates = []
    for name, text in CASES.items():
        problem = Problem(text)
        runs: dict[str, Callable[[], Any]] = {"peak": spin, "ours": problem.run}
        if name in MASK_MODS:
            runs["FlexAttention"] = compiled_flex(name, problem)
            runs["SDPA"] = partial(sdpa(problem), *problem.tensors)
        if name in _WINDOWS:
            runs["ONNX Runtime"] = group_query_attention(*problem.tensors, window=_WINDOWS[name])
        times = race(runs)
        problem.check(out := problem.run())
        for peer in runs.keys() & {*peers}:
            check(runs[peer](), out)
        of_peak = share(problem.flops, times["ours"], times["peak"])
        ratios = (f"{times[peer] / times['ours']:.1f}×" if peer in times else "" for peer in peers)
        row(name, f"`{text}`".replace("|", "\\|"), ms(times["ours"]), f"{of_peak:.0%}", *ratios)
        rates.append(spin() / times["peak"] / 1e9)
    print(f"\nThe peak was {min(rates):.0f} to {max(rates):.0f} GFLOP/s.")


def _step(attend: Callable[..., Tensor], leaves: list[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(attend(*leaves), leaves, grad)


def training() -> None:
    table("Forward and backward", "Case", "ms", "SDPA ÷ ours")
    for name in ("causal", "local", "longformer", "strided"):
        problem = Problem(CASES[name])
        leaves, grad = [x.requires_grad_() for x in problem.tensors], torch.randn_like(problem.tensors[0])
        runs = {
            "ours": partial(_step, problem.module, leaves, grad),
            "sdpa": partial(_step, sdpa(problem), leaves, grad),
        }
        times = race(runs, rounds=3)
        for ours, theirs in zip(runs["ours"](), runs["sdpa"](), strict=True):
            check(ours, theirs)
        row(name, ms(times["ours"]), f"{times['sdpa'] / times['ours']:.1f}×")


def dtypes() -> None:
    """Head size 128, but for the image."""
    columns = "float32, ms", "Share of its peak", "bfloat16, ms", "Share of its peak"
    table("Both dtypes", "Pattern", *columns, "With backward, float32 ÷ bfloat16")
    image = "bidirectional; grid y=128, x=128; along(y, nearest(7)) & along(x, nearest(7))"
    texts = "global", "local(1000)", "local(128)", "local(128) | strided(128)"
    for plain in *(Problem(text, dim=128) for text in texts), Problem(image, 128**2, 4, 4):
        cells, steps = [], {}
        for problem in plain, replace(plain, dtype=torch.bfloat16):
            times = race({"peak": partial(spin, problem.dtype), "ours": problem.run})
            problem.check(problem.run())
            of_peak = share(problem.flops, times["ours"], times["peak"], problem.dtype)
            cells += ms(times["ours"]), f"{of_peak:.0%}"
            leaves = [x.detach().requires_grad_() for x in problem.tensors]
            steps[str(problem.dtype)] = partial(_step, problem.module, leaves, torch.randn_like(leaves[0]))
        wide, narrow = race(steps, rounds=3).values()
        row(f"`{plain.text}`".replace("|", "\\|"), *cells, f"{wide / narrow:.2f}×")


SHAPES: dict[str, dict[str, Any]] = {
    "Head size 128": {"dim": 128},
    "32/8 heads": {"heads": 32},
    "80K tokens": {"length": 80 * 1024},
    "32K packed": {"length": 32 * 1024, "packed": True},
}


def shapes() -> None:
    table("Share of the peak at other shapes", "Case", *SHAPES)
    for name, text in CASES.items():
        cells = []
        for change in SHAPES.values():
            problem, outs = replace(Problem(text), **change), [None]
            rounds = 1 if name == "causal" and problem.length > 2**16 else 3

            def ours(problem: Problem = problem, outs: list[Any] = outs) -> None:
                outs[0] = None  # freed first, as a layer's last output would be
                outs[0] = problem.run()

            times = race({"peak": spin, "ours": ours}, rounds)
            problem.check(outs[0])  # type: ignore[arg-type]
            cells.append(f"{share(problem.flops, times['ours'], times['peak']):.0%}")
        row(name, *cells)


def short() -> None:
    lengths = (1, 16, 64, 128, 256, 512)
    table("Short inputs: SDPA ÷ ours", "Case", *(f"{length} token{'s' * (length > 1)}" for length in lengths))
    for name in MASK_MODS:
        ratios = []
        for length in lengths:
            problem = Problem(CASES[name], length)
            times = race({"ours": problem.run, "sdpa": partial(sdpa(problem), *problem.tensors)}, turn=0.03)
            problem.check(problem.run())
            ratios.append(f"{times['sdpa'] / times['ours']:.2f}×")
        row(name, *ratios)


def lengths(picture: str = "docs/img/time-against-length.png") -> None:
    import matplotlib.pyplot as plt

    all_lengths = [4**power for power in range(5, 11)]
    contenders: dict[str, tuple[str, int, Callable[[Problem], Callable[[], Any]]]] = {
        "SDPA, causal": ("causal", 2**16, lambda problem: partial(sdpa(problem), *problem.tensors)),
        "FlexAttention, strided": ("strided", 2**16, partial(compiled_flex, "strided")),
        "FlexAttention, streaming": ("streaming", 2**16, partial(compiled_flex, "streaming")),
        "attnspec, causal": ("causal", 2**16, lambda problem: problem.run),
        "attnspec, strided": ("strided", 2**20, lambda problem: problem.run),
        "attnspec, streaming": ("streaming", 2**20, lambda problem: problem.run),
    }
    table("Milliseconds against length, one head", "", *(f"{n // 1024:,}K" for n in all_lengths))
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for label, (name, longest, prepare) in contenders.items():
        times = []
        for problem in (Problem(CASES[name], n, heads=1, kv_heads=1) for n in all_lengths if n <= longest):
            times.append(race({label: (run := prepare(problem))}, rounds=3)[label])
            problem.check(run())
        row(label, *map(ms, times), *[""] * (len(all_lengths) - len(times)))
        style = "o-" if label.startswith("attnspec") else "x--"
        colour = f"C{['streaming', 'strided', 'causal'].index(name)}"
        axes.loglog(all_lengths[: len(times)], times, style, color=colour, label=label)
    axes.set_xticks(all_lengths, ["1K", "4K", "16K", "64K", "256K", "1M"])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="tokens", ylabel="seconds", title="Forward on the CPU: float32, one head of 64")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=110)
