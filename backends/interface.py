"""All that passes between the runtime and a backend: the functions, their arguments and their results.

A backend runs a `Workload`: one layer on one batch, with the plan that lists its pairs. Each folder beside
this file has a module `backend` with the functions of `Backend`. Those of `cpu` and `triton` are a `Decoder`
too, which takes a decoding step in a KV cache without a plan.

Arguments arrive checked. q is (batch, heads, queries, dim), k is (batch, kv_heads, keys, dim) and v is
(batch, kv_heads, keys, value_dim), with one dtype and device, any strides, no empty axis, and head sizes
within `registry.MAX_HEAD_DIMS`. There may be more queries than keys. Slots that the workload does not list
may hold NaN. Results are contiguous. In forward and in a step, keys may lie in pages instead.

A row's log-sum-exp is a pair of floats, which lse.py describes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from attnspec import stored
from attnspec.backends.packing import unpack
from attnspec.backends.rounding import stored_width
from attnspec.compiler.batch import Ints
from attnspec.compiler.decode import StepPlan
from attnspec.compiler.planner.build import Workload
from attnspec.compiler.program import Program
from attnspec.compiler.score import Score


class Scoring(NamedTuple):
    """How pairs become weights: scale, softcap, ALiBi, `score`, the softmax with its sink, then dropout.

    `backends.score.bind` makes one program of all that comes before the softmax. The tables of links come
    along, since they too change from call to call; `backends.links.bind_links` reads them.
    """

    scale: float  # finite; it may be zero or negative
    softcap: float = 0.0  # 0: none
    alibi: bool = False
    sink_logits: Tensor | None = None  # (heads,), contiguous, of `statistics_dtype`, on q's device
    dropout_p: float = 0.0
    seed: Tensor | None = None  # one int64 on q's device, where dropout_p > 0
    score: Score | None = None
    # What the score reads, but for integers that the batch has for each token. Their shapes are checked,
    # and the floating ones are on q's device.
    inputs: Mapping[str, Tensor] = {}
    first_query: int = 0  # the slot of q's first token in the whole sequence
    learned: tuple[str, ...] = ()  # the inputs whose gradients backward gives
    links: Mapping[str, Tensor] = {}  # by `ir.Links.table`, unchecked
    queries: int = 0  # slots of q in the whole call


# Keys in pages. k is then (pages, kv_heads, page_size, dim) and v is (pages, kv_heads, page_size, value_dim):
# the page takes the place of the batch row. They may have any strides, which differ between them and may be
# 0, and any page size. A key's slot `s` is number `s % page_size` of a page, and one of the two classes below
# finds that page from `s // page_size`. Nothing but the address of a key's row changes. A slot that is
# listed, and that no query sees, may hold NaN or inf too.

PAGE_SIZE = 16  # slots, in the pages of our own cache


class Packing(NamedTuple):
    """Which of k and v lie in their pages as the packed rows of rounding.py.

    Such a tensor is of uint8, and its last axis has a row's bytes. Those are contiguous, and start at a
    multiple of 4 bytes. Once unpacked they have q's dtype, and a key has q's head size.
    """

    key_bits: int = 0  # 0: not packed
    value_bits: int = 0
    value_dim: int = 0  # if the values are packed


class BlockIds(NamedTuple):
    """Pages that a caller keeps. Slot `s` of batch row `r` is, on a KV head, at

        k[clamp(ids[r, s // page_size], 0, pages - 1), head, s % page_size]

    and likewise in v. Entries may hold any number, so kernels must clamp them. Every listed slot has an
    entry. An offset in k or v may need 64 bits; a slot never does.
    """

    ids: Tensor  # (batch, entries), int32, on k's device. A row is contiguous; rows have any stride
    packing: Packing = Packing()


class Slabs(NamedTuple):
    """The pages of our own cache, which lie in many allocations. All batch rows share one set of slots.

    k and v have no pages here, and so no memory: they give the dtype, the sizes and the strides. The page
    size is `PAGE_SIZE`, and rows are contiguous. With `p = s // PAGE_SIZE`, the key of slot `s` is row

        heads[1, head] * addresses[2, p] + s % PAGE_SIZE

    from `addresses[0, p]` on, in rows of `k.stride(2)` elements. Its value is that row from
    `addresses[1, p]` on, in rows of `v.stride(2)`. Addresses are multiples of 16 bytes.

    A page holds only the KV heads of one of the cache's tables. A workload lists keys of one table, and its
    plan has only the heads that read them (`Workload.heads`). On another head a slot is out of bounds.
    """

    addresses: Tensor  # `CacheTables.pages`
    heads: Tensor  # `CacheTables.heads`
    # For code that cannot follow an address: `copy(slots, k, v)` writes slots of (batch, count) to tensors
    # of (batch, kv_heads, count, dim), on their table's heads, and unpacks them. None in a step.
    copy: Callable[[Ints, Tensor, Tensor], None] | None = None
    packing: Packing = Packing()


AnyPages = BlockIds | Slabs


def value_size(v: Tensor, pages: AnyPages | None) -> int:
    """Returns the head size of the values, which is not v's last axis if they are packed."""
    return pages.packing.value_dim if pages is not None and pages.packing.value_bits else v.shape[3]


class Problem(NamedTuple):
    """What a backend is asked to compute: the pairs, the tensors, and how pairs become weights.

    With `pages`, it is not for `backward`, and the workload lists at least one query and one key. The keys'
    slots may then be in any order, and far apart. With `BlockIds` the batch has one row, whose documents are
    the sequences. With `Slabs` each row is planned by itself, and two rows may list the same slot.
    `pages.without_pages` gives an equal problem that has plain tensors.
    """

    work: Workload
    q: Tensor
    k: Tensor
    v: Tensor
    scoring: Scoring
    pages: AnyPages | None = None


class Outputs(NamedTuple):
    """Forward's results and their gradients, from which backward starts.

    The results may be those of a softmax over more keys than the workload has. Backward then gives this
    part's share of the gradients.
    """

    out: Tensor
    lse: Tensor  # contiguous pairs
    grad_out: Tensor  # padded rows may hold NaN
    grad_lse: Tensor | None = None  # contiguous, with one float a row


class BoundScore(NamedTuple):
    """A score's program, with the tensors that it reads in this call. `backends.score.bind` makes it."""

    program: Program
    # On q's device, with any strides and no empty axis. Integers have the program's width.
    tables: tuple[Tensor, ...]
    factor: float  # from q · k to the program's `qk`
    is_plain: bool  # the score is `qk` itself


class Candidates(NamedTuple):
    """The blocks of keys that `top` chooses from, each as its mean key.

    A query's block `x` is `means[row, kv_head, first + x]`, if `x < available`.
    """

    means: Tensor  # (batch, kv_heads, blocks, dim), contiguous, of `statistics_dtype`, with no empty axis
    first: Tensor  # (batch or 1, queries), int32, on q's device, with any strides
    available: Tensor  # likewise; 0 at padding


class Gradients(NamedTuple):
    """What `Backend.backward` returns: the gradients of q, k and v, and of a score's learned inputs."""

    q: Tensor
    k: Tensor
    v: Tensor
    # Each row's `out · grad_out - grad_lse`, as (batch, heads, queries). The sinks' gradient follows from it.
    delta: Tensor
    inputs: tuple[Tensor, ...] = ()  # for each of `Scoring.learned`: contiguous, in float32 or wider


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of the log-sum-exp and of sums, for tensors of that dtype."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class Backend(Protocol):
    """The functions of a backend's module."""

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Returns why the backend cannot run such tensors here, with the remedy, or None if it can."""

    def forward(self, problem: Problem, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns the output, and the log-sum-exp in pairs of `statistics_dtype`.

        `out_dtype` is q's, or `statistics_dtype` for a part that will be merged with others.
        A row that sees nothing, padding included, gives zeros, and its sink logit or else -inf.
        """

    def backward(self, problem: Problem, outputs: Outputs, grad_dtype: torch.dtype) -> Gradients:
        """Returns the gradients, with the same bits on every run.

        `grad_dtype` is q's, or `statistics_dtype` for a part that will be summed with others.
        """

    def add_weights(self, problem: Problem, lse: Tensor, weights: Tensor) -> None:
        """Adds the weight of each pair, `exp(score - lse)` with no dropout, to the column of its key.

        `weights` is contiguous, of `statistics_dtype`, and (batch, heads, queries, columns). With 1 in place
        of `queries` it gets the sum over them. `lse` is contiguous pairs, and may cover more keys.
        """

    def pack(self, x: Tensor, bits: int) -> Tensor:
        """Returns k or v as the packed rows of rounding.py: contiguous uint8. Here an axis may be empty.

        A backend may also have `rounded`, which takes the same and returns those rows' numbers.
        """

    def top_blocks(self, q: Tensor, candidates: Candidates, count: int) -> Tensor:
        """Returns (batch, heads, queries, count) of int32: the best blocks, in any order, then -1.

        Equal means give equal products, a tie goes to the earlier block, and NaN counts as +inf.
        """


# A KV cache as kernels see it. `runtime/cache/` owns these tensors, and a `Decoder` reads and appends to
# them. `compiler/batch/tokens.py` defines a token's column, ordinal and position.
#
# Keys lie in one pool of pages, and here a slot is a place in that pool. KV heads that keep the same keys
# share a table, which lists each row's slots, oldest first. Rows may list the same slot. A step writes to
# spare slots only, and all that it knows of the earlier ones is on the device, so it can be done again, and
# replayed from a CUDA graph.

# The fields of a token. Its inputs follow, and a query has its slot in the call after those. The vectors of a
# step's programs are these, by number.
POSITION, COLUMN, ORDINAL, FIRST_INPUT = range(4)
PADDING, NO_ROOM = -1, -2  # in the place of a query's ordinal
# The fields of `progress`: of the row's last real token (-1, -1 and 0 if none), then each table's entries.
LAST_ORDINAL, LAST_POSITION, LAST_ID, FIRST_ENTRIES = range(4)


@stored.storable
class Means(NamedTuple):
    """The mean key of each whole block, for `top`. A block whose last token has the ordinal `x` is at
    `values[row, kv_head, x // size - first[row]]`. There is room for all that the spare slots can bring.
    """

    size: int
    values: Tensor  # (batch, kv_heads, blocks, dim), of `statistics_dtype`
    first: Tensor  # (batch,)


@dataclass(frozen=True, eq=False)
class ListedKeys:
    """All that `Decoder.decode` reads of the keys: each row's slots, their tokens, and their pages.

    Our own cache gives `CacheTables.listed`. `attnspec.paged` gives `BlockIds` with one table, in which a
    slot is its key's position, column and ordinal. Its rows then share one list, 0, 1, 2, ..., and one
    `tokens`, and differ only in their row of `ids` and in `NewTokens.entries`.
    """

    k: Tensor  # as for `pages`
    v: Tensor
    values_in_keys: bool  # v is a view of k's leading columns, so a kernel need not load it
    pages: AnyPages
    # (fields, slots), contiguous, int64: as in `CacheTables`. The number of slots is the stride of a field,
    # and need have nothing to do with the number of pages.
    tokens: Tensor
    # (tables, batch, capacity), int32. Ordinals ascend along a row, which is contiguous. It is either
    # contiguous as a whole, or has one table and a stride of 0 between rows.
    slots: Tensor
    derived: dict[Any, Any] = field(default_factory=dict, init=False)  # for a backend's own use


@stored.storable
@dataclass(frozen=True, eq=False)
class CacheTables:
    """All that a kernel needs to find one layer's cached keys, and room for new ones.

    Tensors are contiguous, on the keys' device, and of int64 unless they say otherwise.
    """

    dtype: torch.dtype
    dim: int
    value_dim: int
    values_in_keys: bool  # a value is its key's leading columns: it is not written, and its stride is `dim`
    # (3, pages): the addresses of a page's first key and value, and the slots from one head to the next.
    pages: Tensor
    heads: Tensor  # (2, kv_heads): each one's table, and its place among that table's heads
    # (fields, slots). Slot `s` is in page `s // PAGE_SIZE`; one that no row lists holds anything.
    tokens: Tensor
    slots: Tensor  # (tables, batch, capacity), int32. Ordinals ascend. A table may have no head
    spare: Tensor  # (tables, batch, room), int32: the slot for a token in column `start + x`
    # (room + 1, batch, fields): after `start + x` columns. It sets the room: `spare` may have more.
    progress: Tensor
    start: int
    length: Tensor  # (1,): columns so far. The caller advances it
    means: tuple[Means, ...]
    bits: tuple[int, int] = (0, 0)  # of the keys and of the values, if they are packed
    derived: dict[Any, Any] = field(default_factory=dict, init=False)  # for a backend's own use

    def empty_rows(self, *shape: int) -> tuple[Tensor, Tensor | None]:
        """Returns uninitialised keys and values of shape (*shape, width), packed if the layer has bits.

        The values are None if they are the keys' leading columns, and so need no memory.
        """
        keys = self._empty(shape, self.dim, self.bits[0])
        return keys, None if self.values_in_keys else self._empty(shape, self.value_dim, self.bits[1])

    def _empty(self, shape: tuple[int, ...], dim: int, bits: int) -> Tensor:
        return self.length.new_empty(
            (*shape, stored_width(dim, bits)), dtype=torch.uint8 if bits else self.dtype
        )

    def unpacked(self, keys: Tensor, values: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the numbers of some keys and values that are in the form of `empty_rows`."""
        k = unpack(keys, self.bits[0], self.dim, self.dtype)
        if values is None:
            return k, k[..., : self.value_dim]
        return k, unpack(values, self.bits[1], self.value_dim, self.dtype)

    @property
    def listed(self) -> ListedKeys:
        """The part of it that `Decoder.decode` reads."""
        if ListedKeys not in self.derived:
            k, v = self.empty_rows(0, self.heads.shape[1], PAGE_SIZE)
            v = k[..., : stored_width(self.value_dim, self.bits[1])] if v is None else v
            pages = Slabs(self.pages, self.heads, packing=Packing(*self.bits, self.value_dim))
            self.derived[ListedKeys] = ListedKeys(k, v, self.values_in_keys, pages, self.tokens, self.slots)
        return self.derived[ListedKeys]


class NewTokens(NamedTuple):
    """A step's tokens as `Decoder.append` or the runtime has numbered them, for `Decoder.decode`.

    Its tensors are contiguous, on q's device. `decode` does not read `candidates`.
    """

    queries: Tensor  # (fields + 1, batch, tokens), int64
    entries: Tensor  # (tables, batch), int64: how many slots each row lists, from 0 to the capacity
    candidates: Tensor  # (means, 2, batch, tokens), int32: `first` and `available` of `Candidates`
    # Only for a tree: (batch, tokens, 1 + tokens), int32. A query's list then goes on past its row's entries,
    # with a key for each token on its path. Here is their number, and then each one's place past the entries.
    paths: Tensor | None = None


class BoundStep(NamedTuple):
    """A layer's plan for decoding steps, with the tables that this call brings."""

    plan: StepPlan
    score: BoundScore
    conditions: tuple[BoundScore, ...]  # the plan's, with their tables
    # For each term, a table as in `BoundLinks`, but that it may be empty; None where links are drawn. A
    # query's row is its slot in the call if the table has `Scoring.queries` rows, and `by_slot` or
    # `query_block == 1`; else its column if `by_slot`; else `position // query_block`. A row that is not
    # there counts as a check.
    links: tuple[Tensor | None, ...]
    layer: int  # for `random`


class Decoder(Protocol):
    """The functions of a backend that decodes without a plan: `append`, and then `decode`.

    Neither waits for the device, or copies to it what is not kept for the next step. A backend may also have
    `decode_with_weights`, which is `decode` with a last argument as for `Backend.add_weights`.
    """

    MOST_DECODED: int  # queries a row; past that, planning is quicker than `decode`

    def append(
        self,
        cache: CacheTables,
        k: Tensor,
        v: Tensor,
        real: Tensor | None,
        ids: Tensor | None,
        inputs: Sequence[Tensor | None],
    ) -> NewTokens:
        """Numbers the tokens as `number_tokens` does, and writes the real ones to the cache.

        It packs them if the cache has `bits`. It also lists them, and updates the progress and the means.
        The arrays are (batch or 1, tokens), of any integers and strides; a missing input is 0.

        If the room is too small, as only in a replay, it writes nothing, and each query is `NO_ROOM`.
        """

    def decode(
        self,
        keys: ListedKeys,
        step: BoundStep,
        q: Tensor,
        new: NewTokens,
        scoring: Scoring,
        out_dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor | bool]:
        """Returns what `Backend.forward` does without dropout, then whether a check has found a pair.

        If one has, the results mean nothing. A query with `NO_ROOM` gives NaN, and reads nothing else of the
        cache. The queries need not be listed. Its launches depend on shapes alone.
        """


Repeat = Callable[[Tensor, Tensor, Tensor], Tensor]  # from q, k and v to the output


class Repeater(Protocol):
    """The functions of a backend that can do a call again with less work on the host. `cpu` has them.

    Each returns a `Repeat`, whose q, k and v have the shapes, strides and dtype of those given here, and
    contiguous rows. It keeps none of those tensors alive, nor the workload or the cache.
    """

    def repeat(self, problem: Problem) -> Repeat:
        """Returns `Backend.forward` for a problem with no parts, no dropout and no other tensors."""

    def repeat_step(
        self, cache: CacheTables, step: BoundStep, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring
    ) -> Repeat:
        """Returns `Decoder.append` and then `decode`, for a step with no arrays, means or checks."""
