"""The `triton` backend on the simulator: compiled and tuned as for a GPU, and run on CPU tensors."""

import re
from contextlib import contextmanager
from unittest.mock import patch

from attnspec.backends.triton import tuning
from tests.simulator.device import Device

PROCESSORS = {80: 108, 86: 82, 89: 128, 90: 132}  # of an A100, an RTX 3090, an RTX 4090 and an H100


@contextmanager
def simulating(capability=90, processors=None):
    """Meanwhile, `backend="triton"` takes CPU tensors. Gives the simulator's `Device`.

    It needs a process without Triton's interpreter, such as that of the `run` fixture.
    """
    machine = tuning.Machine(capability, processors or PROCESSORS[capability])
    with patch.object(tuning, "stand_in", machine), Device(capability, _is_meant).active() as device:
        yield device


def _is_meant(hazard):
    """`sums.py` reads an exponent while others raise it. A stale one only costs an atomic."""
    accesses = hazard.statement, hazard.earlier
    if not all(access.place.startswith("sums.py:") for access in accesses):
        return False
    reads = any(re.search(r"ld\.global|cp\.async", access.text) for access in accesses)
    raises = any(".max." in access.text for access in accesses)
    return reads and raises
