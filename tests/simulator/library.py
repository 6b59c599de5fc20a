"""The simulator's C++ part, which is built on first use and kept in Triton's cache."""

import ctypes
import hashlib
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import triton

_NATIVE = Path(__file__).with_name("native")
_SOURCE = "".join(path.read_text() for path in sorted(_NATIVE.iterdir()))
# A product and a sum round as the PTX says, so the compiler may neither fuse them nor assume a rounding mode.
_OPTIONS = "-std=c++17", "-O2", "-march=native", "-ffp-contract=off", "-frounding-math", "-shared", "-fPIC"


def enum(name: str) -> dict[str, int]:
    """Reads one of the C++ enums, with its members' names in lower case."""
    without_comments = re.sub(r"//.*", "", _SOURCE)
    (members,) = re.findall(rf"enum {name} {{(.*?)}}", without_comments, re.DOTALL)
    return {member.lower(): number for number, member in enumerate(re.findall(r"\w+", members))}


@cache
def load() -> ctypes.CDLL:
    digest = hashlib.sha256(_SOURCE.encode()).hexdigest()[:16]
    path = Path(triton.knobs.cache.dir, f"simulator-{digest}.so")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")  # another process may be building it too
        subprocess.run(["c++", *_OPTIONS, _NATIVE / "machine.cpp", "-o", unfinished], check=True)
        unfinished.replace(path)
    return ctypes.CDLL(str(path))
