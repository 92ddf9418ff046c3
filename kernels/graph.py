"""The graph that tracing the forward pass gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from quantkit.models.layers import (
    Activation,
    Attention,
    Convolution,
    FeedForward,
    Norm,
    Projection,
    Recurrence,
    Rope,
    Routing,
    Site,
    Stateful,
    Table,
)
from quantkit.models.ops import Batch, Collective, TpGroup, project
from quantkit.models.spec import Embedding, ModelSpec

NO_KERNEL = ("tokens", "positions", "input", "constant", "slice")  # they name memory that is there


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    width: int  # channels in each row of its result
    inputs: Mapping[str, "Node"] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)


class Graph:
    """The nodes that `output` depends on, each after its inputs."""

    def __init__(self, output: Node) -> None:
        self.output = output
        order: dict[Node, None] = {}
        stack = [output]  # a deep model would overflow Python's own
        while stack:
            waiting = next((node for node in stack[-1].inputs.values() if node not in order), None)
            if waiting:
                stack.append(waiting)
            else:
                order[stack.pop()] = None
        self.nodes = tuple(order)

    def listing(self) -> list[str]:
        names = {node: f"%{i}" for i, node in enumerate(self.nodes)}
        lines = []
        for node in self.nodes:
            words = [f"{role}={names[source]}" for role, source in node.inputs.items()]
            words += [f"{key}={_describe(value)}" for key, value in node.attrs.items()]
            lines.append(f"{names[node]} = {node.op}({', '.join(words)})")
        return lines


def _describe(value: Any) -> str:
    if isinstance(value, Routing):
        return f"{value.scoring} top {value.top_k}"
    if isinstance(value, tuple) and isinstance(value[0], FeedForward):
        return f"{len(value)} of {value[0].down.inputs} channels"
    if isinstance(value, tuple) and isinstance(value[0], int):
        return str(len(value))
    if isinstance(value, tuple):
        return "+".join(map(_describe, value))
    if isinstance(value, Activation):
        return f"gated {value.function}" if value.gated else value.function
    if isinstance(value, Rope):
        return f"{value.length} positions"
    if hasattr(value, "shape"):
        return str(list(value.shape))
    return ".".join(value.name.split(".")[-3:]) if hasattr(value, "name") else str(value)


def _present(**inputs: Node | None) -> dict[str, Node]:
    return {role: node for role, node in inputs.items() if node}


class Tracer:
    """`Ops` that record in place of computing."""

    def __init__(self) -> None:
        self.batch = Batch(Node("tokens", 0), Node("positions", 0))

    def input(self, width: int) -> Node:
        return Node("input", width)

    def parameter(self, name: str) -> Node:
        return Node("parameter", 0, attrs={"name": name})

    def rotary_table(self, rope: Rope) -> Node:
        return Node("rotary_table", 0, attrs={"rope": rope})

    def lookup(self, table: Table, index: Node) -> Node:
        return Node("lookup", table.width, {"index": index}, {"table": table})

    def affine(self, x: Node, scale: float, shift: float) -> Node:
        return Node("affine", x.width, {"x": x}, {"scale": scale, "shift": shift})

    def norm(self, x: Node, gain: Node | None, bias: Node | None, norm: Norm) -> Node:
        return Node("norm", x.width, _present(x=x, gain=gain, bias=bias), {"norm": norm})

    def linear(self, x: Node, projection: Projection) -> Node:
        return Node("linear", projection.outputs, {"x": x}, {"projections": (projection,)})

    def adapt(self, x: Node, y: Node, site: Site, batch: Batch[Node]) -> Node:
        return Node("adapt", x.width, {"x": x, "y": y}, {"layer": site})

    def concat(self, parts: Sequence[Node]) -> Node:
        inputs = {f"x{i}": part for i, part in enumerate(parts)}
        return Node("concat", sum(part.width for part in parts), inputs)

    def split(self, x: Node, widths: Sequence[int]) -> Sequence[Node]:
        starts = accumulate(widths, initial=0)
        return [Node("slice", n, {"x": x}, {"start": next(starts)}) for n in widths]

    def select(self, x: Node, channels: tuple[int, ...]) -> Node:
        return Node("select", len(channels), {"x": x}, {"channels": channels})

    def activate(self, x: Node, activation: Activation) -> Node:
        width = x.width // 2 if activation.gated else x.width
        return Node("activate", width, {"x": x}, {"activation": activation})

    def soft_cap(self, x: Node, cap: float) -> Node:
        return Node("soft_cap", x.width, {"x": x}, {"cap": cap})

    def add(self, x: Node, y: Node) -> Node:
        return Node("add", x.width, {"x": x, "y": y})

    def multiply(self, x: Node, y: Node) -> Node:
        return Node("multiply", x.width, {"x": x, "y": y})

    def rotate(self, x: Node, table: Node, positions: Node, head_dim: int) -> Node:
        inputs = {"x": x, "table": table, "positions": positions}
        return Node("rotate", x.width, inputs, {"head_dim": head_dim})

    def attend(self, q: Node, k: Node, v: Node, attention: Attention, batch: Batch[Node]) -> Node:
        cache = Node("cache", 0, {"x": k, "y": v}, {"attention": attention})
        sinks = {"sinks": self.parameter(attention.sinks.name)} if attention.sinks else {}
        return Node("attend", q.width, {"x": q, "cache": cache} | sinks, {"attention": attention})

    def attend_latent(
        self,
        q: Node,
        q_turned: Node,
        latent: Node,
        key: Node,
        up: Site,
        attention: Attention,
        batch: Batch[Node],
    ) -> Node:
        """With whole keys and values, as calibration runs it. absorb.py rewrites it for serving."""
        # The latent's scale covers the key too, since some servers cache both with that one.
        scaled = {"x": self.concat([latent, key]), "y": key}
        inputs = {"x": q, "turned": q_turned, "latent": latent, "key": key}
        inputs["expanded"] = project(self, up, latent, batch)
        inputs["cache"] = Node("cache", 0, scaled, {"attention": attention})
        attrs = {"up": up, "attention": attention}
        return Node("attend_latent", up.outputs - q.width, inputs, attrs)

    def convolve(self, x: Node, convolution: Convolution, batch: Batch[Node]) -> Node:
        inputs = {"x": x} | self._vectors(convolution, "weight", "bias")
        return Node("convolve", x.width, inputs, {"convolution": convolution})

    def recur(
        self, q: Node, k: Node, v: Node, gates: Node, recurrence: Recurrence, batch: Batch[Node]
    ) -> Node:
        vectors = self._vectors(recurrence, "log_rate", "step_bias", "skip")
        inputs = {"x": q, "y": k, "values": v, "gates": gates} | vectors
        return Node("recur", v.width, inputs, {"recurrence": recurrence})

    def _vectors(self, layer: Stateful, *roles: str) -> dict[str, Node]:
        return {role: self.parameter(v.name) for role, v in zip(roles, layer.vectors, strict=False)}

    def route(
        self, x: Node, routing: Routing, bias: Node | None = None, gain: Node | None = None
    ) -> Node:
        inputs = _present(x=x, bias=bias, gain=gain)
        return Node("route", 2 * routing.top_k, inputs, {"routing": routing})

    def experts(self, x: Node, routes: Node, experts: tuple[FeedForward, ...]) -> Node:
        inputs = {"x": x, "routes": routes}
        return Node("experts", experts[0].down.outputs, inputs, {"experts": experts})

    def collective(self, op: Collective, x: Node, group: TpGroup, batch: Batch[Node]) -> Node:
        return Node(op, x.width, {"x": x}, {"tp_group": group})


def trace_body(spec: ModelSpec) -> Graph:
    """It has an `input` node only if the spec takes hidden states."""
    tracer = Tracer()
    return Graph(
        spec.forward(tracer, replace(tracer.batch, hidden_states=tracer.input(spec.width)))
    )


def trace_embedding(embedding: Embedding) -> Graph:
    tracer = Tracer()
    return Graph(embedding.forward(tracer, tracer.batch))


def trace_head(spec: ModelSpec) -> Graph:
    tracer = Tracer()
    return Graph(spec.head.forward(tracer, tracer.input(spec.width)))
