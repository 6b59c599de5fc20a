"""A GRPO-style loss on one prompt with eight answers, which runs the prompt once and not eight times.

`python examples/grpo.py` uses a small random model. Give it the name of a pretrained one to use that.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import attnspec
import attnspec.hf


def tree_log_probs(model, prompt, answers):
    """Returns each answer's log-probabilities, token by token, from one call of a patterned model."""
    tree = attnspec.prefix_tree([torch.cat([prompt, answer]) for answer in answers])
    # A token is predicted at its parent's slot, so only those slots need logits.
    predicting = torch.cat([path[len(prompt) - 1 : -1] for path in tree.paths])
    logits = model(tree.input_ids, parents=tree.parents, logits_to_keep=predicting, use_cache=False).logits
    chosen = logits[0].log_softmax(-1).gather(1, torch.cat(answers)[:, None])[:, 0]
    return chosen.split([len(answer) for answer in answers])


def plain_log_probs(model, prompt, answers):
    """Returns the same from a call for each answer."""
    results = []
    for answer in answers:
        logits = model(torch.cat([prompt, answer])[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
        results.append(logits.log_softmax(-1).gather(1, answer[:, None])[:, 0])
    return results


def grpo_loss(log_probs, old_log_probs, rewards, clip=0.2):
    """PPO's clipped objective, in which an answer's advantage is its reward against the group's."""
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    losses = []
    for new, old, advantage in zip(log_probs, old_log_probs, advantages, strict=True):
        ratio = (new - old).exp()
        losses.append(-torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean())
    return torch.stack(losses).mean()


def main(name=None):
    torch.manual_seed(0)
    small = LlamaConfig(
        vocab_size=100, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    if name is None:
        model = AutoModelForCausalLM.from_config(small)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = torch.randint(model.config.vocab_size, (200,))
    answers = [torch.randint(model.config.vocab_size, (length,)) for length in range(20, 60, 5)]
    rewards = torch.rand(len(answers))

    def gradients(log_probs):
        loss = grpo_loss(log_probs, [x.detach() for x in log_probs], rewards)
        return torch.autograd.grad(loss, list(model.parameters()))

    expected = gradients(plain_log_probs(model, prompt, answers))
    attnspec.hf.apply(model)
    got = gradients(tree_log_probs(model, prompt, answers))
    error = max(((a - b).norm() / b.norm()).item() for a, b in zip(got, expected, strict=True))
    print(f"the gradients differ from the stock model's on eight rows by {error:.0e} of their norm")
    assert error < 1e-3


if __name__ == "__main__":
    main(*sys.argv[1:])
