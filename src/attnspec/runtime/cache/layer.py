"""One attention layer's calls with a cache: their checks, and the choice among three ways to run them.

- The first call has no cached keys, so it runs as a plain one.
- A short call is a **step**: the backend stores and reads the keys by itself (decode.py).
- Any other is a **chunk**, which goes through the planner (prefill.py). So does a step that the backend
  cannot take, or in which it finds something for the host to check.

A call changes nothing that is in use. `Cache.attend` commits it afterwards, so one that fails can be redone.
A call with `parents` goes the same ways, and is committed only in part, by `keep` (drafts.py).
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.backends.interface import Candidates, Decoder, Scoring
from attnspec.backends.links import top
from attnspec.backends.upload import to_device
from attnspec.compiler.batch import (
    MAX_TOKENS,
    Arrays,
    CallQueries,
    Ints,
    LastTokens,
    Tokens,
    check_one_reading,
    number_tokens,
    per_token,
    read_arrays,
    real_tokens,
)
from attnspec.compiler.inputs import slot_axes
from attnspec.runtime import flops
from attnspec.runtime.batch import NO_ARRAYS, PreparedBatch, snapshot, to_numpy
from attnspec.runtime.cache.allocator import MAX_STEP, lie_in_keys
from attnspec.runtime.cache.block_table import BlockTable
from attnspec.runtime.cache.decode import CompiledStep, StepBinder, bits_of
from attnspec.runtime.cache.drafts import DraftKeys, Drafts
from attnspec.runtime.cache.prefill import Chunk
from attnspec.runtime.call import INTEGER_DTYPES, Call, Pattern, Results
from attnspec.runtime.repeats import repeater_of, with_own_tables
from attnspec.runtime.tracing import has_memory, is_capturing, needs_gradient, refuse_transforms

Inputs = Mapping[str, Tensor]  # those with an integer for each token, which are cached beside its key


def check_call(call: Call) -> None:
    """Raises unless the call is one that some cache could take."""
    q, k = call.q, call.k
    call.batch.refuse_query_arrays("a cached call")
    refuse_transforms("a cached call")
    if q.shape[2] != k.shape[2]:
        raise ValueError(
            f"got {q.shape[2]} queries and {k.shape[2]} keys; with a cache, pass the new tokens only"
        )
    # Steps go to the kernels by address, past torch's dispatcher, and change state on the host.
    if torch.jit.is_tracing() or not (has_memory(q) and has_memory(k) and has_memory(call.v)):
        raise ValueError(
            "a cache needs real tensors: its calls cannot be exported, or traced but by torch.compile"
        )


def first_call_key(
    pattern: Pattern, q: Tensor, v: Tensor, batch: PreparedBatch, depth: int
) -> Hashable | None:
    """Returns a key that is equal for layers whose first calls lay out their caches alike.

    It is None if the layout depends on the values of input tensors, and so cannot be shared.
    """
    if any(spec.is_planned or spec.is_links for spec in pattern.inputs.values()):
        return None
    if any(map(slot_axes, pattern.input_axes.values())):
        return None
    if pattern.tops or pattern.is_rounded or batch.parents is not None:
        return None
    if batch.arrays and batch.handle is None:
        return None
    digest = batch.handle.numpy().tobytes() if batch.arrays and batch.handle is not None else None
    return pattern.text, pattern.traced_number, q.shape, v.shape, v.dtype, v.device, digest, depth


@stored.storable
class LayerCache:
    """The `LayerState` of an attention layer.

    Layers that share keys through `kv_from` share one block table, `store`. Each attends by itself, and the
    last of them to take a step stores its keys.
    """

    def __init__(self, pattern: Pattern, batch_inputs: tuple[str, ...], store: BlockTable) -> None:
        self.pattern = pattern
        self.store = store
        self.number = pattern.layer.number
        self.batch_inputs = batch_inputs  # as `Call.batch_inputs`, which must be the same in every call
        self._acts_for_all = self.number == min(store.heads)  # a shared table is counted and changed once
        self._binder = StepBinder(pattern, store)

    @property
    def length(self) -> int:
        return self.store.length + self.store.taken.get(self.number, 0)

    @property
    def min_length(self) -> int:
        return self.store.min_length

    @property
    def batch_size(self) -> int:
        return self.store.batch_size

    @property
    def nbytes(self) -> int:
        return self.store.nbytes if self._acts_for_all else 0

    def reordered(self, indices: Ints) -> Callable[[], None]:
        return self.store.reordered(indices) if self._acts_for_all else lambda: None

    def rollback(self, tokens: int) -> None:
        if self._acts_for_all:
            self.store.rollback(tokens)

    def attend(
        self, call: Call, uncached: Callable[[Call], Results], depth: int, drafts: Drafts | None
    ) -> tuple[Results, Callable[[], None] | None]:
        """Returns the call's results, and a function that stores its keys, or None if none is needed.

        The caller commits the call by running that function and then `advance`. `uncached` runs a first
        call, and `depth` is the number of tokens that may be rolled back. With `drafts`, the function
        only sets the keys aside.
        """
        store = self.store
        if drafts is not None:
            _refuse_capture(call, "it has parents")
        if is_capturing(call.q):
            store.keep_to_reserved()
        self._check(call)
        if not call.q.numel():
            self._read_arrays(call, {})  # for its checks
            return (*call.empty_results(), *call.zero_weights(store.length + call.q.shape[2])), None
        inputs = {name: call.batch.inputs[name] for name in self.batch_inputs if name in store.inputs}
        if len(store.heads) > 1:
            inputs = store.join_step(call, inputs)
        if call.scoring.queries:
            call = call._replace(scoring=call.scoring._replace(first_query=store.length))
        if call.batch.arrays:
            store.has_had_arrays = True

        chunk: Chunk | None
        if store.length == 0:
            results, chunk = self._attend_first(call, inputs, uncached)
        elif needs_gradient(*call.differentiable):
            with torch.no_grad():
                results, chunk = self._attend_later(call, inputs, drafts)
            results = _Untrainable.apply(results, *call.differentiable)
        else:
            results, chunk = self._attend_later(call, inputs, drafts)
        if drafts is not None and store.is_last_reader():
            copies = {name: tensor.clone() for name, tensor in inputs.items()}
            keys = DraftKeys(call.k.detach().clone(), call.v.detach().clone(), copies, call.backend_name)
            return results, lambda: drafts.keys.update({self.number: keys})
        if chunk is None or not store.is_last_reader():
            return results, None
        with _as_given(call):
            return results, chunk.prepare_to_store(depth)

    def keep(self, drafts: DraftKeys, slots: Ints, depth: int) -> Callable[[], None] | None:
        """Returns what `attend` would besides the results, for a call with just those slots of the drafts."""
        store = self.store
        count = slots.shape[1]
        real = slots >= 0
        k, v, inputs, backend_name = drafts.at(slots)
        like_q = k[:, :1].expand(-1, store.heads[self.number], -1, -1)
        call = Call(self.pattern, like_q, k, v, NO_ARRAYS, Scoring(scale=1.0), backend_name)
        if not (store.length and count <= MAX_STEP and hasattr(call.backend, "append")):
            arrays = Arrays(count, real, values={name: to_numpy(x.long()) for name, x in inputs.items()})
            with _as_given(call):
                return Chunk(store, arrays, call).prepare_to_store(depth)
        if not store.has_room(count):
            store.make_room(count)
        values = [inputs[name].to(k.device, torch.int64) if name in inputs else None for name in store.inputs]
        cast(Decoder, call.backend).append(
            store.contents.tables, k, v, to_device(real, k.device), None, values
        )
        return None

    def advance(self, tokens: int, depth: int) -> None:
        """Counts a call's tokens as cached. A shared table moves on once all its layers have had them."""
        store = self.store
        if store.is_last_reader():
            store.advance(tokens, depth)
            store.taken = {}
        else:
            store.taken = store.taken | {self.number: tokens}

    def _check(self, call: Call) -> None:
        """Raises unless the call can follow the cached tokens."""
        store = self.store
        tables = store.contents.tables
        batch_size, heads, count, dim = call.q.shape
        of_call = batch_size, heads, call.k.shape[1], dim, call.v.shape[3], call.v.dtype, call.v.device
        head_sizes = store.heads[self.number], tables.heads.shape[1], tables.dim, tables.value_dim
        of_cache = store.batch_size, *head_sizes, tables.dtype, store.device
        if of_call != of_cache:
            message = (
                f"(batch, heads, KV heads, head size, value size, dtype, device) is {of_call}; "
                f"the cache holds {of_cache}"
            )
            if len(store.heads) > 1:
                message += ". Layers that share keys and differ in heads need `with heads=N`"
            raise ValueError(message)
        if call.scoring.dropout_p and store.length:
            raise ValueError("dropout does not apply to cached tokens: call .eval(), or leave out dropout_p")
        if store.length + count > MAX_TOKENS:
            raise ValueError(f"a cache counts at most {MAX_TOKENS:,} tokens")
        readers = self.pattern.table_readers
        if readers:
            all_queries = CallQueries(count, store.length)
            check_one_reading(readers, call.table_rows(), all_queries, lambda: self._number_queries(call))
        if self.pattern.input_axes:
            changed = sorted({*call.batch_inputs} ^ {*self.batch_inputs})
            if changed:
                raise ValueError(
                    f"inputs {changed} are integers in one cached call and floating point in another"
                )
            # A CUDA graph may be replayed until the room is used up, with no check then.
            end = store.end_of_room if is_capturing(call.q) else store.length + count
            call.check_input_shapes(count, end, cached=True)

    def _number_queries(self, call: Call) -> Tokens:
        """Returns the call's tokens. That waits for the device only if a mask or ids have ever been given."""
        store = self.store
        if store.has_had_arrays or call.batch.arrays:
            _refuse_capture(call, "beside a mask or ids, a table with only its own rows needs by_slot=true")
            rows = store.batch_size
            last = LastTokens(*store.history()[-1].T)
        else:
            rows = 1
            newest = np.array([store.length - 1])
            last = LastTokens(ordinal=newest, position=newest, id=np.zeros(1, np.int64))
        tokens = number_tokens(call.batch.documents(store.batch_size, call.q.shape[2]), rows, last)
        return replace(tokens, column=store.length + tokens.slot)

    def _read_arrays(self, call: Call, inputs: Inputs) -> Arrays:
        """Returns the call's arrays, checked and on the host. `inputs` may have other sharers' too."""
        store = self.store
        batch_size, heads, count, _ = call.q.shape
        arrays = read_arrays(
            self.pattern.layer,
            count,
            heads=heads,
            batch_size=batch_size,
            cached=store.length,
            for_kernels=True,
            **call.batch.keywords(self.batch_inputs),
        )
        values = {
            name: per_token(name, to_numpy(tensor), (batch_size, count))
            for name, tensor in inputs.items()
            if name not in arrays.values
        }
        values.update(arrays.values)
        for name, array in values.items():
            bits = bits_of(array.min(initial=0), array.max(initial=0))
            store.input_bits[name] = max(store.input_bits[name], bits)
        return replace(arrays, values=values)

    def _chunk(self, call: Call, arrays: Arrays) -> Chunk:
        with _as_given(call):
            return Chunk(self.store, arrays, call)

    def _attend_first(
        self, call: Call, inputs: Inputs, uncached: Callable[[Call], Results]
    ) -> tuple[Results, Chunk | None]:
        """Returns the results of a call with no cached token, and the chunk to store, if any."""
        _refuse_capture(call, "it is the first")
        arrays = self._read_arrays(call, inputs)
        results = uncached(_as_plain_call(call.rounded()))
        if not self.store.is_last_reader():
            return results, None
        self._match_values(call)
        return results, self._chunk(call, arrays) if arrays.parents is None else None

    def _attend_later(
        self, call: Call, inputs: Inputs, drafts: Drafts | None
    ) -> tuple[Results, Chunk | None]:
        """Returns the results of a call after cached tokens, and the chunk to store, if any."""
        store = self.store
        if call.q.is_neg() or call.k.is_neg() or call.v.is_neg():
            call = call._replace(q=call.q.resolve_neg(), k=call.k.resolve_neg(), v=call.v.resolve_neg())
        self._match_values(call)
        count = call.q.shape[2]
        backend = cast(Decoder, call.backend)
        function = "decode" if call.weights is None else "decode_with_weights"
        can_decode = hasattr(backend, function) and not flops.is_counting()
        results = self._step(backend, call, inputs, drafts) if can_decode and count <= MAX_STEP else None
        if results is not None:
            # The step has stored its keys. Storing them again, as a chunk, frees the documents that it ended.
            may_end_documents = call.q.is_cpu and call.batch.document_ids is not None
            if may_end_documents and store.is_last_reader() and store.has_ended_much(count):
                return results, self._chunk(call, self._read_arrays(call, inputs))
            return results, None

        _refuse_capture(
            call,
            f"it needs the planner. A step does not if it has up to {MAX_STEP} tokens on the triton backend, "
            "and its arrays have integers too narrow to overflow, such as int32",
        )
        with _as_given(call):
            chunk = Chunk(store, self._read_arrays(call, inputs), call)
            call = self._with_choices(call, chunk.candidates)
            step = None  # for those rows of the chunk that have few real tokens
            may_have_short_rows = can_decode and (len(call.q) > 1 or count <= backend.MOST_DECODED)
            if may_have_short_rows and count > MAX_STEP and call.weights is None:
                compiled = self._binder.compile(call, {}, store.length + count, may_wait=True)
                step = compiled and self._binder.bind(compiled, call)
            return chunk.attend(call, step), chunk

    def _step(self, backend: Decoder, call: Call, inputs: Inputs, drafts: Drafts | None) -> Results | None:
        """Has the backend append the keys and attend. Returns None if the planner must take the call."""
        store = self.store
        q = call.q
        count = q.shape[2]
        is_captured = is_capturing(q)
        # The mask, the ids and each cached input, or None. The backend reads them unchecked.
        token_arrays = [_boolean_mask(call), call.batch.document_ids, *map(inputs.get, store.inputs)]
        for array in token_arrays:
            if array is not None and not _is_token_array(array, len(q), count):
                return None
        whole_inputs = [call.batch.inputs[name] for name in self.batch_inputs if name not in inputs]
        if any(tensor.dtype not in INTEGER_DTYPES for tensor in whole_inputs):
            return None

        end = store.end_of_room if is_captured else store.length + count
        # One plan for all the room, so that a capture finds the kernels and tables of the step before it.
        compiled = self._binder.compile(call, inputs, max(end, store.end_of_slots), may_wait=not is_captured)
        if compiled is None:
            return None
        needs_check = self._binder.needs_check(compiled, call, end)
        if is_captured:
            tensors = (
                *token_arrays,
                *whole_inputs,
                *call.scoring.inputs.values(),
                *call.scoring.links.values(),
            )
            if any(tensor is not None and tensor.device != q.device for tensor in tensors):
                _refuse_capture(call, "an array is not on q's device")
            if needs_check:
                _refuse_capture(call, "the host must check that no index is out of range, or the like")
        if not store.has_room(count):
            _refuse_capture(call, "the cache has no room: call cache.reserve first")
            store.make_room(count)

        tables = store.contents.tables
        real, ids, *values = (x if x is None else x.resolve_neg().to(q.device) for x in token_arrays)
        new = backend.append(tables, call.k, call.v, real, ids, values)
        if drafts is not None:
            new = drafts.on_paths(new, tables, store.length)
        elif tables.means:
            candidates = {
                means.size: Candidates(means.values, *ranges)
                for means, ranges in zip(tables.means, new.candidates, strict=True)
            }
            call = self._with_choices(call, candidates)
        step = self._binder.bind(compiled, call)
        weights = call.zero_weights(end)
        decode = cast(Any, backend).decode_with_weights if weights else backend.decode
        out, lse, found_fault = decode(tables.listed, step, q, new, call.scoring, q.dtype, *weights)
        if not needs_check:
            self._keep_repeat(call, compiled)
        return None if needs_check and found_fault else (out, lse, *weights)

    def _keep_repeat(self, call: Call, compiled: CompiledStep) -> None:
        """Keeps with the tables what repeats a step that has just run, if anything can."""
        store = self.store
        tables = store.contents.tables
        backend = repeater_of(call)
        if (
            backend is None
            or len(store.heads) > 1
            or tables.values_in_keys
            or store.end_of_slots > MAX_TOKENS
        ):
            return
        # Beams get new tables at each step, so those are used once.
        if store.length == tables.start or call.signature in tables.derived:
            call, copies = with_own_tables(call)
            step = self._binder.bind(compiled, call)
            repeat = backend.repeat_step(tables, step, call.q, call.k, call.v, call.scoring)
            tables.derived[call.signature] = repeat, copies
        else:
            tables.derived[call.signature] = None

    def _match_values(self, call: Call) -> None:
        """Gives the cached values memory of their own, if the call's are no longer a view of its keys."""
        if self.store.contents.tables.values_in_keys and not lie_in_keys(call.v, call.k):
            _refuse_capture(call, "v is no longer a view of k")
            self.store.take_values_apart()

    def _with_choices(self, call: Call, candidates: Mapping[int, Candidates]) -> Call:
        """Returns the call with the blocks that each `top` chooses. `candidates` go by block size."""
        keys = max(self.store.end_of_slots, self.store.length + call.q.shape[2])
        q = call.q.detach()
        return call.with_choices(
            [top.choose(node, call.backend, q, keys, candidates.__getitem__) for node in self.pattern.tops]
        )


def _as_given(call: Call) -> torch.autocast:
    """Returns a context in which torch's ops keep the dtypes that they are given, in spite of autocast."""
    return torch.autocast(call.q.device.type, enabled=False)


def _as_plain_call(call: Call) -> Call:
    """Returns a first call as one without a cache. A cached call's inputs may go on past its keys."""

    def cut(name: str, tensor: Tensor) -> Tensor:
        for axis in slot_axes(call.pattern.input_axes.get(name, ())):
            tensor = tensor.narrow(axis, 0, min(tensor.shape[axis], call.k.shape[2]))
        return tensor

    batch = call.batch
    of_batch = {name: cut(name, tensor) for name, tensor in batch.inputs.items()}
    if batch.handle is None or any(of_batch[name].shape != batch.inputs[name].shape for name in of_batch):
        batch = snapshot(batch.arrays, of_batch)
    of_score = {name: cut(name, tensor) for name, tensor in call.scoring.inputs.items()}
    return call._replace(batch=batch, scoring=call.scoring._replace(inputs=of_score))


def _boolean_mask(call: Call) -> Tensor | None:
    """Returns the call's attention mask as booleans. Any other kind is checked, and None if all ones."""
    mask = call.batch.attention_mask
    if mask is None or (mask.dtype == torch.bool and mask.device == call.q.device):
        return mask
    _refuse_capture(call, "attention_mask is checked on the host unless it is boolean and on q's device")
    real = real_tokens(to_numpy(mask), (len(call.q), call.q.shape[2]))
    return None if real.all() else torch.from_numpy(real)


def _is_token_array(array: Tensor, rows: int, count: int) -> bool:
    """Returns whether a kernel can read one integer for each new token from it."""
    return array.dtype in INTEGER_DTYPES and array.shape in ((rows, count), (1, count)) and has_memory(array)


def _refuse_capture(call: Call, reason: str) -> None:
    """Raises if a CUDA graph is being captured, since what follows needs the host."""
    if is_capturing(call.q):
        raise ValueError(f"this cached call cannot be captured in a CUDA graph: {reason}")


class _Untrainable(torch.autograd.Function):
    """Lets a cached call run outside `no_grad`, and refuses only if its gradient is really asked for."""

    @staticmethod
    def forward(ctx: Any, results: Results, *tracked: Tensor | None) -> Results:
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("gradients do not flow through cached tokens: train without a cache")
