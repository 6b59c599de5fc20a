"""Testing a new pattern, and your own code for it. Run with `pytest examples/test_my_pattern.py`."""

import torch
from hypothesis import given, settings
from torch.nn.functional import scaled_dot_product_attention

import attnspec
from attnspec import testing

# The last 16 tokens, every 8th token of the last 128, and two sinks.
PATTERN = "local(16) | local(16, dilation=8) | sinks(2)"

# The same, with a learned bias for each head and distance.
BIASED = f"input table; {PATTERN} with score = qk + table[h, min(i - j, 31)]"


def my_mask_mod(batch, head, query, key):
    distance = query - key
    spaced = (distance < 128) & (distance % 8 == 0)
    return (distance >= 0) & ((distance < 16) | spaced | (key < 2))


def my_attention(q, k, v):
    slots = torch.arange(q.shape[2])
    return scaled_dot_product_attention(q, k, v, my_mask_mod(0, 0, slots[:, None], slots))


def test_it_is_what_i_meant():
    seen = attnspec.mask(PATTERN, 200)[199].nonzero()[0]
    assert seen.tolist() == [0, 1, *range(79, 184, 8), *range(184, 200)]


@settings(max_examples=20, deadline=None)
@given(testing.cases(max_batch=1))
def test_every_real_token_sees_itself(case):
    seen = attnspec.mask(PATTERN, case.length, **case.sequence(attnspec.parse(PATTERN)[0]))
    real = True if case.attention_mask is None else case.attention_mask[0]
    assert (seen.diagonal() == real).all()


def test_attnspec_computes_it():
    report = attnspec.verify(PATTERN, backends=["blocksparse"], examples=5, seed=0)
    assert report.ok, str(report)


def test_my_attention_computes_it():
    testing.check_attention(my_attention, PATTERN, examples=5, seed=0)


def test_my_mask_mod_is_it():
    testing.check_mask_mod(my_mask_mod, PATTERN)


def test_my_score_mod_is_its_bias():
    table = torch.randn(4, 32)

    def my_score_mod(score, batch, head, query, key):
        return score + table[head, (query - key).clamp(max=31)]

    testing.check_score_mod(my_score_mod, BIASED, inputs={"table": table}, lengths=[40, 200])
