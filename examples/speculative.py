"""Speculative decoding with a tree of drafts: one call of a large model checks a small one's guesses.

The text is that of greedy decoding. Here the small model is the large one with a little noise on its weights.
"""

import copy

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import attnspec
import attnspec.hf


def guesses(drafter, text, widths=(3, 2, 1)):
    """Returns likely ways to go on from the text's last token. At depth d, each has `widths[d]` children."""
    ways = [text[-1:]]
    for width in widths:
        tree = attnspec.prefix_tree([text[:-1] + way for way in ways])
        ends = torch.stack([path[-1] for path in tree.paths])
        best = drafter(tree.input_ids, parents=tree.parents, use_cache=False).logits[0, ends].topk(width)
        ways = [
            [*way, token] for way, tokens in zip(ways, best.indices.tolist(), strict=True) for token in tokens
        ]
    return ways


@torch.no_grad()
def generate(model, drafter, prompt, new_tokens):
    """Returns the prompt with that many more tokens, and how many steps of `model` they took."""
    text = list(prompt)
    cache = model(torch.tensor([text[:-1]])).past_key_values  # the last token is the root of the drafts
    steps = 0
    while len(text) < len(prompt) + new_tokens:
        tree = attnspec.prefix_tree(guesses(drafter, text))
        wanted = model(tree.input_ids, parents=tree.parents, cache=cache).logits[0].argmax(-1)
        # A draft is right if the model wants it after its parent. Take the longest run of right ones.
        is_right = (tree.input_ids[0] == wanted[tree.parents[0]]) | (tree.parents[0] == -1)
        accepted = max((path[is_right[path].cumprod(0).bool()] for path in tree.paths), key=len)
        cache.keep(accepted[None])
        text += wanted[accepted].tolist()
        steps += 1
    return text[: len(prompt) + new_tokens], steps


def main():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=100, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    model = attnspec.hf.apply(AutoModelForCausalLM.from_config(config).eval(), "sinks(2) | local(16); global")
    drafter = copy.deepcopy(model)
    for weight in drafter.parameters():
        weight.data += 0.004 * torch.randn_like(weight)

    prompt = torch.randint(100, (30,))
    text, steps = generate(model, drafter, prompt.tolist(), new_tokens=40)
    greedy = model.generate(prompt[None], max_new_tokens=40, do_sample=False, eos_token_id=None)
    print(f"40 tokens in {steps} steps")
    assert text == greedy[0].tolist()


if __name__ == "__main__":
    main()
