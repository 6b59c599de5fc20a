"""A stand-in for `torch.ops.aten` that records the calls to SDPA's kernels."""

from typing import NamedTuple

import torch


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
            results = getattr(torch.ops.aten, name)(*arguments, **keywords)
            short_name = name.removeprefix("_scaled_dot_product_").replace("_attention", "")
            self.calls.append(KernelCall(short_name, arguments, results))
            return results

        return run


def addresses(tensors):
    return [x.data_ptr() for x in tensors]
