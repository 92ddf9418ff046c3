"""`quantkit export`: refuse, write, move into place, compare."""

import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from quantkit.distributed.session import torch_session
from quantkit.errors import QuantkitError
from quantkit.export.compare import Comparison, compare
from quantkit.export.folders import CompressedTensors, Dense
from quantkit.export.gguf.target import Gguf
from quantkit.export.onnx.target import Onnx
from quantkit.export.target import Target
from quantkit.formats.files import folder_bytes, sync
from quantkit.formats.workspace import Workspace
from quantkit.models.model import Model
from quantkit.progress import Progress, silent

_log = logging.getLogger(__name__)
_IDENTITY = {"command": "export"}
_TARGETS: dict[str, type[Target]] = {
    "onnx": Onnx,
    "gguf": Gguf,
    "dense": Dense,
    "compressed-tensors": CompressedTensors,
}


@dataclass(frozen=True)
class Exported:
    out: Path
    format: str
    output_bytes: int
    approximations: list[str]
    comparison: Comparison | None  # None where the runtime is missing or failed


def _check_unclaimed(workspace: Workspace) -> None:
    """An export empties the folder, and is too quick to be worth another command's hours."""
    earlier = workspace.recall("run")
    if earlier and earlier.get("command") != _IDENTITY["command"]:
        raise QuantkitError(
            f"{workspace.folder} holds the unfinished work of another command. "
            "Finish or remove it, or give another output with -o."
        )


def _check_file(out: Path) -> None:
    if os.path.lexists(out):
        raise QuantkitError(
            f"{out} already exists, and this format is one new file. "
            "Remove it, or give another name with -o, such as model.gguf."
        )


def _write(target: Target, workspace: Workspace, progress: Progress) -> int:
    """The output appears whole or not at all. Returns its size."""
    out = workspace.out
    with workspace.claim(_IDENTITY):
        try:
            folder = workspace.stage()
            target.write(folder / out.name if target.one_file else folder, progress)
            size = folder_bytes(folder)
            if target.one_file:
                sync(folder / out.name)
                _check_file(out)
                (folder / out.name).rename(out)
            else:
                workspace.publish()
        except OSError as error:
            raise QuantkitError(
                f"Cannot write {out}: {error.strerror or error}. "
                "Free some space, or give another place with -o."
            ) from None
        finally:  # an export is quick to repeat, so nothing is kept to resume from
            shutil.rmtree(workspace.folder, ignore_errors=True)
    return size


def export(
    model: str | Path,
    kind: str,
    out: str | Path,
    *,
    revision: str | None = None,
    dtype: str | None = None,
    max_model_len: int | None = None,
    threads: int | None = None,
    progress: Progress = silent,
) -> Exported:
    for option, value, owner in (
        ("dtype", dtype, "dense"),
        ("max-model-len", max_model_len, "onnx"),
    ):
        if value is not None and kind != owner:
            raise QuantkitError(f"--{option} applies only to --format {owner}. Drop it.")
    workspace = Workspace(out)
    if _TARGETS[kind].one_file:
        _check_file(workspace.out)
    workspace.check(model)
    _check_unclaimed(workspace)
    opened = Model(model, revision, max_model_len)
    target = Dense(opened, getattr(torch, dtype)) if dtype else _TARGETS[kind](opened)
    with torch_session(threads):
        size = _write(target, workspace, progress)
        for note in target.notes:
            _log.warning(note)
        comparison = compare(target, workspace.out, torch.get_num_threads(), progress)
    return Exported(workspace.out, kind, size, target.notes, comparison)
