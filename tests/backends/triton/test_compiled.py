"""The real launches, compiled for GPUs that need not be there. ATTNSPEC_COMPILE_ALL=1 compiles every tile."""

import os
import re
from functools import partial
from itertools import product

import pytest
import torch

from attnspec.backends.triton.covering import Walk
from benchmarks.cases import CASES
from benchmarks.links import LINK_CASES

pytest.importorskip("triton")

import triton

from tests.backends.triton import offline
from tests.backends.triton.calls import kernel_names
from tests.simulator.device import SHARED_MEMORY

TENSOR_MEMORY = 512  # columns, on sm_100
TILED = "forward_kernel|grad_q_kernel|grad_kv_kernel"
# In the loops over full tiles and over edge tiles, by head size: the most that a tested Triton gives.
INSTRUCTIONS = {
    ("forward_kernel", 128): (364, 490),
    ("grad_q_kernel", 128): (367, 493),
    ("grad_kv_kernel", 128): (477, 628),
    ("forward_kernel", 64): (534, 724),
    ("grad_q_kernel", 64): (303, 425),
    ("grad_kv_kernel", 64): (396, 537),
}
LATENT = 576, 512
LARGE_HEADS = (320, 320), (384, 384), (512, 512), LATENT, (576, 576)
EVERY_OPTION = {"softcap": 2.0, "alibi": True, "sinks": True, "dropout_p": 0.3}
IMAGE = "bidirectional; where(abs(i // 32 - j // 32) <= 6 and abs(i % 32 - j % 32) <= 6)"
UNSTRUCTURED = "where((i * j + i) % 1009 % 2 == 0)"
SWIN = "bidirectional; grid y=64, x=64; along(y, chunked(16)) & along(x, chunked(16))"
RELATIVE = "input t; global with score = qk + t[h, clamp(i - j, 0, 127)]"
DENSE = "input t; global with score = qk + t[b, h, i, j]"
# Each is a pattern, and the rest of the call.
SCORES = {
    "relative": (RELATIVE, {"tables": {"t": ((32, 128), torch.float32)}}),
    "gates": (
        "input t; global with score = qk + t[b, h, i] - t[b, h, j]",
        {"tables": {"t": ((1, 32, 4096), torch.float32)}},
    ),
    "slopes": ("input t; global with score = qk - t[h] * (i - j)", {"tables": {"t": ((32,), torch.float32)}}),
    "swin": (
        f"input t; {SWIN} with score = qk + t[h, (y[i] - y[j] + 15) * 31 + x[i] - x[j] + 15]",
        {"tables": {"t": ((32, 961), torch.float32)}},
    ),
    "dense": (DENSE, {"tables": {"t": ((1, 32, 4096, 4096), torch.bfloat16)}}),
    "softcap": ("global", {"softcap": 30.0}),
    "alibi": ("global", {"alibi": True}),
}
# Long parts that do not read `qk`, 64-bit integers, many vectors, and tables of each width.
LONG_SCORE = (
    "input t, u, p; {} with score = (sigmoid(p[b, h, i, j]) ** u[min(i * i * j, 6)] / sqrt(abs(qk) + 1)"
    " + t[h, clamp(i - j, 0, 127)] * log(i + 2) + exp(t[h, i % 5]) // (j % 5 + 1) + min(i % 11, j % 13)"
    " + tanh(qk * t[h, j % 7]) if i % 2 == 0 and j > 3 or qk > 0 else -inf)"
)
# Each is a pattern, and the rest of the call. They take every way of running a linked pass.
LINKED = {
    name: (
        case.text,
        {
            "length": case.length // 8,
            "heads": (case.heads, case.kv_heads),
            "dims": (case.dim, case.dim),
            "links": (1, 1 if case.has_table else case.heads, case.length // 8, case.links),
        },
    )
    for name, case in LINK_CASES.items()
} | {name: (CASES[name], {}) for name in ("bigbird_blocks", "bigbird_tokens")}
LONG_TABLES = {
    "t": ((32, 128), torch.float32),
    "u": ((7,), torch.float64),
    "p": ((1, 32, 4096, 4096), torch.bfloat16),
}
MOBA = LINK_CASES["moba"].text
# Each is a pattern, and the rest of a decoding step.
STEPS = {
    "large group": ("global", {"heads": (64, 1), "dims": (256, 256)}),
    "large group, tested keys": (UNSTRUCTURED, {"heads": (64, 1), "dims": (256, 256)}),
    "picked latent keys": (
        "input a; links(a)",
        {"heads": (128, 1), "dims": LATENT, "latent": True, "tables": {"a": ((1, 2048), torch.int32)}},
    ),
    "everything": (
        "input a, x; (links(a, block=64, query_block=1) & where(j > 5)) | random(8) | top(2, block=16)"
        " | same(x) | ahead(same(x)) with alibi",
        {
            "heads": (2, 1),
            "dims": (31, 8),
            "dtype": torch.float32,
            "tables": {"a": ((1, 16), torch.int64), "x": ((1, 1), torch.int16)},
            "attention_mask": torch.ones(1, 1, dtype=torch.bool),
            "document_ids": torch.ones(1, 1, dtype=torch.int64),
            "softcap": 2.0,
            "sinks": True,
        },
    ),
}


def some(chosen, *axes):
    """The chosen cases, or on request every combination of the axes."""
    if os.environ.get("ATTNSPEC_COMPILE_ALL") != "1":
        return chosen
    return list(product(*axes)) if len(axes) > 1 else axes[0]


def assert_fit(launches, capability):
    compiled = [each for each in launches if each.ir]
    assert compiled
    assert [(x.name, x.shared_memory) for x in compiled if x.shared_memory > SHARED_MEMORY[capability]] == []
    assert [(x.name, x.tensor_memory) for x in compiled if x.tensor_memory > TENSOR_MEMORY] == []


def assert_fast_on_hopper(launch):
    assert len(launch.buffers) == 4 and min(launch.buffers) >= 2, launch.name
    full, edge = (loop for loop in launch.loops if "HGMMA" in loop)  # the rest redo what is not finite
    for loop in full, edge:
        assert "LDGSTS" in loop and not re.search(r"\b(STL|LDL)", loop), launch.name
        assert loop.count("HGMMA") > 2 * loop.count("WARPGROUP.DEPBAR") > 0, "wgmma is not serialised"
    assert "atomic" not in launch.ir
    offsets = re.findall(
        r"tt\.addptr .* : (?:tensor<\w+)?!tt.ptr<(?:bf16|i8)>>?, (?:tensor<\w+)?(i\d+)", launch.ir
    )
    assert set(offsets) == {"i64"}, launch.name
    return full, edge


@pytest.mark.parametrize(
    ("pattern", "dim", "shape"),
    some([*product(["global"], (64, 128), (0, 1)), (IMAGE, 128, 0)], ("global", IMAGE), (64, 128), (0, 1)),
)
def test_hopper_loops_have_wgmma_pipelined_loads_and_no_spills(run, pattern, dim, shape):
    launches = run(offline.train, pattern, compiled=TILED, dims=(dim, dim), shape=shape, scale=dim**-0.5)
    launches = [each for each in launches if each.ir]
    assert len(launches) == 3
    assert_fit(launches, 90)
    for launch in launches:
        full, edge = assert_fast_on_hopper(launch)
        assert full.count("FSEL") < 8 <= edge.count("FSEL"), "only edge tiles are masked"
        if (pattern, shape) == ("global", 0):
            for loop, most in zip((full, edge), INSTRUCTIONS[launch.name, dim], strict=True):
                assert len(loop.splitlines()) <= 1.02 * most, launch.name
    if (pattern, shape) == ("global", 0):
        assert {(each.variant["held"], each.variant["streamed"]) for each in launches} == {(128, 64)}


@pytest.mark.parametrize(("owner", "dim"), some([("caller", 128)], ("caller", "cache"), (64, 128)))
def test_pages_keep_those_loops(run, owner, dim):
    if owner == "caller":
        launches = run(offline.paged, compiled="paged_forward_kernel", dim=dim)
    else:
        launches = run(offline.decode, compiled="paged_forward_kernel", dims=(dim, dim), counts=(128,))
    (launch,) = (each for each in launches if each.ir)
    assert_fit([launch], 90)
    assert launch.buffers == [3] * 4, "looking up a page costs no stage"
    for loop in assert_fast_on_hopper(launch):
        assert re.search(r"LDGSTS\S*\.128", loop)


@pytest.mark.parametrize("dim", some([40, 72, 88], (8, 40, 72, 80, 88, 96, 104)))
@pytest.mark.not_in_sample
def test_head_sizes_that_are_multiples_of_8_have_wide_pipelined_loads(run, dim):
    for launch in (each for each in run(offline.train, compiled=TILED, dims=(dim, dim), shape=0) if each.ir):
        assert len(launch.buffers) >= 4 and min(launch.buffers) >= 2, launch.name
        for loop in (loop for loop in launch.loops if "HGMMA" in loop):
            assert re.search(r"LDGSTS\S*\.(128|64)", loop), launch.name
            assert not re.search(r"\b(STL|LDL|LDG\S*\.U16)", loop), launch.name


@pytest.mark.parametrize(
    ("pattern", "dtype", "is_fast"),
    [
        ("global", torch.bfloat16, True),
        ("global", torch.float32, False),
        ("global with score = qk * 1000", torch.bfloat16, False),
    ],
)
def test_only_a_softcap_in_16_bits_takes_the_hardwares_tanh(run, pattern, dtype, is_fast):
    call = {"dims": (16, 16), "dtype": dtype, "softcap": 30.0, "shape": 2}
    launch = run(offline.train, pattern, compiled="forward_kernel", **call)[0]
    assert ("tanh.approx" in launch.ir) == is_fast


def test_every_launch_asks_for_fused_multiply_adds(run):
    launches = run(offline.train, CASES["bigbird_blocks"], 2**14, compiled="")
    launches += run(offline.choose, 3, compiled="")
    launches += run(offline.decode, STEPS["everything"][0], compiled="", **STEPS["everything"][1])
    assert len({each.name for each in launches}) > 15
    assert {each.name for each in launches if not each.fuses} == set()


@pytest.mark.parametrize(
    ("score", "dim", "shape", "kernels"),
    some(
        [("relative", 128, 0, "forward_kernel"), ("dense", 64, 0, "grad_kv_kernel")],
        SCORES,
        (64, 128),
        (0, 1),
        [TILED],
    ),
)
def test_common_scores_keep_those_loops(run, score, dim, shape, kernels):
    pattern, call = SCORES[score]
    launches = run(offline.train, pattern, compiled=kernels, dims=(dim, dim), shape=shape, **call)
    assert_fit(launches, 90)
    for launch in (each for each in launches if each.ir):
        for loop in assert_fast_on_hopper(launch):
            assert loop.count("BAR.SYNC") <= 4, "no tile of scores passes through shared memory"


@pytest.mark.parametrize(
    ("score", "capability", "dim", "dtype", "kernels"),
    some(
        [("relative", 86, 128, torch.bfloat16, "grad_tables_kernel")],
        *(("relative", "long"), SHARED_MEMORY, (64, 128, 256), (torch.bfloat16, torch.float32)),
        [f"{TILED}|grad_tables_kernel"],
    ),
)
def test_scores_fit(run, score, capability, dim, dtype, kernels):
    pattern, call = SCORES.get(score, (LONG_SCORE.format("global"), {"tables": LONG_TABLES}))
    call = {"dims": (dim, dim), "dtype": dtype, "shape": 0, **call}
    launches = run(offline.train, pattern, capability=capability, compiled=kernels, **call)
    assert_fit(launches, capability)
    assert not any(re.search(r"atomic_rmw f", each.ir) for each in launches), "the order would matter"


@pytest.mark.parametrize(
    "pattern", some(["where(j == i * 7 % 4096)"], ["where(j == i * 7 % 4096)", "where(j % 16 < 5)", IMAGE])
)
def test_a_long_score_compiles_on_other_walks(run, pattern):
    call = {"capability": 86, "dims": (16, 16), "shape": 2, "tables": LONG_TABLES, **EVERY_OPTION}
    assert_fit(run(offline.train, LONG_SCORE.format(pattern), compiled="grad_(kv|tables)_kernel", **call), 86)


@pytest.mark.parametrize(
    ("capability", "dim", "dtype"),
    some([(86, 256, torch.bfloat16)], (86, 90), (128, 256), (torch.bfloat16, torch.float32)),
)
def test_decoding_with_a_score_fits(run, capability, dim, dtype):
    call = {"capability": capability, "heads": (32, 1), "dims": (dim, dim), "dtype": dtype}
    assert_fit(run(offline.decode, RELATIVE, **call, **SCORES["relative"][1]), capability)


@pytest.mark.in_sample
@pytest.mark.parametrize("capability", [100, pytest.param(120, marks=pytest.mark.not_in_sample)])
def test_every_kernel_compiles_for_blackwell(run, capability):
    """The simulator does not run these GPUs' code."""
    train = partial(run, offline.train, capability=capability, shape=0)
    launches = train()
    launches += train("bidirectional; local(256) | global_tokens(4)", 2**14, compiled="merge_kernel")
    table = SCORES["relative"][1]
    launches += train(RELATIVE, compiled="grad_tables_kernel", **table)
    launches += train(RELATIVE.replace("global", "random(3, block=64)"), compiled="link.*", **table)
    launches += run(offline.choose, 65, capability=capability)
    pattern, call = STEPS["everything"]
    call = call | {"heads": (32, 8), "dims": (128, 128), "dtype": torch.bfloat16}
    launches += run(offline.decode, pattern, capability=capability, **call)
    launches += run(offline.pack, 4, capability=capability)
    launches += run(offline.decode, "global with key_bits=8, value_bits=4", capability=capability)
    linked = {f"linked_{name}_kernel" for name in ("forward", "grad_q", "grad_kv", "grad_tables")}
    assert {each.name for each in launches if each.ir} == kernel_names() | linked
    assert_fit(launches, capability)


@pytest.mark.parametrize(
    ("capability", "pattern", "dim"),
    some(
        [(100, "global", 128)], SHARED_MEMORY, ("global", "local(64) | random(2, block=64)"), (128, 256, 576)
    ),
)
def test_kernels_on_pages_fit(run, capability, pattern, dim):
    launches = run(offline.paged, pattern, capability=capability, compiled="paged_.*", dim=dim)
    assert_fit(launches, capability)


def test_a_tables_sizes_and_strides_share_compilations(run):
    keys = {}
    for length in 1025, 1040, 2048, 3001:
        tables = {"t": ((1, 32, length, length), torch.float32)}
        for launch in run(offline.train, DENSE, length, compiled="", shape=0, tables=tables, softcap=length):
            keys.setdefault(launch.name, set()).add(launch.key)
    assert "grad_tables_kernel" in keys and max(map(len, keys.values())) == 1, keys
    tables = {"t": ((1, 32, 1, 300), torch.float32)}  # a row for the new query only
    launches = run(offline.decode, DENSE, (300,), compiled="", counts=[1] * 40, tables=tables)
    assert len({each.key for each in launches}) == 3


@pytest.mark.not_in_sample
def test_tiles_that_several_intervals_reach_have_a_pipelined_loop_of_their_own(run):
    launches = run(offline.train, "local(1000) | sinks(4)", compiled=TILED, shape=0)
    assert_fit(launches, 90)
    for launch in (each for each in launches if each.ir):
        assert launch.variant["overlaps"] and launch.buffers == [3] * 6, launch.name
        assert not any(re.search(r"\b(STL|LDL)", loop) for loop in launch.loops if "HGMMA" in loop)


@pytest.mark.parametrize(
    ("capability", "dim", "shape"),
    some(
        [(80, 128, 0), (86, 128, 0), (86, 256, 0), (90, 256, 0)],
        *(SHARED_MEMORY, (64, 128, 256), range(3)),
    ),
)
@pytest.mark.not_in_sample
def test_half_precision_tiles_fit(run, capability, dim, shape):
    call = {"dims": (dim, dim), "shape": shape, "dtype": torch.float16, "out_dtype": torch.float32}
    options = {"alibi": True}  # positions are pipelined too
    assert_fit(run(offline.train, capability=capability, compiled=TILED, **call, **options), capability)


@pytest.mark.parametrize(
    ("capability", "dim", "tf32"), some([(86, 256, False)], (86, 90), (64, 128, 256), (False, True))
)
@pytest.mark.not_in_sample
def test_float32_tiles_fit(run, capability, dim, tf32):
    call = {"dims": (dim, dim), "dtype": torch.float32, "tf32": tf32}
    launches = run(offline.train, capability=capability, compiled=TILED, **call)
    assert_fit(launches, capability)
    assert {bool(each.loops) for each in launches if each.ir} == {tf32}, "tensor cores would round to TF32"


@pytest.mark.parametrize(
    ("capability", "dims", "shape", "kernels"),
    some([(86, LATENT, 0, "grad_q_kernel")], SHARED_MEMORY, LARGE_HEADS, (0, 1), [TILED]),
)
def test_large_heads_fit_and_hardly_spill(run, capability, dims, shape, kernels):
    launches = run(offline.train, capability=capability, compiled=kernels, dims=dims, shape=shape)
    assert_fit(launches, capability)
    for launch in (each for each in launches if each.ir):
        full = launch.loops[0]
        assert "LDGSTS" in full and len(re.findall(r"\b(STL|LDL)", full)) <= 8, launch.name


@pytest.mark.parametrize(
    ("capability", "dim", "precision", "kernels"),
    some(
        [(86, 576, "float32", "grad_tables_kernel")],
        *(SHARED_MEMORY, (384, 576), ("bfloat16", "float32", "tf32")),
        [".*"],
    ),
)
@pytest.mark.not_in_sample
def test_large_heads_fit_with_a_score_and_every_option(run, capability, dim, precision, kernels):
    call = {"dims": (dim, dim), "shape": 0, "tf32": precision == "tf32", **SCORES["relative"][1]}
    call |= {"dtype": torch.bfloat16 if precision == "bfloat16" else torch.float32, **EVERY_OPTION}
    assert_fit(run(offline.train, RELATIVE, capability=capability, compiled=kernels, **call), capability)


@pytest.mark.parametrize(
    ("capability", "dims", "dtype"),
    some([(86, LATENT, torch.bfloat16)], SHARED_MEMORY, LARGE_HEADS, (torch.bfloat16, torch.float32)),
)
def test_decoding_with_large_heads_fits(run, capability, dims, dtype):
    call = {"capability": capability, "heads": (32, 1), "dims": dims, "dtype": dtype}
    assert_fit(run(offline.decode, RELATIVE, **call, **SCORES["relative"][1]), capability)


@pytest.mark.parametrize(
    ("pattern", "kernels"),
    some(
        [("bidirectional; local(256) | global_tokens(4)", "merge_kernel|delta_kernel")],
        ["bidirectional; local(256) | global_tokens(4)", "where(j == i * 7 % 4096)", IMAGE, UNSTRUCTURED],
        [".*"],
    ),
)
def test_large_heads_fit_on_other_walks(run, pattern, kernels):
    assert_fit(run(offline.train, pattern, capability=86, compiled=kernels, dims=(576, 576)), 86)


@pytest.mark.parametrize(
    ("name", "kernels"),
    some([("moba", "linked_forward_kernel"), ("deepseek", "linked_grad_kv_kernel")], LINKED, ["link.*"]),
)
def test_linked_loops_on_hopper(run, name, kernels, request):
    pattern, call = LINKED[name]
    launches = run(offline.train, pattern, compiled=kernels, **call)
    assert_fit(launches, 90)
    assert not any("atomic" in each.ir for each in launches)
    if name == "deepseek" and triton.__version__.startswith("3.7."):
        request.applymarker(pytest.mark.xfail(strict=True, reason="Triton 3.7 spills in this dK/dV loop"))
    for launch in (each for each in launches if each.ir and each.variant):
        if launch.variant["walk"] != Walk.LISTED:
            loop = launch.loops[0]
            assert "LDGSTS" in loop and not re.search(r"\b(STL|LDL)", loop), launch.name
            if launch.variant["held"] >= 64:
                assert loop.count("HGMMA") > 2 * loop.count("WARPGROUP.DEPBAR") > 0, "wgmma is not serialised"


@pytest.mark.parametrize(
    ("name", "capability", "dim", "dtype", "kernels"),
    some(
        [("bigbird_tokens", 86, 16, torch.bfloat16, "links_kernel|linked_(rows|merge|grad_q)_kernel")],
        *(LINKED, (86, 90), (64, 128, 256, 576), (torch.bfloat16, torch.float32), ["link.*"]),
    ),
)
def test_linked_kernels_fit_with_a_score_and_every_option(run, name, capability, dim, dtype, kernels):
    pattern, call = LINKED[name]
    pattern = f"input t; {pattern} with score = qk + t[h, clamp(i - j, 0, 127)]"
    tables = {"t": ((1, 128), torch.float32)}  # one row serves any number of heads
    call = call | {"dims": (dim, dim), "dtype": dtype, "tables": tables, **EVERY_OPTION}
    assert_fit(run(offline.train, pattern, capability=capability, compiled=kernels, **call), capability)


@pytest.mark.parametrize(("capability", "count", "dim"), some([(86, 3, 64)], (86, 90), (3, 64), (24, 576)))
def test_the_choice_of_top_is_in_true_float32(run, capability, count, dim):
    (launch,) = run(offline.choose, count, capability=capability, dim=dim)
    assert_fit([launch], capability)
    assert "tt.dot" in launch.ir and not launch.loops, "tensor cores would round to TF32"


def test_tables_of_links_of_any_size_share_compilations(run):
    keys = {}
    for length, width in (1025, 17), (2048, 32), (3001, 21):
        call = {"heads": (16, 1), "links": (1, 1, length, width), "compiled": ""}
        for launch in run(offline.train, LINKED["nsa"][0], length, **call):
            keys.setdefault(launch.name, set()).add(launch.key)
    assert "linked_merge_kernel" in keys and max(map(len, keys.values())) == 1, keys


@pytest.mark.not_in_sample
def test_the_kernels_that_mend_anothers_results_compile(run):
    launches = run(offline.train, length=2**14, heads=(1, 1), dims=(16, 16), shape=0, mends=True)
    assert {"forward_kernel", "grad_q_kernel", "grad_kv_kernel", "merge_kernel"} < {
        x.name for x in launches if x.ir
    }


def test_tf32_follows_torch(run):
    launches = run(offline.train, compiled="forward_kernel", dims=(16, 16), dtype=torch.float32, tf32=True)
    assert "TF32" in launches[0].loops[0]


@pytest.mark.parametrize("capability", some([86], (86, 90)))
@pytest.mark.parametrize(
    ("pattern", "feature", "dims"),
    [
        (UNSTRUCTURED, {"masked": True}, (1, 31)),
        (IMAGE, {"band_words": 1}, (16, 16)),
        ("where(j % 16 < 5)", {"walk": Walk.GATHERED}, (8, 16)),
        ("where(i % 16 < 5)", {"walk": Walk.GATHERED, "transpose": True}, (16, 16)),
        ("where(j == i * 7 % 512)", {"walk": Walk.LISTED}, (24, 16)),
    ],
)
@pytest.mark.not_in_sample
def test_each_walk_compiles_with_every_option(run, capability, pattern, feature, dims):
    call = {"capability": capability, "dims": dims, "shape": 2, "heads": (32, 32)}
    kernels = {"where(j % 16 < 5)": "forward_kernel|grad_q_kernel", "where(i % 16 < 5)": "grad_kv_kernel"}
    launches = run(offline.train, pattern, 512, compiled=kernels.get(pattern, TILED), **call, **EVERY_OPTION)
    assert all(feature.items() <= each.variant.items() for each in launches if each.ir)
    assert_fit(launches, capability)


def test_long_rows_and_columns_are_split_and_merged(run):
    pattern = "bidirectional; local(256) | global_tokens(4)"
    launches = run(offline.train, pattern, 2**14, compiled="merge_kernel|delta_kernel", sinks=True)
    assert [each.name for each in launches].count("merge_kernel") == 4  # out, and the three gradients
    assert_fit(launches, 90)


@pytest.mark.parametrize(
    ("capability", "name"), some([(86, "large group"), (86, "everything")], (80, 86, 90), STEPS)
)
def test_decoding_fits(run, capability, name):
    pattern, call = STEPS[name]
    launches = run(offline.decode, pattern, capability=capability, **call)
    assert_fit(launches, capability)
    assert not any("atomic" in each.ir for each in launches)


@pytest.mark.parametrize(
    ("capability", "pattern"),
    some([(90, "global"), (90, CASES["strided"])], (80, 86, 90), ("global", CASES["strided"], MOBA)),
)
def test_decoding_has_pipelined_wide_loads_and_no_spills(run, capability, pattern):
    launches = run(offline.decode, pattern, capability=capability, compiled="decode_kernel")
    (launch,) = (each for each in launches if each.ir)
    assert launch.buffers == [2, 2] and re.search(r"LDGSTS\S*\.128", launch.loops[0])
    assert not re.search(r"\b(STL|LDL)", launch.loops[0])
    assert launch.grid[0] >= 2 * 132, "a long row is split over the machine"


def test_the_few_global_heads_get_the_machine(run):
    launches = run(offline.decode, "local(128) | where(h < 4)", (2**15,), compiled="")
    assert 2 * 132 <= launches[1].grid[0] <= 4 * 132, "and the others no more programs than they need"


@pytest.mark.parametrize(("batch_size", "heads"), [(2**16, 1), (1, 2**16)])
def test_grids_are_within_cuda_limits(run, batch_size, heads):
    launches = run(offline.train, "local(4)", 8, compiled="", batch_size=batch_size, heads=(heads, heads))
    assert len(launches) == 4
    assert all(each.grid[0] < 2**31 and max(each.grid[1:], default=1) < 2**16 for each in launches)


def test_a_grid_past_the_limit_is_refused(run):
    with pytest.raises(ValueError, match="split the batch"):
        run(offline.train, "local(4)", 8, compiled="", batch_size=2**16, heads=(2**15, 1), dims=(1, 1))


def test_lengths_and_steps_share_compilations(run):
    lengths = range(1, 5000, 101)
    keys = {}
    for length in lengths:
        for launch in run(offline.train, "local(300) | sinks(4)", length, compiled=""):
            keys.setdefault(launch.name, set()).add(launch.key)
    assert max(map(len, keys.values())) <= 4, keys  # each tile shape, and lengths within the window
    launches = run(offline.decode, "local(300) | sinks(4)", (200, 4096), compiled="", counts=[*range(1, 18)])
    assert len({each.key for each in launches}) == 3


@pytest.mark.parametrize(
    "pattern",
    ["local(1024) | sinks(4)", "local(256, dilation=8)", "local(64 * (h + 1))", "where(j == i * 7 % 4096)"],
)
def test_one_launch_makes_the_output(run, pattern):
    launches = run(offline.train, pattern, 4096, compiled="", heads=(8, 8), shape=0)
    assert [each.name for each in launches[:2]] == ["forward_kernel", "delta_kernel"]
