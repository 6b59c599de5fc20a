"""Plans: what the planner makes, and what kernels and analyses read. `passes.py` defines them."""

from attnspec.compiler.plan.intervals import Indices
from attnspec.compiler.plan.passes import Bands, BitMask, Draws, LinkedPass, Pass, Plan, Stencil

__all__ = ["Bands", "BitMask", "Draws", "Indices", "LinkedPass", "Pass", "Plan", "Stencil"]
