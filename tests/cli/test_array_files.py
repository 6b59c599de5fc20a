import io
import zipfile

import numpy as np
import pytest

from attnspec.cli.inputs import read_arrays


def refusal(cli, path):
    result = cli("explain", "-e", "input x; same(x)", "--seq", 2, "--inputs", path, status=2)
    (line,) = result.stderr.splitlines()
    assert path.name in line
    return line


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("suffix", [".json", ".npz"])
@pytest.mark.parametrize("names", [("x", "X"), ("x", "x"), ("x", "document_ids", "Document_IDs")])
def test_a_name_given_twice(cli, tmp_path, suffix, names):
    path = tmp_path / f"inputs{suffix}"
    if suffix == ".json":
        path.write_text("{" + ", ".join(f'"{name}": [0, 1]' for name in names) + "}")
    else:
        with zipfile.ZipFile(path, "w") as archive:
            for name in names:
                archive.writestr(f"{name}.npy", npy([0, 1]))
    assert f"'{names[-1].lower()}' is given twice" in refusal(cli, path)


def test_a_damaged_archive_is_one_line(cli, tmp_path):
    path = tmp_path / "inputs.npz"
    np.savez_compressed(path, x=[0, 1])
    data = bytearray(path.read_bytes())
    data[55:60] = b"\xff" * 5
    path.write_bytes(data)
    assert "expected JSON or .npz" in refusal(cli, path)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_damage_anywhere_is_refused_or_harmless(tmp_path, method):
    path, x = tmp_path / "inputs.npz", np.arange(2000) % 2
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("x.npy", npy(x))
    data = path.read_bytes()
    places = [*range(110), *range(len(data) - 80, len(data))]
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in places]
    for damaged in [*flipped, data[:100], b"", data.replace(b"<i8", b"<i4")]:
        path.write_bytes(damaged)
        try:
            arrays = read_arrays(path)
        except ValueError as error:
            assert "\n" not in str(error)
        else:
            np.testing.assert_array_equal(arrays["x"], x)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ('"x": [0, null]', "x[1] is null; expected a number"),
        ('"x": null', "x is null"),
        ('"X": [[0, 1], [2, "3"]]', 'X[1][1] is the text "3"'),
        ('"x": "01"', 'x is the text "01"'),
        ('"x": ["a\\nb", 1]', 'x[0] is the text "a\\nb"'),
        ('"x": [0, {}]', "x[1] is an object"),
        ('"x": {"0": 1}', "x is an object"),
        ('"x": [0, [1]]', "x[1] is a list of 1; expected a number"),
        ('"x": [[0, 1], [2]]', "x[1] is a list of 1; expected a list of 2"),
        ('"x": [[0, 1], 2]', "x[1] is 2; expected a list of 2"),
        (f'"x": [-1, {2**63}]', "x[1] is an integer that does not fit in 64 bits"),
        ('"x": [0, 1.5]', "x[1] is 1.5; expected integers"),
        ('"x": [[0, NaN]]', "x[0][1] is nan; expected integers"),
        ('"x": 1.5', "x is 1.5; expected integers"),
        ('"x": [0, 1], "document_ids": [0, Infinity]', "document_ids[1] is inf; expected integers"),
        ('"x": [0, 1], "document_ids": [null, 0]', "document_ids[0] is null"),
        ('"x": ' + "[" * 70 + "]" * 70, "x has more than 32 axes"),
    ],
)
def test_a_bad_entry_is_named_with_its_place(cli, tmp_path, arrays, words):
    path = tmp_path / "inputs.json"
    path.write_text("{" + arrays + "}")
    assert f"{path}: {words}" in refusal(cli, path)


@pytest.mark.parametrize("command", ["run", "show", "cost", "reach", "report", "compare"])
def test_every_command_names_a_fraction(cli, tmp_path, command):
    path = tmp_path / "inputs.json"
    path.write_text('{"x": [0, 0.5]}')
    more = {"report": ["-o", tmp_path / "page.html"], "compare": ["-e", "global"]}.get(command, [])
    result = cli(command, "-e", "input x; same(x)", *more, "--seq", 2, "--inputs", path, status=2)
    assert f"{path}: x[1] is 0.5" in result.stderr


@pytest.mark.parametrize("entries", [["a", "b"], [1j, 2]])
def test_an_archive_of_other_things_than_numbers(cli, tmp_path, entries):
    np.savez(tmp_path / "inputs.npz", x=entries)
    assert "x has dtype" in refusal(cli, tmp_path / "inputs.npz")


def test_a_score_takes_fractions_and_infinities(cli, tmp_path):
    path = tmp_path / "inputs.json"
    path.write_text('{"bias": [0.5, -Infinity, 2]}')
    text = "input bias; global with score = qk + bias[j]"
    assert cli("run", "-e", text, "--seq", 3, "--inputs", path, "--json")["ok"]
