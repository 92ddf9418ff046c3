"""Varied JSON schemas, from a seed."""

import random

_NAMES = ["name", "age", "id", "tags", "city", "is open", "score", "naïve", 'say "hi"', "a/b", "日"]
_PATTERNS = [r"^[A-Z]{2}-\d{3}$", r"^[a-z]+@[a-z]{1,5}\.com$", r"^(red|green)_\w{1,4}$", r"^\d"]
_FORMATS = ["date", "time", "date-time", "uuid", "ipv4", "duration"]
_VALUES = [0, -1.5, True, None, "", "north", "é\n", "<|im_end|>", "back\\slash", [1], {"k": "v"}]


def _string(chance):
    least = chance.randrange(4)
    return {"type": "string"} | chance.choice(
        [
            {"maxLength": 12},
            {"minLength": least, "maxLength": least + chance.randrange(8)},
            {"pattern": chance.choice(_PATTERNS), "maxLength": 20},
            {"format": chance.choice(_FORMATS)},
            {},
        ]
    )


def _number(chance):
    low = chance.randint(-50, 50)
    high = low + chance.choice([7, 30, 1000])
    return chance.choice(
        [
            {"type": "integer", "minimum": low, "maximum": high},
            {"type": "integer", "exclusiveMinimum": low, "maximum": high, "multipleOf": 3},
            {"type": "number", "minimum": low + 0.25, "exclusiveMaximum": high},
            {"type": chance.choice(["integer", "number"])},
        ]
    )


def _object(chance, depth, defined):
    names = chance.sample(_NAMES, chance.randint(1, 4))
    schema = {
        "type": "object",
        "properties": {name: _any(chance, depth - 1, defined) for name in names},
        "required": chance.sample(names, chance.randint(len(names) // 2, len(names))),
    }
    return schema | chance.choice([{"additionalProperties": False}] * 5 + [{}])


def _any(chance, depth, defined):
    def inner():
        return _any(chance, depth - 1, defined)

    def reference():
        defined[name := f"part{chance.randrange(10**6)}"] = inner()
        return {"$ref": f"#/$defs/{name}"}

    def tagged(kind):
        properties = {"kind": {"const": kind}, "value": inner()}
        closed = {"required": ["kind", "value"], "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}

    makers = [
        lambda: _string(chance),
        lambda: _number(chance),
        lambda: {"type": chance.choice(["boolean", ["boolean", "null"]])},
        lambda: {"enum": chance.sample(_VALUES, 3)},
        lambda: {"const": chance.choice(_VALUES)},
    ]
    if depth > 0:
        least = chance.randrange(3)
        makers += [
            lambda: _object(chance, depth, defined),
            lambda: {"type": "array", "items": inner(), "minItems": least, "maxItems": least + 2},
            lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": False},
            lambda: {"type": "object", "additionalProperties": inner(), "maxProperties": 2},
            lambda: {"anyOf": [inner(), {"type": "null"}]},
            lambda: {"oneOf": [tagged("cat"), tagged("dog")]},
            lambda: {"allOf": [{"type": "integer", "minimum": -least}, {"maximum": 40}]},
            reference,
        ]
    return chance.choice(makers)()


def random_schema(seed):
    chance, defined = random.Random(seed), {}
    schema = (_any if seed % 4 == 0 else _object)(chance, 3, defined)
    if seed % 10 == 1:  # a tree of itself
        schema["properties"]["children"] = {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}
    return schema | ({"$defs": defined} if defined else {})
