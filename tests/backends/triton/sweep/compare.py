"""Runs a case on the simulator, and holds each of its results to those of `dense.py`."""

import inspect
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from typing import NamedTuple

import torch

import attnspec
from attnspec.backends import rounding
from attnspec.backends.triton.kernels import scores
from attnspec.runtime.call import draw_seed
from tests.backends.triton.simulated import simulating
from tests.backends.triton.sweep import dense
from tests.backends.triton.sweep.cases import CASES
from tests.lengths import as_if_long


class Precision(NamedTuple):
    dtype: torch.dtype
    digits_of: torch.dtype  # the products take inputs of this dtype without rounding them
    tolerance: float  # of `_row_error`: two roundings, or in float32 what long sums gather

    def randn(self, *shape):
        return torch.randn(shape).to(self.digits_of).to(self.dtype)


PRECISIONS = {
    "bfloat16": Precision(torch.bfloat16, torch.bfloat16, 2 * 2**-8),
    "float32": Precision(torch.float32, torch.float32, 1e-5),
    "float16": Precision(torch.float16, torch.float16, 2 * 2**-11),
    "tf32": Precision(torch.float32, torch.float16, 2 * 2**-10),  # it truncates where float16 rounds
}


def check(name, capability, precision):
    """Raises if a result is wrong or a kernel misbehaves. Returns the names of the kernels that ran."""
    case = CASES[name]
    tolerance = PRECISIONS[precision].tolerance * case.slack
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    with (
        simulating(capability, case.processors) as device,
        as_if_long() if case.as_if_long else nullcontext(),
    ):
        errors = _errors(case, PRECISIONS[precision])
    too_large = {result: error for result, error in errors.items() if not error <= tolerance}
    assert not too_large, (
        f"the worst rows differ from dense attention by these shares of their norms: {too_large}; "
        f"{tolerance} is allowed, and inf stands for a value that is not finite"
    )
    # A second run would hide a first that gave NaN for no reason.
    assert _redid_a_tile(device) == bool(case.infinite), "tiles are done again just where a value is infinite"
    return {*device.launches}


def _redid_a_tile(device):
    lines, first = inspect.getsourcelines(scores._add_piece.fn)
    places = {f"scores.py:{number}" for number, line in enumerate(lines, first) if "finite = " in line}
    return bool(places & device.places)


def _errors(case, precision):
    torch.manual_seed(0)
    tensors = _draw(case, precision)
    real, ids = _padding_and_documents(case)
    exact = {name: x.double().requires_grad_() if x.is_floating_point() else x for name, x in tensors.items()}
    for name, bits in zip("kv", case.bits, strict=True):
        if bits:
            numbers = rounding.rounded(exact[name].detach().numpy(), bits, precision.dtype == torch.float16)
            exact[name] = torch.from_numpy(numbers)
    with torch.random.fork_rng([]):
        dropout_seed = draw_seed(torch.device("cpu"))  # the call will draw the same
    expected = dense.attend(case, exact, real, ids, dropout_seed)
    if case.sequences:
        is_query = torch.cat([torch.arange(keys) >= keys - queries for queries, keys in case.sequences])
        expected = dense.Dense(*(x[:, :, is_query] for x in expected))
        tensors["q"] = tensors["q"][:, :, is_query]

    for name in "" if case.sequences else "qkv":
        x = tensors[name] = _laid_out(tensors[name], case.layout)
        x.transpose(1, 2)[~real[:, -x.shape[2] :]] = torch.nan
    if case.latent:
        tensors["v"] = tensors["k"][..., : case.dims[1]]
    has_gradient = not (case.steps or case.sequences)
    learned = [name for name, x in tensors.items() if x.is_floating_point() and has_gradient]
    rows = {}  # those to compare, where that is not all
    if case.infinite:
        tensors["v"][:, :, case.infinite, 0] = torch.inf
        rows = _rows_that_stay_finite(case, expected.seen)
        learned = [name for name in learned if name in rows]
    for name in learned:
        tensors[name].requires_grad_()

    with _poisoning_empty_tensors():
        if case.sequences:
            out, lse = _attend_in_pages(case, tensors, expected.seen)
        else:
            out, lse = _attend(case, tensors, real, ids)
        grad_out = precision.randn(*out.shape)
        grad_lse = torch.randn(lse.shape) * expected.lse.isfinite()
        leaves = [tensors[name] for name in learned]
        grads = torch.autograd.grad((out, lse), leaves, (grad_out, grad_lse)) if learned else ()

    errors = {"out": _row_error(out, expected.out, rows.get("q")), "lse": _lse_error(lse, expected.lse)}
    if case.infinite:
        assert not out[~rows["q"]][:, 0].isfinite().any(), "a query that sees the infinity has lost it"
    if learned:
        # Flash attention's backward starts from the rounded output, which acts as a change in `grad_lse`.
        error = ((out - expected.out).detach() * grad_out).sum(3).nan_to_num(0, 0, 0)
        upstream = grad_out.double(), grad_lse - error
        wanted = torch.autograd.grad(
            (expected.out, expected.lse), [exact[name] for name in learned], upstream
        )
        for name, grad, exact_grad in zip(learned, grads, wanted, strict=True):
            errors[f"grad_{name}"] = _row_error(grad, exact_grad, rows.get(name))
    return errors


def _draw(case, precision):
    (heads, kv_heads), (dim, value_dim) = case.heads, case.dims
    q = precision.randn(case.batch, heads, case.queries or case.length, dim)
    k = precision.randn(case.batch, kv_heads, case.length, dim)
    v = precision.randn(case.batch, kv_heads, case.length, value_dim)
    tensors = {"q": q, "k": k, "v": k[..., :value_dim] if case.latent else v}
    tensors |= {name: make() for name, make in case.inputs.items()}
    if case.sinks:
        tensors["sink_logits"] = torch.randn(heads)
    return tensors


def _padding_and_documents(case):
    real = torch.ones(case.batch, case.length, dtype=torch.bool)
    if case.padded:
        real[0, :37] = real[-1, -70:-9] = real[-1, 100:103] = False
    ids = torch.zeros(case.batch, case.length, dtype=torch.int64)
    if case.packed:
        shifted = torch.arange(case.length) + 29 * torch.arange(case.batch)[:, None]
        ids = torch.bucketize(shifted, torch.tensor([131, 132, 150]))
    if case.sequences:
        ids = torch.repeat_interleave(torch.tensor([keys for _, keys in case.sequences]))[None]
    return real, ids


def _laid_out(x, layout):
    """Returns the same values with other strides, and NaN in any gaps."""
    batch, heads, length, dim = x.shape
    match layout:
        case "plain":
            view = torch.empty_like(x)
        case "projection":
            view = x.new_full((batch, length, 3 * heads, dim), torch.nan)[:, :, -heads:].transpose(1, 2)
        case "unaligned":
            view = x.new_full((batch, heads, length, dim + 3), torch.nan)[..., 3:]
        case "sliced":
            view = x.new_full((batch, heads, length, dim // 16 * 16 + 16), torch.nan)[..., :dim]
        case "offset":
            view = x.new_full((x.numel() + 1,), torch.nan)[1:].view(x.shape)
        case "columns":
            view = x.new_empty(batch, heads, dim, length).mT
        case "far":  # offsets pass 2**32 bytes, in memory that is never touched
            stride = 5 * 2**30 // x.itemsize // length // 64 * 64
            view = x.new_empty_strided(x.shape, (heads * dim, dim, stride, 1))
    return view.copy_(x)


def _rows_that_stay_finite(case, seen):
    spoilt_queries = seen[..., case.infinite]
    spoilt_keys = (seen & spoilt_queries[..., None]).any(2).unflatten(1, (case.heads[1], -1)).any(2)
    return {"q": ~spoilt_queries, "k": ~spoilt_keys, "v": ~spoilt_keys}


@contextmanager
def _poisoning_empty_tensors():
    torch.use_deterministic_algorithms(True, warn_only=True)  # `empty` then gives NaN, or the largest integer
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _attend(case, tensors, real, ids):
    """Makes one call, or with `steps` a prompt and then those steps in a cache."""
    stack = attnspec.compile(case.pattern, backend="triton")
    inputs = {name: tensors[name] for name in case.inputs}
    keywords = case.options | {
        "inputs": inputs,
        "sink_logits": tensors.get("sink_logits"),
        "return_lse": True,
    }
    arrays = {}
    if case.padded:
        arrays["attention_mask"] = real
    if case.packed:
        arrays["document_ids"] = ids
    if not case.steps:
        return stack[0](tensors["q"], tensors["k"], tensors["v"], **arrays, **keywords)

    cache = stack.new_cache()
    results = []
    start = 0
    for count in case.length - sum(case.steps), *case.steps:
        new = slice(start, start + count)
        qkv = [tensors[name][:, :, new] for name in "qkv"]
        new_arrays = {name: x[:, new] for name, x in arrays.items()}
        if case.drafts and start:
            mixed = [torch.stack([-x, x], 3).flatten(2, 3) for x in qkv]
            parents = (torch.arange(2 * count)[None] - 2).clamp(min=-1)
            results.append(
                [x[:, :, 1::2] for x in stack[0](*mixed, cache=cache, parents=parents, **keywords)]
            )
            cache.keep(torch.arange(1, 2 * count, 2).expand(case.batch, -1))
        else:
            results.append(stack[0](*qkv, cache=cache, **new_arrays, **keywords))
        start += count
    return [torch.cat(parts, 2) for parts in zip(*results, strict=True)]


def _attend_in_pages(case, tensors, seen):
    """Calls `paged` on shuffled pages. One that no query needs is freed: its entry is -1, which reads NaN."""
    counts, lengths = zip(*case.sequences, strict=True)
    sequence, position = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).nonzero().T
    entry = sequence, position // case.page_size
    is_needed = seen.flatten(0, 2).any(0) | ("top" in case.pattern)  # every key counts towards a mean
    is_kept = torch.zeros(len(lengths), max(lengths) // case.page_size + 1, dtype=torch.bool)
    is_kept[entry[0][is_needed], entry[1][is_needed]] = True
    table = torch.full(is_kept.shape, -1)
    table[is_kept] = 1 + torch.randperm(is_kept.sum())
    has_page = is_kept[entry]
    pools = []
    for name in "kv":
        rows = tensors[name][0].transpose(0, 1)
        pool = rows.new_full((table.max() + 1, case.page_size, *rows.shape[1:]), torch.nan)
        pool[table[entry][has_page], position[has_page] % case.page_size] = rows[has_page]
        pools.append(_laid_out(pool.transpose(1, 2), case.layout).transpose(1, 2))
    q = tensors["q"][0].transpose(0, 1)
    keywords = case.options | {"sink_logits": tensors.get("sink_logits"), "return_lse": True}
    starts = [0, *accumulate(counts)]
    results = attnspec.paged(q, *pools, case.pattern, starts, lengths, table, backend="triton", **keywords)
    return [x.transpose(0, 1)[None] for x in results]


@torch.no_grad()
def _row_error(found, exact, rows):
    """Returns the worst row's error, as a share of that row's norm plus the mean norm."""
    if rows is not None:
        found, exact = found[rows], exact[rows]
    norms = exact.norm(dim=-1)
    shares = (found.double() - exact).norm(dim=-1) / (norms + norms.mean() + 1e-300)
    return shares.nan_to_num(torch.inf).max().item()


@torch.no_grad()
def _lse_error(found, exact):
    """Returns the worst error as a share of 4, which is about the size of the largest scores."""
    differences = (found - exact).where(found != exact, 0)  # both may be -inf
    return differences.abs().nan_to_num(torch.inf).max().item() / 4
