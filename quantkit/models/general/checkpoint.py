"""A checkpoint, read and written by the names that its tensors have in a transformers model."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.coding import Shape, unsupported
from quantkit.formats.inventory import DERIVED
from quantkit.formats.source import Source
from quantkit.models.general.experts import FusedExperts
from quantkit.models.general.names import Conversion, Names
from quantkit.models.general.skeleton import Skeleton
from quantkit.phrases import first_line

# The tensors that the formats give a quantized module in place of its weight.
_CODE_KEYS = frozenset(
    {"weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx"}
    | {"input_scale", "qweight", "qzeros", "scales", "g_idx"}
    | {"weight_global_scale", "input_global_scale", "weight_scale_2"}
)


@dataclass
class _Index:
    """By the names of the model's tensors."""

    keys: dict[str, str] = field(default_factory=dict)  # of those that are stored as they are
    converted: dict[str, tuple[Conversion, Shape]] = field(default_factory=dict)


class GeneralCheckpoint(Checkpoint):
    has_family = False

    def __init__(
        self, source: Source, skeleton: Skeleton, names: Names, experts: Sequence[FusedExperts]
    ) -> None:
        stacks = [stack for each in experts for stack in each.stacks]
        super().__init__(source, "", False, {}, stacks, {}, ())
        self._skeleton, self._names = skeleton, names
        self._experts = {each.name: each for each in experts}
        self._last: tuple[str, dict[str, Tensor]] = "", {}  # conversion, with what it made
        if self.is_original and self.quantization.has_codes:
            raise unsupported("MXFP4 weights in a model that has no family")
        unfused = (stack for each in experts if each.unfused_on_load for stack in each.stacks)
        names.add(name for stack in unfused for each in stack.members for name in each)

    @cached_property
    def _index(self) -> _Index:
        index, names, stacks = _Index(), self._names, {stack.name: stack for stack in self.stacks}
        conversions: dict[str, Conversion] = {}
        usual = {
            other[1:]: key[1:] for key, other in self._renames.items() if key[1:] in _CODE_KEYS
        }
        for key in names.in_loading_order(self.files.entries):
            module, _, last = key.rpartition(".")
            last = usual.get(last, last)
            coded = last in _CODE_KEYS and key not in self._skeleton.shapes
            if not (target := names.target(plain := f"{module}.weight" if coded else key)):
                continue
            name = target.name
            if name in stacks and (at := names.member(plain, target)):
                if at[0] >= len(stacks[name].members):
                    raise self._misfit(f"{key} is of an expert too many")
                name = stacks[name].members[at[0]][at[1]]
            elif target.pattern:
                if coded:
                    raise unsupported(f"codes that transformers rearranges as it loads ({key})")
                made = Conversion(name, names.converters[target.pattern])
                conversions.setdefault(name, made).sources.append((key, target.pattern))
                continue
            index.keys[name.removesuffix("weight") + last if coded else name] = key
        for conversion in conversions.values():
            try:
                made_shapes = conversion.apply(self._skeleton, self._unread)
            except Exception as error:  # tensors that do not fit together may raise anything
                raise self._misfit(f"{conversion.name}: {first_line(error)}") from None
            index.converted |= {
                name: (conversion, tuple(x.shape)) for name, x in made_shapes.items()
            }
        for name, others in self._skeleton.tied.items():
            stored = [index.keys[other] for other in others if other in index.keys]
            if stored and f"{name}_packed" not in index.keys:
                index.keys.setdefault(name, stored[0])
        return index

    def _unread(self, key: str) -> Tensor:
        return torch.empty(self.files.entries[key].shape, device="meta")

    def _misfit(self, what: str) -> QuantkitError:
        return QuantkitError(
            f"The weights of {self.source.name} do not fit its config.json ({what}). "
            "Use the config saved with these weights."
        )

    def entry_name(self, name: str) -> str:
        return self._index.keys.get(name, name)

    def _stored_shape(self, name: str) -> Shape | None:
        if name in self._index.keys:
            return self.files.entries[self._index.keys[name]].shape
        if name in self._index.converted:
            return self._index.converted[name][1]
        default = self._skeleton.defaults.get(name)
        return None if default is None else tuple(default.shape)

    def tensor(self, name: str) -> Tensor:
        if name in self._index.keys:
            return self.files.read(self._index.keys[name])
        if name in self._stacked:
            stack, expert, part = self._stacked[name]
            return stack.take(self.tensor(stack.name), expert, part)
        if name not in self._index.converted:
            self._require_shapes([] if name in self._skeleton.defaults else [(name, ())])
            return self._skeleton.defaults[name]
        conversion = self._index.converted[name][0]
        if self._last[0] != conversion.name:
            self._last = conversion.name, conversion.apply(self._skeleton, self.files.read)
        return self._last[1][name]

    def _left_in_float(self, module: str) -> bool:
        """The files decide, since each tool's config has its own names for modules."""
        return not any(f"{module}.{key}" in self._index.keys for key in _CODE_KEYS)

    def _config_names(self, module: str) -> list[str]:
        """The files' names count only once they are open, so that a config is enough."""
        return self.spellings(module) if "files" in vars(self) else [module]

    def spellings(self, module: str) -> list[str]:
        """The model's name for a linear layer, and the files'."""
        keys = (f"{module}.{key}" for key in ("weight", "weight_scale", "scales"))
        stored = (self._index.keys[key] for key in keys if key in self._index.keys)
        tied = f"{module}.weight" in self._skeleton.tied
        return [module, *{key.rpartition(".")[0] for key in stored if not tied} - {module}]

    def stored_name(self, name: str) -> str:
        """The name to write: the source's where transformers takes that, or else the model's."""
        module, _, last = name.rpartition(".")
        owner, number, part = ["", "", *module.rsplit(".", 2)][-3:]
        if owner in self._experts and not self._experts[owner].unfused_on_load:
            return f"{self._expert_modules[owner][part].format(number)}.{last}"
        if last not in _CODE_KEYS:
            return self.entry_name(name)
        stored = self.entry_name(f"{module}.weight").removesuffix(".weight")
        return f"{stored}.{last}" if self._names.takes_codes(stored, module) else name

    @cached_property
    def _expert_modules(self) -> dict[str, dict[str, str]]:
        return {name: self._names.expert_modules(x) or {} for name, x in self._experts.items()}

    def as_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Float experts are fused, since transformers would take separate ones for codes."""
        rest = dict(tensors)
        for experts in (each for each in self._experts.values() if not each.unfused_on_load):
            for stack in experts.stacks:
                first = stack.members[0][0]
                if first in rest and f"{first}_scale" not in rest:
                    members = (name for each in stack.members for name in each)
                    rest[stack.name] = stack.join({name: rest.pop(name) for name in members})
        return {self.stored_name(name): tensor for name, tensor in rest.items()}

    def holders(self, name: str) -> list[str]:
        name = self._stacked[name][0].name if name in self._stacked else name
        if name in self._index.converted:
            return [key for key, _ in self._index.converted[name][0].sources]
        return [self._index.keys[name]] if name in self._index.keys else []

    def _dtypes(self, name: str) -> Sequence[str] | None:
        like = self._skeleton.shapes.get(name)
        plain = like is None or (like.is_floating_point() and not DERIVED.search(name))
        return super()._dtypes(name) if plain else None

    def _unused(self, used: Container[str]) -> list[str]:
        """transformers' model has parts that text does not go through, and those are no surplus."""
        index, shapes = self._index, self._skeleton.shapes
        parts = {key for name, key in index.keys.items() if name in shapes}
        parts |= {key for each, _ in index.converted.values() for key, _ in each.sources}
        return [key for key in super()._unused(used) if key not in parts]

    def rewritten(self, replaced: Container[str]) -> Iterator[str]:
        """The converted tensors that a compressed checkpoint must hold under the model's names.

        `replaced` are the stored tensors that it will lack.
        """
        for name, (conversion, _) in self._index.converted.items():
            if conversion.takes_codes or conversion.sources[0][0] in replaced:
                yield name

    @property
    def unread(self) -> list[str]:
        """The stored tensors that are no part of the model, such as layers that draft tokens."""
        known = {*self._index.keys.values()}
        known |= {key for each, _ in self._index.converted.values() for key, _ in each.sources}
        return [key for key in self.files.entries if key not in known]
