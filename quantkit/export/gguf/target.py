"""The GGUF file: the type that each tensor gets, and the writing of them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.export.gguf import blocks
from quantkit.export.gguf.metadata import add_licence, add_sampling
from quantkit.export.gguf.trial import run_llama_cpp
from quantkit.export.target import WRITING, Target, Trial
from quantkit.formats.k_quants import SUPER_BLOCK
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
from quantkit.models.gguf.file import FLOAT_TYPES
from quantkit.models.gguf.vocabulary import Vocabulary
from quantkit.models.layers import Projection, Table
from quantkit.models.loading import BY_EXPORT
from quantkit.models.model import Model
from quantkit.progress import Progress

_NEGLIGIBLE = 1e-6  # of a step
_FILE_TYPES = {Type.F32: "ALL_F32", Type.MXFP4: "MOSTLY_MXFP4_MOE"} | {
    kind: f"MOSTLY_{kind.name}_S" for kind in (Type.Q3_K, Type.Q4_K, Type.Q5_K)
}
# The tensors and architectures in which build 9222 of llama.cpp applies NVFP4's global scales.
_SCALED = re.compile(r".*\.(attn_([qkv]|output)|ffn_(gate|up|down)(_\w+)?|ssm_(in|out))\.weight")
_SCALING = ("llama", "qwen3", "qwen3moe", "gemma4", "nemotron_h", "nemotron_h_moe")
_IN_BLOCKS_OF_32 = {Type.Q4_K: Type.Q4_1, Type.Q5_K: Type.Q5_1}


@dataclass(frozen=True)
class _GlobalScales:
    """The factor of each layer of an NVFP4 matrix."""

    name: str
    layers: Sequence[Projection]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.layers),)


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
        self._names = {entry.name for entry in entries}
        types = {x.name: self._matrix_type(x) for x in entries if isinstance(x, Matrix)}
        sizes: Counter[Type] = Counter()
        for entry in (entry for entry in entries if entry.name in types):
            sizes[types[entry.name]] += math.prod(entry.shape)
        self._main_type = max(sizes, key=sizes.__getitem__)
        types |= {x.name: self._table_type(x.table) for x in entries if isinstance(x, TokenTable)}
        self._entries: list[tuple[Entry | _GlobalScales, Type]] = []
        for entry in entries:
            self._entries.append((entry, kind := types.get(entry.name, Type.F32)))
            if kind == Type.NVFP4 and isinstance(entry, Matrix):
                self._entries.append((_GlobalScales(entry.scale_name, entry.layers), Type.F32))
        self._global_scales: dict[Projection, float] = {}  # of the layers that are written
        self._moved = 0.0

    def write(self, path: Path, progress: Progress) -> None:
        """The header lists every tensor first. Each is then made when it is due, and dropped."""
        writer, main = self._writer, self._main_type
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(main, f"MOSTLY_{main.name}")])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add_licence(writer, self.model.source.folder)
        add_sampling(writer, self.model, self.note)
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

    def _float_type(self, module: str) -> Type:
        return FLOAT_TYPES.get(self.model.tensor(f"{module}.weight").dtype, Type.F32)

    def _layer_type(self, layer: Projection) -> Type:
        if layer not in self.schemes:
            return self._float_type(layer.name)
        return blocks.type_for(self.schemes[layer], layer.inputs) or Type.F16

    def _matrix_type(self, matrix: Matrix) -> Type:
        if matrix.in_floats:
            return Type.F32
        first = matrix.layers[0]
        kind = own = self._layer_type(first)
        if matrix.transposed and first in self.schemes:
            lost = "llama.cpp wants the rows of keys transposed, so they are stored as F16."
            self.note(lost, first)
            return Type.F16
        if kind == Type.NVFP4 and not self._takes_scale(matrix):
            self.note("llama.cpp has no place for its NVFP4 scale, so it is stored as F16.", first)
            return Type.F16
        size = first.inputs if matrix.heads is None else first.inputs // len(matrix.heads)
        if size % gguf.GGML_QUANT_SIZES[kind][0] and kind in blocks.K_TYPES.values():
            kind = _IN_BLOCKS_OF_32.get(kind, Type.F16)
            self.note(f"llama.cpp moves its inputs by head, so it becomes {kind.name}.", first)
        if size % gguf.GGML_QUANT_SIZES[kind][0]:
            raise self._architecture.refuse(
                f"the codes of {first.name}, since it moves heads of {size} inputs, and those are "
                f"no whole blocks of {kind.name}"
            )
        for layer in matrix.layers:
            if (other := self._layer_type(layer)) != own:
                raise self._architecture.refuse(
                    f"{layer.name} as {other.name} beside {first.name} as {own.name}"
                )
            self._note_type(layer, own)
        return kind

    def _takes_scale(self, matrix: Matrix) -> bool:
        """Whether llama.cpp multiplies its results by a tensor of scales."""
        known = _SCALED.fullmatch(matrix.name) and self._architecture.name in _SCALING
        return bool(known) and matrix.scale_name not in self._names

    def _note_type(self, layer: Projection, kind: Type) -> None:
        if not (scheme := self.schemes.get(layer)):
            return
        if kind == Type.F16:
            held = f"{layer.inputs} inputs" if layer.inputs % blocks.BLOCK else scheme
            self.note(f"no block type holds {held}, so the weights are stored as F16.", layer)
        elif scheme.bits < blocks.CODE_BITS.get(kind, 0):
            wider = f"{kind.name}, the smallest type that holds it, which takes more bits"
            self.note(f"{scheme.number.name} is stored as {wider}.", layer)
        self.note_float_inputs(layer, "llama.cpp rounds them its own way.")

    def _table_type(self, table: Table) -> Type:
        """Beside Q4_0 and K-quants it gets the type of llama-quantize's head, to be as small."""
        if table.projection in self.schemes:
            self._note_type(table.projection, kind := self._layer_type(table.projection))
            return kind
        if self._main_type in FLOAT_TYPES.values() or table.width % blocks.BLOCK:
            return self._float_type(table.name)
        small = self._main_type in (Type.Q4_0, *blocks.K_TYPES.values())
        small &= table.width % SUPER_BLOCK == 0
        kind = Type.F16 if head_needs_floats(self.spec) else Type.Q6_K if small else Type.Q8_0
        tables = self.spec.embedding.tokens.projection, self.spec.head.projection
        some = any(layer in self.schemes for layer in tables)
        what = f"{table.name} is" if some else "The embedding and the head are"
        self.note(f"{what} rounded to {kind.name}.")
        return kind

    def _data(self, entry: Entry | _GlobalScales, kind: Type) -> Bytes:
        if isinstance(entry, _GlobalScales):
            divisors = torch.tensor([self._global_scales[layer] for layer in entry.layers])
            return blocks.from_floats(1 / divisors, kind)
        if isinstance(entry, Constant):
            return blocks.from_floats(entry.values, kind)
        if isinstance(entry, Floats):
            return blocks.from_floats(entry.values(self.model), kind)
        if isinstance(entry, TokenTable):
            return self._table_data(entry, kind)
        shape = gguf.quant_shape_to_byte_shape(entry.shape, kind)
        data = np.empty(shape, np.uint8).reshape(len(entry.layers), -1)
        for index, layer in enumerate(entry.layers):
            weight = self.model.linear(layer).weight
            data[index] = entry.arrange(self._encode(layer, weight, kind)).reshape(-1)
        return data

    def _table_data(self, entry: TokenTable, kind: Type) -> Bytes:
        stored, layer = self.model.table(entry.table), entry.table.projection
        if isinstance(stored, Tensor):
            return blocks.from_floats(stored[: entry.rows], kind)
        pieces = stored.rows(0, entry.rows).pieces()
        return np.concatenate([self._encode(layer, piece, kind) for piece in pieces])

    def _encode(self, layer: Projection, weight: Tensor | QuantizedWeight, kind: Type) -> Bytes:
        if not isinstance(weight, QuantizedWeight):
            return blocks.from_floats(weight, kind)
        if kind == Type.F32:
            return blocks.from_floats(weight.dequantize(), kind)
        if weight.global_scale is not None:
            self._global_scales[layer] = weight.global_scale[0].item()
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


def in_llama_cpp(folder: Path) -> str:
    """Whether a checkpoint can be exported, in the words of `where_it_loads`."""
    try:
        Gguf(Model(folder))
    except QuantkitError:  # whose text may have local paths, which no card should
        return "no, `quantkit export --format gguf` refuses it, and says why"
    return BY_EXPORT
