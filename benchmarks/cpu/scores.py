"""Scores, and masks that come as tensors, beside the same window without them and compiled FlexAttention."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnspec
from attnspec.compiler.batch import read_batch
from attnspec.compiler.planner import build_plan
from benchmarks.cpu.harness import (
    Problem,
    check,
    ms,
    race,
    row,
    share,
    table,
)
from benchmarks.cpu.peak import spin

_WINDOW = Problem("local(1024)")
_HEADS, _LENGTH = _WINDOW.heads, _WINDOW.length
_ROWS = [0, 700, _LENGTH - 1]

# The options, the shape of the input `t`, and the same as a function of it and of a score_mod's arguments.
_SCORES: list[tuple[str, tuple[int, ...], Callable[..., Tensor]]] = [
    ("softcap=30", (), lambda t, qk, b, h, i, j: 30 * torch.tanh(qk / 30)),
    ("alibi", (), lambda t, qk, b, h, i, j: qk - torch.exp2(-1.0 - h) * (i - j)),
    (
        "score = qk + t[h, clamp(i - j, 0, 127)]",
        (_HEADS, 128),
        lambda t, qk, b, h, i, j: qk + t[h, (i - j).clamp(0, 127)],
    ),
    (
        "score = qk + t[b, h, i] - t[b, h, j]",
        (1, _HEADS, _LENGTH),
        lambda t, qk, b, h, i, j: qk + t[b, h, i] - t[b, h, j],
    ),
    ("score = tanh(qk) * t[h] + qk", (_HEADS,), lambda t, qk, b, h, i, j: qk.tanh() * t[h] + qk),
    (
        "score = log(1 + exp(qk)) * sigmoid(qk)",
        (),
        lambda t, qk, b, h, i, j: (1 + qk.exp()).log() * qk.sigmoid(),
    ),
    ("score = (1 + abs(qk)) ** 0.7", (), lambda t, qk, b, h, i, j: (1 + qk.abs()) ** 0.7),
    ("score = qk + t[h, i * j % 97]", (_HEADS, 97), lambda t, qk, b, h, i, j: qk + t[h, i * j % 97]),
    ("score = qk + t[i, j]", (_LENGTH, _LENGTH), lambda t, qk, b, h, i, j: qk + t[i, j]),
]


def scores() -> None:
    columns = "ms", "Share of the peak", "÷ no score", "With backward ÷ no score", "FlexAttention ÷ ours"
    table("Scores on `local(1024)`", "`with`", *columns)
    blocks = create_block_mask(
        lambda b, h, i, j: (j <= i) & (i - j < 1024), None, None, _LENGTH, _LENGTH, "cpu"
    )
    for options, shape, score_mod in _SCORES:
        module = attnspec.compile(f"input t; local(1024) with {options}", backend="cpu")[0]
        inputs = {"t": torch.randn(shape)} if shape else {}
        forward = partial(module, *_WINDOW.tensors, inputs=inputs)
        torch.compiler.reset()
        flex = torch.compile(flex_attention, dynamic=False)
        runs = {
            "peak": spin,
            "forward": forward,
            "plain": _WINDOW.run,
            "training": _training(module, inputs),
            "plain training": _training(_WINDOW.module, {}),
            "flex": partial(flex, *_WINDOW.tensors, _as_score_mod(score_mod, inputs.get("t")), blocks),
        }
        check(
            forward()[:, :, _ROWS],
            attnspec.reference(module.layer, *_WINDOW.tensors, inputs=inputs, rows=_ROWS),
        )
        check(runs["flex"](), forward(), 1e-4)
        times = race(runs)
        pairs = ("forward", "plain"), ("training", "plain training"), ("flex", "forward")
        row(
            f"`{options}`",
            ms(times["forward"]),
            f"{share(_WINDOW.flops, times['forward'], times['peak']):.0%}",
            *(f"{times[a] / times[b]:.2f}×" for a, b in pairs),
        )


def masks() -> None:
    table("Masks that come as tensors", "Case", "Plan, ms", "ms", "Share of the peak")
    blocks = torch.rand(_HEADS, _LENGTH // 64, _LENGTH // 64) < 0.1
    tiles = blocks[0].repeat_interleave(64, 0).repeat_interleave(64, 1)
    cases = {
        "a window for each head, 64 to 2,048": ("local(t[h])", torch.linspace(64, 2048, _HEADS).long()),
        "16 buckets for each head": (
            "where(t[b, h, i] == t[b, h, j])",
            torch.randint(16, (1, _HEADS, _LENGTH)),
        ),
        "a tenth of the blocks of 64, for each head": ("where(t[h, i // 64, j // 64])", blocks),
        "a full mask with half the pairs of such blocks": (
            "where(t[i, j])",
            tiles & (torch.rand(tiles.shape) < 0.5),
        ),
    }
    for name, (text, values) in cases.items():
        module, inputs = attnspec.compile(f"input t; {text}", backend="cpu")[0], {"t": values}
        forward = partial(module, *_WINDOW.tensors, batch=attnspec.prepare(inputs=inputs))
        check(
            forward()[:, :, _ROWS],
            attnspec.reference(module.layer, *_WINDOW.tensors, inputs=inputs, rows=_ROWS),
        )
        plan = partial(
            build_plan, module.layer, read_batch(module.layer, _LENGTH, heads=_HEADS, inputs=inputs)
        )
        times = race({"peak": spin, "plan": plan, "forward": forward}, rounds=3)
        of_peak = share(4 * _WINDOW.dim * plan().pairs, times["forward"], times["peak"])
        row(name, ms(times["plan"]), ms(times["forward"]), f"{of_peak:.0%}")


def _as_score_mod(function: Callable[..., Tensor], t: Tensor | None) -> Callable[..., Tensor]:
    return lambda qk, b, h, i, j: function(t, qk, b, h, i, j)


def _training(module: Any, inputs: dict[str, Tensor]) -> Callable[[], Any]:
    qkv = [x.detach().requires_grad_() for x in _WINDOW.tensors]
    learned = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    grad = torch.randn_like(qkv[0])
    return lambda: torch.autograd.grad(module(*qkv, inputs=learned), [*qkv, *learned.values()], grad)
