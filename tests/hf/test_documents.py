"""Where documents start, however a text is cut into calls."""

import random
from itertools import pairwise

import pytest
import torch

import attnspec.hf
from tests.hf.models import assert_close, eager, patterned, tokens

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize(
    "positions",
    [[*range(6), *range(500, 506)], [0, 1, 2, 3, 3, 3, 4, 5, 6, 7, 8, 9], [n / 4 for n in range(12)]],
)
def test_positions_that_jump_or_pause_start_no_document(positions):
    ids, positions = tokens(1, 12), torch.tensor([positions])
    got, expected = (
        m(ids, torch.ones_like(ids), positions).logits for m in (patterned("llama"), eager("llama"))
    )
    assert_close(got, expected)


@pytest.mark.parametrize(("first", "real"), [(0, 9), (1, 9), (0, 1)])
def test_going_over_from_columns_to_real_tokens_starts_no_document(first, real):
    def last_logits(model):
        cache = model(ids[:, :12], mask[:, :12], torch.arange(12)[None] + first).past_key_values
        return model(ids[:, 12:], mask, (mask.cumsum(1) - 1 + first)[:, 12:], past_key_values=cache).logits

    ids, mask = tokens(2, 15), (torch.arange(15) >= torch.tensor([[0], [12 - real]])).long()
    assert_close(last_logits(patterned("llama")), last_logits(eager("llama")))


@pytest.mark.parametrize("ends", [[0, 4, 9, 14, 18], [0, 4, 4, 7, 12, 16]], ids=["columns", "real tokens"])
def test_cu_seq_lens_run_through_the_rows(ends):
    model, ids, mask = (
        patterned("llama", "sinks(1) | local(3)"),
        tokens(2, 9),
        torch.ones(2, 9, dtype=torch.long),
    )
    mask[0, 7:] = 0
    got = model(ids, mask, cu_seq_lens_q=torch.tensor(ends, dtype=torch.int32)).logits[mask == 1]
    alone = [model(document[None]).logits[0] for document in ids[mask == 1].split([4, 3, 5, 4])]
    assert_close(got, torch.cat(alone))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("marker", ["position_ids", "seq_idx"])
@pytest.mark.parametrize("seed", range(3))
def test_documents_equal_each_alone_however_they_are_cut(seed, marker, streaming):
    draw, length = random.Random(seed), 24
    model, ids = patterned("llama", "sinks(2) | local(3)", streaming=streaming), tokens(2, length)
    mask, positions, numbers = torch.zeros(3, 2, length, dtype=torch.long)
    expected, cuts = [], {0, length, *draw.sample(range(length), 4)}
    for row in range(2):
        real = sorted(draw.sample(range(length), 20))
        for number, (first, end) in enumerate(pairwise([0, 8, 9, draw.randrange(10, 20), 20])):
            columns = torch.tensor(real[first:end])
            own = columns if marker == "seq_idx" else columns - columns[0] + 40 * (columns > columns[0] + 4)
            mask[row, columns], positions[row, columns], numbers[row, columns] = 1, own, number
            expected.append(model(ids[row, columns][None], position_ids=own[None]).logits[0])
        cuts |= {real[8], real[8] + 1}  # a call of one token, which is a document
    marks = {"position_ids": positions} | ({"seq_idx": numbers} if marker == "seq_idx" else {})
    assert_close(model(ids, mask, **marks, use_cache=False).logits[mask == 1], torch.cat(expected))

    cache, logits = attnspec.hf.new_cache(model, rollback=length), []
    for first, end in pairwise(sorted(cuts)):
        if first:  # what is cropped leaves no trace
            zeros = dict.fromkeys(marks, torch.zeros(2, 2, dtype=torch.long))
            model(
                tokens(2, 2),
                torch.nn.functional.pad(mask[:, :first], (0, 2), value=1),
                **zeros,
                past_key_values=cache,
            )
            cache.crop(-2)
            cache.reorder_cache(torch.tensor([1, 0]))
            ids, mask, marks = ids.flip(0), mask.flip(0), {name: x.flip(0) for name, x in marks.items()}
            logits = [x.flip(0) for x in logits]
        part = {name: x[:, first:end] for name, x in marks.items()}
        logits.append(model(ids[:, first:end], mask[:, :end], **part, past_key_values=cache).logits)
    assert_close(torch.cat(logits, 1)[mask == 1], model(ids, mask, **marks).logits[mask == 1])
