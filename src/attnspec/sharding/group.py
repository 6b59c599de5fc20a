"""A process group, with the collectives and the point-to-point transfers that sharding uses."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from attnspec.backends.upload import to_device

_FAILED = -1  # no digest is negative
_OUT_OF_STEP = (
    "attnspec: the ranks of a context-parallel group make different calls, or one has failed. "
    "A group with a CPU backend, as in 'cpu:gloo,cuda:nccl', says how they differ"
)

PeerTensor = tuple[int, Tensor]  # the other rank, and a contiguous tensor


def digest(*parts: Any) -> int:
    """63 bits of a hash of some buffers, the same in every process."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part)
    return int.from_bytes(state.digest()[:8]) >> 1


@dataclass
class ConsistencyCheck:
    facts: dict[str, Any]  # must be the same on all ranks
    own: int = 0  # a number of this rank's own, which the others get too
    everyones: tuple[int, ...] = ()  # those numbers, once the check has passed
    # If the ranks have agreed on such a step before, `own` is not sent, and the host waits for no device.
    is_repeat: bool = False


class Transfer:
    """Messages on their way. It keeps their tensors alive until they have arrived."""

    def __init__(self, operations: list[dist.P2POp]) -> None:
        self._operations = operations
        self._works = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        self._operations, self._works = [], []


class Group:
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
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    def check_device(self, device: torch.device) -> None:
        backend = self.backends.get(device.type)
        if self.size > 1 and (backend is None or (backend == "gloo" and device.type != "cpu")):
            raise ValueError(
                f"got tensors on {device}, which a group with the backends {self.backends} cannot send: "
                "use gloo for CPU tensors and nccl for CUDA tensors"
            )

    @contextmanager
    def agreement(self, step: str, is_repeat: bool = False) -> Iterator[ConsistencyCheck]:
        """If the body raises on any rank, or the ranks' facts differ, every rank raises.

        Whatever the step, the collective is the same, so ranks that are at different steps find that out.
        The body must not communicate.
        """
        check = ConsistencyCheck({"what they are doing": step}, is_repeat=is_repeat)
        try:
            yield check
        except Exception as error:
            self._all_have(_FAILED)
            self._gather_reports(f"{type(error).__name__}: {error}")
            raise
        do_agree = self._all_have(digest(repr((check.facts, check.is_repeat)).encode()))
        if check.is_repeat and not do_agree.is_cpu:
            torch._assert_async(do_agree, _OUT_OF_STEP)
        elif not do_agree:
            report = check.facts | {"whether they have made such a call before": check.is_repeat}
            raise ValueError(_explain(self._gather_reports(report)))
        if not check.is_repeat:
            check.everyones = tuple(torch.stack(self.gather(self._on_control_device(check.own))).tolist())

    def gather(self, own: Tensor) -> list[Tensor]:
        """Every rank's tensor. All have one shape."""
        as_bytes = own.contiguous().view(-1).view(torch.uint8)  # neither gloo nor NCCL takes every dtype
        everyone = [torch.empty_like(as_bytes) for _ in range(self.size)]
        dist.all_gather(everyone, as_bytes, self.process_group)
        return [part.view(own.dtype).view(own.shape) for part in everyone]

    def add_up(self, tensor: Tensor) -> None:
        """Overwrite it with the sum of every rank's."""
        dist.all_reduce(tensor, group=self.process_group)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite it with that of the group's rank 0."""
        if self.size > 1:
            dist.broadcast(tensor, group=self.process_group, group_src=0)

    def send_and_receive(self, sends: Sequence[PeerTensor], receives: Sequence[PeerTensor]) -> Transfer:
        """Start one batch. Messages between two ranks match by their order, as NCCL has no tags."""
        return Transfer(
            [
                dist.P2POp(operation, tensor, group=self.process_group, group_peer=peer)
                for operation, messages in ((dist.irecv, receives), (dist.isend, sends))
                for peer, tensor in messages
            ]
        )

    @property
    def control_device(self) -> torch.device:
        """The host if the group can send from there, and else this rank's current device."""
        return torch.device("cpu" if "cpu" in self.backends else next(iter(self.backends)))

    def _all_have(self, number: int) -> Tensor:
        """Returns whether every rank gave the same number, as a boolean on the control device."""
        ends = self._on_control_device([number, -number])
        dist.all_reduce(ends, dist.ReduceOp.MAX, self.process_group)
        greatest, minus_least = ends
        return greatest == -minus_least

    def _on_control_device(self, numbers: int | list[int]) -> Tensor:
        return to_device(torch.tensor(numbers, device="cpu"), self.control_device)

    def _gather_reports(self, own: str | dict[str, Any]) -> list[Any]:
        reports: list[Any] = [None] * self.size
        dist.all_gather_object(reports, own, self.process_group)
        return reports


def _explain(reports: list[Any]) -> str:
    """Each report is a rank's facts, or the text of its error."""
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            return f"rank {rank} of the group failed with {report}"
    first = reports[0]
    rank, other = next((rank, other) for rank, other in enumerate(reports) if repr(other) != repr(first))
    name = next(name for name in first | other if repr(first.get(name)) != repr(other.get(name)))
    ours, theirs = first.get(name), other.get(name)
    return f"ranks disagree about {name}: rank 0 has {ours!r}, and rank {rank} has {theirs!r}"
