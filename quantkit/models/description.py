"""What a family makes of a config, kept on disk between runs.

Reading a config takes transformers, whose import is half of a small model's start-up.
"""

import hashlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from quantkit.formats.paths import cache_folder
from quantkit.formats.stack import Stack
from quantkit.models.families import read_family
from quantkit.models.spec import ModelSpec

_MOST_KEPT = 64
_OURS = ("quantkit.models.", "quantkit.formats.stack")


class Description(NamedTuple):
    spec: ModelSpec
    aliases: Mapping[str, str]
    stacks: Sequence[Stack]
    renames: Mapping[str, str]


def _read(config: Mapping[str, Any], context: int | None) -> Description:
    family = read_family(config, context)
    return Description(spec := family.spec(), family.aliases, family.stacks(spec), family.renames)


def _path(config: Mapping[str, Any], context: int | None) -> Path:
    """As with Python's own cache, any change to the code that made an entry retires it."""
    package, transformers = Path(__file__).parents[1], find_spec("transformers")
    code = [*package.glob("models/**/*.py"), *package.glob("formats/*.py")]
    code += [Path(transformers.origin)] if transformers and transformers.origin else []
    stamps = sorted((str(file), file.stat().st_mtime_ns) for file in code)
    settings = {key: value for key, value in config.items() if key != "quantization_config"}
    key = json.dumps([settings, context, stamps, torch.__version__], sort_keys=True)
    return cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


def _encode(value: Any) -> Any:
    """As JSON, in which every object stands for something that JSON lacks."""
    if is_dataclass(kind := type(value)):
        own = {each.name: _encode(getattr(value, each.name)) for each in fields(value) if each.init}
        return {"module": kind.__module__, "class": kind.__name__, "fields": [*own.items()]}
    if isinstance(value, Mapping):
        return {"mapping": [[key, _encode(each)] for key, each in value.items()]}
    if isinstance(value, tuple | list):
        return {"tuple": [*map(_encode, value)]}
    return {"dtype": str(value).removeprefix("torch.")} if kind is torch.dtype else value


def _decode(entry: dict[str, Any]) -> Any:
    """Unlike a pickle, an entry can make nothing but quantkit's own dataclasses."""
    match entry:
        case {"tuple": items}:
            return tuple(items)
        case {"mapping": pairs}:
            return dict(pairs)
        case {"dtype": name}:
            return getattr(torch, name)
    kind = getattr(sys.modules[entry["module"]], entry["class"])
    if not (isinstance(kind, type) and is_dataclass(kind) and kind.__module__.startswith(_OURS)):
        raise TypeError(f"{kind} is no part of a model's description")
    return kind(**dict(entry["fields"]))


def _keep(path: Path, description: Description) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_suffix(f".{os.getpid()}")).write_text(json.dumps(_encode(description)))
    partial.replace(path)
    for old in sorted(path.parent.glob("*.json"), key=lambda x: x.stat().st_mtime)[:-_MOST_KEPT]:
        old.unlink()


def describe(config: Mapping[str, Any], context: int | None) -> Description:
    """The cache only saves time, so nothing that is wrong with it is an error."""
    if "transformers" in sys.modules:
        return _read(config, context)
    with suppress(OSError, RuntimeError, ValueError, LookupError, TypeError, AttributeError):
        return Description(*json.loads(_path(config, context).read_bytes(), object_hook=_decode))
    description = _read(config, context)
    with suppress(OSError, RuntimeError):  # the second is for a user with no home
        _keep(_path(config, context), description)
    return description
