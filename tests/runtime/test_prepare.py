"""`attnspec.prepare`, and how long plans live."""

import gc
import io
import itertools
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnspec
from attnspec import op
from attnspec.compiler.planner import build as planner
from attnspec.module import merge
from attnspec.runtime import plans

TEXT = "input x; input t; local(3) x2; same(x); links(t, block=4) | local(1)"


@pytest.fixture
def planned(monkeypatch):
    """A weak reference to each plan that is made."""
    made, build = [], planner.run_time_plan

    def spy(*arguments):
        made.append(weakref.ref(plan := build(*arguments)))
        return plan

    plans.clear()
    monkeypatch.setattr(planner, "run_time_plan", spy)
    return made


def alive(planned):
    gc.collect()
    return [plan for plan in (each() for each in planned) if plan is not None]


def arrays(length=20):
    return {
        "attention_mask": torch.rand(2, length) < 0.8,
        "document_ids": (torch.rand(2, length) < 0.2).cumsum(1),
        "inputs": {"x": torch.randint(3, (2, length)), "t": torch.randint(5, (length, 2))},
    }


def states(length=20):
    return torch.randn(2, 2, length, 4, requires_grad=True)


def through(stack, x, **keywords):
    for layer in stack:
        x = layer(x, x, x, **keywords)
    return x


def with_gradient(out, x):
    return out, *torch.autograd.grad(out.square().sum(), x)


@pytest.mark.parametrize("backend", ["cpu", "blocksparse", "reference"])
def test_it_means_what_the_keywords_do(backend):
    stack, x, given = attnspec.compile(TEXT, backend), states(), arrays()
    expected = with_gradient(through(stack, x, **given), x)
    batch = attnspec.prepare(**given)
    for each in (batch, pickle.loads(pickle.dumps(batch))):
        assert_close(with_gradient(through(stack, x, batch=each), x), expected, atol=0, rtol=0)
    table = {"T": given["inputs"].pop("t")}
    assert_close(through(stack, x, batch=attnspec.prepare(**given), inputs=table), expected[0])


def test_a_table_that_comes_with_the_call_is_never_stale():
    x, ids = states(), torch.arange(20)[None] // 12
    batch, text = attnspec.prepare(document_ids=ids), "input t; links(t)"
    for inputs in ({"t": torch.randint(8, (20, 2))} for _ in range(2)):
        expected = attnspec.reference(text, x, x, x, document_ids=ids, inputs=inputs)
        assert_close(
            attnspec.attention(x, x, x, text, batch=batch, inputs=inputs), torch.tensor(expected).float()
        )


def test_it_describes_the_new_tokens_of_a_cache():
    stack, x, given = attnspec.compile("local(4); global"), states().detach(), arrays()
    del given["inputs"]
    cache, parts = stack.new_cache(), []
    for part in torch.arange(20).tensor_split([12, 13]):
        batch = attnspec.prepare(**{name: array[:, part] for name, array in given.items()})
        parts.append(through(stack, x[:, :, part], batch=batch, cache=cache))
    assert_close(torch.cat(parts, 2), through(stack, x, **given))


@pytest.mark.parametrize("way", ["keywords", "compiled", "checkpointed", "op"])
@pytest.mark.parametrize("name", ["attention_mask", "document_ids", "x", "t"])
def test_arrays_that_are_filled_again_before_backward(name, way):
    text, x, given = "input x; input t; local(2) | same(x) | links(t)", states(), arrays()
    layer = attnspec.compile(text)[0]
    expected = with_gradient(layer(x, x, x, **given), x)
    array = given.get(name, given["inputs"].get(name))
    if way == "op":  # as a program that 0.1 exported calls it
        tensors = given["attention_mask"], given["document_ids"], [given["inputs"][each] for each in "tx"]
        out = op.attention(x, x, x, None, None, *tensors, text, 0, "auto", None, 0.0, 0.0)[0]
    elif way == "checkpointed":
        out = checkpoint(layer, x, x, x, batch=attnspec.prepare(**given), use_reentrant=False)
    else:
        run = torch.compile(layer, fullgraph=True, backend="aot_eager") if way == "compiled" else layer
        out = run(x, x, x, **given)
    array.numpy()[:] = 1  # torch does not see this write
    plans.clear()
    assert_close(with_gradient(out, x), expected)


@pytest.mark.parametrize(
    "given, message",
    [
        ({"attention_mask": torch.zeros(2, 5)}, "additive"),
        ({"attention_mask": torch.ones(2, 1, 5, 5)}, r"expected \(batch, length\)"),
        ({"attention_mask": torch.ones(2, 5), "document_ids": np.ones((2, 6), int)}, r"shape \(2, 6\)"),
        ({"inputs": {"x": torch.ones(2, 5)}}, "input 'x' has dtype float32"),
        ({"inputs": {"x": [[1]], "X": [[1]]}}, "twice"),
    ],
)
def test_bad_arrays_are_refused_at_once(given, message):
    with pytest.raises(ValueError, match=message):
        attnspec.prepare(**given)


def test_keywords_that_change_before_a_checkpoint_is_recomputed_are_refused():
    layer, x, ids = attnspec.compile("local(4)")[0], states(), np.arange(20)[None] // 7
    expected = with_gradient(layer(x, x, x, document_ids=ids), x)
    first, second = (checkpoint(layer, x, x, x, document_ids=ids, use_reentrant=False) for _ in range(2))
    assert_close(with_gradient(first, x), expected)
    ids[:] = 0
    with pytest.raises(RuntimeError, match=r"attnspec\.prepare"):
        with_gradient(second, x)


@pytest.mark.filterwarnings("error")
def test_numpy_views_that_are_reversed_or_read_only():
    layer, x, mask = attnspec.compile("local(4)")[0], states(), np.arange(20)[None] < 15
    views = {"attention_mask": mask[:, ::-1], "document_ids": np.broadcast_to(np.arange(20) // 9, (2, 20))}
    expected = torch.tensor(attnspec.reference("local(4)", x, x, x, **views)).float()
    assert_close(layer(x, x, x, **views), expected)
    assert_close(layer(x, x, x, batch=attnspec.prepare(**views)), expected)


def test_positions_count_the_real_tokens_of_each_document():
    real, ids = torch.rand(50, 12) < 0.7, torch.randint(-1, 2, (50, 12))
    positions = attnspec.prepare(attention_mask=real, document_ids=ids).positions(50, 12)
    runs = (run for row in range(50) for _, run in itertools.groupby(ids[row, real[row]].tolist()))
    assert positions[real].tolist() == [position for run in runs for position, _ in enumerate(run)]
    assert (positions[~real] == -1).all()


@pytest.mark.parametrize("inside", [False, True])
def test_one_compiled_graph_serves_every_batch(inside, planned):
    stack, counter = attnspec.compile(TEXT), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend=counter)
    def step(x, batch):
        return through(stack, x, batch=attnspec.prepare(**batch) if inside else batch)

    for length in (20, 20, 23, 31, 31, 40):
        x, given = states(length), arrays(length)
        planned.clear()
        got = with_gradient(step(x, given if inside else attnspec.prepare(**given)), x)
        assert len(planned) == 3
        assert_close(got, with_gradient(through(stack, x, **given), x))
    assert counter.frame_count <= 2


def test_export():
    class Model(torch.nn.Module):
        stack = attnspec.compile(TEXT)

        def forward(self, x, given):
            return through(self.stack, x, batch=attnspec.prepare(**given))

    torch.export.save(torch.export.export(Model(), (states(), arrays())), stored := io.BytesIO())
    stored.seek(0)
    arguments = states(), arrays()
    assert_close(torch.export.load(stored).module()(*arguments), Model()(*arguments))


def test_the_ops_of_a_batch():
    mask, ids = torch.rand(2, 9) < 0.8, torch.arange(18).view(9, 2).T // 4
    torch.library.opcheck(torch.ops.attnspec.snapshot, ([mask, ids], "attention_mask\ndocument_ids", False))
    torch.library.opcheck(torch.ops.attnspec.positions, (mask, ids, 2, 9))


def test_plans_live_as_long_as_their_batch_or_its_backward_pass(planned):
    stack, x, batch = attnspec.compile(TEXT), states(), attnspec.prepare(**arrays())
    through(stack, x.detach(), batch=batch)
    out = through(stack, x, batch=batch)
    del batch
    assert len(alive(planned)) == 3
    out.sum().backward()
    assert len(planned) == 3 and not alive(planned)


def test_plans_of_keywords_stay_within_their_budget(planned, monkeypatch):
    monkeypatch.setattr(plans.by_content, "limit", 50_000)
    stack, x = attnspec.compile(TEXT), states()
    for _ in range(20):
        through(stack, x, **arrays()).sum().backward()
    assert len(planned) == 60 and len(alive(planned)) <= 6


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("given", [{}, {"document_ids": torch.arange(20)[None] // 12}])
def test_the_layers_of_a_model_do_not_evict_each_other(planned, monkeypatch, given, compiled):
    monkeypatch.setattr(plans.by_content, "limit", 0)
    monkeypatch.setattr(plans.by_shape, "limit", 0)
    stack, x = attnspec.compile("random(3) x3; local(7) x2; where(j + 7 > i) with alibi"), states().detach()
    run = torch.compile(through, fullgraph=True, backend="eager") if compiled else through
    for _ in range(3):
        run(stack, x, **given)
    assert len(planned) == 4
    torch.compiler.reset()
    del stack, run
    assert len(alive(planned)) <= 1


def test_merging_parts_gives_the_whole_with_its_gradients():
    x, mask = states(), arrays()["attention_mask"]
    texts = "local(3)", "~local(3) & sinks(2)", "local(3) | sinks(2)"
    *parts, whole = (
        attnspec.attention(x, x, x, text, attention_mask=mask, return_lse=True) for text in texts
    )
    results = []
    for out, lse in (merge(*zip(*parts, strict=True)), whole):
        results.append((lse, *with_gradient(out + lse.nan_to_num(neginf=0)[..., None], x)))
    assert_close(*results, atol=1e-4, rtol=1e-4)
