"""An optimised graph, with its weights and buffers on the device, lowered to kernel launches."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantkit.formats.table import PackedTable
from quantkit.kernels.adapters import load_terms
from quantkit.kernels.collectives import COLLECTIVES, bind, scattered
from quantkit.kernels.evaluate import run_in_torch, without_kernels
from quantkit.kernels.gpu.adapters import Adapters
from quantkit.kernels.gpu.attention import PagedAttention
from quantkit.kernels.gpu.cache import PagedCache
from quantkit.kernels.gpu.experts import Mixture, Scratch
from quantkit.kernels.gpu.fusion import FLOAT32, ROW_OPS, rules
from quantkit.kernels.gpu.launch import Launch
from quantkit.kernels.gpu.packing import Packed, pack
from quantkit.kernels.gpu.recurrent import launch_convolve, launch_recur
from quantkit.kernels.gpu.replay import record
from quantkit.kernels.gpu.route import launch_route
from quantkit.kernels.gpu.rows import launch_rows
from quantkit.kernels.gpu.step import Shape, Step
from quantkit.kernels.gpu.target import Target, bucket, ceil_div
from quantkit.kernels.gpu.tiling import Products
from quantkit.kernels.graph import NO_KERNEL, Graph, Node
from quantkit.kernels.optimise import optimise, plan_buffers
from quantkit.models.layers import Table
from quantkit.models.weights import Linear, WeightSource

_SCANS: dict[str, Callable[..., Launch]] = {"convolve": launch_convolve, "recur": launch_recur}
_PRODUCTS = "linear", "head_linear", "experts", "adapt"
_KERNELS = (*ROW_OPS, *_SCANS, *_PRODUCTS, "concat", "cache", "attend", "route")
_LOWERED = (*NO_KERNEL, *COLLECTIVES, *_KERNELS)
_LINE = 128  # bytes. Rows start on one, as TMA and vector loads need
ReadTable = Callable[[Table], Tensor | PackedTable]


def place_table(weights: WeightSource, device: torch.device, table: Table) -> Tensor | PackedTable:
    """A packed table stays packed."""
    rows = weights.table(table).to(device)
    return rows.contiguous() if isinstance(rows, Tensor) else rows


def _stride_bytes(node: Node) -> int:
    return ceil_div(node.width * node.attrs.get("rounding", FLOAT32).dtype.itemsize, _LINE) * _LINE


def row_bytes(node: Node) -> int:
    """With room for a scale. A buffer's scales follow all its rows."""
    return node.width and _stride_bytes(node) + 4


class Program:
    """`dtype` is the model's own. Only a graph that reads tokens needs a `step` and a `cache`."""

    def __init__(
        self,
        traced: Graph,
        weights: WeightSource,
        target: Target,
        dtype: torch.dtype,
        max_rows: int,
        step: Step | None = None,
        cache: PagedCache | None = None,
        read_table: ReadTable | None = None,
    ) -> None:
        self.graph = graph = optimise(traced, weights.tensor, rules(weights, target, dtype))
        self._target, self._device, self._step, self._cache = target, target.device, step, cache
        self._dtype, self._products = dtype, Products(target)
        self._scratch = Scratch(target.device, bucket(max_rows))
        self._attention: PagedAttention | None = None
        self._views: dict[Node, Tensor] = {}
        self._row_scales: dict[Node, Tensor] = {}
        self._packed: dict[Node, Packed] = {}
        self._mixtures: dict[Node, Mixture] = {}
        self._adapters: dict[Node, Adapters] = {}
        self._tables: dict[Node, Tensor | PackedTable] = {}
        self._replays: dict[Shape, Callable[[], None]] = {}
        self._scattered = scattered(graph)
        self._in_torch = without_kernels(graph, _LOWERED, "Triton")
        self._place_results(bucket(max_rows))
        for node in graph.nodes:
            self._load(node, weights, read_table or partial(place_table, weights, self._device))
        widest = max((each.inner_width for each in self._adapters.values()), default=0)
        self._inner = torch.empty(
            bucket(max_rows) * widest, dtype=torch.float32, device=self._device
        )
        self.inputs = [self._views[node] for node in graph.nodes if node.op == "input"]
        self.output = self._views[graph.output]

    def run(self, shape: Shape) -> None:
        """Fill the first rows of `output`. A new shape is compiled, if need be, and recorded."""
        with self._target.current():
            if replay := self._replays.get(shape):
                replay()
                return
            launches = self.launches(shape)
            for launch in launches:
                launch()
            self._replays[shape] = record(launches, self._device)

    def forget(self) -> None:
        """Drop the recordings, which point into the KV pool."""
        self._replays.clear()

    def launches(self, shape: Shape) -> list[Callable[[], None]]:
        return [launch for node in self.graph.nodes for launch in self._lower(node, shape)]

    def _place_results(self, rows: int) -> None:
        plan = plan_buffers(self.graph, row_bytes)
        sizes = (rows * size for size in plan.row_bytes)
        buffers = [torch.zeros(size, dtype=torch.uint8, device=self._device) for size in sizes]
        for node, home in plan.homes.items():
            rounding, count = node.attrs.get("rounding", FLOAT32), plan.short.get(node, rows)
            end = count * _stride_bytes(node)
            matrix = buffers[home][:end].view(rounding.dtype).view(count, -1)
            self._views[node] = matrix[:, : node.width]
            if rounding.grid:
                self._row_scales[node] = buffers[home][end : end + 4 * rows].view(torch.float32)

    def _load(self, node: Node, weights: WeightSource, read_table: ReadTable) -> None:
        match node.op:
            case "slice":
                source = self._views[node.inputs["x"]]
                self._views[node] = source.narrow(1, node.attrs["start"], node.width)
            case "constant":
                self._views[node] = node.attrs["value"].to(self._device).contiguous()
            case "tokens" | "positions":
                self._views[node] = getattr(self._step, node.op)
            case "lookup":
                self._tables[node] = read_table(node.attrs["table"])
            case "linear":
                layer = Linear.stack([weights.linear(each) for each in node.attrs["projections"]])
                gated = "activation" in node.attrs and node.attrs["activation"].gated
                operand = self._views[node.inputs["x"]].dtype
                self._packed[node] = pack(layer, gated, operand, self._device)
            case "head_linear":
                layer, operand = (
                    node.attrs["layer"].load(weights),
                    self._views[node.inputs["x"]].dtype,
                )
                self._packed[node] = pack(layer, False, operand, self._device)
            case "experts":
                experts, top_k = node.attrs["experts"], node.inputs["routes"].width // 2
                common = weights, self._target, self._dtype, self._scratch
                self._mixtures[node] = Mixture(experts, top_k, *common)
            case "adapt":
                terms = load_terms(node.attrs["layer"], weights)
                self._adapters[node] = Adapters(*terms, self._target)
            case "attend" if not self._attention:
                assert self._cache, "attention needs a cache"
                assert self._step, "attention needs a step"
                layers = [x.attrs["attention"] for x in self.graph.nodes if x.op == "attend"]
                self._attention = PagedAttention(self._target, self._cache, self._step, layers)

    def _lower(self, node: Node, shape: Shape) -> Iterator[Callable[[], None]]:
        inputs: dict[str, Any] = {role: self._views[x] for role, x in node.inputs.items()}
        out, rows = self._views[node], shape.rows
        if node in self._scattered:
            rows = len(self._scattered[node].own(rows))
        if node.op in COLLECTIVES:
            yield bind(node, inputs["x"], out, shape.rows)
        elif node in self._in_torch:
            yield partial(run_in_torch, node, self._views.__getitem__, rows)
        elif node.op in ROW_OPS and rows:
            settings = dict(node.attrs)
            x = self._tables[node] if settings.pop("table", None) else inputs.pop("x")
            scales = self._row_scales.get(node)
            yield launch_rows(self._target, x, out, rows, out_scales=scales, **inputs, **settings)
        elif node.op == "concat":  # only for a site whose layers differ in scheme
            columns = out.split([part.shape[1] for part in inputs.values()], 1)
            for part, into in zip(inputs.values(), columns, strict=True):
                yield launch_rows(self._target, part, into, rows)
        elif node.op == "linear":
            scales = self._row_scales.get(node.inputs["x"])
            activation = node.attrs.get("activation")
            x, y = inputs["x"], inputs.get("y")
            yield self._products.launch(self._packed[node], x, scales, activation, y, out, rows)
        elif node.op == "head_linear":
            packed, heads = self._packed[node], node.attrs["layer"].heads
            yield self._products.launch(
                packed, inputs["x"], None, None, None, out, rows, heads=heads
            )
        elif node.op == "adapt":
            if inputs["x"].data_ptr() != out.data_ptr():
                yield launch_rows(self._target, inputs["x"], out, rows)
            if shape.adapted and self._step:
                adapters = self._adapters[node]
                yield from adapters.launches(self._step, inputs["y"], self._inner, out, rows)
        elif node.op == "route":
            yield launch_route(self._target, node.attrs["routing"], out, rows, **inputs)
        elif node.op == "experts":
            scales, mixture = self._row_scales.get(node.inputs["x"]), self._mixtures[node]
            live = self._step.live if self._step else None
            yield from mixture.launches(self._products, out, rows, live, scales, **inputs)
        elif node.op in _SCANS:
            common = self._target, self._cache, self._step, out, shape
            yield _SCANS[node.op](*common, **inputs, **node.attrs)
        elif node.op == "cache" and self._cache and self._step:
            yield self._cache.launch(node.attrs["attention"], self._step, out, rows, **inputs)
        elif node.op == "attend" and self._attention:
            yield from self._attention.launches(node.attrs["attention"], out, shape, **inputs)
