"""A compiled layer behaves as any PyTorch module does."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnspec
from attnspec import op

TEXT = "input hub; local(5) | global_tokens(hub) | random(1) with alibi, softcap=20"


class Model(nn.Module):
    def __init__(self, text=TEXT, backend="auto", dropout_p=0.0):
        super().__init__()
        self.project = nn.Linear(16, 48)
        self.sinks = nn.Parameter(torch.randn(2))
        self.attend = attnspec.compile(text, backend, layers=2)[1]
        self.dropout_p = dropout_p

    def forward(self, x, hub):
        q, k, v = self.project(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        keywords = {"attention_mask": hub < 4, "inputs": {"hub": hub == 0}, "dropout_p": self.dropout_p}
        return self.attend(q, k, v, sink_logits=self.sinks, **keywords)


def sample(length=21):
    return torch.randn(2, length, 16), torch.randint(5, (2, length))


def with_gradients(model, run, *arguments):
    out = run(*arguments)
    return out, torch.autograd.grad(out.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("backend, dtype", [("cpu", torch.bfloat16), ("blocksparse", torch.float64)])
def test_opcheck(backend, dtype):
    q, k, v = (torch.randn(2, 9, *size, dtype=dtype).transpose(1, 2) for size in ((4, 8), (2, 8), (2, 3)))
    floats = [x.requires_grad_() for x in (q, k, v, torch.randn(4))]
    hub = torch.randint(2, (2, 9))
    rest = (torch.tensor([3]), hub, None, [hub], TEXT, 1, backend, None, 20.0, 0.25)
    torch.library.opcheck(op.attention, (*floats, *rest))
    floats = [x.detach() for x in floats]
    out, lse = op.attention(*floats, *rest)
    torch.library.opcheck(op.attention_backward, (out, lse, out, lse, *floats, *rest))


def test_compile_with_changing_lengths():
    model, counter = Model(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for arguments in map(sample, range(10, 60)):
        assert_close(with_gradients(model, compiled, *arguments), with_gradients(model, model, *arguments))
    assert counter.frame_count <= 2


def test_inductor_with_dropout():
    model, arguments = Model(dropout_p=0.3), sample()
    compiled = torch.compile(model, fullgraph=True, options={"fallback_random": True})
    results = []
    for run in (model, compiled):
        torch.manual_seed(1)
        results.append(with_gradients(model, run, *arguments))
    assert_close(*results)


@pytest.mark.parametrize("text", ["local(4)", "global", attnspec.parse("random(2) x2")[1]], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_function_compiles_too(text, dtype):
    if not isinstance(text, str) and torch.__version__ < "2.13":
        pytest.skip("this Dynamo takes only text as a constant")

    def attend(q, k, v):
        return attnspec.attention(q, k, v, text, scale=0.3) + attnspec.attention(q, k, v, "local(2)")

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager", dynamic=True)
    for length in (7, 12):
        tensors = torch.randn(3, 1, 2, length, 8, dtype=dtype)
        assert_close(compiled(*tensors), attend(*tensors))


@pytest.mark.parametrize("text, graphs", [("local(3) x4", 2), ("random(2) x4", 4)])
def test_layers_share_a_compiled_graph_unless_they_differ(text, graphs):
    torch.compiler.reset()
    counter, x = CompileCounterWithBackend("eager"), torch.randn(1, 1, 20, 4)
    compiled = torch.compile(
        lambda layer, scale: layer(x, x, x, scale=scale), fullgraph=True, backend=counter
    )
    for layer, scale in zip(attnspec.compile(text), (0.1, 0.2, 0.2, 0.2), strict=True):
        assert_close(compiled(layer, scale), layer(x, x, x, scale=scale))
    assert counter.frame_count <= graphs


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, length = Model(), torch.export.Dim("length", min=2, max=4096)
    program = torch.export.export(model, sample(), dynamic_shapes=({1: length}, {1: length}), strict=strict)
    torch.export.save(program, stored := io.BytesIO())
    stored.seek(0)
    arguments = sample(40)
    assert_close(torch.export.load(stored).module()(*arguments), model(*arguments))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_pairs(reentrant):
    model, (x, hub) = Model(dropout_p=0.5), sample()
    grads = []
    for run in (model, lambda *arguments: checkpoint(model, *arguments, use_reentrant=reentrant)):
        torch.manual_seed(1)
        run(leaf := x.clone().requires_grad_(), hub).square().sum().backward()
        grads.append(leaf.grad)
    assert_close(*grads, atol=0, rtol=0)


def test_dropout_keeps_its_share_and_is_off_in_eval_mode():
    layer = attnspec.compile("bidirectional; global")[0]
    zeros, identity = torch.zeros(2, 2, 256, 1), torch.eye(256).expand(2, 2, -1, -1)
    one, other = (layer(zeros, zeros, identity, dropout_p=0.25) for _ in range(2))
    assert_close(one.unique(), torch.tensor([0, 1 / 256 / 0.75]))
    for a, b in ((one, other), (one[0], one[1]), (one[:, 0], one[:, 1]), (one[:, :, 1:], one[:, :, :-1])):
        assert ((a == 0) & (b == 0)).float().mean() == pytest.approx(0.25**2, abs=0.003)
    assert not layer(zeros, zeros, identity, dropout_p=1.0).any()
    assert layer.eval()(zeros, zeros, identity, dropout_p=0.25).all()


def test_distributed_data_parallel(tmp_path):
    model, arguments = Model(), sample()
    expected = with_gradients(model, model, *arguments)[1]
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(model)(*arguments).square().sum().backward()
    finally:
        dist.destroy_process_group()
    assert_close(tuple(each.grad for each in model.parameters()), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies(clone):
    model, arguments = Model(), sample()
    expected = model(*arguments)
    assert_close(clone(model)(*arguments), expected, atol=0, rtol=0)


def test_a_stored_checkpoint_opens_with_the_same_meaning():
    stack = torch.load(Path(__file__).parents[1] / "stored/stack-0.1.0.pt", weights_only=False)
    assert stack.layout == attnspec.parse("mamba; local(4) | random(2) with softcap=5")
    tensors = torch.randn(3, 1, 2, 20, 4)
    assert_close(stack[1](*tensors), torch.from_numpy(attnspec.reference(stack.layout[1], *tensors)).float())


def test_moving_to_another_device_or_dtype():
    model, (x, hub) = Model(), sample()
    assert_close(copy.deepcopy(model).double()(x.double(), hub).float(), model(x, hub))
    assert model.to("meta")(x.to("meta"), hub.to("meta")).shape == (2, 2, 21, 8)


def test_calls_from_several_threads():
    model, samples = Model(), [sample(30 + at % 5) for at in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arguments: with_gradients(model, model, *arguments), samples))
    assert_close(results, [with_gradients(model, model, *arguments) for arguments in samples])


def test_other_derivatives_raise():
    q = torch.randn(1, 1, 6, 4, requires_grad=True)
    (grad,) = torch.autograd.grad(attnspec.attention(q, q, q, "local(3)").sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grad.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        attnspec.attention(forward_ad.make_dual(q.detach(), grad.detach()), q, q, "local(3)")
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: attnspec.attention(x, x, x, "local(3)"), (q.detach(),), (q.detach(),))


def test_a_tangent_is_not_dropped_on_the_way_back_or_from_an_outer_level():
    q, one = torch.randn(1, 1, 6, 4, requires_grad=True), torch.ones(())
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch.autograd.grad(
            (attnspec.attention(q, q, q, "local(3)") * forward_ad.make_dual(one, one)).sum(), q
        )

    def inner(x):
        return torch.func.jvp(lambda y: attnspec.attention(x, x, x, "local(3)") * y, (one,), (one,))[1]

    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(inner, (q.detach(),), (q.detach(),))


def test_training_follows_masked_sdpa():
    text, tokens = "local(6) | strided(8)", torch.randint(20, (4, 49))
    mask = torch.from_numpy(attnspec.mask(text, 48))

    def losses(attend):
        torch.manual_seed(1)
        embed, project, unembed = parts = nn.ModuleList(
            [nn.Embedding(20, 32), nn.Linear(32, 96), nn.Linear(32, 20)]
        )
        optimizer = torch.optim.Adam(parts.parameters(), 0.01)
        for _ in range(40):
            q, k, v = project(embed(tokens[:, :-1])).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            loss = nn.functional.cross_entropy(
                unembed(attend(q, k, v).transpose(1, 2).flatten(2)).mT, tokens[:, 1:]
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    ours = list(losses(attnspec.compile(text)[0]))
    assert ours == pytest.approx(
        list(losses(lambda *qkv: scaled_dot_product_attention(*qkv, mask))), rel=1e-3
    )
    assert ours[-1] < ours[0] / 3


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda f, x: make_fx(f, tracing_mode="symbolic")(x)])
def test_a_trace_at_a_length_that_sdpa_could_serve_holds_at_others(trace):
    layer = attnspec.compile("local(8)")[0]
    short, long = (torch.randn(1, 2, length, 4, dtype=torch.float64) for length in (6, 20))
    assert_close(trace(lambda x: layer(x, x, x), short)(long), layer(long, long, long))


@pytest.mark.filterwarnings("ignore")
def test_onnx_export_is_refused():
    with pytest.raises(NotImplementedError, match="attnspec attention cannot be exported to ONNX"):
        torch.onnx.export(Model(), sample(), io.BytesIO(), dynamo=False)


@pytest.mark.parametrize("backend", ["auto", "blocksparse"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "text, packed", [("global", False), ("local(3 + h) | strided(4)", True), ("where((i - j) % 9 < 4)", True)]
)
def test_the_flop_counter_counts_the_pairs(text, packed, dtype, backend):
    stack = attnspec.compile(text, backend)
    q = torch.randn(3, 2, 40, 8, dtype=dtype, requires_grad=True)
    ids = torch.arange(40)[None] // (25 if packed else 40)
    pairs = 3 * sum(attnspec.mask(text, 40, head, document_ids=ids).sum() for head in range(2))
    with FlopCounterMode(display=False) as counter:
        out = stack[0](q, q, q, document_ids=ids if packed else None)
        assert counter.get_total_flops() == 4 * 8 * pairs
        out.sum().backward()
    assert counter.get_total_flops() == 14 * 8 * pairs

    cache = stack.new_cache()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        for part in torch.arange(40).tensor_split([10, 11, 14, 39]):
            stack[0](*[q[:, :, part]] * 3, document_ids=ids[:, part], cache=cache)
    assert counter.get_total_flops() == 4 * 8 * pairs


def test_the_flop_counter_on_the_meta_device():
    q = torch.empty(3, 2, 40, 8, device="meta")
    with FlopCounterMode(display=False) as counter:
        attnspec.attention(q, q, q, "local(4)", attention_mask=torch.ones(3, 40, device="meta"))
    assert counter.get_total_flops() == 4 * 8 * 6 * attnspec.mask("local(4)", 40).sum()


def test_a_graph_knows_of_its_own_steps():
    stack, x = attnspec.compile("local(4) x2"), torch.randn(1, 2, 3, 8)

    def step(cache):
        lengths = []
        for layer in stack:
            layer(x, x, x, cache=cache)
            lengths.append(cache.length)
        return lengths

    def step_and_go_back(cache):
        step(cache)
        cache.rollback(1)

    torch.compiler.reset()
    cache = stack.new_cache(rollback=1)
    step(cache)
    compiled = torch.compile(step, backend="eager", fullgraph=True)
    assert [compiled(cache), compiled(cache)] == [[3, 6], [6, 9]]
    torch.compile(step_and_go_back, backend="eager")(cache)
    assert cache.length == 11
