"""From a layer's score to a program that kernels run on each pair. No plan depends on a score.

Start at `compile.py`. `lowering.py` turns the expression into the instructions that `program.py` defines.
"""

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
