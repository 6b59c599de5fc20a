"""Each launch through Triton's real launcher, as far as the driver."""

import shutil
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from tests.backends.triton import launcher

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is at hand"),
    pytest.mark.skipif(not shutil.which("cc"), reason="Triton builds its launcher with a C compiler"),
]


@pytest.fixture(scope="module")
def train(run, tmp_path_factory):
    return partial(run, launcher.train, tmp_path_factory.getbasetemp())


def test_tiles_that_need_more_shared_memory_than_the_default(train):
    names = train("global", 300, 128)
    assert names == ["forward_kernel", "delta_kernel", "grad_q_kernel", "grad_kv_kernel"]


@pytest.mark.not_in_sample
def test_a_learned_table_dropout_sinks_and_split_rows(train):
    text = "input t; sinks(1) with score = qk + t[h, j % 5], softcap=9"
    names = train(text, 9000, 16, {"t": (4, 5)}, dropout_p=0.1, sink_logits=torch.zeros(4))
    assert {"merge_kernel", "grad_tables_kernel"} < {*names}


def test_links(train):
    assert {"links_kernel", "forward_kernel", "linked_rows_kernel", "grad_kv_kernel"} < {
        *train("random(2)", 64, 16)
    }


def test_a_decoding_step(run, tmp_path_factory):
    names = run(launcher.decode, tmp_path_factory.getbasetemp(), "sinks(2) | local(8)", 16)
    assert names[-3:] == ["append_kernel", "decode_kernel", "join_kernel"]


def test_with_a_c_compiler_auto_takes_the_kernels(run_once, tmp_path):
    assert run_once(launcher.choose_backend, tmp_path, {}) == ("triton", [])


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"PATH": "/nowhere"}, "Failed to find C compiler"),
        ({"CC": "/nowhere/cc"}, "/nowhere/cc"),
        ({"CC": "false"}, "non-zero exit status"),  # as without Python's headers
    ],
)
def test_without_a_c_compiler_auto_says_why_it_is_slower(run_once, tmp_path, variables, cause):
    backend, (warning,) = run_once(launcher.choose_backend, tmp_path, variables)
    assert backend == "blocksparse"
    assert "Triton needs a C compiler" in warning and cause in warning
