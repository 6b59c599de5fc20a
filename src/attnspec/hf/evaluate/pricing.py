"""Estimates what a model would lose by each of the choices of `windows.py`, from a few passes over quizzes.

`windows.py` defines a head and an owner, and `corpus.py` a quiz.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from attnspec.hf import context, discover, patch
from attnspec.hf.context import Arguments
from attnspec.hf.evaluate.corpus import Quiz
from attnspec.hf.evaluate.windows import BITS, Choice, Choices, Losses
from attnspec.module import Attention, compile

_FACT_WEIGHT = 0.05  # a nat on each fact counts as this many on each token of text
_COPY_WEIGHT = 0.3  # and all of a head's attention to the tokens that are copied as this many
_MARKS = 64  # by which those tokens are told apart
_ROUNDING_WEIGHT = 3  # a key's error is the same for all its queries, so their effects add up
_MOST_LOGITS = 2**27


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
    """Sums up losses over quizzes, for a model that `apply` has given its own pattern.

    A window changes a head's output by some `d`, and the loss by about `g·d + (g·d)² / 2` at each token,
    where `g` is the loss's gradient there. The square stands for the curvature, as in the Fisher information.
    So one backward pass prices every window on every head, and forms nothing larger than a layer's output.
    Rounding is priced likewise, for a whole layer.

    Gradients miss a head that copies a fact while others do so too. So a window is also charged for the
    attention that it would take from the very tokens that are being copied.
    """

    def __init__(self, model: PreTrainedModel, choices: Choices) -> None:
        self.model = model
        self.choices = choices
        self.windows = [compile(layout) for layout in choices.uniform[:-1]]
        self.own = compile(choices.uniform[-1])
        whole = choices.all_at(len(choices.windows))
        self.rounded = [
            compile(choices.with_bits(dict.fromkeys(choices.may_round, bits)).layout(whole))
            for bits in (BITS[1:] if choices.may_round else ())
        ]
        self.by_gradient: Losses = {owner: np.zeros(keys.shape) for owner, keys in choices.keys.items()}
        self.by_copying: Losses = {owner: np.zeros(keys.shape) for owner, keys in choices.keys.items()}
        self.by_bits: Losses = {owner: np.zeros(len(BITS)) for owner in choices.may_round}

    @property
    def losses(self) -> Losses:
        """What each window on each head loses, in all."""
        return {owner: x + _COPY_WEIGHT * self.by_copying[owner] for owner, x in self.by_gradient.items()}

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
            price = partial(self._price, number, keywords, quiz, linear, square)
            return _OnGradient.apply(price, anchor, mixed, output, *tensors)

        with ExitStack() as undo:
            undo.enter_context(_checkpointed(self.model))
            for layer in patch.decoder_stack(self.model):
                undo.enter_context(layer.register_forward_hook(mix, with_kwargs=True))
            loss = self._loss(ids, torch.cat([text, answers]).to(ids.device))
            torch.autograd.grad(loss, anchor, allow_unused=True)
        if not all(np.isfinite(x).all() for x in (*self.losses.values(), *self.by_bits.values())):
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
        quiz: Quiz,
        linear: Tensor,
        square: Tensor,
        gradient: Tensor,
        output: Tensor,
        *tensors: Tensor,
    ) -> None:
        """Adds each choice's effect on layer `number`, which gave `output` for `tensors` q, k and v."""
        owner = self.choices.owners[number]
        losses = self.by_gradient[owner]

        def effect_of(layer: Attention) -> Tensor:
            """Returns `g·d` for each head and token."""
            change = layer(*tensors, **keywords).float() - output
            return (gradient * change).sum(3).view(len(losses), -1, len(linear)).sum(1).cpu()

        for index, stack in enumerate(self.windows):
            effect = effect_of(stack[number])
            losses[:, index] += (effect * linear + effect.square() * square).sum(1).numpy()
        for index, stack in enumerate(self.rounded if owner in self.by_bits else (), 1):
            # Rounding errs as often one way as the other, so the first term is only noise.
            loss = (effect_of(stack[number]).square() * square).sum()
            self.by_bits[owner][index] += _ROUNDING_WEIGHT * float(loss)
        if quiz.questions:
            self._price_copying(number, keywords, quiz, *tensors[:2])

    def _price_copying(self, number: int, keywords: Arguments, quiz: Quiz, q: Tensor, k: Tensor) -> None:
        """Adds the attention that each window would take from a token just as the model is to repeat it."""
        pairs = [(t - 1, question.distance) for question in quiz.questions for t in question.answer]
        queries, distances = torch.tensor(pairs).T
        # With a one-hot value on each such token, the output has the weights on them.
        marks = torch.arange(len(pairs)) % _MARKS
        v = k.new_zeros(k.shape[2], _MARKS)
        v[queries - distances, marks] = 1
        weights = self.own[number](q, k, v.expand(*k.shape[:3], -1), **keywords)[0, :, queries, marks]
        losses = self.by_copying[self.choices.owners[number]]
        by_head = weights.float().cpu().view(len(losses), -1, len(pairs)).sum(1)
        is_lost = distances[:, None] >= torch.tensor(self.choices.windows)
        losses[:, :-1] += by_head.numpy() @ is_lost.numpy() / len(pairs)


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
