"""The processor's peak rate of multiply-adds, which no kernel can pass. It needs x86-64 and a C compiler."""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch


@cache
def _library() -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".c")
    options = "-O2", "-march=native", "-fopenmp", "-shared", "-fPIC"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cc", *options, str(source), "-o", f"{folder}/peak.so"], check=True)
        return ctypes.CDLL(f"{folder}/peak.so")


def spin(dtype: torch.dtype = torch.float32) -> float:
    """Multiplies at the peak rate for a few milliseconds, on torch's threads. Returns the FLOPs done.

    A dtype with no instructions of its own has the peak of float32.
    """
    has_own = dtype == torch.bfloat16 and hasattr(_library(), "bfloat16")
    function = _library().bfloat16 if has_own else _library().float32
    function.restype = ctypes.c_double
    return float(function(torch.get_num_threads()))
