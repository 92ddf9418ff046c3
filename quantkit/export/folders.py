"""The exports that are Hugging Face folders: dense weights, and compressed-tensors."""

import tempfile
from abc import abstractmethod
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
from quantkit.formats.checkpoint import CODES
from quantkit.formats.coding import HEAD
from quantkit.formats.weight import QuantizedWeight
from quantkit.formats.writer import copy_provenance, write_checkpoint
from quantkit.models.layers import Projection
from quantkit.models.model import Model
from quantkit.progress import Progress


class _Folder(Target):
    """Rewrites the quantized layers, and copies every other tensor as it is."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        modules = {model.stored_name(f"{p.name}.") for p in self.schemes}
        biases = {model.stored_name(f"{p.name}.bias") for p in self.schemes if p.bias}
        self.copied = [
            name
            for name in model.files.entries
            if name in biases or f"{name.rpartition('.')[0]}." not in modules
        ]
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

    def write(self, path: Path, progress: Progress) -> None:
        model, source = self.model, self.model.source
        with tempfile.TemporaryDirectory(dir=path) as scratch:
            pieces = [Path(scratch, str(index)) for index in range(len(self.schemes))]
            for done, (piece, projection) in enumerate(zip(pieces, self.schemes, strict=True)):
                progress(WRITING, done, len(pieces) + 1)
                weight = model.linear(projection).weight
                assert isinstance(weight, QuantizedWeight)
                tensors = {
                    model.stored_name(f"{projection.name}.{key}"): tensor.contiguous()
                    for key, tensor in self._encode(projection, weight).items()
                }
                piece.write_bytes(save(tensors))
            dropped = model.files.entries.keys() - self.copied
            write_checkpoint(path, source, pieces, dropped, self.config)
        copy_provenance(source.folder, path)
        progress(WRITING, len(pieces) + 1, len(pieces) + 1)

    @torch.no_grad()
    def run(self, path: Path, threads: int) -> Trial:
        import transformers

        require_memory("transformers", 4 * self.spec.parameters + self.model.files.size)
        transformers.utils.logging.disable_progress_bar()  # it would garble ours
        auto = transformers.AutoModelForCausalLM
        if (
            type(transformers.AutoConfig.from_pretrained(path))
            not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        ):
            auto = transformers.AutoModelForImageTextToText
        # Its default attention ignores soft caps.
        loaded: Any = auto.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
        tokens = sample_tokens(self.model)
        logits = loaded.eval()(torch.tensor([tokens])).logits[0]
        return Trial(f"transformers {transformers.__version__}", tokens, logits, len(tokens))


class Dense(_Folder):
    """Only float32 holds a code times its scale exactly."""

    def __init__(self, model: Model, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(model)
        self._dtype = dtype
        self.copied = [name for name in self.copied if not name.endswith((".k_scale", ".v_scale"))]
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
        head = self.spec.head.projection
        dense = [HEAD if p == head else p.name for p in self.projections if p not in self.schemes]
        self.config["quantization_config"] = compressed.write_config(
            {p.name: scheme for p, scheme in self.schemes.items()},
            [*dense, *self.foreign],
            model.quantization.kv_scales,
        )

    def _encode(self, projection: Projection, weight: QuantizedWeight) -> dict[str, Tensor]:
        scales, dtype = weight.scales, self.spec.dtype
        if not scales.to(dtype).float().equal(scales.float()):
            name = str(dtype).removeprefix("torch.")
            self.note(f"loading in {name}, the config's dtype, will round the scales.", projection)
        return compressed.encode(weight)

    def run(self, path: Path, threads: int) -> Trial:
        if any(projection.transposed for projection in self.schemes):
            raise NotRun("transformers gives a packed GPT-2 random weights. Use --format dense")
        if not find_spec("compressed_tensors"):
            raise NotRun("compressed-tensors is not installed")
        return super().run(path, threads)
