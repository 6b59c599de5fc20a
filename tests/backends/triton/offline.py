"""Compile what a call would launch on a GPU that is not there, and read the machine code.

These functions need a process without TRITON_INTERPRET. No kernel runs, so tensors need only their shapes.
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

import attnspec
from attnspec.backends.interface import Candidates, Outputs, Problem
from attnspec.backends.triton import backend, tuning
from attnspec.backends.triton.launch import pack as pack_rows
from attnspec.compiler import ir
from tests.backends.triton.calls import score_options, scoring, workload
from tests.backends.triton.steps import Steps

META = torch.device("meta")


@dataclass
class Launch:
    name: str  # the kernel's, after "linked_" for a linked pass, and "paged_" before all for forward on pages
    grid: tuple
    key: str  # launches with one key share one compilation
    variant: dict
    shared_memory: int = 0
    tensor_memory: int = 0  # in columns, on sm_100
    registers: int = 0
    loops: list = field(default_factory=list)  # the machine code of each loop that uses tensor cores
    buffers: list = field(default_factory=list)  # how many tiles each pipelined load keeps
    ir: str = ""
    fuses: bool | None = None  # multiplications and additions; None leaves it to Triton's version

    def inspect(self, kernel):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
            listing = subprocess.check_output(command, text=True)
        code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)]
        jumps = ((at, re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) for at, text in code)
        spans = [(int(jump[1], 16), at) for at, jump in jumps if jump and int(jump[1], 16) < at]
        bodies = ("\n".join(text for at, text in code if start <= at <= stop) for start, stop in spans)
        self.loops = [body for body in bodies if re.search(r"\bH\w*MMA", body)]
        self.registers = int(re.search(r"REG:(\d+)", listing)[1])
        self.shared_memory = kernel.metadata.shared
        self.tensor_memory = kernel.metadata.tmem_size or 0
        allocations = re.findall(
            r"local_alloc\s*: \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xb?f16", kernel.asm["ttgir"]
        )
        self.buffers = [int(count) for count in allocations]
        self.ir = kernel.asm["ttir"]


@contextmanager
def pretend(capability, compiled, shape):
    """Record launches in place of running them, and compile the kernels whose names `compiled` matches."""
    launches, run, choose = [], triton.JITFunction.run, tuning.choose
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )

    def record(self, *args, grid, warmup, **kwargs):
        variant = dict(zip(self.arg_names, args, strict=False)).get("V")
        name = f"linked_{self.__name__}" if getattr(variant, "linked", False) else self.__name__
        if self.__name__ == "forward_kernel" and variant.page_size:
            name = f"paged_{name}"
        launches.append(Launch(name, grid, "", variant._asdict() if variant else {}))
        launches[-1].fuses = kwargs.get("enable_fp_fusion")
        self.device_caches[capability][0].clear()  # so that every launch reaches the hook
        if kernel := run(self, *args, grid=grid, warmup=True, **kwargs):
            launches[-1].inspect(kernel)

    def skips(*, key, **_):
        launches[-1].key = key
        return not re.fullmatch(compiled, launches[-1].name)

    def one_shape(*arguments):
        choice = choose(*arguments)
        shapes = (choice.shapes[min(shape, len(choice.shapes) - 1)],)
        return choice._replace(shapes=shapes, widest=None if shape else choice.widest)

    with (
        patch.object(triton.JITFunction, "run", record),
        patch.object(tuning, "stand_in", tuning.Machine(capability, 132)),
        patch.object(tuning, "choose", choose if shape is None else one_shape),
        triton.knobs.runtime.scope(),
    ):
        triton.knobs.runtime.jit_cache_hook = skips
        yield launches


def _scoring(work, tables, first_query, options):
    """`tables` has the shape and dtype of each of the score's inputs."""
    inputs = {
        name: torch.empty(shape, dtype=dtype, device=META) for name, (shape, dtype) in (tables or {}).items()
    }
    return scoring(work.batch.heads, device=META, **options, **score_options(work.layer, inputs, first_query))


def train(
    pattern="global",
    length=4096,
    *,
    capability=90,
    compiled=".*",
    shape=None,
    heads=(32, 8),
    dims=(128, 128),
    batch_size=1,
    dtype=torch.bfloat16,
    out_dtype=None,
    tf32=False,
    tables=None,
    links=None,
    mends=False,
    **options,
):
    """The launches of a forward and a backward pass. `shape` picks one of the tuned shapes.

    `links` is the shape of every table of links. `mends` gives those that follow another kernel's.
    """
    sizes = (heads[0], dims[0]), (heads[1], dims[0]), (heads[1], dims[1])
    q, k, v = (torch.empty(batch_size, count, length, dim, dtype=dtype, device=META) for count, dim in sizes)
    work = workload(pattern, length, heads[0], for_kernels=True)
    names = [term.links.table for term in work.layer.link_terms if isinstance(term.links, ir.Links)]
    given = {name: torch.empty(links, dtype=torch.int32, device=META) for name in names}
    problem = Problem(work, q, k, v, _scoring(work, tables, 0, options)._replace(links=given, queries=length))
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    with pretend(capability, "" if mends else compiled, shape) as launches:
        out, lse = backend.forward(problem, out_dtype or dtype)
        grad_lse = lse[..., 0].contiguous() if options else None
        grads = backend.backward(problem, Outputs(out, lse, out, grad_lse), out_dtype or dtype)
    if mends:
        with pretend(capability, compiled, shape) as launches:
            out = out.transpose(1, 2).contiguous().transpose(1, 2)
            backend.recompute_nonfinite(problem, out, lse)
            backend.recompute_nonfinite_gradients(problem, Outputs(out, lse, out), grads[:3])
    return launches


def choose(count, length=4096, *, capability=90, compiled=".*", dim=128, dtype=torch.bfloat16):
    """The launches of `top`'s choice."""
    q, means = (
        torch.empty(1, 8, length, dim, dtype=dtype, device=META),
        torch.empty(1, 2, 64, dim, device=META),
    )
    ranges = torch.empty(2, 1, length, dtype=torch.int32, device=META)
    with pretend(capability, compiled, None) as launches:
        backend.top_blocks(q, Candidates(means, *ranges), count)
    return launches


def paged(pattern="global", queries=2048, *, capability=90, compiled=".*", dim=128, page_size=16, shape=0):
    """The launches of `attnspec.paged` on a prefill and a single token, in sequences of 4,096 keys."""
    table = torch.arange(2 * -(-4096 // page_size), dtype=torch.int32).view(2, -1)
    q = torch.empty(queries + 1, 8, dim, dtype=torch.bfloat16)
    k, v = q.new_empty(2, table.numel(), page_size, 2, dim)
    with pretend(capability, compiled, shape) as launches:
        attnspec.paged(q, k, v, pattern, [0, queries, queries + 1], [4096, 4096], table, backend="triton")
    return launches


def pack(bits, *, capability=90):
    """The launch that packs a prompt's keys."""
    with pretend(capability, ".*", None) as launches:
        pack_rows(torch.empty(1, 8, 4096, 128, dtype=torch.bfloat16, device=META), bits)
    return launches


def decode(
    pattern="global",
    room=(4096,),
    *,
    capability=90,
    compiled=".*",
    heads=(32, 8),
    dims=(128, 128),
    dtype=torch.bfloat16,
    latent=False,
    counts=(1,),
    tables=None,
    sinks=False,
    **keywords,
):
    """The launches of steps of `counts` tokens, in a cache with each room. `tables` has every input."""
    inputs = {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in (tables or {}).items()}
    keywords |= {"sink_logits": torch.zeros(heads[0])} if sinks else {}
    with pretend(capability, compiled, None) as launches:
        for tokens in room:
            steps = Steps(pattern, 1, heads, dims, dtype, latent, device="cpu", **inputs, **keywords).prompt(
                1
            )
            steps.cache.reserve(tokens)
            for count in counts:
                steps.call(steps.layer, steps.tokens(count), cache=steps.cache)
    return launches
