"""These tests run the real engine, in the environment of `make vllm`. Elsewhere they are left out."""

import os
from importlib.util import find_spec

from benchmarks.local_vllm import LOCAL_ONLY

if find_spec("vllm") is None:
    collect_ignore_glob = ["*"]
else:
    os.environ.update(LOCAL_ONLY)
