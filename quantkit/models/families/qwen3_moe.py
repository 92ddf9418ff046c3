"""Qwen3 with experts, alone and as the language model of Qwen3-VL."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from quantkit.formats.stack import Stack
from quantkit.models.families.mixture import Mixture
from quantkit.models.families.qwen3 import Qwen3
from quantkit.models.families.qwen3_vl import Qwen3Vl
from quantkit.models.layers import Routing
from quantkit.models.spec import ModelSpec


def has_experts(family: Mixture, layer: int) -> bool:
    due = (layer + 1) % family.count("decoder_sparse_step") == 0
    return due and family.config.num_experts > 0 and layer not in family.config.mlp_only_layers


class Qwen3Moe(Mixture, Qwen3, model_type="qwen3_moe"):
    refused: ClassVar = (*Qwen3.refused, "qkv_bias", "shared_expert_intermediate_size")
    assumed: ClassVar = {"use_qk_norm": True}
    expert_width_setting = "moe_intermediate_size"

    def is_sparse(self, layer: int) -> bool:
        return has_experts(self, layer)

    def routing(self) -> Routing:
        return replace(super().routing(), renormalize=self.config.norm_topk_prob)


class Qwen3VlMoe(Qwen3Moe, Qwen3Vl, model_type="qwen3_vl_moe"):
    assumed: ClassVar = {**Qwen3Moe.assumed, "norm_topk_prob": True}
    stacks_required = True

    def routing(self) -> Routing:
        return Mixture.routing(self)  # it always renormalizes

    def stacks(self, spec: ModelSpec) -> Sequence[Stack]:
        """The published ones are transposed. transformers goes by their shape, as this does."""
        plain = super().stacks(spec)
        return [*plain, *(replace(stack, transposed=True, required=False) for stack in plain)]
