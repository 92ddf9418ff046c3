"""The exports that are Hugging Face folders: dense weights, and compressed-tensors."""

import tempfile
from abc import abstractmethod
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.export.compare import sample_tokens
from quantkit.export.target import WRITING, NotRun, Target, Trial, require_memory
from quantkit.formats import compressed
from quantkit.formats.checkpoint import CODES, KV_SCALES
from quantkit.formats.coding import HEAD
from quantkit.formats.numbers.fp4 import FP4
from quantkit.formats.table import write_config
from quantkit.formats.weight import QuantizedWeight
from quantkit.formats.writer import copy_provenance, write_checkpoint
from quantkit.models.in_transformers import auto_class, checkpoint_fault, must_dequantize
from quantkit.models.layers import Attention, Projection
from quantkit.models.model import Model
from quantkit.phrases import not_installed
from quantkit.progress import Progress


class _Folder(Target):
    """Rewrites all that is quantized and all experts, and copies every other tensor as it is."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        # Whether loaders want experts in stacks depends on whether they have codes.
        experts = (site for site in self.spec.sites if site.experts)
        self._rewritten = {*self.schemes, *(p for site in experts for p in site.projections)}
        modules = {layer.name for layer in self._rewritten}
        names = (name for name, _ in model.shapes() if name.rpartition(".")[0] in modules)
        homes = {model.checkpoint.holder(name).rpartition(".")[0] for name in names}
        if self.spec.tied and self.spec.head.projection in self.schemes:
            homes.add(model.stored_name(HEAD))  # some writers store the matrix twice
        self.copied = [name for name in model.files.entries if name.rpartition(".")[0] not in homes]
        self.copied = [name for name in self.copied if not name.endswith(KV_SCALES)]
        self.added: dict[str, Tensor] = {}
        if coded := [name for name in self.copied if name.rpartition(".")[2] in CODES]:
            raise QuantkitError(
                f"{coded[0]} is quantized, but is not in a linear layer of the language model, so "
                "quantkit cannot convert it. Start from a checkpoint that leaves it in float."
            )
        self.config = dict(model.source.config)
        self.config.pop("quantization_config", None)

    @abstractmethod
    def _encode(self, projection: Projection, weight: QuantizedWeight) -> dict[str, Tensor]:
        """By their names within the module."""

    def _tensors(self, layer: Projection) -> dict[str, Tensor]:
        weight = self.model.linear(layer).weight
        tensors = {"weight": weight} if isinstance(weight, Tensor) else self._encode(layer, weight)
        if layer.bias:
            tensors["bias"] = self.model.tensor(f"{layer.name}.bias")
        return {f"{layer.name}.{key}": tensor for key, tensor in tensors.items()}

    def _piece(self, projections: Sequence[Projection]) -> bytes:
        layers = (layer for layer in projections if layer in self._rewritten)
        stored = self.model.checkpoint.as_stored(
            {name: tensor for layer in layers for name, tensor in self._tensors(layer).items()}
        )
        return save({name: tensor.contiguous() for name, tensor in stored.items()})

    def write(self, path: Path, progress: Progress) -> None:
        source, parts = self.model.source, [part.projections for part in self.parts]
        tables = (table.projection for table in self.spec.tables)
        parts += [(table,) for table in tables if table != self.spec.head.projection]
        with tempfile.TemporaryDirectory(dir=path) as scratch:
            pieces = [Path(scratch, str(index)) for index in range(len(parts))]
            for done, (piece, part) in enumerate(zip(pieces, parts, strict=True)):
                progress(WRITING, done, len(pieces) + 1)
                piece.write_bytes(self._piece(part))
            if self.added:
                pieces.append(Path(scratch, "added"))
                pieces[-1].write_bytes(save(self.model.checkpoint.as_stored(self.added)))
            dropped = self.model.files.entries.keys() - self.copied
            write_checkpoint(path, source, pieces, dropped, self.config)
        copy_provenance(source.folder, path)
        progress(WRITING, len(pieces) + 1, len(pieces) + 1)

    @torch.no_grad()
    def run(self, path: Path, threads: int) -> Trial:
        import transformers

        require_memory("transformers", 4 * self.spec.parameters + self.model.files.size)
        transformers.utils.logging.disable_progress_bar()  # it would garble ours
        auto = getattr(transformers, auto_class(path))
        # Its default attention ignores soft caps.
        loaded: Any = auto.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
        tokens = sample_tokens(self.model)
        logits = loaded.eval()(torch.tensor([tokens]), use_cache=False).logits[0]
        return Trial(f"transformers {transformers.__version__}", tokens, logits, len(tokens))


class Dense(_Folder):
    """Only float32 holds a code times its scale exactly."""

    def __init__(self, model: Model, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(model)
        self._dtype = dtype
        self.note_kv_scales()

    def _encode(self, projection: Projection, weight: QuantizedWeight) -> dict[str, Tensor]:
        exact = weight.dequantize()
        stored, dtype = exact.to(self._dtype), str(self._dtype).removeprefix("torch.")
        if not stored.isfinite().all():
            raise QuantkitError(f"{projection.name} overflows {dtype}. Leave out --dtype.")
        if not stored.float().equal(exact):
            self.note(f"the weights are rounded to {dtype}.", projection)
        self.note_float_inputs(projection, "They stay in float.")
        return {"weight": stored.T if projection.transposed else stored}


class CompressedTensors(_Folder):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if not (self.schemes or model.quantization.kv_scales):
            raise QuantkitError(
                f"{model.source.name} is not quantized, so it has no codes to convert. "
                "`quantkit quantize` writes compressed-tensors."
            )
        self.refuse_permuted("compressed-tensors")
        if any(scheme.is_k_quant for scheme in self.schemes.values()):
            raise QuantkitError(
                "compressed-tensors cannot hold llama.cpp's K-quants. Use --format gguf or dense."
            )
        if model.quantization.kv_scales:  # under this format's names, whatever the source's are
            attentions = (x for sub in self.spec.sublayers for x in sub.block.find(Attention))
            names = (f"{x.borrower or x.name}.{side}_scale" for x in attentions for side in "kv")
            stored = (name for name in names if model.checkpoint.shape(name) is not None)
            self.added = {name: torch.atleast_1d(model.tensor(name)).clone() for name in stored}
        self._fault = checkpoint_fault(model)
        if self._fault:
            self.note(self._fault.advice)
        head = self.spec.head.projection
        dense = [HEAD if p == head else p.name for p in self.projections if p not in self.schemes]
        schemes = {p.name: scheme for p, scheme in self.schemes.items()}
        self.config["quantization_config"] = write_config(
            schemes,
            [table.name for table in self.spec.tables],
            self.spec.tied,
            [*dense, *self.foreign],
            model.quantization.kv_scales,
        ) | ({"dequantize": True} if must_dequantize(self.spec, schemes) else {})

    def _encode(self, projection: Projection, weight: QuantizedWeight) -> dict[str, Tensor]:
        scales, dtype = weight.scales, self.spec.dtype
        in_bytes = weight.scheme.number is FP4  # and loaders leave those as they are
        if not (in_bytes or scales.to(dtype).float().equal(scales.float())):
            name = str(dtype).removeprefix("torch.")
            self.note(f"loading in {name}, the config's dtype, will round the scales.", projection)
        return compressed.encode(weight)

    def run(self, path: Path, threads: int) -> Trial:
        if self._fault:
            raise NotRun(f"transformers cannot load {self._fault.what}")
        fp4 = any(scheme.number is FP4 for scheme in self.schemes.values())
        if fp4 and "dequantize" not in self.config["quantization_config"]:
            raise NotRun("transformers loads its FP4 only in bfloat16, which would blur them")
        if not find_spec("compressed_tensors"):
            raise NotRun(not_installed("compressed-tensors", "transformers"))
        return super().run(path, threads)
