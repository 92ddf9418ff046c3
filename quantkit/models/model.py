"""A spec joined to a checkpoint: its description at once, and its weights on demand."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.coding import Coding, Shape
from quantkit.formats.source import Source, read_metadata
from quantkit.formats.table import PackedTable
from quantkit.formats.tensors import TensorFiles
from quantkit.formats.weight import Scheme
from quantkit.models.description import describe
from quantkit.models.layers import Attention, Projection, Table
from quantkit.models.spec import Embedding, ModelSpec, Part, PerLayerEmbedding
from quantkit.models.weights import Linear, Weights


def open_source(name: str | Path | Source, revision: str | None) -> Source:
    source = name if isinstance(name, Source) else Source(name, revision)
    read_metadata(source.folder)  # which refuses a later release's checkpoint
    return source


@contextmanager
def checking_config(source: Source) -> Iterator[None]:
    try:
        classes = source.config.get("architectures") or []
        if not isinstance(classes, list) or not all(isinstance(each, str) for each in classes):
            raise TypeError(f"architectures must be a list of class names, not {classes!r:.80}")
        yield
    except QuantkitError:
        raise
    except Exception as error:  # any setting can have any type, and validators raise many kinds
        reason = " ".join(str(error).split())
        raise QuantkitError(
            f"The config.json of {source.name} is not valid ({reason}). Mend or restore that file."
        ) from error


class Model:
    """Opening reads only the config, so a plan can be checked before weights are downloaded.

    A back end asks it for a `tensor`, a `table`, or a linear layer's `scheme` and `linear`.
    """

    is_general = False  # whether transformers runs its layers
    reason: str | None = None  # why, if it does
    is_decoded = False  # whether its float weights come from a far smaller file

    def __init__(
        self, name: str | Path | Source, revision: str | None = None, context: int | None = None
    ) -> None:
        self.source = source = open_source(name, revision)
        with checking_config(source):
            spec, aliases, stacks, renames = describe(source.config, context)
            self.spec = spec
            table = spec.embedding.tokens.tensor_name
            # To transformers, routers and experts are no Linears, so a tool may pass them by.
            experts = (p for site in spec.sites if site.experts for p in site.projections)
            optional = {layer.name for layer in (*spec.float_layers, *experts)}
            tables = {each.name for each in spec.tables}
            self.checkpoint = Checkpoint(
                source, table, spec.tied, aliases, stacks, renames, optional | tables, tables
            )
        self.quantization = self.checkpoint.quantization

    def for_context(self, context: int) -> "Model":
        """With the factors that LongRoPE takes for sequences of this length."""
        return Model(self.source, context=context)

    @cached_property
    def files(self) -> TensorFiles:
        """The weight files, checked to hold every tensor that the config calls for."""
        # Published files keep the keys' and values' layers of an attention that borrows another's.
        attentions = (each for sub in self.spec.sublayers for each in sub.block.find(Attention))
        parts = ("k_proj", "v_proj", "k_norm")
        idle = [f"{x.borrower}.{part}.weight" for x in attentions if x.borrower for part in parts]
        self.checkpoint.require(self.shapes(), idle)
        return self.checkpoint.files

    @property
    def is_quantized(self) -> bool:
        return any(map(self.scheme, self.spec.site_projections))

    @property
    def permuted_layers(self) -> list[Projection]:
        layers = *self.spec.site_projections, self.spec.head.projection
        return [layer for layer in layers if (scheme := self.scheme(layer)) and scheme.permuted]

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        """Every tensor that the forward pass reads. For a float model, from the config alone."""
        for part in self.spec.parts:
            if isinstance(part, Embedding | PerLayerEmbedding):
                for table in part.tables:
                    for key, shape in self._layout(table.projection).items():
                        yield f"{table.name}.{key}", shape
            if isinstance(part, Embedding):
                continue
            yield from ((vector.name, vector.shape) for vector in part.vectors)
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
        return self.checkpoint.stored_name(name)

    def tensor(self, name: str) -> Tensor:
        """As stored, and mapped from its file."""
        _ = self.files  # which checks them first
        return self.checkpoint.tensor(name)

    def coding(self, projection: Projection) -> Coding | None:
        """How a layer is stored, if it is quantized."""
        return self.checkpoint.coding(projection.name, projection.outputs, projection.inputs)

    def scheme(self, projection: Projection) -> Scheme | None:
        """None for a float layer."""
        coding = self.coding(projection)
        return coding.scheme if coding else None

    def linear(self, projection: Projection, device: torch.device | str = "cpu") -> Linear:
        def read(key: str) -> Tensor:
            return self.tensor(f"{projection.name}.{key}").to(device)

        bias = read("bias").float() if projection.bias else None
        coding = self.coding(projection)
        if coding is None:
            return Linear(read("weight").T if projection.transposed else read("weight"), bias)
        weight = coding.decode(read)
        if not weight.scales.isfinite().all():
            key = next(key for key in coding.shapes if "scale" in key)
            raise self.checkpoint.bad_scale(f"{projection.name}.{key}", "is not finite")
        return Linear(weight, bias)

    def table(self, table: Table) -> Tensor | PackedTable:
        """As stored, and mapped from its file."""
        coding = self.coding(table.projection)
        if coding is None:
            return self.tensor(table.tensor_name)
        packed = PackedTable.read(
            coding, table.width, lambda key: self.tensor(f"{table.name}.{key}")
        )
        if not all(extreme.isfinite() for extreme in packed.scales.aminmax()):
            raise self.checkpoint.bad_scale(f"{table.name}.weight_scale", "is not finite")
        return packed

    def input_scale(self, projection: Projection) -> float:
        """The calibrated scale of a layer with static activations."""
        return self.checkpoint.scale(f"{projection.name}.input_scale")

    def kv_scales(self, attention: Attention) -> tuple[float, float]:
        """The calibrated FP8 scales of one layer's keys and values."""
        keys, values = (self.checkpoint.scale(f"{attention.name}.{x}_scale") for x in "kv")
        return keys, values

    def load(self, *parts: Part, device: torch.device | str = "cpu") -> Weights:
        """Vectors in float32. Tables and linear layers as they are stored."""
        weights = Weights()
        for part in parts:
            if isinstance(part, Embedding | PerLayerEmbedding):
                for table in part.tables:
                    if isinstance(rows := self.table(table).to(device), Tensor):
                        weights.tensors[table.tensor_name] = rows
                    else:
                        weights.packed_tables[table.name] = rows
            if isinstance(part, Embedding):
                continue
            for name in (vector.name for vector in part.vectors):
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

    def _layout(self, projection: Projection) -> dict[str, Shape]:
        outputs, inputs, coding = projection.outputs, projection.inputs, self.coding(projection)
        dense: Shape = (inputs, outputs) if projection.transposed else (outputs, inputs)
        shapes = dict(coding.shapes) if coding else {"weight": dense}
        return shapes | ({"bias": (outputs,)} if projection.bias else {})


class DerivedModel(Model):
    """Another spec on the checkpoint of `base`: a draft head, a shard, or some of its parts."""

    def __init__(self, base: Model, spec: ModelSpec) -> None:
        self.base, self.spec = base, spec
        self.source, self.checkpoint = base.source, base.checkpoint
        self.quantization = base.quantization

    @cached_property
    def files(self) -> TensorFiles:
        return self.base.files

    @property
    def is_quantized(self) -> bool:
        return self.base.is_quantized

    def tensor(self, name: str) -> Tensor:
        return self.base.tensor(name)

    def scheme(self, projection: Projection) -> Scheme | None:
        return self.base.scheme(projection)

    def linear(self, projection: Projection, device: torch.device | str = "cpu") -> Linear:
        return self.base.linear(projection, device)

    def table(self, table: Table) -> Tensor | PackedTable:
        return self.base.table(table)
