"""Hypothesis strategies for patterns and calls, and checks that hold your own code to a pattern.

docs/reference/testing.md is the manual. The package also has the work behind `verify`, `run`, `tune` and
`doctor`. To read it, follow one test: a `case` describes a call; `subject` makes its tensors and calls the
code under test; `comparison` gets the right results from the reference, within a `tolerance`; `checks` has
each check; `tasks` lists a layer's cases; `runner` runs them and shrinks a failure; and `verify` reports.
"""

from attnspec.testing.call_strategies import attention_masks, cases, document_ids, inputs, lengths
from attnspec.testing.case import Case
from attnspec.testing.checks import check_case
from attnspec.testing.comparison import Difference
from attnspec.testing.strategies import patterns
from attnspec.testing.user_code import check_attention, check_mask_mod, check_score_mod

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
