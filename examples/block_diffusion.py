"""Block diffusion's training mask (Arriola et al., 2025): all blocks of a text are denoised in one call.

The row holds a noisy copy of the text and then the clean one. A noisy token sees its own noisy block, and the
clean blocks before it. A clean token sees the clean blocks up to its own.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention

import attnspec

PATTERN = """
bidirectional
let size = 16
def is_clean(token) = token >= n // 2
def block(token) = token % (n // 2) // size

where(not is_clean(i) and not is_clean(j) and block(j) == block(i))
| where(not is_clean(i) and is_clean(j) and block(j) < block(i))
| where(is_clean(i) and is_clean(j) and block(j) <= block(i))
"""


def block_by_block(noisy, clean, size=16):
    """Returns the same as sampling would compute it. Both arguments are q, k and v, stacked."""
    outputs = []
    for own in noisy, clean:
        for start in range(0, clean.shape[3], size):
            q, k, v = own[..., start : start + size, :]
            _, earlier_k, earlier_v = clean[..., :start, :]
            outputs.append(
                scaled_dot_product_attention(q, torch.cat([earlier_k, k], 2), torch.cat([earlier_v, v], 2))
            )
    return torch.cat(outputs, 2)


def main():
    noisy, clean = torch.randn(2, 3, 1, 4, 256, 32)
    out = attnspec.attention(*torch.cat([noisy, clean], 3), PATTERN)
    torch.testing.assert_close(out, block_by_block(noisy, clean))
    print(f"{attnspec.pairs(PATTERN, 512):,} of {512**2:,} pairs")


if __name__ == "__main__":
    main()
