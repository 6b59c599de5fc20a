"""`top`, and tables of links that are new in every call."""

from unittest import mock

import torch

from attnspec.hf import patterns
from tests.hf.models import assert_close, eager, generated, padded, patterned, tokens

N = 14


def test_a_table_stays_out_of_the_prepared_batch():
    model, ids = patterned("llama", "input t; links(t, by_slot=true) | local(2)"), tokens(2, N)
    i, j = torch.arange(N)[:, None], torch.arange(N)
    for table in torch.randint(N, (2, 2, 1, N, 3)):
        seen = ((table[..., None] == j).any(3) | (i - j < 2)) & (j <= i)
        with mock.patch.object(patterns, "prepare", wraps=patterns.prepare) as spy:
            got = model(ids, attnspec_inputs={"t": table}, use_cache=False).logits
        assert spy.call_args.kwargs["inputs"] == {}
        assert_close(got, eager("llama")(ids, attention_mask=torch.where(seen, 0, -torch.inf)).logits)


def test_top_with_padding_and_without_a_choice(no_grad):
    prompts, model = [tokens(N), tokens(N - 3)], patterned("llama", "chunked(3) | top(1, block=3)")
    logits = model(**padded(*prompts), use_cache=False).logits
    assert_close(logits[1, 3:], model(prompts[1][None], use_cache=False).logits[0])
    # The first two blocks have no more than one to pick from.
    full = eager("llama")(prompts[0][None]).logits[0]
    assert_close(logits[0, :6], full[:6])
    assert (logits[0, 6:] - full[6:]).abs().amax(1).min() > 1e-4


def test_generate_with_top_equals_no_cache(no_grad):
    model, batch = patterned("llama", "chunked(3) | top(1, block=3)"), padded(tokens(N), tokens(5))
    assert_close(*(generated(model, **batch, use_cache=use) for use in (True, False)))
