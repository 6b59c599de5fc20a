"""MoBA, a mixture of block attention: each query picks the blocks whose mean key suits it best.

The choice has no weights and no gradient, so all of it is in the pattern. moba.attn has a whole model's.
"""

import torch
from torch import nn

import attnspec


class MoBA(nn.Module):
    def __init__(self, d_model, heads, block=512, picks=2):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(d_model, 3 * d_model, bias=False)
        self.out = nn.Linear(d_model, d_model, bias=False)
        self.attend = attnspec.compile(f"chunked({block}) | top({picks}, block={block})")[0]

    def forward(self, x, document_ids=None):
        """`x` is (batch, length, d_model). Blocks start afresh in each packed document."""
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(q, k, v, document_ids=document_ids).transpose(1, 2).flatten(2))


if __name__ == "__main__":
    layer = MoBA(d_model=128, heads=2)
    loss = layer(torch.randn(1, 4096, 128)).square().mean()
    loss.backward()
    print(f"loss {loss.item():.4f}")
