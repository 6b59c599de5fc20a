"""Statements, names, and the ways that people write the same file."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from attnspec import Layout, PatternError, load, parse
from attnspec.compiler.layout import Model, Options
from attnspec.dsl import as_layer, as_layout, cycled, parse_number

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("global x2; global x 2; global ×2; global×2; let r = 2; global x r; global X(r - 1)", "global x11"),
        ("(local(2); mamba x2) x2", "local(2); mamba; mamba; local(2); mamba; mamba"),
        ("local(2) | sinks(1) x2", "local(2) | sinks(1); local(2) | sinks(1)"),
        ("layers 5; local(2); global", "local(2); global; local(2); global; local(2)"),
        ("layers 3; local(layer + 1)", "local(1); local(2); local(3)"),
        ("let w = 2 ** layer; def f() = local(w); f() x3", "local(1); local(2); local(4)"),
        ("(mamba if layer % 2 else global) with alibi x2", "global with alibi; mamba"),
        ("where(layer > 0) & local(layer) | where(layer == 0) & global x2", "global; local(1)"),
        ("let w = 8 // layer; global; local(w)", "global; local(8)"),
        (
            "(global; mamba; local(2) with alibi) with scale=2",
            "global with scale=2; mamba; local(2) with scale=2, alibi",
        ),
        ("global with scale=1 / (layer + 1) x2", "global with scale=1; global with scale=0.5"),
        ("full", "global"),
        ("local(w=4, dilation=1)", "local(4)"),
        # Line ends
        ("(\n  local(2)\n  global\n) x2", "(local(2); global) x2"),
        ("local(\n  4,\n  dilation=2,\n)", "local(4, dilation=2)"),
        ("where(i > 2\n  and (j > 1\n or j == 0))", "where(i > 2 and (j > 1 or j == 0))"),
        ("local(2) |  # why\n\n sinks(1)\n  & global", "local(2) | sinks(1) & global"),
        ("(\n  local(2)\n  | sinks(1)\n) & global", "(local(2) | sinks(1)) & global"),
        ("global with alibi,\n scale=2", "global with alibi, scale=2"),
        ("global\n(mamba\nglobal)", "global; mamba; global"),
        ("let c = (i > 2\n and j > 1)\nwhere(c)", "where(i > 2 and j > 1)"),
        # Names
        ("let x = 2; let x5 = 3; local(x5) x x", "local(3) x2"),
        ("local(w); let w = v + 1; let v = 3", "local(4)"),
        ("let w = 9; let dilation = 3; let k = 5; local(4) | sinks(1)", "local(4) | sinks(1)"),
        ("let w = 9; def f(a) = local(w + a); def g(w) = f(w); g(1)", "local(10)"),
        ("def f(a, b=a + 1) = window(a, b); f(1); f(1, b=5)", "window(1, 2); window(1, 5)"),
        ("def on(c, p) = where(c) & p; on(h < 2, local(4))", "where(h < 2) & local(4)"),
        ("input x; def at(t, p) = t[p]; where(at(x, j))", "input x; where(x[j] != 0)"),
        ("let some = [0, 3]; where(h in some)", "where(h == 0 or h == 3)"),
        (
            "let up = ahead(sinks(2)); let p = global | up; p | local(2)",
            "global | ahead(sinks(2)) | local(2)",
        ),
    ],
)
def test_same_layout(text, plain):
    assert parse(text) == parse(plain)


def test_layers_carry_their_file():
    layout = parse(
        "bidirectional; model heads=8, kv_heads=2; model layer_params=1M; input B, a\n"
        "mamba; global with softcap=50, scale=256 ** -0.5, alibi, sink_logits"
    )
    assert [(layer.number, layer.is_mamba) for layer in layout] == [(0, True), (1, False)]
    assert (layout[1].causal, layout[1].inputs) == (False, ("b", "a"))
    assert layout[1].model == Model(heads=8, kv_heads=2, layer_params=2**20)
    assert layout[1].options == Options(softcap=50, scale=0.0625, alibi=True, sink_logits=True)


CLEAN = "# Sizes ×2\ninput hub\nlet w = 4k\n(local(w) | same(hub) with scale=1e-3 x5\nglobal) x2\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.upper(),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace(" ", "\u202f"),
        CLEAN.replace("\n", " \n\n  "),
        CLEAN.replace("\n", ";\n"),
        CLEAN.rstrip() + " # the end",
    ],
)
def test_how_a_file_is_saved_changes_nothing(text, tmp_path):
    path = tmp_path / "saved.attn"
    path.write_bytes(text.encode())
    assert parse(text) == load(path) == parse(CLEAN)


def test_load_names_the_file(tmp_path):
    path = tmp_path / "bad.attn"
    path.write_text("global", encoding="utf-16")
    with pytest.raises(PatternError, match=r"bad\.attn: not UTF-8"):
        load(path)
    path.write_text("\nlocl(4)")
    with pytest.raises(PatternError, match=r"bad\.attn:2:1: "):
        load(str(path))


@pytest.mark.parametrize("lets", [{"w": 4096}, {"W": np.int64(4096)}, {"w": "4k"}, {"w": "text * 2048"}])
def test_overrides(lets):
    assert parse("let text = 2; let w = 1; let v = w + 1; local(v)", **lets) == parse("local(4097)")


@pytest.mark.parametrize(
    ("lets", "message"),
    [
        ({"sise": 4}, "did you mean 'size'"),
        ({"f": 4}, "no 'let f'"),
        ({"size": 4.5}, "expected an integer"),
        ({"size": 10**5000}, "64 bits"),
        ({"size": ""}, "empty"),
        ({"size": "4; mamba"}, "<value of size>:1:2"),
        ({"size": "size + 1"}, "recursion"),
        ({"size": 1, "SIZE": 2}, "twice"),
    ],
)
def test_bad_overrides(lets, message):
    with pytest.raises(PatternError, match=message):
        parse("let size = 1; def f(a) = local(a); f(size)", **lets)


def test_parse_number():
    assert [parse_number(text) for text in ("4k", " 4K ", "1M", "32_768", "2**4")] == [
        4096,
        4096,
        2**20,
        32768,
        16,
    ]
    for text in ("", "4,096", "1.5", "n", "four", "global"):
        with pytest.raises(PatternError):
            parse_number(text)


def test_as_layout_and_as_layer():
    layout = parse("mamba; local(4)")
    assert as_layout(layout) is layout
    assert as_layout("local(4)") is as_layout("local(4)")
    assert as_layout(layout[1]) == Layout((layout[1],))
    assert as_layer(layout[1]).number == 1
    with pytest.raises(PatternError, match="expected one layer, but got 2"):
        as_layer(layout)
    with pytest.raises(PatternError, match="mamba"):
        as_layer(layout[0])
    with pytest.raises(TypeError, match="but got int"):
        as_layout(4)


@pytest.mark.parametrize("path", ["gemma3.attn", "my files/a.attn", "C:\\a\\b", "./pattern", Path("global")])
def test_a_path_is_not_a_pattern(path):
    with pytest.raises(PatternError, match=r"attnspec\.load"):
        as_layout(path)


def test_cycled_reads_the_file_again_at_another_depth():
    layout = parse("let w = 1; layers 3; local(w + layer); mamba", w=10)
    deeper = parse("local(10); mamba; local(12); mamba; local(14)")
    assert cycled(layout, 5) == cycled(pickle.loads(pickle.dumps(layout)), np.int64(5)) == deeper
    assert cycled(cycled(layout, 5), 2) == parse("local(10); mamba")
    assert cycled("local(layer + 1)", 2) == parse("local(1); local(2)")
    assert cycled(layout[2], 2) == parse("local(12) x2")


@pytest.mark.parametrize(("layers", "message"), [(1, "more than"), (0, "from 1"), (10_001, "10,000")])
def test_cycled_refuses_what_the_statement_would(layers, message):
    layout = parse("global; mamba")
    for pattern in (layout, Layout(layout.layers)):
        with pytest.raises(PatternError, match=message):
            cycled(pattern, layers)


def test_threads_parse_side_by_side():
    def window(w):
        return str(parse(f"def f(a) = local(a); f({w}) | sinks(2) x3"))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(window, range(1, 60))) == [f"local({w}) | sinks(2) x3" for w in range(1, 60)]


def test_examples():
    layouts = {path.stem: load(path) for path in EXAMPLES.glob("*.attn")}
    for layout in layouts.values():
        assert parse(str(layout)) == layout == pickle.loads(pickle.dumps(layout))
        assert layout.model.heads and layout.model.head_dim
    assert [layer.number for layer in layouts["jamba"] if not layer.is_mamba] == [4, 12, 20, 28]
    assert [str(layer) for layer in layouts["gemma3"]] == (["local(1024)"] * 5 + ["global"]) * 8


SIZED = """model heads=8, kv_heads=4, head_dim=64, layer_params=1000
mamba with layer_params=300
(local(4); global with head_dim=128, kv_heads=2, value_dim=32) with softcap=5
local(2) with kv_from=1, latent_dim=16 * layer x2
"""


def test_a_layers_sizes_replace_the_models():
    assert [layer.model for layer in parse(SIZED)] == [
        Model(8, 4, 64, layer_params=300),
        Model(8, 4, 64, layer_params=1000),
        Model(8, 2, 128, layer_params=1000, value_dim=32),
        Model(8, 4, 64, layer_params=1000, latent_dim=48, kv_from=1),
        Model(8, 4, 64, layer_params=1000, latent_dim=64, kv_from=1),
    ]
    assert parse(SIZED).model == Model(8, 4, 64, layer_params=1000)
    assert parse("model heads=2; global with heads=4") == parse("model heads=4; global")


@pytest.mark.parametrize(
    "text", [SIZED, "model heads=6; global with kv_heads=3 x2; global with heads=4, kv_heads=4 x2; mamba"]
)
def test_sizes_print_hash_and_pickle(text):
    layout = parse(text)
    for again in parse(str(layout)), pickle.loads(pickle.dumps(layout)):
        assert again == layout
        assert hash(again) == hash(layout)
    assert [parse(str(Layout((layer,))))[0].model for layer in layout] == [layer.model for layer in layout]


def test_the_model_line_of_a_printed_file_is_valid_in_every_layer():
    layout = parse(
        "global with heads=6, kv_heads=2; global with heads=6, kv_heads=3; global with heads=4, kv_heads=4 x2"
    )
    assert parse(str(layout)) == layout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model heads=4; global with kv_heads=3", "3 does not divide 4"),
        ("model kv_heads=4; global with heads=6", "4 does not divide 6"),
        ("global with heads=5000", "more heads than the limit"),
        ("global with latent_dim=0", "at least 1"),
        ("global with kv_from=1; global", "expected an earlier attention layer"),
        ("global; global with kv_from=1", "expected an earlier attention layer"),
        ("mamba; global with kv_from=0", "expected an earlier attention layer"),
        ("global; global with kv_from=layer - 1 x2", "layer 2 has kv_from=1"),
        ("global; mamba with kv_from=0", "takes no kv_from"),
        ("mamba with layer_params=5, alibi", "takes no options"),
    ],
)
def test_impossible_sizes_are_refused(text, message):
    with pytest.raises(PatternError, match=message):
        parse(text)
