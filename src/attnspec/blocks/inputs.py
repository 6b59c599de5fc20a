"""Divides a whole model's `inputs=` between the batch that its layers share and each layer's own call.

An **input** is an array that a pattern file declares with `input x`. Those that decide which pairs a pattern
sees go into the prepared batch, once for all layers, so that the layers share their plans. The rest are the
**tables**: of a score, or of links that kernels follow. Each layer gets the tables that it reads, on their
device and with their gradients. Built models, the transformers integration and that of diffusers use this.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from attnspec.compiler.batch import by_lower_case_name, check_input_names
from attnspec.module import Stack
from attnspec.runtime.batch import as_tensor, check_given_once
from attnspec.runtime.call import Pattern, for_batch


def split_inputs(
    stack: Stack, inputs: Mapping[str, object] | None, prepared: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns those of `inputs` that belong in the batch, and the tables. Names are in lower case.

    `prepared` has the inputs that are in the batch already. An input that is missing, unknown or given twice
    raises ValueError.
    """
    tensors = {name: as_tensor(x) for name, x in by_lower_case_name(inputs).items() if x is not None}
    check_given_once(tensors, prepared)
    shared: dict[str, Tensor] = {}
    for module in stack:
        check_input_names(module.layer, module.pattern.inputs, [*tensors, *prepared])
        shared.update(for_batch(module.pattern, tensors))
    for name, tensor in shared.items():
        if tensor.is_floating_point() and tensor.numel():
            raise ValueError(
                f"input '{name}' has dtype {tensor.dtype}; expected integers or booleans, "
                "since a pattern reads it. Only a score takes floating point"
            )
    tables = {name: tensor for name, tensor in tensors.items() if name not in shared}
    return shared, tables


def read_by(pattern: Pattern, inputs: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """Returns those of `inputs` that one layer reads, or None if it reads none of them."""
    return {name: inputs[name] for name in pattern.inputs if name in inputs} or None
