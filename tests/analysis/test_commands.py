import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.image import imread
from typer.testing import CliRunner

import attnspec
from attnspec import extras
from attnspec.cli import build_app
from attnspec.drawing import markup
from attnspec.drawing.panels import PALETTE

APP = build_app()


def run(*arguments, status=0):
    result = CliRunner().invoke(APP, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hub.json").write_text(json.dumps({"hub": [0, 0, 1, 0, 0, 0]}))


HUB = "bidirectional; input hub; local(1) | global_tokens(hub) x2"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_cost_prints_whole_figures_and_how_to_get_the_rest():
    output = run("cost", "-e", "(local(1024) x5; global) x8", "--seq", "32k", "--seq", "1M")
    for expected in ("33,030,656", "303,104", "19.3%", "26,388,304,232,448", "--head-dim N"):
        assert expected in output


def test_cost_takes_its_length_from_the_inputs():
    (figures,) = json.loads(run("cost", "-e", HUB, "--inputs", "hub.json", "--json"))["costs"]
    assert (figures["n"], figures["pairs"], figures["layers"][0]["pairs"]) == (6, 32, 16)


@pytest.mark.parametrize("command", [["cost"], ["reach"], ["show"], ["report"], ["compare", "-e", "global"]])
def test_missing_inputs_are_named(command):
    assert "missing inputs: hub" in run(*command, "-e", HUB, status=2)


def test_reach_prints_a_path():
    arguments = "reach", "-e", HUB, "--inputs", "hub.json", "--from", 0
    assert "layer 0: 0 -> 2" in run(*arguments)
    figures = json.loads(run(*arguments, "--json"))
    assert figures["path"] == [{"layer": 0, "key": 0, "query": 2}, {"layer": 1, "key": 2, "query": 5}]
    assert [row["tokens"] for row in figures["by_hops"]] == [1, 1, 4]
    assert "token 0 cannot influence token 40,000" in run(
        "reach", "-e", "local(9) x20", "--from", 0, "--to", 40_000
    )


def test_compare_goes_layer_by_layer_and_past_the_windows():
    arguments = (
        "compare",
        "-e",
        "local(5000); mamba; global; mamba",
        "-e",
        "window(5000, 0); mamba; full; global; full",
    )
    figures = json.loads(run(*arguments, "--json", status=1))
    assert [each["relation"] for each in figures["layers"]] == [
        "subset",
        "equal",
        "equal",
        "different",
        "different",
    ]
    assert figures["layers"][0]["witness"] == [5000, 0]
    assert "first only in b: query 5000, key 0" in run(*arguments, status=1)


def test_compare_passes_equal_pairs_and_mentions_options():
    assert "options differ" in run("compare", "-e", "local(4) x2", "-e", "window(3, 0) with alibi x2")


def test_compare_says_when_its_default_length_is_short_of_a_window():
    assert "short of the patterns' 2,999,999" in run(
        "compare", "-e", "local(2000000)", "-e", "local(3000000)"
    )
    assert "short of" not in run("compare", "-e", "local(5000)", "-e", "window(4999, 0)")


def test_compare_does_not_take_one_draw_of_random_for_another():
    figures = json.loads(
        run(
            "compare",
            "-e",
            "random(2) x2",
            "-e",
            "random(2); random(2, seed=1)",
            "--heads",
            2,
            "--seq",
            32,
            "--json",
            status=1,
        )
    )
    assert [each["relation"] for each in figures["layers"]] == ["equal", "different"]


def test_show_draws_the_mask_itself_where_it_fits():
    text = "input x; where(x[i] == 0) & strided(3) | local(2)"
    np.savez("x.npz", x=np.arange(20) % 2)
    output = run("show", "-e", text, "--inputs", "x.npz", "--queries", "4:", "--keys", ":12")
    drawn = [
        [cell == "█" for cell in line[3::2]] for line in output.splitlines() if line[:2].strip().isdigit()
    ]
    assert drawn[1:] == attnspec.mask(text, 20, inputs={"x": np.arange(20) % 2})[4:, :12].tolist()
    assert "x[i]" in output


def test_the_default_length_leaves_room_between_blocks_of_links():
    assert "2,048 tokens" in run("show", "-e", "random(3, block=64)")


def test_nearly_all_is_not_rounded_to_all():
    assert "131,041 of 131,072 tokens (>99.9%)" in run("reach", "-e", "local(4096) x32", "--seq", "128k")


def test_show_numbers_the_passes_where_there_is_no_colour():
    output = run("show", "-e", "local(2) | strided(4)", "--seq", 8, "--passes")
    assert "7 · · · 2 · · 1 1" in output
    assert "pass 2: position; given j % 4 == i % 4" in output


def test_show_writes_a_png_in_the_passes_colours():
    run("show", "-e", "local(2) | strided(4)", "--passes", "-o", "mask.PNG")
    pixels = np.rint(255 * imread("mask.PNG")[..., :3])
    first, second, third = (
        (pixels == [*bytes.fromhex(colour[1:])]).all(axis=2).sum() for colour in PALETTE[:3]
    )
    assert second / first == pytest.approx(112 / 63, rel=0.1)
    assert third == 0


def test_show_writes_an_svg_and_says_what_it_leaves_out():
    run("show", "-e", "mamba; local(layer) x13", "--size", 4, "-o", "masks.svg")
    text = " ".join(ElementTree.parse("masks.svg").getroot().itertext())
    assert "local(12)" in text
    assert "local(13)" not in text
    assert "first 12 of 13" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "-o", "mask.jpg"], ".png or .svg"),
        (["show", "--layer", 1], "expected 0 to 0"),
        (["show", "--zoom", "9"], "expected A:B"),
        (["show", "--zoom", "9:99", "--seq", 50], "tokens 0:50"),
        (["show", "--size", "1M"], "the limit is"),
        (["reach", "--seq", 8, "--from", 8], "--from is 8"),
        (["compare"], "expected two patterns"),
        (["report", "-o", "mine.attn"], "ends in .html"),
        (["report", "--inputs", "hub.json"], "no pattern declares"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    assert message in run(*arguments, "-e", "global", status=2)


def test_the_report_stands_alone_and_keeps_text_as_text(tmp_path):
    name, comment = "<script>$a^$&amp;.attn", "# </pre><script>alert(1)</script> $\\oops$"
    (tmp_path / name).write_text(f"{comment}\nmodel heads=2, head_dim=8, layer_params=99\nlocal(4); mamba")
    run("report", name, "-e", f"where(false) {comment}", "-e", HUB, "--seq", 12)
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert "script" not in page.tags
    assert page.text.count(name) >= 3
    assert page.text.count(comment) >= 2
    assert all(address.startswith(("data:", "#")) for address in page.addresses)
    assert page.tags.count("img") == 2 + 2 * (1 + 3)
    assert "26.9% of all-global" in page.text  # 42 of 2 × 78 pairs
    assert "left out for want of its inputs, hub" in page.text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-e", HUB, "--inputs", "hub.json"], "within 2 hops"),
        (["-e", "mamba", "--seq", 1], "1 causal layer"),
    ],
)
def test_a_report_of_one_file(tmp_path, arguments, expected):
    run("report", *arguments, "-o", "one.html")
    assert expected in Page((tmp_path / "one.html").read_text("utf-8")).text


def test_layouts_and_layers_draw_themselves():
    layout = attnspec.parse("input x; where(j<x[i]) | local(4); mamba; random(2)")
    page = Page(layout._repr_html_())
    assert page.tags.count("img") == 2
    assert "j < x[i]" in page.text
    assert "made up: x" in page.text
    assert [Page(layer._repr_html_()).tags.count("img") for layer in layout] == [1, 0, 1]
    assert "division by zero" in attnspec.parse("where(j // i == 0)")._repr_html_()


def test_without_matplotlib_notebooks_get_characters_and_commands_the_fix(monkeypatch):
    for module in (markup, extras):
        monkeypatch.setattr(module, "find_spec", lambda name: None)
    page = Page(attnspec.parse("local(4)")._repr_html_())
    assert "img" not in page.tags
    assert "· ████████· " in page.text
    for command in (["report"], ["show", "-o", "mask.png"]):
        assert "pip install matplotlib" in run(*command, "-e", "global", status=2)


def test_no_analysis_imports_torch():
    script = """
import sys, attnspec
from attnspec.cli import build_app

text = "model heads=2; local(4) | random(1)"
attnspec.cost(text, 8), attnspec.pairs(text, 8), attnspec.reach(text, 8, 7), attnspec.compare(text, text, 8)
for command in (["cost"], ["reach"], ["show"], ["compare", "-e", text]):
    assert not build_app()([*command, "-e", text, "--seq", "8"], standalone_mode=False)
assert "matplotlib" not in sys.modules
for command in (["show", "-o", "mask.png"], ["report"]):
    assert not build_app()([*command, "-e", text, "--seq", "8"], standalone_mode=False)
assert "matplotlib" in sys.modules and "torch" not in sys.modules
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_files_and_kinds_of_layer_have_colours_of_their_own(tmp_path):
    many = "; ".join(f"local({size})" for size in range(2, 22))
    run("report", "-e", "local(4); global", "-e", "global; local(8)", "-e", many, "--seq", 32)
    overview = (tmp_path / "report.html").read_text("utf-8").partition("</table>")[0]
    strips = [re.findall("background:(#.{6})", x) for x in re.findall('class="strip">.*?</div>', overview)]
    files = re.findall('dot" style="color:(#.{6})', overview)
    assert strips[0][1] == strips[1][0] and strips[0][0] == strips[2][2] != strips[1][1]
    assert len({*files, *(colour for strip in strips for colour in strip)}) == 3 + 21


def test_the_map_of_heads_counts_the_keys_of_the_last_query(tmp_path):
    text = "model heads=4; global if h < 2 else local(5); mamba; strided(h // 3 + 1) | sinks(1); local(3)"
    run("report", "-e", text, "--seq", 40)
    cells = re.findall(
        r'title="layer (.), heads? (.).*?: (\d+) keys"', (tmp_path / "report.html").read_text("utf-8")
    )
    assert {(layer, head) for layer, head, _ in cells} == {(layer, head) for layer in "023" for head in "023"}
    for layer, head, keys in cells:
        assert attnspec.mask(attnspec.parse(text)[int(layer)], 40, head=int(head))[-1].sum() == int(keys)
    run("report", "-e", "model heads=4; local(3) | random(2)", "--seq", 40)
    assert "by layer and head" not in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("links", ["top(2, block=4)", "random(3)", "links(t)"])
def test_the_map_of_heads_marks_links(tmp_path, links):
    text = f"model heads=2; input t; local(3) | {links} if h == 0 else local(3)"
    run("report", "-e", text, "--seq", 40, *["--links", "t=2"] * ("(t)" in links))
    page = (tmp_path / "report.html").read_text("utf-8")
    assert 'head 0: 3 keys and its links">3+<' in page and 'head 1: 3 keys">3<' in page


def results(name, kl=0.5):
    intervals = {"total_recall": [0.1, 0.9], "perplexity_change": [0, 0.2], "kl": [0.4, 0.6]}
    figures = {"recalled": 3, "facts": 4, "perplexity_change": 0.1, "kl": kl, "intervals": intervals}
    sizes = {"own": 400, name: 100}
    each = [figures | {"name": name, "cache_bytes": size} for name, size in sizes.items()]
    return json.dumps({"model": name, "seq": 16, "samples": 1, "results": each})


def test_results_are_drawn_against_cache_and_their_names_stay_text(tmp_path):
    name = "<script>$a^$"
    (tmp_path / "results.json").write_text(results(name), "utf-16")  # as PowerShell saves it
    run("report", "-e", "mamba", "--results", "results.json")
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert "script" not in page.tags and page.text.count(name) == 2
    assert "25%" in page.text and "75% (10% to 90%)" in page.text and "16 tokens" in page.text


@pytest.mark.parametrize(
    "content", ["", "[]", "{}", "[" * 10**5, " " * 2**21, results("a", float("nan"))], ids=range(6)
)
def test_bad_results(tmp_path, content):
    (tmp_path / "results.json").write_text(content)
    assert "error: results.json" in run("report", "-e", "global", "--results", "results.json", status=2)
