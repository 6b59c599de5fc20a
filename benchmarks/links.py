"""Patterns whose links are chosen at run time, at the sizes of the models that use them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LinkCase:
    text: str
    length: int
    heads: int
    kv_heads: int
    dim: int
    links: int  # for each query
    block: int

    @property
    def has_table(self) -> bool:
        return "links(" in self.text

    def tensors(self, device: str = "cpu", dtype: torch.dtype = torch.float32) -> list[Tensor]:
        counts = self.heads, self.kv_heads, self.kv_heads
        return [torch.randn(1, heads, self.length, self.dim, device=device, dtype=dtype) for heads in counts]

    def inputs(self, device: str = "cpu") -> dict[str, Tensor]:
        """Distinct blocks up to each query's own, one from each of as many equal stretches, in no order."""
        if not self.has_table:
            return {}
        available = torch.arange(self.length, device=device, dtype=torch.int32)[:, None] // self.block + 1
        stretch = torch.randperm(self.links, device=device, dtype=torch.int32)
        lo, hi = (available * (stretch + step) // self.links for step in (0, 1))
        offset = torch.randint(2**20, lo.shape, device=device, dtype=torch.int32) % (hi - lo).clamp(min=1)
        return {"picks": (lo + offset).masked_fill_(lo == hi, -1)}

    def pairs(self, inputs: dict[str, Tensor]) -> int:
        position = torch.arange(self.length)
        if not self.has_table:  # its own block up to itself, and whole blocks before that
            keys = position % self.block + 1 + (position // self.block).clamp(max=self.links) * self.block
        else:
            picks = inputs["picks"].cpu()
            keys = (position.int()[:, None] + 1 - picks * self.block).clamp_(0, self.block) * (picks >= 0)
        return int(keys.sum()) * self.heads


LINK_CASES = {
    "moba": LinkCase("chunked(512) | top(3, block=512)", 2**15, 8, 8, 64, 3, 512),
    "nsa": LinkCase("input picks; links(picks, block=64, query_block=1)", 2**15, 16, 1, 64, 16, 64),
    "deepseek": LinkCase("input picks; links(picks)", 2**16, 16, 1, 128, 2048, 1),
}
