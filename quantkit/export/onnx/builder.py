"""Collecting ONNX nodes, while their weights go straight to the external data file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper
from torch import Tensor

from quantkit.formats.numbers.fp8 import FP8

MICROSOFT = "com.microsoft"
_OPSET, _IR_VERSION = 23, 11  # the first with RMSNormalization
_INLINE_BYTES = 256  # shapes and indices must be in the graph, where shape inference reads them
_MAPPED_BYTES, _PAGE = 1 << 20, 1 << 16  # a runtime can map a large tensor that starts a page
_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float64: TensorProto.DOUBLE,
    torch.uint8: TensorProto.UINT8,
    torch.int64: TensorProto.INT64,
    FP8.dtype: TensorProto.FLOAT8E4M3FN,
}


class Builder:
    def __init__(self, data: BinaryIO) -> None:
        self._data = data
        self._nodes: list[NodeProto] = []
        self._tensors: dict[str, TensorProto] = {}

    def op(
        self, kind: str, *inputs: str, outputs: Sequence[str | None] = (None,), **attrs: Any
    ) -> str:
        """Returns the name of the first output. None among `outputs` gets a name made up."""
        name = f"{kind}_{len(self._nodes)}"
        names = [f"{name}.out" if output is None else output for output in outputs]
        self._nodes.append(helper.make_node(kind, inputs, names, name, **attrs))
        return names[0]

    def tensor(self, name: str, value: Tensor) -> str:
        """A name that is used again means the same tensor, which is stored once."""
        if name in self._tensors:
            return name
        stored = TensorProto(name=name, dims=value.shape, data_type=_TYPES[value.dtype])
        content = value.contiguous().view(-1).view(torch.uint8).numpy()
        if content.size <= _INLINE_BYTES:
            stored.raw_data = content.tobytes()
        else:
            step = _PAGE if content.size >= _MAPPED_BYTES else 64
            self._data.write(bytes(-self._data.tell() % step))
            place = {"offset": self._data.tell(), "length": content.size}
            for key, entry in {"location": Path(self._data.name).name, **place}.items():
                stored.external_data.add(key=key, value=str(entry))
            stored.data_location = TensorProto.EXTERNAL
            self._data.write(content.data)
        self._tensors[name] = stored
        return name

    def number(self, value: float | Sequence[int], dtype: torch.dtype = torch.int64) -> str:
        return self.tensor(
            f"{dtype}({value})".removeprefix("torch."), torch.tensor(value, dtype=dtype)
        )

    def real(self, value: float) -> str:
        return self.number(value, torch.float32)

    def widened(self, name: str, value: Tensor) -> str:
        """Stored as it is, and cast to float32, which a runtime does once, as it loads."""
        stored = self.tensor(name, value)
        return stored if value.dtype == torch.float32 else self.cast(stored, TensorProto.FLOAT)

    def cast(self, x: str, to: int) -> str:
        return self.op("Cast", x, to=to)

    def finish(
        self, name: str, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto]
    ) -> ModelProto:
        graph = helper.make_graph(self._nodes, name, inputs, outputs, list(self._tensors.values()))
        return helper.make_model(
            graph,
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", _OPSET), helper.make_opsetid(MICROSOFT, 1)],
            producer_name="quantkit",
        )
