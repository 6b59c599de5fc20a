"""Driving a cache beside the reference, and looking inside it."""

from functools import partial

import numpy as np
import torch
from torch.testing import assert_close

import attnspec


def kept(cache, layer=0):
    """For each KV head, the positions of its keys, row after row."""
    store = cache.states[layer].store
    tables = zip(store.table_heads, store.listed(), strict=True)
    by_head = {head: tokens.position.tolist() for heads, tokens in tables for head in heads}
    return [by_head[head] for head in sorted(by_head)]


def slabs(cache, layer=0):
    return cache.states[layer].store.contents.pool.slabs


def unlisted(store):
    """Whether each slot of the pool is one that no row lists."""
    flags = np.ones(store.contents.pool.size, bool)
    flags[np.concatenate([tokens.slot for tokens in store.listed()])] = False
    return torch.from_numpy(flags).to(store.device)


def poison(cache):
    """NaN in every slot that no row lists."""
    for state in cache.states.values():
        pool = state.store.contents.pool
        for slab, is_free in zip(pool.slabs, unlisted(state.store).split(pool.sizes.tolist()), strict=True):
            for x in slab.keys, slab.keys if slab.values is None else slab.values:
                x[:, is_free] = torch.nan if x.is_floating_point() else 255  # packed, that is NaN too


class Decoder:
    """Feeds a cache, and holds each result to the reference on all the tokens so far.

    `target` has a backend and a device. `fixed` are the keywords and inputs of every call. With `latent`, V
    is a view of K.
    """

    tolerance = 1e-5
    equal_nan = False

    def __init__(
        self,
        target,
        text,
        batch=1,
        heads=(4, 2),
        dims=(8, 8),
        dtype=torch.float32,
        latent=False,
        rollback=0,
        **fixed,
    ):
        stack = attnspec.compile(text, backend=target.backend)
        self.layer, self.cache = stack[0], stack.new_cache(rollback=rollback)
        self.batch, self.heads, self.dims, self.dtype, self.device = batch, heads, dims, dtype, target.device
        self.fixed = {name: x.to(self.device) if torch.is_tensor(x) else x for name, x in fixed.items()}
        self.latent, self.history = latent, {}

    def feed(self, count, **per_token):
        new = self.tokens(count, **per_token)
        self.check(new, self.call(self.layer, new, cache=self.cache))
        poison(self.cache)

    def reorder(self, rows):
        self.cache.reorder(torch.tensor(rows))
        self.history, self.batch = {name: x[rows] for name, x in self.history.items()}, len(rows)
        poison(self.cache)

    def rollback(self, count):
        self.cache.rollback(count)
        self.history = {name: x[:, : x.shape[1] - count] for name, x in self.history.items()}
        poison(self.cache)

    def tokens(self, count, **per_token):
        """Each array is (batch, count, ...)."""
        sizes = (self.heads[0], self.dims[0]), (self.heads[1], self.dims[0]), (self.heads[1], self.dims[1])
        new = {
            name: torch.randn(self.batch, count, *size).to(self.dtype)
            for name, size in zip("qkv", sizes, strict=True)
        }
        new |= {name: torch.as_tensor(x) for name, x in per_token.items()}
        return {name: x.to(self.device) for name, x in new.items()}

    def call(self, attend, arrays, **more):
        given = arrays | self.fixed
        q, k, v = (given.pop(name).transpose(1, 2) for name in "qkv")
        inputs = {name: given.pop(name) for name in self.layer.pattern.inputs}
        v = k[..., : self.dims[1]] if self.latent else v
        return attend(q, k, v, inputs=inputs, return_lse=True, **given, **more)

    def check(self, new, got):
        self.remember(new)
        expected = self.call(partial(attnspec.reference, self.layer.layer), self.history | {"q": new["q"]})
        tolerance = max(4 * torch.finfo(self.dtype).eps, self.tolerance)
        for mine, theirs in zip(got, expected, strict=True):
            theirs = torch.from_numpy(theirs).to(mine.dtype)
            assert_close(mine.cpu(), theirs, atol=tolerance, rtol=tolerance, equal_nan=self.equal_nan)

    def remember(self, new):
        self.history = {name: torch.cat([self.history.get(name, x[:, :0]), x], 1) for name, x in new.items()}
