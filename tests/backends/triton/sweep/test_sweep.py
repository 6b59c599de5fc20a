"""A sample of the cases, or with ATTNSPEC_SWEEP=0 to 11 a round of the sweep.

A round runs every case once. The twelve rounds run every case on each GPU in each precision.
"""

import os
from functools import cache, partial

import pytest

pytest.importorskip("triton")

from tests.backends.triton.calls import kernel_names
from tests.backends.triton.sweep.cases import GROUPS
from tests.backends.triton.sweep.compare import PRECISIONS, check

CAPABILITIES = 90, 80, 86
# It launches every kernel, and runs each kind of inline assembly, which the interpreter cannot.
SAMPLE = [
    ("causal-128", 90, "bfloat16"),
    ("few-queries", 90, "bfloat16"),
    ("infinite-chunks", 90, "bfloat16"),
    ("layout-far", 90, "bfloat16"),
    ("strided-128", 90, "bfloat16"),
    ("image", 90, "bfloat16"),
    ("decode-128", 90, "bfloat16"),
    ("decode-softcap", 90, "bfloat16"),
    ("decode-table", 90, "bfloat16"),
    ("drafts-strided", 90, "bfloat16"),
    ("paged", 90, "bfloat16"),
    ("decode-packed", 90, "bfloat16"),
    ("mixed-links", 86, "float16"),
    ("decode-moba", 80, "tf32"),
    ("decode-many-blocks", 80, "tf32"),
    ("decode-searches", 90, "bfloat16"),
    ("decode-checked", 80, "float32"),
]


def one_round(number):
    """Each group moves on to the next GPU and the next precision, so any three rounds meet all GPUs."""
    for turn, group in enumerate(GROUPS, number):
        capability = CAPABILITIES[turn % len(CAPABILITIES)]
        precision = [*PRECISIONS][turn % len(PRECISIONS)]
        yield from ((name, capability, precision) for name in group)


ROUND = os.environ.get("ATTNSPEC_SWEEP")
RUNS = [*one_round(int(ROUND))] if ROUND else SAMPLE


@pytest.fixture(scope="module")
def checked(run):
    return cache(partial(run, check))


@pytest.mark.parametrize(("name", "capability", "precision"), RUNS)
def test_the_compiled_kernels_equal_dense_attention(checked, name, capability, precision):
    assert checked(name, capability, precision)


@pytest.mark.skipif(bool(ROUND), reason="a round holds all of the sample's cases")
def test_the_sample_runs_every_kernel(checked):
    assert {kernel for each in SAMPLE for kernel in checked(*each)} == kernel_names()


def test_the_rounds_leave_out_no_combination():
    runs = {each for number in range(12) for each in one_round(number)}
    assert len(runs) == sum(map(len, GROUPS)) * len(CAPABILITIES) * len(PRECISIONS)
