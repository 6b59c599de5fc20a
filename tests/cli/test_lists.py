"""A list of layers, heads or positions reads back as just the numbers that it stands for."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnspec.analysis.wording import runs_text

IRREGULAR = [7, 14, 23, 32, 39, 48, 57, 64, 73, 82, 89, 98]
FILE = "; ".join("global" if layer in IRREGULAR else "local(4)" for layer in range(100))


def read_back(text):
    """Reads a list as a person does: `…` goes on by the step between the two runs before it."""
    runs, parts = [], iter(text.split(", "))
    for part in parts:
        is_series = part == "…"
        first, _, last = (next(parts) if is_series else part).partition("-")
        run = range(int(first), int(last or first) + 1)
        if is_series:
            step = runs[-1].start - runs[-2].start
            assert len(runs[-2]) == len(runs[-1]) == len(run) and (run.start - runs[-1].start) % step == 0
            runs += [
                range(start, start + len(run)) for start in range(runs[-1].start + step, run.start, step)
            ]
        runs.append(run)
    return [number for run in runs for number in run]


@st.composite
def numbers(draw):
    """Several series on top of each other, with a few numbers added or taken out."""
    small, found = st.integers(1, 9), set()
    for start, length, step, count in draw(
        st.lists(st.tuples(st.integers(0, 90), small, small, small), max_size=3)
    ):
        found |= {start + (length + step) * run + at for run in range(count) for at in range(length)}
    return sorted(found ^ draw(st.sets(st.integers(0, 120), max_size=6))) or [0]


@settings(max_examples=500)
@given(numbers())
def test_any_list_reads_back(ascending):
    assert read_back(runs_text(ascending)) == ascending


@given(numbers(), st.integers(0, 30))
def test_a_list_that_is_cut_counts_the_rest(ascending, width):
    text, _, more = runs_text(ascending, width).removesuffix(" more").partition(" and ")
    assert read_back(text) == ascending[: len(ascending) - int(more or 0)]
    assert len(text) < width + 40


@pytest.mark.parametrize(
    ("ascending", "text"),
    [
        (range(5, 60, 6), "5, 11, …, 59"),
        ([n for n in range(62) if n % 6 != 5], "0-4, 6-10, …, 54-58, 60-61"),
        ([0, 2, 4, 6], "0, 2, 4, 6"),
        ([0, *range(3, 20, 2), *range(30, 60, 5)], "0, 3, 5, …, 19, 30, 35, …, 55"),
    ],
)
def test_a_regular_series_is_short(ascending, text):
    assert runs_text(ascending) == text


@pytest.mark.parametrize("command", ["check", "cost", "explain", "show", "run"])
def test_commands_write_out_irregular_layers(cli, command):
    printed = cli(command, "-e", FILE, "--seq", 16).stdout
    # A narrow table folds its cells, so the numbers are looked for one by one.
    assert "…" not in printed
    assert set(IRREGULAR) <= set(map(int, re.findall(r"\d+", printed)))
