"""The GGUF file: the type that each tensor gets, and the writing of them."""

import math
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from quantkit.errors import QuantkitError
from quantkit.export.gguf import blocks
from quantkit.export.gguf.trial import run_llama_cpp
from quantkit.export.target import WRITING, Target, Trial
from quantkit.formats.weight import QuantizedWeight
from quantkit.kernels.served import head_needs_floats
from quantkit.models.gguf.contents import convert
from quantkit.models.gguf.conversion import (
    Bytes,
    Constant,
    Conversion,
    Entry,
    Floats,
    Matrix,
    TokenTable,
)
from quantkit.models.gguf.vocabulary import Vocabulary
from quantkit.models.layers import Projection, Table
from quantkit.models.model import Model
from quantkit.progress import Progress

_NEGLIGIBLE = 1e-6  # of a step
_FILE_TYPES = {Type.F32: "ALL_F32", Type.MXFP4: "MOSTLY_MXFP4_MOE"}


class Gguf(Target):
    one_file = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        source, spec = model.source, self.spec
        conversion = Conversion(model, self.note)
        self._architecture, self._writer = conversion.architecture, conversion.writer
        entries = convert(conversion)
        self.refuse_permuted("GGUF")
        self.note_kv_scales()
        self.note_foreign()
        self._vocabulary = Vocabulary(source.folder, spec.vocabulary, self.note)
        self._writer.add_name(self._vocabulary.model_name(source.short_name))
        self._vocabulary.add_to(self._writer)
        sizes: Counter[Type] = Counter()
        for layer in spec.site_projections:
            sizes[self._layer_type(layer)] += layer.inputs * layer.outputs
        self._main_type = max(sizes, key=sizes.__getitem__)
        self._entries = [(entry, self._type(entry)) for entry in entries]
        self._moved = 0.0

    def write(self, path: Path, progress: Progress) -> None:
        """The header lists every tensor first. Each is then made when it is due, and dropped."""
        writer, main = self._writer, self._main_type
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(main, f"MOSTLY_{main.name}")])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for entry, kind in self._entries:
            shape = gguf.quant_shape_to_byte_shape(entry.shape, kind)
            writer.add_tensor_info(entry.name, shape, np.dtype("u1"), math.prod(shape), kind)
        try:
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for done, (entry, kind) in enumerate(self._entries, 1):
                writer.write_tensor_data(self._data(entry, kind))
                progress(WRITING, done, len(self._entries))
        finally:
            writer.close()
        if self._moved > _NEGLIGIBLE:
            self.note(
                "The codes are kept, but GGUF's scales and offsets are fp16, which moves a weight "
                f"by at most {self._moved:.2g} of a step."
            )

    def run(self, path: Path, threads: int) -> Trial:
        return run_llama_cpp(path, self._vocabulary.tokenizer, self.spec.context, threads)

    def _type(self, entry: Entry) -> Type:
        if isinstance(entry, Matrix) and not entry.routes:
            return self._matrix_type(entry)
        return self._table_type(entry.table) if isinstance(entry, TokenTable) else Type.F32

    def _float_type(self, module: str) -> Type:
        return blocks.FLOAT_TYPES.get(self.model.tensor(f"{module}.weight").dtype, Type.F32)

    def _layer_type(self, layer: Projection) -> Type:
        if layer not in self.schemes:
            return self._float_type(layer.name)
        return blocks.type_for(self.schemes[layer], layer.inputs) or Type.F16

    def _matrix_type(self, matrix: Matrix) -> Type:
        first = matrix.layers[0]
        kind = self._layer_type(first)
        if matrix.transposed and first in self.schemes:
            lost = "llama.cpp wants the rows of keys transposed, so they are stored as F16."
            self.note(lost, first)
            return Type.F16
        size = first.inputs if matrix.heads is None else first.inputs // len(matrix.heads)
        if size % gguf.GGML_QUANT_SIZES[kind][0]:
            raise self._architecture.refuse(
                f"the codes of {first.name}, since it moves heads of {size} inputs, and those are "
                f"no whole blocks of {kind.name}"
            )
        for layer in matrix.layers:
            if (other := self._layer_type(layer)) != kind:
                raise self._architecture.refuse(
                    f"{layer.name} as {other.name} beside {first.name} as {kind.name}"
                )
            if layer in self.schemes and kind == Type.F16:
                scheme = self.schemes[layer]
                held = f"{layer.inputs} inputs" if layer.inputs % blocks.BLOCK else scheme
                self.note(f"no block type holds {held}, so the weights are stored as F16.", layer)
            self.note_float_inputs(layer, "llama.cpp rounds them its own way.")
        return kind

    def _table_type(self, table: Table) -> Type:
        """Beside Q4_0 it gets the type of llama-quantize's head, which keeps the file as small."""
        if self._main_type in blocks.FLOAT_TYPES.values() or table.width % blocks.BLOCK:
            return self._float_type(table.name)
        small = self._main_type == Type.Q4_0 and table.width % blocks.SUPER_BLOCK == 0
        kind = Type.F16 if head_needs_floats(self.spec) else Type.Q6_K if small else Type.Q8_0
        self.note(f"The embedding and the head are rounded to {kind.name}.")
        return kind

    def _data(self, entry: Entry, kind: Type) -> Bytes:
        if isinstance(entry, Constant):
            return blocks.from_floats(entry.values, kind)
        if isinstance(entry, Floats):
            return blocks.from_floats(entry.values(self.model), kind)
        if isinstance(entry, TokenTable):
            table = entry.table
            return blocks.from_floats(self.model.tensor(table.tensor_name)[: table.rows], kind)
        shape = gguf.quant_shape_to_byte_shape(entry.shape, kind)
        data = np.empty(shape, np.uint8).reshape(len(entry.layers), -1)
        for index, layer in enumerate(entry.layers):
            data[index] = entry.arrange(self._encode(layer, kind)).reshape(-1)
        return data

    def _encode(self, layer: Projection, kind: Type) -> Bytes:
        weight = self.model.linear(layer).weight
        if not isinstance(weight, QuantizedWeight):
            return blocks.from_floats(weight, kind)
        if kind == Type.F32:
            return blocks.from_floats(weight.dequantize(), kind)
        if kind == Type.MXFP4:  # reading the weight has checked these two
            stored = (self.model.tensor(f"{layer.name}.{key}") for key in ("blocks", "scales"))
            return blocks.from_mxfp4(*stored)
        if kind == Type.F16:
            halves = weight.dequantize().half()
            data, fits = blocks.from_floats(halves, kind), bool(halves.isfinite().all())
        else:
            data, moved = blocks.from_codes(weight, kind)
            self._moved, fits = max(self._moved, moved), math.isfinite(moved)
        if not fits:
            raise QuantkitError(
                f"The weights of {layer.name} overflow fp16, which GGUF would hold them or their "
                "scales in. Use --format dense."
            )
        return data
