"""What files call a model's tensors, by transformers' own table of renamings and conversions."""

import copy
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantkit.models.general.experts import FusedExperts
from quantkit.models.general.skeleton import Skeleton

_EXPERT = re.compile(r"\.(\d+)\.\w+\.weight$")


def _takes_codes(converter: Any) -> bool:
    """Whether, in a compressed checkpoint, transformers expects its sources to be quantized."""
    return all(each.endswith(".weight") for each in converter._original_source_patterns)


class Target(NamedTuple):
    name: str  # in the model
    pattern: str | None  # of the conversion that makes it, if it is not only renamed


@dataclass
class Conversion:
    """Stored tensors that transformers merges, splits or permutes into some of the model's."""

    name: str  # of the first that it makes
    converter: Any
    sources: list[tuple[str, str]] = field(default_factory=list)  # each key with its pattern

    @property
    def takes_codes(self) -> bool:
        return _takes_codes(self.converter)

    def apply(self, skeleton: Skeleton, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.sources:
            converter.add_tensor(self.name, key, pattern, read(key))
        made = converter.convert(self.name, model=skeleton.module, config=skeleton.module.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}


class Names:
    """It needs no files."""

    def __init__(self, skeleton: Skeleton) -> None:
        # They take seconds to import, which a model that has a family should not wait for.
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._module, self._loading = skeleton.module, loading
        self._known: dict[str, object] = dict(skeleton.shapes)
        transforms = get_model_conversion_mapping(skeleton.module)
        self._renamings = [x for x in transforms if isinstance(x, loading.WeightRenaming)]
        self._converters = [x for x in transforms if isinstance(x, loading.WeightConverter)]
        self.converters = {each: x for x in self._converters for each in x.source_patterns}

    def add(self, names: Iterable[str]) -> None:
        """Tensors that the model has only when it is loaded from a compressed checkpoint."""
        self._known |= dict.fromkeys(names, True)

    def in_loading_order(self, keys: Iterable[str]) -> list[str]:
        return sorted(keys, key=self._loading.dot_natural_key)

    def target(self, key: str) -> Target | None:
        """Where transformers loads a stored tensor, if anywhere."""
        prefix, known = self._module.base_model_prefix, self._known
        found = self._loading.rename_source_key(
            key, self._renamings, self._converters, prefix, known
        )
        if found[0] not in known and key in known:
            found = self._loading.rename_source_key(key, [], [], prefix, known)
        return Target(*found) if found[0] in known else None

    def loads_as(self, key: str, name: str) -> bool:
        """Whether a stored tensor becomes this one of the model's, with no conversion."""
        return self.target(key) == (name, None)

    def takes_codes(self, stored: str, module: str) -> bool:
        """Whether codes that are written for the `stored` module reach this one."""
        self.add([packed := f"{module}.weight_packed"])
        plain = self.loads_as(f"{stored}.weight", f"{module}.weight")
        return plain and self.loads_as(f"{stored}.weight_packed", packed)

    def needs_codes(self, name: str) -> bool:
        """Whether a compressed checkpoint has no way to hold this tensor in float."""
        pattern = (self.target(name) or Target(name, None)).pattern
        return pattern is not None and _takes_codes(self.converters[pattern])

    def saved(self, name: str, shape: Sequence[int]) -> list[str]:
        """The keys under which `save_pretrained` writes a tensor, if it can write that alone."""
        try:
            tensors = {name: torch.empty(shape, device="meta")}
            return list(self._loading.revert_weight_conversion(self._module, tensors))
        except Exception:  # a conversion that needs other tensors too may raise anything
            return []

    def member(self, key: str, target: Target) -> tuple[int, int] | None:
        """If a key is one matrix of one expert: which expert, and which of its stacked parts."""
        if target.pattern is None or not (found := _EXPERT.search(key)):
            return None
        converter = self.converters[target.pattern]
        steps = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]
        if steps != [("MergeModulelist", 0), ("Concatenate", 1)][: len(converter.source_patterns)]:
            return None
        return int(found[1]), converter.source_patterns.index(target.pattern)

    def expert_modules(self, experts: FusedExperts) -> dict[str, str] | None:
        """By the last part of our name, what files call that matrix, with {} for the expert.

        None if transformers reads these experts only as 3-D tensors, which cannot be quantized.
        """
        found = {}
        for stack in experts.stacks:
            keys = self.saved(stack.name, (1, *stack.shape[1:]))
            if len(keys) != len(stack.members[0]) or stack.transposed:
                return None
            for key in keys:
                target = self.target(key)
                if not target or target.name != stack.name or not (at := self.member(key, target)):
                    return None
                found[stack.members[0][at[1]].split(".")[-2]] = ".{}.".join(
                    key.removesuffix(".weight").rsplit(".0.", 1)
                )
        return found
