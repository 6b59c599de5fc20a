"""Small random models of each family, with windows far shorter than the tests' inputs."""

import copy
from functools import cache

import torch
import transformers as tf

import attnspec
import attnspec.hf

SOURCE = "".join(f"def f{n}(x):\n    return x + {n * n}\n" for n in range(100))
VOCAB = 96
COMMON = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
SIZES = COMMON | {
    "hidden_size": 48,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
GEMMA3 = GROUPED | {
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 16,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 12,
    "patch_size": 4,
}
IMAGE_TOKEN, IMAGE_LENGTH = VOCAB - 1, 9

DECODERS = {
    "llama": lambda: tf.LlamaConfig(**GROUPED),
    "mistral": lambda: tf.MistralConfig(**GROUPED, sliding_window=5),
    "gemma2": lambda: tf.Gemma2Config(
        **GROUPED, sliding_window=5, attn_logit_softcapping=1.5, query_pre_attn_scalar=4
    ),
    "gemma3_text": lambda: tf.Gemma3TextConfig(**GEMMA3),
    "gemma4_text": lambda: tf.Gemma4TextConfig(
        **GROUPED | {"num_hidden_layers": 4},
        num_kv_shared_layers=2,
        global_head_dim=512,
        sliding_window=5,
        layer_types=["sliding_attention", "full_attention"] * 2,
        vocab_size_per_layer_input=VOCAB,
        hidden_size_per_layer_input=4,
    ),
    "gpt_oss": lambda: tf.GptOssConfig(
        **GROUPED, sliding_window=5, num_local_experts=2, num_experts_per_tok=2
    ),
    "llama4": lambda: tf.Llama4TextConfig(
        **GROUPED,
        attention_chunk_size=5,
        no_rope_layers=[1, 0],
        floor_scale=4,
        attn_scale=0.5,
        intermediate_size_mlp=32,
        num_local_experts=2,
    ),
    "jamba": lambda: tf.JambaConfig(
        **SIZES | {"num_hidden_layers": 4},
        num_key_value_heads=2,
        attn_layer_period=2,
        attn_layer_offset=1,
        num_experts=1,
        num_experts_per_tok=1,
        use_mamba_kernels=False,
        mamba_d_state=4,
    ),
    "gpt2": lambda: tf.GPT2Config(
        **COMMON, n_embd=48, n_layer=2, n_head=6, scale_attn_by_inverse_layer_idx=True
    ),
    "gpt_neo": lambda: tf.GPTNeoConfig(
        **COMMON,
        hidden_size=48,
        num_layers=2,
        num_heads=6,
        attention_types=[[["global", "local"], 1]],
        window_size=5,
        max_position_embeddings=128,
    ),
}
ENCODERS = {
    "bert": lambda: tf.BertConfig(**SIZES),
    "modernbert": lambda: tf.ModernBertConfig(**SIZES, local_attention=6, cls_token_id=1, sep_token_id=2),
    "longformer": lambda: tf.LongformerConfig(**SIZES, attention_window=[4, 8]),
    "embedding_gemma": lambda: tf.Gemma3TextConfig(**GEMMA3, use_bidirectional_attention=True),
}
OTHERS = {
    "gemma3": lambda: tf.Gemma3Config(
        text_config=GEMMA3,
        vision_config=VISION,
        mm_tokens_per_image=IMAGE_LENGTH,
        image_token_index=IMAGE_TOKEN,
    ),
    "gemma": lambda: tf.GemmaConfig(**GROUPED),
    "gpt_neox": lambda: tf.GPTNeoXConfig(**SIZES, rotary_pct=0.5),
    "mixtral": lambda: tf.MixtralConfig(**GROUPED, num_local_experts=2),
    "olmo2": lambda: tf.Olmo2Config(**SIZES),
    "opt": lambda: tf.OPTConfig(**SIZES, ffn_dim=32),
    "phi3": lambda: tf.Phi3Config(**SIZES, sliding_window=7),
    "qwen2": lambda: tf.Qwen2Config(
        **GROUPED, use_sliding_window=True, sliding_window=5, max_window_layers=1
    ),
    "qwen3": lambda: tf.Qwen3Config(**GROUPED),
}
CONFIGS = DECODERS | ENCODERS | OTHERS


@cache
def _built(family):
    auto = tf.AutoModel if family in ENCODERS else tf.AutoModelForCausalLM
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_config(CONFIGS[family](), attn_implementation="eager")
        # At transformers' initial scale attention is nearly uniform, and hides a wrong scale or position.
        for name, weight in model.named_parameters():
            if (weight.ndim > 1 and "A_log" not in name) or "sinks" in name:
                weight.normal_(std=1.0 if "sinks" in name else 0.2)
    return model.eval()


def eager(family):
    return copy.deepcopy(_built(family))


def patterned(family, pattern=None, **options):
    """With its own pattern, unless one is given."""
    model = eager(family)
    return attnspec.hf.apply(model, pattern or attnspec.hf.from_config(model.config), **options)


def tokens(*shape):
    return torch.randint(3, VOCAB - 1, shape)


def padded(*rows):
    """`input_ids` and `attention_mask`, padded on the left."""
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad(list(rows), batch_first=True, padding_side="left")
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def masked_logits(family, pattern, ids):
    """The eager model's logits under the pattern's dense mask, with no part of attnspec.hf."""
    seen = torch.from_numpy(attnspec.mask(pattern, ids.shape[1], head=0))
    bias = torch.zeros(seen.shape).masked_fill(~seen, torch.finfo(torch.float32).min)
    return eager(family)(ids, attention_mask=bias.expand(len(ids), 1, -1, -1), use_cache=False).logits


def generated(model, *args, **options):
    """The tokens and each step's logits."""
    out = model.generate(
        *args, **{"max_new_tokens": 12} | options, return_dict_in_generate=True, output_logits=True
    )
    return out.sequences, torch.stack(out.logits)


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
