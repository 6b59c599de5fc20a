"""What keeps a table alive and in order on a GPU, with stand-ins for CUDA's streams and graphs."""

import gc
import subprocess
import sys
import threading
import weakref
from unittest.mock import MagicMock, Mock, call

import numpy as np
import pytest
import torch

from attnspec.backends import upload
from attnspec.backends.triton import tables, tuning

CUDA = torch.device("cuda", 1)


@pytest.fixture
def cuda(monkeypatch):
    state = MagicMock(**{"is_current_stream_capturing.return_value": False})
    for name in "is_current_stream_capturing", "current_stream", "set_stream":
        monkeypatch.setattr(torch.cuda, name, getattr(state, name))
    monkeypatch.setattr(torch, "empty", state.empty)
    monkeypatch.setattr(upload, "_captured", set())
    state.sent = state.empty.return_value.copy_.return_value.to
    return state


@pytest.mark.parametrize("x", [torch.ones(3, dtype=torch.int8), np.arange(3)[::-1]], ids=["torch", "numpy"])
def test_a_copy_goes_through_pinned_memory_and_does_not_block(cuda, x):
    assert upload.to_device(x, CUDA, torch.int32) is cuda.sent.return_value
    assert cuda.empty.call_args == call(x.shape, dtype=torch.int32, device="cpu", pin_memory=True)
    assert cuda.sent.call_args == call(CUDA, non_blocking=True)


def test_another_stream_waits_for_a_table_once(cuda):
    first, second = Mock(), Mock()
    cuda.current_stream.side_effect = [first, first, second, second]
    table = upload.Table(Mock(), CUDA)
    words = [table.use() for _ in range(3)][-1]
    assert cuda.set_stream.call_args == call(first) and not first.wait_event.called
    assert second.wait_event.call_args_list == [call(first.record_event.return_value)]
    assert words.record_stream.call_args_list == [call(second)]


@pytest.mark.parametrize("capturing", [False, True])
def test_a_captured_table_lives_on(cuda, capturing):
    table = upload.Table(Mock(), CUDA)
    cuda.is_current_stream_capturing.return_value = capturing
    table.use()
    table = weakref.ref(table)
    gc.collect()
    assert (table() is not None) == capturing


def test_no_table_is_made_during_capture(cuda):
    cuda.is_current_stream_capturing.return_value = True
    with pytest.raises(RuntimeError, match="once before capturing"):
        upload.Table(Mock(), CUDA)
    with pytest.raises(RuntimeError, match="pass it on the GPU"):
        upload.to_device(torch.ones(1), CUDA)


def test_a_table_is_not_allocated_by_the_calling_thread(cuda):
    cuda.sent.side_effect = lambda device, **_: Mock(device=device, thread=threading.get_ident())
    copied = upload.Table(Mock(), CUDA).use()
    assert copied.device == CUDA and copied.thread != threading.get_ident()


def test_a_thread_that_outlives_the_main_one_can_make_a_table():
    script = """
import threading, torch, unittest.mock
from attnspec.backends.upload import Table
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.current_stream = torch.cuda.set_stream = torch.empty = unittest.mock.MagicMock()
def late():
    threading.main_thread().join()
    print(Table(unittest.mock.Mock(nbytes=7), torch.device("cuda")).nbytes)
threading.Thread(target=late).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "7\n"


def test_a_failed_copy_raises_in_the_caller(cuda):
    cuda.sent.side_effect = torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        upload.Table(Mock(), CUDA)


def test_packed_arrays_are_aligned_and_intact():
    packer = tables.Packer()
    arrays = np.arange(3, dtype=np.uint8), np.array([-(2**40)]), np.arange(5, dtype=np.int32)
    starts = [packer.add(array, array.dtype) for array in arrays]
    words = packer.upload(torch.device("cpu")).use().numpy()
    for start, array in zip(starts, arrays, strict=True):
        assert start % 4 == 0 and words[start:].tobytes().startswith(array.tobytes())


def test_a_table_past_32_bit_offsets_is_refused(monkeypatch):
    monkeypatch.setattr(tables, "MAX_WORDS", 100)
    with pytest.raises(ValueError, match="smaller batch"):
        tables.Packer().add(np.zeros(100))


def test_refusals_name_the_cause(monkeypatch):
    triton = pytest.importorskip("attnspec.backends.triton.backend")
    walk = pytest.importorskip("attnspec.backends.triton.kernels.walk", exc_type=ImportError)
    cpu = torch.device("cpu")
    monkeypatch.setattr(tuning, "stand_in", tuning.INTERPRETER)
    monkeypatch.setattr(walk, "INTERPRETED", True)
    monkeypatch.setattr(walk, "LIBRARY_INTERPRETED", True)
    assert triton.refusal(cpu, torch.float16) is None
    assert "bfloat16 wrongly" in triton.refusal(cpu, torch.bfloat16)
    assert "float64" in triton.refusal(cpu, torch.float64)
    assert "unset TRITON_INTERPRET" in triton.refusal(CUDA, torch.float16)
    monkeypatch.setattr(walk, "LIBRARY_INTERPRETED", False)  # the variable was set too late
    assert "before Python starts" in triton.refusal(cpu, torch.float32)
    monkeypatch.setattr(walk, "INTERPRETED", False)
    assert "set TRITON_INTERPRET=1" in triton.refusal(cpu, torch.float32)
    assert "NVIDIA" in triton.refusal(torch.device("mps"), torch.float32)
    capabilities = {1: Mock(major=7, minor=5), 2: Mock(major=8, minor=6)}
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: capabilities[device.index - 90])
    assert "has 7.5" in triton.refusal(torch.device("cuda", 91), torch.float16)
    monkeypatch.setattr("triton.runtime.driver", Mock())
    assert triton.refusal(torch.device("cuda", 92), torch.bfloat16) is None


def test_without_triton_the_refusal_names_the_install_command():
    script = (
        "import sys; sys.modules['triton'] = None; import torch;"
        "from attnspec.backends import registry;"
        "print(registry.refusal('triton', torch.device('cuda'), torch.float16))"
    )
    assert "pip install triton" in subprocess.check_output([sys.executable, "-c", script], text=True)
