"""A stand-in for `sdpa.kernels` that records the calls to SDPA's kernels."""

from typing import NamedTuple

from attnspec.runtime import compat


class KernelCall(NamedTuple):
    name: str  # such as "cudnn" or "flash_backward"
    arguments: tuple
    results: tuple


class RecordedKernels:
    def __init__(self):
        self.calls = []

    @property
    def names(self):
        return [call.name for call in self.calls]

    def __getattr__(self, name):
        def run(*arguments, **keywords):
            results = getattr(compat.sdpa_kernels, name)(*arguments, **keywords)
            self.calls.append(KernelCall(name, arguments, results))
            return results

        return run


def addresses(tensors):
    return [x.data_ptr() for x in tensors]
