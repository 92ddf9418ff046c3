"""Telling models apart: whether two have the same files, or were made from the same ancestor."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from quantkit.errors import QuantkitError
from quantkit.formats.paths import folder_record, linked_folder
from quantkit.formats.source import read_metadata
from quantkit.models.model import Model
from quantkit.models.provenance import Provenance

_TAIL_BYTES = 1 << 16
_SAMPLE = 32


def source_record(model: Model) -> dict[str, Any]:
    """How a metadata file names a model, so that `find_source` finds it from any folder."""
    source = model.source
    on_hub = {"name": source.name, "revision": source.revision}
    return on_hub if source.revision else folder_record(source.folder)


def find_source(model: Model) -> tuple[str, str | None]:
    """The name and revision by which to open the model that a checkpoint was made from.

    A folder that has lost its link is sought by name, here and above the checkpoint.
    """
    provenance = Provenance.read(folder := model.source.folder)
    assert provenance.source, "the caller has seen that it records one"
    if not (link := provenance.metadata["source"].get("link")):
        return provenance.source
    if linked := linked_folder(str(link)):
        return str(linked), None
    name, _ = provenance.source
    for place in (parent / name for parent in (Path.cwd(), *folder.resolve().parents)):
        with suppress(QuantkitError, OSError):
            found = Model(place)
            if found.checkpoint.is_original and ancestor(found) == ancestor(model):
                return str(place), None
    raise QuantkitError(f"It was the folder {name}, which is not found here.")


def file_stamps(model: Model) -> list[object]:
    """It changes whenever the model's files do, on one host, and takes no reading of weights."""
    source = model.source
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in source.shards()]
    return [source.config, source.revision or files]


def fingerprint(model: Model) -> str:
    """The same for copies of a model and its adapters on different hosts, and quick at any size."""
    digest = hashlib.sha256(json.dumps(model.source.config, sort_keys=True).encode())
    for path in model.source.shards():
        with path.open("rb") as file:
            digest.update(b"%d" % file.seek(max(0, path.stat().st_size - _TAIL_BYTES)))
            digest.update(file.read())
    for _, up in (term for site in model.spec.sites for term in site.terms):
        digest.update(up.name.encode())
        digest.update(model.linear(up).dense[[0, -1]].numpy().tobytes())
    return digest.hexdigest()


def ancestor(model: Model) -> dict[str, Any]:
    """Marks of the original's embedding, which a model and all its checkpoints have in common.

    Adapters store the sample, and draft heads the signs. A checkpoint records both, so that they
    hold whatever happens to its own table. One that records none is marked by the table it has,
    and has no sample if that is packed, since rounded values would match no other's.
    """
    if recorded := read_metadata(model.source.folder).get("ancestor"):
        return dict(recorded)
    table, width = model.table(model.spec.embedding.tokens), model.spec.embedding.tokens.width
    sampled = table[torch.arange(_SAMPLE) * len(table) // _SAMPLE]
    signs = table[:: max(1, len(table) // 128)].signbit()  # they survive a change of dtype
    sample = sampled[range(_SAMPLE), torch.arange(_SAMPLE) % width].float().tolist()
    return {
        "embedding_sample": sample if isinstance(table, torch.Tensor) else None,
        "embedding_signs": hashlib.sha256(signs.numpy().tobytes()).hexdigest(),
    }
