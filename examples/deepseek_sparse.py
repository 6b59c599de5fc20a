"""DeepSeek's sparse attention: a light indexer picks each query's tokens, and all heads attend to those.

The choice has no gradient, so the indexer has a loss of its own: to predict, among the picked tokens, the
weights that the heads give them. Add it to the model's loss; neither reaches the other's weights. DeepSeek
first warms the indexer up beside dense attention, which here is `picks >= length`.

The indexer scores every pair, so its time is quadratic, but it holds only CHUNK rows of scores at once.
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import attnspec

CHUNK = 256


class SparseAttention(nn.Module):
    """The heads share one key and value a token, as they do a latent in DeepSeek's models."""

    def __init__(self, d_model, heads, picks=2048, index_heads=4, index_dim=32):
        super().__init__()
        self.dim, self.picks = d_model // heads, picks
        self.q = nn.Linear(d_model, d_model, bias=False)
        self.kv = nn.Linear(d_model, 2 * self.dim, bias=False)
        self.out = nn.Linear(d_model, d_model, bias=False)
        self.index_q = nn.Linear(d_model, index_heads * index_dim, bias=False)
        self.index_k = nn.Linear(d_model, index_dim, bias=False)
        self.index_weights = nn.Linear(d_model, index_heads, bias=False)
        # by_slot gives packed documents their own rows.
        self.attend = attnspec.compile("input picked; links(picked, by_slot=true)")[0]

    def forward(self, x, document_ids=None):
        """The output, shaped as `x`, (batch, length, d_model), and the indexer's loss."""
        rows, length, _ = x.shape
        batch = attnspec.prepare(document_ids=document_ids)
        position = batch.positions(rows, length).to(x.device).expand(rows, -1)
        start = (torch.arange(length, device=x.device) - position)[..., None]  # of each token's document
        q, (k, v) = self.q(x).unflatten(2, (-1, self.dim)), self.kv(x).chunk(2, 2)
        index_k, weights = self.index_k(x.detach()), self.index_weights(x.detach())
        index_q = self.index_q(x.detach()).unflatten(2, (-1, index_k.shape[2])) / index_k.shape[2] ** 0.5

        slots = self.pick(index_q, index_k, weights, start)
        picked = (slots - start)[:, None]  # links are positions in the document; a negative one is no link
        out = self.attend(q.transpose(1, 2), k[:, None], v[:, None], batch=batch, inputs={"picked": picked})

        chunks = zip(*(each.split(CHUNK, 1) for each in (q.detach(), index_q, weights, slots)), strict=True)
        loss = sum(checkpoint(divergence, *each, k.detach(), index_k, use_reentrant=False) for each in chunks)
        return self.out(out.transpose(1, 2).flatten(2)), loss / (rows * length)

    @torch.no_grad()
    def pick(self, index_q, index_k, weights, start):
        """(batch, length, picks): the slots of each query's best tokens, then -1."""
        slot, tables = torch.arange(start.shape[1], device=start.device), []
        for own in slot.split(CHUNK):
            products = torch.einsum("bihd,bjd->bihj", index_q[:, own], index_k)
            scores = (products.relu() * weights[:, own, :, None]).sum(2)
            is_open = (start[:, own] <= slot) & (slot <= own[:, None])
            best = scores.where(is_open, -torch.inf).topk(min(self.picks, len(slot))).indices
            tables.append(best.where(is_open.gather(2, best), -1))
        return torch.cat(tables, 1)


def divergence(q, index_q, weights, slots, k, index_k):
    """The KL divergence from the heads' mean weights to the indexer's, summed over some queries."""
    row, is_picked = torch.arange(len(q), device=q.device)[:, None, None], slots >= 0
    scores = q @ k[row, slots].mT / q.shape[3] ** 0.5
    target = scores.where(is_picked[:, :, None], -torch.inf).softmax(3).mean(2)
    guess = ((index_q @ index_k[row, slots].mT).relu() * weights[..., None]).sum(2)
    guess = guess.where(is_picked, -torch.inf).log_softmax(2).where(is_picked, 0)
    return nn.functional.kl_div(guess, target, reduction="sum")


if __name__ == "__main__":
    layer = SparseAttention(d_model=256, heads=8, picks=256)
    out, index_loss = layer(torch.randn(1, 4096, 256))
    (out.square().mean() + index_loss).backward()
    print(f"indexer's loss {index_loss.item():.4f}")
