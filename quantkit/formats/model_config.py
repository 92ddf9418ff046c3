"""Reading config.json, and the files in which some quantizers keep their settings."""

from pathlib import Path
from typing import Any

from quantkit.formats.coding import HEAD
from quantkit.formats.files import read_json
from quantkit.formats.foreign import INDEX, WEIGHTS, unstated_method
from quantkit.formats.tensors import TensorFiles

SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


def read_config(folder: Path) -> dict[str, Any]:
    """config.json, with all that is said of the quantization under `quantization_config`."""
    config = read_json(folder / "config.json")
    if "compression_config" in config and not config.get("quantization_config"):
        config["quantization_config"] = config.pop("compression_config")
    text = config.get("text_config")
    if isinstance(text, dict) and (inner := text.pop("quantization_config", None)):
        config["quantization_config"] = config.get("quantization_config") or inner
    stated = config.get("quantization_config") or {}
    if (
        isinstance(stated, dict)
        and "quant_method" not in stated
        and (by := unstated_method(config))
    ):
        config["quantization_config"] = stated | {"quant_method": by}
    if (
        isinstance(stated, dict)
        and stated.get("quant_method") == "fp8"
        and "expert_dtype" in config
    ):
        config["quantization_config"] = {"expert_dtype": config["expert_dtype"]} | stated
    for name, method in SETTINGS_FILES.items():
        stated = config.get("quantization_config") or {}
        ours = isinstance(stated, dict) and stated.get("quant_method", method) == method
        if ours and (folder / name).is_file():
            beside = read_json(folder / name)
            config["quantization_config"] = {"quant_method": method} | beside | stated
    # transformers saves a multimodal config as tied by default, and unties a head that is stored.
    if isinstance(text, dict) and text.get("tie_word_embeddings") is False and _has_head(folder):
        config["tie_word_embeddings"] = False
    return config


def _has_head(folder: Path) -> bool:
    """As far as the files that are here tell."""
    whole = [folder / WEIGHTS] if (folder / WEIGHTS).is_file() else []
    names = TensorFiles(whole).entries or read_json(folder / INDEX, optional=True).get("weight_map")
    return any(f"{HEAD}." in name for name in names or ())
