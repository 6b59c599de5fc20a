"""A batch's arrays: its padding, documents and integer inputs, copied to the host and hashed once.

Plans depend on these arrays, so plans.py finds them by that hash. A prepared batch is only tensors, so
tracers and autograd carry it like any other argument. Tracers see no values, so what reads some is an op.

The last part makes such arrays from FlashAttention's `cu_seqlens`, for `attnspec.varlen`.
"""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.compiler import batch as host
from attnspec.compiler.batch import real_tokens
from attnspec.runtime.refills import watch
from attnspec.runtime.tracing import is_transformed, needs_dispatcher

Array = Tensor | np.ndarray | Sequence[Any]  # what users may give for a mask, ids or an input

ARRAY_NAMES = "attention_mask", "document_ids", "query_mask", "query_document_ids", "parents"


@stored.storable
class PreparedBatch:
    """A step's masks, documents or trees, and integer inputs. `prepare` makes one, for each layer's `batch=`.

    `handle` is a hash of the arrays, then one byte: whether plans may outlive the batch. `plans` finds them
    by that hash, and keeps them for as long as the handle's memory lives. It is None if there is no array,
    under a transform of `torch.func`, and in a cached call that has the caller's own arrays.
    """

    def __init__(self, arrays: dict[str, Tensor], inputs: dict[str, Tensor], handle: Tensor | None) -> None:
        self.arrays = arrays  # those of `ARRAY_NAMES` that were given
        self.inputs = inputs
        self.handle = handle

    @property
    def attention_mask(self) -> Tensor | None:
        return self.arrays.get("attention_mask")

    @property
    def document_ids(self) -> Tensor | None:
        return self.arrays.get("document_ids")

    @property
    def parents(self) -> Tensor | None:
        return self.arrays.get("parents")

    def refuse_query_arrays(self, what: str) -> None:
        """Raises if the queries have arrays of their own. `what` names the kind of call that takes none."""
        if "query_mask" in self.arrays or "query_document_ids" in self.arrays:
            raise ValueError(
                f"{what} takes no query_mask or query_document_ids: its queries and keys are the same "
                "tokens, which attention_mask and document_ids describe"
            )

    def positions(self, batch_size: int, length: int) -> Tensor:
        """Returns each slot's `i`, and -1 at padding: (batch_size or 1, length), on the CPU."""
        mask, ids, parents = self.attention_mask, self.document_ids, self.parents
        if mask is ids is parents is None:
            return torch.arange(length, device="cpu")[None]
        return torch.ops.attnspec.positions(mask, ids, batch_size, length, parents)

    def documents(self, batch_size: int, length: int) -> host.Arrays:
        """Returns the keys' padding and their documents or trees in numpy, checked against those sizes."""
        arrays = map(to_numpy, (self.attention_mask, self.document_ids, self.parents))
        return host.read_documents(length, batch_size, *arrays)

    def keywords(self, input_names: Sequence[str]) -> dict[str, Any]:
        """Returns the arrays and those inputs in numpy, as keywords for `read_batch`."""
        inputs = {name: to_numpy(self.inputs[name]) for name in input_names}
        return {name: to_numpy(x) for name, x in self.arrays.items()} | {"inputs": inputs}

    @property
    def shares_plans(self) -> bool:
        """Whether its plans are kept for a later batch that is equal to it."""
        return self.handle is None or bool(self.handle.numpy()[-1])


NO_ARRAYS = PreparedBatch({}, {}, None)


def prepare(
    *,
    attention_mask: Array | None = None,
    document_ids: Array | None = None,
    query_mask: Array | None = None,
    query_document_ids: Array | None = None,
    parents: Array | None = None,
    inputs: Mapping[str, Array] | None = None,
) -> PreparedBatch:
    """Returns a snapshot of a step's arrays, for all its layers and their backward pass to take as `batch=`.

    Arrays that come as keywords are copied to the host and hashed in every layer; these are only once. Later
    writes to the arrays change nothing. The batch's plans are freed with it.

    Args:
        attention_mask: (batch, length): 1 for a real token, 0 for padding.
        document_ids: (batch, length) integers: each change starts a document.
        query_mask: (batch, queries): the queries' own padding.
        query_document_ids: (batch, queries): the queries' own documents.
        parents: (batch, length), in the place of `document_ids`: the slot of each token's parent, or -1.
        inputs: Integer inputs of the pattern, by name. Floating ones come with each call.

    Raises:
        ValueError: If the shapes do not fit, a mask holds more than 0 and 1, a parent is no earlier real
            token, or an input is not of integers.

    >>> batch = prepare(attention_mask=[[0, 1, 1, 1, 1]], document_ids=[[7, 7, 7, 9, 9]])
    >>> batch.positions(batch_size=1, length=5).tolist()
    [[-1, 0, 1, 0, 1]]
    """
    arrays = by_name(attention_mask, document_ids, query_mask, query_document_ids, parents)
    return snapshot(arrays, inputs, shares_plans=False)


def by_name(*arrays: Array | None) -> dict[str, Any]:
    """Returns the arrays that are not None by their names. They come in the order of `ARRAY_NAMES`."""
    return {name: x for name, x in zip(ARRAY_NAMES, arrays, strict=False) if x is not None}


def snapshot(
    arrays: Mapping[str, Any], inputs: Mapping[str, Any] | None, shares_plans: bool = True
) -> PreparedBatch:
    """Returns a batch of copies. With `shares_plans`, its plans are kept for a later, equal batch."""
    named = host.by_lower_case_name(inputs)
    labelled = {**arrays, **{f"input {name!r}": as_input(name, named[name]) for name in sorted(named)}}
    if labelled and not is_transformed():
        copies, handle = _copy(labelled, shares_plans)
    else:  # torch.func's tensors have no memory to read, so the op hashes them
        copies = {name: as_tensor(x).clone() for name, x in labelled.items()}
        handle = None
    inputs = {name: copies[f"input {name!r}"] for name in named}
    return PreparedBatch({name: copies[name] for name in arrays}, inputs, handle)


def read_keywords(
    batch: PreparedBatch | None,
    arrays: Mapping[str, Any],
    inputs: Mapping[str, Any] | None,
    cached: bool = False,
) -> PreparedBatch:
    """Returns the batch of a call, which has `batch=` and perhaps more inputs, or else the plain keywords.

    A `cached` call leaves the arrays where they are.
    """
    if batch is None and cached:
        return PreparedBatch({name: as_tensor(x) for name, x in arrays.items()}, dict(inputs or {}), None)
    if batch is None:
        return snapshot(arrays, inputs)
    if not isinstance(batch, PreparedBatch):
        raise TypeError(f"batch is a {type(batch).__name__}; expected the result of attnspec.prepare")
    if arrays:
        raise ValueError(f"got {' and '.join(arrays)} beside batch=: give them to attnspec.prepare")
    if not inputs:
        return batch
    if cached:
        return PreparedBatch(batch.arrays, {**batch.inputs, **inputs}, None)
    more = snapshot({}, inputs)
    handle = more.handle
    if batch.handle is not None and handle is not None:
        handle = _copy({"batch": batch.handle, "inputs": handle}, shares_plans=True)[1]
    return PreparedBatch(batch.arrays, {**batch.inputs, **more.inputs}, handle)


def check_given_once(inputs: Iterable[str], prepared: Container[str]) -> None:
    twice = [name for name in inputs if name in prepared]
    if twice:
        raise ValueError(f"got inputs {twice} both in batch= and in inputs=")


def as_tensor(value: Any, what: str = "an array") -> Any:
    """Returns a tensor or None as it is, and anything else as a CPU tensor. `what` names it in errors."""
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray) and not torch.compiler.is_compiling():
        watch(what, value, lambda: hash(value.tobytes()))
    # A copy, since torch refuses a reversed array and warns of a read-only one; and a list keeps 64 bits.
    return torch.as_tensor(np.array(value), device="cpu")


def as_input(name: str, value: object) -> Tensor:
    """Returns the value of a named input as a tensor, or raises TypeError."""
    try:
        return value if isinstance(value, Tensor) else as_tensor(np.asarray(value), f"input '{name}'")
    except (TypeError, ValueError):
        raise TypeError(
            f"input '{name}' is a {type(value).__name__}; expected a tensor, or an array of numbers"
        ) from None


def to_numpy(tensor: Tensor | None) -> Any:
    """Returns the tensor's values on the host, or None for None. Numpy lacks bfloat16, which is widened."""
    if tensor is None:
        return None
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _copy(arrays: Mapping[str, Any], shares_plans: bool) -> tuple[dict[str, Tensor], Tensor]:
    """Returns copies of the arrays on the CPU, and their handle."""
    tensors = [as_tensor(x, name).detach() for name, x in arrays.items()]
    run = torch.ops.attnspec.snapshot if needs_dispatcher(*tensors) else _snapshot
    *copies, handle = run(tensors, "\n".join(arrays), shares_plans)
    return dict(zip(arrays, copies, strict=True)), handle


# Exported programs store these names and schemas. `names` has a line for each array.
torch.library.define(
    "attnspec::snapshot",
    "(Tensor[] arrays, str names, bool shares_plans) -> Tensor[]",
    tags=torch.Tag.cudagraph_unsafe,
)
torch.library.define(
    "attnspec::positions",
    "(Tensor? attention_mask, Tensor? document_ids, SymInt batch_size, SymInt length, "
    "Tensor? parents=None) -> Tensor",
    tags=torch.Tag.cudagraph_unsafe,
)


def _snapshot(arrays: Sequence[Tensor], names: str, shares_plans: bool) -> list[Tensor]:
    """Returns a copy of each array on the CPU, and last the handle that `PreparedBatch` describes."""
    copies = [x.to("cpu", copy=True, memory_format=torch.contiguous_format) for x in arrays]
    contents = dict(zip(names.split("\n"), map(to_numpy, copies), strict=True))
    if not shares_plans:  # a layer would check them too, but far from the line that is at fault
        _check(contents)
    digest = hashlib.sha256(repr([(name, x.shape, x.dtype.char) for name, x in contents.items()]).encode())
    for original, (name, array) in zip(arrays, contents.items(), strict=True):
        digest.update(array)
        watch(name, original, partial(zlib.crc32, array))
    return [*copies, torch.tensor([*digest.digest(), shares_plans], dtype=torch.uint8, device="cpu")]


torch.library.impl("attnspec::snapshot", "default", _snapshot)


def _check(contents: dict[str, Any]) -> None:
    """Raises for arrays that no layer could take: the keys', the queries', and then the inputs."""
    for names in ("attention_mask", "document_ids", "parents"), ("query_mask", "query_document_ids", ""):
        shapes = {name: x.shape for name, x in contents.items() if name in names}
        if any(len(shape) != 2 for shape in shapes.values()):
            raise ValueError(f"got the shapes {shapes}; expected (batch, length)")
        if shapes:
            rows, length = max(shapes.values(), key=lambda shape: shape[0] != 1)  # one row fits any
            mask, ids, parents = map(contents.get, names)
            host.read_documents(length, rows, mask, ids, parents, names[:2])
    for name, array in contents.items():
        if name not in ARRAY_NAMES and array.dtype.kind not in "bi":
            host.integers(name, array, ". Floating inputs come with each call, through inputs=")


@torch.library.register_fake("attnspec::snapshot")
def _empty_snapshot(arrays: Sequence[Tensor], names: str, shares_plans: bool) -> list[Tensor]:
    device = "meta" if any(x.is_meta for x in arrays) else "cpu"
    handle = arrays[0].new_empty(hashlib.sha256().digest_size + 1, dtype=torch.uint8, device=device)
    return [*(x.new_empty(x.shape, device=device) for x in arrays), handle]


@torch.library.impl("attnspec::positions", "default")
def _positions(
    mask: Tensor | None, ids: Tensor | None, batch_size: int, length: int, parents: Tensor | None = None
) -> Tensor:
    arrays = host.read_documents(length, batch_size, *map(to_numpy, (mask, ids, parents)))
    tokens = host.number_tokens(arrays, batch_size)
    positions = np.full((batch_size, length), -1)
    positions[tokens.row, tokens.slot] = tokens.position
    return torch.from_numpy(positions)


@torch.library.register_fake("attnspec::positions")
def _empty_positions(mask: Any, ids: Any, batch_size: int, length: int, parents: Any = None) -> Tensor:
    given = next(array for array in (mask, ids, parents) if array is not None)
    return given.new_empty((batch_size, length), dtype=torch.int64)


def sequence_ids(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, queries: int, keys: int
) -> tuple[Tensor, Tensor]:
    """Returns the number of each query's sequence and of each key's: (1, tokens), on the CPU."""
    is_watched = is_transformed() or needs_dispatcher(cu_seqlens_q, cu_seqlens_k)
    run = torch.ops.attnspec.sequence_ids if is_watched else _sequence_ids
    return run(cu_seqlens_q, cu_seqlens_k, queries, keys)


def shared_padding(attention_mask: Tensor, query_ids: Tensor, key_ids: Tensor) -> Tensor:
    """Returns the `query_mask` of queries that share the padding of their sequence's last keys."""
    arrays = attention_mask.detach(), query_ids, key_ids
    is_watched = is_transformed() or needs_dispatcher(*arrays)
    run = torch.ops.attnspec.shared_padding if is_watched else _shared_padding
    return run(*arrays)


# Exported programs store these names and schemas.
torch.library.define(
    "attnspec::shared_padding",
    "(Tensor attention_mask, Tensor query_ids, Tensor key_ids) -> Tensor",
    tags=torch.Tag.cudagraph_unsafe,
)
torch.library.define(
    "attnspec::sequence_ids",
    "(Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt queries, SymInt keys) -> (Tensor, Tensor)",
    tags=torch.Tag.cudagraph_unsafe,
)


def _sequence_ids(of_queries: Tensor, of_keys: Tensor, queries: int, keys: int) -> tuple[Tensor, Tensor]:
    ids = _ids("cu_seqlens_q", of_queries, queries), _ids("cu_seqlens_k", of_keys, keys)
    if len(of_queries) != len(of_keys):
        raise ValueError(
            f"cu_seqlens_q has {len(of_queries)} entries and cu_seqlens_k {len(of_keys)}; "
            "expected the same number, one more than there are sequences"
        )
    return ids


def _ids(name: str, cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Returns each token's sequence: [0, 2, 2, 3] gives [[0, 0, 2]]."""
    return torch.repeat_interleave(sequence_lengths(name, cu_seqlens, tokens), output_size=tokens)[None]


def sequence_lengths(name: str, cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Returns the lengths on the CPU. Raises ValueError unless their sums rise from 0 to `tokens`."""
    if (
        cu_seqlens.ndim != 1
        or not len(cu_seqlens)
        or cu_seqlens.is_floating_point()
        or cu_seqlens.dtype == torch.bool
    ):
        raise ValueError(
            f"{name} has shape {tuple(cu_seqlens.shape)} and {cu_seqlens.dtype}; "
            "expected a vector of integers"
        )
    starts = cu_seqlens.to("cpu", torch.int64)
    watch(name, cu_seqlens, lambda: tuple(starts.tolist()))
    lengths = starts.diff()
    if starts[0] != 0:
        raise ValueError(f"{name} starts at {starts[0]}; expected 0, and then the running sum of the lengths")
    falls = (lengths < 0).nonzero()
    if len(falls):
        at = int(falls[0])
        raise ValueError(
            f"{name} falls from {starts[at]} to {starts[at + 1]}; expected a running sum of lengths"
        )
    if starts[-1] != tokens:
        raise ValueError(f"{name} ends at {starts[-1]}; expected the number of tokens, {tokens}")
    return lengths


torch.library.impl("attnspec::sequence_ids", "default", _sequence_ids)


@torch.library.register_fake("attnspec::sequence_ids")
def _empty_ids(of_queries: Tensor, of_keys: Tensor, queries: int, keys: int) -> tuple[Tensor, ...]:
    device = "meta" if of_queries.is_meta else "cpu"
    return tuple(
        of_queries.new_empty((1, count), dtype=torch.int64, device=device) for count in (queries, keys)
    )


def _shared_padding(attention_mask: Tensor, query_ids: Tensor, key_ids: Tensor) -> Tensor:
    of_queries = to_numpy(query_ids)[0]
    of_keys = to_numpy(key_ids)[0]
    real = real_tokens(to_numpy(attention_mask), (1, len(of_keys)))[0]
    # For each query, where its sequence begins and ends on both sides.
    first_key, key_end = (np.searchsorted(of_keys, of_queries, side) for side in ("left", "right"))
    first_query, query_end = (np.searchsorted(of_queries, of_queries, side) for side in ("left", "right"))
    # The slot of the key under each query. A sequence with more queries than keys has none under its first.
    under = np.arange(len(of_queries)) + key_end - query_end
    has_key = under >= first_key
    is_padding = np.zeros(len(of_queries), bool)
    is_padding[has_key] = ~real[under[has_key]]

    # With other lengths, the caller may mean real queries on keys that fill only a part of their slots.
    real_before = np.append(0, np.cumsum(real))
    follows_real_key = real_before[np.maximum(under, first_key)] > real_before[first_key]
    extra_keys = (key_end - first_key) - (query_end - first_query)
    unclear = is_padding & ((extra_keys < 0) | ((extra_keys > 0) & follows_real_key))
    if unclear.any():
        raise ValueError(
            f"attention_mask has padding among the last keys of sequence {of_queries[unclear][0]}, which has "
            "another number of queries than keys. Pass query_mask, to say which of its queries are real"
        )
    return torch.from_numpy(~is_padding)[None]


torch.library.impl("attnspec::shared_padding", "default", _shared_padding)


@torch.library.register_fake("attnspec::shared_padding")
def _empty_mask(attention_mask: Tensor, query_ids: Tensor, key_ids: Tensor) -> Tensor:
    device = "meta" if attention_mask.is_meta else query_ids.device
    return query_ids.new_empty(query_ids.shape, dtype=torch.bool, device=device)
