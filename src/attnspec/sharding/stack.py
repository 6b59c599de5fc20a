"""The module that `attnspec.context_parallel` returns."""

from __future__ import annotations

from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from attnspec import module, stored
from attnspec.backends.interface import Scoring
from attnspec.backends.links import bind_links, check_table, placed
from attnspec.backends.lse import whole_lse
from attnspec.backends.score import bind
from attnspec.backends.upload import to_device
from attnspec.compiler.batch import TableNeeded, link_table, read_batch, with_links
from attnspec.compiler.layout import Layer, Layout
from attnspec.module import Attention
from attnspec.op import table_versions
from attnspec.runtime.batch import PreparedBatch, to_numpy
from attnspec.runtime.call import Call, read_call
from attnspec.runtime.tracing import needs_gradient, outside_graph, refuse_transforms
from attnspec.sharding.assignment import assign
from attnspec.sharding.exchange import Exchange, Job, choose
from attnspec.sharding.group import ConsistencyCheck, Group, digest
from attnspec.sharding.schedule import Schedule, make_schedule
from attnspec.sharding.sequence import SharedBatch, SharedSequence, describe_share


@stored.storable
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

        `attention_mask`, `document_ids` and inputs cover this rank's tokens, or all of them.
        """
        return outside_graph(partial(self._attend, q, k, v, **keywords))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, return_lse: bool = False, **keywords: Any) -> Any:
        sequence, pattern, step = self.sequence, self.attention.pattern, f"layer {self.layer.number}"
        has_batch = keywords.get("batch") is not None
        call, shared = self._agree(step, q, k, v, keywords)

        prepared = tuple(x for x in pattern.link_inputs if x in call.batch.inputs)
        sizes = *call.q.shape[:2], call.k.shape[1], call.q.device.type, call.batch_inputs, prepared
        make = partial(self._make_schedule, call, shared, prepared)
        schedule = sequence.schedule(call.batch, shared, (pattern.text, pattern.traced_number), sizes, make)
        if call.scoring.seed is not None:
            sequence.group.broadcast(call.scoring.seed)
        name = f"{step}, call {sequence.calls.add()}"
        if pattern.tops:
            call = call.with_choices(choose(sequence, schedule.whole, call))
        sinks, shares = call.scoring.sink_logits, self._shares(call)
        inputs = {name: x.detach() for name, x in call.scoring.inputs.items()}
        inputs |= {
            name: sequence.gather(to_device(inputs[name], q.device), axis) for name, axis in shares.items()
        }
        scoring = call.scoring._replace(sink_logits=None if sinks is None else sinks.detach(), inputs=inputs)
        if pattern.input_axes or pattern.score:  # every rank raises, or none
            whole = call._replace(batch=sequence.whole(call.batch, shared), scoring=scoring)
            whole.check_input_shapes(sequence.assignment.n, sequence.assignment.n)
            self._check_score(schedule, call.q, scoring)
        if scoring.links:
            self._check_links(schedule, call)
        links = {name: placed(name, table, call.q) for name, table in scoring.links.items()}
        scoring, given = scoring._replace(links=links), [call.scoring.links[x] for x in pattern.link_inputs]
        job = Job(sequence, schedule, call.backend, scoring, shares, name, has_batch)
        out, lse = Exchange.apply(job, table_versions(given), *call.differentiable)
        return (out, whole_lse(lse)) if return_lse else out

    def _agree(
        self, step: str, q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]
    ) -> tuple[Call, SharedBatch]:
        """Reads a call, and makes sure that every rank is making the same one.

        A prepared batch's arrays are compared once for each kind of call that is made with it.
        """
        sequence = self.sequence
        with sequence.agreement(step) as check:
            call = self._read(q, k, v, **keywords)
            call.watch_inputs()
            for name, table in call.scoring.links.items():
                check_table(name, table, call.q)
                sequence.share_axis(f"input '{name}'", table.shape)
            facts, shared = self._facts(call), sequence.known(call.batch)
            check.facts |= {
                "the pattern": call.pattern.text,
                "whether batch= is given": keywords.get("batch") is not None,
                "which earlier batch this is": None if shared is None else shared.number,
                "which call a checkpoint runs again": sequence.calls.being_run_again(),
                **facts,
            }
            check.is_repeat = shared is not None and repr(facts) in shared.checked
            summary = "" if check.is_repeat else sequence.describe(check, call.batch)
        if shared is None:
            shared = sequence.accept(check, call.batch, summary)
        shared.checked.add(repr(facts))
        return call, shared

    def _check_score(self, schedule: Schedule, q: Tensor, scoring: Scoring) -> None:
        all_queries = q.new_empty(1).expand(*q.shape[:2], self.sequence.assignment.n, q.shape[3])
        with suppress(TableNeeded):
            bind(schedule.whole, all_queries if scoring.links else q, scoring._replace(links={}))
            return
        with self.sequence.agreement(f"checking the score of layer {self.layer.number} on its links"):
            bind(schedule.own, q, scoring)

    def _check_links(self, schedule: Schedule, call: Call) -> None:
        """A table may have too few rows for some ranks only, or lead only some to a fault."""
        shapes = repr(self._table_facts(call))
        if schedule.may_raise or shapes not in schedule.checked:
            with self.sequence.agreement(f"checking the links of layer {self.layer.number}"):
                for work in [schedule.own] * schedule.may_raise + schedule.workloads:
                    bind_links(work, call.q, call.k, call.scoring)
            schedule.checked.add(shapes)

    def _read(self, q: Tensor, k: Tensor, v: Tensor, cache: None = None, **keywords: Any) -> Call:
        if cache is not None:
            raise ValueError("a context-parallel layer takes no cache: decode with the stack itself")
        refuse_transforms("a context-parallel layer")
        attention, share = self.attention, len(self.sequence.positions)
        call = read_call(
            attention.pattern, attention.backend, q, k, v, training=attention.training, **keywords
        )
        if q.shape[2] != share or k.shape[2] != share:
            raise ValueError(
                f"got {q.shape[2]} queries and {k.shape[2]} keys; expected this rank's {share} of the "
                f"{self.sequence.assignment.n} tokens, as in q[:, :, sharded.positions]"
            )
        self.sequence.group.check_device(q.device)
        call.backend  # noqa: B018 (it may raise)
        return call

    def _make_schedule(self, call: Call, shared: SharedBatch, prepared: tuple[str, ...]) -> Schedule:
        """`prepared` are the tables of links that are in the batch, and so on the host."""
        sequence, whole = self.sequence, self.sequence.whole(call.batch, shared)
        # Every rank has the same arguments by now, so all raise or none does.
        batch_size, heads = call.q.shape[:2]
        keywords = whole.keywords(call.batch_inputs)
        keywords.update(heads=heads, batch_size=batch_size)
        batch = read_batch(self.layer, sequence.assignment.n, for_kernels=True, **keywords)
        tables = {
            name: link_table(name, to_numpy(whole.inputs[name]), batch_size, heads) for name in prepared
        }
        batch = with_links(batch, tables, batch_size)
        return make_schedule(sequence.group, sequence.assignment, self.layer, batch, call.k)

    def _shares(self, call: Call) -> dict[str, int]:
        """The score's inputs that cover this rank's tokens only, each with that axis."""
        axes = {
            name: self.sequence.share_axis(f"input '{name}'", x.shape)
            for name, x in call.scoring.inputs.items()
        }
        return {name: axis for name, axis in axes.items() if axis is not None}

    def _facts(self, call: Call) -> dict[str, Any]:
        """What must be the same on all ranks, besides the pattern and the batch."""
        q, k, v, scoring, shares = call.q, call.k, call.v, call.scoring, self._shares(call)
        facts = {
            "(batch, heads, KV heads, head size, value size)": (*q.shape[:2], *k.shape[1::2], v.shape[3]),
            "the tensors' type": f"{q.dtype} on {q.device.type}",
            "(scale, softcap, dropout_p)": (scoring.scale, scoring.softcap, scoring.dropout_p),
            "whether there are sink logits": scoring.sink_logits is not None,
            "whether gradients are needed": needs_gradient(*call.differentiable),
        }
        for name, x in scoring.inputs.items():
            shape = describe_share(x.shape, shares[name]) if name in shares else f"shape {tuple(x.shape)}"
            # Whether an index is in range depends on integers, and no rank may raise alone.
            is_hashed = not (x.is_floating_point() or name in shares or name in call.batch.inputs)
            values = f" with hash {digest(to_numpy(x).tobytes()):016x}" if is_hashed else ""
            facts[f"the score's input '{name}'"] = f"{x.dtype} of {shape}{values}", needs_gradient(x)
        return facts | self._table_facts(call)

    def _table_facts(self, call: Call) -> dict[str, str]:
        """Not values or width, as a rank reads only its own rows."""
        facts = {}
        for name in call.pattern.link_inputs:
            what, table = f"input '{name}'", call.scoring.links[name]
            axis, shape = self.sequence.share_axis(what, table.shape), table.shape[:-1]
            rows = f"shape {tuple(shape)}" if axis is None else describe_share(shape, axis)
            facts[what + " of links"] = f"rows of {rows}"
        return facts


@stored.storable
class ShardedStack(nn.ModuleList):
    """One `ShardedAttention` for each layer of a stack."""

    @property
    def positions(self) -> Tensor:
        """This rank's tokens: their indices in the whole sequence, ascending, as int64 on the CPU."""
        return torch.tensor(self._sequence.positions, device="cpu")

    @property
    def n(self) -> int:
        return self._sequence.assignment.n

    @property
    def assignment(self) -> str:
        """How the tokens are dealt out, such as "contiguous" or "zigzag"."""
        return self._sequence.assignment.name

    @property
    def layout(self) -> Layout:
        return Layout(tuple(cast(Layer, module.layer) for module in self))

    def agreement(self, step: str) -> AbstractContextManager[ConsistencyCheck]:
        """For checks of your own: if the body raises on one rank, every rank raises."""
        return self._sequence.agreement(step)

    def positions_in_documents(self, batch: PreparedBatch, batch_size: int) -> Tensor:
        """`batch.positions` for this rank's tokens."""
        sequence = self._sequence
        if (shared := sequence.known(batch)) is None:
            with sequence.agreement("gathering padding and documents") as check:
                summary = sequence.describe(check, batch)
            shared = sequence.accept(check, batch, summary)
        return sequence.whole(batch, shared).positions(batch_size, self.n)[:, self.positions]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a stack is not called whole: call a layer of it, as in sharded[0](q, k, v)")

    @property
    def _sequence(self) -> SharedSequence:
        return cast(SharedSequence, self[0].sequence)


def context_parallel(
    stack: module.Stack | Layout | Layer | str, n: int, group: ProcessGroup | DeviceMesh | None = None
) -> ShardedStack:
    """The stack for a sequence of `n` tokens that the ranks of `group`, by default all, share.

    Every rank of the group must call this, and then the same layers in the same order.
    """
    ranks = Group(group)
    with ranks.agreement("context_parallel") as check:
        if isinstance(stack, Layout | Layer | str):
            stack = module.compile(stack)
        if not isinstance(stack, module.Stack):
            raise TypeError(
                f"got a {type(stack).__name__}; expected a stack from attnspec.compile, "
                "or the .stack of a model from attnspec.build"
            )
        if stack.layout.cross:
            raise ValueError(
                "context_parallel shares out one sequence, and a cross file has two. Give each rank its own "
                "queries and all the keys, or its own keys, and join the results with attnspec.merge"
            )
        assignment = assign(stack.layout, n, ranks.size)
        check.facts |= {
            "the pattern": str(stack.layout),
            "n": assignment.n,
            "the assignment": assignment.name,
        }
    sequence = SharedSequence(ranks, assignment, stack.layout)
    return ShardedStack(ShardedAttention(layer, sequence) for layer in stack)
