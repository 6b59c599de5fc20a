"""A tiny random transformer of each family: as it is, and under a dense mask."""

import copy
import re
from functools import cache, partial
from unittest import mock

import torch

import attnspec
from tests.diffusers.families import FAMILIES, HEIGHT, TEXT, WIDTH


@cache
def _built(family):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = FAMILIES[family].build()
        for weight in model.parameters():  # gates that start at 0 would hide the attention
            weight.normal_(std=weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5)
    return model.eval()


def stock(family):
    return copy.deepcopy(_built(family))


def arguments(family, text=TEXT):
    return FAMILIES[family].arguments(text) | {"return_dict": False}


def shape(family):
    return FAMILIES[family].frames, HEIGHT, HEIGHT if family == "dit" else WIDTH


def grid(family):
    return "bidirectional; grid t={}, y={}, x={}".format(*shape(family))


def masked(family, pattern, references=None, model=None):
    """The stock model, whose self-attention gets a dense mask. The pattern has its grid from position 0."""
    model, layers = model or stock(family), attnspec.parse(pattern)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    size = layers[0].grid.end + (FAMILIES[family].references if references is None else references)

    def attend(layer, query, key, value, attn_mask=None, **others):
        seen = torch.from_numpy(attnspec.mask(layer, query.shape[2], head=0))
        if FAMILIES[family].text == "first":
            order = [*range(size, len(seen)), *range(size)]
            seen = seen[order][:, order]
        if attn_mask is None or attn_mask.dtype == torch.bool:
            mask = seen if attn_mask is None else seen & attn_mask
        else:
            mask = torch.where(seen, attn_mask, -torch.inf)
        return sdpa(query, key, value, attn_mask=mask, **others)

    blocks = []
    for name, module in model.named_modules():
        if match := re.fullmatch(FAMILIES[family].modules, name):
            blocks = list(dict.fromkeys([*blocks, match[1]]))
            patch = mock.patch(
                "torch.nn.functional.scaled_dot_product_attention",
                partial(attend, layers[(len(blocks) - 1) % len(layers)]),
            )
            module.forward = patch(module.forward)
    return model
