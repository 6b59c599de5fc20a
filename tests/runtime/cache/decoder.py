"""Driving a cache beside the reference, and looking inside it."""

import numpy as np
import torch
from torch.testing import assert_close

import attnspec
from attnspec.compiler.inputs import Use


def kept(cache, layer=0):
    """For each KV head, the positions of its keys, row after row."""
    store = cache.states[layer].store
    tables = zip(store.table_heads, store.listed(), strict=True)
    by_head = {head: tokens.position.tolist() for heads, tokens in tables for head in heads}
    return [by_head[head] for head in sorted(by_head)]


def slabs(cache, layer=0):
    return cache.states[layer].store.contents.pool.slabs


def poison(cache):
    """NaN in every slot that no row lists."""
    for state in cache.states.values():
        pool, is_free = state.store.contents.pool, np.ones(state.store.contents.pool.size, bool)
        for tokens in state.store.listed():
            is_free[tokens.slot] = False
        for slab, start, size in zip(pool.slabs, pool.starts, pool.sizes, strict=True):
            for x in (slab.keys, slab.values)[: 1 + (slab.values is not None)]:
                x[:, torch.from_numpy(is_free[start : start + size])] = torch.nan


class Decoder:
    """Feeds a cache, and holds each result to the reference on the whole history."""

    def __init__(self, target, text, batch=1, rollback=0, dims=(8, 8), dtype=torch.float32, **fixed):
        self.stack = attnspec.compile(text, backend=target.backend)
        self.cache = self.stack.new_cache(rollback=rollback)
        self.target, self.batch, self.dims, self.dtype, self.fixed = target, batch, dims, dtype, fixed
        self.history = {}

    def feed(self, count, **per_token):
        sizes = {"q": (4, self.dims[0]), "k": (2, self.dims[0]), "v": (2, self.dims[1])}
        new = {name: torch.randn(self.batch, count, *size).to(self.dtype) for name, size in sizes.items()}
        new |= {name: torch.as_tensor(x) for name, x in per_token.items()}
        history = {name: torch.cat([self.history.get(name, x[:, :0]), x], 1) for name, x in new.items()}
        tensors, keywords = self._call(new)
        got = self.stack[0](*tensors, **keywords, cache=self.cache, return_lse=True)
        self.history = history
        tensors, keywords = self._call(history | {"q": new["q"]})
        expected = attnspec.reference(self.stack[0].layer, *tensors, **keywords, return_lse=True)
        for mine, theirs in zip(got, expected, strict=True):
            assert_close(mine.cpu(), torch.from_numpy(theirs).to(mine.dtype), **self._tolerance())
        poison(self.cache)

    def reorder(self, rows):
        self.cache.reorder(torch.tensor(rows))
        self.history, self.batch = {name: x[rows] for name, x in self.history.items()}, len(rows)
        poison(self.cache)

    def rollback(self, count):
        self.cache.rollback(count)
        self.history = {name: x[:, : x.shape[1] - count] for name, x in self.history.items()}
        poison(self.cache)

    def _tolerance(self):
        return dict.fromkeys(("atol", "rtol"), max(4 * torch.finfo(self.dtype).eps, 1e-5))

    def _call(self, arrays):
        on_device = {name: x.to(self.target.device) for name, x in (arrays | self.fixed).items()}
        tensors = [on_device.pop(name).transpose(1, 2) for name in "qkv"]
        return tensors, {
            "inputs": {name: on_device.pop(name) for name in self.stack[0].layer.inputs_for(Use.PATTERN)}
        } | on_device
