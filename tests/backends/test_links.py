"""Links that come with the call or are chosen in it, against dense masks made in torch."""

import math
import os

import pytest
import torch

import attnspec
from attnspec.compiler.planner import atoms as host_links
from attnspec.runtime import plans
from tests.backends.test_two_sequences import assert_same, dense, places

ROWS = 2


def slow(target, unless=False):
    if target.is_interpreted and not unless and os.environ.get("ATTNSPEC_INTERPRET_ALL") != "1":
        pytest.skip("slow in Triton's interpreter; ATTNSPEC_INTERPRET_ALL=1 runs it")


def linked(table, row, j, block, heads):
    """(batch, heads, queries, keys), from each query's row of the table and each key's position."""
    table = table.expand(len(row), -1, -1, -1).repeat_interleave(heads // table.shape[1], 1)
    blocks = table[torch.arange(len(row))[:, None], :, row].transpose(1, 2)
    return (blocks[..., None] == (j // block)[:, :, :, None]).any(3)


def chosen(q, k, i, j, alike, count, block, causal):
    q, k = q.detach().cpu().double(), k.detach().cpu().double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    members = alike[..., None] & ((j // block)[..., None] == torch.arange(int(j.max()) // block + 1))
    products = ((q @ k.mT)[..., None] * members).sum(3) / members.sum(3)
    is_candidate = members.any(3) & ((torch.arange(members.shape[4]) < i // block) | (not causal))
    order = products.where(is_candidate, -math.inf).argsort(descending=True, stable=True)
    is_taken = (order.argsort() < count) & is_candidate
    return (members & is_taken[:, :, :, None]).any(4)


def tokens(length, packed):
    real, ids = torch.ones(ROWS, length, dtype=torch.bool), torch.zeros(ROWS, length, dtype=torch.long)
    if packed:
        real[0, :5] = real[1, length // 2] = False
        ids[1, length // 3 :] = 1
    position = places(real, ids)[0]
    alike = (real[:, None] & real[:, :, None] & (ids[:, :, None] == ids[:, None]))[:, None]
    arrays = {"attention_mask": real, "document_ids": ids} if packed else {}
    return arrays, position[:, None, :, None], position[:, None, None], alike


def wild_table(*shape, blocks):
    table = torch.randint(-1, blocks + 1, shape)
    table.view(-1)[::7] = torch.tensor([2**62, -(2**63), 2**32, 2**31 - 1]).repeat(table.numel())[
        : len(table.view(-1)[::7])
    ]
    return table


def qkv(target, length, heads, kv_heads, dim=8):
    return [target.randn(ROWS, count, length, dim, grad=True) for count in (heads, kv_heads, kv_heads)]


# What stands beside the links, with its meaning from i, j and the links' own pairs.
BESIDE = {
    "{}": lambda i, j, links: links,
    "sinks(2) | {} | local(5)": lambda i, j, links: links | (j < 2) | (i - j < 5),
    "{} & ~local(3) & where(j >= 4)": lambda i, j, links: links & (i - j >= 3) & (j >= 4),
    "strided(3) | {} | where(j % 8 == 7)": lambda i, j, links: links | ((i - j) % 3 == 0) | (j % 8 == 7),
    "({} | local(2)) & where(i % 4 != j % 4)": lambda i, j, links: (links | (i - j < 2)) & (i % 4 != j % 4),
    "{} | where(i * j % 7 == 1)": lambda i, j, links: links | (i * j % 7 == 1),
    "{} | where(j % 9 < i % 9 and j // 9 % 3 < i // 9 % 3)": lambda i, j, links: (
        links | ((j % 9 < i % 9) & (j // 9 % 3 < i // 9 % 3))
    ),
}
# block, query_block, heads, KV heads, the table's heads
SIZES = [(1, 1, 4, 2, 2), (16, 1, 2, 1, 2), (8, 1, 16, 1, 1), (4, 32, 2, 2, 1), (16, 3, 4, 1, 1)]


@pytest.fixture
def no_planning(monkeypatch):
    monkeypatch.delattr(host_links, "link_intervals")


@pytest.mark.parametrize("case", range(12))
def test_tables(target, case, no_planning):
    slow(target, unless=case in (1, 3, 5))
    text, (block, query_block, heads, kv_heads, table_heads) = [*BESIDE][case % 7], SIZES[case % 5]
    length = 36 if target.is_interpreted else 150
    q, k, v = qkv(target, length, heads, kv_heads)
    arrays, i, j, alike = tokens(length, packed=case % 2)
    table = wild_table(1 + case % 3 % 2, table_heads, -(-length // query_block), 5, blocks=length // block)
    seen = BESIDE[text](i, j, linked(table, i[:, 0, :, 0] // query_block, j, block, heads)) & alike & (j <= i)
    text = text.format(f"links(t, block={block}, query_block={query_block})")
    ours = attend(target, text, q, k, v, t=table, **arrays)
    assert_same(ours, dense(q, k, v, seen), (q, k, v))


def attend(target, text, q, k, v, **keywords):
    inputs = {name: keywords.pop(name).to(q.device) for name in "tu" if name in keywords}
    return target.attend(f"input t, u\n{text}", q, k, v, inputs=inputs, return_lse=True, **keywords)


@pytest.mark.parametrize("packed", [False, True])
def test_terms_that_overlap_count_once(target, packed, no_planning):
    slow(target, unless=packed)
    length = 18 if target.is_interpreted else 100
    q, k, v = qkv(target, length, 4, 2)
    arrays, i, j, alike = tokens(length, packed)
    t, u = wild_table(1, 1, length, 2, blocks=length // 16), wild_table(ROWS, 4, length, 9, blocks=length)
    text = "links(u, by_slot=true) & local(30) | links(t, block=16, query_block=1)"
    text += " | top(2, block=8) & where(h > 0)"
    seen = linked(u, torch.arange(length).expand(ROWS, -1), j, 1, 4) & (i - j < 30)
    seen |= linked(t, i[:, 0, :, 0], j, 16, 4)
    seen |= chosen(q, k, i, j, alike, 2, 8, causal=True) & (torch.arange(4) > 0)[:, None, None]
    ours = attend(target, text, q, k, v, t=t, u=u, **arrays)
    assert_same(ours, dense(q, k, v, seen & alike & (j <= i)), (q, k, v))


@pytest.mark.parametrize(("block", "queries"), [(1, 40), (16, 40), (7, 11)])
@pytest.mark.parametrize("causal", [True, False])
def test_top(target, causal, block, queries):
    slow(target, unless=(causal, block) == (False, 7))
    length = 40 if target.is_interpreted or block == 1 else 130
    queries = length if queries == 40 else queries
    q, k, v = qkv(target, length, 4, 2)
    arrays, i, j, alike = tokens(length, packed=block != 16 or causal)
    seen = (chosen(q, k, i, j, alike, 2, block, causal) | (i // block == j // block)) & alike
    seen &= (j <= i) | (not causal)
    text = "bidirectional\n" * (not causal) + f"chunked({block}) | top(2, block={block})"
    last = q[:, :, -queries:]
    ours = target.attend(text, last, k, v, return_lse=True, **arrays)
    assert_same(ours, dense(last, k, v, seen[:, :, -queries:]), (q, k, v))
    expected = attnspec.reference(text, last, k, v, rows=[3, 0], **arrays)
    torch.testing.assert_close(ours[0][:, :, [3, 0]].cpu(), torch.from_numpy(expected).float())


def test_top_ties_go_to_the_earlier_block(target):
    q, v = target.randn(1, 2, 111, 24), target.randn(1, 1, 111, 8)
    k = target.randn(1, 1, 3, 24).repeat(1, 1, 37, 1)
    i, j = torch.arange(111)[:, None], torch.arange(111)
    expected = dense(q, k, v, (j < 6) & (j // 3 < i // 3))[0]
    torch.testing.assert_close(target.attend("top(2, block=3)", q, k, v), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [2, 32, 33, 50])
def test_top_takes_the_first_of_many_equal_keys(target, count, dtype):
    slow(target)
    if not target.takes(dtype):
        pytest.skip(f"no {dtype} here")
    q, v = target.randn(1, 2, 431, 24, dtype=dtype), target.randn(1, 1, 431, 8, dtype=dtype)
    kinds, kind = target.randn(1, 1, 9, 24, dtype=dtype), torch.randint(9, (431,))
    earlier = torch.arange(431) < torch.arange(431)[:, None]
    products = (q @ kinds.mT).cpu()[..., kind].where(earlier, -math.inf)
    seen = earlier & (products.argsort(descending=True, stable=True).argsort() < count)
    k = kinds[:, :, kind]
    torch.testing.assert_close(target.attend(f"top({count})", q, k, v), dense(q, k, v, seen)[0].to(q))


def test_top_sizes_may_differ_by_head(target):
    slow(target)
    q, k, v = qkv(target, 40, 4, 2)
    arrays, i, j, alike = tokens(40, packed=True)
    each = [chosen(q, k, i, j, alike, head, 4 + 4 * (head // 2), causal=True)[:, head] for head in range(4)]
    ours = attend(target, "top(h, block=4 + 4 * (h // 2))", q, k, v, **arrays)
    assert_same(ours, dense(q, k, v, torch.stack(each, 1)), (q, k, v))


@pytest.mark.parametrize(
    "text",
    [
        "random(3) | local(4)",
        "random(2, block=16, seed=h - 2 ** 62) | random(2, seed=b)",
        "bidirectional; random(n // 16, block=n // 10) | global_tokens(2)",
    ],
)
def test_random_is_drawn_by_the_kernel(kernel, text, no_planning):
    slow(kernel, unless="seed" in text)
    kernel.check(
        text, length=40 if kernel.is_interpreted else 140, batch=2, heads=2, kv_heads=1, documents=((0, 13),)
    )


def test_rows_for_the_queries_only(target):
    q, k, v = qkv(target, 50, 2, 1)
    arrays, i, j, alike = tokens(50, packed=True)
    t, q = wild_table(ROWS, 2, 9, 4, blocks=12), q[:, :, -9:]
    seen = linked(t, torch.arange(9).expand(ROWS, -1), j, 4, 2) & (alike & (j <= i))[:, :, -9:]
    ours = attend(target, "links(t, block=4, by_slot=true)", q, k, v, t=t, **arrays)
    assert_same(ours, dense(q, k, v, seen), (k, v))
    with pytest.raises(ValueError, match="unclear which row is whose"):
        attend(target, "links(t, block=4, query_block=1)", q, k, v, t=t, **arrays)
    with pytest.raises(ValueError, match="has 8 rows; expected at least 45, or one for each of the call's 9"):
        attend(target, "links(t, block=4, query_block=1)", q, k, v, t=t[:, :, 1:], **arrays)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8])
def test_any_integers_and_strides(kernel, dtype):
    q, k, v = kernel.qkv(2, 2, 30, 8)
    t = torch.randint(30, (6, 30, 2))[::2].permute(2, 1, 0).expand(2, -1, -1, -1)
    expected = attend(kernel, "links(t)", q, k, v, t=t.contiguous())
    narrow = t[:1].to(dtype, memory_format=torch.preserve_format).expand_as(t)
    torch.testing.assert_close(attend(kernel, "links(t)", q, k, v, t=narrow), expected, rtol=0, atol=0)


def test_a_new_table_is_not_read_or_planned(kernel, no_planning, monkeypatch):
    q, k, v = kernel.qkv(1, 2, 40, 8)
    layer = attnspec.compile("input t; links(t) | local(4)", backend=kernel.backend)[0]
    layer(q, k, v, inputs={"t": torch.randint(40, (40, 3), device=q.device)})
    monkeypatch.delattr(plans, "Workload")
    monkeypatch.delattr("hashlib.sha256")
    t = torch.randint(40, (1, 1, 40, 3))
    i, j = torch.arange(40)[:, None], torch.arange(40)
    seen = (linked(t, i.T, j[None, None, None], 1, 2) | (i - j < 4)) & (j <= i)
    torch.testing.assert_close(layer(q, k, v, inputs={"t": t.to(q.device)}), dense(q, k, v, seen)[0])


@pytest.mark.parametrize(
    "text",
    [
        "links(t) & where(x[i - j] > 0)",
        "links(t) & where(8 // (i - j - 5) < i)",
        "links(t) with score = qk + x[i - j]",
    ],
)
def test_a_fault_counts_only_on_linked_pairs(target, text):
    q, k, v = target.qkv(1, 1, 20, 8)
    near, x = torch.arange(20)[:, None] - torch.arange(3), torch.ones(4, dtype=torch.long)
    run = lambda t: target.attend(f"input t, x; {text}", q, k, v, inputs={"t": t, "x": x})  # noqa: E731
    expected = attnspec.reference(f"input t, x; {text}", q, k, v, inputs={"t": near, "x": x})
    torch.testing.assert_close(run(near).cpu(), torch.from_numpy(expected).float())
    with pytest.raises(attnspec.PatternError, match=r"out of range|division by zero"):
        run(near - 3)


@pytest.mark.parametrize(("block", "heads"), [(1, 16), (16, 2), (1, 1)])
def test_scores_and_dropout(kernel, block, heads):
    slow(kernel)
    length = 30 if kernel.is_interpreted else 100
    q, k, v = qkv(kernel, length, heads, 1, dim=32)
    bias, t = (
        kernel.randn(heads, 16, grad=True),
        wild_table(ROWS, 1, length, 40 // block, blocks=length // block),
    )
    text = f"input t, bias; links(t, block={block}, query_block=1) | local(2)"
    text += " with score = qk + bias[h, min(i - j, 15)]"
    results = []
    for backend in kernel.backend, "reference":
        torch.manual_seed(0)
        inputs = {"t": t, "bias": bias}
        results.append(
            attnspec.attention(q, k, v, text, backend=backend, inputs=inputs, dropout_p=0.3, return_lse=True)
        )
    assert_same(*results, (q, k, v, bias))


@pytest.mark.parametrize(("block", "heads"), [(1, 16), (16, 1)])
def test_unseen_keys_may_hold_nan(kernel, block, heads):
    slow(kernel)
    q, k, v = qkv(kernel, 48, heads, 1)
    t = torch.randint(48 // block, (48, 4))
    text = f"links(t, block={block}, query_block=1) & where(j != 3)"
    expected = attend(kernel, text, q, k, v, t=t)
    spoiled = [x.index_fill(2, torch.tensor(3, device=q.device), math.nan) for x in (k, v)]
    assert_same(attend(kernel, text, q, *spoiled, t=t), expected, (q, k, v))


@pytest.mark.parametrize("text", ["top(3, block=16) | chunked(16)", "links(t, block=2, query_block=1)"])
def test_the_same_bits_on_every_run(kernel, text):
    slow(kernel)
    length = 48 if kernel.is_interpreted else 700
    q, k, v = (x[:1].detach().requires_grad_() for x in qkv(kernel, length, 16 if "links" in text else 2, 1))
    t, threads = torch.randint(length // 2, (length, 20)), torch.get_num_threads()

    def run():
        out = attend(kernel, text, q, k, v, t=t)[0]
        return out, *torch.autograd.grad(out.square().sum(), (q, k, v))

    try:
        torch.set_num_threads(1)
        alone = run()
        torch.set_num_threads(5)
        first = run()
        torch.testing.assert_close(run(), first, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(first, alone, rtol=1e-5, atol=1e-4)
