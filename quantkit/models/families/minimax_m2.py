"""MiniMax-M2: Mixtral with a sigmoid router, and norms over the whole of q and of k."""

from dataclasses import replace
from typing import ClassVar

import torch

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.blocks.experts import Experts
from quantkit.models.families.base import refuse
from quantkit.models.families.mixtral import Mixtral
from quantkit.models.layers import Routing, Vector


class MiniMaxM2(Mixtral, model_type="minimax_m2"):
    refused: ClassVar = (*Mixtral.refused, "shared_intermediate_size", "sliding_window")
    assumed: ClassVar = {
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "use_qk_norm": True,
        "use_routing_bias": True,
    }
    default_dtype = torch.bfloat16  # the published configs state none
    windowed, partial_rotary = False, True

    def self_attn(self, layer: int) -> SelfAttention:
        if 0 in (getattr(self.config, "attn_type_list", None) or ()):  # lightning attention
            raise refuse("an entry of attn_type_list", 0)
        return self.with_qk_norms(layer, super().self_attn(layer), across_heads=True)

    def routing(self) -> Routing:
        return replace(super().routing(), scoring="sigmoid")

    def experts(self, layer: int) -> Experts:
        block = super().experts(layer)
        name = self.in_layer(layer, "block_sparse_moe.e_score_correction_bias")
        return replace(block, bias=Vector(name, len(block.routed)))
