"""Saves models' caches of the kinds "hf cache", "hf deferred cache" and "built cache", to `model-caches.pt`.

Run it as a module at commit ead4afa. Each sample is the pickled cache, and what `go_on` gave there.
"""

import io
import sys
import zlib
from contextlib import suppress
from unittest import mock

import torch

import attnspec
import attnspec.hf
from tests.hf.models import patterned
from tests.stored.objects import IDS, MASK, numbers

NAMES = "plain", "padded", "packed", "labelled", "compiled", "built"
SAVED = 10  # the tokens that each cache holds
# The first row's second document starts at the last saved token, so a rollback returns to its first.
DOCUMENTS = (torch.arange(14) >= torch.tensor([[SAVED - 1], [5]])).long()
POSITIONS = torch.arange(14) - DOCUMENTS * torch.tensor([[SAVED - 1], [5]])


def make_model(name):
    if name != "built":
        return patterned("llama", "sinks(1) | local(3)")
    model = attnspec.build("mamba; sinks(1) | local(3)", 16, 2)
    for weight in model.parameters():
        weight.data = numbers(*weight.shape) / 3
    return model


def call(name, model, cache, start, end, rows=(0, 1)):
    """Returns the output for those tokens of those rows, and the cache."""
    new = list(rows), slice(start, end)
    if name == "built":
        arrays = {"attention_mask": MASK[new], "document_ids": DOCUMENTS[new]}
        return model(numbers(2, 14, 16)[new], cache=cache, **arrays), cache
    keywords = {
        "padded": {"attention_mask": MASK[list(rows), :end]},
        "packed": {"position_ids": POSITIONS[new]},
        "labelled": {"document_ids": DOCUMENTS[new] + 5},
    }
    output = model(IDS[new], cache=cache, **keywords.get(name, {}))
    return output.logits, output.cache


def go_on(name, model, cache):
    """Reorders the cache, takes tokens back, and returns the outputs of two more calls."""
    rows = [1, 0, 0]
    back = 1 if name == "compiled" else 2
    if name == "built":
        cache.reorder(rows)
        cache.rollback(back)
    else:
        cache.reorder_cache(torch.tensor(rows))
        cache.crop(-back)
    return [call(name, model, cache, *span, rows)[0] for span in ((SAVED - back, 11), (11, 14))]


def pickled(cache):
    torch.save(cache, file := io.BytesIO())
    return zlib.compress(file.getvalue())


@torch.no_grad()
def main(path):
    torch.use_deterministic_algorithms(True)  # so that spare slots hold NaN, and not what was in memory
    samples = {}
    for name in NAMES:
        model = make_model(name)
        if name == "compiled":
            _, cache = call(name, torch.compile(model, backend="eager", fullgraph=True), None, 0, SAVED)
        else:
            cache = model.new_cache(3) if name == "built" else attnspec.hf.new_cache(model, 3)
            call(name, model, cache, 0, SAVED)
        samples[name] = pickled(cache), go_on(name, model, cache)

    model = make_model("plain")
    cache = attnspec.hf.new_cache(model, 3)
    samples["empty"] = pickled(cache), None
    model.lm_head.register_forward_hook(mock.Mock(side_effect=MemoryError))
    with suppress(MemoryError):
        call("plain", model, cache, 0, SAVED)
    samples["failed"] = pickled(cache), None
    torch.save(samples, path)


if __name__ == "__main__":
    main(sys.argv[1])
