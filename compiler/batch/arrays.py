"""Checks and copies a call's padding mask, document ids and inputs, into `Arrays`.

`tokens.py` then numbers the tokens. `compiler/inputs.py` defines the kinds of input and their shapes.
Everything is copied, since a cached plan must not follow the caller's later writes.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnspec.compiler import ir
from attnspec.compiler.batch.links import check_link_table
from attnspec.compiler.batch.tokens import Arrays, Bools, Ints
from attnspec.compiler.inputs import CallSizes, Use, check_shape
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
    query_arrays: Arrays | None = None,
    for_kernels: bool = False,
    attention_mask: ArrayLike | None = None,
    document_ids: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
) -> Arrays:
    """Returns copies of the arrays of a call with `length` keys. Raises ValueError if one does not fit.

    `cached` is how many tokens a cache has had before these; None without a cache. `query_arrays` has the
    mask and ids of queries that are placed apart from the keys. `for_kernels` leaves out the tables of links
    that kernels follow at run time.
    """
    arrays = read_documents(length, batch_size, attention_mask, document_ids)
    if not inputs and not layer.inputs:  # the quick way, for a decoding step
        rows = batch_size if tells_rows_apart(layer.pattern, {}) else 1
        return replace(arrays, table_rows=rows, queries=query_arrays)

    specs = layer.input_specs
    picked = pick_inputs(layer, inputs, for_kernels)
    link_names = [name for name in picked if specs[name].is_links]
    tables = {name: link_table(name, picked.pop(name), batch_size, heads) for name in link_names}
    # A score's integers for each token come along too, since a cache has to remember them.
    for name, value in by_lower_case_name(inputs).items():
        if name in specs and specs[name].is_per_token and np.asarray(value).dtype.kind in "biu":
            picked[name] = value

    start = cached or 0
    query_count = length if queries is None else queries
    sizes = CallSizes(batch_size, heads, query_count, start + length, None, cached is not None, layer.cross)
    key_values = {}
    query_values = {}
    for name, value in picked.items():
        spec = specs[name]
        array = _integer_input(layer, name, value)
        # `x[i]` alone may come with entries for the queries only.
        is_short = array.ndim == 2 and spec.axes[-1] == {"i"} and array.shape[1] == query_count != length
        if not spec.is_per_token or is_short or layer.cross:
            check_shape(name, spec.axes, array.shape, sizes)
        if Use.INDEX in spec.uses:
            tables[name] = array.copy()
        if spec.is_per_token:
            of_keys = array
        elif Use.TOKEN in spec.uses:  # read in both ways, it covers the cached tokens too
            of_keys = array[:, start : start + length]
        else:
            continue

        what = f"input '{name}'"
        is_read_by_queries = spec.axes[1] == {"i"} or (layer.cross and "i" in spec.axes[1])
        if query_arrays is not None and array.shape[1:] == (query_count,) and is_read_by_queries:
            query_values[name] = per_token(what, array, (batch_size, query_count))
            if query_count != length:
                of_keys = np.zeros((1, length), np.int64)  # no key reads it
        elif is_short:
            of_keys = np.pad(
                array, ((0, 0), (length - query_count, 0)), "edge" if query_count else "constant"
            )
        key_values[name] = per_token(what, of_keys, (batch_size, length))

    links_differ = any(len(tables[name]) != 1 for name in link_names)
    rows = batch_size if links_differ or tells_rows_apart(layer.pattern, tables) else 1
    if query_arrays is not None:
        query_arrays = replace(query_arrays, values=query_values)
    return replace(arrays, values=key_values, tables=tables, table_rows=rows, queries=query_arrays)


def _integer_input(layer: Layer, name: str, value: ArrayLike) -> NDArray[Any]:
    """Returns an input of the pattern as an array of integers or booleans, mostly in its own dtype."""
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
    """Returns whether `b` may change the node's value. As the bare index of an axis of size 1 it cannot."""
    if node is None:
        return False
    if isinstance(node, ir.Element):
        indices = zip(node.indices, tables[node.name].shape, strict=True)
        return any(
            size != 1 if index == ir.ROW else tells_rows_apart(index, tables) for index, size in indices
        )
    return node == ir.ROW or any(tells_rows_apart(child, tables) for child in ir.children(node))


def read_documents(
    length: int,
    batch_size: int,
    mask: ArrayLike | None,
    document_ids: ArrayLike | None,
    names: tuple[str, str] = ("attention_mask", "document_ids"),
) -> Arrays:
    """Returns the padding and the document ids, which are the same for every layer. Errors use `names`."""
    real = None if mask is None else real_tokens(mask, (batch_size, length), names[0])
    ids = None if document_ids is None else per_token(names[1], document_ids, (batch_size, length))
    return Arrays(length, None if real is None or real.all() else real, ids)


def pick_inputs(
    layer: Layer, inputs: Mapping[str, ArrayLike] | None, for_kernels: bool = False
) -> dict[str, ArrayLike]:
    """Returns the inputs that the layer's pattern reads, or with `for_kernels` those that its plan does."""
    named = by_lower_case_name(inputs)
    needed = layer.inputs_for(Use.PLAN if for_kernels else Use.PATTERN)
    check_input_names(layer, needed, named)
    return {name: named[name] for name in needed}


def by_lower_case_name(inputs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the caller's `inputs` as a dict with names in lower case, as the language has them."""
    if inputs is not None and not hasattr(inputs, "items"):  # a ParameterDict is no Mapping
        raise TypeError(f"inputs must map names to tensors; got {type(inputs).__name__}")
    named = {str(name).lower(): value for name, value in (inputs or {}).items()}
    if len(named) != len(inputs or {}):
        raise ValueError(f"inputs names one input twice, in different letter case: {list(inputs or {})}")
    return named


def check_input_names(layer: Layer, needed: Collection[str], given: Collection[str]) -> None:
    """Raises ValueError if a name is given that the file does not declare, or a needed one is not given."""
    if unknown := [name for name in given if name not in layer.inputs]:
        raise ValueError(f"got inputs {unknown}, but the pattern declares {list(layer.inputs)}")
    if missing := [name for name in needed if name not in given]:
        raise ValueError(f"layer {layer.number} is missing inputs {missing}; got {sorted(given)}")


def per_token(what: str, value: ArrayLike, shape: tuple[int, int]) -> Ints:
    """Returns an int64 copy of an array of that shape, or of one row for all. Errors call it `what`."""
    array = integers(what, value)
    if array.shape not in (shape, (1, shape[1])):
        raise ValueError(f"{what} has shape {array.shape}; expected (batch, length) = {shape}")
    return array


def real_tokens(value: ArrayLike, shape: tuple[int, int], name: str = "attention_mask") -> Bools:
    """Returns where a padding mask has real tokens. Raises ValueError for anything but 0s and 1s."""
    mask = np.asarray(value)
    real = mask == 1
    wrong = mask[~real & (mask != 0)]
    # In an additive mask 0 stands for a real token, so reading it as ours would hide everything.
    is_additive = mask.dtype.kind == "f" and mask.size and (mask <= 0).all()
    if wrong.size or is_additive:
        holds = f"holds {wrong[0]}" if wrong.size else "holds only floating-point zeros"
        fix = _ADDITIVE_FIX if is_additive else ""
        raise ValueError(f"{name} {holds}; expected 1 for a real token and 0 for padding{fix}")
    return per_token(name, real, shape) != 0


def link_table(name: str, value: ArrayLike, batch_size: int, heads: int) -> Ints:
    """Returns an int64 copy of a table of links, with four axes."""
    array = np.asarray(value)
    check_link_table(name, array.shape, array.dtype.name, batch_size, heads)
    table = array.astype(np.int64)  # what wraps is negative, and so stands for nothing, as it did
    return table[None, None] if table.ndim == 2 else table


def integers(what: str, value: ArrayLike, fix: str = "") -> Ints:
    """Returns an int64 copy. Errors call the array `what`, and one about its dtype ends in `fix`."""
    array = np.asarray(value)
    if array.dtype.kind not in "biu" and array.size:
        raise ValueError(f"{what} has dtype {array.dtype}; expected integers{fix}")
    if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:
        raise ValueError(f"{what} holds {array.max()}; expected signed 64-bit integers")
    return array.astype(np.int64)
