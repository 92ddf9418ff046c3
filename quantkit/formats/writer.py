"""The one writer of checkpoints. It copies tensors between files, and never holds them all."""

import json
import shutil
import struct
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import torch

from quantkit.formats.files import write_json
from quantkit.formats.source import COMPANIONS, INDEX, WEIGHTS, Source
from quantkit.formats.tensors import Entry, TensorFiles

SHARD_BYTES = 5 * 10**9


def _item_bytes(entry: Entry) -> int:
    """From a name such as BF16, F8_E4M3 or BOOL."""
    return int(entry.dtype.partition("_")[0].lstrip("BFIUCOL") or 8) // 8


def _write_shard(path: Path, files: TensorFiles, names: Sequence[str]) -> None:
    """The safetensors library writes only from a dict of all the tensors."""
    names = sorted(names, key=lambda name: -_item_bytes(files.entries[name]))  # keeps each aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        entry = files.entries[name]
        span = [offset, offset := offset + len(entry.span)]
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            file.write(files.read(name).reshape(-1).view(torch.uint8).numpy().data)


def write_weights(
    folder: Path, files: TensorFiles, names: Sequence[str], shard_bytes: int = SHARD_BYTES
) -> None:
    """Copy the named tensors into one file, or into shards with their index."""
    shards: list[list[str]] = []
    room = -1
    for name in names:
        size = len(files.entries[name].span)
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    if len(shards) == 1:
        _write_shard(folder / WEIGHTS, files, names)
        return
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        home = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_shard(folder / home, files, shard)
        homes |= dict.fromkeys(shard, home)
    total = sum(len(files.entries[name].span) for name in names)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": homes})


def write_checkpoint(
    folder: Path,
    source: Source,
    patches: Sequence[Path],
    dropped: Container[str] = (),
    config: Mapping[str, object] | None = None,
) -> None:
    """Write `source` without its `dropped` tensors, and with those of the `patches`, which win.

    Patches that lie in `folder` already become shards as they are, which spares a copy.
    """
    files, patched = TensorFiles([*source.shards(), *patches]), TensorFiles(patches).entries
    kept = [name for name in files.entries if name not in dropped and name not in patched]
    replaced: dict[str, object] = {}
    if patches and all(patch.parent == folder for patch in patches):
        _write_shard(rest := folder / "rest.weights", files, kept)
        homes = {name: entry.file.name for name, entry in patched.items()}
        replaced[INDEX] = {"weight_map": dict.fromkeys(kept, rest.name) | homes}
    else:
        write_weights(folder, files, sorted([*kept, *patched]))
    copy_companions(source.folder, folder, replaced | {"config.json": config or source.config})


def copy_provenance(source: Path, folder: Path) -> None:
    """Channel scales stay folded into the weights, so an adapter still needs the record of them."""
    for path in source.glob("quantkit.*"):
        shutil.copyfile(path, folder / path.name)


def copy_companions(source: Path, folder: Path, replaced: Mapping[str, object]) -> None:
    """Copy the tokenizer, chat templates, generation config and licence byte for byte.

    `replaced` holds JSON files that are written in place of the source's, in order and last.
    """
    for path in {path for pattern in COMPANIONS for path in source.glob(pattern)}:
        if path.is_file() and path.name not in replaced:
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    for name, content in replaced.items():
        write_json(folder / name, content)
