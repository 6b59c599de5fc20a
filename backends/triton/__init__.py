"""The `triton` backend: kernels for NVIDIA GPUs, and the host code that schedules and launches them.

    backend.py       the entry points, and what the backend refuses
    launch.py        forward and backward, from `covering.py`'s tiles and `schedule.py`'s tables
    linked.py        the same for links that are chosen at run time
    decoding.py      a decoding step in a KV cache
    tuning.py        built-in tile shapes; `winners.py` keeps those that `attnspec tune` has timed
    generate.py      a user's score as Triton source
    kernels/         the device code; start with `walk.py` and `attention.py`

This file imports nothing, since Triton may be missing. docs/gpu.md describes the behaviour.
"""
