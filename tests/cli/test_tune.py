"""`attnspec tune`, in Triton's interpreter and with a stand-in clock."""

import math
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import attnspec
from attnspec.backends.triton import tuning, winners
from attnspec.backends.triton.tuning import Shape
from attnspec.runtime import sdpa
from attnspec.testing import timing
from tests.cli import gpu
from tests.modes import INTERPRETS

SIZES = "--seq", 64, "--heads", 1, "--head-dim", 16, "--dtype", "float16"
BUILT_IN = {kernel: tuning.choose(kernel, tuning.H100, 16, 2, 64).shapes[0] for kernel in winners.KERNELS}
# Each is several steps from any built-in shape.
FASTEST = {"forward": Shape(128, 128, 8, 2), "grad_q": Shape(64, 128, 4, 4), "grad_kv": Shape(128, 128, 4, 2)}


@pytest.fixture
def launches(tmp_path, monkeypatch):
    if not INTERPRETS:
        pytest.skip("needs Triton's interpreter")
    monkeypatch.setattr("attnspec.testing.timing._RAGGED_LENGTH", 45)  # the interpreter is slow
    with gpu.stand_in_gpu(tmp_path) as launches:
        yield launches


@pytest.fixture
def only_forward(monkeypatch):
    """Spares the time of racing the other two kernels."""
    race = timing._Tuner.race_shapes
    monkeypatch.setattr(
        timing._Tuner, "race_shapes", lambda tuner, name: name == "forward" and race(tuner, name)
    )


def by_distance(launched):
    """The further a shape is from the fastest, the longer it takes."""
    pairs = (pair for name, shape in launched.items() for pair in zip(shape, FASTEST[name], strict=True))
    return 1 + sum(abs(math.log2(size / best)) for size, best in pairs)


def train(launches, text, length=64, backend="triton"):
    """Returns the shapes that a later run launches."""
    winners._stored.cache_clear()
    launches.clear()
    q = torch.randn(1, 1, length, 16, dtype=torch.float16, requires_grad=True)
    attnspec.attention(q, q, q, text, backend=backend).sum().backward()
    return dict(launches)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so_in_one_line(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNSPEC_TUNING_DIR", str(tmp_path))
    result = cli("tune", "-e", "local(4)", status=2)
    (line,) = result.output.splitlines()
    assert "NVIDIA GPU" in line and not any(tmp_path.iterdir())


def test_the_fastest_shapes_are_found_stored_and_launched(cli, launches):
    assert train(launches, "local(20)") == BUILT_IN
    with gpu.clock(launches, by_distance):
        printed = cli("tune", "-e", "local(20) x3; mamba", *SIZES).stdout
    assert "layers 0-2: local(20)" in printed and "128×128, 8 warps, 2 stages" in printed
    assert "SDPA" not in printed and str(winners.path_for(tuning.stand_in)) in printed
    assert train(launches, "local(20)") == train(launches, "local(20)", length=100) == FASTEST
    assert train(launches, "local(21)") == train(launches, "local(20)", length=30) == BUILT_IN


def test_short_documents_in_a_long_row_do_not_take_a_long_documents_winner(launches):
    q, ids = torch.randn(1, 1, 128, 16, dtype=torch.float16), torch.arange(128)[None] // 16
    with winners.trying(winners.Winner()) as trial:
        attnspec.attention(q, q, q, "global", backend="triton", document_ids=ids)
    assert trial.key.length == 16


def test_a_second_file_keeps_the_winners_of_the_first(cli, launches, only_forward):
    with gpu.clock(launches, by_distance):
        for text in "local(20)", "chunked(32)":
            cli("tune", "-e", text, *SIZES)
    assert train(launches, "local(20)")["forward"] == FASTEST["forward"]
    assert train(launches, "chunked(32)")["forward"] == FASTEST["forward"]


def test_a_gain_within_the_noise_changes_nothing(cli, launches, only_forward):
    with gpu.clock(launches, lambda launched: 1 + by_distance(launched) / 1000):
        (layer,) = cli("tune", "-e", "local(20)", *SIZES, "--json")["tuned"]
    assert [race["winner"] for race in layer["races"]] == ["built in"]
    assert train(launches, "local(20)") == BUILT_IN


def test_a_winner_that_crashes_only_when_checked_is_named(cli, launches, monkeypatch, only_forward):
    check = timing._Tuner.check

    def crashing(tuner, backend, expected):
        if expected.call.case.padding:
            raise RuntimeError("it does not compile")
        check(tuner, backend, expected)

    monkeypatch.setattr(timing, "_neighbours", lambda _: [FASTEST["forward"]])
    monkeypatch.setattr(timing._Tuner, "check", crashing)
    with gpu.clock(launches, lambda launched: 1 if launched["forward"] == FASTEST["forward"] else 2):
        (layer,) = cli("tune", "-e", "local(20)", *SIZES, "--json", status=1)["tuned"]
    assert layer["faults"] == [
        "forward with 128×128, 8 warps, 2 stages raises RuntimeError: it does not compile"
    ]
    assert train(launches, "local(20)") == BUILT_IN


@pytest.mark.parametrize("kernel", winners.KERNELS)
def test_a_wrong_winner_gives_way_to_the_next(cli, launches, monkeypatch, kernel):
    second = FASTEST[kernel]._replace(stages=3)
    monkeypatch.setattr(timing, "_neighbours", lambda _: [FASTEST[kernel], second])
    monkeypatch.setattr(winners, "KERNELS", (kernel,))
    with gpu.clock(launches, by_distance), gpu.wrong_with(kernel, FASTEST[kernel]):
        (layer,) = cli("tune", "-e", "local(20)", *SIZES, "--json", status=1)["tuned"]
    (fault,) = layer["faults"]
    assert (
        fault.startswith(f"{kernel} with {timing.shape_text(FASTEST[kernel])}: ") and " is wrong at " in fault
    )
    assert train(launches, "local(20)")[kernel] == second


def test_a_winner_that_is_wrong_only_at_a_ragged_length_is_rejected(cli, launches, only_forward):
    with gpu.clock(launches, by_distance), gpu.wrong_with("forward", FASTEST["forward"], ragged_only=True):
        assert "forward with 128×128" in cli("tune", "-e", "local(20)", *SIZES, status=1).stdout
    assert train(launches, "local(20)")["forward"] != FASTEST["forward"]


def test_nothing_is_stored_where_the_built_in_shapes_are_wrong(cli, launches):
    with gpu.clock(launches, by_distance), gpu.wrong_with("forward", BUILT_IN["forward"]):
        printed = cli("tune", "-e", "local(20)", *SIZES, status=1).stdout
    assert "the built-in shapes" in printed and not winners.path_for(tuning.stand_in).exists()


def test_a_shape_that_crashes_is_named_and_the_search_goes_on(cli, launches, only_forward):
    def crashing(launched):
        if launched["forward"].held == 16:
            raise RuntimeError("PassManager::run failed")
        return by_distance(launched)

    with gpu.clock(launches, crashing):
        assert "raises RuntimeError: PassManager" in cli("tune", "-e", "local(20)", *SIZES, status=1).stdout
    assert train(launches, "local(20)")["forward"] == FASTEST["forward"]


def test_a_layers_own_sizes_inputs_and_options_are_tuned(cli, launches, only_forward):
    text = "model heads=2, kv_heads=1, head_dim=24, value_dim=16; input x, t; same(x) with score = qk + t[h]"
    with gpu.clock(launches, by_distance):
        cli("tune", "-e", text, "--seq", 64, "--dtype", "float16")
    q, k, v = (torch.randn(1, heads, 64, dim).half() for heads, dim in ((2, 24), (1, 24), (1, 16)))
    launches.clear()
    inputs = {"x": torch.arange(64)[None] // 40, "t": torch.ones(2)}
    attnspec.attention(q, k, v, text, backend="triton", inputs=inputs)
    assert launches == [("forward", FASTEST["forward"])]


@pytest.fixture
def sdpa_runs(launches, monkeypatch):
    """Notes SDPA's kernels among the launches, and races nothing but SDPA."""

    def noting(name, run, *arguments):
        launches.append((name, None))
        return run(*arguments)

    monkeypatch.setattr(sdpa, "_run_forward", partial(noting, "sdpa forward", sdpa._run_forward))
    monkeypatch.setattr(sdpa, "_run_backward", partial(noting, "sdpa backward", sdpa._run_backward))
    monkeypatch.setattr(timing._Tuner, "race_shapes", lambda *_: None)


@pytest.mark.parametrize("text", ["global", "bidirectional; global"])
@pytest.mark.parametrize("faster", [(), ("forward",), ("backward",), ("forward", "backward")])
def test_sdpa_keeps_the_passes_in_which_it_is_faster(cli, launches, sdpa_runs, text, faster):
    def milliseconds(launched):
        theirs = [name.removeprefix("sdpa ") for name in launched if name.startswith("sdpa")]
        return 2 if not theirs else 1 if theirs[0] in faster else 3

    assert {"sdpa forward", "sdpa backward"} <= train(launches, text, backend="auto").keys()
    with gpu.clock(launches, milliseconds):
        (layer,) = cli("tune", "-e", text, *SIZES, "--json")["tuned"]
    kept = {f"sdpa {direction}" for direction in faster}
    assert {race["of"].lower() for race in layer["races"] if race["winner"] == "SDPA"} == kept
    assert {name for name in train(launches, text, backend="auto") if name.startswith("sdpa")} == kept

    launches.clear()
    attnspec.attention(*torch.randn(3, 1, 1, 64, 16).half(), text)  # with no gradient, it may skip the op
    assert ("sdpa forward" in dict(launches)) == ("forward" in faster)


def test_an_sdpa_that_is_wrong_is_not_used_however_fast(cli, launches, sdpa_runs, monkeypatch):
    right = sdpa._run_backward
    monkeypatch.setattr(sdpa, "_run_backward", lambda *arguments: [1.1 * x for x in right(*arguments)])
    with gpu.clock(launches, lambda launched: 1 if any("sdpa" in name for name in launched) else 2):
        assert "SDPA: dQ is wrong" in cli("tune", "-e", "global", *SIZES, status=1).stdout
    assert train(launches, "global", backend="auto") == BUILT_IN


def test_a_real_gpu_is_known_by_its_name(monkeypatch):
    gpu_properties = SimpleNamespace(major=8, minor=9, multi_processor_count=58, name="NVIDIA L4/24 GB")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu_properties)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.7.1"))
    monkeypatch.delenv("ATTNSPEC_TUNING_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    machine = tuning._describe_gpu.__wrapped__(torch.device("cuda"))
    assert str(winners.path_for(machine)) == "/caches/attnspec/NVIDIA-L4-24-GB-triton-3.7.1.json"
