"""`read` and `drop`: a dropped key is as if the pattern had hidden it, and its memory comes back."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import attnspec
from tests.backends.targets import TARGETS
from tests.runtime.cache.decoder import Decoder, poison

CPU = TARGETS[0]
PATTERNS = [
    "global",
    "sinks(3) | local(9)",
    "local(5) | strided(3) with alibi",
    "global if h < 2 else chunked(8)",
    "where(i * j % 5 < 3)",
    "input part; same(part) | local(2)",
    "local(2) | random(3, block=2)",
    "chunked(4) | top(2, block=4)",
]


class Editor(Decoder):
    """Holds each result to the reference on a pattern whose score hides the keys that were dropped."""

    def __init__(self, target, text, **options):
        super().__init__(target, text, **options)
        hiding = "score = (-inf if gone[b, h, j] != 0 else qk)"
        self.oracle = f"input gone; {text}{', ' if ' with ' in text else ' with '}{hiding}"

    def drop(self, unwanted):
        self.cache.drop(0, unwanted)
        self.history["gone"] = self.history["gone"] | unwanted.to(self.device).transpose(1, 2)
        poison(self.cache)

    def check(self, new, got):
        self.remember(new | {"gone": new["k"].new_zeros(new["k"].shape[:3], dtype=torch.bool)})
        arrays = self.history | {"q": new["q"]}
        gone = arrays.pop("gone").transpose(1, 2).repeat_interleave(self.heads[0] // self.heads[1], 1)

        def reference(q, k, v, inputs, **keywords):
            return attnspec.reference(self.oracle, q, k, v, inputs=inputs | {"gone": gone.long()}, **keywords)

        for mine, theirs in zip(got, self.call(reference, arrays), strict=True):
            assert_close(mine.cpu(), torch.from_numpy(theirs).float(), atol=1e-5, rtol=1e-5)

    def check_reading(self):
        k, v, held = self.cache.read(0)
        keys, values, gone = (self.history[name].transpose(1, 2) for name in ("k", "v", "gone"))
        values = keys[..., : self.dims[1]] if self.latent else values
        assert not (held & gone).any()
        assert torch.equal(k, keys * held[..., None])
        assert torch.equal(v, values * held[..., None])


def wander(editor, seed, calls, between=lambda: None):
    """Makes calls with padding and documents, among drops, rollbacks and reorders."""
    rng = np.random.default_rng(seed)
    layer = editor.layer.layer
    last_ids = 0
    for count in [30, *rng.choice([1, 1, 2, 5, 70], calls - 1)]:
        shape = editor.batch, count
        last_ids += rng.random() < 0.1
        arrays = {"attention_mask": rng.random(shape) < 0.9, "document_ids": np.full(shape, last_ids)}
        editor.feed(count, **arrays, **{name: rng.integers(0, 3, shape) for name in layer.inputs})
        unwanted = torch.from_numpy(rng.random((editor.batch, editor.heads[1], editor.cache.length)) < 0.2)
        if rng.random() < 0.3:
            unwanted[:] = unwanted[:, :1].clone()
        if layer.tops:
            unwanted[..., -12:] = False
        editor.drop(unwanted)
        state = editor.cache.states[0]
        if rng.random() < 0.3:
            editor.rollback(rng.integers(0, state.length - state.min_length + 1))
        if rng.random() < 0.3:
            editor.reorder(rng.integers(0, editor.batch, rng.integers(1, 4)).tolist())
        between()
        editor.check_reading()


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("text", PATTERNS)
def test_drops_among_steps_chunks_rollbacks_and_reorders(target, text):
    editor = Editor(target, text, batch=2, heads=(6, 3), rollback=3)
    wander(editor, PATTERNS.index(text), {"cpu": 12, "triton": 2}.get(target.backend, 4))


def test_a_latent_is_read_and_dropped_once():
    wander(Editor(CPU, "global", dims=(16, 8), latent=True), 0, 4)


def test_every_key_of_a_head_may_go():
    editor = Editor(CPU, "global")
    editor.feed(40)
    editor.drop(torch.tensor([True, False])[None, :, None].expand(1, 2, 40))
    editor.feed(1)
    editor.drop(torch.ones(1, 2, 41, dtype=torch.bool))
    for count in 70, 1:
        editor.feed(count)


@pytest.mark.parametrize("dropped", range(1, 20, 3))
def test_a_prompt_goes_on_in_chunks_after_a_drop(dropped):
    editor = Editor(CPU, "global", heads=(1, 1))
    editor.feed(320)
    editor.drop((torch.arange(320) < dropped)[None, None])
    for count in 70, 70, 1:
        editor.feed(count)


def test_held_is_what_the_pattern_needs_however_the_tokens_came():
    for counts in [20], [10] + [1] * 10:
        decoder = Decoder(CPU, "sinks(2) | local(4) if h < 2 else local(1)")
        for count in counts:
            decoder.feed(count)
        held = decoder.cache.read(0)[2][0]
        assert [row.nonzero().flatten().tolist() for row in held] == [[0, 1, 16, 17, 18, 19], [19]]


def filled(text="global", length=2000, layers=1):
    stack = attnspec.compile(text)
    cache = stack.new_cache()
    x = torch.randn(1, 4, length, 16)
    for layer in stack[:layers]:
        layer(x, x, x, cache=cache)
    return stack, cache


def test_each_head_gives_back_its_own_memory():
    _, cache = filled()
    before = cache.nbytes
    counts = torch.tensor([2000, 400, 100, 0])
    cache.drop(0, torch.rand(1, 4, 2000).argsort() >= counts[:, None])
    assert cache.read(0)[2].sum(2).tolist() == [counts.tolist()]
    assert cache.nbytes < before * (2500 / 8000 + 0.05)
    cache.drop(0, (torch.arange(2000) >= 200).expand(1, 4, -1))
    assert cache.nbytes < before * 0.1


def test_rows_go_on_sharing_a_prefix():
    _, cache = filled()
    before = cache.nbytes
    cache.reorder([0] * 8)
    cache.drop(0, (torch.rand(1, 4, 2000) < 0.5).expand(8, -1, -1))
    assert cache.nbytes < before


def test_evicting_a_key_at_each_step_keeps_the_size():
    (layer,), cache = filled(length=200)
    for _ in range(150):
        x = torch.randn(1, 4, 1, 16)
        _, _, held = cache.read(0)
        cache.drop(
            0, torch.nn.functional.one_hot((held * torch.rand(held.shape)).argmax(2), cache.length) > 0
        )
        layer(x, x, x, cache=cache)
    assert cache.read(0)[2].sum(2).tolist() == [[200] * 4]
    assert cache.nbytes <= 4 * 260 * 2 * 16 * 4


def test_layers_that_share_keys_lose_them_together():
    stack, cache = filled("global; local(50) with kv_from=0", 10, layers=2)
    cache.drop(1, (torch.arange(10) < 4).expand(1, 4, -1))
    assert cache.read(0)[2].sum() == 4 * 6
    stack[0](*[torch.randn(1, 4, 1, 16)] * 3, cache=cache)
    with pytest.raises(ValueError, match="not stored yet"):
        cache.read(0)


def test_a_layer_may_drop_before_the_next_has_run():
    stack, cache = filled("global; global", 10, layers=2)
    x = torch.randn(1, 4, 1, 16)
    for number, layer in enumerate(stack):
        layer(x, x, x, cache=cache)
        cache.drop(number, (torch.arange(11) < 4).expand(1, 4, -1))
    assert cache.read(1)[2].sum() == 4 * 7


@pytest.mark.parametrize(
    ("layer", "unwanted", "message"),
    [
        (1, torch.ones(1, 4, 10, dtype=torch.bool), r"no keys of layer 1; the layers with keys are \[0\]"),
        (0, torch.ones(1, 4, 10), "expected booleans"),
        (0, torch.ones(1, 1, 10, dtype=torch.bool), r"= \(1, 4, 10\)"),
        (0, (torch.arange(10) == 8).expand(1, 4, -1), "block that is not complete"),
        (0, None, "unwanted is None"),
    ],
)
def test_a_refused_drop_changes_nothing(layer, unwanted, message):
    _, cache = filled("local(2) | top(1, block=4); global", 10)
    with pytest.raises(ValueError, match=message):
        cache.drop(layer, unwanted)
    assert cache.read(0)[2].all()
