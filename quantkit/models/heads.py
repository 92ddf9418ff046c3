"""The `ModelSpec` of a Medusa or EAGLE head. It is the same small layer for every family."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from quantkit.models.model import norm_tensors
from quantkit.models.spec import (
    Attention,
    Embedding,
    Head,
    Mlp,
    ModelSpec,
    Norm,
    Projection,
    Rope,
    Site,
    Sublayer,
)

METHODS = ("eagle", "medusa")
_ROPE_BASE = 10_000


@dataclass(frozen=True, kw_only=True)
class HeadShape:
    method: str
    heads: int  # Medusa's places ahead; EAGLE has one head
    inner: int  # channels of the MLP
    attention_heads: int = 0  # this and the rest are for EAGLE alone
    head_dim: int = 0
    rotary_dim: int = 0  # the channels of a head that RoPE turns; the others match by content
    window: int = 0

    @staticmethod
    def read(config: Mapping[str, Any]) -> "HeadShape | None":
        """None unless every setting is there and makes sense."""
        sizes = {field.name: config.get(field.name, -1) for field in fields(HeadShape)[1:]}
        whole = all(type(size) is int and 0 <= size < 1 << 20 for size in sizes.values())
        if config.get("method") not in METHODS or not whole:
            return None
        shape = HeadShape(method=config["method"], **sizes)
        if shape.method == "medusa":
            return shape if shape.inner and 0 < shape.heads <= 64 else None
        turnable = shape.rotary_dim <= shape.head_dim and shape.rotary_dim % 2 == 0
        return shape if all(sizes.values()) and shape.heads == 1 and turnable else None


def with_shortlist(head: Head, count: int) -> Head:
    return replace(head, projection=Projection("shortlist", head.projection.inputs, count))


def _head_spec(target: ModelSpec, shape: HeadShape, at: str, shortlist: int) -> ModelSpec:
    width = target.width

    def norm(name: str) -> Norm:
        return replace(target.head.norm, name=f"{at}.{name}", offset=0.0)

    def site(name: str, inputs: int, outputs: int) -> Site:
        return Site(f"{at}.{name}", (Projection(f"{at}.{name}", inputs, outputs, bias=True),))

    # Its norm takes the embedding and the hidden_states each on their own, as two runs of channels.
    input_projection = Head(norm("intake.norm"), *site("intake", 2 * width, width).projections)
    up, down = site("mlp.in", width, 2 * shape.inner), site("mlp.out", shape.inner, width)
    sublayers = [Sublayer(f"{at}.mlp", norm("mlp.norm"), up, Mlp("silu", gated=True), down)]
    if shape.method == "eagle":
        heads, dims, name = shape.attention_heads, shape.head_dim, f"{at}.attention"
        turns = (_ROPE_BASE ** (-i / shape.rotary_dim) for i in range(0, shape.rotary_dim, 2))
        rope = Rope(tuple(turns), 1.0, target.context)
        q_norm, k_norm = (Norm(f"{name}.{x}_norm", dims, input_projection.norm.eps) for x in "qk")
        mix = Attention(name, 0, heads, heads, dims, dims**-0.5, rope, shape.window, q_norm, k_norm)
        qkv = site("attention.in", 2 * width, 3 * heads * dims)
        out = site("attention.out", heads * dims, width)
        sublayers.insert(0, Sublayer(name, input_projection.norm, qkv, mix, out))
    return replace(
        target,
        embedding=Embedding(target.embedding.tokens, scale=target.embedding.scale),
        input_projection=input_projection,
        sublayers=tuple(sublayers),
        head=with_shortlist(replace(target.head, norm=norm("norm")), shortlist),
    )


def head_specs(target: ModelSpec, shape: HeadShape, shortlist: int) -> list[ModelSpec]:
    """They share the target's token table and output layer, and store the rest."""
    return [_head_spec(target, shape, f"heads.{i}", shortlist) for i in range(shape.heads)]


def stored_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """The tensors that are a head's own."""
    assert spec.input_projection, "only a head has an intake"
    shapes: dict[str, tuple[int, ...]] = {}
    parts: list[Head | Sublayer] = [spec.input_projection, *spec.sublayers, spec.head]
    for part in parts:
        shapes |= {name: (norm.width,) for norm in part.norms for name in norm_tensors(norm)}
        for layer in part.projections if part is not spec.head else ():
            shapes[f"{layer.name}.weight"] = (layer.outputs, layer.inputs)
            shapes[f"{layer.name}.bias"] = (layer.outputs,)
    return shapes
