"""Wraps a torch.distributed process group. All the communication of context parallelism goes through here.

A rank that raises alone would leave the others waiting, and ranks that make different calls would mix up
their keys. So every step starts with an **agreement**: each rank checks its own arguments, the ranks compare
a hash of the **facts** that must be the same, and then either all go on or all raise.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from attnspec.backends.upload import to_device

_FAILED = -1  # what a rank that has raised sends in place of a digest, which is never negative
_OUT_OF_STEP = (
    "attnspec: the ranks of a context-parallel group make different calls, or one has failed. "
    "A group with a CPU backend, as in 'cpu:gloo,cuda:nccl', says how they differ"
)

Facts = dict[str, object]  # each under the words that an error message uses for it; compared by `repr`
Report = Facts | str  # a rank's facts, or the text of its error
PeerTensor = tuple[int, Tensor]  # the other rank, and a contiguous tensor


def digest(data: bytes) -> int:
    """Returns 63 bits of a hash that is the same in every process."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8]) >> 1


@dataclass
class Agreement:
    """What the body of `RankGroup.agreement` fills in, and what it learns from the other ranks."""

    facts: Facts
    number: int = 0  # this rank's own, which may differ from the others'
    all_numbers: tuple[int, ...] = ()  # every rank's `number`, once they have agreed
    # Whether the ranks have agreed on such a step before. Then `number` is not sent, and the host does not
    # wait for the device.
    is_repeat: bool = False


class Transfer:
    """Messages on their way. It keeps their tensors alive until they have arrived."""

    def __init__(self, operations: list[dist.P2POp]) -> None:
        self._operations = operations
        self._requests = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> None:
        for request in self._requests:
            request.wait()
        self._operations = []
        self._requests = []


class RankGroup:
    """The ranks that share a sequence. All of them must call the methods that communicate, in one order."""

    def __init__(self, group: dist.ProcessGroup | DeviceMesh | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "context_parallel needs a process group: start with torchrun, "
                "and call torch.distributed.init_process_group first"
            )
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(
                    f'group is a mesh of {group.ndim} dimensions; expected one, as in mesh["cp"]'
                )
            group = group.get_group()
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"group is {group!r}; expected a process group that this rank is a member of")
        self.process_group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        # By type of device, as in {"cpu": "gloo", "cuda": "nccl"}.
        self.backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    @property
    def control_device(self) -> torch.device:
        """Where small messages are sent from: the host if the group can, and else this rank's device."""
        return torch.device("cpu" if "cpu" in self.backends else next(iter(self.backends)))

    def check_device(self, device: torch.device) -> None:
        """Raises if the group cannot send tensors that are on that device."""
        backend = self.backends.get(device.type)
        if self.size > 1 and (backend is None or (backend == "gloo" and device.type != "cpu")):
            raise ValueError(
                f"got tensors on {device}, which a group with the backends {self.backends} cannot send: "
                "use gloo for CPU tensors and nccl for CUDA tensors"
            )

    @contextmanager
    def agreement(self, step: str, is_repeat: bool = False) -> Iterator[Agreement]:
        """Makes every rank raise if the body raises on any of them, or if their facts differ.

        Whatever the step, the collective is the same, so ranks that are at different steps find that out.
        The body must not communicate.
        """
        agreement = Agreement({"what they are doing": step}, is_repeat=is_repeat)
        try:
            yield agreement
        except Exception as error:
            # Take part in the two collectives below, from which the other ranks learn of the error.
            self._all_have(_FAILED)
            self._gather_reports(f"{type(error).__name__}: {error}")
            raise
        facts = agreement.facts | {"whether they have made such a call before": agreement.is_repeat}
        do_agree = self._all_have(digest(repr(facts).encode()))
        if agreement.is_repeat and not do_agree.is_cpu:
            torch._assert_async(do_agree, _OUT_OF_STEP)
        elif not do_agree:
            raise ValueError(_explain(self._gather_reports(facts)))
        if not agreement.is_repeat:
            numbers = self.gather(self._on_control_device(agreement.number))
            agreement.all_numbers = tuple(torch.stack(numbers).tolist())

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Returns every rank's tensor. All must have one shape."""
        as_bytes = tensor.contiguous().view(-1).view(torch.uint8)  # neither gloo nor NCCL takes every dtype
        parts = [torch.empty_like(as_bytes) for _ in range(self.size)]
        dist.all_gather(parts, as_bytes, self.process_group)
        return [part.view(tensor.dtype).view(tensor.shape) for part in parts]

    def add_up(self, tensor: Tensor) -> None:
        """Overwrites the tensor with the sum of every rank's."""
        dist.all_reduce(tensor, group=self.process_group)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites the tensor with that of the group's rank 0."""
        if self.size > 1:
            dist.broadcast(tensor, group=self.process_group, group_src=0)

    def send_and_receive(self, sends: Sequence[PeerTensor], receives: Sequence[PeerTensor]) -> Transfer:
        """Starts a batch of messages. Those between two ranks match by their order, as NCCL has no tags."""
        return Transfer(
            [
                dist.P2POp(operation, tensor, group=self.process_group, group_peer=peer)
                for operation, messages in ((dist.irecv, receives), (dist.isend, sends))
                for peer, tensor in messages
            ]
        )

    def _all_have(self, number: int) -> Tensor:
        """Returns whether every rank gave the same number, as a boolean on the control device."""
        extremes = self._on_control_device([number, -number])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.process_group)
        greatest, minus_least = extremes
        return greatest == -minus_least

    def _on_control_device(self, numbers: int | list[int]) -> Tensor:
        return to_device(torch.tensor(numbers, device="cpu"), self.control_device)

    def _gather_reports(self, report: Report) -> list[Report]:
        reports = [report] * self.size
        dist.all_gather_object(reports, report, self.process_group)
        return reports


def _explain(reports: list[Report]) -> str:
    """Returns a message about the first rank that failed, or else about the first fact that differs."""
    all_facts = []
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            return f"rank {rank} of the group failed with {report}"
        all_facts.append(report)
    first = all_facts[0]
    rank, other = next((rank, facts) for rank, facts in enumerate(all_facts) if repr(facts) != repr(first))
    name = next(name for name in first | other if repr(first.get(name)) != repr(other.get(name)))
    values = f"rank 0 has {first.get(name)!r}, and rank {rank} has {other.get(name)!r}"
    return f"ranks disagree about {name}: {values}"
