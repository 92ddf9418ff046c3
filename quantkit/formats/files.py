"""Helpers for files: JSON, format versions and atomic writes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """An `optional` file that is not there reads as empty."""
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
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
