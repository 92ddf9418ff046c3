"""Recipes: which grid each site gets, and the passes that put it there."""

import os
from collections.abc import Sequence
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from quantkit.errors import QuantkitError
from quantkit.passes import PASSES
from quantkit.passes.base import Pass, Stage
from quantkit.passes.scaling import Awq
from quantkit.passes.scheme import WIDTHS, SchemeSettings, Width
from quantkit.passes.settings import Settings, mistake, suggest, unquoted
from quantkit.recipe_names import look_up
from quantkit.recipe_yaml import parse_yaml
from quantkit.runtime.memory import parse_size

RECIPE_VERSION = 1
_BUILT_IN = resources.files("quantkit") / "recipes"


def _listed(given: Any) -> Any:
    return [] if given is None else [given] if isinstance(given, str | dict | int) else given


def _size(given: Any) -> Any:
    try:
        return None if given is None else parse_size(given)
    except QuantkitError as error:
        raise mistake(str(error)) from None


def _read_pass(given: Any) -> Pass:
    entry = {given: None} if isinstance(given, str) else given
    if not isinstance(entry, dict) or len(entry) != 1:
        raise mistake("A pass is a name, or a name with its settings: `- gptq: {damping: 0.1}`.")
    [(name, settings)] = entry.items()
    if name not in PASSES:
        raise mistake(f"There is no pass {name!r}. {suggest(name, PASSES)}")
    return PASSES[name].model_validate({} if settings is None else settings)


_Patterns = Annotated[tuple[str, ...], BeforeValidator(_listed)]
_Step = Annotated[
    Pass, PlainValidator(_read_pass), PlainSerializer(lambda step: {step.name: step.model_dump()})
]


class Override(Settings):
    sites: _Patterns
    scheme: SchemeSettings


class RecipeSettings(Settings):
    format_version: int = RECIPE_VERSION
    name: str = Field("custom", pattern=r"^[^/\\]+$")
    scheme: SchemeSettings | None = None
    overrides: Annotated[tuple[Override, ...], BeforeValidator(_listed)] = ()
    embedding: SchemeSettings | None = None  # also for Gemma 4's per-layer table
    head: SchemeSettings | None = None
    ignore: _Patterns = ()
    mean_bits: float | None = Field(None, ge=2, le=8)
    size: Annotated[PositiveInt | None, BeforeValidator(_size)] = None  # of the weight files
    widths: Annotated[tuple[Width, ...], BeforeValidator(_listed)] = ()  # for those two to choose
    kv_cache: Literal["fp8"] | None = None
    passes: Annotated[tuple[_Step, ...], BeforeValidator(_listed)] = ()

    @model_validator(mode="before")
    @classmethod
    def _readable_version(cls, given: Any) -> Any:
        """Checked first, since a later version may have other keys."""
        keys = given if isinstance(given, dict) else {}
        if (version := unquoted(keys.get("format_version", RECIPE_VERSION))) != RECIPE_VERSION:
            raise mistake(
                f"This quantkit reads format_version {RECIPE_VERSION}, not {version!r}. "
                "Upgrade quantkit, or mend the number.",
                "format_version",
            )
        return given

    @field_validator("passes")
    @classmethod
    def _in_order(cls, passes: tuple[Pass, ...]) -> tuple[Pass, ...]:
        for index, (before, step) in enumerate(pairwise(passes), 1):
            if step.stage <= before.stage:
                stages = (
                    " or ".join(name for name, kind in PASSES.items() if kind.stage == stage)
                    for stage in Stage
                )
                cause = f"{step.name} cannot follow {before.name}."
                raise mistake(f"{cause} The order is: {', then '.join(stages)}.", index)
            if step.stage == Stage.CLIP and isinstance(before, Awq) and before.clip:
                raise mistake(
                    "awq has clipped already. Give it `clip: false`, or drop this.", index
                )
        return passes

    @field_validator("embedding", "head")
    @classmethod
    def _by_rows(cls, scheme: SchemeSettings | None) -> SchemeSettings | None:
        if scheme and (scheme.type == "float" or scheme.activations):
            raise mistake(
                "The embedding and the head take only weight-only integers. "
                "Leave out `type` and `activations`."
            )
        return scheme

    @model_validator(mode="after")
    def _spendable(self) -> Self:
        key = "size" if self.size else "mean_bits" if self.mean_bits else None
        if self.size and self.mean_bits:
            raise mistake("Both a size and a mean of bits are given. Keep one.", "size")
        if key and not (self.scheme and self.scheme.any_group):
            cause = "Bits can be chosen only for a scheme of weight-only integers."
            raise mistake(f"{cause} Use one, as `int4` does.", key)
        if self.widths and not key:
            raise mistake("Nothing chooses among the widths. Add size or mean_bits.", "widths")
        return self

    @property
    def choices(self) -> list[int]:
        """The widths that a site may take. A mean on a 4-bit scheme mixes those that all serve."""
        plain = self.scheme and self.scheme.bits == 4 and (self.mean_bits or 0) >= 4
        return sorted(set(self.widths or ((4, 8) if plain else WIDTHS)))

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if not (self.scheme or self.overrides or self.embedding or self.head):
            in_float = (Stage.PRUNE, Stage.SCALE)
            if idle := [step.name for step in self.passes if step.stage not in in_float]:
                fix = "Add one, such as `scheme: {bits: 4, symmetric: false}`."
                raise mistake(f"{idle[0]} needs a scheme to round to. {fix}", "passes")
            if not (self.passes or self.kv_cache):
                raise mistake("The recipe changes nothing. Give it a scheme, passes or kv_cache.")
        return self

    def as_json(self) -> dict[str, Any]:
        """Without the keys that are unset or empty."""
        keys = self.model_dump(mode="json", exclude_none=True)
        return {key: value for key, value in keys.items() if value != []}

    def as_yaml(self) -> str:
        return yaml.safe_dump(self.as_json(), sort_keys=False)


def _line(node: yaml.Node, path: Sequence[str | int]) -> int:
    """The line of the deepest part of `path` that the file has."""
    line = node.start_mark.line
    for step in path:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            node = node.value[step]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode) and isinstance(step, str):
            pairs = node.value
            if len(pairs) == 1 and pairs[0][0].value in PASSES and pairs[0][1].id == "mapping":
                pairs = pairs[0][1].value  # a pass's settings lie under its name
            for key, value in pairs:
                if key.value == step:
                    node, line = value, key.start_mark.line
    return int(line) + 1


def _validate(given: Any, origin: str, root: yaml.Node | None = None) -> RecipeSettings:
    try:
        return RecipeSettings.model_validate(given)
    except ValidationError as errors:
        error = errors.errors()[0]
    path, text = list(error["loc"]), error["msg"]
    key = next((step for step in reversed(path) if isinstance(step, str)), "a recipe")
    if error["type"] == "recipe":
        path += [] if error["ctx"]["at"] is None else [error["ctx"]["at"]]
    elif error["type"] == "missing":
        text = f"The key {key!r} is missing. Add it."
    else:
        wanted = "should be a mapping of keys to values"
        if error["type"] != "model_type":
            wanted = text.partition(" ")[2].replace("tuple", "list")
        text = f"The value of {key} is {error['input']!r:.60}, but {wanted}."
    raise QuantkitError(f"{origin}{f', line {_line(root, path)}' if root else ''}: {text}")


class Recipe:
    """How to quantize a model. The keyword arguments are the keys of a recipe file.

    `str(recipe)` is YAML that `Recipe.load` reads back.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = _validate(settings, "Recipe")

    @classmethod
    def load(cls, recipe: str | os.PathLike[str]) -> "Recipe":
        """Read a built-in recipe by its name or another tool's, or a YAML file by its path."""
        names = sorted(f.name[:-5] for f in _BUILT_IN.iterdir() if f.name.endswith(".yaml"))
        path = Path(recipe).expanduser()
        # Unlike Path's method, this does not raise where we may not look.
        is_name = isinstance(recipe, str) and recipe not in names and not os.path.isfile(path)  # noqa: PTH113
        if is_name and (alias := look_up(str(recipe), names)):
            built_in, changes = alias
            return cls(**cls.load(built_in)._settings.model_dump() | changes)
        try:
            file = _BUILT_IN / f"{recipe}.yaml" if recipe in names else path
            given, root = parse_yaml(file.read_bytes(), str(recipe))
        except OSError as error:
            raise QuantkitError(
                f"{recipe} is neither a built-in recipe nor a file that can be read "
                f"({error.strerror}). {suggest(path.stem, names)}"
            ) from None
        if isinstance(given, dict) and any(str(key).endswith("_stage") for key in given):
            raise QuantkitError(
                f"{recipe} is a recipe of llm-compressor, which quantkit does not read. Give the "
                "name of its scheme, as in `-r W4A16`, or write one of quantkit's."
            )
        if given is None or isinstance(given, dict):
            given = {"name": path.stem, **(given or {})}
        return cls(**_validate(given, str(recipe), root).model_dump())

    @property
    def name(self) -> str:
        return self._settings.name

    def __str__(self) -> str:
        return self._settings.as_yaml()

    def __repr__(self) -> str:
        return f"<Recipe {self.name}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._settings == other._settings

    def __hash__(self) -> int:
        return hash(self._settings)


def resolve(
    recipe: Recipe | str | os.PathLike[str],
    group_size: int | None,
    kv: str | None,
    bits: float | None,
    size: int | str | None = None,
) -> RecipeSettings:
    """The recipe with the options of one run written into it."""
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
    keys = recipe._settings.model_dump()
    schemes = [part["scheme"] for part in (keys, *keys["overrides"]) if part["scheme"]]
    for scheme in filter(None, [*schemes, keys["embedding"], keys["head"]]):
        if group_size is not None and SchemeSettings(**scheme).any_group:
            scheme["group_size"] = group_size
    if keys["widths"] == (keys["mean_bits"],) and (bits or size):  # it was saved from --bits
        keys |= {"mean_bits": None, "widths": ()}
    if bits is not None and not (keys["mean_bits"] or keys["widths"]):
        keys["widths"] = [int(bits)] if bits in WIDTHS and not keys["overrides"] else WIDTHS
    if bits is not None or size is not None:
        keys |= {"mean_bits": bits, "size": size}
    keys["kv_cache"] = kv or keys["kv_cache"]
    return _validate(keys, f"The recipe {recipe.name} with these options")
