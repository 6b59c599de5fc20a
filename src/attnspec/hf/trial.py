"""`apply` runs a model on a few tokens first, so that one which cannot take a pattern is refused at once.

The model runs under `global` layers, with and without a mask and through a cache. Its inputs are guessed
from its config, so a failure counts against it only if the same call works without a pattern.

`discover.py` defines a **body**, a stack of layers without a head, and a **part**, its self-attention or its
cross-attention. A **caller** is a model through which we run them, such as one with a head.
"""

from __future__ import annotations

import copy
import inspect
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from attnspec.extras import one_line
from attnspec.hf import discover
from attnspec.hf.attention import NO_STEP, OBSERVER, Mask, looks_ahead
from attnspec.hf.context import Arguments
from attnspec.hf.discover import CROSS, DECODER, ENCODER, TEXT, Part
from attnspec.hf.families.registry import family_of
from attnspec.hf.kv_cache import CACHE_NAMES
from attnspec.hf.loading import quietly
from attnspec.module import attention

_TOKENS = 4
_TOLERANCE = 1e-2  # of the largest value; a term that is left out gives far more, and rounding far less


def try_model(
    model: nn.Module, parts: Mapping[str, Part], patch: Callable[[], None], unpatch: Callable[[], object]
) -> None:
    """Raises ValueError unless the model runs after `patch()`. Either way, it is left as it was."""
    lacks_weights = any(weight.is_meta or hasattr(weight, "device_mesh") for weight in model.parameters())
    if lacks_weights or any(part.elsewhere for part in parts.values()):
        return  # it cannot run here: weights are absent or sharded, or layers lie in another process
    bodies = list(dict.fromkeys(part.body for part in parts.values()))
    callers = discover.models_around(model, *bodies)
    if len(bodies) == 1:
        callers += bodies  # a head may need more than we can guess
    name = type(callers[0]).__name__

    def run_check(check: Callable[[], bool], without_pattern: Callable[[], bool]) -> bool:
        """Raises if only the patterned model fails. Returns False if both do: the arguments are at fault."""
        try:
            with _undone(model):
                patch()
                if not check():
                    raise ValueError("it reads its cached keys outside attention")
                return True
        except Exception as error:  # the model's own code may raise anything
            failure = error
        works_otherwise = False
        with suppress(Exception), _undone(model):
            unpatch()
            works_otherwise = without_pattern()
        if works_otherwise:
            raise ValueError(f"{name} is not supported: {_cause(failure)}") from failure
        return False

    has_run = False
    for caller in callers:
        for arguments in _sample_arguments(caller, parts):
            results = [
                run_check(partial(_check_layers, caller, variant, parts), partial(_runs, caller, variant))
                for variant in _with_and_without_mask(caller, arguments)
            ]
            if any(results):
                has_run = True
                cache_agrees = partial(_cache_agrees, caller, arguments, parts)
                if run_check(cache_agrees, cache_agrees):
                    return
    if not has_run and discover.main_input(bodies[0]) != TEXT:
        raise ValueError(f"{name} is not supported: its config does not say what input it takes")


def _sample_arguments(caller: nn.Module, parts: Mapping[str, Part]) -> Iterator[Arguments]:
    """Yields guesses at small arguments for a model around the parts."""
    body = next(iter(parts.values())).body
    name = discover.main_input(body)
    if name is None or not discover.argument_named(caller, name):
        return
    ids = torch.arange(3, 3 + _TOKENS, device=body.device)[None]
    decoder_ids = ids if ENCODER in parts and DECODER in parts else None
    yield from discover.sample_inputs(name, body.config, ids, decoder_ids, body.dtype, body.device)


def _with_and_without_mask(caller: nn.Module, arguments: Arguments) -> Iterator[Arguments]:
    """Yields the arguments, and a text's again with padding: some models make a mask only if they get one."""
    yield arguments
    if TEXT in arguments and discover.argument_named(caller, "attention_mask"):
        mask = torch.ones_like(arguments[TEXT])
        mask[:, -1] = 0
        yield arguments | {"attention_mask": mask}


def _cause(error: Exception) -> str:
    """Returns what a failure under the pattern says of the model."""
    if isinstance(error, AttributeError | TypeError) and re.search(r"\b(Mask|Step)\b", str(error)):
        return "it computes with its masks outside attention"
    if str(error) == NO_STEP:
        return "it runs attention in two stacks of layers, which are no encoder and decoder"
    if type(error) is not ValueError:
        return f"its own code fails under a pattern ({one_line(error)})"
    return "it takes only a cache of its own class" if "PatternCache" in str(error) else one_line(error)


def _runs(caller: nn.Module, arguments: Arguments) -> bool:
    return caller(**arguments) is not None


@contextmanager
def _undone(model: nn.Module) -> Iterator[None]:
    """Runs the block in eval mode, then restores modules' classes, attributes and hooks, and the seeds."""
    saved = [(module, type(module), vars(module).copy()) for module in model.modules()]
    # These dicts are changed in place, so their contents are saved too.
    containers = [
        (value, copy.copy(value))
        for _, _, attributes in saved
        for name, value in attributes.items()
        if isinstance(value, dict) and ("hooks" in name or name in ("_buffers", "_modules"))
    ]
    devices = {weight.device for weight in model.parameters() if weight.device.type != "cpu"}
    seeds = torch.random.fork_rng(
        list(devices), device_type=next((device.type for device in devices), "cuda")
    )
    try:
        with seeds, torch.no_grad(), quietly(), warnings.catch_warnings(action="ignore"):
            for module, _, _ in saved:
                module.training = False
            yield
    finally:
        for module, module_class, attributes in saved:
            if type(module) is not module_class:
                module.__class__ = module_class
            vars(module).clear()
            vars(module).update(attributes)
        for container, contents in containers:
            container.clear()
            container.update(contents)


def _check_layers(caller: nn.Module, arguments: Arguments, parts: Mapping[str, Part]) -> bool:
    """Calls the model. Returns True if each layer asks once for plain attention on all tokens, or raises."""
    rows = len(next(iter(arguments.values())))
    part_of = {module: name for name, part in parts.items() for module in part.attention.values()}
    calls: Counter[nn.Module] = Counter()

    def observe(
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: object,
        scoring: Arguments,
        keywords: Arguments,
    ) -> None:
        calls[module] += 1
        if len(q) != rows or (part_of[module] != CROSS and q.shape[2] != k.shape[2]):
            raise ValueError("its layers cut their tokens into windows, pool them or add keys of their own")
        if part_of[module] == ENCODER and isinstance(mask, Mask) and not looks_ahead(mask.request):
            raise ValueError("its mask is causal, and its layers say that they are not")
        if "attention_mask" not in arguments:  # it is the same with one
            _compare_with_eager(module, q, k, v, scoring, keywords)

    for module in part_of:
        vars(module)[OBSERVER] = observe  # until `_undone` ends
    no_cache = {"use_cache": False} if discover.mentions(caller, "use_cache") else {}
    caller(**arguments, **no_cache)
    for name, part in parts.items():
        has_no_encoder_states = name == CROSS and ENCODER not in parts
        if family_of(part.body.config.model_type).own_attention or has_no_encoder_states:
            continue
        expected = Counter(part.attention.values())  # a module that layers share is called for each
        if any(calls[module] != count for module, count in expected.items()):
            raise ValueError("its layers do not call attention once each")
    return True


def _compare_with_eager(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Arguments, keywords: Arguments
) -> None:
    """Raises unless our attention gives what the family's eager function does, for tensors of these sizes."""
    eager = inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")
    # An untrained model's own tensors would give even weights, whatever the scores. These spread by about 3.
    q, k, v = (torch.randn(x[:1, :, :4].shape, device=x.device) for x in (q, k, v))
    q = q / ((scoring["scale"] or q.shape[3] ** -0.5) * q.shape[3] ** 0.5) * 3
    options = keywords | {
        "scaling": scoring["scale"],
        "softcap": scoring["softcap"],
        "s_aux": scoring["sink_logits"],
    }
    options = {
        name: value for name, value in options.items() if value is not None and name != "position_bias"
    }
    try:
        expected = eager(module, q, k, v, None, **options)[0]
    except Exception:  # it has none, or one that needs its own shapes or dtype
        return
    without_dropout: Arguments = scoring | {"dropout_p": 0.0}
    ours = attention(q, k, v, "cross; global", backend="reference", **without_dropout)
    if not _are_close(ours.transpose(1, 2), expected):
        raise ValueError("its eager attention computes more than a softmax of scaled and capped products")


def _cache_agrees(caller: PreTrainedModel, arguments: Arguments, parts: Mapping[str, Part]) -> bool:
    """Returns whether the last token through a cache gives what one pass does, as far as can be told."""
    cache_name = discover.argument_named(caller, *CACHE_NAMES)
    if DECODER not in parts or cache_name is None:
        return True
    decoder = parts[DECODER]
    ids_name = "decoder_input_ids" if ENCODER in parts else TEXT
    arguments = arguments | {"return_dict": True}
    ids = arguments[ids_name]
    whole = caller(**arguments, use_cache=False)
    cache = caller(**arguments | {ids_name: ids[:, :-1]}, use_cache=True).get(cache_name)
    if cache is None:
        if len(decoder.attention) == decoder.depth or "attnspec_patch" not in vars(decoder.body):
            return True
        raise ValueError("its mixers keep their states outside the cache")
    last = caller(**arguments | {ids_name: ids[:, -1:], cache_name: cache}, use_cache=True)
    key = "logits" if "logits" in whole else "last_hidden_state"
    rounds_too_much = decoder.body.dtype.itemsize < 4
    if key not in whole or whole[key].shape[:2] != ids.shape or rounds_too_much:
        return True
    return _are_close(last[key][:, -1], whole[key][:, -1])


def _are_close(got: Tensor, expected: Tensor) -> bool:
    if got.shape != expected.shape:
        return False
    largest = expected.abs().nan_to_num(posinf=0).max().item()
    return torch.allclose(got, expected.to(got), rtol=0, atol=_TOLERANCE * largest, equal_nan=True)
