"""A model of the general path: a `Model` whose spec was found by watching a forward pass."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn

from quantkit.errors import NoFamilyError, QuantkitError
from quantkit.formats.coding import HEAD, FormatError, Shape, unsupported
from quantkit.formats.source import Source
from quantkit.formats.tensors import TensorFiles
from quantkit.models.general import config as configs
from quantkit.models.general.checkpoint import GeneralCheckpoint
from quantkit.models.general.experts import FusedExperts, is_fused
from quantkit.models.general.layers import LayerFinder
from quantkit.models.general.names import Names
from quantkit.models.general.skeleton import Skeleton
from quantkit.models.general.watch import Watched, watch
from quantkit.models.layers import Norm, Projection, Site, Table
from quantkit.models.model import Model, checking_config, open_source
from quantkit.models.spec import Embedding, Head, ModelSpec
from quantkit.phrases import first_line

_OPEN_CONTEXT = 32768  # unless more is asked for, of a model whose config sets no limit
# Of the settings that a family may refuse, those that transformers obeys or else refuses itself.
# It passes over many others in silence, even some that its code reads.
_IN_TRANSFORMERS = (
    *("rope_type", "text_config.model_type", "linear_conv_kernel_dim", "conv_L_cache"),
    *("hidden_act", "hidden_activation", "activation_function", "mlp_hidden_act"),
    *("mamba_hidden_act", "mamba_d_conv", "conv_kernel"),
)
_LAYER_NUMBER = re.compile(r"(?:^|\.)(layers\.\d+)\.(?:.*\.)?experts$")


@dataclass(frozen=True, kw_only=True)
class GeneralSpec(ModelSpec):
    """Each decoder layer is one sublayer. Of the rest it knows only the sizes."""

    shares_prefixes: ClassVar[bool] = False  # each sequence has a whole cache of transformers'

    routers: tuple[str, ...]  # the modules among `floats` that choose experts
    weights: int  # in all the tensors that text goes through
    outputs: int  # of the head
    shares_head: bool  # with the embedding
    merges_experts: bool  # whether transformers fuses the quantized ones as it loads them
    loads_packed: bool  # or else it must be told to dequantize the layers as it loads them
    unloadable: tuple[str, ...]  # float tensors that it cannot load from a compressed checkpoint

    @property
    def parameters(self) -> int:
        return self.weights

    @property
    def vocabulary(self) -> int:
        return min(self.outputs, self.embedding.tokens.rows)

    @property
    def tied(self) -> bool:
        return self.shares_head


def _pass_through(x: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
    return x.tanh()


class GeneralModel(Model):
    """Opening it reads only the config."""

    is_general = True
    spec: GeneralSpec
    checkpoint: GeneralCheckpoint

    def __init__(
        self,
        name: str | Path | Source,
        revision: str | None = None,
        context: int | None = None,
        reason: str | None = None,
    ) -> None:
        self.source, self.reason = open_source(name, revision), reason
        with checking_config(self.source), configs.quietly():
            whole = configs.read_config(self.source.config)
            self.config = whole.get_text_config(decoder=True)
            try:
                self.skeleton = Skeleton(configs.find_class(whole), whole)
            except ImportError as error:
                raise NoFamilyError(
                    f"transformers needs another package for this model. {first_line(error)}"
                ) from None
            self._names = Names(self.skeleton)
            self.experts = self._take_experts()
            self.watched = self._watch()
            dtype = whole.dtype or self.config.dtype or torch.float32
            self.spec = self._describe(whole.model_type, dtype, context)
            experts = [x for name, x in self.experts.items() if name in self.watched.calls]
            self.checkpoint = GeneralCheckpoint(self.source, self.skeleton, self._names, experts)
        self.quantization = self.checkpoint.quantization

    def _take_experts(self) -> dict[str, FusedExperts]:
        """Those that can be quantized, which from now on run an expert at a time."""
        taken = {}
        for name, module in self.skeleton.modules.items():
            # Configs single out the experts' scheme by a pattern, which needs the usual names.
            if is_fused(module) and (layer := _LAYER_NUMBER.search(name)):
                experts = FusedExperts(name, module, name[layer.start(1) :].replace(".mlp.", "."))
                tied = any(stack.name in self.skeleton.tied for stack in experts.stacks)
                loads = experts.unfused_on_load or self._names.expert_modules(experts)
                if experts.plain and loads and not tied:
                    self.skeleton.replace_forward(name, experts.forward)
                    taken[name] = experts
        return taken

    def _watch(self) -> Watched:
        """Experts that stay fused are passed by, or their products would take minutes."""
        skeleton = self.skeleton
        fused = [
            x for name, x in skeleton.modules.items() if is_fused(x) and name not in self.experts
        ]
        for module in fused:
            vars(module)["forward"] = _pass_through
        watched = watch(skeleton, self._table.rows)
        for module in fused:
            del vars(module)["forward"]
        skeleton.intercept(watched.layers, watched.body)
        return watched

    @cached_property
    def _table(self) -> Table:
        """The token embedding."""
        wanted = self.skeleton.module.get_input_embeddings()
        tables = {n: x for n, x in self.skeleton.modules.items() if isinstance(x, nn.Embedding)}
        name = next((name for name, each in tables.items() if each is wanted), None)
        name = name or max(tables, key=lambda name: tables[name].num_embeddings)
        return Table(name, *tables[name].weight.shape)

    @cached_property
    def _needed(self) -> list[str]:
        """The tensors that text goes through, but for quantized experts'."""
        shapes, calls = self.skeleton.shapes, self.watched.calls
        fused = (name for name in calls if is_fused(self.skeleton.modules[name]))
        passed_by = {name for name in fused if name not in self.experts}
        return [x for x in shapes if x in self.watched.read or x.rpartition(".")[0] in passed_by]

    def _describe(self, family: str, dtype: torch.dtype, wanted: int | None) -> GeneralSpec:
        skeleton, table = self.skeleton, self._table
        width = getattr(self.config, "hidden_size", None) or table.width
        found = LayerFinder(skeleton, self.watched, self._names, self.experts, width)
        head = skeleton.module.get_output_embeddings()
        sited = {layer.name for sub in found.sublayers for layer in sub.projections}
        outside = {
            name: "it is outside the layers"
            for name in skeleton.linears
            if name in self.watched.calls and name not in sited and name not in found.floats
            if skeleton.modules[name] is not head
        }
        distinct = {skeleton.tied.get(name, [name])[0] for name in self._needed}
        routed = sum(
            site.parameters for sub in found.sublayers for site in sub.sites if site.experts
        )
        longest = self._longest_context() or wanted or _OPEN_CONTEXT
        outputs = self.watched.vocabulary
        return GeneralSpec(
            family,
            dtype,
            min(wanted or longest, longest),
            Embedding(table),
            found.sublayers,
            Head(Norm("", width, 0.0, gain=None), Site(HEAD, (Projection(HEAD, width, outputs),))),
            floats=found.floats | outside,
            routers=found.routers,
            weights=routed + sum(skeleton.shapes[name].numel() for name in distinct),
            outputs=outputs,
            shares_head=table.tensor_name in skeleton.tied,
            merges_experts=not all(each.unfused_on_load for each in self.experts.values()),
            loads_packed=skeleton.initialises_without(sited & skeleton.linears.keys()),
            unloadable=tuple(filter(self._names.needs_codes, skeleton.shapes)),
        )

    def _longest_context(self) -> int | None:
        """RoBERTa and its kin number their positions from beyond the padding token's id."""
        stated = configs.stated_context(self.config)
        for name, module in self.skeleton.modules.items():
            positions = isinstance(module, nn.Embedding) and "position" in name
            if stated and positions and module.padding_idx and module.num_embeddings == stated:
                return stated - int(module.padding_idx) - 1  # type: ignore[arg-type]
        return stated

    def for_context(self, context: int) -> Model:
        return self  # transformers chooses LongRoPE's factors by each sequence's length

    def refuse(self, what: str) -> QuantkitError:
        return QuantkitError(
            f"{what} needs quantkit's own kernels, and {self.source.name} runs on transformers, "
            f"since {self.reason}. Leave that out."
        )

    @cached_property
    def files(self) -> TensorFiles:
        if self.checkpoint.shape(f"{self._table.name}.weight_packed"):
            raise unsupported("a packed embedding in a model that has no family")
        return super().files

    @property
    def permuted_layers(self) -> list[Projection]:
        return []  # which matter only to kernels

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        linears = self.skeleton.linears
        for name in self._needed:
            module, _, key = name.rpartition(".")
            if module not in linears:
                yield name, tuple(self.skeleton.shapes[name].shape)
            elif key == "weight":
                yield from ((f"{module}.{k}", x) for k, x in self._layout(linears[module]).items())
        for layer in (p for site in self.spec.sites if site.experts for p in site.projections):
            yield from (
                (f"{layer.name}.{key}", shape) for key, shape in self._layout(layer).items()
            )

    def config_names(self, module: str) -> list[str]:
        """What readers may call a module. One that loads only the text model has other names."""
        home = self.watched.layers[0].rsplit(".", 2)[0]
        inner = self.config is not self.skeleton.module.config and module.startswith(f"{home}.")
        alone = [f"model{module.removeprefix(home)}"] if inner else []
        return list(dict.fromkeys([*self.checkpoint.spellings(module), *alone]))


def open_general(source: Source, context: int | None, refusal: NoFamilyError) -> GeneralModel:
    """A model that the families gave this `refusal`."""
    if refusal.setting is None:
        kind = source.config.get("model_type")
        return GeneralModel(source, context=context, reason=f"quantkit has no family for {kind}")
    if refusal.setting not in _IN_TRANSFORMERS:
        raise refusal
    reason = f"quantkit's kernels do not implement its {refusal.setting}"
    try:
        return GeneralModel(source, context=context, reason=reason)
    except FormatError:
        raise
    except QuantkitError as error:
        raise NoFamilyError(f"{refusal} transformers cannot run it either: {error}") from None
