"""LoRA adapters in PEFT's format."""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.coding import PLAIN, unknown_keys
from quantkit.formats.files import read_json, write_json
from quantkit.formats.foreign import ADAPTER_CONFIG, ADAPTER_WEIGHTS, not_an_adapter
from quantkit.formats.tensors import TensorFiles
from quantkit.formats.zero_tail import check_tail
from quantkit.phrases import name_some

_log = logging.getLogger(__name__)
WEIGHTS = ADAPTER_WEIGHTS
_PREFIX = "base_model.model."
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(A\.weight|B\.weight|B\.bias)")
# Settings under which an adapter is more than a low-rank term beside a linear layer.
_REFUSED = (
    "use_dora",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
# Those that are read, that the tensors tell too, or that matter only in training.
_KNOWN = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "bias"),
    *("rank_pattern", "alpha_pattern", "use_rslora", "lora_bias", "fan_in_fan_out", "auto_mapping"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "peft_version"),
    *("init_lora_weights", "lora_dropout", "inference_mode", "megatron_config", "megatron_core"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("velora_config", "qalora_group_size", "runtime_config", "ensure_weight_tying"),
}
# Initialisations that take their low-rank part out of the model's own weights.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "astra", "lora_ga")
MERGE = "Merge it into the float model with peft's `merge_and_unload`, and quantize that."


@dataclass(frozen=True)
class Lora:
    """It adds x @ down' @ up' + bias to one module's output."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    bias: Tensor | None = None


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / ADAPTER_CONFIG).is_file():
        raise QuantkitError(not_an_adapter(folder))
    config = read_json(folder / ADAPTER_CONFIG)
    if "lora_parameters" in config:  # MLX gives its own config the same name
        raise QuantkitError(not_an_adapter(folder))
    if (kind := config.get("peft_type")) != "LORA":
        raise QuantkitError(f"{folder} has the peft_type {kind!r}, and only LORA is run. {MERGE}")
    if targets := config.get("target_parameters"):
        raise QuantkitError(
            f"The adapter {folder} sets target_parameters to {targets!r}, as one on routed experts "
            f"or routers does, and quantkit runs adapters only on other linear layers. {MERGE}"
        )
    used = [key for key in _REFUSED if config.get(key)]
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        used.append("init_lora_weights")
    if used:
        raise QuantkitError(
            f"The adapter {folder} sets {used[0]} to {config[used[0]]!r}, so it is more than a "
            f"low-rank term beside the model's weights. {MERGE}"
        )
    if unknown := [key for key in unknown_keys(config, _KNOWN) if config[key] is not False]:
        _log.warning(
            f"The adapter {folder} sets {name_some(unknown, 8)}, which quantkit does not know. "
            "It is run as plain LoRA."
        )
    return config


def _scaling(config: Mapping[str, Any], module: str, rank: int) -> float:
    def setting(key: str, patterns: str) -> Any:
        by_pattern = (config.get(patterns) or {}).items()
        found = (value for name, value in by_pattern if re.fullmatch(rf"(.*\.)?({name})", module))
        return next(found, config.get(key, 8))

    if (stated := setting("r", "rank_pattern")) != rank:
        raise ValueError(f"it gives {module} the rank {stated!r}, and its weights have {rank}")
    scaling = float(setting("lora_alpha", "alpha_pattern"))
    return scaling / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _join(config: Mapping[str, Any], module: str, parts: Mapping[str, Tensor]) -> Lora:
    down, up, bias = (parts.get(key) for key in ("A.weight", "B.weight", "B.bias"))
    if down is None or up is None or down.shape[:-1] != up.shape[1:] or up.dim() != 2:
        raise ValueError(f"{module} has no lora_A and lora_B that fit each other")
    if bias is not None and bias.shape != up.shape[:1]:
        raise ValueError(f"the bias of {module} does not fit its lora_B")
    scaling = _scaling(config, module, len(down))
    if not math.isfinite(scaling) or not all(part.isfinite().all() for part in parts.values()):
        raise ValueError(f"{module} holds NaN or infinity")
    return Lora(down, up * scaling, None if bias is None else bias * scaling)


def read_modules(folder: Path, config: Mapping[str, Any]) -> dict[str, Lora]:
    """By module name, in float32, with PEFT's scaling multiplied in."""
    if not (folder / WEIGHTS).is_file():
        raise QuantkitError(not_an_adapter(folder))
    files = TensorFiles([folder / WEIGHTS])
    check_tail(files.entries, ignore="lora_B")  # which starts at zero, and may never be trained
    modules: dict[str, dict[str, Tensor]] = {}
    for name in files.entries:
        if not (match := _TENSOR.fullmatch(name)):
            raise QuantkitError(
                f"The adapter {folder} holds {name.removeprefix(_PREFIX)}, which is no low-rank "
                f"term of a linear layer. {MERGE}"
            )
        if (dtype := files.entries[name].dtype) not in PLAIN:
            raise QuantkitError(
                f"The adapter {folder} stores {name.removeprefix(_PREFIX)} as {dtype}, and "
                "quantkit reads only float adapters. Save it in bfloat16 or float32."
            )
        modules.setdefault(match[1], {})[match[2]] = files.read(name).float()
    try:
        if not modules:
            raise ValueError("it holds no weights")
        return {module: _join(config, module, parts) for module, parts in modules.items()}
    except (ValueError, TypeError, AttributeError, ZeroDivisionError, re.error) as error:
        raise QuantkitError(
            f"The adapter {folder} is not sound: {error}. Copy or save it again."
        ) from None


def write_adapter(
    folder: Path, modules: Mapping[str, Lora], base: str, revision: str | None, transposed: bool
) -> None:
    """The modules share a rank, and have no bias. `transposed` says how `base` stores weights."""
    tensors = {
        f"{_PREFIX}{name}.lora_{side}.weight": weight.detach().cpu().contiguous().clone()
        for name, lora in modules.items()
        for side, weight in (("A", lora.down), ("B", lora.up))
    }
    # `save_file` would leave it readable by its owner alone.
    (folder / WEIGHTS).write_bytes(save(tensors, {"format": "pt"}))
    [rank] = {len(lora.down) for lora in modules.values()}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": transposed,
        "inference_mode": True,
        # Whole names, since a vision tower has layers whose names end in the same way.
        "target_modules": list(modules),
    }
    write_json(folder / ADAPTER_CONFIG, config)
