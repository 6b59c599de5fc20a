"""`attnspec cost --memory`."""

from pathlib import Path

import pytest

FITTED = Path(__file__).parents[2] / "benchmarks/smollm2_8k.attn"
SIZES = "--heads", 2, "--head-dim", 8, "--seq", 64


def test_the_fitted_file_fits_three_times_the_requests(cli):
    options = "--seq", "8k", "--dtype", "float32", "--memory", "1GiB", "--in-flight", 256, "--json"
    figures = cli("cost", FITTED, *options)["costs"][0]["serving"]
    assert figures["all_global"] == pytest.approx(1024 / 360, rel=1e-3)  # a request has 360 MiB of keys
    assert figures["requests"] > 3 * figures["all_global"]


def test_the_sentence(cli):
    text = cli("cost", "-e", "local(16)", *SIZES, "--memory", "12 kib", "--in-flight", 1).stdout
    assert "In 12 KiB, vLLM fits 6.00 such requests, and 3.00 under all-global" in " ".join(text.split())


@pytest.mark.parametrize(
    ("pattern", "options", "cause"),
    [
        ("global", [*SIZES, "--memory", "1GB"], "KiB, MiB, GiB or TiB"),
        ("global", [*SIZES, "--block-size", 8], "need --memory"),
        ("global", [*SIZES, "--memory", 999, "--queries", 1], "takes no --queries"),
        ("global", [*SIZES, "--memory", 999, "--tensor-parallel", 3], "3 ranks"),
        ("global", ["--seq", 8, "--memory", 999], "needs the sizes"),
        ("global with latent_dim=4", [*SIZES, "--memory", 999], "latent_dim"),
        ("bidirectional; global", [*SIZES, "--memory", 999], "cannot be served"),
    ],
)
def test_refusals(cli, pattern, options, cause):
    assert cause in " ".join(cli("cost", "-e", pattern, *options, status=2).output.split())
