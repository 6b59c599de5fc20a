"""One layer of a sharded stack: it checks a call, and has the ranks agree on it before any key moves."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from attnspec import op
from attnspec.compiler.batch import link_table, read_batch
from attnspec.compiler.layout import Layer
from attnspec.module import Attention
from attnspec.runtime import dispatch
from attnspec.runtime.call import read_call
from attnspec.sharding.exchange import Exchange, Job
from attnspec.sharding.schedule import Schedule, make_schedule
from attnspec.sharding.sequence import SharedSequence, as_array, describe


class ShardedAttention(nn.Module):
    def __init__(self, attention: Attention, sequence: SharedSequence) -> None:
        super().__init__()
        self.attention = attention
        self.sequence = sequence

    @property
    def layer(self) -> Layer:
        return self.attention.layer

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
        """As `Attention.forward`, on this rank's tokens and with no cache.

        `attention_mask`, `document_ids` and per-token inputs cover this rank's tokens, or all of them.
        """
        if torch.compiler.is_compiling():
            from attnspec.runtime.tracing import outside_graph

            return outside_graph(lambda: self._attend(q, k, v, **keywords))
        return self._attend(q, k, v, **keywords)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        return_lse: bool = False,
        cache: None = None,
        **keywords: Any,
    ) -> Any:
        layer, sequence, team = self.layer, self.sequence, self.sequence.team
        with team.agreement(f"layer {layer.number}") as vote:
            if cache is not None:
                raise ValueError("a context-parallel layer takes no cache: decode with the stack itself")
            call = read_call(self.attention, q, k, v, **keywords)
            q, k, v, sinks, dropout_p = *call[:3], call.sink_logits, call.dropout_p
            self._check_share(q, k)
            backend = dispatch.choose_backend(call.backend, q)
            scoring = op.make_scoring(
                dispatch.pattern_of(self.attention.text, layer.number),
                q,
                None if sinks is None else sinks.detach(),
                call.scale,
                call.softcap,
                dropout_p,
                op.draw_seed(q.device) if dropout_p else None,
            )
            vote.seed = 0 if scoring.seed is None else int(scoring.seed)
            tracked = any(x is not None and x.requires_grad for x in (q, k, v, sinks))
            sizes = (*q.shape[:2], *k.shape[1::2], v.shape[3])
            vote.facts |= {
                "the pattern": self.attention.text,
                "(batch, heads, KV heads, head size, value size)": sizes,
                "the tensors' type": f"{q.dtype} on {q.device.type}",
                "(scale, softcap, dropout_p)": (scoring.scale, scoring.softcap, dropout_p),
                "whether there are sink logits": sinks is not None,
                "whether gradients are needed": tracked and torch.is_grad_enabled(),
            }
            given = dict(call.inputs)
            tables = {
                name: link_table(name, as_array(given.pop(name)), *q.shape[:2])
                for name in sorted(layer.table_inputs)
            }
            per_token = {"attention_mask": call.attention_mask, "document_ids": call.document_ids}
            per_token |= {f"input '{name}'": as_array(value) for name, value in given.items()}
            arrays = sequence.declare(vote, len(q), per_token)
            vote.facts |= {f"input '{name}'": describe(table) for name, table in tables.items()}

        def make() -> Schedule:
            whole = sequence.completed(arrays)
            batch = read_batch(  # every rank has the same arguments by now, so all raise or none does
                layer,
                sequence.assignment.n,
                heads=q.shape[1],
                batch_size=len(q),
                attention_mask=whole.get("attention_mask"),
                document_ids=whole.get("document_ids"),
                inputs=tables | {name: whole[f"input '{name}'"] for name in given},
            )
            return make_schedule(team, sequence.assignment, layer, batch, k)

        described = (vote.facts[name] for name in (*per_token, *(f"input '{name}'" for name in tables)))
        variant = (*sizes[:3], q.device.type, vote.contents, *described)
        schedule = sequence.schedule((self.attention.text, layer.uses_random and layer.number), variant, make)
        if scoring.seed is not None:
            scoring.seed.fill_(vote.first_seed)
        job = Job(team, schedule, backend, scoring, f"layer {layer.number}, call {sequence.count_call()}")
        out, lse = Exchange.apply(job, q, k, v, sinks)
        return (out, lse) if return_lse else out

    def _check_share(self, q: Tensor, k: Tensor) -> None:
        share = len(self.sequence.positions)
        if q.shape[2] != share or k.shape[2] != share:
            raise ValueError(
                f"got {q.shape[2]} queries and {k.shape[2]} keys; expected this rank's {share} of the "
                f"{self.sequence.assignment.n} tokens, as in q[:, :, sharded.positions]"
            )
        self.sequence.team.check_device(q.device)
