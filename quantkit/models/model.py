"""A stored model: its description at once, and its weights piece by piece on demand."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats import compressed, qweight
from quantkit.formats.coding import HEAD, Coding, Format, Shape, StoredLayer
from quantkit.formats.source import Source, read_metadata
from quantkit.formats.tensors import TensorFiles
from quantkit.formats.weight import Scheme
from quantkit.models.families import read_spec
from quantkit.models.spec import Attention, Embedding, Head, Norm, Projection, Sublayer
from quantkit.models.weights import Linear, Weights
from quantkit.phrases import name_some

Part = Embedding | Sublayer | Head
CODES = ("qweight", "weight_packed", "weight_scale")  # a quantized module has one of these


def norm_tensors(norm: Norm) -> list[str]:
    return [f"{norm.name}.weight", *([f"{norm.name}.bias"] if norm.centered else [])]


def _read_format(config: Any) -> Format:
    if config and config.get("quant_method") in qweight.METHODS:
        return qweight.Packing.read(config)
    return compressed.Quantization.read(config)


class Model:
    """Opening reads only the config, so a plan can be checked before weights are downloaded."""

    def __init__(
        self, name: str | Path, revision: str | None = None, context: int | None = None
    ) -> None:
        self.source = Source(name, revision)
        read_metadata(self.source.folder)  # which refuses a later release's checkpoint
        try:
            self.spec = read_spec(self.source.config, context)
            self.quantization = _read_format(self.source.config.get("quantization_config"))
        except QuantkitError:
            raise
        except Exception as error:  # any setting can have any type, and validators raise many kinds
            reason = " ".join(str(error).split())
            raise QuantkitError(
                f"The config.json of {name} is not valid ({reason}). Mend or restore that file."
            ) from error

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.spec.embedding, *self.spec.sublayers, self.spec.head

    @cached_property
    def files(self) -> TensorFiles:
        """The weight files, checked to hold every tensor that the config calls for."""
        files = self._unchecked
        missing = []
        for name, shape in self.shapes():
            entry = files.entries.get(self._stored(name, files))
            if entry is None:
                missing.append(name)
            elif entry.shape != shape and not math.prod(entry.shape) == math.prod(shape) == 1:
                raise QuantkitError(
                    f"{name} in {self.source.name} has the shape {list(entry.shape)}, but "
                    f"config.json calls for {list(shape)}. Use the config saved with these weights."
                )
        if missing:
            raise QuantkitError(
                f"{self.source.name} lacks {name_some(missing)}, which its config.json "
                "calls for. Copy, download or quantize the model again."
            )
        self._check_tied(files)
        return files

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        """Every tensor that the forward pass reads. For a float model, from the config alone."""
        for table in self.spec.embedding.tables:
            yield table.tensor_name, (table.rows, table.width)
        parts: list[Sublayer | Head] = [*self.spec.sublayers, self.spec.head]
        for part in parts:
            for norm in part.norms:
                yield from ((name, (norm.width,)) for name in norm_tensors(norm))
            for projection in part.projections:
                if projection.name != self.spec.embedding.tokens.name:
                    for key, shape in self._layout(projection).items():
                        yield f"{projection.name}.{key}", shape

    def check_ids(self, highest: int) -> None:
        """Refuse a tokenizer whose `highest` id has no embedding."""
        if highest >= self.spec.vocabulary:
            raise QuantkitError(
                f"The tokenizer gives ids beyond the {self.spec.vocabulary} embeddings of "
                f"{self.source.name}. Use the tokenizer that was saved with these weights."
            )

    def stored_name(self, name: str) -> str:
        """What the files call a tensor or module of the spec."""
        return self._stored(name, self.files)

    def tensor(self, name: str) -> Tensor:
        """As stored, and mapped from its file."""
        return self.files.read(self.stored_name(name))

    def coding(self, projection: Projection) -> Coding | None:
        """How a layer is stored, if it is quantized."""
        if projection.name == self.spec.embedding.tokens.name:
            return None
        if projection not in self._codings:
            self._codings[projection] = self.quantization.coding(self._stored_layer(projection))
        return self._codings[projection]

    def describe(self, projection: Projection) -> str | None:
        """A layer's scheme for people."""
        if (coding := self.coding(projection)) is None:
            return None
        return f"{coding.scheme}{', permuted by g_idx' * self.permuted(projection)}"

    def permuted(self, projection: Projection) -> bool:
        """Whether a g_idx scatters the layer's groups. `linear` then gives it dequantized."""
        coding = self.coding(projection)
        return coding is not None and coding.order is not None

    def scheme(self, projection: Projection) -> Scheme | None:
        """Of what `linear` gives."""
        coding = self.coding(projection)
        return coding.scheme if coding and coding.order is None else None

    def linear(self, projection: Projection, device: torch.device | str = "cpu") -> Linear:
        layer = self.coded(projection, device)
        return Linear(layer.dense, layer.bias) if self.permuted(projection) else layer

    def coded(self, projection: Projection, device: torch.device | str = "cpu") -> Linear:
        """As `linear`, but a permuted layer keeps its codes, and has an `order`."""

        def read(key: str) -> Tensor:
            return self.tensor(f"{projection.name}.{key}").to(device)

        bias = read("bias").float() if projection.bias else None
        coding = self.coding(projection)
        if coding is None:
            return Linear(read("weight").T if projection.transposed else read("weight"), bias)
        weight = coding.decode(read)
        if not weight.scales.isfinite().all():
            key = next(key for key in coding.shapes if "scale" in key)
            raise self._bad_scale(f"{projection.name}.{key}", "is not finite")
        return Linear(weight, bias)

    def input_scale(self, projection: Projection) -> float:
        """The calibrated scale of a layer with static activations."""
        return self._scale(f"{projection.name}.input_scale")

    def kv_scales(self, attention: Attention) -> tuple[float, float]:
        """The calibrated FP8 scales of one layer's keys and values."""
        return self._scale(f"{attention.name}.k_scale"), self._scale(f"{attention.name}.v_scale")

    def load(self, *parts: Part, device: torch.device | str = "cpu") -> Weights:
        """Norms in float32. Tables and linear layers as they are stored."""
        weights = Weights()
        for part in parts:
            if isinstance(part, Embedding):
                for table in part.tables:
                    weights.tensors[table.tensor_name] = self.tensor(table.tensor_name).to(device)
                continue
            for name in (name for norm in part.norms for name in norm_tensors(norm)):
                weights.tensors[name] = self.tensor(name).to(device, torch.float32, copy=True)
            for projection in part.projections:
                weights.linears[projection.name] = self.linear(projection, device)
        return weights

    def foreign_modules(self, names: Iterable[str]) -> list[str]:
        """Entries of `ignore` for these stored tensors, which the language model does not read."""
        modules = [
            name.removesuffix(".weight")
            for name in names
            if name.endswith(".weight") and len(self.files.entries[name].shape) == 2
        ]
        # transformers renames the inside of a vision tower as it loads, so name all of it too.
        ours = {part for name, _ in self.shapes() for part in name.split(".")}
        roots = {module.removeprefix("model.").partition(".")[0] for module in modules} - ours
        return modules + [rf"re:(.*\.)?{re.escape(root)}\." for root in sorted(roots)]

    @cached_property
    def _unchecked(self) -> TensorFiles:
        """`files` checks them against the codings, which must therefore read these."""
        return TensorFiles(self.source.shards())

    @cached_property
    def _codings(self) -> dict[Projection, Coding | None]:
        return {}

    def _stored_layer(self, projection: Projection) -> StoredLayer:
        def stored(key: str) -> str:
            return self._stored(f"{projection.name}.{key}", self._unchecked)

        def shape(key: str) -> Shape | None:
            entry = self._unchecked.entries.get(stored(key))
            return entry.shape if entry else None

        def read(key: str) -> Tensor:
            return self._unchecked.read(stored(key))

        return StoredLayer(projection.name, projection.outputs, projection.inputs, shape, read)

    def _layout(self, projection: Projection) -> dict[str, Shape]:
        outputs, inputs, coding = projection.outputs, projection.inputs, self.coding(projection)
        dense: Shape = (inputs, outputs) if projection.transposed else (outputs, inputs)
        shapes = dict(coding.shapes) if coding else {"weight": dense}
        return shapes | ({"bias": (outputs,)} if projection.bias else {})

    def _stored(self, name: str, files: TensorFiles) -> str:
        """The files use the spec's names or their aliases throughout, as the table shows."""
        table = self.spec.embedding.tokens.tensor_name

        def renamed(name: str) -> str:
            for usual, alias in self.spec.aliases:
                if name.startswith(usual):
                    return alias + name.removeprefix(usual)
            return name

        stored = renamed(name) if renamed(table) in files.entries else name
        if name == table and self.spec.tied and stored not in files.entries:
            return f"{HEAD}.weight"  # of a tied pair, some writers keep the other name
        return stored

    def _check_tied(self, files: TensorFiles) -> None:
        """transformers unties a head that is stored with other values, whatever the config says."""
        head = self._stored(f"{HEAD}.weight", files)
        table = self._stored(self.spec.embedding.tokens.tensor_name, files)
        both = self.spec.tied and head != table and head in files.entries
        coded = any(head.replace("weight", key) in files.entries for key in CODES)
        if (self.spec.tied and coded) or (both and not files.read(head).equal(files.read(table))):
            raise QuantkitError(
                f"{self.source.name} stores a {head} that differs from its embedding, but its "
                "config.json ties them. Set tie_word_embeddings to false there."
            )

    def _scale(self, name: str) -> float:
        if self.stored_name(name) not in self.files.entries:
            raise self._bad_scale(name, "is missing")
        scale = self.tensor(name).float().max().item()
        if not 0 < scale < math.inf:
            raise self._bad_scale(name, f"is {scale}")
        return scale

    def _bad_scale(self, name: str, fault: str) -> QuantkitError:
        return QuantkitError(
            f"The scale {name} in {self.source.name} {fault}. Quantize the float model again."
        )
