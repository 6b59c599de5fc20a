"""Which tokens a call holds, and where: padding, documents and inputs, checked and numbered."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnspec.compiler import ir
from attnspec.compiler.ir.printer import expression_text
from attnspec.compiler.layout import Layer
from attnspec.compiler.shapes import CallSizes, check_shape, is_per_token

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

MAX_TOKENS = 2**31 - 1  # plans index tokens with 32 bits

_ADDITIVE_FIX = ". For an additive mask, pass `mask == 0`; for padding alone, pass integers or booleans"


@dataclass(frozen=True, eq=False)
class Tokens:
    """Real tokens, sorted by document and then by position. Each array is int64 with one entry a token."""

    row: Ints  # index on the batch axis
    slot: Ints  # index on the length axis of the tensor that stores the token
    ordinal: Ints  # how many real tokens of its row come before it; dropout hashes this
    document: Ints  # rises through the whole batch, so no two rows share one
    position: Ints  # `i` or `j`
    length: Ints  # `n`
    column: Ints  # its slot in the whole sequence, which a bare `i` or `j` reads an input at
    values: Mapping[str, Ints]  # per-token inputs

    def __len__(self) -> int:
        return len(self.slot)

    def __getitem__(self, index: Any) -> Tokens:
        """The tokens that a slice, mask or index array picks."""
        columns = (column[index] for column in self.columns)
        return Tokens(*columns, values={name: value[index] for name, value in self.values.items()})  # type: ignore[misc]

    @staticmethod
    def concatenate(*parts: Tokens) -> Tokens:
        columns: Any = map(np.concatenate, zip(*(part.columns for part in parts), strict=True))
        values = {name: np.concatenate([part.values[name] for part in parts]) for name in parts[0].values}
        return Tokens(*columns, values=values)  # type: ignore[misc]

    @property
    def columns(self) -> tuple[Ints, ...]:
        return self.row, self.slot, self.ordinal, self.document, self.position, self.length, self.column

    @property
    def nbytes(self) -> int:
        return sum({id(each): each.nbytes for each in (*self.columns, *self.values.values())}.values())


@dataclass(frozen=True, eq=False)
class Batch:
    """The queries and keys to join. Either may be any subset of the tokens, stored in any slots."""

    queries: Tokens
    keys: Tokens
    # Inputs with other indices, in their own dtype. For `links`: (rows or 1, heads or fewer, rows, links).
    tables: Mapping[str, Ints]
    rows: int  # 1: every row of the batch is laid out like this one
    heads: int  # query heads
    query_slots: range = range(0)  # the columns of the call's queries, if it has earlier keys

    def table(self, name: str, head: int) -> Ints:
        """A query head's links: (rows or 1, table rows, links)."""
        table = self.tables[name]
        return table[:, head * table.shape[1] // self.heads]

    @property
    def nbytes(self) -> int:
        own_queries = 0 if self.queries is self.keys else self.queries.nbytes
        return self.keys.nbytes + own_queries + sum(table.nbytes for table in self.tables.values())


@dataclass(frozen=True, eq=False)
class Arrays:
    """What a layer reads of `length` slots besides q, k and v, checked. Each is (batch or 1, length)."""

    length: int
    real: Bools | None = None  # None: no padding
    ids: Ints | None = None  # of documents
    values: Mapping[str, Ints] = field(default_factory=dict)  # per-token inputs
    tables: Mapping[str, Ints] = field(default_factory=dict)  # as in `Batch`
    table_rows: int = 1  # the batch size, if `b` or a table tells the rows apart

    @property
    def per_token(self) -> tuple[Bools | Ints | None, ...]:
        return self.real, self.ids, *self.values.values()

    @property
    def rows(self) -> int:
        """1 if all rows of the batch are alike."""
        return next((len(x) for x in self.per_token if x is not None and len(x) != 1), self.table_rows)


class LastTokens(NamedTuple):
    """The last real token of each row so far. A row with none has an ordinal and a position of -1."""

    ordinal: Ints
    position: Ints
    id: Ints


def read_arrays(
    layer: Layer,
    length: int,
    *,
    heads: int = 1,
    batch_size: int = 1,
    queries: int | None = None,
    cached: int | None = None,
    attention_mask: ArrayLike | None = None,
    document_ids: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
) -> Arrays:
    """Copies of a call's arrays. Raises ValueError for one that does not fit.

    `cached` is how many tokens a cache has had before these; None without a cache.
    """
    arrays = read_documents(length, batch_size, attention_mask, document_ids)
    given, axes = pick_inputs(layer, inputs), layer.input_axes
    tables = {name: link_table(name, given.pop(name), batch_size, heads) for name in layer.table_inputs}
    # A score's integers for each token come along too, since a cache has to remember them.
    for name, value in by_lower_case_name(inputs).items():
        if name in axes and is_per_token(axes[name]) and np.asarray(value).dtype.kind in "biu":
            given[name] = value
    values, start, count = {}, cached or 0, length if queries is None else queries
    for name, value in given.items():
        array = _condition_input(layer, name, value)
        if is_per_token(axes[name]):
            if axes[name][1] == {"i"} and array.ndim == 2 and array.shape[1] == count < length:
                array = np.pad(array, ((0, 0), (length - count, 0)), "edge" if count else "constant")
            values[name] = per_token(f"input '{name}'", array, (batch_size, length))
            continue
        sizes = CallSizes(batch_size, heads, count, start + length, cached=cached is not None)
        check_shape(name, axes[name], array.shape, sizes)
        if name in layer.indexed_inputs:
            tables[name] = array.copy()  # a cached plan must not follow the caller's later writes
        if name in layer.token_inputs:
            values[name] = array[:, start : start + length].astype(np.int64)
    # Under a bare `b`, an axis of size 1 is shared.
    by_row = [tables[name].shape[0] for name in layer.table_inputs]
    by_row += [batch_size] if _tells_rows_apart(layer.pattern, tables) else []
    return replace(arrays, values=values, tables=tables, table_rows=next((n for n in by_row if n != 1), 1))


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


def _tells_rows_apart(node: ir.Node | None, tables: Mapping[str, Ints]) -> bool:
    if isinstance(node, ir.Element):
        indices = zip(node.indices, tables[node.name].shape, strict=True)
        return any(
            size != 1 if index == ir.ROW else _tells_rows_apart(index, tables) for index, size in indices
        )
    return node is not None and (
        node == ir.ROW or any(_tells_rows_apart(x, tables) for x in ir.children(node))
    )


def read_documents(
    length: int, batch_size: int, attention_mask: ArrayLike | None, document_ids: ArrayLike | None
) -> Arrays:
    """The part of `read_arrays` that is the same for every layer."""
    real = None if attention_mask is None else real_tokens(attention_mask, (batch_size, length))
    ids = None if document_ids is None else per_token("document_ids", document_ids, (batch_size, length))
    return Arrays(length, None if real is None or real.all() else real, ids)


def read_batch(
    layer: Layer, length: int, *, queries: int | None = None, heads: int = 1, **keywords: Any
) -> Batch:
    """The tokens of a call with `length` keys, whose last `queries` slots also hold queries.

    The other keywords are those of `read_arrays`.
    """
    arrays = read_arrays(layer, length, heads=heads, queries=queries, **keywords)
    keys = number_tokens(arrays, arrays.rows)
    if queries is None or queries == length:
        return Batch(keys, keys, arrays.tables, arrays.rows, heads)
    if queries > length:
        raise ValueError(f"got {queries} queries and {length} keys; there cannot be more queries than keys")
    slots = range(length - queries, length)
    last = keys[keys.slot >= slots.start]
    return Batch(replace(last, slot=last.slot - slots.start), keys, arrays.tables, arrays.rows, heads, slots)


def read_sequence(
    layer: Layer,
    length: int,
    *,
    heads: int = 1,
    attention_mask: ArrayLike | None = None,
    document_ids: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
) -> Batch:
    """As `read_batch`, for one sequence whose arrays may leave out the batch axis."""

    def batched(array: Any, rank: int = 1) -> Any:
        return np.asarray(array)[None] if np.ndim(array) == rank else array

    ranks = {name: len(axes) - 1 if "b" in axes[0] else -1 for name, axes in layer.input_axes.items()}
    given = pick_inputs(layer, inputs)
    return read_batch(
        layer,
        length,
        heads=heads,
        attention_mask=batched(attention_mask),
        document_ids=batched(document_ids),
        inputs={name: batched(array, ranks.get(name, 3)) for name, array in given.items()},
    )


def pick_inputs(layer: Layer, inputs: Mapping[str, Any] | None) -> dict[str, Any]:
    """The inputs that the layer's pattern reads, by their names in lower case."""
    given = by_lower_case_name(inputs)
    check_input_names(layer, layer.input_names, given)
    return {name: given[name] for name in layer.input_names}


def by_lower_case_name(inputs: Mapping[str, Any] | None) -> dict[str, Any]:
    if inputs is not None and not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must map names to tensors; got {type(inputs).__name__}")
    given = {str(name).lower(): value for name, value in (inputs or {}).items()}
    if len(given) != len(inputs or {}):
        raise ValueError(f"inputs names one input twice, in different letter case: {list(inputs or {})}")
    return given


def check_input_names(layer: Layer, needed: tuple[str, ...], given: Collection[str]) -> None:
    if unknown := [name for name in given if name not in layer.inputs]:
        raise ValueError(f"got inputs {unknown}, but the pattern declares {list(layer.inputs)}")
    if missing := [name for name in needed if name not in given]:
        raise ValueError(f"layer {layer.number} is missing inputs {missing}; got {sorted(given)}")


def per_token(what: str, value: ArrayLike, shape: tuple[int, int]) -> Ints:
    array = integers(what, value)
    if array.shape not in (shape, (1, shape[1])):
        raise ValueError(f"{what} has shape {array.shape}; expected (batch, length) = {shape}")
    return array


def real_tokens(attention_mask: ArrayLike, shape: tuple[int, int]) -> Bools:
    mask = np.asarray(attention_mask)
    real = mask == 1
    wrong = mask[~real & (mask != 0)]
    is_additive = mask.dtype.kind == "f" and mask.size and (mask <= 0).all()
    if wrong.size or is_additive:
        found = f"holds {wrong[0]}" if wrong.size else "holds only floating-point zeros"
        fix = _ADDITIVE_FIX if is_additive else ""
        raise ValueError(f"attention_mask {found}; expected 1 for a real token and 0 for padding{fix}")
    return per_token("attention_mask", real, shape) != 0


def link_table(name: str, value: ArrayLike, batch_size: int, heads: int) -> Ints:
    if np.asarray(value).dtype == bool:
        raise ValueError(
            f"input '{name}' has dtype bool; expected the numbers of the linked blocks, not a mask"
        )
    table = integers(f"input '{name}'", value)
    if table.ndim == 2:
        return table[None, None]
    if table.ndim != 4 or len(table) not in (1, batch_size) or not table.shape[1] or heads % table.shape[1]:
        raise ValueError(
            f"input '{name}' has shape {table.shape}; expected a table of links, (rows, r) or "
            f"(batch, heads, rows, r) with a batch of 1 or {batch_size} and heads that divide {heads}"
        )
    return table


def integers(what: str, value: ArrayLike, fix: str = "") -> Ints:
    array = np.asarray(value)
    if array.dtype.kind not in "biu" and array.size:
        raise ValueError(f"{what} has dtype {array.dtype}; expected integers{fix}")
    if array.dtype == np.uint64 and array.max(initial=0) >= 2**63:
        raise ValueError(f"{what} holds {array.max()}; expected signed 64-bit integers")
    return array.astype(np.int64)  # a copy: a cached plan must not follow the caller's later writes


def number_tokens(arrays: Arrays, rows: int, after: LastTokens | None = None) -> Tokens:
    """The real tokens of that many rows. A row's start, or a change of id, starts a document.

    With `after`, each row's ordinals and positions go on from that token; `length` counts new tokens only.
    """
    length, real, ids = arrays.length, arrays.real, arrays.ids
    shape = rows, length
    if length < 0 or rows * length > MAX_TOKENS:
        raise ValueError(f"got {rows} × {length:,} tokens; expected between 0 and {MAX_TOKENS:,} in all")
    if real is None:
        row, slot = np.repeat(np.arange(rows), length), np.tile(np.arange(length), rows)
        ordinal = slot
    else:
        row, slot = map(np.ascontiguousarray, np.nonzero(np.broadcast_to(real, shape)))
        ordinal = np.arange(len(row)) - np.searchsorted(row, np.arange(rows))[row]

    def at_tokens(array: Ints) -> Ints:
        whole = np.broadcast_to(array, shape)
        return whole.ravel() if real is None else whole[row, slot]

    starts_document = ordinal == 0
    if ids is not None:
        token_ids = at_tokens(ids)
        starts_document[1:] |= token_ids[1:] != token_ids[:-1]
    starts = np.flatnonzero(starts_document)
    sizes = np.diff(starts, append=len(row))
    position = ordinal if ids is None else np.arange(len(row)) - np.repeat(starts, sizes)
    document = row if ids is None else np.repeat(np.arange(len(starts)), sizes)
    if after is not None:
        continues = (position == ordinal) & (ids is None or token_ids == after.id[row])
        position = position + continues * (after.position[row] + 1)
        ordinal = ordinal + after.ordinal[row] + 1
    token_values = {name: at_tokens(array) for name, array in arrays.values.items()}
    return Tokens(row, slot, ordinal, document, position, np.repeat(sizes, sizes), slot, token_values)
