"""Checksums of the tensors that quantkit wrote. Each is checked when its tensor is first read.

They go by tensor, so they outlast re-sharding. A file that still has its seal has been rewritten by
no tool, so a difference there is damage. In any other file it is taken for an edit.
"""

import hashlib
import json
import logging
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.files import check_version, read_json, write_json
from quantkit.formats.tensors import Entry, raw_bytes
from quantkit.phrases import name_some

_log = logging.getLogger(__name__)
FILE = "quantkit.checksums"
_VERSION = 1


def can_hash() -> bool:
    """A host that only serves may lack the package."""
    return find_spec("xxhash") is not None


def digest(entry: Entry, tensor: Tensor) -> str:
    import xxhash

    hashed = xxhash.xxh3_64(f"{entry.dtype} {list(entry.shape)}".encode())
    hashed.update(raw_bytes(tensor))
    return hashed.hexdigest()


def _settings_digest(config: Mapping[str, Any]) -> str:
    stated = json.dumps(config.get("quantization_config") or None, sort_keys=True)
    return hashlib.sha256(stated.encode()).hexdigest()[:16]


def write_checksums(folder: Path, tensors: Mapping[str, str], config: Mapping[str, Any]) -> None:
    record = {"quantization_config": _settings_digest(config), "xxh3_64": dict(tensors)}
    write_json(folder / FILE, {"format_version": _VERSION, **record})


class Checksums:
    """A folder's. It is empty for other tools' checkpoints, and for our early ones."""

    def __init__(self, folder: Path) -> None:
        self._path, self._told = folder / FILE, False
        self._record = read_json(self._path, optional=True)
        if self._record:
            check_version(self._path, self._record, _VERSION, "delete that file")
        self._tensors = self._record.get("xxh3_64", {})
        if not isinstance(self._tensors, dict):
            raise QuantkitError(f"{self._path} is damaged. Restore or delete that file.")
        if self._tensors and not can_hash():
            _log.warning(f"{FILE} is not checked, since the package xxhash is not installed.")
            self._tensors = {}

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def compare(self, entries: Mapping[str, Entry], config: Mapping[str, Any]) -> None:
        """All that needs no tensor to be read."""
        if self._record and self._record.get("quantization_config") != _settings_digest(config):
            self._edited("its quantization_config differs")
        elif lost := [name for name in self._tensors if name not in entries]:
            self._edited(f"it lacks {name_some(lost)}")

    def vouches_for(self, name: str, entry: Entry, tensor: Tensor) -> bool:
        """Whether it is as it was written."""
        if not self._tensors:
            return False
        if self._tensors.get(name) == digest(entry, tensor):
            return True
        if entry.sealed and name in self._tensors:
            raise QuantkitError(
                f"{entry.file} is damaged: {name} does not match its checksum. Copy or download "
                f"it again. If you changed the weights on purpose, delete {self._path}."
            )
        self._edited(f"{name} differs" if name in self._tensors else f"{name} is new")
        return False

    def _edited(self, how: str) -> None:
        if not self._told:
            self._told = True
            _log.warning(
                f"{self._path.parent} was changed after quantkit wrote it: {how}. So its quality "
                f"report may not hold. If that is meant, delete its {FILE}."
            )
