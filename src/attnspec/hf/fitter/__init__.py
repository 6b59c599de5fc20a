"""Finds the pattern that a trained model loses least by, within a budget for its cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

from attnspec.hf.evaluate.corpus import Source
from attnspec.hf.fitter.job import Fitted, Job, percent


@overload
def fit(model: Any, tokenizer: Any, text: Source, cache: float | str, **options: Any) -> Fitted: ...
@overload
def fit(
    model: Any, tokenizer: Any, text: Source, cache: list[Any] | tuple[Any, ...], **options: Any
) -> list[Fitted]: ...
def fit(model: Any, tokenizer: Any, text: Source, cache: Any, **options: Any) -> Fitted | list[Fitted]:
    """A pattern whose cache is within that share of the model's own, such as 0.35; for a list, one for each.

    `text` is a `Path` to a file or a folder, the text itself, or a list of texts. The options are those of
    `attnspec fit`: seq, glob, passes, samples, facts, distances, rounds and seed; `progress=False` hides the
    bars. The model ends as it was: give the result's `layout` to `apply`.
    """
    is_several = isinstance(cache, Sequence) and not isinstance(cache, str)
    job = Job(model.config, tokenizer, model.dtype, text, cache if is_several else [cache], **options)
    fitted = job.measure(model, job.fit(model), [f"fitted to {percent(share)}" for share in job.shares])[0]
    return fitted if is_several else fitted[0]
