"""Attention over all pairs in float64, from a case's own description of its pattern and score."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from attnspec.backends.rules import dropout_keeps

_NO_SINK = -1e300  # -inf would give a row that sees nothing gradients of NaN


class Dense(NamedTuple):
    out: Tensor
    lse: Tensor
    seen: Tensor  # for each pair


def _number_tokens(real, ids):
    """Returns each token's document (-1 for padding), its position in it, and that document's length."""
    document = torch.full_like(ids, -1)
    position = torch.zeros_like(ids)
    length = torch.ones_like(ids)
    for row in range(len(ids)):
        real_slots = real[row].nonzero()[:, 0]
        _, counts = ids[row, real_slots].unique_consecutive(return_counts=True)
        for number, slots in enumerate(real_slots.split(counts.tolist())):
            document[row, slots] = number
            position[row, slots] = torch.arange(len(slots))
            length[row, slots] = len(slots)
    return document, position, length


def attend(case, tensors, real, ids, dropout_seed):
    """`tensors` has q, k, v, the inputs and any sink logits. `real` and `ids` are (batch, keys)."""
    q = tensors["q"]
    batch, heads, queries, dim = q.shape
    k, v = (tensors[name].repeat_interleave(heads // case.heads[1], 1) for name in "kv")

    def by_query(x):
        return x[:, None, -queries:, None]

    def by_key(x):
        return x[:, None, None, :]

    document, position, length = _number_tokens(real, ids)
    pairs = SimpleNamespace(
        **tensors | {"k": k},
        b=torch.arange(batch).view(-1, 1, 1, 1),
        h=torch.arange(heads).view(-1, 1, 1),
        i=by_query(position),
        j=by_key(position),
        n=by_query(length),
        qk=q @ k.mT * case.options.get("scale", dim**-0.5),
    )
    seen = case.sees(pairs) & (by_query(document) == by_key(document)) & by_query(real)
    if not case.pattern.startswith("bidirectional"):
        seen = seen & (pairs.j <= pairs.i)

    logits = torch.where(seen, case.score(pairs), -torch.inf)
    sinks = tensors["sink_logits"].view(-1, 1, 1) if case.sinks else q.new_tensor(_NO_SINK)
    lse = torch.cat([logits, sinks.expand(batch, heads, queries, 1)], 3).logsumexp(3)
    weights = (logits - lse[..., None]).exp()
    if p := case.options.get("dropout_p"):
        ordinals = by_query(real.cumsum(1) - 1)
        weights = weights * dropout_keeps(dropout_seed, p, pairs.b, pairs.h, ordinals, pairs.j) / (1 - p)
    return Dense(weights @ v, lse.masked_fill(lse <= _NO_SINK, -torch.inf), logits > -torch.inf)
