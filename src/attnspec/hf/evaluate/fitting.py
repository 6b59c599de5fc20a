"""`fit`: finds a window for each KV head of a trained model and bits for each layer, within a budget.

It reads samples of the user's text and plants facts in them (`corpus.py`), estimates what each choice would
cost (`pricing.py`), and spends the budget (`windows.py`). Then it measures the result on samples that it has
not fitted on (`measure.py`). A budget is a **share** of the model's own cache, such as 0.35.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypedDict, Unpack, overload

from tqdm.auto import tqdm
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from attnspec import checkpoint, dsl, stored
from attnspec.analysis.wording import bytes_text, counted
from attnspec.compiler.layout import Layout
from attnspec.hf import patch
from attnspec.hf.evaluate import corpus, measure
from attnspec.hf.evaluate.measure import Metrics
from attnspec.hf.evaluate.pricing import Profiler, kv_heads
from attnspec.hf.evaluate.windows import SINKS, Choices, allocate, choose_bits

PASSES = 6  # of fitting
SAMPLES = 2  # to measure on
MAX_BUDGETS = 16
SHORTEST = 64  # tokens
_SPREAD = 4  # the samples are drawn from so many times as much text
_PLANTED_SHARE = 0.35  # of the tokens of a sample that is fitted on
_MOST_FACTS = 48  # in such a sample
_HELD = 0.9  # of the model's own recall
_FEW_FACTS = 5  # a model that recalls fewer says nothing of a pattern
# The first passes move all heads part of the way to the narrowest window, to find those that matter at all.
# Later ones run near a sparse pattern, where a head matters more if others that did its work are gone.
_FIRST_PASSES = 2
_FIRST_SHARE = 0.4
_LATER_BUDGET = 0.22
_LATER_SHARE = 0.85

NO_STREAMING = (
    "fit cannot count positions as StreamingLLM does, which needs one window for all heads of a layer"
)


@stored.storable
@dataclass(frozen=True)
class Fitted:
    """A pattern file, and how it did on samples that it was not fitted on."""

    text: str
    cache: float  # the budget, as a share of the model's own cache
    figures: Metrics
    original: Metrics  # of the model as it is
    uniform: Metrics  # of one window on every head, with the same bits and no more cache

    @property
    def layout(self) -> Layout:
        """The file, parsed, as `apply` takes it."""
        return dsl.parse(self.text)

    @property
    def recall_lost(self) -> bool | None:
        """Whether it recalls under 90% of what the model does. None if that is too little to tell."""
        if self.original.recalled < _FEW_FACTS:
            return None
        return self.figures.recalled < _HELD * self.original.recalled

    @property
    def verdict(self) -> str:
        """Two sentences on how its recall, perplexity and cache compare with the model's own."""
        fitted = self.figures
        original = self.original
        counts = f"{fitted.recalled} of {fitted.facts} facts"
        counts += f", where the model as it is recalls {original.recalled}"
        if not fitted.facts:
            recalled = "Recall was not measured."
        elif self.recall_lost is None:
            recalled = f"Recall cannot be judged: {counts}."
        elif self.recall_lost:
            recalled = f"Recall was lost: {counts}. Try a larger budget."
        else:
            recalled = f"Recall held: {counts}."
        share = fitted.cache_bytes / original.cache_bytes
        over = ", which is over the budget" if self.cache < min(share, 1) else ""
        change = fitted.perplexity_change
        return f"{recalled} Perplexity is {change:+.1%}, in {share:.1%} of the cache{over}."

    def save(self, path: str | Path) -> None:
        """Writes the pattern file."""
        Path(path).write_text(self.text, encoding="utf-8")


class _Options(TypedDict, total=False):
    """The keywords of `fit`, for its overloads."""

    glob: str
    seq: int | None
    passes: int
    samples: int
    facts: int | None
    distances: Sequence[int] | None
    rounds: int
    seed: int
    rounding: bool
    progress: bool


Budget = float | str


@overload
def fit(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    text: corpus.TextSource,
    cache: Budget,
    **options: Unpack[_Options],
) -> Fitted: ...
@overload
def fit(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    text: corpus.TextSource,
    cache: list[Budget] | tuple[Budget, ...],
    **options: Unpack[_Options],
) -> list[Fitted]: ...
def fit(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    text: corpus.TextSource,
    cache: Budget | Sequence[Budget],
    *,
    glob: str = "*",
    seq: int | None = None,
    passes: int = PASSES,
    samples: int = SAMPLES,
    facts: int | None = None,
    distances: Sequence[int] | None = None,
    rounds: int = measure.ROUNDS,
    seed: int = 0,
    rounding: bool = True,
    progress: bool = True,
) -> Fitted | list[Fitted]:
    """Returns a pattern whose cache is within a share of the model's own; for a list of shares, one for each.

    The model ends as it was: give the result's `layout` to `apply`.

    Args:
        model, tokenizer: A trained causal language model of transformers, and its tokenizer.
        text: A `Path` to a file or a folder, the text itself, or a list of these.
        cache: The budget, such as 0.35 or "35%".
        glob: The names of the files to read in a folder.
        seq: The tokens in a sample. By default the model's trained length, up to 4,096.
        passes: How many forward and backward passes to fit by.
        samples: How many samples to measure the result on.
        facts: How many facts to plant at each distance in each of those. 0 leaves recall out.
        distances: How far each fact is from its question. By default 1, 2, 4 and 6 eighths of `seq`.
        rounds: How many times to measure the speed, at least.
        seed: It chooses the samples and the facts.
        rounding: Whether layers may get `key_bits` and `value_bits`. Without it there are only windows.
        progress: Whether to show progress bars.

    Raises:
        ValueError: If the model is no causal one, the text is too short, or a budget cannot be met.

    An untrained model and a tokenizer of bytes show the call. docs/guides/fit.md has results on a trained
    one.

    >>> from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=384, n_layer=2, n_head=2, n_embd=16))
    >>> text = "The quick brown fox jumps over the lazy dog. " * 20
    >>> fitted = fit(model, ByT5Tokenizer(), text, "60%", seq=256, passes=1, facts=0, progress=False)
    >>> len(fitted.layout), fitted.figures.cache_bytes <= 0.6 * fitted.original.cache_bytes
    (2, True)
    >>> fitted.verdict
    'Recall was not measured. Perplexity is ...%, in ...% of the cache.'
    """
    budgets = [cache] if isinstance(cache, str) or not isinstance(cache, Sequence) else cache
    job = FitJob(
        model.config,
        tokenizer,
        model.dtype,
        text,
        budgets,
        glob=glob,
        seq=seq,
        passes=passes,
        samples=samples,
        facts=facts,
        distances=distances,
        rounds=rounds,
        seed=seed,
        rounding=rounding,
        progress=progress,
    )
    names = [f"fitted to {percent(share)}" for share in job.shares]
    fitted, _ = job.measure(model, job.fit(model), names)
    return fitted if budgets is cache else fitted[0]


class FitJob:
    """One run of `fit`. Making one refuses all that can be refused, before the model's weights are needed."""

    def __init__(
        self,
        config: PreTrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        dtype: object,
        text: corpus.TextSource,
        budgets: Sequence[float | str],
        *,
        glob: str = "*",
        seq: int | None = None,
        passes: int = PASSES,
        samples: int = SAMPLES,
        facts: int | None = None,
        distances: Sequence[int] | None = None,
        rounds: int = measure.ROUNDS,
        seed: int = 0,
        rounding: bool = True,
        others: Sequence[tuple[str, Layout]] = (),
        progress: bool = True,
    ) -> None:
        """The options are those of `fit`. `others` are labelled patterns, which are measured too."""
        self.shares = read_budgets(budgets)
        for name, value, least in (
            ("seq", SHORTEST if seq is None else seq, SHORTEST),
            ("passes", passes, 1),
            ("samples", samples, 1),
            ("facts", facts or 0, 0),
            ("rounds", rounds, 1),
            ("seed", seed, 0),
        ):
            if type(value) is not int or value < least:
                raise ValueError(f"got {name}={value!r}; expected a whole number, {least} or more")
        self.others = others
        self.rounds = rounds
        self.shows_progress = progress
        own = measure.own_pattern(config, others)
        applied = checkpoint.read(config)
        if applied is not None and applied.streaming:
            raise ValueError(NO_STREAMING)
        self.length = length = corpus.settle_length(config, seq)

        available = corpus.read_samples(text, glob, tokenizer, length, _SPREAD * (passes + samples))
        if len(available) < 2:
            hint = (
                ". A str is the text itself: pass a file as a pathlib.Path" if isinstance(text, str) else ""
            )
            raise ValueError(
                f"too little text: fit needs two samples of {length:,} tokens, one to fit on and one to "
                f"measure, and does best with {passes + samples}; {corpus.name_of(text, glob)} has less{hint}"
            )
        self.choices = Choices(own, length, dtype, rounding)
        self._with_bits: dict[float, Choices] = {}  # for each share, once it is fitted
        self._check_budgets()

        # The measured samples come from the end, so that few of them share a file with the others.
        cut = len(available) - max(len(available) * samples // (passes + samples), 1)
        generator = random.Random(seed)
        encode = partial(corpus.encode, tokenizer)
        fitted_on = generator.sample(available[:cut], min(passes, cut))
        self.samples = generator.sample(available[cut:], min(samples, len(available) - cut))
        eighths = [length * count // 8 for count in (6, 4, 2, 1)]
        facts_per_distance = max(min(6, length // 256), 1) if facts is None else facts
        distances = distances or (eighths if facts else None)  # a count that is asked for drops none
        self.quizzes = corpus.quizzes(self.samples, distances, eighths, facts_per_distance, encode, seed)
        self.fitting_quizzes = [
            _with_facts(fitted_on[number % len(fitted_on)], number, encode, generator, facts != 0)
            for number in range(passes)
        ]
        quiz_texts = [quiz.tokens for quiz in self.quizzes + self.fitting_quizzes]
        corpus.check_tokens(config, self.samples + quiz_texts)
        self._origin = (
            f"Fitted by `attnspec fit` to {config.name_or_path or f'a {config.model_type} model'}",
            f"on {corpus.name_of(text, glob)}",
            f"with {counted(len(fitted_on), 'sample')} of {length:,} tokens and seed {seed}.",
        )

    def _bytes(self, share: float) -> float:
        """Returns a budget in bytes. All of the cache means the model's own pattern, whatever ours takes."""
        return math.inf if share == 1 else share * self.choices.own_bytes

    def _check_budgets(self) -> None:
        least = self.choices.least_bytes()
        own = self.choices.own_bytes
        if least > self._bytes(min(self.shares)):
            needed = f"{math.ceil(1000 * least / own) / 10:g}%" if least <= own else "more than all of it"
            rounded = ", and 4 bits," if self.choices.may_round else ""
            raise ValueError(
                f"a cache of {percent(min(self.shares))} cannot be met at {self.length:,} tokens: the "
                f"model's own is {bytes_text(own)}, and with a window of {self.choices.windows[0]} on every "
                f"head{rounded} it takes {needed}, spare room included"
            )

    def fit(self, model: PreTrainedModel) -> list[str]:
        """Returns a file's text for each budget, from one profile. The model ends as it was."""
        with measure.restoring(model):
            for _, layout in self.others:  # any refusal comes before the minutes of fitting
                patch.apply(model, layout)
            patch.apply(model, self.choices.own)
            self.choices = choices = self.choices.with_kv_heads(kv_heads(model, self.samples[0][:8]))
            self._check_budgets()
            profiler = Profiler(model, choices)
            least = choices.most_bytes(choices.all_at(0))
            passes = tqdm(self.fitting_quizzes, "fitting", unit="pass", disable=not self.shows_progress)
            for number, quiz in enumerate(passes):
                if number < _FIRST_PASSES:
                    profiler.add(quiz, choices.all_at(0), _FIRST_SHARE)
                else:
                    budget = least + _LATER_BUDGET * (choices.own_bytes - least)
                    profiler.add(quiz, allocate(choices, profiler.losses, budget), _LATER_SHARE)
        return [self._file(share, profiler) for share in self.shares]

    def _file(self, share: float, profiler: Profiler) -> str:
        """Returns the best file for that budget, under comments that say where it came from."""
        losses = profiler.losses
        choices = choose_bits(self.choices, losses, profiler.by_bits, self._bytes(share))
        self._with_bits[share] = choices
        budget = (
            f"At that length its cache is within {percent(share)} of the model's own, spare room included."
            if share < 1
            else "With all of the cache, this is the model's own pattern."
        )
        comments = ""
        for line in (*self._origin, budget):
            # A line break in a name would end the comment.
            printable = "".join(character if character.isprintable() else "?" for character in line)
            comments += f"# {printable}\n"
        return comments + choices.text(allocate(choices, losses, self._bytes(share)))

    def measure(
        self, model: PreTrainedModel, texts: Sequence[str], names: Sequence[str]
    ) -> tuple[list[Fitted], list[Metrics]]:
        """Returns each file with its metrics, and all metrics: the model's own first, and `others` last."""
        patterns = []
        for name, text, share in zip(names, texts, self.shares, strict=True):
            window, uniform = self._with_bits[share].uniform_window(self._bytes(share))
            patterns += [(name, dsl.parse(text)), (f"sinks({SINKS}) | local({window})", uniform)]
        patterns += self.others
        total = measure.tokens_to_read(len(patterns), self.samples, self.quizzes, self.rounds)
        with tqdm(
            None, "measuring", total, unit="token", mininterval=2, disable=not self.shows_progress
        ) as bar:
            figures = measure.measure(
                model, patterns, self.samples, self.quizzes, lambda _, count: bar.update(count), self.rounds
            )
        # After the model's own, each file's metrics are followed by those of its uniform window.
        fitted = [
            Fitted(text, share, figures[1 + 2 * number], figures[0], figures[2 + 2 * number])
            for number, (text, share) in enumerate(zip(texts, self.shares, strict=True))
        ]
        return fitted, figures


def percent(share: float) -> str:
    """Returns a share as text: 0.35 gives "35%"."""
    return f"{100 * share:g}%"


def read_budgets(budgets: Iterable[float | str]) -> list[float]:
    """Returns budgets as shares, or raises ValueError.

    >>> read_budgets(["35%", 0.5])
    [0.35, 0.5]
    """
    shares = []
    for budget in budgets:
        try:
            number, sign, rest = str(budget).partition("%")
            share = float(number + rest) / (100 if sign else 1)
        except ValueError:
            share = math.nan
        if not 0 < share <= 1 or rest.strip():
            raise ValueError(
                f"got a cache of {budget!r}; expected a share of the model's own, such as 35% or 0.35"
            )
        shares.append(share)
    if not 1 <= len(shares) == len({*map(percent, shares)}) <= MAX_BUDGETS:
        raise ValueError(
            f"got the budgets {[*map(percent, shares)]}; expected 1 to {MAX_BUDGETS} that differ"
        )
    return shares


def _with_facts(
    sample: list[int], number: int, encode: corpus.Encode, generator: random.Random, plants: bool
) -> corpus.Quiz:
    """Returns the quiz of fitting pass `number`, with no facts unless it `plants`.

    Facts lie far from their questions, so that a head that fetches them needs all its keys.
    """
    length = len(sample)
    seed = generator.getrandbits(32)
    # With few wordings in a sample, only its name tells a fact from the others.
    wordings = [corpus.FITTING[(2 * number + offset) % len(corpus.FITTING)] for offset in range(2)]
    size = 0  # of one fact and its question in each wording
    for fact, question, value in wordings:
        size += len(encode(f"{fact} {value}\n{question} {value}\n".format(*["amber", "otter"] * 2)))
    count = min(math.ceil(_PLANTED_SHARE * length * len(wordings) / size), _MOST_FACTS) if plants else 0
    wanted = [generator.randrange(length // 4, length * 7 // 8) for _ in range(count)]
    distances = corpus.distances_with_room([sample], wanted, 1, encode, seed, wordings)
    return corpus.plant(sample, distances, 1, encode, seed, wordings)
