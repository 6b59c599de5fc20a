"""`attnspec.context_parallel`, and the modules that it returns.

The ranks of a process group share one sequence, and a rank's tokens are its **share**. A layer's call has
three steps. The ranks check their arguments in an **agreement** (`group.py`), which makes all of them raise
or none. They look up or make a schedule of the keys that travel (`schedule.py`). Then they run it
(`exchange.py`). Whatever outlives a call is kept in a `SharedSequence`, which all the layers have in common.
A variable named `shared` is no share: it is a `SharedBatch`, a batch that all the ranks have agreed on.
"""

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
from attnspec.op import table_versions
from attnspec.runtime.batch import PreparedBatch, to_numpy
from attnspec.runtime.call import Call, Keywords, read_call
from attnspec.runtime.tracing import needs_gradient, outside_graph, refuse_transforms
from attnspec.sharding.exchange import ExchangeAttention, ShardedCall, choose_top_blocks
from attnspec.sharding.group import Agreement, Facts, RankGroup, digest
from attnspec.sharding.partition import assign
from attnspec.sharding.schedule import RankSchedule, make_schedule
from attnspec.sharding.sequence import SharedBatch, SharedSequence, describe_shape, input_label


def context_parallel(
    stack: module.Stack | Layout | Layer | str, n: int, group: ProcessGroup | DeviceMesh | None = None
) -> ShardedStack:
    """Returns the stack for one sequence that is split among ranks, which send each other only needed keys.

    Every rank of the group must call this, and then the same layers in the same order.

    Args:
        stack: What `attnspec.compile` returns, or a pattern to compile.
        n: The length of the whole sequence.
        group: A process group, or one dimension of a device mesh. By default, all ranks.

    Returns:
        A list of layers. Each takes q, k and v of (batch, heads, this rank's tokens, dim), where the list's
        `positions` says which tokens those are.

    Raises:
        RuntimeError: If torch.distributed has not been initialized.
        ValueError: On every rank, if the ranks' arguments differ; and for `cross`, `mamba` or a mixer.

    Here the group has one rank, on the loopback interface. Normally torchrun starts several.

    >>> import os, sys, unittest.mock
    >>> import torch.distributed as dist
    >>> loopback = "lo0" if sys.platform == "darwin" else "lo"
    >>> with unittest.mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=loopback):
    ...     dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> sharded = context_parallel("local(4); global", n=16)
    >>> q, k, v = torch.randn(3, 1, 2, 16, 8)[..., sharded.positions, :]
    >>> sharded[0](q, k, v).shape
    torch.Size([1, 2, 16, 8])
    >>> dist.destroy_process_group()
    """
    ranks = RankGroup(group)
    with ranks.agreement("context_parallel") as agreement:
        if isinstance(stack, Layout | Layer | str):
            stack = module.compile(stack)
        if not isinstance(stack, module.Stack):
            raise TypeError(
                f"got a {type(stack).__name__}; expected a stack from attnspec.compile, "
                "or the .stack of a model from attnspec.build"
            )
        assignment = assign(stack.layout, n, ranks.size)
        agreement.facts |= {
            "the pattern": str(stack.layout),
            "n": assignment.n,
            "the assignment": assignment.name,
        }
    sequence = SharedSequence(ranks, assignment, stack.layout)
    return ShardedStack(ShardedAttention(layer, sequence) for layer in stack)


@stored.storable
class ShardedStack(nn.ModuleList):
    """A list with one `ShardedAttention` for each layer of a stack."""

    @property
    def positions(self) -> Tensor:
        """This rank's tokens: their indices in the whole sequence, ascending, as int64 on the CPU."""
        return torch.tensor(self._sequence.positions, device="cpu")

    @property
    def n(self) -> int:
        """The length of the whole sequence."""
        return self._sequence.assignment.n

    @property
    def assignment(self) -> str:
        """How the tokens are dealt out, such as "contiguous" or "zigzag"."""
        return self._sequence.assignment.name

    @property
    def layout(self) -> Layout:
        return Layout(tuple(cast(Layer, attention.layer) for attention in self))

    def agreement(self, step: str) -> AbstractContextManager[Agreement]:
        """Returns a context for a model's own checks: if its body raises on one rank, every rank raises."""
        return self._sequence.agreement(step)

    def positions_in_documents(self, batch: PreparedBatch, batch_size: int) -> Tensor:
        """Returns the position of each of this rank's tokens in its document. All ranks must call it."""
        sequence = self._sequence
        shared = sequence.find_batch(batch)
        if shared is None:
            with sequence.agreement("gathering padding and documents") as agreement:
                summary = sequence.describe_batch(agreement, batch)
            shared = sequence.accept_batch(agreement, batch, summary)
        return sequence.whole_batch(batch, shared).positions(batch_size, self.n)[:, self.positions]

    def forward(self, *args: object, **kwargs: object) -> None:
        raise TypeError("a stack is not called whole: call a layer of it, as in sharded[0](q, k, v)")

    @property
    def _sequence(self) -> SharedSequence:
        return cast(SharedSequence, self[0].sequence)


@stored.storable
class ShardedAttention(nn.Module):
    """One attention layer, for this rank's share of the queries against the keys of all ranks."""

    def __init__(self, attention: module.Attention, sequence: SharedSequence) -> None:
        super().__init__()
        self.attention = attention
        self.sequence = sequence

    @property
    def layer(self) -> Layer:
        return self.attention.layer

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **keywords: Any) -> Any:
        """Returns the output of this rank's queries, and with `return_lse` their log-sum-exp too.

        q, k and v are (batch, heads, this rank's tokens, dim). The keywords are those of `Attention.forward`,
        except `cache`, `query_mask`, `query_document_ids`, `return_weights` and `return_mass`.
        `attention_mask`, `document_ids`, `parents` and `inputs` cover this rank's tokens, or all of them. A
        parent is a slot of the whole sequence. The signature does not list the keywords, because Python would
        then refuse a wrong one on one rank alone, and leave the others waiting.
        """
        return outside_graph(partial(self._attend, q, k, v, return_lse, keywords))

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, return_lse: bool, keywords: dict[str, Any]
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Runs the three steps of a call. Whatever may raise does so on all ranks, before any key travels."""
        sequence = self.sequence
        pattern = self.attention.pattern
        has_prepared_batch = keywords.get("batch") is not None
        call, shared = self._agree(q, k, v, keywords, has_prepared_batch)
        schedule = self._schedule(call, shared)
        if call.scoring.seed is not None:  # of dropout
            sequence.group.broadcast(call.scoring.seed)
        name = f"layer {self.layer.number}, call {sequence.calls.add()}"
        if pattern.tops:
            call = call.with_choices(choose_top_blocks(sequence, schedule.whole, call))

        share_axes = self._share_axes(call)
        scoring = self._whole_scoring(call, share_axes)
        if pattern.input_axes or pattern.score:
            # Every rank has the same whole inputs by now, so all raise or none does.
            whole = call._replace(batch=sequence.whole_batch(call.batch, shared), scoring=scoring)
            whole.check_input_shapes(sequence.assignment.n, sequence.assignment.n)
            self._check_score(schedule, call.q, scoring)
        if scoring.links:
            self._check_links(schedule, call)
        links = {table: placed(table, tensor, call.q) for table, tensor in scoring.links.items()}
        scoring = scoring._replace(links=links)

        sharded = ShardedCall(sequence, schedule, call.backend, scoring, share_axes, name, has_prepared_batch)
        versions = table_versions([call.scoring.links[table] for table in pattern.link_inputs])
        out, lse = ExchangeAttention.apply(sharded, versions, *call.differentiable)
        return (out, whole_lse(lse)) if return_lse else out

    def _agree(
        self, q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any], has_prepared_batch: bool
    ) -> tuple[Call, SharedBatch]:
        """Reads a call, and makes sure that every rank is making the same one.

        A prepared batch's arrays are compared only once for each kind of call that is made with it.
        """
        sequence = self.sequence
        with sequence.agreement(f"layer {self.layer.number}") as agreement:
            call = self._read(q, k, v, **keywords)
            facts = self._facts(call)
            shared = sequence.find_batch(call.batch)
            agreement.facts |= {
                "the pattern": call.pattern.text,
                "whether batch= is given": has_prepared_batch,
                "which earlier batch this is": None if shared is None else shared.number,
                "which call a checkpoint runs again": sequence.calls.being_run_again(),
                **facts,
            }
            agreement.is_repeat = shared is not None and repr(facts) in shared.agreed_calls
            summary = "" if agreement.is_repeat else sequence.describe_batch(agreement, call.batch)
        if shared is None:
            shared = sequence.accept_batch(agreement, call.batch, summary)
        shared.agreed_calls.add(repr(facts))
        return call, shared

    def _read(self, q: Tensor, k: Tensor, v: Tensor, cache: None = None, **keywords: Any) -> Call:
        """Returns the call, after all the checks that this rank can make alone."""
        if cache is not None:
            raise ValueError("a context-parallel layer takes no cache: decode with the stack itself")
        if any([keywords.pop("return_weights", False), keywords.pop("return_mass", False)]):
            raise ValueError("a context-parallel layer returns no weights or mass: call the stack itself")
        refuse_transforms("a context-parallel layer")
        attention = self.attention
        call = read_call(
            attention.pattern, attention.backend, q, k, v, Keywords(**keywords), attention.training
        )
        share = len(self.sequence.positions)
        if q.shape[2] != share or k.shape[2] != share:
            raise ValueError(
                f"got {q.shape[2]} queries and {k.shape[2]} keys; expected this rank's {share} of the "
                f"{self.sequence.assignment.n} tokens, as in q[:, :, sharded.positions]"
            )
        self.sequence.group.check_device(q.device)
        _ = call.backend  # choosing one raises if it cannot run these tensors
        call.watch_inputs()
        for name, table in call.scoring.links.items():
            check_table(name, table, call.q)
        return call

    def _facts(self, call: Call) -> Facts:
        """Returns what must be the same on all ranks, besides the pattern and the batch."""
        q, k, v, scoring = call.q, call.k, call.v, call.scoring
        facts: Facts = {
            "(batch, heads, KV heads, head size, value size)": (*q.shape[:2], *k.shape[1::2], v.shape[3]),
            "the tensors' type": f"{q.dtype} on {q.device.type}",
            "(scale, softcap, dropout_p)": (scoring.scale, scoring.softcap, scoring.dropout_p),
            "whether there are sink logits": scoring.sink_logits is not None,
            "whether gradients are needed": needs_gradient(*call.differentiable),
        }
        share_axes = self._share_axes(call)
        for name, tensor in scoring.inputs.items():
            description = f"{tensor.dtype} of {describe_shape(tensor.shape, share_axes.get(name))}"
            # Integers decide whether an index is in range, and no rank may raise alone. Shares are gathered,
            # and the batch's inputs are compared with the batch.
            if not (tensor.is_floating_point() or name in share_axes or name in call.batch.inputs):
                description += f" with hash {digest(to_numpy(tensor).tobytes()):016x}"
            facts[f"the score's input '{name}'"] = description, needs_gradient(tensor)
        return facts | self._table_facts(call)

    def _table_facts(self, call: Call) -> Facts:
        """Returns the shape of each table of links, less its last axis. Ranks may differ in its width."""
        facts: Facts = {}
        for name in call.pattern.link_inputs:
            shape = call.scoring.links[name].shape
            axis = self.sequence.share_axis(input_label(name), shape)
            facts[f"input '{name}' of links"] = f"rows of {describe_shape(shape[:-1], axis)}"
        return facts

    def _share_axes(self, call: Call) -> dict[str, int]:
        """Returns the score's inputs that cover this rank's tokens only, each with that axis."""
        axes = {
            name: self.sequence.share_axis(input_label(name), tensor.shape)
            for name, tensor in call.scoring.inputs.items()
        }
        return {name: axis for name, axis in axes.items() if axis is not None}

    def _whole_scoring(self, call: Call, share_axes: dict[str, int]) -> Scoring:
        """Returns the call's scoring, detached from autograd, and with the ranks' shares gathered."""
        inputs = {name: tensor.detach() for name, tensor in call.scoring.inputs.items()}
        for name, axis in share_axes.items():
            inputs[name] = self.sequence.gather(to_device(inputs[name], call.q.device), axis)
        sinks = call.scoring.sink_logits
        return call.scoring._replace(sink_logits=None if sinks is None else sinks.detach(), inputs=inputs)

    def _schedule(self, call: Call, shared: SharedBatch) -> RankSchedule:
        """Returns the call's schedule, which the ranks make together unless they have kept it."""
        sequence = self.sequence
        batch_size, heads = call.q.shape[:2]
        # These tables of links are in the batch, and so on the host, where a plan can read them.
        known_tables = tuple(name for name in call.pattern.link_inputs if name in call.batch.inputs)

        def make() -> RankSchedule:
            # Every rank has the same arguments by now, so all raise or none does.
            whole = sequence.whole_batch(call.batch, shared)
            keywords = whole.keywords(call.batch_inputs)
            keywords.update(heads=heads, batch_size=batch_size)
            batch = read_batch(self.layer, sequence.assignment.n, for_kernels=True, **keywords)
            tables = {
                name: link_table(name, to_numpy(whole.inputs[name]), batch_size, heads)
                for name in known_tables
            }
            batch = with_links(batch, tables, batch_size)
            return make_schedule(sequence.group, sequence.assignment, self.layer, batch, call.k)

        pattern = call.pattern.text, call.pattern.traced_number  # `random` draws anew in each layer
        sizes = batch_size, heads, call.k.shape[1], call.q.device.type, call.batch_inputs, known_tables
        return sequence.schedule(call.batch, shared, pattern, sizes, make)

    def _check_score(self, schedule: RankSchedule, q: Tensor, scoring: Scoring) -> None:
        """Raises on every rank if the score has an error on some pair, such as an index out of range."""
        # Each rank first checks the whole sequence by itself, which needs no communication.
        all_queries = q.new_empty(1).expand(*q.shape[:2], self.sequence.assignment.n, q.shape[3])
        with suppress(TableNeeded):
            bind(schedule.whole, all_queries if scoring.links else q, scoring._replace(links={}))
            return
        # The answer depends on links, and each rank has only those of its own queries.
        with self.sequence.agreement(f"checking the score of layer {self.layer.number} on its links"):
            bind(schedule.own_queries, q, scoring)

    def _check_links(self, schedule: RankSchedule, call: Call) -> None:
        """Raises on every rank if a table has too few rows for one of them, or leads one to an error."""
        shapes = repr(self._table_facts(call))
        if shapes in schedule.checked_shapes and not schedule.may_raise:
            return
        with self.sequence.agreement(f"checking the links of layer {self.layer.number}"):
            for work in [schedule.own_queries] * schedule.may_raise + schedule.workloads:
                for part in work.parts:
                    bind_links(part, call.q, call.k, call.scoring)
        schedule.checked_shapes.add(shapes)
