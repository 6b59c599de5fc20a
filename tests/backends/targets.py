"""Each backend, on the device where it runs: CUDA if there is one."""

from typing import NamedTuple

import pytest
import torch

import attnspec
from attnspec.backends import registry
from attnspec.testing.case import Case
from attnspec.testing.checks import check_case
from tests.modes import INTERPRETS


class Target(NamedTuple):
    backend: str
    device: str

    def __str__(self):
        return self.backend

    @property
    def is_interpreted(self):
        return self.backend == "triton" and INTERPRETS

    def takes(self, dtype):
        return registry.refusal(self.backend, torch.device(self.device), dtype) is None

    def randn(self, *shape, dtype=torch.float32, grad=False):
        return torch.randn(shape, device=self.device, dtype=dtype, requires_grad=grad)

    def qkv(self, *shape, **options):
        return [self.randn(*shape, **options) for _ in range(3)]

    def attend(self, text, q, k, v, **keywords):
        return attnspec.attention(q, k, v, text, backend=self.backend, **keywords)

    def check(self, text, **case):
        """Values and gradients against the reference."""
        case = Case(**case)
        if not self.takes(getattr(torch, case.dtype)):
            pytest.skip(f"{self.backend} does not take {case.dtype} on {self.device}")
        check_case(self.backend, text, case, checks=("values", "gradients"), device=self.device)


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TARGETS = [Target("triton", DEVICE), Target("blocksparse", DEVICE), Target("reference", "cpu")]
if DEVICE == "cpu" or Target("cpu", "cpu").takes(torch.float32):  # a bare checkout on a GPU has no cpu kernel
    TARGETS.insert(0, Target("cpu", "cpu"))
