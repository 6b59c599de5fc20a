"""`apply` runs a model on a few tokens first, so that one which cannot take a pattern is refused at once."""

from __future__ import annotations

import copy
import inspect
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.hf import discover, interface
from attnspec.hf.cache import CACHE_NAMES
from attnspec.hf.discover import CROSS, DECODER, ENCODER, Part
from attnspec.hf.families.registry import family_of
from attnspec.hf.loading import one_line, quietly
from attnspec.hf.samples import samples, with_padding
from attnspec.hf.step import NO_STEP, Mask, running
from attnspec.module import attention

_TOLERANCE = 1e-2  # of the largest value; a term that is left out gives far more, and rounding far less


def try_model(
    model: nn.Module, parts: Mapping[str, Part], patch: Callable[[], None], unpatch: Callable[[], Any]
) -> None:
    """Raises ValueError unless the model runs after `patch()`. Either way, it is left as it was."""
    if any(weight.is_meta or hasattr(weight, "device_mesh") for weight in model.parameters()):
        return  # its weights are elsewhere
    bodies = list(dict.fromkeys(part.body for part in parts.values()))
    callers = [*discover.models_around(model, *bodies), *(bodies if len(bodies) == 1 else ())]
    name = type(callers[0]).__name__

    def passes(check: Callable[[], bool], on_its_own: Callable[[], bool]) -> bool:
        """False if the model fails without a pattern too: then the arguments are at fault."""
        try:
            with _undone(model):
                patch()
                if not check():
                    raise ValueError("it reads its cached keys outside attention")
                return True
        except Exception as error:  # the model's own code may raise anything
            failure = error
        with suppress(Exception), _undone(model):
            unpatch()
            if on_its_own():
                refusals.append(failure)
        return False

    refusals: list[Exception] = []
    has_run = False
    for caller in callers:  # a head may need more than we can guess
        for arguments in samples(caller, parts):
            results = [
                passes(partial(_check_layers, caller, each, parts), partial(_runs, caller, each))
                for each in (arguments, *with_padding(caller, arguments))
            ]
            through_cache = partial(_cache_agrees, caller, arguments, parts)
            is_done = any(results) and not refusals and passes(through_cache, through_cache)
            if refusals:
                raise ValueError(f"{name} is not supported: {_cause(refusals[0])}") from refusals[0]
            if is_done:
                return
            has_run = has_run or any(results)
    if not has_run and discover.main_input(bodies[0]) != discover.TEXT:
        raise ValueError(f"{name} is not supported: its config does not say what input it takes")


def _cause(error: Exception) -> str:
    is_about_mask = isinstance(error, AttributeError | TypeError) and re.search(
        r"\b(Mask|Step)\b", str(error)
    )
    if is_about_mask:
        return "it computes with its masks outside attention"
    if str(error) == NO_STEP:
        return "it runs attention in two stacks of layers, which are no encoder and decoder"
    if type(error) is not ValueError:
        return f"its own code fails under a pattern ({one_line(error)})"
    return "it takes only a cache of its own class" if "PatternCache" in str(error) else one_line(error)


def _runs(caller: nn.Module, arguments: dict[str, Any]) -> bool:
    return caller(**arguments) is not None


@contextmanager
def _undone(model: nn.Module) -> Iterator[None]:
    """In eval mode. Modules get their classes, attributes and hooks back, and torch its seeds."""
    saved = [(module, type(module), vars(module).copy()) for module in model.modules()]
    containers = [
        (value, copy.copy(value))
        for _, _, attributes in saved
        for name, value in attributes.items()
        if isinstance(value, dict) and ("hooks" in name or name in ("_buffers", "_modules"))
    ]
    devices = {weight.device for weight in model.parameters() if weight.device.type != "cpu"}
    seeds = torch.random.fork_rng(list(devices), device_type=next((x.type for x in devices), "cuda"))
    try:
        with seeds, torch.no_grad(), quietly(), warnings.catch_warnings(action="ignore"):
            for module, _, _ in saved:
                module.training = False
            yield
    finally:
        running().observer = None
        for module, kind, attributes in saved:
            if type(module) is not kind:
                module.__class__ = kind
            vars(module).clear()
            vars(module).update(attributes)
        for container, contents in containers:
            container.clear()
            container.update(contents)


def _check_layers(caller: nn.Module, arguments: dict[str, Any], parts: Mapping[str, Part]) -> bool:
    rows = len(next(iter(arguments.values())))
    roles = {module: name for name, part in parts.items() for module in part.attention.values()}
    calls: Counter[nn.Module] = Counter()

    def observe(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, *keywords: Any) -> None:
        calls[module] += 1
        if len(q) != rows or (roles[module] != CROSS and q.shape[2] != k.shape[2]):
            raise ValueError("its layers cut their tokens into windows, pool them or add keys of their own")
        if roles[module] == ENCODER and isinstance(mask, Mask) and not interface.looks_ahead(mask.request):
            raise ValueError("its mask is causal, and its layers say that they are not")
        if "attention_mask" not in arguments:  # it is the same with one
            _compare_with_eager(module, q, k, v, *keywords)

    running().observer = observe
    caller(**arguments, **{"use_cache": False} if discover.mentions(caller, "use_cache") else {})
    running().observer = None
    for name, part in parts.items():
        may_rest = family_of(part.body.config.model_type).own_attention or (
            name == CROSS and ENCODER not in parts
        )
        if not may_rest and Counter(part.attention.values()) != Counter(
            {x: calls[x] for x in part.attention.values()}
        ):
            raise ValueError("its layers do not call attention once each")
    return True


def _compare_with_eager(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: dict[str, Any], others: dict[str, Any]
) -> None:
    """On random tensors: an untrained model's own would give even weights, whatever the scores."""
    eager = inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")
    q, k, v = (torch.randn(x[:1, :, :4].shape, device=x.device) for x in (q, k, v))
    q = q / ((scoring["scale"] or q.shape[3] ** -0.5) * q.shape[3] ** 0.5) * 3
    keywords = {"scaling": scoring["scale"], "softcap": scoring["softcap"], "s_aux": scoring["sink_logits"]}
    keywords = {
        name: x for name, x in (others | keywords).items() if x is not None and name != "position_bias"
    }
    try:
        expected = eager(module, q, k, v, None, **keywords)[0]
    except Exception:  # it has none, or one that needs its own shapes or dtype
        return
    ours = attention(q, k, v, "cross; global", backend="reference", **scoring | {"dropout_p": 0.0})
    if not _are_close(ours.transpose(1, 2), expected):
        raise ValueError("its eager attention computes more than a softmax of scaled and capped products")


def _cache_agrees(caller: Any, arguments: dict[str, Any], parts: Mapping[str, Part]) -> bool:
    """Whether the last token through a cache gives what one pass does. Only float32 and wider can tell."""
    parameters = inspect.signature(caller.forward).parameters
    name = next((name for name in CACHE_NAMES if name in parameters), None)
    if DECODER not in parts or name is None:
        return True
    text = "decoder_input_ids" if ENCODER in parts else "input_ids"
    arguments = arguments | {"return_dict": True}
    ids = arguments[text]
    whole = caller(**arguments, use_cache=False)
    cache = caller(**arguments | {text: ids[:, :-1]}, use_cache=True).get(name)
    if cache is None:
        if all(parts[DECODER].attends) or "attnspec_patch" not in vars(parts[DECODER].body):
            return True
        raise ValueError("its mixers keep their states outside the cache")
    last = caller(**arguments | {text: ids[:, -1:], name: cache}, use_cache=True)
    key = "logits" if "logits" in whole else "last_hidden_state"
    if key not in whole or whole[key].shape[:2] != ids.shape or parts[DECODER].body.dtype.itemsize < 4:
        return True
    return _are_close(last[key][:, -1], whole[key][:, -1])


def _are_close(got: Tensor, expected: Tensor) -> bool:
    largest = expected.abs().nan_to_num(posinf=0).max().item()
    return got.shape == expected.shape and torch.allclose(
        got, expected.to(got), 0, _TOLERANCE * largest, True
    )
