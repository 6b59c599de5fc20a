"""The built-in tile shapes, by GPU architecture, head size and dtype.

A program (thread block) keeps a tile of **held** tokens in registers: queries, or keys for dK and dV. Tiles
of the other side are **streamed** past it, one **visit** for each. `choose` returns the shapes that a kernel
may use, and `covering.py` picks the one that wastes least on a given pattern.

The shapes were chosen from the compiled code's use of registers and shared memory, and not from timings.
`winners.py` keeps those that `attnspec tune` times on a real GPU. This file imports neither torch nor Triton,
so that `attnspec explain` can read it.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    import torch

Kernel = Literal["forward", "grad_q", "grad_kv", "grad_tables"]


class Machine(NamedTuple):
    """The GPU that runs the kernels, or Triton's interpreter."""

    capability: int  # 90 for sm_90; 0 for the interpreter
    processors: int  # streaming multiprocessors
    name: str = ""  # of a real GPU's model, under which `attnspec tune` stores its winners


class Shape(NamedTuple):
    """The tokens in a program's held tile and in a streamed one, and Triton's warps and pipeline stages."""

    held: int
    streamed: int
    warps: int = 4
    stages: int = 2

    @property
    def cost(self) -> int:
        """The cost of one visit, in pairs. Loading the streamed side weighs as much as 32 more rows would."""
        return (self.held + 32) * self.streamed


class Tuning(NamedTuple):
    """The shapes that one kernel may use on one machine, and the numbers by which the host plans its work."""

    shapes: tuple[Shape, ...]  # the fastest on full tiles first, then smaller ones for passes that it wastes
    lists: Shape  # for pairs that are gathered one by one
    listed_pair_cost: int  # what such a pair costs, in pairs of a tile
    workers: int  # programs that keep the machine busy
    shortest_split: int  # the fewest visits for each program, where several share a held tile
    redo: int = 16  # tokens a side, where a tile's result was not finite: few, to spare registers
    widest: Shape | None = None  # in the place of the first, for a pass of one interval and no bit mask


INTERPRETER = Machine(0, 4)
H100 = Machine(90, 132)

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
_HALF_PRECISION = {80: _A100, 90: _HOPPER}  # by capability; others get `_ANY_GPU`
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
    """Returns the machine that runs the kernels for tensors on that device."""
    return _describe_gpu(device) if device.type == "cuda" else stand_in


@cache
def _describe_gpu(device: torch.device) -> Machine:
    import torch  # `attnspec explain` reads the tables without it

    gpu = torch.cuda.get_device_properties(device)
    return Machine(10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.name)


def choose(
    kernel: Kernel, machine: Machine, dim: int, itemsize: int, length: int, score_reads: bool = False
) -> Tuning:
    """Returns a kernel's built-in tuning.

    `dim` is the larger head size, and `itemsize` the bytes of one of Q's numbers. `score_reads` says that the
    score loads tables or positions, which takes registers. Only the interpreter's choice goes by `length`.
    """
    if machine == INTERPRETER:
        # Its time goes by the visit, whatever the size. About four tiles a side reach every kind of edge.
        size = min(max(16, padded(length) // 4), 256)
        return Tuning(
            shapes=(Shape(size, size),),
            lists=Shape(4 * size, 1),
            listed_pair_cost=16,
            workers=machine.processors,
            shortest_split=2,
            redo=size,
        )
    widest = None
    if (kernel, machine.capability) == ("grad_kv", 90) and 64 < dim <= 128 and not score_reads:
        # It fills the registers. A head of up to 80, held in pieces of 64 and 16, would spill in 3 stages.
        widest = Shape(128, 64, 8, 3 if dim > 80 else 2)
    dim = next(size for size in _HEAD_SIZES if size >= dim)
    lists = Shape(2048 // min(padded(dim), 512), 1, 4, 1)
    workers = 2 * machine.processors
    if itemsize == 4:
        fits_shared_memory = kernel == "forward" or machine.capability in (80, 90)
        shape = (_FLOAT32 if fits_shared_memory else _FLOAT32_GRADIENTS_IN_99_KB)[dim]
        return Tuning((shape,), lists, listed_pair_cost=32, workers=workers, shortest_split=32)
    if kernel == "grad_tables":
        shapes = _TABLE_GRADIENTS[dim]
    else:
        shapes = _HALF_PRECISION.get(machine.capability, _ANY_GPU)[kernel][dim]
    return Tuning(shapes, lists, listed_pair_cost=128, workers=workers, shortest_split=32, widest=widest)


def for_decoding(machine: Machine, dim: int, itemsize: int, group: int, length: int) -> Shape:
    """Returns a decoding step's tile shape. Its held side is the `group` query heads that share a KV head."""
    if machine == INTERPRETER:
        return Shape(16, choose("forward", machine, dim, itemsize, length).shapes[0].streamed)
    if dim > 256:
        if itemsize == 4:
            return Shape(16, 16, 8, 1)
        heads = min(padded(group), 32)
        return Shape(heads, 32, 8, 3) if machine.capability == 90 else Shape(heads, 16, 8, 2)
    # A tile of keys takes at most 16 KB.
    keys = max(16, 16384 // (max(128, padded(dim)) * itemsize))
    if itemsize == 4:
        return Shape(16, keys)
    return Shape(min(padded(group), keys, 64 if machine.capability == 90 else 32), keys, 4, 3)


def scanned_keys(machine: Machine, shape: Shape) -> int:
    """Returns how many keys a decoding program tests at a time, where not all in its ranges are seen."""
    return 2 * shape.streamed if machine == INTERPRETER else 512


def vector_copies(machine: Machine, shape: Shape) -> int:
    """Returns how many copies of a streamed vector `walk.load_vector` loads, so that a thread has one entry.

    Only Hopper's large tiles gain enough to pay for the shared memory.
    """
    if shape.streamed == 1:
        return 1
    if machine == INTERPRETER:
        return 2
    if machine.capability == 90 and shape.held >= 64:
        return 32 * shape.warps // shape.streamed
    return 1


def piece_width(dim: int) -> int:
    """Returns the width of the pieces in which a kernel holds a head. The last piece may be narrower.

    Tensors in a kernel are a power of two wide. So 72 is held as 64 + 16, and 576 as 4 * 128 + 64.

    >>> [piece_width(dim) for dim in (40, 72, 128, 192, 576)]
    [64, 64, 128, 128, 128]
    """
    if dim > 256:
        return 128
    half = padded(dim) // 2
    if half >= 64 and dim <= half + half // 2:  # the second piece is then narrower than the first
        return half
    return padded(dim)


def joining_warps(dim: int) -> int:
    """Returns the warps of a kernel that joins partial results, 16 rows of a padded head at once."""
    return max(4, padded(dim) // 64)


def padded(size: int) -> int:
    """Returns the least power of two that holds `size`, and at least 16, the least that `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())
