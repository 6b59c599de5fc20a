"""How to use each object in `0.2/objects.pt`, which maps its name to its pickle and to what that use gave.

Models bring their weights. A cache goes on in the model that `MODELS_OF_CACHES` names.
"""

import pickle

import torch

import attnspec

MODELS_OF_CACHES = {f"{name} cache": name for name in ("built", "hybrid", "latent", "streaming", "t5")}
STACK = "input part; (chunked(4) | top(1, block=4)); same(part) & local(6) if h < 2 else random(2) | local(1)"


def numbers(*shape):
    return torch.arange(torch.Size(shape).numel()).mul(1.7).sin().view(shape)


IDS = (numbers(2, 14) * 14 + 25).long()
MASK = (torch.arange(14) >= torch.tensor([[0], [3]])).long()
PROMPT = 10  # the tokens that each cache holds


def run_model(name, model, cache=None, start=0, end=14):
    """Returns the model's output on those tokens, and its cache."""
    if name == "built":
        return model(numbers(2, 14, 16)[:, start:end], attention_mask=MASK[:, start:end], cache=cache), cache
    if name == "vit":
        return model(numbers(1, 3, 12, 12))[0], None
    given = {"input_ids": IDS[:, start:end], "attention_mask": MASK[:, :end]}
    if name == "t5":
        given = {"input_ids": IDS, "decoder_input_ids": IDS[:, start:end]}
    output = model(**given, **({} if cache is None else {"cache": cache}))
    return output[0], output.get("cache")


def run_stack(cache, start, end):
    qkv, part = numbers(3, 2, 4, 14, 8)[..., start:end, :], IDS[:, start:end] % 2
    layers = attnspec.compile(STACK)
    return [x(*qkv, attention_mask=MASK[:, start:end], inputs={"part": part}, cache=cache) for x in layers]


@torch.no_grad()
def use(name, value, pickles):
    """Returns tensors or text that show the object's meaning."""
    if name in MODELS_OF_CACHES:
        owner = MODELS_OF_CACHES[name]
        return run_model(owner, pickle.loads(pickles[owner]), value, PROMPT)[0]
    if name == "stack cache":
        value.rollback(1)
        return run_stack(value, PROMPT - 1, 14)
    if name == "block mask":
        return torch.from_numpy(value.to_dense())
    if isinstance(value, torch.nn.Module):
        return run_model(name, value)[0]
    return str(value)
