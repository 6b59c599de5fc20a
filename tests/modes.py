"""Where the tests run the `triton` backend: on a GPU if there is one, and else in Triton's interpreter.

Without a GPU, ATTNSPEC_SIMULATE=90 runs it on the simulator instead, compiled for that compute capability.
"""

import math
import os

import torch
from hypothesis import settings

SIMULATED = int(os.environ.get("ATTNSPEC_SIMULATE") or 0)
INTERPRETS = not SIMULATED and not torch.cuda.is_available()

if SIMULATED and torch.cuda.is_available():
    raise RuntimeError("ATTNSPEC_SIMULATE needs tensors on the CPU: hide the GPU with CUDA_VISIBLE_DEVICES=")


def examples(usual):
    """A test's number of hypothesis examples, scaled as the profile scales the default of 100."""
    return math.ceil(usual * settings().max_examples / 100)
