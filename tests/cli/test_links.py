"""The commands on `top` and on tables of links."""

import json

import pytest

TOP = "model heads=2, head_dim=8; chunked(8) | top(2, block=8); local(8) | top(2, block=8)"
PICKS = "input picks; local(4) | links(picks, by_slot=true)"


def test_cost_marks_bounds_and_only_those(cli):
    lines = cli("cost", "-e", TOP, "--seq", 64).stdout.splitlines()
    rows = [line for line in lines if line.startswith(("layer 0 ", "layer 1 ", "total", "all-", "of that"))]
    assert [row.count("≤") for row in rows] == [0, 3, 3, 0, 1]
    assert "Attention includes the choice of `top`: 14.3 kFLOP at 64 tokens." in lines
    (cost,) = cli("cost", "-e", PICKS, "--seq", 10, "--links", "picks=2", "--json")["costs"]
    assert (cost["pairs"], cost["at_most"], cost["exact"]) == (45, True, False)
    assert "--links picks=16" in cli("cost", "-e", PICKS, status=2).stderr


def test_explain_shows_the_linked_passes(cli):
    exact, bound = cli("explain", "-e", TOP, "--seq", 64, "--json")["plans"]
    assert (exact["pairs_needed"], exact["pairs_in_fixed_passes"], exact["at_most"]) == (1120, 288, False)
    (linked,) = exact["linked"]
    assert (linked["links"], linked["pairs_needed"], linked["queries"]) == ("top(2, block=8)", 832, 56)
    assert bound["at_most"] and bound["linked"][0]["at_most"]
    text = cli("explain", "-e", TOP, "--seq", 64).stdout
    assert text.count("linked by top(2, block=8)") == 2 and text.count("≤") == text.count("at most") == 1
    (drawn,) = cli("explain", "-e", "bidirectional; random(2)", "--seq", 64, "--json")["plans"]
    assert (drawn["passes"], drawn["pairs_needed"], drawn["at_most"]) == ([], 128, False)


def test_check_show_and_run(cli):
    assert cli("check", "-e", TOP, "--json")["warnings"] == []
    assert "negative number of links" in cli("check", "-e", "top(h - 1)", status=2).stderr
    assert cli("show", "-e", TOP).stdout.count("without links: `top(2, block=8)` chooses from q and k") == 2
    assert cli("run", "-e", TOP, "--seq", 100, "--dtype", "bfloat16", "--json")["ok"]
    assert cli("run", "-e", PICKS, "--seq", 100, "--queries", 9, "--json")["ok"]


@pytest.mark.parametrize("command", [["reach"], ["compare", "-e", "global"], ["show", "--at", 9]])
def test_one_line_where_the_choice_is_needed(cli, command):
    (line,) = cli(*command, "-e", "grid x=16; top(2)", status=2).stderr.splitlines()
    assert "`top(2)` chooses from a call's q and k" in line


def test_the_report_marks_what_is_unknown(cli, tmp_path):
    page, inputs = tmp_path / "report.html", tmp_path / "inputs.json"
    cli("report", "-e", TOP, "-e", PICKS, "--links", "picks=2", "--seq", 64, "-o", page)
    text = page.read_text()
    assert text.count("Reach is unknown") == 2 and "<b>≤" in text and ", at most" in text
    inputs.write_text(json.dumps({"picks": [[0]] * 8}))
    cli("report", "-e", PICKS, "--inputs", inputs, "--seq", 64, "--queries", 8, "-o", page)
    assert "≤" not in page.read_text()
