"""The tools of a request, checked, and which of them the reply may or must call."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.formats.json_text import depth
from quantkit.models.messages import complete_function
from quantkit.runtime.chat.scanner import LONGEST_NAME, NAME_LETTERS
from quantkit.runtime.chat.schemas import Parameters
from quantkit.runtime.grammar.limits import check_text

MAX_TOOLS = 512
MAX_SCHEMA_DEPTH = 64
_SHAPE = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'
_CHOICES = (
    'tool_choice must be "none", "auto", "required", {"type": "function", "function": {"name": '
    '...}} or {"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}.'
)


@dataclass(frozen=True)
class Toolset:
    definitions: list[dict[str, Any]]  # for the prompt
    callable: dict[str, Parameters]  # by name
    required: bool
    parallel: bool

    @property
    def any_exact(self) -> bool:
        return any(schema.exact for schema in self.callable.values())


def _function(tool: Any) -> dict[str, Any]:
    if isinstance(tool, Mapping) and tool.get("type", "function") != "function":
        raise QuantkitError(
            f"Only function tools are supported, not {tool['type']!r:.40}. Leave this one out."
        )
    given = tool.get("function") if isinstance(tool, Mapping) else None
    if not (isinstance(given, Mapping) and isinstance(given.get("name"), str)):
        raise QuantkitError(f"A tool must look like {_SHAPE}.")
    function = {key: value for key, value in given.items() if value is not None}
    if not re.fullmatch(f"{NAME_LETTERS}{{1,{LONGEST_NAME}}}", function["name"]):
        raise QuantkitError(
            f"A tool's name has 1 to {LONGEST_NAME} letters, digits and any of _-.:/, unlike "
            f"{function['name']!r:.60}. Rename it."
        )
    if not isinstance(function.get("description", ""), str):
        raise QuantkitError("A tool's description must be a string.")
    if not isinstance(function.get("strict", False), bool):
        raise QuantkitError("strict must be true or false.")
    schema = function.get("parameters", {})
    types = schema.get("type", "object") if isinstance(schema, Mapping) else None
    if "object" not in (types if isinstance(types, list) else [types]):
        raise QuantkitError('parameters must be a JSON schema with "type": "object".')
    if depth(function, MAX_SCHEMA_DEPTH) > MAX_SCHEMA_DEPTH:
        raise QuantkitError(f"parameters may nest {MAX_SCHEMA_DEPTH} deep. Flatten them.")
    return complete_function(function)


def _functions(tools: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(tools, list | tuple):
        raise QuantkitError(f"tools must be a list of {_SHAPE}.")
    if len(tools) > MAX_TOOLS:
        raise QuantkitError(
            f"There are {len(tools):,} tools, and the limit is {MAX_TOOLS}. Send fewer."
        )
    functions = {}
    for index, tool in enumerate(tools):
        try:
            function = _function(tool)
        except QuantkitError as error:
            raise QuantkitError(f"tools[{index}]: {error}") from None
        if function["name"] in functions:
            raise QuantkitError(f"tools[{index}]: {function['name']} is there twice. Rename one.")
        functions[function["name"]] = function
    try:
        text = json.dumps(functions, allow_nan=False, ensure_ascii=False)
    except (ValueError, TypeError) as error:
        raise QuantkitError(f"tools is not valid JSON: {error}.") from None
    check_text(text, "tools")
    plain: dict[str, dict[str, Any]] = json.loads(text)
    return plain


def _named(choice: Any, known: Mapping[str, Any]) -> str:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or choice.get("type", "function") != "function":
        raise QuantkitError(_CHOICES)
    if name not in known:
        raise QuantkitError(
            f"tool_choice names {name!r:.140}, which is not in tools. Add it there."
        )
    return name


def read_tools(
    tools: Sequence[Any] | None, choice: str | Mapping[str, Any] | None, parallel: bool
) -> Toolset | None:
    """None if the reply is to call nothing."""
    functions = _functions([] if tools is None else tools)
    names, mode = list(functions), "auto" if choice is None else choice
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        if not (isinstance(allowed, Mapping) and isinstance(allowed.get("tools"), list | tuple)):
            raise QuantkitError(_CHOICES)
        names = [_named(each, functions) for each in allowed["tools"]]
        mode = allowed.get("mode", "auto")
    elif isinstance(choice, Mapping):
        names, mode, parallel = [_named(choice, functions)], "required", False
    if mode not in ("none", "auto", "required"):
        raise QuantkitError(_CHOICES)
    required = mode == "required"
    if required and not names:
        raise QuantkitError("tool_choice requires a call, but there is no tool. Give tools.")
    if mode == "none" or not names:
        return None
    strict = {name: function.pop("strict", False) for name, function in functions.items()}
    schemas = {n: Parameters(functions[n]["parameters"], required or strict[n]) for n in names}
    definitions = [{"type": "function", "function": each} for each in functions.values()]
    return Toolset(definitions, schemas, required, parallel is not False)
