"""What a model's layers need to know of the call that they run in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from attnspec.diffusers.latents import Latents
from attnspec.runtime import compat


class Call(NamedTuple):
    latents: Latents = Latents()
    rows: int | None = None
    tokens: int | None = None  # those of the latents and the text together


@dataclass
class Calls:
    """A model's latest call, and how many tokens of references the earlier ones had.

    Gradient checkpointing runs a layer again after its call has ended, and perhaps after other calls.
    The layer then recognizes its call by the number of tokens.
    """

    latest: Call = field(default_factory=Call)
    references: dict[int | None, set[int]] = field(default_factory=dict)  # by number of tokens

    def begin(self, call: Call) -> None:
        self.latest = call
        self._record(call.tokens)

    def references_among(self, tokens: int) -> int:
        """How many tokens belong to references, in a sequence that has the text too."""
        if not self._may_be_earlier(tokens):
            self._record(tokens)
            return self.latest.latents.references
        counts = self.references.get(tokens) or self._all_counts()
        if len(counts) > 1:
            raise ValueError(
                f"a layer of {tokens} tokens runs again under gradient checkpointing, and cannot tell which "
                "call it belongs to, as their references differ in size: pad the text to one length"
            )
        return min(counts)

    def references_of(self, tokens: int, spare: int) -> int:
        """How many tokens belong to references, for a layer that has `spare` latents beside the grid's."""
        if self._may_be_earlier(tokens) and spare in self._all_counts():
            return spare
        return self.latest.latents.references

    def _may_be_earlier(self, tokens: int) -> bool:
        # A compiled layer cannot see whether it is being run again.
        return is_recomputing() or (torch.compiler.is_compiling() and tokens != self.latest.tokens)

    def _all_counts(self) -> set[int]:
        return {self.latest.latents.references}.union(*self.references.values())

    def _record(self, tokens: int | None) -> None:
        """Both the model and its layers call this: under checkpointing, at most one of them is compiled."""
        if not torch.compiler.is_compiling():
            self.references.setdefault(tokens, set()).add(self.latest.latents.references)


def is_recomputing() -> bool:
    """Whether this runs within a backward pass, as a checkpointed layer does the second time."""
    return not torch.compiler.is_compiling() and compat.running_backward_pass() != -1
