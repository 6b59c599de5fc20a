"""After any exception a cache is as it was, or it refuses further use."""

import copy
import itertools
import sys

import pytest
import torch
from torch.testing import assert_close

import attnspec

WATCHED = ("attnspec/runtime/cache/", "attnspec/blocks/")


def interrupted(function, line):
    """Whether a KeyboardInterrupt at that line of the cache's code came before `function` was done."""
    count = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(count) == line:
            raise KeyboardInterrupt
        return trace if any(folder in frame.f_code.co_filename for folder in WATCHED) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def holds_wherever_interrupted(cache, action, then, stride=1):
    """Doing `action` again, and `then`, gives what one try does or is refused. Both must happen."""
    once = copy.deepcopy(cache)
    expected, outcomes = (action(once), then(once)), set()
    for line in itertools.count(0, stride):
        mine = copy.deepcopy(cache)
        if not interrupted(lambda: action(mine), line):  # noqa: B023
            break
        try:
            assert_close((action(mine), then(mine)), expected)
            outcomes.add("right")
        except ValueError as error:
            assert "start a new cache" in str(error)
            outcomes.add("refused")
    assert outcomes == {"right", "refused"}


def step(stack, x, cache):
    return [layer(x, x, x, cache=cache) for layer in stack]


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("count", [1, 70])
def test_an_interrupted_call(layers, count):
    stack, x = attnspec.compile("local(64)", layers=layers), torch.randn(2, 1, 150, 4)
    step(stack, x[:, :, :70], cache := stack.new_cache())
    holds_wherever_interrupted(
        cache,
        lambda cache: step(stack, x[:, :, 70 : 70 + count], cache),
        lambda cache: step(stack, x[:, :, -1:], cache),
        stride=2 * layers - 1,
    )


@pytest.mark.parametrize("action", [lambda cache: cache.rollback(2), lambda cache: cache.reorder([1, 0])])
def test_an_interrupted_reorder_or_rollback(action):
    stack, x = attnspec.compile("local(4) x2"), torch.randn(2, 1, 9, 4)
    step(stack, x, cache := stack.new_cache(rollback=4))
    once = copy.deepcopy(cache)
    action(once)
    for line in itertools.count():
        mine = copy.deepcopy(cache)
        if not interrupted(lambda: action(mine), line):  # noqa: B023
            break
        if mine.failure is None:
            assert_close(step(stack, x, mine), step(stack, x, copy.deepcopy(cache)))
        else:
            with pytest.raises(ValueError, match="half changed"):
                step(stack, x, mine)
    assert line > 8


@torch.no_grad()
def test_an_interrupted_model():
    pytest.importorskip("transformers")  # for the Mamba layer
    model, hidden = attnspec.build("mamba; local(4)", 8, 2), torch.randn(1, 8, 8)
    model(hidden[:, :6], cache=(cache := model.new_cache()))
    holds_wherever_interrupted(
        cache,
        lambda cache: model(hidden[:, 6:7], cache=cache),
        lambda cache: model(hidden[:, 7:], cache=cache),
        7,
    )


@pytest.mark.parametrize("earlier", [0, 5])
def test_a_step_in_which_a_layer_raised_goes_on_from_that_layer_only(earlier):
    stack, x = attnspec.compile("local(4); global"), torch.randn(1, 1, 9, 4)
    cache, new = stack.new_cache(rollback=1), x[:, :, earlier:]
    if earlier:
        step(stack, x[:, :, :earlier], cache)
    stack[0](new, new, new, cache=cache)
    with pytest.raises(ValueError, match="finite"):
        stack[1](new, new, new, scale=torch.nan, cache=cache)
    for redo in (lambda: stack[0](new, new, new, cache=cache), lambda: cache.rollback(1)):
        with pytest.raises(ValueError, match="layer 1 has not taken the last step"):
            redo()
    assert_close(stack[1](new, new, new, cache=cache), stack[1](x, x, x)[:, :, earlier:])


def test_a_first_step_that_failed_between_layers_is_not_done_twice():
    stack, x = attnspec.compile("global x2"), torch.randn(1, 1, 9, 4)
    stack[0](x, x, x, cache=(cache := stack.new_cache()))
    with pytest.raises(ValueError, match="layer 1 got tokens 0 to 9, but the last step brought 9 to 18"):
        step(stack, x, cache)


def test_documents_may_start_after_calls_that_had_no_ids():
    stack, x = attnspec.compile("global"), torch.randn(1, 1, 9, 4)
    step(stack, x[:, :, :5], cache := stack.new_cache())
    ids = torch.arange(9)[None] // 7
    got = stack[0](*[x[:, :, 5:]] * 3, document_ids=ids[:, 5:], cache=cache)
    assert_close(got, stack[0](x, x, x, document_ids=ids)[:, :, 5:])
