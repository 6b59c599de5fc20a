"""A stand-in for Triton's driver. Triton compiles each launch as for a real GPU, and the PTX runs here."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from tests.simulator.decode import decode
from tests.simulator.launch import Hazard, KernelError, Launch, run_time_arguments

# The most bytes that one block may ask for, by compute capability. The simulator runs those up to 90.
SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}

_decode = lru_cache(maxsize=256)(decode)
_data_ptr = torch.Tensor.data_ptr
# Storages whose address was asked for, and so may be in a table of pointers.
_addressed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def without_ptxas() -> AbstractContextManager[Any]:
    """Makes a kernel's PTX its binary, which halves the time to compile. Such kernels are cached apart."""
    return patch.multiple(
        CUDABackend,
        make_cubin=lambda backend, ptx, *_: ptx.encode(),
        hash=lambda backend: f"ptx-{backend.target.arch}",
    )


@dataclass
class Device:
    capability: int = 90
    is_meant: Callable[[Hazard], bool] = lambda hazard: False  # any other hazard raises
    most_steps: int = 2**31  # instructions of warps in one launch
    launches: Counter[str] = field(default_factory=Counter)  # by the kernel's name
    places: set[str] = field(default_factory=set)  # each `file.py:line` that has run

    @contextmanager
    def active(self) -> Iterator["Device"]:
        """Meanwhile, `kernel[grid](...)` takes CPU tensors and runs here."""
        if triton.knobs.runtime.interpret:
            raise RuntimeError("Triton compiles nothing under TRITON_INTERPRET: unset it")
        with (
            # `set_active` has no way back: asking for the current driver raises where there is no GPU.
            patch.object(triton.runtime.driver, "_active", _Driver(self)),
            patch.object(torch.Tensor, "data_ptr", _noting_data_ptr),
            without_ptxas(),
        ):
            yield self

    def run(self, launch: Launch) -> None:
        order = np.random.default_rng(self.launches.total())
        self.launches[launch.name] += 1
        statements, hazards = launch.run(order, self.most_steps)
        self.places.update(statement.place for statement in statements)
        for hazard in hazards:
            if not self.is_meant(hazard):
                raise KernelError(hazard.message)


class _Driver:
    """What Triton asks of a driver and of its `utils`, to compile and launch a kernel."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.utils = self

    def get_current_device(self) -> str:
        return f"simulated sm_{self.device.capability}"  # Triton keeps compiled kernels under this key

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.device.capability, 32)

    def get_device_properties(self, device: str) -> dict[str, int]:
        return {"max_shared_mem": SHARED_MEMORY[self.device.capability]}

    def load_binary(self, name: str, ptx: bytes, *_: Any) -> tuple[None, bytes, int, int, int]:
        """Returns no module to unload, the function, its registers and spills, and the most threads."""
        return None, ptx, 0, 0, 1024

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return partial(_launch, source.signature, metadata)


def _launch(
    signature: dict, metadata: Any, x: int, y: int, z: int, stream: int, ptx: bytes, *rest: Any
) -> None:
    values = rest[4:]  # after two kinds of metadata, and two hooks
    arguments = [*run_time_arguments(values, signature.values())]
    storages = _reachable([argument.value for argument in arguments if argument.is_tensor])
    program = _decode(ptx.decode())
    launch = Launch(
        metadata.name, program, (x, y, z), metadata.num_warps, metadata.shared, arguments, storages
    )
    triton.runtime.driver.active.device.run(launch)


def _noting_data_ptr(tensor: torch.Tensor) -> int:
    _addressed.add(tensor.untyped_storage())
    return _data_ptr(tensor)


def _reachable(tensors: list[torch.Tensor]) -> set[torch.UntypedStorage]:
    """Returns the tensors' storages, and the live ones that an int64 tensor holds an address in."""
    storages = {x.untyped_storage() for x in tensors}
    words = np.concatenate([[0], *(x.flatten().numpy() for x in tensors if x.dtype == torch.int64)])
    for storage in _addressed:
        start = storage.data_ptr()
        if ((start <= words) & (words < start + storage.nbytes())).any():
            storages.add(storage)
    return storages
