"""From a layer and a batch to a plan. It reads the predicate alone, never a pattern's name."""

from attnspec.compiler.planner.build import build_plan, forms_by_heads, rule_out, rule_out_all

__all__ = ["build_plan", "forms_by_heads", "rule_out", "rule_out_all"]
