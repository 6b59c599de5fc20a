import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.modes import INTERPRETS, SIMULATED

if INTERPRETS:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("explore", settings.get_profile("seeded"), derandomize=False)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=10)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def _simulator():
    if not SIMULATED:
        yield
        return
    from tests.backends.triton.simulated import simulating

    with simulating(SIMULATED):
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def _compiling_process():
    """Calls a function in a process of its own, where Triton compiles and does not interpret."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            process.submit(int).result()  # the process starts here
        yield lambda function, *args, **keywords: process.submit(function, *args, **keywords).result()


run = pytest.fixture(_compiling_process, scope="module", name="run")
run_once = pytest.fixture(_compiling_process, name="run_once")  # a new process for each test
