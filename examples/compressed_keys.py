"""DeepSeek V4's attention: a window on the tokens, and a compressed key for each whole block so far.

The compressed keys are another sequence, so they take a `cross` layer. The two results then merge into one
softmax by their log-sum-exps. To see only the blocks that an indexer picks, add `& links(picks)`.
"""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import attnspec


class CompressedAttention(nn.Module):
    def __init__(self, head_dim, window=128, block=16):
        super().__init__()
        self.block = block
        self.gate = nn.Linear(head_dim, head_dim)
        self.near = attnspec.compile(f"local({window})")[0]
        self.far = attnspec.compile(f"cross; where((j + 1) * {block} <= i + 1)")[0]

    def compress(self, kv):
        """Returns a weighted mean of each whole block. As in the model, a token's key is its value too."""
        blocks = kv[:, :, : kv.shape[2] // self.block * self.block].unflatten(2, (-1, self.block))
        return (self.gate(blocks).softmax(3) * blocks).sum(3)

    def forward(self, q, kv):
        """q is (batch, heads, length, head_dim), and kv has one head."""
        compressed = self.compress(kv)
        near = self.near(q, kv, kv, return_lse=True)
        far = self.far(q, compressed, compressed, return_lse=True)
        return attnspec.merge(*zip(near, far, strict=True))[0]


def with_dense_mask(layer, q, kv, window=128):
    """Returns the same from one softmax over both kinds of keys."""
    compressed = layer.compress(kv)
    i = torch.arange(q.shape[2])[:, None]
    in_window = (i >= i.T) & (i - i.T < window)
    is_complete = torch.arange(compressed.shape[2]) < (i + 1) // layer.block
    keys = torch.cat([kv, compressed], 2)
    mask = torch.cat([in_window, is_complete], 1)
    return scaled_dot_product_attention(q, keys, keys, mask, enable_gqa=True)


def main():
    layer = CompressedAttention(head_dim=32)
    q, kv = torch.randn(1, 4, 500, 32), torch.randn(1, 1, 500, 32, requires_grad=True)
    out, expected = layer(q, kv), with_dense_mask(layer, q, kv)
    torch.testing.assert_close(out, expected)
    gradients = (torch.autograd.grad(x.square().sum(), (kv, layer.gate.weight)) for x in (out, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
    print("the output and its gradients equal those under a dense mask")


if __name__ == "__main__":
    main()
