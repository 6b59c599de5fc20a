import io
import zipfile

import numpy as np
import pytest

from attnspec.cli.array_files import read_arrays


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
