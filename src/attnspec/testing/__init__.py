"""Hypothesis strategies for patterns and calls, and checks that hold your own code to a pattern."""

from attnspec.testing.case import Case
from attnspec.testing.checks import check_case
from attnspec.testing.checks.difference import Difference
from attnspec.testing.own_code import check_attention, check_mask_mod
from attnspec.testing.score_mods import check_score_mod
from attnspec.testing.strategies import attention_masks, cases, document_ids, inputs, lengths, patterns

__all__ = [
    "Case",
    "Difference",
    "attention_masks",
    "cases",
    "check_attention",
    "check_case",
    "check_mask_mod",
    "check_score_mod",
    "document_ids",
    "inputs",
    "lengths",
    "patterns",
]
