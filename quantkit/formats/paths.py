"""Keeping this machine's absolute paths out of stored files, which people publish."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

_ABSOLUTE = re.compile(r"(/\w|~/|[A-Za-z]:[/\\]).*")
_TEXT_KEY = re.compile(
    r"content|.*(tokens?|template|prompt|strings)"
)  # whose text may start with /
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/(\w+)")


def hub_origin(folder: Path) -> tuple[str, str] | None:
    """The name and the commit of a folder of the Hub's cache."""
    match = _SNAPSHOT.fullmatch(folder.resolve().as_posix())
    return (match[1].replace("--", "/"), match[2]) if match else None


def folder_name(folder: Path) -> str:
    """What a model's folder is called. In the Hub's cache, its own name is only a commit."""
    origin = hub_origin(folder)
    return origin[0].rpartition("/")[2] if origin else folder.resolve().name


def _last_part(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def _is_listed_path(item: Any) -> bool:
    """Lists also hold words such as /think."""
    return (
        isinstance(item, str) and bool(_ABSOLUTE.fullmatch(item)) and item[1:] != _last_part(item)
    )


def without_paths(content: Any) -> Any:
    """A JSON config in which only the last part of each absolute path is left."""
    if isinstance(content, list):
        return [_last_part(x) if _is_listed_path(x) else without_paths(x) for x in content]
    if not isinstance(content, dict):
        return content
    kept = {}
    for key, value in content.items():
        if _TEXT_KEY.fullmatch(key):
            kept[key] = value
        elif not (isinstance(value, str) and _ABSOLUTE.fullmatch(value)):
            kept[key] = without_paths(value)
        elif not key.endswith("_file"):  # loaders find a tokenizer's files by their own names
            kept[key] = _last_part(value)
    return kept


def relative_path(typed: str | Path, start: Path, typed_in: Path = Path()) -> str:
    """The way from `start` to a path that was `typed_in` a folder. It begins with a dot.

    It names no folder that was not typed as part of a relative path. Where the way would, it is
    given up for ./NAME.
    """
    typed = Path(typed).expanduser()
    path = typed_in / typed
    path = path.resolve() if typed.name in ("", "..") else path.parent.resolve() / path.name
    way = Path(os.path.relpath(path, start.resolve()))
    named = Path(*(part for part in way.parts if part != ".."))
    shown = Path(path.name) if typed.is_absolute() or typed.name in ("", "..") else typed
    if named.parts and named.parts != shown.parts[-len(named.parts) :]:
        return f"./{folder_name(path) if hub_origin(path) else path.name}"
    return str(way) if way.parts[:1] in ((), ("..",)) else f"./{way}"


def shorten_paths(text: str) -> str:
    """Paths in a message are given from the working folder, or else from the home folder."""
    with suppress(OSError, RuntimeError):  # either may be missing
        for find, short in (Path.cwd, ""), (Path.home, "~/"):
            if (folder := find()).name:  # which the root lacks
                text = re.sub(rf"(?<![\w./~-]){re.escape(str(folder))}/", short, text)
    return text


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "quantkit"


def _links() -> Path:
    return cache_folder() / "links"


def folder_record(folder: Path) -> dict[str, Any]:
    """How a metadata file names a local model. Its place is kept in this user's cache."""
    folder = folder.resolve()
    key = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    with suppress(OSError, RuntimeError):  # it is there already, or the user has no home
        _links().mkdir(parents=True, exist_ok=True)
        (_links() / key).symlink_to(folder)
    return {"name": folder_name(folder), "revision": None, "link": key}


def linked_folder(key: str) -> Path | None:
    """The folder of a `folder_record`, if that was made here and the folder has not moved."""
    with suppress(OSError, RuntimeError):
        if key.isalnum() and (link := _links() / key).is_dir():
            return link.resolve()
    return None


def publishable(metadata: dict[str, Any]) -> dict[str, Any]:
    """A metadata file of an early release names a local source by its absolute path."""
    source = metadata.get("source")
    if isinstance(source, dict) and Path(name := str(source.get("name"))).is_absolute():
        return metadata | {"source": folder_record(Path(name))}
    return metadata
