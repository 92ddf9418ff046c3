"""From config.json to the class of transformers that runs it. No model's own code is ever run.

transformers is imported only when it is needed, since every command imports this file.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from quantkit.errors import NoFamilyError
from quantkit.models.families import WRITES_TEXT
from quantkit.models.families.base import read_float

# Each could make transformers fetch and run code, from the model's folder or from the Hub.
_NAMES_CODE = re.compile(r"auto_map|_?(attn|experts)_implementation(_internal)?")
_TOKEN_SETTING = re.compile(r"token_(id|index)$")
_CONTEXT_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


@contextmanager
def quietly() -> Iterator[None]:
    """transformers' advice on faster kernels and on its own arguments is of no use to our users."""
    import transformers

    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)


def _without_code_or_quantization(entry: dict[str, Any]) -> object:
    kept = (key for key in entry if key != "quantization_config" and not _NAMES_CODE.fullmatch(key))
    return read_float({key: entry[key] for key in kept})


def read_config(raw: Mapping[str, Any]) -> Any:
    """As that of a float model."""
    import transformers

    if not (kind := raw.get("model_type")):
        raise ValueError("it has no model_type")
    if kind not in transformers.CONFIG_MAPPING:
        own = "Its own Python files (auto_map) are never run. " * ("auto_map" in raw)
        raise NoFamilyError(
            f"The model_type {kind!r} is not supported by quantkit, nor by transformers "
            f"{transformers.__version__}. {own}If a later transformers has it, upgrade that."
        )
    settings = json.loads(json.dumps(raw), object_hook=_without_code_or_quantization)
    config = transformers.AutoConfig.for_model(**settings)
    if "text_config" in raw or "text_config" not in config.sub_configs:
        return config
    text = config.get_text_config(decoder=True)
    sizes = (key for key, x in raw.items() if type(x) is int and not _TOKEN_SETTING.search(key))
    for setting in sizes:
        if getattr(text, setting, raw[setting]) != raw[setting]:
            raise NoFamilyError(
                f"transformers reads the settings of {kind} under text_config, and would ignore "
                f"this config.json's {setting}. Use the config that is published for transformers."
            )
    return config


def find_class(config: Any) -> Any:
    """The class that the weights were saved from, if that writes text."""
    import transformers

    mappings = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    )
    classes = [each[type(config)] for each in mappings if type(config) in each]
    stated = (config.architectures or ["ForCausalLM"])[0]
    chosen = [each for each in classes if each.__name__ == stated]
    named = getattr(transformers, stated, None) if stated.endswith("ForCausalLM") else None
    if not chosen and getattr(named, "config_class", None) is type(config):
        return named  # the text model of a wrapper, which has no auto class of its own
    if not chosen and stated.endswith(WRITES_TEXT) and not hasattr(transformers, stated):
        chosen = classes  # it has the name that its makers' code gave it
    if not chosen or (config.is_encoder_decoder and chosen[0] is not _causal_class(config)):
        raise NoFamilyError(
            f"The architecture {config.architectures or 'unnamed'} (model_type "
            f"{config.model_type!r}) is not supported. Use a causal language model."
        )
    return chosen[0]


def _causal_class(config: Any) -> Any:
    import transformers

    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def stated_context(text: Any) -> int | None:
    """None for a model that has no limit, as recurrent ones and those with ALiBi do."""
    lengths = (getattr(text, setting, None) for setting in _CONTEXT_SETTINGS)
    stated = next((length for length in lengths if isinstance(length, int) and length > 0), None)
    rope = getattr(text, "rope_parameters", None) or {}
    if stated and rope.get("rope_type") in ("yarn", "dynamic") and rope.get("factor"):
        original = rope.get("original_max_position_embeddings") or stated
        return max(stated, int(rope["factor"] * original))
    return stated


def steady_length(text: Any) -> int | None:
    """Beyond so many tokens, dynamic RoPE and LongRoPE change the frequencies of earlier ones."""
    rope = getattr(text, "rope_parameters", None) or {}
    for settings in (rope, *(each for each in rope.values() if isinstance(each, dict))):
        if settings.get("rope_type") in ("dynamic", "longrope"):
            original = settings.get("original_max_position_embeddings")
            return int(original or text.max_position_embeddings)
    return None
