"""Steps with a cache, each taken by the kernels and held to the reference on all the tokens so far."""

from types import SimpleNamespace
from unittest.mock import patch

import attnspec
from attnspec.runtime.cache import layer
from tests.backends.triton.calls import DEVICE
from tests.runtime.cache.decoder import Decoder, poison, unlisted


class Steps(Decoder):
    """A `Decoder` whose prompts go to another backend, and whose steps must not go to the planner."""

    tolerance = 2e-5
    equal_nan = True

    def __init__(self, text, batch=1, heads=(2, 1), *more, backend="triton", device=DEVICE, **keywords):
        target = SimpleNamespace(backend=backend, device=device)
        super().__init__(target, text, batch, heads, *more, **keywords)
        self.prefill = attnspec.compile(text, backend="blocksparse")[0]

    @property
    def store(self):
        return self.cache.states[0].store

    def prompt(self, count, **per_token):
        new = self.tokens(count, **per_token)
        self.call(self.prefill, new, cache=self.cache)
        self.remember(new)
        return self

    def step(self, count=1, **per_token):
        return self.take(self.tokens(count, **per_token))

    def take(self, new):
        self.cache.reserve(new["q"].shape[1])
        poison(self.cache)
        self.store.contents.tables.tokens[:, unlisted(self.store)] = -(2**40)  # fields far out of range
        with patch.object(layer, "Chunk", side_effect=AssertionError("the planner took the step")):
            got = self.call(self.layer, new, cache=self.cache)
        self.check(new, got)
        return got

    def check(self, new, got):
        assert all(result.is_contiguous() for result in got)
        super().check(new, got)
