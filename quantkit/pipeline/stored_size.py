"""The size that a checkpoint's weight files will have, before anything is quantized."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from quantkit.formats.coding import FLOATS, Shape
from quantkit.formats.layouts import written_layout
from quantkit.formats.tensors import DTYPES, Entry
from quantkit.formats.writer import weights_bytes
from quantkit.models.layers import Attention, Projection
from quantkit.models.model import Model
from quantkit.models.spec import Sublayer
from quantkit.pipeline.assemble import lay_out
from quantkit.pipeline.dtypes import scale_dtype, stored_dtype
from quantkit.pipeline.plan import Plan
from quantkit.pipeline.tables import table_layers

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_Blanks = Iterator[tuple[str, Tensor]]


def _blank(shape: Shape, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _names(sublayer: Sublayer) -> set[str]:
    """Of its modules and of its small tensors."""
    return {each.name for each in sublayer.projections} | {each.name for each in sublayer.vectors}


class _Output:
    """The tensors that quantizing writes, without their values."""

    def __init__(self, model: Model, plan: Plan) -> None:
        self._model, self._plan, self._at_hand = model, plan, model.source.has_weights

    def like_stored(self, name: str, shape: Shape) -> Tensor:
        """Float tensors keep their dtype, and single numbers their shape."""
        if not self._at_hand or (stored := self._model.checkpoint.shape(name)) is None:
            return _blank(shape, self._model.spec.dtype)
        own = stored if len(stored) != len(shape) else shape
        return _blank(own, stored_dtype(self._model, name))

    def weight(self, layer: Projection, of_scales: torch.dtype) -> _Blanks:
        if (scheme := self._plan.schemes.get(layer.name)) is None:
            name, sizes = f"{layer.name}.weight", (layer.outputs, layer.inputs)
            yield name, self.like_stored(name, sizes[::-1] if layer.transposed else sizes)
            return
        layout = written_layout(scheme)
        dtypes = layout.dtypes()
        for key, shape in layout.shapes(layer.outputs, layer.inputs).items():
            follows_model = dtypes[key] == FLOATS and key != "weight_global_scale"
            dtype = of_scales if follows_model else DTYPES[dtypes[key][-1]]
            yield f"{layer.name}.{key}", _blank(shape, dtype)

    def sublayer(self, sublayer: Sublayer) -> _Blanks:
        dtype = scale_dtype(self._model, sublayer.projections)
        yield from ((x.name, self.like_stored(x.name, x.shape)) for x in sublayer.vectors)
        for layer in sublayer.projections:
            yield from self.weight(layer, dtype)
            if layer.bias:
                yield (name := f"{layer.name}.bias"), self.like_stored(name, (layer.outputs,))
        for attention in sublayer.block.find(Attention) if self._plan.kv_scales else ():
            for side in "kv":
                yield f"{attention.borrower or attention.name}.{side}_scale", _blank((1,), dtype)


def _entries(tensors: dict[str, Tensor]) -> dict[str, Entry]:
    return {
        name: Entry(Path(), tuple(x.shape), _NAMES[x.dtype], range(x.nbytes))
        for name, x in tensors.items()
    }


def checkpoint_bytes(model: Model, plan: Plan) -> int:
    """Of the weight files that `plan` makes of `model`, with their headers and foreign tensors.

    It is exact if the source's weights are on this machine, of which it reads only the headers.
    Otherwise it counts what the config calls for, in the config's dtype.
    """
    output, tables = _Output(model, plan), table_layers(plan.spec)
    tables = [layer for layer in tables if layer.name in plan.schemes]
    written = {name: x for each in plan.spec.sublayers for name, x in output.sublayer(each)}
    for layer in tables:
        written.update(output.weight(layer, scale_dtype(model, [layer])))
    # The source has other sublayers than the plan if it is to be pruned.
    ours = {layer.name for layer in tables}.union(*map(_names, model.spec.sublayers))
    shapes = dict(model.shapes())
    rewritten = {name for name in shapes if name in ours or name.rpartition(".")[0] in ours}
    if not model.source.has_weights:
        kept = {x: output.like_stored(x, shapes[x]) for x in shapes if x not in rewritten}
        return weights_bytes(_entries(kept | written))
    layout, checkpoint = lay_out(model, plan), model.checkpoint
    gone = {*layout.replaced, *layout.dropped}.union(*map(checkpoint.holders, rewritten))
    converted = {x: output.like_stored(x, checkpoint.shape(x) or ()) for x in layout.converted}
    copied = {name: entry for name, entry in model.files.entries.items() if name not in gone}
    return weights_bytes(copied | _entries(checkpoint.as_stored(written) | converted))
