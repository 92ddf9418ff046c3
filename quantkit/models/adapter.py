"""A model with LoRA adapters beside its weights, which every back end runs unmerged."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantkit.errors import QuantkitError
from quantkit.formats import lora
from quantkit.formats.coding import HEAD, Coding
from quantkit.formats.lora import Lora
from quantkit.models.adapter_base import trained_on
from quantkit.models.layers import Attention, LowRank, Projection, Site
from quantkit.models.model import Model
from quantkit.models.provenance import Provenance
from quantkit.models.spec import ModelSpec
from quantkit.models.weights import Linear

_log = logging.getLogger(__name__)
_NOT_TEXT = re.compile(
    r"(.*\.)?((vision|audio)_tower|embed_(vision|audio)|visual|multi_modal_projector)\."
)
# One folder, for every request, or folders by the names that requests choose them by.
Adapters = str | Path | Mapping[str, str | Path]


def _low_rank(site: Site, rank: int, bias: bool, label: str = "adapter") -> LowRank:
    down = Projection(f"{site.name}.{label}_down", site.inputs, rank)
    return down, Projection(f"{site.name}.{label}_up", rank, site.outputs, bias)


def _map_sites(spec: ModelSpec, change: Callable[[Site], Site]) -> ModelSpec:
    sublayers = (replace(sub, block=sub.block.map_sites(change)) for sub in spec.sublayers)
    return replace(spec, sublayers=tuple(sublayers))


def with_adapters(spec: ModelSpec, ranks: Mapping[str, int]) -> ModelSpec:
    """`ranks` is by site name."""

    def adapted(site: Site) -> Site:
        rank = ranks.get(site.name)
        return replace(site, adapter=_low_rank(site, rank, False)) if rank else site

    return _map_sites(spec, adapted)


def _by_projection(model: Model, folder: Path, stored: Mapping[str, Lora]) -> dict[str, Lora]:
    """Under the names of the spec, checked against its shapes."""

    def spellings(names: Iterable[str]) -> set[str]:
        return {each for name in names for each in (name, model.checkpoint.alias(name))}

    known, modules = {p.name: p for p in model.spec.site_projections}, {}
    known |= {model.checkpoint.alias(name): each for name, each in known.items()}
    experts = (p.name for site in model.spec.sites if site.experts for p in site.projections)
    routed = spellings([*experts, *(block.router.name for block in model.spec.experts)])
    floats = spellings(layer.name for layer in model.spec.float_layers)
    # Some releases of transformers build these layers, and none of them runs them.
    attentions = (each for sub in model.spec.sublayers for each in sub.block.find(Attention))
    unused = spellings(f"{a.borrower}.{x}_proj" for a in attentions if a.borrower for x in "kv")
    fix = "It is for another model, or for this one before it was pruned. Run it on that one."
    for name, module in stored.items():
        if _NOT_TEXT.match(name) or name in unused:
            continue
        if name.endswith(HEAD):
            raise QuantkitError(f"The adapter {folder} changes the head, {name}. {lora.MERGE}")
        if name in routed:
            raise QuantkitError(
                f"The adapter {folder} changes {name}, and quantkit runs no adapter on routed "
                f"experts or routers. {lora.MERGE}"
            )
        if name in floats:
            raise QuantkitError(
                f"The adapter {folder} changes {name}, and quantkit runs no adapter on per-layer "
                f"embeddings or the experts' latent projections. {lora.MERGE}"
            )
        if name not in known:
            raise QuantkitError(
                f"The adapter {folder} has the layer {name}, and {model.source.name} has not. {fix}"
            )
        projection, shape = known[name], [len(module.up), module.down.shape[1]]
        if shape != (expected := [projection.outputs, projection.inputs]):
            raise QuantkitError(
                f"{name} has the shape {shape} in the adapter {folder}, and {expected} in "
                f"{model.source.name}. {fix}"
            )
        modules[projection.name] = module
    if not modules:
        raise QuantkitError(f"The adapter {folder} changes no layer that reads text. Leave it out.")
    return modules


def _stack(parts: Sequence[Projection], modules: Mapping[str, Lora]) -> Lora:
    """One term for a whole site. Layers with equal `down` weights share them."""
    downs: list[Tensor] = []
    outputs, row = sum(part.outputs for part in parts), 0
    ups: list[Tensor] = []
    bias = torch.zeros(outputs)
    for part in parts:
        if module := modules.get(part.name):
            around = row, outputs - row - part.outputs
            up = pad(module.up, (0, 0, *around))
            if downs and torch.equal(downs[-1], module.down):
                ups[-1] += up
            else:
                downs.append(module.down)
                ups.append(up)
            if module.bias is not None:
                bias += pad(module.bias, around)
        row += part.outputs
    down, up = torch.cat(downs), torch.cat(ups, 1)
    # Factors of equal size, so that neither leaves the range of float16.
    balance = (up.abs().amax(0) / down.abs().amax(1)).sqrt().nan_to_num(1, 1).clamp(1e-4, 1e4)
    return Lora(down * balance[:, None], up / balance, bias)


class AdaptedModel(Model):
    def __init__(
        self, name: str | Path, revision: str | None, context: int | None, adapter: Adapters
    ) -> None:
        super().__init__(name, revision, context)
        self._adapters: dict[str, Linear] = {}
        if not isinstance(adapter, Mapping):
            only = self._load(adapter, "adapter")
            self.spec = _map_sites(self.spec, lambda x: replace(x, adapter=only.get(x.name)))
            return
        # In the order of their names, so that ranks agree however each was given them.
        names = tuple(sorted(adapter))
        loaded = [self._load(adapter[name], f"adapters.{name}") for name in names]

        def adapted(site: Site) -> Site:
            terms = tuple(each.get(site.name) for each in loaded)
            return replace(site, adapters=terms) if any(terms) else site

        self.spec = replace(_map_sites(self.spec, adapted), adapters=names)

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        return (
            pair for pair in super().shapes() if pair[0].rpartition(".")[0] not in self._adapters
        )

    def coding(self, projection: Projection) -> Coding | None:
        return None if projection.name in self._adapters else super().coding(projection)

    def linear(self, projection: Projection, device: torch.device | str = "cpu") -> Linear:
        if (layer := self._adapters.get(projection.name)) is None:
            return super().linear(projection, device)
        bias = None if layer.bias is None else layer.bias.to(device)
        return Linear(layer.matrix.to(device), bias)

    def _load(self, folder: str | Path, label: str) -> dict[str, LowRank]:
        """Keep an adapter's weights, and give its terms by site name."""
        modules, terms = self._read(Path(folder).expanduser()), {}
        bias = any(module.bias is not None for module in modules.values())
        # Beside quantized weights, float16 loses nothing that shows, and halves what a step reads.
        dtype = torch.float16 if self.quantization.has_codes else torch.float32
        for site in self.spec.sites:
            if any(part.name in modules for part in site.projections):
                term = _stack(site.projections, modules)
                down, up = terms[site.name] = _low_rank(site, len(term.down), bias, label)
                self._adapters[down.name] = Linear(term.down.to(dtype))
                self._adapters[up.name] = Linear(term.up.to(dtype), term.bias if bias else None)
        return terms

    def _read(self, folder: Path) -> dict[str, Lora]:
        """By module, moved from the channel scales that it was trained under to this model's."""
        record, config = Provenance.read(folder), lora.read_config(folder)
        modules = _by_projection(self, folder, lora.read_modules(folder, config))
        ours = Provenance.read(self.source.folder)
        theirs = trained_on(self, ours, record, str(config.get("base_model_name_or_path") or ""))
        if theirs.metadata.get("pruned") != ours.metadata.get("pruned"):
            raise QuantkitError(
                f"{self.source.name} is not pruned as the model was that the adapter {folder} was "
                "trained on. Run it on that model, or train an adapter on this one."
            )
        if self.quantization.has_codes and not (ours.metadata or theirs.metadata):
            _log.warning(
                f"quantkit did not make {self.source.name}. If its quantizer scaled channels, as "
                "AWQ and SmoothQuant do, an adapter trained on the original will not work well."
            )
        for sublayer in self.spec.sublayers:
            factors = ours.factors(sublayer, theirs)
            for name in modules.keys() & factors.keys():
                module, (rows, columns) = modules[name], factors[name]
                bias = None if module.bias is None else module.bias * rows[:, 0]
                modules[name] = Lora(module.down * columns, module.up * rows, bias)
        return modules


def check_adapters(adapter: object) -> None:
    """Refuse what a caller of the library may give in place of `Adapters`."""
    named = adapter if isinstance(adapter, Mapping) else {"one": adapter}
    for name, folder in named.items():
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise QuantkitError(f"An adapter is named {name!r:.80}. Give a name in plain text.")
        if not isinstance(folder, str | os.PathLike) or folder == "":
            raise QuantkitError(
                f"adapter holds {folder!r:.80}. Give a folder, or a dict from names to folders."
            )


def open_model(
    name: str | Path,
    revision: str | None = None,
    context: int | None = None,
    adapter: Adapters | None = None,
) -> Model:
    if adapter is None:
        return Model(name, revision, context)
    return AdaptedModel(name, revision, context, adapter)
