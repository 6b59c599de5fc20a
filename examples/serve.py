"""Serve a queue of requests from one cache. A row whose request has ended takes the next one.

A request is a document. Its id is new to its row, so the cache drops the row's old keys and leaves the other
rows alone. Its prompt goes in the same call as their single tokens, which are padded.
"""

from dataclasses import dataclass, field

import torch
from torch import nn

import attnspec

VOCABULARY = 256


@dataclass
class Request:
    number: int
    prompt: list[int]
    wanted: int  # tokens
    answer: list[int] = field(default_factory=list)


class LanguageModel(nn.Module):
    def __init__(self, pattern, width=64):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.blocks = attnspec.build(pattern, d_model=width, heads=4)

    def forward(self, tokens, **keywords):
        """Each row's next token."""
        return self.head(self.blocks(self.embed(tokens), **keywords)[:, -1]).argmax(-1)


@torch.no_grad()
def serve(model, cache, requests, rows):
    """Yields each request when its answer is complete."""
    queue, running = iter(requests), [None] * rows
    while any(running := [request or next(queue, None) for request in running]):
        news = [(request.answer[-1:] or request.prompt) if request else [] for request in running]
        longest = max(map(len, news))
        tokens = torch.tensor([[-1] * (longest - len(new)) + new for new in news])
        ids = torch.tensor([[request.number if request else 0] * longest for request in running])
        chosen = model(tokens.clamp(min=0), attention_mask=tokens >= 0, document_ids=ids, cache=cache)
        for row, request in enumerate(running):
            if request:
                request.answer.append(int(chosen[row]))
                if len(request.answer) == request.wanted:
                    running[row] = None
                    yield request


if __name__ == "__main__":
    model = LanguageModel("local(64) x2; global if h == 0 else sinks(4) | local(64)")
    sizes = torch.randint(1, 40, (12, 2)).tolist()
    requests = [
        Request(number, torch.randint(VOCABULARY, (20 * size,)).tolist(), wanted)
        for number, (size, wanted) in enumerate(sizes)
    ]
    cache = model.blocks.new_cache()
    for done in serve(model, cache, requests, rows=4):
        print(
            f"request {done.number:2}: {len(done.prompt):3} tokens in, {len(done.answer):2} out; "
            f"the cache holds {cache.nbytes / 1e3:.0f} kB"
        )
