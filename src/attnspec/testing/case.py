"""A `Case`: one call to test, as a few numbers from which its masks, ids and inputs follow.

`subject.py` makes a case's tensors. The end of this file finds the lengths and the queries where bugs are
likely: beside a layer's **constants**, the sizes that it measures positions against, and at the edges of
tiles.

A **slot** is an index on a tensor's length axis. Queries normally lie over the last slots of the keys, and
share their padding and documents. They are **apart** if they are placed by arrays of their own (`query_mask`,
`query_document_ids`), or if the file is `cross`. `compiler/inputs.py` explains inputs and bare indices.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attnspec.analysis import thresholds
from attnspec.analysis.sequence import has_row_per_query, table_uses
from attnspec.analysis.synthetic import synthetic_inputs
from attnspec.compiler import ir
from attnspec.compiler.batch import Bools, Ints
from attnspec.compiler.inputs import InputAxes
from attnspec.compiler.layout import Layer
from attnspec.compiler.score import has_reals

Padding = tuple[int, int, int]  # batch row, first slot, slot after the last
DocumentStart = tuple[int, int]  # batch row, slot
# A batch row, a slot, and an earlier slot or -1. The slot's parent is the last real token up to that one.
Fork = tuple[int, int, int]
QueryDocument = tuple[int, int, int]  # batch row, first slot, which of the row's documents of keys, from 0
Inputs = dict[str, NDArray[Any]]
Index = slice | Sequence[int] | Ints  # picks entries on one axis

PAST = 3  # the step past a constant: `local(w)` has the constant w - 1, and hides a key from w + 1 tokens on
MAX_CONSTANT = 2**18  # larger ones are not tested

_MAX_ENTRIES = 2**23  # of one input
_DISTINCT_IDS = 3  # so few that ids come back within a row, which must still start a new document
_TILE_EDGES = (16, 32, 64, 128, 256, 512)
_CONSTANTS_TESTED = 6
_UNSAMPLED_PAIRS = 2**17  # up to this many, the reference takes every query
_SAMPLED_PAIRS = 2**23
_RANDOM_QUERIES = 24


class DocumentSlots(NamedTuple):
    """The slots of one document's real queries and keys. Either may have none."""

    row: int
    queries: Ints
    keys: Ints


@dataclass(frozen=True, repr=False)
class Case:
    """The shapes, padding and documents of a call. Its `repr` is the code that makes it again.

    >>> case = Case(6, padding=((0, 0, 2),), documents=((0, 4),))
    >>> case.attention_mask.astype(int), case.document_ids
    (array([[0, 0, 1, 1, 1, 1]]), array([[0, 0, 0, 0, 1, 1]]))
    """

    length: int  # of the keys
    queries: int | None = None  # None: as many as keys
    batch: int = 1
    heads: int = 1
    kv_heads: int = 1
    head_dim: int = 16
    value_dim: int = 16
    dtype: str = "float32"
    padding: tuple[Padding, ...] = ()
    documents: tuple[DocumentStart, ...] = ()  # where a document starts, besides slot 0
    dropout_p: float = 0.0
    strided: bool = False  # tensors are views that are not contiguous
    seed: int = 0  # of the tensors and the pattern's inputs; its remainders also pick among variants
    query_padding: tuple[Padding, ...] | None = None  # None: no `query_mask`
    query_documents: tuple[QueryDocument, ...] = ()  # each runs to the next; other queries have no keys
    low_scores: bool = False  # a backend is also tried with every score at -1e9: see `checks.py`
    forks: tuple[Fork, ...] = ()  # with any, the call has `parents`, and each document starts at a root

    def __repr__(self) -> str:
        changed = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return f"Case({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def query_count(self) -> int:
        return self.length if self.queries is None else self.queries

    @property
    def longest(self) -> int:
        """The number of keys or of queries, whichever is greater."""
        return max(self.length, self.query_count)

    @property
    def has_own_queries(self) -> bool:
        """Whether the queries have a mask or ids of their own."""
        return self.query_padding is not None or bool(self.query_documents)

    @property
    def has_free_query_count(self) -> bool:
        """Whether the queries cannot be just the last of the keys, so that their number varies by itself."""
        return self.has_own_queries or self.query_count > self.length

    def is_apart(self, layer: Layer) -> bool:
        """Returns whether the queries are placed apart from the keys, and not in their last slots."""
        return layer.cross or self.has_own_queries

    @property
    def first_query(self) -> int:
        """The slot of the first query among the keys, if they are not apart."""
        return self.length - self.query_count

    @property
    def is_sampled(self) -> bool:
        """Whether the call is so large that the reference takes only the queries of `sampled_rows`."""
        return self.query_count * self.length > _UNSAMPLED_PAIRS

    @property
    def attention_mask(self) -> Bools | None:
        return self._mask_without(self.padding, self.length) if self.padding else None

    @property
    def document_ids(self) -> Ints | None:
        if self.forks:
            return None
        if self.query_documents:  # queries find their keys by id, so no id may come back
            return _unordered_ids(self._document_numbers())
        return self._document_numbers() % _DISTINCT_IDS if self.documents else None

    @property
    def parents(self) -> Ints | None:
        """Each token follows the real one before it, but at a fork. Padding's entries are out of range.

        >>> Case(5, padding=((0, 1, 2),), forks=((0, 3, 0),)).parents
        array([[-1,  5,  0,  0,  3]])
        """
        if not self.forks:
            return None
        slots = np.arange(self.length)
        real = self._mask_without(self.padding, self.length)
        wanted = np.tile(slots - 1, (self.batch, 1))
        for row, slot, earlier in (*self.forks, *((row, slot, -1) for row, slot in self.documents)):
            wanted[row, slot] = earlier
        last_real = np.maximum.accumulate(np.where(real, slots, -1), axis=1)
        parents = np.where(wanted < 0, -1, np.take_along_axis(last_real, wanted, 1))
        return np.where(real, parents, self.length)

    @property
    def query_mask(self) -> Bools | None:
        return (
            None if self.query_padding is None else self._mask_without(self.query_padding, self.query_count)
        )

    @property
    def query_document_ids(self) -> Ints | None:
        if not self.query_documents:
            return None
        numbers = np.full((self.batch, self.query_count), -1)
        for row, slot, number in sorted(self.query_documents):
            numbers[row, slot:] = number
        return _unordered_ids(numbers)

    def _mask_without(self, padding: tuple[Padding, ...], length: int) -> Bools:
        """Returns a (batch, length) mask that is false in the spans of `padding`."""
        real = np.ones((self.batch, length), bool)
        for row, start, stop in padding:
            real[row, start:stop] = False
        return real

    def _document_numbers(self) -> Ints:
        """Returns which of its row's documents each key is in, from 0."""
        is_start = np.zeros((self.batch, self.length), np.int64)
        for row, slot in self.documents:
            is_start[row, slot] = 1
        return is_start.cumsum(axis=1)

    def cut(self, length: int) -> Case:
        """Returns the case with only its first `length` keys."""
        return replace(
            self,
            length=length,
            queries=self.queries if self.has_free_query_count or self.query_count < length else None,
            padding=tuple(
                (row, start, min(stop, length)) for row, start, stop in self.padding if start < length
            ),
            documents=tuple((row, slot) for row, slot in self.documents if slot < length),
            forks=tuple(fork for fork in self.forks if fork[1] < length),
        )

    def for_layer(self, layer: Layer) -> Case:
        """Returns the nearest case that the layer takes. For most layers and cases that is this one."""
        case = replace(self, queries=None) if needs_equal_lengths(layer) else self
        if case.forks and (case.has_free_query_count or not takes_trees(layer)):
            case = replace(case, forks=())
        if layer.cross and case.documents and not case.query_documents:
            # Documents of queries start at the same share of the row as those of keys.
            starts = sorted({*case.documents, *((row, 0) for row in range(case.batch))})
            query_documents = tuple(
                (row, slot * case.query_count // case.length, index - starts.index((row, 0)))
                for index, (row, slot) in enumerate(starts)
            )
            case = replace(case, query_documents=query_documents)
        if case.query_count > case.length and not case.is_apart(layer):
            case = replace(case, query_padding=())
        if layer.input_specs or layer.grid or layer.uses_random or layer.tops:
            # These cannot be read at a negative position, so such queries become padding.
            for span in case.queries_before_keys(layer):
                case = replace(case, query_padding=(*(case.query_padding or ()), span))
        return case

    def needs_query_mask(self, layer: Layer) -> bool:
        """Returns whether a call must repeat the end of `attention_mask` as `query_mask`.

        A bidirectional layer demands that if it has fewer queries than keys, and some of them are padding.
        """
        is_padded = any(stop > max(start, self.first_query) for _, start, stop in self.padding)
        return is_padded and self.first_query > 0 and not (layer.causal or self.is_apart(layer))

    def queries_before_keys(self, layer: Layer) -> list[Padding]:
        """Returns the spans of a bidirectional layer's queries that lie at negative positions.

        A document's last query stands at its last key, so those are the ones in excess of its keys.
        """
        if layer.causal or layer.cross or not self.has_own_queries:
            return []
        return [
            (row, int(queries[0]), int(queries[-len(keys) - 1]) + 1)
            for row, queries, keys in self.document_slots(layer)
            if len(queries) > len(keys) > 0
        ]

    def document_slots(self, layer: Layer) -> Iterator[DocumentSlots]:
        """Yields which queries go with which keys. It shares no code with the compiler, so as to check it.

        In a tree, each path from a root to a leaf is a document.
        """
        if self.forks:
            yield from self.paths()
            return
        numbers = self._document_numbers()
        key_ids = self.document_ids
        query_ids = self.query_document_ids
        for row in range(self.batch):
            keys = _real_slots(self.attention_mask, row, self.length)
            if self.is_apart(layer):
                queries = _real_slots(self.query_mask, row, self.query_count)
            else:
                queries = keys[keys >= self.first_query] - self.first_query
            if key_ids is not None and query_ids is not None:
                for document_id in np.union1d(key_ids[row], query_ids[row]):
                    its_queries = queries[query_ids[row, queries] == document_id]
                    yield DocumentSlots(row, its_queries, keys[key_ids[row, keys] == document_id])
                continue
            # Queries lie over the last slots. A document has those from its first key on, the first the rest.
            id_changes = np.flatnonzero(np.diff(numbers[row, keys]) % _DISTINCT_IDS)
            first_keys, *later = np.split(keys, id_changes + 1)
            for its_keys in reversed(later):
                is_inside = queries + self.first_query >= its_keys[0]
                yield DocumentSlots(row, queries[is_inside], its_keys)
                queries = queries[~is_inside]
            yield DocumentSlots(row, queries, first_keys)

    def paths(self) -> Iterator[DocumentSlots]:
        """Yields each path from a root to a leaf, in a case with `forks`."""
        all_parents = self.parents
        assert all_parents is not None
        for row, parents in enumerate(all_parents):
            real = _real_slots(self.attention_mask, row, self.length)
            for leaf in np.setdiff1d(real, parents[real]):
                path = [leaf]
                while parents[path[-1]] >= 0:
                    path.append(parents[path[-1]])
                keys = np.array(path[::-1])
                yield DocumentSlots(row, keys[keys >= self.first_query] - self.first_query, keys)

    def arrays(self, layer: Layer) -> dict[str, Any]:
        """Returns the masks, ids and made-up `inputs`, in numpy, as keywords for a batched call.

        Their sizes are those of `for_layer(layer)`. The queries' own arrays are left out if there are none.

        >>> from attnspec import parse
        >>> Case(4, documents=((0, 3),)).arrays(parse("global")[0])
        {'attention_mask': None, 'document_ids': array([[0, 0, 0, 1]]), 'inputs': {}}
        """
        case = self.for_layer(layer)
        real = case.attention_mask
        arrays = {"attention_mask": real, "document_ids": case.document_ids, "inputs": case._inputs(layer)}
        if real is not None and case.needs_query_mask(layer):
            arrays["query_mask"] = real[:, case.first_query :]
        elif case.query_padding is not None:
            arrays["query_mask"] = case.query_mask
        if case.query_documents:
            arrays["query_document_ids"] = case.query_document_ids
        if case.forks:
            arrays["parents"] = case.parents
        return arrays

    def _inputs(self, layer: Layer) -> Inputs:
        """Returns made-up inputs, each in one of the shapes that this call allows it."""
        any_token_asks = self.has_own_queries and not layer.cross  # then inputs must cover every token
        sizes = self.batch, self.length, self.heads, self.kv_heads, self.seed
        queries = None if any_token_asks else self.queries
        inputs = synthetic_inputs(layer, *sizes, scores=True, queries=queries, max_entries=_MAX_ENTRIES)

        def resize(name: str, axis: int, size: int) -> None:
            inputs[name] = inputs[name].take(range(size), axis, mode="wrap")

        tables = table_uses([layer])
        if any_token_asks and self.seed % 2:  # what only queries read may instead have an entry for each
            for name, axes in layer.input_axes.items():
                for axis, indices in enumerate(axes):
                    if indices == {"i"}:
                        resize(name, axis, self.query_count)
            for name, uses in tables.items():
                if has_row_per_query(uses):
                    resize(name, -2, self.query_count)
        # Beside padding or documents, only a table that is read by slot may have a row for each query.
        is_plain = not (self.padding or self.documents or self.forks or self.has_own_queries)
        for name, uses in tables.items():
            is_by_query = inputs[name].shape[-2] == self.query_count != self.length
            if is_by_query and not (is_plain or layer.cross or all(use.by_slot for use in uses)):
                resize(name, -2, self.longest + 1)
        return inputs

    def rows_of_queries(self, layer: Layer, table: Ints, by_slot: bool) -> Ints:
        """Returns each query's row of a table of links, as (batch, heads, queries, links).

        The table's `query_block` is 1. It is read at a query's slot if `by_slot`, and else at its position.
        """
        if table.ndim == 2:
            table = table[None, None]
        rows = np.tile(np.arange(self.query_count), (self.batch, 1))
        has_fewer_queries = self.first_query and not layer.cross
        is_by_query = table.shape[2] == self.query_count and (by_slot or has_fewer_queries)
        if not is_by_query:
            rows[:] = 0
            for row, queries, keys in self.document_slots(layer):
                if layer.cross:
                    rows[row, queries] = queries if by_slot else np.arange(len(queries))
                elif count := min(len(queries), len(keys)):  # the last queries stand at the last keys
                    at_keys = keys if by_slot else np.arange(len(keys))
                    rows[row, queries[-count:]] = at_keys[-count:]
        return np.take_along_axis(table, rows[:, None, :, None], 2)

    def sequence(self, layer: Layer, row: int = 0) -> dict[str, Any]:
        """Returns one batch row of `arrays`, as keywords for `attnspec.mask`, `block_mask` or `pairs`.

        >>> from attnspec import parse
        >>> Case(4, batch=2, documents=((1, 3),)).sequence(parse("global")[0], row=1)
        {'attention_mask': None, 'document_ids': array([0, 0, 0, 1]), 'inputs': {}}
        """
        arrays = self.arrays(layer)
        if not self.has_own_queries:
            arrays.pop("query_mask", None)
        everything = slice(None)
        queries = everything if self.is_apart(layer) else None
        inputs = inputs_at(layer, arrays.pop("inputs"), self.length, [row % self.batch], everything, queries)
        axes = layer.input_axes
        for name, array in inputs.items():
            has_batch_axis = axes[name][0] == {"b"} if name in axes else array.ndim == 4
            if has_batch_axis:
                inputs[name] = array[0]
        keywords = {name: None if x is None else x[row % len(x)] for name, x in arrays.items()}
        return keywords | {"inputs": inputs}


def _unordered_ids(numbers: Ints) -> Ints:
    """Returns distinct ids that neither rise nor fall: 0, 1, 2, 3 give 0, -1, 2, -3."""
    return np.where(numbers % 2, -numbers, numbers)


def _real_slots(mask: Bools | None, row: int, length: int) -> Ints:
    return np.arange(length) if mask is None else np.flatnonzero(mask[row])


def takes_trees(layer: Layer) -> bool:
    return layer.causal and not (layer.looks_ahead or layer.tops)


def needs_equal_lengths(layer: Layer) -> bool:
    """Returns whether the layer is `cross`, and yet reads one axis of an input by both `i` and `j`."""
    return layer.cross and any(names >= {"i", "j"} for axes in layer.input_axes.values() for names in axes)


def token_axes(axes: InputAxes) -> list[int]:
    """Returns the axes that only a bare `i` or `j` reads. Their entries can move with the tokens."""
    return [axis for axis, names in enumerate(axes) if names <= {"i", "j"}]


def axis_length(layer: Layer, inputs: Mapping[str, ArrayLike], indices: str) -> int | None:
    """Returns the size of the longest axis under one of the bare `indices`, such as "ij", if it is above 1.

    Axes are matched from the last, so that an input may leave out its batch axis.
    """
    sizes = (
        size
        for name, axes in layer.input_axes.items()
        for names, size in zip(axes[::-1], np.shape(inputs.get(name, 0))[::-1], strict=False)
        if size > 1 and not names.isdisjoint(indices)
    )
    return max(sizes, default=None)


def inputs_at(
    layer: Layer,
    inputs: Inputs,
    length: int,
    rows: Index,
    slots: Index,
    queries: Index | None = None,
    query_count: int | None = None,
) -> Inputs:
    """Returns the inputs for some batch rows, and some of the `length` slots.

    An axis that is read by more than a bare index stays whole. If the queries are apart, `queries` picks from
    an axis that only `i` reads; with `query_count`, only if the axis has that many entries.
    """
    picked = {}
    for name, array in inputs.items():
        axes = layer.input_axes.get(name, ())
        if not axes and array.ndim == 4:  # a table of links, with a batch axis
            axes = (frozenset("b"),)
        for axis, names in enumerate(axes):
            before = (slice(None),) * axis
            size = array.shape[axis]
            if names == {"b"} and size > 1:
                array = array[*before, rows]
            elif queries is not None and names == {"i"} and query_count in (None, size):
                array = array[*before, queries]
            elif names <= {"i", "j"}:
                missing = length - size  # the axis may have entries for the last tokens only
                array = array[*before, np.maximum(np.arange(length)[slots] - missing, 0)]
        picked[name] = array
    return picked


@lru_cache(maxsize=256)
def _with_score_tests(layer: Layer) -> Layer:
    """Returns a layer whose pattern also has the places where the score turns: tests, clamps, `//` and `%`.

    It is never run. It lets the analyses of patterns find the constants and heads that a score names.
    """
    score = layer.options.score
    if score is None or layer.pattern is None:
        return layer
    tests = []
    for node in ir.walk(score):
        if isinstance(node, ir.Arith) and node.op in ("min", "max", "//", "%"):
            node = ir.Compare("<", node.left, node.right)
        if isinstance(node, ir.Compare) and not has_reals(node, ()):
            tests.append(node)
    return replace(layer, pattern=ir.Or((*layer.terms, *tests)))


def constants(layer: Layer) -> tuple[int, ...]:
    """Returns the sizes that the layer's pattern or score measures positions against, ascending."""
    return thresholds.constants(_with_score_tests(layer))


def tested_constants(layer: Layer) -> list[int]:
    """Returns the constants up to `MAX_CONSTANT`: all of a few, or the smallest and the largest of many."""
    within = [size for size in constants(layer) if size <= MAX_CONSTANT]
    return sorted({*within[:2], *within[2 - _CONSTANTS_TESTED :]})


def tested_heads(layer: Layer) -> int:
    """Returns a number of heads that passes every head that the layer's pattern or score names."""
    score_reads_head = layer.options.score is not None and ir.HEAD in ir.walk(layer.options.score)
    return max(thresholds.representative_heads(_with_score_tests(layer)), 2 if score_reads_head else 1)


def lengths_past_constants(layer: Layer) -> list[int]:
    """Returns a length just past each tested constant, and past one large tile, ascending."""
    return sorted({size + PAST for size in (128, *tested_constants(layer))})


def boundary_lengths(layer: Layer) -> list[int]:
    """Returns the lengths on either side of each tested constant and each tile edge, ascending."""
    sizes = tested_constants(layer)
    beside = {size + step for size in (*sizes, *_TILE_EDGES) for step in (-1, 0, 1)}
    past = {length for size in sizes for length in (size + 2, size + PAST, 2 * size + PAST)}
    return sorted({1, 2} | beside | past)


def sampled_rows(layer: Layer, case: Case) -> Ints:
    """Returns the slots in q that are compared with the reference, ascending: all of them if that is quick.

    A sample has the last queries, some at random, and those beside the start of a document, a branch or the
    real tokens, or a constant further on.
    """
    count = case.query_count
    if not case.is_sampled:
        return np.arange(count)
    is_apart = case.is_apart(layer)
    first = 0 if is_apart else case.first_query
    padding = case.query_padding if is_apart else case.padding
    documents = case.query_documents if is_apart else case.documents
    starts = [0, *(stop for _, _, stop in padding or ()), *(start[1] for start in (*documents, *case.forks))]
    edges = np.add.outer(starts, [0, 128, *tested_constants(layer)]).ravel()
    slots = np.append(np.add.outer(edges, [-1, 0, 1]), first + count - np.arange(1, 9))
    rng = np.random.default_rng(case.seed)
    rows = np.append(slots - first, rng.integers(count, size=_RANDOM_QUERIES))
    rows = rng.permutation(np.unique(rows[(rows >= 0) & (rows < count)]))
    return np.union1d(rows[: max(_SAMPLED_PAIRS // case.length, 7)], count - 1)
