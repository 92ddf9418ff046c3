"""The spec of a Medusa or EAGLE head. It is the same small layer for every family."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.layers import Activation, Attention, Norm, Projection, Rope, Site
from quantkit.models.ops import Batch, Ops, T
from quantkit.models.spec import Embedding, Head, ModelSpec, Part, Sublayer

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


@dataclass(frozen=True)
class DraftSpec(ModelSpec):
    """It has the target's token table and rows of its output layer, and stores the rest."""

    takes_hidden_states: ClassVar[bool] = True

    # Both read the pair [embedding | the target's hidden state].
    input_projection: Head
    attention: Sublayer | None  # EAGLE's

    def first_states(self, ops: Ops[T], batch: Batch[T]) -> T:
        assert batch.hidden_states is not None, "a draft head reads its target's hidden states"
        pair = ops.concat([self.embedding.forward(ops, batch), batch.hidden_states])
        x = self.input_projection.forward(ops, pair)
        return ops.add(x, self.attention.branch(ops, pair, batch)) if self.attention else x

    @property
    def own_parts(self) -> tuple[Head | Sublayer, ...]:
        """Those whose linear layers it stores."""
        return self.input_projection, *([self.attention] if self.attention else []), *self.sublayers

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.embedding, *self.own_parts, self.head

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for part in (*self.own_parts, self.head):
            shapes |= {name: (norm.width,) for norm in part.norms for name in norm.tensor_names}
            for layer in part.projections if part is not self.head else ():
                shapes[f"{layer.name}.weight"] = (layer.outputs, layer.inputs)
                shapes[f"{layer.name}.bias"] = (layer.outputs,)
        return shapes


def draft_vocabulary_site(width: int, tokens: int) -> Site:
    """The rows of an output layer that a proposer scores."""
    return Site("draft_vocabulary", (Projection("draft_vocabulary", width, tokens),))


def _head_spec(target: ModelSpec, shape: HeadShape, at: str, tokens: int) -> DraftSpec:
    width, last = target.width, target.head.norm

    def norm(name: str) -> Norm:
        return Norm(f"{at}.{name}", width, last.eps, last.centered)

    def site(name: str, inputs: int, outputs: int) -> Site:
        return Site(f"{at}.{name}", (Projection(f"{at}.{name}", inputs, outputs, bias=True),))

    # Files call the input projection "intake". Its norm takes each half of the pair on its own.
    projection, attention = Head(norm("intake.norm"), site("intake", 2 * width, width)), None
    if shape.method == "eagle":
        heads, dims, name = shape.attention_heads, shape.head_dim, f"{at}.attention"
        turns = (_ROPE_BASE ** (-i / shape.rotary_dim) for i in range(0, shape.rotary_dim, 2))
        rope = Rope(tuple(turns), 1.0, target.context)
        block = SelfAttention(
            site("attention.in", 2 * width, 3 * heads * dims),
            Attention(name, 0, heads, heads, dims, dims**-0.5, rope, shape.window),
            site("attention.out", heads * dims, width),
            Norm(f"{name}.q_norm", dims, last.eps),
            Norm(f"{name}.k_norm", dims, last.eps),
        )
        attention = Sublayer(name, 0, projection.norm, block)
    up, down = site("mlp.in", width, 2 * shape.inner), site("mlp.out", shape.inner, width)
    mlp = Sublayer(f"{at}.mlp", 0, norm("mlp.norm"), Mlp(up, Activation("silu", gated=True), down))
    embedding = Embedding(target.embedding.tokens, scale=target.embedding.scale)
    head = Head(norm("norm"), draft_vocabulary_site(width, tokens))
    return DraftSpec(
        target.family, target.dtype, target.context, embedding, (mlp,), head, projection, attention
    )


def head_specs(target: ModelSpec, shape: HeadShape, tokens: int) -> list[DraftSpec]:
    """`tokens` is the size of the draft vocabulary."""
    return [_head_spec(target, shape, f"heads.{i}", tokens) for i in range(shape.heads)]
