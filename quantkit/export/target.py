"""What every export format offers, and how it says what it cannot hold."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.coding import HEAD
from quantkit.kernels.free_memory import free_memory
from quantkit.models.layers import Projection
from quantkit.models.model import Model
from quantkit.models.spec import Embedding
from quantkit.phrases import format_bytes, name_some
from quantkit.progress import Progress

WRITING = "Writing"


class NotRun(Exception):
    """Why an export cannot be tried on this machine. It is no fault of the export's."""


@dataclass(frozen=True)
class Trial:
    """What a runtime made of some tokens."""

    runtime: str
    tokens: Sequence[int]
    logits: Tensor  # of the last tokens
    context: int  # that the runtime chose LongRoPE's factors for


def require_memory(runtime: str, needed: int) -> None:
    if needed > (free := free_memory()):
        raise NotRun(f"{runtime} needs {format_bytes(needed)}, and {format_bytes(free)} is free")


class Target(ABC):
    """Making one refuses whatever the format cannot hold, before anything is written."""

    one_file: ClassVar[bool] = False

    def __init__(self, model: Model) -> None:
        self.model, self.spec = model, model.spec
        self.parts = [part for part in self.spec.parts if not isinstance(part, Embedding)]
        self.projections = [layer for part in self.parts for layer in part.projections]
        matrices = *self.projections, *(table.projection for table in self.spec.tables)
        self.schemes = {p: scheme for p in matrices if (scheme := model.scheme(p))}
        read = {model.checkpoint.holder(name) for name, _ in model.shapes()}
        read.add(model.stored_name(f"{HEAD}.weight"))  # some writers store a tied one too
        self.foreign = model.foreign_modules(n for n in model.files.entries if n not in read)
        self._notes: dict[str, dict[str, None]] = {}  # each with its layers, in order

    @abstractmethod
    def write(self, path: Path, progress: Progress) -> None:
        """`path` is an empty folder, or the name for the `one_file`."""

    @abstractmethod
    def run(self, path: Path, threads: int) -> Trial:
        """Run what was written in its own runtime, or raise `NotRun`."""

    @property
    def notes(self) -> list[str]:
        """Each way in which the export differs from the checkpoint."""
        notes = self._notes.items()
        return [f"{name_some(list(at), 1)}: {text}" if at else text for text, at in notes]

    def note(self, text: str, layer: Projection | None = None) -> None:
        layers = self._notes.setdefault(text, {})
        if layer:
            layers[layer.name] = None

    def note_float_inputs(self, layer: Projection, instead: str) -> None:
        if (scheme := self.schemes.get(layer)) and scheme.activations:
            self.note(f"the {scheme.activations} rounding of activations is lost. {instead}", layer)

    def note_kv_scales(self) -> None:
        if self.model.quantization.kv_scales:
            self.note("The scales for an FP8 KV cache are left out, so the cache is float.")

    def note_foreign(self) -> None:
        if self.foreign:
            self.note(
                f"Only the language model is exported, without {self.foreign[0]} or the like."
            )

    def refuse_permuted(self, name: str) -> None:
        if permuted := [layer.name for layer in self.model.permuted_layers]:
            raise QuantkitError(
                f"The g_idx of {name_some(permuted, 1)} permutes the groups (desc_act), and {name} "
                "holds only groups of neighbours. Use --format dense, or onnx if it has no "
                "experts, or run `quantkit quantize` on the float model."
            )
