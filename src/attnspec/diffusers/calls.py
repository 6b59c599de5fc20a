"""Tells a model's attention layers what they need to know of the model's call that they run in.

A layer gets one sequence of tokens: the image, perhaps **references** (other images, which follow it), and
perhaps text. To find the image it must know how many tokens the references have, and only the model's
arguments show that. `patch.py` reads them at the start of each call, and `layer.py` asks here.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from attnspec import stored
from attnspec.diffusers.latents import Latents
from attnspec.runtime import compat


@stored.storable
class ModelCall(NamedTuple):
    """What a model's arguments show. None stands for something that they do not."""

    latents: Latents = Latents()
    rows: int | None = None  # the batch size
    tokens: int | None = None  # of the image, the references and the text together


@stored.storable
@dataclass
class CallHistory:
    """A model's latest call, and how many tokens of references the earlier ones had.

    Gradient checkpointing runs a layer again after its call has ended, and perhaps after other calls.
    The layer then recognizes its call by the number of tokens.
    """

    latest: ModelCall = field(default_factory=ModelCall)
    references_by_tokens: dict[int | None, set[int]] = field(default_factory=dict)

    def begin(self, call: ModelCall) -> None:
        self.latest = call
        self._record(call.tokens)

    def references_by_length(self, tokens: int) -> int:
        """Returns the references' tokens, for a layer that cannot tell them from text and needs the count."""
        if not self._may_be_earlier_call(tokens):
            self._record(tokens)
            return self.latest.latents.references
        counts = self.references_by_tokens.get(tokens) or self._all_counts()
        if len(counts) > 1:
            raise ValueError(
                f"a layer of {tokens} tokens runs again under gradient checkpointing, and cannot tell which "
                "call it belongs to, as their references differ in size: pad the text to one length"
            )
        return min(counts)

    def references_by_spare(self, tokens: int, spare: int) -> int:
        """Returns the references' tokens, for a layer that has `spare` tokens which may be just those."""
        if self._may_be_earlier_call(tokens) and spare in self._all_counts():
            return spare
        return self.latest.latents.references

    def _may_be_earlier_call(self, tokens: int) -> bool:
        # A compiled layer cannot see whether it is being run again.
        return is_recomputing() or (torch.compiler.is_compiling() and tokens != self.latest.tokens)

    def _all_counts(self) -> set[int]:
        return {self.latest.latents.references}.union(*self.references_by_tokens.values())

    def _record(self, tokens: int | None) -> None:
        """Notes the latest call's references under that number of tokens, unless this is being compiled."""
        # Both the model and its layers come here. Under checkpointing, at most one of them is compiled.
        if not torch.compiler.is_compiling():
            self.references_by_tokens.setdefault(tokens, set()).add(self.latest.latents.references)


def is_recomputing() -> bool:
    """Returns whether this runs within a backward pass, as a checkpointed layer does the second time."""
    return not torch.compiler.is_compiling() and compat.running_backward_pass() != -1
