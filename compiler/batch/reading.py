"""Reads a call's padding mask, document ids or parents, and inputs into a `Batch`, in two steps.

`read_arrays` checks them, by the shapes of `compiler/inputs.py`. It copies them, since a cached plan must not
follow the caller's later writes. `read_batch` goes on to number the keys (`tokens.py`), and to place the
queries among them.

Mostly the queries are the keys themselves, or the last of them. They are **placed apart** in a `cross` file,
or when they have a mask or document ids of their own. Each is then matched to a document of keys.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnspec.compiler import ir
from attnspec.compiler.batch.links import CallQueries, check_link_table, check_one_reading
from attnspec.compiler.batch.tokens import OWN_SLOT, Arrays, Batch, Bools, Ints, Tokens, number_tokens
from attnspec.compiler.batch.trees import check_parents
from attnspec.compiler.inputs import CallSizes, Use, check_shape
from attnspec.compiler.layout import Layer
from attnspec.compiler.printer import expression_text

_QUERY_NAMES = "query_mask", "query_document_ids"
_ADDITIVE_FIX = ". For an additive mask, pass `mask == 0`; for padding alone, pass integers or booleans"


def read_batch(
    layer: Layer,
    length: int,
    *,
    queries: int | None = None,
    heads: int = 1,
    batch_size: int = 1,
    for_kernels: bool = False,
    attention_mask: ArrayLike | None = None,
    document_ids: ArrayLike | None = None,
    query_mask: ArrayLike | None = None,
    query_document_ids: ArrayLike | None = None,
    parents: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
) -> Batch:
    """Returns the tokens of a call with `length` keys, and by default as many queries.

    `for_kernels` is as in `read_arrays`. Raises ValueError if an array does not fit.
    """
    query_count = length if queries is None else queries
    query_arrays = None
    if layer.cross or query_mask is not None or query_document_ids is not None:
        query_arrays = read_documents(
            query_count, batch_size, query_mask, query_document_ids, names=_QUERY_NAMES
        )
    elif query_count > length:
        raise ValueError(
            f"got {query_count} queries and {length} keys; there cannot be more queries than keys. "
            "If they are two sequences, start the file with `cross`"
        )
    arrays = read_arrays(
        layer,
        length,
        heads=heads,
        batch_size=batch_size,
        queries=query_count,
        query_arrays=query_arrays,
        for_kernels=for_kernels,
        attention_mask=attention_mask,
        document_ids=document_ids,
        parents=parents,
        inputs=inputs,
    )
    batch = _place_tokens(layer, arrays, query_count, heads)
    link_names = batch.tables.keys() & layer.inputs_for(Use.LINKS)
    row_counts = {name: batch.tables[name].shape[2] for name in link_names}
    call = CallQueries(query_count, batch.extra_keys)
    check_one_reading(layer.table_readers, row_counts, call, lambda: batch.queries)
    return batch


def read_sequence(
    layer: Layer,
    length: int,
    *,
    queries: int | None = None,
    heads: int = 1,
    inputs: Mapping[str, ArrayLike] | None = None,
    **arrays: Any,
) -> Batch:
    """Returns `read_batch` of one sequence, whose masks, ids and inputs may leave out the batch axis."""

    def batched(array: ArrayLike, rank: int) -> ArrayLike:
        return np.asarray(array)[None] if np.ndim(array) == rank - 1 else array

    picked = pick_inputs(layer, inputs)
    for name, array in picked.items():
        spec = layer.input_specs[name]
        if spec.is_links:
            picked[name] = batched(array, 4)
        elif "b" in spec.axes[0]:
            picked[name] = batched(array, len(spec.axes))
    arrays = {name: batched(array, 2) for name, array in arrays.items()}
    return read_batch(layer, length, queries=queries, heads=heads, inputs=picked, **arrays)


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
    parents: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
) -> Arrays:
    """Returns copies of the arrays of a call with `length` keys. Raises ValueError if one does not fit.

    `cached` is how many tokens a cache has had before these; None without a cache. `query_arrays` has the
    mask and ids of queries that are placed apart from the keys. `for_kernels` leaves out the tables of links
    that kernels follow at run time.
    """
    arrays = read_documents(length, batch_size, attention_mask, document_ids, parents)
    if parents is not None:
        check_takes_trees(layer, has_own_queries=query_arrays is not None)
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
            before_queries = (0, 0), (length - query_count, 0)
            of_keys = np.pad(array, before_queries, "edge" if query_count else "constant")
        key_values[name] = per_token(what, of_keys, (batch_size, length))

    links_differ = any(len(tables[name]) != 1 for name in link_names)
    rows = batch_size if links_differ or tells_rows_apart(layer.pattern, tables) else 1
    if query_arrays is not None:
        query_arrays = replace(query_arrays, values=query_values)
    return replace(arrays, values=key_values, tables=tables, table_rows=rows, queries=query_arrays)


def check_takes_trees(layer: Layer, has_own_queries: bool = False) -> None:
    """Raises ValueError unless a call of the layer can have `parents`."""
    if layer.attends and (not layer.causal or layer.looks_ahead):
        cause = "has `ahead`" if layer.causal else "is not causal"
        raise ValueError(f"got parents, but layer {layer.number} {cause}: a token sees only its own path")
    if layer.tops:
        raise ValueError(f"got parents, but layer {layer.number} has `top`, which cannot follow a path")
    if has_own_queries:
        raise ValueError("got parents beside query_mask or query_document_ids: a tree's queries are its keys")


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
    parents: ArrayLike | None = None,
    names: tuple[str, str] = ("attention_mask", "document_ids"),
) -> Arrays:
    """Returns the padding and the documents or trees, which all layers share. Errors use `names`."""
    if parents is not None and document_ids is not None:
        raise ValueError("got both document_ids and parents: give each document a root of its own, with -1")
    real = None if mask is None else real_tokens(mask, (batch_size, length), names[0])
    ids = None if document_ids is None else per_token(names[1], document_ids, (batch_size, length))
    if parents is not None:
        parents = per_token("parents", parent_slots(parents), (batch_size, length))
        check_parents(parents, real)
    return Arrays(length, None if real is None or real.all() else real, ids, parents=parents)


def parent_slots(value: ArrayLike) -> Ints:
    """Returns an int64 copy of a caller's `parents`. Raises ValueError unless they are integers."""
    if np.asarray(value).dtype.kind == "b":
        raise ValueError("parents has dtype bool; expected the slot of each token's parent, not a mask")
    return integers("parents", value)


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


def check_input_names(layer: Layer, needed: Collection[str], passed: Collection[str]) -> None:
    """Raises ValueError if a name is passed that the file does not declare, or a needed one is not."""
    if unknown := [name for name in passed if name not in layer.inputs]:
        raise ValueError(f"got inputs {unknown}, but the pattern declares {list(layer.inputs)}")
    if missing := [name for name in needed if name not in passed]:
        raise ValueError(f"layer {layer.number} is missing inputs {missing}; got {sorted(passed)}")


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


def _place_tokens(layer: Layer, arrays: Arrays, count: int, heads: int) -> Batch:
    """Numbers the keys, and places `count` queries among them."""
    length = arrays.length
    keys = number_tokens(arrays, arrays.rows)
    if arrays.queries is not None:
        queries, keys = place_queries(layer, arrays, keys)
        extra_keys = 0 if layer.cross else length - count
        return Batch(queries, keys, arrays.tables, arrays.rows, heads, range(count), extra_keys)
    if count == length:
        return Batch(keys, keys, arrays.tables, arrays.rows, heads)
    slots = range(length - count, length)
    if not layer.causal and arrays.real is not None and not arrays.real[:, slots.start :].all():
        raise ValueError(
            f"got {count} queries and {length} keys, and attention_mask has padding in the last {count} "
            "slots, where a bidirectional file's queries lie. If they are another sequence, start the file "
            f"with `cross`; else say which are real, as in query_mask=attention_mask[:, -{count}:]"
        )
    last = keys[keys.slot >= slots.start]
    queries = replace(last, slot=last.slot - slots.start)
    return Batch(queries, keys, arrays.tables, arrays.rows, heads, slots, slots.start)


def place_queries(layer: Layer, arrays: Arrays, keys: Tokens) -> tuple[Tokens, Tokens]:
    """Returns queries that are placed apart, in their keys' documents, and the keys.

    Outside a `cross` file a document's queries stand for its last keys: 2 queries against 5 keys have
    positions 3 and 4. If they are more than the keys, the first have negative positions, as in
    FlashAttention. A query with no keys at all is left out.
    """
    assert arrays.queries is not None
    # Each query goes with `keys[start:stop]`.
    if arrays.queries.ids is None and arrays.ids is not None and not layer.cross:
        queries, start, stop = _by_slot(arrays.queries, keys, arrays)
    else:
        queries = number_tokens(arrays.queries, arrays.rows)
        start, stop = _keys_of(queries, arrays.queries, keys, arrays)

    # A query's twin is the key that it stands for, or else its document's first key.
    twin = start if layer.cross else stop - queries.length + queries.position
    before_first = np.minimum(twin - start, 0)  # its position, if that is negative
    kept = np.flatnonzero((start < stop) & ~(layer.causal & (before_first < 0)))
    kept = kept[np.argsort(start[kept], kind="stable")]
    queries = queries[kept]
    before_first = before_first[kept]
    twins = keys[twin[kept] - before_first]
    if layer.cross and (twins.document != keys.document[stop[kept] - 1]).any():
        raise ValueError(
            "document_ids gives a row several documents of keys: pass query_document_ids, to say which "
            "each query goes with"
        )
    if before_first.any():
        _check_negative_positions(layer)

    values = {**twins.values, **queries.values, OWN_SLOT: queries.slot}
    if layer.cross:
        placed = replace(queries, document=twins.document, length=twins.length, values=values)
    else:
        position = twins.position + before_first
        ordinal = twins.ordinal + before_first
        placed = replace(twins, slot=queries.slot, position=position, ordinal=ordinal, values=values)
    return placed, replace(keys, values={**keys.values, OWN_SLOT: keys.slot})


def _by_slot(of_queries: Arrays, keys: Tokens, of_keys: Arrays) -> tuple[Tokens, Ints, Ints]:
    """Returns queries that have no ids, and where their keys start and stop.

    They lie over the last slots, each in the document of the last real key up to its own slot.
    """
    length = of_keys.length
    row = np.arange(of_keys.rows)[:, None]
    row_start, row_stop = _span_of(row, keys.row)
    slots = np.arange(length - of_queries.length, length)
    last_key = np.searchsorted(keys.row * length + keys.slot, row * length + slots, "right") - 1
    # A row with no real key gets the document -1, which has none.
    last_key = np.where(row_start < row_stop, np.maximum(last_key, row_start), -1)
    documents = np.append(keys.document, -1)[last_key]
    queries = number_tokens(replace(of_queries, ids=documents), of_keys.rows)
    return queries, *_span_of(documents[queries.row, queries.slot], keys.document)


def _keys_of(queries: Tokens, of_queries: Arrays, keys: Tokens, of_keys: Arrays) -> tuple[Ints, Ints]:
    """Returns where the keys that each query goes with start and stop: those of its id, or of its row."""
    if of_queries.ids is None:
        return _span_of(queries.row, keys.row)
    if of_keys.ids is None:
        raise ValueError("got query_document_ids without document_ids, so no keys have those ids")
    _, query_runs = _runs(queries, of_queries.ids, "query_document_ids")
    starts, key_runs = _runs(keys, of_keys.ids, "document_ids")
    numbers = {run: number for number, run in enumerate(key_runs)}
    match_of_run = np.array([numbers.get(run, -1) for run in query_runs], np.int64)
    match = match_of_run[np.cumsum(queries.position == 0) - 1]
    edges = np.append(starts, len(keys))
    return edges[match], np.where(match >= 0, edges[match + 1], 0)


def _span_of(wanted: Ints, ascending: Ints) -> tuple[Ints, Ints]:
    """Returns where the entries that equal each wanted value start and stop."""
    return np.searchsorted(ascending, wanted), np.searchsorted(ascending, wanted, "right")


def _runs(tokens: Tokens, ids: Ints, name: str) -> tuple[Ints, list[tuple[int, int]]]:
    """Returns each document's first token, and its (row, id). Errors call the ids `name`."""
    starts = np.flatnonzero(tokens.position == 0)
    row = tokens.row[starts]
    runs = list(zip(row.tolist(), ids[row % len(ids), tokens.slot[starts]].tolist(), strict=True))
    if len(set(runs)) < len(runs):
        (row, repeated), _ = Counter(runs).most_common(1)[0]
        raise ValueError(
            f"{name} has id {repeated} in more than one run of row {row}; "
            "queries find their keys by id, so each must be one run"
        )
    return starts, runs


def _check_negative_positions(layer: Layer) -> None:
    """Raises ValueError if the layer would have to look something up at a query's position."""
    reads_queries = any("i" in names for axes in layer.input_axes.values() for names in axes)
    if reads_queries or layer.grid or ir.contains(layer.predicate, ir.AnyLinks):
        raise ValueError(
            "a document has more queries than keys, so its first queries have negative positions, which "
            f"layer {layer.number} cannot read a grid, links or an input at. "
            "If queries and keys are two sequences, start the file with `cross`"
        )
