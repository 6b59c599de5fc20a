"""Every name of transformers, PEFT and accelerate that attnspec needs and that they do not promise to keep.

These are their private names, and the methods that we wrap because they offer no hook. A release may drop
any of them. That never fails an import: a feature calls `require` when it is used, and raises then.
`tests/hf/test_compat.py` checks that the installed versions have them all.
"""

from __future__ import annotations

from attnspec.extras import Member, require_members

require = require_members

_CONFIG = "transformers:PreTrainedConfig"
_MODEL = "transformers:PreTrainedModel"
_GENERATION = "transformers:GenerationMixin"
_WHISPER = "transformers.models.whisper.generation_whisper:WhisperGenerationMixin"
_BIG_BIRD = "transformers.models.big_bird.modeling_big_bird:BigBirdBlockSparseAttention"
_TRAINER = "transformers.trainer:Trainer"
_PEFT_MODEL = "peft.peft_model:PeftModel"
_PEFT_CONFIG = "peft.config:PeftConfigMixin"

# Running a model.
ATTENTION_IMPLEMENTATION = Member(_CONFIG, "_attn_implementation")
EXPERTS_IMPLEMENTATION = Member(_CONFIG, "_experts_implementation")
CHECKPOINT_FUNCTION = Member(
    f"{_MODEL}._set_gradient_checkpointing",
    "_gradient_checkpointing_func",
    is_on_instances=True,
)
# accelerate's device hook replaces a module's `forward`, and keeps the bound method under this name.
HOOKED_FORWARD = Member("accelerate.hooks:add_hook_to_module", "_old_forward", is_on_instances=True)

# Building a model from its config.
BUILD_MODEL = Member(_MODEL, "_from_config")
MODEL_CLASSES = Member("transformers:AutoModel", "_model_mapping")

# Generating.
GENERATE = Member(_GENERATION, "generate")
PREPARE_CACHE = Member(_GENERATION, "_prepare_cache_for_generation")
PREFILL = Member(_GENERATION, "_prefill")
VALIDATE_KEYWORDS = Member(_GENERATION, "_validate_model_kwargs")
MASK_LENGTH = Member(f"{_GENERATION}.generate", "_mask_length", is_on_instances=True)
BEGIN_ASSISTING = Member("transformers.generation.candidate_generator:AssistedCandidateGenerator", "__init__")
CONTINUOUS_BATCHING = Member(_GENERATION, "init_continuous_batching")
WHISPER_GENERATE = Member(_WHISPER, "generate")
WHISPER_DECODE = Member(_WHISPER, "generate_with_fallback")
WHISPER_SPLIT_OUTPUTS = Member(_WHISPER, "_postprocess_outputs")
PEFT_PROMPT = Member(_PEFT_MODEL, "get_prompt")

# Saving and loading.
BEGIN_MODEL = Member(_MODEL, "__init__")
FINISH_MODEL = Member(_MODEL, "post_init")
SAVE_MODEL = Member(_MODEL, "save_pretrained")
LOAD_MODEL = Member(_MODEL, "from_pretrained")
LOAD_ADAPTER = Member(_MODEL, "load_adapter")
SAVE_CONFIG = Member(_CONFIG, "to_json_file")
PEFT_WRAP_MODEL = Member(_PEFT_MODEL, "__init__")
PEFT_SAVE_MODEL = Member(_PEFT_MODEL, "save_pretrained")
PEFT_LOAD_ADAPTER = Member(_PEFT_MODEL, "load_adapter")
PEFT_SAVE_CONFIG = Member(_PEFT_CONFIG, "save_pretrained")
PEFT_READ_CONFIG = Member(_PEFT_CONFIG, "from_json_file")
PEFT_MAKE_CONFIG = Member(_PEFT_CONFIG, "from_peft_type")
PEFT_SWAP_ADAPTER = Member("peft.utils.hotswap:", "hotswap_adapter_from_state_dict")

# Training.
BEGIN_TRAINER = Member(_TRAINER, "__init__")
TRAIN = Member(_TRAINER, "train")
RESUME = Member(_TRAINER, "_load_from_checkpoint")
CHOOSE_COLUMNS = Member(_TRAINER, "_set_signature_columns_if_needed")
CHOSEN_COLUMNS = Member(f"{_TRAINER}.{CHOOSE_COLUMNS.name}", "_signature_columns", is_on_instances=True)

# Families with attention code of their own. `families/gpt_neo.py` overrides the first.
GPT_NEO_ATTEND = Member("transformers.models.gpt_neo.modeling_gpt_neo:GPTNeoSelfAttention", "_attn")
BIG_BIRD_DRAW = Member(_BIG_BIRD, "_bigbird_block_rand_mask")
BIG_BIRD_PLAN = Member(_BIG_BIRD, "_get_rand_attn_plan")
BIG_BIRD_DRAW_BY_PLAN = Member(_BIG_BIRD, "_bigbird_block_rand_mask_with_head")
