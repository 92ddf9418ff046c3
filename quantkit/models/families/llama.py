"""Llama. Most other families subclass it, and override what differs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.blocks.base import Block
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.families.base import Family, refuse
from quantkit.models.layers import Activation, Attention, Norm, Projection, Rope, Site, Table
from quantkit.models.rope import read_rope
from quantkit.models.spec import Embedding, Sublayer


class Llama(Family, model_type="llama"):
    prefix = "model."
    aliases: ClassVar[Mapping[str, str]] = {prefix: ""}
    # The modules of each site, within a layer. One module in place of several is a fused tensor.
    modules: ClassVar[Mapping[str, Sequence[str]]] = {
        "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "o": ["self_attn.o_proj"],
        "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
        "down": ["mlp.down_proj"],
    }
    layer_norms: ClassVar[tuple[str, str]] = ("input_layernorm", "post_attention_layernorm")
    qk_norms: ClassVar[tuple[str, str]] = ("self_attn.q_norm", "self_attn.k_norm")
    attention_module = "self_attn"
    activation_setting, eps_setting = "hidden_act", "rms_norm_eps"
    gated = True  # whether its MLPs have a gate
    windowed = False  # whether it obeys sliding_window
    partial_rotary = False  # whether RoPE may leave some channels of a head as they are

    def embedding(self) -> Embedding:
        return Embedding(Table(f"{self.prefix}embed_tokens", self.config.vocab_size, self.width))

    def sublayers(self, layer: int) -> Sequence[Sublayer]:
        first, second = (self.norm(f"layers.{layer}.{module}") for module in self.layer_norms)
        mlp = Sublayer(f"layers.{layer}.mlp", layer, second, self.feed_forward(layer))
        return self.token_mixer(layer, first), mlp

    def token_mixer(self, layer: int, norm: Norm) -> Sublayer:
        return Sublayer(f"layers.{layer}.attention", layer, norm, self.self_attn(layer))

    def final_norm(self) -> Norm:
        return self.norm("norm")

    def self_attn(self, layer: int) -> SelfAttention:
        attention = self.attention(layer)
        qkv = self.site(layer, "qkv", self.width, *attention.widths)
        return SelfAttention(qkv, attention, self.site(layer, "o", attention.widths[0], self.width))

    def with_qk_norms(
        self, layer: int, block: SelfAttention, across_heads: bool = False
    ) -> SelfAttention:
        """Norms on each head of q and k, or over the whole of each."""
        attention = block.attention
        q_norm, k_norm = (
            self.norm(f"layers.{layer}.{module}", n if across_heads else attention.head_dim)
            for module, n in zip(self.qk_norms, attention.widths, strict=False)
        )
        return replace(block, q_norm=q_norm, k_norm=k_norm)

    def attention(self, layer: int) -> Attention:
        config = self.layer_config(layer)
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        if heads % kv_heads:
            raise refuse("num_key_value_heads", kv_heads)
        size = getattr(config, "head_dim", None) or self.width // heads
        name, rope = self.in_layer(layer, self.attention_module), self.rope(layer, size)
        if rope and 2 * len(rope.frequencies) != size and not self.partial_rotary:
            raise refuse("partial_rotary_factor", 2 * len(rope.frequencies) / size)
        sliding = self.windowed and self.layer_type(layer) == "sliding_attention"
        window = self.config.sliding_window if sliding else None
        return Attention(name, layer, heads, kv_heads, size, size**-0.5, rope, window)

    def feed_forward(self, layer: int) -> Block:
        return self.mlp(layer)

    def mlp(self, layer: int) -> Mlp:
        inner = self.mlp_width()
        gate_up = self.site(layer, "gate_up", self.width, *[inner] * (1 + self.gated))
        return Mlp(gate_up, self.mlp_activation(), self.site(layer, "down", inner, self.width))

    def mlp_width(self) -> int:
        return int(getattr(self.config, self.mlp_width_setting))

    def mlp_activation(self) -> Activation:
        return Activation(self.activation(self.activation_setting), self.gated)

    def layer_type(self, layer: int) -> str:
        """With no list in the config, a family that has a window has it in every layer."""
        listed = getattr(self.config, "layer_types", None)
        kind: str = listed[layer] if listed else "sliding_attention"
        if kind not in ("full_attention", "sliding_attention"):
            raise refuse("layer_types", kind)
        return kind

    def rope(self, layer: int, head_dim: int) -> Rope | None:
        return read_rope(self.layer_config(layer), head_dim, self.context, self.layer_type(layer))

    def has_bias(self, site: str) -> bool:
        return getattr(self.config, "attention_bias" if site in ("qkv", "o") else "mlp_bias", False)

    def norm(self, module: str, width: int | None = None) -> Norm:
        eps = getattr(self.config, self.eps_setting)
        return Norm(self.prefix + module, width or self.width, eps)

    def in_layer(self, layer: int, module: str) -> str:
        return f"{self.prefix}layers.{layer}.{module}"

    def site(self, layer: int, name: str, inputs: int, *outputs: int) -> Site:
        modules = [self.in_layer(layer, module) for module in self.modules[name]]
        sizes = zip(modules, outputs if len(modules) > 1 else [sum(outputs)], strict=True)
        parts = (Projection(module, inputs, size, self.has_bias(name)) for module, size in sizes)
        return Site(f"layers.{layer}.{name}", tuple(parts))
