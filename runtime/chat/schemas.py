"""What a tool's schema says of its arguments, as far as their syntax depends on it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from quantkit.runtime.grammar.schema import DEFINITIONS

Schema = Mapping[str, Any]

ANY: Schema = {}
TYPES = {
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": float,
    "null": type(None),
    "array": list,
    "object": dict,
}
_FOR_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_BY_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "integer": _FOR_NUMBERS,
    "number": _FOR_NUMBERS,
    "array": {"items", "minItems", "maxItems", "prefixItems", "additionalItems", "uniqueItems"}
    | {"contains", "minContains", "maxContains", "unevaluatedItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"minProperties", "maxProperties", "propertyNames", "unevaluatedProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas"},
}
_COMBINING = {"$ref", "$dynamicRef", "anyOf", "oneOf", "allOf", "not", "if", "then", "else"}
_CONSTRAINTS = {"type", "enum", "const"}.union(_COMBINING, *_BY_TYPE.values())
PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}  # its constraints
_HOLD_NAMED = ("properties", "patternProperties", "dependentSchemas")
_HOLD_VALUES = ("const", "enum", "default", "examples")
_MOST_LINKS = 32  # references that lead straight to another
_MOST_INLINED = 20_000  # values, since references can multiply a schema's size


def constraints(schema: Schema) -> set[str]:
    return _CONSTRAINTS.intersection(schema)


def type_of(value: Any) -> str:
    return next((name for name, kind in TYPES.items() if isinstance(value, kind)), "array")


def _target(root: Schema, reference: Any) -> Any:
    """None if it points nowhere in this schema."""
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    place: Any = root
    for step in reference.split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(place, list) and step.isdecimal() and int(step[:9]) < len(place):
            place = place[int(step[:9])]
        else:
            place = place.get(step) if isinstance(place, Mapping) else None
    return place


def _rewrite(schema: Any, change: Any) -> Any:
    """A copy without definitions, in which `change` has had each part with a reference."""
    if isinstance(schema, list):
        return [_rewrite(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = {}
    for key, value in schema.items():
        if key in _HOLD_NAMED and isinstance(value, Mapping):
            copy[key] = {name: _rewrite(each, change) for name, each in value.items()}
        elif key not in (*DEFINITIONS, "$id"):
            copy[key] = value if key in _HOLD_VALUES else _rewrite(value, change)
    return change(copy) if "$ref" in copy else copy


def inline_references(root: Schema) -> Schema:
    """For templates that print only a property's own type. Recursive ones stay references."""
    left, within = _MOST_INLINED, list[str]()

    def inline(part: dict[str, Any]) -> dict[str, Any]:
        nonlocal left
        target = _target(root, part["$ref"])
        if not isinstance(target, Mapping) or part["$ref"] in within or len(within) > 8 or left < 0:
            return {"type": "object"} | part
        left -= str(target).count(":")
        within.append(part.pop("$ref"))
        whole: dict[str, Any] = _rewrite(target, inline) | part
        within.pop()
        return whole

    inlined: Schema = _rewrite(root, inline)
    return inlined


@dataclass(frozen=True)
class Members:
    """An object that is no more than a list of properties."""

    properties: Mapping[str, Any]
    required: frozenset[str]
    others: Any  # the schema of further properties, or False


@dataclass(frozen=True)
class Parameters:
    """If `exact`, whatever is read from it here allows no value that the schema forbids."""

    root: Schema
    exact: bool

    def resolve(self, schema: Any) -> Schema:
        for _ in range(_MOST_LINKS):
            if not isinstance(schema, Mapping):
                return {"enum": []} if schema is False and self.exact else ANY
            keys = constraints(schema)
            only = schema.get("allOf")
            if "$ref" in keys and (len(keys) == 1 or not self.exact):
                if (target := _target(self.root, schema["$ref"])) is None:
                    break
                schema = target
            elif keys == {"allOf"} and isinstance(only, list) and len(only) == 1:
                schema = only[0]
            else:
                return schema if keys else ANY
        return schema if self.exact else ANY

    def branches(self, schema: Any) -> list[Schema]:
        """Alternatives that each have one type. One with no type is beyond taking apart."""
        waiting, seen, found = [schema], set(), []
        while waiting:
            part = self.resolve(waiting.pop())
            if id(part) in seen:
                continue
            seen.add(id(part))
            keys = constraints(part)
            union = next(iter(keys & ({"anyOf"} if self.exact else {"anyOf", "oneOf"})), None)
            if union and isinstance(part[union], list) and (len(keys) == 1 or not self.exact):
                waiting += part[union][::-1]
            else:
                found += self._by_type(part, keys)
        return found if found or self.exact else self._by_type(ANY, set())

    def _by_type(self, schema: Schema, keys: set[str]) -> list[Schema]:
        stated = schema.get("type", ["object"] if "properties" in keys else [*TYPES])
        types = [t for t in TYPES if t in (stated if isinstance(stated, list) else [stated])]
        listed = [schema["const"]] if "const" in keys else schema.get("enum")
        tangled = keys & _COMBINING or (listed is not None and len(keys - {"type"}) > 1)
        if self.exact and tangled:
            return [{"allOf": [schema]}]
        if isinstance(listed, list):
            types += ["integer"] * ("number" in types and "integer" not in types)
            groups = {t: [value for value in listed if type_of(value) == t] for t in types}
            return [{"type": t, "enum": values} for t, values in groups.items() if values]
        if "number" in types and "integer" in types:
            types.remove("integer")
        return [
            {"type": t} | {k: schema[k] for k in sorted(keys & _BY_TYPE.get(t, set()))}
            for t in types
        ]

    def members(self, branch: Schema) -> Members | None:
        """An object that lists properties gets no others, unless it asks for them."""
        properties, required = branch.get("properties", {}), branch.get("required", [])
        if branch.get("type") != "object" or (self.exact and constraints(branch) - PLAIN_OBJECT):
            return None
        if not (isinstance(properties, Mapping) and isinstance(required, list)):
            return None
        open_ended = not properties or "patternProperties" in branch
        others = branch.get("additionalProperties", open_ended)
        names = [name for name in required if isinstance(name, str)]
        unlisted = branch.get("additionalProperties", True)
        known = {name: unlisted for name in names if name not in properties}
        allowed = {n: p for n, p in {**properties, **known}.items() if p is not False}
        if self.exact and others is not False and not allowed.keys() >= properties.keys():
            return None  # a forbidden property could come as a further one
        return Members(allowed, frozenset(names).intersection(allowed), others)

    def top(self) -> Members | None:
        """The arguments, if they are a plain list. `"properties": {}` means that there are none."""
        objects = [b for b in self.branches(self.root) if b.get("type", "object") == "object"]
        if len(objects) != 1:
            return None
        if objects[0].get("properties") == {} and not objects[0].get("required"):
            return self.members({"additionalProperties": False, **objects[0]})
        return self.members(objects[0])

    def standalone(self, part: Schema) -> Schema:
        """A part of the schema, with the definitions that it needs."""
        names: dict[str, str] = {}
        waiting: list[str] = []

        def rename(holder: dict[str, Any]) -> dict[str, Any]:
            if _target(self.root, reference := holder["$ref"]) is None:
                return holder
            if reference not in names:
                names[reference] = f"d{len(names)}"
                waiting.append(reference)
            return holder | {"$ref": f"#/$defs/{names[reference]}"}

        copy, definitions = _rewrite(part, rename), {}
        while waiting:
            reference = waiting.pop()
            definitions[names[reference]] = _rewrite(_target(self.root, reference), rename)
        return {**copy, "$defs": definitions} if definitions else copy

    def raw_strings(self, schema: Any, closing: str) -> tuple[list[Schema], list[Schema]]:
        """The branches that can be written as bare text before `closing`, and the others.

        If any string cannot be, none is, so that quotes are never in doubt.
        """
        branches = self.branches(schema)
        strings = [b for b in branches if b.get("type", "string") == "string"]
        if all(self.can_be_raw(branch, closing) for branch in strings):
            return strings, [b for b in branches if b.get("type") != "string"]
        return [], branches

    def can_be_raw(self, branch: Schema, closing: str) -> bool:
        if "enum" in branch:
            return not any(closing in value for value in branch["enum"])
        return not self.exact or constraints(branch) <= {"type", "minLength", "maxLength"}
