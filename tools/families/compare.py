"""One family under `attnspec.hf.apply(model)`, against its own eager attention."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from unittest import mock

import torch
import transformers as tf

import attnspec.hf
from attnspec.hf import discover
from attnspec.hf.kv_cache import CACHE_NAMES
from attnspec.module import Attention
from tools.families import arguments, tiny

EQUAL, REFUSED, DIFFERENT, FAILING, NOT_RUN = "equal", "refused", "different", "failing", "not run"
OUTCOMES = (EQUAL, REFUSED, DIFFERENT, FAILING, NOT_RUN)
TOLERANCE = 2e-4  # of the largest value
NEW_TOKENS = 8  # more than a window
_PROMPT = 9
_SEQUENCES = arguments.PLAIN_TOKENS.start + torch.tensor(
    [[*range(_PROMPT), *range(n, n + 8)] for n in range(3)]
)


@dataclass(frozen=True)
class Result:
    family: str
    outcome: str
    detail: str  # what was compared, or what went wrong


@torch.no_grad()
def compare(family):
    """The result, and the exception behind it, if any."""
    with warnings.catch_warnings(action="ignore"):
        outcome, detail, *error = _compare(family)
    return Result(family, outcome, detail), next(iter(error), None)


def _compare(family):
    try:
        model = tiny.build(family)
        what, given, expected = _first_that_runs(model)
    except Exception as error:
        return NOT_RUN, _line(error), error
    runs = {"forward": (_forward, expected)}
    if model.can_generate():
        try:
            runs["generate"] = _generate, _generate(model, given)
            what += ", generation"
        except Exception:
            pass  # the stock model cannot, as with a CTC head
    on_paths = None
    if "generate" in runs and "input_ids" in given and not model.config.is_encoder_decoder:
        with suppress(Exception):  # the stock model may need more than text
            on_paths = [model(ids[None]).logits[0] for ids in _SEQUENCES]
    try:
        attnspec.hf.apply(model)
    except ValueError as error:
        if _distance(_forward(model, given), expected) != 0:
            return FAILING, f"`apply` raised, and changed the model: {error}", error
        return REFUSED, _line(error).removeprefix("ValueError: "), error
    except Exception as error:
        return FAILING, f"apply: {_line(error)}", error
    note = ""
    for name, (run, expected) in runs.items():
        try:
            got = run(model, given)
            if not (distance := _distance(got, expected)) <= TOLERANCE:
                if (other := _other_stock_run(family, run, given, got)) is None:
                    return DIFFERENT, f"{name} on {what}: off by {distance:.1e}"
                note, expected = other
            with _attention_gone_wrong() as calls:
                distance = _distance(run(model, given), expected)
        except Exception as error:
            return FAILING, f"{name} on {what}: {_line(error)}", error
        if not calls.called:
            return FAILING, f"{name} on {what}: attnspec's attention never ran"
        if distance <= TOLERANCE:
            return NOT_RUN, f"{name} on {what} does not notice wrong scores"
    try:
        if on_paths and not (distance := _distance_on_tree(model, on_paths)) <= TOLERANCE:
            return DIFFERENT, f"on a tree: off by {distance:.1e}"
    except Exception as error:
        if "got parents, but" not in str(error):  # a model may refuse trees
            return FAILING, f"on a tree: {_line(error)}", error
    return EQUAL, what + note


def _distance_on_tree(model, on_paths):
    """How far a tree is from its paths alone: whole, as drafts, and on a token after one is kept."""
    tree = attnspec.prefix_tree(_SEQUENCES)
    logits = model(tree.input_ids, parents=tree.parents).logits[0]
    got = [logits[path] for path in tree.paths]
    cache_name = discover.argument_named(model, *CACHE_NAMES)
    if cache_name is None:
        return _distance(got, on_paths)
    for module in model.modules():  # Qwen-VL still has those of the images that it last saw
        if hasattr(module, "rope_deltas"):
            module.rope_deltas = None
    cache = attnspec.hf.new_cache(model)
    with_cache = {cache_name: cache}
    model(tree.input_ids[:, :_PROMPT], **with_cache)
    drafts = attnspec.prefix_tree(_SEQUENCES[:, _PROMPT:-1])
    logits = model(drafts.input_ids, parents=drafts.parents, **with_cache).logits[0]
    cache.keep(drafts.paths[-1][None])
    got += logits[drafts.paths[-1]], model(_SEQUENCES[-1:, -1:], **with_cache).logits[0]
    return _distance(got, [*on_paths, on_paths[-1][_PROMPT:-1], on_paths[-1][-1:]])


def _other_stock_run(family, run, given, got):
    """Where the stock model disagrees with itself, we may equal its other result: a note, and that result.

    A stock cache may slide where the mask does not. Eager attention lets padding see every token, and a
    recurrent layer may carry that into the text; `sdpa` gives padding zeros, as attnspec does.
    """
    model = tiny.build(family)
    if run is _generate and _distance(got, uncached := run(model, given, use_cache=False)) <= TOLERANCE:
        return "; against no cache, as the stock cache differs from that", uncached
    if model._supports_sdpa:
        model.set_attn_implementation("sdpa")
        if _distance(got, fused := run(model, given)) <= TOLERANCE:
            return "; against `sdpa`, as eager attention differs from that", fused
    return None


def _attention_gone_wrong():
    """Scores that are a tenth too large. A comparison that passes with these shows nothing."""
    forward = Attention.forward

    def wrong(self, q, *others, **keywords):
        return forward(self, 1.1 * q, *others, **keywords)

    return mock.patch.object(Attention, "forward", autospec=True, side_effect=wrong)


def _first_that_runs(model):
    errors = []
    for what, given in arguments.guesses(model):
        try:
            expected = _forward(model, given)
            if not all(each.isfinite().all() for each in expected):
                raise ValueError("the stock model's output is not finite")
            return what, given, expected
        except Exception as error:
            errors.append(error)
    raise errors[-1] if errors else ValueError(f"no guess for `{model.main_input_name}`")


def _forward(model, given):
    """The floating outputs, without the rows of padding, which mean nothing."""
    torch.manual_seed(0)  # some models draw numbers even in eval mode
    output = model(**_copies(given))
    if isinstance(output, tf.utils.ModelOutput) and "logits" in output:
        output = [output.logits]
    found = [_real_rows(each, model, given) for each in _tensors(output) if each.is_floating_point()]
    if not found:
        raise ValueError("the model returns no floating tensor")
    return found


def _copies(given):
    return {name: value.clone() for name, value in given.items()}  # some models write into their inputs


def _tensors(output):
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, dict | list | tuple):
        for each in output.values() if isinstance(output, dict) else output:
            yield from _tensors(each)


def _real_rows(output, model, given):
    mask = given.get("attention_mask")
    if mask is None or output.ndim < 3 or len(output) != len(mask):
        return output
    if output.shape[1] == mask.shape[1]:
        return output[mask.bool()]
    if "decoder_input_ids" in given and output.shape[1] == arguments.DECODER_LENGTH:
        return output
    if "input_ids" in given:  # images, or a prefix before the text
        extra = output.shape[1] - mask.shape[1]
        return output if extra < 0 else output[torch.nn.functional.pad(mask, (extra, 0), value=1).bool()]
    frames = int(mask[1].float().mean() * output.shape[1]) - 1  # audio is downsampled
    return torch.cat([output[0], output[1, :frames]])


def _generate(model, given, use_cache=True):
    torch.manual_seed(0)
    # Whisper's own `generate` cuts audio into segments, and returns no logits.
    generate = tf.GenerationMixin.generate if model.config.is_encoder_decoder else type(model).generate
    output = generate(
        model,
        **{name: value for name, value in _copies(given).items() if name != "decoder_input_ids"},
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        num_beams=1,
        decoder_start_token_id=1,
        use_cache=use_cache,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return [torch.stack(output.logits)]


def _distance(got, expected):
    """The largest difference, as a share of its tensor's largest value. NaN if there is one."""
    if [each.shape for each in got] != [each.shape for each in expected]:
        return float("inf")
    shares = []
    for ours, theirs in zip(got, expected, strict=True):
        if theirs.numel():
            largest = theirs.abs().where(theirs.abs() < 1e30, 0).max()  # a head may mask tokens out
            shares.append((ours - theirs).where(ours != theirs, 0).abs().max() / largest.clamp(min=1e-30))
    return torch.stack(shares).max().item()


def _line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
