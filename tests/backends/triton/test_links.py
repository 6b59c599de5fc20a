"""Each way of running a linked pass, against the reference. In the interpreter every address is checked."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from attnspec.backends.interface import Candidates
from attnspec.backends.links import top
from attnspec.backends.reference import backend as reference
from attnspec.backends.triton import tuning
from attnspec.backends.triton.tuning import Shape, Tuning
from attnspec.compiler.planner.build import Workload
from tests.backends.test_links import BESIDE, wild_table
from tests.backends.triton.calls import DEVICE, call, fenced, fenced_table
from tests.backends.triton.test_kernels import DOCUMENTS, EVERY_OPTION, PADDING, check
from tests.modes import INTERPRETS

pytest.importorskip("triton")

from triton.runtime import interpreter

from attnspec.backends.triton import backend as triton
from attnspec.backends.triton import linked

RAGGED = {"batch_size": 2, "attention_mask": PADDING, "document_ids": DOCUMENTS}


def tensors_in(value):
    if isinstance(value, tuple):
        return [x for each in value for x in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) and value.numel() else []


@pytest.fixture(autouse=True)
def checked_addresses(monkeypatch):
    """A load or store has to lie within one of its kernel's arguments."""
    extents, launch = [], interpreter.GridExecutor.__call__

    def launching(self, *arguments, **keywords):
        extents[:] = [
            (x.data_ptr(), x.data_ptr() + x.itemsize * int(np.dot(np.array(x.shape) - 1, x.stride())))
            for x in tensors_in(arguments)
        ]
        launch(self, *arguments, **keywords)

    def checked(access, mask_at):
        def run(self, *arguments, **keywords):
            at = arguments[0].data[np.broadcast_to(arguments[mask_at].data, arguments[0].data.shape) != 0]
            if at.size:
                first, last = int(at.min()), int(at.max())
                assert any(lo <= first and last <= hi for lo, hi in extents), "out of bounds"
            return access(self, *arguments, **keywords)

        return run

    builder = interpreter.InterpreterBuilder
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launching)
    monkeypatch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 1))
    monkeypatch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 2))


@pytest.fixture
def ways(monkeypatch):
    """How each linked pass held its rows."""
    found, over_rows = set(), linked.LinkedLauncher.over_rows

    def record(self, *arguments):
        found.add("blocks" if self.by_blocks else "lists" if self.listed else "items")
        over_rows(self, *arguments)

    monkeypatch.setattr(linked.LinkedLauncher, "over_rows", record)
    return found


def tune(monkeypatch, held=32, streamed=32, workers=1, shortest_split=99):
    choice = Tuning((Shape(held, streamed),), Shape(128, 1), 64, workers, shortest_split)
    monkeypatch.setattr(tuning, "choose", lambda *_: choice)


def with_table(text, length, shape, blocks, **arguments):
    case = call(text, length, for_kernels=True, **arguments)
    links = {"t": wild_table(*shape, blocks=blocks).to(DEVICE)}
    case.scoring = case.scoring._replace(links=links, queries=case.q.shape[2])
    if not case.work.layer.cross:
        case.scoring = case.scoring._replace(first_query=length - case.q.shape[2])
    return case


def test_heads_that_share_a_table_are_a_tiles_rows_with_a_learned_score(monkeypatch, ways):
    tune(monkeypatch)
    text = "input t, bias; links(t, block=3, query_block=1) with score = qk + bias[h, min(i - j, 3)]"
    arguments = {
        "heads": (6, 1),
        "queries": 3,
        "options": EVERY_OPTION,
        "tables": {"bias": fenced_table(6, 4)},
    }
    check(with_table(text, 11, (3, 6), 4, **arguments))
    assert ways == {"items"}


def test_queries_that_share_a_row_fill_several_tiles_in_a_cross_file(monkeypatch, ways):
    tune(monkeypatch, 16, 16)
    text = "cross; input t; links(t, block=20, query_block=12)"
    check(with_table(text, 23, (2, 5), 2, heads=(2, 1), queries=24))
    assert ways == {"items"}


def test_large_blocks_go_in_turns_and_chunks_with_every_option(monkeypatch, ways):
    tune(monkeypatch, 64, 64)
    monkeypatch.setattr(linked, "_LINKS_AT_ONCE", 400)
    text = "input t; links(t, block=16, query_block=1)"
    check(with_table(text, 26, (2, 2, 26, 2), 1, heads=(2, 1), options=EVERY_OPTION, **RAGGED))
    assert ways == {"blocks"}


def test_single_keys_with_gaps_and_a_span_that_is_shared_out(monkeypatch, ways):
    tune(monkeypatch, workers=4, shortest_split=1)
    case = with_table(
        "input t; links(t)", 40, (40, 6), 40, heads=(2, 2), dims=(300, 5), options={"scale": 0.05}
    )
    keys = case.work.batch.keys
    case.work = Workload(case.work.layer, replace(case.work.batch, keys=keys[keys.position // 5 % 3 != 1]))
    case.k, case.v = (fenced(case.work.batch.keys, x.shape, x.dtype) for x in (case.k, case.v))
    check(case)
    assert ways == {"lists"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning:.*interpreter")
def test_a_tile_that_is_not_finite_is_redone(monkeypatch):
    tune(monkeypatch)
    case = with_table("input t; links(t, block=8, query_block=32)", 20, (1, 3), 2)
    case.scoring.links["t"][0] = torch.tensor([2, 0, 2])
    case.v[:, :, 18, 3] = case.grad_out[:, :, 2, 1] = torch.nan
    torch.testing.assert_close(case.on(triton), case.on(reference), atol=2e-5, rtol=2e-5, equal_nan=True)


def test_float16_is_rounded_once():
    case = with_table("input t; links(t) | local(2)", 9, (9, 3), 9, dtype=torch.float16)
    check(case, tolerance=5e-3)
    wide, narrow = (triton.forward(case.problem, dtype)[0] for dtype in (torch.float32, torch.float16))
    assert wide.dtype == torch.float32 and not torch.equal(wide, narrow.float())
    torch.testing.assert_close(wide.half(), narrow)


@pytest.mark.parametrize("count", [3, 65])
def test_the_choice_over_several_tiles_with_ties_and_values_that_are_not_finite(count):
    q = torch.randint(-2, 3, (2, 2, 20, 35), device=DEVICE).half().mT  # their sums are exact
    means = torch.randint(-1, 2, (2, 1, 90, 20), device=DEVICE).float()
    means[0, 0, 70, 0], means[0, 0, 5, 1], means[1, 0, :80] = torch.nan, torch.inf, -0.0
    first = torch.randint(10, (1, 35), dtype=torch.int32, device=DEVICE)
    available = torch.linspace(0, 80, 35, device=DEVICE).int()[None]
    candidates = Candidates(means, first, available)
    assert torch.equal(triton.top_blocks(q, candidates, count), top.top_blocks(q, candidates, count))


@pytest.mark.skipif(INTERPRETS and os.environ.get("ATTNSPEC_INTERPRET_ALL") != "1", reason="slow")
@pytest.mark.parametrize("seed", range(40))
def test_drawn_cases_with_a_gpus_tiles(monkeypatch, seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    if INTERPRETS:
        monkeypatch.setattr(tuning, "stand_in", tuning.Machine(pick(86, 90), 2))
    monkeypatch.setattr(linked, "_LINKS_AT_ONCE", pick(2**24, 2000))
    monkeypatch.setattr(linked, "_TESTS_AT_ONCE", pick(2**22, 2000))
    length, block, query_block = pick(33, 70, 140), pick(1, 1, 3, 16, 40, 100), pick(1, 1, 1, 3, 64)
    heads, kv_heads, table_heads = pick((1, 1, 1), (2, 1, 2), (2, 2, 1), (3, 1, 1), (16, 1, 1))
    rows, dtype = pick(1, 2), pick(torch.float16, torch.float16, torch.float32)
    arguments = {"heads": (heads, kv_heads), "batch_size": rows, "queries": pick(length, 19), "dtype": dtype}
    if pick(False, True):
        arguments["attention_mask"] = rng.random((rows, length)) < 0.9
        arguments["document_ids"] = np.arange(length) // rng.integers(length // 3, length, (rows, 1))
    text = "input t; " + pick(*BESIDE, "{}", "{}").format(
        f"links(t, block={block}, query_block={query_block})"
    )
    shape = pick(1, rows), table_heads, -(-length // query_block), pick(1, 3, 70 if block == 1 else 4)
    case = with_table(text, length, shape, length // block, options=pick({}, EVERY_OPTION), **arguments)
    check(case, tolerance=2e-5 if dtype == torch.float32 else 1e-2)
