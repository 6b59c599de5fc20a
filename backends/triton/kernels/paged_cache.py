# mypy: allow-untyped-defs, allow-incomplete-defs
"""Device code that reads a paged KV cache's lists, and the kernels that write a decoding step's tokens to it.

`backends/interface.py` describes the cache. Keys and values lie in a pool of pages, and a **slot** is a place
in the pool. KV heads that keep the same keys share a **table**, which lists each batch row's slots, oldest
first. New tokens go to **spare** slots, which the host has set aside for a **room** of so many more columns.

A token's **fields** are three numbers and then its integer inputs. Its **column** counts all of its row's
tokens, padding too; its **ordinal** counts only the real ones; its **position** counts those of its document.
**Progress** has each row's last such numbers after each column. So a step finds all that it needs on the
device, and a CUDA graph can replay it.

`walk.py` finds a slot's key in its page. `decoding.py` launches `append_kernel`, and then `means_kernel` if
the pattern has `top`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attnspec.backends import interface as layout
from attnspec.backends.triton.kernels.packed import load_packed, store_packed
from attnspec.backends.triton.kernels.walk import (
    Pages,
    SlotRows,
    decode_unspecialized,
    find_pages,
    in_pages,
    load_rows,
    place_of_head,
    repeat,
    row_pointers,
)

# Device code reads only those globals that are `constexpr`.
PAGE_SIZE, PADDING, NO_ROOM = map(tl.constexpr, (layout.PAGE_SIZE, layout.PADDING, layout.NO_ROOM))
POSITION, COLUMN, ORDINAL = map(tl.constexpr, (layout.POSITION, layout.COLUMN, layout.ORDINAL))
_LAST_ORDINAL, _LAST_POSITION = map(tl.constexpr, (layout.LAST_ORDINAL, layout.LAST_POSITION))
_LAST_ID, _FIRST_ENTRIES = map(tl.constexpr, (layout.LAST_ID, layout.FIRST_ENTRIES))
_FIRST_INPUT = tl.constexpr(layout.FIRST_INPUT)


class CacheArguments(NamedTuple):
    """A `ListedKeys` as kernels take it, with the rest of a `CacheTables` for those that write to it.

    Those classes give the tensors' shapes. The integers are from `walk.encode_unspecialized`, which keeps
    Triton from compiling again for new values. The cached K and V are arguments of their own, since
    Triton 3.6 would forget a stride of 1 in here.
    """

    tokens: Tensor
    slots: Tensor
    pages: Pages
    pool_slots: int  # of `tokens`
    fields: int  # of a token
    batch: int
    capacity: int  # slots that a row of a table can list
    list_stride: int  # from one row's slots to the next's; 0 if rows share them
    # The rest is for writing.
    heads: Tensor | None = None
    spare: Tensor | None = None
    progress: Tensor | None = None
    length: Tensor | None = None
    kv_heads: int | None = None
    tables: int | None = None
    room: int | None = None  # columns from `start` that may be written
    spare_slots: int | None = None  # of a row, in a table
    start: int | None = None  # the room's first column


class StepTokens(NamedTuple):
    """A step's `NewTokens` as kernels take it. A token's **number** is `row * tokens + token`."""

    queries: Tensor  # (fields + 1, batch, tokens): each token's fields, and its index in the call
    entries: Tensor  # (tables, batch): how many slots each row lists after the step
    tokens: int  # of a row, from `encode_unspecialized`
    paths: Tensor | None = None  # in a tree: (batch, tokens, 1 + tokens)


@triton.jit
def query_field(cache, new, field, number):
    """Returns a pointer to a field of the new token with that number."""
    return (
        new.queries
        + (decode_unspecialized(cache.batch) * decode_unspecialized(new.tokens)).to(tl.int64) * field
        + number
    )


@triton.jit
def key_field(cache, field):
    """Returns a pointer to a field of the cached tokens, to be indexed by slot."""
    return cache.tokens + decode_unspecialized(cache.pool_slots).to(tl.int64) * field


@triton.jit
def listed_slots(cache, table, row):
    """Returns a pointer to the slots that a table lists for a batch row."""
    number = table * decode_unspecialized(cache.batch) + row
    return cache.slots + number * decode_unspecialized(cache.list_stride)


@triton.jit
def _cached(tensor, pages, row, wanted, IS_VALUE: tl.constexpr):
    """Returns what `in_pages` does for some `SlotRows` of our own cache's K or V."""
    entries = find_pages(pages, row, wanted.slots, wanted.valid, PAGE_SIZE)
    return in_pages(tensor, pages, entries, wanted, IS_VALUE, PAGE_SIZE)


@triton.jit
def _store_row(
    target,
    place,
    wanted,
    source,
    row,
    kv_head,
    token,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
):
    """Copies one token's key or value to the one `wanted` row of the cache. With BITS it packs it."""
    of_token = SlotRows(token, tl.arange(0, 1), None)
    if BITS > 0:
        store_packed(target, place, wanted, source, row, kv_head, of_token, DIM, BITS)
    else:
        columns = tl.arange(0, BLOCK)[None, :]
        numbers = load_rows(source, row, kv_head, of_token, DIM, BLOCK)
        tl.store(row_pointers(target, row, place, wanted, columns), numbers, columns < DIM)


@triton.jit
def _progress(cache, column, row):
    """Returns a pointer to a batch row's progress after so many columns."""
    fields = _FIRST_ENTRIES + decode_unspecialized(cache.tables)
    return (
        cache.progress
        + ((column - decode_unspecialized(cache.start)) * decode_unspecialized(cache.batch) + row) * fields
    )


@triton.jit
def _read(array, row, token, wanted, otherwise):
    """Loads some tokens' entries in a (batch, tokens) array, as int64, or `otherwise` where there is none.

    An array is None, or a tensor with its two strides, from `encode_unspecialized`.
    """
    values = tl.full(token.shape, 0, tl.int64) + otherwise
    if array is not None:
        at = row.to(tl.int64) * decode_unspecialized(array[1]) + token.to(tl.int64) * decode_unspecialized(
            array[2]
        )
        values = tl.where(wanted, tl.load(array[0] + at, wanted, 0).to(tl.int64), values)
    return values


@triton.jit
def append_kernel(
    cache,
    new,
    cached_k,
    cached_v,
    k,
    v,
    real,
    ids,
    inputs,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
):
    """Copies one token's key and value, on one KV head, to its spare slot. The first head also lists it.

    `real` is the attention mask, `ids` the documents and `inputs` the integer inputs, all as `_read` takes
    them. `v` is None if it lies in `k`. If the room is too small, the cache is left alone, and the token gets
    the ordinal NO_ROOM.
    """
    # TOKENS is a power of two that holds a row's new tokens, and BLOCK one that holds DIM and VALUE_DIM.
    tokens, kv_heads = decode_unspecialized(new.tokens), decode_unspecialized(cache.kv_heads)
    number, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    row, token = number // tokens, number % tokens
    length = tl.load(cache.length)
    used = length - decode_unspecialized(cache.start)
    if (used >= 0) & (used + tokens <= decode_unspecialized(cache.room)):
        is_real = _read(real, row, token, token >= 0, 1) != 0
        spare = cache.spare + row.to(tl.int64) * decode_unspecialized(cache.spare_slots) + used + token
        if kv_head == 0:
            _list_token(cache, new, number, length, spare, is_real, real, ids, inputs, TOKENS)
        if is_real:
            slots = tl.load(_in_table(cache, spare, tl.load(cache.heads + kv_head)) + tl.arange(0, 1))
            wanted, place = SlotRows(0, slots, slots >= 0), place_of_head(cache.pages, kv_head)
            keys = _cached(cached_k, cache.pages, row, wanted, False)
            _store_row(keys, place, wanted, k, row, kv_head, token, DIM, BLOCK, KEY_BITS)
            if v is not None:
                values = _cached(cached_v, cache.pages, row, wanted, True)
                _store_row(values, place, wanted, v, row, kv_head, token, VALUE_DIM, BLOCK, VALUE_BITS)
    elif kv_head == 0:
        for field in repeat(decode_unspecialized(cache.fields) + 1):
            tl.store(query_field(cache, new, field, number), tl.where(field == ORDINAL, NO_ROOM, 0))


@triton.jit
def _in_table(cache, spare, table):
    """Moves a pointer to a spare slot of table 0 to the same one of another table."""
    return spare + tl.cast(table, tl.int64) * decode_unspecialized(cache.batch) * decode_unspecialized(
        cache.spare_slots
    )


@triton.jit
def _list_token(cache, new, number, length, spare, is_real, real, ids, inputs, TOKENS: tl.constexpr):
    """Numbers a new token, and writes its fields, its row's progress, and its entry in each table.

    The numbers follow from the row's progress before the step and from the call's tokens up to this one, so
    no program waits for another.
    """
    row, token = number // decode_unspecialized(new.tokens), number % decode_unspecialized(new.tokens)
    before, after = _progress(cache, length, row), _progress(cache, length + token + 1, row)
    earlier = tl.arange(0, TOKENS)
    counts = (earlier <= token) & (_read(real, row, earlier, earlier <= token, 1) != 0)
    added, latest = tl.sum(counts.to(tl.int32), 0), tl.max(tl.where(counts, earlier, -1), 0)
    # The position goes on from the last step's, unless a document has begun since.
    old_id = tl.load(before + _LAST_ID)
    document_id = _read(ids, row, latest, latest >= 0, old_id)
    last_of_other_document = tl.max(
        tl.where(counts & (_read(ids, row, earlier, counts, old_id) != document_id), earlier, -1), 0
    )
    position = tl.where(
        (last_of_other_document < 0) & (document_id == old_id), tl.load(before + _LAST_POSITION), -1
    )
    position += tl.sum((counts & (earlier > last_of_other_document)).to(tl.int32), 0)
    ordinal = tl.load(before + _LAST_ORDINAL) + added
    tl.store(after + _LAST_ORDINAL, ordinal)
    tl.store(after + _LAST_POSITION, position)
    tl.store(after + _LAST_ID, document_id)

    fields = (position, length + token, ordinal)
    tl.static_assert((POSITION == 0) & (COLUMN == 1) & (ORDINAL == 2) & (_FIRST_INPUT == 3))
    if inputs is not None:
        for input_number in tl.static_range(len(inputs)):
            fields += (_read(inputs[input_number], row, token, is_real, 0),)  # type: ignore[assignment]
    for field in tl.static_range(len(fields)):
        value = tl.where(is_real, fields[field], PADDING if field == ORDINAL else 0)
        tl.store(query_field(cache, new, field, number), value)
    tl.store(query_field(cache, new, len(fields), number), token)

    for table in repeat(decode_unspecialized(cache.tables)):
        entries, slot = (
            tl.load(before + _FIRST_ENTRIES + table) + added,
            tl.load(_in_table(cache, spare, table)),
        )
        tl.store(after + _FIRST_ENTRIES + table, entries)
        tl.store(
            new.entries + table * decode_unspecialized(cache.batch) + row,
            entries,
            token + 1 == decode_unspecialized(new.tokens),
        )
        tl.store(listed_slots(cache, table, row) + entries - 1, slot, is_real)
        for field in tl.static_range(len(fields)):
            tl.store(key_field(cache, field) + slot, fields[field], is_real)


@triton.jit(do_not_specialize=["size", "blocks", "candidates"])
def means_kernel(
    cache,
    new,
    size,
    blocks,
    means,
    firsts,
    candidates,
    cached_k,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
):
    """Updates what `top` chooses from, for one new token on one KV head: the means of blocks of `size` keys.

    It writes to `candidates` the first block of the token's document and the number of whole blocks before
    it. If the token ends a block, it also stores COLUMNS columns of that block's mean key.
    """
    # `means` is (batch, kv_heads, blocks, DIM), and `firsts` has the number of each row's first block in it.
    # Keys are summed KEYS at a time.
    kv_heads = decode_unspecialized(cache.kv_heads)
    number, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    row = number // decode_unspecialized(new.tokens)
    ordinal = tl.load(query_field(cache, new, ORDINAL, number))
    position, is_real = tl.load(query_field(cache, new, POSITION, number)), ordinal >= 0
    first = tl.load(firsts + row, is_real, 0)
    if (kv_head == 0) & (tl.program_id(1) == 0):
        tl.store(candidates + number, tl.where(is_real, (ordinal - position + size - 1) // size - first, 0))
        tl.store(
            candidates + decode_unspecialized(cache.batch) * decode_unspecialized(new.tokens) + number,
            position // size,
        )
    if is_real & ((position + 1) % size == 0):  # every table lists all of that block
        table = tl.load(cache.heads + kv_head)
        progress = _progress(cache, tl.load(query_field(cache, new, COLUMN, number)) + 1, row)
        listed = listed_slots(cache, table, row) + tl.load(progress + _FIRST_ENTRIES + table) - size
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        sums = tl.full((KEYS, COLUMNS), 0.0, tl.float64)  # wide, so that their order is most unlikely to show
        for tile in repeat((size - 1) // KEYS + 1):
            key = tile * KEYS + tl.arange(0, KEYS)
            slots = tl.load(listed + key, key < size, 0)
            wanted, place = SlotRows(0, slots, key < size), place_of_head(cache.pages, kv_head)
            rows = _cached(cached_k, cache.pages, row, wanted, False)
            if BITS > 0:  # `load_packed` must know its columns as it is compiled
                for start in tl.static_range(0, DIM, COLUMNS):
                    if start == tl.program_id(1) * COLUMNS:
                        keys = load_packed(rows, row, place, wanted, DIM, COLUMNS, start, BITS)
                        sums += keys.to(tl.float64)
            else:
                pointers = row_pointers(rows, row, place, wanted, columns[None, :])
                keys = tl.load(pointers, (key < size)[:, None] & (columns < DIM)[None, :], 0.0)
                sums += keys.to(tl.float32).to(tl.float64)
        block = (row.to(tl.int64) * kv_heads + kv_head) * blocks + ordinal // size - first
        tl.store(means + block * DIM + columns, (tl.sum(sums, 0) / size).to(tl.float32), columns < DIM)
