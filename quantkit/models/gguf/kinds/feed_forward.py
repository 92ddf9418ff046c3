"""MLPs and mixtures of experts."""

from collections.abc import Iterator, Sequence

import torch
from gguf import ExpertGatingFuncType

from quantkit.models.blocks.experts import Experts
from quantkit.models.blocks.latent_experts import LatentExperts
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.blocks.mlp_with_experts import MlpWithExperts
from quantkit.models.gguf.conversion import Constant, Conversion, Entry, Matrix, one_or_each

_CLAMPED_SWIGLU = 7.0, 1.702  # the limit and alpha that llama.cpp has built in


def _check_experts(to: Conversion) -> None:
    architecture, dense = to.architecture, list(to.blocks(Mlp))
    may_lead = architecture.dense_first and to.spec.experts
    if others := [layer for i, layer in enumerate(dense) if not (may_lead and layer == i)]:
        raise to.refuse(f"a layer without experts, as layer {others[0]} is")
    block = to.spec.experts[0]
    routing, activation = block.routing, block.routed[0].activation
    if len(block.routed) < 2:
        raise to.refuse("a mixture of one expert")
    if architecture.shared_expert and not block.shared:
        raise to.refuse("a mixture without a shared expert")
    if not (architecture.reads_routing or routing.renormalize):
        raise to.refuse("routing weights that are not renormalised (norm_topk_prob)")
    if not (architecture.reads_routing or routing.scale == 1):
        raise to.refuse(f"a routed_scaling_factor of {routing.scale}")
    if activation.limit and (activation.limit, activation.alpha) != _CLAMPED_SWIGLU:
        raise to.refuse(
            f"a swiglu_limit of {activation.limit} with a swiglu_alpha of {activation.alpha}"
        )


def _add_experts(to: Conversion) -> None:
    writer, block = to.writer, to.spec.experts[0]
    routing, width = block.routing, block.routed[0].down.inputs
    writer.add_expert_count(routing.experts)
    writer.add_expert_used_count(routing.top_k)
    writer.add_expert_feed_forward_length(width)
    writer.add_expert_gating_func(ExpertGatingFuncType[routing.scoring.upper()])
    if routing.top_groups < routing.groups:
        writer.add_expert_group_count(routing.groups)
        writer.add_expert_group_used_count(routing.top_groups)
    if block.shared:
        writer.add_expert_shared_feed_forward_length(block.shared.down.inputs)
    if block.shared and to.architecture.shared_expert:
        writer.add_expert_shared_count(block.shared.down.inputs // width)
    if to.architecture.reads_routing:
        writer.add_expert_weights_norm(routing.renormalize)
        writer.add_expert_weights_scale(routing.scale)
    if to.architecture.dense_first:
        writer.add_leading_dense_block_count(to.spec.depth - len(to.spec.experts))
    if isinstance(block, LatentExperts):
        writer.add_moe_latent_size(block.to_latent.outputs)


def _widths(to: Conversion) -> list[int]:
    """Of the dense MLPs. In a model that has none, llama.cpp takes an expert's."""
    beside = {layer: each.mlp for layer, each in to.blocks(MlpWithExperts).items()}
    experts = {layer: each.routed[0] for layer, each in to.blocks(Experts).items()}
    widths = {layer: x.down.inputs for layer, x in (to.blocks(Mlp) | beside or experts).items()}
    return to.fill(widths) if to.architecture.single_blocks else [*widths.values()]


def describe(to: Conversion) -> None:
    if to.architecture.experts or to.spec.experts:
        _check_experts(to)
        _add_experts(to)
    mlps = (mlp for sublayer in to.spec.sublayers for mlp in sublayer.block.find(Mlp))
    for activation in {mlp.activation.function for mlp in mlps}:
        if (activation, to.architecture.activation) == ("gelu", "gelu_tanh"):
            to.note("llama.cpp approximates this model's exact GELU with tanh.")
        elif activation != to.architecture.activation:
            raise to.refuse(f"the activation {activation}")
    to.writer.add_feed_forward_length(one_or_each(_widths(to)))


def _mlps(to: Conversion, at: str, mlps: Sequence[Mlp], suffix: str = "") -> Iterator[Entry]:
    names = ["gate", "up"] if mlps[0].activation.gated and not to.architecture.fused else ["up"]
    parts = list(zip(*(mlp.gate_up.projections for mlp in mlps), strict=True))
    for index, name in enumerate(names):
        if len(parts) == len(names):
            layers, rows = parts[index], None
        else:  # the checkpoint has gate and up in one
            layers, rows = parts[0], torch.arange(parts[0][0].outputs).chunk(2)[index]
        yield from to.linear(f"{at}.ffn_{name}{suffix}", layers, rows)
    yield from to.linear(f"{at}.ffn_down{suffix}", [x.down.projections[0] for x in mlps])


def _router(to: Conversion, at: str, block: Experts) -> Iterator[Entry]:
    router = block.router
    yield Matrix(f"{at}.ffn_gate_inp.weight", [router], in_floats=True)
    if router.bias:
        yield to.floats(f"{at}.ffn_gate_inp.bias", f"{router.name}.bias")
    if block.bias:
        yield to.floats(f"{at}.exp_probs_b.bias", block.bias.name)
    elif block.routing.scoring == "sigmoid":  # llama.cpp insists on one
        yield Constant(f"{at}.exp_probs_b.bias", torch.zeros(router.outputs))
    if block.gain:
        yield to.floats(f"{at}.ffn_down_exps.scale", block.gain.name)
    if block.router_norm:
        yield to.floats(f"{at}.ffn_gate_inp.scale", block.router_norm.tensor_names[0])


def _experts(to: Conversion, at: str, block: Experts) -> Iterator[Entry]:
    yield from _router(to, at, block)
    yield from to.norm(f"{at}.pre_ffw_norm_2", block.norm)
    if isinstance(block, LatentExperts):
        yield from to.linear(f"{at}.ffn_latent_down", [block.to_latent])
        yield from to.linear(f"{at}.ffn_latent_up", [block.from_latent])
    yield from _mlps(to, at, block.routed, "_exps")
    if block.shared:
        yield from _mlps(to, at, [block.shared], "_shexp")
    if block.shared_gate:
        gate, only_row = block.shared_gate.projections, torch.tensor(0)
        yield Matrix(f"{at}.ffn_gate_inp_shexp.weight", gate, only_row, in_floats=True)


def tensors(to: Conversion, at: str, block: Mlp | Experts | MlpWithExperts) -> Iterator[Entry]:
    if isinstance(block, Mlp):
        yield from _mlps(to, at, [block])
    elif isinstance(block, Experts):
        yield from _experts(to, at, block)
    else:
        yield from to.norm(f"{at}.ffn_norm", block.mlp_norm)
        yield from _mlps(to, at, [block.mlp])
        yield from to.norm(f"{at}.post_ffw_norm_1", block.mlp_post_norm)
        yield from _experts(to, at, block.experts)
        yield from to.norm(f"{at}.post_ffw_norm_2", block.experts_post_norm)
