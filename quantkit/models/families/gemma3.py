"""Gemma 3, alone and as the language model of its multimodal checkpoints."""

from quantkit.models.families.base import LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES
from quantkit.models.families.gemma2 import Gemma2
from quantkit.models.families.qwen3 import Qwen3


class Gemma3Text(Gemma2, Qwen3, model_type="gemma3_text"):
    """Qwen3's norms on q and k take the place of Gemma 2's soft caps."""

    refused = Qwen3.refused


class Gemma3(Gemma3Text, model_type="gemma3"):
    prefix, aliases = LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES
