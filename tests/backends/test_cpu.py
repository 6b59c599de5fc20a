"""What is particular to the C++ kernel: instruction sets, threads and signals."""

import subprocess
import sys

import pytest
import torch

from tests.backends.targets import TARGETS, Target

CPU = Target("cpu", "cpu")
if CPU not in TARGETS:
    pytest.skip("the cpu kernel is not built", allow_module_level=True)

from attnspec.backends.cpu import backend as cpu  # noqa: E402
from tests.backends.test_non_finite import CASES, check_isolation  # noqa: E402


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=cpu._kernel.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(cpu, "instruction_set", request.param)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "text", ["local(150) | sinks(3) with softcap=5, alibi", "random(40) with sink_logits"]
)
def test_every_instruction_set(instruction_set, text, dtype):
    CPU.check(text, length=421, heads=2, head_dim=37, value_dim=64, dtype=dtype, dropout_p=0.2)


WINDOW = "along(y, nearest(9)) & along(x, nearest(7))"
BANDS = [
    f"bidirectional; grid y=37, x=41 from 1; {WINDOW} | global_tokens(1) with alibi, softcap=5",
    f"grid t=3, y=20, x=23; along(t, local(3)) & {WINDOW} with sink_logits",
    f"bidirectional; grid y=37, x=41; {WINDOW} & along(x, strided(2))",
    "bidirectional; grid y=32, x=48; along(y, nearest(24, stride=8)) & along(x, nearest(24, stride=8))",
    "where((i - j) % 100 < 17 + h)",
    "bidirectional; where(i * 7 % 1531 <= j * 7 % 1531 and i * 11 % 1531 <= j * 11 % 1531)",
]


@pytest.mark.parametrize("text", BANDS)
def test_bands(instruction_set, threads, text):
    threads(3)
    CPU.check(text, length=1530, heads=2, kv_heads=1, head_dim=37, value_dim=20, dropout_p=0.2)


@pytest.mark.parametrize("queries", [1, 3, 20])
def test_bands_with_few_queries_and_a_deep_tree(threads, queries):
    threads(4)
    CPU.check("where((i - j) % 300 < 170)", length=9000, queries=queries, heads=1)


@pytest.mark.parametrize(
    "text", [*BANDS, "where((i - j) % 7 < 2 or (i - j) % 11 == 3)", "local(9) | strided(31)"]
)
@pytest.mark.parametrize("dims", [(37, 20), (64, 97)])
def test_bfloat16_on_keys_that_are_not_neighbours(threads, text, dims):
    threads(3)
    CPU.check(text, length=1530, heads=2, kv_heads=1, head_dim=dims[0], value_dim=dims[1], dtype="bfloat16")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", CASES)
def test_only_seen_pairs_carry_inf_and_nan(instruction_set, threads, case, dtype):
    threads(3)
    check_isolation(CPU, *CASES[case], 150, 2, 13, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_results_are_rounded_as_torch_rounds(instruction_set, dtype):
    """The mean of two neighbouring numbers is a tie, and that of four lies just beside one."""
    v = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).reshape(256, 1, 1, 256)
    v = v.masked_fill((v.float().abs() < 1e-36) | (v.float().abs() > 1e36), 0)
    v = torch.cat([v, v.roll(1, 3), v, v], 2)
    zeros = torch.zeros(256, 1, 4, 1, dtype=dtype)
    means = (v.float().cumsum(2) / torch.arange(1, 5)[:, None]).to(dtype)
    out = CPU.attend("global", zeros, zeros, v)
    torch.testing.assert_close(out[:, :, [1, 3]], means[:, :, [1, 3]], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("text", ["local(9) | strided(64)", "local(4) | random(2)"])
def test_an_output_in_16_bits_that_is_made_a_portion_at_a_time(threads, text):
    threads(1)
    q, k, v = (CPU.randn(3, heads, 2000, 128, dtype=torch.float16) for heads in (6, 3, 3))
    real = torch.arange(2000) >= torch.tensor([[0], [700], [5]])
    expected = CPU.attend(text, q.float(), k.float(), v.float(), attention_mask=real)
    assert torch.equal(CPU.attend(text, q, k, v, attention_mask=real), expected.half())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_exactly(instruction_set, dtype):
    v = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).reshape(256, 1, 1, 256)
    v = v.masked_fill(v.float().abs() < torch.finfo().tiny, 0)  # float32's subnormals are flushed
    zeros = torch.zeros(256, 1, 1, 1, dtype=dtype)
    torch.testing.assert_close(CPU.attend("global", zeros, zeros, v), v, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("count", [1, 3, 16])
@pytest.mark.parametrize(
    "text, queries",
    [
        ("global", 1),
        ("global", 20),
        ("bidirectional; local(64) | global_tokens(2)", None),
        ("random(3)", None),
    ],
)
def test_any_number_of_threads(threads, count, text, queries):
    threads(count)
    CPU.check(f"{text} with sink_logits", length=1600, queries=queries, heads=2)


def test_many_query_heads_on_one_kv_head(threads):
    threads(4)
    CPU.check("local(30 + h % 2)", length=100, heads=40, kv_heads=1)


def test_threads_that_share_keys_add_in_a_fixed_order(threads):
    threads(6)
    q, k, v = (CPU.randn(1, heads, 1500, 16, grad=True) for heads in (2, 1, 1))
    out = CPU.attend("local(400) | sinks(4)", q, k, v)
    first, *others = (torch.autograd.grad(out.sum(), (q, k, v), retain_graph=True) for _ in range(20))
    for again in others:
        torch.testing.assert_close(again, first, atol=0, rtol=0)


def test_the_kernel_leaves_the_floating_point_mode_alone():
    CPU.attend("local(4)", *CPU.qkv(1, 1, 8, 8))
    assert sys.float_info.min / 4 > 0 and (torch.tensor(1e-38) / 4).item() > 0


def test_a_signal_stops_a_long_call():
    script = (
        "import torch, attnspec; x = torch.zeros(1, 1, 1, 64).expand(1, 64, 2**18, 64); v = x[..., :1]\n"
        "attnspec.attention(x[:, :, :8], x[:, :, :8], v[:, :, :8], 'global', backend='cpu')\n"
        "import signal; signal.signal(signal.SIGALRM, signal.default_int_handler); signal.alarm(1)\n"
        "attnspec.attention(x, x, v, 'global', backend='cpu')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stderr.strip().endswith("KeyboardInterrupt")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("group", [1, 2, 3, 4, 5, 7, 9, 16])
def test_one_query_at_a_time_with_any_number_of_heads(instruction_set, group, dtype):
    """Keys are read where they lie and values from copies, then the other way round."""
    for dims in (48, 21), (9, 176):
        sizes = {"heads": group, "head_dim": dims[0], "value_dim": dims[1]}
        CPU.check("sinks(3) | local(290)", length=333, queries=2, dtype=dtype, dropout_p=0.1, **sizes)
