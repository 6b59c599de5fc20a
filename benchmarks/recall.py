"""Fit SmolLM2 to a small cache, and measure what it recalls: `python -m benchmarks.recall`.

The file is fitted on Python's `asyncio`. It is measured through the real cache on three other kinds of text,
with facts in wordings that neither `fit` nor its own measuring uses. Nothing was tuned on those.
"""

import argparse
import sysconfig
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import attnspec
from attnspec.hf.evaluate import corpus, fitting, measure
from attnspec.hf.evaluate.corpus import Wording
from benchmarks.cpu.harness import row, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIBRARY = Path(sysconfig.get_path("stdlib"))
TEXTS = {
    "Python": (LIBRARY / "logging", "*.py"),
    "English": ("\n".join(topics.values()), "*"),
    "C": (Path(sysconfig.get_path("include")), "*.h"),
}
WORDINGS = (
    Wording("Locker of the {} {}:", "Open the locker of the {} {}:", "9000"),
    Wording("#define {}_{}_PORT", "connect({}_{}_PORT); // port", "90000"),
    Wording("The {} {} carries a", "Remember that the {} {} carries a", "W"),
    Wording("Serial for {} {} is", "Q: What is the serial for {} {}? A: It is", "AA-900"),
    Wording("{}/{} scored", "Final score of {}/{}:", "900"),
    Wording("The secret of the {} {} is", "I repeat, the secret of the {} {} is", "W 90"),
)
# For each length: the budgets, with and without rounding; each text's samples; the facts at each distance.
RUNS = {2048: ([(0.16, True), (0.35, False)], 4, 6), 8192: ([(0.12, True)], 2, 12)}


def run(model, tokenizer, length: int, folder: Path) -> None:
    budgets, sample_count, facts = RUNS[length]
    patterns = []
    for share, rounding in budgets:
        options = {"glob": "*.py", "seq": length, "rounding": rounding, "progress": False}
        job = fitting.FitJob(model.config, tokenizer, model.dtype, LIBRARY / "asyncio", [share], **options)
        path = folder / f"smollm2-{length}-{share}.attn"
        path.write_text(job.fit(model)[0], encoding="utf-8")
        patterns.append((f"`--cache {share:.0%}{'' if rounding else ' --no-rounding'}`", attnspec.load(path)))

    by_text = []
    distances = [length * eighths // 8 for eighths in (1, 2, 4, 6)]
    for number, (source, glob) in enumerate(TEXTS.values()):
        samples = corpus.read_samples(source, glob, tokenizer, length, sample_count)
        plant = partial(corpus.plant, distances=distances, facts=facts, wordings=WORDINGS)
        encode = partial(corpus.encode, tokenizer)
        quizzes = [plant(x, encode=encode, seed=seed) for seed, x in enumerate(samples, 10 * number)]
        by_text.append(measure.measure(model, patterns, samples, quizzes, lambda *_: None, rounds=1))

    total = sum(metrics[0].facts for metrics in by_text)
    recall = f"Facts recalled, of {total}: {' + '.join(TEXTS)}"
    table(f"SmolLM2 at {length // 1024}K", "Attention", recall, "Of the model's", "Perplexity", "Cache")
    own = [metrics[0] for metrics in by_text]
    for results in zip(*by_text, strict=True):
        counts = [result.recalled for result in results]
        row(
            results[0].name,
            f"{' + '.join(map(str, counts))} = {sum(counts)}",
            f"{sum(counts) / sum(result.recalled for result in own):.0%}",
            ", ".join(f"{result.perplexity_change:+.1%}" for result in results),
            f"{max(result.cache_bytes for result in results) / own[0].cache_bytes:.1%}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seq", type=int, choices=RUNS, action="append", help="by default both")
    parser.add_argument("--out", type=Path, default=Path("build/recall"), help="where the fitted files go")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    for length in options.seq or RUNS:
        run(model, tokenizer, length, options.out)


if __name__ == "__main__":
    main()
