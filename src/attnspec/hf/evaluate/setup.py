"""What `eval` and `fit` settle before they load any weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from attnspec import dsl
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layout
from attnspec.hf.evaluate import recall
from attnspec.hf.evaluate.recall import Encode, Quiz
from attnspec.hf.importer.layout import from_config

DEFAULT_TOKENS = 4096


def own_pattern(config: Any, patterns: Sequence[tuple[str, Layout]]) -> Layout:
    """Raises unless the model is a causal one, and can run each pattern on plain text."""
    if config.is_encoder_decoder or not (own := from_config(config)).causal:
        kind = "encoder-decoder" if config.is_encoder_decoder else "encoder"
        raise ValueError(f"this model is an {kind}; perplexity and recall need a causal language model")
    for label, layout in patterns:
        if layout.cross:
            raise ValueError(f"{label} is `cross`, but a language model's layers attend within one sequence")
        read = {name for layer in layout for name in layer.inputs_for(Use.ANY)}
        if names := sorted(read - set(own.inputs)):
            raise ValueError(f"{label} reads the inputs {names}, which a plain text does not have")
        dsl.cycled(layout, len(own))
    return own


def settle_length(config: Any, length: int | None) -> int:
    text = config.get_text_config()
    trained = getattr(text, "max_position_embeddings", None)
    if length is None:
        return min(trained or DEFAULT_TOKENS, DEFAULT_TOKENS)
    if trained and length > trained and not getattr(text, "rope_parameters", None):
        raise ValueError(f"--seq is {length:,}, but this model has positions for {trained:,} tokens only")
    return length


def check_tokens(config: Any, texts: Iterable[list[int]]) -> None:
    if (largest := max(map(max, texts))) >= (size := config.get_text_config().vocab_size):
        raise ValueError(f"the tokenizer gives the token {largest:,}, but the model has only {size:,}")


def quizzes(
    samples: Sequence[list[int]],
    distances: Sequence[int] | None,
    defaults: Sequence[int],
    facts: int,
    encode: Encode,
    seed: int = 0,
) -> list[Quiz]:
    """One for each sample. With no `distances`, at those of `defaults` that have room, if any has."""
    if not facts:
        if distances:
            raise ValueError("got --distance, but --facts 0 plants nothing")
        return []
    chosen = sorted(set(distances or recall.distances_with_room(samples, defaults, facts, encode, seed)))
    return [
        recall.plant(x, chosen, facts, encode, own_seed) for own_seed, x in enumerate(samples, seed) if chosen
    ]
