"""Tiny random models, vLLM's engine on them, and the comparison with `attnspec.hf`."""

from contextlib import contextmanager

import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import attnspec.hf

LENGTH = 256
SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "max_position_embeddings": LENGTH,
    "initializer_range": 0.15,  # so that every key matters
}
SETTINGS = {
    "dtype": "float32",
    "max_model_len": LENGTH,
    "block_size": 8,
    "max_num_batched_tokens": 48,
    "max_num_seqs": 16,
    "kv_cache_memory_bytes": 2**21,
    "skip_tokenizer_init": True,
    "enforce_eager": not torch.cuda.is_available(),  # a GPU compiles the model, and captures CUDA graphs
    "gpu_memory_utilization": 0.2,
}

# KV heads 0 and 2 keep the same keys, with a gap between them. On two ranks, the global ones are a first and
# a second head. The other layers have each way of reading `h`, and blocks that die out of order.
PATTERN = """
let kv = h // 2
sinks(3) | local(20) if kv in (0, 2) else local(9) if kv == 1 else global
(global if kv in (0, 3) else local(8 + h)) with alibi
(local(5) | random(3) if kv != 1 else chunked(24)) with score = qk * (1 + h / 8)
local(12) | where(j // 8 % 3 == 0 and i - j < 100)
"""


def tiny(family, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def saved(folder, family="llama", pattern=PATTERN, **changes):
    """Returns a tiny model under the pattern, which it saves in the folder."""
    model = attnspec.hf.apply(tiny(family, **changes), pattern)
    model.save_pretrained(folder)
    return model


@contextmanager
def engine(folder, **changes):
    try:
        llm = LLM(str(folder), **SETTINGS | changes)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def prompts(*lengths):
    return [torch.randint(3, SIZES["vocab_size"], (length,)).tolist() for length in lengths]


def check_tokens(model, prompt, tokens, logprobs):
    """Asserts that greedy decoding gives those tokens, with those log-probabilities."""
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0, -len(tokens) :]
    best = logits.log_softmax(-1).max(-1)
    assert best.indices.tolist() == tokens
    torch.testing.assert_close(torch.tensor(logprobs), best.values, atol=2e-4, rtol=0)


def check_engine(llm, model, batch, tokens=12):
    """Generates from all the prompts at once, checks each against the model, and returns vLLM's results."""
    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in batch], greedy, use_tqdm=False)
    for prompt, result in zip(batch, results, strict=True):
        (output,) = result.outputs
        new = list(output.token_ids)
        assert len(new) == tokens
        logprobs = [step[token].logprob for step, token in zip(output.logprobs, new, strict=True)]
        check_tokens(model, prompt, new, logprobs)
    return results
