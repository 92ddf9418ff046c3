"""The mixture-of-experts block."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from quantkit.models.blocks.base import Block, OutputRows
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.layers import SIGMOID, Norm, Projection, Routing, Site, Vector
from quantkit.models.ops import Batch, Ops, T, normalize, project
from quantkit.models.sharding import Sharder


@dataclass(frozen=True, kw_only=True)
class Experts(Block):
    """A router sends each token to a few of the `routed` experts. All go through a `shared` one."""

    # Whether the routed experts' outputs go to the residual stream with no other layer between.
    in_stream: ClassVar[bool] = True

    # If the router and the experts have a norm each, they no longer read one input.
    router_norm: Norm | None = None
    norm: Norm | None = None
    router: Projection
    routing: Routing
    bias: Vector | None = None  # on the scores by which experts are chosen
    gain: Vector | None = None  # on the weight of each expert
    shared: Mlp | None = None
    shared_gate: Site | None = None  # the sigmoid of its one output weights the shared expert
    routed: tuple[Mlp, ...]

    @property
    def pooled(self) -> Site:
        """Every layer that reads the experts' input."""
        mlps = (*self.routed, self.shared) if self.shared else self.routed
        layers = (layer for mlp in mlps for layer in mlp.gate_up.projections)
        gate = self.shared_gate.projections if self.shared_gate else ()
        router = () if self.norm else (self.router,)
        return Site(self.routed[0].down.unit, (*layers, *gate, *router), pooled=True)

    @property
    def calibrated(self) -> tuple[Site, ...]:
        return self.pooled, *self.sites

    def forward(self, ops: Ops[T], x: T, batch: Batch[T]) -> T:
        routes, x = self.route(ops, x), normalize(ops, self.norm, x)
        y = self.run_routed(ops, x, routes)
        if not self.shared:
            return y
        shared = self.shared.forward(ops, x, batch)
        if self.shared_gate:
            gate = ops.activate(project(ops, self.shared_gate, x, batch), SIGMOID)
            shared = ops.multiply(shared, ops.select(gate, (0,) * self.shared.down.outputs))
        return ops.add(y, shared)

    def run_routed(self, ops: Ops[T], x: T, routes: T) -> T:
        return ops.experts(x, routes, self.routed)

    def route(self, ops: Ops[T], x: T) -> T:
        bias, gain = (ops.parameter(each.name) if each else None for each in (self.bias, self.gain))
        logits = ops.linear(normalize(ops, self.router_norm, x), self.router)
        return ops.route(logits, self.routing, bias, gain)

    def fold_target(self, site: Site) -> Norm | OutputRows | None:
        if site.pooled:
            return self.norm
        mlps = (self.shared, *self.routed) if self.shared else self.routed
        return next((mlp.fold_target(site) for mlp in mlps if mlp.down.name == site.name), None)

    def shard(self, sharder: Sharder) -> Self:
        """Each rank has a part of every expert, so all have equal work whatever the routing."""
        # The kernels need experts of one width, even where their groups differ.
        units = max(sharder.group_units(expert.down) for expert in self.routed)
        return replace(
            self,
            router=sharder.whole(self.router),
            shared=self.shared and self.shared.shard(sharder),
            shared_gate=self.shared_gate and sharder.whole_site(self.shared_gate),
            routed=tuple(expert.shard_at(sharder, units) for expert in self.routed),
        )
