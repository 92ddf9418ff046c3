"""Kimi K2, and the language model of Kimi K2.5. Both are DeepSeek-V3 in other sizes."""

from collections.abc import Mapping
from typing import Any, ClassVar

from quantkit.models.families.base import LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES, refuse
from quantkit.models.families.deepseek_v3 import DeepseekV3


class KimiK2(DeepseekV3, model_type="kimi_k2"):
    def __init__(self, raw: Mapping[str, Any], context: int | None) -> None:
        super().__init__({**raw, "model_type": "deepseek_v3"}, context)  # as transformers knows it


class KimiK25(DeepseekV3, model_type="kimi_k25"):
    prefix, aliases = LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES
    # Saving, transformers gives these the published name of the vision tower's layers.
    renames: ClassVar = {".layers.": ".blocks."}

    def __init__(self, raw: Mapping[str, Any], context: int | None) -> None:
        super().__init__(raw, context)
        if self.config.model_type != "deepseek_v3":
            raise refuse("text_config.model_type", self.config.model_type)
