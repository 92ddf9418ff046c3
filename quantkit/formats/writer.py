"""The one writer of checkpoints. It copies tensors between files, and never holds them all."""

import json
import shutil
import struct
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.formats import checksums
from quantkit.formats.files import read_json, write_json
from quantkit.formats.foreign import INDEX, WEIGHTS
from quantkit.formats.licence import CARD, front_matter, read_licence
from quantkit.formats.paths import without_paths
from quantkit.formats.source import COMPANIONS, METADATA_FILE, Source, read_metadata, write_metadata
from quantkit.formats.tensors import SEAL, Entry, TensorFiles, raw_bytes
from quantkit.phrases import name_some

SHARD_BYTES = 5 * 10**9


def _item_bytes(entry: Entry) -> int:
    """From a name such as BF16, F8_E4M3 or BOOL."""
    return int(entry.dtype.partition("_")[0].lstrip("BFIUCOL") or 8) // 8


def _header(entries: Mapping[str, Entry], names: Sequence[str]) -> tuple[bytes, list[str]]:
    """The start of a file of these tensors, and the order in which they follow it."""
    order = sorted(names, key=lambda name: -_item_bytes(entries[name]))  # keeps each aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt", **SEAL}}
    offset = 0
    for name in order:
        entry = entries[name]
        span = [offset, offset := offset + len(entry.span)]
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, order


def _in_shards(entries: Mapping[str, Entry], names: Sequence[str], limit: int) -> list[list[str]]:
    shards: list[list[str]] = []
    room = -1
    for name in names:
        size = len(entries[name].span)
        if size > room:
            shards.append([])
            room = limit
        shards[-1].append(name)
        room -= size
    return shards


def weights_bytes(entries: Mapping[str, Entry]) -> int:
    """Of the weight files that `write_checkpoint` makes of these tensors."""
    headers = (_header(entries, x)[0] for x in _in_shards(entries, sorted(entries), SHARD_BYTES))
    return sum(map(len, headers)) + sum(len(entry.span) for entry in entries.values())


def _write_shard(path: Path, files: TensorFiles, names: Sequence[str]) -> dict[str, str]:
    """Returns the checksums. The safetensors library writes only from a dict of all tensors."""
    header, names = _header(files.entries, names)
    digests, hashed = {}, checksums.can_hash()
    with path.open("wb") as file:
        file.write(header)
        for name in names:
            file.write(raw_bytes(tensor := files.read(name)))
            if hashed:
                digests[name] = checksums.digest(files.entries[name], tensor)
    return digests


def write_weights(
    folder: Path, files: TensorFiles, names: Sequence[str], shard_bytes: int = SHARD_BYTES
) -> dict[str, str]:
    """Copy the named tensors into one file, or into shards with an index. Returns the checksums."""
    shards = _in_shards(files.entries, names, shard_bytes)
    if len(shards) == 1:
        return _write_shard(folder / WEIGHTS, files, names)
    digests: dict[str, str] = {}
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        home = f"model-{number:05}-of-{len(shards):05}.safetensors"
        digests |= _write_shard(folder / home, files, shard)
        homes |= dict.fromkeys(shard, home)
    total = sum(len(files.entries[name].span) for name in names)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": homes})
    return digests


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
    patched, stated = TensorFiles(patches).entries, without_paths(dict(config or source.config))

    def check(name: str, *_: object) -> None:
        if name not in patched:  # or damage would be copied under a new checksum
            source.files.read(name)

    files = TensorFiles([*source.shards(), *patches], check)
    kept = [name for name in files.entries if name not in dropped and name not in patched]
    replaced: dict[str, object] = {}
    if patches and all(patch.parent == folder for patch in patches):
        _write_shard(rest := folder / "rest.weights", files, kept)
        homes = {name: entry.file.name for name, entry in patched.items()}
        replaced[INDEX] = {"weight_map": dict.fromkeys(kept, rest.name) | homes}
    else:
        digests = write_weights(folder, files, sorted([*kept, *patched]))
        checksums.write_checksums(folder, digests, stated)
        if absent := source.unfetched([*COMPANIONS, CARD]):
            source.warn(f"The cache lacks {name_some(absent)}, so what is written lacks that too.")
    copy_companions(source.folder, folder, replaced | {"config.json": stated})


def copy_provenance(source: Path, folder: Path) -> None:
    """Channel scales stay folded into the weights, so an adapter still needs the record of them."""
    for path in source.glob("quantkit.*"):
        if path.name == METADATA_FILE:
            write_metadata(folder, read_metadata(source))
        elif path.name != checksums.FILE:
            shutil.copyfile(path, folder / path.name)


def _copy(path: Path, copy: Path) -> None:
    """Byte for byte, unless it is a config in which transformers has left absolute paths."""
    copy.parent.mkdir(exist_ok=True)
    shutil.copyfile(path, copy)
    if path.name.endswith("config.json"):
        with suppress(QuantkitError):  # whatever reads a damaged one will say so
            if (kept := without_paths(stated := read_json(path))) != stated:
                write_json(copy, kept)


def copy_companions(source: Path, folder: Path, replaced: Mapping[str, object]) -> None:
    """Copy the tokenizer, chat templates, generation config and licence.

    `replaced` holds JSON files that are written in place of the source's, in order and last.
    """
    for path in {path for pattern in COMPANIONS for path in source.glob(pattern)}:
        if path.is_file() and path.name not in replaced:
            _copy(path, folder / path.relative_to(source))
    if licence := read_licence(source):  # the rest of the source's card is not true of the copy
        (folder / CARD).write_text(front_matter(licence), encoding="utf-8")
    for name, content in replaced.items():
        write_json(folder / name, content)
