"""Finds the pattern that a trained model loses least by, within a budget for its cache: see `job.py`."""
