import math
import re
from typing import get_args

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import attnspec
from attnspec import testing
from attnspec.backends.reference.attention import mask_blocks
from attnspec.compiler import ir
from attnspec.compiler.batch import read_batch
from attnspec.compiler.inputs import Use
from attnspec.dsl.primitives import FUNCTIONS
from attnspec.testing.call_strategies import draw


def test_patterns_span_the_language():
    texts = draw(testing.patterns(), 1200, seed=0)
    assert all(len(attnspec.parse(text)) == 1 for text in texts)
    words = (
        "bidirectional local( dilation window( strided( chunked( fixed( sinks( global_tokens( same( links("
    )
    words += " grid from along(t, along(tag nearest( shift= same(y) x[i]"
    for word in f"{words} random( ahead( where( tag[ ~ & | softcap scale alibi sink_logits".split():
        assert any(word in text for text in texts), word


def test_scores_span_the_language():
    texts = draw(testing.patterns(indexed=True, scores=True, max_terms=1), 400, seed=0)
    layers = [attnspec.parse(text)[0] for text in texts]
    nodes = [node for layer in layers if layer.options.score for node in ir.walk(layer.options.score)]
    steps = {
        node.op if isinstance(node, ir.Arith) else node.name
        for node in nodes
        if isinstance(node, ir.Arith | ir.Function)
    }
    assert steps == {*get_args(ir.ArithOp), *FUNCTIONS}
    assert {ir.Select, ir.Abs, ir.And, ir.Or, ir.Not, ir.Element, ir.Lookup} <= set(map(type, nodes))
    assert ir.Decimal(-math.inf) in nodes and any(layer.inputs_for(Use.INDEX) for layer in layers)


@given(testing.patterns(indexed=True, scores=True, per_head=False, random=False))
def test_scores_leave_the_head_out_too(text):
    assert not re.search(r"\bh\b", text)


@given(
    testing.patterns(
        causal=True, inputs=False, options=False, per_head=False, random=False, ahead=False, grids=False
    )
)
def test_switches_leave_their_part_out(text):
    layer = attnspec.parse(text)[0]
    assert layer.causal and not (layer.inputs or layer.depends_on_head or layer.looks_ahead or "with" in text)
    assert layer.grid is None


@settings(max_examples=60)
@given(testing.patterns(indexed=True, scores=True), testing.lengths(), st.data())
def test_arrays_fit_the_layer(text, length, data):
    layer = attnspec.parse(text)[0]
    real = data.draw(testing.attention_masks(2, length))
    ids, inputs = (
        data.draw(testing.document_ids(2, length)),
        data.draw(testing.inputs(layer, 2, length, 6, 2)),
    )
    batch = read_batch(
        layer, length, heads=6, batch_size=2, attention_mask=real, document_ids=ids, inputs=inputs
    )
    assert len(batch.keys) == (batch.rows * length if real is None else real.sum())


@settings(max_examples=25)
@given(testing.patterns(indexed=True, scores=True, max_terms=2), testing.cases(max_length=30))
def test_a_cases_sequence_is_its_first_row(text, case):
    layer = attnspec.parse(text)[0]
    batch = read_batch(
        layer,
        case.length,
        queries=case.queries,
        heads=case.heads,
        batch_size=case.batch,
        **case.arrays(layer),
    )
    mask = attnspec.mask(layer, case.length, heads=case.heads, **case.sequence(layer))[case.first_query :]
    blocks = [block for block in mask_blocks(layer, batch, 0) if block[0].row[0] == 0]
    assert all((mask[queries.slot[:, None], keys.slot] == seen).all() for queries, keys, seen in blocks)


def test_own_queries_come_in_every_arrangement():
    layer = attnspec.parse("global")[0]
    cases = [case for case in draw(testing.cases(own_queries=True), 200, seed=0) if case.query_documents]
    rows = [
        [(len(own), len(keys)) for row, own, keys in case.document_slots(layer) if not row] for case in cases
    ]
    signs = {(np.sign(own), np.sign(keys), np.sign(own - keys)) for row in rows for own, keys in row}
    assert signs >= {(0, 1, -1), (1, 0, 1), (1, 1, -1), (1, 1, 0), (1, 1, 1)}
    assert any(1 in dict(row) and max(row)[0] > 16 for row in rows)
    orders = [[number for row, _, number in case.query_documents if not row] for case in cases]
    assert any(order != sorted(order) for order in orders) and any(case.query_padding for case in cases)


@settings(max_examples=30)
@given(testing.cases(dropout=True, own_queries=True))
def test_a_case_prints_as_its_own_code(case):
    assert eval(repr(case), {"Case": testing.Case}) == case
