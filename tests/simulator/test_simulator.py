"""Holds the simulator to torch on plain kernels, and to planted faults."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

import triton
import triton.language as tl

from tests.simulator import device
from tests.simulator.decode import UnsupportedError, decode
from tests.simulator.device import Device
from tests.simulator.launch import KernelError


@contextmanager
def raises(words, error=KernelError):
    with pytest.raises(error, match=words), Device(most_steps=10**6).active():
        yield


@triton.jit
def add(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)


@pytest.mark.parametrize("count", [1024, 1001])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64", "int8", "int64"])
def test_add(dtype, count):
    x, y, out = ((torch.randn(count) * 50).to(getattr(torch, dtype)) for _ in range(3))
    with Device().active():
        add[(2,)](x, y, out, count, BLOCK=512)
    assert torch.equal(out, x + y)


@triton.jit
def convert(x, out):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


def test_conversions_round_as_torch_does():
    bits = torch.randint(-(2**31), 2**31, (65536,), dtype=torch.int32)
    bits[::2] &= ~0xFFF  # ties
    floats, halves = bits.view(torch.float32), torch.arange(65536).to(torch.int16)
    pairs = [(floats, torch.float16), (floats, torch.bfloat16), (bits, torch.float32)]
    pairs += [(halves.view(dtype), torch.float32) for dtype in (torch.float16, torch.bfloat16)]
    pairs += [(bits.view(torch.int64), torch.float32), (torch.randn(1024) * 1e6, torch.int32)]
    for x, dtype in pairs:
        out = torch.empty_like(x, dtype=dtype)
        with Device().active():
            convert[(len(x) // 1024,)](x, out)
        assert_close(out, x.to(dtype), rtol=0, atol=0, equal_nan=True)


@triton.jit
def integers(x, y, out, totals):
    at = tl.arange(0, 256)
    a, b = tl.load(x + at), tl.load(y + at)
    results = (a // b, a % b, a // 7, a * b, a >> (b & 15), tl.minimum(a, b), tl.cumsum(a, 0), tl.sort(a))
    for row in tl.static_range(len(results)):
        tl.store(out + 256 * row + at, results[row])
    tl.atomic_add(totals + (at & 3), a)
    tl.atomic_max(totals + 4, tl.max(b, 0))


def test_integers_with_divergent_branches_and_atomics():
    for dtype, most in (torch.int32, 2**31), (torch.int64, 2**62):
        a, b = (torch.randint(-most, most, (2, 256)) >> torch.randint(60, (2, 256))).to(dtype)
        b, out, totals = b | 1, a.new_empty(8, 256), a.new_zeros(5)
        with Device().active():
            integers[(1,)](a, b, out, totals)
        quotients = [a.div(x, rounding_mode="trunc") for x in (b, 7)]
        rest = a * b, a >> (b & 15), a.minimum(b), a.cumsum(0, dtype=dtype), a.sort().values
        assert torch.equal(out, torch.stack([quotients[0], a.fmod(b), quotients[1], *rest]))
        assert totals.tolist() == [*a.view(64, 4).sum(0, dtype=dtype).tolist(), b.max()]


@triton.jit
def softmax(x, out, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * count + at, at < count, float("-inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + tl.program_id(0) * count + at, weights / tl.sum(weights, 0), at < count)
    tl.store(out + tl.num_programs(0) * count + tl.program_id(0), tl.log(tl.sum(weights, 0)) + tl.max(row, 0))


def test_softmax():
    x, out = torch.randn(5, 781) * 5, torch.empty(5 * 781 + 5)
    with Device().active():
        softmax[(5,)](x, out, 781, 1024)
    assert_close(out, torch.cat([x.softmax(1).flatten(), x.logsumexp(1)]), rtol=1e-5, atol=1e-9)


@triton.jit
def matmul(a, b, out, depth, a_strides, b_strides, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, depth, K):
        k = start + tl.arange(0, K)
        left = tl.load(a + rows * a_strides[0] + k[None, :] * a_strides[1], k[None, :] < depth, 0.0)
        right = tl.load(b + k[:, None] * b_strides[0] + columns * b_strides[1], k[:, None] < depth, 0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * N + columns, total)


@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize(
    ("dtype", "tile", "warps"),
    [
        (torch.float16, (128, 128, 64), 8),
        (torch.bfloat16, (64, 32, 32), 4),
        (torch.bfloat16, (64, 16, 16), 4),
        (torch.float32, (64, 64, 32), 4),
    ],
)
@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (90, "wgmma.mma_async")])
def test_matmul_is_exact_in_every_layout_and_swizzle(capability, instruction, dtype, tile, warps, transposes):
    rows, columns, _ = tile
    a = torch.randint(-9, 9, (256, 208)).to(dtype)  # sums of small integers are exact
    b = torch.randint(-9, 9, (208, columns)).to(dtype)
    if transposes:
        a, b = a.T.contiguous().T, b.T.contiguous().T
    out = torch.empty(256, columns)
    arguments = a, b, out, 208, a.stride(), b.stride(), *tile
    with Device(capability).active():
        ptx = matmul[(256 // rows,)](*arguments, num_warps=warps, num_stages=3).asm["ptx"]
    assert instruction in ptx and "cp.async" in ptx
    assert torch.equal(out, a.float() @ b.float())


@triton.jit
def flash(q, k, v, out, length, DIM: tl.constexpr):
    rows, columns = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None], tl.arange(0, DIM)[None, :]
    queries = tl.load(q + rows * DIM + columns, rows < length, 0.0)
    top, total = tl.full((128,), float("-inf"), tl.float32), tl.zeros((128,), tl.float32)
    result = tl.zeros((128, DIM), tl.float32)
    for start in range(0, tl.minimum(length, tl.program_id(0) * 128 + 128), 64):
        at = start + tl.arange(0, 64)
        keys = tl.load(k + at[:, None] * DIM + columns, at[:, None] < length, 0.0)
        values = tl.load(v + at[:, None] * DIM + columns, at[:, None] < length, 0.0)
        scores = tl.where(at[None, :] <= rows, tl.dot(queries, tl.trans(keys)) * DIM**-0.5, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        result = tl.dot(weights.to(values.dtype), values, result * rescale[:, None])
        top, total = new_top, total * rescale + tl.sum(weights, 1)
    tl.store(out + rows * DIM + columns, (result / total[:, None]).to(out.dtype.element_ty), rows < length)


@pytest.mark.parametrize(("dtype", "dim", "error"), [(torch.float16, 64, 2e-3), (torch.bfloat16, 128, 2e-2)])
@pytest.mark.parametrize("capability", [80, 90])
def test_flash_attention(capability, dtype, dim, error):
    q, k, v, out = torch.randn(4, 300, dim).to(dtype)
    with Device(capability).active():
        flash[(3,)](q, k, v, out, 300, dim, num_warps=8, num_stages=3)
    exact = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True
    )
    assert_close(out.double(), exact, rtol=0, atol=error)


@triton.jit
def faulty(x, out, number, FAULT: tl.constexpr):
    at = tl.arange(0, 512)
    if FAULT == "hint":
        tl.store(out + at, tl.load(x + tl.multiple_of(tl.load(number), 16) + at))
    elif FAULT == "overflow":
        tl.store(out + at, tl.load(x + (number * number // number + at)))
    elif FAULT == "blocks":
        tl.store(out + at, tl.load(out + at) + 1)
    elif FAULT == "warps" or FAULT == "none":
        tl.store(x + at, at)
        if FAULT == "none":
            tl.debug_barrier()
        tl.store(out + at, tl.load(x + 511 - at))
    elif FAULT == "pointer":
        tl.store(out + at, tl.load(tl.load(x).to(out.dtype) + at))
    elif FAULT == "hang":
        while tl.load(x, volatile=True) == 0:
            pass
    else:
        tl.store(out + at, tl.inline_asm_elementwise(FAULT, "=r,r", [at], tl.int32, False, 1))


def test_a_store_past_the_end_is_named_with_its_line():
    x = torch.zeros(1024)
    with raises(r"byte 2,048 of a storage of 2,048\n  at test_simulator.py:\d+: .*st.global"):
        add[(2,)](x, x, torch.zeros(512), 513, 512)


@pytest.mark.parametrize(
    ("fault", "blocks", "number", "words"),
    [
        ("hint", 1, torch.tensor(3), "misaligned"),
        ("overflow", 1, 50_001, "out of bounds"),
        ("blocks", 2, 0, "another block"),
        ("warps", 1, 0, "another warp"),
        ("hang", 1, 0, "limit of steps"),
        ("{ .reg .b32 t; add.s32 $0, $1, t; }", 1, 0, "undefined"),
        ("ld.shared.b32 $0, [global_smem+8192];", 1, 0, "outside shared memory"),
    ],
)
def test_a_planted_fault_is_caught(fault, blocks, number, words):
    with raises(words):
        faulty[(blocks,)](torch.zeros(1024), torch.zeros(512), number, fault)


def test_a_barrier_orders_warps():
    out = torch.zeros(512)
    with Device().active():
        faulty[(1,)](torch.zeros(1024), out, 0, "none")
    assert torch.equal(out, torch.arange(511.0, -1, -1))


def test_an_unknown_instruction_raises():
    with raises("not modelled", UnsupportedError):
        faulty[(1,)](torch.zeros(1), torch.zeros(512), 0, "sad.u32 $0, $1, $1, $1;")


def test_a_launch_past_the_gpus_limits_is_refused():
    x = torch.zeros(256, 256).half()
    with raises("past CUDA's limits"):
        add[(1, 2**16)](x, x, x, 1, 512)
    arguments = x, x, torch.empty(64, 64), 256, x.stride(), x.stride(), 64, 64, 256
    with pytest.raises(triton.OutOfResources, match="shared memory"), Device(86).active():
        matmul[(1,)](*arguments, num_stages=3)


def test_a_table_of_pointers_reaches_only_live_tensors():
    out, far = torch.zeros(512), torch.randn(512)
    with Device().active():
        table = torch.tensor([far.data_ptr()])
        faulty[(1,)](table, out, 0, "pointer")
    assert torch.equal(out, far)
    del far
    with raises("out of bounds"):
        faulty[(1,)](table, out, 0, "pointer")


@pytest.mark.parametrize(
    ("left_out", "words"),
    [
        ("cp.async.wait_group", "not been waited for"),
        ("bar.sync", "another warp"),
        ("cp.async.cg", "undefined"),
    ],
)
def test_an_instruction_that_is_taken_out_of_a_pipeline_is_missed(left_out, words):
    def decode_the_rest(ptx):
        return decode("\n".join(line for line in ptx.split("\n") if left_out not in line))

    a, b = torch.randn(64, 256).half(), torch.randn(256, 64).half()
    with patch.object(device, "_decode", decode_the_rest), raises(words):
        matmul[(1,)](a, b, torch.empty(64, 64), 256, a.stride(), b.stride(), 64, 64, 32)
