"""From a layer and a batch to a plan. It reads the predicate alone, never a pattern's name.

Start at `build.py`. `atoms.py` finds what each indivisible condition is on the batch, helped by `windows.py`.
`branching.py` splits the formula into disjoint branches, with `diagram.py`. `passes.py` makes each branch a
pass, and `residue.py` settles whatever no structure did.
"""

from attnspec.compiler.planner.build import build_plan, forms_by_heads, rule_out, rule_out_all

__all__ = ["build_plan", "forms_by_heads", "rule_out", "rule_out_all"]
