"""What the families with experts share. It has no `model_type` of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from quantkit.errors import QuantkitError
from quantkit.formats.stack import Stack
from quantkit.models.blocks.base import Block
from quantkit.models.blocks.experts import Experts
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.families.llama import Llama
from quantkit.models.layers import Activation, Projection, Routing, Site
from quantkit.models.spec import ModelSpec


class Mixture(Llama):
    """Llama with experts in place of its MLPs. Modules are named within a layer."""

    router_module = "mlp.gate"
    experts_module = "mlp.experts"
    expert_modules: ClassVar[tuple[str, ...]] = ("gate_proj", "up_proj", "down_proj")
    # The tensors that may hold all experts' gate and up, and all their down.
    stacked: ClassVar[tuple[str, str]] = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
    stacks_required = False  # whether transformers reads experts only from those
    expert_width_setting = "intermediate_size"

    def feed_forward(self, layer: int) -> Block:
        return self.experts(layer) if self.is_sparse(layer) else self.mlp(layer)

    def is_sparse(self, layer: int) -> bool:
        return True

    def experts(self, layer: int) -> Experts:
        routing = self.routing()
        if not routing.top_k <= routing.experts // routing.groups * routing.top_groups:
            raise QuantkitError(
                f"config.json sends each token to {routing.top_k} experts, which is more than its "
                "router can choose among. Use the config saved with these weights."
            )
        name = self.in_layer(layer, self.router_module)
        router = Projection(name, self.width, routing.experts, self.has_bias("router"))
        routed = tuple(self.expert(layer, index) for index in range(routing.experts))
        return Experts(router=router, routing=routing, routed=routed)

    def routing(self) -> Routing:
        return Routing(self.count("num_local_experts"), self.count("num_experts_per_tok"))

    def expert(self, layer: int, index: int) -> Mlp:
        module, width = f"{self.experts_module}.{index}", self.count(self.expert_width_setting)
        mlp = self.expert_mlp(layer, f"experts.{index}", module, width, self.routed_width())
        return mlp.map_sites(lambda site: replace(site, experts=f"layers.{layer}.experts"))

    def routed_width(self) -> int:
        """Of what the routed experts read and give."""
        return int(self.width)

    def expert_mlp(self, layer: int, name: str, module: str, inner: int, outer: int = 0) -> Mlp:
        """Recipes know it by `name`, and the files by `module`."""
        outer = outer or self.width
        sizes = *[(outer, inner)] * (1 + self.gated), (inner, outer)
        *gate_up, down = (
            Projection(self.in_layer(layer, f"{module}.{part}"), m, n, self.has_bias("experts"))
            for part, (m, n) in zip(self.expert_modules, sizes, strict=True)
        )
        first = Site(f"layers.{layer}.{name}.gate_up", tuple(gate_up))
        return Mlp(first, self.expert_activation(), Site(f"layers.{layer}.{name}.down", (down,)))

    def expert_activation(self) -> Activation:
        return self.mlp_activation()

    def has_bias(self, site: str) -> bool:
        return site in ("qkv", "o") and super().has_bias(site)

    def stacks(self, spec: ModelSpec) -> Sequence[Stack]:
        return list(self.stacks_of(spec, "weight"))

    def stacks_of(self, spec: ModelSpec, kind: str) -> Iterator[Stack]:
        """Those of the experts' "weight" or "bias" tensors, with their outputs first."""
        for sublayer in spec.sublayers:
            if not (block := sublayer.experts):
                continue
            firsts, lasts = zip(*(expert.sites for expert in block.routed), strict=True)
            for name, sites in zip(self.stacked, (firsts, lasts), strict=True):
                members = tuple(tuple(f"{p.name}.{kind}" for p in s.projections) for s in sites)
                layer, stored = sites[0].projections[0], self.in_layer(sublayer.layer, name)
                shape = (layer.outputs, layer.inputs) if kind == "weight" else (layer.outputs,)
                yield Stack(stored, members, shape, required=self.stacks_required)
