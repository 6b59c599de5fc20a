"""Measures what a pattern costs a language model (`measure.py`), and finds a cheap one (`fitting.py`)."""
