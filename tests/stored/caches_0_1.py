"""Saves a sample of each kind of KV cache that release 0.1 had. Run it with that release's source.

Each sample is the pickled cache, and what that release gave for the calls that come next. Those calls, and
the weights of the models, are seeded and made again here.
"""

import copy
import io
import sys
import zlib

import torch

import attnspec

# For each stack: its text, the keywords that its calls have, and the lengths of the calls before it is saved.
STACKS = {
    "layers": ("local(3); global; strided(4) | sinks(1) with softcap=5", (), (9, 1, 1)),
    "heads": ("where(h < 2) | local(2)", (), (20, 1)),
    "padding": ("sinks(2) | local(3); global", ("attention_mask",), (9, 1, 2)),
    "documents": ("sinks(1) | local(3); global", ("attention_mask", "document_ids"), (9, 1)),
    "inputs": ("input tag\nlocal(2) | same(tag)", ("inputs",), (9, 1)),
    "pages": ("local(40); global", (), (70, 30, 1)),
    "unused": ("local(3)", (), ()),
    "ahead": ("input tag\nlocal(2) | ahead(same(tag) & where(tag[i] > 0))", ("inputs",), (12,)),
}
MODELS = ("built", "llama", "llama streaming", "llama packed", "jamba")


def stack_calls(name):
    """Returns the calls before the cache is saved, and those after."""
    _, keywords, lengths = STACKS[name]
    saved = sum(lengths)
    generator = torch.Generator().manual_seed(0)
    column = torch.arange(saved + 30)
    q, k, v = (torch.randn(3, heads, len(column), 4, generator=generator) for heads in (4, 2, 2))
    # The second row is padded around the point of saving, and the third has no real token by then.
    real = torch.stack([column >= 0, (column - saved).abs() > 2, column > saved])
    ids = torch.stack([column // 6 - 1, column // 11 + 5, column // 20])
    tag = torch.stack([column % 3, column % 5 * 100_000, -column // 4])
    if name == "ahead":
        tag = ((column >= 1) & (column < 4)).long()[None] * 7

    def call(start, count):
        span = slice(start, start + count)
        arrays = {"attention_mask": real[:, span], "document_ids": ids[:, span]}
        arrays["inputs"] = {"tag": tag[:, span]}
        tensors = {"q": q[:, :, span], "k": k[:, :, span], "v": v[:, :, span]}
        return tensors | {keyword: arrays[keyword] for keyword in keywords}

    before = [call(sum(lengths[:index]), count) for index, count in enumerate(lengths)]
    if not before:
        return [], [call(0, 5), call(5, 1)]
    return [*before, call(saved, 1), 1], [2, call(saved - 2, 1), call(saved - 1, 3), call(saved + 2, 25)]


def run_stack(stack, cache, calls):
    outputs = []
    for call in calls:
        if isinstance(call, int):
            cache.rollback(call)
        else:
            outputs.append([layer(**call, cache=cache) for layer in stack])
    return outputs


def make_model(name):
    if name == "built":
        model = attnspec.build("mamba; local(3); global", d_model=8, heads=2, backend="blocksparse")
    else:
        import transformers

        from attnspec import hf

        sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
        text = "model heads=2\nsinks(1) | local(4)"
        if name == "jamba":
            sizes |= {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
            sizes |= {"num_experts_per_tok": 1, "use_mamba_kernels": False}
            text = "mamba; local(4)"
        config = transformers.AutoConfig.for_model(name.split()[0], **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        hf.apply(model, text, streaming=name == "llama streaming", backend="blocksparse")
    generator = torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        weight.data = torch.randn(weight.shape, generator=generator) / 2
    return model.eval()


def run_model(name, model, cache, spans):
    """Returns the real tokens' outputs for those spans of columns. A number rolls back so many."""
    generator = torch.Generator().manual_seed(1)
    hidden = torch.randn(2, 16, 8, generator=generator)
    column = torch.arange(16)
    real = torch.stack([column >= 0, column >= 3])
    outputs = []
    for span in spans:
        if isinstance(span, int):
            cache.rollback(span) if name == "built" else cache.crop(-span)
            continue
        if name == "built":
            ids = (column // 7 - 1)[None, span]
            out = model(hidden[:, span], attention_mask=real[:, span], document_ids=ids, cache=cache)
        else:
            positions = (real.cumsum(1) - 1).clamp(min=0)
            if name == "llama packed":
                positions = positions.where(column < 6, column - 6)
            arrays = {"attention_mask": real[:, : span.stop], "position_ids": positions[:, span]}
            out = model(inputs_embeds=hidden[:, span], past_key_values=cache, **arrays).logits
        outputs.append(out[real[:, span]])
    return outputs


def later_spans(name):
    return [slice(10, 11), slice(11, 16)] if name == "jamba" else [2, slice(8, 9), slice(9, 16)]


@torch.no_grad()
def save(path):
    from attnspec import hf

    samples = {}
    for name, (text, _, _) in STACKS.items():
        stack = attnspec.compile(text, backend="blocksparse")
        cache = stack.new_cache(rollback=3)
        before, after = stack_calls(name)
        run_stack(stack, cache, before)
        samples[name] = pickled(cache), run_stack(stack, copy.deepcopy(cache), after)
    for name in MODELS:
        model = make_model(name)
        cache = model.new_cache(3) if name == "built" else hf.new_cache(model, 0 if name == "jamba" else 3)
        run_model(name, model, cache, [slice(0, 9), slice(9, 10)])
        samples[name] = pickled(cache), run_model(name, model, cache, later_spans(name))
    torch.save(samples, path)


def pickled(cache):
    """Returns the bytes of `torch.save`, compressed."""
    file = io.BytesIO()
    torch.save(cache, file)
    return zlib.compress(file.getvalue())


if __name__ == "__main__":
    torch.use_deterministic_algorithms(True)  # which fills the pages' unused memory with NaN
    save(sys.argv[1])
