"""The file of winners, and which calls a winner serves."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnspec
from attnspec.backends.interface import Scoring
from attnspec.backends.triton import tuning, winners
from attnspec.backends.triton.tuning import Shape
from attnspec.backends.triton.winners import Key, Winner
from attnspec.runtime.call import Pattern

triton = pytest.importorskip("triton")

GPU = tuning.Machine(90, 132, "NVIDIA H100 80GB HBM3")
WIDE = Winner({"forward": Shape(128, 128, 8, 2)}, ("backward",))
NARROW = Winner({"grad_kv": Shape(32, 32, 4, 3)})
ENTRY = {"call": "a", "length": 1024, "shapes": {"forward": [64, 64, 4, 2]}, "beats_sdpa": []}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNSPEC_TUNING_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "stand_in", GPU)
    winners._stored.cache_clear()
    yield winners.path_for(GPU)
    winners._stored.cache_clear()


def find(text="local(64)", length=1000, dtype=torch.bfloat16, dim=64, kv_heads=2, **options):
    pattern = Pattern(attnspec.parse(text)[0])
    q, k = (torch.empty(1, heads, 1, dim, dtype=dtype) for heads in (4, kv_heads))
    return winners.find(pattern, length, q, k, k, Scoring(0.1, score=pattern.score, **options))


def store(path, winner, **call):
    with winners.trying(Winner()) as trial:
        find(**call)
    winners.save(path, trial.key, winner)


def test_a_winner_serves_its_pattern_however_it_is_spelled(path):
    store(path, WIDE)
    assert find() == find("window(63, 0)") == WIDE


@pytest.mark.parametrize(
    "other",
    [
        {"text": "local(65)"},
        {"text": "bidirectional; local(64)"},
        {"text": "local(64) with score = 2 * qk"},
        {"dtype": torch.float16},
        {"dim": 128},
        {"kv_heads": 4},
        {"softcap": 30.0},
        {"alibi": True},
        {"dropout_p": 0.1},
    ],
)
def test_a_winner_serves_no_other_call(path, other):
    store(path, WIDE)
    assert find(**other) == Winner()


def test_a_call_takes_the_longest_length_that_it_reaches(path):
    store(path, NARROW, length=1024)
    store(path, WIDE, length=8000)
    found = [find(length=length) for length in (1, 512, 513, 4096, 4097, 10**6)]
    assert found == [Winner(), Winner(), NARROW, NARROW, WIDE, WIDE]


def test_another_gpu_or_triton_has_its_own_winners(path, monkeypatch):
    store(path, WIDE)
    monkeypatch.setattr(tuning, "stand_in", GPU._replace(name="NVIDIA H100 PCIe"))
    assert find() == Winner()
    monkeypatch.setattr(tuning, "stand_in", GPU)
    monkeypatch.setattr(triton, "__version__", "4.0.0")
    assert find() == Winner()


def test_a_later_process_finds_the_same_key(path):
    text = "input a, b; local(8) | same(a) & strided(3) | links(b) with score = qk + tanh(i - j)"
    store(path, WIDE, text=text)
    code = (
        "from tests.backends.triton.test_winners import *\n"
        f"tuning.stand_in = GPU\nassert find({text!r}) == WIDE"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONHASHSEED": "7"})


def changed(**fields):
    return json.dumps([ENTRY, ENTRY | fields])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "Expecting value"),
        (json.dumps([ENTRY])[:-9], "line 1"),
        ("\udcff", "decode"),
        ("[" * 100_000, "recursion"),
        ("{}", "no list"),
        ("[null]", "entry 0 must have"),
        (changed(length="1024"), "entry 1 must have"),
        (changed(length=True), "entry 1 must have"),
        (changed(more=1), "entry 1 must have"),
        (changed(length=-4), "no power of two"),
        (changed(beats_sdpa=[["forward"]]), "beats SDPA"),
        (changed(shapes={"decode": [64, 64, 4, 2]}), "another kernel"),
        *(
            (changed(shapes={"forward": shape}), "impossible tile shape")
            for shape in (
                [48, 64, 4, 2],
                [2**20, 64, 4, 2],
                [64, 0, 4, 2],
                [64, 64, 3, 2],
                [64, 64, 4, 99],
                [64, 64, 4, True],
                [64.0, 64, 4, 2],
                [64, 64],
                None,
            )
        ),
        (json.dumps([ENTRY]) + " " * winners.MAX_BYTES, "larger than the limit"),
    ],
    ids=lambda value: ascii(value[-40:]),
)
def test_a_damaged_file_is_named_and_not_used(path, content, cause):
    damaged = content.encode(errors="surrogateescape")
    path.write_bytes(damaged)
    with pytest.warns(RuntimeWarning, match=cause) as warned:
        assert find() == find() == Winner()
    assert [str(path) in str(each.message) for each in warned] == [True]

    with pytest.warns(RuntimeWarning, match="It is now"):
        store(path, WIDE)
    assert find() == WIDE
    assert path.with_suffix(".damaged").read_bytes() == damaged


def test_one_bad_entry_keeps_the_good_ones_from_being_used(path):
    store(path, WIDE)
    path.write_text(json.dumps([*json.loads(path.read_text()), None]))
    with pytest.warns(RuntimeWarning, match="entry 1"):
        assert find() == Winner()


def test_a_file_that_cannot_be_read_is_named(path):
    path.mkdir()
    with pytest.warns(RuntimeWarning, match=path.name):
        assert find() == Winner()


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_save_that_fails_leaves_the_old_file(path, monkeypatch, step):
    def fail(*_):
        raise OSError(28, "No space left on device")

    store(path, WIDE)
    before = path.read_bytes()
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(OSError, match="No space"):
        store(path, NARROW)
    assert path.read_bytes() == before and find() == WIDE


def test_no_file_is_saved_that_would_be_too_large_to_read(path, monkeypatch):
    store(path, WIDE)
    monkeypatch.setattr(winners, "MAX_BYTES", path.stat().st_size + 10)
    with pytest.raises(ValueError, match="would pass the limit"):
        store(path, NARROW, dim=32)
    assert find() == WIDE


def test_saves_at_the_same_time_lose_nothing(path):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: winners.save(path, Key(str(number), 16), WIDE), range(40)))
    assert winners.read(path) == {str(number): {16: WIDE} for number in range(40)}
