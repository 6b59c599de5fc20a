"""A model's inputs, divided between the batch that its layers share and each layer's own call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from attnspec.compiler.batch import by_lower_case_name, check_input_names
from attnspec.module import Stack
from attnspec.runtime.batch import as_tensor, check_given_once
from attnspec.runtime.call import Pattern, for_batch


def split_inputs(
    stack: Stack, inputs: Mapping[str, Any] | None, prepared: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Those that join the `prepared` ones in the batch, and the rest: tables of scores and of links."""
    named = {name: as_tensor(x) for name, x in by_lower_case_name(inputs).items() if x is not None}
    check_given_once(named, prepared)
    shared: dict[str, Tensor] = {}
    for module in stack:
        check_input_names(module.layer, module.pattern.inputs, [*named, *prepared])
        shared.update(for_batch(module.pattern, named))
    if floating := [name for name, x in shared.items() if x.is_floating_point() and x.numel()]:
        raise ValueError(
            f"input '{floating[0]}' has dtype {shared[floating[0]].dtype}; expected integers or booleans, "
            "since a pattern reads it. Only a score takes floating point"
        )
    return shared, {name: x for name, x in named.items() if name not in shared}


def read_by(pattern: Pattern, inputs: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """A layer's `inputs=`, out of those that are not in the batch."""
    return {name: inputs[name] for name in pattern.inputs if name in inputs} or None
