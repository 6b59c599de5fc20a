"""Reads a model's own pattern and sizes from its config. `layout.py` is the way in."""
