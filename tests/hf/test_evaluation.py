"""`attnspec eval`, on a small model with a token for each byte."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import BPE
from typer.testing import CliRunner

import attnspec.hf
from attnspec.cli import build_app
from attnspec.hf.evaluation import corpus, measuring, recall
from tests.hf import models

SOURCE = "".join(f"def f{n}(x):\n    return x + {n * n}\n" for n in range(100))


@pytest.fixture(scope="module")
def tokenizer():
    bytes_ = Tokenizer(BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    bytes_.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tf.PreTrainedTokenizerFast(tokenizer_object=bytes_)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("evaluation")
    torch.manual_seed(0)
    config = tf.LlamaConfig(**models.GROUPED | {"vocab_size": 256}, initializer_range=0.2)
    tf.LlamaForCausalLM(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    tf.GPT2Config().save_pretrained(folder / "gpt2")
    tokenizer.save_pretrained(folder / "gpt2")
    tf.BertConfig().save_pretrained(folder / "bert")
    (folder / "text.py").write_text(SOURCE)
    (folder / "$_narrow[i]$.attn").write_text("let w = 64; local(w)")
    (folder / "empty").mkdir()
    return folder


@pytest.fixture
def run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda *args: CliRunner().invoke(
        build_app(), ["eval", "--model", "model", "--text", "text.py", *args]
    )


def test_figures_equal_one_pass_over_each_sample(run, tokenizer, no_grad):
    result = run("-e", "global", "-e", "local(8)", "--seq", "700", "--samples", "2", "--json")
    figures = json.loads(result.stdout)
    own, dense, narrow = figures["results"]
    assert (figures["seq"], figures["samples"], figures["facts_per_distance"]) == (700, 2, 8)

    model = tf.AutoModelForCausalLM.from_pretrained("model")
    ids = torch.tensor(corpus.encode(tokenizer, SOURCE)[:1400]).view(2, 700)
    assert own["perplexity"] == pytest.approx(math.exp(model(ids, labels=ids).loss), rel=1e-4)
    assert dense["perplexity_by_position"] == pytest.approx(own["perplexity_by_position"], rel=1e-4)
    attnspec.hf.apply(model, "local(8)")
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
    assert result.stdout.count("$_narrow[i]$.attn") == 3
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
        (["-e", "global", "--model", "bert"], "is an encoder"),
        (["-e", "global", "--model", "gpt2", "--seq", "2k"], "positions for 1,024 tokens"),
    ],
)
def test_bad_input(run, arguments, cause):
    result = run(*arguments)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_a_model_with_mamba_layers_keeps_its_state(monkeypatch, no_grad):
    monkeypatch.setattr(measuring, "CHUNK", 4)
    model, ids = models.eager("jamba"), models.tokens(1, 24)
    figures = measuring.measure(model, ids.tolist(), [], lambda _: None)
    assert figures.perplexity == pytest.approx(math.exp(model(ids, labels=ids).loss), rel=1e-4)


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


class Copier(torch.nn.Module):
    """A model that knows the next token exactly if it stands `reach` tokens back or nearer, after a name."""

    device, dtype = "cpu", torch.float32

    def __init__(self, reach):
        super().__init__()
        self.reach = reach

    def forward(self, ids, cache, **_):
        seen, guesses = b"" if cache is None else cache.seen, []
        for token in ids[0].tolist():
            seen += bytes([token])
            fact = seen.rpartition(b"\nassert ")[2].replace(b"==", b"=")
            at = seen.find(b"\n" + fact) + 1 + len(fact)
            guesses.append(seen[at] if len(fact) < at < len(seen) and len(seen) - 1 - at <= self.reach else 0)
        logits = torch.nn.functional.one_hot(torch.tensor([guesses]), 256).float()
        return tf.utils.ModelOutput(logits=logits, cache=SimpleNamespace(seen=seen, layers=[]))


@pytest.mark.parametrize(("reach", "expected"), [(511, [1, 0, 0]), (512, [1, 1, 0]), (1024, [1, 1, 1])])
def test_recall_ends_exactly_where_a_model_stops_seeing(reach, expected):
    def encode(text):
        return list(text.encode())

    sample = encode(SOURCE)[:1500]
    distances = recall.default_distances([sample], 3, encode)
    quiz = recall.plant(sample, distances, 3, encode, seed=0)
    assert len(quiz.tokens) == len(sample)
    figures = measuring.measure(Copier(reach), [sample[:8]], [quiz], lambda _: None)
    assert figures.recall == dict(zip([256, 512, 1024], expected, strict=True))


def test_facts_fit_where_they_take_more_tokens_than_their_questions():
    def encode(text):
        return list(text.replace("assert ", "").replace("==", "=").encode())

    assert recall.default_distances([[0] * 1500], 4, encode) == [256, 512, 1024]
