"""Which of a model's tensors goes under which of llama.cpp's names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from quantkit.export.gguf.architecture import Architecture, query_gain
from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.blocks.experts import Experts
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.blocks.mlp_with_experts import MlpWithExperts
from quantkit.models.blocks.per_layer_gate import PerLayerGate
from quantkit.models.layers import Norm, Projection, Table
from quantkit.models.model import Model
from quantkit.models.spec import Sublayer


@dataclass(frozen=True)
class Floats:
    """A small tensor, which llama.cpp wants in float32."""

    name: str
    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)


@dataclass(frozen=True)
class TokenTable:
    """An embedding or a float head."""

    name: str
    table: Table

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.rows, self.table.width


@dataclass(frozen=True)
class Matrix:
    """The weight of a linear layer, or those of the same layer in every expert."""

    name: str
    layers: Sequence[Projection]
    rows: Tensor | None = None  # those that it takes of each, in its order

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.layers[0]
        each = first.outputs if self.rows is None else len(self.rows), first.inputs
        return (len(self.layers), *each) if len(self.layers) > 1 else each


Entry = Floats | TokenTable | Matrix


def _interleaved(rows: int, head_dim: int) -> Tensor:
    """In each head, rows i and i + head_dim / 2 become neighbours."""
    return torch.arange(rows).view(-1, 2, head_dim // 2).transpose(1, 2).flatten()


class Tensors:
    """Only small tensors are read here. The rest are named, to be read when they are due."""

    def __init__(self, model: Model, architecture: Architecture) -> None:
        self._model, self._spec, self._architecture = model, model.spec, architecture

    def __iter__(self) -> Iterator[Entry]:
        spec, head = self._spec, self._spec.head.projection
        yield TokenTable("token_embd.weight", spec.embedding.tokens)
        if positions := spec.embedding.positions:
            yield self._floats("position_embd.weight", positions.tensor_name)
        if per_layer := spec.per_layer:
            table = replace(per_layer.table, rows=spec.vocabulary)  # no token reaches any further
            yield TokenTable("per_layer_token_embd.weight", table)
            yield from self._linear("per_layer_model_proj", per_layer.projections)
            yield from self._norm("per_layer_proj_norm", per_layer.norm)
        for sublayer in spec.sublayers:
            yield from self._sublayer(f"blk.{sublayer.layer}", sublayer)
        yield from self._norm("output_norm", spec.head.norm)
        if self._model.scheme(head):
            yield from self._linear("output", [head])
        elif not (spec.tied and self._architecture.ties):
            yield TokenTable("output.weight", Table(head.name, head.outputs, head.inputs))

    def _sublayer(self, at: str, sublayer: Sublayer) -> Iterator[Entry]:
        block, before, after = sublayer.block, self._architecture.mlp_norm, "post_ffw_norm"
        match block:
            case SelfAttention():
                before, after = "attn_norm", "post_attention_norm"
                inner = self._attention(at, block)
            case Mlp():
                inner = self._mlps(at, [block])
            case Experts():
                inner = self._experts(at, block)
            case MlpWithExperts():
                inner = self._mlp_with_experts(at, block)
            case PerLayerGate():
                after = "post_norm"
                gate = self._linear(f"{at}.inp_gate", block.gate.projections)
                inner = chain(gate, self._linear(f"{at}.proj", block.out.projections))
            case _:
                raise self._architecture.refuse(sublayer.name)
        yield from self._norm(f"{at}.{before}", sublayer.norm)
        yield from inner
        yield from self._norm(f"{at}.{after}", sublayer.post_norm)
        if sublayer.stream_scale:
            yield self._floats(f"{at}.layer_output_scale.weight", sublayer.stream_scale.name)

    def _attention(self, at: str, block: SelfAttention) -> Iterator[Entry]:
        attention, (first, last) = block.attention, block.sites
        gain = query_gain(self._architecture, self._spec, attention)
        yield from self._norm(f"{at}.attn_q_norm", block.q_norm, gain)
        yield from self._norm(f"{at}.attn_k_norm", block.k_norm)
        if attention.sinks:
            yield self._floats(f"{at}.attn_sinks.weight", attention.sinks.name)
        # A layer of Gemma 4 may lack v, or both k and v, and llama.cpp does without them too.
        names = ["qkv"] if self._architecture.fused else ["q", "k", "v"]
        for name, layer in zip(names, first.projections, strict=False):
            turned = self._architecture.interleaved and name != "v"
            rows = _interleaved(layer.outputs, attention.head_dim) if turned else None
            yield from self._linear(f"{at}.attn_{name}", [layer], rows)
        yield from self._linear(f"{at}.attn_output", last.projections)

    def _experts(self, at: str, block: Experts) -> Iterator[Entry]:
        router = block.router
        yield Floats(f"{at}.ffn_gate_inp.weight", self._model.linear(router).matrix)
        if router.bias:
            yield self._floats(f"{at}.ffn_gate_inp.bias", f"{router.name}.bias")
        if block.bias:
            yield self._floats(f"{at}.exp_probs_b.bias", block.bias.name)
        if block.gain:
            yield self._floats(f"{at}.ffn_down_exps.scale", block.gain.name)
        if block.router_norm:
            yield self._floats(f"{at}.ffn_gate_inp.scale", block.router_norm.tensor_names[0])
        yield from self._norm(f"{at}.pre_ffw_norm_2", block.norm)
        yield from self._mlps(at, block.routed, "_exps")
        if block.shared:
            yield from self._mlps(at, [block.shared], "_shexp")

    def _mlp_with_experts(self, at: str, block: MlpWithExperts) -> Iterator[Entry]:
        yield from self._norm(f"{at}.ffn_norm", block.mlp_norm)
        yield from self._mlps(at, [block.mlp])
        yield from self._norm(f"{at}.post_ffw_norm_1", block.mlp_post_norm)
        yield from self._experts(at, block.experts)
        yield from self._norm(f"{at}.post_ffw_norm_2", block.experts_post_norm)

    def _mlps(self, at: str, mlps: Sequence[Mlp], suffix: str = "") -> Iterator[Entry]:
        names = ["up"] if self._architecture.fused else ["gate", "up"]
        parts = list(zip(*(mlp.gate_up.projections for mlp in mlps), strict=True))
        for index, name in enumerate(names):
            if len(parts) == len(names):
                layers, rows = parts[index], None
            else:  # the checkpoint has gate and up in one
                layers, rows = parts[0], torch.arange(parts[0][0].outputs).chunk(2)[index]
            yield from self._linear(f"{at}.ffn_{name}{suffix}", layers, rows)
        yield from self._linear(f"{at}.ffn_down{suffix}", [x.down.projections[0] for x in mlps])

    def _linear(
        self, name: str, layers: Sequence[Projection], rows: Tensor | None = None
    ) -> Iterator[Entry]:
        yield (matrix := Matrix(f"{name}.weight", layers, rows))
        if layers[0].bias:
            biases = torch.stack([self._model.tensor(f"{layer.name}.bias") for layer in layers])
            biases = biases if rows is None else biases[:, rows]
            yield Floats(f"{name}.bias", biases.view(matrix.shape[:-1]))

    def _norm(self, name: str, norm: Norm | None, factor: float = 1.0) -> Iterator[Entry]:
        if norm:
            gain = self._model.tensor(f"{norm.name}.weight").float() + norm.offset
            yield Floats(f"{name}.weight", gain * factor)
            if norm.centered:
                yield self._floats(f"{name}.bias", f"{norm.name}.bias")

    def _floats(self, name: str, stored: str) -> Floats:
        return Floats(name, self._model.tensor(stored).clone())  # which lets its mapping go
