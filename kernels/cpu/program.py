"""A graph, optimised and lowered to an array of ops that one C call runs.

Collectives, and nodes that have no kernel, cut it into a call for each stretch between them.
"""

import ctypes
import time
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quantkit.kernels.absorb import HeadLinear
from quantkit.kernels.adapters import load_terms
from quantkit.kernels.collectives import COLLECTIVES, bind, scattered
from quantkit.kernels.cpu import abi
from quantkit.kernels.cpu.cache import PagedCache
from quantkit.kernels.cpu.fusion import input_rounding, rules
from quantkit.kernels.cpu.memory import Arena
from quantkit.kernels.cpu.packing import (
    BLOCK_N,
    FLOAT_TYPES,
    PANEL,
    Packed,
    code_type,
    in_float_type,
    pack,
)
from quantkit.kernels.evaluate import run_in_torch, without_kernels
from quantkit.kernels.fusion import check_experts
from quantkit.kernels.graph import NO_KERNEL, Graph, Node
from quantkit.kernels.optimise import optimise, plan_buffers
from quantkit.models.layers import Activation, FeedForward, Projection, Stateful, Table
from quantkit.models.ops import Chunk
from quantkit.models.weights import Linear, WeightSource

KERNELS = (*abi.Kind.__members__, "concat")
_OUT_OF_RANGE = "a chunk has a token, a position, a block or an adapter that is out of range"
_TILE_ROWS = 8  # the most that any build keeps together


def row_bytes(node: Node) -> int:
    if (rounding := node.attrs.get("rounding")) and (group := int(rounding.group)):
        return -(-node.width // group) * (group + 16)  # rows.h's Group
    return node.width and 4 * _stride(node.width)


def _stride(width: int) -> int:
    """Linear kernels write whole N blocks. A line more keeps rows in different cache sets."""
    return -(-width // BLOCK_N) * BLOCK_N + 16


class Program:
    def __init__(
        self,
        traced: Graph,
        weights: WeightSource,
        library: ctypes.CDLL,
        max_rows: int,
        cache: PagedCache | None = None,
        tied: Mapping[str, Packed] | None = None,
    ) -> None:
        """`tied` has the tables that another program has packed already, by name."""
        graph = optimise(traced, weights.tensor, rules(weights))
        self._weights, self._cache, self._max_rows = weights, cache, max_rows
        self._arena, self._tied = Arena(), tied or {}
        self.packed: list[Packed] = []  # of each linear layer
        plan = plan_buffers(graph, row_bytes)
        rows = -(-max_rows // _TILE_ROWS) * _TILE_ROWS
        buffers = [torch.empty(rows * size // 4) for size in plan.row_bytes]
        self._kept: list[object] = [*buffers]  # everything that the ops point into
        self._scratch: dict[tuple[str, int, int], Tensor] = {}
        self._views: dict[Node, Tensor] = {}
        for node, home in plan.homes.items():
            stride = row_bytes(node) // 4  # less than the width, in int8
            shape = (plan.short.get(node, max_rows), min(node.width, stride))
            self._views[node] = buffers[home].as_strided(shape, (stride, 1))
        self.waited = 0.0  # seconds of the last run that went on other things than kernels
        self._cuts: list[tuple[ctypes.Array[abi.Op], Node]] = []  # each follows its ops
        ops: list[abi.Op] = []
        self._scattered = scattered(graph)
        in_torch = without_kernels(graph, (*KERNELS, *NO_KERNEL, *COLLECTIVES), "C++")
        for node in graph.nodes:
            if node.op in COLLECTIVES or node in in_torch:
                self._cuts.append(((abi.Op * len(ops))(*ops), node))
                ops = []
            elif node.op in KERNELS:
                ops += self._lower(node)
        self._ops = (abi.Op * len(ops))(*ops)
        self.buffer_bytes = sum(each.nbytes for each in (*buffers, *self._scratch.values()))
        self._run = library.qk_run
        self._layout = ctypes.addressof(cache.layout) if cache else None
        self.inputs = [self._view(node) for node in graph.nodes if node.op == "input"]
        self.output = self._view(graph.output)

    def run(self, rows: int, threads: int, chunks: Sequence[Chunk] = ()) -> None:
        """Fill the first `rows` of `output`. The GIL is released meanwhile."""
        if rows > self._max_rows:
            raise ValueError(f"{rows} rows are more than the {self._max_rows} of one call")
        words = array("i")
        for chunk in chunks:
            adapter = -1 if chunk.adapter is None else chunk.adapter
            words.extend((adapter, chunk.start, len(chunk.tokens)))
            words.extend(chunk.tokens)
            if self._cache:
                self._cache.describe(chunk, words)
        address = words.buffer_info()[0]
        if self._cuts:
            self._run_cuts(rows, address, len(chunks), threads)
        if self._run(self._ops, len(self._ops), rows, self._layout, address, len(chunks), threads):
            raise ValueError(_OUT_OF_RANGE)

    def _run_cuts(self, rows: int, address: int, chunks: int, threads: int) -> None:
        self.waited = 0.0
        for ops, node in self._cuts:
            count, layout = rows, self._layout
            if group := self._scattered.get(node.inputs["x"]):  # it has only this rank's rows
                count, layout = len(group.own(rows)), None
            if self._run(ops, len(ops), count, layout, address, chunks, threads):
                raise ValueError(_OUT_OF_RANGE)
            start = time.perf_counter()
            if node.op in COLLECTIVES:
                bind(node, self._view(node.inputs["x"]), self._view(node), rows)()
            else:
                run_in_torch(node, self._view, count)
            self.waited += time.perf_counter() - start

    def _view(self, node: Node) -> Tensor:
        if node.op == "slice":
            return self._view(node.inputs["x"]).narrow(1, node.attrs["start"], node.width)
        return node.attrs["value"] if node.op == "constant" else self._views[node]

    def _keep(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        self._kept.append(kept := tensor.contiguous())
        return kept.data_ptr()

    def _constant(self, node: Node, role: str) -> int | None:
        return self._keep(node.inputs[role].attrs["value"]) if role in node.inputs else None

    def _lower(self, node: Node) -> Iterator[abi.Op]:
        if node.op == "concat":  # only for a site whose layers differ in scheme
            widths = [part.width for part in node.inputs.values()]
            columns = torch.split(self._view(node), widths, 1)
            for part, out in zip(node.inputs.values(), columns, strict=True):
                copy = {"x": _rows(self._view(part)), "out": _rows(out), "scale": 1.0}
                yield abi.Op(kind=abi.Kind.affine, outputs=part.width, **copy)
        else:
            fields = _activation(node.attrs.get("activation")) | self._settings(node)
            for role in {"x", "y", "values", "gates"} & node.inputs.keys():
                fields[role] = _rows(self._view(node.inputs[role]))
            if node.width:
                fields["out"] = _rows(self._view(node))
            if rounding := node.attrs.get("rounding"):
                fields |= vars(rounding)
            yield abi.Op(kind=abi.Kind[node.op], outputs=node.width, **fields)

    def _table(self, table: Table) -> dict[str, Any]:
        if packed := self._tied.get(table.name):
            weights = self._keep(packed.weights)
            return {
                "type": packed.type,
                "weights": weights,
                "group": packed.group,
                "block": packed.block,
                "inputs": table.rows,
            }
        # It stays mapped from its file, so rows that are never used take no memory.
        rows = self._weights.table(table)
        if isinstance(rows, Tensor):
            rows = in_float_type(rows)
            return {"type": FLOAT_TYPES[rows.dtype], "weights": self._keep(rows)}
        scales = in_float_type(rows.scales)
        return {
            "type": code_type(rows.scheme),
            "block": rows.scheme.group_size or table.width,
            "weights": self._keep(rows.words),
            "scale_type": FLOAT_TYPES[scales.dtype],
            "scales": self._keep(scales),
            "bias": self._keep(rows.zeros),
        }

    def _linear(
        self, layers: Sequence[Projection], activation: Activation | None
    ) -> dict[str, Any]:
        gated = bool(activation and activation.gated)
        return self._pack([self._weights.linear(each) for each in layers], layers[0].inputs, gated)

    def _head_linear(self, layer: HeadLinear) -> dict[str, Any]:
        fields = self._pack([layer.load(self._weights)], layer.inputs, gated=False)
        scaling = abi.Scaling.group if fields["group"] else abi.Scaling.none
        return fields | {"heads": layer.heads, "scaling": scaling}

    def _pack(self, layers: Sequence[Linear], inputs: int, gated: bool) -> dict[str, Any]:
        self.packed.append(packed := pack(layers, gated, self._arena))
        return {
            "inputs": inputs,
            "type": packed.type,
            "group": packed.group,
            "block": packed.block,
            "weights": self._keep(packed.weights),
            "bias": self._keep(packed.bias),
            "scales": self._keep(packed.scales),
        }

    def _expert(self, expert: FeedForward) -> Iterator[abi.Op]:
        first = expert.gate_up, expert.activation, expert.down.inputs
        for site, activation, outputs in first, (expert.down, None, expert.down.outputs):
            fields = self._linear(site.projections, activation) | _activation(activation)
            if rounding := input_rounding(self._weights, site.projections):
                fields |= vars(rounding)
            yield abi.Op(kind=abi.Kind.linear, outputs=outputs, **fields)

    def _experts(self, node: Node) -> dict[str, Any]:
        experts, routes = node.attrs["experts"], node.inputs["routes"]
        check_experts(self._weights, experts)
        top_k, ops = routes.width // 2, [op for each in experts for op in self._expert(each)]
        fields = self._layers(ops) | {"y": _rows(self._view(routes)), "top_k": top_k}
        for role, width in ("inner", experts[0].down.inputs), ("results", node.width):
            fields[role] = self._scratch_rows(role, self._max_rows * top_k, width)
        return fields

    def _adapt(self, node: Node) -> dict[str, Any]:
        (heads, terms), ops = load_terms(node.attrs["layer"], self._weights), []
        for layer in (layer for term in terms for layer in term or (None, None)):
            outputs, inputs = layer.matrix.shape if layer else (0, 0)
            fields = self._pack([layer], inputs, gated=False) if layer else {}
            ops.append(abi.Op(kind=abi.Kind.linear, outputs=outputs, **fields))
        rank = max(down.outputs for down in ops[::2])
        inner = self._scratch_rows("inner", self._max_rows, heads * -(-rank // PANEL) * PANEL)
        return self._layers(ops) | {"heads": heads, "inputs": rank, "inner": inner}

    def _layers(self, pairs: Sequence[abi.Op]) -> dict[str, Any]:
        self._kept.append(layers := (abi.Op * len(pairs))(*pairs))
        return {"layers": ctypes.addressof(layers), "experts": len(pairs) // 2}

    def _scratch_rows(self, role: str, rows: int, width: int) -> abi.Rows:
        shape = rows, _stride(width)  # all layers take turns with one buffer
        return _rows(self._scratch.setdefault((role, *shape), torch.empty(shape)))

    def _places(self, layer: Stateful) -> int | None:
        assert self._cache, "a recurrent state needs a cache"
        return self._keep(self._cache.states.places[layer.name])

    def _convolve(self, node: Node) -> dict[str, Any]:
        layer = node.attrs["convolution"]

        def by_tap(role: str) -> int | None:
            value = node.inputs[role].attrs["value"].view(layer.width, -1).T
            return self._keep(functional.pad(value, (0, -layer.width % layer.piece_columns)))

        return {
            "places": self._places(layer),
            "weights": by_tap("weight"),
            "bias": by_tap("bias") if layer.bias else None,
            "taps": layer.taps,
            "activation": abi.Activation["silu" if layer.silu else "none"],
        }

    def _recur(self, node: Node) -> dict[str, Any]:
        layer = node.attrs["recurrence"]
        return {
            "places": self._places(layer),
            "scales": self._keep(node.inputs["log_rate"].attrs["value"].exp()),
            "bias": self._constant(node, "step_bias"),
            "weights": self._constant(node, "skip"),
            "heads": layer.heads,
            "kv_heads": layer.key_heads,
            "head_dim": layer.key_dim,
            "value_dim": layer.value_dim,
            "delta": layer.delta,
            "least_step": layer.step_limits[0],
            "most_step": layer.step_limits[1],
        }

    def _settings(self, node: Node) -> dict[str, Any]:
        match node.op:
            case "lookup":
                by_position = node.inputs["index"].op == "positions"
                return self._table(node.attrs["table"]) | {"by_position": by_position}
            case "affine" | "soft_cap":
                return dict(node.attrs)
            case "norm":
                norm = node.attrs["norm"]
                return {
                    "weights": self._constant(node, "gain"),
                    "bias": self._constant(node, "bias"),
                    "norm_width": norm.width,
                    "norm_groups": norm.groups,
                    "centered": norm.centered,
                    "eps": norm.eps,
                }
            case "select":
                channels = torch.tensor(node.attrs["channels"], dtype=torch.int32)
                return {"weights": self._keep(channels)}
            case "linear":
                return self._linear(node.attrs["projections"], node.attrs.get("activation"))
            case "head_linear":
                return self._head_linear(node.attrs["layer"])
            case "route":
                routing = dict(vars(node.attrs["routing"]))
                routing["sigmoid"] = routing.pop("scoring") == "sigmoid"
                bias, gain = (self._constant(node, role) for role in ("bias", "gain"))
                return routing | {"bias": bias, "scales": gain}
            case "experts":
                return self._experts(node)
            case "adapt":
                return self._adapt(node)
            case "convolve":
                return self._convolve(node)
            case "recur":
                return self._recur(node)
            case "cache" | "attend":
                assert self._cache, "attention needs a cache"
                attention = node.attrs["attention"]
                k_scale, v_scale = self._cache.scales[attention.layer]
                scaling = attention.query_scaling
                return {
                    **self._cache.places[attention.layer],
                    "heads": attention.heads,
                    "kv_heads": attention.kv_heads,
                    "head_dim": attention.head_dim,
                    "latent": attention.latent,
                    "window": attention.window or 0,
                    "scale": attention.scale,
                    "cap": attention.soft_cap or 0,
                    "query_interval": scaling.interval if scaling else 0,
                    "query_beta": scaling.beta if scaling else 0,
                    "rotary": self._constant(node, "table"),
                    "rotary_width": 2 * len(attention.rope.frequencies) if attention.rope else 0,
                    "k_scale": k_scale,
                    "v_scale": v_scale,
                    "sinks": self._constant(node, "sinks"),
                }
        return {}


def _activation(activation: Activation | None) -> dict[str, Any]:
    fields = dict(vars(activation)) if activation else {"function": "none"}
    return {"activation": abi.Activation[fields.pop("function")], **fields}


def _rows(view: Tensor) -> abi.Rows:
    return abi.Rows(view.data_ptr(), view.stride(0))
