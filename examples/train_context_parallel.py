"""Train one model on sequences that several processes share.

Each process holds a part of every sequence. Attention fetches the keys that the pattern needs from
the others, and DDP averages the weights' gradients. It uses GPUs where there are any.

    torchrun --nproc-per-node 2 examples/train_context_parallel.py
"""

import argparse
import os

import torch
import torch.distributed as dist

# DDP imports this late, and its default arguments would then keep the process group alive for good. A gloo
# thread that is still freeing tensors while Python exits aborts the process.
import torch.distributed.nn
from torch import nn

import attnspec

PATTERN = "local(64) x2; global"
SYMBOLS, WIDTH, BATCH = 32, 32, 2


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, WIDTH)
        self.blocks = attnspec.build(PATTERN, d_model=WIDTH, heads=2)
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, tokens, sharded):
        return self.head(self.blocks(self.embed(tokens), sharded=sharded))


def sequences(length, generator):
    """Each sequence counts in a step of its own, which only the earlier tokens give away."""
    start = torch.randint(SYMBOLS, (BATCH, 1), generator=generator)
    step = torch.randint(1, 4, (BATCH, 1), generator=generator)
    return (start + step * torch.arange(length)) % SYMBOLS


def train(length, steps, device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = LanguageModel().to(device)
    sharded = attnspec.context_parallel(model.blocks.stack, length)
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    own = sharded.positions
    if rank == 0:
        print(f"{PATTERN}: {length} tokens on {ranks} ranks, {sharded.assignment}")

    data = torch.Generator().manual_seed(0)  # the ranks share sequences, so they draw the same ones
    for step in range(steps):
        tokens = sequences(length + 1, data).to(device)
        logits = model(tokens[:, own], sharded)
        # Shares may differ by a token, so take the sum over this one and divide by the whole.
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, own + 1], reduction="sum")
        loss = loss / (BATCH * length)
        optimizer.zero_grad()
        (loss * ranks).backward()  # DDP divides by the ranks
        optimizer.step()
        if step % 10 == 0 or step == steps - 1:
            dist.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step}: loss {total.item():.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=2048, help="tokens in a whole sequence")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(arguments.length, arguments.steps, device)
    dist.destroy_process_group()  # with the DDP model gone, this ends the group's threads


if __name__ == "__main__":
    main()
