"""From config.json to a `ModelSpec`. Each family is one file here, and needs no listing."""

from collections.abc import Mapping
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from quantkit.errors import NoFamilyError
from quantkit.models.families.base import FAMILIES, Family

WRITES_TEXT = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")  # defining a family registers it


def read_family(raw: Mapping[str, Any], context: int | None = None) -> Family:
    """The family of this config.json, for sequences of at most `context` tokens."""
    architectures = raw.get("architectures") or ["ForCausalLM"]
    if raw.get("model_type") not in FAMILIES or not architectures[0].endswith(WRITES_TEXT):
        raise NoFamilyError(
            f"The architecture {raw.get('architectures') or 'unnamed'} (model_type "
            f"{raw.get('model_type')!r}) is not supported here, since it has no family in "
            "quantkit. A causal language model that transformers has can still be quantized, "
            "scored and served, on one rank and with no adapter. For the rest, use one whose "
            f"model_type is among: {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[raw["model_type"]](raw, context)
