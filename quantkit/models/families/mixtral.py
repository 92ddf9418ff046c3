"""Mixtral: Mistral with experts."""

from typing import ClassVar

from quantkit.models.families.mistral import Mistral
from quantkit.models.families.mixture import Mixture


class Mixtral(Mixture, Mistral, model_type="mixtral"):
    router_module = "block_sparse_moe.gate"
    experts_module = "block_sparse_moe.experts"
    expert_modules = "w1", "w3", "w2"
    renames: ClassVar = {
        ".block_sparse_moe.": ".mlp.",
        ".w1": ".gate_proj",
        ".w2": ".down_proj",
        ".w3": ".up_proj",
    }
