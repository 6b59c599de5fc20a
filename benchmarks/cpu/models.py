"""A whole model: SmolLM2-135M in bfloat16, as transformers runs it and after `attnspec.hf.apply`."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.cpu.harness import row, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FITTED = Path(__file__).parents[1] / "smollm2_8k.attn"
ROUNDS = {16: 5, 128: 5, 1024: 3, 8192: 1}  # for each length of the prompt
STEPS = 64

Model = Callable[..., Any]


def load() -> dict[str, tuple[Model, Model]]:
    """Returns each contender's model for the prompt, and its model for the steps."""
    from transformers import AutoModelForCausalLM

    import attnspec.hf

    stock = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    own = attnspec.hf.apply(copy.deepcopy(stock))
    fitted = attnspec.hf.apply(copy.deepcopy(stock), attnspec.load(FITTED))
    return {
        "transformers": (stock, stock),
        "`hf.apply(model)`": (own, own),
        "a fitted file": (fitted, fitted),
        "the same, compiled": (fitted, torch.compile(fitted, fullgraph=True)),
    }


def seconds_of(model: Model, ids: Tensor, cache: Any) -> tuple[float, Any]:
    """Returns the time of one call, and its output."""
    start = time.perf_counter()
    output = model(ids, cache=cache, logits_to_keep=1)
    return time.perf_counter() - start, output


@torch.no_grad()
def smollm2() -> None:
    models = load()
    table("SmolLM2-135M, tokens a second", "Prompt", "Part", *models)
    for length, rounds in ROUNDS.items():
        ids = torch.randint(1000, 20000, (1, length + STEPS + 1))
        prompts: dict[str, list[float]] = {name: [] for name in models}
        steps: dict[str, list[float]] = {name: [] for name in models}
        for _ in range(rounds):
            outputs = {}
            for name, (model, _) in models.items():
                seconds, outputs[name] = seconds_of(model, ids[:, :length], None)
                prompts[name].append(seconds)
            for step, token in enumerate(ids[:, length:].split(1, 1)):
                for name, (_, model) in models.items():
                    seconds, outputs[name] = seconds_of(model, token.clone(), outputs[name].past_key_values)
                    steps[name] += [seconds] if step else []  # the first may compile
        stock, own, fitted, compiled = (output.logits.float() for output in outputs.values())
        for got, expected in (own, stock), (compiled, fitted):
            assert (got.softmax(2) - expected.softmax(2)).abs().sum() < 0.2
        for part, tokens, times in ("prefill", length, prompts), ("decoding", 1, steps):
            average = statistics.mean if part == "decoding" else statistics.median  # some steps make room
            rates = [tokens / average(each) for each in times.values()]
            ours = (f"{rate:,.{0 if rate > 100 else 1}f} ({rate / rates[0]:.2f}×)" for rate in rates[1:])
            row(f"{length:,}", part, f"{rates[0]:,.{0 if rates[0] > 100 else 1}f}", *ours)
