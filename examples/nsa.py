"""Native sparse attention (NSA): gates mix attention to block summaries, to picked blocks and to a window.

The weights on the summaries say which blocks to pick, so the first branch trains the choice of the second.
Here a summary is a linear map of one block. The paper's are MLPs of shorter stretches, which overlap.
"""

import torch
from torch import nn

import attnspec

CHUNK = 512  # queries whose weights on the summaries are held at once


class NSA(nn.Module):
    def __init__(self, d_model, heads, kv_heads, block=64, picks=14, window=512):
        super().__init__()
        self.dim, self.block, self.picks = d_model // heads, block, picks
        self.q = nn.Linear(d_model, d_model, bias=False)
        self.kv = nn.Linear(d_model, 6 * kv_heads * self.dim, bias=False)  # each branch has its own
        self.summarize_k = nn.Linear(block * self.dim, self.dim, bias=False)
        self.summarize_v = nn.Linear(block * self.dim, self.dim, bias=False)
        self.gates = nn.Linear(d_model, 3 * heads)
        self.out = nn.Linear(d_model, d_model, bias=False)
        # Key j is the summary of block j, which a query sees once that block is complete.
        self.compressed = attnspec.compile(f"cross; where(j < (i + 1) // {block})")[0]
        # The first block and the query's own are always seen. by_slot gives packed documents their own rows.
        self.selected = attnspec.compile(
            f"input picked; links(picked, block={block}, by_slot=true) | sinks({block}) | chunked({block})"
        )[0]
        self.window = attnspec.compile(f"local({window})")[0]

    def forward(self, x, document_ids=None):
        """`x` is (batch, length, d_model)."""
        rows, length, _ = x.shape
        batch = attnspec.prepare(document_ids=document_ids)
        position = batch.positions(rows, length).to(x.device).expand(rows, -1)
        document = (position == 0).cumsum(1)
        q = self.q(x).unflatten(2, (-1, self.dim)).transpose(1, 2)
        k, v = self.kv(x).unflatten(2, (2, 3, -1, self.dim)).permute(2, 3, 0, 4, 1, 5)

        # The last slot of each whole block. A row that has fewer blocks than fit is padded.
        is_last = (position + 1) % self.block == 0
        last = is_last.argsort(dim=1, descending=True, stable=True)[:, : length // self.block]
        is_real = is_last.gather(1, last)
        summary_k = self.summarize_k(self.blocks_of(k[0], last))
        summary_v = self.summarize_v(self.blocks_of(v[0], last))
        compressed, lse = self.compressed(
            q,
            summary_k,
            summary_v,
            attention_mask=is_real,
            document_ids=document.gather(1, last),
            query_document_ids=document,
            return_lse=True,
        )
        picked = self.pick(q, summary_k, lse, position, last.where(is_real, length))
        selected = self.selected(q, k[1], v[1], batch=batch, inputs={"picked": picked})
        window = self.window(q, k[2], v[2], batch=batch)

        gates = self.gates(x).sigmoid().unflatten(2, (3, -1, 1)).permute(2, 0, 3, 1, 4)
        mixed = gates[0] * compressed + gates[1] * selected + gates[2] * window
        return self.out(mixed.transpose(1, 2).flatten(2))

    def blocks_of(self, x, last):
        """(batch, KV heads, blocks, block × dim): the tokens of each block, side by side."""
        slots = (last[..., None] + torch.arange(1 - self.block, 1, device=x.device)).clamp(min=0)
        return (
            x.take_along_dim(slots.flatten(1)[:, None, :, None], 2).unflatten(2, slots.shape[1:]).flatten(3)
        )

    @torch.no_grad()
    def pick(self, q, summary_k, lse, position, last):
        """(batch, KV heads, length, picks): the blocks that a KV head's queries weigh most, or -1."""
        q, lse = (x.unflatten(1, (summary_k.shape[1], -1)) for x in (q, lse))
        tables = []
        for slot in torch.arange(q.shape[3], device=q.device).split(CHUNK):
            scores = q[:, :, :, slot] @ summary_k[:, :, None].mT / self.dim**0.5
            weights = (scores - lse[..., slot, None]).exp().sum(2)
            # Links count blocks from the start of the query's document.
            start = (slot - position[:, slot])[:, None, :, None]
            number = (last[:, None, None] - start) // self.block
            is_open = (number > 0) & (number < position[:, None, slot, None] // self.block)
            is_open &= last[:, None, None] < slot[:, None]
            best = weights.where(is_open, -1).topk(min(self.picks, last.shape[1])).indices
            tables.append(number.where(is_open, -1).take_along_dim(best, 3).int())
        return torch.cat(tables, 2)


if __name__ == "__main__":
    layer = NSA(d_model=256, heads=8, kv_heads=1)
    loss = layer(torch.randn(1, 4096, 256)).square().mean()
    loss.backward()
    print(f"loss {loss.item():.4f}")
