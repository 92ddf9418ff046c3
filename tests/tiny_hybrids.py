"""The settings of tiny models with recurrent layers, beyond the sizes that all tiny models have."""

_DELTA = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_QWEN3_5 = _DELTA | {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    }
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 128}
_LFM2 = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
_GRANITE = {
    "model_type": "granitemoehybrid",
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
    "shared_intermediate_size": 128,
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
_NEMOTRON = {
    "model_type": "nemotron_h",
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 24,
    "chunk_size": 16,
    "num_hidden_layers": 4,
}
_NEMOTRON_EXPERTS = _NEMOTRON | {
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 128,
    "routed_scaling_factor": 1.5,
}
HYBRID_SETTINGS = {
    "qwen3_5": {"model_type": "qwen3_5_text", **_QWEN3_5, "tie_word_embeddings": True},
    "qwen3_5-multimodal": {"model_type": "qwen3_5", "text_config": _QWEN3_5},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text", **_QWEN3_5, **_SHARED},
    "qwen3_5_moe-multimodal": {"model_type": "qwen3_5_moe", "text_config": _QWEN3_5 | _SHARED},
    "qwen3_next": {
        "model_type": "qwen3_next",
        **_DELTA,
        **_SHARED,
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
        "attention_bias": True,
    },
    "lfm2": {"model_type": "lfm2", **_LFM2, "block_ff_dim": 160, "block_multiple_of": 64},
    "lfm2_moe": {
        "model_type": "lfm2_moe",
        **_LFM2,
        **_EXPERTS,
        "num_dense_layers": 1,
        "conv_bias": True,
        "routed_scaling_factor": 1.5,
    },
    "granitemoehybrid-mamba": _GRANITE
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 6, "num_experts_per_tok": 2},
    "granitemoehybrid-no-attention": _GRANITE
    | {
        "layer_types": ["mamba"] * 2,
        "num_local_experts": 0,
        "use_cache": False,  # transformers' cache needs an attention layer
        "mamba_proj_bias": True,
        "time_step_limit": [0.4, 1.5],
        "mamba_conv_bias": False,
    },
    "nemotron_h": _NEMOTRON | {"hybrid_override_pattern": "M-*M"},
    "nemotron_h-experts": _NEMOTRON_EXPERTS,
    "nemotron_h-latent": _NEMOTRON_EXPERTS | {"moe_latent_size": 32, "mlp_bias": True},
}
