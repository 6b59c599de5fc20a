"""Triton compiles nothing in a process that has its interpreter, so these tests are sent to another."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _needs_a_process(run):
    pass


def _seeded(test, parameters):
    torch.manual_seed(0)
    test(**parameters)


def pytest_pyfunc_call(pyfuncitem):
    parameters = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    pyfuncitem.funcargs["run"](_seeded, pyfuncitem.function, parameters)
    return True
