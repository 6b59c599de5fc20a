"""A sample of the sweep that `make families` runs, and that the sweep can fail."""

import pytest

import attnspec.hf
from tools.families import compare, page

TEXT, IMAGES = "text, generation", "text and images, generation"
SAMPLE = {
    **dict.fromkeys(("cohere2", "gpt_bigcode", "qwen3_next", "nemotron_h", "lfm2", "falcon_h1"), TEXT),
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "umt5", "mbart", "BertLMHeadModel"), TEXT),
    **dict.fromkeys(("gemma4", "paligemma", "smolvlm", "qwen3_vl", "qwen3_5", "llava"), IMAGES),
    **dict.fromkeys(("roberta", "clip_text_model"), "text"),
    "dinov2": "images",
    "whisper": "audio, generation",
}


@pytest.mark.parametrize("family", SAMPLE)
def test_equal(family):
    assert compare.compare(family)[0] == compare.Result(family, compare.EQUAL, SAMPLE[family])


@pytest.mark.parametrize(
    ("apply", "outcome"),
    [
        (lambda apply, model: apply(model, "local(7)"), compare.DIFFERENT),  # its window is 6
        (lambda apply, model: apply(model, "input part; same(part)"), compare.FAILING),
        (lambda apply, model: model, compare.FAILING),
        (lambda apply, model: apply(model, "bidirectional; global"), compare.REFUSED),
    ],
)
def test_it_tells_a_wrong_apply(apply, outcome, monkeypatch):
    real = attnspec.hf.apply
    monkeypatch.setattr(attnspec.hf, "apply", lambda model: apply(real, model))
    assert compare.compare("mistral")[0].outcome == outcome


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("glm_image_vision", "it takes grid_thw, whose shape its config does not give"),
        ("mimi_encoder", "it does not run on the input_values that its config suggests:**"),
        ("minimax", "it takes only a cache of its own class"),
        ("moshi", "two readings"),
    ],
)
def test_a_refusal_gives_its_cause_and_no_raw_exception(family, cause, tmp_path):
    page.write(tmp_path / "page.md", [compare.compare(family)[0]])
    assert cause in (tmp_path / "page.md").read_text()


def test_the_page(tmp_path):
    page.write(tmp_path / "page.md", [compare.compare(family)[0] for family in ("llama", "mamba", "rwkv")])
    text = (tmp_path / "page.md").read_text()
    assert "| 1 | 2 | 0 | 0 | 0 |" in text and ":** `llama`\n" in text and ":** `mamba`, `rwkv`\n" in text
