"""Models by name or folder, for the commands. Code that comes with a checkpoint is never run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging


def load_config(name: str) -> Any:
    # transformers would look such a path up on the Hub, and complain of its form as a name.
    if name.startswith((".", "/")) and not Path(name).exists():
        raise ValueError(f"{name}: no such folder; expected a model's folder, or its name on the Hub")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # a family's config class may raise anything
        cause = one_line(error)
        if "trust_remote_code" in cause:
            cause = "it needs code of its own, which transformers lacks and attnspec never runs"
        raise ValueError(f"cannot load the config of {name}: {cause}") from error


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' warnings, which are about running a model."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def one_line(error: Exception) -> str:
    message = " ".join(str(error).split())
    return message if type(error) in (ValueError, OSError) else f"{type(error).__name__}: {message}"


def load_tokenizer(name: str) -> Any:
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_language_model(name: str, config: Any, device: str, dtype: str) -> Any:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use device {device!r}: {error}") from None
    # SDPA has no softcap, and some versions of transformers drop it there without a word.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, attn_implementation="eager" if capped else None, trust_remote_code=False
    )
    return model.to(device).eval()
