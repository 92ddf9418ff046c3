"""The fused graph as ONNX operators. Activations are float32 [batch, length, channels]."""

from functools import cached_property

import torch
from onnx import ModelProto, TensorProto, ValueInfoProto, helper
from torch import Tensor

from quantkit.export.onnx.builder import MICROSOFT, Builder
from quantkit.export.onnx.linear import lower_linear, lower_lookup
from quantkit.export.target import WRITING
from quantkit.kernels.graph import Graph, Node
from quantkit.models.layers import Attention, QueryScaling
from quantkit.models.spec import ModelSpec
from quantkit.models.weights import Linear, WeightSource
from quantkit.progress import Progress

TOKENS, MASK, LOGITS = "input_ids", "attention_mask", "logits"
PAST, PRESENT = "past_key_values", "present"


def cache_names(prefix: str, attention: Attention) -> list[str]:
    return [f"{prefix}.{attention.layer}.{side}" for side in ("key", "value")]


class Lowering:
    def __init__(self, builder: Builder, weights: WeightSource) -> None:
        self._builder, self._op, self._number = builder, builder.op, builder.number
        self._weights = weights
        self._values: dict[Node, str] = {}
        self._rotary: dict[Node, list[str]] = {}

    def model(self, graph: Graph, spec: ModelSpec, progress: Progress) -> ModelProto:
        for done, node in enumerate(graph.nodes, 1):
            if node.op != "constant":  # its reader stores it, in the form that it needs
                self._values[node] = self._lower(node)
            progress(WRITING, done, len(graph.nodes))
        self._op("Identity", self._values[graph.output], outputs=[LOGITS])

        def caches(prefix: str, length: str) -> list[ValueInfoProto]:
            return [
                describe(name, TensorProto.FLOAT, [batch, each.kv_heads, length, each.head_dim])
                for each in spec.attentions
                for name in cache_names(prefix, each)
            ]

        describe = helper.make_tensor_value_info
        batch, new, total = "batch_size", "sequence_length", "total_sequence_length"
        inputs = [
            describe(TOKENS, TensorProto.INT64, [batch, new]),
            describe(MASK, TensorProto.INT64, [batch, total]),
            *caches(PAST, "past_sequence_length"),
        ]
        logits = describe(LOGITS, TensorProto.FLOAT, [batch, new, spec.vocabulary])
        return self._builder.finish(spec.family, inputs, [logits, *caches(PRESENT, total)])

    def _lower(self, node: Node) -> str:
        builder, op, attrs = self._builder, self._op, node.attrs
        given = {role: self._values.get(source, "") for role, source in node.inputs.items()}
        x = given.get("x", "")
        match node.op:
            case "tokens":
                return TOKENS
            case "positions":
                return self._positions
            case "lookup":
                stored = self._weights.table(attrs["table"])
                rows = stored if isinstance(stored, Tensor) else stored.unpack(slice(None))
                return lower_lookup(builder, attrs["table"].name, given["index"], rows)
            case "affine":
                y = op("Mul", x, builder.real(attrs["scale"]))
                return op("Add", y, builder.real(attrs["shift"])) if attrs["shift"] else y
            case "soft_cap":
                cap = builder.real(attrs["cap"])
                return op("Mul", op("Tanh", op("Div", x, cap)), cap)
            case "add":
                return op("Add", x, given["y"])
            case "norm" | "add_norm":
                return self._norm(node, x, given.get("y"))
            case "sum":
                return _sum_name(node.inputs["x"])
            case "gather":
                order = builder.tensor(f"{x}.order.{len(self._values)}", attrs["order"])
                return op("Gather", x, order, axis=-1)
            case "linear":
                layer = Linear.stack([self._weights.linear(p) for p in attrs["projections"]])
                return lower_linear(builder, attrs["projections"][0].name, x, layer)
            case "concat":
                return op("Concat", *given.values(), axis=-1)
            case "slice":
                return self._slice(x, attrs["start"], node.width)
            case "activate":
                function = attrs["activation"].function
                if not attrs["activation"].gated:
                    return self._activate(x, function)
                gate, up = (self._slice(x, start, node.width) for start in (0, node.width))
                return op("Mul", self._activate(gate, function), up)
            case "rotate":
                table = node.inputs["table"]
                return op(
                    "RotaryEmbedding",
                    x,
                    given["positions"],
                    *self._cos_and_sin(table),
                    domain=MICROSOFT,
                    num_heads=node.width // attrs["head_dim"],
                    rotary_embedding_dim=table.attrs["value"].shape[1],
                )
            case "attend":
                return self._attend(node, [given.get(role, "") for role in "qkv"])
        raise NotImplementedError(node.op)

    def _slice(self, x: str, start: int, width: int) -> str:
        return self._op("Slice", x, *(self._number([n]) for n in (start, start + width, -1)))

    def _activate(self, x: str, activation: str) -> str:
        if activation == "silu":
            return self._op("Mul", x, self._op("Sigmoid", x))
        if activation == "relu":
            return self._op("Relu", x)
        return self._op("Gelu", x, approximate="tanh" if activation == "gelu_tanh" else "none")

    def _norm(self, node: Node, x: str, addend: str | None) -> str:
        op, norm = self._op, node.attrs["norm"]
        stored = [
            self._builder.tensor(f"{norm.name}.{role}", node.inputs[role].attrs["value"])
            for role in ("gain", "bias")
            if role in node.inputs
        ]
        if addend:
            kind = "SkipLayerNormalization" if norm.centered else "SkipSimplifiedLayerNormalization"
            outputs = [None, "", "", _sum_name(node)]
            return op(kind, x, addend, *stored, outputs=outputs, domain=MICROSOFT, epsilon=norm.eps)
        kind = "LayerNormalization" if norm.centered else "RMSNormalization"
        if norm.width == node.width:
            return op(kind, x, *stored, epsilon=norm.eps)
        heads = op("Reshape", x, self._number([0, 0, node.width // norm.width, norm.width]))
        heads = op(kind, heads, *stored, epsilon=norm.eps)
        return op("Reshape", heads, self._number([0, 0, node.width]))

    def _attend(self, node: Node, qkv: list[str]) -> str:
        attention, table = node.attrs["attention"], node.inputs.get("table")
        if attention.query_scaling:
            qkv[0] = self._op("Mul", qkv[0], self._query_factors(attention.query_scaling))
        return self._op(
            "GroupQueryAttention",
            *qkv,
            *cache_names(PAST, attention),
            *self._cache_lengths,
            *(self._cos_and_sin(table) if table else ()),
            outputs=[None, *cache_names(PRESENT, attention)],
            domain=MICROSOFT,
            num_heads=attention.heads,
            kv_num_heads=attention.kv_heads,
            scale=attention.scale,
            softcap=float(attention.soft_cap or 0),
            do_rotary=int(table is not None),
            local_window_size=attention.window or -1,
        )

    def _query_factors(self, scaling: QueryScaling) -> str:
        """[batch, length, 1]."""
        op, number, real = self._op, self._number, self._builder.real
        steps = op("Add", op("Div", self._positions, number(scaling.interval)), number(1))
        logs = op("Log", self._builder.cast(op("Unsqueeze", steps, number([2])), TensorProto.FLOAT))
        return op("Add", op("Mul", logs, real(scaling.beta)), real(1.0))

    def _cos_and_sin(self, table: Node) -> list[str]:
        if table not in self._rotary:
            halves = zip(("cos", "sin"), torch.chunk(table.attrs["value"], 2, 1), strict=True)
            self._rotary[table] = [
                self._builder.tensor(f"rotary.{len(self._rotary)}.{key}", half)
                for key, half in halves
            ]
        return self._rotary[table]

    @cached_property
    def _lengths(self) -> str:
        """[batch]: the tokens of each sequence, the new ones included and padding not."""
        return self._op("ReduceSum", MASK, self._number([1]), keepdims=0)

    @cached_property
    def _cache_lengths(self) -> list[str]:
        last = self._op("Sub", self._lengths, self._number(1))
        return [self._builder.cast(x, TensorProto.INT32) for x in (last, self._length_of(MASK))]

    def _length_of(self, x: str) -> str:
        return self._op("Gather", self._op("Shape", x), self._number(1))

    @cached_property
    def _positions(self) -> str:
        """As GroupQueryAttention counts them: a prompt that is padded on the right starts at 0."""
        op, number, new = self._op, self._number, self._length_of(TOKENS)
        first = op("Max", op("Sub", self._lengths, new), number(0))
        steps = op("Range", number(0), new, number(1))
        return op("Add", op("Unsqueeze", first, number([1])), steps)


def _sum_name(add_norm: Node) -> str:
    return f"{add_norm.attrs['norm'].name}.sum"
