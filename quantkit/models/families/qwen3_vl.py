"""The language model of Qwen3-VL."""

from quantkit.models.families.base import LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES
from quantkit.models.families.qwen3 import Qwen3


class Qwen3Vl(Qwen3, model_type="qwen3_vl"):
    """Its RoPE has three axes, but a text token has one position on all, which is plain RoPE."""

    prefix, aliases = LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES
    windowed = False
