"""Layers with a mixer that is not attention."""

import pytest
import torch

import attnspec
from attnspec import PatternError, parse
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Mixer
from attnspec.dsl import reading


@pytest.mark.parametrize(
    ("text", "attends", "mixer"),
    [
        ("mixer", False, Mixer()),
        ("let k = 3; mixer(span=k + 1, state=2k) with d_model=8", False, Mixer(4, 2048)),
        ("mixer(float32_state=5) | local(4) | sinks(1) with softcap=2", True, Mixer(float32_state=5)),
        ("let both = local(4) | mixer; both | ahead(sinks(2))", True, Mixer()),
        ("bidirectional; grid y=3, x=3; same(y) | mixer(span=3)", True, Mixer(3)),
        ("where(true) | mixer", True, Mixer()),
        ("mixer(span=1) if layer == 0 else global; layers 2", False, Mixer(1)),
    ],
)
def test_a_mixer_parses_and_prints(text, attends, mixer):
    layout = parse(text)
    assert (layout[0].attends, layout[0].mixer, layout[0].is_mamba) == (attends, mixer, False)
    assert not layout[0].attends or not layout[0].inputs_for(Use.TOKEN)
    assert parse(str(layout)) == layout


def test_layers_that_differ_only_in_their_mixers_print_apart():
    text = "mamba\nmixer\nmixer(span=1)\nglobal\nglobal | mixer"
    assert str(parse(text)) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mixer(4)", "passed by name: 'span=4'"),
        ("mixer(span=0)", "at least 1"),
        ("mixer(state=-1)", "at least 0"),
        ("mixer(span=h)", "must be a constant"),
        ("mixer(span=1 // 0)", "zero"),
        ("mixer & local(4)", "top-level '|' term"),
        ("ahead(global | mixer)", "top-level '|' term"),
        ("mixer if h < 2 else global", "but got a mixer"),
        ("local(mixer)", "but got a mixer"),
        ("global | mixer | mixer(span=2)", "at most one mixer"),
        ("mixer(span=2) with softcap=5", "takes no options"),
        ("global; mixer with kv_from=0", "takes no kv_from"),
        ("mixer; global with kv_from=0", "expected an earlier attention layer"),
    ],
)
def test_errors(text, message):
    with pytest.raises(PatternError) as raised:
        parse(text)
    assert message in str(raised.value)


def test_an_own_mixer_takes_options():
    assert parse("let mixer = local(4); mixer with softcap=5") == parse("local(4) with softcap=5")


def test_cost_counts_each_state():
    text = """model heads=2, head_dim=4
        mixer(span=1); mixer(span=4, state=10); mixer(state=10, float32_state=100)
        local(3) | mixer(state=7)"""
    found = attnspec.cost(text, 50)
    assert [layer.cache_bytes for layer in found.layers] == [0, 20, 420, 3 * 16 * 2 + 14]
    assert found.pairs == attnspec.pairs("local(3)", 50)
    assert attnspec.cost("model heads=2, head_dim=4; mixer; global", 50).cache_bytes is None


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("mixer(span=1); local(3)", "local(3)"),
        ("mixer(span=4); mixer(span=1); mixer(span=2)", "local(4); local(2)"),
        ("mixer; mixer(span=1)", "global"),
        ("strided(5) | mixer(span=2); strided(5)", "strided(5) | local(2); strided(5)"),
        ("ahead(sinks(12)) | mixer(span=2)", "ahead(sinks(12)) | local(2)"),
        ("bidirectional; mixer(span=5) x2", "bidirectional; local(5) x2"),
        ("bidirectional; mixer", "bidirectional; global"),
        ("bidirectional; mamba", "global"),
    ],
)
def test_reach_goes_through_a_mixer_s_span(text, same):
    assert attnspec.reach(text, 20, 10).tolist() == attnspec.reach(same, 20, 10).tolist()


def test_a_stack_runs_the_attention_and_leaves_the_mixers():
    stack = attnspec.compile("mixer; local(3) | mixer(span=2)")
    q = torch.randn(1, 2, 9, 8, generator=torch.Generator().manual_seed(0))
    expected, cache = attnspec.compile("local(3)")[0](q, q, q), stack.new_cache()
    assert torch.equal(stack[1](q, q, q), expected)
    steps = [stack[1](*[part] * 3, cache=cache) for part in q.split([8, 1], dim=2)]
    torch.testing.assert_close(torch.cat(steps, dim=2), expected)
    with pytest.raises(ValueError, match="layer 0 is a mixer layer"):
        stack[0](q, q, q)
    with pytest.raises(ValueError, match="build cannot make layer 1"):
        attnspec.build("global; global | mixer", d_model=8, heads=2)


HYBRID = [False, True, False, False, True, True]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("local(4); global", "mixer; local(4); mixer x2; global; local(4)"),
        ("layers 40; local(layer + 1)", "mixer; local(2); mixer x2; local(5); local(6)"),
        (parse("local(4) with softcap=2")[0], "(mixer; local(4); mixer x2; local(4) x2) with softcap=2"),
        ("mamba; local(3); mixer x2; global x2", "mamba; local(3); mixer x2; global x2"),
    ],
)
def test_a_file_is_cycled_over_a_hybrid_s_attention_layers(pattern, expected):
    fitted = reading.to_model(pattern, HYBRID, True, "M")
    assert fitted == parse(expected)
    assert reading.to_model(fitted, HYBRID, True, "M") == fitted


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("global x4", "only 3 of the model's 6"),
        ("mixer; global", "layer 3 is `global` in the pattern, but has no attention in M"),
        ("mixer", "layer 1 is `mixer` in the pattern, but an attention layer in M"),
        ("bidirectional; global", "M is a causal decoder"),
        ("cross; global", "within one sequence"),
        ("input mixer; same(mixer)", "rename it"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(pattern, message):
    with pytest.raises(ValueError, match=message):
        reading.to_model(pattern, HYBRID, True, "M")
