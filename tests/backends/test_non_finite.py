"""inf and NaN travel along the pairs that are seen, and along no others."""

import numpy as np
import pytest
import torch

import attnspec
from attnspec.backends import registry
from attnspec.backends.interface import Outputs, Problem
from attnspec.backends.reference.attention import mask_blocks
from tests.backends.triton.calls import scoring, workload

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:.*interpreter")

EVERY_OPTION = {"softcap": 2.0, "alibi": True, "sinks": True, "dropout_p": 0.3}
POISONS = {"v": torch.inf, "k": torch.nan, "q": torch.nan, "grad": -torch.inf}
CASES = {
    "window": ("bidirectional; local(n // 4) | sinks(1)", {}, {}),
    "passes": ("bidirectional; local(n // 5) | strided(3)", EVERY_OPTION, {}),
    "documents": ("global", {}, {"document_ids": np.arange(400)[None] // 27}),
    "bit mask": ("where((i * j + i) % 1009 % 3 == 1)", {}, {}),
    "links": ("bidirectional; random(2)", {"softcap": 2.0}, {}),
    "unseen": ("bidirectional; where(j < i - n // 2 and j != 13)", {}, {}),
}


def visibility(work, length):
    """(heads, queries, keys)."""
    seen = np.zeros((work.batch.heads, length, length), bool)
    for head, each in enumerate(seen):
        for queries, keys, block in mask_blocks(work.layer, work.batch, head):
            each[np.ix_(queries.slot, keys.slot)] = block
    return torch.from_numpy(seen)


def check_isolation(
    target, text, options, arguments, length, heads, token, names=POISONS, dtype=torch.float32
):
    arguments = {name: array[:, :length] for name, array in arguments.items()}
    backend, work = registry.load(target.backend), workload(text, length, heads, **arguments)
    options = scoring(heads, device=target.device, **options)
    seen = visibility(work, length).to(target.device)
    clean = {
        name: target.randn(1, 1 if name in "kv" else heads, length, 5, dtype=dtype)
        for name in ("q", "k", "v", "grad")
    }

    def run(q, k, v, grad):
        problem = Problem(work, q, k, v, options)
        out, lse = backend.forward(problem, q.dtype)
        gradients = backend.backward(problem, Outputs(out, lse, grad), q.dtype)
        return {"out": out, "lse": lse, "dq": gradients.q, "dk": gradients.k, "dv": gradients.v}

    before = run(**clean)
    for name in names:
        dirty = clean[name].clone()
        dirty[0, 0, token, 2] = POISONS[name]
        after = run(**clean | {name: dirty})
        queries = seen[:, :, token].clone()
        if name not in "kv":
            queries[:] = False
            queries[0, token] = seen[0, token].any()
        keys = seen[queries].any(0)[None]
        reached = {"out": queries & (name != "grad"), "lse": queries & (name in "qk"), "dq": queries}
        for result, rows in (reached | {"dk": keys, "dv": keys & (name != "v")}).items():
            assert torch.equal(after[result][0][~rows], before[result][0][~rows]), (name, result)
            if result != "dv" or not options.dropout_p:  # a dropped pair adds nothing to dV
                assert not after[result][0].view(*rows.shape, -1).isfinite().all(-1)[rows].any(), (
                    name,
                    result,
                )


@pytest.mark.parametrize("case", CASES)
def test_only_seen_pairs_carry_it(target, case):
    if target.is_interpreted:
        check_isolation(target, *CASES[case], 30, 1, 13, POISONS if case == "window" else ["v"])
    else:
        check_isolation(target, *CASES[case], 150, 2, 13)


@pytest.mark.parametrize("text", ["strided(128)", "global", "bidirectional; local(40) | global_tokens(2)"])
def test_on_long_rows(target, text):
    if target.is_interpreted or target.backend == "reference":
        pytest.skip("short rows already span several of its tiles")
    check_isolation(target, text, {}, {}, length=1100, heads=2, token=1000)


def test_an_infinite_value_stays_in_its_column(target):
    q, k, v = target.qkv(1, 1, 20, 4)
    v[0, 0, 8], v[0, 0, 9, :2] = torch.tensor([torch.inf, -torch.inf, torch.nan, 1]), -torch.inf
    scores = (q @ k.mT / 2)[0, 0]
    rows = [scores[i, max(i - 2, 0) : i + 1].softmax(0) @ v[0, 0, max(i - 2, 0) : i + 1] for i in range(20)]
    torch.testing.assert_close(target.attend("local(3)", q, k, v)[0, 0], torch.stack(rows), equal_nan=True)


@pytest.mark.parametrize("loud", [0, 1])
def test_a_weight_that_underflows_does_not_hide_it(target, loud):
    """Keys 0 and 4 reach query 8 in one pass, and key 7 in another."""
    q, k, v = (torch.ones(1, 1, 9, 1, device=target.device) for _ in range(3))
    k[0, 0, (4, 7)[loud]], v[0, 0, (7, 4)[loud]] = 500, torch.inf
    assert not target.attend("local(3) | strided(4)", q, k, v)[0, 0, 8].isfinite()


@pytest.mark.parametrize("text", ["local(4) | sinks(2)", "local(4) | where(j * j % 7 == 0)"])
@pytest.mark.parametrize("steps", [2, 24])
def test_in_decoding(kernel, text, steps):
    """Keys 5 and 6 are out of sight, though a rollback could need them. The last is seen only by itself."""
    if kernel.is_interpreted and steps > 2:
        pytest.skip("it takes each query by itself")
    stack, tensors = attnspec.compile(text, backend=kernel.backend), kernel.qkv(1, 1, 40, 8)

    def decode():
        cache = stack.new_cache(rollback=40)
        attnspec.compile(text, backend="blocksparse")[0](*(x[:, :, :-steps] for x in tensors), cache=cache)
        return stack[0](*(x[:, :, -steps:] for x in tensors), cache=cache)

    before, (_, k, v) = decode(), tensors
    k[0, 0, 5], v[0, 0, 6], v[0, 0, -1] = torch.nan, torch.inf, torch.inf
    after = decode()
    assert torch.equal(after[:, :, :-1], before[:, :, :-1]) and after[:, :, -1].isposinf().all()
