"""What `benchmarks.gpu` times: the public module and its peers, each checked in the same run."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

import attnspec
from attnspec.compiler.batch import read_batch
from attnspec.compiler.planner import build_plan
from benchmarks.cases import CASES, MASK_MODS, MaskMod, flex_mask_mod
from benchmarks.cpu.harness import race
from benchmarks.grids import GRID_CASES, REHEARSAL_CASE, GridCase
from benchmarks.links import LINK_CASES

Row = dict[str, Any]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

TOLERANCE = 0.02  # of the norm; bfloat16 keeps 8 bits
_WINDOWS = {"causal": -1, "local": 1023, "narrow": 127}
_sdpa = partial(scaled_dot_product_attention, enable_gqa=True)


class Setting(NamedTuple):
    length: int
    dim: int
    heads: int = 32
    kv_heads: int = 8
    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16
    latent: int | None = None  # V is this many of K's leading columns

    @property
    def value_dim(self) -> int:
        return self.latent or self.dim

    def tensors(self, length: int | None = None) -> list[Tensor]:
        shapes = [(1, heads, length or self.length, self.dim) for heads in (self.heads, *[self.kv_heads] * 2)]
        q, k, v = (torch.randn(shape, device=self.device, dtype=self.dtype) for shape in shapes)
        return [q, k, k[..., : self.latent].detach() if self.latent else v]

    def finish(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


SETTINGS = [Setting(2**14, 128), Setting(2**14, 64), Setting(2**16, 128), Setting(2**16, 64)]
REHEARSAL = Setting(12, 16, 2, 1, "cpu", torch.float16)
# Causal attention, at a quarter of the length.
HEAD_CASES: dict[str, dict[str, Any]] = {
    "latent": {"dim": 576, "latent": 512, "heads": 128, "kv_heads": 1},
    "head512": {"dim": 512},
    "head320": {"dim": 320},
}


class ScoreCase(NamedTuple):
    """Causal attention with a score that reads `t`, whose first axis is the heads or is shared."""

    score: str
    score_mod: Callable[..., Tensor]  # it takes two copies of `t`: FlexAttention reads a learned tensor once
    shape: Callable[[Setting], tuple[int, ...]]
    learned: bool = True


SCORE_CASES = {
    "relative": ScoreCase(
        "qk + t[h, clamp(i - j, 0, 127)]",
        lambda t, _, qk, b, h, i, j: qk + t[h, (i - j).clamp(0, 127)],
        lambda setting: (setting.heads, 128),
    ),
    "gates": ScoreCase(
        "qk + t[h, i] - t[h, j]",
        lambda t, u, qk, b, h, i, j: qk + t[h, i] - u[h, j],
        lambda setting: (setting.heads, setting.length),
    ),
    "slopes": ScoreCase(
        "qk - t[h] * (i - j)",
        lambda t, _, qk, b, h, i, j: qk - t[h] * (i - j),
        lambda setting: (setting.heads,),
        learned=False,
    ),
    "capped": ScoreCase(
        "(t[h] + 30) * tanh(qk / 30)",
        lambda t, _, qk, b, h, i, j: (t[h] + 30) * torch.tanh(qk / 30),
        lambda setting: (setting.heads,),
        learned=False,
    ),
    "dense": ScoreCase(
        "qk + t[h, i, j]",
        lambda t, _, qk, b, h, i, j: qk + t[0, i, j],
        lambda setting: (1, setting.length, setting.length),
        learned=False,
    ),
}


class Contender(NamedTuple):
    """It takes tensors in the layout that suits it. Moving them there and back is not timed."""

    attend: Attend
    arrange: Callable[[Tensor], Tensor] = lambda x: x
    restore: Callable[[Tensor], Tensor] = lambda x: x


def milliseconds(run: Callable[[], Any], setting: Setting, seconds: float) -> float:
    """A call's wall time, Python included, in bursts that keep the GPU's queue full."""

    def calls(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            run()
        setting.finish()
        return time.perf_counter() - start

    once = calls(1)
    if not seconds or setting.device != "cuda":
        return 1e3 * once
    burst = max(1, min(int(0.02 / calls(1)), 100))
    return 1e3 * race({"run": partial(calls, burst)}, rounds=3, turn=seconds / 3)["run"] / burst


def check(row: Row, name: str, got: Tensor, expected: Any) -> None:
    expected = torch.as_tensor(expected).to(got.device, torch.float32)
    row[name] = float((got.detach().float() - expected).norm() / expected.norm())
    if not row[name] <= TOLERANCE:
        raise AssertionError(f"{name} is {row[name]:.3g}")


@contextmanager
def recorded(rows: list[Row], ours: bool, **row: Any) -> Iterator[Row]:
    """A peer that cannot run, or is wrong, is noted. Only a fault of ours fails the run."""
    try:
        yield row
    except Exception as error:
        row["error" if ours else "unusable"] = f"{type(error).__name__}: {error}"[:300]
    rows.append(row)


def time_training(name: str, setting: Setting, seconds: float = 0.15) -> list[Row]:
    """Outputs are held to the reference on sampled rows, and the peers' gradients to ours."""
    rows: list[Row] = []
    if grid := _grid(name, setting):
        setting = setting._replace(length=grid.length, heads=setting.kv_heads)  # vision models share no heads
    if name in HEAD_CASES:
        setting = with_heads(name, setting)._replace(length=max(setting.length // 4, REHEARSAL.length))
    labels = {"kind": "training", "case": name, "length": setting.length, "dim": setting.dim}
    ours: tuple[Tensor, ...] = ()
    for contender in _contenders(name, grid):
        with recorded(rows, contender in ("triton", "auto"), **labels, by=contender) as row:
            attend, arrange, restore = _prepare(contender, name, setting)
            torch.manual_seed(0)
            leaves = [arrange(x).requires_grad_() for x in setting.tensors()]
            grad_out = arrange(setting.tensors()[0][..., : setting.value_dim].contiguous())
            sample, expected, pairs = _expected(name, setting)
            check(row, "output_error", restore(attend(*leaves))[:, : expected.shape[1], sample], expected)
            learned = [_table(name, setting)] if name in SCORE_CASES and SCORE_CASES[name].learned else []
            step = partial(_gradients, attend, leaves, grad_out, learned)
            if contender == "triton":
                ours = step()
            elif ours:
                for letter, theirs, mine in zip("qkvt"[: len(ours)], step(), ours, strict=True):
                    check(row, f"grad_{letter}_gap", restore(theirs), mine)
            row["forward_ms"] = milliseconds(partial(attend, *leaves), setting, seconds)
            row["both_ms"] = milliseconds(step, setting, seconds)
            row["forward_tflops"] = 2e-9 * (setting.dim + setting.value_dim) * pairs / row["forward_ms"]
            if contender != "triton" and "both_ms" in rows[0]:
                row |= {
                    f"{part}_vs_triton": row[f"{part}_ms"] / rows[0][f"{part}_ms"]
                    for part in ("forward", "both")
                }
    orders = [row for row in rows if row["by"].startswith("flex, ") and "both_ms" in row]
    for row in orders:
        row["best_order"] = row is min(orders, key=lambda other: other["both_ms"])
    return rows


def time_links(name: str, setting: Setting, seconds: float = 0.15) -> list[Row]:
    """At the case's own sizes, with another table in each call and the choice included, beside dense SDPA."""
    rows: list[Row] = []
    case = LINK_CASES[name]
    if setting.device == "cpu":
        case = replace(case, length=setting.length, heads=setting.heads, kv_heads=1, links=min(case.links, 4))
    labels = {"kind": "links", "case": name, "length": case.length, "dim": case.dim}
    with recorded(rows, True, **labels, by="triton") as row:
        torch.manual_seed(0)
        leaves = [x.requires_grad_() for x in case.tensors(setting.device, setting.dtype)]
        grad_out, tables = torch.randn_like(leaves[0]), [case.inputs(setting.device) for _ in range(2)]
        layer, in_turn = attnspec.compile(case.text, backend="triton")[0], cycle(tables)

        def attend(*qkv: Tensor) -> Tensor:
            return layer(*qkv, inputs=next(in_turn))

        sample = [3, case.length - 1, *np.random.default_rng(0).integers(case.length, size=14).tolist()]
        expected = attnspec.reference(case.text, *(x[:, :1] for x in leaves), rows=sample, inputs=tables[0])
        check(row, "output_error", attend(*leaves)[:, :1, sample], expected)
        for prefix, run in ("", attend), ("dense_", partial(_sdpa, is_causal=True)):
            row[f"{prefix}forward_ms"] = milliseconds(partial(run, *leaves), setting, seconds)
            row[f"{prefix}both_ms"] = milliseconds(
                partial(_gradients, run, leaves, grad_out, []), setting, seconds
            )
        row["forward_tflops"] = 4e-9 * case.dim * case.pairs(tables[0]) / row["forward_ms"]
    return rows


def time_new_batches(name: str, setting: Setting, seconds: float = 0.15) -> list[Row]:
    """`random(8)` on packed documents that are new in each call, beside a call that has its plan."""
    rows: list[Row] = []
    length, text = 2 * setting.length, "random(8)"
    with recorded(rows, True, kind="links", case=name, length=length, dim=setting.dim, by="triton") as row:
        attend = partial(attnspec.compile(text, backend="triton")[0], *(qkv := setting.tensors(length)))

        def documents() -> Tensor:
            return (torch.rand(1, length) < 8 / length).cumsum(1)

        ids, sample = documents(), [3, length // 2, length - 1]
        expected = attnspec.reference(text, *(x[:, :1] for x in qkv), rows=sample, document_ids=ids)
        check(row, "output_error", attend(document_ids=ids)[:, :1, sample], expected)
        row["forward_ms"] = milliseconds(partial(attend, document_ids=ids), setting, seconds)
        row["new_batch_ms"] = milliseconds(lambda: attend(document_ids=documents()), setting, seconds)
    return rows


def alone(function: Callable[..., list[Row]], *arguments: Any, **keywords: Any) -> list[Row]:
    """Run it, and leave the GPU's memory to the other processes."""
    rows = function(*arguments, **keywords)
    torch.cuda.empty_cache()
    return rows


def with_heads(name: str, setting: Setting) -> Setting:
    large = setting._replace(**HEAD_CASES[name])
    return large._replace(heads=setting.heads, kv_heads=1) if setting.device == "cpu" else large


def _grid(name: str, setting: Setting) -> GridCase | None:
    return REHEARSAL_CASE if name in GRID_CASES and setting.device == "cpu" else GRID_CASES.get(name)


@cache
def _table(name: str, setting: Setting) -> Tensor:
    case, generator = SCORE_CASES[name], torch.Generator(setting.device).manual_seed(1)
    table = torch.rand(case.shape(setting), generator=generator, device=setting.device)
    return table.requires_grad_(case.learned)


def _pattern(name: str, setting: Setting) -> tuple[str, dict[str, Any] | None]:
    if name in SCORE_CASES:
        return f"input t; global with score = {SCORE_CASES[name].score}", {"t": _table(name, setting)}
    grid = _grid(name, setting)
    return (
        (grid.text, grid.inputs or None) if grid else (CASES["causal" if name in HEAD_CASES else name], None)
    )


def _contenders(name: str, grid: GridCase | None) -> list[str]:
    if grid:
        natten = ["natten"] * bool(grid.natten and find_spec("natten"))
        return ["triton", *(f"flex, {order}" for order in grid.orders), *natten]
    if name in HEAD_CASES:
        return ["triton", "sdpa"]
    peers = ["flex"] * (name in MASK_MODS or name in SCORE_CASES) + ["varlen"] * (name in _WINDOWS)
    return ["triton", *peers, *["auto", "sdpa_flash", "sdpa_cudnn"] * (name == "causal")]


@cache
def _prepare(contender: str, name: str, setting: Setting) -> Contender:
    if contender in ("triton", "auto"):
        text, inputs = _pattern(name, setting)
        return Contender(partial(attnspec.compile(text, backend=contender)[0], inputs=inputs))
    if not (grid := _grid(name, setting)):
        return Contender(_peer(contender, name, setting))
    if contender == "natten" and grid.natten:
        shape, window, stride = grid.natten
        attend = getattr(import_module("natten"), f"na{len(shape)}d")
        return Contender(
            partial(attend, kernel_size=window, stride=stride),
            lambda x: x.transpose(1, 2).unflatten(1, shape).contiguous(),
            lambda x: x.flatten(1, len(shape)).transpose(1, 2),
        )
    order = grid.orders[contender.removeprefix("flex, ")].to(setting.device)
    return Contender(
        _flex(grid.mask_mod(order), setting), lambda x: x[:, :, order], lambda x: x[:, :, order.argsort()]
    )


def _flex(mask_mod: MaskMod, setting: Setting) -> Callable[..., Tensor]:
    length = setting.length
    make = torch.compile(create_block_mask, dynamic=False) if length > 8192 else create_block_mask
    mask = make(mask_mod, None, None, length, length, device=setting.device)
    flex = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return partial(flex, block_mask=mask, enable_gqa=True)


def _peer(contender: str, name: str, setting: Setting) -> Attend:
    length = setting.length
    if name in SCORE_CASES:
        flex, table = _flex(flex_mask_mod("causal"), setting), _table(name, setting)

        def scored(*qkv: Tensor) -> Tensor:
            copy, score_mod = table.clone() if table.requires_grad else table, SCORE_CASES[name].score_mod
            return flex(*qkv, score_mod=lambda qk, b, h, i, j: score_mod(table, copy, qk, b, h, i, j))

        return scored
    if contender == "sdpa":  # whichever of its kernels takes the head size
        return partial(_sdpa, is_causal=True)
    if contender == "flex":
        return _flex(flex_mask_mod(name), setting)
    if contender == "varlen":
        ends = torch.tensor([0, length], dtype=torch.int32, device=setting.device)
        grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
        run = partial(varlen_attn, window_size=(_WINDOWS[name], 0), **grouped)
        return lambda *qkv: run(*(x[0].transpose(0, 1) for x in qkv), ends, ends, length, length).transpose(
            0, 1
        )[None]
    backend = {"sdpa_flash": SDPBackend.FLASH_ATTENTION, "sdpa_cudnn": SDPBackend.CUDNN_ATTENTION}[contender]

    def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return _sdpa(q, k, v, is_causal=True)

    return fused


@cache
def _expected(name: str, setting: Setting) -> tuple[list[int], Any, int]:
    """Some rows, their outputs on the first KV head's group, and the pairs that all heads need."""
    torch.manual_seed(0)
    (q, k, v), length = setting.tensors(), setting.length
    sample = [3, length - 1, *np.random.default_rng(0).integers(length, size=14).tolist()]
    group = setting.heads // setting.kv_heads
    text, inputs = _pattern(name, setting)
    layer, arrays = (
        attnspec.parse(text)[0],
        inputs and {key: x.numpy(force=True) for key, x in inputs.items()},
    )
    of_group = {key: x[:group] for key, x in arrays.items()} if arrays and name in SCORE_CASES else arrays
    expected = attnspec.reference(layer, q[:, :group], k[:, :1], v[:, :1], rows=sample, inputs=of_group)
    batch = read_batch(layer, length, heads=setting.heads, inputs=arrays)
    return sample, expected, build_plan(layer, batch).pairs


def _gradients(
    attend: Attend, leaves: list[Tensor], grad_out: Tensor, learned: list[Tensor]
) -> tuple[Tensor, ...]:
    return torch.autograd.grad(attend(*leaves), [*leaves, *learned], grad_out)
