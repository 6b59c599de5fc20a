"""Tile shapes by architecture, head size and dtype, and what each way of covering a pass costs."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    import torch

Kernel = Literal["forward", "grad_q", "grad_kv", "grad_tables"]


class Machine(NamedTuple):
    capability: int  # 90 for sm_90; 0 for the interpreter
    processors: int
    name: str = ""  # of a real GPU's model, under which `attnspec tune` stores its winners


class Shape(NamedTuple):
    """A program holds a tile of one side, and the other side streams past it a tile at a time."""

    held: int
    streamed: int
    warps: int = 4
    stages: int = 2

    @property
    def cost(self) -> int:
        """Of one visit, in pairs. Loading the streamed side weighs as much as 32 more rows would."""
        return (self.held + 32) * self.streamed


class Tuning(NamedTuple):
    shapes: tuple[Shape, ...]  # the fastest on full tiles first, then smaller ones for passes that it wastes
    lists: Shape  # for pairs that are gathered one by one
    listed_pair_cost: int
    workers: int  # programs that keep the machine busy
    shortest_split: int  # in visits
    redo: int = 16  # tokens a side, where a tile's result was not finite: few, to spare registers
    widest: Shape | None = None  # in the place of the first, for a pass of one interval and no bit mask


INTERPRETER, H100 = Machine(0, 4), Machine(90, 132)

_Shapes = dict[Kernel, dict[int, tuple[Shape, ...]]]  # for 16-bit inputs, by the head size rounded up

_HEAD_SIZES = 64, 128, 256, 384, 576

# Past 256, the sums of 64 rows, the least that wgmma takes, leave too few registers for the rest.
_LARGE_GRADIENTS = dict.fromkeys((384, 576), (Shape(32, 32, 8, 2), Shape(16, 16, 8, 2)))
_HOPPER: _Shapes = {
    "forward": {
        64: (Shape(128, 64, 4, 3), Shape(64, 64, 4, 3), Shape(16, 64)),
        128: (Shape(128, 64, 8, 3), Shape(64, 64, 4, 3), Shape(16, 64)),
        256: (Shape(128, 64, 8, 2), Shape(64, 32, 4, 3), Shape(16, 32)),
        384: (Shape(64, 32, 8, 3), Shape(16, 32)),
        576: (Shape(32, 64, 8, 2), Shape(16, 32, 8, 2)),
    },
    "grad_q": {
        64: (Shape(128, 64, 8, 3), Shape(64, 64, 4, 3), Shape(16, 64)),
        128: (Shape(128, 64, 8, 3), Shape(64, 64, 4, 2), Shape(16, 64)),
        256: (Shape(64, 32, 4, 2), Shape(16, 32)),
        **_LARGE_GRADIENTS,
    },
    "grad_kv": {
        64: (Shape(128, 64, 8, 3), Shape(64, 64, 4, 3), Shape(16, 64)),
        128: (Shape(128, 32, 8, 3), Shape(64, 32, 4, 3), Shape(16, 64)),
        256: (Shape(64, 32, 8, 2), Shape(16, 32)),
        **_LARGE_GRADIENTS,
    },
}
# These fit 99 KB of shared memory, the least of any GPU from sm_80 on.
_ANY_GPU: _Shapes = {
    "forward": {
        64: (Shape(128, 64, 4, 3), Shape(64, 64, 4, 3), Shape(16, 64)),
        128: (Shape(128, 32, 8, 3), Shape(64, 32, 4, 3), Shape(16, 64)),
        256: (Shape(64, 32, 4, 2), Shape(16, 32)),
        384: (Shape(32, 32, 8, 2), Shape(16, 32)),
        576: (Shape(32, 16, 8, 2), Shape(16, 16, 8, 2)),
    },
    "grad_q": {
        64: (Shape(128, 32, 4, 3), Shape(64, 32, 4, 3), Shape(16, 64)),
        128: (Shape(64, 32, 4, 3), Shape(16, 64)),
        256: (Shape(32, 32, 4, 1), Shape(16, 32)),
        384: (Shape(32, 16, 8, 2), Shape(16, 16, 8, 2)),
        576: (Shape(16, 16, 8, 2),),
    },
    "grad_kv": {
        64: (Shape(128, 32, 8, 3), Shape(64, 32, 4, 3), Shape(16, 64)),
        128: (Shape(64, 32, 4, 2), Shape(16, 64)),
        256: (Shape(32, 32, 8, 1), Shape(16, 32)),
        384: (Shape(32, 16, 8, 2), Shape(16, 16, 8, 2)),
        576: (Shape(16, 16, 8, 2),),
    },
}
_A100: _Shapes = {
    "forward": {**_ANY_GPU["forward"], 128: _HOPPER["forward"][128]},
    "grad_q": _ANY_GPU["grad_q"] | _LARGE_GRADIENTS,
    "grad_kv": _ANY_GPU["grad_kv"] | _LARGE_GRADIENTS,
}
_HALF_PRECISION = {80: _A100, 90: _HOPPER}
_TABLE_GRADIENTS: dict[int, tuple[Shape, ...]] = {
    64: (Shape(64, 32), Shape(16, 64)),
    128: (Shape(64, 32), Shape(16, 32)),
    256: (Shape(32, 32, 4, 1), Shape(16, 32, 4, 1)),
    384: (Shape(16, 16, 8, 2),),
    576: (Shape(16, 16, 8, 2),),
}
# True float32 has no tensor cores, and larger tiles only spill.
_FLOAT32 = {64: Shape(32, 32), 128: Shape(32, 16), 256: Shape(16, 16)}
_FLOAT32 |= dict.fromkeys((384, 576), Shape(16, 16, 8, 1))
# Backward has two tiles of each side in shared memory, and `tl.dot` sums over no fewer than 16 tokens.
_FLOAT32_GRADIENTS_IN_99_KB = _FLOAT32 | {384: Shape(8, 16, 8, 1), 576: Shape(4, 16, 8, 1)}


# What runs the kernels on tensors that are not on a GPU. A simulator of compiled code puts its GPU here.
stand_in = INTERPRETER


def describe(device: torch.device) -> Machine:
    return _describe_gpu(device) if device.type == "cuda" else stand_in


@cache
def _describe_gpu(device: torch.device) -> Machine:
    import torch  # `attnspec explain` reads the tables without it

    found = torch.cuda.get_device_properties(device)
    return Machine(10 * found.major + found.minor, found.multi_processor_count, found.name)


def choose(
    kernel: Kernel, machine: Machine, dim: int, itemsize: int, length: int, score_reads: bool = False
) -> Tuning:
    """`dim` is the larger head size. Only the interpreter's choice depends on the length."""
    if machine == INTERPRETER:
        # Its time goes by the visit, whatever the size. About four tiles a side reach every kind of edge.
        size = min(max(16, padded(length) // 4), 256)
        return Tuning((Shape(size, size),), Shape(4 * size, 1), 16, machine.processors, 2, size)
    widest = None
    if (kernel, machine.capability) == ("grad_kv", 90) and 64 < dim <= 128 and not score_reads:
        widest = Shape(128, 64, 8, 3 if dim > 80 else 2)  # it fills the registers; 64 + 16 spills in 3 stages
    dim = next(size for size in _HEAD_SIZES if size >= dim)
    lists = Shape(2048 // min(padded(dim), 512), 1, 4, 1)
    if itemsize == 4:
        fits = kernel == "forward" or machine.capability in (80, 90)
        shape = (_FLOAT32 if fits else _FLOAT32_GRADIENTS_IN_99_KB)[dim]
        return Tuning((shape,), lists, 32, 2 * machine.processors, 32)
    if kernel == "grad_tables":
        shapes = _TABLE_GRADIENTS[dim]
    else:
        shapes = _HALF_PRECISION.get(machine.capability, _ANY_GPU)[kernel][dim]
    return Tuning(shapes, lists, 128, 2 * machine.processors, 32, widest=widest)


def for_decoding(machine: Machine, dim: int, itemsize: int, group: int, length: int) -> Shape:
    """Here the held side is the query heads that share a KV head."""
    if machine == INTERPRETER:
        return Shape(16, choose("forward", machine, dim, itemsize, length).shapes[0].streamed)
    if dim > 256:
        if itemsize == 4:
            return Shape(16, 16, 8, 1)
        heads = min(padded(group), 32)
        return Shape(heads, 32, 8, 3) if machine.capability == 90 else Shape(heads, 16, 8, 2)
    keys = max(16, 16384 // (max(128, padded(dim)) * itemsize))
    if itemsize == 4:
        return Shape(16, keys)
    return Shape(min(padded(group), keys, 64 if machine.capability == 90 else 32), keys, 4, 3)


def scanned_keys(machine: Machine, shape: Shape) -> int:
    """How many keys a decoding program tests at a time, where a query does not see all in its ranges."""
    return 2 * shape.streamed if machine == INTERPRETER else 512


def vector_copies(machine: Machine, shape: Shape) -> int:
    """For `walk.load_vector`. Only Hopper's large tiles gain enough to pay for the shared memory."""
    if shape.streamed == 1:
        return 1
    if machine == INTERPRETER:
        return 2
    return 32 * shape.warps // shape.streamed if machine.capability == 90 and shape.held >= 64 else 1


def piece_width(dim: int) -> int:
    """Tensors in a kernel are a power of two wide, so a head is held in pieces: 576 as 4 * 128 + 64."""
    half = padded(dim) // 2
    return 128 if dim > 256 else half if half >= 64 and 2 * dim <= 3 * half else padded(dim)


def joining_warps(dim: int) -> int:
    """For the kernels that join shares, which hold 16 rows of a whole padded head."""
    return max(4, padded(dim) // 64)


def padded(size: int) -> int:
    """The power of two that holds it, and that `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())
