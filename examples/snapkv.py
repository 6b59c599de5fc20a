"""SnapKV (Li et al., 2024): after a prompt, each head keeps the keys that the prompt's end attends to most.

python examples/snapkv.py [MODEL]
"""

import inspect
import sys
import textwrap

import torch
from torch.nn.functional import max_pool1d
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnspec.hf


@torch.no_grad()
def snap(model, ids, keep, window=32):
    """Returns a cache of all but the last of the ids, in which each KV head has at most `keep` keys."""
    cache = attnspec.hf.new_cache(model)
    model(ids[:, : -window - 1], cache=cache, logits_to_keep=1)
    attentions = model(ids[:, -window - 1 : -1], cache=cache, output_attentions=True).attentions
    for layer, weights in enumerate(attentions):
        _, _, held = cache.read(layer)
        votes = weights.sum(2).unflatten(1, (held.shape[1], -1)).sum(2)  # of the queries, for each KV head
        votes = max_pool1d(votes, 13, stride=1, padding=6)  # neighbours stay too, such as a number's digits
        votes[..., -window:] = torch.inf
        cache.drop(layer, held.scatter(2, votes.topk(keep).indices, False))
    return cache


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = attnspec.hf.apply(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    filler = inspect.getsource(textwrap)
    prompt = f"{filler[:4000]}\nThe door code is 48213.\n{filler[4000:12000]}\nAs I said, the door code is"
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    for keep in ids.shape[1] - 1, 256:
        cache = snap(model, ids, keep)
        size = cache.nbytes
        answer = model.generate(ids, cache=cache, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        print(f"{keep:>5,} keys a head, {size / 2**20:5.1f} MiB: {tokenizer.decode(answer)!r}")
