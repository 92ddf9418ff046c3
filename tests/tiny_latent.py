"""The tiny variants that have latent attention. No two parts of a head have one size."""

_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
    "moe_intermediate_size": 32,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "mscale": 0.7,
    "mscale_all_dim": 1.2,
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 2,
    "pos_emb_height": 4,
    "pos_emb_width": 4,
}


def latent_variants(sizes):
    deepseek = sizes | _LATENT | {"model_type": "deepseek_v3", "first_k_dense_replace": 1}
    plain = {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}
    return {
        "deepseek_v3": deepseek | {"rope_parameters": _YARN, "n_group": 3, "topk_group": 2},
        "deepseek_v3-plain": deepseek | plain | {"first_k_dense_replace": 0, "n_shared_experts": 2},
        "glm4_moe_lite": sizes | _LATENT | {"model_type": "glm4_moe_lite", "attention_bias": True},
        "kimi_k25": {
            "model_type": "kimi_k25",
            "text_config": deepseek | {"model_type": "kimi_k2"},
            "vision_config": _VISION,
            "projection_hidden_size": 32,
            "tie_word_embeddings": False,
        },
    }
