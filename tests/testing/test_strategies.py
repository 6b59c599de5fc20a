from hypothesis import given, settings
from hypothesis import strategies as st

import attnspec
from attnspec import testing
from attnspec.compiler.batch import read_batch
from attnspec.testing.runner.tasks import draw


def test_patterns_span_the_language():
    texts = draw(testing.patterns(), 1200, seed=0)
    assert all(len(attnspec.parse(text)) == 1 for text in texts)
    words = (
        "bidirectional local( dilation window( strided( chunked( fixed( sinks( global_tokens( same( links("
    )
    words += " grid from along(t, along(tag nearest( shift= same(y) x[i]"
    for word in f"{words} random( ahead( where( tag[ ~ & | softcap scale alibi sink_logits".split():
        assert any(word in text for text in texts), word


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
@given(testing.patterns(), testing.lengths(), st.data())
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


@settings(max_examples=30)
@given(testing.cases(dropout=True))
def test_a_case_prints_as_its_own_code(case):
    assert eval(repr(case), {"Case": testing.Case}) == case
