"""A model under a pattern that is not its own: padding, packing, the cache and `generate`."""

import copy

import pytest
import torch

import attnspec.hf
from tests.hf.models import (
    DECODERS,
    assert_close,
    eager,
    generated,
    masked_logits,
    padded,
    patterned,
    tokens,
)

pytestmark = pytest.mark.usefixtures("no_grad")

SPARSE = "sinks(2) | local(4) | strided(7)"
JAMBA = f"mamba; {SPARSE}"


def sparse(family):
    return patterned(family, JAMBA if family == "jamba" else SPARSE)


@pytest.mark.parametrize("pattern", [SPARSE, "global", "fixed(6, 2)"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "llama4", "gpt2"])
def test_logits_follow_the_pattern(family, pattern):
    ids = tokens(2, 30)
    assert_close(patterned(family, pattern)(ids).logits, masked_logits(family, pattern, ids))


def test_layers_cycle_and_know_their_numbers():
    ids = tokens(1, 20)
    got, expected = (
        patterned("llama", text)(ids).logits for text in ("local(3 + 4 * layer)", "local(3); local(7)")
    )
    assert torch.equal(got, expected)


@pytest.mark.parametrize("family", DECODERS)
def test_generate_equals_each_prompt_alone_without_a_cache(family):
    model, prompts = sparse(family), [tokens(14), tokens(14 if family == "llama4" else 5)]
    sequences, logits = generated(model, **padded(*prompts))
    for row, prompt in enumerate(prompts):
        alone, alone_logits = generated(model, prompt[None], use_cache=False)
        assert torch.equal(sequences[row, -12:], alone[0, -12:])
        assert_close(logits[:, row], alone_logits[:, 0])


@pytest.mark.parametrize("family", ["mistral", "jamba", "gpt_neo"])
def test_beams_equal_beams_without_a_cache(family):
    model, batch = sparse(family), padded(tokens(11), tokens(5))
    assert_close(*(generated(model, **batch, num_beams=3, use_cache=use) for use in (True, False)))


@pytest.mark.parametrize("family", ["llama", "llama4", "gpt_neo", "jamba"])
def test_chunks_through_the_cache_equal_one_pass(family):
    model, ids = sparse(family), tokens(2, 60)
    cache, logits = None, []
    for chunk in ids.split([3, 20, 1, 1, 30, 5], 1):
        out = model(chunk, past_key_values=cache)
        cache = out.past_key_values
        logits.append(out.logits)
    assert_close(torch.cat(logits, 1), model(ids, use_cache=False).logits)


@pytest.mark.parametrize("family", ["mistral", "jamba"])
def test_chunked_prefill_with_a_row_that_starts_late(family):
    model, batch = sparse(family), padded(tokens(25), tokens(6))
    assert_close(generated(model, **batch, prefill_chunk_size=7), generated(model, **batch))


def test_generate_continues_from_its_cache():
    model, ids = sparse("mistral"), tokens(1, 9)
    first = model.generate(ids, max_new_tokens=6, return_dict_in_generate=True)
    longer = torch.cat([first.sequences, tokens(1, 4)], 1)
    mask = torch.ones_like(longer)
    resumed = generated(model, longer, attention_mask=mask, past_key_values=first.past_key_values)
    assert_close(resumed, generated(model, longer, attention_mask=mask))


@pytest.mark.parametrize("short", [9, 4])
def test_generate_from_a_cache_that_holds_the_whole_prompt(short):
    model, batch = sparse("mistral"), padded(tokens(9), tokens(short))
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    cache = model(**batch, position_ids=positions).past_key_values
    assert_close(generated(model, **batch, past_key_values=cache), generated(model, **batch))
    with pytest.raises(ValueError, match="already holds 20 tokens, and the whole prompt has 9"):
        generated(model, **batch, past_key_values=cache)


@pytest.mark.parametrize("family", ["llama", "llama4", "jamba"])
def test_generate_in_train_mode_with_checkpointing(family):
    model, ids = sparse(family), tokens(1, 9)
    expected = generated(model, ids)
    model.train().gradient_checkpointing_enable()
    flags = [vars(module).get("gradient_checkpointing") for module in model.modules()]
    assert_close(generated(model, ids), expected)
    assert [vars(module).get("gradient_checkpointing") for module in model.modules()] == flags


@pytest.mark.parametrize("draft", ["lookup", "plain assistant", "patterned assistant"])
def test_assisted_generation_equals_greedy(draft):
    model, ids = patterned("mistral", "local(4)"), tokens(1, 5).repeat(1, 4)
    options = {
        "lookup": lambda: {"prompt_lookup_num_tokens": 4},
        "plain assistant": lambda: {"assistant_model": eager("llama")},
        "patterned assistant": lambda: {"assistant_model": patterned("mistral", "local(5)")},
    }[draft]()
    if "assistant_model" in options:
        options["assistant_model"].generation_config.update(
            assistant_confidence_threshold=0, num_assistant_tokens=4
        )
    assert_close(generated(model, ids, **options), generated(model, ids))


@pytest.mark.parametrize("family", ["llama", "jamba"])
def test_crop_within_what_was_reserved(family):
    model, ids = sparse(family), tokens(1, 30)
    cache = attnspec.hf.new_cache(model, rollback=6)
    model(torch.cat([ids[:, :20], tokens(1, 6)], 1), past_key_values=cache)
    with pytest.raises(ValueError, match="cannot roll back 7 tokens"):
        cache.crop(-7)
    cache.crop(-6)
    assert_close(model(ids[:, 20:], past_key_values=cache).logits, model(ids).logits[:, 20:])


@pytest.mark.parametrize("family", ["llama", "jamba"])
def test_a_cache_is_copied_widened_narrowed_and_reset(family):
    model, batch = sparse(family), padded(tokens(12), tokens(7))
    ids, mask = batch.values()
    expected = model(**batch).logits[:, -1:]
    cache = copy.deepcopy(model(ids[:, :-1], mask[:, :-1]).past_key_values)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0]))
    assert_close(model(ids.flip(0)[:, -1:], mask.flip(0), past_key_values=cache).logits, expected.flip(0))
    cache.reset()
    assert_close(model(**batch, past_key_values=cache).logits[:, -1:], expected)


def test_the_cache_follows_the_pattern_and_not_the_model():
    def nbytes(pattern, length):
        return patterned("mistral", pattern)(tokens(1, length)).past_key_values.nbytes

    assert nbytes("local(16)", 100) == nbytes("local(16)", 1000) < nbytes("global", 1000) / 10


@pytest.mark.parametrize("mask", [None, "ones", "padded"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gpt2", "gpt_neo", "bert", "modernbert"])
def test_packed_documents_equal_each_alone(family, mask):
    model = patterned(family, f"bidirectional; {SPARSE}" if "bert" in family else SPARSE)
    documents = [tokens(n) for n in (9, 1, 1, 12)]
    ids, positions = torch.cat(documents)[None], torch.cat([torch.arange(len(x)) for x in documents])[None]
    if mask == "padded":
        ids, positions = (torch.nn.functional.pad(x, (3, 2)) for x in (ids, positions))
    got = model(ids, attention_mask=mask and (ids != 0).long(), position_ids=positions)[0]
    assert_close(got[ids != 0], torch.cat([model(x[None])[0][0] for x in documents]))


def test_decoding_continues_the_last_packed_document():
    model, ids = sparse("llama"), tokens(1, 16)
    positions = torch.cat([torch.arange(6), torch.arange(10)])[None]
    cache = model(ids[:, :-1], position_ids=positions[:, :-1]).past_key_values
    got = model(ids[:, -1:], position_ids=positions[:, -1:], past_key_values=cache).logits
    assert_close(got, model(ids[:, 6:]).logits[:, -1:])


def test_positions_that_count_padding_start_no_document():
    model, ids, mask = patterned("llama"), tokens(1, 12), torch.ones(1, 12, dtype=torch.long)
    mask[0, 4:7] = 0
    got, expected = (m(ids, mask, torch.arange(12)[None]).logits for m in (model, eager("llama")))
    assert_close(got[mask == 1], expected[mask == 1])


def test_a_pattern_takes_inputs_of_its_own():
    ids, parts = tokens(1, 18), torch.arange(18)[None] // 6
    got = patterned("llama", "input part; same(part)")(ids, attnspec_inputs={"part": parts}).logits
    assert_close(got, masked_logits("llama", "chunked(6)", ids))


def test_a_mask_of_floats():
    model, (ids, mask) = sparse("llama"), padded(tokens(9), tokens(4)).values()
    assert torch.equal(model(ids, mask.float()).logits, model(ids, mask).logits)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_another_default_device(family):
    model, (ids, mask) = (
        patterned(family, "sinks(1) | local(3)", streaming=family == "llama"),
        padded(tokens(9), tokens(4)).values(),
    )
    given = {"position_ids": torch.arange(9)[None] % 7, "attention_mask": mask}
    given |= {"token_type_ids": 0 * ids} if family == "gemma3" else {}
    expected = model(ids, **given).logits
    with torch.device("meta"):
        out = model(ids, **given)
        out.past_key_values.batch_select_indices([1])
    assert_close(out.logits, expected)


def test_inputs_embeds_and_half_precision():
    model, ids = sparse("llama"), tokens(1, 20)
    expected = model(ids).logits
    assert torch.equal(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, expected)
    with torch.autocast("cpu"):
        assert (model(ids).logits - expected).abs().mean() < 0.05
    assert (model.bfloat16()(ids).logits - expected).abs().mean() < 0.05
