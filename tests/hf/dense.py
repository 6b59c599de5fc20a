"""A model's own eager attention under dense masks, with no part of attnspec.hf."""

import copy
import sys
from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch

from tools.families import tiny

_built = cache(tiny.build)


def stock(family):
    return copy.deepcopy(_built(family))


def ids(*shape):
    return torch.randint(10, 40, shape)


@contextmanager
def seeing(model, pairs):
    """`pairs(path, i, j)` says what the attention module at that path sees, within its own mask."""
    paths = {module: path for path, module in model.named_modules()}
    source = sys.modules[type(model).__module__]
    eager = source.eager_attention_forward

    def masked(module, q, k, v, attention_mask, *args, **kwargs):
        seen = pairs(paths[module], torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2]))
        bias = torch.where(seen, 0.0, -1e9)[None, None]
        return eager(
            module, q, k, v, bias if attention_mask is None else attention_mask + bias, *args, **kwargs
        )

    with mock.patch.object(source, "eager_attention_forward", masked):
        yield


def window(width):
    return lambda path, i, j: i - j < width
