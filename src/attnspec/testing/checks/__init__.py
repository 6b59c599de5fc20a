"""One subject on one case: mask, values, gradients and laws."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch import Tensor

from attnspec.backends.interface import statistics_dtype
from attnspec.compiler.layout import Layer
from attnspec.dsl import as_layer
from attnspec.runtime.call import draw_seed
from attnspec.testing.case import Case
from attnspec.testing.checks.difference import Difference, require_close, require_like
from attnspec.testing.checks.expected import Expected
from attnspec.testing.checks.laws import LAWS
from attnspec.testing.checks.mask import check_mask
from attnspec.testing.checks.subject import CallArguments, Subject

CHECKS = ("mask", "values", "gradients", *LAWS)

_TITLES = {
    "out": "the output",
    "lse": "the log-sum-exp",
    "dq": "dQ",
    "dk": "dK",
    "dv": "dV",
    "dsink_logits": "the sink logits' gradient",
}


def check_case(
    subject: Subject | str | Callable[..., Tensor],
    layer: Layer | str,
    case: Case,
    *,
    checks: Collection[str] = CHECKS,
    device: torch.device | str | None = None,
) -> set[str]:
    """Hold a backend, given by name, or an attention function to the reference on one case.

    Raises `Difference`, an AssertionError. Returns those of `checks` that applied to the case.
    Only "mask" does if the score is NaN, or is so ill-conditioned that any output would pass.
    """
    if unknown := set(checks) - set(CHECKS):
        raise ValueError(f"got checks {sorted(unknown)}; expected some of {list(CHECKS)}")
    subject, layer = Subject.of(subject, device), as_layer(layer)
    case, gradients = case.for_layer(layer), "gradients" in checks
    done = set()
    with _isolated(subject.device):
        _seed(subject.device, case.seed)
        # What the module will draw from the same state.
        dropout_seed = int(draw_seed(subject.device)) if case.dropout_p else 0
        expected = _expected(layer, case, gradients, subject.is_backend, dropout_seed)
        if "mask" in checks and check_mask(subject, expected):
            done.add("mask")
        if set(checks) <= {"mask"}:
            return done
        _seed(subject.device, case.seed)
        out = check_numbers(subject, expected)
        done |= {"values", "gradients"} if gradients else {"values"}
        for name, law in LAWS.items():
            if name not in checks or case.dropout_p:
                continue
            if (again := law.other_way(subject, expected.call, out)) is not None:
                got, first = again[:, :, expected.rows], out[:, :, expected.rows].double()
                allowed = 2 * expected.tolerances["out"]  # each may err in its own direction
                require_close(name, law.broken, got, first, allowed, expected.queries)
                done.add(name)
        return done if expected.is_telling else done & {"mask"}


@lru_cache(maxsize=1)  # backends take a case in turn
def _expected(layer: Layer, case: Case, gradients: bool, is_backend: bool, dropout_seed: int) -> Expected:
    call = CallArguments.of(layer, case, is_backend=is_backend)
    return Expected(call, gradients=gradients, lse=is_backend, dropout_seed=dropout_seed)


def check_numbers(subject: Subject, expected: Expected) -> Tensor:
    """Raises `Difference` unless the subject's results are the expected ones. Returns its output."""
    call, case = expected.call, expected.call.case
    tensors, keywords = subject.tensors(call), subject.keywords(call)
    leaves = dict(zip(("dq", "dk", "dv"), tensors, strict=True))
    if "sink_logits" in keywords:
        leaves["dsink_logits"] = keywords["sink_logits"] = keywords["sink_logits"].clone()
    leaves |= {f"d:{name}": keywords["inputs"][name] for name in call.floating}
    if case.dropout_p:
        keywords["dropout_p"] = case.dropout_p
    for leaf in leaves.values():
        leaf.requires_grad_(expected.gradients)
    out, lse = subject.attend(call.layer, tensors, **keywords)
    require_like("the output", out, (*call.q.shape[:3], case.value_dim), call.q.dtype)
    _compare(expected, "out", out)
    if lse is not None:
        require_like("the log-sum-exp", lse, call.q.shape[:3], statistics_dtype(call.q.dtype))
        _compare(expected, "lse", lse)
    if expected.gradients:
        if not out.requires_grad:
            raise Difference(
                "gradients", "the output has no gradient; if that is meant, pass gradients=False"
            )
        grad_out = _on_all_rows(expected, expected.grad_out)
        outputs, grads = [out], [subject.place(call, grad_out, call.real_queries, 1)]
        if lse is not None:
            outputs, grads = (
                [out, lse],
                [*grads, _on_all_rows(expected, expected.grad_lse).to(subject.device)],
            )
        found = torch.autograd.grad(outputs, list(leaves.values()), grads, materialize_grads=True)
        for name, grad in zip(leaves, found, strict=True):
            _compare(expected, name, grad)
    return out.detach().cpu()


def _on_all_rows(expected: Expected, sampled: Tensor) -> Tensor:
    whole = sampled.new_zeros((*expected.call.q.shape[:3], *sampled.shape[3:]))
    whole[:, :, expected.rows] = sampled
    return whole


def _compare(expected: Expected, name: str, got: Tensor) -> None:
    queries = None
    if name in ("out", "lse", "dq"):
        got, queries = got.cpu()[:, :, expected.rows], expected.queries
    check = "gradients" if name.startswith("d") else "values"
    title = _TITLES.get(name, f"the gradient of input '{name[2:]}'")
    result, allowed = expected.results[name], expected.tolerances[name]
    require_close(check, f"{title} is wrong", got, result, allowed, queries, is_input=name not in _TITLES)


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Whatever modes the caller is in, and with its generators left as they were."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def _seed(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
