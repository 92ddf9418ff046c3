"""A model's weights as the compiled back ends serve them."""

import torch
from torch import Tensor

from quantkit.formats.coding import HEAD
from quantkit.formats.table import PackedTable
from quantkit.formats.weight import Scheme
from quantkit.models.layers import Projection, Table
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec
from quantkit.models.weights import Linear, int8_scheme, round_to_int8


def head_needs_floats(spec: ModelSpec) -> bool:
    """GPT-2's last LayerNorm gives a few huge channels, which magnify any rounding of the head."""
    return spec.head.norm.centered


def keeps_float_head(model: Model) -> bool:
    """An original is served exactly, even if it is published with codes."""
    return model.checkpoint.is_original or head_needs_floats(model.spec)


class ServedWeights:
    """A checkpoint's weights, with the dense head of a quantized model rounded to int8.

    That costs little beside what the checkpoint has lost, and halves the head's share of a step.
    So are layers whose groups a g_idx scatters, which no kernel takes as they are stored.
    Nor does one take K-quants. They are decoded to fp16, which is next to exact, since they are
    there to be scored for llama.cpp. So is GPT-2's head, whose inputs the kernels must not round.
    """

    def __init__(self, model: Model, widen_permuted: bool = True) -> None:
        self._model, head = model, model.spec.head.projection
        self.tensor, self.input_scale = model.tensor, model.input_scale
        self._rounded = {*model.permuted_layers} if widen_permuted else set()
        # A draft's own head is left in int8, since its errors cost only rejected tokens.
        own = head.name in (HEAD, model.spec.embedding.tokens.name)
        self._float_head = head.name if own and head_needs_floats(model.spec) else None
        if model.is_quantized and not model.scheme(head) and not keeps_float_head(model):
            self._rounded.add(head)

    def scheme(self, projection: Projection) -> Scheme | None:
        if projection in self._rounded:
            return int8_scheme(projection.inputs)
        return None if self._decodes(projection) else self._model.scheme(projection)

    def _decodes(self, projection: Projection) -> bool:
        scheme = self._model.scheme(projection)
        return scheme is not None and (scheme.is_k_quant or projection.name == self._float_head)

    def table(self, table: Table) -> Tensor | PackedTable:
        stored = self._model.table(table)
        if isinstance(stored, Tensor) or not self._decodes(table.projection):
            return stored
        return torch.cat([piece.dequantize().half() for piece in stored.pieces()])

    def linear(self, projection: Projection) -> Linear:
        layer = self._model.linear(projection)
        if self._decodes(projection):
            return Linear(layer.floats().half(), layer.bias)
        if projection not in self._rounded:
            return layer
        return Linear(round_to_int8(layer.matrix), layer.bias)
