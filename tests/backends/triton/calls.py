"""Calls at the backend's own interface, with NaN wherever a kernel may not read."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from attnspec.backends.interface import Outputs, Problem, Scoring
from attnspec.backends.triton import tuning
from attnspec.compiler.batch import read_batch
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.score import Score
from attnspec.dsl import as_layer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def kernel_class():
    """Returns the class whose `run` launches a kernel: the interpreter has its own."""
    from attnspec.backends.triton.kernels import attention

    return type(attention.forward_kernel)


def kernel_names():
    """Returns the name of every kernel in the backend's source."""
    sources = Path(tuning.__file__).parent.rglob("*.py")
    return {name for path in sources for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.M)}


def workload(pattern, length, heads=1, batch_size=1, **arguments):
    layer = as_layer(pattern)
    return Workload(layer, read_batch(layer, length, heads=heads, batch_size=batch_size, **arguments))


def score_options(layer, tables, first_query=0):
    """The part of `Scoring` for the layer's own options. Each floating table is learned."""
    if layer.options.score is None:
        return {}
    learned = tuple(name for name, x in tables.items() if x.is_floating_point())
    return {"score": Score(layer), "inputs": tables, "first_query": first_query, "learned": learned}


def scoring(heads, scale=0.3, sinks=False, device=DEVICE, **options):
    if sinks:
        options["sink_logits"] = torch.randn(heads, device=device)
    if options.get("dropout_p"):
        options["seed"] = torch.tensor(0x7FED_CBA9_FFFF_FFFF, device=device)  # adding a batch row carries
    return Scoring(scale, **options)


def fenced(tokens, shape, dtype):
    """Random values at the tokens' slots. The other slots, and a border around the tensor, are NaN."""
    whole = torch.full([size + 2 for size in shape], torch.nan, dtype=dtype, device=DEVICE)
    tensor = whole[1:-1, 1:-1, 1:-1, 1:-1]
    real = np.zeros((shape[0], 1, shape[2], 1), bool)
    real[tokens.row, 0, tokens.slot] = True
    if not tokens.row.any():
        real[1:] = real[0]
    return tensor.copy_(torch.randn(shape).where(torch.from_numpy(real), torch.nan))


@dataclass
class KernelArguments:
    work: Workload
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    grad_out: torch.Tensor
    grad_lse: torch.Tensor
    scoring: Scoring

    @property
    def problem(self):
        return Problem(self.work, self.q, self.k, self.v, self.scoring)

    def on(self, backend):
        """The output, the log-sum-exp, and each of `Gradients`."""
        out, lse = backend.forward(self.problem, self.q.dtype)
        *grads, of_inputs = backend.backward(
            self.problem, Outputs(out, lse, self.grad_out, self.grad_lse), self.q.dtype
        )
        return out, lse.sum(-1), *grads, *of_inputs


def fenced_table(*shape, dtype=torch.float32):
    """Random values, with the axes reversed in memory and NaN between and around them."""
    whole = torch.full([2 * size + 1 for size in shape[::-1]], torch.nan, dtype=dtype, device=DEVICE)
    table = whole[(slice(1, None, 2),) * len(shape)].permute(*reversed(range(len(shape))))
    return table.copy_(torch.randn(shape))


def call(
    pattern,
    length,
    heads=(1, 1),
    dims=(8, 8),
    batch_size=1,
    dtype=torch.float32,
    options=None,
    tables=None,
    **arguments,
):
    """`tables` are the score's inputs, but for those that go with the batch."""
    work = workload(pattern, length, heads[0], batch_size, **arguments)
    rows = (batch_size, heads[0], arguments.get("queries", length))
    q, grad_out = (fenced(work.batch.queries, (*rows, dim), dtype) for dim in dims)
    k, v = (fenced(work.batch.keys, (batch_size, heads[1], length, dim), dtype) for dim in dims)
    options = (options or {}) | score_options(work.layer, tables or {}, length - rows[2])
    return KernelArguments(
        work, q, k, v, grad_out, torch.randn(rows, device=DEVICE), scoring(heads[0], **options)
    )
