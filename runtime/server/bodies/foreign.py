"""Request fields of OpenAI, Anthropic, vLLM and llama.cpp that quantkit does not declare."""

from collections.abc import Mapping

Unsupported = Mapping[str, tuple[object, ...]]

# llama.cpp's names for what we have.
ALIASES = {
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "reasoning_budget_tokens": "thinking_token_budget",
    "thinking_budget_tokens": "thinking_token_budget",
    "add_special": "add_special_tokens",
}
# In these, -1 means no limit.
UNLIMITED = (
    "n_predict",
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
    "thinking_token_budget",
)

_SAMPLERS = ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]

# Each with the values that change nothing. A body that declares one of these implements it.
UNSUPPORTED: Unsupported = {
    # OpenAI's.
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "suffix": ("",),
    **dict.fromkeys(("audio", "moderation", "reasoning_effort", "web_search_options"), ()),
    # vLLM's.
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "repetition_detection": ({}, {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0}),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "watermarking"), (False,)),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_token_ids"), (False,)),
    **dict.fromkeys(("return_prompt_text", "return_token_strs"), (False,)),
    **dict.fromkeys(("continue_final_message", "enable_response_messages"), (False,)),
    **dict.fromkeys(("bad_words", "documents", "logprob_token_ids"), ([],)),
    **dict.fromkeys(("logits_processors", "previous_input_messages"), ([],)),
    **dict.fromkeys(("vllm_xargs", "kv_transfer_params", "ec_transfer_params"), ({},)),
    **dict.fromkeys(("structural_tag", "guided_whitespace_pattern", "previous_response"), ()),
    **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("chat_template", "prompt_embeds", "prompt_logprobs"), ()),
    # llama.cpp's.
    "reasoning_format": ("auto", "deepseek"),
    "samplers": (_SAMPLERS, ["penalties", "dry", "top_n_sigma", *_SAMPLERS[1:]]),  # its defaults
    "min_keep": (0, 1),
    "adaptive_target": (-1,),
    "parse_special": (True,),
    **dict.fromkeys(("typical_p", "tfs_z"), (1,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("n_indent", "n_probs"), (0,)),
    **dict.fromkeys(("grammar_lazy", "post_sampling_probs", "reasoning_control"), (False,)),
    **dict.fromkeys(("return_tokens", "with_pieces"), (False,)),
    **dict.fromkeys(("lora", "grammar_triggers", "preserved_tokens", "response_fields"), ([],)),
    **dict.fromkeys(("image_data", "reasoning_budget_end_tags"), ([],)),
    **dict.fromkeys(("reasoning_budget_start_tag", "reasoning_budget_end_tag"), ("",)),
    "reasoning_budget_message": ("",),
}

# These cannot change an answer here, so they pass without a word.
HARMLESS = frozenset(
    (
        # Labels, and hints about speed.
        *("user", "metadata", "store", "service_tier", "safety_identifier", "session_id"),
        *("prediction", "prompt_cache_key", "prompt_cache_retention", "cache_control"),
        *("cache_prompt", "n_cache_reuse", "id_slot", "backend_sampling", "stream_interval"),
        *("guided_decoding_backend", "include_obfuscation", "parallel_tool_calls"),
        # Settings of what is refused when it is on, or of what never happens.
        *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "adaptive_decay"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
        *("truncation", "truncation_side", "n_keep", "n_discard", "max_tool_calls"),
        *("media_io_kwargs", "mm_processor_kwargs", "spaces_between_special_tokens"),
    )
)
