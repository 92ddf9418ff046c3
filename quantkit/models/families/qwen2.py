"""Qwen2 and Qwen2.5: Llama with biases on q, k and v."""

from quantkit.models.families.llama import Llama


class Qwen2(Llama, model_type="qwen2"):
    windowed = True

    def has_bias(self, site: str) -> bool:
        return site == "qkv"
