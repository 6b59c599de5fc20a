"""Calls of the public API on the simulator, with a real GPU's tiles, beside dense attention in float64."""
