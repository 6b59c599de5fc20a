"""`Cache`: what all the layers of a stack remember, and the rules that keep those layers in step.

A **step** is one batch of new tokens, which every layer must take before the next batch comes. The files,
from the top down:

- cache.py checks arguments and steps, and refuses a cache that an exception left half changed;
- layer.py attends with one layer's cached keys, by way of decode.py (few tokens) or prefill.py (many);
- block_table.py knows which keys a layer holds, and where;
- allocator.py owns their memory, and drops the keys that no later query can see;
- beside these, drafts.py holds a tree of tokens until one path is kept, editing.py reads and drops keys for
  the user, and saving.py and files.py store them.

The caches of built models and of transformers models use `History` and `Transaction` from here too.
"""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol, Self, cast
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from attnspec import stored
from attnspec.compiler.batch import MAX_TOKENS, Ints, integers
from attnspec.compiler.layout import Layer, Layout
from attnspec.runtime import plans
from attnspec.runtime.batch import NO_ARRAYS, PreparedBatch, as_tensor, to_numpy
from attnspec.runtime.cache import editing, files, saving
from attnspec.runtime.cache.block_table import BlockTable
from attnspec.runtime.cache.drafts import KEEP_FIRST, Drafts
from attnspec.runtime.cache.layer import LayerCache, check_call, first_call_key
from attnspec.runtime.call import Call, Keywords, Pattern, Results, pattern_of
from attnspec.runtime.repeats import tables_of
from attnspec.runtime.tracing import TracedTokens

State = tuple[Tensor, ...]  # each tensor has the batch axis first

MODEL_CALL = "a call of the model"  # the transaction within which a model calls its layers

# A torch op takes no Python object, so under `torch.compile` it finds its cache here, by a number.
_caches: WeakValueDictionary[int, Cache] = WeakValueDictionary()
_numbers = itertools.count()


def cache_of(handle: Tensor) -> Cache:
    """Returns the cache whose `handle` that is."""
    return _caches[int(handle)]


class LayerState(Protocol):
    """What one layer remembers. `Cache` checks the arguments before any layer acts on them."""

    @property
    def length(self) -> int:
        """Tokens cached for each row, padding included."""

    @property
    def min_length(self) -> int:
        """The least length that it can be rolled back to."""

    @property
    def batch_size(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def reordered(self, indices: Ints) -> Callable[[], None]:
        """Returns a function that reorders its rows. Until that is called, nothing has changed."""

    def rollback(self, tokens: int) -> None: ...


@stored.storable
class History:
    """A state of fixed size, with its values after each of the `depth` tokens before the newest.

    It is a `LayerState`. Models keep in it a Mamba layer's state, or each row's last real token, from which
    the next call's positions go on. States are replaced, and never written to.

    >>> history = History((torch.tensor([0]),), depth=1)
    >>> history.advance(3, [(torch.tensor([20]),), (torch.tensor([30]),)])
    >>> history.rollback(1)
    >>> history.length, history.latest
    (2, (tensor([20]),))
    """

    def __init__(self, initial: State, depth: int) -> None:
        self.depth = depth
        self.length = 0  # tokens taken so far, padding included
        self._states = [initial]  # the oldest first

    @classmethod
    def of_integers(cls, initial: Iterable[int], rows: int, depth: int) -> Self:
        """Returns the history of a few integers for each row, on the host. All rows start with `initial`."""
        return cls(tuple(torch.full((rows,), int(value), device="cpu") for value in initial), depth)

    @property
    def latest(self) -> State:
        return self._states[-1]

    @property
    def min_length(self) -> int:
        """The least length that `rollback` can reach."""
        return self.length - len(self._states) + 1

    @property
    def batch_size(self) -> int:
        return len(self.latest[0])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for state in self._states for part in state)

    def advance(self, tokens: int, states: Sequence[State]) -> None:
        """Takes that many tokens. `states` has the state after each one, or after the last `depth + 1`."""
        self.length += tokens
        self._states = [*self._states, *states][-self.depth - 1 :]

    def advance_integers(self, after_each_token: Sequence[Ints]) -> None:
        """Takes a call's tokens. There is an array of (rows or 1, tokens) for each integer of the state."""
        states = np.stack([values.T[-self.depth - 1 :] for values in after_each_token], 1)
        states = np.broadcast_to(states, (*states.shape[:2], self.batch_size)).copy()
        self.advance(after_each_token[0].shape[1], [tuple(map(torch.from_numpy, state)) for state in states])

    def reordered(self, indices: Ints) -> Callable[[], None]:
        """Returns a function that reorders the rows. Until it is called, nothing has changed."""
        rows = torch.from_numpy(indices)
        states = [tuple(part[rows] for part in state) for state in self._states]
        return lambda: setattr(self, "_states", states)

    def rollback(self, tokens: int) -> None:
        self.length -= tokens
        del self._states[len(self._states) - tokens :]

    def describe(self) -> dict[str, Any]:
        """Returns the history as plain data and tensors, for a saved cache.

        Integer tensors become numpy arrays, which loading leaves on the host whatever its `device`.
        """
        states = [[x if x.is_floating_point() else x.numpy() for x in state] for state in self._states]
        return {"depth": self.depth, "length": self.length, "states": states}

    @classmethod
    def restore(cls, saved: Mapping[str, Any]) -> Self:
        """Returns the history that `describe` gave this data for."""
        history = cls((), saved["depth"])
        history.length = saved["length"]
        history._states = [tuple(map(as_tensor, state)) for state in saved["states"]]
        files.require(0 < len(history._states) <= history.length + 1, "a history has another length")
        return history


class _Changeable(Protocol):
    failure: str | None  # what has begun to change it, and has not ended


class Transaction:
    """A context in which to change a cache. After an exception in it, the cache's `failure` is `what`.

    The mark is set on entry, and taken back only at a clean exit, so Ctrl-C cannot slip past it. Do all that
    may be refused before it. Transactions may nest.
    """

    __slots__ = ("cache", "outer", "what")  # every decoding step makes one, and `contextmanager` is slower

    def __init__(self, cache: _Changeable, what: str) -> None:
        self.cache = cache
        self.what = what
        self.outer = cache.failure

    def __enter__(self) -> None:
        self.cache.failure = self.what

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is None:
            self.cache.failure = self.outer


@stored.storable
class Cache:
    """A KV cache for the layers of one stack. It keeps only the keys that a later query may still see.

    `stack.new_cache(rollback)` makes one. Pass it as `cache=` to each layer's call, with the new tokens only.
    After any exception it is as it was before that call, or it refuses further use.

    Args:
        layout: The stack's layers.
        rollback: How many tokens `rollback` must be able to take back.

    Raises:
        ValueError: If the layers are bidirectional or cross layers, or `rollback` is negative.

    >>> import attnspec
    >>> stack = attnspec.compile("local(4)")
    >>> cache = stack.new_cache(rollback=1)
    >>> x = torch.randn(1, 2, 10, 8)
    >>> prompt, token = x[:, :, :9], x[:, :, 9:]
    >>> _ = stack[0](prompt, prompt, prompt, cache=cache)
    >>> out = stack[0](token, token, token, cache=cache)
    >>> torch.allclose(out, stack[0](x, x, x)[:, :, 9:], atol=1e-5)
    True
    >>> cache.rollback(1)
    >>> cache.length
    9
    """

    _KIND = "a stack"  # whose cache it is, as a saved file says
    _drafts: Drafts | None = None  # from a call with `parents` until `keep`
    _step_count = -1  # the tokens that the first layer took in the newest step

    def __init__(self, layout: Layout, rollback: int = 0) -> None:
        if layout.cross:
            raise ValueError("a cross layer needs no cache: keep its k and v, and pass them in every call")
        if not layout.causal:
            raise ValueError("a bidirectional layer cannot use a cache: its earlier tokens see later ones")
        if operator.index(rollback) < 0:
            raise ValueError(f"rollback is {rollback}; expected a number of tokens, 0 or more")
        bits = {layer.number: layer.options.bits for layer in layout}
        for layer in layout:
            owner = layer.model.kv_from
            if owner is not None and bits.get(owner, layer.options.bits) != layer.options.bits:
                raise ValueError(
                    f"layer {layer.number} reads the cached keys of layer {owner}, which are stored once: "
                    "give both the same key_bits and value_bits"
                )
        # How many tokens can be rolled back. A change holds for the tokens that come after it.
        self.depth = operator.index(rollback)
        self.states: dict[int, LayerState] = {}  # by layer number, once the layer holds tokens
        self.failure: str | None = None  # what left it half changed
        self._layers = {layer.number: layer for layer in layout}
        # The layers that must take each step: those that have been called, if only to fail, with their
        # patterns; and those that share their keys, with None until they are called.
        self._in_use: dict[int, Pattern | None] = {}
        self._step_start = 0  # the length before the newest step
        self._register()

    def _register(self) -> None:
        number = next(_numbers)
        _caches[number] = self
        self.handle = torch.tensor([number], device="cpu")
        self.traced = TracedTokens()

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "traced"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def __copy__(self) -> Self:
        """Returns a deep copy. Two caches cannot share pages: each writes over what it no longer needs."""
        return copy.deepcopy(self)

    @property
    def length(self) -> int:
        """Tokens cached for each row, padding included. Within a step, the count before that step."""
        lengths = [self.length_of(number) for number in {**self.states, **self.traced.by_layer()}]
        return min(lengths) if lengths else 0

    def length_of(self, layer: int) -> int:
        """Returns how many tokens the layer of that number has taken so far. Within a step, layers differ."""
        state = self.states.get(layer)
        return (0 if state is None else state.length) + self.traced.by_layer().get(layer, 0)

    @property
    def nbytes(self) -> int:
        """Bytes of the tensors that it holds, spare room included."""
        return sum(state.nbytes for state in self.states.values())

    def reorder(self, indices: Tensor | np.ndarray | Sequence[int]) -> None:
        """Makes row `r` what row `indices[r]` was. Rows may repeat or go, so the batch may change size.

        Raises:
            ValueError: If `indices` is not a vector of the cache's rows.
        """
        rows = self.check_reorder(indices)
        changes = [state.reordered(rows) for state in self.states.values()]
        with Transaction(self, "reorder"):
            for change in changes:
                change()

    def check_reorder(self, indices: Tensor | np.ndarray | Sequence[int]) -> Ints:
        """Returns the indices in numpy, or raises what `reorder` would raise for them."""
        self.check_usable()
        rows = to_numpy(as_tensor(indices))
        if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu":
            raise ValueError(
                f"indices has shape {rows.shape} and dtype {rows.dtype}; expected a list of rows"
            )
        for state in self.states.values():
            if rows.min() < 0 or rows.max() >= state.batch_size:
                raise ValueError(f"got indices {rows.tolist()}; expected rows 0 to {state.batch_size - 1}")
        if any(store.taken for store in self._stores()):  # layers that share keys are within a step
            self._check_step_is_over("cannot reorder")
        return rows.astype(np.int64)

    def reserve(self, tokens: int) -> None:
        """Makes room for that many more tokens in each row, so that their steps need nothing of the host.

        Raises:
            ValueError: If the cache is empty or within a step, or `tokens` is negative or too large.
        """
        self.check_usable()
        self._check_step_is_over("cannot reserve room")
        if not 0 <= operator.index(tokens) <= MAX_TOKENS - self.length:
            raise ValueError(f"cannot reserve {tokens} tokens, only 0 to {MAX_TOKENS - self.length:,}")
        if not self.length:
            raise ValueError(
                "cannot reserve room in an empty cache, which has no sizes: run the prompt first"
            )
        for store in self._stores():
            store.reserve(operator.index(tokens))

    def rollback(self, tokens: int) -> None:
        """Forgets the last `tokens` of every row.

        Raises:
            ValueError: If the cache is within a step, or was not made to go back so far.
        """
        self.check_rollback(tokens)
        with Transaction(self, "rollback"):
            for state in self.states.values():
                state.rollback(operator.index(tokens))

    def check_rollback(self, tokens: int) -> None:
        """Raises what `rollback` would raise for that many tokens."""
        self.check_usable()
        self._check_step_is_over("cannot roll back")
        available = min((state.length - state.min_length for state in self.states.values()), default=0)
        if not 0 <= operator.index(tokens) <= available:
            raise ValueError(
                f"cannot roll back {tokens} tokens, only 0 to {available}: the cache holds {self.length}, "
                f"and new_cache(rollback={self.depth}) reaches {self.depth} back from its greatest length"
            )

    def keep(self, slots: Tensor | np.ndarray | Sequence[Sequence[int]]) -> None:
        """After a call with `parents`, keeps one path of its tokens in each row, as if only those had come.

        `slots` is (batch, count): slots of that call from a root down, and -1 for padding. `length` grows by
        `count`. With a count of 0 nothing is kept, which also undoes a step that an exception cut short.

        Raises:
            ValueError: If the last call had no `parents`, a layer has not had it, or a row is no path.

        >>> import attnspec
        >>> stack = attnspec.compile("local(4)")
        >>> cache, x = stack.new_cache(), torch.arange(4.0).view(1, 1, 4, 1)
        >>> _ = stack[0](x, x, x, cache=cache, parents=[[-1, 0, 0, 2]])
        >>> cache.keep([[0, 2]])
        >>> cache.read(0)[0].flatten()
        tensor([0., 2.])
        """
        paths = self.check_keep(slots)
        assert self._drafts is not None
        count = paths.shape[1]
        drafts = self._drafts.keys if count else {}
        layers = [cast(LayerCache, self.states[number]) for number in drafts]
        changes = [layer.keep(drafts[layer.number], paths, self.depth) for layer in layers]
        with Transaction(self, "keep"):
            for change in filter(None, changes):
                change()
            for store in self._stores():
                store.advance(count, self.depth)
                store.taken = {}
            self._drafts = None
            self._kept(paths)

    def _kept(self, slots: Ints) -> None:
        """Moves any states besides the layers' keys on by the drafts that `keep` has taken."""

    def check_keep(self, slots: Tensor | np.ndarray | Sequence[Sequence[int]]) -> Ints:
        """Returns the slots in numpy, or raises what `keep` would raise for them."""
        self._check_whole()
        if self._drafts is None:
            raise ValueError("there are no drafts to keep: the cache's last call had no tokens with parents")
        if isinstance(slots, Sequence) and len({np.shape(row) for row in slots}) > 1:
            raise ValueError("the rows of slots differ in length: fill up the shorter ones with -1")
        paths = integers("slots", to_numpy(as_tensor(slots)))
        if paths.size and as_tensor(slots).dtype == torch.bool:
            raise ValueError("slots has dtype bool; expected the slots of one path for each row, not a mask")
        self._drafts.check_paths(paths)
        behind = self._in_use.keys() - self._drafts.layers
        if behind and paths.size:
            raise ValueError(
                f"cannot keep drafts that layer {min(behind)} has not had. Go on from there, or keep none"
            )
        return paths

    def read(self, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns copies of a layer's keys and values, and `held`, which says where there is one.

        k and v are (batch, kv_heads, length, size) over all the tokens so far, and `held` is booleans of
        (batch, kv_heads, length). It is false, and k and v are 0, at padding and where a key is gone.

        Raises:
            ValueError: If the cache has no keys of that layer.

        >>> import attnspec
        >>> stack = attnspec.compile("sinks(1) | local(2)")
        >>> cache, x = stack.new_cache(), torch.arange(1.0, 6).view(1, 1, 5, 1)
        >>> _ = stack[0](x, x, x, cache=cache)
        >>> cache.read(0)[0].flatten()
        tensor([1., 0., 0., 4., 5.])
        """
        return editing.read(self._store_of(layer))

    def drop(self, layer: int, unwanted: Tensor | np.ndarray) -> None:
        """Hides some of a layer's keys from all later queries, and frees their memory.

        `unwanted` is booleans of (batch, kv_heads, length). The other keys keep their positions. Layers that
        share keys through `kv_from` all lose them, and a rollback brings none back.

        Raises:
            ValueError: If `unwanted` has another shape or dtype, if `top` still needs such a key for its
                block's mean, or as `read` does.

        >>> import attnspec
        >>> stack = attnspec.compile("global")
        >>> cache, x = stack.new_cache(), torch.randn(1, 2, 3, 8)
        >>> _ = stack[0](x, x, x, cache=cache)
        >>> cache.drop(0, torch.tensor([[[True, False, False], [False, True, False]]]))
        >>> cache.read(0)[2].tolist()
        [[[False, True, True], [True, False, True]]]
        """
        store = self._store_of(layer)
        if unwanted is None:
            raise ValueError("unwanted is None; expected booleans of (batch, kv_heads, length)")
        unwanted = as_tensor(unwanted)
        shape = store.batch_size, store.contents.tables.heads.shape[1], store.length
        if unwanted.dtype != torch.bool or unwanted.shape != shape:
            raise ValueError(
                f"unwanted has shape {tuple(unwanted.shape)} and dtype {unwanted.dtype}; expected booleans "
                f"of (batch, kv_heads, length) = {shape}"
            )
        change = editing.without(store, to_numpy(unwanted))
        with Transaction(self, "drop"):
            change()

    def _store_of(self, layer: int) -> BlockTable:
        """Returns the block table of the layer with that number, or raises if it cannot be read now."""
        self.check_usable()
        state = self.states.get(operator.index(layer))
        if not isinstance(state, LayerCache):
            with_keys = sorted(n for n, other in self.states.items() if isinstance(other, LayerCache))
            raise ValueError(f"the cache has no keys of layer {layer}; the layers with keys are {with_keys}")
        if state.store.taken:
            self._check_step_is_over(f"layer {layer} shares keys that are not stored yet")
        return state.store

    def save(self, path: files.FilePath) -> None:
        """Writes the cache to one safetensors file, for `load_cache`. If that fails, an older file stays.

        Raises:
            ValueError: If the cache is within a step.
            OSError: If the file cannot be written.
        """
        files.write(path, self._KIND, self.describe())

    def load(self, path: files.FilePath, device: files.Device) -> Self:
        """Fills a new cache from a file that `save` wrote, and returns it. Users call `load_cache`."""
        return files.read(path, self._KIND, device, self.restore)

    def describe(self) -> dict[str, Any]:
        """Returns the cache as the data of a file. Its keys are copied only as that is written."""
        self.check_usable()
        self._check_step_is_over("cannot save the cache")
        states = sorted(self.states.items())
        layers = {number: state for number, state in states if isinstance(state, LayerCache)}
        return {
            "patterns": {number: str(Layout((layer,))) for number, layer in self._layers.items()},
            "rollback": self.depth,
            "batch_inputs": {number: state.batch_inputs for number, state in layers.items()},
            "stores": map(saving.describe, dict.fromkeys(state.store for state in layers.values())),
            "histories": {number: state.describe() for number, state in states if isinstance(state, History)},
        }

    def restore(self, saved: Mapping[str, Any]) -> Self:
        """Fills a new cache from the data that `describe` gave, and returns it."""
        patterns = {number: pattern_of(text, number) for number, text in saved["patterns"].items()}
        if patterns.keys() != self._layers.keys():
            raise ValueError(f"the file has a cache of {len(patterns)} layers; expected {len(self._layers)}")
        for number, layer in self._layers.items():
            if patterns[number].layer != layer:
                raise ValueError(
                    f"the file has a cache of another pattern: its layer {number} is "
                    f"`{patterns[number].text}`, and not `{Layout((layer,))}`"
                )
        self.depth = operator.index(saved["rollback"])
        self.states = {number: History.restore(history) for number, history in saved["histories"].items()}
        for of_store in saved["stores"]:
            sharers = self._sharers(self._layers[next(iter(of_store["query_heads"]))])
            store = saving.restore(of_store, sharers)
            for number in store.heads:
                self.states[number] = LayerCache(patterns[number], saved["batch_inputs"][number], store)
                self._in_use[number] = patterns[number]
        lengths = {state.length for state in self.states.values()}
        files.require(len(lengths) <= 1 and self.depth >= 0, "its layers are out of step")
        return self

    def check_usable(self) -> None:
        """Raises ValueError if a `Transaction` has failed, or drafts await `keep`."""
        self._check_whole()
        if self._drafts is not None:
            raise ValueError(KEEP_FIRST)

    def _check_whole(self) -> None:
        self.traced.settle()
        if self.failure is not None:
            raise ValueError(
                f"an exception in {self.failure} left this cache half changed: start a new cache"
            )

    def replace_layer(self, layer: Layer) -> None:
        """Expects another pattern under that layer's number. It has no effect once the layer holds tokens."""
        if layer.number not in self.states:
            self._layers[layer.number] = layer

    def admit(self, pattern: Pattern) -> None:
        """Checks that the layer is of this cache's stack, and notes that every step must now include it.

        Call it before anything else in the layer's call can fail, or that failure would go unnoticed.
        """
        if self.failure not in (None, MODEL_CALL):
            self._check_whole()
        layer = pattern.layer
        if self._in_use.get(layer.number) is pattern or not layer.attends:
            return
        if self._layers.get(layer.number) != layer:
            raise ValueError(f"this cache is from another stack: it has no layer {layer.number} `{layer}`")
        for sharer in self._sharers(layer):
            self._in_use.setdefault(sharer.number, None)
        self._in_use[layer.number] = pattern

    def attend(self, call: Call, uncached: Callable[[Call], Results]) -> Results:
        """Returns the results of an admitted layer's call, and caches its tokens.

        `uncached` gives the results of a call that no token came before.
        """
        number = call.pattern.layer.number
        count = call.q.shape[2]
        check_call(call)
        state = cast("LayerCache | None", self.states.get(number))
        if state is None and (equal := self._equal_store(call.pattern, call.q, call.v, call.batch)):
            results = uncached(call)
            self._store_like(equal, call.pattern, call.k, call.v)
            return results
        if state is None:
            state = LayerCache(call.pattern, call.batch_inputs, self._store_for(call))
        drafts = self._drafts
        if drafts is None and call.batch.parents is not None:
            self._check_step_is_over(f"layer {number} cannot take drafts")
            drafts = Drafts(call)
        if drafts is None:
            self._check_in_step(number, state.length, count)
        else:
            drafts.check(call)
        results, write_keys = state.attend(call, uncached, self.depth, drafts)
        if not call.q.numel():
            return results
        with Transaction(self, f"a call of layer {number}"):
            if write_keys is not None:
                write_keys()
            state.advance(count if drafts is None else 0, self.depth)
            tables = state.store.contents.tables
            if number not in self.states and len(state.store.heads) == 1 and not tables.values_in_keys:
                # A mark for `_equal_store`, which goes with these tables.
                tables.derived[first_call_key(call.pattern, call.q, call.v, call.batch, self.depth)] = True
            self.states[number] = state
            if drafts is not None:
                drafts.layers.add(number)
                self._drafts = drafts
            return results

    def repeat(
        self, pattern: Pattern, signature: Hashable, q: Tensor, k: Tensor, v: Tensor, keywords: Keywords
    ) -> Tensor | None:
        """Returns the output of `attend`, or None unless a call of that signature has shown the way."""
        self.admit(pattern)
        number = pattern.layer.number
        state = self.states.get(number)
        if self._drafts is not None:
            return None
        if not isinstance(state, LayerCache):
            attend = plans.repeats.get(signature)
            equal = attend and self._equal_store(pattern, q, v, NO_ARRAYS)
            if not (attend and equal):
                return None
            out = attend(q, k, v)
            self._store_like(equal, pattern, k, v)
            return out
        store = state.store
        step = store.contents.tables.derived.get(signature)
        if step is None or not store.has_room(count := q.shape[2]):
            return None
        self._check_in_step(number, store.length, count)
        attend, copies = step
        if copies:
            for copied, table in zip(copies, tables_of(keywords), strict=True):
                copied.copy_(table)
        out = attend(q, k, v)
        with Transaction(self, f"a call of layer {number}"):
            store.advance(count, self.depth)
        return out

    def _equal_store(self, pattern: Pattern, q: Tensor, v: Tensor, batch: PreparedBatch) -> BlockTable | None:
        """Returns the block table of an equal layer that has had just such a first call, if there is one."""
        key = first_call_key(pattern, q, v, batch, self.depth)
        if key is None or self._drafts is not None or len(self._sharers(pattern.layer)) > 1:
            return None
        stores = (state.store for state in self.states.values() if isinstance(state, LayerCache))
        return next((x for x in stores if key in x.contents.tables.derived and x.length == q.shape[2]), None)

    def _store_like(self, equal: BlockTable, pattern: Pattern, k: Tensor, v: Tensor) -> None:
        """Caches a layer's first tokens as they lie in that block table."""
        number = pattern.layer.number
        self._check_in_step(number, 0, equal.length)
        self.states[number] = LayerCache(pattern, (), equal.for_equal_layer(number, k.detach(), v.detach()))

    def _sharers(self, layer: Layer) -> list[Layer]:
        """Returns the layers that have the same keys through `kv_from`, this one included."""
        owner = self._layers.get(cast(int, layer.model.kv_from), layer).number
        return [x for x in self._layers.values() if x.number == owner or x.model.kv_from == owner]

    def _stores(self) -> set[BlockTable]:
        return {state.store for state in self.states.values() if isinstance(state, LayerCache)}

    def _store_for(self, call: Call) -> BlockTable:
        """Returns the block table that the call's layer shares with another, or else a new one."""
        layer = call.pattern.layer
        for store in self._stores():
            if layer.number in store.heads:
                return store
        readers = []
        for sharer in self._sharers(layer):
            heads = call.q.shape[1]  # unless its file gives this sharer a number of its own
            if sharer.model.heads not in (None, layer.model.heads):
                heads = cast(int, sharer.model.heads)
            readers.append((sharer, heads))
        return BlockTable(readers, call.k, call.v)

    def _lengths(self) -> dict[int, int]:
        """Returns the length of each layer in use, by its number."""
        return {number: self.states[number].length if number in self.states else 0 for number in self._in_use}

    def _check_in_step(self, number: int, start: int, count: int) -> None:
        """Raises unless the layer's tokens begin a new step after a whole one, or lie within the newest.

        A step that failed and is done again would otherwise give its tokens to the first layers twice.
        """
        if start == self._step_start and count == self._step_count:  # as an earlier layer's, which passed
            return
        end = max(self._lengths().values())
        if start == end:
            self._check_step_is_over(f"layer {number} cannot take more tokens")
            self._step_start = start
            self._step_count = count
        elif start < self._step_start or start + count > end:
            raise ValueError(
                f"layer {number} got tokens {start} to {start + count}, but the last step brought "
                f"{self._step_start} to {end}. Each layer must take a step before the next one starts; "
                "if an exception cut one short, start a new cache"
            )

    def _check_step_is_over(self, refusal: str) -> None:
        """Raises, beginning with `refusal`, unless all the layers in use have the same length."""
        lengths = self._lengths()
        end = max(lengths.values(), default=0)
        behind = [number for number, length in lengths.items() if length < end]
        if behind:
            raise ValueError(
                f"{refusal}: layer {min(behind)} has not taken the last step, as happens after an "
                "exception. Go on from that layer, or start a new cache"
            )
