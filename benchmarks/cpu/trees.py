"""Trees of tokens: their rate, their plans, drafts in a cache, and a model's training step."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import attnspec
from attnspec.backends.cpu.problem import NativePlan
from attnspec.compiler.batch import read_batch
from attnspec.compiler.layout import Layer
from attnspec.compiler.planner.build import run_time_plan
from benchmarks.cpu.harness import check, ms, race, row, table

Parents = NDArray[np.int64]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def from_runs(run_parents: list[int], sizes: list[int]) -> Parents:
    """A tree of runs of tokens, each of which goes on from the end of an earlier run, or from -1."""
    ends = np.cumsum(sizes)
    parents = np.arange(ends[-1]) - 1
    parents[ends - sizes] = np.append(ends - 1, -1)[run_parents]
    return parents


def answers(prompt: int, count: int, length: int) -> Parents:
    return from_runs([-1] + [0] * count, [prompt] + [length] * count)


def search(tokens: int) -> Parents:
    """Steps of 64 to 448 tokens, each after one of the last few, as a search of a model's thoughts makes."""
    rng = np.random.default_rng(0)
    sizes = [1024, *rng.integers(64, 449, tokens // 64)]
    return from_runs([-1, *(rng.integers(max(run - 8, 0), run) for run in range(1, len(sizes)))], sizes)[
        :tokens
    ]


def shapes(tokens: int) -> dict[str, Parents]:
    slots = np.arange(tokens)
    runs = tokens // 256
    return {
        "a prompt of half the tokens, with 8 answers": answers(tokens // 2, 8, tokens // 16),
        "the same with its answers interleaved": np.where(
            slots < tokens // 2, slots - 1, np.maximum(slots - 8, tokens // 2 - 1)
        ),
        "a prompt of 1,024, with answers of 32": answers(1024, tokens // 32 - 32, 32),
        "a search in steps of 64 to 448": search(tokens),
        "a binary tree of runs of 256": from_runs([(run - 1) // 2 for run in range(runs)], [256] * runs),
        "a leaf on every second token": np.maximum((slots - 1) // 2 * 2, -1),
    }


def _plan(layer: Layer, parents: Parents) -> NativePlan:
    return NativePlan(run_time_plan(layer, read_batch(layer, len(parents), heads=8, parents=parents[None])))


def _backward(layer: attnspec.Attention, qkv: list[Tensor], **keywords: object) -> None:
    leaves = [x.detach().requires_grad_() for x in qkv]
    layer(*leaves, **keywords).backward(qkv[0])


def rates() -> None:
    table(
        "Trees", "Tree", "ms", "Rate ÷ that of `global`", "With backward", "`local(1024)` ÷ on one sequence"
    )
    length = 8192
    qkv = list(torch.randn(3, 1, 8, length, 64))
    layers = attnspec.compile("global; local(1024)", backend="cpu")
    for name, parents in shapes(length).items():
        batch = attnspec.prepare(parents=parents[None])
        rows = [0, 1024, length // 2, length - 1]
        cells = []
        for layer, run in (layers[0], "forward"), (layers[0], "backward"), (layers[1], "forward"):
            expected = attnspec.reference(layer.layer, *qkv, parents=parents[None], rows=rows)
            check(layer(*qkv, batch=batch)[:, :, rows], expected)
            call = partial(layer, *qkv) if run == "forward" else partial(_backward, layer, qkv)
            times = race({"tree": partial(call, batch=batch), "plain": call}, rounds=3)
            share = attnspec.pairs(layer.layer, length, parents=parents) / attnspec.pairs(layer.layer, length)
            cells += [ms(times["tree"]), f"{share * times['plain'] / times['tree']:.2f}"]
        row(name, cells[0], *cells[1::2])


def planning() -> None:
    texts = "global", "sinks(4) | local(1024)", "local(128) | strided(128)"
    table(
        "Planning a new tree of 32K tokens, in ms",
        "Tree",
        *(f"`{text}`".replace("|", "\\|") for text in texts),
        "MB",
    )
    slots = np.arange(2**15)
    trees = shapes(2**15) | {
        "a binary tree of single tokens": (slots - 1) // 2,
        "each token after any earlier one": np.random.default_rng(0).integers(slots + 1) - 1,
    }
    layers = attnspec.parse("; ".join(texts))
    for name, parents in trees.items():
        times = race(
            {text: partial(_plan, layer, parents) for text, layer in zip(texts, layers, strict=True)}
        )
        plan = run_time_plan(layers[0], read_batch(layers[0], 2**15, parents=parents[None]))
        row(name, *map(ms, times.values()), f"{plan.nbytes / 1e6:.1f}")


def drafts() -> None:
    table(
        "Four layers' step of 16 drafts and `keep`, against 16 tokens in a row and `rollback`",
        "Pattern",
        "Cached",
        "ms",
        "Ratio",
    )
    q, (k, v) = torch.randn(1, 32, 16, 128), torch.randn(2, 1, 8, 16, 128)
    parents = (torch.arange(16)[None] - 1) // 2
    for text, cached in ("local(1024)", 4096), ("global", 4096), ("global", 16384):
        stack = attnspec.compile(text, backend="cpu", layers=4)
        cache = stack.new_cache(rollback=16)
        prompt = torch.randn(1, 8, 1024, 128)
        for layer in [*stack] * (cached // 1024):
            layer(prompt.repeat(1, 4, 1, 1), prompt, prompt, cache=cache)

        def tree(stack=stack, cache=cache) -> None:
            for layer in stack:
                layer(q, k, v, cache=cache, parents=parents)
            cache.keep([[0, 1, 3]])
            cache.rollback(3)

        def in_a_row(stack=stack, cache=cache) -> None:
            for layer in stack:
                layer(q, k, v, cache=cache)
            cache.rollback(16)

        times = race({"tree": tree, "row": in_a_row})
        row(f"`{text}`", f"{cached // 1024}K", ms(times["tree"]), f"{times['tree'] / times['row']:.2f}")


def training() -> None:
    from transformers import AutoModelForCausalLM

    from attnspec import hf

    stock, ours = (AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train() for _ in range(2))
    hf.apply(ours)
    prompt, count, length = 2048, 8, 256
    ids = torch.randint(stock.config.vocab_size, (count, prompt + length))
    ids[:, :prompt] = ids[0, :prompt]
    advantages = torch.randn(count, 1)

    def loss(logits: Tensor, rows: slice) -> Tensor:
        chosen = logits.log_softmax(-1).gather(2, ids[rows, prompt:, None])[..., 0]
        return -(advantages[rows] * chosen).sum() / (count * length)

    def on_rows() -> None:
        stock.zero_grad()
        for first in range(0, count, 2):  # two rows at a time, to bound the memory
            rows = slice(first, first + 2)
            loss(stock(ids[rows], logits_to_keep=length + 1, use_cache=False).logits[:, :-1], rows).backward()

    def on_tree() -> None:
        ours.zero_grad()
        tree = attnspec.prefix_tree(ids)
        slots = torch.stack(tree.paths)[:, prompt - 1 : -1]
        output = ours(tree.input_ids, parents=tree.parents, logits_to_keep=slots.flatten(), use_cache=False)
        loss(output.logits.view(count, length, -1), slice(None)).backward()

    times = race({"rows": on_rows, "tree": on_tree}, rounds=1)
    # As a share of each gradient's norm.
    pairs = zip(stock.parameters(), ours.parameters(), strict=True)
    error = max(((a.grad - b.grad).norm() / a.grad.norm()).item() for a, b in pairs)
    assert error < 1e-3, error
    print(
        f"\nA training step of SmolLM2 takes {times['tree']:.1f} s on the tree, and {times['rows']:.1f} s on "
        f"eight rows: {times['rows'] / times['tree']:.1f}×. Gradients differ by up to {error:.0e}."
    )
