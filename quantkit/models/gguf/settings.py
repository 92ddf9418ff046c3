"""From a file's settings to a config for transformers, and the check that the two agree.

A config is only a guess until the header that an export of it would have matches the file's.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from quantkit.models.gguf.conversion import Conversion
from quantkit.models.gguf.file import GgufFile

_Config = dict[str, Any]
# A file's setting, and what configs call it.
_NAMES = {
    "context_length": ("max_position_embeddings",),
    "embedding_length": ("hidden_size",),
    "feed_forward_length": ("intermediate_size",),
    "attention.head_count": ("num_attention_heads",),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "norm_eps"),
    "attention.layer_norm_epsilon": ("layer_norm_epsilon",),
    "attention.scale": ("attention_multiplier",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logits_scaling",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "expert_count": ("num_local_experts", "num_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "ssm.conv_kernel": ("linear_conv_kernel_dim",),
    "ssm.state_size": ("linear_key_head_dim", "linear_value_head_dim"),
    "ssm.group_count": ("linear_num_key_heads",),
    "ssm.time_step_rank": ("linear_num_value_heads",),
    "shortconv.l_cache": ("conv_L_cache",),
}
# What llama.cpp takes for a setting that a file leaves out, where that changes the results.
_DEFAULTS: _Config = {
    "rope.freq_base": 10000.0,
    "rope.scaling.type": "none",
    "rope.scaling.factor": 1.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "attention.causal": True,
}
# Settings that limit the context, or that the shapes of the tensors settle.
_UNCHECKED = (
    *("context_length", "vocab_size", "block_count", "nextn_predict_layers"),
    *("feed_forward_length", "expert_shared_feed_forward_length", "expert_shared_count"),
)
# Converters write these also where they change nothing, which is wherever an export does not.
_IDLE = (
    *("attention.sliding_window", "n_deepstack_layers", "rope.dimension_", "ssm."),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),
)
_PATTERN, _RECURRENT = "attention.sliding_window_pattern", "attention.recurrent_layers"
_LLAMA_3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def depth(file: GgufFile) -> int:
    """Without the layers for multi-token prediction."""
    return int(file.settings["block_count"] - file.settings.get("nextn_predict_layers", 0))


def _stated(file: GgufFile) -> dict[str, Any]:
    """With the defaults. Outside latent attention, YaRN's two magnitudes are one to llama.cpp."""
    settings: dict[str, Any] = _DEFAULTS | file.settings
    if "attention.kv_lora_rank" not in settings:
        multiplier = settings.pop("rope.scaling.yarn_log_multiplier", 0)
        stretch = math.log(settings["rope.scaling.factor"] or 1)
        settings["rope.scaling.attn_factor"] /= 1 + 0.1 * multiplier * stretch
    return settings


def _marked(file: GgufFile, pattern: int | list[bool]) -> list[bool]:
    """By layer. A period marks all layers but every nth."""
    if isinstance(pattern, list):
        return pattern[: depth(file)]
    return [(layer + 1) % pattern != 0 for layer in range(depth(file))]


def _one(value: Any) -> Any:
    """Of a setting that may be listed by layer, with 0 for those that lack the block."""
    return max(value) if isinstance(value, list) else value


def _rope(file: GgufFile, head_dim: int) -> _Config:
    settings, tensors = _stated(file), file.tensors
    rope: _Config = {"rope_type": "default", "rope_theta": settings["rope.freq_base"]}
    if (turned := settings.get("rope.dimension_count", head_dim)) != head_dim:
        rope["partial_rotary_factor"] = (turned + 0.5) / head_dim  # which is rounded down again
    if original := settings.get("rope.scaling.original_context_length"):
        rope["original_max_position_embeddings"] = original
    if beta := settings.get("attention.temperature_scale"):
        rope["llama_4_scaling_beta"] = beta
    magnitude, factor = settings["rope.scaling.attn_factor"], settings["rope.scaling.factor"]
    if "rope_freqs.weight" in tensors:
        factor = tensors["rope_freqs.weight"].read().max().item()
        return rope | _LLAMA_3 | {"rope_type": "llama3", "factor": factor}
    if "rope_factors_long.weight" in tensors:
        for reach in ("long", "short"):
            rope[f"{reach}_factor"] = tensors[f"rope_factors_{reach}.weight"].read()[0].tolist()
        factor = settings["context_length"] / settings["rope.scaling.original_context_length"]
        return rope | {"rope_type": "longrope", "factor": factor, "attention_factor": magnitude}
    if (kind := settings["rope.scaling.type"]) == "yarn":
        rope["attention_factor"] = magnitude * (1 + 0.1 * math.log(factor))
    return rope if kind == "none" else rope | {"rope_type": kind, "factor": factor}


def _layer_types(file: GgufFile, pattern: int | list[bool], other: str) -> list[str]:
    return [other if each else "full_attention" for each in _marked(file, pattern)]


def _windows(file: GgufFile, period: int) -> _Config:
    window = file.settings.get("attention.sliding_window")
    pattern = file.settings.get(_PATTERN, period) if window else 1
    layers = _layer_types(file, pattern, "sliding_attention")
    return {"layer_types": layers} | ({"sliding_window": window} if window else {})


def _two_ropes(file: GgufFile, config: _Config, local_base: float) -> _Config:
    theta = file.settings.get("rope.freq_base_swa", local_base)
    local = {"rope_type": "default", "rope_theta": theta}
    return {
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local}
    }


def _gemma(config: _Config, deepest: int) -> _Config:
    """llama.cpp knows by its depth the one size whose attention scale goes by its width."""
    by_width = config["hidden_size"] // config["num_attention_heads"]
    size = by_width if config["num_hidden_layers"] == deepest else config["head_dim"]
    return {"query_pre_attn_scalar": size}


def _delta(file: GgufFile, config: _Config) -> _Config:
    period = file.settings.get("full_attention_interval", 4)
    pattern = file.settings.get(_RECURRENT, period)
    return {"layer_types": _layer_types(file, pattern, "linear_attention")}


def _lfm2(file: GgufFile, config: _Config) -> _Config:
    convolves = [not heads for heads in file.settings["attention.head_count_kv"]]
    return {"layer_types": _layer_types(file, convolves, "conv"), "block_auto_adjust_ff_dim": False}


def _gemma3(file: GgufFile, config: _Config) -> _Config:
    return _gemma(config, 62) | _windows(file, 6) | _two_ropes(file, config, 10000.0)


def _olmo(file: GgufFile, config: _Config) -> _Config:
    return _windows(file, 4) | _two_ropes(file, config, config["rope_parameters"]["rope_theta"])


def _llama(file: GgufFile, config: _Config) -> _Config:
    return {"model_type": "mixtral"} if config.get("num_experts") else {}


def _plain(file: GgufFile, config: _Config) -> _Config:
    return {}


# The architectures whose header says enough: a model_type, and what else its config needs.
_FAMILIES: Mapping[str, tuple[str, Callable[[GgufFile, _Config], _Config]]] = {
    "gemma2": ("gemma2", lambda file, config: _gemma(config, 46) | _windows(file, 2)),
    "gemma3": ("gemma3_text", _gemma3),
    "gpt-oss": ("gpt_oss", lambda file, config: _windows(file, 2)),
    "gpt2": ("gpt2", lambda file, config: {"n_inner": config["intermediate_size"]}),
    "granite": ("granite", _plain),
    "granitemoe": ("granitemoe", _plain),
    "lfm2": ("lfm2", _lfm2),
    "llama": ("llama", _llama),
    "minimax-m2": ("minimax_m2", _plain),
    "mistral3": ("ministral3", _plain),
    "olmo2": ("olmo3", _olmo),
    "phi3": ("phi3", _plain),
    "qwen2": ("qwen2", _plain),
    "qwen3": ("qwen3", _plain),
    "qwen35": ("qwen3_5_text", _delta),
    "qwen35moe": ("qwen3_5_moe_text", _delta),
    "qwen3moe": ("qwen3_moe", _plain),
    "qwen3next": ("qwen3_next", _delta),
    "smollm3": ("smollm3", _plain),
}


def guess_config(file: GgufFile) -> _Config | None:
    """None for an architecture that needs the config of the model that the file was made from."""
    if file.architecture not in _FAMILIES:
        return None
    model_type, particulars = _FAMILIES[file.architecture]
    stated = {key: _one(x) for key, x in file.settings.items() if key in _NAMES}
    config = {name: value for key, value in stated.items() for name in _NAMES[key]}
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")) | {
        "model_type": model_type,
        "num_hidden_layers": depth(file),
        "rope_parameters": _rope(file, config["head_dim"]),
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
        "norm_topk_prob": True,
    }
    if original := config["rope_parameters"].get("original_max_position_embeddings"):
        config["original_max_position_embeddings"] = original  # where Phi-3 has it
    return config | particulars(file, config)


def _same(ours: Any, theirs: Any) -> bool:
    """Either may be one value for all layers, or a list."""
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) <= len(theirs) and all(map(_same, ours, theirs))
    if isinstance(ours, list) or isinstance(theirs, list):
        many, one = (ours, theirs) if isinstance(ours, list) else (theirs, ours)
        return all(_same(each, one) for each in many if each)
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-5)
    return bool(ours == theirs)


def compare_settings(file: GgufFile, conversion: Conversion) -> tuple[str | None, list[str]]:
    """How the file differs from the converted model, if it does, and its unknown settings."""
    own = conversion.key("")
    written = conversion.writer.kv_data[0].items()
    ours = _DEFAULTS | {k.removeprefix(own): x.value for k, x in written if k.startswith(own)}
    theirs = {k: x for k, x in _stated(file).items() if k not in _UNCHECKED}
    for side in (ours, theirs):
        if period := side.pop("full_attention_interval", None):
            side.setdefault(_RECURRENT, period)
        side |= {key: _marked(file, side[key]) for key in (_PATTERN, _RECURRENT) if key in side}
    unknown = [own + key for key in theirs if key not in ours and not key.startswith(_IDLE)]
    for key, value in theirs.items():
        if key in ours and not _same(ours[key], value):
            return f"its {own}{key} is {value!r:.80}, not {ours[key]!r:.80}", unknown
    return None, unknown
