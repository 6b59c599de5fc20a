"""The windows that `fit` may give each KV head, their price in bytes and in loss, and how it picks them.

A **head** here is what the cache keeps apart: a KV head, or a layer's latent. Each may keep the model's own
pattern, or be narrowed to a few sinks and a window. An **owner** is a layer that caches keys; layers that
read its keys make its choice. `Choices` counts the bytes, `Profiler` estimates the losses on quizzes
(`corpus.py`), and `allocate` spends a budget.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from attnspec import dsl
from attnspec.analysis.costs import Sizes, cost, kept_keys
from attnspec.compiler import ir
from attnspec.compiler.batch import Ints
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.printer import pattern_text
from attnspec.hf import context, discover, patch
from attnspec.hf.context import Arguments
from attnspec.hf.evaluate.corpus import Quiz
from attnspec.module import Attention, compile
from attnspec.runtime.cache.allocator import most_slots

SINKS = 4
_NARROWEST = 32  # a narrower window would be mostly spare room
_FACT_WEIGHT = 0.05  # a nat on each fact counts as this many on each token of text
_MOST_LOGITS = 2**27

# For each owner, an index into `Choices.windows` for each of its heads. One past the last window stands for
# the model's own pattern.
Choice = dict[int, Ints]
# For each owner, what the model loses by each index on each head: (heads, windows + 1).
Losses = Mapping[int, NDArray[np.float64]]


class Choices:
    """The choices for a model whose own layout is `own`, on texts of `length` tokens, and their sizes."""

    def __init__(self, own: Layout, length: int, dtype: object, own_bytes: int | None = None) -> None:
        """`own_bytes` are those of the model's own cache, if its sizes do not give them."""
        self.own = own
        self.length = length
        self.dtype = dtype
        # The windows are the powers of two up to two thirds of the length.
        first_power = max(min(_NARROWEST, length // 16), 2).bit_length() - 1
        self.windows = [2**power for power in range(first_power, (2 * length // 3).bit_length())]
        self._sizes = Sizes.of_layers(own, dtype)
        self.owners = {layer.number: own.kv_owner(layer).number for layer in own if layer.attends}
        self.heads = {
            owner: 1 if self._sizes[owner].latent_dim else self._sizes[owner].kv_heads or 1
            for owner in self.owners.values()
        }
        # For each index, the layout in which all heads have it.
        self.uniform = [self.layout(self.all_at(index)) for index in range(len(self.windows) + 1)]
        kept = [self._kept(layout) for layout in self.uniform]
        # For each owner, the keys that each head keeps under each index: (heads, windows + 1).
        self.keys = {owner: np.stack([by_owner[owner] for by_owner in kept], 1) for owner in self.heads}

        counted = cost(own, length, dtype=dtype).cache_bytes
        if counted is None or not self.heads:
            raise ValueError("this model has no attention layers, or a cache of unknown size")
        own_keys = [(keys[:, -1], self.key_bytes(owner)) for owner, keys in self.keys.items()]
        # transformers keeps one key fewer than a window has.
        not_kept = sum(int((keys < length).sum()) * size for keys, size in own_keys)
        self.own_bytes: int = own_bytes or counted - not_kept
        # What no choice changes, such as mixers' states.
        self._other_bytes = counted - sum(int(keys.sum()) * size for keys, size in own_keys)

    def with_kv_heads(self, kv_heads: Mapping[int, int]) -> Choices:
        """Returns the choices if each layer attends with that many. Some repeat those that they cache."""
        layers = []
        for layer, sizes in zip(self.own, self._sizes, strict=True):
            if layer.attends and not sizes.latent_dim and kv_heads[layer.number] != sizes.kv_heads:
                layer = replace(layer, model=replace(layer.model, kv_heads=kv_heads[layer.number]))
            layers.append(layer)
        if tuple(layers) == self.own.layers:
            return self
        return Choices(Layout(tuple(layers)), self.length, self.dtype, self.own_bytes)

    def all_at(self, index: int) -> Choice:
        """Returns the choice in which every head has that index."""
        return {owner: np.full(heads, index) for owner, heads in self.heads.items()}

    def key_bytes(self, owner: int) -> int:
        """Returns the bytes that one token takes on one of the owner's heads."""
        return (self._sizes[owner].cached_bytes or 0) // self.heads[owner]

    def _kept(self, layout: Layout) -> dict[int, Ints]:
        """Returns how many keys each head of each owner keeps under the layout."""
        kept = kept_keys(layout, self.length)
        return {owner: np.broadcast_to(kept[owner].by_head, heads) for owner, heads in self.heads.items()}

    def _bytes_for(self, owner: int, keys: Ints) -> int:
        return most_slots(keys.tolist(), self.length) * self.key_bytes(owner)

    def layer_bytes(self, owner: int, chosen: Ints) -> int:
        """Returns the bytes of the owner's cache if its heads have those indices."""
        return self._bytes_for(owner, self.keys[owner][np.arange(len(chosen)), chosen])

    def most_bytes(self, choice: Choice) -> int:
        """Returns the most bytes that the real cache takes, with its spare room."""
        return self._other_bytes + sum(self.layer_bytes(owner, chosen) for owner, chosen in choice.items())

    def uniform_window(self, budget: float) -> tuple[int, Layout]:
        """Returns the widest window for all heads that fits, or else the narrowest, and its layout."""

        def is_too_large(window: int) -> bool:
            kept = self._kept(self._with_window(window))
            size = sum(self._bytes_for(owner, keys) for owner, keys in kept.items())
            return self._other_bytes + size > budget

        wider = range(self.windows[0] + 1, self.length - SINKS + 1)
        window = self.windows[0] + bisect_left(wider, True, key=is_too_large)
        return window, self._with_window(window)

    def _with_window(self, window: int) -> Layout:
        return dsl.parse(self._file(self.all_at(0), [window]))

    def layout(self, choice: Choice) -> Layout:
        """Returns the layout of a choice."""
        return dsl.parse(self.text(choice))

    def text(self, choice: Choice) -> str:
        """Returns the pattern file of a choice."""
        return self._file(choice, self.windows)

    def _file(self, choice: Choice, windows: Sequence[int]) -> str:
        own = self.own
        model = own.model
        # The lines before the first layer: sizes, inputs and any grid.
        lines = str(Layout((replace(own[0], model=model),))).splitlines()[:-1]
        lines += ["", f"def recent(w) = sinks({SINKS}) | local(w)"]
        groups = {self._group(number) for number, owner in self.owners.items() if len({*choice[owner]}) > 1}
        names_kv_head = len(groups) == 1 and groups != {1}
        if names_kv_head:
            lines.append(f"let kv = h // {min(groups)}  # the KV head")
        statements = []
        for layer in own:
            if not layer.attends:
                statements.append(layer.statement(model))
                continue
            size = self._group(layer.number)
            chosen = choice[self.owners[layer.number]]
            head = "h"
            if size != 1:
                head = "kv" if names_kv_head else f"h // {size}"
            # What follows the pattern: a mixer, and the options.
            rest = replace(layer, pattern=ir.TRUE).statement(model).removeprefix(pattern_text(ir.TRUE))
            statements.append(_narrowed(layer, _by_head(chosen, windows, head)) + rest)
        width = min(max(map(len, statements)), 100)
        numbered = [f"{statement:{width}}  # layer {number}" for number, statement in enumerate(statements)]
        return "\n".join([*lines, "", *numbered]) + "\n"

    def _group(self, number: int) -> int:
        """Returns how many of a layer's query heads share each choice."""
        return (self._sizes[number].heads or 1) // self.heads[self.owners[number]]


def allocate(choices: Choices, losses: Losses, budget: float) -> Choice:
    """Returns a choice within a budget of bytes.

    From the narrowest windows, it takes the widening with the most gain for a byte, until none fits.
    """
    chosen = choices.all_at(0)
    spare = budget - choices.most_bytes(chosen)
    queue: list[tuple[float, int, int, int]] = []  # (change of the loss for a byte, owner, head, index)

    def offer(owner: int, head: int, below: int) -> None:
        """Queues the head's best widening to an index under `below`. Of equal ones, that is the widest."""
        now = chosen[owner][head]
        keys = choices.keys[owner][head]
        loss = losses[owner][head]
        added = (keys - keys[now]) * choices.key_bytes(owner)
        # A wider choice that keeps no more keys is free.
        rates = [
            ((loss[index] - loss[now]) / added[index] if added[index] else -np.inf, -index)
            for index in range(now + 1, below)
        ]
        if rates:
            rate, index = min(rates)
            heapq.heappush(queue, (rate, owner, head, -index))

    count = len(choices.windows) + 1
    for owner, heads in choices.heads.items():
        for head in range(heads):
            offer(owner, head, count)
    while queue:
        _, owner, head, index = heapq.heappop(queue)
        wider = chosen[owner].copy()
        wider[head] = index
        added = choices.layer_bytes(owner, wider) - choices.layer_bytes(owner, chosen[owner])
        if added <= spare:
            chosen[owner] = wider
            spare -= added
            offer(owner, head, count)
        else:
            offer(owner, head, index)  # a smaller step may still fit
    return chosen


def _by_head(chosen: Ints, windows: Sequence[int], head: str) -> str:
    """Returns a text such as `global if kv == 1 else recent(256) if kv in (0, 3) else recent(32)`."""
    parts = []
    for index in sorted({*chosen.tolist()}, reverse=True):
        heads = np.flatnonzero(chosen == index).tolist()
        test = f"{head} == {heads[0]}" if len(heads) == 1 else f"{head} in {tuple(heads)}"
        parts.append((f"recent({windows[index]})" if index < len(windows) else "global", test))
    return "".join(f"{pattern} if {test} else " for pattern, test in parts[:-1]) + parts[-1][0]


def _narrowed(layer: Layer, limit: str) -> str:
    """Returns the layer's own pattern cut to `limit`, as text. Terms for images and prefixes stay whole."""
    whole = [
        term for term in layer.terms if isinstance(term, ir.Ahead) or Layer(0, term).inputs_for(Use.TOKEN)
    ]
    plain = ir.any_of(*(term for term in layer.terms if term not in whole))
    own = pattern_text(plain)
    if " if " in limit and (own != "global" or whole or layer.mixer):
        limit = f"({limit})"
    if limit == "global":
        limit = own
    elif own != "global":
        limit = f"({own}) & {limit}" if isinstance(plain, ir.Or) else f"{own} & {limit}"
    return " | ".join([limit, *map(pattern_text, whole)])


@torch.no_grad()
def kv_heads(model: PreTrainedModel, tokens: list[int]) -> dict[int, int]:
    """Returns how many KV heads each layer of a patterned model attends with, from a call on those tokens."""
    counts = {}

    def note(module: Attention, qkv: tuple[Tensor, ...]) -> None:
        counts[module.layer.number] = qkv[1].shape[1]

    with ExitStack() as undo:
        for module in patch.decoder_stack(model):
            undo.enter_context(module.register_forward_pre_hook(note))
        out = model(torch.tensor([tokens], device=model.device), use_cache=False, return_dict=True)
    if "logits" not in out or out.logits.shape[:-1] != (1, len(tokens)):
        raise ValueError(
            f"fit needs logits for each token and no others, which {type(model).__name__} does not give"
        )
    return counts


class Profiler:
    """Sums up `losses` over quizzes, for a model that `apply` has given its own pattern.

    A window changes a head's output by some `d`, and the loss by about `g·d + (g·d)² / 2` at each token,
    where `g` is the loss's gradient there. The square stands for the curvature, as in the Fisher information.
    So one backward pass prices every window on every head, and forms nothing larger than a layer's output.
    """

    def __init__(self, model: PreTrainedModel, choices: Choices) -> None:
        self.model = model
        self.choices = choices
        self.windows = [compile(layout) for layout in choices.uniform[:-1]]
        self.losses: Losses = {owner: np.zeros(keys.shape) for owner, keys in choices.keys.items()}

    @torch.inference_mode(False)
    @torch.enable_grad()
    def add(self, quiz: Quiz, choice: Choice, share: float) -> None:
        """Adds one forward and backward pass, in which outputs move by `share` towards those under `choice`.

        Under its own pattern a model is sure of what it copies, and so has almost no gradient there.
        """
        chosen = compile(self.choices.layout(choice))
        # The anchor's gradient draws the backward pass through each layer.
        anchor = torch.zeros((), requires_grad=True)
        ids = torch.tensor(quiz.tokens, device=self.model.device)
        is_planted = torch.zeros(len(ids), dtype=torch.bool)
        is_planted[sorted(quiz.planted)] = True
        is_planted |= is_planted.roll(-1)  # and the tokens that predict those
        text = (~is_planted[:-1]).nonzero()[:, 0]
        logits = len(text) * self.model.config.get_text_config().vocab_size
        text = text[:: max(-(-logits // _MOST_LOGITS), 1)]  # evenly spaced ones, if all are too many
        answers = torch.tensor(
            [t - 1 for question in quiz.questions for t in question.answer], dtype=torch.int64
        )
        # Each token's weights of the two terms. For text, the first averages to 0 and is mostly noise.
        linear = is_planted * _FACT_WEIGHT / max(len(quiz.questions), 1)
        square = torch.where(is_planted, linear, 1 / max(len(text), 1)) / 2

        def mix(layer: Attention, tensors: tuple[Tensor, ...], keywords: Arguments, output: Tensor) -> Tensor:
            number = layer.layer.number
            mixed = output.lerp(chosen[number](*tensors, **keywords), share)
            price = partial(self._price, number, keywords, linear, square)
            return _OnGradient.apply(price, anchor, mixed, output, *tensors)

        with ExitStack() as undo:
            undo.enter_context(_checkpointed(self.model))
            for layer in patch.decoder_stack(self.model):
                undo.enter_context(layer.register_forward_hook(mix, with_kwargs=True))
            loss = self._loss(ids, torch.cat([text, answers]).to(ids.device))
            torch.autograd.grad(loss, anchor, allow_unused=True)
        if not all(np.isfinite(losses).all() for losses in self.losses.values()):
            raise ValueError(f"the model's gradients are not finite in {self.model.dtype}: try a wider dtype")

    def _loss(self, ids: Tensor, places: Tensor) -> Tensor:
        """Returns the summed loss of the predictions made at those places."""
        if discover.argument_named(self.model, "logits_to_keep"):
            logits = self.model(ids[None], use_cache=False, return_dict=True, logits_to_keep=places).logits[0]
        else:
            logits = self.model(ids[None], use_cache=False, return_dict=True).logits[0, places]
        return torch.nn.functional.cross_entropy(
            logits.float(), ids[places + 1].to(logits.device), reduction="sum"
        )

    def _price(
        self,
        number: int,
        keywords: Arguments,
        linear: Tensor,
        square: Tensor,
        gradient: Tensor,
        output: Tensor,
        *tensors: Tensor,
    ) -> None:
        """Adds each window's effect on layer `number`, which gave `output` for `tensors` q, k and v."""
        losses = self.losses[self.choices.owners[number]]
        for index, stack in enumerate(self.windows):
            change = stack[number](*tensors, **keywords).float() - output
            effect = (gradient * change).sum(3).view(len(losses), -1, len(linear)).sum(1).cpu()
            losses[:, index] += (effect * linear + effect.square() * square).sum(1).numpy()


class _OnGradient(torch.autograd.Function):
    """Gives `out`, and in backward calls a function with its gradient and the other tensors.

    A tensor's hook would hold those itself, and so keep what checkpointing is to drop.
    """

    @staticmethod
    def forward(ctx: Any, hear: Callable[..., None], anchor: Tensor, out: Tensor, *others: Tensor) -> Tensor:
        ctx.hear = hear
        ctx.save_for_backward(*others)
        return out.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        others = ctx.saved_tensors
        ctx.hear(gradient, *others)
        return None, None, gradient, *(None for _ in others)


@contextmanager
def _checkpointed(model: PreTrainedModel) -> Iterator[None]:
    """Checkpoints each layer within the block. transformers would only in training mode, with dropout on."""
    layers = {
        layer: vars(layer).get("forward")
        for layer in model.modules()
        if isinstance(layer, GradientCheckpointingLayer)
    }
    try:
        for layer in layers:
            layer.forward = partial(
                context.under_one_step, partial(checkpoint, use_reentrant=False), layer.forward
            )
        yield
    finally:
        for layer, forward in layers.items():
            vars(layer).pop("forward", None)
            if forward is not None:
                layer.forward = forward
