"""Mistral: Llama with a sliding window, and never a bias."""

from quantkit.models.families.llama import Llama


class Mistral(Llama, model_type="mistral"):
    windowed = True

    def has_bias(self, site: str) -> bool:
        return False
