"""The analyses, block masks and commands with a number of queries beside that of keys."""

import json

import numpy as np
import pytest
from matplotlib.image import imread
from torch.nn.attention.flex_attention import create_mask

import attnspec
from attnspec.analysis.density import raster
from attnspec.analysis.influence import path
from attnspec.analysis.lint import lint
from attnspec.analysis.sequence import TokenSequence
from attnspec.drawing.summary import summarize
from attnspec.sharding import predict
from tests.analysis.test_commands import Page, run

FLAMINGO = "cross; input latest, image; where(latest[i] == image[j])"
BAND = "cross; where(abs(j - i * 4) <= 16)"
COMPRESSED = "cross; where((j + 1) * 16 <= i + 1)"
RULES = {
    FLAMINGO: lambda i, j, x: x["latest"][i] == x["image"][j],
    BAND: lambda i, j, x: abs(j - i * 4) <= 16,
    COMPRESSED: lambda i, j, x: (j + 1) * 16 <= i + 1,
    "cross; where(i * j % 7 == 0)": lambda i, j, x: i * j % 7 == 0,
    "cross; where(abs(i % 9 - j % 5) <= 1)": lambda i, j, x: abs(i % 9 - j % 5) <= 1,
    "local(5) | strided(7)": lambda i, j, x: (j <= i) & ((i - j < 5) | ((i - j) % 7 == 0)),
    "bidirectional; where(abs(i - j) < 3)": lambda i, j, x: abs(i - j) < 3,
}
CASES = [
    (text, *lengths)
    for text in RULES
    for lengths in [(23, 90), (90, 23)]
    if "cross" in text or lengths[0] < lengths[1]
]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def brute(text, queries, n):
    """The mask, and the keywords that ask for it."""
    inputs = {"latest": np.arange(queries) // 9 - 1, "image": np.arange(n) // 6} if text == FLAMINGO else {}
    i = np.arange(queries) + (0 if "cross" in text else n - queries)
    return RULES[text](i[:, None], np.arange(n), inputs), {"queries": queries, "inputs": inputs}


def hold_to(seen, text, keywords):
    queries, n = seen.shape
    assert np.array_equal(attnspec.mask(text, n, **keywords), seen)
    assert np.array_equal(attnspec.mask(text, n, rows=[queries - 1, 2], **keywords), seen[[-1, 2]])
    assert attnspec.pairs(text, n, **keywords) == seen.sum()
    cost = attnspec.cost(text, n, **keywords)
    assert (cost.queries, cost.n, cost.pairs, cost.density) == (queries, n, seen.sum(), seen.mean())

    drawn = raster(attnspec.parse(text)[0], TokenSequence(n, **keywords), 16, queries=range(3, queries))
    for row, rows in enumerate(np.split(seen, drawn.query_edges)[1:-1]):
        cells = np.split(rows, drawn.key_edges, axis=1)[1:-1]
        assert drawn.density[row].tolist() == [cell.mean() for cell in cells]

    tiles = attnspec.block_mask(text, n, 4, **keywords)
    padded = np.pad(seen, [(0, -size % 4) for size in seen.shape])
    counts = padded.reshape(len(padded) // 4, 4, -1, 4).sum(axis=(1, 3))
    assert np.array_equal(tiles.full[:, 1:], np.argwhere(counts == 16))
    assert np.array_equal(tiles.partial[:, 1:], np.argwhere(counts % 16))
    assert np.array_equal(tiles.to_dense(), seen)
    assert np.array_equal(tiles.to_bsr().toarray(), padded)
    flex = tiles.to_flex()
    assert flex.shape == (1, 1, queries, n)
    assert np.array_equal(flex.to_dense()[0, 0], counts > 0)
    assert np.array_equal(create_mask(flex.mask_mod, 1, 1, queries, n, "cpu")[0, 0], seen)

    kind = text.partition(";")[0] + "; " if ";" in text else ""
    found = attnspec.compare(text, kind + "where(j < 0)", n, **keywords)
    assert (found.relation, found.witness) == ("superset", tuple(np.argwhere(seen)[0]))


@pytest.mark.parametrize(("text", "queries", "n"), CASES)
def test_figures_are_those_of_brute_force(text, queries, n):
    seen, keywords = brute(text, queries, n)
    hold_to(seen, text, keywords)


@pytest.mark.parametrize("text", [BAND, "local(5) | strided(7)", "bidirectional; where(abs(i - j) < 3)"])
def test_documents_in_another_order_with_surplus_queries_and_some_without_keys(text):
    of_keys, of_queries = np.repeat([1, 2, 3], [30, 4, 25]), np.repeat([9, 3, 2, 1], [70, 10, 8, 5])
    seen = np.zeros((len(of_queries), len(of_keys)), bool)
    for document in (1, 2, 3):
        rows, columns = of_queries == document, of_keys == document
        seen[np.ix_(rows, columns)] = brute(text, rows.sum(), columns.sum())[0]
    keywords = {"queries": len(of_queries), "document_ids": of_keys, "query_document_ids": of_queries}
    hold_to(seen, text, keywords)
    everything = text.partition(";")[0] + "; global" if ";" in text else "global"
    dense = attnspec.cost(text, len(of_keys), **keywords).all_global
    assert dense.pairs == attnspec.mask(everything, len(of_keys), **keywords).sum()


def test_each_side_has_its_own_padding():
    of_queries, of_keys = np.arange(40) % 5 > 0, np.arange(9) > 2
    seen = np.zeros((40, 9), bool)
    seen[np.ix_(of_queries, of_keys)] = brute(COMPRESSED, 32, 6)[0]
    keywords = {"queries": 40, "query_mask": of_queries, "attention_mask": of_keys}
    assert np.array_equal(attnspec.mask(COMPRESSED, 9, **keywords), seen)
    assert np.array_equal(attnspec.block_mask(COMPRESSED, 9, 4, **keywords).to_dense(), seen)


@pytest.mark.parametrize(("kind", "queries", "n"), [("cross; ", 70, 20), ("cross; ", 20, 70), ("", 20, 70)])
def test_random_links_are_counted_and_compared_on_every_head(kind, queries, n):
    layout, keywords = (
        attnspec.parse(kind + "local(3) | random(2, block=4) x2"),
        {"queries": queries, "heads": 2},
    )
    seen = np.array([[attnspec.mask(x, n, head, **keywords) for head in (0, 1)] for x in layout])
    assert attnspec.cost(layout, n, **keywords).pairs == seen.sum() / 2
    only_a = np.argwhere((seen[0] & ~seen[1]).transpose(1, 2, 0))[0]
    assert attnspec.compare(*layout, n, **keywords).only_a == tuple(only_a)
    tiles = attnspec.block_mask(layout[0], n, 16, **keywords)
    assert np.array_equal(tiles.to_dense(), seen[0])
    assert np.array_equal(
        tiles.to_flex().to_dense()[0].nonzero(), np.unique([*tiles.full, *tiles.partial], axis=0)
    )


def test_a_cross_layer_caches_all_keys_and_projects_each_side_once():
    sizes = {"heads": 4, "kv_heads": 2, "head_dim": 8, "layer_params": 5000}
    cost, projections = attnspec.cost(BAND, 100, queries=7, **sizes), 2 * 32 * 2 * 8
    assert cost.weight_flops == 2 * (100 * projections + 7 * (5000 - projections))
    assert (cost.cache_tokens, cost.cache_bytes) == (100, 100 * 2 * 2 * 8 * 2)
    assert (cost.all_global.pairs, cost.all_global.cache_tokens) == (700, 100)
    assert attnspec.cost(BAND, 100, queries=7, layer_params=5000).weight_flops is None
    with pytest.raises(ValueError, match="alone have 1,024 weights"):
        attnspec.cost(BAND, 100, queries=7, **sizes | {"layer_params": 1000})
    last = attnspec.cost("local(4)", 100, queries=7, **sizes)
    assert (last.weight_flops, last.cache_tokens) == (2 * 7 * 5000, 4)
    assert last.all_global.pairs == sum(range(94, 101))


def test_a_sampled_picture_has_the_share_of_the_whole():
    layer = attnspec.parse("cross; where(i * j % 7 == 0)")[0]
    drawn = raster(layer, TokenSequence(3000, queries=20_000), 16)
    assert not drawn.exact and drawn.density.shape == (16, 4)
    assert drawn.share == pytest.approx(13 / 49, abs=0.02)


def test_check_finds_the_queries_that_see_nothing():
    (finding,) = lint(attnspec.parse(BAND)[0], length=40, queries=20)
    assert finding.message == "6 of 20 queries see nothing, and give zeros: i = 14, 15, 16, 17, …"
    assert run("check", "-e", BAND, "--seq", 80, "--queries", 20).count("warning") == 0
    assert "1 cross layer" in run("check", "-e", FLAMINGO, "--seq", 20, "--queries", 80)


@pytest.mark.parametrize(("text", "queries", "n"), [(FLAMINGO, 90, 23), (BAND, 23, 90), (COMPRESSED, 90, 23)])
def test_commands(text, queries, n, tmp_path):
    seen, keywords = brute(text, queries, n)
    np.savez("x.npz", **keywords["inputs"])
    lengths = ["--inputs", "x.npz"] if text == FLAMINGO else ["--seq", n, "--queries", queries]
    arguments, words = ["-e", text, *lengths], f"{queries} queries on {n} keys"
    (cost,) = json.loads(run("cost", *arguments, "--json"))["costs"]
    (plan,) = json.loads(run("explain", *arguments, "--json"))["plans"]
    assert cost["pairs"] == plan["pairs_needed"] == seen.sum()
    assert f"{seen.mean():.2%} of queries × keys" in run("explain", *arguments, "--seq", n)
    output = run("cost", *arguments)
    assert words in output and "bidirectional" not in output
    assert words in run("compare", *arguments, "-e", "cross; global", status=1)

    lines = run("show", *arguments, "--size", 90, "--queries", "5:").splitlines()
    cells = [[cell == "█" for cell in line[3::2]] for line in lines[5 : 5 + queries - 5]]
    assert words in lines[0] and np.array_equal(cells, seen[5:])
    run("show", *arguments, "-o", "x.png")
    assert (imread("x.png").shape[0] > 500) == (queries > n)

    run("report", *arguments, "-e", "cross; global")
    page = Page((tmp_path / "report.html").read_text("utf-8")).text
    assert words in page and "1 cross layer" in page
    assert not any(word in page.lower() for word in ("reach", "hops", "bidirectional"))


def test_the_reports_curves_keep_the_ratio():
    seen, keywords = brute(FLAMINGO, 96, 32)
    costs = summarize("", attnspec.parse(FLAMINGO), 32, **keywords).costs
    assert [x.pairs for x in costs] == [seen[: 3 * n, :n].sum() for n in (1, 2, 4, 8, 16, 32)]


def test_one_query_on_a_grid():
    text = "cross; grid y=3, x=4; where(j == i + 1)"
    assert "query 5 at y=1 x=1 sees 1 key" in run("show", "-e", text, "--queries", 6, "--at", 5)


def test_a_notebook_draws_a_cross_file():
    assert "<img" in attnspec.parse(FLAMINGO)._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attnspec.reach(BAND, 8, 0), "`cross` file has two"),
        (lambda: path(BAND, 8, 0, 1), "`cross` file has two"),
        (lambda: predict(BAND, 8, 2), "`cross` file has two"),
        (lambda: attnspec.build(BAND, 8, 2), "`cross` file has two"),
        (lambda: attnspec.compare(BAND, "bidirectional; global", 8), "only one of the patterns is `cross`"),
        (lambda: attnspec.cost("global", 8, queries=9), "more queries than keys"),
        (lambda: attnspec.mask(BAND, 8, queries=-1), "queries is -1"),
    ],
)
def test_what_has_no_meaning_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("reach -e cross;global", "`cross` file has two"),
        ("cost -e cross;global --ranks 2", "`cross` file has two"),
        ("cost -e global --queries 4 --ranks 2", "takes no --queries"),
        ("compare -e cross;global -e mamba", "only one of the patterns"),
        ("check -e cross;global --queries 4", "give --seq too"),
        ("show -e cross;global --queries 4 --queries 5", "or one of each"),
        ("show -e cross;global --queries 4 --queries 2:5", "tokens 0:4"),
    ],
)
def test_commands_refuse_in_one_line(arguments, message):
    (line,) = run(*arguments.split(), status=2).splitlines()
    assert message in line
