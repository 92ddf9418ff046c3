"""Writing a checkpoint folder without holding its tensors in memory."""

import json
import math
import shutil
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from quantkit.formats.files import write_json
from quantkit.formats.source import COMPANIONS, INDEX, WEIGHTS
from quantkit.formats.tensors import Entry, TensorFiles

SHARD_BYTES = 5 * 10**9


def _item_bytes(entry: Entry) -> int:
    """From a name such as BF16, F8_E4M3 or BOOL."""
    return int(entry.dtype.partition("_")[0].lstrip("BFIUCOL") or 8) // 8


def _bytes(entry: Entry) -> int:
    return math.prod(entry.shape) * _item_bytes(entry)


def write_shard(path: Path, files: TensorFiles, names: Sequence[str]) -> None:
    """The safetensors library writes only from a dict of all the tensors."""
    names = sorted(names, key=lambda name: -_item_bytes(files.entries[name]))  # keeps each aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        entry = files.entries[name]
        span = [offset, offset := offset + _bytes(entry)]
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
        size = _bytes(files.entries[name])
        if size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    if len(shards) == 1:
        write_shard(folder / WEIGHTS, files, names)
        return
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        home = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_shard(folder / home, files, shard)
        homes |= dict.fromkeys(shard, home)
    total = sum(_bytes(files.entries[name]) for name in names)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": homes})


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
