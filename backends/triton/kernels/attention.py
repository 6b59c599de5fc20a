# mypy: allow-untyped-defs, allow-incomplete-defs
"""The forward and backward kernels: FlashAttention-2, over the tiles that a pattern needs.

A program keeps a **held** tile in registers, and the other side is **streamed** past it, one **visit** for
each tile. `walk.py` defines `program`, `visit` and the compile-time options `V`.

    forward_kernel       holds queries   the output and the log-sum-exp
    delta_kernel                         each query's numbers for the three below
    grad_q_kernel        holds queries   dQ
    grad_kv_kernel       holds keys      dK and dV
    grad_tables_kernel   holds queries   the gradients of the tables that a score reads

Each serves both kinds of pass, which differ in how a program starts, walks and stores:

    kind      its tiles are     `lists`       walks by         stores in
    planned   listed by host    `TileLists`   `walk.py`        a `Result` (`results.py`)
    linked    chosen on device  `LinkLists`   `link_walk.py`   a `Total`

The other common arguments are the query `heads`; the `group` of them that has one KV head; and the scale and
dropout, in `weighting`. Decoding shares the body of the forward loop, `attend`.

Two things differ from FlashAttention. A log-sum-exp is a pair, the top score and the log of the total, since
one float would lose the second beside a huge first. And a NaN or inf reaches only the queries that see it: a
masked pair has a weight of 0, but 0 * inf is NaN, so a tile whose result is not finite is done again, with
the options `REDO`, which leave such pairs out of the sums.
"""

import triton
import triton.language as tl

from attnspec.backends.triton import fields
from attnspec.backends.triton.kernels import link_walk
from attnspec.backends.triton.kernels.edges import NEG_INF, hide_unseen, seen_pairs
from attnspec.backends.triton.kernels.link_walk import Held
from attnspec.backends.triton.kernels.packed import load_packed_head
from attnspec.backends.triton.kernels.results import Extent, finish, load_lse, uniform_lse
from attnspec.backends.triton.kernels.scores import (
    INFINITY,
    LN_2,
    LOG2_E,
    add_weighted,
    generated,
    products,
    rounded_product,
    score,
    survivors,
)
from attnspec.backends.triton.kernels.walk import (
    LISTED,
    STATISTICS,
    CallSizes,
    SlotRows,
    decode_unspecialized,
    find_record,
    has_work,
    in_pages,
    load_head,
    load_rows,
    load_vector,
    place_of_head,
    repeat,
    scaled,
    start_program,
    walk,
    zero_head,
)

# Triton would compile again when one of these is 1, or a multiple of 16. Inside a tuple it always does.
_COUNTS = ["heads", "group", "q_length", "k_length"]
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # of float32
_MOST_FUSED = tl.constexpr(2.0**23)  # past this a score's rounding error could take a weight out of 16 bits
# The most that a log-sum-exp may lose in one float, if its weights are to be right in 16 bits.
_MOST_LOST = tl.constexpr(2.0**-10)


@triton.jit
def _run(body: tl.constexpr, lists, arguments, V: tl.constexpr, REDO: tl.constexpr):
    """Runs `body` on the program's tile, if it has one, and again with exact sums if that is not finite.

    `body` returns whether it stored its result. The second run takes a few rows at a time, so that it takes
    no registers from the first. `REDO` is None where no unseen pair can take part in a sum.

    A plain tensor comes first among the `arguments`: Triton 3.6 forgets the strides of 1 before it.
    """
    if V.linked:
        segment, first, wanted = link_walk.find_tile(lists, V)
    else:
        segment, first, wanted = 0, 0, has_work(lists)
    if wanted:
        stored = body(lists, segment, first + tl.arange(0, V.held), arguments, V)
        if REDO is not None and not stored:
            count = V.held if V.linked else tl.load(find_record(lists)[0] + fields.HELD_COUNT)
            for block in repeat((count + REDO.held - 1) // REDO.held, disable_licm=True):
                body(lists, segment, first + block * REDO.held + tl.arange(0, REDO.held), arguments, REDO)


@triton.jit
def _start(lists, segment, rows, sizes, group, V: tl.constexpr):
    """Returns the `ProgramTile` and the `Held` for those rows of the program's tile."""
    if V.linked:
        program, held = link_walk.start_tile(lists, segment, rows, sizes, group, V)
    else:
        program = start_program(lists, rows)
        index = (program.batch.to(tl.int64) * sizes.heads + program.head) * sizes.queries + program.slots
        held = Held(index, program.head // group, 0, 0)
    return program, held


@triton.jit
def _walk_keys(accumulate: tl.constexpr, state, context, lists, program, held, V: tl.constexpr):
    """Folds `state = accumulate(state, context, program, visit, V)` over the keys of the held queries."""
    if V.linked:
        state = link_walk.walk_keys(accumulate, state, context, lists, program, held, V)
    else:
        state = walk(accumulate, state, context, lists.pages, program, V)
    return state


@triton.jit
def _store(result, values, lse, place, DIM: tl.constexpr, V: tl.constexpr):
    """Stores a tile's values, joined with those of earlier launches. For a gradient, `lse` is zeros."""
    lists, program, held, rows, heads, length = place
    if V.linked:
        link_walk.store(result, values, lse, lists, program, held, rows, DIM, V)
    else:
        extent = Extent(heads, length, decode_unspecialized(lists.parts), V.tile)
        finish(result, extent, program, rows, values, lse, DIM)


@triton.jit
def is_final(values, V: tl.constexpr):
    """Returns whether a tile's sums may be stored: they are finite, or no unseen pair took part in them."""
    final = True
    if V.walk != LISTED and not V.exact:
        total = tl.sum(values[0], 1, keep_dims=True)
        for piece in tl.static_range(1, len(values)):
            total += tl.sum(values[piece], 1, keep_dims=True)
        final = tl.abs(tl.sum(total)) < INFINITY
    return final


@triton.jit(do_not_specialize=_COUNTS)
def forward_kernel(
    lists, heads, group, q_length, k_length, weighting, q, k, v, out, V: tl.constexpr, REDO: tl.constexpr
):
    """Computes the output and the log-sum-exp of one tile of queries, into `out`."""
    _run(_forward, lists, (CallSizes(heads, q_length, k_length), group, weighting, q, k, v, out), V, REDO)


@triton.jit
def _forward(lists, segment, rows, arguments, V: tl.constexpr):
    """Attends from those `rows` of the tile, stores the result if it is final, and returns whether it was."""
    sizes, group, weighting, q, k, v, out = arguments
    program, held = _start(lists, segment, rows, sizes, group, V)
    queries = load_head(q, program.batch, program.head, SlotRows(0, program.slots, None), V.dim, V.dim_block)
    kv_head = place_of_head(lists.pages, held.kv_head) if V.page_size else held.kv_head
    context = (sizes, weighting, queries, k, v, lists.pages, kv_head)
    state = _walk_keys(attend, empty_softmax(V), context, lists, program, held, V)
    output, lse = normalise(state, weighting, V)
    final = is_final(output, V)
    if final:
        _store(out, output, lse, (lists, program, held, rows, sizes.heads, sizes.queries), V.value_dim, V)
    return final


@triton.jit
def empty_softmax(V: tl.constexpr):
    """Returns the online softmax's first state: each row's top score, total weight and weighted values."""
    output = zero_head(V.held, V.value_dim, V.value_block)
    return tl.full((V.held,), NEG_INF, tl.float32), tl.full((V.held,), 0.0, tl.float32), output


@triton.jit
def normalise(state, weighting, V: tl.constexpr):
    """Turns the online softmax's last state into the output and the log-sum-exp, a pair in natural logs.

    A row that saw nothing gives zeros and (-inf, 0).
    """
    top, total, output = state
    total = tl.where(total == 0.0, 1.0, total)
    factor, log2_total = weighting.gain / total, tl.log2(total)
    if V.fuses:  # a row's weights share the rounding error of its top score in base 2
        to_base_2, shift = weighting.factor if V.linear else LOG2_E, tl.where(top == NEG_INF, 0.0, top)
        in_base_2 = rounded_product(shift, to_base_2)
        log2_total -= tl.fma(shift, to_base_2, -in_base_2)
        factor = tl.where(tl.abs(in_base_2) < _MOST_FUSED, factor, float("nan"))  # so that it is done again
    top = rounded_product(top, weighting.scale) if V.linear else top
    top = tl.where(total == total, top, total)  # the maximum skipped NaN, so the row could pass for empty
    return scaled(output, factor[:, None]), (top, log2_total * LN_2)


@triton.jit
def _load_visited(
    tensor, pages, kv_head, program, visit, IS_VALUE: tl.constexpr, V: tl.constexpr, DTYPE: tl.constexpr
):
    """Loads the visited tile of K or of V, which may lie in pages. If it is packed, it becomes DTYPE."""
    if V.page_size:
        tensor = in_pages(tensor, pages, visit.entries, visit.rows, IS_VALUE, V.page_size)
    dim: tl.constexpr = V.value_dim if IS_VALUE else V.dim
    block: tl.constexpr = V.value_block if IS_VALUE else V.dim_block
    bits: tl.constexpr = V.value_bits if IS_VALUE else V.key_bits
    if bits > 0:
        pieces = load_packed_head(tensor, program.batch, kv_head, visit.rows, dim, block, bits, DTYPE)
    else:
        pieces = load_head(tensor, program.batch, kv_head, visit.rows, dim, block)
    return pieces


@triton.jit
def attend(state, context, program, visit, V: tl.constexpr):
    """Adds one tile of keys to the online softmax, and returns its new state.

    Linear scores stay unscaled: the scale is part of `to_base_2`, the factor on the exponents.
    """
    top, total, output = state
    sizes, weighting, queries, k, v, pages, kv_head = context
    keys = _load_visited(k, pages, kv_head, program, visit, False, V, queries[0].dtype)
    scores, to_base_2 = score(products(queries, keys, V), weighting, sizes, program, visit, V)
    scores = hide_unseen(scores, program, visit, V)
    new_top = tl.maximum(top, tl.max(scores, 1))
    # A row that has seen nothing yet would give -inf - -inf, which is NaN.
    shift = tl.where(new_top == NEG_INF, 0.0, new_top)
    if V.fuses:
        shift = rounded_product(shift, to_base_2)
        weights = tl.exp2(tl.fma(scores, to_base_2, -shift[:, None]))
        rescale = tl.exp2(rounded_product(top, to_base_2) - shift)
    else:
        weights, rescale = tl.exp2((scores - shift[:, None]) * to_base_2), tl.exp2((top - shift) * to_base_2)
    total = tl.fma(total, rescale, tl.sum(weights, 1))
    if V.dropout:
        weights = tl.where(survivors(weighting, sizes, program, visit, V), weights, 0.0)
    values = (
        _load_visited(v, pages, kv_head, program, visit, True, V, queries[0].dtype)
        if V.loads_values
        else keys
    )
    seen = scores != NEG_INF if V.hides else seen_pairs(program, visit, V)
    return new_top, total, add_weighted(scaled(output, rescale[:, None]), weights, values, seen, V)


@triton.jit(do_not_specialize=["rows", "heads", "length"])
def delta_kernel(
    out,
    lse,
    grad_out,
    grad_lse,
    delta,
    statistics,
    rows,
    heads,
    length,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Stores each row's delta, which is `out · grad_out - grad_lse`, and its statistics.

    Those are the delta, the log-sum-exp as one float, the top score, and the log of the total in base 2.
    Kernels that fuse read only the first two. Where one float is too coarse it is NaN, so that those
    kernels do the tile again, from the last two.
    """
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = index < rows
    batch, head = (index // length // heads)[:, None], (index // length % heads)[:, None]
    tile = SlotRows(0, index % length, real)
    outputs = load_rows(out, batch, head, tile, DIM, BLOCK).to(tl.float32)
    gradients = load_rows(grad_out, batch, head, tile, DIM, BLOCK).to(tl.float32)
    total = tl.sum(outputs * tl.where(outputs == 0.0, 0.0, gradients), 1)  # padding's gradient may be NaN
    if grad_lse is not None:
        total -= tl.load(grad_lse + index, real, 0.0)
    tl.store(delta + index, total, real)
    top, log_total = load_lse(lse, index, real)
    whole = top + log_total
    whole = tl.where(tl.abs((top - whole) + log_total) > _MOST_LOST, float("nan"), whole)
    values = (total, whole, top, log_total * LOG2_E)
    for number in tl.static_range(STATISTICS):
        tl.store(statistics + index * STATISTICS + number, values[number], real)


@triton.jit(do_not_specialize=_COUNTS)
def grad_q_kernel(
    lists,
    heads,
    group,
    q_length,
    k_length,
    weighting,
    q,
    k,
    v,
    grad_out,
    statistics,
    grad_q,
    V: tl.constexpr,
    REDO: tl.constexpr,
):
    """Computes dQ for one tile of queries. `statistics` are from `delta_kernel`."""
    sizes = CallSizes(heads, q_length, k_length)
    _run(_grad_q, lists, (statistics, sizes, group, weighting, q, k, v, grad_out, grad_q), V, REDO)


@triton.jit
def _grad_q(lists, segment, rows, arguments, V: tl.constexpr):
    """Sums dQ for those `rows` of the tile, stores it if it is final, and returns whether it was."""
    statistics, sizes, group, weighting, q, k, v, grad_out, grad_q = arguments
    program, held = _start(lists, segment, rows, sizes, group, V)
    queries = _hold_queries(program, held.index, q, grad_out, statistics, V)
    context = (sizes, weighting, queries, k, v, held.kv_head)
    total = _walk_keys(_add_grad_q, zero_head(V.held, V.dim, V.dim_block), context, lists, program, held, V)
    final = is_final(total, V)
    if final:
        place = (lists, program, held, rows, sizes.heads, sizes.queries)
        _store(grad_q, scaled(total, weighting.scale), uniform_lse(V.held, 0.0), place, V.dim, V)
    return final


@triton.jit
def _hold_queries(program, index, q, grad_out, statistics, V: tl.constexpr):
    """Loads what backward keeps of its held queries: Q, the output's gradient, and the statistics."""
    held = SlotRows(0, program.slots, None)
    batch, head = program.batch, program.head
    queries = load_head(q, batch, head, held, V.dim, V.dim_block)
    gradients = load_head(grad_out, batch, head, held, V.value_dim, V.value_block)
    row_statistics = ()
    for number in tl.static_range(STATISTICS):
        row_statistics += (tl.load(statistics + index * STATISTICS + number)[:, None],)  # type: ignore[assignment]
    return queries, gradients, row_statistics


@triton.jit
def _add_grad_q(total, context, program, visit, V: tl.constexpr):
    """Adds one tile of keys to the sum for dQ, which is not yet multiplied by the scale."""
    sizes, weighting, held, k, v, kv_head = context
    queries, gradients, statistics = held
    keys = load_head(k, program.batch, kv_head, visit.rows, V.dim, V.dim_block)
    values = load_head(v, program.batch, kv_head, visit.rows, V.value_dim, V.value_block)
    dots, grad_weights = products(queries, keys, V), products(gradients, values, V)
    _, grad_scores, seen = _differentiate(dots, grad_weights, statistics, weighting, sizes, program, visit, V)
    grad_dots = _through_score(dots, grad_scores, weighting, sizes, program, visit, V)
    return add_weighted(total, grad_dots, keys, seen, V)


@triton.jit(do_not_specialize=_COUNTS)
def grad_tables_kernel(
    lists,
    heads,
    group,
    q_length,
    k_length,
    weighting,
    q,
    k,
    v,
    grad_out,
    statistics,
    sums,
    V: tl.constexpr,
    REDO: tl.constexpr,
):
    """Adds one tile of queries' terms to the gradients of the score's tables.

    It is launched twice, as `sums.py` describes. No matrix product sums over pairs, so `REDO` is None.
    """
    sizes = CallSizes(heads, q_length, k_length)
    _run(_grad_tables, lists, (statistics, sizes, group, weighting, q, k, v, grad_out, sums), V, REDO)


@triton.jit
def _grad_tables(lists, segment, rows, arguments, V: tl.constexpr):
    """Adds the terms of those `rows` of the tile. What it returns is a dummy."""
    statistics, sizes, group, weighting, q, k, v, grad_out, sums = arguments
    program, held = _start(lists, segment, rows, sizes, group, V)
    queries = _hold_queries(program, held.index, q, grad_out, statistics, V)
    context = (sizes, weighting, queries, k, v, held.kv_head, sums)
    return _walk_keys(_add_grad_tables, tl.full((), 0, tl.int32), context, lists, program, held, V)


@triton.jit
def _add_grad_tables(nothing, context, program, visit, V: tl.constexpr):
    """Adds one tile of keys' terms to `sums`, in memory. The loop's state is only a dummy."""
    sizes, weighting, held, k, v, kv_head, sums = context
    queries, gradients, statistics = held
    keys = load_head(k, program.batch, kv_head, visit.rows, V.dim, V.dim_block)
    values = load_head(v, program.batch, kv_head, visit.rows, V.value_dim, V.value_block)
    dots, grad_weights = products(queries, keys, V), products(gradients, values, V)
    _, grad_scores, seen = _differentiate(dots, grad_weights, statistics, weighting, sizes, program, visit, V)
    counted = seen & program.real[:, None]
    getattr(generated, V.accumulate)(dots, grad_scores, counted, sums, weighting, sizes, program, visit, V)
    return nothing


@triton.jit(do_not_specialize=_COUNTS)
def grad_kv_kernel(
    lists,
    heads,
    group,
    q_length,
    k_length,
    weighting,
    q,
    k,
    v,
    grad_out,
    statistics,
    grad_k,
    grad_v,
    V: tl.constexpr,
    REDO: tl.constexpr,
):
    """Computes dK and dV for one tile of keys on one KV head, from all query heads that read it.

    In a linked pass, `statistics` are what `linked_rows_kernel` has gathered.
    """
    sizes = CallSizes(heads, q_length, k_length)
    _run(_grad_kv, lists, (statistics, sizes, group, weighting, q, k, v, grad_out, grad_k, grad_v), V, REDO)


@triton.jit
def _grad_kv(lists, segment, rows, arguments, V: tl.constexpr):
    """Sums dK and dV for those `rows` of the tile, stores them if final, and returns whether they were."""
    statistics, sizes, group, weighting, q, k, v, grad_out, grad_k, grad_v = arguments
    program, held = _start(lists, segment, rows, sizes, group, V)
    # With this division after the loops, ptxas gives the loop over edge tiles 12 more instructions.
    place = (lists, program, held, rows, sizes.heads // group, sizes.keys)
    slots = SlotRows(0, program.slots, None)
    keys = load_head(k, program.batch, program.head, slots, V.dim, V.dim_block)
    values = load_head(v, program.batch, program.head, slots, V.value_dim, V.value_block)
    state = (zero_head(V.held, V.dim, V.dim_block), zero_head(V.held, V.value_dim, V.value_block))
    context = (statistics, sizes, weighting, keys, values, q, grad_out)
    if V.linked:
        key_total, value_total = link_walk.walk_rows(_add_grad_kv, state, context, lists, segment, program, V)
    else:
        key_total, value_total = walk(_visit_queries, state, context, None, program, V)
    final = is_final(key_total, V) & is_final(value_total, V)
    if final:
        zeros = uniform_lse(V.held, 0.0)
        _store(grad_v, scaled(value_total, weighting.gain), zeros, place, V.value_dim, V)
        _store(grad_k, scaled(key_total, weighting.scale), zeros, place, V.dim, V)
    return final


@triton.jit
def _visit_queries(state, context, program, visit, V: tl.constexpr):
    """Loads one tile of queries, and adds it to the sums for dK and dV."""
    statistics, sizes, weighting, keys, values, q, grad_out = context
    queries = load_head(q, program.batch, visit.head, visit.rows, V.dim, V.dim_block)
    gradients = load_head(grad_out, program.batch, visit.head, visit.rows, V.value_dim, V.value_block)
    first = (program.batch.to(tl.int64) * sizes.heads + visit.head) * sizes.queries
    dots = products(keys, queries, V), products(values, gradients, V)
    streamed = (queries, gradients, _stream_statistics(statistics, first, visit.rows, V))
    return _add_grad_kv(state, dots, streamed, weighting, sizes, program, visit, V)


@triton.jit
def _stream_statistics(statistics, first, rows, V: tl.constexpr):
    """Loads the statistics of a streamed tile of queries, shaped to broadcast over pairs."""
    pointers = statistics + (first + rows.first) * STATISTICS + rows.slots.to(tl.int64) * STATISTICS
    streamed = ()
    for number in tl.static_range(STATISTICS):
        values = load_vector(pointers + number, rows.valid, V)
        streamed += (values[:, None] if V.walk == LISTED else values[None, :],)  # type: ignore[assignment]
    return streamed


@triton.jit
def _add_grad_kv(state, both_products, streamed, weighting, sizes, program, visit, V: tl.constexpr):
    """Returns the sums for dK and dV with one more tile of queries.

    `both_products` are K·Qᵀ and V·dOᵀ. `streamed` has the tile's Q, dO and statistics.
    """
    key_total, value_total = state
    queries, gradients, statistics = streamed
    dots, grad_weights = both_products
    weights, grad_scores, seen = _differentiate(
        dots, grad_weights, statistics, weighting, sizes, program, visit, V
    )
    grad_dots = _through_score(dots, grad_scores, weighting, sizes, program, visit, V)
    value_total = add_weighted(value_total, weights, gradients, seen, V)
    return add_weighted(key_total, grad_dots, queries, seen, V), value_total


@triton.jit
def _differentiate(dots, grad_weights, statistics, weighting, sizes, program, visit, V: tl.constexpr):
    """Recomputes a tile's softmax weights P, and takes the gradient through them: dS = P * (dP - delta).

    `dots` are the products of Q and K, and `grad_weights` is dP. It returns the weights that dropout keeps,
    dS, and which pairs are seen.
    """
    scores, _ = score(dots, weighting, sizes, program, visit, V)
    delta, lse, top, log2_total = statistics
    shift = lse if V.fuses else top
    # A score is rounded as it was in the log-sum-exp, so that a weight of 1 stays 1 however large both are.
    if V.hides:
        exponents = scores - tl.maximum(shift, _LOWEST, tl.PropagateNan.ALL)
    elif V.exact_scale:
        exponents = tl.fma(scores, weighting.scale, -shift)
    else:
        exponents = (rounded_product(scores, weighting.scale) if V.linear else scores) - shift
    if V.fuses:
        exponents *= LOG2_E
    else:  # a huge product may be summed otherwise than it was in the forward pass
        exponents = tl.fma(tl.minimum(exponents, 0.0, tl.PropagateNan.ALL), LOG2_E, -log2_total)
    weights = tl.exp2(hide_unseen(exponents, program, visit, V))
    seen = hide_unseen(scores, program, visit, V) != NEG_INF if V.hides else seen_pairs(program, visit, V)
    if V.dropout:
        kept = survivors(weighting, sizes, program, visit, V)
        grad_weights = tl.where(kept, grad_weights * weighting.gain, 0.0)
    grad_scores = weights * (grad_weights - delta)
    if V.hides and (V.exact or V.walk == LISTED):  # elsewhere it is 0 already, or the tile is done again
        grad_scores = tl.where(seen, grad_scores, 0.0)
    if V.dropout:
        weights = tl.where(kept, weights, 0.0)
    return weights, grad_scores, seen


@triton.jit
def _through_score(dots, grad_scores, weighting, sizes, program, visit, V: tl.constexpr):
    """Takes each score's gradient back through the score's function, to the scaled product of Q and K."""
    if not V.linear:
        grad_scores = getattr(generated, V.gradient)(dots, grad_scores, weighting, sizes, program, visit, V)
    return grad_scores
