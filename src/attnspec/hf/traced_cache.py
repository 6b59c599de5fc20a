"""The cache of a call that `torch.compile` traces. A graph cannot change Python objects such as ours.

If the caller passed no cache, the layers get a `TracedCache`, the step records their keys, and the call
returns a `DeferredCache`, which stores them when it is first used. So a cache that nobody wants costs little.

If the caller passed one, three ops do on it what a call that is not compiled would: `begin_step` makes the
real step, `attend_in_step` runs a layer by it, and `end_step` ends the cache's call. The graph never sees the
cache's length as a number, so it serves for all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from attnspec import stored
from attnspec.hf import documents, generation
from attnspec.hf.attention import LayerCall, Step
from attnspec.hf.context import Arguments, anchored, current_step
from attnspec.hf.kv_cache import PatternCache, count_tokens
from attnspec.runtime.batch import NO_ARRAYS
from attnspec.runtime.call import empty_results
from attnspec.runtime.tracing import TracedTokens, outside_graph

if TYPE_CHECKING:
    from attnspec.hf.patterns import BodyPatterns


class TracedCache(DynamicCache):
    """What the layers get within a compiled graph. It holds the model's own states, and only counts keys."""

    def __init__(self, config: PreTrainedConfig, depth: int, own_layers: Collection[int]) -> None:
        stock = DynamicCache(config=config).layers if own_layers else []
        self.own = {number: stock[number] for number in own_layers}
        Cache.__init__(self, layers=[self.own[n] if n in self.own else DynamicLayer() for n in range(depth)])

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        """Counts the new keys and returns them. The step records them for the `DeferredCache`."""
        if layer_idx < len(self.layers):
            count_tokens(self.layers[layer_idx], keys)
        step = current_step()
        assert isinstance(step, Step)
        step.to_cache = keys, values
        return keys, values


@stored.storable
class DeferredCache(PatternCache):
    """What a compiled call returns. When it is first used, it becomes the cache that `fill()` makes."""

    def __init__(self, fill: Callable[[], PatternCache]) -> None:
        self._fill = fill
        self.has_kept_padding = False
        self.traced = TracedTokens()
        self.make_anchor()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_fill" not in vars(self) or torch.compiler.is_compiling():
            raise AttributeError(name)
        self.__dict__ = vars(outside_graph(self._fill)) | vars(self)
        del self._fill
        self.stores[0].traced = self.traced
        return getattr(self, name)

    def __getstate__(self) -> dict[str, Any]:
        _ = self.stores  # this fills it: a recorded call is no stored format
        return super().__getstate__()


def with_deferred_cache(traced: Cache, fill: Callable[[], PatternCache], output: Any) -> Any:
    """Returns a body's output with a `DeferredCache` for the `TracedCache` that `traced` is or holds."""
    cache = DeferredCache(fill)
    if isinstance(traced, EncoderDecoderCache):
        traced.self_attention_cache = cache
        return output
    return _replacing(TracedCache, cache, output)


# Each op counts as writing to the cache's `turn`, so a compiler neither drops nor reorders it.
_SCHEMAS = {
    "begin_step": "(Tensor cache, Tensor(a!) turn, Tensor body, Tensor tokens, str names, Tensor[] arrays, "
    "bool is_generating) -> Tensor",
    "attend_in_step": "(Tensor cache, Tensor(a!) turn, int layer, Tensor q, Tensor k, Tensor v, "
    "float? scale, float? softcap, Tensor? sink_logits) -> Tensor",
    "end_step": "(Tensor cache, Tensor(a!) turn, Tensor[] needed) -> ()",
}
for _name, _schema in _SCHEMAS.items():
    torch.library.define(f"attnspec::{_name}", _schema, tags=torch.Tag.cudagraph_unsafe)

_INPUT = "input:"  # before an input's name, among those of the arrays


class TracedStep(Step):
    """Stands in a graph for the step that `begin_step` makes as it runs."""

    def __init__(self, body: BodyPatterns, cache: PatternCache, count: int, arguments: Arguments) -> None:
        super().__init__(body.stacks, None, True, 0, count, None, NO_ARRAYS, {}, frozenset(arguments), ())
        self.cache = cache

    def attend(self, call: LayerCall) -> Tensor:
        scoring = call.scoring
        return torch.ops.attnspec.attend_in_step(
            *(self.cache.anchor, self.cache.turn, call.number, call.q, call.k, call.v),
            *(scoring["scale"], scoring["softcap"], scoring["sink_logits"]),
        )


class _LengthOnly(DynamicCache):
    """What the layers get in place of the caller's cache. Its length is a tensor, as a static cache's is."""

    def __init__(self, length: Tensor) -> None:
        Cache.__init__(self, layers=[])
        self.length = length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> Any:
        return self.length

    def get_mask_sizes(self, query_length: int, *_: Any, **__: Any) -> tuple[Any, int]:
        return self.length + query_length, 0


def begin_traced_step(
    body: BodyPatterns, cache: PatternCache, arguments: Arguments, tokens: Tensor
) -> tuple[TracedStep, Cache, list[Tensor]]:
    """Returns a traced call's step, what stands for its cache, and the tensors that the step needs.

    Our keywords leave the arguments.
    """
    inputs = arguments.pop("attnspec_inputs", None)
    arrays = {name: arguments.get(name) for name in ("attention_mask", *documents.MARKERS)}
    arrays |= {_INPUT + name: x for name, x in dict(inputs or {}).items()}
    tensors = {name: torch.as_tensor(x) for name, x in arrays.items() if x is not None}
    arguments.pop("document_ids", None)
    is_generating = isinstance(inputs, generation.WholeInputs)
    length = torch.ops.attnspec.begin_step(
        cache.anchor,
        cache.turn,
        body.anchor,
        tokens,
        " ".join(tensors),
        list(tensors.values()),
        is_generating,
    )
    cache.traced.add([layer.number for layer in body.layout if layer.attends], tokens.shape[1])
    step = TracedStep(body, cache, tokens.shape[1], arguments)
    return step, _LengthOnly(length), [x for name, x in tensors.items() if name.startswith(_INPUT)]


def with_callers_cache(cache: PatternCache, output: Any) -> Any:
    """Returns a model's output with the real cache where tracing had put a `_LengthOnly` stand-in."""
    return _replacing(_LengthOnly, cache, output)


def _replacing(stand_in: type, cache: Cache, output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(cache if isinstance(x, stand_in) else x for x in output)
    return type(output)(**{name: cache if isinstance(x, stand_in) else x for name, x in output.items()})


@torch.library.impl("attnspec::begin_step", "default")
def _begin_step(
    anchor: Tensor,
    turn: Tensor,
    body_anchor: Tensor,
    tokens: Tensor,
    names: str,
    arrays: list[Tensor],
    is_generating: bool,
) -> Tensor:
    """Begins a compiled step on the real cache, and returns how many tokens it held before the step."""
    body = anchored(body_anchor)
    cache = body.adopt(anchored(anchor))
    arguments: Arguments = dict(zip(names.split(), arrays, strict=True))
    inputs = {name.removeprefix(_INPUT): x for name, x in arguments.items() if name.startswith(_INPUT)}
    arguments["attnspec_inputs"] = generation.WholeInputs(inputs) if is_generating else inputs
    cache.running = body.make_step(arguments, cache, tokens)
    return torch.tensor(cache.running.start, device=tokens.device)


@torch.library.impl("attnspec::attend_in_step", "default")
def _attend_in_step(
    anchor: Tensor, turn: Tensor, layer: int, q: Tensor, k: Tensor, v: Tensor, *scoring: Any
) -> Tensor:
    keywords = dict(zip(("scale", "softcap", "sink_logits"), scoring, strict=True))
    return anchored(anchor).running.attend(LayerCall(layer, q, k, v, keywords)).contiguous()


@torch.library.impl("attnspec::end_step", "default")
def _end_step(anchor: Tensor, turn: Tensor, needed: list[Tensor]) -> None:
    """Runs the op. It takes the call's result and inputs, to come after the one and keep the others alive."""
    cache = anchored(anchor)
    cache.running = None
    cache.failure = None


torch.library.register_fake(
    "attnspec::begin_step", lambda *values: values[3].new_empty((), dtype=torch.int64)
)
torch.library.register_fake(
    "attnspec::attend_in_step", lambda *values: empty_results(values[3], values[5])[0]
)
torch.library.register_fake("attnspec::end_step", lambda *values: None)
