"""Phi-3 and Phi-4: Mistral with fused tensors, and RoPE on part of each head."""

from typing import ClassVar

from quantkit.models.families.mistral import Mistral


class Phi3(Mistral, model_type="phi3"):
    modules: ClassVar = {
        **Mistral.modules,
        "qkv": ["self_attn.qkv_proj"],
        "gate_up": ["mlp.gate_up_proj"],
    }
    partial_rotary = True
