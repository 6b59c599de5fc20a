"""A call's masks, document ids and inputs, checked and copied."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from attnspec.compiler import ir
from attnspec.compiler.batch.links import check_link_table
from attnspec.compiler.batch.tokens import Arrays, Bools, Ints
from attnspec.compiler.inputs import CallSizes, Use, check_shape, is_per_token
from attnspec.compiler.ir.printer import expression_text
from attnspec.compiler.layout import Layer

_ADDITIVE_FIX = ". For an additive mask, pass `mask == 0`; for padding alone, pass integers or booleans"


def read_arrays(
    layer: Layer,
    length: int,
    *,
    heads: int = 1,
    batch_size: int = 1,
    queries: int | None = None,
    cached: int | None = None,
    own: Arrays | None = None,
    for_kernels: bool = False,
    attention_mask: ArrayLike | None = None,
    document_ids: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
) -> Arrays:
    """Copies of a call's arrays. Raises ValueError for one that does not fit.

    `cached` is how many tokens a cache has had before these; None without a cache. `own` has the mask and
    ids of queries that are placed apart from the keys. `for_kernels` leaves out the tables that they follow.
    """
    arrays = read_documents(length, batch_size, attention_mask, document_ids)
    if not inputs and not layer.inputs:  # spares a decoding step several walks of the pattern
        return replace(
            arrays, table_rows=batch_size if tells_rows_apart(layer.pattern, {}) else 1, queries=own
        )
    given, axes = pick_inputs(layer, inputs, for_kernels), layer.input_axes
    of_links = [name for name in layer.inputs_for(Use.LINKS) if name in given]
    tables = {name: link_table(name, given.pop(name), batch_size, heads) for name in of_links}
    # A score's integers for each token come along too, since a cache has to remember them.
    for name, value in by_lower_case_name(inputs).items():
        if name in axes and is_per_token(axes[name]) and np.asarray(value).dtype.kind in "biu":
            given[name] = value
    values, start, count = {}, cached or 0, length if queries is None else queries
    of_queries = {}
    for name, value in given.items():
        array, is_whole = _condition_input(layer, name, value), not is_per_token(axes[name])
        is_short = array.ndim == 2 and axes[name][-1] == {"i"} and array.shape[1] == count != length
        if is_whole or is_short or layer.cross:
            sizes = CallSizes(batch_size, heads, count, start + length, None, cached is not None, layer.cross)
            check_shape(name, axes[name], array.shape, sizes)
        if name in layer.inputs_for(Use.INDEX):
            tables[name] = array.copy()  # a cached plan must not follow the caller's later writes
        if is_whole and name not in layer.inputs_for(Use.TOKEN):
            continue
        what, tokens = f"input '{name}'", array[:, start : start + length] if is_whole else array
        if (
            own is not None
            and array.shape[1:] == (count,)
            and (axes[name][1] == {"i"} or (layer.cross and "i" in axes[name][1]))
        ):
            of_queries[name] = per_token(what, array, (batch_size, count))
            tokens = tokens if count == length else np.zeros((1, length), np.int64)  # no key reads it
        elif is_short:
            tokens = np.pad(array, ((0, 0), (length - count, 0)), "edge" if count else "constant")
        values[name] = per_token(what, tokens, (batch_size, length))
    # Under a bare `b`, an axis of size 1 is shared.
    by_row = [tables[name].shape[0] for name in of_links]
    by_row += [batch_size] if tells_rows_apart(layer.pattern, tables) else []
    rows = next((n for n in by_row if n != 1), 1)
    own = own and replace(own, values=of_queries)
    return replace(arrays, values=values, tables=tables, table_rows=rows, queries=own)


def _condition_input(layer: Layer, name: str, value: ArrayLike) -> Any:
    array = np.asarray(value)
    if array.dtype.kind not in "biu" and array.size:
        reads = (node for node in ir.walk(layer.predicate) if isinstance(node, ir.Lookup | ir.Element))
        read = expression_text(next(node for node in reads if node.name == name))
        raise ValueError(
            f"input '{name}' has dtype {array.dtype}; expected integers or booleans, since the pattern "
            f"reads `{read}`. Only a score takes floating point"
        )
    return integers(f"input '{name}'", array) if array.dtype == np.uint64 or not array.size else array


def tells_rows_apart(node: ir.Node | None, tables: Mapping[str, Ints]) -> bool:
    """Whether `b` may change the node's value. It does not as the bare index of an axis of size 1."""
    if isinstance(node, ir.Element):
        indices = zip(node.indices, tables[node.name].shape, strict=True)
        return any(
            size != 1 if index == ir.ROW else tells_rows_apart(index, tables) for index, size in indices
        )
    return node is not None and (
        node == ir.ROW or any(tells_rows_apart(x, tables) for x in ir.children(node))
    )


def read_documents(
    length: int,
    batch_size: int,
    mask: ArrayLike | None,
    document_ids: ArrayLike | None,
    names: tuple[str, str] = ("attention_mask", "document_ids"),
) -> Arrays:
    """The part of `read_arrays` that is the same for every layer."""
    real = None if mask is None else real_tokens(mask, (batch_size, length), names[0])
    ids = None if document_ids is None else per_token(names[1], document_ids, (batch_size, length))
    return Arrays(length, None if real is None or real.all() else real, ids)


def pick_inputs(layer: Layer, inputs: Mapping[str, Any] | None, for_kernels: bool = False) -> dict[str, Any]:
    """The inputs that the layer's pattern reads, by their names in lower case."""
    given, needed = (
        by_lower_case_name(inputs),
        layer.inputs_for(Use.PLAN) if for_kernels else layer.inputs_for(Use.PATTERN),
    )
    check_input_names(layer, needed, given)
    return {name: given[name] for name in needed}


def by_lower_case_name(inputs: Mapping[str, Any] | None) -> dict[str, Any]:
    if inputs is not None and not hasattr(inputs, "items"):  # a ParameterDict is no Mapping
        raise TypeError(f"inputs must map names to tensors; got {type(inputs).__name__}")
    given = {str(name).lower(): value for name, value in (inputs or {}).items()}
    if len(given) != len(inputs or {}):
        raise ValueError(f"inputs names one input twice, in different letter case: {list(inputs or {})}")
    return given


def check_input_names(layer: Layer, needed: Collection[str], given: Collection[str]) -> None:
    if unknown := [name for name in given if name not in layer.inputs]:
        raise ValueError(f"got inputs {unknown}, but the pattern declares {list(layer.inputs)}")
    if missing := [name for name in needed if name not in given]:
        raise ValueError(f"layer {layer.number} is missing inputs {missing}; got {sorted(given)}")


def per_token(what: str, value: ArrayLike, shape: tuple[int, int]) -> Ints:
    array = integers(what, value)
    if array.shape not in (shape, (1, shape[1])):
        raise ValueError(f"{what} has shape {array.shape}; expected (batch, length) = {shape}")
    return array


def real_tokens(given: ArrayLike, shape: tuple[int, int], name: str = "attention_mask") -> Bools:
    mask = np.asarray(given)
    real = mask == 1
    wrong = mask[~real & (mask != 0)]
    is_additive = mask.dtype.kind == "f" and mask.size and (mask <= 0).all()
    if wrong.size or is_additive:
        found = f"holds {wrong[0]}" if wrong.size else "holds only floating-point zeros"
        fix = _ADDITIVE_FIX if is_additive else ""
        raise ValueError(f"{name} {found}; expected 1 for a real token and 0 for padding{fix}")
    return per_token(name, real, shape) != 0


def link_table(name: str, value: ArrayLike, batch_size: int, heads: int) -> Ints:
    array = np.asarray(value)
    check_link_table(name, array.shape, array.dtype.name, batch_size, heads)
    table = array.astype(np.int64)  # what wraps is negative, and so stands for nothing, as it did
    return table[None, None] if table.ndim == 2 else table


def integers(what: str, value: ArrayLike, fix: str = "") -> Ints:
    array = np.asarray(value)
    if array.dtype.kind not in "biu" and array.size:
        raise ValueError(f"{what} has dtype {array.dtype}; expected integers{fix}")
    if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:
        raise ValueError(f"{what} holds {array.max()}; expected signed 64-bit integers")
    return array.astype(np.int64)  # a copy: a cached plan must not follow the caller's later writes
