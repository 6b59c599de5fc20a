"""The sizes of the tiny models. Windows, chunks and top-k are far shorter than the inputs."""

VOCAB, PLAIN_TOKENS = 256, range(8, 30)  # the smallest vocabularies are of letters
WIDTH, HEAD_COUNT, HEAD_DIM, DEPTH, WINDOW = 128, 4, 32, 4, 6
PATCHES = 4  # along each side of an image
AUDIO_FRAMES = 48
# Where a mask counts the frames after the convolutions. transformers would cut a longer one without a word.
FRAMES_PER_MASK_ENTRY = {"voxtral_realtime_encoder": 2}

# The first match gives an integer's upper limit.
LIMITS = {
    r"(?!type_).*vocab_size(_per_layer_input|_base)?|.*_vocab|num_embeddings|codebook_size": VOCAB,
    r"sliding_window(_size)?|attention_(chunk|window)_size|attention_window|local_attention": WINDOW,
    r"keep_window_size|local_radius|index_topk|local_attention_window_len|rel_extent": WINDOW,
    r"indexer_budget|(mamba_)?chunk_size": 8,
    r"index_(block_size|topk_blocks|kpool|compression|num_(local|sink)_tokens)": 2,
    r"(global_)?block_size|floor_scale|num_global_tokens": 4,
    r"mm_tokens_per_image": PATCHES,
    r"relative_attention_max_distance": 40,
    r"max_source_positions": AUDIO_FRAMES // 2,
    r"max_(\w+_)?position_embeddings|n_positions|max_seq_len|n_ctx|model_max_length": 512,
    r"(n|num|topk)_(expert_)?group|n_groups|mamba_n_groups|num_random_blocks": 1,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|o_groups|zero_expert_num|num_kv_shared_layers": 2,
    r".*(num|n)_(local_|routed_)?experts": 4,
    r"qk_(no|ro)pe_head_dim|rotary_dim": HEAD_DIM // 2,
    r"mamba_(d_head|head_?dim)": 2 * WIDTH // HEAD_COUNT,
    r"mamba_d_ssm": 2 * WIDTH,
    r".*(head_dim|head_size|dim_head)|d_kv|d_head|kv_channels|.*_lora_rank": HEAD_DIM,
    r".*(d_state|state_size|dt_rank|time_step_rank)|hidden_size_per_layer_input": 8,
    r".*heads|n_head|num_query_groups": HEAD_COUNT,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"max_window_layers|attn_layer_period|layer_group_size": 2,
    r"attn_layer_offset": 1,
    r".*(hidden|intermediate|ffn|embed|embedding|projection|output|pooler)_(size|dim)(_\w+)?": WIDTH,
    r"d_model|d_ff|dff|d_inner|dim|dim_ff|n_embd|emb_dim|mlp_dim|lru_width": WIDTH,
    r"\w+_(proj|expert|in|input|out)_dim": WIDTH,
    r"(?!max).*_input_size|d_latents|codebook_dim": WIDTH,
    r"(base|latent|output|conv|subsampling_conv)_channels|num_filters|upsample_initial_channel": 32,
}

# What default configs leave as None for a checkpoint to fill in.
UNSET = {
    "vocab_size": VOCAB,
    "pad_token_id": 0,
    "head_dim": HEAD_DIM,
    "num_key_value_heads": HEAD_COUNT,
    "moe_intermediate_size": WIDTH,
    **dict.fromkeys(("num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), 2),
    "n_shared_experts": 1,
    "vocabulary_map": {"<image>": VOCAB - 1},
}

_ALTERNATING = ["sliding_attention", "full_attention"] * 2
_HYBRID = ["linear_attention", "full_attention"] * 2
_TEXT = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": HEAD_COUNT,
}
_GEMMA4_VISION = _TEXT | {
    "num_key_value_heads": HEAD_COUNT,
    "head_dim": HEAD_DIM,
    "position_embedding_size": 16,
}
_GEMMA4_TEXT = {
    "layer_types": _ALTERNATING,
    "num_kv_shared_layers": 2,
    "use_bidirectional_attention": "vision",
}
_PINPOINTS = {"image_grid_pinpoints": [[56, 56]]}
_SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW, "layer_types": _ALTERNATING}

# By the type of a config or of its part: what the rules get wrong, and features that are off by default.
SETTINGS = {
    "aria": {"projector_patch_to_query_dict": {PATCHES**2: 4}},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "layer_types": _ALTERNATING,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 4, 8]}
            for kind in _ALTERNATING
        },
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": WIDTH},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * DEPTH},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "falcon_h1": {"mamba_d_head": 2 * HEAD_DIM},
    "gemma3n_text": {"layer_types": _ALTERNATING},
    "gemma4": {"vision_config": _GEMMA4_VISION},
    "gemma4_text": _GEMMA4_TEXT,
    "gemma4_unified": {"vision_config": {"mm_embed_dim": WIDTH, "output_proj_dims": WIDTH, "patch_size": 4}},
    "gemma4_unified_text": _GEMMA4_TEXT,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": WINDOW},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None},
    "inkling_vision": {"patch_size": 4, "n_layers": 2},
    "kolibri1_1": {
        "num_hidden_layers": DEPTH,
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "index_num_heads": 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 1],
        "index_pool_size": 16,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "llava_next": _PINPOINTS,
    "llava_next_video": _PINPOINTS,
    "llava_onevision": _PINPOINTS,
    "mamba2": {"head_dim": 2 * HEAD_DIM},
    "minimax_m3_vl_text": {"index_n_heads": 2, "layer_types": ["full_attention", "indexed_attention"] * 2},
    "muse_glimmer": {"out_hidden_size": 4 * WIDTH},
    "muse_spark": {"out_hidden_size": 4 * WIDTH},
    "muse_spark_audio": {"hidden_sizes": [8] * 4},
    "qwen2": _SLIDING,
    "qwen2_5_omni_thinker": {"vision_start_token_id": VOCAB // 2},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": VOCAB // 2},
    "qwen3": _SLIDING,
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD_DIM,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds_dim": [WIDTH // 2] * 2},
    "step3p5": {"sliding_window": WINDOW, "layer_types": _ALTERNATING, "rope_parameters": None},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "vivit": {"num_frames": 4, "image_size": 64},
    "yolos": {"image_size": [64, 64], "num_detection_tokens": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD_DIM},
}
