import os
from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.backends.triton.interpreter import patching_once_a_launch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("explore", settings.get_profile("seeded"), derandomize=False)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def _quicker_interpreter():
    with (
        patching_once_a_launch()
        if "TRITON_INTERPRET" in os.environ and find_spec("triton")
        else nullcontext()
    ):
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
