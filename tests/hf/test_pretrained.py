"""Published checkpoints, on real source code."""

import argparse
import inspect

import pytest
import torch
import transformers as tf

import attnspec.hf

pytestmark = [pytest.mark.download, pytest.mark.usefixtures("no_grad")]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name, length, auto=tf.AutoModelForCausalLM):
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(
        inspect.getsource(argparse), truncation=True, max_length=length, return_tensors="pt"
    ).input_ids
    return auto.from_pretrained(name, dtype=torch.float32, attn_implementation="eager"), ids


def assert_same_logits(got, expected):
    # These reach 100, and a window that is off by one key moves them by 0.2.
    torch.testing.assert_close(got, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "length"), [("EleutherAI/gpt-neo-125m", 300), ("openai-community/gpt2", 96), (SMOLLM2, 96)]
)
def test_decoders_match_eager(name, length):
    model, ids = load(name, length)
    expected = model(ids).logits
    attnspec.hf.apply(model, attnspec.hf.from_config(model.config))
    out = model(ids[:, :-4])
    steps = [model(token, past_key_values=out.past_key_values).logits for token in ids[:, -4:].split(1, 1)]
    assert_same_logits(torch.cat([out.logits, *steps], 1), expected)


def test_modernbert_matches_eager():
    model, ids = load("answerdotai/ModernBERT-base", 160, tf.AutoModelForMaskedLM)
    expected = model(ids).logits
    attnspec.hf.apply(model, attnspec.hf.from_config(model.config))
    assert_same_logits(model(ids).logits, expected)


@pytest.mark.not_in_sample
def test_streaming_keeps_perplexity_level_in_constant_memory():
    """A passage that comes again, long after the window has lost it, is as easy as it was the first time."""
    model, ids = load(SMOLLM2, 132)
    start, passage = ids[:, :4], ids[:, 4:]

    def read(pattern, repeats):
        attnspec.hf.apply(model, pattern, streaming=True)
        cache, readings = model(start).past_key_values, []
        for _ in range(repeats):
            loss = model(passage, labels=passage, past_key_values=cache).loss
            readings.append((loss.exp().item(), cache.nbytes))
        return zip(*readings, strict=True)

    perplexities, sizes = read("sinks(4) | local(60)", 4)
    assert perplexities[3] == pytest.approx(perplexities[1], rel=0.02)
    assert max(perplexities) < 1.5 * perplexities[0]
    assert len(set(sizes)) == 1
    without_sinks, _ = read("local(64)", 2)
    assert without_sinks[1] > 3 * perplexities[1]


def assert_same_generation(model, **given):
    """Under the model's own patterns, and not with a narrow window in its encoder."""

    def run(count=8):
        out = tf.GenerationMixin.generate(
            model, **given, max_new_tokens=count, return_dict_in_generate=True, output_logits=True
        )
        return torch.stack(out.logits)

    expected = run()
    attnspec.hf.apply(model)
    assert_same_logits(run(), expected)
    attnspec.hf.apply(model, encoder="bidirectional; local(3)")
    assert (run(1)[0] - expected[0]).abs().max() > 0.1


def test_t5_matches_eager():
    """The first text is longer than the 128 distances that its bias tells apart."""
    name = "google-t5/t5-small"
    model, _ = load(name, 1, tf.AutoModelForSeq2SeqLM)
    texts = [f"summarize: {argparse.__doc__}", "translate English to German: The house is small and old."]
    given = tf.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, truncation=True, max_length=160, return_tensors="pt"
    )
    assert_same_generation(model, **given)


def test_whisper_matches_eager():
    name = "openai/whisper-tiny"
    model = tf.AutoModelForSpeechSeq2Seq.from_pretrained(name, attn_implementation="eager")
    seconds = torch.arange(32000) / 16000
    sweep = torch.sin(2 * torch.pi * 200 * seconds * (1 + seconds))
    given = tf.AutoFeatureExtractor.from_pretrained(name)(sweep, sampling_rate=16000, return_tensors="pt")
    assert_same_generation(model, **given)


def test_vit_matches_eager():
    name = "google/vit-base-patch16-224"
    model = tf.AutoModelForImageClassification.from_pretrained(name, attn_implementation="eager")
    image = torch.nn.functional.interpolate(torch.randn(1, 3, 9, 9), 224, mode="bicubic").clamp(-1, 1)
    expected = model(image).logits
    assert_same_logits(attnspec.hf.apply(model)(image).logits, expected)
    attnspec.hf.apply(model, "bidirectional; grid y=14, x=14 from 1; same(y) | global_tokens(1)")
    assert (model(image).logits - expected).abs().max() > 0.1
