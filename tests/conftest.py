import os
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from importlib.util import find_spec
from multiprocessing import get_context

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.backends.triton.interpreter import patching_once_a_launch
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


# Tests that take seconds for each of many parameters: Triton's interpreter and compiler, and whole families.
COSTLY = re.compile(
    r"tests/backends/triton/test_"
    r"|tests/(backends|runtime)/test_.*triton"
    r"|tests/runtime/cache/test_.*triton"
    r"|tests/diffusers/test_patterns"
    r"|tests/compiler/test_bands.py::test_bands_cover"
    r"|tests/hf/test_fit.py::test_any_kind_of_model"
    r"|tests/sharding/test_(links.py::test_it_equals|results.py::test_examples)"
)


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="run every tenth case of the costly tests")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sample"):
        return
    cases, kept, left_out = Counter(), [], []
    for item in items:
        is_left_out = bool(item.get_closest_marker("not_in_sample"))
        if COSTLY.match(item.nodeid) and not is_left_out and not item.get_closest_marker("in_sample"):
            function = item.nodeid.partition("[")[0]
            is_left_out = cases[function] % 10 > 0
            cases[function] += 1
        (left_out if is_left_out else kept).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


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


@pytest.fixture(autouse=True, scope="session")
def _quicker_interpreter():
    with patching_once_a_launch() if INTERPRETS and find_spec("triton") else nullcontext():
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


@pytest.fixture(autouse=True)
def _new_accelerator_state():
    """accelerate keeps one state for a process, and would refuse a later test another precision."""
    yield
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.AcceleratorState._reset_state(reset_partial_state=True)
