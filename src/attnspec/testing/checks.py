"""`check_case`: every check of one subject (a backend, or a user's function) on one `Case`.

"values" and "gradients" compare numbers with the reference, in `comparison.py`. The others are here:

- "mask" finds which keys the subject really sees, since a tolerance can miss one wrong key among thousands.
  With q = 0 all weights are equal, so the output is the mean of the values seen. Up to 256 keys, V is
  one-hot, and the output is the mask. Past that V holds each key's digits, one-hot in base 64, and the output
  counts the keys seen by digit. One or two wrong keys always change a count. Keys are numbered in a random
  order, so more than two have no way to line up and cancel.
- The **laws**, "alone", "future", "cache", "paged" and "weights", are other ways to the same output. They
  compare the subject with itself, so they also find faults in what it shares with the reference, such as
  positions. A tree is held to its paths alone, and goes through a cache as drafts.

A case with `low_scores` compares numbers a second time, with q = 0 and 1e9 taken from every score, as under
an additive mask that covers whole rows. The softmax must not change, though one float32 can no longer hold
the log-sum-exp. The usual tolerance of so large a score would pass anything, so that of the score 0 is used.

`case.py` defines slots, and queries that are apart.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec import module
from attnspec.analysis.sequence import has_row_per_query, table_uses
from attnspec.compiler import ir
from attnspec.compiler.batch import Bools, Ints
from attnspec.compiler.inputs import slot_axes
from attnspec.compiler.layout import Layer, Layout, Options
from attnspec.compiler.plan.intervals import spread
from attnspec.dsl import as_layer
from attnspec.paging import paged
from attnspec.runtime.call import draw_seed
from attnspec.testing import tolerance
from attnspec.testing.case import Case, DocumentSlots, Inputs, inputs_at, needs_equal_lengths, token_axes
from attnspec.testing.comparison import (
    Difference,
    Expected,
    check_numbers,
    mask_difference,
    require_close,
    require_like,
)
from attnspec.testing.subject import SampleCall, Subject

CHECKS = ("mask", "values", "gradients", "alone", "future", "cache", "paged", "weights")

_ONE_HOT_KEYS = 256
_DIGIT_BITS = 6
_BASE = 2**_DIGIT_BITS
_TINY = 2.0**-40  # a power of two, so that scaling q by it changes no choice of `top`
_LOW_SCORE = ir.Arith("-", ir.PRODUCT, ir.Decimal(1e9))
_DOCUMENTS_TRIED = 3
_ROLLBACK = 3
_PAGE_SIZES = (1, 3, 16, 24, 256)


def check_case(
    subject: Subject | str | Callable[..., Tensor],
    layer: Layer | str,
    case: Case,
    *,
    checks: Collection[str] = CHECKS,
    device: torch.device | str | None = None,
) -> set[str]:
    """Holds a backend or an attention function to the reference, on one case.

    Args:
        subject: A backend's name, or a function as for `check_attention`.
        layer: One layer, or its text.
        case: The call's shapes, padding and documents.
        checks: Some of "mask", "values", "gradients", "alone", "future", "cache", "paged" and "weights".
        device: Where the subject's tensors lie. The default is the CPU, or for compiled Triton the GPU.

    Returns:
        The checks that applied to the case and passed. Only "mask" counts if the score is NaN, or is so
        ill-conditioned that any output would pass.

    Raises:
        Difference: If a check fails. It is an AssertionError.
        ValueError: If a check is unknown, or the case has `low_scores` with dropout or for a function.

    >>> sorted(check_case("blocksparse", "local(3)", Case(8), checks=["mask", "values"]))
    ['mask', 'values']
    """
    if unknown := set(checks) - set(CHECKS):
        raise ValueError(f"got checks {sorted(unknown)}; expected some of {list(CHECKS)}")
    subject = Subject.of(subject, device)
    if case.low_scores and (case.dropout_p or not subject.is_backend):
        raise ValueError("a case with low_scores is for a backend, and takes no dropout")
    layer = as_layer(layer)
    case = case.for_layer(layer)
    gradients = "gradients" in checks
    passed = set()
    with _isolated(subject.device):
        _seed(subject.device, case.seed)
        # The layer will draw the same seed, from the same state of the generator.
        dropout_seed = int(draw_seed(subject.device)) if case.dropout_p else 0
        expected = _expected(layer, case, gradients, subject.is_backend, dropout_seed)
        if "mask" in checks and _check_mask(subject, expected):
            passed.add("mask")
        if set(checks) <= {"mask"}:
            return passed
        _seed(subject.device, case.seed)
        out = check_numbers(subject, expected)
        passed |= {"values", "gradients"} if gradients else {"values"}
        for name, (other_way, if_broken) in _LAWS.items():
            if name not in checks or case.dropout_p:
                continue
            other_out = other_way(subject, expected.call, out)
            if other_out is not None:
                got, wanted = (x[:, :, expected.rows].double() for x in (other_out, out))
                allowed = tolerance.LAW_FACTOR * expected.tolerances["out"]
                require_close(name, if_broken, got, wanted, allowed, expected.queries)
                passed.add(name)
        if case.low_scores:
            _check_low_scores(subject, expected.call, gradients)
        return passed if expected.is_well_conditioned else passed & {"mask"}


@lru_cache(maxsize=1)  # backends take a case in turn, and so share the reference's work
def _expected(layer: Layer, case: Case, gradients: bool, is_backend: bool, dropout_seed: int) -> Expected:
    call = SampleCall.of(layer, case, is_backend=is_backend)
    return Expected(call, gradients=gradients, lse=is_backend, dropout_seed=dropout_seed)


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Turns gradients on and autocast off, whatever the caller's modes, and restores its generators after."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def _seed(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


class _LowScoring(Subject):
    """A backend that is given `_LOW_SCORE` as each layer's score. It returns no log-sum-exp, which moves."""

    def attend(self, layer: Layer, tensors: list[Tensor], **keywords: Any) -> tuple[Tensor, None]:
        low_layer = replace(layer, options=Options(score=_LOW_SCORE))
        return super().attend(low_layer, tensors, **keywords)[0], None


def _check_low_scores(backend: Subject, call: SampleCall, gradients: bool) -> None:
    """Raises `Difference` unless scores that are all -1e9 give what scores that are all 0 give."""
    zero_q = replace(call.without_options(), q=torch.zeros_like(call.q))
    check_numbers(_LowScoring(backend.name, backend.device), Expected(zero_q, gradients=gradients, lse=False))


def _check_mask(subject: Subject, expected: Expected) -> bool:
    """Raises `Difference` for a key that is wrongly seen or missed. Returns False if it cannot tell."""
    call = _with_equal_weights(subject, expected.call)
    if call is None:
        return False
    zero_q = replace(call, q=torch.zeros_like(call.q))
    if not call.layer.tops:
        _probe_mask(subject, zero_q, expected)
        return True
    # With q = 0 all the products of `top` tie. A tiny q also gives equal weights, and chooses as q does.
    tied = Expected(zero_q, gradients=False)
    _probe_mask(subject, zero_q, tied)
    if call.q.dtype == torch.float16:  # it has no such small numbers
        if not subject.is_backend:
            return True
        call = replace(call, q=call.q.float(), k=call.k.float())
    tiny_q = replace(call, q=call.q * _TINY)
    _probe_mask(subject, tiny_q, expected)
    if subject.is_backend and call.layer.causal:  # whole blocks of one key have equal means, and must tie
        _probe_mask(subject, replace(tiny_q, k=call.k[:, :, :1].expand_as(call.k).contiguous()), tied)
    return True


def _with_equal_weights(subject: Subject, call: SampleCall) -> SampleCall | None:
    """Returns a call whose weights are equal when q is zero, or None if a user's function has none."""
    if subject.is_backend:
        return call.without_options()
    options = call.layer.options
    if options.alibi or options.score is not None or options.value_bits:  # the last would round a one-hot V
        return None
    return call if call.sink_logits is None else replace(call, sink_logits=call.sink_logits - 1e4)


def _probe_mask(subject: Subject, call: SampleCall, expected: Expected) -> None:
    """Raises `Difference` unless the subject sees the expected keys, in a call whose weights are equal."""
    case = call.case
    if case.length > _ONE_HOT_KEYS and subject.is_backend:  # counts need more bits than half precision has
        call = replace(call, q=call.q.float(), k=call.k.float())
    codes = _key_codes(case.length)
    means = _mean_codes(subject, call, codes, expected)
    for head in range(case.heads):
        seen = torch.from_numpy(expected.seen(head)).float()
        counts = seen @ codes
        error = means[:, head] * seen.sum(-1, keepdim=True).clamp(min=1) - counts
        is_wrong = ~(error.abs() <= tolerance.allowed_count_errors(counts, call.q.dtype)).all(-1)
        if is_wrong.any():
            row, query = is_wrong.nonzero()[0].tolist()
            raise _locate_wrong_key(subject, call, expected, row, head, query)


def _key_codes(length: int) -> Tensor:
    """Returns a vector of zeros and ones for each key: one-hot, or its one-hot digits side by side."""
    if length <= _ONE_HOT_KEYS:
        return torch.eye(length, dtype=torch.float32, device="cpu")
    numbers = np.random.default_rng(length).permutation(length)
    places = 1 << np.arange(0, (length - 1).bit_length(), _DIGIT_BITS)
    digits = numbers[:, None] // places % _BASE
    return torch.from_numpy((digits[:, :, None] == np.arange(_BASE)).reshape(length, -1)).float()


def _mean_codes(subject: Subject, call: SampleCall, codes: Tensor, expected: Expected) -> Tensor:
    """Returns the output on the expected rows when V is `codes`, from as many calls as their width takes."""
    width = call.case.value_dim
    if subject.is_backend:  # few distinct sizes, since a GPU compiles a kernel for each
        power_of_two = 1 << (codes.shape[1] - 1).bit_length()
        width = min(max(power_of_two, _BASE), _ONE_HOT_KEYS)
    parts = []
    for columns in codes.split(width, dim=1):
        v = torch.nn.functional.pad(columns, (0, width - columns.shape[1])).to(call.q.dtype)
        out = subject.run(replace(call, v=v.expand(*call.k.shape[:3], -1).contiguous()))
        require_like("the output", out, (*call.q.shape[:3], width), call.q.dtype)
        parts.append(out[:, :, expected.rows, : columns.shape[1]].float())
    return torch.cat(parts, dim=3)


def _locate_wrong_key(
    subject: Subject, call: SampleCall, expected: Expected, row: int, head: int, query: int
) -> Difference:
    """Returns a `Difference` that names a wrong pair. It reads the weights one-hot, a page of keys a time."""
    slots = torch.arange(call.case.length, device="cpu")
    pages = ((slots[:, None] == page).float() for page in slots.split(_ONE_HOT_KEYS))
    weights = torch.cat([_mean_codes(subject, call, page, expected)[row, head] for page in pages], 1).numpy()
    # A key that is counted once has the least weight in its row.
    unit = np.where(weights > 0, weights, np.inf).min(axis=1, keepdims=True)
    times = np.rint(np.nan_to_num(weights / unit, posinf=0)).clip(0, 99).astype(np.int64)
    seen = expected.seen(head)[row % expected.batch.rows]
    where = f" (batch row {row}, head {head})"
    if np.isfinite(weights[query]).all() and (times != seen).any():
        return mask_difference(times, seen, expected.queries, where)
    name = int(expected.queries[query])
    message = f"query {name} has weights that sum to {weights[query].sum():.4g}"
    return Difference("mask", f"{message}; expected {int(seen[query].any())}{where}", name)


def _documents_alone(subject: Subject, call: SampleCall, out: Tensor) -> Tensor | None:
    """Returns `out` with a few documents run again, each alone, and zeros for the queries with no keys.

    A document, or a tree's path, moves to a plain call of its own. If it cannot, it stays, and all else
    becomes padding.
    """
    case = call.case
    layer = call.layer
    if not (case.padding or case.documents or case.forks or case.has_own_queries):
        return None
    moves = can_move(call)
    # A user's function is given masks only in the form in which the case has them.
    has_that_form = case.padding and not call.is_apart and (layer.causal or not case.queries)
    if not (moves or subject.is_backend or has_that_form):
        return None

    other_out = out.clone()
    documents = []
    for row, queries, keys in case.document_slots(layer):
        before_keys = 0 if layer.cross and len(keys) else max(len(queries) - len(keys), 0)
        if layer.causal or not len(keys):
            other_out[row][:, queries[:before_keys]] = 0
        if len(queries) > before_keys:
            documents.append(DocumentSlots(row, queries[before_keys:], keys))
    tables = _tables_by_query(call, only_if_needed=True)
    for index in np.random.default_rng(case.seed).permutation(len(documents))[:_DOCUMENTS_TRIED]:
        row, queries, keys = documents[index]
        if moves:
            alone = call.at(slice(row, row + 1), keys, queries).with_masks_only()
            its_rows = {name: table[row, None][:, :, queries] for name, table in tables.items()}
            other_out[row][:, queries] = subject.run(alone.with_inputs(alone.inputs | its_rows))[0]
        else:
            key_mask = np.zeros((case.batch, case.length), bool)
            query_mask = np.zeros((case.batch, case.query_count), bool)
            key_mask[row, keys] = query_mask[row, queries] = True
            alone = call.with_masks_only(attention_mask=key_mask, query_mask=query_mask)
            other_out[row][:, queries] = subject.run(alone)[row][:, queries]
    return other_out


def _other_future(subject: Subject, call: SampleCall, out: Tensor) -> Tensor | None:
    """Returns `out` with its first queries run again, before other tokens with other inputs."""
    case = call.case
    layer = call.layer
    if not layer.causal or layer.looks_ahead or call.is_apart or case.query_count < 2:
        return None
    kept_queries = int(np.random.default_rng(case.seed).integers(1, case.query_count))
    kept_keys = case.first_query + kept_queries
    q, k, v = (tensor.clone() for tensor in (call.q, call.k, call.v))
    for tensor, start in ((q, kept_queries), (k, kept_keys), (v, kept_keys)):
        tensor[:, :, start:] = 1 - 2 * tensor[:, :, start:]
    inputs = {name: array.copy() for name, array in call.inputs.items()}
    for name, axes in layer.input_axes.items():
        for axis in token_axes(axes):
            later = np.moveaxis(inputs[name], axis, 0)[kept_keys - case.length :]
            later[:] = later[::-1].copy()
    try:
        other_out = subject.run(replace(call.with_inputs(inputs), q=q, k=k, v=v))
    except ir.PatternError:  # as when the moved inputs divide by zero
        return None
    return torch.cat([other_out[:, :, :kept_queries], out[:, :, kept_queries:]], dim=2)


def _through_cache(subject: Subject, call: SampleCall, out: Tensor) -> Tensor | None:
    """Returns the output of chunks through a cache, with rows reordered and wrong guesses rolled back."""
    case = call.case
    layer = call.layer
    is_plain = not (case.queries or call.is_apart or (case.documents and not case.forks))
    if not (subject.is_backend and layer.causal and is_plain) or layer.looks_ahead:
        return None
    stack = module.compile(Layout((layer,)), backend=subject.name)
    cache = stack.new_cache(rollback=_ROLLBACK)
    rng = np.random.default_rng(case.seed)
    source = np.arange(case.batch)  # the call's row that each row of the cache continues
    # Beside padding, only a table that is read by slot may come in parts.
    tables = _tables_by_query(call, only_if_needed=bool(case.padding or case.forks))

    def feed(start: int, stop: int, sign: int = 1) -> Tensor:
        """Returns the output for those slots. With a `sign` of -1 they are a wrong guess."""
        chunk = call.at(source, slice(start, stop), slice(start, stop))
        # Inputs that are not per token come whole: for the tokens so far, or for all that will come.
        covered = slice(stop if case.seed % 2 else None)
        inputs = inputs_at(layer, call.inputs, case.length, source, covered)
        inputs |= {name: array for name, array in chunk.inputs.items() if call.is_per_token(name)}
        if start and (start + case.seed) % 3:  # most later calls bring only their own rows of a table
            inputs |= {name: table[source, :, start:stop] for name, table in tables.items()}
        chunk = replace(chunk.with_inputs(inputs), k=sign * chunk.k, v=sign * chunk.v)
        if case.forks:
            parents, is_draft, kept = (x[source] for x in _as_drafts(case, start, stop))
            chunk = replace(chunk, arrays=chunk.arrays | {"parents": parents, "attention_mask": is_draft})
        with torch.no_grad():
            result = stack[0](*subject.tensors(chunk), cache=cache, **subject.keywords(chunk)).cpu()
        if not case.forks:
            return result
        cache.keep(kept)
        return result.where(torch.from_numpy(is_draft)[:, None, :, None], out[source, :, start:stop])

    # A few chunks of any size, and then as many single tokens.
    count = 2 if subject.is_interpreted else 5
    single_tokens = range(max(case.length - count, 0), case.length + 1)
    cuts = sorted({0, *rng.integers(case.length, size=count - 1).tolist(), *single_tokens})
    other_out = out.clone()
    for step, (start, stop) in enumerate(pairwise(cuts)):
        if step % 2 and case.batch > 1 and _rows_can_move(layer):
            # A rotation at first, and near the end beams that die and fork.
            rotation = np.roll(np.arange(case.batch), 1)
            beams = rotation if step < 5 else rng.integers(case.batch, size=case.batch)
            cache.reorder(torch.as_tensor(beams, device=subject.device))
            source = source[beams]
        if step % 3 == 2:
            guessed = min(int(rng.integers(1, _ROLLBACK + 1)), case.length - start)
            feed(start, start + guessed, sign=-1)
            cache.rollback(guessed)
        other_out[source, :, start:stop] = feed(start, stop)
    return other_out


def _as_drafts(case: Case, start: int, stop: int) -> tuple[Ints, Bools, Ints]:
    """Returns some slots of a tree as drafts, after each row has kept the earlier ones of its longest path.

    They are the `parents`, which tokens follow what was kept, and the slots to keep, each in its own column.
    """
    assert case.parents is not None
    parents = case.parents[:, start:stop] - start
    is_draft = np.zeros(parents.shape, bool)
    kept = np.full(parents.shape, -1)
    paths = sorted(case.paths(), key=lambda path: len(path.keys))
    for row, path in {path.row: path.keys - start for path in paths}.items():
        in_call = path[(path >= 0) & (path < stop - start)]
        kept[row, in_call] = in_call
        last_kept = path[path < 0].max(initial=-1 - start)
        for slot, parent in enumerate(parents[row]):
            is_draft[row, slot] = parent == last_kept or (0 <= parent < slot and is_draft[row, parent])
    return parents.clip(-1), is_draft, kept


def _through_pages(subject: Subject, call: SampleCall, out: Tensor) -> Tensor | None:
    """Returns `out` with a few documents run again as sequences of `paged`: whole, and their last queries."""
    case = call.case
    layer = call.layer
    documents = [x for x in case.document_slots(layer) if len(x.queries) and len(x.keys)]
    if not (subject.is_backend and documents and can_move(call)):
        return None
    rng = np.random.default_rng(case.seed)
    sequences = []
    for index in rng.permutation(len(documents))[:_DOCUMENTS_TRIED]:
        row, queries, keys = documents[index]
        counts = [len(queries)] if layer.cross else [len(keys), min(rng.choice([1, 1, 3]), len(keys))]
        sequences += [DocumentSlots(row, queries[-count:], keys) for count in counts]
    if layer.input_specs:  # they are to describe one document
        sequences = [sequences[rng.integers(len(sequences))]]
    parts = [
        call.at(slice(row, row + 1), keys, queries).with_masks_only() for row, queries, keys in sequences
    ]
    row, queries, _ = sequences[0]
    tables = _tables_by_query(call, only_if_needed=True)
    its_rows = {name: table[row, None][:, :, queries] for name, table in tables.items()}
    keywords = subject.keywords(parts[0].with_inputs(parts[0].inputs | its_rows))

    # The pages are in a random order, and what holds no key is NaN or -1.
    page_size = int(rng.choice(_PAGE_SIZES))
    lengths = np.array([len(x.keys) for x in sequences])
    is_used = np.arange(lengths.max() // page_size + 1) * page_size < lengths[:, None]
    block_table = np.full(is_used.shape, -1, np.int32)
    block_table[is_used] = 1 + rng.permutation(is_used.sum())
    sequence, position = spread(lengths)
    pages = []
    for variant, tensors in enumerate(([part.k for part in parts], [part.v for part in parts])):
        rows = torch.cat(tensors, 2)[0].transpose(0, 1)
        pool = rows.new_full((is_used.sum() + 1, rows.shape[1], page_size, rows.shape[2]), torch.nan)
        pool[block_table[sequence, position // page_size], :, position % page_size] = rows
        pages.append(subject.place(call, pool, None, variant).transpose(1, 2))

    q = torch.cat([part.q for part in parts], 2)[0].transpose(0, 1).to(subject.device)
    starts = np.cumsum([0, *(len(x.queries) for x in sequences)])
    arrays = [torch.as_tensor(x, device=subject.device) for x in (starts, lengths, block_table)]
    with torch.no_grad():
        result = paged(q, pages[0], pages[1], layer, *arrays, backend=subject.name, **keywords).cpu()
    other_out = out.clone()
    for (row, queries, _), part in zip(sequences, result.tensor_split(starts[1:-1].tolist()), strict=True):
        other_out[row][:, queries] = part.transpose(0, 1)
    return other_out


def _through_weights(subject: Subject, call: SampleCall, out: Tensor) -> Tensor | None:
    """Returns the weights times V. Raises `Difference` unless the mass is the sum of those weights."""
    if not subject.is_backend or call.case.longest > _ONE_HOT_KEYS:
        return None
    q, k, v = subject.tensors(call)
    attend = partial(module.attention, q, k, v, call.layer, backend=subject.name, **subject.keywords(call))
    weights = attend(return_weights=True)[1].cpu().double()
    if call.layer.options.score is None:  # two kernels may round a score that is ill-conditioned far apart
        mass = attend(return_mass=True)[1].cpu().double()
        # Each weight is rounded to q's dtype, and in float32 it carries the error of a score of up to 200.
        share = max(2 * torch.finfo(q.dtype).eps, 2e-4)
        if not torch.allclose(mass, weights.sum(2), rtol=share, atol=share):
            raise Difference("weights", "the mass is not the sum of the weights")
    return weights @ call.rounded.v.double().repeat_interleave(call.case.heads // call.case.kv_heads, 1)


# Each law's other way to a call's output, and what it means if the two differ. A way takes the first output,
# and returns None where it does not apply.
_LAWS = {
    "alone": (_documents_alone, "a document alone differs from padded, packed or in a tree"),
    "future": (_other_future, "the output depends on later tokens"),
    "cache": (_through_cache, "decoding with a cache differs from one pass"),
    "paged": (_through_pages, "keys in pages give another output than keys in a row"),
    "weights": (_through_weights, "the weights times V differ from the output"),
}


def _tables_by_query(call: SampleCall, only_if_needed: bool) -> Inputs:
    """Returns the tables of links that can have a row for each query, laid out so.

    One that is read by position moves with its document as it is, and `only_if_needed` leaves it out.
    """
    case = call.case
    tables = {}
    for name, uses in table_uses([call.layer]).items():
        table = call.inputs[name]
        by_slot = uses[0].by_slot
        is_needed = by_slot or table.shape[-2] == case.query_count != case.length
        if has_row_per_query(uses) and _read_alike(uses) and (is_needed or not only_if_needed):
            tables[name] = case.rows_of_queries(call.layer, table, by_slot)
    return tables


def _read_alike(uses: list[ir.Links]) -> bool:
    """Returns whether these all read their table by slot, or all by position."""
    return len({use.by_slot for use in uses}) == 1


def can_move(call: SampleCall) -> bool:
    """Returns whether a document can take its entries of each input along to other slots, in another row."""
    all_axes = call.layer.input_axes.values()
    # In a `cross` file, an entry may then be one document's by its key and another's by its query.
    if needs_equal_lengths(call.layer) and call.q.shape[2] == call.k.shape[2]:
        return False
    if not all(map(_read_alike, table_uses([call.layer]).values())):
        return False
    return _rows_can_move(call.layer) and all(slot_axes(axes) == token_axes(axes) for axes in all_axes)


def _rows_can_move(layer: Layer) -> bool:
    """Returns whether `b` only picks from axes that nothing else reads, so a row's entries can go with it."""
    shares_an_axis = any(names > {"b"} for axes in layer.input_axes.values() for names in axes)
    trees = filter(None, (layer.pattern, layer.options.score))
    return not (shares_an_axis or any(map(_uses_row_as_number, trees)))


def _uses_row_as_number(node: ir.Node) -> bool:
    """Returns whether `b` occurs in the node, other than as a whole index of an input."""
    children = ir.children(node)
    if isinstance(node, ir.Element):
        return any(child != ir.ROW and _uses_row_as_number(child) for child in children)
    return node == ir.ROW or any(map(_uses_row_as_number, children))
