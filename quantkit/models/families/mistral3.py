"""Ministral 3, and the language model of Mistral's multimodal checkpoints."""

from dataclasses import replace

from quantkit.models.families.base import LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES, refuse
from quantkit.models.families.mistral import Mistral
from quantkit.models.layers import Attention, QueryScaling


class Ministral3(Mistral, model_type="ministral3"):
    """Mistral with queries that grow with the logarithm of their position."""

    def attention(self, layer: int) -> Attention:
        attention, rope = super().attention(layer), self.config.rope_parameters
        if self.config.model_type != "ministral3" or not rope.get("llama_4_scaling_beta"):
            return attention
        scaling = QueryScaling(
            rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
        )
        return replace(attention, query_scaling=scaling)


class Mistral3(Ministral3, model_type="mistral3"):
    """It holds a Ministral 3, or in Mistral Small 3.1 and 3.2, a plain Mistral."""

    prefix, aliases = LANGUAGE_MODEL, LANGUAGE_MODEL_ALIASES

    def attention(self, layer: int) -> Attention:
        if self.config.model_type not in ("mistral", "ministral3"):
            raise refuse("text_config.model_type", self.config.model_type)
        return super().attention(layer)

    def is_tied(self) -> bool:
        """Published configs say so only in `text_config`, and the outer default is to tie."""
        return bool(self.raw.get("tie_word_embeddings", self.config.tie_word_embeddings))
