"""`attnspec fit`, and the same in Python."""

import argparse
import inspect
import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from typer.testing import CliRunner

import attnspec.hf
from attnspec.backends import rounding
from attnspec.cli import build_app
from attnspec.compiler.inputs import Use
from attnspec.hf.evaluate import corpus, fitting, pricing
from attnspec.hf.evaluate.windows import BITS, Choices, allocate, choose_bits
from tests.hf import models
from tests.hf.dense import stock
from tests.hf.models import SOURCE

QUICK = {"passes": 3, "samples": 1, "rounds": 1, "progress": False}


@pytest.fixture
def run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    given = ["fit", "--model", "model", "--text", "text.py", "--seq", "400", "--passes", "3", "--rounds", "1"]
    return lambda *args: CliRunner().invoke(build_app(), [*given, *args])


class Letters:
    """A tokenizer for the smallest vocabularies."""

    bos_token_id = None

    def __call__(self, text, **_):
        return {"input_ids": [3 + byte % 61 for byte in text.encode()]}


def test_the_command_writes_a_file_and_measures_it_beside_a_uniform_window(run, folder):
    budget = "--cache", "50%", "--no-rounding"  # 8 bits alone would be well within half of float32
    result = run(*budget, "-o", "half.attn", "-e", "local(8)", "--json", "--plot", "fit.svg")
    printed = json.loads(result.stdout)
    own, fitted, uniform, other = printed["results"]
    assert (fitted["name"], other["name"]) == ("half.attn", "local(8)") and "sinks(4)" in uniform["name"]
    assert all(0.4 < x["cache_bytes"] / own["cache_bytes"] <= 0.5 for x in (fitted, uniform))
    assert printed["fitted"][0]["verdict"].startswith("Recall cannot be judged")
    assert "fitting" in result.stderr and "measuring" in result.stderr
    comment = "".join(line for line in (folder / "half.attn").open() if line.startswith("#"))
    assert all(word in comment for word in ("model", "text.py", "400 tokens", "seed 0", "50%"))
    assert attnspec.cost(attnspec.load("half.attn"), 400, dtype="float32").cache_bytes < fitted["cache_bytes"]

    (folder / "fit.json").write_text(result.stdout)
    assert not CliRunner().invoke(build_app(), ["report", "half.attn", "--results", "fit.json"]).exit_code
    page = (folder / "report.html").read_text()
    assert "Quality against cache" in page and f"{fitted['kl']:.3f}" in page and "400 tokens</b>" in page


def test_a_seed_gives_one_file_whatever_other_budgets_come_with_it(run, folder):
    assert "Recall cannot be judged" in run("--cache", "0.6", "-o", "alone.attn", "--seed", "3").stdout
    torch.manual_seed(99)
    run("--cache", "37.5%", "--cache", " 60 % ", "-o", "two.attn", "--seed", "3")
    assert (folder / "two-60.attn").read_bytes() == (folder / "alone.attn").read_bytes()
    assert attnspec.load("two-37.5.attn") != attnspec.load("alone.attn")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--cache", "2%"], "and 4 bits, it takes"),
        (["--cache", "5%", "--no-rounding"], "cannot be met at 400 tokens"),
        *((["--cache", x], "such as 35% or 0.35") for x in ("35", "0%", "nan", "150%", "3%5", "")),
        (["--cache", "50%", "--cache", "0.5"], "that differ"),
        (["--cache", "50%", "--seq", "2k"], "too little text"),
        (["--cache", "50%", "--seq", "8"], "64 or more"),
        (["--cache", "50%", "--distance", "900"], "too far"),
        (["--cache", "50%", "-o", "missing/x.attn"], "there is no folder"),
        (["--cache", "50%", "-o", "empty"], "a folder"),
        (["--cache", "50%", "-o", "text.py"], "is an input"),
        (["--cache", "50%", "--facts", "20"], "too many for one sample"),
        (["--cache", "50%", "-o", "x.svg", "--plot", "./x.svg"], "both name"),
        (["--cache", "50%", "--streaming"], "StreamingLLM"),
        (["--cache", "50%", "--set", "w=1"], "no file was given"),
        (["--cache", "50%", "-e", "global x3"], "3 layers"),
        (["--cache", "50%", "--model", "bert"], "is an encoder"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(run, monkeypatch, arguments, cause):
    monkeypatch.delattr("attnspec.hf.loading.load_language_model")
    result = run(*arguments)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_the_least_budget_that_an_error_names_is_met(run):
    least = run("--cache", "2%").stderr.partition("it takes ")[2].partition(",")[0]
    own, fitted, _ = json.loads(run("--cache", least, "--json").stdout)["results"]
    assert fitted["cache_bytes"] <= float(least[:-1]) / 100 * own["cache_bytes"]


def test_a_name_stays_in_the_comment(tmp_path):
    path = tmp_path / "a\nmamba\r\u2028.txt"
    path.write_text(SOURCE)
    model = models.eager("llama")
    assert len(attnspec.hf.fit(model, Letters(), path, 0.6, seq=200, **QUICK).layout) == 2


@pytest.mark.parametrize(("layer", "kv_head"), [(0, 1), (1, 0)])
def test_the_one_head_that_matters_keeps_its_keys(layer, kv_head):
    model = models.eager("llama")
    with torch.no_grad():
        for number, head in set(itertools.product(range(2), range(2))) - {(layer, kv_head)}:
            model.model.layers[number].self_attn.o_proj.weight[:, 24 * head : 24 * head + 24] *= 1e-3
    fitted = attnspec.hf.fit(model, Letters(), SOURCE, "42%", seq=512, facts=0, rounding=False, **QUICK)
    assert attnspec.pairs(fitted.layout[layer], 512, 3 * kv_head) == 512 * 513 // 2
    assert fitted.figures.kl < fitted.uniform.kl / 100


def test_prices_equal_those_from_dense_attention():
    model, length, share = models.eager("llama"), 64, 0.5
    choices = Choices(attnspec.hf.from_config(model.config), length, "float32", rounding=True)
    quiz = corpus.Quiz(
        models.tokens(length).tolist(), [corpus.Question(30, range(60, 63))], frozenset({61, 62})
    )
    profiler = pricing.Profiler(models.patterned("llama"), choices)
    profiler.add(quiz, choices.all_at(1), share)

    i, j, seen = torch.arange(length)[:, None], torch.arange(length), []

    def attend(module, q, k, v, *_, **__):
        masks = [(j <= i) & ((j < 4) | (i - j < w)) for w in (*choices.windows, length)]
        outs = [torch.nn.functional.scaled_dot_product_attention(q, k, v, x, enable_gqa=True) for x in masks]
        rounded = [torch.from_numpy(rounding.rounded(x.detach().numpy(), 4)).float() for x in (k, v)]
        of_4_bits = torch.nn.functional.scaled_dot_product_attention(q, *rounded, j <= i, enable_gqa=True)
        weights = (q @ k.repeat_interleave(3, 1).mT * 8**-0.5).where(j <= i, -torch.inf).softmax(3)
        seen.append((outs[-1].lerp(outs[1], share), torch.stack([*outs, of_4_bits]) - outs[-1], weights))
        return seen[-1][0].transpose(1, 2), None

    tf.AttentionInterface.register("mixed", attend)
    model.config._attn_implementation = "mixed"
    ids, places = torch.tensor(quiz.tokens), torch.tensor([*range(60), 59, 60, 61])
    loss = torch.nn.functional.cross_entropy(
        model(ids[None]).logits[0, places], ids[places + 1], reduction="sum"
    )
    for number, (out, changes, weights) in enumerate(seen):
        (gradient,) = torch.autograd.grad(loss, out, retain_graph=True)
        effect = (gradient * changes).sum(-1).view(-1, 2, 3, length).sum(2).detach()
        text, facts = effect[..., :60], effect[..., 60:63]
        expected = text.square().mean(2) / 2 + pricing._FACT_WEIGHT * (facts + facts.square() / 2).sum(2)
        np.testing.assert_allclose(profiler.by_gradient[number], expected[:-1].T, rtol=1e-3, atol=1e-6)
        by_bits = (text[-1].square().mean(1) + pricing._FACT_WEIGHT * facts[-1].square().sum(1)).sum() / 2
        price = pricing._ROUNDING_WEIGHT * float(by_bits)
        assert profiler.by_bits[number][-1] == pytest.approx(price, rel=1e-2)
        copied = weights[0, :, [59, 60, 61], [29, 30, 31]].mean(1).view(2, 3).sum(1).detach()
        is_lost = torch.tensor([*choices.windows, length]) <= 30
        np.testing.assert_allclose(profiler.by_copying[number], copied[:, None] * is_lost, rtol=1e-3)


def test_a_layer_that_cannot_bear_rounding_keeps_its_bits():
    choices = Choices(attnspec.parse("model heads=2, head_dim=64; global x3"), 512, "bfloat16", rounding=True)
    losses = {owner: np.log(512 / keys) for owner, keys in choices.keys.items()}
    by_bits = {0: np.array([0, 9, 9, 9.0]), 1: np.array([0, 0, 1e-6, 9]), 2: np.zeros(len(BITS))}
    budget = 0.5 * choices.own_bytes
    rounded = choose_bits(choices, losses, by_bits, budget)
    chosen = allocate(rounded, losses, budget)
    assert [layer.options.bits for layer in rounded.layout(chosen)] == [(0, 0), (8, 4), (4, 4)]
    assert 0.9 * budget < rounded.most_bytes(chosen) <= budget


@pytest.mark.parametrize("seed", range(3))
def test_the_allocation_is_near_the_best_there_is(seed):
    choices = Choices(attnspec.parse("model heads=2, head_dim=8; global x20"), 512, "float32")
    rng, count = np.random.default_rng(seed), len(choices.windows) + 1
    losses = {x: rng.exponential(size=(2, 1)) * np.log(512 / keys) for x, keys in choices.keys.items()}
    least = np.zeros(20 * 2 * 512)  # by slots, the least loss of the layers so far
    for layer, own in losses.items():
        before, least = least, np.full_like(least, np.inf)
        for pair in itertools.product(range(count), repeat=2):
            slots = choices.layer_bytes(layer, np.array(pair)) // choices.key_bytes(layer)
            least[slots:] = np.minimum(least[slots:], before[:-slots] + own[[0, 1], pair].sum())
    for share in 0.3, 0.5, 0.7:
        chosen = allocate(choices, losses, share * choices.own_bytes)
        assert choices.most_bytes(chosen) <= share * choices.own_bytes
        assert (
            sum(losses[x][[0, 1], chosen[x]].sum() for x in chosen) <= 1.05 * least[int(share * len(least))]
        )


WITH_WINDOWS = {"sliding_window": 200, "attention_chunk_size": 160, "window_size": 200}


@pytest.mark.parametrize(
    "family",
    [
        "mistral",
        "gemma2",
        "gemma4_text",
        "gpt_oss",
        "llama4",
        "gpt_neo",
        "gemma3",
        "lfm2",
        "jetmoe",
        "gemma4_unified",
        "deepseek_v3",
        "deepseek_v32",
    ],
)
def test_any_kind_of_model_stays_within_its_own_pattern_and_the_budget(family):
    if family in models.CONFIGS:
        config = models.CONFIGS[family]()
        text = config.get_text_config()
        vars(text).update(
            {k: v for k, v in WITH_WINDOWS.items() if getattr(text, k, None)}, max_position_embeddings=512
        )
        model = tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    else:
        model = stock(family)
    own, ids = attnspec.hf.from_config(model.config), torch.randint(3, 60, (1, 20))
    before = model.eval()(ids).logits
    fitted = attnspec.hf.fit(model.train(), Letters(), SOURCE, 0.8, seq=320, **QUICK)
    assert 0.3 < fitted.figures.cache_bytes / fitted.original.cache_bytes <= 0.8
    assert model.training and all(x.grad is None for x in model.parameters())
    assert torch.equal(model.eval()(ids).logits, before) and model.config._attn_implementation == "eager"
    inputs = {"image": np.arange(320) // 50 % 2, "indices": np.arange(0, 320, 7)[None].repeat(320, 0)}
    for ours, theirs in zip(fitted.layout, own, strict=True):
        assert (replace(ours.options, key_bits=None, value_bits=None), ours.mixer) == (
            theirs.options,
            theirs.mixer,
        )
        assert replace(ours.model, kv_heads=None) == replace(theirs.model, kv_heads=None)
        for head in range(ours.model.heads) if ours.attends else ():
            given = {name: inputs[name] for name in theirs.inputs_for(Use.PATTERN)}
            a, b = (attnspec.mask(x, 320, head=head, inputs=given) for x in (ours, theirs))
            assert not (a & ~b).any() and (np.triu(a) == np.triu(b)).all()


def test_a_model_with_a_pattern_is_narrowed_from_that_and_keeps_it(no_grad):
    model = models.patterned("llama", "global if h < 3 else local(100)", backend="blocksparse")
    before = attnspec.hf.from_config(model.config)
    small, large = attnspec.hf.fit(model, Letters(), [SOURCE[:999], SOURCE], ["60%", 0.9], seq=256, **QUICK)
    assert attnspec.hf.from_config(model.config) == before
    assert {x.backend for x in attnspec.hf.patch.decoder_stack(model)} == {"blocksparse"}
    assert small.figures.cache_bytes < large.figures.cache_bytes < large.original.cache_bytes
    assert all(attnspec.mask(x, 256, head=5)[-1].sum() <= 100 for x in large.layout)


def test_all_of_the_cache_is_the_models_own_pattern_even_under_autocast():
    model = models.eager("mistral")
    with torch.autocast("cpu"):
        fitted = attnspec.hf.fit(model, Letters(), SOURCE, "100%", seq=128, **QUICK)
    assert fitted.layout == attnspec.hf.from_config(model.config) and "over the budget" not in fitted.verdict


def test_a_model_without_logits_or_with_too_few_tokens_is_refused(tokenizer):
    model = models.eager("llama")
    with pytest.raises(ValueError, match="needs logits"):
        attnspec.hf.fit(model.model, Letters(), SOURCE, 0.6, seq=200, **QUICK)
    with pytest.raises(ValueError, match="the model has only 96"):
        attnspec.hf.fit(model, tokenizer, SOURCE, 0.6, seq=200, **QUICK)
    assert attnspec.hf.patch.find(model) is None


def test_measured_samples_are_not_fitted_on():
    config = models.CONFIGS["llama"]()
    text = "".join(map(chr, np.random.default_rng(0).integers(32, 127, 3 * 200)))
    made = fitting.FitJob(config, Letters(), "float32", text, [0.6], seq=200, facts=0)
    assert len(made.samples) == 1 and len({tuple(x.tokens) for x in made.fitting_quizzes}) == 2
    assert all(x.tokens not in made.samples for x in made.fitting_quizzes)
    with pytest.raises(ValueError, match="pass a folder as"):
        fitting.FitJob(config, Letters(), "float32", "src/", [0.6], glob="*.py")
    with pytest.raises(ValueError, match="too little text"):
        fitting.FitJob(config, Letters(), "float32", str(Path(__file__)), [0.6], seq=200)


@pytest.mark.parametrize(
    ("recalled", "own", "words"),
    [(36, 40, "Recall held"), (35, 40, "Recall was lost"), (0, 4, "cannot be judged")],
)
def test_the_verdict(recalled, own, words):
    ours, theirs = (
        argparse.Namespace(recalled=x, facts=48, cache_bytes=size, perplexity_change=0.03)
        for x, size in ((recalled, 30), (own, 100))
    )
    verdict = fitting.Fitted("global", 0.35, ours, theirs, ours).verdict
    assert words in verdict and f"{recalled} of 48" in verdict and "+3.0%, in 30.0%" in verdict


@pytest.mark.download
@pytest.mark.not_in_sample
def test_a_trained_model_keeps_most_of_the_recall_that_a_uniform_window_loses():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, text = tf.AutoTokenizer.from_pretrained(name), inspect.getsource(argparse)
    options = {"seq": 512, "distances": [320], "facts": 8, "rounding": False}
    fitted = attnspec.hf.fit(model, tokenizer, text, 0.45, **options, **QUICK)
    assert fitted.uniform.recalled == 0 and fitted.figures.recalled > fitted.original.recalled / 2 > 2


@pytest.mark.gpu
def test_a_gpu_measures_what_a_cpu_does():
    ours, theirs = (
        attnspec.hf.fit(models.eager("llama").to(device), Letters(), SOURCE, 0.6, seq=256, **QUICK)
        for device in ("cuda", "cpu")
    )
    assert ours.figures.cache_bytes <= 0.6 * ours.original.cache_bytes
    assert ours.uniform.kl == pytest.approx(theirs.uniform.kl, rel=1e-2)
    assert ours.figures.kl == pytest.approx(theirs.figures.kl, rel=0.2)  # a near tie may fall the other way
