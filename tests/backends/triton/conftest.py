from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest


@pytest.fixture(scope="module")
def run():
    """Calls a function in a process where Triton compiles."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            process.submit(int).result()  # the process starts here
        yield lambda function, *args, **keywords: process.submit(function, *args, **keywords).result()
