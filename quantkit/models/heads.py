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
    width, last_norm = target.width, target.head.norm

    def norm(name: str) -> Norm:
        return Norm(f"{at}.{name}.norm", width, last_norm.eps)

    def sublayer(name: str, mix: Attention | Mlp, wide: int, mixed: int) -> Sublayer:
        first = Projection(f"{at}.{name}.in", width, wide, bias=True)
        second = Projection(f"{at}.{name}.out", mixed, width)
        sites = [Site(projection.name, (projection,)) for projection in (first, second)]
        return Sublayer(f"{at}.{name}", norm(name), sites[0], mix, sites[1])

    sublayers = [sublayer("mlp", Mlp("silu", gated=True), 2 * shape.inner, shape.inner)]
    if shape.method == "eagle":
        turns = (_ROPE_BASE ** (-i / shape.rotary_dim) for i in range(0, shape.rotary_dim, 2))
        heads, head_dim = shape.attention_heads, shape.head_dim
        rope = Rope(tuple(turns), 1.0, target.context)
        mix = Attention(at, 0, heads, heads, head_dim, head_dim**-0.5, rope, shape.window)
        sublayers.insert(0, sublayer("attention", mix, sum(mix.widths), heads * head_dim))
    intake = (
        Head(norm("token"), Projection(f"{at}.token", width, width)),
        Head(last_norm, Projection(f"{at}.features", width, width, bias=True)),
    )
    head = replace(target.head, norm=replace(last_norm, name=f"{at}.norm", offset=0.0))
    return replace(
        target,
        embedding=Embedding(target.embedding.tokens, scale=target.embedding.scale),
        intake=intake,
        sublayers=tuple(sublayers),
        head=with_shortlist(head, shortlist),
    )


def head_specs(target: ModelSpec, shape: HeadShape, shortlist: int) -> list[ModelSpec]:
    """They share the target's token table, last norm and output layer, and store the rest."""
    return [_head_spec(target, shape, f"heads.{i}", shortlist) for i in range(shape.heads)]


def stored_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """The tensors that are a head's own."""
    assert spec.intake, "only a head has an intake"
    token, features = spec.intake
    norms = [token.norm, *(sublayer.norm for sublayer in spec.sublayers), spec.head.norm]
    shapes: dict[str, tuple[int, ...]]
    shapes = {name: (spec.width,) for norm in norms for name in norm_tensors(norm)}
    inner = [projection for site in spec.sites for projection in site.projections]
    for projection in (token.projection, features.projection, *inner):
        shapes[f"{projection.name}.weight"] = (projection.outputs, projection.inputs)
        if projection.bias:
            shapes[f"{projection.name}.bias"] = (projection.outputs,)
    return shapes
