"""From a layer's score and a call's inputs to a program. Scores are no part of a plan's identity."""

from attnspec.compiler.score.compile import (
    ALL_TOKENS,
    Compiled,
    Score,
    Table,
    compile_score,
    ranges_with_tables,
    rule_out_faults,
)

__all__ = [
    "ALL_TOKENS",
    "Compiled",
    "Score",
    "Table",
    "compile_score",
    "ranges_with_tables",
    "rule_out_faults",
]
