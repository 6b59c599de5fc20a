import numpy as np
import pytest
from matplotlib.image import imread

from attnspec.drawing.panels import PALETTE

IMAGE = "bidirectional; grid y=4, x=6 from 1; along(y, nearest(2)) & along(x, nearest(3)) | global_tokens(1)"
VIDEO = "grid t=5, y=2, x=3; along(t, window(1, 0)) & along(x, local(3))"


def test_the_length_defaults_to_the_grids(cli, tmp_path):
    assert [each["n"] for each in cli("cost", "-e", IMAGE, "--json")["costs"]] == [25]
    assert cli("reach", "-e", IMAGE, "--json")["n"] == 25
    assert cli("compare", "-e", IMAGE, "-e", IMAGE, "--json")["n"] == 25
    assert cli("run", "-e", IMAGE, "--json")["seq"] == 25
    assert cli("run", "-e", IMAGE, "--seq", 30, "--json")["seq"] == 30
    assert cli("show", "-e", IMAGE).stdout.startswith("25 tokens")
    cli("report", "-e", IMAGE, "-o", tmp_path / "a.html")
    assert "<b>25 tokens</b>" in (tmp_path / "a.html").read_text()
    assert "missing --seq" in cli("run", "-e", "local(4)", status=2).stderr


@pytest.mark.parametrize("at", ["y=3,x=0", "X=0, y=3", "19"])
def test_one_query_on_an_image(cli, at):
    assert cli("show", "-e", IMAGE, "--at", at).stdout.splitlines()[1:6] == [
        "query 19 at y=3 x=0 sees 7 keys, 1 of them outside the grid",
        "· · · · · · ",
        "· · · · · · ",
        "██████· · · ",
        "[]████· · · ",
    ]


def test_frames_stand_side_by_side(cli):
    assert cli("show", "-e", VIDEO, "--at", "t=3,x=0").stdout.splitlines()[1:5] == [
        "query 21 at t=3 y=1 x=0 sees 7 keys, in 2 of 5 frames",
        "t=2     t=3",
        "████·   ████· ",
        "████·   []· · ",
    ]


def test_a_cell_may_hold_several_tokens(cli):
    assert cli("show", "-e", IMAGE, "--at", 19, "--size", 3).stdout.splitlines()[2:4] == ["· · · ", "[]▒▒· "]


def test_a_query_is_drawn_on_its_own_documents_grid(cli, tmp_path):
    np.savez(tmp_path / "a.npz", document_ids=np.arange(35) >= 10)
    packed = cli("show", "-e", IMAGE, "--at", 29, "--inputs", tmp_path / "a.npz").stdout
    assert packed == cli("show", "-e", IMAGE, "--at", 19).stdout.replace("query 19", "query 29")


@pytest.mark.parametrize(
    ("text", "at", "said"),
    [
        (IMAGE, "0", "query 0 outside the grid sees 25 keys"),
        (VIDEO, "t=2", "in 2 of 5 frames"),
        ("grid x=500; local(9)", "x=7", "sees 8 keys"),
        ("grid a=7, b=7, y=2, x=2; global", "a=6", "in 46 of 49 frames, the nearest 36 drawn"),
        ("grid y=2, x=2 from 1; where(j > i)", "0", "sees 0 keys"),
    ],
)
def test_any_grid_in_the_terminal_and_as_a_picture(cli, tmp_path, text, at, said):
    assert said in cli("show", "-e", text, "--at", at).stdout
    cli("show", "-e", text, "--at", at, "-o", tmp_path / "a.png")
    pixels = np.rint(255 * imread(tmp_path / "a.png")[..., :3])
    assert (pixels == [*bytes.fromhex(PALETTE[0][1:])]).all(axis=2).any() == ("sees 0" not in said)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("local(4)", ["3"], "it has none"),
        (IMAGE, ["z=1"], "the grid has y, x"),
        (IMAGE, ["y=4"], "expected 0 to 3"),
        (IMAGE, ["y=1,2"], "got --at '2'"),
        (IMAGE, ["25"], "one of the 25 positions"),
        (IMAGE, ["3", "--passes"], "takes no"),
        ("grid x=4; mamba", ["3"], "no layer has attention"),
    ],
)
def test_a_bad_query_is_refused(cli, text, options, cause):
    assert cause in cli("show", "-e", text, "--at", *options, status=2).stderr
