"""Laws: other ways to the same output. Each returns what its way gives, or None if it does not apply."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnspec import module
from attnspec.analysis.sequence import has_row_per_query, table_uses
from attnspec.compiler import ir
from attnspec.compiler.inputs import slot_axes
from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Layer, Layout
from attnspec.testing.case import inputs_at, token_axes
from attnspec.testing.checks.subject import CallArguments, Subject

_DOCUMENTS_TRIED = 3
_ROLLBACK = 3


def alone(subject: Subject, call: CallArguments, out: Tensor) -> Tensor | None:
    """Some documents, each in a call of its own. One that cannot move stays, with all else as padding."""
    case, layer = call.case, call.layer
    moves = can_move(call)
    # Someone's function is given masks only in the form in which the case has them.
    takes_masks = subject.is_backend or (
        case.padding and not call.is_apart and (layer.causal or not case.queries)
    )
    if not (case.padding or case.documents or case.has_own_queries) or not (moves or takes_masks):
        return None
    again, pairs, tables = out.clone(), [], _tables_by_query(call, only_if_needed=True)
    for row, queries, keys in case.pairs(layer):
        surplus = 0 if layer.cross and len(keys) else max(len(queries) - len(keys), 0)
        if layer.causal or not len(keys):
            again[row][:, queries[:surplus]] = 0
        pairs += [(row, queries[surplus:], keys)] * (len(queries) > surplus)
    for at in np.random.default_rng(case.seed).permutation(len(pairs))[:_DOCUMENTS_TRIED]:
        row, queries, keys = pairs[at]
        if moves:
            part = call.at(slice(row, row + 1), keys, queries).only()
            own_rows = {name: table[row, None][:, :, queries] for name, table in tables.items()}
            again[row][:, queries] = subject.run(part.with_arrays(inputs=part.arrays["inputs"] | own_rows))[0]
        else:
            real, own = (np.zeros((case.batch, size), bool) for size in (case.length, case.query_count))
            real[row, keys] = own[row, queries] = True
            again[row][:, queries] = subject.run(call.only(attention_mask=real, query_mask=own))[row][
                :, queries
            ]
    return again


def other_future(subject: Subject, call: CallArguments, out: Tensor) -> Tensor | None:
    """The same start, with other tensors after it, and other entries for those tokens in each input."""
    case, layer = call.case, call.layer
    if not layer.causal or layer.looks_ahead or call.is_apart or case.query_count < 2:
        return None
    kept = int(np.random.default_rng(case.seed).integers(1, case.query_count))
    cut = case.first_query + kept
    q, k, v = call.q.clone(), call.k.clone(), call.v.clone()
    for tensor, start in ((q, kept), (k, cut), (v, cut)):
        tensor[:, :, start:] = 1 - 2 * tensor[:, :, start:]
    inputs = {name: array.copy() for name, array in call.arrays["inputs"].items()}
    for name, axes in layer.input_axes.items():
        for axis in token_axes(axes):
            later = np.moveaxis(inputs[name], axis, 0)[cut - case.length :]
            later[:] = later[::-1].copy()
    try:
        again = subject.run(replace(call, q=q, k=k, v=v, arrays={**call.arrays, "inputs": inputs}))
    except PatternError:  # as when the moved inputs divide by zero
        return None
    return torch.cat([again[:, :, :kept], out[:, :, kept:]], dim=2)


def cached(subject: Subject, call: CallArguments, out: Tensor) -> Tensor | None:
    """Chunks through a cache, with batch rows reordered, and wrong guesses rolled back, on the way."""
    case, layer = call.case, call.layer
    is_plain = not (case.queries or case.documents or call.is_apart)
    if not (subject.is_backend and layer.causal and is_plain) or layer.looks_ahead:
        return None
    stack = module.compile(Layout((layer,)), backend=subject.name)
    cache = stack.new_cache(rollback=_ROLLBACK)
    rng = np.random.default_rng(case.seed)
    source = np.arange(case.batch)  # the call's row that each row of the cache continues
    # Beside padding, only a table that is read by slot may come in parts.
    tables = _tables_by_query(call, only_if_needed=bool(case.padding))

    def feed(start: int, stop: int, sign: int = 1) -> Tensor:
        part = call.at(source, slice(start, stop), slice(start, stop))
        # Other inputs come whole: for the tokens so far, or for all that will come.
        so_far = slice(stop if case.seed % 2 else None)
        inputs = inputs_at(layer, call.arrays["inputs"], case.length, source, so_far)
        inputs |= {name: x for name, x in part.arrays["inputs"].items() if call.is_per_token(name)}
        if start and (start + case.seed) % 3:  # most later calls bring only their own rows of a table
            inputs |= {name: table[source, :, start:stop] for name, table in tables.items()}
        part = replace(part.with_arrays(inputs=inputs), k=sign * part.k, v=sign * part.v)
        with torch.no_grad():
            return stack[0](*subject.tensors(part), cache=cache, **subject.keywords(part)).cpu()

    again = out.clone()
    cuts = _cuts(case.length, 2 if subject.is_interpreted else 5, rng)
    for step, (start, stop) in enumerate(pairwise(cuts)):
        if step % 2 and case.batch > 1 and _rows_can_move(layer):
            # A rotation at first, and near the end beams that die and fork.
            beams = (
                np.roll(np.arange(case.batch), 1) if step < 5 else rng.integers(case.batch, size=case.batch)
            )
            cache.reorder(torch.as_tensor(beams, device=subject.device))
            source = source[beams]
        if step % 3 == 2:
            guessed = min(int(rng.integers(1, _ROLLBACK + 1)), case.length - start)
            feed(start, start + guessed, sign=-1)
            cache.rollback(guessed)
        again[source, :, start:stop] = feed(start, stop)
    return again


def _tables_by_query(call: CallArguments, only_if_needed: bool) -> dict[str, Any]:
    """Those that can be laid out so. One that is read by position need not be, to move with its document."""
    found, case = {}, call.case
    for name, uses in table_uses([call.layer]).items():
        table, by_slot = call.arrays["inputs"][name], uses[0].by_slot
        is_needed = by_slot or table.shape[-2] == case.query_count != case.length
        if has_row_per_query(uses) and _read_alike(uses) and (is_needed or not only_if_needed):
            found[name] = case.rows_of_queries(call.layer, table, by_slot)
    return found


def _read_alike(uses: list[ir.Links]) -> bool:
    return len({use.by_slot for use in uses}) == 1


def _rows_can_move(layer: Layer) -> bool:
    """Whether `b` only picks from axes that nothing else reads, so that a row can take its entries along."""

    def reads_row(node: ir.Node | None) -> bool:
        bare = ir.ROW if isinstance(node, ir.Element) else None
        return node == ir.ROW or any(x != bare and reads_row(x) for x in (ir.children(node) if node else ()))

    is_mixed = any(names > {"b"} for axes in layer.input_axes.values() for names in axes)
    return not (is_mixed or reads_row(layer.pattern) or reads_row(layer.options.score))


def can_move(call: CallArguments) -> bool:
    """Whether a document can take its entries of each input along to other slots, in another row."""
    all_axes = call.layer.input_axes.values()
    # Then an entry is one document's by its key and may be another's by its query.
    is_shared = call.layer.cross and call.q.shape[2] == call.k.shape[2]
    if is_shared and any(names >= {"i", "j"} for axes in all_axes for names in axes):
        return False
    if not all(map(_read_alike, table_uses([call.layer]).values())):
        return False
    return _rows_can_move(call.layer) and all(slot_axes(axes) == token_axes(axes) for axes in all_axes)


def _cuts(length: int, count: int, rng: np.random.Generator) -> list[int]:
    """Chunks of any size, and then single steps."""
    steps = range(max(length - count, 0), length + 1)
    return sorted({0, *rng.integers(length, size=count - 1).tolist(), *steps})


class Law(NamedTuple):
    broken: str
    other_way: Callable[[Subject, CallArguments, Tensor], Tensor | None]


LAWS = {
    "alone": Law("a document alone differs from padded or packed", alone),
    "future": Law("the output depends on later tokens", other_future),
    "cache": Law("decoding with a cache differs from one pass", cached),
}
