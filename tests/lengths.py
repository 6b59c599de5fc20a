"""Makes short sequences take the ways that only long ones are worth."""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

from attnspec.compiler import decode, key_searches
from attnspec.compiler.planner import query_values
from attnspec.runtime import plans


@contextmanager
def as_if_long():
    limits = [(key_searches, "SCANNED", 16), (query_values, "PAIRS_PER_PASS", 1)]
    if covering := sys.modules.get("attnspec.backends.triton.covering"):
        limits.append((covering, "MAX_INTERVALS", 0))
    with ExitStack() as stack:
        for forget in plans.clear, decode.plan_step.cache_clear:
            forget()
            stack.callback(forget)
        for limit in limits:
            stack.enter_context(mock.patch.object(*limit))
        yield
