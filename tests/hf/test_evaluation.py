"""`attnspec eval`, on a small model with a token for each byte."""

import json
import math
import re
from itertools import groupby
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers as tf
from typer.testing import CliRunner

import attnspec.hf
from attnspec.cli import build_app
from attnspec.hf.evaluate import corpus, measure
from tests.hf import models
from tests.hf.models import SOURCE


@pytest.fixture
def run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda *args: CliRunner().invoke(
        build_app(), ["eval", "--model", "model", "--text", "text.py", *args]
    )


def test_figures_equal_one_pass_over_each_sample(run, tokenizer, no_grad):
    result = run("-e", "global", "-e", "local(8)", "--seq", "700", "--samples", "2", "--json")
    printed = json.loads(result.stdout)
    own, dense, narrow = printed["results"]
    assert (printed["seq"], printed["samples"], printed["facts_per_distance"]) == (700, 2, 8)

    model = tf.AutoModelForCausalLM.from_pretrained("model")
    ids = torch.tensor(corpus.encode(tokenizer, SOURCE)[:1400]).view(2, 700)
    assert own["perplexity"] == pytest.approx(math.exp(model(ids, labels=ids).loss), rel=1e-4)
    assert dense["perplexity_by_position"] == pytest.approx(own["perplexity_by_position"], rel=1e-4)
    before = model(ids).logits[:, :-1].log_softmax(2)
    attnspec.hf.apply(model, "local(8)")
    after = model(ids).logits[:, :-1].log_softmax(2)
    assert narrow["kl"] == pytest.approx((before.exp() * (before - after)).sum(2).mean().item(), rel=1e-4)
    agreement = (before.argmax(2) == after.argmax(2)).float().mean().item()
    assert narrow["top1_agreement"] == pytest.approx(agreement, abs=2e-3)
    assert narrow["perplexity_change"] == pytest.approx(narrow["perplexity"] / own["perplexity"] - 1)
    assert (own["kl"], own["top1_agreement"]) == (0, 1) and dense["kl"] < 1e-6
    for name in "perplexity", "perplexity_change", "kl", "top1_agreement", "decoding_tokens_per_second":
        low, high = narrow["intervals"][name]
        assert low < narrow[name] < high
    assert narrow["perplexity"] == pytest.approx(math.exp(model(ids, labels=ids).loss), rel=1e-4)
    assert own["cache_bytes"] == 700 * 2 * 2 * 2 * 8 * 4  # layers, K and V, KV heads, head size, float32
    assert narrow["cache_bytes"] < own["cache_bytes"] / 5
    assert own["recall"] == {"256": 0.0, "512": 0.0}


def test_a_stored_pattern_is_the_models_own(run, tokenizer):
    model = tf.AutoModelForCausalLM.from_pretrained("model")
    attnspec.hf.apply(model, "sinks(1) | local(4)", streaming=True).save_pretrained("stored")
    tokenizer.save_pretrained("stored")

    def perplexities(*arguments):
        result = run(*arguments, "--seq", "40", "--facts", "0", "--json")
        return [each["perplexity"] for each in json.loads(result.stdout)["results"]]

    dense, narrow = perplexities("-e", "sinks(1) | local(4)", "--streaming")
    assert perplexities("--model", "stored") == [narrow]
    assert perplexities("--model", "stored", "-e", "global") == pytest.approx([narrow, dense], rel=1e-4)


def test_tables_and_plot_keep_a_name_as_it_is(run, folder):
    result = run("$_narrow[i]$.attn", "--set", "w=16", "--seq", "600", "--streaming", "--plot", "out.svg")
    assert result.exit_code == 0
    assert result.stdout.count("$_narrow[i]$.attn") == 4
    assert "$_narrow[i]$.attn" in (folder / "out.svg").read_text()


def test_a_short_text_is_used_whole(run, folder):
    (folder / "short.txt").write_text("x = 1\n" * 5)
    result = run("-e", "local(4)", "--text", "short.txt", "--json")
    assert json.loads(result.stdout)["seq"] == 30
    assert "no recall is measured" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "got neither"),
        (["-e", "bidirectional; global"], "causal decoder"),
        (["-e", "global x3"], "3 layers"),
        (["-e", "input part; same(part)"], "reads the inputs ['part']"),
        (["-e", "global", "--text", "missing"], "missing: No such file"),
        (["-e", "global", "--text", "empty"], "found no text"),
        (["-e", "global", "--text", "model/model.safetensors"], "not UTF-8"),
        (["-e", "global", "--seq", "64k"], "--seq asks for 65,536"),
        (["-e", "global", "--seq", "512", "--distance", "600"], "too far"),
        (["-e", "global", "--distance", "8"], "too near"),
        (["-e", "global", "--plot", "out.txt"], "ends in .png"),
        (["-e", "global", "--device", "abacus"], "cannot use device 'abacus'"),
        (["-e", "global", "--model", "./missing"], "no such folder"),
        (["-e", "global", "--device", "meta"], "cannot use device 'meta'"),
        (["-e", "global", "--glob", "*.md"], "does not match"),
        (["-e", "global", "--model", "gpt2", "--seq", "40"], "cannot load the weights of gpt2"),
        (["-e", "global", "--model", "bert"], "is an encoder"),
        (["-e", "global", "--model", "gpt2", "--seq", "2k"], "positions for 1,024 tokens"),
    ],
)
def test_bad_input(run, arguments, cause):
    result = run(*arguments)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_a_model_with_mamba_layers_keeps_its_state(monkeypatch, no_grad):
    monkeypatch.setattr(measure, "CHUNK", 4)
    model, ids = models.eager("jamba"), models.tokens(1, 24)
    (found,) = measure.measure(model, [], ids.tolist(), [], lambda *_: None, rounds=1)
    assert found.perplexity == pytest.approx(math.exp(model(ids, labels=ids).loss), rel=1e-4)


def test_a_folder_gives_its_visible_text_files_in_order(tmp_path, tokenizer):
    files = {
        "b/c.py": b"c\r\n",
        "a.py": b"\xef\xbb\xbfa\n",
        ".git/x.py": b"x",
        "b.py": b"\xff\x00",
        "d.md": b"d",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert corpus.read_samples(tmp_path, "*.py", tokenizer, 100, 3) == [corpus.encode(tokenizer, "a\nc\n")]


def test_large_predictions_are_compared_at_even_steps(monkeypatch, no_grad):
    monkeypatch.setattr(measure, "_KEPT_NUMBERS", 20 * models.VOCAB)
    monkeypatch.setattr(measure, "CHUNK", 7)
    model, ids, narrow = models.eager("llama"), models.tokens(1, 100), attnspec.parse("local(3)")
    found = measure.measure(model, [("", narrow)], ids.tolist(), [], lambda *_: None, rounds=1)[1]
    before, after = (
        x[0, ::5].log_softmax(1) for x in (model(ids).logits, models.masked_logits("llama", "local(3)", ids))
    )
    assert found.kl == pytest.approx((before.exp() * (before - after)).sum(1).mean().item(), rel=1e-4)


def test_contenders_take_turns():
    heard, ids = [], models.tokens(1, 8).tolist()
    patterns = [("narrow", attnspec.parse("local(3)"))]
    measure.measure(models.eager("llama"), patterns, ids, [], lambda name, _: heard.append(name), rounds=3)
    assert [name for name, _ in groupby(heard)] == [measure.OWN, "narrow"] * 3


def test_intervals_hold_the_truth_about_95_times_in_100():
    """Also where neighbouring tokens are alike."""
    means = [measure._mean(torch.randn(2, 64).double().repeat_interleave(8, 1)) for _ in range(400)]
    assert 360 < sum(low < 0 < high for _, low, high in means) < 396
    shares = [measure.wilson((torch.rand(24) < 0.8).tolist()) for _ in range(400)]
    assert 360 < sum(low < 0.8 < high for low, high in shares) < 398
    assert measure.wilson([False] * 12) == pytest.approx((0, 0.25))


@pytest.mark.parametrize("pattern", [None, "local(4)"])
def test_a_lora_folder_is_its_base_with_the_adapter(run, folder, tokenizer, pattern, no_grad):
    model = tf.AutoModelForCausalLM.from_pretrained(folder / "model")
    if pattern:
        attnspec.hf.apply(model, pattern)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.save_pretrained("lora")
    result = run(
        "--model", "lora", *["-e", "global"] * (not pattern), "--seq", "40", "--facts", "0", "--json"
    )
    ids = torch.tensor([corpus.encode(tokenizer, SOURCE)[:40]])
    expected = math.exp(model(input_ids=ids, labels=ids).loss)
    for each in json.loads(result.stdout)["results"]:
        assert each["perplexity"] == pytest.approx(expected, rel=1e-4)


def encode(text):
    return list(text.encode())


class Copier(torch.nn.Module):
    """A model that knows each byte of an answer exactly if it stands `reach` tokens back, or nearer."""

    device, dtype = "cpu", torch.float32

    def __init__(self, reach):
        super().__init__()
        self.reach = reach

    def forward(self, ids, cache, **_):
        seen, guesses = "" if cache is None else cache.seen, []
        for token in ids[0].tolist():
            seen += chr(token)
            guesses.append(self.guess(seen))
        logits = torch.nn.functional.one_hot(torch.tensor([guesses]), 256).float()
        return tf.utils.ModelOutput(logits=logits, cache=SimpleNamespace(seen=seen, layers=[]))

    def guess(self, seen):
        for wording in corpus.MEASURING:
            question = re.escape(wording.question).replace(r"\{\}", "([a-z]+)")
            if asked := re.fullmatch(question + "(.*)", seen.rpartition("\n")[2]):
                fact = wording.fact.format(asked[1], asked[2]) + asked[3]
                at = seen.find("\n" + fact) + 1 + len(fact)
                return ord(seen[at]) if at > len(fact) and len(seen) - 1 - at <= self.reach else 0
        return 0


@pytest.mark.parametrize(("reach", "expected"), [(511, [1, 0, 0]), (512, [1, 1, 0]), (1024, [1, 1, 1])])
def test_recall_ends_exactly_where_a_model_stops_seeing(reach, expected):
    sample = encode(SOURCE)[:1500]
    (quiz,) = corpus.quizzes([sample], None, corpus.powers_of_two(1500), 4, encode)
    (found,) = measure.measure(Copier(reach), [], [sample[:8]], [quiz], lambda *_: None, rounds=1)
    assert found.recall == dict(zip([256, 512, 1024], expected, strict=True))
    assert (found.recalled, found.facts) == (4 * sum(expected), 12)


@pytest.mark.parametrize("wordings", [corpus.MEASURING, corpus.FITTING])
@pytest.mark.parametrize("seed", range(5))
def test_each_fact_stands_whole_at_its_distance(wordings, seed):
    quiz = corpus.plant([0] * 2000, [70, 256, 300, 1024], 4, encode, seed, wordings)
    assert len(quiz.tokens) == 2000 and len(quiz.questions) == 16
    assert quiz.planted == {at for at, token in enumerate(quiz.tokens) if token}
    for question in quiz.questions:
        answer = [quiz.tokens[t] for t in question.answer]
        assert [quiz.tokens[t - 1 - question.distance] for t in question.answer] == answer
    text = bytes(quiz.tokens).decode()
    assert all(re.search(re.escape(x.question).replace(r"\{\}", "[a-z]+"), text) for x in wordings)
