"""A layer, with what each call would otherwise work out again."""

from __future__ import annotations

import bisect
from dataclasses import replace
from functools import cached_property, lru_cache

from attnspec import stored
from attnspec.compiler import ir
from attnspec.compiler.batch import MAX_TOKENS
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layer, Layout
from attnspec.compiler.score import Score
from attnspec.compiler.simplify.bounds import verdict
from attnspec.compiler.simplify.faults import possible_faults
from attnspec.compiler.simplify.forms import identity
from attnspec.dsl import as_layout


class Pattern:
    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.text = str(Layout((layer,)))  # what the torch op takes, and what a pickle holds
        self.score = None if layer.options.score is None else Score(layer)
        self.input_axes = layer.input_axes
        # Sorted by name: the torch op takes the inputs in this order, which exported programs fix.
        self.inputs = dict(sorted(layer.input_specs.items()))
        self.input_names = tuple(self.inputs)
        self.pattern_inputs = layer.inputs_for(Use.PLAN)
        self.score_inputs = layer.inputs_for(Use.SCORE)
        self.token_inputs = tuple(name for name, spec in self.inputs.items() if spec.is_per_token)
        self.tops = layer.tops
        self.table_readers = layer.table_readers
        self.link_inputs = layer.inputs_for(Use.FOLLOWED_LINKS)
        self.op_inputs = (*self.inputs, *(top.table for top in self.tops))
        self.reads_row = layer.pattern is not None and ir.ROW in ir.walk(layer.pattern)
        self.score_reads_row = layer.options.score is not None and ir.ROW in ir.walk(layer.options.score)
        # Layers that differ in nothing but their number can share one compiled graph.
        self.traced_number = layer.number if layer.uses_random else 0

    @cached_property
    def identity(self) -> str:
        """Patterns with the same identity have the same plans. A string hashes once; a tree every time."""
        return repr((identity(self.layer), self.layer.inputs_for(Use.PLAN), self.link_inputs, self.tops))

    @cached_property
    def dense_length(self) -> int:
        """Up to this many tokens, the layer sees all the pairs that causality allows, and no others."""
        pattern = self.layer.pattern

        def masks_something(length: int) -> bool:
            known: dict = dict.fromkeys((ir.QUERY, ir.KEY), (0.0, length - 1.0))
            known[ir.LENGTH] = 1.0, float(length)
            return pattern is None or not verdict(pattern, known)[0] or any(possible_faults(pattern, known))

        if self.layer.looks_ahead or self.layer.inputs_for(Use.INDEX):
            return 0
        return bisect.bisect_left(range(1, MAX_TOKENS + 1), True, key=masks_something)

    def __reduce__(self) -> tuple[object, ...]:
        return stored.call, ("pattern", self.text, self.layer.number)


@lru_cache(maxsize=4096)
def pattern_of(text: str, number: int) -> Pattern:
    (layer,) = as_layout(text)
    return Pattern(replace(layer, number=number))
