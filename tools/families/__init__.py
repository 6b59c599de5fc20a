"""Runs every family of transformers as a tiny random model, with and without `attnspec.hf.apply`.

`make families` writes docs/reference/families.md from the results. `tiny` and `sizes` build a model,
`arguments` makes its inputs, `compare` runs it, and `page` writes the list. The tests of `attnspec.hf` use
these models too.
"""
