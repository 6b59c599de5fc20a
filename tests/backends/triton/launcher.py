"""Triton's own JIT and C launcher, on the stand-in driver in libcuda.c. It needs a process of its own."""

import ctypes
import os
import re
import subprocess
import warnings
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
import triton
from triton.backends.nvidia import driver as nvidia

import attnspec
from attnspec.backends import registry
from attnspec.backends.triton import tuning
from tests.simulator.device import without_ptxas
from tests.simulator.launch import run_time_arguments

_OnLaunch = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))


@cache
def _load_libcuda(folder):
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("libcuda.c")
    options = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{each}" for each in nvidia.include_dirs)
    subprocess.run(["cc", *options, source, "-o", library], check=True)
    triton.knobs.nvidia.libcuda_path = str(folder)
    return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


@cache
def _install(folder):
    libcuda = _load_libcuda(folder)
    driver = nvidia.CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    return libcuda


@contextmanager
def _checking(folder):
    """Gives the names of the kernels whose launches reached the driver as their machine code expects."""
    libcuda, run, names = _install(folder), triton.JITFunction.run, []

    def launch(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        entry = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1]
        sizes, received = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)], []

        @_OnLaunch
        def receive(shape, parameters):
            received.append((shape[:6], [*map(ctypes.string_at, parameters[: len(sizes)], sizes)]))

        ctypes.c_void_p.in_dll(libcuda, "on_launch").value = ctypes.cast(receive, ctypes.c_void_p).value
        run(self, *args, grid=grid, warmup=False, **kwargs)
        shape = [*(*grid, 1, 1)[:3], 32 * kwargs.get("num_warps", 4), 1, 1]
        no_scratch = [bytes(8)] * 2  # Triton's own two pointers
        arguments = run_time_arguments(args, kernel.src.signature.values())
        assert received == [(shape, [*map(bytes, arguments), *no_scratch])]
        names.append(self.__name__)

    with (
        patch.object(triton.JITFunction, "run", launch),
        patch.object(tuning, "stand_in", tuning.H100),
        without_ptxas(),
    ):
        yield names


def train(folder, text, length, dim, tables=None, **keywords):
    """Forward and backward through the module, on views of one projection."""
    q, k, v = torch.zeros(2, length, 6, dim, dtype=torch.bfloat16).transpose(1, 2).split([4, 1, 1], 1)
    inputs = {name: torch.zeros(shape, requires_grad=True) for name, shape in (tables or {}).items()}
    with _checking(folder) as names:
        q = q.detach().requires_grad_()
        attnspec.attention(q, k, v, text, backend="triton", inputs=inputs, **keywords).sum().backward()
    return names


def decode(folder, text, dim):
    stack = attnspec.compile(text, backend="triton")
    cache = stack.new_cache()
    with _checking(folder) as names:
        for count in 1, 2:
            stack[0](*torch.zeros(3, 1, 2, count, dim, dtype=torch.bfloat16), cache=cache)
    return names


def choose_backend(folder, variables):
    """Returns the backend that "auto" takes for a GPU in such an environment, and the warnings.

    Triton keeps what it has built, so each call needs a new process.
    """
    _load_libcuda(folder)
    os.environ.pop("CC", None)
    os.environ.update(variables, TRITON_CACHE_DIR=str(folder))
    with (
        patch.object(nvidia.CudaDriver, "is_active", lambda: True),
        patch.object(torch.cuda, "get_device_properties", lambda device: MagicMock(major=9, minor=0)),
        warnings.catch_warnings(record=True) as said,
    ):
        return registry.fastest(torch.device("cuda"), torch.bfloat16), [str(each.message) for each in said]
