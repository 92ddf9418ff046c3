"""/docs. It has no script, since Swagger UI and its like load theirs from other sites."""

import json
from collections.abc import Iterator
from html import escape

from quantkit.runtime.server.bodies.base import Json

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 60rem; margin: auto; padding: 1rem; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100% }
th, td { border-top: 1px solid #8885; padding: .2rem .5rem; text-align: left; vertical-align: top }
th { width: 32%; font-weight: normal }
h3, th, code { font-family: ui-monospace, monospace }
"""


def _shape(schema: Json) -> str:
    if "$ref" in schema:
        name = escape(schema["$ref"].rpartition("/")[2])
        return f'<a href="#{name}">{name}</a>'
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(map(_shape, branches))
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return " | ".join(escape(json.dumps(value)) for value in values)
    if "contentSchema" in schema:
        return _shape(schema["contentSchema"])
    if "items" in schema:
        return f"[{_shape(schema['items'])}]"
    if "properties" in schema:
        return "{" + ", ".join(f"{name}: {shape}" for name, shape in _fields(schema)) + "}"
    ends = (("from", "minimum"), ("to", "maximum"))
    span = "".join(f" {word} {schema[key]}" for word, key in ends if key in schema)
    return escape(schema.get("type", "anything") + span)


def _fields(schema: Json) -> Iterator[tuple[str, str]]:
    for name, shape in schema["properties"].items():
        mark = "" if name in schema.get("required", ()) else "?"
        default = "" if shape.get("default") is None else f" = {json.dumps(shape['default'])}"
        yield escape(name) + mark, _shape(shape) + escape(default)


def _table(rows: Iterator[tuple[str, str]]) -> str:
    return f"<table>{''.join(f'<tr><th>{a}</th><td>{b}</td></tr>' for a, b in rows)}</table>"


def _exchange(operation: Json) -> Iterator[tuple[str, str]]:
    if "security" in operation:
        yield "Key", "<code>Authorization: Bearer KEY</code> or <code>x-api-key: KEY</code>"
    for given in operation.get("requestBody", {}).get("content", {}).values():
        yield "Body", _shape(given["schema"])
        yield "Example", f"<code>{escape(json.dumps(given['example']))}</code>"
    for status, response in operation["responses"].items():
        forms = (
            _shape(schema) if (schema := each.get("schema") or each.get("x-itemSchema")) else kind
            for kind, each in response["content"].items()
        )
        yield status, "<br>".join([escape(response["description"]), *forms])


def reference(description: Json) -> str:
    info, components = description["info"], description["components"]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"<title>quantkit's API</title><style>{_STYLE}</style>"
        f"<h1>quantkit {escape(info['version'])}</h1><p>{escape(info['description'])} "
        'Tools can read <a href="openapi.json">openapi.json</a>.</p><h2>Routes</h2>'
    ]
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            parts.append(f"<h3>{method.upper()} {escape(path)}</h3>")
            parts += [f"<p>{escape(operation['summary'])}</p>", _table(_exchange(operation))]
    headers = ((name, escape(each["description"])) for name, each in components["headers"].items())
    parts += ["<h2>Headers of responses</h2>", _table(headers), "<h2>Shapes</h2>"]
    parts.append("<p>A field with ? may be left out, and [ ] is a list.</p>")
    for name, schema in sorted(components["schemas"].items()):
        parts.append(f'<h3 id="{escape(name)}">{escape(name)}</h3>')
        if "properties" in schema:
            parts.append(_table(_fields(schema)))
        else:
            parts.append(_table(("One of", _shape(each)) for each in schema["anyOf"]))
        if "description" in schema:
            parts.append(f"<p>{escape(schema['description'])}</p>")
    return "\n".join(parts)
