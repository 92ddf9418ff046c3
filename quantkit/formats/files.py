"""Helpers for files: JSON, format versions and atomic writes."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.formats.json_text import parse_json

_AGAIN = "Download the file itself, as `hf download` does."
# What may lie under a file's name in its place, by how it begins.
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer to the real file. Run `git lfs pull` there.",
    b"/annex/objects/": "a git-annex pointer to the real file. Run `git annex get` there.",
    b"<!doctype html": f"a web page. {_AGAIN}",
    b"<html": f"a web page. {_AGAIN}",
    b"gguf": "a GGUF file. Give it back the ending .gguf.",
    b"pk\3\4": "a zip archive, as `torch.save` writes. Save it with safetensors.",
}


def refuse_impostor(path: Path) -> None:
    """For a file that could not be read: say what it is instead, if that can be told."""
    if path.is_symlink() and not path.exists():
        raise QuantkitError(
            f"{path} is a link to {path.readlink()}, which is not there. Copy the folder again "
            "with its links followed, as `cp -rL` does."
        )
    with suppress(OSError), path.open("rb") as file:
        head = file.read(64).lstrip().lower()
        for start, what in _IMPOSTORS.items():
            if head.startswith(start):
                raise QuantkitError(f"{path} is {what}") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """An `optional` file that is not there reads as empty."""
    if optional and not path.exists():
        return {}
    try:
        content = parse_json(path.read_bytes())
    except (OSError, ValueError) as error:
        refuse_impostor(path)
        raise QuantkitError(f"Cannot read {path}: {error}. Restore or mend that file.") from None
    if not isinstance(content, dict):
        raise QuantkitError(f"{path} does not hold a JSON object. Restore or mend that file.")
    return content


def check_version(path: Path, content: Mapping[str, Any], known: int, instead: str = "") -> None:
    """Call it before trusting the rest of `content`. `instead` is a fix other than upgrading."""
    version = content.get("format_version")
    if version == known:
        return
    if isinstance(version, int) and version > known:
        raise QuantkitError(
            f"{path} has format_version {version}, and this quantkit reads {known}. "
            f"Upgrade quantkit{instead and f', or {instead}'}."
        )
    stated = "no format_version" if version is None else f"the format_version {version!r}"
    raise QuantkitError(
        f"{path} has {stated}, so quantkit did not write it. Check the path, or restore the file."
    )


def sync(path: Path) -> None:
    """fsync, so that a power cut cannot undo work that is then recorded as finished."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomic(path: Path, content: bytes) -> None:
    """`path` keeps its old content if this fails or is stopped."""
    unfinished = path.with_name(f".{path.name}.partial")
    try:
        unfinished.write_bytes(content)
        sync(unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    write_atomic(path, (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode())


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
