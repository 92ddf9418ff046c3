"""The GGUF file: which tensor goes under which name, in which type."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.export.gguf import blocks
from quantkit.export.gguf.architecture import ARCHITECTURES, check, query_gain
from quantkit.export.gguf.settings import add_settings
from quantkit.export.gguf.trial import run_llama_cpp
from quantkit.export.gguf.vocabulary import Vocabulary
from quantkit.export.target import WRITING, Target, Trial
from quantkit.formats.weight import QuantizedWeight
from quantkit.kernels.served import head_needs_floats
from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.layers import Norm, Projection
from quantkit.models.model import Model
from quantkit.models.spec import Sublayer
from quantkit.progress import Progress

_NEGLIGIBLE = 1e-6  # of a step


@dataclass(frozen=True)
class _Entry:
    """The header lists every tensor before any is written, so each is made only when it is due."""

    name: str
    shape: tuple[int, ...]
    kind: Type
    make: Callable[[], blocks.Bytes]


def _vector(name: str, values: Tensor) -> _Entry:
    return _Entry(name, (len(values),), Type.F32, partial(blocks.from_floats, values, Type.F32))


def _interleaved(rows: int, head_dim: int) -> Tensor:
    """In each head, rows i and i + head_dim / 2 become neighbours."""
    return torch.arange(rows).view(-1, 2, head_dim // 2).transpose(1, 2).flatten()


class Gguf(Target):
    one_file = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        source, spec = model.source, self.spec
        self._architecture = ARCHITECTURES[spec.family]
        check(spec, self._architecture, self.note)
        self.refuse_permuted("GGUF")
        self.note_kv_scales()
        self.note_foreign()
        self._vocabulary = Vocabulary(source.folder, spec.vocabulary, self.note)
        self._writer = gguf.GGUFWriter(None, self._architecture.name)
        self._writer.add_name(self._vocabulary.model_name(source.short_name))
        self._rotary = add_settings(self._writer, model, self._architecture)
        self._vocabulary.add_to(self._writer)
        sizes: Counter[Type] = Counter()
        for layer in spec.site_projections:
            sizes[self._type(layer)] += layer.inputs * layer.outputs
        self._main_type = max(sizes, key=sizes.__getitem__)
        self._moved = 0.0

    def write(self, path: Path, progress: Progress) -> None:
        writer, entries, main = self._writer, list(self._entries()), self._main_type
        label = "ALL_F32" if main == Type.F32 else f"MOSTLY_{main.name}"
        writer.add_file_type(gguf.LlamaFileType[label])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for entry in entries:
            shape = gguf.quant_shape_to_byte_shape(entry.shape, entry.kind)
            writer.add_tensor_info(entry.name, shape, np.dtype("u1"), math.prod(shape), entry.kind)
        try:
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for done, entry in enumerate(entries, 1):
                writer.write_tensor_data(entry.make())
                progress(WRITING, done, len(entries))
        finally:
            writer.close()
        if self._moved > _NEGLIGIBLE:
            self.note(
                "The codes are kept, but GGUF's scales and offsets are fp16, which moves a weight "
                f"by at most {self._moved:.2g} of a step."
            )

    def run(self, path: Path, threads: int) -> Trial:
        return run_llama_cpp(path, self._vocabulary.tokenizer, self.spec.context, threads)

    def _entries(self) -> Iterator[_Entry]:
        spec, head = self.spec, self.spec.head.projection
        yield self._table("token_embd", spec.embedding.tokens.name)
        if positions := spec.embedding.positions:
            table = self.model.tensor(positions.tensor_name)
            make = partial(blocks.from_floats, table, Type.F32)
            yield _Entry("position_embd.weight", tuple(table.shape), Type.F32, make)
        yield from (_vector(name, values) for name, values in self._rotary.items())
        for sublayer in spec.sublayers:
            yield from self._sublayer(f"blk.{sublayer.layer}", sublayer)
        yield from self._norm("output_norm", spec.head.norm)
        if head in self.schemes:
            yield from self._linear("output", head)
        elif not (spec.tied and self._architecture.ties):
            yield self._table("output", head.name)

    def _sublayer(self, block: str, sublayer: Sublayer) -> Iterator[_Entry]:
        inner, architecture = sublayer.block, self._architecture
        layers = sublayer.sites[0].projections
        rows: dict[str, Tensor] = {}  # of a layer, in the order that a tensor has them
        if isinstance(inner, SelfAttention):
            before, last, after = "attn_norm", "attn_output", "post_attention_norm"
            names = ["attn_q", "attn_k", "attn_v"] if len(layers) > 1 else ["attn_qkv"]
            gain = query_gain(architecture, self.spec, inner.attention)
            size = inner.attention.head_dim
            yield from self._norm(f"{block}.attn_q_norm", inner.q_norm, gain)
            yield from self._norm(f"{block}.attn_k_norm", inner.k_norm)
            if architecture.interleaved:
                rows = {names[i]: _interleaved(layers[i].outputs, size) for i in range(2)}
        else:
            before, last, after = "ffn_norm", "ffn_down", "post_ffw_norm"
            names = ["ffn_up"] if architecture.fused else ["ffn_gate", "ffn_up"]
            if len(layers) < len(names):
                rows = dict(zip(names, torch.arange(layers[0].outputs).chunk(2), strict=True))
                layers *= 2
        yield from self._norm(f"{block}.{before}", sublayer.norm)
        for name, layer in zip([*names, last], layers + sublayer.sites[1].projections, strict=True):
            yield from self._linear(f"{block}.{name}", layer, rows.get(name))
        yield from self._norm(f"{block}.{after}", sublayer.post_norm)

    def _norm(self, name: str, norm: Norm | None, factor: float = 1.0) -> Iterator[_Entry]:
        if norm:
            gain = self.model.tensor(f"{norm.name}.weight").float() + norm.offset
            yield _vector(f"{name}.weight", gain * factor)
            if norm.centered:
                yield _vector(f"{name}.bias", self.model.tensor(f"{norm.name}.bias").clone())

    def _float_type(self, module: str) -> Type:
        return blocks.FLOAT_TYPES.get(self.model.tensor(f"{module}.weight").dtype, Type.F32)

    def _type(self, layer: Projection) -> Type:
        if layer not in self.schemes:
            return self._float_type(layer.name)
        return blocks.type_for(self.schemes[layer], layer.inputs) or Type.F16

    def _table(self, name: str, module: str) -> _Entry:
        """Beside Q4_0 it gets the type of llama-quantize's head, which keeps the file as small."""
        shape, kind = (self.spec.vocabulary, self.spec.width), self._float_type(module)
        if self._main_type not in blocks.FLOAT_TYPES.values() and shape[1] % blocks.BLOCK == 0:
            small = self._main_type == Type.Q4_0 and shape[1] % blocks.SUPER_BLOCK == 0
            kind = Type.F16 if head_needs_floats(self.spec) else Type.Q6_K if small else Type.Q8_0
            self.note(f"The embedding and the head are rounded to {kind.name}.")

        def make() -> blocks.Bytes:
            return blocks.from_floats(self.model.tensor(f"{module}.weight"), kind)

        return _Entry(f"{name}.weight", shape, kind, make)

    def _linear(
        self, name: str, layer: Projection, order: Tensor | None = None
    ) -> Iterator[_Entry]:
        kind = self._type(layer)
        if layer in self.schemes and kind == Type.F16:
            held = f"{layer.inputs} inputs" if layer.inputs % blocks.BLOCK else self.schemes[layer]
            self.note(f"no block type holds {held}, so the weights are stored as F16.", layer)
        self.note_float_inputs(layer, "llama.cpp rounds them its own way.")

        def make() -> blocks.Bytes:
            data = self._encode(layer, kind)
            return data if order is None else data[order.numpy()]

        shape = layer.outputs if order is None else len(order), layer.inputs
        yield _Entry(f"{name}.weight", shape, kind, make)
        if layer.bias:
            bias = self.model.tensor(f"{layer.name}.bias").clone()
            yield _vector(f"{name}.bias", bias if order is None else bias[order])

    def _encode(self, layer: Projection, kind: Type) -> blocks.Bytes:
        weight = self.model.linear(layer).weight
        if not isinstance(weight, QuantizedWeight):
            return blocks.from_floats(weight, kind)
        if kind == Type.F16:
            halves = weight.dequantize().half()
            data, fits = blocks.from_floats(halves, kind), bool(halves.isfinite().all())
        else:
            data, moved = blocks.from_codes(weight, kind)
            self._moved, fits = max(self._moved, moved), math.isfinite(moved)
        if not fits:
            raise QuantkitError(
                f"The weights of {layer.name} overflow fp16, which GGUF would hold them or their "
                "scales in. Use --format onnx or dense."
            )
        return data
