"""Where documents start, however a text is cut into calls."""

import random
from itertools import pairwise

import pytest
import torch
import transformers as tf

import attnspec.hf
from tests.hf.models import CONFIGS, VISION, assert_close, eager, generated, patterned, tokens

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
@pytest.mark.parametrize("marker", ["position_ids", "seq_idx", "document_ids"])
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
            own = (
                columns
                if marker != "position_ids"
                else columns - columns[0] + 40 * (columns > columns[0] + 4)
            )
            mask[row, columns], positions[row, columns], numbers[row, columns] = 1, own, number
            expected.append(model(ids[row, columns][None], position_ids=own[None]).logits[0])
        cuts |= {real[8], real[8] + 1}  # a call of one token, which is a document
    marks = {"position_ids": positions} | ({} if marker == "position_ids" else {marker: numbers})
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


def additive(seen):
    return torch.where(seen, 0.0, -1e30)[None, None]


@pytest.mark.parametrize("name", ["document_ids", "seq_idx"])
def test_given_documents_alone_say_where_documents_start(name):
    """Block diffusion's noisy and clean copies of a text have the same positions."""
    ids, positions, slots = tokens(1, 16), torch.arange(16)[None] % 8, torch.arange(16)
    model = patterned("llama", "global")
    for numbers in torch.zeros(16, dtype=torch.long), slots // 5:
        seen = (slots[:, None] >= slots) & (numbers[:, None] == numbers)
        expected = eager("llama")(ids, additive(seen), positions).logits
        given = {"position_ids": positions, name: numbers[None], "cu_seq_lens_q": torch.tensor([0, 8, 16])}
        assert_close(model(ids, **given).logits, expected)
        torch.compiler.reset()
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert_close(compiled(ids, **given, use_cache=False).logits, expected)


@pytest.mark.parametrize("parents", [[-1, 0, 0, 1], [-1, 0, 1, 0]], ids=["breadth-first", "depth-first"])
def test_a_tree_of_drafts_after_a_cached_prompt(parents):
    prompt, drafts, ancestors = tokens(1, 9), tokens(1, 4), torch.eye(4, dtype=torch.bool)
    for token, parent in enumerate(parents[1:], 1):
        ancestors[token] |= ancestors[parent]
    model = patterned("llama", "input tree; where(j < 9 or tree[i - 9, j - 9])")
    given = {"attnspec_inputs": {"tree": ancestors}}
    cache = model(prompt, **given).past_key_values
    given |= {"cache": cache, "position_ids": 8 + ancestors.sum(1)[None]}
    got = model(drafts, **given, document_ids=torch.zeros_like(drafts)).logits[0]
    paths = (torch.cat([prompt, drafts[:, path]], 1) for path in ancestors)
    assert_close(got, torch.stack([eager("llama")(path).logits[0, -1] for path in paths]))


@pytest.mark.parametrize(
    ("positions", "starts"),
    [
        ([5, 6, 7, 0, 1, 2], [3]),
        ([2, 3, 4, 2, 3, 2], [3, 5]),
        ([5, 0, 1, 9, 5, 6], [1, 4]),
        ([0, 0, 1, 2, 0, 0], [1, 4, 5]),
    ],
)
def test_positions_that_go_back_to_0_or_to_where_the_row_began(positions, starts):
    model, ids, positions = patterned("llama", "global"), tokens(1, 6), torch.tensor([positions])
    pieces = zip(ids.tensor_split(starts, 1), positions.tensor_split(starts, 1), strict=True)
    expected = torch.cat([eager("llama")(x, torch.ones_like(x), own).logits for x, own in pieces], 1)
    assert_close(model(ids, position_ids=positions).logits, expected)
    cache = attnspec.hf.new_cache(model)
    steps = [model(ids[:, [n]], position_ids=positions[:, [n]], cache=cache).logits for n in range(6)]
    assert_close(torch.cat(steps, 1), expected)


def test_any_other_fall_raises_and_leaves_the_cache_as_it_was():
    model, ids = patterned("llama", "global"), tokens(1, 6)
    positions = torch.tensor([[0, 1, 2, 3, 2, 3]])
    message = r"fall from 3 to 2 in row 0, column 4.*document_ids=.*parents="
    with pytest.raises(ValueError, match=message):
        model(ids, position_ids=positions)
    cache = model(ids[:, :4]).past_key_values
    with pytest.raises(ValueError, match=message):
        model(ids[:, 4:], position_ids=positions[:, 4:], cache=cache)
    assert_close(model(ids[:, 4:], cache=cache).logits, model(ids).logits[:, 4:])
    bounded = model(ids, position_ids=positions, cu_seq_lens_q=torch.tensor([0, 4, 6])).logits
    assert_close(bounded[:, 4:], model(ids[:, 4:], position_ids=positions[:, 4:]).logits)


def test_document_ids_through_a_cache_have_a_layers_meaning():
    model, ids = patterned("llama", "sinks(1) | local(3)"), tokens(1, 12)
    numbers = torch.tensor([[0] * 3 + [5] * 6 + [0] * 3])
    cache, logits = attnspec.hf.new_cache(model), []
    for first, is_given in (0, False), (3, True), (6, False), (9, True):
        part = slice(first, first + 3)
        logits.append(
            model(ids[:, part], document_ids=numbers[:, part] if is_given else None, cache=cache).logits
        )
    assert_close(torch.cat(logits, 1), model(ids, document_ids=numbers).logits)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}, {"prefill_chunk_size": 3}])
def test_generate_goes_on_with_the_last_document(options):
    model, ids = patterned("llama", "sinks(1) | local(3)"), tokens(2, 9)
    numbers = (torch.arange(9) >= 4).long().expand(2, -1)
    got, expected = (
        generated(model, ids, document_ids=numbers, **options),
        generated(model, ids[:, 4:], **options),
    )
    assert torch.equal(got[0][:, 4:], expected[0])
    assert_close(got[1], expected[1])


def test_documents_that_cannot_be_followed_raise():
    model, ids, numbers = patterned("llama", "global"), tokens(1, 6), torch.arange(6)[None]
    for given, message in (
        ({"document_ids": numbers // 2, "seq_idx": numbers // 3}, "in different places"),
        ({"document_ids": numbers[:, :5]}, "document_ids has shape"),
        ({"document_ids": numbers / 2}, "document_ids"),
    ):
        with pytest.raises(ValueError, match=message):
            model(ids, **given)
    with pytest.raises(ValueError, match="layers would mix"):
        patterned("jamba")(ids, document_ids=numbers // 3)
    vit = attnspec.hf.apply(tf.ViTModel(tf.ViTConfig(**VISION)))
    with pytest.raises(ValueError, match="takes no text to pack"):
        vit(torch.randn(1, 3, 12, 12), document_ids=numbers)


@pytest.mark.parametrize("name", ["document_ids", "seq_idx"])
def test_ids_cannot_follow_documents_that_positions_started(name):
    model, ids, slots = patterned("llama", "global"), tokens(1, 8), torch.arange(8)[None]
    cache = model(ids[:, :6], position_ids=slots[:, :6] % 4).past_key_values
    rest = {"position_ids": slots[:, 6:] % 4, "cache": cache}
    with pytest.raises(ValueError, match=f"pass {name} in every call"):
        model(ids[:, 6:], **rest, **{name: slots[:, 6:] // 4})
    assert_close(model(ids[:, 6:], **rest).logits, model(ids[:, 4:]).logits[:, 2:])


@pytest.mark.parametrize("assistant", ["stock", "same pattern", "no inputs", "early exit"])
def test_assisted_generation_with_documents_and_inputs(assistant):
    text = "input part; same(part) | local(2)"
    model, ids, slots = patterned("llama", text), tokens(1, 9), torch.arange(9)[None]
    given = {"document_ids": slots // 5, "attnspec_inputs": {"part": slots // 2}, "max_new_tokens": 6}
    options = {
        "stock": lambda: {"assistant_model": eager("llama")},
        "same pattern": lambda: {"assistant_model": patterned("llama", text)},
        "no inputs": lambda: {"assistant_model": patterned("llama", "local(3)")},
        "early exit": lambda: {"assistant_early_exit": 1},
    }[assistant]()
    assert torch.equal(model.generate(ids, **given, **options), model.generate(ids, **given))
    assert model.config.num_hidden_layers == 2


def test_generate_takes_seq_idx_and_refuses_bounds():
    model, ids, numbers = patterned("llama", "local(4)"), tokens(1, 9), torch.arange(9)[None] // 7
    assert_close(generated(model, ids, seq_idx=numbers), generated(model, ids, document_ids=numbers))
    with pytest.raises(ValueError, match="generate does not take cu_seq_lens_q"):
        model.generate(ids, cu_seq_lens_q=torch.tensor([0, 7, 9]), max_new_tokens=2)


def test_trainer_keeps_the_column_of_documents(tmp_path):
    model, ids, numbers = patterned("llama", "global"), tokens(2, 8), (torch.arange(8) // 4).expand(2, -1)
    data = [{"input_ids": x, "labels": x, "document_ids": y} for x, y in zip(ids, numbers, strict=True)]
    trainer = tf.Trainer(model, tf.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True))
    expected = model(ids, labels=ids, document_ids=numbers).loss.item()
    assert expected != pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-3)
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_documents_of_multiple_choices():
    model = attnspec.hf.apply(tf.BertForMultipleChoice(CONFIGS["bert"]()).eval())
    ids, numbers = tokens(2, 3, 8), tokens(2, 3, 8).sort().values // 40
    assert_close(
        model(ids, document_ids=numbers).logits, model(ids, document_ids=numbers.flatten(0, 1)).logits
    )
