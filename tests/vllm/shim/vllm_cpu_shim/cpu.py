"""vLLM's CPU platform, with Python in the place of the compiled ops that its CUDA wheel lacks.

The scheduler, the block pool, the model runner and the models are vLLM's own. These ops fill in a step's
token ids, positions and slots, and run gpt-oss's experts. Sampling is greedy, and only a pattern can attend.
"""

import torch
from vllm.exceptions import VLLMValidationError
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


def _rows(requests, starts):
    """Returns each row of the step: its number, its request, and where its tokens start and stop."""
    starts = starts.tolist()
    rows = enumerate(requests.tolist())
    return [(row, request, starts[row], starts[row + 1]) for row, request in rows if request >= 0]


def gather_block_table_cpu(table, out, requests, counts, padded_rows):
    out[: len(requests)] = table[requests]


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    if enabled:
        request = requests.repeat_interleave(starts[: len(requests) + 1].diff())
        position = positions[: len(request)]
        block = table[request, position // block_size].long()
        slots[: len(request)] = block * block_size + position % block_size


def prepare_prefill_inputs_cpu(ids, following, requests, starts, tokens, prompt_lengths, computed):
    for _, request, start, stop in _rows(requests, starts):
        if computed[request] < prompt_lengths[request]:
            ids[start:stop] = tokens[request, computed[request] :][: stop - start]


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, request, start, stop in _rows(requests, starts):
        lengths[row] = computed[request] + stop - start
        positions[start:stop] = computed[request] + torch.arange(stop - start)


def combine_sampled_and_draft_tokens_cpu(
    ids, requests, last_sampled, starts, lengths, prompt_lengths, drafts, logit_starts, logits, new_tokens
):
    assert logits == len(requests) and new_tokens == 1, "the shim has no speculative decoding"
    for row, request, _, stop in _rows(requests, starts):
        if lengths[row] > prompt_lengths[request]:
            ids[stop - 1] = last_sampled[request].item()
    return starts[1 : logits + 1].long() - 1


def post_update_cpu(requests, computed, last_sampled, bins, sampled, taken, rejected, starts, tokens, totals):
    for row, request, start, stop in _rows(requests, starts):
        if taken[row]:
            last_sampled[request] = tokens[request, totals[request]] = sampled[row, 0]
            totals[request] += 1
        computed[request] += stop - start - rejected[row]


def gumbel_sample_cpu(logits, requests, temperature, *_):
    assert not temperature[requests].any()
    return logits.argmax(-1)


def prepack_moe_weight(weight, packed, isa):
    packed.copy_(weight)


def cpu_fused_moe(out, x, up, down, up_bias, down_bias, weights, experts, is_weighted, activation, isa):
    assert activation == "swigluoai" and not is_weighted, "the shim has only gpt-oss's experts"
    hidden = torch.einsum("td,tehd->teh", x, up[experts]) + up_bias[experts]
    gate = hidden[..., ::2].clamp(max=7)
    hidden = gate * torch.sigmoid(1.702 * gate) * (hidden[..., 1::2].clamp(-7, 7) + 1)
    by_expert = torch.einsum("teh,tedh->ted", hidden, down[experts]) + down_bias[experts]
    out.copy_(torch.einsum("te,ted->td", weights, by_expert))


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        """On x86, vLLM needs a Triton for CPUs. For other processors it has a runner without."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        torch.compiler.set_stance(
            "force_eager"
        )  # or vLLM compiles a few small functions, which takes seconds
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        for name, function in globals().items():
            if name.endswith("_cpu") or "_moe" in name:
                setattr(torch.ops._C, name, function)

    @classmethod
    def validate_request(cls, processed_inputs, params):
        """Turns away a request that needs a missing op, which would stop the engine."""
        if params.temperature or params.prompt_logprobs is not None:
            raise VLLMValidationError("the CPU shim needs a temperature of 0, and has no prompt_logprobs")

    @classmethod
    def pre_register_and_update(cls, parser=None):
        """Spares a process for each model's class, which vLLM starts only to keep CUDA out of this one."""
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda function: function()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Turns off what needs compiled code, so that a command line is the same as on a GPU."""
        assert vllm_config.model_config is None or vllm_config.model_config.enforce_eager, (
            "pass --enforce-eager"
        )
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        super().check_and_update_config(vllm_config)
