"""The device code: `@triton.jit` functions, and the tuples that they take as arguments.

    attention.py         forward and backward
    link_walk.py         how those follow links that are chosen at run time, which `link_lists.py` lists
    decode_attention.py  a decoding step, in `paged_cache.py`'s cache, on the keys that `cached_keys.py` finds

They share the loop over tiles (`walk.py`), masks (`edges.py`), a tile's arithmetic (`scores.py`) and the
storing of results (`results.py`). `operations.py` and `sums.py` serve the functions generated from a score.
"""
