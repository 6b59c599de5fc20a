"""Every name of diffusers that attnspec needs and that diffusers does not promise to keep.

These are its private names, and the methods that we wrap because it offers no hook. A release may drop any
of them. That never fails an import: the feature that needs the name says so when it is used.
`tests/diffusers/test_compat.py` checks that the installed version has them all.
"""

from __future__ import annotations

import copy
import pkgutil
import warnings
from contextlib import suppress
from typing import Any

import diffusers

from attnspec.extras import Member, require_members

_MODEL = "diffusers:ModelMixin"
_CONFIG = "diffusers:ConfigMixin"

# Running a model.
PARALLEL_CONFIG = Member(_MODEL, "_parallel_config")
ATTENTION_BACKEND = Member(f"{_MODEL}.set_attention_backend", "_attention_backend", is_on_instances=True)
PROCESSOR_REGISTRY = Member("diffusers.hooks._helpers:", "AttentionProcessorRegistry")

# Saving, loading and copying. The last two are inherited from torch.
SAVE_CONFIG = Member(_CONFIG, "to_json_file")
LOAD_CONFIG = Member(_CONFIG, "load_config")
BUILD_MODEL = Member(_CONFIG, "from_config")
UNPICKLE_MODEL = Member(_MODEL, "__setstate__")
REPLICATE_MODEL = Member(_MODEL, "_replicate_for_data_parallel")


def require_for_patterns() -> None:
    """Raises ValueError if a member is missing without which a pattern could be bypassed, or lost."""
    require_members(
        "an attention pattern",
        PARALLEL_CONFIG,
        ATTENTION_BACKEND,
        SAVE_CONFIG,
        UNPICKLE_MODEL,
        REPLICATE_MODEL,
    )


def is_parallel(model: Any) -> bool:
    """Returns whether the model runs under diffusers' own context or tensor parallelism."""
    return model._parallel_config is not None


def with_native_backend(processor: Any) -> Any:
    """Returns the processor, or a copy of it that calls PyTorch's attention whatever backend is chosen."""
    if not hasattr(processor, "_attention_backend"):
        return processor
    native = copy.copy(processor)
    native._attention_backend = diffusers.AttentionBackendName.NATIVE
    return native


def skip_layers_alike(stand_in: type, original: type) -> None:
    """Tells `apply_layer_skip` to treat one class of processors as it treats the other."""
    try:
        require_members("skipping a layer that has a pattern", PROCESSOR_REGISTRY)
    except ValueError as error:
        warnings.warn(str(error), stacklevel=2)
        return
    registry = pkgutil.resolve_name(PROCESSOR_REGISTRY.owner + PROCESSOR_REGISTRY.name)
    with suppress(ValueError):  # diffusers cannot skip the layers of every class of processor
        registry.register(stand_in, registry.get(original))
