"""Steps with a cache, each taken by the kernels and held to the reference on all the tokens so far."""

from unittest.mock import patch

import numpy as np
import torch
from torch.testing import assert_close

import attnspec
from attnspec.runtime.cache import layer
from tests.backends.triton.calls import DEVICE


class Steps:
    """`fixed` are the keywords and inputs of every call. With `latent`, V is a view of K."""

    def __init__(
        self,
        text,
        batch=1,
        heads=(2, 1),
        dims=(8, 8),
        dtype=torch.float32,
        latent=False,
        rollback=0,
        backend="triton",
        device=DEVICE,
        **fixed,
    ):
        self.layer, self.prefill = (attnspec.compile(text, backend=x)[0] for x in (backend, "blocksparse"))
        self.cache = attnspec.compile(text).new_cache(rollback=rollback)
        self.batch, self.heads, self.dims, self.dtype, self.device = batch, heads, dims, dtype, device
        self.fixed = {name: x.to(device) if torch.is_tensor(x) else x for name, x in fixed.items()}
        self.latent, self.history = latent, {}

    @property
    def store(self):
        return self.cache.states[0].store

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

    def prompt(self, count, **per_token):
        new = self.tokens(count, **per_token)
        self.call(self.prefill, new, cache=self.cache)
        self.remember(new)
        return self

    def step(self, count=1, **per_token):
        return self.take(self.tokens(count, **per_token))

    def take(self, new):
        self.cache.reserve(new["q"].shape[1])
        self.poison()
        with patch.object(layer, "Chunk", side_effect=AssertionError("the planner took the step")):
            got = self.call(self.layer, new, cache=self.cache)
        self.check(new, got)
        return got

    def check(self, new, got):
        self.remember(new)
        reference = lambda *qkv, **keywords: attnspec.reference(self.layer.layer, *qkv, **keywords)  # noqa: E731
        tolerance = max(4 * torch.finfo(self.dtype).eps, 2e-5)
        for mine, theirs in zip(got, self.call(reference, self.history | {"q": new["q"]}), strict=True):
            expected = torch.from_numpy(theirs).to(mine.dtype)
            assert mine.is_contiguous()
            assert_close(mine.cpu(), expected, atol=tolerance, rtol=tolerance, equal_nan=True)

    def remember(self, new):
        self.history = {name: torch.cat([self.history.get(name, x[:, :0]), x], 1) for name, x in new.items()}

    def reorder(self, rows):
        self.cache.reorder(rows)
        self.history, self.batch = {name: x[rows] for name, x in self.history.items()}, len(rows)

    def rollback(self, count):
        self.cache.rollback(count)
        self.history = {name: x[:, : x.shape[1] - count] for name, x in self.history.items()}

    def poison(self):
        """NaN, and fields far out of range, in each slot that no row lists."""
        contents = self.store.contents
        unlisted = np.ones(contents.pool.size, bool)
        unlisted[np.concatenate([tokens.slot for tokens in self.store.listed()])] = False
        unlisted = torch.from_numpy(unlisted).to(self.device)
        contents.tables.tokens[:, unlisted] = -(2**40)
        for slab, own in zip(contents.pool.slabs, unlisted.split(contents.pool.sizes.tolist()), strict=True):
            for x in slab.keys, slab.keys if slab.values is None else slab.values:
                x[:, own] = torch.nan
