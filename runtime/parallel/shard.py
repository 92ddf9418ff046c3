"""One rank's shard of a model, as a model that any back end opens. Nothing is quantized anew."""

import math
from dataclasses import fields, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from quantkit.formats.coding import Shape, StoredLayer
from quantkit.formats.table import PackedTable
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.models.layers import Projection, Table
from quantkit.models.model import DerivedModel, Model
from quantkit.models.ops import TpGroup
from quantkit.models.sharding import Slice
from quantkit.models.weights import Linear
from quantkit.runtime.parallel.layout import UNCUT, Slices
from quantkit.runtime.parallel.shard_spec import ParallelSublayer, ShardSpec


def _word(scheme: Scheme) -> int:
    """So many codes fill whole int32 words, in any format."""
    return max(8, 32 // math.gcd(32, scheme.bits))


def _around(span: range, step: int) -> range:
    return range(span.start // step * step, -(-span.stop // step) * step)


def _read_window(
    model: Model, layer: Projection, rows: range, columns: range
) -> QuantizedWeight | None:
    """Unpack only these whole words and groups. None if the packing is irregular."""
    coding = model.coding(layer)
    assert coding, "a float layer has no words"
    if coding.groups is not None or rows.stop > layer.outputs or columns.stop > layer.inputs:
        return None
    word = _word(coding.scheme)
    if layer.outputs % math.lcm(coding.scheme.block_rows or 1, word) or layer.inputs % word:
        return None
    if len(scales := coding.shapes.get("weight_scale", ())) != 2 and math.prod(scales) > 1:
        return None
    axes = [(rows, layer.outputs), (columns, layer.inputs)]
    if "qweight" in coding.shapes:
        axes.reverse()

    @cache
    def read(key: str) -> Tensor:
        tensor = model.tensor(f"{layer.name}.{key}")
        for axis, (span, whole) in enumerate(axes if tensor.dim() > 1 else ()):
            if (stored := tensor.shape[axis]) > 1:
                tensor = tensor.narrow(
                    axis, span.start * stored // whole, len(span) * stored // whole
                )
        return tensor.clone(memory_format=torch.contiguous_format)

    def shape(key: str) -> Shape | None:
        return tuple(read(key).shape) if len(coding.shapes.get(key, ())) == 2 else None

    window = model.quantization.coding(
        StoredLayer(layer.name, len(rows), len(columns), shape, read)
    )
    weight = window and window.decode(read)
    return weight if weight and weight.scales.isfinite().all() else None


class ShardModel(DerivedModel):
    def __init__(self, whole: Model, slices: Slices, group: TpGroup | None) -> None:
        sublayers = (ParallelSublayer(**vars(each), tp_group=group) for each in slices.sublayers)
        parts: dict[str, Any] = {x.name: getattr(whole.spec, x.name) for x in fields(whole.spec)}
        parts |= {
            "sublayers": tuple(sublayers),
            "head": slices.head,
            "per_layer": slices.per_layer,
        }
        spec = ShardSpec(
            **parts, own_embedding=slices.embedding, has_head=slices.has_head, tp_group=group
        )
        super().__init__(whole, spec)
        self._slices = slices
        self._tables = {prefix + x.name: x for x in whole.spec.tables for prefix in ("", UNCUT)}

    def tensor(self, name: str) -> Tensor:
        tensor, spans = self.base.tensor(name.removeprefix(UNCUT)), self._slices.spans.get(name)
        parts = [tensor[span.start : span.stop] for span in spans] if spans else [tensor]
        return torch.cat(parts) if len(parts) > 1 else parts[0]  # one stays mapped from its file

    def table(self, table: Table) -> Tensor | PackedTable:
        whole = self.base.table(self._tables[table.name])
        [span] = self._slices.spans.get(table.tensor_name) or [range(len(whole))]
        if isinstance(whole, Tensor):
            return whole[span.start : span.stop]
        return whole.rows(span.start, span.stop)

    def scheme(self, projection: Projection) -> Scheme | None:
        if table := self._tables.get(projection.name):
            return self.base.scheme(table.projection)
        cut = self._slices.by_module[projection.name]
        return cut.regrouped(self.base.scheme(cut.whole))

    def linear(self, projection: Projection, device: torch.device | str = "cpu") -> Linear:
        if table := self._tables.get(projection.name):  # such as a tied head
            own = self.table(replace(table, name=projection.name)).to(device)
            return Linear(own if isinstance(own, Tensor) else own.unpack(slice(None)))
        cut, scheme = self._slices.by_module[projection.name], self.scheme(projection)
        if projection == cut.whole:
            return self.base.linear(projection, device)
        if scheme and scheme.cuttable:
            bias = self.base.tensor(f"{projection.name}.bias").float() if cut.bias else None
            parts = [Linear(self._codes(cut, rows, scheme, device)) for rows in cut.rows]
        else:  # any other layer is dequantized, and of a float one only the slice is read
            layer = self.base.linear(cut.whole)
            bias, kept = layer.bias, layer.matrix[:, cut.columns.start : cut.columns.stop]
            parts = [Linear(kept[rows.start : rows.stop].to(device)) for rows in cut.rows]
        if bias is None or not cut.bias:
            return Linear.stack(parts)
        bias = torch.cat([bias[rows.start : rows.stop] for rows in cut.rows]).to(device)
        return Linear(Linear.stack(parts).weight, bias)

    def _codes(
        self, cut: Slice, rows: range, scheme: Scheme, device: torch.device | str
    ) -> QuantizedWeight:
        layer, columns = cut.whole, cut.columns
        stored = self.base.scheme(layer)
        group = stored.group_size if stored else None
        height, width = (math.lcm(size or 1, _word(scheme)) for size in (scheme.block_rows, group))
        window = _around(rows, height), _around(columns, width)
        weight = _read_window(self.base, layer, *window)
        top, left = window[0].start, window[1].start
        if weight is None:
            whole = self.base.linear(layer).weight  # which also reports a damaged scale
            assert isinstance(whole, QuantizedWeight)
            weight, top, left = whole, 0, 0
        weight = weight.rows(rows.start - top, rows.stop - top)
        start, stop = columns.start - left, columns.stop - left
        groups = torch.arange(start, stop, scheme.group_size or len(columns)) // (group or stop)
        return QuantizedWeight(
            weight.codes[:, start:stop].contiguous().to(device),
            weight.scales[:, groups].to(device),
            weight.zeros[:, groups].to(device),
            scheme,
            None if weight.input_scale is None else weight.input_scale.to(device),
            global_scale=None if weight.global_scale is None else weight.global_scale.to(device),
        )
