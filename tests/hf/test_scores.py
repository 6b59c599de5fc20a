"""Scores and inputs with more axes, against the model's own eager attention under a dense bias."""

import pytest
import torch
import transformers as tf

import attnspec.hf
from tests.hf.models import assert_close, eager, generated, padded, patterned, tokens

N = 14
TEXT = """input width, table, gate, part
local(width[h]) | same(part) with score = qk + table[h, clamp(i - j, 0, 5)] + gate[b, h, j] + part[j] / 2"""


@pytest.fixture
def inputs():
    return {
        "width": torch.tensor([2, 9, 4, 1, 6, 3]),
        "part": torch.randint(3, (2, N)),
        "table": torch.nn.Parameter(torch.randn(6, 6)),
        "gate": torch.randn(2, 6, N, requires_grad=True),
    }


def biased_logits(family, ids, positions, width, part, table, gate):
    """Positions start again at each document. A padded slot, whose id is 0, sees only itself."""
    distance, real = positions[:, :, None] - positions[:, None], ids != 0
    document = (positions == 0).cumsum(1)
    seen = (distance[:, None] < width[:, None, None]) | (part[:, :, None] == part[:, None])[:, None]
    seen &= ((document[:, :, None] == document[:, None]) & (distance >= 0) & real[:, None])[:, None]
    bias = table[:, distance.clamp(0, 5)].transpose(0, 1) + gate[:, :, None] + part[:, None, None] / 2
    bias = bias.masked_fill(~(seen | torch.eye(N, dtype=bool)), -torch.inf)
    return eager(family)(ids, attention_mask=bias, position_ids=positions, use_cache=False).logits


@pytest.mark.parametrize(("family", "checkpointing"), [("llama", False), ("llama", True), ("gpt2", False)])
def test_logits_and_gradients_with_padding_and_packing(family, checkpointing, inputs):
    model, (ids, mask) = patterned(family, TEXT), padded(tokens(N), tokens(N - 3)).values()
    positions = torch.tensor([[*range(8), *range(6)], [0, 0, 0, *range(11)]])
    if checkpointing:
        model.train().gradient_checkpointing_enable()
    results = [
        (
            logits[ids != 0],
            torch.autograd.grad(logits[ids != 0].sin().sum(), [inputs["table"], inputs["gate"]]),
        )
        for logits in (
            model(ids, attention_mask=mask, position_ids=positions, attnspec_inputs=inputs).logits,
            biased_logits(family, ids, positions, **inputs),
        )
    ]
    assert_close(*results)


def test_a_loaded_model_decodes_through_its_cache(inputs, tmp_path, no_grad):
    patterned("llama", TEXT).save_pretrained(tmp_path)
    model, ids = tf.AutoModelForCausalLM.from_pretrained(tmp_path), tokens(2, N)
    cache, logits = attnspec.hf.new_cache(model), []
    for slots in torch.arange(N).tensor_split([6, 7, 8]):
        with pytest.raises(ValueError, match="missing inputs"):
            model(ids[:, slots], past_key_values=cache)
        step = inputs | {"part": inputs["part"][:, slots]}
        logits.append(model(ids[:, slots], past_key_values=cache, attnspec_inputs=step).logits)
    assert_close(torch.cat(logits, 1), biased_logits("llama", ids, torch.arange(N).expand(2, N), **inputs))


def test_generate_takes_a_score(no_grad):
    model = patterned("llama", "local(4 + b) with score = qk / 2 * log(i + 2)")
    batch = padded(tokens(7), tokens(4))
    assert_close(generated(model, **batch), generated(model, **batch, use_cache=False))


@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"prefill_chunk_size": 3}, {"num_return_sequences": 2}]
)
def test_generate_takes_inputs(options, inputs, no_grad):
    """`part` covers the prompt and two more tokens, and the rest take its last value."""
    inputs["part"][:, 9:] = inputs["part"][:, 8:9]
    given = inputs | {"part": inputs["part"][:, :9]}
    model, sampled = patterned("llama", TEXT), {"do_sample": True, "max_new_tokens": N - 7}
    ids, logits = generated(model, tokens(2, 7), attnspec_inputs=given, **sampled, **options)
    for name in ("part", "gate"):
        inputs[name] = inputs[name].repeat_interleave(len(ids) // 2, 0)
    assert_close(
        logits.transpose(0, 1), model(ids, torch.ones_like(ids), attnspec_inputs=inputs).logits[:, 6:-1]
    )
    with pytest.raises(ValueError, match="attnspec_inputs"):
        eager("llama").generate(ids, attnspec_inputs=given, max_new_tokens=1)


def test_streaming_scores_the_sinks_and_the_window(inputs, no_grad):
    """Until keys are evicted, slots are positions."""
    text = "input width, table, gate, part\n"
    text += "sinks(4) | local(10) with score = qk * table[h, part[j]] + gate[b, h, j]"
    ids, model = tokens(2, N), patterned("llama", text, streaming=True)
    cache = attnspec.hf.new_cache(model)
    logits = [
        model(
            ids[:, at], past_key_values=cache, attnspec_inputs=inputs | {"part": inputs["part"][:, at]}
        ).logits
        for at in torch.arange(N).tensor_split([12, 13])
    ]
    assert_close(torch.cat(logits, 1), patterned("llama", text)(ids, attnspec_inputs=inputs).logits)


@pytest.mark.parametrize(
    ("family", "text", "message"),
    [
        ("llama", "sinks(2) | local(4) with score = qk - (i - j)", "a score's `i` and `j`"),
        ("llama", "sinks(2) | local(4 + b)", "takes layers with the pairs of"),
        ("llama", "input w; local(w[h])", "takes layers with the pairs of"),
        ("longformer", "bidirectional; input t; local(4) with score = qk + t[h]", r"one input.*\['t'\]"),
    ],
)
def test_what_cannot_run_is_refused_by_apply(family, text, message):
    with pytest.raises(ValueError, match=message):
        patterned(family, text, streaming=family == "llama")


def test_longformer_keeps_its_score(no_grad):
    ids, hubs = tokens(1, 16), (torch.arange(16)[None] == 5).long()
    hidden, masked = (
        patterned("longformer", f"bidirectional; input hub; {text}")(ids, global_attention_mask=hubs)[0]
        for text in (
            "global with score = qk if abs(i - j) <= 2 or hub[i] or hub[j] else -inf",
            "local(4) | global_tokens(hub)",
        )
    )
    assert_close(hidden, masked)
