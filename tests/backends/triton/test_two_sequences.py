"""Queries that are not the last of the keys: `cross` files, and queries with their own mask and documents."""

import numpy as np
import pytest

from attnspec.backends.triton.covering import Walk
from tests.backends.triton.calls import call, fenced_table
from tests.backends.triton.test_kernels import EVERY_OPTION, check, tune

pytest.importorskip("triton")

SCORE = "qk + t[h, (i - j) % 5] * (i // 2 % 3)"
# The queries' documents come in another order, and document 3 has no keys. Document 1 has more queries.
KEYS = {
    "attention_mask": np.array([[1] * 3 + [0] + [1] * 16]),
    "document_ids": np.array([[0] * 13 + [1] * 4 + [2] * 3]),
}
QUERIES = {
    "query_mask": np.array([[0] + [1] * 25]),
    "query_document_ids": np.array([[1] * 19 + [3] * 2 + [0] * 5]),
}


def scored(start, pattern, queries, keys, **keywords):
    tables, score = {"t": fenced_table(1, 5)}, SCORE
    if start == "cross":  # a negative position has no entry
        tables["p"], score = fenced_table(queries, keys), f"{SCORE} + p[i, j]"
    text = f"{start}; input {', '.join(tables)}; {pattern} with score = {score}"
    return call(text, keys, queries=queries, tables=tables, options=EVERY_OPTION, **keywords)


def test_more_queries_than_keys_and_some_that_see_none(monkeypatch):
    tune(monkeypatch)
    check(scored("cross", "where((j + 1) * 8 <= i + 1)", 35, 3))


@pytest.mark.parametrize("start", ["cross", "bidirectional"])
def test_documents_in_another_order_on_each_side(monkeypatch, start):
    tune(monkeypatch)
    case = scored(start, "where(abs(i - j) < 12)", 26, 20, **KEYS, **QUERIES)
    queries = case.work.batch.queries
    assert (np.diff(queries.slot) < 0).any() and (queries.position < 0).any() == (start != "cross")
    check(case)


def test_lists_from_many_queries_to_few_keys(monkeypatch):
    tune(monkeypatch)
    launches = check(scored("cross", "where(j == i * 7 % 24 or j == i * 11 % 24)", 30, 20))
    assert Walk.LISTED in {each.walk for each in launches}


def test_a_bit_mask_at_negative_positions(monkeypatch):
    tune(monkeypatch)
    case = scored("bidirectional", "where((i * j + i) % 1009 % 2 == 0)", 70, 60, query_mask=np.ones((1, 70)))
    assert any(each.masked for each in check(case))
